"""Sheet properties that python-calamine does not report: number formats, hidden rows, missing results and size.

The size is checked before calamine loads the sheet, because it copies each shared string into every cell,
allocates every empty cell, and aborts the process when memory runs out.
"""

import io
import mmap
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from xml.etree.ElementTree import Element, fromstring, iterparse
from zipfile import ZipFile

from adjudge.core.errors import InputError
from adjudge.tables.columns import format_cell_address, truncate_text

type _Indexes = Collection[int]

MAX_EMPTY_CELLS = 20_000_000
MAX_REPEATED_CHARS = 200_000_000

_BYTES_PER_GRID_CELL = 32
_BYTES_PER_FILLED_CELL = 112
_XML_TRUE_VALUES = ("1", "true")

# A sheet is canonical if it has no formula or rich text, and its XML is serialized as the common spreadsheet
# programs and libraries do. Regular expressions scan such a sheet several times faster than an XML parser.
_MAX_CANONICAL_BYTES = 1 << 28
_CANONICAL_PROLOG = re.compile(rb"(?:<\?xml[^<>]*>\s*)?(?:<(?![!?]|[^<>]*sheetData)[^<>]*>)*+<sheetData>")
_CANONICAL_ROW = re.compile(
    rb'<row r="(\d+)"((?: [\w:]++="[^"<>]*+")*+) ?(?:/>|>(?:<c r="[A-Z]{1,3}\1"(?: s="\d++")?+'
    rb'(?: t="s"><v>\d++</v></c>|(?: t="[nbed]")?+><v>[^<]*+</v></c>|(?: t="\w++")?+ ?/>'
    rb'| t="inlineStr"><is><t(?: xml:space="preserve")?>[^<]*+</t></is></c>))*+</row>)'
)
_HIDDEN_ATTRIBUTE = re.compile(rb' hidden="(?:1|true)"')
_FILLED_CELL_COLUMN = re.compile(rb'<c r="([A-Z]++)[^>/]*+>')
_NUMERIC_CELL = re.compile(rb'<c r="([A-Z]++)(\d++)"(?: s="(\d++)")?(?: t="n")?>')
_INLINE_STRING = re.compile(rb"<is><t[^>]*+>([^<]*+)")
_SHARED_STRING_INDEX = re.compile(rb't="s"><v>(\d+)')


@dataclass
class SheetLayout:
    """The layout of one sheet. Indexes are zero-based.

    Attributes:
        number_formats: Format codes by column index, then by row index.
        uncalculated_formulas: The formulas that have no stored result, by row index, then by column index.
        may_have_merges: False if the sheet is known to have no merged cells.
    """

    file_name: str
    sheet_name: str
    number_formats: dict[int, dict[int, str]] = field(default_factory=lambda: defaultdict(dict))
    uncalculated_formulas: dict[int, dict[int, str]] = field(default_factory=lambda: defaultdict(dict))
    hidden_row_indexes: set[int] = field(default_factory=set)
    may_have_merges: bool = True
    repeated_char_count: int = 0

    def add_repeated_chars(self, char_count: int) -> None:
        self.repeated_char_count += char_count
        if self.repeated_char_count > MAX_REPEATED_CHARS:
            raise self._create_error(
                "repeats the same texts in many cells, exceeding the limit of "
                f"{MAX_REPEATED_CHARS:,} repeated characters. Split it, or save it as CSV."
            )

    def check_size(self, row_indexes: _Indexes, column_indexes: _Indexes, cell_count: int, char_count: int) -> None:
        """Check that calamine can load the sheet. Raise `MemoryError` if its estimated memory cannot be allocated.

        Args:
            row_indexes: The row indexes of the filled cells.
            column_indexes: The column indexes of the filled cells.
            cell_count: The number of filled cells.
            char_count: The total length of their text.

        Raises:
            InputError: The filled cells enclose more than `MAX_EMPTY_CELLS` empty ones.
        """
        if not cell_count:
            return
        grid_cell_count = (max(row_indexes) + 1) * (max(column_indexes) - min(column_indexes) + 1)
        if grid_cell_count - cell_count > MAX_EMPTY_CELLS:
            raise self._create_error(
                f"extends to {format_cell_address(max(row_indexes), max(column_indexes))} and has "
                f"{grid_cell_count - cell_count:,} empty cells; the limit is {MAX_EMPTY_CELLS:,}. "
                "Delete any stray cell far from the table, or save it as CSV."
            )
        _check_memory(grid_cell_count * _BYTES_PER_GRID_CELL + cell_count * _BYTES_PER_FILLED_CELL + 2 * char_count)

    def _create_error(self, cause: str) -> InputError:
        return InputError(f'{self.file_name}: the sheet "{truncate_text(self.sheet_name)}" {cause}')


