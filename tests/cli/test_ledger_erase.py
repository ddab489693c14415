"""`erase` after runs without identifiers, samples, failures, grading, reviews and input edits."""

import csv
import random
import signal
import subprocess
import sys
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

from adjudge import Judge, Ledger, means
from adjudge.core.identity import EMPTY_IDENTITY
from adjudge.core.questions import NoulAnswer, Passage
from adjudge.testing import ScriptedModel

LEDGER_PATH = Path(".adjudge/ledger.db")
RULE_FLAGS = "--when 'It asks for money.' --name refund"
IDENTIFIED_RUN_COMMAND = f"run rows.csv {RULE_FLAGS} --column body --id id --owner email"
ERASE_ANN_COMMAND = "erase --owner ann@example.com --yes"
ANN_MARKERS = ("zebra", "ann@example.com")
ROWS = [
    {"id": "1", "email": "ann@example.com", "subject": "A zebra", "body": "The zebra ate all of my money"},
    {"id": "2", "email": "bob@example.com", "subject": "A horse", "body": "The horse ate all of my hay"},
    {"id": "3", "email": "ann@example.com", "subject": "Re: zebra", "body": "Thanks"},
    {"id": "4", "email": "", "subject": "Re: horse", "body": "Thanks"},
    {"id": "5", "email": "cy@example.com", "subject": "Re: mule", "body": "Thanks"},
]
FAILING_RULES_SOURCE = """
from adjudge import means, predicate

is_positive = predicate(lambda row: int(row["body"]) > 0, name="is_positive")
rules = {"refund": is_positive & means("It asks for money.")}
"""
KILLED_ERASE_SCRIPT = """
import itertools, os, signal, sqlite3, sys
from adjudge.cli import main
from adjudge.ledger import erasure

kill_index, counter, connect = int(sys.argv[1]), itertools.count(), sqlite3.connect

def count_statement(sql):
    # The statement count starts at the first write, because a kill before it changes nothing.
    global is_counting
    is_counting = is_counting or "IMMEDIATE" in sql
    if is_counting and next(counter) == kill_index:
        os.kill(os.getpid(), signal.SIGKILL)

def connect_with_trace(*arguments, **options):
    connection = connect(*arguments, **options)
    connection.set_trace_callback(count_statement)
    return connection

is_counting, sqlite3.connect, erasure.PAGE_SIZE = False, connect_with_trace, 3
sys.exit(main(sys.argv[2:]))
"""


@pytest.fixture(autouse=True)
def _write_inputs(adjudge, server):
    write_rows("rows.csv", ROWS)
    Path("failing.py").write_text(FAILING_RULES_SOURCE)


def write_rows(name, rows):
    with Path(name).open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def read_rows(name):
    with Path(name).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def add_labels(rows):
    return [row | {"label": "yes" if "money" in row["body"] else "no"} for row in rows]


def find_markers(markers):
    contents = [path.read_bytes() for path in Path(".adjudge").rglob("*") if path.is_file()]
    return {marker for marker in markers if any(marker.encode() in content for content in contents)}


def read_decisions():
    with Ledger(LEDGER_PATH) as ledger:
        return {decision.decision_id: decision for decision in ledger.log()}


def run_killed_erase(kill_index, command_line):
    command = [sys.executable, "-c", KILLED_ERASE_SCRIPT, str(kill_index), *command_line.split()]
    return subprocess.run(command, capture_output=True, check=False).returncode


@pytest.mark.parametrize(
    "flags",
    [
        "--column subject --column body",
        "--column subject",
        "--column body",
        "--column subject --id id",
        "--column body --id subject",
    ],
)
def test_erase_includes_anonymous_run(adjudge, flags):
    adjudge(f"run rows.csv {RULE_FLAGS} {flags}")
    adjudge(IDENTIFIED_RUN_COMMAND)

    result = adjudge(f"{ERASE_ANN_COMMAND} --json")

    assert (result.exit_code, result.json["erased"]) == (0, 4)
    assert find_markers(ANN_MARKERS) == set()
    assert len(read_decisions()) == 6


