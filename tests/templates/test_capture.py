import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, copy_context
from dataclasses import dataclass

import pytest

from adjudge import (
    UNCERTAIN,
    DecisionCapture,
    DecisionSource,
    IncompleteRun,
    InteractiveSession,
    Judge,
    ModelError,
    capture_decisions,
    choose_from,
    means,
)
from harness.fake_server import ScriptedResponse
from tests.templates.sample_rules import (
    DUPLICATE_TEMPLATE,
    TAGS_TEMPLATE,
    TEAM_TEMPLATE,
    TWO_OUTPUT_TEMPLATE,
    review_ticket,
    review_ticket_async,
)

is_duplicate = means("The ticket describes a duplicate charge.").named("duplicate")
is_angry = means("The writer is angry.").named("angry")


def get_field_paths(capture):
    return [info.field_path for info in capture.decisions]


def get_matching_tickets(capture, *tickets):
    """Return the item of `tickets` that matches the inputs of each record."""
    return [ticket for info in capture.decisions for ticket in tickets if info.matches_inputs(ticket=ticket)]


def test_capture_does_not_change_result(judge):
    query = judge.query(review_ticket)
    with capture_decisions():
        assert query("T") is True

    assert query("T") is True


def test_capture_does_not_change_request(judge, model):
    query = judge.query(review_ticket)
    query("T")
    with capture_decisions() as capture, capture_decisions():
        query("T")

    assert isinstance(capture, DecisionCapture)
    assert [(request.state, request.questions) for request in model.requests] == [
        ({"ticket": "T"}, model.requests[0].questions)
    ] * 2


def test_decisions_are_tuple_in_source_order(session):
    with capture_decisions() as capture:
        session.execute(TEAM_TEMPLATE)
        earlier_decisions = capture.decisions
        session.execute(TWO_OUTPUT_TEMPLATE)

    assert earlier_decisions == capture.decisions[:1]
    assert type(earlier_decisions) is tuple
    assert get_field_paths(capture) == [("team",), ("duplicate",), ("angry",)]


def test_calls_are_ordered_by_completion(server):
    release_event = threading.Event()

    def delay_slow_request(request):
        if request.state["ticket"] == "slow":
            release_event.wait(30)

    server.responder = delay_slow_request

    async def main(query):
        slow_task = asyncio.create_task(query("slow"))
        await asyncio.to_thread(server.wait_for_requests, 2)
        await query("quick")
        release_event.set()
        await slow_task

    with Judge("typesafe/jev-latest", concurrency=4) as judge:
        judge.query(review_ticket)("quick")
        with capture_decisions() as capture:
            asyncio.run(main(judge.query(review_ticket_async)))

    assert get_matching_tickets(capture, "slow", "quick") == ["quick", "slow"]


def test_record_is_immutable(session):
    session.execute(TEAM_TEMPLATE)
    info = session.decision_info("team")

    with pytest.raises(AttributeError):
        info.confidence = 0
    for container in (info.answers, info.answers[0], info.answers[0]["probabilities"], info.inputs, info.distribution):
        with pytest.raises(TypeError):
            container[0] = 0


def test_call_id_is_unique_per_evaluation(session):
    with capture_decisions() as capture:
        session.execute(f"{TWO_OUTPUT_TEMPLATE}\n{TWO_OUTPUT_TEMPLATE}")

    first_id, second_id, third_id, fourth_id = (info.call_id for info in capture.decisions)
    assert first_id == second_id != third_id == fourth_id


def test_nested_captures_share_records(judge):
    query = judge.query(review_ticket)
    with capture_decisions() as outer_capture:
        query("before")
        with capture_decisions() as inner_capture:
            query("within")
        query("after")

    assert get_matching_tickets(outer_capture, "before", "within", "after") == ["before", "within", "after"]
    assert inner_capture.decisions == outer_capture.decisions[1:2]


