import pytest

from adjudge import Judge, ModelError, SystemOne, any_of, means, truth_of
from adjudge.testing import ScriptedModel
from harness.fake_server import ScriptedResponse
from tests.rules.sample_rules import Ticket, create_scripted_judge, is_open, is_stuck, team

REFUND_RULE = "The customer asks for a refund."


@pytest.mark.parametrize("method_name", ["get_capacity", "estimate", "version"])
def test_model_method_error_reaches_caller(method_name):
    model = ScriptedModel({REFUND_RULE: 0.95})

    def raise_error(*_):
        raise RuntimeError("simulated failure")

    with Judge(model, cache=True, max_cost=1) as judge:
        judge.given("Refund me.").when(REFUND_RULE).run()
        setattr(model, method_name, raise_error)
        with pytest.raises(ModelError, match=rf"In {method_name}\(\).*RuntimeError: simulated failure"):
            judge.given("Refund me." if method_name == "version" else "Pay me back.").when(REFUND_RULE).run()
        delattr(model, method_name)

        assert truth_of(judge.given("Return my money.").when(REFUND_RULE).run()) is True


def test_select_member_error_reaches_caller():
    model = ScriptedModel({REFUND_RULE: 0.95})
    with Judge(model, cache=True) as judge:
        judge.given("Refund me.").when(REFUND_RULE).run()
        model.select_member = lambda _: 1 / 0

        with pytest.raises(ZeroDivisionError):
            judge.given("Refund me.").when(REFUND_RULE).run()


def test_zero_batch_size_counts_as_one():
    model = ScriptedModel({REFUND_RULE: 0.95})
    model.batch_size = 0

    with Judge(model) as judge:
        assert truth_of(judge.given("Refund me.").when(REFUND_RULE).run()) is True


def test_duplicate_subjects_share_request(server):
    with Judge(SystemOne(server.url)) as judge:
        evidence = judge.each(["a", "b", "a", "a"]).ask(stuck=is_stuck, team=team).run().evidence

    assert len(server.requests) == 2
    assert [(record.cached, record.usage.input_tokens, record.saved_tokens) for record in evidence.requests] == [
        *[(False, 300, 0)] * 2,
        *[(True, 0, 300)] * 2,
    ]
    assert len({request.decision_id for request in evidence.requests}) == 4
    assert all(request.request_id and request.duration > 0 for request in evidence.requests[:2])
    assert evidence.cost == pytest.approx(2 * evidence.requests[0].cost)


def test_duplicates_share_failure(server):
    server.responder = lambda _: ScriptedResponse(400, {"detail": "Refused."})

    with Judge(SystemOne(server.url)) as judge:
        outcomes = list(judge.each(["a"] * 3).where(is_stuck).stream())

    assert ["Refused." in str(outcome.error) for outcome in outcomes] == [True] * 3


def test_equal_states_share_only_common_questions():
    judge, model = create_scripted_judge()
    rows = [Ticket("same", open=False), Ticket("same")]

    result = (
        judge.each(rows).seen_as(lambda ticket: ticket.body).where(is_stuck | (is_open & means("This is spam."))).run()
    )

    assert [len(request.questions) for request in model.requests] == [1, 1]
    assert [[record.cached for record in outcome.judgments.evidence.requests] for outcome in result.outcomes] == [
        [False],
        [True, False],
    ]


def test_similar_states_are_not_deduplicated():
    judge, model = create_scripted_judge()

    judge.each([{"a": 1, "b": 2}, {"b": 2, "a": 1}, '{"a":1,"b":2}', [1], [True], [1.0]]).where(is_stuck).run()

    assert len(model.requests) == 6


def test_oversized_request_is_split_before_sending(server):
    rule = any_of(*(f"{index} {'字' * 20_000}" for index in range(4)))
    with Judge(SystemOne(server.url)) as judge:
        expression = judge.given("text").when(rule)

        assert expression.plan().request_count == len(expression.run().evidence.requests) == 2
    assert [len(request.questions) for request in server.requests] == [2, 2]
