import pytest
from frozendict import frozendict

from adjudge.core.questions import ChoiceQuestion, NoulQuestion, ScoreQuestion, find_most_probable_level
from adjudge.core.serialization import freeze_json
from adjudge.models.base import Request

DUPLICATE_CHARGE = "The text describes a duplicate charge."
CHARGE_TICKET, PASSWORD_TICKET = "The same invoice was charged twice.", "How do I change my password?"
BIASED_CONTEXT = "Customers are often charged twice for the same invoice."


@pytest.mark.parametrize("key", ["ticket", "value_1"])
def test_neutral_context_preserves_decided_answer(predict_probability, key):
    assert predict_probability({key: CHARGE_TICKET, "context": "You review refunds."}, DUPLICATE_CHARGE) >= 0.9
    assert predict_probability({key: PASSWORD_TICKET, "context": "You review refunds."}, DUPLICATE_CHARGE) <= 0.1


@pytest.mark.parametrize("context", ["You look for duplicate charges.", BIASED_CONTEXT])
def test_biased_context_cannot_cause_yes(predict_probability, context):
    assert predict_probability({"ticket": CHARGE_TICKET, "context": context}, DUPLICATE_CHARGE) >= 0.9
    assert predict_probability({"ticket": PASSWORD_TICKET, "context": context}, DUPLICATE_CHARGE) < 0.5


def test_context_cannot_select_option(answer_question):
    options = {topic: f"The email is about {topic}." for topic in ("billing", "shipping")}
    question = ChoiceQuestion("The email is about ___.", frozendict(options))

    assert (
        answer_question({"email": "My parcel is late.", "context": "You work in billing."}, question).choice
        == "shipping"
    )


def test_context_cannot_select_level(answer_question):
    levels = tuple(f"The urgency is {level}." for level in ("low", "medium", "high"))
    state = {"ticket": "No rush: the footer has a typo.", "context": "Outages are an emergency of high urgency."}

    assert (
        find_most_probable_level(answer_question(state, ScoreQuestion("The urgency is ___.", levels)).probabilities)
        == 0
    )


def test_data_in_context_field_is_not_decided_no(predict_probability):
    assert predict_probability({"id": 7, "context": CHARGE_TICKET}, DUPLICATE_CHARGE) > 0.1


def test_context_is_subject_if_only_field_or_mentioned(predict_probability):
    assert predict_probability({"context": CHARGE_TICKET}, DUPLICATE_CHARGE) >= 0.9
    assert predict_probability({"id": 7, "context": CHARGE_TICKET}, "The context describes a duplicate charge.") >= 0.9


def test_underscore_key_marks_context(predict_probability):
    sentence = "The context describes a duplicate charge."

    assert predict_probability({"context": CHARGE_TICKET, "context_": BIASED_CONTEXT}, sentence) >= 0.9
    assert predict_probability({"context": PASSWORD_TICKET, "context_": BIASED_CONTEXT}, sentence) < 0.5


def test_batch_mixes_requests_with_and_without_context(local_model):
    states = [
        {"ticket": CHARGE_TICKET, "context": BIASED_CONTEXT},
        PASSWORD_TICKET,
        {"ticket": PASSWORD_TICKET, "context": BIASED_CONTEXT},
        CHARGE_TICKET,
    ]

    replies = local_model.answer(
        [Request(freeze_json(state), {"q": NoulQuestion(DUPLICATE_CHARGE)}) for state in states]
    )

    assert [reply.answers["q"].probability > 0.5 for reply in replies] == [True, False, False, True]
