import asyncio
import itertools
import threading

import pytest

from adjudge import Evidence, IncompleteRun, InputError, Judge, ModelError, RuleError, SystemOne, means
from adjudge.testing import ScriptedModel
from harness.fake_server import FakeServer, ScriptedResponse
from tests.rules.sample_rules import (
    Team,
    Ticket,
    create_scripted_judge,
    create_texts,
    is_open,
    is_stuck,
    team,
    urgency,
)

BIMODAL_PROBABILITIES = [0.5, 0.0, 0.5]
# The scripted P(stuck) and urgency answer of each item.
ANSWERS_BY_ITEM = {
    "low": (1, 0),
    "rejected": (0, BIMODAL_PROBABILITIES),
    "high": (1, 2),
    "uncertain filter": (0.5, 2),
    "bimodal": (1, BIMODAL_PROBABILITIES),
    "high tie": (1, 2),
    "medium": (1, 1),
}
MODEL_SCRIPT = {"stuck": lambda item: ANSWERS_BY_ITEM[item][0], "urgency": lambda item: ANSWERS_BY_ITEM[item][1]}


def test_items_are_partitioned_with_one_request_each():
    judge, model = create_scripted_judge(MODEL_SCRIPT)

    result = judge.each(list(ANSWERS_BY_ITEM)).where(is_stuck).ranked_by(urgency).run()

    assert result.accepted == ["high", "high tie", "medium", "low"]
    assert (result.rejected, result.uncertain, result.failed) == (["rejected"], ["uncertain filter", "bimodal"], [])
    assert result.scored == [("high", 2, 1), ("high tie", 2, 1), ("medium", 1, 0.5), ("low", 0, 0)]
    assert [outcome.item for outcome in result.outcomes] == list(ANSWERS_BY_ITEM)
    assert len(model.requests) == len(result.evidence.requests) == len(ANSWERS_BY_ITEM)
    assert Evidence.from_json(result.evidence.to_json()) == result.evidence


@pytest.mark.parametrize(
    ("build_query", "expected_accepted", "expected_uncertain"),
    [
        (lambda items: items.where(is_stuck).take(2), ["low", "high"], ["uncertain filter"]),
        (lambda items: items.where(is_stuck).take(0), [], ["uncertain filter"]),
        (lambda items: items.where(is_stuck).where(lambda item: "high" in item), ["high", "high tie"], []),
        (
            lambda items: items.ranked_by(urgency).take(3),
            ["high", "uncertain filter", "high tie"],
            ["rejected", "bimodal"],
        ),
        (
            lambda items: items.ranked_by(urgency, descending=False).take(3),
            ["low", "medium", "high"],
            ["rejected", "bimodal"],
        ),
        (lambda items: items.where(is_stuck).take(1).with_policy(yes_above=0.5), ["low"], []),
    ],
)
def test_take_limits_accepted_and_sort_is_stable(build_query, expected_accepted, expected_uncertain):
    result = build_query(create_scripted_judge(MODEL_SCRIPT)[0].each(list(ANSWERS_BY_ITEM))).run()

    assert (result.accepted, result.uncertain) == (expected_accepted, expected_uncertain)
    assert len(result.outcomes) == len(ANSWERS_BY_ITEM)


def test_predicate_rejection_skips_ranking_request():
    judge, model = create_scripted_judge({"urgency": 2})
    closed_ticket, open_ticket = Ticket("old", open=False), Ticket("new")

    result = (
        judge.each([closed_ticket, open_ticket])
        .seen_as(lambda ticket: ticket.body)
        .where(is_open)
        .ranked_by(urgency)
        .run()
    )

    assert (result.accepted, result.rejected) == ([open_ticket], [closed_ticket])
    assert [request.state for request in model.requests] == ["new"]


@pytest.mark.parametrize(
    ("descending", "expected_order"), [(True, ["high", "middle", "low"]), (False, ["low", "middle", "high"])]
)
def test_ranking_sorts_uncertain_items(descending, expected_order):
    probabilities = {"middle": BIMODAL_PROBABILITIES, "low": [0.6, 0.1, 0.3], "high": [0.3, 0.1, 0.6]}
    judge, _ = create_scripted_judge({"urgency": probabilities.get})

    result = judge.each(list(probabilities)).ranked_by(urgency, descending=descending).run()

    assert (result.accepted, result.uncertain) == ([], expected_order)


def test_empty_input_returns_empty_result():
    result = create_scripted_judge()[0].each([]).where(is_stuck).run()

    assert (result.outcomes, result.evidence.cost) == ([], 0)


def test_failed_items_do_not_stop_others():
    judge, _ = create_scripted_judge({"stuck": lambda text: ModelError("It timed out.") if text == "failing" else 1})
    oversized_text = "a" * (2**20 + 1)

    with pytest.raises(IncompleteRun, match=r"2 of 4 items failed.*index 1: It timed out") as error_info:
        judge.each(["a", "failing", oversized_text, "b"]).where(is_stuck).run()

    result = error_info.value.result
    assert (result.accepted, result.failed, result.uncertain) == (["a", "b"], ["failing", oversized_text], [])
    assert "1 MB" in str(result.outcomes[2].error)
    with pytest.raises(ModelError, match="timed out"):
        _ = result.outcomes[1].judgments


