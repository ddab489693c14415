"""CSV and TSV: dialect detection, the reader, and a writer that escapes spreadsheet formulas."""

import codecs
import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, dropwhile, islice, pairwise
from types import SimpleNamespace
from typing import IO, Any

from adjudge.core.errors import InputError
from adjudge.core.formatting import format_option
from adjudge.tables.base import OutputSpec, Row, TableWriter
from adjudge.tables.columns import FORMULA_PREFIX, CellError, as_text, assign_column_names, has_names
from adjudge.tables.header import (
    MAX_SAMPLE_RECORDS,
    GridTable,
    Record,
    find_header_index,
    get_used_width,
    is_header_like,
    is_prose,
    sample_records,
)
from adjudge.tables.number_formats import FormattedCell
from adjudge.tables.text import MAX_ROW_CHARS, RowTooLongError, TextFile

_SEPARATORS = ",;\t|"
# No decoded file contains a surrogate, so with this separator every line is one cell.
_NO_SEPARATOR = "\udfff"
_SEPARATOR_DECLARATION = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*\s*', re.IGNORECASE)
_MAX_SAMPLE_CHARS = 1 << 20
_MAX_ID_DIGITS = 20
# With no letters except for an exponent or a phone extension, a cell cannot call a function or reference a cell.
_NUMBER_OR_PHONE = re.compile(r"\s*[+-][$€£¥]?[\d ().,/-]*(?:(?<=\d)[eE][+-]?\d+|(?<=\d) ?(?:x|ext\.? ?)\d+|[%€$£¥])?")
# A number format or a formula can make a cell display any text.
_TEXT_TYPES = (str, CellError, FormattedCell)


@dataclass(frozen=True, slots=True)
class Dialect:
    """The syntax of a delimited file.

    Attributes:
        is_declared: Whether the first line is Excel's `sep=` declaration.
        has_initial_space: Whether a space follows every separator.
        has_quoting: Whether quotes delimit cells. If not, they are literal characters.
    """

    separator: str
    is_declared: bool = False
    has_initial_space: bool = False
    has_quoting: bool = True


class RecordReader:
    """A `csv.reader` that accepts records of up to `MAX_ROW_CHARS` characters.

    After a `csv.Error`, iterating again resumes at the next line.

    Attributes:
        lines: The physical lines of the current record.
        char_count: The total length of those lines.
    """

    def __init__(self, lines: Iterable[str], dialect: Dialect, *, strict: bool) -> None:
        self.lines: list[str] = []
        self.char_count = 0
        self._skipped_line_count = int(dialect.is_declared)
        self._field_size_limit = csv.field_size_limit()
        self._threshold_chars = min(self._field_size_limit, MAX_ROW_CHARS)
        self._reader = csv.reader(
            self._track_lines(lines),
            delimiter=dialect.separator,
            skipinitialspace=dialect.has_initial_space,
            quoting=csv.QUOTE_MINIMAL if dialect.has_quoting else csv.QUOTE_NONE,
            strict=strict,
        )

    @property
    def line_number(self) -> int:
        """The number of the current record's first line, counting a `sep=` line that the caller skipped."""
        return self._skipped_line_count + self._reader.line_num - len(self.lines) + 1

    def __iter__(self) -> Iterator[list[str]]:
        while True:
            self.lines, self.char_count = [], 0
            try:
                record = next(self._reader, None)
            finally:
                if self.char_count > self._threshold_chars:
                    csv.field_size_limit(self._field_size_limit)
            if record is None:
                return
            yield record

    def _track_lines(self, lines: Iterable[str]) -> Iterator[str]:
        for line in lines:
            self.char_count += len(line)
            if self.char_count > self._threshold_chars:
                if self.char_count > MAX_ROW_CHARS:
                    raise csv.Error(f"The record exceeds the limit of {MAX_ROW_CHARS:,} characters.")
                # The csv module has one limit per process. It is restored as soon as this record is parsed.
                csv.field_size_limit(MAX_ROW_CHARS)
            self.lines.append(line)
            yield line


@dataclass(frozen=True, slots=True)
class DialectCandidate:
    """A dialect, and the first records of a file as parsed with it."""

    dialect: Dialect
    header: Record
    data_records: Sequence[Record]
    title_records: Sequence[Record] = ()

    @property
    def width_match_ratio(self) -> float:
        """The fraction of data records that have as many cells as the header."""
        width, min_width = len(self.header), get_used_width(self.header)
        match_count = sum(get_used_width(record) <= width and len(record) >= min_width for record in self.data_records)
        return match_count / len(self.data_records) if self.data_records else 1.0

    @property
    def is_tabular(self) -> bool:
        # Lines of prose with one comma each have a space after it.
        is_regular = bool(self.data_records) and self.width_match_ratio == 1 and not self.dialect.has_initial_space
        return is_regular and is_header_like(self.header)

    @property
    def has_header_in_title(self) -> bool:
        """Whether a title record is the actual header, with another separator that most later lines also contain."""
        join_cells = self.dialect.separator.join
        lines = [join_cells(record) for record in (self.header, *self.data_records)]
        for separator in _SEPARATORS.replace(self.dialect.separator, ""):
            if separator in lines[0] and 2 * sum(separator in line for line in lines) > len(lines):
                titles = (join_cells(record).split(separator) for record in self.title_records)
                # A title such as "Tickets, March" has a comma without being a header.
                if any(get_used_width(cells) > 1 and not (separator == "," and is_prose(cells)) for cells in titles):
                    return True
        return False


