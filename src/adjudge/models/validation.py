"""Validate a model's reply against its request, with tolerances for rounded probabilities."""

import math
import re
from collections.abc import Collection, Mapping, Sequence

from adjudge.core.errors import ModelError
from adjudge.core.formatting import format_truncated_list
from adjudge.core.questions import (
    Answer,
    ChoiceAnswer,
    ChoiceQuestion,
    Guard,
    NoulAnswer,
    NoulQuestion,
    Passage,
    Question,
    ScoreAnswer,
    ScoreQuestion,
    SupportingSentence,
    Usage,
)
from adjudge.core.serialization import State
from adjudge.core.state import contains_sentence
from adjudge.models.base import Reply, Request

_SUM_TOLERANCE = 0.05
# Jev's `choice` can be 0.01 below the highest probability. A near tie has a confidence below 0.6, so the
# default policy leaves it uncertain.
_CHOICE_TOLERANCE = 0.02
_SCORE_TOLERANCE = 0.02
_FLOAT_EPSILON = 1e-9
_SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")


class InvalidAnswerError(Exception):
    """An invalid answer. The message is the `reason` for `format_invalid_answer_message`."""


def format_invalid_answer_message(question_id: str, reason: object) -> str:
    return f"The model's answer to {question_id!r} is invalid: {reason}."


def check_reply(request: Request, reply: Reply) -> None:
    """Raise `ModelError` unless `reply` contains a valid answer to each question, and no other answer."""
    check_answers(request, reply)
    if reply.refused:
        raise ModelError(format_refusal_message(reply.refused))


def format_refusal_message(question_ids: Collection[str]) -> str:
    formatted_ids = format_truncated_list(question_ids, 3, repr)
    return f"The model refused to answer {formatted_ids}. Reword the rule, or use another model."


def check_answers(request: Request, reply: Reply) -> None:
    """Raise `ModelError` unless `reply` validly answers or refuses each question, and contains no other answer."""
    _check_envelope(reply)
    required_questions = {
        question_id: question for question_id, question in request.questions.items() if question_id not in reply.refused
    }
    if missing_ids_text := _format_difference(required_questions, reply.answers):
        raise ModelError(f"The model returned no answer to {missing_ids_text}.")
    if unexpected_ids_text := _format_difference(reply.answers, required_questions):
        raise ModelError(f"The model answered {unexpected_ids_text}, which is not in the request.")
    for question_id, question in required_questions.items():
        try:
            _check_answer(question, reply.answers[question_id], request.state)
        except InvalidAnswerError as error:
            raise ModelError(format_invalid_answer_message(question_id, error)) from None


def _check_envelope(reply: object) -> None:
    if not isinstance(reply, Reply):
        raise ModelError(f"The model returned a {type(reply).__name__} instead of a Reply.")
    if not isinstance(reply.answers, Mapping):
        raise ModelError(f"Reply.answers is {_format_value(reply.answers)}, not a mapping from question id to answer.")
    if not _is_optional_text(reply.model):
        raise ModelError(f"Reply.model (the version) is {_format_value(reply.model)}, not valid Unicode text or None.")
    if not _is_optional_text(reply.request_id):
        raise ModelError(f"Reply.request_id is {_format_value(reply.request_id)}, not valid Unicode text or None.")
    if not isinstance(reply.refused, tuple):
        raise ModelError(f"Reply.refused is {_format_value(reply.refused)}, not a tuple of question ids.")
    usage = reply.usage
    if not (isinstance(usage, Usage) and _is_count(usage.input_tokens) and _is_count(usage.output_tokens)):
        raise ModelError(f"Reply.usage is {usage!r:.100}, not a Usage with non-negative integer token counts.")
    if reply.cost is not None and not _is_in_range(reply.cost, 0, 1e12):
        raise ModelError(f"Reply.cost is {_format_value(reply.cost)}, which is not a valid cost in dollars.")


def _check_answer(question: Question, answer: object, state: State) -> None:
    if isinstance(question, NoulQuestion) and isinstance(answer, NoulAnswer):
        _check_range("its probability", answer.probability)
    elif isinstance(question, ChoiceQuestion) and isinstance(answer, ChoiceAnswer):
        _check_choice(question, answer)
    elif isinstance(question, ScoreQuestion) and isinstance(answer, ScoreAnswer):
        _check_score(question, answer)
    else:
        raise InvalidAnswerError(f"a {question.type} question received a {type(answer).__name__}")
    if not isinstance(answer.passage, Passage | None):
        raise InvalidAnswerError(f"its passage is a {type(answer.passage).__name__}, not a Passage")
    if answer.format_version > 1:
        _check_details(answer, state)


def _check_details(answer: Answer, state: State) -> None:
    if not _is_optional_text(answer.answered_by):
        raise InvalidAnswerError(f"its answered_by is {_format_value(answer.answered_by)}, not valid Unicode text")
    if (guard := answer.guard) is not None and not (
        isinstance(guard, Guard) and all(text and _is_optional_text(text) for text in (guard.name, guard.reason))
    ):
        raise InvalidAnswerError("its guard is not a Guard whose name and reason are non-empty, valid Unicode text")
    if answer.supporting_sentence is not None:
        _check_sentence(answer.supporting_sentence, state)