def test_concurrent_captures_are_isolated(judge):
    async def capture_in_task(ticket, barrier):
        with capture_decisions() as capture:
            await barrier.wait()
            await judge.query(review_ticket_async)(ticket)
            await barrier.wait()
        return get_matching_tickets(capture, "a", "b")

    def capture_in_thread(ticket, barrier):
        with capture_decisions() as capture:
            barrier.wait(30)
            judge.query(review_ticket)(ticket)
            barrier.wait(30)
        return get_matching_tickets(capture, "a", "b")

    async def main(barrier):
        return await asyncio.gather(capture_in_task("a", barrier), capture_in_task("b", barrier))

    assert asyncio.run(main(asyncio.Barrier(2))) == [["a"], ["b"]]
    with ThreadPoolExecutor(2) as executor:
        assert list(executor.map(capture_in_thread, "ab", [threading.Barrier(2)] * 2)) == [["a"], ["b"]]


def test_thread_requires_copied_context(judge):
    query = judge.query(review_ticket)
    with capture_decisions() as capture, ThreadPoolExecutor(4) as executor:
        executor.submit(Context().run, query, "empty")
        for _ in range(40):
            executor.submit(copy_context().run, query, "copied")

    assert get_matching_tickets(capture, "empty", "copied") == ["copied"] * 40


def test_capture_collects_async_calls(judge):
    async def main(query):
        with capture_decisions() as capture:
            await query("a")
            await asyncio.gather(query("b"), query("c"), asyncio.to_thread(judge.query(review_ticket), "d"))
        return capture

    assert sorted(get_matching_tickets(asyncio.run(main(judge.query(review_ticket_async))), *"abcd")) == [*"abcd"]


def test_exit_neither_awaits_nor_cancels_calls(judge, model):
    release_event = threading.Event()
    model.script["duplicate"] = lambda _: release_event.wait(30)

    async def main(query):
        with capture_decisions() as outer_capture:
            with capture_decisions() as inner_capture:
                running_task, unstarted_coroutine = asyncio.create_task(query("running")), query("unstarted")
                await asyncio.sleep(0)
            assert not running_task.done()
            release_event.set()
            assert [await running_task, await unstarted_coroutine] == [True, True]
        return len(inner_capture.decisions), len(outer_capture.decisions)

    assert asyncio.run(main(judge.query(review_ticket_async))) == (0, 2)


def test_copied_context_does_not_retain_capture(judge):
    with pytest.raises(ZeroDivisionError), capture_decisions() as capture:  # noqa: PT012
        context = copy_context()
        raise ZeroDivisionError
    context.run(judge.query(review_ticket), "T")

    assert capture.decisions == ()
    reference = weakref.ref(capture)
    del capture
    gc.collect()
    assert reference() is None


def test_cached_output_retains_evidence_without_record(model):
    with InteractiveSession(model=model, cache=True) as session, capture_decisions() as capture:
        session.bind(ticket="T")
        session.execute(f"{DUPLICATE_TEMPLATE}\n{TWO_OUTPUT_TEMPLATE}")
        info = session.decision_info("duplicate")

    assert get_field_paths(capture) == [("duplicate",), ("angry",)]
    assert (info.probability, info.call_id) == (0.95, capture.decisions[1].call_id)


def test_partially_cached_output_is_recorded_in_full(model):
    model.script |= {"tags.money": 0.9, "tags.parcels": 0.1}
    with InteractiveSession(model=model, cache=True) as session:
        session.bind(ticket="T")
        session.execute(TAGS_TEMPLATE.replace(', "parcels"', ""))
        with capture_decisions() as capture:
            session.execute(TAGS_TEMPLATE)

    assert len(model.requests[1].questions) == 1
    assert [len(info.answers) for info in capture.decisions] == [2]


def test_uncertain_call_is_recorded_and_failed_call_is_not(session, model):
    model.script |= {"angry": 0.2, "team": ModelError("Service unavailable.")}
    with capture_decisions() as capture, pytest.raises(ModelError):
        session.execute(f">> <ticket> is [angry: Truth].\n{TEAM_TEMPLATE}")

    assert session.value("angry") is UNCERTAIN
    assert [(info.probability, info.threshold, info.comparator) for info in capture.decisions] == [(0.2, None, None)]


