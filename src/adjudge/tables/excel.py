"""Excel: the reader for xlsx and xls, and the writer for xlsx."""

import datetime as dt
import io
import math
import tempfile
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from decimal import Decimal
from functools import cache
from itertools import chain, repeat
from typing import IO, Any
from zipfile import ZipFile

import python_calamine as calamine

from adjudge.core.errors import InputError
from adjudge.core.formatting import format_count, format_option
from adjudge.tables.base import DetachableFile, InputSource, OutputSpec, Row, TableWriter, find_lone_surrogate
from adjudge.tables.columns import as_text, create_cell_error, find_name, format_names, has_names, truncate_text
from adjudge.tables.excel_layout import SheetLayout, XlsxScanner, scan_xls
from adjudge.tables.header import GridTable, Record, find_header_index, sample_records
from adjudge.tables.number_formats import FormattedCell, apply_number_format

_MAX_ID_MAGNITUDE = 1e21
_MAX_ROWS = 1_048_576
_MAX_COLUMNS = 16_384
_MAX_CELL_LENGTH = 32_767
_MAX_PRECISION = 15
# Excel treats 1900 as a leap year, so serial dates before March 1900 differ between programs.
_MIN_YEAR_MONTH = (1900, 3)
_UNCALCULATED_CAUSE = "a formula that was never calculated. Open the workbook in a spreadsheet, recalculate and save it"
_NUMBER_FORMATS = {
    int: "0",
    dt.date: "yyyy-mm-dd",
    dt.datetime: "yyyy-mm-dd hh:mm:ss",
    dt.time: "hh:mm:ss",
    dt.timedelta: "[h]:mm:ss",
}


class SheetTable(GridTable):
    """One sheet of a workbook."""

    def __init__(
        self, source: InputSource, sheet: str | None, expected_columns: Sequence[str], *, has_header: bool
    ) -> None:
        super().__init__(source, expected_columns, has_header=has_header)
        flag = format_option("sheet")
        with _open_workbook(source) as (workbook, load_sheet):
            names = workbook.sheet_names
            if sheet is not None:
                self._sheet = load_sheet(find_name(sheet, names, source_name=self.name, kind="sheet", flag=flag))
            elif visible_names := _get_visible_sheet_names(workbook):
                self._sheet = _select_sheet(map(load_sheet, visible_names), expected_columns if has_header else ())
            else:
                raise InputError(f"{self.name} has no visible sheet. Select one with {flag}: {format_names(names)}.")
        if sheet is None and (other_names := [name for name in names if name != self._sheet.name]):
            self.notes += (
                f'{self.name}: read the sheet "{truncate_text(self._sheet.name)}". '
                f"Use {flag} for another: {format_names(other_names)}.",
            )
        self._first_column_index = self._sheet.first_column_index
        self.has_number_formats = bool(self._sheet.layout.number_formats)
        self._scan_file()
        hidden_indexes = self._sheet.layout.hidden_row_indexes
        numbered_rows = self.iter_numbered_rows() if hidden_indexes else ()
        if hidden_row_count := sum(row_number - 1 in hidden_indexes for row_number, _ in numbered_rows):
            self.notes += (
                f"{self.name}: the rows include {format_count(hidden_row_count, 'hidden row')}. "
                "To exclude hidden or filtered rows, copy the visible ones to a new sheet.",
            )

    def _iter_records(self) -> Iterator[Record]:
        return self._sheet.iter_records()


def read_first_sheet(source: InputSource) -> list[Record]:
    """Return the records of the first visible sheet that has any."""
    with _open_workbook(source) as (workbook, load_sheet):
        sheets = map(load_sheet, _get_visible_sheet_names(workbook))
        return next(filter(None, (list(sheet.iter_records()) for sheet in sheets)), [])


