import csv
import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adjudge.core.errors import InputError
from adjudge.tables import open_table, write_table

DETERMINISTIC_SETTINGS = settings(max_examples=40, derandomize=True, database=None, deadline=None)

COLUMN_NAMES_STRATEGY = st.lists(st.sampled_from(["id", "Body", "team", "due date", "本文"]), min_size=2, unique=True)
TEXT_FRAGMENTS = [*"ab1 ,;|\t\"'\n\r=é😀\x01<&", "_x000D_"]
BYTE_FRAGMENTS = [*map(str.encode, [*TEXT_FRAGMENTS, *"[]{}:\0", "sep="]), b"\xff"]
CELL_STRATEGY = st.lists(st.sampled_from(TEXT_FRAGMENTS), max_size=6).map(lambda fragments: "c" + "".join(fragments))
ROWS_STRATEGY = COLUMN_NAMES_STRATEGY.flatmap(
    lambda names: st.lists(
        st.tuples(*[CELL_STRATEGY] * len(names)).map(lambda cells: dict(zip(names, cells, strict=True))),
        min_size=1,
        max_size=5,
    )
)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


@settings(DETERMINISTIC_SETTINGS, max_examples=200)
@given(
    rows=ROWS_STRATEGY,
    separator=st.sampled_from(",;\t|"),
    title_lines=st.lists(st.sampled_from(["", "Tickets", "Report for March 2024"]), max_size=3),
    is_padded=st.booleans(),
    has_expected_column=st.booleans(),
)
def test_header_is_found_under_title(directory, rows, separator, title_lines, is_padded, has_expected_column):
    names = list(rows[0])
    with (directory / "in.csv").open("w", newline="", encoding="utf-8") as file:
        file.writelines(line + separator * (len(names) - 1) * is_padded + "\r\n" for line in title_lines)
        csv.writer(file, delimiter=separator).writerows([names, *(row.values() for row in rows)])

    with open_table(directory / "in.csv", expected_columns=names[-1:] if has_expected_column else ()) as table:
        assert list(table.iter_rows()) == rows


@pytest.mark.parametrize("extension", ["csv", "tsv", "jsonl", "json", "parquet", "xlsx"])
@DETERMINISTIC_SETTINGS
@given(rows=ROWS_STRATEGY)
def test_rows_round_trip(directory, extension, rows):
    (directory / "in.json").write_text(json.dumps(rows))
    target = directory / f"out.{extension}"

    with open_table(directory / "in.json") as table, write_table(target, table, {"note": str}) as writer:
        for row in table.iter_rows():
            writer.write_row(row, ["n"])

    with open_table(target) as table:
        assert list(table.iter_rows()) == [row | {"note": "n"} for row in rows]


@settings(DETERMINISTIC_SETTINGS, max_examples=200)
@given(
    chunks=st.lists(st.sampled_from(BYTE_FRAGMENTS)),
    name=st.sampled_from(["any.csv", "any.tsv", "any.json", "any.txt", "any.xlsx", "any"]),
)
def test_arbitrary_bytes_are_read_or_rejected(directory, chunks, name):
    (directory / name).write_bytes(b"".join(chunks))

    with suppress(InputError), open_table(directory / name) as table:
        assert len(list(table.iter_rows())) == table.row_count
