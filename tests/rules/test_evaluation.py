import pytest
from hypothesis import given, settings

from adjudge import UNCERTAIN, ChoiceAnswer, Decided, Evidence, Policy, Uncertain, means, predicate, truth_of
from adjudge.rules.evaluation import evaluate_evidence
from tests.rules.random_rules import (
    build_rule,
    evaluate_kleene,
    get_expected_calls,
    get_relevant_sentences,
    probability_maps,
    rule_trees,
)
from tests.rules.sample_rules import Team, Ticket, create_scripted_judge, is_open, is_stuck, team, urgency

TRUTH_BY_KLEENE_VALUE = {0: False, 0.5: UNCERTAIN, 1: True}


def apply_thresholds(probabilities, yes_above, no_below):
    return {
        sentence: 1 if probability >= yes_above else 0 if probability <= no_below else 0.5
        for sentence, probability in probabilities.items()
    }


@settings(max_examples=400)
@given(rule_trees, probability_maps)
def test_kleene_logic_and_short_circuiting(tree, probabilities):
    judge, model = create_scripted_judge(probabilities)
    calls = []

    judgment = judge.given("text").when(build_rule(tree, calls)).run()

    assert truth_of(judgment) is TRUTH_BY_KLEENE_VALUE[evaluate_kleene(tree, apply_thresholds(probabilities, 0.9, 0.1))]
    assert calls == get_expected_calls(tree)
    sent_sentences = [[question.instructions for question in request.questions.values()] for request in model.requests]
    expected_sentences = get_relevant_sentences(tree)
    assert list(map(sorted, sent_sentences)) == ([sorted(set(expected_sentences))] if expected_sentences else [])
    kinds = [record.kind for record in judgment.evidence.judgments]
    assert (kinds.count("code"), kinds.count("noul")) == (len(calls), len(expected_sentences))


@given(rule_trees, probability_maps)
def test_stored_evidence_reproduces_verdict_under_any_policy(tree, probabilities):
    judgment = create_scripted_judge(probabilities)[0].given("text").ask(rule=build_rule(tree, [])).run()["rule"]
    evidence = Evidence.from_json(judgment.evidence.to_json())

    assert evaluate_evidence(evidence)["rule"].verdict is truth_of(judgment)
    evaluations = evaluate_evidence(evidence, Policy.of(yes_above=0.8, no_below=0.2))
    assert (
        evaluations["rule"].verdict
        is TRUTH_BY_KLEENE_VALUE[evaluate_kleene(tree, apply_thresholds(probabilities, 0.8, 0.2))]
    )


def test_lambdas_are_identified_by_position():
    rule = predicate(lambda _: False) | (is_stuck & (lambda _: True))

    records = create_scripted_judge()[0].given("text").when(rule).run().evidence.judgments

    assert [(record.position, record.truth) for record in records if record.kind == "code"] == [(0, False), (1, True)]


def test_shared_predicate_and_sentence_are_evaluated_once():
    judge, model = create_scripted_judge()
    calls = []
    shared_predicate = predicate(lambda subject: calls.append(subject) or True)

    judgments = (
        judge.given("text").ask(a=shared_predicate & is_stuck, b=is_stuck.unless(shared_predicate), c=~is_stuck).run()
    )

    assert [truth_of(judgments[key]) for key in "abc"] == [True, False, False]
    assert calls == ["text"]
    assert [list(request.questions) for request in model.requests] == [["stuck"]]


@pytest.mark.parametrize("rule", [is_open & is_stuck, "This is spam." & ~predicate(lambda _: True)])
def test_function_or_sentence_as_left_operand(rule):
    assert create_scripted_judge()[0].given(Ticket("hi", open=False)).when(rule).run() == Decided(False)


@pytest.mark.parametrize(
    ("rule", "answer", "is_decided"),
    [
        (team, {"BUGS": 0.87, "BILLING": 0.13}, True),
        (team, {"BUGS": 0.86, "BILLING": 0.14}, False),
        (urgency, [0.0, 0.13, 0.87], True),
        (urgency, [0.0, 0.14, 0.86], False),
        (urgency, [0.45, 0.0, 0.55], False),
    ],
)
def test_default_confidence_threshold(rule, answer, is_decided):
    judgment = create_scripted_judge({rule.label: answer})[0].given("text").ask(rule=rule).run()["rule"]

    assert isinstance(judgment, Decided) is is_decided
    assert judgment.evidence.judgments[0].accepted is is_decided


def test_inconsistent_server_confidence_is_ignored():
    overconfident_answer = ChoiceAnswer("BUGS", {"BILLING": 0.3, "BUGS": 0.4, "none": 0.3}, confidence=0.99)

    assert create_scripted_judge({"team": overconfident_answer})[0].given("text").choose(team).run() == Uncertain()


def test_rule_thresholds_apply_only_within_rule():
    judge, _ = create_scripted_judge({"a": 0.7, "b": 0.7, "team": {Team.BUGS: 0.5, Team.BILLING: 0.3, None: 0.2}})
    policy = Policy().for_rule("outer", yes_above=0.6).for_rule("choice", choice_confidence=0.2)
    rules = {"x": (means("a") & "b").named("outer"), "y": means("a"), "choice": team, "other": team}

    judgments = judge.given("text").ask(**rules).with_policy(policy).run()

    assert dict(judgments) == {
        "x": Decided(True),
        "y": Uncertain(),
        "choice": Decided(Team.BUGS),
        "other": Uncertain(),
    }
