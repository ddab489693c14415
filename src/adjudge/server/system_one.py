"""The System One API of `adjudge serve`. The engine batches, caches and records.

Questions are converted with the library's rule builders, so a served question is identical to one written in
Python: it shares cached answers with it, and a learned model recognizes it.
"""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from compression import zstd
from datetime import UTC, datetime
from typing import Any, cast

from pydantic import ValidationError
from pydantic_core import from_json
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from adjudge.core.errors import (
    AdjudgeError,
    BudgetReached,
    InputError,
    ModelUnavailable,
    RequestTooLarge,
    RuleError,
    StorageError,
)
from adjudge.core.formatting import escape_text
from adjudge.core.policy import Policy
from adjudge.core.questions import Answer, QuestionSpec
from adjudge.core.state import format_state, serialize_subject
from adjudge.models.base import Request as ModelRequest
from adjudge.models.hosted.system_one import SystemOneFormat, WireQuestion, WireRequest, encode_answer
from adjudge.models.learned import LearnedModel
from adjudge.models.local import LocalModel
from adjudge.rules.builders import Rule, choose_from, means, scale
from adjudge.rules.explanation import format_model_name
from adjudge.rules.judgments import Judgments
from adjudge.rules.ruleset import make_unique_name
from adjudge.runtime.engine import Engine
from adjudge.runtime.scheduling import run_async
from adjudge.runtime.task import Task
from adjudge.server.http import HEALTH_PATH, AccessMiddleware, ApiAccessControl, ApiError

_MAX_BODY_BYTES = 2 * 2**20
_BODY_TIMEOUT_SECONDS = 30
_MAX_VALIDATION_ERRORS = 10
# The limit on state size times statement count, for one request to the embedded model.
_MAX_EMBEDDED_TOKENS = 500_000
# Parsing a larger body would block the event loop. For a smaller one, a thread switch costs more.
_MAX_INLINE_BYTES = 16 * 1024

_logger = logging.getLogger("adjudge.serve")


def create_system_one_app(
    engine: Engine, policy: Policy, access_control: ApiAccessControl, max_pending: int
) -> ASGIApp:
    """Create the application. A request that would exceed `max_pending` concurrent requests gets status 429."""
    service = _SystemOneService(engine, policy, max_pending)
    routes = [
        Route(SystemOneFormat.path, service.answer_request, methods=["POST"]),
        Route("/v1/models", service.list_models),
        Route(HEALTH_PATH, service.get_health),
    ]
    error_types = (ApiError, _InvalidBodyError, AdjudgeError, HTTPException, ClientDisconnect)
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys(error_types, _handle_error))
    # A redirect's URL is built from `Host`, which is not validated on a non-loopback address.
    app.router.redirect_slashes = False
    return AccessMiddleware(app, access_control)


