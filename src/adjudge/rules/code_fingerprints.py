"""Fingerprints of a user's functions, and of the constants and other functions that they read.

The result has an entry for each reference, such as `seen_as > clean_text > PATTERN`, so a change can be
reported by name. An entry contains two digests, and is unchanged if either is. One is computed from syntax
trees, which do not depend on the Python version. The other is computed from bytecode, which is available
without source code: in `exec`, or on a worker that unpickled the function.

Certificates store these entries, so a change to the labels or the digests invalidates users' certificates.
"""

import ast
import builtins
import copy
import dis
import importlib.util
import inspect
import re
import sys
import types
import warnings
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import cached_property, lru_cache, partial
from hashlib import sha256
from operator import attrgetter, itemgetter, methodcaller
from pathlib import PurePath
from string import Template
from textwrap import TextWrapper
from types import CodeType, FunctionType, ModuleType
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from frozendict import frozendict

from adjudge.core.fingerprints import compute_fingerprint, get_field_values

MUTABLE_ENTRY = "mutable"
"""The entry of a reference to state that the code itself modifies."""

type FunctionsByLabel = Mapping[str, Callable[[Any], object]]
"""Functions by label, such as "seen_as"."""

_SCALAR_TYPES: tuple[type, ...] = (str, bytes, float, complex)
_MAPPING_TYPES = (dict, frozendict, types.MappingProxyType)
_SET_TYPES = (set, frozenset)
_CONTAINER_TYPES = (list, tuple, deque, *_SET_TYPES, *_MAPPING_TYPES)
_TEXT_VALUE_TYPES = (Decimal, Fraction, UUID, date, time, timedelta, timezone, ZoneInfo, range)
_MUTATING_METHOD_PATTERN = re.compile(
    "add|append(left)?|clear|discard|extend|insert|move_to_end|pop(item|left)?|remove|setdefault|update"
)
_CONSTRUCTOR_NAMES = frozenset({"__init__", "__new__", "__post_init__"})
_IGNORED_OPCODES = frozenset({"NOP", "NOT_TAKEN", "EXTENDED_ARG", "RESUME", "PUSH_NULL"})
_MIN_CACHED_LENGTH = 64


def fingerprint_functions(functions: FunctionsByLabel, mutable_labels: Collection[str] = ()) -> dict[str, str]:
    """Return the entries of `functions` by label, without following the references in `mutable_labels`."""
    graphs = [_ReferenceGraph(label, function, mutable_labels) for label, function in functions.items()]
    return {label: entry for graph in graphs for label, entry in graph.compute_entries().items()}


def find_mutable_labels(functions: FunctionsByLabel, earlier_entries: Mapping[str, str]) -> set[str]:
    """Find the state that `functions` modify.

    Args:
        functions: Functions that have run since `earlier_entries` was computed. The comparison detects writes
            through an alias, and the bytecode shows the writes in branches that did not run.
        earlier_entries: The result of `fingerprint_functions(functions)` before they ran.

    Returns:
        The labels of the references to that state.
    """
    graphs = [_ReferenceGraph(label, function, ()) for label, function in functions.items()]
    summaries = [summary for graph in graphs for summary in graph.summaries if not summary.is_constructor]
    assigned_names = {name for summary in summaries for name in summary.assigned_names}
    mutated_names = {name for summary in summaries for name in summary.mutated_names}
    labels = set()
    for graph in graphs:
        for label, name, value in graph.named_references:
            is_container = isinstance(value, _CONTAINER_TYPES)
            # Reading a missing key of a defaultdict inserts it.
            if name in assigned_names or (is_container and name in mutated_names) or isinstance(value, defaultdict):
                labels.add(label)
        labels |= {label for label, entry in graph.compute_entries().items() if entry != earlier_entries.get(label)}
    return labels - functions.keys()


def find_changed_label(functions: FunctionsByLabel, stored_entries: Mapping[str, str]) -> str | None:
    """Return the label of the outermost reference that differs from `stored_entries`, if any does."""
    mutable_labels = {label for label, entry in stored_entries.items() if entry == MUTABLE_ENTRY}
    entries = fingerprint_functions(functions, mutable_labels)
    changed_labels = [label for label in functions if label not in stored_entries]
    changed_labels += [
        label
        for label, entry in stored_entries.items()
        if entry != MUTABLE_ENTRY and set(entry.split()).isdisjoint(entries.get(label, "").split())
    ]
    return min(changed_labels, key=len, default=None)