def test_retried_call_is_recorded_once_and_timeout_is_not(server):
    server.enqueue_responses(ScriptedResponse(503), ScriptedResponse())
    with capture_decisions() as capture:
        with Judge("typesafe/jev-latest") as judge:
            judge.query(review_ticket)("retried")
        assert len(server.requests) == 2
        server.responder = lambda _: ScriptedResponse(stall="headers")
        with Judge("typesafe/jev-latest", timeout=0.2) as judge, pytest.raises(ModelError):
            judge.query(review_ticket)("stalled")

    assert get_matching_tickets(capture, "retried", "stalled") == ["retried"]


def test_cancelled_call_is_not_recorded(judge, model):
    release_event = threading.Event()
    model.script["duplicate"] = lambda _: release_event.wait(30)

    with capture_decisions() as capture:
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(judge.query(review_ticket_async)("cancelled"), 0.02))
        release_event.set()
        judge.query(review_ticket)("finished")

    assert get_matching_tickets(capture, "cancelled", "finished") == ["finished"]


def test_batch_records_successful_subjects(judge, model):
    model.script["duplicate"] = lambda state: ModelError("Service unavailable.") if state == "b" else 0.95
    with capture_decisions() as capture, pytest.raises(IncompleteRun):
        judge.each(["a", "b", "c"]).where(is_duplicate).run()

    assert sorted(ticket for info in capture.decisions for ticket in "abc" if info.matches_inputs(subject=ticket)) == [
        "a",
        "c",
    ]


def test_claims_and_direct_model_calls_are_not_captured(session, model):
    with capture_decisions() as capture:
        session.execute("> if: <ticket> is odd\n  [ticket] := odd")
        model.answer(model.requests[:1])

    assert (session.value("ticket"), len(model.requests), capture.decisions) == ("odd", 2, ())


def test_expression_records_each_answered_rule(judge):
    subject = judge.given({"body": "T", "id": 1}).seen_as(lambda ticket: ticket["body"])
    team = choose_from(["billing", "delivery"], by="Which team?")
    with capture_decisions() as capture:
        judgment = subject.when(is_duplicate).run()
        subject.when(is_angry & (lambda _: False)).run()
        subject.ask(team=team, short_circuited=is_angry & (lambda _: False), both=is_duplicate & is_angry).run()

    condition_info, choice_info, compound_info = capture.decisions
    assert get_field_paths(capture) == [("duplicate",), ("team",), ("both",)]
    assert (condition_info.call_id, condition_info.source) == (judgment.decision_id, DecisionSource(None, None, None))
    assert (condition_info.probability, condition_info.threshold, condition_info.comparator) == (0.95, 0.9, ">=")
    assert condition_info.matches_inputs(subject="T")
    assert choice_info.distribution == {"billing": 1, "delivery": 0}
    assert [answer["probability"] for answer in compound_info.answers] == [0.95, 0.05]
    assert (compound_info.probability, compound_info.threshold, compound_info.confidence) == (None, None, None)


def test_compound_rule_has_no_probability(judge):
    with capture_decisions() as capture:
        judge.given("T").ask(negated=~is_duplicate, mixed=is_duplicate & (lambda _: True)).run()

    assert [(info.probability, len(info.answers)) for info in capture.decisions] == [(None, 1)] * 2


def test_record_does_not_retain_input(judge):
    @dataclass
    class Ticket:
        body: str

    ticket = Ticket("T")
    with capture_decisions() as capture:
        judge.query(review_ticket)(ticket)
        judge.given(ticket).when(is_duplicate).run()
    reference = weakref.ref(ticket)
    del ticket
    gc.collect()

    assert (reference(), len(capture.decisions)) == (None, 2)
