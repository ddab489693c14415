"""Rows as subjects: cell normalization, error cells, and tables that are neither files nor frames."""

import json
import shlex
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

from adjudge import Judge, Policy, predicate
from adjudge.batch.rows import ColumnSelection, TableSubjects
from adjudge.batch.runner import RunStatistics, TableRunner
from adjudge.cli import main
from adjudge.tables import Table
from adjudge.testing import ScriptedModel
from harness.fake_server import FakeServer

RULE_FLAGS = "--when 'It is so.' --name q"


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    def run_command(command_line):
        main(shlex.split(command_line))
        return capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    with FakeServer(answers=lambda state, question: 0.97) as server:
        monkeypatch.setenv("ADJUDGE_MODEL", "typesafe/jev-latest")
        monkeypatch.setenv("TYPESAFE_BASE_URL", server.url)
        monkeypatch.setenv("TYPESAFE_API_KEY", "test-key")
        yield run_command


def write_workbook(error_column):
    rows = [
        {"id": f"T-{row_number}", "email": f"{row_number}@example.com", "body": "Hi", "note": "x", "label": "yes"}
        for row_number in (1, 2)
    ]
    rows[1][error_column] = "#N/A"
    workbook = openpyxl.Workbook()
    for cells in (rows[0].keys(), *(row.values() for row in rows)):
        workbook.active.append(list(cells))
    workbook.save("in.xlsx")


def parse_rows(output):
    return [json.loads(line) for line in output.splitlines()]


def test_file_and_frame_normalize_cells_equally(run_command):
    cells = ["yes ", "\xa0yes", "no"]
    frame = pd.DataFrame({"Body": cells})
    frame.to_csv("in.csv", index=False)
    Path("rules.py").write_text('rules = {"q": lambda row: row["body"] == "yes"}')

    file_verdicts = [row["q"] for row in parse_rows(run_command("run in.csv --rules rules.py").out)]
    with Judge(ScriptedModel()) as judge:
        result = judge.decide(frame, {"q": predicate(lambda row: row["body"] == "yes", name="is_yes")})

    assert file_verdicts == list(result["q"]) == [True, True, False]
    assert list(result["Body"]) == cells


@pytest.mark.parametrize(
    ("error_column", "flags", "cell_address"),
    [
        ("body", RULE_FLAGS, "C3"),
        ("id", f"{RULE_FLAGS} --id id", "A3"),
        ("email", f"{RULE_FLAGS} --owner email", "B3"),
        ("note", "--rules rules.py", "D3"),
        ("note", f"{RULE_FLAGS} --id id --owner email", None),
        ("label", "--rules rules.py", None),
    ],
)
def test_error_cell_fails_row_only_if_read(run_command, error_column, flags, cell_address):
    write_workbook(error_column)
    Path("rules.py").write_text('rules = {"q": lambda row: row.get("Note") == "x"}')

    rows = parse_rows(run_command(f"run in.xlsx --column body {flags}").out)

    assert [row["q_status"] for row in rows] == ["decided", "failed" if cell_address else "decided"]
    assert cell_address is None or cell_address in rows[1]["q_note"]


def test_error_cell_fails_seen_as_that_copies_row(run_command):
    write_workbook("note")
    Path("rules.py").write_text('rules = {"q": "It is so."}\nseen_as = lambda row: {**row}')

    rows = parse_rows(run_command("run in.xlsx --rules rules.py").out)

    assert [row["q_status"] for row in rows] == ["decided", "failed"]
    assert "D3" in rows[1]["q_note"]


def test_error_cell_as_label_fails_its_row(run_command):
    write_workbook("label")

    output = run_command(f"grade in.xlsx --column body --label label {RULE_FLAGS}")

    assert "E3" in output.out + output.err


class QueryTable(Table):
    """A table whose row count is unknown until its rows are read."""

    name, columns, row_count = "query", ("body",), None

    def iter_rows(self):
        return ({"body": f"Ticket {index}"} for index in range(5))


@pytest.mark.parametrize(("sample_size", "expected_count"), [(None, 5), (2, 2), (9, 5)])
def test_table_without_row_count_is_judged(capsys, sample_size, expected_count):
    subjects = TableSubjects(QueryTable(), ColumnSelection(), sample_size=sample_size)
    runner, statistics, outcomes = TableRunner(subjects, {"q": "It is so."}, Policy(), None), RunStatistics(), []

    with Judge(ScriptedModel({"q": True})) as judge:
        runner.judge_rows(judge.engine, statistics, outcomes.append, progress=True)

    assert statistics.judged_count == expected_count
    assert [runner.columns.build_cells(outcome)[0] for outcome in outcomes] == [True] * expected_count
    assert "rows/s" in capsys.readouterr().err
