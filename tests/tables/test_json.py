import math
from decimal import Decimal

import pytest


@pytest.mark.parametrize("name", ["in.json", "in.jsonl", "in.csv"])
@pytest.mark.parametrize("content", ['{"a": 1}\n\n{"b": 2}', '[{"a": 1}, {"b": 2}]', '{\n"a": 1\n}\n{"b": 2}'])
def test_format_and_columns_are_detected(read_rows, name, content):
    rows = read_rows(content, name)

    assert rows == [{"a": 1}, {"b": 2}]
    assert read_rows.table.columns == ("a", "b")
    assert rows[0]["b"] is None


def test_values_are_exact(read_rows):
    [row] = read_rows(r'{"n": 123456789012345678901234567890, "d": 1.10, "x": NaN, "s": "\ud83d"}', "in.jsonl")

    assert (row["n"], row["d"], row["s"]) == (123456789012345678901234567890, Decimal("1.10"), "\ud83d")
    assert math.isnan(row["x"])


def test_envelope_is_unwrapped(read_rows):
    assert read_rows('{"count": 2, "rows": [{"a": 1}, {"a": 2}]}', "in.json") == [{"a": 1}, {"a": 2}]
