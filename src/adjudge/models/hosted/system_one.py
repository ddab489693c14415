"""The System One wire format: its pydantic models, and their conversion to and from the core types.

`adjudge serve` uses the same models as the client. Other wire formats convert their answers to these models, so
that one function checks every answer against its question.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

import pydantic
from frozendict import frozendict
from pydantic import AliasPath, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError, WrapValidator

from adjudge.core.errors import ModelError
from adjudge.core.questions import (
    Answer,
    ChoiceAnswer,
    NoulAnswer,
    Question,
    ScoreAnswer,
    ScoreQuestion,
    compute_choice_confidence,
    compute_score_confidence,
)
from adjudge.models.base import REQUEST_OVERHEAD_TOKENS, Request
from adjudge.models.validation import InvalidAnswerError, format_invalid_answer_message

_MAX_QUESTIONS = 1000
_MAX_REQUEST_TOKENS = 65_536
_MAX_IDENTIFIER_LENGTH = 200
_MAX_LISTED_KEYS = 12
_ENVELOPE_KEYS = ("result", "data")


def parse_identifier(value: object) -> str | None:
    """Return a model version or request id, or `None` if `value` is not a short, printable string."""
    is_valid = isinstance(value, str) and 0 < len(value) <= _MAX_IDENTIFIER_LENGTH and value.isprintable()
    return str(value) if is_valid else None


def _validate_content(value: object) -> object:
    if not isinstance(value, str | dict | list):
        raise ValueError("this must be text, an object or an array")
    return value


def _discard_invalid_value(value: object, handler: pydantic.ValidatorFunctionWrapHandler) -> object:
    try:
        return handler(value)
    except ValidationError:
        return None


def _round_float(value: object) -> object:
    return round(value) if isinstance(value, float) and 0 <= value < math.inf else value


type NoneIfInvalid[T] = Annotated[T | None, WrapValidator(_discard_invalid_value)]
"""Metadata that becomes `None` when it is invalid, so that it does not invalidate the answers."""

type TokenCount = NoneIfInvalid[Annotated[int, Field(ge=0, lt=2**53), BeforeValidator(_round_float)]]
type DollarAmount = NoneIfInvalid[Annotated[float, Field(ge=0, lt=1e9)]]
type Content = Annotated[Any, pydantic.AfterValidator(_validate_content)]


class WireModel(pydantic.BaseModel):
    """A JSON object in a request or a response. Values are not coerced, and unknown fields are ignored."""

    model_config = ConfigDict(strict=True, defer_build=True)


class WireNoulQuestion(WireModel):
    """A yes/no question, with optional criteria for each outcome."""

    type: Literal["noul"]
    instructions: Content | None = None
    criteria: dict[Literal["true", "false"], Content | None] | None = None


class WireChoiceQuestion(WireModel):
    """A choice, whose `criteria` map each option to its description."""

    type: Literal["choice"]
    instructions: Content | None = None
    criteria: dict[str, Content | None]


class WireScoreQuestion(WireModel):
    """A scale, whose `criteria` are its levels in ascending order."""

    type: Literal["score"]
    instructions: Content | None = None
    criteria: list[Content]


type WireQuestion = Annotated[WireNoulQuestion | WireChoiceQuestion | WireScoreQuestion, Field(discriminator="type")]


class WireRequest(WireModel):
    """A request body. `assets` contains images."""

    model: str | None = None
    state: Content
    questions: dict[Annotated[str, Field(min_length=1)], WireQuestion] = Field(min_length=1, max_length=_MAX_QUESTIONS)
    assets: Any = None


class WireRefusal(WireModel):
    """A model's refusal to answer one question."""

    type: Literal["refusal"] = "refusal"


class WireNoul(WireModel):
    """The answer to a yes/no question. `noul` is the probability of yes."""

    type: Literal["noul"] = "noul"
    noul: float


class WireChoice(WireModel):
    """The answer to a choice. `probabilities` is keyed by option."""

    type: Literal["choice"] = "choice"
    choice: str
    probabilities: dict[str, float] | None = None
    confidence: float | None = None


