"""`verify` detects any change, removal or reordering of stored rows, and names the record or the table."""

import re
from contextlib import contextmanager

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from adjudge import Ledger, LedgerError
from adjudge.core.evidence import Recorded
from adjudge.core.serialization import get_type_adapter
from tests.ledger.sample_rules import TICKETS, judge_tickets, open_sql_executor

TABLE_NAMES = ("records", "verdicts", "tallies", "runs", "ledger_format")


class LedgerEditor:
    """Replaces the rows of a ledger's tables, and verifies the result against the original head."""

    def __init__(self, location, execute_sql, ledger):
        self.location, self.execute_sql, self.ledger, self.head = location, execute_sql, ledger, ledger.head()
        self.rows = {table: execute_sql(f"SELECT * FROM {table} ORDER BY 1").fetchall() for table in TABLE_NAMES}

    def write_rows(self, table, rows):
        self.execute_sql("BEGIN")
        try:
            self.execute_sql(f"DELETE FROM {table}")
            for row in rows:
                self.execute_sql(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", *row)
        except Exception:
            self.execute_sql("ROLLBACK")
            raise ConstraintError from None
        self.execute_sql("COMMIT")

    @contextmanager
    def substitute_rows(self, table, rows):
        self.write_rows(table, rows)
        try:
            yield
        finally:
            self.write_rows(table, self.rows[table])

    def assert_change_detected(self, table, rows, sequence_number):
        """Assert that `verify` locates the change. Return false if a database constraint rejects the change."""
        try:
            with self.substitute_rows(table, rows):
                problem = self.find_problem()
        except ConstraintError:
            return False
        patterns = [rf"[Rr]ecord {sequence_number}\b"] if table in ("records", "verdicts") else []
        patterns += [f"table {table}", "format version"] if table != "records" else []
        assert re.search("|".join(patterns), problem or "no problem"), (table, sequence_number, problem)
        return True

    def find_problem(self):
        with Ledger(self.location) as ledger:
            try:
                return ledger.verify(self.head).problem
            except LedgerError as error:
                return str(error)


class ConstraintError(Exception):
    pass


@pytest.fixture
def editor(judge, ledger, ledger_location):
    """Record live, failed and erased decisions of two runs, an erasure, its purge and a review."""
    judge_tickets(judge)
    ledger.erase(subject="T-2")
    judge_tickets(judge, TICKETS[:1])
    ledger.review(ledger.why(subject="T-3").decision_id, "refund", True)
    with open_sql_executor(ledger_location) as execute_sql:
        editor = LedgerEditor(ledger_location, execute_sql, ledger)
        yield editor
        assert editor.find_problem() is None


def replace_cell(rows, row_index, column_index, value):
    return [
        *rows[:row_index],
        (*rows[row_index][:column_index], value, *rows[row_index][column_index + 1 :]),
        *rows[row_index + 1 :],
    ]


def perturb_value(value, delta=1, offset=0):
    if isinstance(value, int):
        return value + delta
    offset %= len(value)
    if isinstance(value, str):
        return value[:offset] + chr(32 + (ord(value[offset]) - 32 + delta) % 95) + value[offset + 1 :]
    return value[:offset] + bytes([value[offset] ^ delta]) + value[offset + 1 :]


def test_change_to_any_column_is_detected(editor):
    detected_count = 0
    for table, rows in editor.rows.items():
        for row_index, row in enumerate(rows):
            for column_index, value in enumerate(row):
                non_null_value = next((cells[column_index] for cells in rows if cells[column_index] is not None), None)
                new_value = non_null_value if value is None else perturb_value(value, 90)
                detected_count += editor.assert_change_detected(
                    table, replace_cell(rows, row_index, column_index, new_value), row[0]
                )

    assert detected_count == sum(len(row) for rows in editor.rows.values() for row in rows)


@settings(max_examples=120, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_random_mutation_is_located(editor, data):
    table = data.draw(st.sampled_from(["records", "records", *TABLE_NAMES]))
    rows = editor.rows[table]
    row_index, other_index = sorted(data.draw(st.tuples(*[st.integers(0, len(rows) - 1)] * 2)))
    column_index = data.draw(st.integers(0, len(rows[row_index]) - 1))
    value, new_rows = rows[row_index][column_index], list(rows)
    match data.draw(st.sampled_from(["perturb", "nullify", "copy", "remove", "truncate", "swap"])):
        case "perturb" if value is not None:
            perturbation = data.draw(st.tuples(st.integers(1, 90), st.integers(0, 2000)))
            new_rows = replace_cell(rows, row_index, column_index, perturb_value(value, *perturbation))
        case "nullify" if column_index:  # SQLite would replace a NULL primary key with a new rowid.
            new_rows = replace_cell(rows, row_index, column_index, None)
        case "copy":
            new_rows = replace_cell(rows, row_index, column_index, rows[other_index][column_index])
        case "remove":
            del new_rows[row_index]
        case "truncate":
            del new_rows[row_index:]
        case "swap":
            new_rows[row_index], new_rows[other_index] = (
                (rows[row_index][0], *rows[other_index][1:]),
                (rows[other_index][0], *rows[row_index][1:]),
            )

    assume(set(new_rows) != set(rows))
    assume(editor.assert_change_detected(table, new_rows, rows[row_index][0]))


def test_unrecorded_erasure_is_detected(editor):
    rows = editor.rows["records"]
    with editor.substitute_rows("verdicts", editor.rows["verdicts"][1:]):
        assert editor.assert_change_detected("records", [(*rows[0][:7], 5, *[None] * 7), *rows[1:]], 1)


def test_rewritten_chain_is_detected_only_with_head(judge, ledger, tmp_path):
    judge_tickets(judge)
    with Ledger(tmp_path / "rewritten.db") as rewritten_ledger:
        rewritten_ledger.record(list(ledger.log()))

        assert (rewritten_ledger.verify().ok, rewritten_ledger.verify().anchored) == (True, False)
        assert "not in this chain" in rewritten_ledger.verify(ledger.head()).problem


def test_earlier_head_anchors_chain(judge, ledger):
    judge_tickets(judge)
    head = ledger.head()
    judge_tickets(judge)
    ledger.erase(owner="ann@example.com")

    result = ledger.verify(head)
    assert (result.ok, result.anchored, result.erased, result.head) == (True, True, 4, ledger.head())


def test_inconsistent_verdict_fails_valid_chain(judge, ledger):
    judge_tickets(judge, TICKETS[:1])
    (line,) = ledger.export()
    ledger.record([get_type_adapter(Recorded).validate_json(line.replace('"value":true', '"value":false'))])

    assert ledger.verify().record == 2
    assert "verdict that does not follow" in ledger.verify().problem