class _Sheet:
    """The values that calamine loaded, combined with the sheet's layout."""

    def __init__(self, values: calamine.CalamineSheet, layout: SheetLayout) -> None:
        self.name, self.layout, self._values = values.name, layout, values
        # A formula with no result is empty for calamine, so it may be outside the loaded range.
        positions = [position for position in (values.start, values.end) if position]
        for row_index, formulas in layout.uncalculated_formulas.items():
            positions += zip(repeat(row_index), formulas)
        self.first_column_index = min((column_index for _, column_index in positions), default=0)
        self._width = max((column_index + 1 for _, column_index in positions), default=0) - self.first_column_index
        self._height = max((row_index + 1 for row_index, _ in positions), default=0)
        self._merges: dict[int, list[tuple[int, int]]] = defaultdict(list)
        merged_ranges = values.merged_cell_ranges if layout.may_have_merges else ()
        for (top_row_index, column_index), (bottom_row_index, _) in merged_ranges:
            if bottom_row_index > top_row_index and 0 <= column_index - self.first_column_index < self._width:
                self._merges[top_row_index].append((column_index - self.first_column_index, bottom_row_index))
        if self._merges:
            # Merged cells are copied, so they count towards the limit on repeated characters.
            deque(self._iter_merged_cells(layout.add_repeated_chars), maxlen=0)

    def iter_records(self) -> Iterator[Record]:
        """Yield a record for each row from the first, with the cells from `first_column_index` on."""
        return self._iter_merged_cells() if self._merges else self._iter_cells()

    def _iter_cells(self) -> Iterator[list[Any]]:
        start = self._values.start
        loaded_rows: Any = self._values.iter_rows(preserve_errors=True, empty_as_none=True) if start else ()
        left_padding = [None] * (start[1] - self.first_column_index if start else 0)
        uncalculated_formulas, width = self.layout.uncalculated_formulas, self._width
        cells: list[Any]
        for row_index, cells in zip(range(self._height), chain(loaded_rows, repeat([])), strict=False):
            if len(cells) < width:
                cells = [*left_padding, *cells, *repeat(None, width - len(left_padding) - len(cells))]
            for index, cell in enumerate(cells):
                if type(cell) is not str and cell is not None:
                    cells[index] = self._convert_cell(cell, row_index, self.first_column_index + index)
            if row_index in uncalculated_formulas:
                for column_index, formula in uncalculated_formulas[row_index].items():
                    text, file_name = f"={formula}" if formula else "#N/A", self.layout.file_name
                    cell_error = create_cell_error(text, row_index, column_index, file_name, _UNCALCULATED_CAUSE)
                    cells[column_index - self.first_column_index] = cell_error
            yield cells

    def _convert_cell(self, cell: Any, row_index: int, column_index: int) -> Any:
        if type(cell) is float:
            if cell.is_integer() and abs(cell) < _MAX_ID_MAGNITUDE:
                # The shortest decimal form has the digits that Excel shows; the float's exact value may not.
                cell = int(cell if abs(cell) < 2**53 else Decimal(repr(cell)))
        elif type(cell) is calamine.CellError:
            return create_cell_error(cell.value, row_index, column_index, self.layout.file_name)
        elif type(cell) is not int:
            return cell
        formats = self.layout.number_formats.get(column_index)
        return apply_number_format(cell, formats[row_index]) if formats and row_index in formats else cell

    def _iter_merged_cells(self, add_char_count: Callable[[int], None] | None = None) -> Iterator[list[Any]]:
        """Yield the records, with each merged cell copied down its first column into the non-empty rows."""
        # Filling horizontally would make a merged title resemble a header, and filling empty rows would
        # duplicate a record whose cells are all merged.
        active_merges: dict[int, tuple[int, Any]] = {}
        for row_index, cells in enumerate(self._iter_cells()):
            if active_merges and cells.count(None) < len(cells):
                active_merges = {index: merge for index, merge in active_merges.items() if merge[0] >= row_index}
                for index, (_, value) in active_merges.items():
                    cells[index] = value
                    if add_char_count and isinstance(value, str):
                        add_char_count(len(value))
            for index, bottom_row_index in self._merges.get(row_index, ()):
                active_merges[index] = bottom_row_index, cells[index]
            yield cells


