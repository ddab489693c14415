"""Declared types: the `Annotated` metadata that an output accepts, type introspection and strict type checks."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from types import NoneType
from typing import Annotated, Any, Literal, TypeAliasType, Union, get_args, get_origin, get_type_hints, is_typeddict

from frozendict import frozendict

from adjudge.rules.judgments import Decided


@dataclass(frozen=True, kw_only=True)
class BooleanCriteria:
    """Criteria for a yes/no output, as in `Annotated[bool, BooleanCriteria(true="...")]`.

    Attributes:
        true: A description of the cases that count as true.
        false: A description of the cases that count as false.
    """

    true: str | None = None
    false: str | None = None


@dataclass(frozen=True)
class ChoiceCriteria:
    """Descriptions of the options of a choice or list output, as in `Annotated[Team, ChoiceCriteria({...})]`.

    Attributes:
        options: A description by option. A key is a `Literal` string, an enum member or its name or string value,
            or `None` for the "none of these" option of `T | None`.
    """

    options: Mapping[Any, str]

    def __post_init__(self) -> None:
        object.__setattr__(self, "options", frozendict(self.options))


@dataclass(frozen=True)
class Rubric:
    """The levels of a score output, as in `Annotated[float, Rubric(["low", "high"])]`.

    Attributes:
        levels: From 2 to 10 level descriptions, lowest first. The score is the expected level index, from 0.
    """

    levels: Sequence[str]

    def __post_init__(self) -> None:
        if not isinstance(self.levels, str):
            object.__setattr__(self, "levels", tuple(self.levels))


class TypeMarker(Enum):
    """`Annotated` metadata that distinguishes `Probability` from `float`."""

    PROBABILITY = "probability"


Probability = Annotated[float, TypeMarker.PROBABILITY]
"""The type of an output whose value is P(yes). No policy applies to it."""


def unwrap_type(declared_type: Any) -> tuple[Any, tuple[Any, ...]]:
    """Return `declared_type` without its alias, `NewType` and `Annotated` layers, and their metadata."""
    metadata: tuple[Any, ...] = ()
    while True:
        if get_origin(declared_type) is Annotated:
            declared_type, metadata = declared_type.__origin__, (*declared_type.__metadata__, *metadata)
        elif isinstance(declared_type, TypeAliasType):
            declared_type = declared_type.__value__
        elif hasattr(declared_type, "__supertype__"):
            declared_type = declared_type.__supertype__
        else:
            return NoneType if declared_type is None else declared_type, metadata


def get_field_types(record_type: Any) -> dict[str, Any]:
    """Return the field types of a dataclass or pydantic model, annotated with their descriptions, or else `{}`."""
    if not isinstance(record_type, type):
        return {}
    if dataclasses.is_dataclass(record_type):
        hints = get_type_hints(record_type, include_extras=True)
        fields = [field for field in dataclasses.fields(record_type) if field.init]
        return {field.name: Annotated[hints[field.name], field.metadata.get("description")] for field in fields}
    model_fields = getattr(record_type, "model_fields", {}).items()
    return {name: Annotated[field.annotation, field.description, *field.metadata] for name, field in model_fields}


def get_description(annotation: object) -> str | None:
    """Return the description in an item of `Annotated` metadata: a string, or a pydantic `Field`."""
    return annotation if isinstance(annotation, str) else getattr(annotation, "description", None)


def describe_metadata(annotation: object) -> str | None:
    """Return the criteria or the description in an item of `Annotated` metadata, as one string."""
    match annotation:
        case BooleanCriteria():
            return " ".join(f"{truth_value}: {text}" for truth_value, text in vars(annotation).items() if text)
        case ChoiceCriteria(options):
            return " ".join(f"{getattr(key, 'value', key)}: {text}" for key, text in options.items())
        case Rubric(levels):
            return " ".join(f"{index}: {text}" for index, text in enumerate(levels))
    return get_description(annotation)


def format_type_name(declared_type: Any) -> str:
    declared_type = unwrap_type(declared_type)[0]
    if get_origin(declared_type):
        return str(declared_type).replace("typing.", "")
    return declared_type.__name__ if isinstance(declared_type, type) else f"a {type(declared_type).__name__}"


def matches_type(value: Any, declared_type: Any) -> bool:
    """Return whether `value` has `declared_type`, recursively and without coercion. An `int` is a valid `float`."""
    declared_type, metadata = unwrap_type(declared_type)
    origin, arguments = get_origin(declared_type) or declared_type, get_args(declared_type)
    if declared_type is Any:
        return True
    if origin is Union:
        return any(matches_type(value, member) for member in arguments)
    if origin is Literal:
        return any(type(value) is type(option) and value == option for option in arguments)
    if origin in (int, float):
        is_number = isinstance(value, (int, origin)) and not isinstance(value, bool)
        return is_number and (TypeMarker.PROBABILITY not in metadata or 0 <= value <= 1)
    if not isinstance(origin, type):
        raise TypeError(f"A declared type must be a type; got an instance of {type(declared_type).__name__}.")
    is_instance = isinstance(value, dict if is_typeddict(origin) else origin)
    return is_instance and (not arguments or _matches_type_arguments(value, origin, arguments))


def _matches_type_arguments(value: Any, origin: type, arguments: tuple[Any, ...]) -> bool:
    if origin is Decided:
        return matches_type(value.value, arguments[0])
    if origin is tuple and arguments[-1] is not ...:
        return len(value) == len(arguments) and all(map(matches_type, value, arguments, strict=True))
    if isinstance(value, Mapping) and len(arguments) == 2:
        return all(matches_type(key, arguments[0]) and matches_type(item, arguments[1]) for key, item in value.items())
    return not isinstance(value, Collection) or all(matches_type(item, arguments[0]) for item in value)
