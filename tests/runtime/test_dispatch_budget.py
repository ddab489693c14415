import math

import pytest

from adjudge import (
    BaseModel,
    BudgetReached,
    Judge,
    NoulAnswer,
    Reply,
    SystemOne,
)
from adjudge.models.base import Estimate
from harness.fake_server import ScriptedResponse
from tests.rules.sample_rules import (
    create_texts,
    is_stuck,
)


class PricedModel(BaseModel):
    """Estimates $1 per request, and reports `cost` in each reply."""

    def __init__(self, cost):
        self.cost, self.requests = cost, []

    def answer(self, requests):
        self.requests += requests
        return [Reply("v1", dict.fromkeys(request.questions, NoulAnswer(1.0)), cost=self.cost) for request in requests]

    def get_capacity(self):
        return 8

    def estimate(self, request):
        return Estimate(100, 1.0)


def test_unknown_price_yields_unknown_cost(server):
    server.version = "unpriced"
    with Judge(SystemOne(server.url, "unpriced")) as judge:
        expression = judge.given("text").when(is_stuck)

        assert expression.run().evidence.cost is None
        assert expression.plan().estimated_cost is None


@pytest.mark.parametrize(("cost", "expected_request_count"), [(1.0, 10), (3.0, 3)])
def test_run_stops_within_budget(cost, expected_request_count):
    model = PricedModel(cost)

    with pytest.raises(BudgetReached, match=r"\$10\.50") as exc_info:
        Judge(model, max_cost=10.5).each(create_texts(100)).where(is_stuck).run()

    assert len(model.requests) == len(exc_info.value.result.accepted) == expected_request_count
    assert exc_info.value.result.evidence.cost == cost * expected_request_count


@pytest.mark.parametrize("cost", [math.nan, -1.0, "free"])
def test_invalid_cost_is_charged_as_estimated(cost):
    model = PricedModel(cost)

    with pytest.raises(BudgetReached) as exc_info:
        Judge(model, max_cost=3).each(create_texts(100)).where(is_stuck).run()

    assert len(model.requests) == len(exc_info.value.result.failed) == 3


def test_malformed_replies_consume_budget(server):
    server.responder = lambda _: ScriptedResponse(body=b"{ truncated")
    request_cost = Judge(SystemOne(server.url)).given("ticket 0").when(is_stuck).plan().estimated_cost

    with Judge(SystemOne(server.url), max_cost=3.5 * request_cost) as judge, pytest.raises(BudgetReached):
        judge.each(create_texts(10)).where(is_stuck).run()

    assert len(server.requests) == 3


def test_budget_requires_known_price(server):
    with pytest.raises(BudgetReached, match="price is unknown"):
        Judge(SystemOne(server.url, "unpriced"), max_cost=1).given("text").when(is_stuck).run()
    assert server.requests == []
