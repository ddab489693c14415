"""Compilation of a template's Python with its source path and line numbers, and its execution in a `Scope`."""

import ast
import builtins
import inspect
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType, FunctionType
from typing import Annotated, Any, Literal, cast

from adjudge.core.evidence import DecisionInfo
from adjudge.core.policy import UNCERTAIN, Truth
from adjudge.rules.judgments import Decided, Judgment, Uncertain
from adjudge.templates.scope import Scope
from adjudge.templates.syntax import PythonCode, SourceLine, SourceLocation
from adjudge.templates.types import BooleanCriteria, ChoiceCriteria, Probability, Rubric

# Assignments are rewritten as subscripts of this global, so that each write to a binding is type-checked immediately.
_RESOLVER_GLOBAL = "__adjudge_names__"

_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_NestedScope = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda | _Comprehension

_ACTIVE_CONTEXT: ContextVar[tuple[TemplateNamespace, Scope] | None] = ContextVar("adjudge_template", default=None)


def decision_info(name: str) -> DecisionInfo | None:
    """Return the evidence of an output, from a template's Python or a function that it calls.

    Args:
        name: The name of a binding. The innermost scope that declares it applies.

    Returns:
        The evidence, or `None` if the binding is not a decision model's output, or was assigned or mutated since.

    Raises:
        RuntimeError: No template is running.
        NameError: No binding has this name.
    """
    context = _ACTIVE_CONTEXT.get()
    if context is None or context[0].is_finished:
        raise RuntimeError(
            "No template is running. Between fragments use session.decision_info(name), "
            "and around a query use capture_decisions()."
        )
    return context[1][name].info


_NAMED_BUILTINS = (decision_info, Any, Literal, Annotated, Decided, Uncertain, BooleanCriteria, ChoiceCriteria, Rubric)
_TEMPLATE_BUILTINS: dict[str, Any] = dict(
    vars(builtins) | {cast(Any, builtin).__name__: builtin for builtin in _NAMED_BUILTINS},
    UNCERTAIN=UNCERTAIN,
    Truth=Truth,
    Probability=Probability,
    Judgment=Judgment,
)
# CPython looks these up without calling `__missing__`.
_DIRECT_LOOKUP_BUILTINS = {name: vars(builtins)[name] for name in ("__import__", "__build_class__")}


class TemplateNamespace:
    """The names other than bindings that one run of a template can read: its prelude's, then its module's."""

    def __init__(self, module_globals: Mapping[str, Any], prelude_globals: dict[str, Any]) -> None:
        self.module_globals, self.prelude_globals = module_globals, prelude_globals
        self.is_finished = False

    def evaluate_code(self, python_code: PythonCode, scope: Scope, *, is_prelude: bool = False) -> Any:
        """Run `python_code` and return its value. The names that it defines are discarded unless `is_prelude`."""
        resolver = _NameResolver(_DIRECT_LOOKUP_BUILTINS)
        module_name = self.module_globals.get("__name__", "builtins")
        code_globals = {"__builtins__": resolver, _RESOLVER_GLOBAL: resolver, "__name__": module_name}
        resolver.namespace, resolver.scope, resolver.code_globals = self, scope, code_globals
        resolver.is_finished_prelude = False
        token = _ACTIVE_CONTEXT.set((self, scope))
        try:
            code = python_code.code
            return eval(code, code_globals) if code.co_name == "<module>" else FunctionType(code, code_globals)()
        finally:
            _ACTIVE_CONTEXT.reset(token)
            if len(code_globals) > 3:  # The code defined a global.
                new_globals = resolver.sync_bindings()
                if is_prelude:
                    self.prelude_globals.update(new_globals)
            resolver.is_finished_prelude = is_prelude


class _NameResolver(dict[str, Any]):
    """Resolves a template's names. It is installed as `__builtins__`, which every nested scope also searches."""

    __slots__ = ("code_globals", "is_finished_prelude", "namespace", "scope")
    namespace: TemplateNamespace
    scope: Scope
    code_globals: dict[str, Any]
    # Functions that a prelude defined can assign to its globals after it has finished.
    is_finished_prelude: bool

    def __missing__(self, name: str) -> Any:
        if name in self.code_globals:
            return self.code_globals[name]
        if (binding := self.scope.find_binding(name)) is not None:
            return binding.value
        for outer_globals in (self.namespace.prelude_globals, self.namespace.module_globals):
            if name in outer_globals:
                return outer_globals[name]
        return _TEMPLATE_BUILTINS[name]

    def __setitem__(self, name: str, value: object) -> None:
        if self.scope.find_binding(name) is None:
            self.code_globals[name] = value
            if self.is_finished_prelude:
                self.namespace.prelude_globals[name] = value
        else:
            self.scope.assign_value(name, value)
            self.code_globals.pop(name, None)

    def __delitem__(self, name: str) -> None:
        if name not in self.code_globals:
            raise NameError(f'Cannot delete "{name}", which this Python code did not define.', name=name)
        del self.code_globals[name]

    def sync_bindings(self) -> dict[str, Any]:
        """Assign the bindings that `:=`, `def` or `import` set as globals, and return the remaining globals."""
        for name in [name for name in self.code_globals if self.scope.find_binding(name) is not None]:
            self[name] = self.code_globals[name]
        return {name: value for name, value in self.code_globals.items() if not name.startswith("__")}