def test_stream_preserves_input_order():
    last_request_event = threading.Event()

    def get_answer(state, _):
        return last_request_event.set() if state == "ticket 3" else float(last_request_event.wait(10))

    with FakeServer(get_answer) as server, Judge(SystemOne(server.url)) as judge:
        outcomes = list(judge.each(create_texts(4)).ask(stuck=is_stuck).stream())

    assert [(outcome.item, outcome.judgments["stuck"].value) for outcome in outcomes] == [
        (text, True) for text in create_texts(4)
    ]


def test_query_supports_await_and_async_for():
    query = create_scripted_judge()[0].each(create_texts(600)).ask(team=team)

    async def collect_results():
        return await query, [outcome async for outcome in query.stream()]

    result, outcomes = asyncio.run(collect_results())

    assert result.accepted == [outcome.item for outcome in outcomes] == create_texts(600)
    assert {outcome.judgments[team].value for outcome in outcomes} == {Team.BUGS}


@pytest.mark.parametrize(("padding_length", "max_read_ahead"), [(0, 512), (1_000_000, 35)])
def test_stream_bounds_read_ahead_and_cancels_on_close(padding_length, max_read_ahead):
    counter, release_event = itertools.count(), threading.Event()
    model = ScriptedModel({"stuck": lambda _: release_event.wait(10)})
    model.batch_size = 1
    judge = Judge(model)
    stream = judge.each(f"{index}{'a' * padding_length}" for index in counter).where(is_stuck).stream()

    async def cancel_first_read():
        read_task = asyncio.ensure_future(anext(stream))
        await asyncio.sleep(0)
        read_task.cancel()
        await asyncio.wait([read_task])

    asyncio.run(cancel_first_read())
    release_event.set()
    judge.close()

    assert 1 < next(counter) <= max_read_ahead
    assert len(model.requests) <= 1


def test_abandoned_stream_closes_connections():
    with FakeServer() as server, Judge(SystemOne(server.url), concurrency=1) as judge:
        server.enqueue_responses(ScriptedResponse(), ScriptedResponse(stall="headers"))
        for _ in judge.each(create_texts(50)).where(is_stuck).stream():
            server.wait_for_requests(2)
            break

        assert server.disconnect_event.wait(10)
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    "build_query",
    [
        lambda judge: judge.each(str(1 / divisor) for divisor in (1, 2, 0, 4)).where(is_stuck),
        lambda judge: judge.each([1, 2, 0, 4]).where(is_stuck & (lambda divisor: 1 / divisor)),
    ],
)
def test_user_exception_follows_earlier_outcomes(build_query):
    stream = build_query(create_scripted_judge()[0]).stream()

    assert [next(stream).error, next(stream).error] == [None, None]
    with pytest.raises(ZeroDivisionError):
        next(stream)


def test_only_stream_consumes_iterator():
    judge, _ = create_scripted_judge()
    query = judge.each(iter(create_texts(3))).where(is_stuck)
    streamed_query = judge.each(iter(create_texts(3))).where(is_stuck)

    assert query.plan().subject_count == len(query.run().accepted) == len(query.run().accepted) == 3
    assert len(list(streamed_query.stream())) == 3
    with pytest.raises(RuleError, match="already consumed"):
        streamed_query.run()


def test_filter_and_extra_rule_may_share_label():
    judge, _ = create_scripted_judge({"Other.": 0})

    result = judge.each(["a"]).where(is_stuck).ask(stuck=means("Other.").named("other")).run()

    assert result.accepted == ["a"]
    assert result.outcomes[0].judgments["stuck"].value is False


@pytest.mark.parametrize(
    ("build_query", "error_type", "message"),
    [
        (lambda judge: judge.each("text"), InputError, "characters"),
        (lambda judge: judge.each({"a": 1}), InputError, "keys"),
        (lambda judge: judge.each(3), InputError, "iterable"),
        (lambda judge: judge.each([]).where(is_stuck).take(-1), RuleError, "non-negative"),
        (lambda judge: judge.each([]).where(is_stuck).take(1).stream(), RuleError, "cannot be streamed"),
        (lambda judge: judge.each([]).ranked_by(is_stuck), RuleError, r"scale\(\)"),
        (lambda judge: judge.each([]).ranked_by(urgency).ranked_by(urgency), RuleError, "already ranked"),
        (lambda judge: judge.each([]).ask(a=is_stuck).ask(a=team), RuleError, 'already has a rule with the key "a"'),
    ],
)
def test_invalid_query_is_rejected(build_query, error_type, message):
    with pytest.raises(error_type, match=message):
        build_query(create_scripted_judge()[0])
