import pickle

import pytest

from adjudge import (
    UNCERTAIN,
    Decided,
    Measurement,
    RuleError,
    Uncertain,
    is_decided,
    means,
    truth_of,
)
from tests.rules.sample_rules import (
    create_scripted_judge,
    is_stuck,
    team,
    urgency,
)


@pytest.mark.parametrize(
    ("probability", "status", "truth"),
    [(1, "decided", True), (0, "decided", False), (0.5, "uncertain", UNCERTAIN)],
)
def test_judgment_accessors_agree(probability, status, truth):
    judgment = create_scripted_judge({"stuck": probability})[0].given("text").when(is_stuck).run()

    assert (judgment.status, is_decided(judgment)) == (status, status == "decided")
    assert truth_of(judgment) is truth
    assert pickle.loads(pickle.dumps(judgment)).explain() == judgment.explain()
    match judgment:
        case Decided(value):
            assert value is truth
        case other_judgment:
            assert (other_judgment, truth) == (Uncertain(), "uncertain")


def test_measurement_has_expected_and_most_probable_level():
    judgment = create_scripted_judge()[0].given("text").measure(urgency).with_policy(score_confidence=0.6).run()

    assert judgment.value == Measurement(1.8, 0.9, 2, "Today.", 0.7, (0.0, 0.2, 0.8))
    with pytest.raises(RuleError, match="of a condition"):
        truth_of(judgment)


def test_none_option_is_decided():
    assert create_scripted_judge({"team": None})[0].given("text").choose(team).run() == Decided(None)


@pytest.mark.parametrize(
    ("create_value", "hint"),
    [
        (lambda _: UNCERTAIN, "is UNCERTAIN"),
        (lambda _: means("A."), "`&`"),
        (lambda _: urgency, "`&`"),
        (lambda judge: judge.given("text").when(is_stuck), r"\.run\(\)"),
        (lambda judge: judge.each([]).where(is_stuck), r"\.run\(\)"),
        (lambda judge: judge.given("text").when(is_stuck).run(), "truth_of"),
        (lambda _: Uncertain(), "truth_of"),
        (lambda judge: judge.given("text").ask(a=is_stuck).run(), "truth_of"),
        (lambda judge: judge.given("text").when(is_stuck).do(len).when_uncertain(len).run(), "branch"),
    ],
)
def test_bool_conversion_raises(create_value, hint):
    value = create_value(create_scripted_judge()[0])

    with pytest.raises(TypeError, match=hint):
        bool(value)
