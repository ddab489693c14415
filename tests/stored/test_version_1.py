"""Files that version 1 of each format wrote. Never regenerate them: users have equivalent files."""

import shutil
from pathlib import Path

import pytest

from adjudge import (
    Decided,
    Evidence,
    InteractiveSession,
    Judge,
    Ledger,
    NotInLedger,
    Policy,
    choose_from,
    means,
    scale,
)
from adjudge.core.questions import NoulQuestion
from adjudge.testing import ScriptedModel
from adjudge.testing.replay import Recording
from tests.training_data import is_flagged

REFUND = means("The customer asks for a refund.").including("They dispute a charge.").named("refund")
RULES = {
    "refund": REFUND,
    "team": choose_from({"billing": "Payments.", "bugs": None}, by="Which team?", or_none="Neither."),
    "urgency": scale("How urgent?", ["Low", "High"]),
}
TICKET = {"subject": "Größe", "body": "I was charged twice."}


@pytest.fixture
def stored_directory(tmp_path):
    return shutil.copytree(Path(__file__).with_name("v1"), tmp_path / "v1")


@pytest.fixture(params=["sqlite", "postgres"])
def version_1_ledger(request, stored_directory):
    """Return the ledger's location and its head digest."""
    location = str(stored_directory / "ledger.db")
    if request.param == "postgres":
        location = request.getfixturevalue("postgres_url")
        import psycopg

        with psycopg.connect(location) as connection:
            connection.execute((stored_directory / "ledger.sql").read_bytes())
    return location, (stored_directory / f"head-{request.param}.txt").read_text().strip()


def test_ledger_verifies_explains_and_appends(version_1_ledger):
    location, head = version_1_ledger
    with Judge(ScriptedModel({"refund": 0.5}), ledger=location) as judge:
        judge.given("A new one.").when(REFUND).run()

    with Ledger(location) as ledger:
        verification, explanation = ledger.verify(head), ledger.why(subject="T-1")
        assert (verification.ok, verification.anchored, verification.erased) == (True, True, 1)
        assert [decision.subject for decision in ledger.log()] == ["T-1", "T-3", None]
        assert [decision.subject for decision in ledger.log(status="failed")] == ["T-3"]
        assert explanation.evidence.requests[0].state == TICKET
        assert [(review.rule, review.label) for review in explanation.reviews] == [("team", "bugs")]
        assert ledger.what_if(yes_above=0.99).changed == 1
        with pytest.raises(NotInLedger):
            ledger.why(subject="T-2")


def test_cache_serves_stored_answers(stored_directory):
    with Judge(ScriptedModel(), cache=stored_directory / "cache.db") as judge:
        judgments = judge.given(TICKET).ask(**RULES).run()

    assert (judgments["refund"], judgments["team"]) == (Decided(True), Decided("billing"))
    assert judgments["urgency"].value.level_description == "High"


def test_evidence_has_every_record_kind(stored_directory):
    evidence = Evidence.from_json((stored_directory / "evidence.json").read_bytes())

    assert {record.kind for record in evidence.judgments} == {"code", "noul", "choice", "score"}
    assert evidence.requests[0].state == TICKET


def test_certified_policy_applies(stored_directory):
    policy = Policy.from_json((stored_directory / "policy.json").read_bytes())

    judgment = Judge(ScriptedModel({"refund": 0.99}), policy=policy).given("Money back.").when(REFUND).run()

    assert judgment == Decided(True)
    assert list(judgment.evidence.policy.certificates) == ["refund"]


def test_learned_model_judges_its_rule(stored_directory):
    with Judge(f"local/{stored_directory / 'learned'}") as judge:
        result = judge.each(["Please send me ten apples.", "Please send me ten hammers."]).where(is_flagged).run()

    assert (result.accepted, result.rejected) == (["Please send me ten apples."], ["Please send me ten hammers."])


def test_snapshot_loads(stored_directory):
    assert InteractiveSession.load(stored_directory / "snapshot.json").value("angry") is False


def test_recording_finds_answer(stored_directory):
    recorded_answer = Recording(stored_directory / "recording.json").find_answer(
        "typesafe/jev-latest", TICKET, NoulQuestion("It is spam.")
    )

    assert (recorded_answer.answer.probability, recorded_answer.answered_by) == (0.02, "jev-1.14.0")
