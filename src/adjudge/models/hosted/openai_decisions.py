"""The wire format of OpenAI's Decisions API."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, TypeAdapter

from adjudge.core.errors import ModelError
from adjudge.core.questions import ChoiceQuestion, NoulQuestion, Question
from adjudge.core.state import format_state
from adjudge.models.base import Request
from adjudge.models.hosted.system_one import (
    DecodedResponse,
    ResponseMetadata,
    WireAnswer,
    WireChoice,
    WireModel,
    WireNoul,
    WireRefusal,
    WireScore,
    build_missing_answers_error,
    decode_answers,
)
from adjudge.models.validation import InvalidAnswerError

_MAX_QUESTIONS = 400


class _OptionProbability(WireModel):
    value: str
    probability: float


class _LevelProbability(WireModel):
    value: int
    label: str
    probability: float


class _OpenAIPredicate(WireModel):
    type: Literal["predicate"]
    probability: float


class _OpenAIChoice(WireModel):
    type: Literal["choice"]
    choice: str
    probabilities: list[_OptionProbability]
    confidence: float | None = None


class _OpenAIScore(WireModel):
    type: Literal["score"]
    score: float
    probabilities: list[_LevelProbability]
    confidence: float | None = None


type _Answer = Annotated[WireRefusal | _OpenAIPredicate | _OpenAIChoice | _OpenAIScore, Field(discriminator="type")]

_ANSWER_ADAPTER: TypeAdapter[_Answer] = TypeAdapter(_Answer, config=ConfigDict(defer_build=True))


class OpenAIDecisionsFormat:
    """The `WireFormat` of OpenAI's Decisions API. Answers are matched to questions by index."""

    path = "/decisions"

    def is_within_limit(self, question_count: int, token_count: int) -> bool:
        return question_count <= _MAX_QUESTIONS

    def encode_request(self, model_name: str, request: Request) -> dict[str, Any]:
        questions = [_encode_question(*item) for item in request.questions.items()]
        # `input` is always a string: a list is interpreted as messages, whose roles the subject could set.
        return {"model": model_name, "input": format_state(request.state), "questions": questions}

    def decode_response(self, request: Request, body: dict[str, Any]) -> DecodedResponse:
        entries = body.get("answers")
        if not isinstance(entries, list):
            raise build_missing_answers_error(body)
        if len(entries) != len(request.questions):
            raise ModelError(f"The response has {len(entries)} answers; expected {len(request.questions)}.")
        answers = decode_answers(request, dict(zip(request.questions, entries, strict=True)), _parse_answer)
        return answers, ResponseMetadata.model_validate(body)


def _encode_question(question_id: str, question: Question) -> dict[str, Any]:
    fields = {"type": question.type, "name": question_id, "instructions": question.instructions}
    if isinstance(question, NoulQuestion):
        criteria = [f"This counts as {outcome}: {text}" for outcome, text in (question.criteria or {}).items()]
        instructions = "\n\n".join([question.instructions, *criteria])
        return {**fields, "type": "predicate", "instructions": instructions}
    if isinstance(question, ChoiceQuestion):
        return {**fields, "choices": _encode_options(question_id, question)}
    return {**fields, "levels": [{"label": level} for level in question.criteria]}


def _encode_options(question_id: str, question: ChoiceQuestion) -> list[dict[str, str]]:
    if len(question.criteria) < 2:
        # This runs on a worker thread, where `format_option` cannot detect a command-line caller.
        hint = "Add an option, or or_none= (on the command line, --or-none)."
        raise ModelError(f"OpenAI requires at least two options, and {question_id!r} has one. {hint}")
    return [
        {"value": option} if description is None else {"value": option, "description": description}
        for option, description in question.criteria.items()
    ]


def _parse_answer(question_id: str, fields: Any) -> WireAnswer:
    """Validate one answer, and convert it to the System One wire model."""
    answer = _ANSWER_ADAPTER.validate_python(fields)
    if fields.get("name") not in (None, question_id):
        raise InvalidAnswerError(f"the answer at its index has a name other than {question_id!r}")
    if isinstance(answer, WireRefusal):
        return answer
    if isinstance(answer, _OpenAIPredicate):
        return WireNoul(noul=answer.probability)
    probabilities = {str(entry.value): entry.probability for entry in answer.probabilities}
    if len(probabilities) != len(answer.probabilities):
        raise InvalidAnswerError(
            f"it has {len(answer.probabilities)} probabilities for {len(probabilities)} distinct values"
        )
    if isinstance(answer, _OpenAIChoice):
        return WireChoice(choice=answer.choice, probabilities=probabilities, confidence=answer.confidence)
    legend = {str(level.value): level.label for level in answer.probabilities}
    return WireScore(score=answer.score, legend=legend, probabilities=probabilities, confidence=answer.confidence)
