import pytest

from adjudge import Evidence, Judge, ModelError, means
from adjudge.core.errors import BudgetReached
from adjudge.models.base import Estimate
from adjudge.testing import ScriptedModel

PRIMARY_SCRIPT = {"certain": 0.95, "uncertain": 0.5}


def test_only_uncertain_questions_escalate():
    escalation_model = ScriptedModel({"uncertain": 0.02}, name="large")
    subject = Judge(ScriptedModel(PRIMARY_SCRIPT), escalate_to=escalation_model).given("text")

    assert subject.when(means("certain") | "uncertain").run().value is True
    assert escalation_model.requests == []
    judgment = subject.when(means("certain") & "uncertain").run()

    assert judgment.value is False
    assert [list(request.questions) for request in escalation_model.requests] == [["uncertain"]]
    assert [(request.model, request.escalated) for request in judgment.evidence.requests] == [
        ("scripted", False),
        ("large", True),
    ]
    assert "the first model returned P(yes) 0.50" in judgment.explain()
    assert Evidence.from_json(judgment.evidence.to_json()) == judgment.evidence


def test_cache_separates_models():
    primary_model, escalation_model = ScriptedModel(PRIMARY_SCRIPT), ScriptedModel({"uncertain": 0.99}, name="large")
    expression = Judge(primary_model, escalate_to=escalation_model, cache=True).given("text").when("uncertain")

    assert [expression.run().value, expression.run().value] == [True, True]
    assert (len(primary_model.requests), len(escalation_model.requests)) == (1, 1)


@pytest.mark.parametrize("scripts", [({}, {"uncertain": 0.99}), (PRIMARY_SCRIPT, {})])
def test_failure_of_either_model_raises(scripts):
    judge = Judge(ScriptedModel(scripts[0]), escalate_to=ScriptedModel(scripts[1], name="large"))

    with pytest.raises(ModelError):
        judge.given("text").when("uncertain").run()


def test_budget_covers_escalation_model():
    class ExpensiveModel(ScriptedModel):
        def estimate(self, request):
            return Estimate(10, cost=1.0)

    escalation_model = ExpensiveModel({"uncertain": 0.99}, name="large")
    with pytest.raises(BudgetReached):
        Judge(ScriptedModel(PRIMARY_SCRIPT), escalate_to=escalation_model, max_cost=0.5).given("text").when(
            "uncertain"
        ).run()
    assert escalation_model.requests == []