@contextmanager
def _open_workbook(source: InputSource) -> Iterator[tuple[calamine.CalamineWorkbook, Callable[[str], _Sheet]]]:
    """Yield the workbook, and a function that checks a sheet's size and then loads it."""

    def load_sheet(name: str) -> _Sheet:
        layout = scan_sheet(name)
        # Loading merged cells makes calamine parse the sheet a second time.
        return _Sheet(workbook.get_sheet_by_name(name, load_merged_cells=layout.may_have_merges), layout)

    try:
        with ExitStack() as stack:
            file = stack.enter_context(source.path.open("rb"))
            scan_sheet: Callable[[str], SheetLayout]
            if file.peek(2).startswith(b"PK"):
                scan_sheet = XlsxScanner(stack.enter_context(ZipFile(source.path)), source.name).scan_sheet
            else:
                scan_sheet = scan_xls(source.path, source.name).__getitem__
            # calamine detects the format of a path by its extension, and that of a file object by its content.
            workbook = stack.enter_context(calamine.CalamineWorkbook.from_filelike(file))
            yield workbook, load_sheet
    except InputError, MemoryError:
        raise
    # The zip, XML and xls parsers have no common exception type for a corrupt file.
    except Exception as error:
        raise InputError(
            f"{source.name} cannot be read as an Excel workbook ({truncate_text(str(error))}). "
            "Save it again as xlsx or CSV, without a password."
        ) from error


def _get_visible_sheet_names(workbook: calamine.CalamineWorkbook) -> list[str]:
    worksheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == calamine.SheetTypeEnum.WorkSheet]
    return [sheet.name for sheet in worksheets if sheet.visible == calamine.SheetVisibleEnum.Visible]


def _select_sheet(sheets: Iterator[_Sheet], expected_columns: Sequence[str]) -> _Sheet:
    """Return the first sheet with the highest score, loading no more sheets than necessary."""
    best_sheet = next(sheets)
    while not all(best_score := _score_sheet(best_sheet, expected_columns)) and (sheet := next(sheets, None)):
        if _score_sheet(sheet, expected_columns) > best_score:
            best_sheet = sheet
    return best_sheet


def _score_sheet(sheet: _Sheet, expected_columns: Sequence[str]) -> tuple[bool, bool, bool]:
    """Return whether `sheet` has any cell, has `expected_columns`, and has rows under its header."""
    records = sample_records(sheet.iter_records())
    header_index = find_header_index(records, expected_columns)
    if header_index is None:
        return False, False, False
    has_expected_columns = not expected_columns or has_names(records[header_index], expected_columns)
    return True, has_expected_columns, len(records) > header_index + 1


class _ExactFloat(float):
    """A float that is formatted with `repr`. xlsxwriter formats 16 digits, and some floats need 17."""

    def __format__(self, spec: str) -> str:
        return repr(self)