class WireScore(WireModel):
    """The answer to a scale. `legend` and `probabilities` are keyed by level index."""

    type: Literal["score"] = "score"
    score: float
    legend: dict[str, str] | None = None
    probabilities: dict[str, float] | None = None
    confidence: float | None = None


type WireAnswer = Annotated[WireRefusal | WireNoul | WireChoice | WireScore, Field(discriminator="type")]

_ANSWER_ADAPTER: TypeAdapter[WireAnswer] = TypeAdapter(WireAnswer, config=ConfigDict(defer_build=True))


def _create_usage_field(*path: str) -> Any:
    return Field(None, validation_alias=AliasPath("usage", *path))


class ResponseMetadata(WireModel):
    """The fields of a response other than its answers, including those that OpenAI and OpenRouter add to `usage`."""

    id: Annotated[str | None, BeforeValidator(parse_identifier)] = None
    model: Annotated[str | None, BeforeValidator(parse_identifier)] = None
    input_tokens: TokenCount = _create_usage_field("input_tokens")
    output_tokens: TokenCount = _create_usage_field("output_tokens")
    cache_read_tokens: TokenCount = _create_usage_field("input_tokens_details", "cached_tokens")
    cache_write_tokens: TokenCount = _create_usage_field("input_tokens_details", "cache_write_tokens")
    cost: DollarAmount = _create_usage_field("cost")
    is_byok: NoneIfInvalid[bool] = _create_usage_field("is_byok")
    upstream_cost: DollarAmount = _create_usage_field("cost_details", "upstream_inference_cost")


type DecodedResponse = tuple[Mapping[str, Answer | None], ResponseMetadata]
"""The answers by question id, with `None` for a refusal, and the metadata."""


class SystemOneFormat:
    """The `WireFormat` of TypeSafe, OpenRouter, Ollama, llama.cpp and `adjudge serve`."""

    path = "/v1/systemone"

    def is_within_limit(self, question_count: int, token_count: int) -> bool:
        # The API also limits the size of the state plus a single question, which splitting cannot reduce.
        return question_count == 1 or token_count - REQUEST_OVERHEAD_TOKENS <= _MAX_REQUEST_TOKENS

    def encode_request(self, model_name: str, request: Request) -> dict[str, Any]:
        # The core types are already valid, so the fields of `WireRequest` are written without validation.
        questions = {question_id: question.to_wire() for question_id, question in request.questions.items()}
        return {"model": model_name, "state": request.state, "questions": questions}

    def decode_response(self, request: Request, body: dict[str, Any]) -> DecodedResponse:
        body = _unwrap_envelope(body)
        answers = decode_answers(request, body["answers"], lambda _, fields: _ANSWER_ADAPTER.validate_python(fields))
        return answers, ResponseMetadata.model_validate(body)


def parse_json_object(content: bytes) -> dict[str, Any]:
    """Parse a response body. pydantic's parser is not used because it accepts duplicate keys.

    Returns:
        The top-level object.

    Raises:
        ModelError: `content` is not a JSON object, or has a duplicate key at any depth.
    """
    try:
        body = json.loads(content, object_pairs_hook=_reject_duplicate_keys)
    except ValueError, RecursionError:
        raise ModelError("The response is not JSON. Check that the server serves decision models.") from None
    if not isinstance(body, dict):
        raise ModelError(f"The response is a {type(body).__name__}, not a JSON object.")
    return body


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) != len(pairs):
        raise ModelError("The response has a duplicate key, so it may contain two answers to one question.")
    return fields


def _unwrap_envelope(body: dict[str, Any]) -> dict[str, Any]:
    if body.get("success") is not False:
        for candidate in (body, *map(body.get, _ENVELOPE_KEYS)):
            if isinstance(candidate, dict) and isinstance(candidate.get("answers"), dict):
                return candidate
    raise build_missing_answers_error(body)


