"""Header detection for sheets and delimited files, and the base class of their readers.

A record is a list of cells as the file stores it. It may be a title, a header, a data row or a totals row.
"""

import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import dropwhile, islice, repeat, takewhile
from statistics import mode
from typing import Any, ClassVar

from adjudge.core.errors import InputError
from adjudge.core.formatting import format_count, format_option, format_truncated_list
from adjudge.tables.base import FileTable, InputSource, Row
from adjudge.tables.columns import (
    CellError,
    as_text,
    assign_column_names,
    create_cell_error,
    format_names,
    has_names,
    normalize_name,
    truncate_text,
)

type Record = Sequence[Any]

MAX_SAMPLE_RECORDS = 200

_MAX_TITLE_RECORDS = 30
_MAX_NAME_CHARS = 80
_MAX_LISTED_ROWS = 5
# Concatenating files leaves a byte-order mark, and so unparsed quotes, in a repeated header's first cell.
_HEADER_PADDING = '\ufeff" '
_NUMBER_OR_DATE = re.compile(r"[\d\s.,:/+%-]+")
_TOTAL_LABEL = re.compile(r"\s*((grand )?totals?|sum(me)?|totaa?le?|gesamt|ergebnis|итого|[合总]计|合計)[\s:]*", re.I)
_COLUMN_NOUN = re.compile(
    r"(text|body|bodies|content|message|msg|comment|feedback|review|description|note|subject|title|summary"
    r"|summaries|question|answer|response|reply|replies|ticket|sentence|tweet|post|e-?mail|name|input|prompt"
    r"|item|reason|remark|verbatim|query|queries|utterance|transcript|headline|label|value|url)s?"
)
_IDENTIFIER = re.compile(r"[^\W\d]\w*[_.]\w+|[A-Za-z][a-z]+([A-Z][a-z]*)+|[A-Z]\d+")
# Words of short replies and of sentences. A sentence such as "Thanks for the reply" also ends in a column noun.
_MESSAGE_WORD = re.compile(
    r"thanks?|thx|hi|hey|hello|yes|no|none|nothing|ok(ay)?|help|stop|good|great|fine|bad|refund|cancel"
    r"|i|me|my|we|you|it|is|was|the|a|an|this|please|wrong|missing"
)
_QUALTRICS_LABELS = frozenset(["startdate", "enddate", "responseid", "recordeddate", "ipaddress"])
_IMPORT_ID = re.compile(r"""\{["']ImportId["']""")
_ERROR_VALUES = frozenset(
    ["#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "#SPILL!", "#CALC!", "#ERROR!"]
)
"""The values that a spreadsheet exports to CSV for a formula that failed."""


class GridTable(FileTable):
    """A file of records, with a header among the first few and the data rows after it.

    Attributes:
        fill_value: The value of the cells that a short record lacks.
    """

    fill_value: ClassVar[str | None] = None
    _first_column_index = 0
    """The file's column index for the first cell of each record."""

    def __init__(self, source: InputSource, expected_columns: Sequence[str], *, has_header: bool) -> None:
        super().__init__(source)
        self._expected_columns, self._has_header = expected_columns, has_header

    def iter_rows(self) -> Iterator[Row]:
        return (row for _, row in self.iter_numbered_rows())

    def iter_numbered_rows(self) -> Iterator[tuple[int, Row]]:
        """Yield each row with its spreadsheet row number, which counts the title, the header and empty rows."""
        self._check_file_unchanged()
        columns, column_indexes = self.columns, self._column_indexes
        width = column_indexes[-1] + 1 if column_indexes else 0
        has_gaps = width != len(column_indexes)
        for row_number, cells in islice(self._iter_data_records(), self.row_count):
            if len(cells) < width:
                cells = [*cells, *repeat(self.fill_value, width - len(cells))]
            if not _ERROR_VALUES.isdisjoint(cells):
                cells = [
                    create_cell_error(cell, row_number - 1, index, self.name) if cell in _ERROR_VALUES else cell
                    for index, cell in enumerate(cells, self._first_column_index)
                ]
            if has_gaps:
                cells = [cells[index] for index in column_indexes]
            yield row_number, dict(zip(columns, cells))  # noqa: B905 (strict= makes the call 40% slower)

    def find_column(self, name: str, *, flag: str) -> str:
        try:
            return super().find_column(name, flag=flag)
        except InputError as error:
            if self._is_header_plausible() or has_names(self.columns, [name]):
                raise
            raise InputError(f"{error} {_format_no_header_hint()}") from None

    def check_header(self) -> None:
        if not self._is_header_plausible():
            raise InputError(
                f"The first row of {self.name} may be data and not a header: {format_names(self.columns)}. "
                f"If it is a header, select a column with {format_option('column')}. {_format_no_header_hint()}"
            )

    def _is_header_plausible(self) -> bool:
        if not self._has_header or not self.columns:
            return True
        if len(self.columns) > 1:
            return is_header_like(self.columns)
        records = islice(self._iter_records(), self._header_row_number, self._sample_end_index)
        cells = (cell for record in records for cell in _get_nonblank_cells(record))
        return _is_column_name(self.columns[0], [truncate_text(as_text(cell).strip()) for cell in cells])

    @abstractmethod
    def _iter_records(self) -> Iterator[Record]:
        """Yield every record of the file, including the title and the header."""

    def _check_width(self, record: Record, width: int) -> None:
        """Raise `InputError` if `record`, whose length differs from the header's `width`, is ambiguous."""

    def _iter_data_records(self) -> Iterator[tuple[int, Record]]:
        records: Iterator[Record] = islice(self._iter_records(), self._header_row_number, None)
        if self._is_single_column:
            records = drop_trailing_blanks(records)
        for row_number, record in enumerate(records, self._header_row_number + 1):
            # The first operand is true for nearly every row, which avoids a Python-level call.
            has_data = (len(record) > 1 and any(record)) or self._is_single_column or _has_data(record)
            if has_data and row_number not in self._extra_header_row_numbers:
                yield row_number, record

    def _scan_file(self) -> None:
        """Find the header, and set `columns`, `row_count` and `notes`."""
        sample = sample_records(self._iter_records())
        leading_blank_count = sum(1 for _ in takewhile(_is_blank_record, self._iter_records()))
        header: Record
        if self._has_header:
            header_index = find_header_index(sample, self._expected_columns) or 0
            header = sample[header_index] if sample else []
        else:
            header_index, header = 0, [None] * max(map(len, sample), default=0)
        self._header_row_number = leading_blank_count + header_index + self._has_header
        self._sample_end_index = leading_blank_count + len(sample)
        self._is_single_column = len(header) == 1
        self._column_indexes, last_record = self._scan_records(header)
        headers = {index: as_text(header[index]).strip() for index in self._column_indexes}
        self.columns, rename_notes = assign_column_names(headers, self.name)
        if self._has_header:
            self.notes += (
                self._format_skipped_text_note("the text above the header", sample[:header_index]) + rename_notes
            )
        if row_numbers := sorted(self._extra_header_row_numbers):
            formatted_rows = format_truncated_list(row_numbers, _MAX_LISTED_ROWS, "row {:,}".format)
            self.notes += (
                f"{self.name}: skipped {format_count(len(row_numbers), 'extra header row')}: {formatted_rows}.",
            )
        if self.row_count > 1 and _is_totals_row(last_record, len(self.columns)):
            self.row_count -= 1
            self.notes += self._format_skipped_text_note("the row of totals", [last_record])
        elif _is_code_fence(last_record) and any(map(_is_code_fence, sample[:header_index])):
            self.row_count -= 1

    def _scan_records(self, header: Record) -> tuple[list[int], Record]:
        """Count the rows and find extra headers. Return the indexes of the used columns, and the last data record."""
        last_record: Record = ()
        width = len(header)
        blank_indexes = {index for index, cell in enumerate(header) if _is_blank_cell(cell)}
        names = _normalize_names(header)
        name_set = set(names) - {""}
        # Comparing one cell with the header's names avoids a full comparison for nearly every row.
        probe_index = next((index for index, name in enumerate(names) if name), width)
        self._extra_header_row_numbers = extra_row_numbers = set[int]()
        record_count = header_distance = previous_row_number = 0
        for row_number, record in self._iter_data_records():
            record_count += 1
            header_distance += 1
            if len(record) != width:
                self._check_width(record, width)
            probe_cell = record[probe_index] if probe_index < len(record) else None
            if (
                type(probe_cell) is str
                and probe_cell.strip(_HEADER_PADDING).casefold() in name_set
                and self._is_repeated_header(record, names, row_number)
            ):
                extra_row_numbers.add(row_number)
                header_distance = 0
            elif header_distance <= 2 and name_set and _is_import_id_row(record):
                extra_row_numbers.update([row_number, previous_row_number] if header_distance == 2 else [row_number])
            elif header_distance == 1 and name_set and _is_survey_label_row(record, header):
                extra_row_numbers.add(row_number)
            else:
                last_record = record
                if blank_indexes:
                    blank_indexes = {
                        index for index in blank_indexes if index >= len(record) or _is_blank_cell(record[index])
                    }
            previous_row_number = row_number
        self.row_count = record_count - len(extra_row_numbers)
        return [index for index in range(width) if index not in blank_indexes], last_record

    def _is_repeated_header(self, record: Record, names: list[str], row_number: int) -> bool:
        cells = _normalize_names(record)
        if cells != names and sorted(cells) == sorted(names):
            raise InputError(
                f"{self.name}, row {row_number:,}: the header is repeated with its columns in another order. "
                "Use one column order for every part of the file, or judge the parts separately."
            )
        return cells == names

    def _format_skipped_text_note(self, description: str, records: Sequence[Record]) -> tuple[str, ...]:
        text = " ".join(as_text(cell).strip() for record in records for cell in _get_nonblank_cells(record))
        return (f'{self.name}: skipped {description}: "{truncate_text(text)}".',) if text else ()


def _format_no_header_hint() -> str:
    return f"If the first row is data, add {format_option('no_header')}; the columns are then column_1, column_2, ..."


def sample_records(records: Iterable[Record]) -> list[Record]:
    """Return up to `MAX_SAMPLE_RECORDS` records, starting at the first that is not blank."""
    return list(islice(dropwhile(_is_blank_record, records), MAX_SAMPLE_RECORDS))


def find_header_index(records: Sequence[Record], expected_columns: Sequence[str]) -> int | None:
    """Find the header, which is the first non-blank record unless there is evidence that a title precedes it.

    Args:
        records: The first records of the file.
        expected_columns: Names that the header probably contains.

    Returns:
        The header's index in `records`, or `None` if every record is blank.
    """
    indexes = [index for index, record in enumerate(records) if get_used_width(record)][:_MAX_TITLE_RECORDS]
    shape_match_index = next((index for index in indexes[1:] if _has_header_shape(records, index)), None)
    candidate_indexes = (index for index in indexes if has_names(records[index], expected_columns))
    name_match_indexes = [index for index in candidate_indexes if _has_header_position(records, index)]
    if name_match_indexes and shape_match_index not in name_match_indexes:
        return name_match_indexes[0]
    return shape_match_index if shape_match_index is not None else next(iter(indexes), None)


def _has_header_position(records: Sequence[Record], index: int) -> bool:
    """Return whether a record follows comments, a blank row or narrower rows, unlike a data row containing a name."""
    preceding_widths = [get_used_width(record) for record in records[:index]]
    is_after_comments = all(str(record[0]).startswith("#") for record in records[:index] if record)
    return is_after_comments or preceding_widths[-1] == 0 or max(preceding_widths) < get_used_width(records[index])


def _has_header_shape(records: Sequence[Record], index: int) -> bool:
    data_records = list(filter(get_used_width, records[index + 1 :]))
    if not is_header_like(records[index]) or not data_records:
        return False
    width = get_used_width(records[index])
    has_matching_width = mode(map(get_used_width, data_records)) <= width <= mode(map(len, data_records))
    is_after_blank_row = _is_blank_record(records[index - 1])
    return has_matching_width and all(_is_title(record, width, is_after_blank_row) for record in records[:index])


def _is_title(record: Record, header_width: int, is_after_blank_row: bool) -> bool:
    is_sparse = len(_get_nonblank_cells(record)) <= max(1, header_width // 2)
    return get_used_width(record) < header_width and (is_sparse or is_after_blank_row or is_prose(record))


def is_header_like(record: Record) -> bool:
    """Return whether `record` resembles several column names, and not values or a sentence split at commas."""
    cells = _get_nonblank_cells(record)
    return len(cells) > 1 and all(map(_is_name_like, cells)) and not is_prose(record)


def is_prose(record: Record) -> bool:
    """Return whether every cell after the first starts with a space, as in a sentence split at commas."""
    cells = _get_nonblank_cells(record[1:])
    return bool(cells) and all(isinstance(cell, str) and cell.startswith(" ") for cell in cells)


def _is_name_like(cell: Any) -> bool:
    if not isinstance(cell, str) or len(cell) > _MAX_NAME_CHARS or _NUMBER_OR_DATE.fullmatch(cell):
        return False
    return not (cell.endswith((".", "!")) and cell.count(" ") > 1)


def _is_column_name(cell: str, values: Sequence[str]) -> bool:
    """Return whether the first `cell` of a single column is its name. `values` is a sample of the other cells."""
    words = normalize_name(cell).removesuffix(":").split()
    if not _is_name_like(cell) or not words or any(map(_MESSAGE_WORD.fullmatch, words)):
        return False
    if len(words) <= 3 and _COLUMN_NOUN.fullmatch(words[-1]):
        return True
    if _IDENTIFIER.fullmatch(cell.strip()):
        return not any(map(_IDENTIFIER.fullmatch, values))
    # One word in any language, above values that are all phrases. Scripts without spaces fail this test.
    return len(words) == 1 and words[0].isalpha() and all(" " in value for value in values)


def _is_import_id_row(record: Record) -> bool:
    """Return whether `record` is the row of `{"ImportId": ...}` objects that Qualtrics writes under its header."""
    cells = _get_nonblank_cells(record)
    return bool(cells) and all(isinstance(cell, str) and _IMPORT_ID.match(cell) for cell in cells)


def _is_survey_label_row(record: Record, header: Record) -> bool:
    """Return whether `record` is the second header row that Qualtrics and SurveyMonkey write."""
    for name, cell in zip(header, record, strict=False):
        if isinstance(name, str) and isinstance(cell, str):
            label = normalize_name(cell).replace(" ", "")
            is_label = label in _QUALTRICS_LABELS and re.fullmatch(rf"{label}|v\d+", normalize_name(name))
            if is_label or cell == "Open-Ended Response":
                return True
    return False


def _is_totals_row(record: Record, width: int) -> bool:
    """Return whether `record` is a label such as "Total" followed only by numbers, in fewer than `width` cells."""
    cells = ["0" if isinstance(cell, CellError) else str(cell) for cell in _get_nonblank_cells(record)]
    has_label = 1 < len(cells) < width and bool(_TOTAL_LABEL.fullmatch(cells[0]))
    return has_label and not any(map(str.isalpha, "".join(cells[1:])))


def _is_code_fence(record: Record) -> bool:
    """Return whether `record` is a Markdown code fence that was copied with the table."""
    return get_used_width(record) == 1 and str(record[0]).startswith("```")


def _normalize_names(record: Record) -> list[str]:
    return [as_text(cell).strip(_HEADER_PADDING).casefold() for cell in record[: get_used_width(record)]]


def get_used_width(record: Record) -> int:
    """Return the number of cells up to and including the last one that is not blank."""
    width = len(record)
    while width and _is_blank_cell(record[width - 1]):
        width -= 1
    return width


def drop_trailing_blanks(records: Iterable[Record]) -> Iterator[Record]:
    """Yield the records of a single column, in which an empty line is a row unless only empty lines follow it."""
    pending_blank_count = 0
    for record in records:
        if not record or record[0] is None:
            pending_blank_count += 1
            continue
        yield from repeat((), pending_blank_count)
        pending_blank_count = 0
        yield record


def _is_blank_cell(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _is_blank_record(record: Record) -> bool:
    return all(map(_is_blank_cell, record))


def _get_nonblank_cells(record: Record) -> list[Any]:
    return [cell for cell in record if not _is_blank_cell(cell)]


def _has_data(record: Record) -> bool:
    return not _is_blank_cell(record[0]) if len(record) == 1 else any(cell not in (None, "") for cell in record)
