"""JSON Lines and JSON arrays: a streaming reader that parses numbers exactly, and the writers.

The standard decoder is used, because ijson replaces a lone surrogate with "?" and rejects NaN.
"""

import json
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any, TextIO

from adjudge.core.errors import InputError
from adjudge.tables.base import TEXT_COLUMN, FileTable, Row, TableWriter
from adjudge.tables.columns import as_json, has_names, truncate_text
from adjudge.tables.number_formats import get_displayed_value
from adjudge.tables.text import MAX_ROW_CHARS, RowTooLongError, TextFile

# Far below the recursion limit, so that a row that can be read can also be written.
_MAX_DEPTH = 256
_CHUNK_CHARS = 1 << 16
_MAX_TOKEN_CHARS = 16
# A byte-order mark appears between rows when files are concatenated.
_NON_WHITESPACE = re.compile(r"[^ \t\r\n\ufeff]")
_UNTERMINATED_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+\\?\Z', re.DOTALL)
_MAX_DEPTH_MESSAGE = f"the row is nested more than {_MAX_DEPTH} levels deep"


class JsonStream:
    """An iterator over JSON Lines or the items of a JSON array, which buffers about one value at a time.

    Args:
        stream: The document.
        name: The file's name in messages.
        should_validate: Whether to reject duplicate keys and excessive nesting.
    """

    def __init__(self, stream: TextIO, name: str, *, should_validate: bool) -> None:
        self._stream, self._name, self._should_validate = stream, name, should_validate
        pairs_hook = _reject_duplicate_keys if should_validate else None
        self._raw_decode = json.JSONDecoder(parse_float=_parse_exact_number, object_pairs_hook=pairs_hook).raw_decode
        self._buffer = ""
        self._offset = self._row_offset = self._consumed_line_count = 0

    def __iter__(self) -> Iterator[Any]:
        while char := self._peek_char():
            if char == "[":
                yield from self._iter_items()
            else:
                yield self._read_value()

    def iter_members(self) -> Iterator[tuple[str, Iterator[Any] | None]]:
        """Stream a document that is a single object. Yield nothing if it does not start with an object.

        Yields:
            Each key, with an iterator over the items if its value is an array, or else `None`.

        Raises:
            RowTooLongError: Other values follow the object, so it is a row and not an envelope.
        """
        if self._peek_char() != "{":
            return
        self._offset += 1
        while self._peek_char() != "}":
            key = str(self._read_value())
            self._consume_char(":")
            if self._peek_char() == "[":
                yield key, (items := self._iter_items())
                deque(items, maxlen=0)
            else:
                self._read_value()
                yield key, None
            if self._peek_char() != "}":
                self._consume_char(",")
        self._consume_char("}")
        if self._peek_char():
            raise RowTooLongError(self._name, 1)

    def create_error(self, cause: str) -> InputError:
        """Return an error that names the line of the current row."""
        return InputError(f"{self._name}, line {self._get_line_number()}: {cause}. Fix or remove that row.")

    def _get_line_number(self) -> int:
        return self._consumed_line_count + self._buffer.count("\n", 0, self._row_offset) + 1

    def _consume_char(self, char: str) -> None:
        if self._peek_char() != char:
            raise self.create_error(f"this is not valid JSON (expecting {char!r})")
        self._offset += 1

    def _check_row_length(self, end: int) -> None:
        if end - self._offset > MAX_ROW_CHARS:
            raise RowTooLongError(self._name, self._get_line_number())

    def _iter_items(self) -> Iterator[Any]:
        self._offset += 1
        while (char := self._peek_char()) != "]":
            if not char:
                raise self.create_error("the file ends before its array is closed, so it may be truncated")
            yield self._read_value()
            if (char := self._peek_char()) == ",":
                self._offset += 1
            elif char not in ("]", ""):
                raise self.create_error("a comma is missing between two rows")
        self._offset += 1

    def _peek_char(self) -> str:
        """Advance to the next non-whitespace character and return it, or "" at the end of the file."""
        while not (char_match := _NON_WHITESPACE.search(self._buffer, self._offset)):
            if not self._read_chunk():
                return ""
        self._row_offset = self._offset = char_match.start()
        return char_match[0]

    def _read_chunk(self) -> bool:
        # Doubling the buffer makes the total cost of retrying a long row linear in its length.
        chunk = self._stream.read(max(_CHUNK_CHARS, len(self._buffer) - self._offset))
        if chunk:
            self._consumed_line_count += self._buffer.count("\n", 0, self._offset)
            self._buffer = self._buffer[self._offset :] + chunk
            self._row_offset = self._offset = 0
        return bool(chunk)

    def _read_value(self) -> Any:
        value, end = self._decode_value()
        self._check_row_length(end)
        if self._should_validate and end - self._offset > _MAX_DEPTH:
            # Counting brackets is much cheaper than traversing the value.
            bracket_count = self._buffer.count("[", self._offset, end) + self._buffer.count("{", self._offset, end)
            if bracket_count > _MAX_DEPTH and _compute_depth(value) > _MAX_DEPTH:
                raise self.create_error(_MAX_DEPTH_MESSAGE)
        self._offset = end
        return value

    def _decode_value(self) -> tuple[Any, int]:
        while True:
            try:
                value, end = self._raw_decode(self._buffer, self._offset)
            except json.JSONDecodeError as error:
                is_near_end = len(self._buffer) - error.pos < _MAX_TOKEN_CHARS
                if is_possibly_truncated := is_near_end or _UNTERMINATED_STRING.match(self._buffer, error.pos):
                    self._check_row_length(len(self._buffer))
                if not (is_possibly_truncated and self._read_chunk()):
                    cause = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise self.create_error(f"this is not valid JSON ({cause[0].lower()}{cause[1:]})") from None
            except RecursionError:
                raise self.create_error(_MAX_DEPTH_MESSAGE) from None
            except InputError as error:
                raise self.create_error(str(error)) from None
            except ValueError, ArithmeticError:
                raise self.create_error("a number is too long to parse; quote it as a string") from None
            else:
                # A number that ends near the end of the buffer may continue in the next chunk.
                if len(self._buffer) - end >= _MAX_TOKEN_CHARS or not self._read_chunk():
                    return value, end