def is_adjudge_function(function: object) -> bool:
    """Return whether `function` is part of adjudge, such as its projection of a row's columns."""
    target = function.func if isinstance(function, partial) else function
    return _get_package_name(getattr(target, "__module__", None)) == "adjudge"


class _ReferenceGraph:
    """The values that are reachable by name from one function, traversed in a deterministic order.

    The user's functions, classes, modules and objects are traversed, but only through attributes whose names
    occur in the reachable code. A library's values are described only by name or by type.
    """

    def __init__(self, label: str, function: object, mutable_labels: Collection[str]) -> None:
        self.summaries: list[_CodeSummary] = []
        self.named_references: list[tuple[str, str, object]] = []
        self._mutable_labels = mutable_labels
        self._descriptions: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
        # Retains a reference to each value, so that its id is not reused.
        self._visited_by_id: dict[int, tuple[str, object]] = {}
        self._queue = deque([(label, function)])
        self._namespaces: list[tuple[str, dict[str, Any]]] = []
        self._records: list[tuple[str, dict[str, Any], int]] = []
        self._attribute_names = {"__call__"}
        self._user_package: str | None = None
        self._traverse_references()

    def compute_entries(self) -> dict[str, str]:
        entries = {
            label: " ".join(
                dict.fromkeys(_hash_text("\n".join(texts)) for texts in zip(*description_pairs, strict=True))
            )
            for label, description_pairs in self._descriptions.items()
        }
        return entries | dict.fromkeys(entries.keys() & self._mutable_labels, MUTABLE_ENTRY)

    def _traverse_references(self) -> None:
        while self._queue:
            while self._queue:
                label, value = self._queue.popleft()
                description = MUTABLE_ENTRY if label in self._mutable_labels else self._visit_value(label, value)
                description_pair = (description, description) if isinstance(description, str) else description
                self._descriptions[label].append(description_pair)
            for label, namespace in self._namespaces:
                self._follow_attributes(label, namespace, namespace.keys() & self._attribute_names)
            if not self._queue:
                # A record whose fields are never read by name is compared or serialized, so all are followed.
                for label, namespace, field_count in self._records:
                    if len(namespace) == field_count:
                        self._follow_attributes(label, namespace, list(namespace))

    def _follow_attributes(self, label: str, namespace: dict[str, Any], names: Collection[str]) -> None:
        for name in sorted(names):
            self._follow_name(f"{label}.{name}", f".{name}", namespace.pop(name))

    def _follow_name(self, label: str, name: str, value: object) -> None:
        self.named_references.append((label, name, value))
        self._queue.append((label, value))

    def _follow_parts(self, label: str, /, **parts: object) -> str:
        self._queue.extend((f"{label}.{name}", part) for name, part in parts.items())
        return " ".join(parts)

    def _visit_value(self, label: str, value: Any) -> str | tuple[str, str]:
        """Queue the references of `value`. Return its description, or for a function one per digest kind."""
        if (description := _describe_data(value)) is not None:
            return description
        if id(value) in self._visited_by_id:
            return f"same as {self._visited_by_id[id(value)][0]}"
        self._visited_by_id[id(value)] = label, value
        match value:
            case FunctionType():
                return self._visit_function(label, value)
            case ModuleType() if self._is_library_module(value.__name__):
                return f"module {value.__name__}"
            case ModuleType():
                self._namespaces.append((label, dict(vars(value))))
                return "module"
            case type():
                return self._visit_class(label, value)
            case types.MethodType():
                return self._follow_parts(label, self=value.__self__, function=value.__func__)
            case types.BuiltinMethodType() | types.MethodWrapperType() if not isinstance(
                value.__self__, ModuleType | None
            ):
                return f"{value.__name__} {self._follow_parts(label, self=value.__self__)}"
            case partial():
                self._queue.append((f"{label}.func", value.func))
                arguments = {str(index): argument for index, argument in enumerate(value.args)}
                return self._follow_parts(f"{label}.args", **{**arguments, **value.keywords}) + " partial"
            case itemgetter() | attrgetter() | methodcaller():
                return self._follow_parts(label, arguments=value.__reduce__()[:2])
            case staticmethod(__func__=function) | classmethod(__func__=function):
                return self._follow_parts(label, function=function)
            case property(fget=getter) | cached_property(func=getter):
                return self._follow_parts(label, function=getter)
            case Enum():
                return f"{value.name} {self._follow_parts(label, value=value.value, type=type(value))}"
            case Template():
                return self._follow_parts(label, template=value.template)
            case TextWrapper():
                return self._follow_parts(label, options=dict(vars(value)))
        if isinstance(value, _CONTAINER_TYPES):
            # The items share one label, so the number of entries does not grow with the container.
            items = _list_items(value)
            self._queue.extend((f"{label}[]", item) for item in items)
            return f"{_get_container_kind(value)} of {len(items)}"
        return self._visit_object(label, value)

    def _visit_function(self, label: str, function: FunctionType) -> str | tuple[str, str]:
        self._infer_user_package(function.__module__)
        if self._is_library_module(function.__globals__.get("__name__")):
            return self._visit_library_object(label, function)
        code = function.__code__
        summary = _summarize_code(code, code.co_filename)
        self.summaries.append(summary)
        self._attribute_names |= summary.attribute_names
        module_values = function.__globals__
        values = {name: module_values[name] for name in summary.global_names if name in module_values}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable is not assigned yet.
                values[name] = cell.cell_contents
        for name, level in summary.imports:
            values |= self._import_user_module("." * level + name, module_values.get("__package__"))
        shadowed_builtins = sorted(values.keys() & vars(builtins).keys())
        parameters = code.co_varnames[: code.co_argcount]
        values |= zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False)
        values |= function.__kwdefaults__ or {}
        for name in sorted(values):
            self._follow_name(f"{label} > {name}", name, values[name])
        self._namespaces.append((label, dict(vars(function))))
        return f"{summary.syntax_digest} {shadowed_builtins}", f"{summary.bytecode_digest} {shadowed_builtins}"

    def _import_user_module(self, name: str, package: str | None) -> dict[str, ModuleType]:
        """Import what an `import` statement inside a function would, unless it is a library."""
        with suppress(ImportError, ValueError):
            absolute_name = importlib.util.resolve_name(name, package)
            spec = importlib.util.find_spec(_get_package_name(absolute_name))
            if spec is not None and not self._is_library_module(absolute_name, spec.origin):
                return {f"import {name}": importlib.import_module(absolute_name)}
        return {}

    def _visit_class(self, label: str, cls: type) -> str:
        self._infer_user_package(cls.__module__)
        if self._is_library_module(cls.__module__):
            return _get_library_name(cls)
        namespace = {name: value for name, value in vars(cls).items() if not inspect.ismemberdescriptor(value)}
        # Operators call special methods without naming them. Those that a decorator generated are skipped.
        special_names = [
            name
            for name, value in namespace.items()
            if name.startswith("__")
            and isinstance(value, FunctionType)
            and value.__code__.co_qualname.endswith(f"{cls.__name__}.{name}")
            and (name not in _CONSTRUCTOR_NAMES or ".type" not in label)
        ]
        self._follow_attributes(label, namespace, special_names)
        self._namespaces.append((label, namespace))
        if issubclass(cls, Enum):
            self._follow_parts(label, members={member.name: member.value for member in cls})
        self._queue.extend(
            (f"{label}.base", base) for base in cls.__bases__ if not self._is_library_module(base.__module__)
        )
        return f"class {cls.__name__}"

    def _visit_object(self, label: str, value: Any) -> str:
        value_type = type(value)
        self._infer_user_package(value_type.__module__)
        is_namespace = value_type is types.SimpleNamespace or _get_library_name(value_type) == "argparse.Namespace"
        if self._is_library_module(value_type.__module__) and not is_namespace:
            return self._visit_library_object(label, value)
        namespace = dict(getattr(value, "__dict__", {}))
        for base in value_type.__mro__:
            for name, descriptor in vars(base).items():
                if isinstance(descriptor, cached_property):
                    namespace.pop(name, None)
                elif inspect.ismemberdescriptor(descriptor) and not name.startswith("__"):
                    with suppress(AttributeError):  # The slot is not assigned yet.
                        namespace[name] = descriptor.__get__(value)
        self._namespaces.append((label, namespace))
        if is_namespace or get_field_values(value) is not None:
            self._records.append((label, namespace, len(namespace)))
        return self._follow_parts(label, type=value_type)

    def _visit_library_object(self, label: str, value: Any) -> str:
        if (wrapped_function := inspect.getattr_static(value, "__wrapped__", None)) is not None:
            return self._follow_parts(label, wrapped=wrapped_function)
        if _get_library_name(type(value)) == "numpy.ndarray":
            return self._follow_parts(label, items=value.tolist())
        has_name = inspect.isroutine(value) and hasattr(value, "__qualname__")
        return _get_library_name(value if has_name else type(value))

    def _infer_user_package(self, module_name: str | None) -> None:
        """Treat the first package that is reached as the user's, even if it is installed like a library."""
        package_name = _get_package_name(module_name)
        if self._user_package is None and package_name not in sys.stdlib_module_names:
            self._user_package = package_name

    def _is_library_module(self, module_name: str | None, path: str | None = None) -> bool:
        package_name = _get_package_name(module_name)
        if package_name == "adjudge" or package_name in sys.stdlib_module_names:
            return True
        if package_name in ("__main__", self._user_package):
            return False
        path = path or getattr(sys.modules.get(module_name or ""), "__file__", None)
        path = path or getattr(sys.modules.get(package_name), "__file__", None) or ""
        return "site-packages" in path or "dist-packages" in path