def detect_dialect(
    file: TextFile, expected_columns: Sequence[str], default_separator: str, *, has_header: bool = True
) -> DialectCandidate:
    """Return the candidate with `expected_columns`, or else the most regular. `default_separator` breaks ties."""
    with closing(file.iter_lines(newline="")) as stream:
        first_line = next(stream, "")
        lines = list(_iter_sample_lines(dropwhile(str.isspace, chain([first_line], stream))))
    if declaration := _SEPARATOR_DECLARATION.fullmatch(first_line):
        return _build_candidate(lines[1:], Dialect(declaration[1], is_declared=True), expected_columns)

    def score_candidate(candidate: DialectCandidate) -> tuple[float, ...]:
        header, records = candidate.header, candidate.data_records
        if has_header:
            regularity = len(header) > 1, candidate.width_match_ratio, len(header), not candidate.title_records
            # An incorrect separator can parse the header as a title and the first row as the header.
            return has_names(header, expected_columns), not candidate.has_header_in_title, *regularity
        # With no header to confirm a separator, prose must not be split.
        is_regular = len(set(map(len, records))) <= 1 and not any(map(is_prose, records[:1]))
        return has_names(header, expected_columns), is_regular, len(header)

    dialects = map(Dialect, dict.fromkeys(default_separator + _SEPARATORS + _NO_SEPARATOR))
    if not has_header:
        return max((_build_headerless_candidate(lines, dialect) for dialect in dialects), key=score_candidate)
    *candidates, single_column_candidate = (_build_candidate(lines, dialect, expected_columns) for dialect in dialects)
    candidates = [candidate for candidate in candidates if len(candidate.header) > 1]
    return max([*candidates, single_column_candidate], key=score_candidate)


def _iter_sample_lines(lines: Iterable[str]) -> Iterator[str]:
    char_count = 0
    for index, line in enumerate(lines):
        yield line[:_MAX_SAMPLE_CHARS]
        char_count += len(line)
        if char_count > _MAX_SAMPLE_CHARS or index > 10 * MAX_SAMPLE_RECORDS:
            return


def _build_candidate(lines: Sequence[str], dialect: Dialect, expected_columns: Sequence[str]) -> DialectCandidate:
    records = sample_records(RecordReader(lines, dialect, strict=False))
    header_index = find_header_index(records, expected_columns)
    if header_index is None:
        return DialectCandidate(dialect, (), ())
    header, *data_records = filter(get_used_width, records[header_index:])
    if not dialect.has_initial_space and _has_initial_space(header, data_records):
        return _build_candidate(lines, replace(dialect, has_initial_space=True), expected_columns)
    return DialectCandidate(dialect, header, data_records, title_records=records[:header_index])


def _build_headerless_candidate(lines: Sequence[str], dialect: Dialect) -> DialectCandidate:
    records = list(filter(get_used_width, sample_records(RecordReader(lines, dialect, strict=False))))
    header, _ = assign_column_names(dict.fromkeys(range(max(map(len, records), default=0)), ""), source_name="")
    return DialectCandidate(dialect, header, records)


def _has_initial_space(header: Record, data_records: Sequence[Record]) -> bool:
    space_flags = [cell.startswith(" ") for record in data_records for cell in record[1:] if cell]
    return len(header) > 1 and header[1].startswith(" ") and 2 * sum(space_flags) > len(space_flags)


class _QuoteError(InputError):
    """A cell starts with a quote and does not end with one."""


