"""Versioned JSON formats, immutable containers, and their pydantic annotations.

pydantic is imported lazily, to reduce the import time of adjudge.
"""

import json
import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from frozendict import frozendict

from adjudge.core.errors import InputError

if TYPE_CHECKING:
    from pydantic import TypeAdapter

# Substitutes for a field with `init=False` that was never assigned. It has no fingerprint.
_UNASSIGNED = object()


def freeze_json(value: Any) -> Any:
    """Convert parsed JSON to `frozendict`s and tuples, recursively."""
    if isinstance(value, dict):
        return frozendict({key: freeze_json(item) for key, item in value.items()})
    return tuple(map(freeze_json, value)) if isinstance(value, list) else value


@dataclass(frozen=True)
class _AfterValidator:
    """A lazily importing equivalent of `pydantic.AfterValidator`."""

    converter: Callable[[Any], Any]

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_after_validator_function(self.converter, handler(source))


@dataclass(frozen=True)
class TaggedUnion:
    """A lazily importing equivalent of `pydantic.Discriminator`."""

    tag_field: str

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic import Discriminator

        return handler.generate_schema(Annotated[source, Discriminator(self.tag_field)])


# Not `type` statements: pydantic would add each alias to `$defs` in the published schemas.
_Value = TypeVar("_Value")
Frozen = Annotated[_Value, _AfterValidator(frozendict)]
FrozenMap = Frozen[Mapping[str, _Value]]

State = Annotated[Any, _AfterValidator(freeze_json)]
"""A model's input: a string, or a `frozendict` or tuple of immutable JSON values."""


def declare_added_field() -> Any:
    """Declare a dataclass field that a later format version added.

    Returns:
        A field that defaults to `None`. While it is `None`, JSON, fingerprints and certificate ids omit it, so
        the values that earlier versions stored are unchanged.
    """
    return field(default=None, metadata={"exclude_if": operator.is_none})


def get_stored_fields(record: Any) -> dict[str, Any]:
    """Return a dataclass's values by field name, omitting each `declare_added_field` that is `None`."""
    return {
        record_field.name: value
        for record_field in fields(record)
        if (value := getattr(record, record_field.name, _UNASSIGNED)) is not None
        or record_field.metadata.get("exclude_if") is not operator.is_none
    }


def get_type_adapter[T](target_type: type[T]) -> TypeAdapter[T]:
    """Return a cached adapter. This wrapper preserves the generic signature, which `functools.cache` erases."""
    return _build_type_adapter(target_type)  # type: ignore[arg-type]


@cache
def _build_type_adapter(target_type: type) -> TypeAdapter[Any]:
    from pydantic import TypeAdapter

    return TypeAdapter(target_type)


def parse_versioned_json[T](
    target_type: type[T], text: str | bytes, *, format_name: str, required_keys: Collection[str], max_version: int
) -> T:
    """Parse and validate a JSON object that has a "version" key.

    Args:
        target_type: The type to validate against.
        text: The JSON text.
        format_name: The name of the format in error messages, such as "evidence".
        required_keys: The keys that the top-level object must have.
        max_version: The highest format version that this release reads.

    Returns:
        The validated value.

    Raises:
        InputError: `text` is invalid, or its version exceeds `max_version`.
    """  # noqa: DOC501
    try:
        data = json.loads(text)
        if not isinstance(data, dict) or not data.keys() >= set(required_keys):
            raise ValueError(f"expected an object with the keys {', '.join(required_keys)}.")
        if not (isinstance(data["version"], int) and data["version"] > max_version):
            return get_type_adapter(target_type).validate_python(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"This is not adjudge {format_name}: {format_validation_error(error)}") from None
    raise InputError(describe_unsupported_version(f"This {format_name}", data["version"], max_version))


def describe_unsupported_version(format_name: object, version: int, max_version: int) -> str:
    return f"{format_name} has format version {version}, and this adjudge reads up to {max_version}. Upgrade adjudge."


def format_validation_error(error: Exception) -> str:
    """Format an error as one line, without the input value that pydantic would quote."""
    from pydantic import ValidationError

    if not isinstance(error, ValidationError):
        return str(error)
    first_error = error.errors(include_input=False)[0]
    return f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg']}".removeprefix(": ")