def _get_package_name(module_name: object) -> str:
    return module_name.partition(".")[0] if isinstance(module_name, str) else ""


def _get_library_name(value: Any) -> str:
    """Return a name that is unchanged when a library moves a definition between its modules."""
    return f"{_get_package_name(getattr(value, '__module__', None)).lstrip('_')}.{value.__qualname__}"


def _hash_text(text: str) -> str:
    return sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


class _NonDataValueError(Exception):
    """A value contains a function, a class or another object that has references to follow."""


def _describe_data(value: Any) -> str | None:
    """Describe a scalar, or a container of only data. Return `None` for any other value."""
    try:
        if not isinstance(value, (list, tuple, dict, *_SET_TYPES)) or len(value) < _MIN_CACHED_LENGTH:
            return _serialize_data(value)
        # Every call of a certified rule checks its constants, and comparing is much faster than serializing.
        cache = _get_container_cache(id(value))
        cached_copy, digest = cache.get("entry", (None, ""))
        if cached_copy is not value and not (type(cached_copy) is type(value) and cached_copy == value):
            digest = _hash_text(_serialize_data(value))
            cache["entry"] = value if isinstance(value, frozenset) else copy.deepcopy(value), digest
    except _NonDataValueError, RecursionError:
        return None
    return digest


@lru_cache(maxsize=32)
def _get_container_cache(container_id: int) -> dict[str, tuple[object, str]]:
    return {}