class DelimitedTable(GridTable):
    """A CSV or TSV file."""

    is_text_only = True
    fill_value = ""

    def __init__(self, file: TextFile, dialect: Dialect, expected_columns: Sequence[str], *, has_header: bool) -> None:
        super().__init__(file.source, expected_columns, has_header=has_header)
        self._file = file
        self._ambiguous_line_number: int | None = None
        try:
            self._scan_with_dialect(dialect)
        except _QuoteError, RowTooLongError:
            if self._try_unquoted_dialect(dialect):
                return
            raise
        if self._ambiguous_line_number is None or self._try_unquoted_dialect(dialect):
            return
        if self._dialect != dialect:
            self._scan_with_dialect(dialect)
        self.notes += (
            f"{self.name}, line {self._ambiguous_line_number}: a quoted cell spans lines that each resemble a "
            'row. If they are rows, quote the cell and double each quote inside it ("").',
        )

    def _scan_with_dialect(self, dialect: Dialect) -> None:
        self._dialect, self.notes = dialect, ()
        self._scan_file()

    def _try_unquoted_dialect(self, dialect: Dialect) -> bool:
        """Rescan a TSV file with literal quotes, as a database exports it. Return whether every row is complete."""
        if dialect.separator != "\t":
            return False
        try:
            self._scan_with_dialect(replace(dialect, has_quoting=False))
        except InputError:
            return False
        self.notes += (f"{self.name}: every line has all its cells, so quotes were read as text.",)
        return True

    def _iter_records(self) -> Iterator[Record]:
        with closing(self._file.iter_lines(newline="")) as lines:
            record_lines = islice(lines, int(self._dialect.is_declared), None)
            self._reader = reader = RecordReader(record_lines, self._dialect, strict=True)
            while True:
                try:
                    for record in reader:
                        if len(reader.lines) > 1:
                            self._check_multiline_record(record, reader)
                        yield record
                    return
                except csv.Error as error:
                    if reader.char_count > MAX_ROW_CHARS:
                        raise RowTooLongError(self.name, reader.line_number) from None
                    is_quote_closed = len(reader.lines) == 1 and "expected after" in str(error)
                    if not (is_quote_closed and self._dialect.separator == _NO_SEPARATOR):
                        raise self._create_quote_error(reader) from error
                # A line of prose may start with a quotation.
                yield [reader.lines[0].rstrip("\r\n")]

    def _check_multiline_record(self, record: Record, reader: RecordReader) -> None:
        """Detect two stray quotes that enclose other rows, which is valid CSV syntax."""
        separator, lines = self._dialect.separator, reader.lines
        if len(record) == 1 or {line.count(separator) for line in lines if line.strip()} != {len(record) - 1}:
            return
        # Prose often has a comma on each line, so in CSV only consecutive row ids show that lines are rows.
        row_ids = [line.partition(separator)[0] for line in lines]
        is_numeric = all(row_id.isdecimal() and len(row_id) < _MAX_ID_DIGITS for row_id in row_ids)
        if is_numeric and all(row_id + 1 == next_id for row_id, next_id in pairwise(map(int, row_ids))):
            raise self._create_quote_error(reader)
        if separator == "\t" or not any(f"{separator} " in line for line in lines[1:]):
            self._ambiguous_line_number = self._ambiguous_line_number or reader.line_number

    def _create_quote_error(self, reader: RecordReader) -> _QuoteError:
        return _QuoteError(
            f"{self.name}, line {reader.line_number}: a cell opens with a quote that is not closed at its end. "
            f'Close it, and double each quote inside the cell (""). {_format_text_hint()}'
        )

    def _check_width(self, record: Record, width: int) -> None:
        if get_used_width(record) > width or not self._dialect.has_quoting:
            raise InputError(
                f"{self.name}, line {self._reader.line_number}: the row has {len(record)} cells and the header has "
                f"{width}. Quote any cell that contains {self._dialect.separator!r}, or add the extra column to the "
                f"header. {_format_text_hint()}"
            )


def _format_text_hint() -> str:
    return f"If each line is one text, use {format_option('format')} text."


class DelimitedWriter(TableWriter):
    """Writes CSV or TSV that a spreadsheet decodes correctly and in which it evaluates no formula."""

    def __init__(self, file: IO[bytes], output: OutputSpec, separator: str, *, should_escape: bool) -> None:
        super().__init__(file, output)
        output.check_utf8_encodable()
        self._should_escape = should_escape
        stream = SimpleNamespace(write=self._write_line)
        # Excel parses a file that starts with the letters ID as SYLK.
        is_sylk_like = "".join(output.columns[:1]).startswith("ID")
        self._writer = csv.writer(stream, delimiter=separator)
        header_writer = csv.writer(stream, delimiter=separator, quoting=csv.QUOTE_ALL) if is_sylk_like else self._writer
        header_writer.writerow(map(self._format_cell, output.columns))

    def _write_row(self, row: Row) -> None:
        self._writer.writerow([self._format_cell(row.get(column)) for column in self._output.columns])

    def _write_line(self, line: str) -> None:
        # Excel needs a byte-order mark to detect UTF-8. Other programs mishandle one, so ASCII output has none.
        if not line.isascii():
            self.prefix = codecs.BOM_UTF8
        self._file.write(line.encode())

    def _format_cell(self, cell: Any) -> str:
        text = cell if type(cell) is str else as_text(cell)
        is_formula = FORMULA_PREFIX.match(text) and isinstance(cell, _TEXT_TYPES)
        if is_formula and self._should_escape and not _NUMBER_OR_PHONE.fullmatch(text.rstrip()):
            self.escaped_count += 1
            return f"'{text}"
        return text