def build_missing_answers_error(body: Mapping[str, Any]) -> ModelError:
    formatted_keys = ", ".join(map(repr, list(body)[:_MAX_LISTED_KEYS])) or "none"
    return ModelError(f"The response contains no successful answers. Its top-level keys are: {formatted_keys}.")


def encode_answer(question: Question, answer: Answer, confidence: float | None) -> WireAnswer:
    """Convert a core answer to its wire model. `confidence` applies to a choice or a score."""
    if isinstance(answer, NoulAnswer):
        return WireNoul(noul=answer.probability)
    if isinstance(answer, ChoiceAnswer):
        return WireChoice(choice=answer.choice, probabilities=dict(answer.probabilities), confidence=confidence)
    legend = _build_legend(question)
    probabilities = dict(zip(legend, answer.probabilities, strict=True))
    return WireScore(score=answer.score, legend=legend, probabilities=probabilities, confidence=confidence)


def decode_answers(
    request: Request, entries: Mapping[str, Any], parse_answer: Callable[[str, Any], WireAnswer]
) -> dict[str, Answer | None]:
    """Convert a response's answers to the core types, with their numbers unchanged.

    Args:
        request: The request that was sent.
        entries: The JSON value of each answer, by question id.
        parse_answer: Validates one entry, given its question id and JSON value.

    Returns:
        The answers by question id, with `None` for a refusal.

    Raises:
        ModelError: An answer is malformed, or has a mismatch with its question that `check_answers` cannot detect.
    """
    answers = {}
    for question_id, fields in entries.items():
        if question_id not in request.questions:
            raise ModelError(f"The model answered {question_id!r}, which is not in the request.")
        try:
            answers[question_id] = _decode_answer(request.questions[question_id], parse_answer(question_id, fields))
        except InvalidAnswerError as error:
            raise ModelError(format_invalid_answer_message(question_id, error)) from None
        except ValidationError as error:
            details = error.errors(include_url=False, include_input=False)[0]
            # The first element of the location is the tag of the discriminated union.
            location = ".".join(map(str, details["loc"][1:]))
            reason = f"{location!r}: {details['msg']}" if location else details["msg"]
            raise ModelError(format_invalid_answer_message(question_id, reason)) from None
    return answers


def _decode_answer(question: Question, answer: WireAnswer) -> Answer | None:
    if isinstance(answer, WireRefusal):
        return None
    if answer.type != question.type:
        raise InvalidAnswerError(f"its type is {answer.type!r}, not {question.type!r}")
    if isinstance(answer, WireNoul):
        return NoulAnswer(answer.noul)
    if answer.probabilities is None:
        raise InvalidAnswerError("it has no probabilities, which a policy requires. Use a model that returns them")
    if isinstance(answer, WireChoice):
        confidence = _resolve_confidence(answer, tuple(answer.probabilities.values()))
        return ChoiceAnswer(answer.choice, frozendict(answer.probabilities), confidence)
    legend = _build_legend(question)
    if answer.probabilities.keys() != legend.keys():
        raise InvalidAnswerError(f"its probabilities are not keyed by the levels 0 to {len(legend) - 1}")
    # Gateways may omit the legend, which is redundant.
    if answer.legend not in (None, legend):
        raise InvalidAnswerError(f"its legend differs from the {len(legend)} levels in the request")
    probabilities = tuple(answer.probabilities[level] for level in legend)
    return ScoreAnswer(answer.score, probabilities, _resolve_confidence(answer, probabilities))


def _build_legend(question: Question) -> dict[str, str]:
    assert isinstance(question, ScoreQuestion)
    return {str(level): text for level, text in enumerate(question.criteria)}


def _resolve_confidence(answer: WireChoice | WireScore, probabilities: Sequence[float]) -> float:
    compute_confidence = compute_choice_confidence if isinstance(answer, WireChoice) else compute_score_confidence
    try:
        return compute_confidence(probabilities) if answer.confidence is None else answer.confidence
    except ArithmeticError:
        return math.nan  # `check_answers` reports the invalid probabilities.