class _SystemOneService:
    """The route handlers. Only the event loop's thread changes `_pending_count`, so it requires no lock."""

    def __init__(self, engine: Engine, policy: Policy, max_pending: int) -> None:
        self._engine, self._policy = engine, policy
        self._max_pending, self._pending_count = max_pending, 0
        self._start_time = datetime.now(UTC).isoformat(timespec="seconds")

    async def get_health(self, request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def list_models(self, request: Request) -> Response:
        description = f"Answered by {', then '.join(model.full_name for model in self._engine.models)}."
        entry = {"name": self._engine.model.full_name, "description": description, "release_date": self._start_time}
        return JSONResponse({"models": [entry]})

    async def answer_request(self, request: Request) -> Response:
        if self._pending_count >= self._max_pending:
            message = f"Too many pending requests (max_pending={self._max_pending}). Retry after 1 second."
            raise ApiError(429, "rate_limit_error", message, {"Retry-After": "1"})
        self._pending_count += 1
        try:
            body = await _read_body(request)
            if len(body) > _MAX_INLINE_BYTES:
                state, task, rule_keys = await asyncio.to_thread(self._parse_request, body)
            else:
                state, task, rule_keys = self._parse_request(body)
            judgments = await self._judge_until_disconnect(task, state, request)
        except asyncio.CancelledError:  # uvicorn cancels handlers only when the shutdown timeout expires.
            message = "The server shut down before it could answer. Send the request again."
            raise ApiError(503, "unavailable_error", message) from None
        finally:
            self._pending_count -= 1
        headers = {"x-typesafe-request-id": judgments.decision_id}
        return JSONResponse(_build_response_body(judgments, rule_keys), headers=headers)

    def _parse_request(self, body: bytes) -> tuple[object, Task, Mapping[str, str]]:
        # The mapping contains the key of the task's rule for each question id.
        request = _validate_body(body)
        rules, rule_keys = {}, {}
        for question_id, question in request.questions.items():
            # A question id may be blank, and a rule key may not.
            key = question_id if question_id.strip() else make_unique_name(repr(question_id), request.questions)
            try:
                rule_keys[question_id], rules[key] = key, _build_rule(question)
            except RuleError as error:
                raise _build_body_error(str(error), "questions", question_id) from None
        task = self._engine.create_task(rules, self._policy, is_captured=False)
        for model in self._engine.models:
            if isinstance(model, LocalModel | LearnedModel):
                model_request = ModelRequest(serialize_subject(request.state).state, task.rules.questions)
                if (token_count := model.estimate(model_request).tokens) > _MAX_EMBEDDED_TOKENS:
                    raise RequestTooLarge(
                        f"State size times question count is about {token_count:,} tokens; the limit for the embedded "
                        f"model is {_MAX_EMBEDDED_TOKENS:,}. Send a shorter state, or fewer questions in each request."
                    )
        return request.state, task, rule_keys

    async def _judge_until_disconnect(self, task: Task, state: object, request: Request) -> Judgments:
        # A client retries after a timeout, so a closed connection's request must be removed from the queue.
        judgment_task = asyncio.create_task(run_async(self._engine.judge_subject(task, state)))
        # The body has been read, so the only remaining message is `http.disconnect`.
        disconnect_task = asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([judgment_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
            if not judgment_task.done():
                raise ClientDisconnect
            return judgment_task.result()
        finally:
            judgment_task.cancel()
            disconnect_task.cancel()


async def _read_body(request: Request) -> bytes:
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "zstd"):
        message = f"Content-Encoding must be identity or zstd; got {encoding!r}."
        raise ApiError(415, "api_usage_error", message, {"Accept-Encoding": "zstd"})
    _check_body_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        # Without a timeout, a stalled client would count against `max_pending` and delay shutdown indefinitely.
        async with asyncio.timeout(_BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                body += chunk
                _check_body_size(len(body))
    except TimeoutError:
        raise ApiError(408, "timeout_error", f"The body did not arrive within {_BODY_TIMEOUT_SECONDS} s.") from None
    return _decompress_body(body) if encoding == "zstd" else bytes(body)


def _decompress_body(compressed_body: bytearray) -> bytes:
    decompressor = zstd.ZstdDecompressor()
    try:
        body = decompressor.decompress(compressed_body, max_length=_MAX_BODY_BYTES + 1)
    except zstd.ZstdError:
        raise _build_body_error("The body is not valid zstd.") from None
    _check_body_size(len(body))
    if not decompressor.eof or decompressor.unused_data:
        raise _build_body_error("The body must be exactly one complete zstd frame.")
    return body


def _check_body_size(byte_count: int) -> None:
    if byte_count > _MAX_BODY_BYTES:
        message = f"The request body has at least {byte_count:,} bytes; the limit is {_MAX_BODY_BYTES >> 20} MB."
        raise ApiError(413, "request_too_large", message)


def _validate_body(body: bytes) -> WireRequest:
    try:
        request = WireRequest.model_validate(from_json(body, allow_inf_nan=False))
    except ValidationError as error:
        details = error.errors(include_url=False, include_input=False)[:_MAX_VALIDATION_ERRORS]
        raise _InvalidBodyError(*((detail["loc"], detail["msg"], detail["type"]) for detail in details)) from None
    except ValueError as error:
        raise _build_body_error(f"The body is not JSON: {error}.") from None
    if request.assets:
        raise _build_body_error("This server reads text only. Send the request without images.", "assets")
    return request


def _build_rule(question: WireQuestion) -> Rule[Any]:
    instructions = _format_content(question.instructions)
    if question.type == "choice":
        options = {name: _format_content(description) for name, description in question.criteria.items()}
        return choose_from(options, by=instructions or "Which of these fits best?")
    if question.type == "score":
        return scale(instructions or "Which level fits best?", [format_state(level) for level in question.criteria])
    criteria = question.criteria or {}
    true_criteria, false_criteria = _format_content(criteria.get("true")), _format_content(criteria.get("false"))
    if (statement := instructions or true_criteria) is None:
        raise RuleError('A noul needs instructions, or criteria for "true".')
    condition = means(statement).including(true_criteria) if instructions and true_criteria else means(statement)
    return condition.excluding(false_criteria) if false_criteria else condition


def _format_content(content: object) -> str | None:
    """Return a string unchanged, an object or array as JSON, and `None` for an empty or blank value."""
    text = format_state(content) if content else ""
    return text if text.strip() else None


def _build_response_body(judgments: Judgments, rule_keys: Mapping[str, str]) -> dict[str, Any]:
    requests = judgments.evidence.requests
    # In a cascade, two models may have answered one question, so the answer's identity is part of the key.
    models_by_answer = {
        (request.questions[question_id].key, id(answer)): request.model or format_model_name(request)
        for request in requests
        for question_id, answer in request.answers.items()
    }
    answers, models_by_question_id = {}, {}
    for question_id, key in rule_keys.items():
        evaluation = judgments.evaluations[key]
        question, answer = cast(QuestionSpec, evaluation.spec).question, cast(Answer, evaluation.answer)
        answers[question_id] = encode_answer(question, answer, evaluation.confidence).model_dump()
        models_by_question_id[question_id] = models_by_answer[question.key, id(answer)]
    if len(model_names := set(models_by_question_id.values())) > 1:
        answers = {
            question_id: {**answers[question_id], "x_model": model_name}
            for question_id, model_name in models_by_question_id.items()
        }
    usage = {
        "input_tokens": sum(request.usage.input_tokens for request in requests),
        "output_tokens": sum(request.usage.output_tokens for request in requests),
    }
    return {"model": "+".join(sorted(model_names)), "answers": answers, "usage": usage}


class _InvalidBodyError(Exception):
    """An error with a 422 response, built from (location, message, type) tuples. It never repeats the input."""

    def __init__(self, *errors: tuple[Sequence[object], str, str]) -> None:
        details = [{"loc": ["body", *location], "msg": message, "type": code} for location, message, code in errors]
        self.response = JSONResponse({"detail": details}, 422)


def _build_body_error(message: str, *location: str) -> _InvalidBodyError:
    return _InvalidBodyError((location, message, "value_error"))


async def _handle_error(request: Request, error: Exception) -> Response:
    match error:
        case ApiError() | _InvalidBodyError():
            return error.response
        case InputError() | RuleError():
            return _build_body_error(str(error), "state" if isinstance(error, InputError) else "questions").response
        case RequestTooLarge():
            return ApiError(400, "max_tokens_exceeded", str(error)).response
        case BudgetReached():
            return ApiError(402, "budget_error", str(error)).response
        case ModelUnavailable() | StorageError():
            # Only the operator can fix these, so the details are logged instead of being sent to the client.
            _logger.error("%s", escape_text(str(error)))
            component = "The cache or the ledger" if isinstance(error, StorageError) else "The model"
            return ApiError(503, "unavailable_error", f"{component} is unavailable. See the server's log.").response
        case AdjudgeError():
            return ApiError(502, "model_error", str(error)).response
        case HTTPException():
            message = "The routes are POST /v1/systemone, GET /v1/models and GET /health."
            return ApiError(error.status_code, "api_usage_error", message, error.headers).response
    return Response(status_code=400)  # The client has disconnected.
