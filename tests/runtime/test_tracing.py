"""Spans as the real OpenTelemetry SDK exports them."""

import asyncio
import json
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as gen_ai
from opentelemetry.semconv.attributes import error_attributes, server_attributes

from adjudge import Judge, ModelError, SystemOne, Truth, choose_from, means
from adjudge.testing import ScriptedModel
from harness.fake_server import FakeServer, ScriptedResponse
from tests.runtime.test_run_refusals import RefusingModel

CAPTURE_CONTENT_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
spam_rule = means("It is spam.").named("spam")


@pytest.fixture
def exporter(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    # set_tracer_provider works once in a process, and would trace every later test.
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    monkeypatch.delenv(CAPTURE_CONTENT_VARIABLE, raising=False)
    return exporter


def get_spans(exporter, prefix):
    return [span for span in exporter.get_finished_spans() if span.name.startswith(prefix)]


def get_evaluation_spans(exporter):
    return get_spans(exporter, "adjudge evaluate")


def get_request_spans(exporter):
    return get_spans(exporter, "decide ")


def get_result_events(span):
    return [dict(event.attributes) for event in span.events if event.name == "gen_ai.evaluation.result"]


def start_caller_span(name):
    return trace.get_tracer("app").start_as_current_span(name)


def test_hosted_request_follows_conventions(exporter):
    with FakeServer() as server, Judge(SystemOne(server.url, "jev-latest")) as judge:
        judgment = judge.given("Buy now.").when(spam_rule).run()

    [evaluation_span], [request_span], [record] = (
        get_evaluation_spans(exporter),
        get_request_spans(exporter),
        judgment.evidence.requests,
    )
    assert (request_span.name, request_span.kind) == ("decide jev-latest", trace.SpanKind.CLIENT)
    assert dict(request_span.attributes) == {
        gen_ai.GEN_AI_OPERATION_NAME: "decide",
        gen_ai.GEN_AI_PROVIDER_NAME: "systemone",
        gen_ai.GEN_AI_REQUEST_MODEL: "jev-latest",
        gen_ai.GEN_AI_RESPONSE_MODEL: "jev-1.14.0",
        gen_ai.GEN_AI_RESPONSE_ID: record.request_id,
        gen_ai.GEN_AI_USAGE_INPUT_TOKENS: 300,
        gen_ai.GEN_AI_USAGE_OUTPUT_TOKENS: 20,
        server_attributes.SERVER_ADDRESS: "127.0.0.1",
        server_attributes.SERVER_PORT: urlsplit(server.url).port,
        "adjudge.cost": record.cost,
        "adjudge.escalated": False,
    }
    assert evaluation_span.attributes["adjudge.decision.id"] == judgment.decision_id
    assert evaluation_span.start_time <= request_span.start_time < request_span.end_time <= evaluation_span.end_time
    assert get_result_events(evaluation_span) == [
        {
            gen_ai.GEN_AI_EVALUATION_NAME: "spam",
            gen_ai.GEN_AI_EVALUATION_SCORE_LABEL: "true",
            gen_ai.GEN_AI_EVALUATION_SCORE_VALUE: 0.95,
        }
    ]


def test_spans_are_children_of_caller_span(exporter):
    judge = Judge(ScriptedModel({"spam": 0.95}))

    @judge.query
    def classify_text(text: str) -> Truth:
        """kedi
        >> It is [spam: Truth] that <text> is spam.
        = `spam`
        """

    async def await_in_span(name, expression):
        with start_caller_span(name):
            await expression

    async def await_expressions_concurrently():
        single_expression, batch_expression = judge.given("a").when(spam_rule), judge.each(["b", "c"]).where(spam_rule)
        await asyncio.gather(await_in_span("async", single_expression), await_in_span("async batch", batch_expression))

    with start_caller_span("sync"):
        judge.given("a").when(spam_rule).run()
    with start_caller_span("template"):
        classify_text("a")
    with start_caller_span("stream"):
        for _ in judge.each(["a", "b", "c"]).ask(spam=spam_rule).stream():
            assert trace.get_current_span().name == "stream"
    asyncio.run(await_expressions_concurrently())

    names_by_span_id = {span.context.span_id: span.name for span in exporter.get_finished_spans()}
    caller_names = sorted(names_by_span_id[span.parent.span_id] for span in get_evaluation_spans(exporter))
    assert caller_names == ["async", *["async batch"] * 2, *["stream"] * 3, "sync", "template"]
    assert sorted(span.parent.span_id for span in get_request_spans(exporter)) == sorted(
        span.context.span_id for span in get_evaluation_spans(exporter)
    )
    assert {span.kind for span in get_request_spans(exporter)} == {trace.SpanKind.INTERNAL}


def test_cache_hit_and_predicate_have_no_request_span(exporter):
    subject = Judge(ScriptedModel({"spam": 0.95}), cache=True).given("a")

    for rule in (spam_rule, spam_rule, spam_rule & (lambda _: False)):
        subject.when(rule).run()

    assert len(get_request_spans(exporter)) == 1
    assert [span.attributes["adjudge.cached_requests"] for span in get_evaluation_spans(exporter)] == [0, 1, 0]
    assert gen_ai.GEN_AI_EVALUATION_SCORE_VALUE not in get_result_events(get_evaluation_spans(exporter)[2])[0]


def test_escalated_request_is_marked(exporter):
    primary_model, escalation_model = (
        ScriptedModel({"spam": 0.5}, name="small"),
        ScriptedModel({"spam": 0.01}, name="large"),
    )

    Judge(primary_model, escalate_to=escalation_model).given("a").when(spam_rule).run()

    stages = [(span.name, span.attributes["adjudge.escalated"]) for span in get_request_spans(exporter)]
    assert stages == [("decide small", False), ("decide large", True)]
    assert get_result_events(get_evaluation_spans(exporter)[0])[0][gen_ai.GEN_AI_EVALUATION_SCORE_LABEL] == "false"


def test_failure_marks_only_failed_subject_spans(exporter):
    judge = Judge(ScriptedModel({"spam": lambda state: ModelError("Request failed.") if state == "invalid" else 0.95}))

    list(judge.each(["valid", "invalid"]).ask(spam=spam_rule).stream())
    with pytest.raises(ZeroDivisionError):
        judge.given("a").when(spam_rule & (lambda _: 1 / 0)).run()

    def get_error_statuses(spans):
        return sorted((span.attributes.get(error_attributes.ERROR_TYPE, ""), span.status.is_ok) for span in spans)

    assert get_error_statuses(get_request_spans(exporter)) == [("", True), ("ModelError", False)]
    assert get_error_statuses(get_evaluation_spans(exporter)) == [
        ("", True),
        ("ModelError", False),
        ("ZeroDivisionError", False),
    ]


def test_refused_request_span_has_tokens(exporter):
    (outcome,) = Judge(RefusingModel()).each(["a"]).ask(yes="Yes.", threat="Threat.").stream()

    (request_span,), (evaluation_span,) = get_request_spans(exporter), get_evaluation_spans(exporter)
    assert request_span.attributes["gen_ai.usage.input_tokens"] == 100
    assert request_span.attributes["adjudge.refused_questions"] == 1
    assert [result["gen_ai.evaluation.name"] for result in get_result_events(evaluation_span)] == ["yes"]
    assert evaluation_span.attributes["error.type"] == "QuestionRefused"
    assert evaluation_span.attributes["adjudge.decision.id"] == outcome.answered.decision_id
    assert evaluation_span.attributes["adjudge.failed_decision.id"] == outcome.decision_id


def test_cancellation_ends_spans_without_error(exporter):
    async def cancel_request(judge, server):
        task = asyncio.ensure_future(judge.given("a").when(spam_rule))
        await asyncio.to_thread(server.wait_for_requests, 1)
        task.cancel()
        await asyncio.wait([task])

    with FakeServer() as server, Judge(SystemOne(server.url)) as judge:
        server.enqueue_responses(ScriptedResponse(stall="headers"))
        asyncio.run(cancel_request(judge, server))

    statuses = [(span.attributes["adjudge.cancelled"], span.status.is_ok) for span in get_spans(exporter, "")]
    assert statuses == [(True, True)] * 2


def judge_private_subject(tmp_path):
    script = {"who": "private option", "spam": lambda state: ModelError(f"Cannot read {state}")}
    with Judge(ScriptedModel(script), ledger=tmp_path / "ledger.db") as judge:
        subject = judge.given("private text").identified_by(lambda _: "private id", owner=lambda _: "private")
        subject.choose(choose_from(["private option", "other"], by="Whose is it?").named("who")).run()
        with pytest.raises(ModelError, match="private text"):
            subject.when(spam_rule).run()


def test_content_is_omitted_by_default(exporter, tmp_path):
    judge_private_subject(tmp_path)

    span_documents = [span.to_json() for span in exporter.get_finished_spans()]
    assert len(span_documents) == 4
    assert "private" not in "".join(span_documents)
    assert get_result_events(get_evaluation_spans(exporter)[0])[0][gen_ai.GEN_AI_EVALUATION_SCORE_LABEL] == "decided"


def test_content_is_exported_when_enabled(exporter, tmp_path, monkeypatch):
    monkeypatch.setenv(CAPTURE_CONTENT_VARIABLE, "SPAN_ONLY")

    judge_private_subject(tmp_path)

    messages = json.loads(get_request_spans(exporter)[0].attributes[gen_ai.GEN_AI_INPUT_MESSAGES])
    assert messages == [{"role": "user", "parts": [{"type": "text", "content": "private text"}]}]
    assert (
        get_result_events(get_evaluation_spans(exporter)[0])[0][gen_ai.GEN_AI_EVALUATION_SCORE_LABEL]
        == "private option"
    )
    assert "private id" not in "".join(span.to_json() for span in exporter.get_finished_spans())


def test_opentelemetry_is_not_imported_without_tracing():
    program = (
        "import sys, adjudge, adjudge.testing\n"
        "judge = adjudge.Judge(adjudge.testing.ScriptedModel({'It is spam.': True}))\n"
        "print(judge.given('a').when('It is spam.').run().value, *sys.modules)"
    )

    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout

    assert output.startswith("True ")
    assert "opentelemetry" not in output
    assert "adjudge.runtime.tracing" not in output
