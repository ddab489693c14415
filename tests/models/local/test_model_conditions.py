import pytest

from adjudge.core.questions import NoulQuestion

REFUND_SENTENCE = "The customer asks for a refund."
REFUND_TEXT = "The blender broke on the first day. Please refund my payment."
PASSWORD_TEXT = "How do I change my password?"


@pytest.mark.parametrize("sentence", [REFUND_SENTENCE, "Does the customer ask for a refund?", "asks for a refund"])
def test_sentence_forms_are_decided(predict_probability, sentence):
    assert predict_probability(REFUND_TEXT, sentence) >= 0.9
    assert predict_probability(PASSWORD_TEXT, sentence) <= 0.1


def test_indirect_request_is_not_decided_no(predict_probability):
    assert (
        predict_probability("You took 900 dollars I never agreed to. Give it back now or I am gone.", REFUND_SENTENCE)
        > 0.1
    )


@pytest.mark.parametrize(
    "build_state", [str, lambda text: {"ticket": text}, lambda text: {"ticket": {"id": 7, "messages": [text]}}]
)
def test_structured_state_is_decided(predict_probability, build_state):
    assert predict_probability(build_state(REFUND_TEXT), REFUND_SENTENCE) >= 0.9
    assert predict_probability(build_state(PASSWORD_TEXT), REFUND_SENTENCE) <= 0.1


def test_field_names_are_in_premise(predict_probability):
    order = {"payment_status": "failed", "delivery_status": "complete"}

    assert predict_probability(order, "The payment failed.") >= 0.9
    assert predict_probability(order, "The delivery failed.") < 0.2


def test_any_inclusion_causes_yes(predict_probability):
    text, sentence = REFUND_TEXT, "The ticket needs a manager."

    assert predict_probability(text, sentence) < 0.5
    assert (
        predict_probability(text, sentence, true="The customer mentions a lawyer.\nThe customer asks for a refund.")
        >= 0.9
    )


def test_any_exclusion_causes_no(predict_probability):
    text = "Please refund my gift card."

    assert predict_probability(text, REFUND_SENTENCE) >= 0.9
    assert (
        predict_probability(text, REFUND_SENTENCE, false="The customer is rude.\nThe customer mentions a gift card.")
        <= 0.1
    )


def test_inapplicable_criteria_preserve_decided_answer(predict_probability):
    criteria = {"true": "The customer wants store credit.", "false": "It is about a gift card."}

    assert predict_probability(REFUND_TEXT, REFUND_SENTENCE, **criteria) >= 0.9
    assert predict_probability(PASSWORD_TEXT, REFUND_SENTENCE, **criteria) <= 0.1


def test_absence_is_true_of_unrelated_text(predict_probability):
    assert predict_probability(PASSWORD_TEXT, "The customer does not ask for a refund.") >= 0.9
    assert predict_probability(REFUND_TEXT, "The customer does not ask for a refund.") <= 0.1


def test_negated_event_is_false_of_unrelated_text(predict_probability):
    assert predict_probability("Do you deliver to Norway?", "The customer cannot sign in.") <= 0.1


@pytest.mark.parametrize(
    "text",
    [
        "Верните мне деньги за подписку.",
        "Paramı geri istiyorum, lütfen.",
        "返金してください。",
        "Rahat takaisin",
        "Hello there, this is about the blue lamp. Haluan rahani takaisin.",
    ],
)
def test_unsupported_language_is_uncertain(answer_question, text):
    answer = answer_question(text, NoulQuestion(REFUND_SENTENCE))

    assert 0.2 < answer.probability < 0.8
    assert answer.guard.name == "language"
    assert "`adjudge download --multilingual`" in answer.guard.reason


def test_german_is_decided_without_multilingual_models(predict_probability):
    assert predict_probability("Ich möchte mein Geld zurück.", REFUND_SENTENCE) >= 0.9
    assert predict_probability("Wie kann ich mein Passwort ändern?", REFUND_SENTENCE) <= 0.1


@pytest.mark.parametrize(
    "text",
    [
        "Refund please",
        "Please refund Joost van der Meer.",
        "I want a refund for the crème brûlée from Café Zoë.",
        "Please refund my order. Thanks, 田中太郎",
    ],
)
def test_short_or_accented_english_is_decided(predict_probability, text):
    assert predict_probability(text, REFUND_SENTENCE) >= 0.9
