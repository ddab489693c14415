import pytest

from adjudge import Decided, Judge, ModelError, means
from adjudge.testing import ScriptedModel
from tests.rules.sample_rules import Team, is_stuck, team, urgency

LONG_PREFIX = "The customer, who has been with us for many years and has written before, is "


def run_scripted_rules(script, **rules):
    return Judge(ScriptedModel(script)).given("text").ask(**rules).run()


@pytest.mark.parametrize(
    ("key", "rule"),
    [
        ("stuck", is_stuck),
        ("The customer cannot use the product.", is_stuck),
        ("it", means("Unnamed.")),
        ("needs help!", is_stuck.named("needs help!")),
    ],
)
def test_script_key_is_name_sentence_or_ask_key(key, rule):
    assert run_scripted_rules({key: True}, it=rule)["it"] == Decided(True)


@pytest.mark.parametrize(
    ("true_name", "false_name"), [("退款", "投诉"), (LONG_PREFIX + "happy.", LONG_PREFIX + "angry.")]
)
def test_unicode_and_long_names_are_distinct(true_name, false_name):
    judgments = run_scripted_rules(
        {false_name: 0, true_name: 1}, a=means("A.").named(true_name), b=means("B.").named(false_name)
    )

    assert dict(judgments) == {"a": Decided(True), "b": Decided(False)}


@pytest.mark.parametrize("script_value", ["BUGS", Team.BUGS, {"BUGS": 0.9, None: 0.1}, lambda state: "BUGS"])
def test_choice_accepts_all_value_forms(script_value):
    assert run_scripted_rules({"team": script_value}, it=team)["it"] == Decided(Team.BUGS)


@pytest.mark.parametrize(("script_value", "score"), [(1, 1), ("This week.", 1), ([0, 0.9, 0.1], 1.1), (1.25, 1.25)])
def test_scale_accepts_all_value_forms(script_value, score):
    subject = Judge(ScriptedModel({"urgency": script_value})).given("text").with_policy(score_confidence=0.5)

    value = subject.measure(urgency).run().value

    assert (value.level, value.score) == (1, pytest.approx(score))


@pytest.mark.parametrize(
    ("script", "rule", "message"),
    [
        ({}, is_stuck, 'no answer for "stuck"'),
        ({"stuck": TimeoutError("Too slow.")}, is_stuck, "Too slow"),
        ({"team": "SALES"}, team, "not an option"),
        ({"urgency": 7}, urgency, "invalid"),
    ],
)
def test_missing_or_invalid_value_raises(script, rule, message):
    with pytest.raises(ModelError, match=message):
        run_scripted_rules(script, it=rule)
