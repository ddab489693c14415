import csv
import datetime as dt
import json
import os
import subprocess
import sys
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from adjudge.core.errors import InputError
from adjudge.tables import Table, open_table, write_table

EXTENSIONS = ["csv", "tsv", "jsonl", "json", "parquet", "xlsx"]


def copy_table(source, target, **options):
    with open_table(source) as table, write_table(target, table, {"ok": bool, "p": float}, **options) as writer:
        for row in table.iter_rows():
            writer.write_row(row, [True, None])
    return writer


@pytest.fixture
def write_jsonl(tmp_path):
    def write_jsonl(*rows):
        path = tmp_path / "in.jsonl"
        path.write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows))
        return path

    return write_jsonl


def test_json_preserves_digits(write_jsonl, capsys):
    members_json = r'"n": 12345678901234567890123, "d": [1.10, {"e": 0.1}], "x": NaN, "s": "\ud83d"'

    copy_table(write_jsonl(f"{{{members_json}}}", '{"n": 1}'), None)

    assert capsys.readouterr().out == f'{{{members_json}, "ok": true, "p": null}}\n{{"n": 1, "ok": true, "p": null}}\n'


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_max_depth_row_is_writable(write_jsonl, tmp_path, extension):
    copy_table(write_jsonl('{"a": ' + "[" * 255 + "1.10" + "]" * 255 + "}"), target := tmp_path / f"out.{extension}")

    with open_table(target) as table:
        assert "1.10" in str(next(table.iter_rows())["a"])


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_empty_table_is_written(write_jsonl, tmp_path, extension):
    copy_table(write_jsonl(), target := tmp_path / f"out.{extension}")

    with open_table(target) as table:
        assert table.row_count == 0


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_added_column_replaces_same_name(write_jsonl, tmp_path, extension):
    copy_table(write_jsonl({"ok": "old", "body": "b"}), target := tmp_path / f"out.{extension}")

    with open_table(target) as table:
        assert table.columns == ("ok", "body", "p")
        assert next(table.iter_rows())["ok"] in (True, "true")


def test_csv_escapes_formulas_only(write_jsonl, tmp_path):
    formulas = ["=1+1", "@SUM(A1)", "-2+3", "+cmd|' /C calc'!A0", "\t=A1", "-E1"]
    non_formulas = ["-5", "-1.5e3", "+1 (555) 010-9999", "-12%", "a=b", "-"]
    source, target = write_jsonl(*({"=h": cell} for cell in formulas + non_formulas)), tmp_path / "out.csv"

    assert copy_table(source, target).escaped_count == 7
    with target.open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=h", "ok", "p"]
    assert rows == [[cell, "true", ""] for cell in [f"'{cell}" for cell in formulas] + non_formulas]
    assert copy_table(source, target, should_escape=False).escaped_count == 0


def test_csv_has_byte_order_mark_unless_ascii(write_jsonl, tmp_path):
    copy_table(write_jsonl({"a": "e"}), tmp_path / "ascii.csv")
    copy_table(write_jsonl({"a": "é"}), tmp_path / "accent.csv")

    assert (tmp_path / "ascii.csv").read_bytes() == b"a,ok,p\r\ne,true,\r\n"
    assert (tmp_path / "accent.csv").read_bytes() == "a,ok,p\r\né,true,\r\n".encode("utf-8-sig")


def test_xlsx_preserves_text_and_digits(write_jsonl, tmp_path):
    texts = ["=1+1", "007", "https://example.com", "<r><t>x</t></r>", " padded "]
    source = write_jsonl(*({"a": cell} for cell in [*texts, 12345678901234567890, 0.1 + 0.2]))

    copy_table(source, tmp_path / "out.xlsx")

    _, *cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active["A"]
    assert [cell.value for cell in cells] == [*texts, "12345678901234567890", 0.1 + 0.2]
    assert [cell.data_type for cell in cells] == [*"ssssss", "n"]


@pytest.fixture
def typed_parquet_path(tmp_path):
    nanosecond_type = pa.timestamp("ns", "UTC")
    columns = {
        "int8": pa.array([1, None], pa.int8()),
        "float32": pa.array([0.1, 2], pa.float32()),
        "decimal": pa.array([Decimal("1.10"), None], pa.decimal128(9, 2)),
        "date": pa.array([dt.date(2024, 3, 1), None]),
        "max_date": pa.array([2**31 - 1, 0], pa.date32()),
        "timestamp": pa.array([1_700_000_000_123_456_789, None], nanosecond_type),
        "naive_timestamp": pa.array([1_700_000_000_123_456_000, None], pa.timestamp("ns")),
        "events": pa.array([[{"timestamp": 1}], None], pa.list_(pa.struct({"timestamp": nanosecond_type}))),
        "duration": pa.array([1, 2], pa.duration("ns")),
        "tags": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int32())),
        "team": pa.array(["a", "b"]).dictionary_encode(),
        "blob": pa.array([b"\xff", None]),
        "key": pa.array([b"0123456789abcdef", None], pa.uuid()),
        "null": pa.nulls(2),
    }
    pq.write_table(pa.table(columns), path := tmp_path / "in.parquet")
    return path


def test_parquet_preserves_types_and_values(typed_parquet_path, tmp_path):
    copy_table(typed_parquet_path, tmp_path / "out.parquet")

    output = pq.read_table(tmp_path / "out.parquet")
    assert output.drop_columns(["ok", "p"]).equals(pq.read_table(typed_parquet_path))
    assert output.schema.types[-2:] == [pa.bool_(), pa.float64()]


