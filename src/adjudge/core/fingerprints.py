"""Digests of values that are stable across processes and releases. They neither encrypt nor anonymize."""

import dataclasses
import sys
from collections.abc import Callable, Mapping, Set
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, Flag
from functools import lru_cache
from hashlib import sha256
from operator import attrgetter
from typing import Any
from uuid import UUID

from adjudge.core.serialization import get_stored_fields
from adjudge.core.state import is_secret_type

# Keyed by exact type, because a subclass may have state that its base type's serializer omits.
_SCALAR_SERIALIZERS: dict[type, Callable[[Any], str]] = {
    **dict.fromkeys((type(None), bool, Decimal, UUID, timedelta), str),
    int: hex,
    float: float.hex,
    bytes: bytes.hex,
    date: date.isoformat,
    time: time.isoformat,
    datetime: datetime.isoformat,
}

# A fingerprint includes the type's module, so adjudge's types retain their module of format version 1.
_STORED_MODULES = {
    "adjudge.core.answers": ("Passage", "NoulAnswer", "ChoiceAnswer", "ScoreAnswer", "Usage"),
    "adjudge.core.evidence": ("RequestRecord", "CodeRecord", "NoulRecord", "ChoiceRecord", "ScoreRecord", "Evidence"),
    "adjudge.core.guarantee": ("Goal", "Guarantee"),
    "adjudge.core.info": ("DecisionSource", "DecisionInfo"),
    "adjudge.core.policy": ("NoulPolicy", "ConfidencePolicy", "RulePolicy", "Policy"),
    "adjudge.core.questions": ("NoulQuestion", "ChoiceQuestion", "ScoreQuestion"),
    "adjudge.core.recorded": ("Verdict", "Recorded", "Review"),
    "adjudge.core.spec": ("QuestionSpec", "CodeSpec", "CompoundSpec"),
    "adjudge.core.truth": ("Doubt",),
    "adjudge.expressions.branches": ("Decision",),
    "adjudge.rules.judgments": ("Decided", "Uncertain", "Judgments"),
    "adjudge.rules.scales": ("Measurement",),
}
_STORED_TYPE_NAMES = {name: f"{module}.{name}" for module, names in _STORED_MODULES.items() for name in names}


class _UnsupportedValueError(Exception):
    """A value is cyclic, secret or of a type that has no canonical serialization."""


def compute_fingerprint(value: object) -> str | None:
    """Hash `value`, including exact types and sequence order. Return `None` if it is cyclic or has an opaque part."""
    try:
        return compute_text_fingerprint(_serialize_value(value, ()))
    except _UnsupportedValueError, RecursionError:
        return None


def compute_text_fingerprint(canonical_text: str) -> str:
    return "adjudge-v1:sha256:" + sha256(canonical_text.encode(errors="surrogatepass")).hexdigest()


def get_field_values(value: Any) -> Mapping[str, object] | None:
    """Return the unconverted fields of a dataclass or a pydantic model, or `None` for any other value."""
    if dataclasses.is_dataclass(type(value)):
        return get_stored_fields(value)
    pydantic = sys.modules.get("pydantic")
    return dict(iter(value)) if pydantic and isinstance(value, pydantic.BaseModel) else None


def _serialize_value(value: Any, ancestor_ids: tuple[int, ...]) -> str:
    """Return the canonical text of `value`. `ancestor_ids` are the ids of its containers, to detect cycles."""
    if type(value) is str:  # A fast path: most values are strings, and this runs for every captured decision.
        return f"builtins.str:{len(value)}:{value}"
    type_name, serialize_scalar, container_type = _classify_type(type(value))  # type: ignore[arg-type]
    if serialize_scalar:
        body = serialize_scalar(value)
    elif id(value) in ancestor_ids:
        raise _UnsupportedValueError
    else:
        path = (*ancestor_ids, id(value))
        if container_type is None and (value := get_field_values(value)) is None:
            raise _UnsupportedValueError
        if container_type in (Mapping, None):
            members = [_serialize_value(key, path) + _serialize_value(item, path) for key, item in value.items()]
        else:
            members = [_serialize_value(item, path) for item in value]
        body = "".join(members if container_type in (list, tuple) else sorted(members))
    return f"{type_name}:{len(body)}:{body}"


@lru_cache(maxsize=256)
def _classify_type(value_type: type) -> tuple[str, Callable[[Any], str] | None, type | None]:
    """Return a type's stored name, its serializer if it is a scalar, and its base type if it is a container."""
    if is_secret_type(value_type):
        raise _UnsupportedValueError
    name = f"{value_type.__module__}.{value_type.__qualname__}"
    if name.startswith("adjudge."):
        name = _STORED_TYPE_NAMES.get(value_type.__qualname__, name)
    if issubclass(value_type, Enum):
        return name, (lambda flags: hex(flags.value)) if issubclass(value_type, Flag) else attrgetter("name"), None
    container_type = next((base for base in (Mapping, Set, list, tuple) if issubclass(value_type, base)), None)
    return name, _SCALAR_SERIALIZERS.get(value_type), container_type
