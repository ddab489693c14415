import gzip
import io
import subprocess
import sys

import pytest

from adjudge.core.errors import InputError
from adjudge.tables import open_table
from tests.tables.sample_files import COMMA_TEXT, EXPECTED_ROWS, SEMICOLON_TEXT, TAB_TEXT, build_workbook


@pytest.mark.parametrize("expected_columns", [(), ("Body",)])
@pytest.mark.parametrize(
    "content",
    [
        *(COMMA_TEXT.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32")),
        COMMA_TEXT.replace("\n", "\r\n"),
        COMMA_TEXT.replace("\n", "\r"),
        SEMICOLON_TEXT,
        TAB_TEXT,
        TAB_TEXT.replace("\t", "|"),
        "sep=;\n" + SEMICOLON_TEXT,
        "Tickets for March\n" + COMMA_TEXT,
        f"```csv\n{COMMA_TEXT}```\n",
        "# Exported: today\n# By: Ann\n" + COMMA_TEXT,
        "\n" * 5000 + SEMICOLON_TEXT,
        "Tickets,\n,\n" + COMMA_TEXT + ",\n\n",
        "Tickets, March 2024\n\n" + SEMICOLON_TEXT,
        "\n\n" + COMMA_TEXT.replace("\n", "\n\n"),
        COMMA_TEXT.replace("id,body", " id , body "),
        COMMA_TEXT.replace("\n", ",,\n"),
        COMMA_TEXT.replace("help", "help,,"),
        'id, body\n007, "Très déçu, où est le café?"\n2, It\'s late; help\n',
        build_workbook(Tickets=[["id", "body"], *(list(row.values()) for row in EXPECTED_ROWS)]),
    ],
    # A workbook is a zip file that contains its creation time, so its bytes cannot be part of a test id.
    ids=lambda content: "xlsx" if content[:2] == b"PK" else ascii(content[:12]),
)
def test_file_variants_have_same_rows(read_rows, content, expected_columns):
    assert read_rows(content, "IN.CSV", expected_columns=expected_columns) == EXPECTED_ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.csv", 'id,body\n1,"a\nb"\n2,"open\n3,c\n', "line 4: a cell opens with a quote"),
        ("in.csv", 'id,body\n1,"open\n2,"b"\n', "line 2: a cell opens with a quote"),
        ("in.csv", "sep=,\nid,body\n1,a\n2,b,c\n", "line 4: the row has 3 cells and the header has 2"),
        ("in.csv", b"\xef\xbb\xbfid,body\n1,caf\xe9\n", "line 2: the bytes are not"),
        ("in.csv", "id,body\n1,déçu\n".encode() + b"2,caf\xe9\n", "line 3: .* mixes encodings"),
        ("in.csv", gzip.compress(b"a,b", mtime=0), "is compressed"),
        ("in.jsonl", '{"a": 1}\n' * 9000 + '{"a": 2\n{"a": 3}\n', "line 9001: this is not valid JSON"),
        ("in.jsonl", '{"a": 1}\n7\n', "line 2: a row must be an object"),
        ("in.jsonl", '{"a": 1, "a": 2}\n', 'the key "a" appears twice'),
        ("in.jsonl", '{"a": ' + "[" * 300 + "]" * 300 + "}", "more than 256 levels"),
        ("in.jsonl", '{"a": ' + "[" * 100_000, "more than 256 levels"),
        ("in.json", '[{"a": 1},\n{"a": 2}', "truncated"),
        ("in.parquet", COMMA_TEXT, "cannot be read as Parquet"),
        ("in.xlsx", b"PK\x03\x04 and no more", "cannot be read as an Excel workbook"),
        ("in.xlsx", "<html><table></table></html>", "is a web page"),
        ("in.docx", COMMA_TEXT, "Set --format"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_malformed_file_error_names_cause(read_rows, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_rows(content, name)


@pytest.mark.parametrize("name", ["in.csv", "in.jsonl", "in.json", "in.txt"])
def test_empty_file_has_no_rows(read_rows, name):
    assert read_rows("", name) == []


def test_txt_with_expected_column_is_delimited(read_rows):
    assert read_rows(TAB_TEXT.encode("utf-16"), "in.txt", expected_columns=["body"]) == EXPECTED_ROWS


@pytest.mark.parametrize(
    ("content", "expected_columns", "expected_rows"),
    [
        (COMMA_TEXT, ["body"], EXPECTED_ROWS),
        (COMMA_TEXT, [], EXPECTED_ROWS),
        ('{"a": 1}\n', [], [{"a": 1}]),
        ("Hi, all\n[urgent] No, thanks\n", [], [{"text": "Hi, all"}, {"text": "[urgent] No, thanks"}]),
        ("a,b\nc,d\n", ["text"], [{"text": "a,b"}, {"text": "c,d"}]),
    ],
)
def test_stdin_format_is_detected(monkeypatch, content, expected_columns, expected_rows):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.encode())))

    with open_table("-", expected_columns=expected_columns) as table:
        assert list(table.iter_rows()) == list(table.iter_rows()) == expected_rows
        assert table.source.path.stat().st_mode & 0o077 == 0
    assert not table.source.path.exists()


def test_format_libraries_are_imported_lazily():
    module_set_literal = "{'pyarrow', 'xlsxwriter', 'python_calamine', 'xlrd'}"
    code = f"import sys, adjudge.tables; print({module_set_literal} & set(sys.modules))"

    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