def test_erase_by_subject_selects_one_row(adjudge):
    adjudge(f"run rows.csv {RULE_FLAGS} --column subject")
    adjudge(IDENTIFIED_RUN_COMMAND)

    result = adjudge("erase --subject 3 --yes --json")

    assert (result.exit_code, result.json["erased"]) == (0, 2)
    assert find_markers(["Re: zebra", "A zebra"]) == {"A zebra"}


def test_same_text_in_other_rows_is_retained(adjudge):
    write_rows("rows.csv", [{"email": email, "body": "Thanks"} for email in ["ann@example.com", *[""] * 5]])
    adjudge(f"run rows.csv {RULE_FLAGS} --column body")
    adjudge(f"run rows.csv {RULE_FLAGS} --column body --owner email")

    result = adjudge(f"{ERASE_ANN_COMMAND} --json")

    assert (result.exit_code, result.json["erased"], result.json["same_text"]) == (0, 2, 10)


def test_error_message_with_text_is_erased(adjudge):
    adjudge("run rows.csv --rules failing.py --column subject")
    adjudge(IDENTIFIED_RUN_COMMAND)

    assert len(adjudge("log --text 'zebra ate' --status failed --json").rows) == 1
    assert adjudge(ERASE_ANN_COMMAND).exit_code == 0
    assert find_markers(ANN_MARKERS) == set()


def test_erase_includes_row_edited_between_runs(adjudge):
    adjudge(f"run rows.csv {RULE_FLAGS} --column subject")
    write_rows("rows.csv", [row | {"subject": "Edited"} for row in reversed(ROWS)])
    adjudge(IDENTIFIED_RUN_COMMAND)

    assert adjudge(ERASE_ANN_COMMAND).exit_code == 0
    assert find_markers(ANN_MARKERS) == set()
    assert len(read_decisions()) == 6


@pytest.mark.parametrize(("action", "expected_markers"), [("erase", set()), ("keep", {"zebra"})])
def test_unattributed_copy_is_reported_until_resolved(adjudge, action, expected_markers):
    write_rows("extract.csv", [{"text": row["body"]} for row in ROWS[:2]])
    copy_decision_id = adjudge(f"run extract.csv {RULE_FLAGS}").get_column("refund_decision_id")[0]
    adjudge(IDENTIFIED_RUN_COMMAND)

    for result in (adjudge(ERASE_ANN_COMMAND), adjudge(ERASE_ANN_COMMAND)):
        assert result.exit_code == 1
        assert copy_decision_id in result.err
        assert "--possible-copies erase" in result.err
    assert adjudge(f"{ERASE_ANN_COMMAND} --possible-copies {action}").exit_code == 0
    assert find_markers(ANN_MARKERS) == expected_markers
    assert adjudge("verify").exit_code == 0


@pytest.mark.parametrize("earlier_cells", [{"email": "an@example.com"}, {"id": "", "email": ""}])
def test_copy_with_other_identifiers_is_reported(adjudge, earlier_cells):
    write_rows("earlier.csv", [ROWS[0] | earlier_cells, *ROWS[1:]])
    copy_decision_id = adjudge(f"run earlier.csv {RULE_FLAGS} --column body").get_column("refund_decision_id")[0]
    adjudge(IDENTIFIED_RUN_COMMAND)

    result = adjudge(f"{ERASE_ANN_COMMAND} --json")

    assert (result.exit_code, result.json["possible_copies"]) == (1, [copy_decision_id])


def test_merged_owner_cell_erases_all_rows(adjudge):
    workbook = openpyxl.Workbook()
    for cells in (ROWS[0].keys(), *(row.values() for row in ROWS)):
        workbook.active.append(list(cells))
    workbook.active.merge_cells("B2:B4")
    workbook.save("rows.xlsx")
    adjudge(IDENTIFIED_RUN_COMMAND.replace(".csv", ".xlsx"))

    assert adjudge(ERASE_ANN_COMMAND).exit_code == 0
    assert {decision.subject for decision in read_decisions().values()} == {"4", "5"}


