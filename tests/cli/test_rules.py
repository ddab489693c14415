from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("tickets")

TOML_RULES = """
[refund]
when = "The customer asks for a refund."
including = "A chargeback."
yes_above = 0.5

[team]
choose = "Which team?"
options = { billing = "Money.", bugs = "Something is broken." }

[urgency]
Measure = "How urgent?"
levels = ["Later", "Today"]
"""

PYTHON_RULES = """
from adjudge import means

def is_eligible(row):
    print("checking")
    return row.pop("id") != "008" and row["SUBJECT"] != "Hm"

def seen_as(row):
    return row["body"]

rules = {"refund": means("Refund.").named("requests_refund") & is_eligible, "sentence": "Refund."}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_toml_rules_share_one_request_per_row(adjudge, server, encoding):
    Path("Rules.TOML").write_text(TOML_RULES, encoding=encoding, newline="\r\n")

    result = adjudge("run tickets.csv --rules Rules.TOML --column body")

    assert result.get_column("refund") == [True, False, True, None]
    assert (result.rows[0]["team"], result.rows[0]["urgency"]) == ("bugs", "Today")
    assert [list(request.questions) for request in server.requests] == [["refund", "team", "urgency"]] * 3


def test_python_rules_cannot_alter_output(adjudge, server):
    Path("rules.py").write_text(PYTHON_RULES)

    result = adjudge("run tickets.csv --rules rules.py")

    assert result.get_column("refund") == [True, False, False, None]
    assert result.get_column("refund_probability") == [None] * 4
    assert result.get_column("id") == ["007", "008", "009", "010"]


def test_compound_note_names_uncertain_operand(adjudge, server):
    Path("rules.py").write_text('from adjudge import means\nrules = {"k": ~means("A.").named("a") & bool}')

    result = adjudge("run tickets.csv --rules rules.py --column body")

    assert result.rows[2]["k_note"] == "a: P(yes) 0.60, yes needs 0.90"


def test_predicate_error_fails_only_its_row(adjudge, server):
    Path("rules.py").write_text('rules = {"k": lambda row: 1 / (int(row["id"]) - 8)}')

    result = adjudge("run tickets.csv --rules rules.py --column body")

    assert (result.exit_code, result.get_column("k")) == (1, [True, None, True, True])
    assert "ZeroDivisionError" in result.rows[1]["k_note"]


@pytest.mark.parametrize(
    ("name", "text", "expected_message"),
    [
        ("r.toml", "", "has no rules"),
        ("r.toml", "[a]\nwhen = “A.”", "straight quotes"),
        ("r.toml", 'when = "A."', "outside any rule"),
        ("r.toml", '[a]\nwhen = "A."\nexclude = "B."', 'In [a]: There is no setting "exclude"'),
        ("r.toml", '[a]\nwhen = "A."\nchoose = "B?"', "exactly one of"),
        ("r.toml", "[a]\nwhen = 3", "must be text"),
        ("r.toml", '[a]\nmeasure = "A?"\nlevels = [1, 2]', "must be text"),
        ("r.toml", '[a]\nwhen = "A."\n[a_note]\nwhen = "B."', 'both add the column "a_note"'),
        ("r.py", "x = 1", "must define rules"),
        ("r.py", "x = 1\nrules = {'a': nothing}", "Line 2: NameError"),
        ("r.py", "rules = {", "SyntaxError"),
        ("r.yaml", "a: b", ".toml or .py"),
    ],
)
def test_invalid_rules_file_is_rejected(adjudge, server, name, text, expected_message):
    Path(name).write_text(text)

    result = adjudge(f"run tickets.csv --column body --rules {name}")

    assert (result.exit_code, server.requests) == (2, [])
    assert expected_message in result.err


def test_oversized_threshold_is_rejected(adjudge, server):
    Path("rules.toml").write_text(f'[a]\nwhen = "Late."\nyes_above = {10**400}')

    assert "In [a]: yes_above must be a number from 0 to 1" in adjudge("run - --rules rules.toml").err


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("RULES.TOML", '[a]\r\nwhen\xa0=\xa0"A cafe\u0301."\r\n'),
        ("RULES.PY", 'rules\xa0=\xa0{"a": "A cafe\u0301."}\r\n'),
    ],
)
def test_rules_file_text_is_normalized(adjudge, server, name, text):
    Path("one.txt").write_text("hello")
    Path(name).write_text(text, encoding="utf-16")

    assert adjudge(f"run one.txt --rules {name}").exit_code == 0
    assert [question["instructions"] for question in server.requests[0].questions.values()] == ["A café."]
