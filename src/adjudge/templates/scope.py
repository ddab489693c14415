"""A template's bindings with their evidence, and the conversion of a block's substitutions to model state."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, time
from enum import Enum
from typing import Any, NamedTuple

from frozendict import frozendict

from adjudge.core.errors import InputError
from adjudge.core.evidence import DecisionInfo
from adjudge.core.fingerprints import compute_fingerprint, get_field_values
from adjudge.core.state import format_state, freeze_value
from adjudge.rules.judgments import Decided, Uncertain
from adjudge.runtime.capture import CallOrigin
from adjudge.templates.syntax import BindingReference, Block, Substitution, replace_underscores
from adjudge.templates.types import format_type_name, matches_type


@dataclass(slots=True)
class Binding:
    """A variable's value and declared type. An output also has evidence, until it is assigned or mutated."""

    value: Any
    type: Any = Any
    _evidence: tuple[DecisionInfo, _MutationDetector] | None = None

    @classmethod
    def from_output(cls, value: object, declared_type: Any, info: DecisionInfo | None) -> Binding:
        return cls(value, declared_type, None if info is None else (info, _MutationDetector(value)))

    @property
    def info(self) -> DecisionInfo | None:
        return self._evidence[0] if self._evidence and self._evidence[1].is_unchanged(self.value) else None


class Scope:
    """The bindings of a template's top level, or of one branch."""

    def __init__(self, bindings: dict[str, Binding], parent: Scope | None = None) -> None:
        # The ledger's row keys digest field paths such as "bindings.ticket.value", so these names are stored data.
        self.bindings, self._parent = bindings, parent

    def __getitem__(self, name: str) -> Binding:
        if (binding := self.find_binding(name)) is None:
            raise NameError(f'No binding is named "{name}".', name=name)
        return binding

    def find_binding(self, name: str) -> Binding | None:
        return self.bindings.get(name) or (self._parent.find_binding(name) if self._parent else None)

    def declare_binding(self, name: str, value: object, declared_type: Any = Any) -> None:
        _validate_type(name, value, declared_type)
        self.bindings[name] = Binding(value, declared_type)

    def assign_value(self, name: str, value: object) -> None:
        binding = self[name]
        _validate_type(name, value, binding.type)
        binding.value, binding._evidence = value, None


def _validate_type(name: str, value: object, declared_type: Any) -> None:
    if declared_type is not Any and not matches_type(value, declared_type):
        raise TypeError(f'"{name}" is declared as {format_type_name(declared_type)}; got {type(value).__name__}.')


class _MutationDetector:
    """Stores references to the elements of a list or the fields of a record, to detect mutation in place."""

    def __init__(self, value: object) -> None:
        self._value = value
        self._children = {key: _MutationDetector(child) for key, child in _get_children(value).items()}

    def is_unchanged(self, value: object) -> bool:
        if value is not self._value:
            return type(value) is type(self._value) and type(value) in (str, float) and value == self._value
        children = _get_children(value)
        has_same_keys = children.keys() == self._children.keys()
        return has_same_keys and all(self._children[key].is_unchanged(child) for key, child in children.items())


def _get_children(value: object) -> dict[Any, object]:
    if isinstance(value, list):
        return dict(enumerate(value))
    return {} if isinstance(value, str | int | Decided | Uncertain) else dict(get_field_values(value) or {})


class BlockInputs(NamedTuple):
    """The evaluated substitutions of a block. `mentions` has the phrase that refers to each, such as "the ticket"."""

    state: dict[str, Any]
    mentions: tuple[str, ...]
    origin: CallOrigin


def collect_inputs(block: Block, evaluate_substitution: Callable[[Substitution], object]) -> BlockInputs:
    """Evaluate `block`'s substitutions in order. A reference whose value has changed is treated as computed."""
    state: dict[str, Any] = {}
    fingerprints: dict[str, str | None] = {}
    first_values: dict[str, object] = {}
    mentions, computed_count = [], 0

    def register_reference(reference: BindingReference, value: object) -> bool:
        """Add a new name to `state`, and return whether `state` contains `value` under that name."""
        name = reference.name
        if name not in first_values:
            first_values[name] = value
            state[name], fingerprints[name] = _freeze_input(value, reference), compute_fingerprint(value)
            return True
        # Only a computed substitution can mutate a value between two references, and a string is immutable.
        if first_values[name] is value and (not computed_count or type(value) is str):
            return True
        return state[name] == _freeze_input(value, reference) and fingerprints[name] == compute_fingerprint(value)

    for substitution in block.substitutions:
        value = evaluate_substitution(substitution)
        if isinstance(substitution, BindingReference) and register_reference(substitution, value):
            mentions.append(f"the {replace_underscores(substitution.name)}")
        else:
            computed_count += 1
            state[make_unique_key(f"value_{computed_count}", block)] = _freeze_input(value, substitution)
            mentions.append(f"value {computed_count}")
    origin = CallOrigin(block.source_text, frozendict(fingerprints), block.location.source, computed_count > 0)
    return BlockInputs(state, tuple(mentions), origin)


def make_unique_key(key: str, block: Block) -> str:
    """Append underscores to the state key `key` until it differs from the names of `block`'s inputs."""
    while key in block.input_names:
        key += "_"
    return key


def format_substitution(value: object, substitution: Substitution) -> str:
    """Format `value` for a text value. An unsupported type raises `InputError`, and its `__str__` is not called."""
    frozen_value = value if type(value) is str else _freeze_input(value, substitution)
    if isinstance(value, Enum | date | time) or isinstance(frozen_value, dict | tuple):
        return format_state(frozen_value)
    return str(frozen_value)


def _freeze_input(value: object, substitution: Substitution) -> Any:
    try:
        return freeze_value(value)
    except InputError as error:
        label = f"<{substitution.name}>" if isinstance(substitution, BindingReference) else "A computed substitution"
        # Templates have no `seen_as`, which the original message recommends.
        reason = str(error).replace("seen_as", "a substitution such as <`ticket.body`>")
        raise InputError(f"{label} is not a valid input. {reason}") from None
