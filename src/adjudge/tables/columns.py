"""Cell conversion and normalization, and the lookup of column and sheet names."""

import base64
import datetime as dt
import difflib
import math
import re
import shlex
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import simplejson

from adjudge.core.errors import InputError
from adjudge.core.formatting import format_truncated_list
from adjudge.tables.number_formats import FormattedCell

FORMULA_PREFIX = re.compile(r"[\s\0]*[=+\-@]")
"""The start of a cell that a spreadsheet would evaluate as a formula."""

_FORMULA_ESCAPE = re.compile(rf"'+(?={FORMULA_PREFIX.pattern})")
_MAX_LISTED_NAMES = 40
_MAX_QUOTED_CHARS = 80


@dataclass(frozen=True, slots=True)
class CellError:
    """A cell with no usable value, such as `#N/A` or a formula that was never calculated.

    Attributes:
        text: The displayed text, which is also written to an output file.
        message: The cause, with the cell's address. A row that reads the cell fails with it.
    """

    text: str
    message: str

    def __str__(self) -> str:
        return self.text


def create_cell_error(text: str, row_index: int, column_index: int, file_name: str, cause: str = "") -> CellError:
    """Return the error of the cell that displays `text`. `cause` describes its content, by default as `text`."""
    address = format_cell_address(row_index, column_index)
    return CellError(text, f"Cell {address} of {file_name} contains {cause or f'the error {text}'}.")


def format_cell_address(row_index: int, column_index: int) -> str:
    """Return a cell's address in A1 notation from zero-based indexes."""
    letters = ""
    while column_index >= 0:
        letters = chr(ord("A") + column_index % 26) + letters
        column_index = column_index // 26 - 1
    return f"{letters}{row_index + 1}"


def normalize_cell_text(cell: str) -> str:
    """Strip whitespace and any apostrophe that escapes a formula, then apply `normalize_text`."""
    text = cell.strip()
    if escape_match := _FORMULA_ESCAPE.match(text):
        text = text[escape_match.end() :].lstrip()
    return normalize_text(text)


def normalize_text(text: str) -> str:
    """Convert `text` to NFC, no-break spaces to spaces, and line endings to LF."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).replace("\xa0", " ")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def as_text(cell: Any) -> str:
    """Convert a cell to a string, for a format that lacks its type."""
    match cell:
        case str():
            return cell
        case None:
            return ""
        case bool():
            return "true" if cell else "false"
        case int() | float():
            return cell.text if isinstance(cell, FormattedCell) else str(cell)
        case dt.date() | dt.time():
            return cell.isoformat()
        case bytes():
            return base64.b64encode(cell).decode()
        case dict() | list() | tuple():
            return as_json(cell, allow_nan=True)
    return str(cell)


_ENCODERS = {
    # With encoding=None, bytes are passed to `default` undecoded.
    allow_nan: simplejson.JSONEncoder(ensure_ascii=False, allow_nan=allow_nan, encoding=None, default=as_text)  # type: ignore[arg-type]
    for allow_nan in (False, True)
}


def as_json(value: Any, *, allow_nan: bool) -> str:
    """Encode `value` as one line of JSON, with exact decimals. `allow_nan` permits non-standard NaN and Infinity."""
    try:
        return _ENCODERS[allow_nan].encode(value)
    except TypeError, ValueError:
        return _ENCODERS[allow_nan].encode(_replace_unencodable_values(value, allow_nan))


def _replace_unencodable_values(value: Any, allow_nan: bool) -> Any:
    """Convert keys to text, NaN to null and infinities to text. simplejson would make infinities null too."""
    match value:
        case float() if not (allow_nan or math.isfinite(value)):
            return None if math.isnan(value) else as_json(value, allow_nan=True)
        case Mapping():
            return {as_text(key): _replace_unencodable_values(item, allow_nan) for key, item in value.items()}
        case list() | tuple():
            return [_replace_unencodable_values(item, allow_nan) for item in value]
    return value


def normalize_name(name: str) -> str:
    """Return a comparison key for `name` that ignores case, spacing and Unicode normalization form."""
    return " ".join(unicodedata.normalize("NFKC", normalize_cell_text(name)).casefold().split())


def has_names(cells: Iterable[object], names: Sequence[str]) -> bool:
    """Return whether `names` is non-empty and every name matches one of `cells`."""
    return bool(names) and set(map(normalize_name, names)) <= {normalize_name(str(cell)) for cell in cells}


def find_name(requested_name: str, names: Sequence[str], *, source_name: str, kind: str, flag: str) -> str:
    """Look up a name exactly, or else by `normalize_name`.

    Args:
        requested_name: The name as the user specified it.
        names: The names that exist.
        source_name: The container of `names`, for error messages.
        kind: What `names` identify, such as "column" or "sheet".
        flag: The option that supplied `requested_name`.

    Returns:
        The matching element of `names`.

    Raises:
        InputError: No name matches, or several do.
    """
    if requested_name in names:
        return requested_name
    key = normalize_name(requested_name)
    matches = [name for name in names if normalize_name(name) == key]
    if len(matches) == 1:
        return matches[0]
    if matches:
        formatted_matches = ", ".join(f'"{name}"' for name in matches)
        raise InputError(
            f'{source_name} has several {kind}s like "{requested_name}": {formatted_matches}. Set {flag} to one.'
        )
    if not names:
        raise InputError(f'{source_name} has no {kind} "{requested_name}": it is empty.')
    names_by_key = {normalize_name(name): name for name in names}
    similar_keys = difflib.get_close_matches(key, names_by_key, n=1) or [
        candidate for candidate in names_by_key if key in re.split(r"[\W_]+", candidate)
    ]
    hint = f" Did you mean {flag} {shlex.quote(names_by_key[similar_keys[0]])}?" if similar_keys else ""
    raise InputError(f'{source_name} has no {kind} "{requested_name}". Its {kind}s are: {format_names(names)}.{hint}')


def format_names(names: Sequence[str]) -> str:
    return format_truncated_list(names, _MAX_LISTED_NAMES, truncate_text)


def truncate_text(text: str) -> str:
    """Shorten `text` for a message, and replace its unprintable characters with spaces."""
    printable_text = "".join(char if char.isprintable() else " " for char in text[:_MAX_QUOTED_CHARS])
    return printable_text if len(text) <= _MAX_QUOTED_CHARS else f"{printable_text}…"


def assign_column_names(headers: dict[int, str], source_name: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return a unique name for each of `headers`, which are keyed by column index, and a note per generated name."""
    used_names = set(headers.values())
    names: dict[str, None] = {}
    last_suffixes: dict[str, int] = defaultdict(lambda: 1)
    notes = []
    for index, header in headers.items():
        name = base_name = header or f"column_{index + 1}"
        if not header or header in names:
            while name in used_names:
                last_suffixes[base_name] += 1
                name = f"{base_name}_{last_suffixes[base_name]}"
            used_names.add(name)
            reason = f'repeats the header "{truncate_text(header)}"' if header else "has no header"
            notes.append(f'{source_name}: column {index + 1} {reason}, so it is named "{truncate_text(name)}".')
        names[name] = None
    return tuple(names), tuple(notes)