def _check_memory(byte_count: int) -> None:
    try:
        # An anonymous mapping that is never written takes address space, but no physical memory.
        mmap.mmap(-1, byte_count + 1).close()
    except OSError, OverflowError:
        raise MemoryError from None


def _is_numeric_format(number_format: str) -> bool:
    return any(symbol in number_format for symbol in '0#?"')


class XlsxScanner:
    """Reads the layout of each sheet from the XML parts of an xlsx file."""

    def __init__(self, archive: ZipFile, file_name: str) -> None:
        self._archive, self._file_name = archive, file_name
        self._parts = {info.filename.replace("\\", "/").lower(): info for info in archive.infolist()}
        workbook = self._parse_part("xl/workbook.xml")
        relationships = self._parse_part("xl/_rels/workbook.xml.rels")
        targets = {element.get("Id"): element.get("Target") for element in relationships}
        self._part_names_by_sheet = {
            sheet.get("name"): posixpath.normpath(posixpath.join("/xl", targets.get(value) or ""))[1:].lower()
            for sheet in workbook.iterfind("{*}sheets/{*}sheet")
            for name, value in sheet.items()
            if name.endswith("}id")
        }
        # Libraries that do not calculate formulas store 0 as each result, and set this attribute.
        calculation_settings = workbook.iterfind("{*}calcPr")
        self._has_placeholder_results = any(
            element.get("fullCalcOnLoad") in _XML_TRUE_VALUES for element in calculation_settings
        )
        self._number_formats = self._read_number_formats()
        shared_strings = self._iter_elements("xl/sharedstrings.xml", "}si")
        self._string_lengths = [len("".join(item.itertext())) for item in shared_strings]
        # calamine retains the compressed file and the shared strings for as long as the workbook is open.
        _check_memory(sum(info.compress_size for info in archive.infolist()) + 2 * sum(self._string_lengths))

    def scan_sheet(self, sheet_name: str) -> SheetLayout:
        layout = SheetLayout(self._file_name, sheet_name)
        part_name = self._part_names_by_sheet[sheet_name]
        if not self._scan_canonical_sheet(part_name, layout):
            self._scan_sheet_elements(part_name, layout)
        return layout

    def _scan_canonical_sheet(self, part_name: str, layout: SheetLayout) -> bool:
        """Fill `layout` as `_scan_sheet_elements` would. Return false, with no effect, for a non-canonical sheet."""
        part = self._parts.get(part_name)
        xml = self._archive.read(part) if part and part.file_size <= _MAX_CANONICAL_BYTES else b""
        if not (prolog := _CANONICAL_PROLOG.match(xml)):
            return False
        start = end = prolog.end()
        row_indexes, hidden_row_indexes = [], set()
        while row := _CANONICAL_ROW.match(xml, end):
            row_start, end = row.span()
            if xml.find(b"</c>", row_start, end) >= 0:
                row_indexes.append(int(row[1]) - 1)
            if _HIDDEN_ATTRIBUTE.search(row[2]):
                hidden_row_indexes.add(int(row[1]) - 1)
        if not xml.startswith(b"</sheetData>", end):
            return False
        layout.hidden_row_indexes, layout.may_have_merges = hidden_row_indexes, b"mergeCell" in xml[:start] + xml[end:]
        if self._number_formats:
            for letters, row_number, style in map(re.Match.groups, _NUMERIC_CELL.finditer(xml, start, end)):
                if number_format := self._number_formats.get(style.decode() if style else "0"):
                    layout.number_formats[_parse_column_index(letters.decode())][int(row_number) - 1] = number_format
        string_indexes = list(map(int, _SHARED_STRING_INDEX.findall(xml, start, end)))
        char_count = sum(map(self._string_lengths.__getitem__, string_indexes))
        layout.add_repeated_chars(char_count - sum(map(self._string_lengths.__getitem__, set(string_indexes))))
        cell_letters = _FILLED_CELL_COLUMN.findall(xml, start, end)
        column_indexes = [_parse_column_index(letters.decode()) for letters in set(cell_letters)]
        char_count += sum(map(len, _INLINE_STRING.findall(xml, start, end)))
        layout.check_size(row_indexes, column_indexes, len(cell_letters), char_count)
        return True

    def _scan_sheet_elements(self, part_name: str, layout: SheetLayout) -> None:
        row_indexes: set[int] = set()
        column_indexes: set[int] = set()
        string_usage_flags = bytearray(len(self._string_lengths))
        row_index, cell_count, char_count = -1, 0, 0
        for row in self._iter_elements(part_name, "}row"):
            value_tag, formula_tag = (row.tag.removesuffix("row") + name for name in "vf")
            row_index = int(row.get("r", row_index + 2)) - 1
            if row.get("hidden") in _XML_TRUE_VALUES:
                layout.hidden_row_indexes.add(row_index)
            column_index = -1
            for cell in row:
                if address := cell.get("r"):
                    letters = address.rstrip("0123456789")
                    row_index, column_index = int(address[len(letters) :]) - 1, _parse_column_index(letters)
                else:
                    column_index += 1
                if not len(cell):
                    continue
                cell_count += 1
                row_indexes.add(row_index)
                column_indexes.add(column_index)
                cell_type = cell.get("t", "n")
                if cell_type == "s":
                    if stored_value := cell.findtext(value_tag):
                        length = self._string_lengths[string_index := int(stored_value)]
                        char_count += length
                        if string_usage_flags[string_index]:
                            layout.add_repeated_chars(length)
                        string_usage_flags[string_index] = True
                    continue
                if cell_type != "n":
                    char_count += sum(map(len, cell.itertext()))
                elif number_format := self._number_formats.get(cell.get("s", "0")):
                    layout.number_formats[column_index][row_index] = number_format
                formula = cell.findtext(formula_tag)
                if formula is not None and self._is_uncalculated_formula(cell_type, cell.findtext(value_tag)):
                    layout.uncalculated_formulas[row_index][column_index] = formula
        layout.check_size(row_indexes, column_indexes, cell_count, char_count)

    def _is_uncalculated_formula(self, cell_type: str, stored_value: str | None) -> bool:
        if cell_type == "n":
            return not stored_value or (stored_value == "0" and self._has_placeholder_results)
        return stored_value is None and cell_type != "inlineStr"

    def _read_number_formats(self) -> dict[str, str]:
        """Return the format code of each cell style that has a numeric one, by the style's index."""
        if "xl/styles.xml" not in self._parts:
            return {}
        styles = self._parse_part("xl/styles.xml")
        definitions = styles.iterfind("{*}numFmts/{*}numFmt")
        codes = {0: "General"} | {int(item.attrib["numFmtId"]): item.get("formatCode", "") for item in definitions}
        format_ids = [int(style.get("numFmtId", 0)) for style in styles.iterfind("{*}cellXfs/{*}xf")]
        if not all(format_id in codes for format_id in format_ids):
            # A workbook does not define the built-in formats. They are the same in xls and xlsx.
            from xlrd.formatting import std_format_strings

            codes = std_format_strings | codes
        style_codes = (codes.get(format_id, "") for format_id in format_ids)
        return {str(index): code for index, code in enumerate(style_codes) if _is_numeric_format(code)}

    def _parse_part(self, name: str) -> Element:
        if name not in self._parts:
            raise ValueError(f"it has no part {name}")
        return fromstring(self._archive.read(self._parts[name]))

    def _iter_elements(self, name: str, tag_suffix: str) -> Iterator[Element]:
        if name in self._parts:
            with self._archive.open(self._parts[name]) as part:
                for _, element in iterparse(part):
                    if element.tag.endswith(tag_suffix):
                        yield element
                        element.clear()


