import asyncio
import contextvars
import threading

import pytest

from adjudge import Decided, ModelError, RuleError, predicate
from tests.rules.sample_rules import (
    Team,
    Ticket,
    create_scripted_judge,
    is_open,
    is_stuck,
    needs_attention,
    team,
    urgency,
)

TICKET = Ticket("I cannot sign in.")


async def await_expression(expression):
    return await expression


async def run_expression_in_event_loop(expression):
    return expression.run()


@pytest.fixture(params=["run", "await", "run in event loop"])
def run_expression(request):
    return {
        "run": lambda expression: expression.run(),
        "await": lambda expression: asyncio.run(await_expression(expression)),
        "run in event loop": lambda expression: asyncio.run(run_expression_in_event_loop(expression)),
    }[request.param]


def test_rules_share_request_and_evidence(run_expression):
    judge, model = create_scripted_judge()

    judgments = run_expression(judge.given(TICKET).ask(attention=needs_attention, team=team))

    assert dict(judgments) == {"attention": Decided(True), "team": Decided(Team.BUGS)}
    assert judgments[team] == judgments["team"]
    assert urgency not in judgments
    assert judgments["attention"].evidence is judgments[team].evidence is judgments.evidence
    assert [len(request.questions) for request in model.requests] == [4]
    records = [*judgments.evidence.judgments, *judgments.evidence.requests, judgments["attention"]]
    assert {record.decision_id for record in records} == {judgments.decision_id}


def test_expression_is_lazy_and_each_run_has_new_id():
    judge, model = create_scripted_judge()
    calls = []
    expression = judge.given("text").seen_as(lambda subject: calls.append(subject) or subject).when(is_stuck)
    assert (calls, model.requests) == ([], [])

    decision_ids = [expression.run().decision_id for _ in range(30)]

    assert decision_ids == sorted(set(decision_ids))
    assert len(model.requests) == 30


def test_model_receives_projection_and_predicate_receives_subject():
    judge, model = create_scripted_judge()
    expression = judge.given(TICKET)

    expression.seen_as(lambda ticket: ticket.body).when(is_stuck & is_open).run()
    expression.when(is_stuck).run()

    assert [request.state for request in model.requests] == [TICKET.body, {"body": TICKET.body, "open": True}]


def test_predicate_verdict_skips_serialization():
    judge, model = create_scripted_judge()

    assert judge.given(object()).when(is_stuck | (lambda _: True)).run() == Decided(True)
    assert model.requests == []


def test_user_code_runs_in_caller_thread_and_context(run_expression):
    context_variable, call_contexts = contextvars.ContextVar("variable"), []
    context_variable.set("caller")

    def record_context(subject):
        call_contexts.append((threading.current_thread(), context_variable.get()))
        return subject

    run_expression(
        create_scripted_judge()[0]
        .given("text")
        .seen_as(record_context)
        .when(is_stuck & record_context)
        .do(record_context)
        .when_uncertain(record_context)
    )
    run_expression(create_scripted_judge()[0].each(["a", "b"]).seen_as(record_context).where(is_stuck & record_context))

    assert call_contexts == [(threading.current_thread(), "caller")] * 7


def test_predicate_exception_propagates(run_expression):
    judge, model = create_scripted_judge()

    with pytest.raises(ZeroDivisionError):
        run_expression(judge.given("text").when(is_stuck & (lambda _: 1 / 0)))
    assert model.requests == []


def test_predicate_returning_coroutine_is_rejected(run_expression):
    with pytest.raises(RuleError, match="async"):
        run_expression(create_scripted_judge()[0].given("text").when(predicate(lambda _: asyncio.sleep(0))))


def test_await_does_not_block_event_loop():
    release_event = threading.Event()
    judge, _ = create_scripted_judge({"stuck": lambda _: release_event.wait(10)})

    async def await_judgment():
        asyncio.get_running_loop().call_soon(release_event.set)
        return await judge.given("text").when(is_stuck)

    assert asyncio.run(await_judgment()) == Decided(True)


@pytest.mark.parametrize(("probability", "branch"), [(1, "do"), (0, "otherwise"), (0.5, "uncertain")])
def test_exactly_one_handler_receives_subject(run_expression, probability, branch):
    calls = []

    def create_handler(name):
        return lambda subject: calls.append((name, subject)) or name

    expression = (
        create_scripted_judge({"stuck": probability})[0]
        .given(TICKET)
        .seen_as(lambda ticket: ticket.body)
        .when(is_stuck)
    )
    decision = run_expression(
        expression.do(create_handler("do"))
        .otherwise(create_handler("otherwise"))
        .when_uncertain(create_handler("uncertain"))
    )

    assert (decision.branch, decision.result, calls) == (branch, branch, [(branch, TICKET)])
    assert decision.judgment == expression.run()


def test_otherwise_is_optional_and_policy_may_follow_handlers():
    branch = create_scripted_judge({"stuck": 0.2})[0].given("text").when(is_stuck).do(len).when_uncertain(len)

    decision = branch.with_policy(no_below=0.3).run()

    assert (decision.branch, decision.result) == ("otherwise", None)


def test_branch_requires_when_uncertain(run_expression):
    judge, model = create_scripted_judge()

    with pytest.raises(RuleError, match="when_uncertain"):
        run_expression(judge.given("text").when(is_stuck).do(len).otherwise(len))
    assert model.requests == []


def test_model_error_calls_no_handler(run_expression):
    judge, _ = create_scripted_judge({"stuck": ModelError("It timed out.")})
    calls = []

    with pytest.raises(ModelError, match="timed out"):
        run_expression(
            judge.given("a").when(is_stuck).do(calls.append).otherwise(calls.append).when_uncertain(calls.append)
        )
    assert calls == []


def test_async_handler_requires_await():
    async def to_uppercase(text):
        await asyncio.sleep(0)
        return text.upper()

    judge, model = create_scripted_judge()
    branch = judge.given("text").when(is_stuck).do(to_uppercase).when_uncertain(len)

    with pytest.raises(RuleError, match="await"):
        branch.run()
    assert model.requests == []
    assert asyncio.run(await_expression(branch)).result == "TEXT"
    with pytest.raises(RuleError, match="await"):
        judge.given("text").when(is_stuck).do(lambda text: to_uppercase(text)).when_uncertain(len).run()


@pytest.mark.parametrize(
    ("build_expression", "message"),
    [
        (lambda subject: subject.when(urgency), r"measure\(\)"),
        (lambda subject: subject.measure(team), r"scale\(\)"),
        (lambda subject: subject.choose(["a"]), r"choose_from\(\)"),
        (lambda subject: subject.ask(), "at least one rule"),
        (lambda subject: subject.seen_as("body"), "synchronous function"),
        (lambda subject: subject.seen_as(await_expression), "synchronous function"),
        (lambda subject: subject.when(is_stuck).do(None), "must be a function"),
        (lambda subject: subject.when(is_stuck).do(len).otherwise(len).otherwise(len), "already has"),
    ],
)
def test_invalid_expression_is_rejected(build_expression, message):
    with pytest.raises(RuleError, match=message):
        build_expression(create_scripted_judge()[0].given("text"))