def _serialize_data(value: Any) -> str:
    if isinstance(value, Enum):
        raise _NonDataValueError
    if value is None or value is ... or isinstance(value, bool):
        return repr(value)
    if isinstance(value, int):
        return hex(value)
    for scalar_type in _SCALAR_TYPES:
        if isinstance(value, scalar_type):
            return ascii(scalar_type(value))
    if isinstance(value, _CONTAINER_TYPES):
        items = list(value.items() if isinstance(value, _MAPPING_TYPES) else value)
        texts = [_serialize_data(item) for item in items]
        is_unordered = isinstance(value, _MAPPING_TYPES + _SET_TYPES)
        return f"{_get_container_kind(value)}({','.join(sorted(texts) if is_unordered else texts)})"
    match value:
        case re.Pattern():
            return f"pattern{_serialize_data((value.pattern, int(value.flags)))}"
        case slice():
            return f"slice{_serialize_data((value.start, value.stop, value.step))}"
        case PurePath():
            # The directory differs between machines and checkouts.
            return f"path({value.name!a})"
    if isinstance(value, _TEXT_VALUE_TYPES):
        return f"{type(value).__name__}({value})"
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.integer | numpy.floating | numpy.bool_):
        return _serialize_data(value.item())
    raise _NonDataValueError


def _get_container_kind(container: object) -> str:
    if isinstance(container, _MAPPING_TYPES):
        return "mapping"
    if isinstance(container, _SET_TYPES):
        return "set"
    return "sequence" + "".join(f" {name}" for name in getattr(container, "_fields", ()))