def _parse_exact_number(text: str) -> float | Decimal:
    float_value = float(text)
    return float_value if repr(float_value) == text else Decimal(text)


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise InputError(f'the key "{truncate_text(key)}" appears twice in one object')
    return members


def _compute_depth(value: Any) -> int:
    depth, nodes = 0, [value]
    while nodes := [item for item in nodes if isinstance(item, dict | list)]:
        depth += 1
        nodes = [child for item in nodes for child in (item.values() if isinstance(item, dict) else item)]
    return depth


class _SparseRow(dict[str, Any]):
    """A row that lacks some of the file's keys. They read as None, and are omitted when it is written."""

    def __missing__(self, key: str) -> None:
        return None


class JsonTable(FileTable):
    """A JSON Lines file, a JSON array, or an object with one array of rows."""

    is_json = True

    def __init__(self, file: TextFile, expected_columns: Sequence[str], *, is_json_lines: bool) -> None:
        super().__init__(file.source)
        self._file = file
        self._envelope_key: str | None = None
        is_envelope_allowed = bool(expected_columns) or not is_json_lines
        try:
            self._scan_file()
        except RowTooLongError:
            if not (is_envelope_allowed and self.row_count == 0 and self._unwrap_envelope(expected_columns)):
                raise
        else:
            if is_envelope_allowed and self.row_count == 1:
                self._unwrap_envelope(expected_columns)

    def _scan_file(self) -> None:
        merged_row: Row = {}
        self.row_count = 0
        for row in self._iter_objects(should_validate=True):
            merged_row.update(row)
            self.row_count += 1
        self.columns = tuple(merged_row)

    def _unwrap_envelope(self, expected_columns: Sequence[str]) -> bool:
        """Rescan an API envelope such as `{"tickets": [...], "count": 2}`. Return whether the file is one."""
        with self._file.open_stream() as stream:
            members = [
                (key, items is not None and {type(item) for item in items} == {dict})
                for key, items in JsonStream(stream, self.name, should_validate=True).iter_members()
            ]
        keys = [key for key, _ in members]
        array_keys = [key for key, has_rows in members if has_rows]
        if len(array_keys) != 1 or keys.count(array_keys[0]) > 1 or has_names(keys, expected_columns):
            return False
        self._envelope_key = array_keys[0]
        self.notes += (f'{self.name}: read the rows under "{truncate_text(array_keys[0])}" and skipped other keys.',)
        self._scan_file()
        return True

    def _iter_objects(self, *, should_validate: bool) -> Iterator[Row]:
        with self._file.open_stream() as stream:
            json_stream = JsonStream(stream, self.name, should_validate=should_validate)
            if self._envelope_key is not None:
                yield from (next(items for key, items in json_stream.iter_members() if key == self._envelope_key) or ())
                return
            for value in json_stream:
                if isinstance(value, dict):
                    yield value
                elif isinstance(value, str):
                    yield {TEXT_COLUMN: value}
                else:
                    raise json_stream.create_error(
                        'a row must be an object, such as {"text": "..."}, or a string; '
                        f"got {truncate_text(as_json(value, allow_nan=True))}"
                    )

    def iter_rows(self) -> Iterator[Row]:
        self._check_file_unchanged()
        width = len(self.columns)
        for row in self._iter_objects(should_validate=False):
            yield row if len(row) == width else _SparseRow(row)


class JsonLinesWriter(TableWriter):
    """Writes one JSON object per line."""

    def _write_row(self, row: Row) -> None:
        self._file.write(self._encode_row(row) + b"\n")

    def _encode_row(self, row: Row) -> bytes:
        if self._output.table.has_number_formats:
            row = {column: get_displayed_value(cell) for column, cell in row.items()}
        text = as_json(row, allow_nan=self._output.table.is_json)
        if not text.isascii():
            # Some programs treat these characters as line breaks, although JSON does not.
            text = text.replace("\u2028", r"\u2028").replace("\u2029", r"\u2029").replace("\x85", r"\u0085")
        # Python's escape for a lone surrogate is also JSON's.
        return text.encode(errors="backslashreplace")


class JsonArrayWriter(JsonLinesWriter):
    """Writes a JSON array of objects."""

    _has_rows = False

    def _write_row(self, row: Row) -> None:
        self._file.write((b",\n" if self._has_rows else b"[\n") + self._encode_row(row))
        self._has_rows = True

    def finalize_file(self) -> None:
        self._file.write(b"\n]\n" if self._has_rows else b"[]\n")


class PipeWriter(JsonLinesWriter):
    """Writes JSON Lines and flushes each row, so that a downstream process receives it immediately."""

    def _write_row(self, row: Row) -> None:
        super()._write_row(row)
        self._file.flush()
