"""OpenTelemetry spans in the GenAI conventions: one per evaluation, with one child per request.

No span contains a subject's id or owner, or an error message, which may quote the subject. The state and the chosen
option, which may be a name from the user's data, are exported only if `_CAPTURE_CONTENT_VARIABLE` enables them.
"""

import json
import os
import time
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import trace

from adjudge.core.evidence import RequestRecord
from adjudge.core.questions import NoulAnswer
from adjudge.core.state import SerializedState, format_state
from adjudge.models.base import BaseModel
from adjudge.rules.evaluation import EvaluationNode, find_refused_ids, to_verdict
from adjudge.rules.judgments import Outcome
from adjudge.runtime.dispatch import Questions, Resolution, ResolveFunction
from adjudge.runtime.scheduling import Steps

_OPERATION_NAME = "decide"
_CAPTURE_CONTENT_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_CAPTURE_CONTENT_VALUES = ("true", "span_only", "span_and_event")
_DEFAULT_PORTS = {"http": 80, "https": 443}


def has_provider() -> bool:
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider)


class RunTracer:
    """The spans of one run. None becomes the current span, because evaluations interleave in one thread."""

    def __init__(self) -> None:
        self._tracer = trace.get_tracer("adjudge")
        self._evaluation_spans: dict[str, trace.Span] = {}
        capture_setting = os.environ.get(_CAPTURE_CONTENT_VARIABLE, "").strip().lower()
        self._should_capture_content = capture_setting in _CAPTURE_CONTENT_VALUES

    def trace_evaluation[S](self, decision_id: str, steps: Steps[Outcome[S]]) -> Steps[Outcome[S]]:
        """Run `steps` within an evaluation span."""
        span = self._tracer.start_span("adjudge evaluate", attributes={"adjudge.decision.id": decision_id})
        self._evaluation_spans[decision_id] = span
        try:
            outcome = yield from steps
        except BaseException as error:
            _record_error(span, error)
            raise
        else:
            self._record_outcome(span, outcome)
            return outcome
        finally:
            self._evaluation_spans.pop(decision_id).end()

    def trace_requests(
        self, resolve_answers: ResolveFunction, model: BaseModel, *, is_escalation: bool
    ) -> ResolveFunction:
        """Wrap `resolve_answers` to emit request spans. They are created afterwards, when cache misses are known."""
        span_name = f"{_OPERATION_NAME} {model.name}"
        model_attributes = _build_model_attributes(model) | {"adjudge.escalated": is_escalation}
        kind = trace.SpanKind.CLIENT if "server.address" in model_attributes else trace.SpanKind.INTERNAL

        def resolve_with_spans(state: SerializedState, questions: Questions, decision_id: str) -> Steps[Resolution]:
            parent = trace.set_span_in_context(self._evaluation_spans[decision_id])
            start_span = partial(self._tracer.start_span, span_name, parent, kind, start_time=time.time_ns())
            attributes = model_attributes | self._build_content_attributes(state)
            try:
                resolution = yield from resolve_answers(state, questions, decision_id)
            except BaseException as error:
                _record_error(start_span(attributes), error).end()
                raise
            if resolution.error is not None:
                _record_error(start_span(attributes), resolution.error).end()
            # The replies that preceded a failure were billed too.
            for record in resolution.records:
                if not record.cached:
                    start_span(attributes | _build_reply_attributes(record)).end()
            return resolution

        return resolve_with_spans

    def _build_content_attributes(self, state: SerializedState) -> dict[str, Any]:
        if not self._should_capture_content:
            return {}
        message = {"role": "user", "parts": [{"type": "text", "content": format_state(state.state)}]}
        return {"gen_ai.input.messages": json.dumps([message], ensure_ascii=False)}

    def _record_outcome[S](self, span: trace.Span, outcome: Outcome[S]) -> None:
        if outcome.error is not None:
            _record_error(span, outcome.error)
        if (judgments := outcome.answered) is not None and span.is_recording():
            if outcome.error is not None:
                span.set_attribute("adjudge.failed_decision.id", outcome.decision_id)
            span.set_attribute("adjudge.cached_requests", sum(request.cached for request in outcome.requests))
            for key, evaluation in judgments.evaluations.items():
                span.add_event("gen_ai.evaluation.result", self._build_result_attributes(key, evaluation))

    def _build_result_attributes(self, key: str, evaluation: EvaluationNode) -> dict[str, Any]:
        verdict, answer = to_verdict(evaluation), evaluation.answer
        should_include_verdict = self._should_capture_content or isinstance(evaluation.verdict, bool)
        score = answer.probability if isinstance(answer, NoulAnswer) else evaluation.confidence
        attributes = {
            "gen_ai.evaluation.name": key,
            "gen_ai.evaluation.score.label": str(verdict) if should_include_verdict else verdict.status,
            "gen_ai.evaluation.score.value": score,
        }
        return _drop_null_attributes(attributes)


def _build_model_attributes(model: BaseModel) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        "gen_ai.operation.name": _OPERATION_NAME,
        "gen_ai.provider.name": model.provider,
        "gen_ai.request.model": model.name,
    }
    if model.endpoint.startswith(("http://", "https://")):
        endpoint_url = urlsplit(model.endpoint)
        attributes["server.address"] = endpoint_url.hostname
        attributes["server.port"] = endpoint_url.port or _DEFAULT_PORTS[endpoint_url.scheme]
    return attributes


def _build_reply_attributes(record: RequestRecord) -> dict[str, Any]:
    attributes = {
        "gen_ai.response.model": record.model,
        "gen_ai.response.id": record.request_id,
        "gen_ai.usage.input_tokens": record.usage.input_tokens,
        "gen_ai.usage.output_tokens": record.usage.output_tokens,
        "adjudge.cost": record.cost,
        "adjudge.refused_questions": len(find_refused_ids(record)) or None,
    }
    return _drop_null_attributes(attributes)


def _drop_null_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}


def _record_error(span: trace.Span, error: BaseException) -> trace.Span:
    if isinstance(error, Exception):
        span.set_attribute("error.type", type(error).__name__)
        span.set_status(trace.StatusCode.ERROR)
    else:  # The caller stopped waiting, which is not a failure.
        span.set_attribute("adjudge.cancelled", True)
    return span