@lru_cache(maxsize=1 << 14)
def _parse_column_index(letters: str) -> int:
    return sum((int(letter, 36) - 9) * 26**power for power, letter in enumerate(reversed(letters))) - 1


def scan_xls(path: Path, file_name: str) -> dict[str, SheetLayout]:
    """Return the layout of every sheet of an xls file, since calamine loads them all when it opens one."""
    import xlrd

    layouts = {}
    with xlrd.open_workbook(
        file_contents=path.read_bytes(),
        formatting_info=True,
        ragged_rows=True,
        ignore_workbook_corruption=True,
        logfile=io.StringIO(),
    ) as workbook:
        codes = [getattr(workbook.format_map.get(style.format_key), "format_str", None) for style in workbook.xf_list]
        for sheet in workbook.sheets():
            layout = layouts[sheet.name] = SheetLayout(file_name, sheet.name)
            layout.hidden_row_indexes = {index for index, info in sheet.rowinfo_map.items() if info.hidden}
            texts: set[str] = set()
            cells = [
                (row_index, column_index, value)
                for row_index in range(sheet.nrows)
                for column_index, value in enumerate(sheet.row_values(row_index))
                if value != ""
            ]
            for row_index, column_index, value in cells:
                if isinstance(value, str):
                    layout.add_repeated_chars(len(value) if value in texts else 0)
                    texts.add(value)
                elif (code := codes[sheet.cell_xf_index(row_index, column_index)]) and _is_numeric_format(code):
                    layout.number_formats[column_index][row_index] = code
            char_count = layout.repeated_char_count + sum(map(len, texts))
            layout.check_size({cell[0] for cell in cells}, {cell[1] for cell in cells}, len(cells), char_count)
    return layouts
