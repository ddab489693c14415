"""Sample requests, and functions that send them and validate the replies as the runtime does."""

import traceback
from typing import Any

from frozendict import frozendict

from adjudge.core.errors import ModelError
from adjudge.core.questions import ChoiceQuestion, NoulQuestion, ScoreQuestion
from adjudge.models.base import Model, Reply, Request
from adjudge.models.hosted import RetryPolicy
from adjudge.models.validation import check_reply

FAST_RETRY_POLICY = RetryPolicy(initial_backoff=0.001)
API_KEY = "sk-test-9f8e7d6c5b4a39281706"
SUBJECT = "Maria Okafor was charged twice for order 55810."
REFUND_QUESTION = NoulQuestion("The customer wants money back.", frozendict(true="They dispute a charge."))
TEAM_QUESTION = ChoiceQuestion("Which team?", frozendict(Billing="Payments.", Bugs=None, Sales=None))
URGENCY_QUESTION = ScoreQuestion("How urgent?", ("Low", "Medium", "High"))
NOUL_REQUEST = Request(SUBJECT, {"refund": REFUND_QUESTION})
MIXED_REQUEST = Request(SUBJECT, {"refund": REFUND_QUESTION, "team": TEAM_QUESTION, "urgency": URGENCY_QUESTION})


def get_reply(model: Model, request: Request = NOUL_REQUEST) -> Reply:
    (reply,) = model.answer([request])
    if isinstance(reply, ModelError):
        raise reply
    check_reply(request, reply)
    return reply


def get_model_error(model: Model, request: Request = NOUL_REQUEST) -> ModelError:
    try:
        reply = get_reply(model, request)
    except ModelError as error:
        return error
    raise AssertionError(f"The request succeeded: {reply}")


def format_exception_chain(error: Any) -> str:
    """Format an exception with its cause and its context, including a suppressed one."""
    if error is None:
        return ""
    chained_text = format_exception_chain(error.__cause__) + format_exception_chain(error.__context__)
    return repr(error) + "".join(traceback.format_exception(error)) + chained_text
