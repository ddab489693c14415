import asyncio
from contextlib import closing
from traceback import extract_tb
from types import NoneType

import pytest

from adjudge import (
    InputError,
    Judge,
    Ledger,
    LedgerError,
    ModelError,
    NoulAnswer,
    Policy,
    Reply,
    RequestTooLarge,
    Usage,
)
from adjudge.core.identity import Identity
from adjudge.runtime.engine import Engine
from adjudge.runtime.scheduling import ResultStream
from adjudge.testing import ScriptedModel


def test_failed_escalation_records_primary_request(tmp_path):
    primary_model, escalation_model = (
        ScriptedModel({"A.": 0.5}),
        ScriptedModel({"A.": ModelError("Service unavailable.")}),
    )
    with (
        Judge(primary_model, escalate_to=escalation_model, ledger=tmp_path / "ledger.db") as judge,
        pytest.raises(ModelError),
    ):
        judge.given("text").when("A.").run()

    with Ledger(tmp_path / "ledger.db") as ledger:
        (decision,) = ledger.log(status="failed")
        assert decision.input_tokens == ledger.runs()[0].input_tokens > 0
        assert ledger.verify().ok


class PartiallyFailingModel:
    """Bills 100 tokens per request, refuses "B.", fails on "C.", and accepts at most two questions."""

    def answer(self, requests):
        return [self._build_reply(request.questions) for request in requests]

    def _build_reply(self, questions):
        if len(questions) > 2:
            return RequestTooLarge("Too many questions.")
        if "C" in questions:
            return ModelError("Service unavailable.")
        answers = {question_id: NoulAnswer(0.99) for question_id in questions if question_id != "B"}
        return Reply("v1", answers, Usage(100), cost=0.25, refused=tuple(questions.keys() - answers))


def test_request_before_failure_is_recorded_once(tmp_path):
    with Judge(PartiallyFailingModel(), ledger=tmp_path / "ledger.db") as judge:
        outcomes = list(judge.each(["text", "text"]).ask(A="A.", C="C.", D="D.").stream())
    assert ["Service unavailable" in str(outcome.error) for outcome in outcomes] == [True, True]

    with Ledger(tmp_path / "ledger.db") as ledger:
        requests = [request for decision in ledger.log() for request in decision.evidence.requests]
        billed_requests = [request for request in requests if not request.cached]
        assert [(list(request.questions), list(request.answers)) for request in billed_requests] == [(["A"], ["A"])]
        assert (ledger.runs()[0].input_tokens, ledger.runs()[0].cost) == (100, 0.25)
        assert "Service unavailable" in ledger.why(outcomes[0].decision_id).explain()
        assert ledger.verify().ok


def test_escalation_refusal_records_both_requests(tmp_path):
    primary_model = ScriptedModel({"B.": 0.5})
    with (
        Judge(primary_model, escalate_to=PartiallyFailingModel(), ledger=tmp_path / "ledger.db") as judge,
        pytest.raises(ModelError),
    ):
        judge.given("text").when("B.").run()

    with Ledger(tmp_path / "ledger.db") as ledger:
        (decision,) = ledger.log(status="failed")
        assert [(request.escalated, request.cost) for request in decision.evidence.requests] == [
            (False, 0),
            (True, 0.25),
        ]
        assert ledger.verify().ok


class ReplyFieldModel:
    """Adds `fields` to its reply for the state "invalid"."""

    def __init__(self, **fields):
        self._fields = fields

    def answer(self, requests):
        return [
            Reply(
                **{"model": "v1", "answers": dict.fromkeys(request.questions, NoulAnswer(0.99))}
                | {"usage": Usage(1)}
                | (self._fields if request.state == "invalid" else {})
            )
            for request in requests
        ]


def judge_texts_concurrently(model, ledger_location, texts):
    async def gather_judgments(judge):
        return await asyncio.gather(*(judge.given(text).when("A.") for text in texts), return_exceptions=True)

    with Judge(model, ledger=ledger_location) as judge:
        return asyncio.run(gather_judgments(judge))


@pytest.mark.parametrize("fields", [{"request_id": "\ud800"}, {"usage": Usage(2**70)}, {"cost": 1e30}])
def test_unrecordable_reply_fails_only_its_caller(ledger_location, fields):
    texts = [f"text {index}" for index in range(21)]

    *results, error = judge_texts_concurrently(ReplyFieldModel(**fields), ledger_location, [*texts, "invalid"])

    assert isinstance(error, LedgerError | ModelError)
    with Ledger(ledger_location) as ledger:
        decided_ids = {decision.decision_id for decision in ledger.log(status="decided")}
        assert decided_ids == {result.decision_id for result in results}
        assert ledger.verify().ok


def test_surrogate_in_request_id_fails_only_its_row(ledger_location):
    with Judge(ReplyFieldModel(request_id="\ud800"), ledger=ledger_location) as judge:
        outcomes = list(judge.each(["first", "invalid", "last"]).where("It is spam.").stream())

    assert [type(outcome.error) for outcome in outcomes] == [NoneType, ModelError, NoneType]


def test_nul_in_reply_and_state_is_recorded(ledger_location):
    judge_texts_concurrently(ReplyFieldModel(request_id="a\0b"), ledger_location, ["invalid", "c\0d"])

    with Ledger(ledger_location) as ledger:
        requests = [decision.evidence.requests[0] for decision in ledger.log()]
        assert {(request.state, request.request_id) for request in requests} == {("invalid", "a\0b"), ("c\0d", None)}
        assert ledger.verify().ok


def test_subject_without_id_records_input_row(tmp_path):
    """Erasure needs the input row of every recorded decision."""
    model = ScriptedModel({"Spam.": lambda state: ModelError("Timed out.") if state == "invalid" else True})
    rows = [{"email": "ann@example.com", "body": "valid"}, {"email": "bo@example.com", "body": "invalid"}]

    with Judge(model, ledger=tmp_path / "ledger.db") as judge:
        outcomes = list(judge.each(rows).seen_as(lambda row: row["body"]).where("Spam.").stream())

    assert [outcome.error is None for outcome in outcomes] == [True, False]
    assert [outcome.identity.row.cells for outcome in outcomes] == rows


@pytest.mark.parametrize("error_class", [InputError, ModelError, ValueError])
def test_only_predicate_error_retains_traceback(error_class):
    def check_text(text):
        if text == "invalid":
            raise error_class("Invalid text.")
        return True

    with closing(Engine(ScriptedModel())) as engine:
        task = engine.create_task({"valid": check_text, "spam": "Spam."}, Policy(), should_isolate_code_errors=True)
        predicate_outcome, model_outcome = ResultStream(engine.judge_subjects(task, ["invalid", "text"]))

    assert extract_tb(predicate_outcome.error.__traceback__)[-1].name == "check_text"
    assert model_outcome.error.__traceback__ is None


def test_record_failure_commits_without_request(tmp_path):
    model, error = ScriptedModel(), RuntimeError("The worker crashed.")
    with closing(Engine(model, ledger=tmp_path / "ledger.db")) as engine:
        task = engine.create_task({"spam": "It is spam."}, Policy())
        outcome = engine.record_failure(task, "text", Identity("7"), error, "run-1")

    with Ledger(tmp_path / "ledger.db") as ledger:
        (decision,) = ledger.log(status="failed", subject="7")
    assert (decision.decision_id, decision.run) == (outcome.decision_id, "run-1")
    assert (outcome.error, model.requests) == (error, [])
