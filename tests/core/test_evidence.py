import dataclasses
import json
import pickle
from functools import reduce

import pytest
from frozendict import frozendict
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from adjudge import ChoiceAnswer, Evidence, InputError, NoulAnswer, Policy, ScoreAnswer
from adjudge.core.questions import Passage
from tests.rules.random_rules import build_rule, probability_maps, rule_trees
from tests.rules.sample_rules import Ticket, create_scripted_judge, is_stuck, needs_attention, team, urgency

EVIDENCE_SCHEMA_VALIDATOR = Draft202012Validator(Evidence.json_schema())
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(st.text(max_size=4), children, max_size=3),
    max_leaves=6,
)
distributions = st.lists(st.integers(1, 50), min_size=3, max_size=3).map(
    lambda weights: [weight / sum(weights) for weight in weights]
)


def is_frozen(value):
    if dataclasses.is_dataclass(value):
        members = [getattr(value, field.name) for field in dataclasses.fields(value)]
        return value.__dataclass_params__.frozen and all(map(is_frozen, members))
    if isinstance(value, frozendict | tuple):
        return all(map(is_frozen, value if isinstance(value, tuple) else value.values()))
    return value is None or isinstance(value, str | int | float)


def create_evidence(script=None):
    judge, _ = create_scripted_judge(script)
    return judge.given(Ticket("Help")).ask(attention=needs_attention, team=team, urgency=urgency).run().evidence


@settings(max_examples=50)
@given(rule_trees, probability_maps, distributions, json_values, st.floats(0.5, 1))
def test_frozen_evidence_round_trips_json_and_pickle(tree, yes_probabilities, distribution, value, yes_above):
    option_probabilities = dict(zip(["BILLING", "BUGS", "none"], distribution, strict=True))
    judge, _ = create_scripted_judge({**yes_probabilities, "urgency": distribution, "team": option_probabilities})
    expression = judge.given(["text", value]).ask(rule=build_rule(tree, []), team=team, urgency=urgency)
    evidence = expression.with_policy(Policy().for_rule("rule", yes_above=yes_above)).run().evidence
    text = evidence.to_json()

    for evidence_copy in (evidence, Evidence.from_json(text), pickle.loads(pickle.dumps(evidence))):
        assert evidence_copy == evidence
        assert evidence_copy.to_json() == text
        assert is_frozen(evidence_copy)
    EVIDENCE_SCHEMA_VALIDATOR.validate(json.loads(text))


def test_evidence_copies_mutable_answers():
    evidence = create_evidence(
        {
            "stuck": NoulAnswer(1, Passage("the end", 2, 2)),
            "team": ChoiceAnswer("BUGS", {"BILLING": 0.0, "BUGS": 1.0, "none": 0.0}, 1.0),
            "urgency": ScoreAnswer(2.0, [0.0, 0.0, 1.0], 1.0),
        }
    )

    assert is_frozen(evidence)
    assert Evidence.from_json(evidence.to_json()) == evidence


def test_max_depth_round_trips_json():
    rule = reduce(lambda operand, _: ~operand, range(64), is_stuck)
    state = reduce(lambda value, _: {"in": value}, range(64), "text")

    evidence = create_scripted_judge()[0].given(state).when(rule).run().evidence

    assert Evidence.from_json(evidence.to_json()) == evidence


def test_json_has_published_keys():
    evidence_data = json.loads(create_evidence().to_json())
    keys_by_record_kind = {
        record["kind"]: set(record) - {"kind", "label", "decision_id", "rule"} for record in evidence_data["judgments"]
    }
    question_keys = {"question_id", "instructions"}

    assert keys_by_record_kind == {
        "code": {"position", "truth"},
        "noul": question_keys | {"probability", "truth"},
        "choice": question_keys | {"choice", "confidence", "probabilities", "accepted"},
        "score": question_keys | {"score", "confidence", "probabilities", "accepted"},
    }
    (request,) = evidence_data["requests"]
    assert request.keys() >= {"model", "state", "questions", "answers", "cached", "duration", "request_id"}
    assert request["usage"].keys() == {"input_tokens", "output_tokens"}
    assert list(evidence_data["rules"]) == ["attention", "team", "urgency"]
    assert evidence_data["policy"] == {
        "noul": {"yes_above": 0.9, "no_below": 0.1},
        "choice": {"min_confidence": 0.8},
        "score": {"min_confidence": 0.8},
        "rules": {},
    }


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"version": 3}, "version 3.*Upgrade"),
        ({"version": 3, "requests": "new format"}, "Upgrade"),
        ({"version": "1"}, "not adjudge evidence"),
        ({"judgments": [{"kind": "unknown"}]}, "judgments.0"),
    ],
)
def test_parser_and_schema_reject_other_formats(overrides, message):
    evidence_data = json.loads(create_evidence().to_json()) | overrides

    assert not EVIDENCE_SCHEMA_VALIDATOR.is_valid(evidence_data)
    with pytest.raises(InputError, match=message):
        Evidence.from_json(json.dumps(evidence_data))


@pytest.mark.parametrize("text", ["", "{}", "[1]", b"\xff", "[" * 5000])
def test_invalid_json_is_rejected(text):
    with pytest.raises(InputError, match="not adjudge evidence"):
        Evidence.from_json(text)


@pytest.mark.filterwarnings("error")
def test_schema_is_valid():
    Draft202012Validator.check_schema(Evidence.json_schema())
