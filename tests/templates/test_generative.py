import asyncio
import json

import pytest
from pydantic_ai.messages import ModelResponse, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel

import adjudge
from adjudge import InteractiveSession, ModelError, TemplateError
from tests.templates.sample_rules import DUPLICATE_TEMPLATE, Triage, review_ticket, review_ticket_async

DUPLICATE_TICKET = "The same invoice was charged twice."


@pytest.fixture(autouse=True)
def _open_event_loop():
    """Pydantic AI's `run_sync` uses the thread's event loop, and never closes one that it creates."""
    with asyncio.Runner():
        yield


def create_generative_model(calls, **outputs):
    def build_response(messages, info):
        calls.append((messages[0], info.output_tools[0].parameters_json_schema))
        return ModelResponse([ToolCallPart(info.output_tools[0].name, outputs)])

    return FunctionModel(build_response)


def test_generative_output_has_no_evidence():
    model = TestModel(custom_output_args={"duplicate": True, "summary": "Twice."})
    with InteractiveSession(model=model) as session, adjudge.capture_decisions() as capture:
        session.bind(ticket=DUPLICATE_TICKET)
        session.execute(f"{DUPLICATE_TEMPLATE} In short: [summary]")

        assert (session.value("duplicate"), session.value("summary")) == (True, "Twice.")
        assert (session.decision_info("duplicate"), capture.decisions) == (None, ())


def test_generative_query_runs_sync_async_and_inside_loop():
    decorator = adjudge.query(model=create_generative_model([], duplicate=True), adapter="pydantic")

    async def main():
        return decorator(review_ticket)(DUPLICATE_TICKET), await decorator(review_ticket_async)(DUPLICATE_TICKET)

    assert (decorator(review_ticket)(DUPLICATE_TICKET), *asyncio.run(main())) == (True, True, True)


def test_generative_model_name_requires_no_input(define_query):
    assert type(define_query(">> Pick [model_config: int].\n= `model_config`", model="test")("T")) is int


def test_generative_request_has_inputs_and_descriptions(define_query):
    calls = []
    model = create_generative_model(calls, triage={"late": True, "mood": "calm"})
    query = define_query(
        ">> Sort <ticket>: [triage: Triage]\n= `triage`", module_globals={"Triage": Triage}, model=model
    )

    assert query(DUPLICATE_TICKET) == Triage(True, "calm")
    ((request, schema),) = calls
    assert json.loads(request.parts[-1].content) == {"ticket": DUPLICATE_TICKET}
    assert request.instructions.endswith("Sort the ticket: [triage]")
    assert "The parcel missed its date." in json.dumps(schema)


@pytest.mark.parametrize("claim", [True, False])
def test_generative_model_answers_claim(define_query, claim):
    query = define_query("> if: <ticket> is odd\n  = `True`\n= `False`", model=create_generative_model([], claim=claim))

    assert query("T") is claim


@pytest.mark.parametrize(
    "declared_type", ["Probability", "Truth", "Judgment[bool]", "list[Probability]", "Truth | None"]
)
def test_generative_model_rejects_probability_types(define_query, declared_type):
    calls = []
    with pytest.raises(TemplateError, match="requires a probability"):
        define_query(
            f"{DUPLICATE_TEMPLATE}\n>> <ticket> is [x: {declared_type}].", model=create_generative_model(calls)
        )("T")

    assert calls == []


def test_generative_model_rejects_threshold(define_query):
    with pytest.raises(TemplateError, match="threshold="):
        define_query(DUPLICATE_TEMPLATE, model=TestModel(), threshold=0.5)


def test_invalid_generated_answer_raises_model_error():
    decorator = adjudge.query(model=create_generative_model([], duplicate="perhaps"))

    with pytest.raises(ModelError):
        decorator(review_ticket)(DUPLICATE_TICKET)
    with pytest.raises(ModelError):
        asyncio.run(decorator(review_ticket_async)(DUPLICATE_TICKET))
