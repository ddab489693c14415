"""Seeded fuzzing: a corrupt file is either read or rejected with an `AdjudgeError`."""

import hashlib
import io
import json
import random
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from adjudge import AdjudgeError, InteractiveSession, Policy
from adjudge.cli.rules import read_option_list, read_rules
from adjudge.tables import open_table
from adjudge.tables.header import find_header_index
from adjudge.tables.json import JsonStream
from adjudge.testing.replay import Recording

ITERATION_COUNT = 150
REPOSITORY_ROOT = Path(__file__).parent.parent
JSON_VALUES = [None, True, 0, -1, 0.5, 1e308, 10**400, float("nan"), "", " ", "x", "\ud800", [], [[]], {}, {"x": {}}]
SYNTAX_TOKENS = [*"\"'[]{}=,;:.#\\\t\r\n\0é", "\ufeff", "sep=", '"""', "nan", "1e999", "9" * 5000, "[" * 2000]
TOML_VALUES = ["true", "0", "0.5", "nan", "9" * 400, "2020-01-01", '""', '"x"', '["a", "b"]', "[]", "[1]", "{}"]
TOML_VALUES += ['{a = "x", b = "y"}', "{a = 1, b = []}", '{"" = "", " " = ""}', '[["a"], {}]']
TOML_KEYS = ["when", "choose", "measure", "options", "levels", "including", "or_none", "yes_above", "a.b"]
CELL_VALUES = [None, "", " ", "id", "body", "# note", "A title.", 1, 2.5, True]


def mutate_bytes(source, rng):
    for _ in range(rng.randint(1, 3)):
        offset = rng.randrange(len(source) + 1)
        replacement = rng.choice([b"", rng.randbytes(1), rng.choice(SYNTAX_TOKENS).encode()])
        source = source[:offset] + replacement + source[offset + rng.choice([0, len(replacement), 7]) :]
    return source


def mutate_value(value, rng):
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.1:
        return rng.choice(JSON_VALUES)
    mutated_value = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del mutated_value[key]
    else:
        mutated_value[key] = mutate_value(value[key], rng)
    return mutated_value


def mutate_json(source, rng):
    if rng.random() < 0.3:
        return mutate_bytes(source, rng)
    return json.dumps(mutate_value(json.loads(source), rng)).encode()


def generate_rules(rng):
    source = (REPOSITORY_ROOT / "examples/support_desk/rules.toml").read_bytes()
    if rng.random() < 0.4:
        return mutate_bytes(source, rng)
    key, value = rng.choice(TOML_KEYS), rng.choice(TOML_VALUES)
    base_settings = rng.choice([{"when": '"x"'}, {"choose": '"x"', "options": '["a", "b"]'}, {"measure": '"x"'}])
    return "\n".join(["[rule]", *map(" = ".join, (base_settings | {key: value}).items())]).encode()


def generate_policy(rng):
    return mutate_json(Policy().for_rule("refund", yes_above=0.8).to_json().encode(), rng)


def generate_recording(rng):
    source = json.loads((REPOSITORY_ROOT / "examples/moderation_service/answers.json").read_bytes())
    return mutate_json(json.dumps(source | {"answers": rng.sample(source["answers"], 1)}).encode(), rng)


def generate_snapshot(rng):
    source = json.loads((REPOSITORY_ROOT / "tests/stored/v1/snapshot.json").read_bytes())
    content = mutate_value(source["content"], rng)
    checksum = hashlib.sha256(json.dumps(content).encode()).hexdigest()
    return json.dumps(source | {"content": content, "checksum": checksum}).encode()


def generate_csv(rng):
    return mutate_bytes(b'Teams\n\nname,description\nbilling,"Charges, refunds"\nbugs,Broken\n', rng)


def generate_json_rows(rng):
    return mutate_json(b'{"count": 2, "rows": [{"a": [1.10, "x"]}, {"a": null}]}', rng)


def generate_workbook(rng):
    workbook = openpyxl.Workbook()
    for _ in range(rng.randint(0, 5)):
        workbook.active.append(rng.choices(CELL_VALUES, k=rng.randint(0, 4)))
    workbook.save(buffer := io.BytesIO())
    # A zip file contains timestamps, so truncation is the only mutation that is reproducible.
    return buffer.getvalue()[: rng.choice([None, None, rng.randrange(4000)])]


def generate_parquet(rng):
    pq.write_table(pa.table({"id": [1, 2], "body": ["a", None]}), buffer := io.BytesIO())
    return mutate_bytes(buffer.getvalue(), rng)


def read_rows(path):
    with open_table(path) as table:
        assert len(list(table.iter_rows())) == table.row_count


FUZZ_TARGETS = {
    "rules.toml": (generate_rules, read_rules),
    "policy.json": (generate_policy, lambda path: Policy.from_json(path.read_bytes()).to_json()),
    "recording.json": (generate_recording, Recording),
    "snapshot.json": (generate_snapshot, InteractiveSession.load),
    "options.csv": (generate_csv, lambda path: read_option_list(path, ["team"])),
    "rows.csv": (generate_csv, read_rows),
    "rows.json": (generate_json_rows, read_rows),
    "rows.xlsx": (generate_workbook, read_rows),
    "rows.parquet": (generate_parquet, read_rows),
}


def is_readable(name, directory, rng):
    generate_content, read_file = FUZZ_TARGETS[name]
    (directory / name).write_bytes(generate_content(rng))
    try:
        read_file(directory / name)
    except AdjudgeError:
        return False
    return True


@pytest.mark.parametrize("name", FUZZ_TARGETS)
def test_corrupt_file_is_read_or_rejected(tmp_path, name):
    rng = random.Random(0)

    assert {is_readable(name, tmp_path, rng) for _ in range(ITERATION_COUNT)} == {True, False}


def test_header_is_nonblank_record():
    rng = random.Random(0)
    for _ in range(10 * ITERATION_COUNT):
        records = [rng.choices(CELL_VALUES, k=rng.randint(0, 4)) for _ in range(rng.randint(0, 6))]
        nonblank_indexes = [index for index, record in enumerate(records) if set(record) - {None, "", " "}]

        assert find_header_index(records, rng.choice([(), ["body"]])) in (nonblank_indexes or [None])


def test_json_is_independent_of_chunk_size(monkeypatch):
    rows = [{"a": [-1.5e-07, -float("inf"), 10**30, None, True]}, 'é"\\\n😀', {"b": {"c": []}}]
    for text in (json.dumps(rows, indent=1), "\n".join(map(json.dumps, rows))):
        for chunk_size in range(1, len(text)):
            monkeypatch.setattr("adjudge.tables.json._CHUNK_CHARS", chunk_size)

            assert list(JsonStream(io.StringIO(text), "rows", should_validate=True)) == rows
