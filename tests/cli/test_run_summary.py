"""The per-row output and the summary of `adjudge run`."""

import json
import sys

import pytest

from harness.fake_server import FakeServer
from tests.cli.shell import Shell

CHOICE_COMMAND = "run in.csv --column body --choose Which? --option billing --option bugs --name team"
CONDITION_COMMAND = "run in.csv --column body --when Refund. --out out.csv"


def answer_question(state, question):
    if question["type"] == "noul":
        return 0.97
    probabilities = {"billing": 0.85, "bugs": 0.15} if state == "close" else {"billing": 0.95, "bugs": 0.05}
    confidence = round(probabilities["billing"] - probabilities["bugs"], 2)
    return {"type": "choice", "choice": "billing", "probabilities": probabilities, "confidence": confidence}


@pytest.fixture
def shell(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.csv").write_text("email,body\nann@example.com,clear\n,close\n  ,clear\n")
    with FakeServer(answers=answer_question) as server:
        monkeypatch.setenv("ADJUDGE_MODEL", "typesafe/jev-latest")
        monkeypatch.setenv("TYPESAFE_BASE_URL", server.url)
        monkeypatch.setenv("TYPESAFE_API_KEY", "test-key")
        yield Shell(capsys)


def test_summary_counts_rows_without_owner(shell):
    assert '2 rows had no owner in the column "email"' in shell(f"{CONDITION_COMMAND} --owner email").err
    assert shell(f"{CONDITION_COMMAND} --owner email --json --overwrite").json["rows_without_owner"] == 2


def test_summary_omits_owners_without_flag(shell):
    assert "owner" not in shell(CONDITION_COMMAND).err
    assert "rows_without_owner" not in shell(f"{CONDITION_COMMAND} --json --overwrite").json


def test_terminal_table_shows_confidence(shell, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)

    rows = [line.split() for line in shell(CHOICE_COMMAND).out.splitlines()[2:4]]

    assert rows == [["2", "clear", "billing", "0.90"], ["3", "close", "uncertain", "0.70"]]


def test_uncertain_row_has_confidence_and_threshold(shell):
    row = shell(CHOICE_COMMAND).rows[1]

    assert (row["team_status"], row["team_probability"], row["team_confidence"]) == ("uncertain", 0.85, 0.7)
    assert row["team_note"] == "likeliest billing; confidence 0.70, needs 0.80"


def test_rules_file_sends_enum_docstrings(shell, tmp_path):
    (tmp_path / "rules.py").write_text(
        "import enum\n"
        "from adjudge import choose_from\n"
        "class Team(enum.Enum):\n"
        "    billing = 1\n"
        '    """Charges and invoices."""\n'
        "    bugs = 2\n"
        'rules = {"team": choose_from(Team, by="Which?")}\n'
    )

    decision_id = shell("run in.csv --column body --rules rules.py").rows[0]["team_decision_id"]

    assert "Charges and invoices." in json.dumps(shell(f"why {decision_id} --json").json)