def _list_items(container: Any) -> list[object]:
    """Return a container's items, or its keys and values, in an order that does not depend on hashing."""

    def get_sort_key(item: object) -> str:
        return _describe_data(item) or compute_fingerprint(item) or str(getattr(item, "__qualname__", ""))

    if isinstance(container, _MAPPING_TYPES):
        return [part for key in sorted(container, key=get_sort_key) for part in (key, container[key])]
    return sorted(container, key=get_sort_key) if isinstance(container, _SET_TYPES) else list(container)


@dataclass
class _CodeSummary:
    """The digests of a code object, and the names that it and its nested code objects read and write.

    In `assigned_names` and `mutated_names`, an attribute's name starts with a dot.
    """

    bytecode_digest: str
    syntax_digest: str
    is_constructor: bool
    global_names: set[str] = field(default_factory=set)
    attribute_names: set[str] = field(default_factory=set)
    assigned_names: set[str] = field(default_factory=set)
    mutated_names: set[str] = field(default_factory=set)
    imports: set[tuple[str, int]] = field(default_factory=set)


@lru_cache(maxsize=1024)
def _summarize_code(code: CodeType, filename: str) -> _CodeSummary:
    """Summarize `code`. `filename` is part of the cache key, because code objects from different files can be equal."""
    bytecode_digest = _hash_bytecode(code)
    syntax_digest = _hash_source(code, bytecode_digest) or bytecode_digest
    summary = _CodeSummary(bytecode_digest, syntax_digest, code.co_name in _CONSTRUCTOR_NAMES)
    for nested_code in _walk_code(code):
        instructions = [item for item in dis.get_instructions(nested_code) if item.opname != "EXTENDED_ARG"]
        for index, instruction in enumerate(instructions):
            name = instruction.argval
            match instruction.opname:
                case "LOAD_GLOBAL" | "LOAD_NAME" if not name.startswith("__"):
                    summary.global_names.add(name)
                case "LOAD_ATTR" | "LOAD_SUPER_ATTR" | "IMPORT_FROM" if not name.startswith("__"):
                    summary.attribute_names.add(name)
                    if _MUTATING_METHOD_PATTERN.fullmatch(name):
                        summary.mutated_names.add(_find_container_name(instructions, index, 0))
                case "LOAD_CONST" if isinstance(name, str) and not name.startswith("__"):
                    summary.attribute_names.add(name)  # It may be an argument of getattr().
                case "STORE_GLOBAL":
                    summary.assigned_names.add(name)
                case "STORE_DEREF" if name in code.co_freevars:
                    summary.assigned_names.add(name)
                case "STORE_ATTR":
                    summary.assigned_names.add(f".{name}")
                case "STORE_SUBSCR" | "DELETE_SUBSCR" if instructions[index - 1].opname != "SWAP":
                    summary.mutated_names.add(_find_container_name(instructions, index, 1))
                # `container[key] += 1` starts by duplicating the container and the key.
                case "COPY" if name == 2 and instructions[index + 1].opname == "COPY":
                    summary.mutated_names.add(_find_container_name(instructions, index, 1))
                case "IMPORT_NAME":
                    summary.imports.add((name, instructions[index - 2].argval))
    return summary


def _find_container_name(instructions: Sequence[dis.Instruction], index: int, depth: int) -> str:
    """Return the name that was loaded `depth` items below the top of the stack at `index`, or ""."""
    while depth > 0 and index > 0:
        index -= 1
        depth -= dis.stack_effect(instructions[index].opcode, instructions[index].arg, jump=False)
    load_instruction = instructions[index - 1]
    if depth < 0 or load_instruction.opname == "LOAD_CONST":
        return ""
    if load_instruction.argrepr == "[]":
        return _find_container_name(instructions, index - 1, 1)
    if load_instruction.opname == "LOAD_ATTR":
        return f".{load_instruction.argval}"
    return load_instruction.argval if isinstance(load_instruction.argval, str) else ""


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType) and constant.co_name != "__annotate__":
            yield from _walk_code(constant)


