import io
import random
from dataclasses import replace
from zipfile import ZipFile

import pytest
import xlsxwriter

from adjudge.tables.excel_layout import SheetLayout, XlsxScanner

CELL_VALUES = [None, "", "a", " padded ", "<c>", 't="s"', 7, 2.5, True]


def create_random_workbook(rng):
    options = {"constant_memory": rng.random() < 0.5}
    with xlsxwriter.Workbook(buffer := io.BytesIO(), options) as workbook:
        formats = [None, *(workbook.add_format({"num_format": code}) for code in ("0%", "00000", "yyyy", "@"))]
        sheet = workbook.add_worksheet()
        sheet.write(0, 3, "header")
        for row_index in sorted(rng.sample(range(1, 200), 20)):
            sheet.set_row(row_index, options={"hidden": rng.random() < 0.2})
            for column_index in rng.sample(range(60), rng.randrange(5)):
                sheet.write(row_index, column_index, rng.choice(CELL_VALUES), rng.choice(formats))
    return buffer


def add_xml_comment(source):
    """Return a copy of the workbook `source` whose sheet is not canonical."""
    with ZipFile(source) as source_archive, ZipFile(buffer := io.BytesIO(), "w") as target_archive:
        for name in source_archive.namelist():
            target_archive.writestr(name, source_archive.read(name).replace(b"</sheetData>", b"<!-- --></sheetData>"))
    return buffer


def scan_first_sheet(source):
    with ZipFile(source) as archive:
        return XlsxScanner(archive, "in.xlsx").scan_sheet("Sheet1")


@pytest.mark.parametrize("seed", range(10))
def test_canonical_scan_matches_xml_parser(monkeypatch, seed):
    sizes = []

    def record_size(layout, row_indexes, column_indexes, cell_count, char_count):
        sizes.append((set(row_indexes), set(column_indexes), cell_count))

    monkeypatch.setattr(SheetLayout, "check_size", record_size)
    source = create_random_workbook(random.Random(seed))

    canonical_layout, parsed_layout = scan_first_sheet(source), scan_first_sheet(add_xml_comment(source))

    # Only the canonical scan excludes merged cells, so this shows that both scans ran.
    assert (canonical_layout.may_have_merges, parsed_layout.may_have_merges) == (False, True)
    assert canonical_layout == replace(parsed_layout, may_have_merges=False)
    assert sizes[0] == sizes[1]
