import pytest

from adjudge.core.errors import InputError
from tests.tables.sample_files import COMMA_TEXT, build_workbook

QUALTRICS_HEADER = "StartDate,Q1\nStart Date,How was it?\n"
IMPORT_ID_LINE = '"{""ImportId"":""startDate""}","{""ImportId"":""QID1""}"\n'


@pytest.mark.parametrize("header", [QUALTRICS_HEADER, QUALTRICS_HEADER + IMPORT_ID_LINE])
def test_survey_header_rows_are_skipped(read_rows, header):
    assert read_rows(f"{header}2026-01-05,Slow\n") == [{"StartDate": "2026-01-05", "Q1": "Slow"}]
    assert "extra header row" in read_rows.table.notes[0]


@pytest.mark.parametrize("prefix", ["", "\ufeff"])
def test_repeated_header_is_skipped(read_rows, prefix):
    assert [row["id"] for row in read_rows(f"id,body\n1,a\n{prefix}id,body\n2,b\n")] == ["1", "2"]
    assert "1 extra header row: row 3" in read_rows.table.notes[0]


def test_reordered_header_is_rejected(read_rows):
    with pytest.raises(InputError, match=r"row 3.*another order"):
        read_rows("id,body\n1,a\nbody,id\nb,2\n")


@pytest.mark.parametrize("first_line", ["Please refund me", "Thanks", "Late again", "1,Please refund me"])
def test_data_in_first_row_is_rejected(read_rows, first_line):
    read_rows(f"{first_line}\n{first_line} now\n")

    with pytest.raises(InputError, match=r"--column.*--no-header"):
        read_rows.table.check_header()


@pytest.mark.parametrize("name", ["body", "Customer feedback", "ticket_text", "Kommentar", "Q2"])
def test_column_name_is_accepted(read_rows, name):
    read_rows(f"{name}\nPlease refund me\nHello there\n")

    read_rows.table.check_header()
    assert read_rows.table.columns == (name,)


def test_headerless_columns_are_numbered(read_rows):
    assert read_rows("1;a\n2;b\n", has_header=False)[0] == {"column_1": "1", "column_2": "a"}
    assert read_rows("Hi, all\nNo, thanks\n", has_header=False)[0] == {"column_1": "Hi, all"}


def test_csv_error_value_is_cell_error(read_rows):
    assert "Cell B2" in read_rows("id,body\n1,#DIV/0!\n")[0]["body"].message


def test_skipped_title_is_reported(read_rows):
    read_rows("Tickets for March\n" + COMMA_TEXT)

    assert '"Tickets for March"' in read_rows.table.notes[0]


@pytest.mark.parametrize("totals_row", [["Total", "", 19.5], ["", "Grand total:", "$1,200"], ["Summe", 2]])
def test_totals_row_is_skipped_and_reported(read_rows, totals_row):
    rows = [["id", "body", "amount"], ["a", "Late", 12.5], ["b", "Broken", 7], [], totals_row]
    csv_text = "".join(";".join(map(str, row)) + "\n" for row in rows)

    for content in (csv_text, build_workbook(Data=rows)):
        assert [row["id"] for row in read_rows(content)] == ["a", "b"]
        assert "skipped the row of totals" in read_rows.table.notes[0]


@pytest.mark.parametrize(
    "last_rows_text", ["Total,3,4", "Total,wrong,", "3,Total,", "Total,,", "Total loss,3,", "Total,3,\nLate,4,"]
)
def test_row_resembling_totals_is_data(read_rows, last_rows_text):
    assert len(read_rows(f"a,b,c\nx,1,2\n{last_rows_text}\n")) == 1 + len(last_rows_text.splitlines())


def test_short_row_is_padded(read_rows):
    assert read_rows("id,body\n1\n2,b\n") == [{"id": "1", "body": ""}, {"id": "2", "body": "b"}]


def test_data_row_with_expected_name_is_not_header(read_rows):
    assert len(read_rows("label,body\nham,hi\nspam,win\n", expected_columns=["spam"])) == 2


def test_header_only_file_has_columns(read_rows):
    assert read_rows("id;body\n") == []
    assert read_rows.table.columns == ("id", "body")