class XlsxWriter(TableWriter):
    """Writes one sheet in constant memory. A value that Excel cannot store exactly is written as text."""

    def __init__(self, file: IO[bytes], output: OutputSpec) -> None:
        from xlsxwriter import Workbook

        super().__init__(file, output)
        if (row_count := output.table.row_count or 0) >= _MAX_ROWS:
            raise output.create_error(f"it has {row_count:,} rows, and Excel's limit is {_MAX_ROWS - 1:,} data rows")
        if (column_count := len(output.columns)) > _MAX_COLUMNS:
            raise output.create_error(f"it needs {column_count:,} columns, and Excel's limit is {_MAX_COLUMNS:,}")
        output.check_cells(_find_cell_violation)
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="adjudge-", ignore_cleanup_errors=True)
        self._proxy = DetachableFile(file)
        self._workbook = Workbook(self._proxy, {"constant_memory": True, "tmpdir": self._temporary_directory.name})
        self._get_format = cache(lambda code: code and self._workbook.add_format({"num_format": code}))
        self._sheet = self._workbook.add_worksheet()
        self._sheet.freeze_panes(1, 0)
        # At the default width, Excel displays a date and time as ####.
        self._sheet.set_column(0, max(column_count - 1, 0), 19)
        self._row_index = 0
        self._write_row({column: column for column in output.columns})

    def _write_row(self, row: Row) -> None:
        # xlsxwriter ignores rows beyond the limit, and a table's `row_count` may be `None`.
        if self._row_index == _MAX_ROWS:
            raise ValueError(f"Excel's limit is {_MAX_ROWS - 1:,} data rows")
        for column_index, column in enumerate(self._output.columns):
            if (cell := row.get(column)) is not None:
                self._write_cell(column_index, cell)
        self._row_index += 1

    def finalize_file(self) -> None:
        from xlsxwriter.exceptions import XlsxWriterException

        try:
            self._workbook.close()
        except XlsxWriterException as error:
            raise OSError(str(error)) from error

    def close(self) -> None:
        self._proxy.detach_file()
        # xlsxwriter cannot discard a workbook, and its `close` leaves temporary files open on a full disk.
        for attribute in vars(self._sheet).values():
            if isinstance(attribute, io.IOBase):
                with suppress(OSError):
                    attribute.close()
        self._temporary_directory.cleanup()

    def _write_cell(self, column_index: int, cell: Any) -> None:
        value = cell.value if isinstance(cell, FormattedCell) else cell
        if isinstance(value, str):
            self._write_text(column_index, value)
        elif isinstance(value, bool):
            self._sheet.write_boolean(self._row_index, column_index, value)
        elif _is_excel_number(value):
            number = value if isinstance(value, int) else _ExactFloat(value)
            format_code = cell.number_format if isinstance(cell, FormattedCell) else _NUMBER_FORMATS.get(type(cell))
            self._sheet.write_number(self._row_index, column_index, number, self._get_format(format_code))
        elif _is_excel_time(cell):
            format_code = next(filter(None, map(_NUMBER_FORMATS.get, type(cell).__mro__)))
            self._sheet.write_datetime(self._row_index, column_index, cell, self._get_format(format_code))
        else:
            self._write_text(column_index, as_text(cell))

    def _write_text(self, column_index: int, text: str) -> None:
        if violation := _find_cell_violation(text):
            raise ValueError(f"row {self._row_index:,} has {violation}")
        if text.startswith("<r>") and text.endswith("</r>"):
            # xlsxwriter writes such a string as unescaped rich-text XML, unless it is passed in fragments.
            self._sheet.write_rich_string(self._row_index, column_index, text[0], text[1], text[2:])
        elif text:
            self._sheet.write_string(self._row_index, column_index, text)


def _find_cell_violation(cell: Any) -> str | None:
    text = as_text(cell)
    # Excel counts UTF-16 code units, so an emoji has length 2.
    length = len(text) if text.isascii() else len(text.encode("utf-16-le", "surrogatepass")) // 2
    if length > _MAX_CELL_LENGTH:
        return f"{length:,} characters, and Excel's limit for a cell is {_MAX_CELL_LENGTH:,}"
    return find_lone_surrogate(text)


def _is_excel_number(cell: object) -> bool:
    if isinstance(cell, float):
        return math.isfinite(cell)
    if isinstance(cell, int):
        return abs(cell) < 10**15
    return isinstance(cell, Decimal) and len(cell.as_tuple().digits) <= _MAX_PRECISION and abs(cell.adjusted()) < 300


def _is_excel_time(cell: object) -> bool:
    """Return whether Excel can store `cell`: it has no time zones, negative durations or sub-millisecond precision."""
    if isinstance(cell, dt.timedelta):
        return cell.days >= 0 and cell.microseconds % 1000 == 0
    if isinstance(cell, dt.datetime | dt.time) and (cell.tzinfo is not None or cell.microsecond % 1000):
        return False
    return isinstance(cell, dt.time) or (isinstance(cell, dt.date) and (cell.year, cell.month) >= _MIN_YEAR_MONTH)
