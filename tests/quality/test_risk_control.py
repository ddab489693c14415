from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adjudge import Judge, Policy, means, scale
from adjudge.core.policy import Goal
from adjudge.quality.risk_control import CalibrationExample, build_policy_sequences, sweep_thresholds
from adjudge.testing import ScriptedModel
from benchmarks.certificates import check_label_estimates, measure_false_certificate_rate
from benchmarks.populations import SCENARIOS, Population, Scenario, simulate_random_model
from tests.rules.random_rules import SENTENCES, build_rule, rule_trees

GOALS = [Goal(0.05), Goal(min_recall=0.9), Goal(min_precision=0.9), Goal(0.1, 0.9, 0.9)]
model_scripts = st.fixed_dictionaries(dict.fromkeys(SENTENCES, st.integers(0, 100).map(lambda percent: percent / 100)))


@pytest.mark.parametrize("goal", GOALS)
@pytest.mark.parametrize("rule", [means("a"), ~means("a"), scale("How much?", ["little", "much"])])
def test_alpha_weights_sum_to_one(rule, goal):
    assert sum(sum(sequence.alpha_weights) for sequence in build_policy_sequences(rule.spec, goal)) == pytest.approx(1)


@settings(max_examples=40)
@given(rule_trees, model_scripts, st.none() | model_scripts, st.sampled_from(GOALS), st.booleans())
def test_sweep_matches_live_runs(tree, first_script, second_script, goal, label):
    rule = build_rule(tree, [])
    sequences = [sequence.policies[::4] for sequence in build_policy_sequences(rule.spec, goal)]
    with Judge(
        ScriptedModel(first_script), escalate_to=second_script and ScriptedModel(second_script, name="big")
    ) as judge:
        expression = judge.given("text").when(rule)
        evidence = expression.with_policy(Policy.of(yes_above=1, no_below=0)).run().evidence
        for policies, counts in zip(
            sequences, sweep_thresholds([CalibrationExample(evidence, Counter([label]))], sequences), strict=True
        ):
            values = [getattr(expression.with_policy(policy).run(), "value", None) for policy in policies]
            assert counts.decided_count[0].tolist() == [value is not None for value in values]
            assert counts.error_count[0].tolist() == [value is (not label) for value in values]
            assert counts.predicted_positive_count[0].tolist() == [value is True for value in values]


@pytest.mark.parametrize("scenario_name", ["two-decimal ties", "compound", "rare, recall", "error above goal"])
def test_false_certificate_rate_is_bounded(scenario_name):
    scenario = SCENARIOS[scenario_name]

    assert measure_false_certificate_rate(Population(scenario, 2000), scenario.label_count, 200) <= 0.08


def test_simulation_matches_certify():
    population = Population(SCENARIOS["few labels"], 500)
    row_indexes = population.sample_indexes(0, 400)

    certificate = population.judge.certify(population.rule, population.build_fixtures(row_indexes), max_error=0.05)

    (rule_policy,) = certificate.policy.rules.values()
    assert (rule_policy.yes_above, rule_policy.no_below) == population.select_thresholds(row_indexes)


def test_label_estimate_is_usually_sufficient():
    sufficiency_flags = list(check_label_estimates(Population(SCENARIOS["few labels"], 2000), 40, 60))

    assert len(sufficiency_flags) >= 20
    assert sum(sufficiency_flags) >= 0.8 * len(sufficiency_flags)


def test_random_model_has_no_label_estimate():
    assert list(check_label_estimates(Population(Scenario(simulate_random_model), 1000), 40, 60)) == []
