import math
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

from adjudge import Decided, Evidence, Judge, Policy, RuleError, Uncertain
from tests.rules.sample_rules import create_scripted_judge, is_stuck


@pytest.fixture(params=["of", "with_policy", "for_rule"])
def set_thresholds(request):
    return {
        "of": Policy.of,
        "with_policy": create_scripted_judge()[0].given("text").with_policy,
        "for_rule": partial(Policy().for_rule, "stuck"),
    }[request.param]


def judge_rules(judge, **rules):
    return judge.given("text").ask(**rules).run()


@pytest.mark.parametrize(
    ("thresholds", "message"),
    [
        ({"yes_above": 90}, "yes_above must be a number from 0 to 1"),
        ({"no_below": -0.1}, "no_below"),
        ({"choice_confidence": math.nan}, "choice_confidence"),
        ({"score_confidence": "0.5"}, "score_confidence"),
        ({"yes_above": True}, "yes_above"),
        ({"yes_above": 0.3, "no_below": 0.7}, "both yes and no"),
        ({"yes_above": 0.05}, "both yes and no"),
    ],
)
def test_invalid_threshold_is_rejected(set_thresholds, thresholds, message):
    with pytest.raises(RuleError, match=message):
        set_thresholds(**thresholds)


def test_unknown_threshold_is_rejected(set_thresholds):
    with pytest.raises(TypeError, match="unexpected keyword argument 'yes'"):
        set_thresholds(yes=0.8)


def test_override_rules_rejects_unknown_threshold():
    with pytest.raises(RuleError, match="Unknown threshold 'yes'; expected one of yes_above"):
        Policy().override_rules({"stuck": {"yes": 0.8}})


def test_dict_policy_is_rejected():
    with pytest.raises(RuleError, match=r"Policy\.of"):
        Judge(policy={"yes_above": 0.8})


def test_overrides_accumulate_and_are_recorded():
    judge, _ = create_scripted_judge({"stuck": 0.75}, policy=Policy.of(no_below=0.3, score_confidence=0.1))
    expression = judge.given("text").with_policy(choice_confidence=0.2).when(is_stuck)

    judgment = expression.with_policy(yes_above=0.7).run()

    assert judgment == Decided(True)
    assert judgment.evidence.policy == Policy.of(
        yes_above=0.7, no_below=0.3, choice_confidence=0.2, score_confidence=0.1
    )
    assert expression.run() == Uncertain()
    assert expression.with_policy(Policy()).run().evidence.policy == Policy()


def test_numpy_threshold_is_serializable():
    policy = Policy().for_rule("stuck", yes_above=np.float32(0.75))

    assert Evidence.from_json(Evidence(policy=policy).to_json()).policy == policy


@pytest.mark.parametrize("name", ["stuckk", "unrelated"])
def test_unknown_rule_name_warns_once(name):
    policy = Policy().for_rule(name, yes_above=0.99)
    judge, _ = create_scripted_judge(policy=policy)
    expression = judge.given("text").ask(first=is_stuck)

    with pytest.warns(RuntimeWarning, match=f'"{name}".*: "first", "stuck"') as recorded_warnings:
        [expression.with_policy(no_below=0.2).run() for _ in range(3)]

    assert [warning.filename for warning in recorded_warnings] == [__file__]


def test_misspelled_name_warns_despite_other_match():
    judge, _ = create_scripted_judge(
        policy=Policy().for_rule("stuck", yes_above=0.99).for_rule("urgnet", yes_above=0.99)
    )

    with pytest.warns(RuntimeWarning, match='"urgnet"'):
        judge_rules(judge, urgent=is_stuck)


@pytest.mark.filterwarnings("error")
def test_shared_policy_does_not_warn():
    policy = Policy().for_rule("inner part", yes_above=0.99).for_rule("subsequent", yes_above=0.99)
    judge, _ = create_scripted_judge({"inner part": 0.95, "stuck": 0.95}, policy=policy)

    assert judge_rules(judge, negated=~is_stuck.named("inner part"))["negated"] == Uncertain()
    assert judge_rules(judge, other=is_stuck)["other"] == Decided(True)
    assert judge_rules(judge, subsequent=is_stuck)["subsequent"] == Uncertain()


def test_unmatched_name_warns_at_exit():
    program = (
        "from adjudge import Judge, Policy\n"
        "policy = Policy().override_rules({name: {'yes_above': 0.99} for name in ('a', 'b', 'unmatched')})\n"
        "for key in 'ab': Judge(policy=policy).given('text').ask(**{key: 'It is.'}).plan()"
    )

    stderr = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stderr

    assert stderr.count("RuntimeWarning") == 1
    assert stderr.startswith('<string>:3: RuntimeWarning: The policy has thresholds for "unmatched"')


def test_scoped_policy_is_complete_when_cached():
    policy = Policy().override_rules({name: {"yes_above": 0.95} for name in ("outer", "middle")})
    outer_policy = policy.for_rule("inner", yes_above=0.99).resolve_scope("outer")
    observed_rule_names = []

    def read_cached_policy(frame, event, argument):
        # The trace function runs between the lines of `resolve_scope`, where a thread switch could occur.
        if scoped_policy := vars(outer_policy)["_scoped_policies"].get("middle"):
            observed_rule_names.append(set(scoped_policy.rules))
        return read_cached_policy

    previous_trace = sys.gettrace()
    sys.settrace(read_cached_policy)
    try:
        outer_policy.resolve_scope("middle")
    finally:
        sys.settrace(previous_trace)

    assert observed_rule_names[0] == {"outer", "middle", "inner"}
