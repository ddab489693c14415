import pytest
from frozendict import frozendict

from adjudge.core.questions import ChoiceQuestion, NoulQuestion, ScoreQuestion
from adjudge.models.base import Request

REFUND_QUESTIONS = {"q": NoulQuestion("The customer asks for a refund.")}
MIXED_QUESTIONS = {
    **REFUND_QUESTIONS,
    "team": ChoiceQuestion("Which team?", frozendict(billing=None, shipping=None)),
    "urgency": ScoreQuestion("How urgent is this?", ("Low", "High")),
}


@pytest.mark.parametrize(
    "questions",
    [
        REFUND_QUESTIONS,
        MIXED_QUESTIONS,
        {"q": NoulQuestion("The box is late.", frozendict(true="It has not come.", false="It came today."))},
        {"q": ChoiceQuestion("Which topic?", frozendict.fromkeys(f"topic {index}" for index in range(30)))},
    ],
    ids=["one", "mixed", "criteria", "many options"],
)
def test_estimate_approximates_usage(fast_model, questions):
    texts = ["I want my money back. The box was damaged.", "Thanks!", "It is late and I am not sure what to do."]
    states = [*texts, frozendict(body=texts[0], context="You read the mail of a shop.")]
    requests = [Request(state, questions) for state in states]

    actual_token_count = sum(reply.usage.input_tokens for reply in fast_model.answer(requests))

    assert sum(fast_model.estimate(request).tokens for request in requests) == pytest.approx(
        actual_token_count, rel=0.25
    )


def test_estimate_includes_window_overlap(fast_model):
    text = " ".join(f"The warehouse shipped order {index} to the customer on time." for index in range(120))
    request = Request(text, REFUND_QUESTIONS)

    [reply] = fast_model.answer([request])

    assert fast_model.estimate(request).tokens == pytest.approx(reply.usage.input_tokens, rel=0.2)


def test_estimate_excludes_quoted_mail(fast_model):
    quote = "\n\nOn 3 May 2026, Ada Byrne wrote:\n" + "> The lamp arrived in pieces.\n" * 50

    estimates = [fast_model.estimate(Request(text, REFUND_QUESTIONS)) for text in ("Thanks!", f"Thanks!{quote}")]

    assert estimates[0] == estimates[1]
