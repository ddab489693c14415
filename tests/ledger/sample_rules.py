"""Tickets whose text contains the scripted model's probability, and direct SQL access to a ledger."""

import re
import sqlite3
from contextlib import closing, contextmanager, suppress

import pytest

from adjudge import IncompleteRun, Judge, LedgerError, ModelError, means
from adjudge.testing import ScriptedModel

REFUND_RULE = means("The customer asks for a refund.").named("refund")
TICKETS = [
    ("T-1", "ann@example.com", "Money back, 0.95"),
    ("T-2", "ann@example.com", "Perhaps, 0.85"),
    ("T-3", "bob@example.com", "Größe: 100% fine_print, 0.02"),
    ("T-4", "bob@example.com", "No number"),
]


def parse_probability(state):
    number_match = re.search(r"0\.\d+", str(state))
    return float(number_match[0]) if number_match else ModelError("It timed out.")


def create_ledger_judge(location, **options):
    return Judge(ScriptedModel({"refund": parse_probability}), ledger=location, **options)


def judge_tickets(judge, tickets=TICKETS, rule=REFUND_RULE):
    """Judge (id, owner, text) tuples, and ignore failed rows."""
    expression = (
        judge.each(tickets)
        .seen_as(lambda ticket: ticket[2])
        .identified_by(lambda ticket: ticket[0], owner=lambda ticket: ticket[1])
    )
    with suppress(IncompleteRun):
        expression.where(rule).run()


def get_ledger_error(judge):
    """Return the message of the `LedgerError` that a decision raises, and assert that no handler ran."""
    handler_calls = []
    with pytest.raises(LedgerError) as exc_info:
        judge.given("Money, 0.95").when(REFUND_RULE).do(handler_calls.append).when_uncertain(handler_calls.append).run()
    assert handler_calls == []
    return str(exc_info.value)


def get_subject_ids(decisions):
    return [decision.subject for decision in decisions]


@contextmanager
def open_sql_executor(location):
    """Yield a function that executes a statement directly on the ledger's database."""
    if location.startswith("postgresql://"):
        import psycopg

        with psycopg.connect(location, autocommit=True, options="-c search_path=adjudge") as connection:
            yield lambda sql, *values: connection.execute(sql.replace("?", "%s"), values)
    else:
        with closing(sqlite3.connect(location, isolation_level=None)) as connection:
            yield lambda sql, *values: connection.execute(sql, values)
