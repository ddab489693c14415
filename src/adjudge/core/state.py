"""Conversion of a subject to its state: the immutable JSON value that is the model's input."""

import dataclasses
import json
import math
import sys
from collections.abc import Mapping, Sequence, Set
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from hashlib import blake2b
from pathlib import PurePath
from typing import Any, NamedTuple
from uuid import UUID

from frozendict import frozendict

from adjudge.core.errors import BlankSubject, InputError
from adjudge.core.questions import SupportingSentence
from adjudge.core.serialization import State

MAX_STATE_BYTES = 2**20
MAX_STATE_DEPTH = 64
SECRET_MASK = "**********"

_STRINGIFIED_TYPES = (Decimal, UUID, PurePath, timedelta)
_STRINGIFIED_MODULES = ("ipaddress", "pydantic.networks")
_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


class SerializedState(NamedTuple):
    """A state, with its UTF-8 size and a digest that depends on the order of its keys."""

    state: State
    byte_count: int
    digest: bytes


def serialize_subject(subject: object) -> SerializedState:
    """Convert a subject to its state. Raise `InputError` if it is blank, opaque or exceeds a limit."""
    state = subject if type(subject) is str and len(subject) <= MAX_STATE_BYTES else freeze_value(subject)
    if is_blank(state):
        raise BlankSubject("The subject is blank, so there is nothing to judge.")
    if isinstance(state, (int, float)):  # System One servers reject a top-level number.
        state = _to_json(state)
    return serialize_state(state)


def serialize_state(state: State) -> SerializedState:
    try:
        encoded_state = format_state(state).encode()
    except ValueError:
        raise InputError("The subject is not valid Unicode text. Check the encoding of its source.") from None
    if len(encoded_state) > MAX_STATE_BYTES:
        raise _build_size_error()
    format_tag = b"text" if isinstance(state, str) else b"json"
    return SerializedState(
        state, len(encoded_state), blake2b(encoded_state, digest_size=16, person=format_tag).digest()
    )


def format_state(state: State) -> str:
    """Return a string unchanged, and any other state as compact JSON."""
    return state if isinstance(state, str) else _to_json(state)


def is_blank(state: State) -> bool:
    """Return whether `state` contains only whitespace, nulls and empty containers."""
    if isinstance(state, str):
        return not state or state.isspace()
    # `dict` is listed first because it is much faster to test than the abstract class.
    if isinstance(state, (dict, Mapping)):
        return all(map(is_blank, state.values()))
    return all(map(is_blank, state)) if isinstance(state, tuple) else state is None


def contains_sentence(state: State, sentence: SupportingSentence) -> bool:
    """Return whether `sentence.path` selects a string of `state` that has `sentence.text` at the stated offsets."""
    for key in sentence.path:
        is_key = isinstance(state, Mapping) and isinstance(key, str) and key in state
        is_index = isinstance(state, tuple | list) and type(key) is int and 0 <= key < len(state)
        if not (is_key or is_index):
            return False
        state = state[key]
    start, end = sentence.start, sentence.end
    return isinstance(state, str) and 0 <= start < end <= len(state) and state[start:end] == sentence.text


def freeze_value(value: object) -> State:
    """Return an immutable JSON copy of `value`, with secrets masked."""
    return _StateCopier().copy_value(value, 0)


def is_secret_type(value_type: type) -> bool:
    """Return whether `value_type` wraps a secret, as `pydantic.SecretStr` does."""
    return hasattr(value_type, "get_secret_value")


def _dump_fields(value: Any) -> Mapping[str, object] | None:
    """Return the fields of a dataclass or a pydantic model, or `None` for any other value."""
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    pydantic = sys.modules.get("pydantic")
    if pydantic is None or not isinstance(value, pydantic.BaseModel):
        return None
    try:
        # `model_dump` applies the class's field exclusions and custom serializers.
        dumped_fields = value.model_dump(warnings=False)
    except ValueError:
        raise InputError(f"This {type(value).__name__} cannot be serialized. Convert it with seen_as.") from None
    return dumped_fields if isinstance(dumped_fields, dict) else {"root": dumped_fields}


class _StateCopier:
    """Copies a value while counting its size, so that an oversized or infinite value raises early."""

    _remaining_bytes = MAX_STATE_BYTES

    def copy_value(self, value: Any, depth: int) -> State:
        self._remaining_bytes -= len(value) if isinstance(value, str) else 1
        if self._remaining_bytes < 0:
            raise _build_size_error()
        if value is None or type(value) in (str, bool):
            return value
        if isinstance(value, Enum):
            return self.copy_value(value.value, depth)
        if is_secret_type(type(value)):
            return SECRET_MASK
        if isinstance(value, str):
            return str.__str__(value)
        if isinstance(value, int):
            return int(value)
        if isinstance(value, float):
            # JSON has no NaN or infinity. Dataframes use NaN for a missing value.
            if math.isnan(value):
                return None
            return float(value) if math.isfinite(value) else _to_json(value)
        if isinstance(value, date | time):
            return value.isoformat()
        if isinstance(value, _STRINGIFIED_TYPES) or type(value).__module__ in _STRINGIFIED_MODULES:
            return str(value)
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            return self.copy_value(_from_numpy(value), depth)
        return self._copy_container(value, depth + 1)

    def _copy_container(self, value: Any, depth: int) -> State:
        if depth > MAX_STATE_DEPTH:
            raise InputError(
                f"The subject is nested deeper than {MAX_STATE_DEPTH} levels, or contains itself. "
                "Use seen_as to select the fields for the model's input."
            )
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            value = value._asdict()
        fields = value if isinstance(value, Mapping) else _dump_fields(value)
        if fields is not None:
            return self._copy_mapping(fields, depth)
        if isinstance(value, Set | Sequence) and not isinstance(value, bytes | bytearray | memoryview):
            items = [self.copy_value(item, depth) for item in value]
            return tuple(sorted(items, key=_get_sort_key) if isinstance(value, Set) else items)
        raise InputError(
            f"Cannot serialize an object of type {type(value).__name__}. "
            "Use seen_as to convert it to a string, a dict or a list."
        )

    def _copy_mapping(self, fields: Mapping[Any, object], depth: int) -> State:
        copied_fields = {
            format_state(self.copy_value(key, depth)): self.copy_value(item, depth) for key, item in fields.items()
        }
        if len(copied_fields) < len(fields):
            raise InputError("Two of the subject's keys serialize to the same string. Use seen_as to rename one.")
        return frozendict(copied_fields)


def _from_numpy(value: Any) -> object:
    # `tolist` returns an integer at nanosecond resolution, but a datetime or timedelta at microsecond resolution.
    if value.dtype.kind in "Mm" and value.dtype.name.endswith("[ns]"):
        value = value.astype(f"{value.dtype.kind}8[us]")
    return value.tolist()


def _get_sort_key(state: State) -> tuple[bool, Any]:
    is_number = isinstance(state, int | float)
    return is_number, state if is_number else format_state(state)


def _build_size_error() -> InputError:
    return InputError("The subject exceeds the size limit of 1 MB. Shorten it, or reduce it with seen_as.")