@pytest.mark.parametrize("flags", ["--column subject --column body", "--column subject"])
def test_run_without_row_keys_is_reported(adjudge, monkeypatch, flags):
    with monkeypatch.context() as patch:
        # Format version 1 recorded no input row.
        patch.setattr("adjudge.batch.rows.TableSubjects.get_identity", lambda self, subject: EMPTY_IDENTITY)
        anonymous_ids = adjudge(f"run rows.csv {RULE_FLAGS} {flags}").get_column("refund_decision_id")
    adjudge(IDENTIFIED_RUN_COMMAND)

    result = adjudge(f"{ERASE_ANN_COMMAND} --json")

    assert result.exit_code == 1
    assert {anonymous_ids[0], anonymous_ids[2]} <= set(result.json["possible_copies"])
    assert anonymous_ids[1] not in result.json["possible_copies"]
    assert adjudge(f"{ERASE_ANN_COMMAND} --possible-copies erase").exit_code == 0
    assert find_markers(ANN_MARKERS) == set()


def test_interrupted_erase_preserves_selection(adjudge):
    # The decisions with an owner are erased first, and only they link the second run's rows to that owner.
    write_rows(
        "rows.csv", [{"id": row_id, "email": "ann@example.com", "body": f"zebra {row_id}"} for row_id in range(12)]
    )
    adjudge(IDENTIFIED_RUN_COMMAND)
    write_rows("rows.csv", [{"id": row_id, "body": f"zebra {row_id}"} for row_id in range(12)])
    adjudge(f"run rows.csv {RULE_FLAGS} --column body --id id")
    command_line = f"{ERASE_ANN_COMMAND} --possible-copies erase"

    assert run_killed_erase(200, command_line) == -signal.SIGKILL
    assert 0 < len(read_decisions()) <= 12
    assert adjudge(ERASE_ANN_COMMAND).exit_code == 0
    assert find_markers(ANN_MARKERS) == set()


def test_row_key_is_erased(adjudge):
    adjudge(IDENTIFIED_RUN_COMMAND)
    decisions = sorted(read_decisions().values(), key=lambda decision: decision.subject)
    digests = [set(decision.row.cells.values()) for decision in decisions]
    ann_digests = (digests[0] | digests[2]).difference(digests[1], *digests[3:])
    assert find_markers(ann_digests) == ann_digests

    adjudge(ERASE_ANN_COMMAND)

    assert find_markers(ann_digests) == set()


