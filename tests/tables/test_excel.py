import datetime as dt
import io
import subprocess
import sys
from pathlib import Path

import openpyxl
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from adjudge.core.errors import InputError
from adjudge.tables import open_table, write_table
from adjudge.tables.columns import CellError, as_text
from tests.tables.sample_files import build_workbook


def create_workbook(rows, edit_sheet=lambda sheet, workbook: None):
    with xlsxwriter.Workbook(buffer := io.BytesIO(), {"in_memory": True}) as workbook:
        sheet = workbook.add_worksheet()
        for index, row in enumerate(rows):
            sheet.write_row(index, 0, row)
        edit_sheet(sheet, workbook)
    return buffer.getvalue()


def copy_table(source, target):
    with open_table(source) as table, write_table(target, table, {}) as writer:
        for row in table.iter_rows():
            writer.write_row(row, [])


@pytest.mark.parametrize("extension", ["csv", "tsv", "jsonl", "json", "parquet", "xlsx"])
def test_output_preserves_displayed_text(tmp_path, extension):
    def add_cells(sheet, workbook):
        sheet.write(1, 0, 2134, workbook.add_format({"num_format": "00000"}))
        sheet.write(1, 1, 0.15, workbook.add_format({"num_format": 9}))
        sheet.write_formula(1, 2, "=NA()", None, "#N/A")

    (source := tmp_path / "in.xlsx").write_bytes(create_workbook([["postcode", "rate", "lookup"]], add_cells))

    copy_table(source, target := tmp_path / f"out.{extension}")

    with open_table(target) as table:
        assert list(map(as_text, next(table.iter_rows()).values())) == ["02134", "15%", "#N/A"]


@pytest.mark.parametrize(("format_id", "expected"), [(4, "1,234.50"), (7, "$1,234.50"), (44, "$1,234.50")])
def test_builtin_format_is_applied(read_rows, format_id, expected):
    def add_cell(sheet, workbook):
        sheet.write(1, 0, 1234.5, workbook.add_format({"num_format": format_id}))

    assert as_text(read_rows(create_workbook([["price"]], add_cell))[0]["price"]) == expected


def test_quantity_remains_numeric(tmp_path):
    def add_cell(sheet, workbook):
        sheet.write(1, 1, 2.456, workbook.add_format({"num_format": "0.00"}))

    (source := tmp_path / "in.xlsx").write_bytes(create_workbook([["id", "price"], ["a"]], add_cell))

    copy_table(source, tmp_path / "out.xlsx")
    copy_table(source, tmp_path / "out.parquet")

    cell = openpyxl.load_workbook(tmp_path / "out.xlsx").active["B2"]
    assert (cell.value, cell.number_format) == (2.456, "0.00")
    assert str(pq.read_table(tmp_path / "out.parquet")["price"][0]) == "2.46"


def test_merged_cell_fills_rows(read_rows):
    content = create_workbook(
        [["id", "owner"], [1], [2], [3], [4, "bob"], [5]], lambda sheet, _: sheet.merge_range("B2:B4", "ann")
    )

    assert [row["owner"] for row in read_rows(content)] == ["ann", "ann", "ann", "bob", None]


def test_merged_title_is_not_header(read_rows):
    content = create_workbook([[], ["id", "body"], [1, "a"]], lambda sheet, _: sheet.merge_range("A1:B1", "May"))

    assert read_rows(content) == [{"id": 1, "body": "a"}]


def test_hidden_rows_are_counted(read_rows):
    content = create_workbook(
        [["id", "body"], [1, "a"], [2, "b"]], lambda sheet, _: sheet.set_row(2, options={"hidden": True})
    )

    assert len(read_rows(content)) == 2
    assert "1 hidden row" in read_rows.table.notes[0]


def test_placeholder_result_is_cell_error(read_rows):
    [row] = read_rows(create_workbook([["id", "body"], [1, "=A2"]]))

    assert (row["body"].text, "Cell B2" in row["body"].message) == ("=A2", True)


def test_formula_without_result_is_cell_error(read_rows):
    workbook = openpyxl.Workbook()
    for cells in (["id", "body"], [1, "=A2"]):
        workbook.active.append(cells)
    workbook.save(buffer := io.BytesIO())

    assert isinstance(read_rows(buffer.getvalue())[0]["body"], CellError)


def test_calculated_formula_has_result(read_rows):
    content = create_workbook([["id", "body"], [1]], lambda sheet, _: sheet.write_formula("B2", "=A2", None, "x"))

    assert read_rows(content) == [{"id": 1, "body": "x"}]


def test_xls_has_formats_merges_and_hidden_rows(read_rows):
    rows = read_rows(Path(__file__).with_name("formatted.xls").read_bytes(), "in.xls")

    assert [list(map(as_text, row.values())) for row in rows] == [["02134", "15%", "ann"], ["02135", "15%", "ann"]]
    assert "1 hidden row" in read_rows.table.notes[0]


def test_distant_cell_is_rejected(read_rows):
    content = create_workbook([["body"], ["a"]], lambda sheet, _: sheet.write("CU1000000", "x"))

    with pytest.raises(InputError, match=r"CU1000000.*20,000,000"):
        read_rows(content)


def test_repeated_shared_string_is_rejected(read_rows):
    with pytest.raises(InputError, match="200,000,000 repeated characters"):
        read_rows(create_workbook([["body"], *[["x" * 32_000]] * 6300]))


def test_cell_values_match_display(read_rows):
    cells = [1.0, 1.23456789012345e17, 2.5, "007", dt.date(2024, 3, 1), "N/A", False, None]
    content = build_workbook(Data=[["Report"], [], [None, *"abcdefgh"], [None, *cells]])

    [row] = read_rows(content, "in.xlsx")

    assert repr(list(row.values())) == repr([1, 123456789012345000, *cells[2:]])


def test_sheet_selection_prefers_expected_columns(read_rows):
    content = build_workbook(
        hidden_sheets=["Old"], Old=[["body"], ["old"]], Empty=[], Notes=[["note"], ["n"]], Data=[["body"], ["new"]]
    )

    assert read_rows(content, "in.xlsx") == [{"note": "n"}]
    assert read_rows(content, "in.xlsx", expected_columns=["body"]) == [{"body": "new"}]
    assert "Old, Empty, Notes" in read_rows.table.notes[0]
    assert read_rows(content, "in.xlsx", sheet="old") == [{"body": "old"}]
    with pytest.raises(InputError, match="Did you mean --sheet Data"):
        read_rows(content, "in.xlsx", sheet="Dta")


def test_reading_does_not_import_xlsxwriter():
    code = "import sys, adjudge.tables.excel; print('xlsxwriter' in sys.modules)"

    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
