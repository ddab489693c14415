"""Boundary values of the documented limits, through the command line and templates."""

import json
from pathlib import Path

import openpyxl
import pytest

from adjudge import InteractiveSession, Judge, TemplateError
from adjudge.testing import ScriptedModel
from tests.cli import conftest as cli

adjudge, server = cli.adjudge, cli.server
pytestmark = pytest.mark.usefixtures("server")
RUN_FLAGS = "--when Refund. --no-ledger --no-cache"


def create_nested_list(depth):
    return json.loads("[" * depth + '"money"' + "]" * depth)


@pytest.mark.parametrize(
    ("valid_input", "oversized_input", "limit_text"),
    [
        ("a" * 2**20, "a" * (2**20 + 1), "1 MB"),
        ("é" * 2**19, "é" * 2**21, "1 MB"),
        (create_nested_list(64), create_nested_list(65), "64 levels"),
    ],
    ids=["bytes", "multibyte", "levels"],
)
def test_oversized_row_failure_is_isolated(adjudge, valid_input, oversized_input, limit_text):
    bodies = [valid_input, oversized_input, "money"]
    Path("in.json").write_text(json.dumps([{"body": body} for body in bodies]))

    result = adjudge(f"run in.json {RUN_FLAGS}")

    assert (result.exit_code, result.get_column("answer_status")) == (1, ["decided", "failed", "decided"])
    assert result.get_column("body") == bodies
    assert limit_text in result.get_column("answer_note")[1]
    assert limit_text in adjudge(f"run in.json {RUN_FLAGS} --plan").out


@pytest.mark.parametrize(
    ("sentence_count", "exit_code", "expected_message"), [(256, 0, "1 decided"), (257, 2, "the limit is 256")]
)
def test_rule_sentence_limit(adjudge, sentence_count, exit_code, expected_message):
    Path("in.txt").write_text("money")
    rule_source = f"adjudge.any_of(*map(str, range({sentence_count})))"
    Path("rules.py").write_text(f"import adjudge\nrules = {{'a': {rule_source}}}")

    result = adjudge("run in.txt --rules rules.py --no-ledger --no-cache")

    assert result.exit_code == exit_code
    assert expected_message in result.err


def create_wide_csv(column_count):
    """Return a CSV text that has `column_count` columns after a run appends six result columns."""
    return "body" + ",other" * (column_count - 7) + "\nmoney" + ",x" * (column_count - 7)


@pytest.mark.parametrize(
    ("valid_input", "oversized_input", "limit_text", "expected_size"),
    [
        ("body\n" + "a" * 32_767, "body\n" + "😀" * 16_384, "32,767", (6 + 1, 32_767)),
        (create_wide_csv(16_384), create_wide_csv(16_385), "16,384", (16_384, len("money"))),
    ],
    ids=["cell", "columns"],
)
def test_excel_output_limits(adjudge, server, valid_input, oversized_input, limit_text, expected_size):
    command = f"run in.csv --column body {RUN_FLAGS} --out out.xlsx"
    Path("in.csv").write_text(oversized_input, encoding="utf-8")
    result = adjudge(command)
    assert (result.exit_code, server.requests, Path("out.xlsx").exists()) == (2, [], False)
    assert limit_text in result.err

    Path("in.csv").write_text(valid_input)
    assert adjudge(command).exit_code == 0
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert (sheet.max_column, len(sheet["A2"].value)) == expected_size


def test_plan_deduplicates_large_input(adjudge):
    Path("in.txt").write_text("".join(f"Ticket {index}\n" for index in [*range(5000), 0]))

    plan = adjudge(f"run in.txt {RUN_FLAGS} --plan --json").json

    assert (plan["subject_count"], plan["request_count"]) == (5001, 5000)


def test_branch_nesting_limit():
    def create_nested_branches(depth):
        return "".join(" " * level + "> if: `True`:\n" for level in range(depth)) + " " * depth + "`results.append(1)`"

    with Judge(ScriptedModel()) as judge, InteractiveSession(judge=judge) as session:
        session.bind(results=[])
        session.execute(create_nested_branches(64))
        assert session.value("results") == [1]
        with pytest.raises(TemplateError, match="limit of 64 levels"):
            session.execute(create_nested_branches(65))
