import asyncio
import pickle

import pytest

from adjudge import (
    InputError,
    InteractiveSession,
    Judge,
    Ledger,
    Policy,
    Uncertain,
    UncertainOutputError,
    capture_decisions,
)
from adjudge.testing import ScriptedModel
from tests.templates.sample_rules import (
    DUPLICATE_TEMPLATE,
    TAGS_TEMPLATE,
    TEAM_TEMPLATE,
    TWO_OUTPUT_TEMPLATE,
    URGENCY_TEMPLATE,
    Team,
    Triage,
    review_ticket,
    review_ticket_async,
)

MODULE_GLOBALS = {"Team": Team, "Triage": Triage}
UNCERTAIN_ANSWERS = {
    "duplicate": 0.445,
    "claim": 0.6,
    "team": {"billing": 0.6, "delivery": 0.4},
    "owner": {Team.BILLING: 0.4, Team.HELP_DESK: 0.6},
    "urgency": [0.4, 0.2, 0.4],
    "tags.money": 0.99,
    "tags.parcels": 0.3,
    "triage.late": 0.7,
    "triage.mood": "calm",
}
# Each case is a template, the key of its uncertain rule, and its most likely value.
OUTPUT_TYPE_CASES = {
    "bool": (f"{DUPLICATE_TEMPLATE}\n= `duplicate`", "duplicate", False),
    "claim": ("> if: <ticket> is odd\n  = `True`", "claim", True),
    "literal": (f"{TEAM_TEMPLATE}\n= `team`", "team", "billing"),
    "enum": (">> Who handles <ticket>? [owner: Team]\n= `owner`", "owner", Team.HELP_DESK),
    "rubric": (f"{URGENCY_TEMPLATE}\n= `urgency`", "urgency", 1.0),
    "list": (f"{TAGS_TEMPLATE}\n= `tags`", "tags.parcels", ["money"]),
    "record": (">> Ticket: <ticket>\n[triage: Triage]\n= `triage`", "triage.late", Triage(True, "calm")),
}
parametrize_output_types = pytest.mark.parametrize(
    ("template", "key", "most_likely_value"), OUTPUT_TYPE_CASES.values(), ids=OUTPUT_TYPE_CASES
)


@pytest.fixture
def model():
    return ScriptedModel({**UNCERTAIN_ANSWERS, "angry": 0.05})


@parametrize_output_types
def test_uncertain_output_raises(define_query, query_file, template, key, most_likely_value):
    with pytest.raises(UncertainOutputError, match=r'Judgment\[.*on_uncertain="most_likely"') as exc_info:
        define_query(template, module_globals=MODULE_GLOBALS)("private text")

    judgment = exc_info.value.judgment
    assert (type(judgment), judgment.key) == (Uncertain, key)
    assert judgment.evidence.requests[0].state == {"ticket": "private text"}
    assert str(exc_info.value).startswith(f"{query_file}:4:5: ")
    assert "private text" not in str(exc_info.value)


@parametrize_output_types
def test_most_likely_forces_output(define_query, template, key, most_likely_value):
    assert define_query(template, module_globals=MODULE_GLOBALS, on_uncertain="most_likely")("T") == most_likely_value


def test_error_names_probability_and_alternatives(judge):
    with pytest.raises(UncertainOutputError, match=r"0\.445.*no_below=0\.1.*Truth.*threshold="):
        asyncio.run(judge.query(review_ticket_async)("T"))


def test_error_is_picklable(judge):
    with pytest.raises(UncertainOutputError) as exc_info:
        judge.query(review_ticket)("T")

    assert pickle.loads(pickle.dumps(exc_info.value)).judgment.evidence == exc_info.value.judgment.evidence


def test_stricter_policy_applies_to_bool(judge, model):
    model.script["duplicate"] = 0.95

    with pytest.raises(UncertainOutputError, match=r"yes_above=0\.99"):
        judge.query(review_ticket, policy=Policy.of(yes_above=0.99, no_below=0.01))("T")


def test_threshold_does_not_force_choice(define_query):
    with pytest.raises(UncertainOutputError, match=r"0\.2, below choice_confidence=0\.8"):
        define_query(TEAM_TEMPLATE, threshold=0.5)("T")


def test_uncertain_block_binds_no_output(session):
    with pytest.raises(UncertainOutputError):
        session.execute(TWO_OUTPUT_TEMPLATE)

    with pytest.raises(NameError):
        session.value("angry")


def test_session_accepts_most_likely(judge, tmp_path):
    with InteractiveSession(judge=judge, on_uncertain="most_likely") as session:
        session.bind(ticket="T")
        session.execute(DUPLICATE_TEMPLATE)
        path = session.dump(tmp_path / "session.json")

    assert InteractiveSession.load(path).value("duplicate") is False


def test_uncertain_output_is_recorded_and_captured(model, tmp_path):
    with (
        Judge(model, ledger=tmp_path / "ledger.db") as judge,
        capture_decisions() as capture,
        pytest.raises(UncertainOutputError) as exc_info,
    ):
        judge.query(review_ticket)("T")

    with Ledger(tmp_path / "ledger.db") as ledger:
        (decision,) = ledger.log(status="uncertain")
    (info,) = capture.decisions
    assert decision.decision_id == info.call_id == exc_info.value.judgment.decision_id
    assert (info.probability, info.threshold) == (0.445, None)


def test_uncertain_output_is_escalated(model):
    with Judge(model, escalate_to=ScriptedModel({"duplicate": 0.99}, name="large")) as judge:
        assert judge.query(review_ticket)("T") is True


def test_unknown_on_uncertain_is_rejected(judge):
    with pytest.raises(InputError, match="most_likely"):
        judge.query(review_ticket, on_uncertain="likeliest")
