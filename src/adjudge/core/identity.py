"""The identity that links a decision to its source: a subject id, an owner and the cells of the input row."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, time
from decimal import Decimal
from enum import Enum
from itertools import islice
from typing import Any, NamedTuple
from unicodedata import normalize
from uuid import UUID

from adjudge.core.errors import InputError
from adjudge.core.fingerprints import get_field_values
from adjudge.core.serialization import FrozenMap
from adjudge.core.state import format_state, freeze_value, is_blank, is_secret_type

MAX_ROW_CELLS = 1000
"""The maximum number of values that are read from one subject, counting nested ones."""

_MAX_NESTING_DEPTH = 3
_MAX_NESTED_SEQUENCE_LENGTH = 16
_SCALAR_TYPES = (str, int, float, Decimal, UUID, date, time, Enum)


class InputRow(NamedTuple):
    """A subject's cells as text, by column name or field path. The ledger stores only its `RowKey`."""

    cells: Mapping[str, str]
    id_column: str | None = None
    owner_column: str | None = None


@dataclass(frozen=True, slots=True)
class RowKey:
    """Keyed digests of the input row of a decision, with which `erase` finds other decisions of that row.

    `cells` maps the digest of each column name to the digest of its value, or to "" for a blank.
    `id_column` and `owner_column` are keys of `cells`. `key_id` identifies the ledger's secret key.
    """

    key_id: str
    cells: FrozenMap[str]
    id_column: str | None = None
    owner_column: str | None = None


class Identity(NamedTuple):
    """A subject's id, the id of the person whom it is about, and its input row."""

    subject_id: str | None = None
    owner: str | None = None
    row: InputRow | RowKey | None = None


EMPTY_IDENTITY = Identity()


def build_identity_function(
    get_subject_id: Callable[[Any], object] | None, get_owner: Callable[[Any], object] | None
) -> Callable[[Any], Identity]:
    """Return a function that builds a subject's `Identity` with these getters."""

    def identify_subject(subject: object) -> Identity:
        subject_id = serialize_id(get_subject_id(subject)) if get_subject_id else None
        owner = serialize_id(get_owner(subject)) if get_owner else None
        cells = extract_cells(subject)
        row = InputRow(cells, _find_column(cells, subject_id), _find_column(cells, owner))
        return Identity(subject_id, owner, row if cells else None)

    return identify_subject


def identify_anonymous_subject(subject: object) -> Identity:
    """Return the identity of a subject that has no id and no owner. Never raises."""
    cells = extract_cells(subject)
    return Identity(row=InputRow(cells)) if cells else EMPTY_IDENTITY


def extract_cells(subject: object) -> dict[str, str]:
    """Extract a subject's scalar values, breadth first. Never raises.

    Args:
        subject: Any value. Secrets and iterators in it are not read, and no property is evaluated.

    Returns:
        Each value as text, by field path.
    """
    if type(subject) is str:
        return {"": subject}
    if type(subject) is dict and len(subject) <= MAX_ROW_CELLS:
        # Most table rows are flat, and this path is several times faster than the general one.
        string_cells = {name: value for name, value in subject.items() if type(name) is type(value) is str}
        if len(string_cells) == len(subject):
            return string_cells
    cells: dict[str, str] = {}
    queue: deque[tuple[str, object, int]] = deque([("", subject, 0)])
    remaining_count = MAX_ROW_CELLS
    while queue:
        path, value, depth = queue.popleft()
        if type(value) is str:
            cells[path] = value
            continue
        # A user's container or scalar subclass can raise any exception. That value is then omitted.
        with suppress(Exception):
            if is_secret_type(type(value)):
                continue
            if value is None or isinstance(value, _SCALAR_TYPES) or _is_numpy_scalar(value):
                cells[path] = serialize_id(value) or ""
            elif depth < _MAX_NESTING_DEPTH:
                for name, member in islice(_get_members(value, depth), remaining_count):
                    queue.append((f"{path}.{name}" if depth else str(name), member, depth + 1))
                    remaining_count -= 1
    return cells


def _is_numpy_scalar(value: Any) -> bool:
    return type(value).__module__ == "numpy" and value.shape == ()


def _get_members(value: Any, depth: int) -> Iterable[tuple[object, object]]:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return zip(value._fields, value, strict=True)
    if isinstance(value, list | tuple):
        # A long nested sequence, such as an embedding, is expensive to hash and is not an identifier.
        return enumerate(value) if depth == 0 or len(value) <= _MAX_NESTED_SEQUENCE_LENGTH else ()
    if (fields := get_field_values(value)) is not None:
        return fields.items()
    return [(name, member) for name, member in vars(value).items() if not name.startswith("_")]


def _find_column(cells: Mapping[str, str], cell_text: str | None) -> str | None:
    """Return the only column whose cell equals `cell_text`, or `None` if there is not exactly one."""
    columns = [column for column, text in cells.items() if text == cell_text]
    return columns[0] if len(columns) == 1 else None


def normalize_identifier(identifier: str) -> str:
    """Remove differences in surrounding whitespace, Unicode composition and an email address's case."""
    identifier = normalize("NFC", identifier.strip())
    return identifier.lower() if "@" in identifier else identifier


def serialize_id(value: object) -> str | None:
    """Return an id as the text that the ledger stores, or `None` if it is blank."""
    if type(value) is str and value.isascii():
        return value if value.strip() else None
    if type(value) is int and value.bit_length() < 64:
        return str(value)
    # All secrets have the same mask, so a secret is not a valid id.
    if not is_secret_type(type(value)):
        with suppress(InputError, UnicodeError):
            state = freeze_value(value)
            # A dataframe converts an integer column that has a missing value to floats.
            state = int(state) if isinstance(state, float) and state.is_integer() else state
            return None if is_blank(state) else format_state(state).encode().decode()
    raise InputError(f"An id or an owner must be text or a number; got {type(value).__name__}.")