class CommandHistory:
    """Random commands on one table. Every cell except "Thanks" contains its owner's name, for the test oracle."""

    def __init__(self, shell, rng):
        self._shell, self._rng = shell, rng
        self.rows = []
        self.extend_file(row_count=9)
        self.rows[0] |= {"email": "ann@example.com", "subject": "zq-ann first", "body": "Thanks"}
        write_rows("rows.csv", self.rows)
        self.ann_ids = set()

    def extend_file(self, row_count=2):
        for _ in range(row_count):
            name, row_number = self._rng.choice(["ann", "ann", "bob", "cy", "nobody"]), len(self.rows) + 1
            sentence = f"zq-{name} can't find the {self._rng.choice(['money', 'parcel'])} of order {row_number}"
            self.rows.append(
                {
                    "id": str(row_number),
                    "email": "" if name == "nobody" else f"{name}@example.com",
                    "subject": f"zq-{name} {row_number}",
                    "body": self._rng.choice([sentence, sentence, "Thanks"]),
                }
            )
        self._rng.shuffle(self.rows)
        write_rows("rows.csv", self.rows)

    def run_file(self, flags=None, rule_flags=RULE_FLAGS):
        result = self._shell(f"run rows.csv {rule_flags} {flags or self._choose_flags()} --out out.csv --overwrite")
        assert result.exit_code in (0, 1), result.err
        output_rows = read_rows("out.csv")
        self._track_decisions(output_rows)
        return output_rows

    def run_sample(self):
        self.run_file(f"{self._choose_flags()} --sample 4 --seed {self._rng.randrange(100)}")

    def run_failing_rule(self):
        self.run_file(rule_flags="--rules failing.py")

    def grade_file(self):
        self._grade_rows(self.rows)

    def grade_output(self):
        self._grade_rows(self.run_file())

    def grade_reviews(self):
        write_rows("checked.csv", add_labels(self.run_file()))
        assert self._shell("review checked.csv --label refund=label").exit_code == 0
        existing_ids = read_decisions().keys()
        with Ledger(LEDGER_PATH) as ledger:
            reviewed_ids = [decision_id for decision_id in existing_ids if ledger.why(decision_id).reviews]
        assert self._shell("grade --from-reviews").exit_code == 0
        # Only the row key identifies which reviewed "Thanks" a new decision repeats.
        decisions = read_decisions()
        ann_keys = [decisions[decision_id].row for decision_id in reviewed_ids if decision_id in self.ann_ids]
        self.ann_ids.update(
            decision_id for decision_id in decisions.keys() - existing_ids if decisions[decision_id].row in ann_keys
        )

    def decide_frame(self):
        model = ScriptedModel({"refund": lambda state: NoulAnswer(0.95, Passage(str(state), 1, 2))})
        identity_keywords = self._rng.choice([{}, {"id": "id"}, {"owner": "email"}])
        with Judge(model, ledger=LEDGER_PATH, cache=".adjudge/cache.db") as judge:
            rules = {"refund": means("It asks for money.").named("refund")}
            result = judge.decide(pd.read_csv("rows.csv"), rules, columns=self._choose_columns(), **identity_keywords)
        self._track_decisions(result.to_dict("records"))

    def _grade_rows(self, rows):
        write_rows("labelled.csv", add_labels(rows))
        existing_ids = read_decisions().keys() if LEDGER_PATH.exists() else set()
        result = self._shell(f"grade labelled.csv {RULE_FLAGS} --label label {self._choose_flags()}")
        assert result.exit_code == 0, result.err
        # Decision ids are UUIDv7 values that are assigned in input order.
        new_ids = sorted(read_decisions().keys() - existing_ids)
        self._track_decisions(
            row | {"refund_decision_id": decision_id} for row, decision_id in zip(rows, new_ids, strict=True)
        )

    def _track_decisions(self, rows):
        self.ann_ids.update(row["refund_decision_id"] for row in rows if row["email"] == "ann@example.com")

    def _choose_columns(self):
        return self._rng.choice([["body"], ["subject"], ["subject", "body"], ["body", "email"]])

    def _choose_flags(self):
        column_flags = [f"--column {name}" for name in self._choose_columns()]
        identity_flags = self._rng.sample(["--id id", "--owner email"], self._rng.choice([0, 0, 1, 2]))
        return " ".join([*column_flags, *identity_flags])


@pytest.mark.filterwarnings("ignore:.* no owner in the column:RuntimeWarning")
@pytest.mark.parametrize("seed", range(10))
def test_killed_erase_finishes_after_any_history(adjudge, seed):
    rng = random.Random(seed)
    history = CommandHistory(adjudge, rng)
    steps = [
        history.run_file,
        history.run_sample,
        history.run_failing_rule,
        history.grade_file,
        history.grade_output,
        history.grade_reviews,
        history.decide_frame,
        history.extend_file,
    ]
    identity_flags = rng.choice(["--column body --owner email", "--column subject --owner email --id id"])
    for step in rng.sample([*rng.choices(steps, k=5), lambda: history.run_file(identity_flags)], 6):
        step()
    expected_decisions = {key: decision for key, decision in read_decisions().items() if key not in history.ann_ids}
    markers = ("zq-ann", "ann@example.com")
    assert "ann@example.com" in find_markers(markers)

    assert run_killed_erase(rng.randrange(100), ERASE_ANN_COMMAND) == -signal.SIGKILL
    assert adjudge("verify").exit_code == 0
    result = adjudge(ERASE_ANN_COMMAND)

    assert result.exit_code == 0, result.err
    assert find_markers(markers) == set()
    assert read_decisions() == expected_decisions
    assert adjudge("verify").exit_code == 0
