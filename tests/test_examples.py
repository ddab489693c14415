"""Run the support desk example on the embedded model, and the moderation service's test suite."""

import csv
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from adjudge import Judge
from adjudge.cli import main

SUPPORT_DESK_DIRECTORY = Path(__file__).parent.parent / "examples" / "support_desk"


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


TICKETS = read_rows(SUPPORT_DESK_DIRECTORY / "tickets.csv")
DEMO_TICKETS = TICKETS[:12]

# One worker runs this module, so that the demo runs once.
pytestmark = pytest.mark.xdist_group("examples")


@pytest.fixture(scope="module")
def demo_output():
    command = [sys.executable, "-X", "utf8", SUPPORT_DESK_DIRECTORY / "triage.py"]
    return subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout


@pytest.fixture
def judge_tickets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ADJUDGE_MODEL", "local-fast")

    def run_command(*flags):
        assert main(["run", str(SUPPORT_DESK_DIRECTORY / "tickets.csv"), *map(str, flags), "--out", "judged.csv"]) == 0
        return read_rows(tmp_path / "judged.csv")

    return run_command


def test_demo_starts_with_three_traces(demo_output):
    _, decided_trace, compound_trace, uncertain_trace, *_ = demo_output.split("\n\n")

    assert "refund: true" in decided_trace
    assert '"Can I have the $480 back?"' in decided_trace
    assert re.search(r"is_open +true +code\n.*stuck +true +P\(yes\)", compound_trace, re.DOTALL)
    assert "needs_attention: uncertain" in uncertain_trace
    assert len(demo_output.splitlines()) <= 60


def test_demo_prints_row_per_ticket(demo_output):
    assert re.findall(r"^(\d+)  ", demo_output, re.MULTILINE) == [ticket["id"] for ticket in DEMO_TICKETS]


@pytest.mark.parametrize("key", ["needs_attention", "refund", "team", "urgency"])
def test_demo_has_more_matches_than_mismatches(demo_output, key):
    [line] = re.findall(rf"^{key}((?: +\d+){{3}})$", demo_output, re.MULTILINE)
    match_count, mismatch_count, uncertain_count = map(int, line.split())

    assert match_count + mismatch_count + uncertain_count == len(DEMO_TICKETS)
    assert match_count > mismatch_count


def test_state_excludes_labels():
    rules_globals = runpy.run_path(str(SUPPORT_DESK_DIRECTORY / "rules.py"))

    plan = Judge().each(TICKETS).seen_as(rules_globals["seen_as"]).ask(**rules_globals["rules"]).plan()

    assert {tuple(request.state) for request in plan.requests} == {("subject", "body")}


def test_python_and_toml_rules_agree(judge_tickets):
    columns = [f"{key}{suffix}" for key in ("refund", "team", "urgency") for suffix in ("", "_probability")]

    python_rows = judge_tickets("--rules", SUPPORT_DESK_DIRECTORY / "rules.py")
    toml_rows = judge_tickets(
        "--rules", SUPPORT_DESK_DIRECTORY / "rules.toml", "--column", "subject", "--column", "body"
    )

    assert [row["id"] for row in python_rows] == [ticket["id"] for ticket in TICKETS]
    assert {row["needs_attention"] for row in python_rows if row["status"] == "closed"} == {"false"}
    for python_row, toml_row in zip(python_rows, toml_rows, strict=True):
        assert [python_row[column] for column in columns] == [toml_row[column] for column in columns]


def test_moderation_service_replays_offline(tmp_path):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--basetemp", tmp_path / "tests"]
    offline_environment = {
        "ADJUDGE_HOME": str(tmp_path / "home"),
        "HF_HOME": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": "1",
    }

    process = subprocess.run(
        command,
        cwd=SUPPORT_DESK_DIRECTORY.with_name("moderation_service"),
        env=os.environ | offline_environment,
        check=False,
    )

    assert process.returncode == 0
    assert not (tmp_path / "home").exists()