def _check_sentence(sentence: object, state: State) -> None:
    # The messages do not quote `sentence.text`, which is the subject's text.
    if not isinstance(sentence, SupportingSentence):
        raise InvalidAnswerError(f"its supporting_sentence is a {type(sentence).__name__}, not a SupportingSentence")
    if not (_is_count(sentence.start) and _is_count(sentence.end) and isinstance(sentence.path, tuple)):
        raise InvalidAnswerError("its supporting_sentence needs a non-negative int start and end, and a tuple path")
    if not contains_sentence(state, sentence):
        raise InvalidAnswerError(
            f"the text of its supporting_sentence is not in the state at path={sentence.path!r:.100}, "
            f"start={sentence.start}, end={sentence.end} (offsets count code points)"
        )


def _check_choice(question: ChoiceQuestion, answer: ChoiceAnswer) -> None:
    probabilities = answer.probabilities
    if not isinstance(probabilities, Mapping):
        raise InvalidAnswerError(
            f"its probabilities are {_format_value(probabilities)}, not a mapping from option to number"
        )
    if missing_options_text := _format_difference(question.criteria, probabilities):
        raise InvalidAnswerError(f"it has no probability for {missing_options_text}")
    if unexpected_options_text := _format_difference(probabilities, question.criteria):
        raise InvalidAnswerError(f"it has a probability for {unexpected_options_text}, which is not an option")
    _check_distribution(probabilities.values())
    _check_range("its confidence", answer.confidence)
    if not isinstance(answer.choice, str) or answer.choice not in probabilities:
        raise InvalidAnswerError(f"its choice is {_format_value(answer.choice)}, which is not an option")
    probability, maximum = probabilities[answer.choice], max(probabilities.values())
    if maximum - probability > _CHOICE_TOLERANCE + _FLOAT_EPSILON:
        raise InvalidAnswerError(f"its choice {answer.choice!r} has {probability:g}, but the maximum is {maximum:g}")


def _check_score(question: ScoreQuestion, answer: ScoreAnswer) -> None:
    probabilities, level_count = answer.probabilities, len(question.criteria)
    if not isinstance(probabilities, Sequence) or len(probabilities) != level_count:
        raise InvalidAnswerError(f"it does not have a probability for each of the {level_count} levels")
    _check_distribution(probabilities)
    _check_range("its confidence", answer.confidence)
    _check_range("its score", answer.score, level_count - 1, _FLOAT_EPSILON)
    expected_score = sum(level * probability for level, probability in enumerate(probabilities))
    deviation = abs(answer.score - expected_score) - _FLOAT_EPSILON
    if deviation <= _SCORE_TOLERANCE:
        return
    if deviation > _SCORE_TOLERANCE + _infer_rounding_error(probabilities) * (1 + math.comb(level_count, 2)):
        raise InvalidAnswerError(f"its score is {answer.score:g}, but its expected level is {expected_score:g}")


def _check_distribution(probabilities: Collection[float]) -> None:
    for probability in probabilities:
        _check_range("a probability", probability)
    total = sum(probabilities)
    if abs(total - 1) <= _SUM_TOLERANCE + _FLOAT_EPSILON:
        return
    # Any probability may have been rounded down, but one that is zero was not rounded up.
    rounded_count = len(probabilities) if total < 1 else sum(value > 0 for value in probabilities)
    # With 200 or more options, the tolerance alone would accept all zeros.
    if total == 0 or abs(total - 1) > rounded_count * _infer_rounding_error(probabilities) + _FLOAT_EPSILON:
        raise InvalidAnswerError(f"its probabilities sum to {total:g}, which exceeds the rounding tolerance")


def _infer_rounding_error(probabilities: Collection[float]) -> float:
    """Return half a unit of the last decimal. JSON drops trailing zeros, so 0.5 counts as 0.50."""
    for decimal_count in range(2, 7):
        if all(abs(round(value, decimal_count) - value) < _FLOAT_EPSILON for value in probabilities):
            return 0.5 / 10.0**decimal_count
    return 0.0


def _check_range(description: str, value: object, maximum: int = 1, tolerance: float = 0.0) -> None:
    if not _is_in_range(value, 0, maximum + tolerance):
        raise InvalidAnswerError(f"{description} is {_format_value(value)}, not a number from 0 to {maximum}")


def _is_in_range(value: object, minimum: float, maximum: float) -> bool:
    return isinstance(value, (float, int)) and not isinstance(value, bool) and minimum <= value <= maximum


def _is_optional_text(value: object) -> bool:
    return value is None or (isinstance(value, str) and not _SURROGATE_PATTERN.search(value))


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


def _format_value(value: object) -> str:
    if isinstance(value, str):
        return repr(value[:60])
    if value is None or isinstance(value, float) or _is_in_range(value, -1e15, 1e15):
        return str(value)
    return f"a {type(value).__name__}"


def _format_difference(mapping: Mapping[str, object], other_mapping: Mapping[str, object]) -> str:
    """List the keys of `mapping` that are not in `other_mapping`, or return "" if there are none."""
    keys = [key for key in mapping if key not in other_mapping]
    return format_truncated_list(keys, 3, _format_value) if keys else ""
