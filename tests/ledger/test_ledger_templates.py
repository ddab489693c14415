"""Decisions that templates and sessions record in the ledger."""

import asyncio
from types import SimpleNamespace

import pytest

from adjudge import InputError, InteractiveSession, Judge, ModelError, capture_decisions
from adjudge.testing import ScriptedModel

REFUND_TEMPLATE = ">> Does <ticket> ask for a refund? [refund: bool]"


@pytest.fixture
def model():
    return ScriptedModel({"refund": 0.95, "claim": 0.92})


@pytest.fixture
def judge(model, ledger_location):
    with Judge(model, cache=True, ledger=ledger_location) as judge:
        yield judge


def test_cached_output_is_recorded_but_not_captured(judge, ledger):
    @judge.query
    def query_refund(ticket):
        """kedi
        >> Does <ticket> ask for a refund? [refund: bool]
        = `refund`
        """

    with capture_decisions() as capture:
        assert [query_refund("Money back"), query_refund("Money back")] == [True, True]

    assert len(capture.decisions) == 1
    assert [decision.evidence.requests[0].cached for decision in ledger.log()] == [False, True]
    assert ledger.verify().ok


def test_commit_precedes_claim_branch(judge, ledger):
    @judge.query(threshold=0.5)
    async def route_ticket(ticket, ledger):
        """kedi
        > if: <ticket> is urgent
            = `[str(decision.verdicts["claim"]) for decision in ledger.log()]`
        """

    with capture_decisions() as capture:
        assert asyncio.run(route_ticket("Now!", ledger)) == ["true"]

    assert len(capture.decisions) == 0
    assert ledger.what_if(rule="claim", yes_above=0.95).changed == 1


def test_query_records_identity_from_bindings(judge, ledger, model):
    @judge.query(identified_by="ticket_id", owner="meta.customer.email")
    def query_refund(ticket, ticket_id, meta):
        """kedi
        >> Does <ticket> ask for a refund? [refund: bool]
        """

    for ticket_id, email in enumerate(["ann@example.com", "bob@example.com"]):
        query_refund(f"Ticket {ticket_id}", ticket_id, {"customer": SimpleNamespace(email=email)})

    assert "@" not in str([request.state for request in model.requests])
    assert ledger.erase(owner="ann@example.com").erased == 1
    assert [(decision.subject, decision.owner) for decision in ledger.log()] == [("1", "bob@example.com")]


def test_session_records_failure_with_current_bindings(judge, ledger, model):
    with InteractiveSession(judge=judge, identified_by="ticket_id") as session:
        session.bind(ticket="First", ticket_id=1)
        session.execute(REFUND_TEMPLATE)
        session.bind(ticket="Second", ticket_id=2)
        model.script["refund"] = ModelError("It timed out.")
        with pytest.raises(ModelError):
            session.execute(REFUND_TEMPLATE)

    assert [(decision.subject, decision.verdicts["refund"].status) for decision in ledger.log()] == [
        ("1", "decided"),
        ("2", "failed"),
    ]


@pytest.mark.parametrize("owner", ["nobody", "ticket.email", "ticket['email']", len])
def test_invalid_owner_binding_fails_before_request(model, owner):
    def execute_template():
        with InteractiveSession(judge=Judge(model), owner=owner) as session:
            session.bind(ticket="First")
            session.execute(REFUND_TEMPLATE)

    with pytest.raises(InputError, match="owner="):
        execute_template()
    assert model.requests == []