@pytest.mark.parametrize("extension", ["csv", "json", "xlsx"])
def test_parquet_values_convert_to_other_formats(typed_parquet_path, tmp_path, extension):
    copy_table(typed_parquet_path, target := tmp_path / f"out.{extension}")

    with open_table(target) as table:
        row = next(table.iter_rows())
    assert (str(row["date"]), row["blob"], float(row["decimal"])) == ("2024-03-01", "/w==", 1.1)
    assert "22:13:20.123456789" in row["timestamp"]


def test_parquet_type_inference_is_lossless(write_jsonl, tmp_path):
    first_line = '{"n": 1, "decimal": 1.10, "mixed": 1, "big_integer": 1, "list": [1], "object": {"a": 1}}'
    last_line = '{"n": 2.5, "decimal": 2.5, "mixed": "x", "big_integer": 99999999999999999999, "object": {"b": 2}}'

    copy_table(write_jsonl(*[first_line] * 2100, last_line), tmp_path / "out.parquet")

    output_rows = pq.read_table(tmp_path / "out.parquet").drop_columns(["ok", "p"]).to_pylist()
    assert list(output_rows[0].values()) == [1.0, Decimal("1.10"), "1", "1", [1], '{"a": 1}']
    assert list(output_rows[-1].values()) == [2.5, Decimal("2.5"), "x", "9" * 20, None, '{"b": 2}']


@pytest.mark.parametrize(
    ("name", "cell", "message"),
    [
        ("out.doc", "", "unknown extension"),
        ("missing/out.csv", "", "does not exist"),
        ("directory.csv", "", "it is a directory"),
        ("in.jsonl", "", "is the input"),
        ("symlink.jsonl", "", "is the input"),
        ("hardlink.jsonl", "", "is the input"),
        ("out.xlsx", "😀" * 16_384, 'row 1, column "a", has 32,768 characters'),
        *((f"out.{extension}", "\ud83d", "lone surrogate") for extension in ("csv", "parquet", "xlsx")),
    ],
    ids=lambda value: ascii(value[:16]),
)
def test_invalid_output_is_rejected_on_entry(write_jsonl, tmp_path, name, cell, message):
    source = write_jsonl({"a": cell})
    (tmp_path / "directory.csv").mkdir()
    (tmp_path / "symlink.jsonl").symlink_to(source)
    (tmp_path / "hardlink.jsonl").hardlink_to(source)

    with open_table(source) as table, pytest.raises(InputError, match=message), write_table(tmp_path / name, table, {}):
        pytest.fail("The run started.")


def test_xlsx_row_limit_is_enforced(write_jsonl, tmp_path):
    with open_table(write_jsonl({"a": 1})) as table:
        table.row_count = 1_048_576
        with pytest.raises(InputError, match="1,048,575"), write_table(tmp_path / "out.xlsx", table, {}):
            pytest.fail("The run started.")


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_interrupt_leaves_target_unchanged(write_jsonl, tmp_path, extension):
    source, target = write_jsonl({"a": 1}), tmp_path / f"out.{extension}"
    target.write_text("original")

    def write_row_and_interrupt():
        with open_table(source) as table, write_table(target, table, {}, overwrite=True) as writer:
            writer.write_row({"a": 1}, [])
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_row_and_interrupt()

    assert target.read_text() == "original"
    assert set(tmp_path.iterdir()) == {source, target}


def test_output_permissions_are_default_or_preserved(write_jsonl, tmp_path):
    source, target = write_jsonl({"a": 1}), tmp_path / "out.csv"

    copy_table(source, target)
    assert target.stat().st_mode == source.stat().st_mode

    target.chmod(0o640)
    copy_table(source, target)
    assert target.stat().st_mode & 0o777 == 0o640


FULL_DISK_SCRIPT = """
import resource, sys
from pathlib import Path
from adjudge.core.errors import StorageError
from adjudge.tables import open_table, write_table

resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
for target in sys.argv[2:]:
    try:
        with open_table(sys.argv[1]) as table, write_table(Path(target), table, {}) as writer:
            for row in table.iter_rows():
                writer.write_row(row, [])
    except StorageError:
        print("StorageError")
"""


@pytest.mark.parametrize("row_count", [1, 500])
def test_full_disk_raises_storage_error(write_jsonl, tmp_path, row_count):
    source = write_jsonl(*({"a": os.urandom(2000 // row_count + 20).hex()} for _ in range(row_count)))
    targets = [tmp_path / f"out.{extension}" for extension in EXTENSIONS]

    process = subprocess.run(
        [sys.executable, "-B", "-c", FULL_DISK_SCRIPT, source, *targets],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )

    assert (process.stdout, process.stderr) == ("StorageError\n" * len(targets), "")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_table_without_file_is_written(tmp_path, extension):
    class QueryTable(Table):
        name, columns, row_count = "The query", ("body",), None

        def iter_rows(self):
            yield {"body": "a"}

    with write_table(target := tmp_path / f"out.{extension}", QueryTable(), {"note": str}) as writer:
        writer.write_row({"body": "a"}, ["b"])

    with open_table(target) as table:
        assert list(table.iter_rows()) == [{"body": "a", "note": "b"}]
