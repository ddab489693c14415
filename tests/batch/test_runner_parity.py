"""The command line and `decide` return the same output for the same rows."""

import csv
import json
import runpy
import warnings
from contextlib import chdir
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from adjudge import Judge, SystemOne
from adjudge.cli import main
from harness.fake_server import FakeServer, ScriptedResponse

RULES_SOURCE = """
from adjudge import choose_from, means, predicate, scale

def is_open(row):
    if row["state"] == "corrupt":
        raise ValueError("Unknown state.")
    return row["State"] == "open"

refund = means("The customer asks for a refund.")
all_rules = {
    "predicate": predicate(is_open),
    "condition": refund,
    "compound": predicate(is_open) & refund,
    "choice": choose_from(["billing", "bugs"], by="Which team?"),
    "scale": scale("How urgent?", ["Later.", "Today.", "Now."]),
}
"""
RULE_KEYS = ["predicate", "condition", "compound", "choice", "scale"]
BODIES = ["", "money", "money back", "maybe", "caf\xe9", "cafe\u0301", "two\nlines", "oversized"]
TICKET_STATES = ["", "open", "closed", "corrupt"]
PADDING_STRATEGY = st.sampled_from(["", " ", "\xa0", " \t"])


def build_cell_strategy(texts):
    return st.tuples(PADDING_STRATEGY, st.sampled_from(texts), PADDING_STRATEGY).map("".join)


def answer_question(state, question):
    text = str(state)
    if question["type"] == "noul":
        return 0.6 if "maybe" in text else 0.97 if "money" in text else 0.02
    # The answer depends on the length, so a difference in normalization changes it.
    index = len(text) % len(question["criteria"])
    return list(question["criteria"])[index] if question["type"] == "choice" else index


@pytest.fixture(scope="module")
def server():
    def reject_oversized_request(request):
        return ScriptedResponse(413) if "oversized" in str(request.state) else None

    with FakeServer(answers=answer_question, responder=reject_oversized_request) as fake_server:
        yield fake_server


def write_table(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".jsonl":
            file.writelines(f"{json.dumps(row)}\n" for row in rows)
        else:
            writer = csv.DictWriter(file, list(rows[0]), quoting=csv.QUOTE_ALL)
            writer.writeheader()
            writer.writerows(rows)


def mask_decision_ids(rows):
    """Return each row's items in order, with each random decision id replaced by whether it is present."""
    return [
        [(name, bool(cell) if name.endswith("_decision_id") else cell) for name, cell in row.items()] for row in rows
    ]


@settings(max_examples=30)
@given(
    cells=st.lists(st.tuples(build_cell_strategy(BODIES), build_cell_strategy(TICKET_STATES)), min_size=1, max_size=10),
    keys=st.lists(st.sampled_from(RULE_KEYS), min_size=1, unique=True),
    columns=st.sampled_from([["body"], ["Body"], ["body", "state"]]),
    file_name=st.sampled_from(["input.csv", "input.jsonl"]),
)
@example([(body, state) for body in BODIES for state in TICKET_STATES] * 2, RULE_KEYS, ["body"], "input.csv")
def test_command_line_matches_decide(server, tmp_path_factory, cells, keys, columns, file_name):
    rows = [{"id": f"T-{index}", "body": body, "state": state} for index, (body, state) in enumerate(cells)]
    command = f"run {file_name} --rules rules.py --id id --out output.jsonl --no-ledger --no-cache --model jev"

    with chdir(tmp_path_factory.mktemp("parity")):
        write_table(Path(file_name), rows)
        Path("rules.py").write_text(f"{RULES_SOURCE}rules = {{key: all_rules[key] for key in {keys}}}")
        exit_code = main([*command.split(), "--base-url", server.url, *(f"--column={name}" for name in columns)])
        file_rows = [json.loads(line) for line in Path("output.jsonl").read_bytes().splitlines()]
        rules = runpy.run_path("rules.py")["rules"]
    with Judge(SystemOne(server.url, "jev")) as judge, warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always", RuntimeWarning)
        frame_rows = judge.decide(pa.Table.from_pylist(rows), rules, columns=columns, id="id").to_pylist()

    assert mask_decision_ids(frame_rows) == mask_decision_ids(file_rows)
    assert exit_code == len(caught_warnings) == any("failed" in row.values() for row in file_rows)