def compile_expression(source: str, location: SourceLocation) -> PythonCode:
    location = location.shift_column(len(source) - len(source.lstrip()))
    with _translate_compile_errors([location]):
        tree = _parse_source(source.strip(), location, "eval")
        return PythonCode(_compile_tree(tree, location, "eval"), _collect_names(tree), location)


def compile_statements(
    lines: Sequence[SourceLine], location: SourceLocation, *, is_return_allowed: bool = False
) -> PythonCode:
    """Compile `lines` as the body of a function in which every name is global."""
    line_locations = [line.location for line in lines] or [location]
    with _translate_compile_errors(line_locations):
        module = _parse_source(textwrap.dedent("\n".join(line.raw_text for line in lines)), line_locations[0])
        names, rewriter = _collect_names(module), _AssignmentRewriter()
        rewriter.visit(module)
        if rewriter.return_line_number and not is_return_allowed:
            raise SyntaxError("'return' outside a value; write `= value`", ("", rewriter.return_line_number, 1, ""))
        code = _compile_function(module.body, line_locations[0])
        if code.co_flags & inspect.CO_GENERATOR:
            raise SyntaxError("a template cannot yield")
        if local_names := code.co_varnames + code.co_cellvars:
            code = _compile_function(module.body, line_locations[0], global_names=local_names)
        return PythonCode(code, names, location)


def _compile_function(body: list[ast.stmt], location: SourceLocation, global_names: Sequence[str] = ()) -> CodeType:
    module = _parse_source("def template(): pass", location)
    function = module.body[0]
    if global_names:
        function.body.append(ast.copy_location(ast.Global(list(dict.fromkeys(global_names))), function))
    function.body += body
    code = _compile_tree(module, location, "exec")
    return next(constant for constant in code.co_consts if isinstance(constant, CodeType))


def _parse_source(source: str, location: SourceLocation, mode: str = "exec") -> Any:
    """Parse `source` after leading blank lines, so that its nodes and syntax errors have the file's line numbers."""
    return ast.parse("\n" * _get_line_offset(location) + source, mode=mode)


def _compile_tree(tree: ast.Module | ast.Expression, location: SourceLocation, mode: str) -> CodeType:
    return compile(tree, location.source.path or "<template>", mode, dont_inherit=True)


def _get_line_offset(location: SourceLocation) -> int:
    return (location.source.line or 1) - 1


def _collect_names(tree: ast.AST) -> frozenset[str]:
    return frozenset(node.id for node in ast.walk(tree) if isinstance(node, ast.Name))


@contextmanager
def _translate_compile_errors(line_locations: Sequence[SourceLocation]) -> Iterator[None]:
    try:
        yield
    except SyntaxError as error:
        line_index = (error.lineno or 1) - 1 - _get_line_offset(line_locations[0])
        location = line_locations[max(0, min(len(line_locations) - 1, line_index))]
        raise location.build_error(f"Invalid Python: {error.msg}.") from None
    except ValueError, RecursionError, MemoryError:
        raise line_locations[0].build_error("The Python code is nested too deeply. Move it into a function.") from None


class _AssignmentRewriter(ast.NodeTransformer):
    """Rewrites `name = ...` as `__adjudge_names__["name"] = ...`, unless `name` is local to a nested scope."""

    def __init__(self, global_names: frozenset[str] | None = None) -> None:
        self._global_names = global_names  # `None` at the top level, where every name is global.
        self.return_line_number = 0  # 0 if this scope has no `return`.

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, _NestedScope):
            return _AssignmentRewriter(frozenset(_iter_global_names(node))).generic_visit(node)
        if isinstance(node, ast.NamedExpr | ast.TypeAlias):
            return node  # Their targets must be identifiers.
        if isinstance(node, ast.Return):
            self.return_line_number = node.lineno
        if isinstance(node, ast.AnnAssign) and self._global_names is None:
            node.simple = 0
        if isinstance(node, ast.Name) and self._is_global_write(node):
            subscript = ast.Subscript(ast.Name(_RESOLVER_GLOBAL), ast.Constant(node.id), node.ctx)
            return ast.fix_missing_locations(ast.copy_location(subscript, node))
        return self.generic_visit(node)

    def _is_global_write(self, node: ast.Name) -> bool:
        return not isinstance(node.ctx, ast.Load) and (self._global_names is None or node.id in self._global_names)


def _iter_global_names(node: ast.AST) -> Iterator[str]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Global):
            yield from child.names
        elif not isinstance(child, _NestedScope):
            yield from _iter_global_names(child)
