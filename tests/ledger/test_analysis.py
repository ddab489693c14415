import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from adjudge import InputError, Judge, Policy, choose_from, means, scale
from adjudge.testing import ScriptedModel
from tests.ledger.sample_rules import REFUND_RULE, TICKETS, create_ledger_judge, judge_tickets
from tests.rules.random_rules import SENTENCES, build_rule, rule_trees

TEAM_RULE, SIZE_RULE = choose_from(["a", "b"], by="Which?"), scale("How big?", ["Small.", "Big."])
probabilities = st.sampled_from([0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0])
scripts = st.fixed_dictionaries(
    {
        **dict.fromkeys(SENTENCES, probabilities),
        "team": probabilities.map(lambda probability: {"a": probability, "b": 1 - probability}),
        "size": probabilities.map(lambda probability: [probability, 1 - probability]),
    }
)
thresholds = st.builds(
    lambda bounds, choice_confidence, score_confidence: {
        "no_below": min(bounds),
        "yes_above": max(bounds),
        "choice_confidence": choice_confidence,
        "score_confidence": score_confidence,
    },
    st.tuples(probabilities, probabilities),
    probabilities,
    probabilities,
)


@settings(max_examples=100, suppress_health_check=list(HealthCheck))
@given(st.tuples(rule_trees, rule_trees), scripts, st.none() | scripts, thresholds, thresholds)
def test_what_if_matches_live_run(ledger, trees, first_script, second_script, old_thresholds, new_thresholds):
    rules = {"x": build_rule(trees[0], []), "y": build_rule(trees[1], []), "team": TEAM_RULE, "size": SIZE_RULE}

    def record_decision(overrides):
        judge = Judge(
            ScriptedModel(first_script), escalate_to=second_script and ScriptedModel(second_script), ledger=ledger
        )
        judgments = judge.given("Text").ask(**rules).with_policy(**overrides).run()
        return ledger.why(judgments["x"].decision_id).decision

    old_decision = record_decision(old_thresholds)
    result = ledger.what_if(run=old_decision.run, **new_thresholds)
    new_decision = record_decision(new_thresholds)

    predicted_verdicts = dict(old_decision.verdicts) | {change.rule: change.after for change in result.changes}
    determined_verdicts = {key: verdict for key, verdict in predicted_verdicts.items() if verdict is not None}
    assert determined_verdicts == {key: new_decision.verdicts[key] for key in determined_verdicts}
    assert (result.total, result.needs_model) == (4, 4 - len(determined_verdicts))
    assert result.changed == sum(verdict != old_decision.verdicts[key] for key, verdict in determined_verdicts.items())
    if result.needs_model:
        assert get_escalated_ids(new_decision) - get_escalated_ids(old_decision)


def get_escalated_ids(decision):
    return {
        question_id for request in decision.evidence.requests if request.escalated for question_id in request.questions
    }


def test_what_if_counts_missing_escalations(ledger_location, ledger):
    with create_ledger_judge(ledger_location, escalate_to=ScriptedModel({"refund": 0.0})) as judge:
        judge_tickets(judge)

    result = ledger.what_if(yes_above=0.99)
    assert (result.total, result.changed, result.needs_model) == (3, 0, 1)


def test_what_if_overrides_rule_thresholds_only_by_name(ledger_location, ledger):
    with create_ledger_judge(ledger_location, policy=Policy().for_rule("refund", yes_above=0.9)) as judge:
        judge_tickets(judge)

    assert ledger.what_if(yes_above=0.8).changed == 0
    assert ledger.what_if(yes_above=0.8, rule="refund").changed == 1
    assert ledger.what_if(Policy.of(yes_above=0.8)).changed == 1
    with pytest.raises(InputError, match="a threshold to change"):
        ledger.what_if()


def test_why_explains_latest_decision(judge, ledger):
    judge_tickets(judge, [("T-1", None, "0.99")])
    judge_tickets(judge, [("T-1", None, "0.85")])

    explanation = ledger.why(subject="T-1")
    assert explanation.verdicts["refund"].status == "uncertain"
    assert "refund would be true with yes_above 0.85 (it was 0.9)." in str(explanation)
    with pytest.raises(InputError, match="no decision"):
        ledger.why(subject="T-9")


def explain_new_decision(tmp_path, rule, script, **options):
    with Judge(ScriptedModel(script), ledger=tmp_path / "ledger.db", **options) as judge:
        return judge.engine.ledger.why(judge.given("Text").ask(key=rule).run()["key"].decision_id)


def test_why_reports_decisive_leaves_and_flip(tmp_path):
    explanation = explain_new_decision(
        tmp_path, (means("a") | "b" | "c") & "d", {"a": 0.91, "b": 0.95, "c": 0.5, "d": 0.99}
    )

    assert explanation.decisive == {"key": ("a", "b", "d")}
    assert [(flip.threshold, flip.to, flip.verdict.status) for flip in explanation.flips] == [
        ("yes_above", 0.9501, "uncertain")
    ]


def test_flip_uses_named_part_threshold(tmp_path):
    rule, policy = (means("a") | "b").named("either") & "c", Policy().for_rule("either", yes_above=0.7)
    (flip,) = explain_new_decision(tmp_path, rule, {"a": 0.68, "b": 0.3, "c": 1}, policy=policy).flips

    assert (flip.scope, flip.current, flip.to, flip.verdict.value) == ("either", 0.7, 0.68, True)


def test_cascade_flip_uses_only_recorded_answers(tmp_path):
    (flip,) = explain_new_decision(tmp_path, "a", {"a": 0.88}, escalate_to=ScriptedModel({"a": 0.01})).flips
    first_stage_explanation = explain_new_decision(tmp_path, "a", {"a": 0.95}, escalate_to=ScriptedModel())

    assert (flip.threshold, flip.to, flip.verdict.value) == ("yes_above", 0.88, True)
    assert first_stage_explanation.flips == ()


def test_diff_matches_by_subject_id(judge, ledger, ledger_location):
    judge_tickets(judge)
    with create_ledger_judge(ledger_location, policy=Policy.of(yes_above=0.8)) as low_threshold_judge:
        judge_tickets(low_threshold_judge, [("T-5", None, "0.5"), *reversed(TICKETS[1:])])

    diff = ledger.diff("previous", "last")
    assert (diff.compared, diff.changed, diff.only_in_first, diff.only_in_second) == (3, 1, 1, 1)
    assert [(change.subject, str(change.before), str(change.after)) for change in diff.changes] == [
        ("T-2", "uncertain", "true")
    ]
    assert diff.causes == ("policy",)


def test_diff_matches_by_state_without_id(judge, ledger):
    judge.each(["0.95", "0.5", "0.5"]).where(REFUND_RULE).run()
    judge.each(["0.5", "0.95", "0.5"]).where(~REFUND_RULE).run()

    diff = ledger.diff("previous", "last")
    assert (diff.compared, diff.changed, diff.causes) == (3, 1, ("wording",))
