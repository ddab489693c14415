import math
from dataclasses import replace

import pytest
from frozendict import frozendict
from hypothesis import given, settings
from hypothesis import strategies as st

from adjudge.core.errors import ModelError
from adjudge.core.questions import (
    ChoiceAnswer,
    ChoiceQuestion,
    Guard,
    NoulAnswer,
    NoulQuestion,
    ScoreAnswer,
    ScoreQuestion,
    SupportingSentence,
    Usage,
)
from adjudge.models.base import Reply, Request
from adjudge.models.validation import check_reply

NOUL_QUESTION = NoulQuestion("It is so.")
REQUEST = Request("text", {"q": NOUL_QUESTION})
VALID_REPLY = Reply("v1", {"q": NoulAnswer(0.5)})


def build_choice_case(*probabilities, choice="c0", confidence=0.5):
    options = {f"c{index}": probability for index, probability in enumerate(probabilities)}
    question = ChoiceQuestion("Which?", frozendict.fromkeys(options))
    return question, ChoiceAnswer(choice, frozendict(options), confidence)


def build_score_case(score, *probabilities):
    question = ScoreQuestion("How much?", tuple(map(str, range(len(probabilities)))))
    return question, ScoreAnswer(score, probabilities, 0.5)


def check_answer(question, answer):
    check_reply(Request("text", {"q": question}), Reply("v1", {"q": answer}))


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        (NOUL_QUESTION, NoulAnswer(0)),
        (NOUL_QUESTION, NoulAnswer(1.0)),
        build_choice_case(1.0),
        build_choice_case(0.33, 0.33, 0.33, choice="c2"),
        build_choice_case(0.498, 0.502),
        build_choice_case(0.39, 0.40, 0.21),
        build_choice_case(0.3, *[0.0] * 199),
        build_choice_case(*[0.01] * 150),
        build_score_case(1.83, 0.0, 0.2, 0.8),
    ],
)
def test_rounding_error_is_accepted(question, answer):
    check_answer(question, answer)


@pytest.mark.parametrize(
    ("question", "answer", "message"),
    [
        *[
            (NOUL_QUESTION, NoulAnswer(value), "not a number from 0 to 1")
            for value in (7, -0.1, True, "1", None, math.nan)
        ],
        (NOUL_QUESTION, NoulAnswer(0.9, answered_by=7), "its answered_by is 7"),
        *[
            (NOUL_QUESTION, NoulAnswer(0.9, guard=guard), "its guard is not a Guard")
            for guard in ("quantity", Guard("", "Why."), Guard("quantity", None), Guard("quantity", "\ud800"))
        ],
        (NOUL_QUESTION, NoulAnswer(0.9, supporting_sentence="text"), "not a SupportingSentence"),
        (NOUL_QUESTION, 0.9, "a noul question received a float"),
        (NOUL_QUESTION, NoulAnswer(0.9, "the end"), "not a Passage"),
        (NOUL_QUESTION, build_choice_case(1.0)[1], "received a ChoiceAnswer"),
        (*build_choice_case(0.9, 0.05, 0.05, choice="c1"), "choice 'c1' has 0.05, but the maximum is 0.9"),
        (*build_choice_case(0.48, 0.52), "the maximum is 0.52"),
        (*build_choice_case(0.5, 0.5, choice="c9"), "not an option"),
        (*build_choice_case(0.5, 0.5, choice=["c0"]), "not an option"),
        (*build_choice_case(0.7, 0.5), "sum to 1.2"),
        (*build_choice_case(0.5, 0.4), "sum to 0.9"),
        (*build_choice_case(*[0.0] * 255), "sum to 0"),
        (*build_choice_case(0.9, 0.3, *[0.0] * 100), "sum to 1.2"),
        (*build_choice_case(*[0.00213] * 200), "sum to 0.426"),
        (*build_choice_case(1.2, -0.2), "not a number"),
        (*build_choice_case(1.0, math.nan), "not a number"),
        (*build_choice_case(1.0, confidence=1.1), "its confidence"),
        (build_choice_case(0.5, 0.5)[0], build_choice_case(1.0)[1], "no probability for 'c1'"),
        (build_choice_case(1.0)[0], build_choice_case(0.5, 0.5)[1], "'c1', which is not an option"),
        (*build_score_case(2, 0.0, 0.2, 0.8), "its expected level is 1.8"),
        (*build_score_case(math.inf, 0.2, 0.8), "not a number from 0 to 1"),
        (*build_score_case(0.4, 0.4, 0.4), "sum to 0.8"),
        (build_score_case(0, 1, 0, 0)[0], build_score_case(0, 1, 0)[1], "each of the 3 levels"),
    ],
)
def test_invalid_answer_error_names_question(question, answer, message):
    with pytest.raises(ModelError, match="answer to 'q' is invalid") as exc_info:
        check_answer(question, answer)

    assert message in str(exc_info.value)


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (Reply("v1", {}), "no answer to 'q'"),
        (Reply("v1", {**VALID_REPLY.answers, "x": NoulAnswer(1)}), "'x', which is not in the request"),
        ({"q": 0.5}, "a dict instead of a Reply"),
        (replace(VALID_REPLY, answers=[NoulAnswer(1)]), "not a mapping"),
        (replace(VALID_REPLY, model=1), "version"),
        (replace(VALID_REPLY, usage=Usage(-1)), "usage"),
        (replace(VALID_REPLY, usage=None), "usage"),
        (replace(VALID_REPLY, cost=math.nan), "cost"),
    ],
)
def test_invalid_reply_raises(reply, message):
    with pytest.raises(ModelError, match=message):
        check_reply(REQUEST, reply)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.floats(0.001, 1), min_size=1, max_size=120), st.integers(2, 8))
def test_rounded_distribution_is_valid(weights, decimal_count):
    probabilities = [round(weight / sum(weights), decimal_count) for weight in weights]
    check_answer(*build_choice_case(*probabilities, choice=f"c{weights.index(max(weights))}"))

    level_probabilities = [weight / sum(weights[:10]) for weight in weights[:10]]
    expected_score = round(ScoreAnswer.from_probabilities(level_probabilities).score, decimal_count)
    check_answer(
        *build_score_case(expected_score, *(round(probability, decimal_count) for probability in level_probabilities))
    )


def check_sentence(sentence):
    request = Request(frozendict(turns=("Hello.", "👋 Hi. Bye."), count=2), {"q": NOUL_QUESTION})
    check_reply(request, Reply("v1", {"q": NoulAnswer(0.9, supporting_sentence=sentence)}))


@pytest.mark.parametrize(
    "changes",
    [
        {"text": "Bye!"},
        {"start": 7, "end": 11},  # UTF-16 offsets.
        {"start": -4},
        {"start": 6.0},
        {"end": 99},
        {"text": "", "start": 10},
        *({"path": path} for path in [(), ("turns",), ("count",), ("other", 1), ["turns", 1], ([], 1)]),
        *({"path": ("turns", index)} for index in (0, 2, -1, True, "1")),
    ],
)
def test_sentence_must_match_state(changes):
    sentence = SupportingSentence("Bye.", 6, 10, ("turns", 1))
    check_sentence(sentence)

    with pytest.raises(ModelError, match="supporting_sentence") as error_info:
        check_sentence(replace(sentence, **changes))
    assert "Bye" not in str(error_info.value)