def _hash_bytecode(code: CodeType) -> str:
    """Hash the instructions, independently of line numbers, docstrings and the names of local variables."""
    bytecode = dis.Bytecode(code)
    operations = [
        (instruction, opname, argument)
        for instruction in bytecode
        if instruction.opname not in _IGNORED_OPCODES
        for opname, argument in _split_instruction(instruction)
    ]
    get_operation_index = partial(bisect_left, [instruction.offset for instruction, _, _ in operations])
    parameter_count = code.co_argcount + code.co_kwonlyargcount
    kind_flags = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE
    # Callers may pass arguments by keyword, so parameter names are hashed if there is more than one.
    parameters = code.co_varnames[:parameter_count] if parameter_count > 1 else parameter_count
    lines = [f"{sys.implementation.cache_tag} {parameters} {code.co_flags & kind_flags}"]
    for instruction, opname, argument in operations:
        if instruction.opcode in dis.hasjump:
            argument = get_operation_index(argument)
        elif isinstance(argument, CodeType):
            argument = _hash_bytecode(argument)
        elif instruction.opcode in dis.hasconst:
            argument = _serialize_data(argument)
        elif instruction.opcode in dis.haslocal + dis.hasfree and argument in code.co_varnames:
            argument = code.co_varnames.index(argument)
        elif instruction.opcode not in dis.hasname + dis.hasfree + dis.haslocal:
            argument = instruction.arg
        lines.append(f"{opname} {argument}")
    for entry in bytecode.exception_entries:  # type: ignore[attr-defined]
        start_index, end_index, target_index = map(get_operation_index, (entry.start, entry.end, entry.target))
        lines.append(f"except {start_index} {end_index} {target_index}")
    return _hash_text("\n".join(lines))


def _split_instruction(instruction: dis.Instruction) -> list[tuple[str, Any]]:
    """Undo the fusion of local loads and stores, which the compiler applies only within one line."""
    if instruction.opcode in dis.haslocal and isinstance(instruction.argval, tuple):
        return list(zip(re.findall(r"[A-Z]+_FAST", instruction.opname), instruction.argval, strict=True))
    return [(instruction.opname.removesuffix("_BORROW"), instruction.argval)]


def _hash_source(code: CodeType, bytecode_digest: str) -> str | None:
    """Hash the syntax tree of the definition that compiles to `code`, or return `None` if it has no source."""
    # The file may have been edited since it was imported, so the definition is identified by its bytecode.
    try:
        nodes, module_code = _parse_source("".join(inspect.findsource(code)[0]))
    except OSError, SyntaxError, ValueError:
        return None
    for parent in _walk_code(module_code):
        if not any(getattr(constant, "co_name", None) == code.co_name for constant in parent.co_consts):
            continue
        for instruction in dis.get_instructions(parent):
            candidate, node = instruction.argval, nodes.get(instruction.positions)
            has_same_name = getattr(candidate, "co_name", None) == code.co_name
            if node is not None and has_same_name and _hash_bytecode(candidate) == bytecode_digest:
                # Defaults are bound by value, and a decorator is a separate reference.
                return _hash_text(_serialize_node([node.args, node.body], node.args))
    return None


@lru_cache(maxsize=8)
def _parse_source(source: str) -> tuple[dict[Any, Any], CodeType]:
    """Return the function definitions of a file or notebook cell by position, and its code."""
    # These warnings were already emitted when the module was imported.
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        tree = ast.parse(source)
        code = compile(tree, "<source>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    definitions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda))
    return {(node.lineno, node.end_lineno, node.col_offset, node.end_col_offset): node for node in definitions}, code


def _serialize_node(node: Any, signature: ast.arguments) -> str:
    """Serialize a syntax tree without docstrings, annotations, the defaults of `signature`, or unset fields."""
    # `ast.dump` is not used because its format changes between Python versions.
    if isinstance(node, list):
        items = (item for item in node if not (isinstance(item, ast.Expr) and type(item.value) is ast.Constant))
        return f"[{','.join(_serialize_node(item, signature) for item in items)}]"
    if isinstance(node, ast.Constant):
        return _serialize_data(node.value)
    if not isinstance(node, ast.AST):
        return _serialize_data(node)
    ignored_fields = {"annotation", "returns", *(("defaults", "kw_defaults") if node is signature else ())}
    fields = sorted((name, value) for name, value in ast.iter_fields(node) if value and name not in ignored_fields)
    fields_text = ",".join(f"{name}={_serialize_node(value, signature)}" for name, value in fields)
    return f"{type(node).__name__}({fields_text})"
