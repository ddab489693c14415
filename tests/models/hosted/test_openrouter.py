from unittest.mock import Mock

import httpx
import openrouter
import pytest
from frozendict import frozendict
from openrouter.sdkconfiguration import SERVERS

from adjudge.core.errors import ModelError, ModelUnavailable, RequestTooLarge
from adjudge.core.questions import Usage
from adjudge.models.base import Request
from adjudge.models.hosted import OpenRouter
from adjudge.models.hosted.rate_limit import Throttle
from harness.fake_server import ScriptedResponse, build_wire_answer
from tests.models.hosted.sample_requests import (
    FAST_RETRY_POLICY,
    MIXED_REQUEST,
    NOUL_REQUEST,
    SUBJECT,
    TEAM_QUESTION,
    URGENCY_QUESTION,
    get_model_error,
    get_reply,
)

MODEL_NAME = "~typesafe/jev-latest"
WIRE_QUESTIONS = {
    "refund": {
        "type": "noul",
        "instructions": "The customer wants money back.",
        "criteria": {"true": "They dispute a charge."},
    },
    "team": {
        "type": "choice",
        "instructions": "Which team?",
        "criteria": {"Billing": "Payments.", "Bugs": None, "Sales": None},
    },
    "urgency": {"type": "score", "instructions": "How urgent?", "criteria": ["Low", "Medium", "High"]},
}


@pytest.fixture
def model():
    hosted_model = OpenRouter(MODEL_NAME, timeout=20, retry=FAST_RETRY_POLICY)
    yield hosted_model
    hosted_model.close()


@pytest.fixture
def sdk_client(server):
    with httpx.Client(trust_env=False) as http_client:
        yield openrouter.OpenRouter(server_url=server.get_environment()["OPENROUTER_BASE_URL"], client=http_client)


def build_partial_answer(question, *omitted_fields):
    return {name: value for name, value in build_wire_answer(question.to_wire()).items() if name not in omitted_fields}


def test_request_matches_sdk(server, model, sdk_client):
    get_reply(model, Request(frozendict(body=SUBJECT, tags=("é", 1)), MIXED_REQUEST.questions))
    sdk_client.system_one.create(model=MODEL_NAME, state={"body": SUBJECT, "tags": ["é", 1]}, questions=WIRE_QUESTIONS)

    actual, expected = server.requests
    assert (actual.path, actual.body) == (expected.path, expected.body)
    assert actual.headers["authorization"] == expected.headers["authorization"]


def test_default_base_url_matches_sdk(monkeypatch):
    monkeypatch.delenv("OPENROUTER_BASE_URL")

    assert f"{OpenRouter(MODEL_NAME).endpoint}/v1" == SERVERS["production"]


def test_reply_matches_sdk(server, model, sdk_client):
    server.answers = {"refund": 0.93, "team": "Bugs", "urgency": 2}
    server.responder = lambda request: ScriptedResponse(body={**server.build_response_body(request), "id": "gen-7"})

    reply = get_reply(model, MIXED_REQUEST)
    sdk_response = sdk_client.system_one.create(model=MODEL_NAME, state=SUBJECT, questions=WIRE_QUESTIONS)

    assert reply.answers["refund"].probability == sdk_response.answers["refund"].noul == 0.93
    assert reply.answers["team"].probabilities == sdk_response.answers["team"].probabilities
    assert reply.answers["urgency"].score == sdk_response.answers["urgency"].score
    assert reply.usage == Usage(sdk_response.usage.input_tokens, sdk_response.usage.output_tokens)
    assert (reply.model, reply.request_id, reply.cost) == (sdk_response.model, "gen-7", sdk_response.usage.cost)


def test_sdk_parses_fake_partial_answers(server, sdk_client):
    server.answers = {
        "refund": {"type": "refusal"},
        "team": build_partial_answer(TEAM_QUESTION, "probabilities", "confidence"),
        "urgency": build_partial_answer(URGENCY_QUESTION, "legend", "confidence"),
    }

    answers = sdk_client.system_one.create(model=MODEL_NAME, state=SUBJECT, questions=WIRE_QUESTIONS).answers

    assert [answer.type for answer in answers.values()] == ["refusal", "choice", "score"]


def test_missing_confidence_is_computed(server, model):
    server.answers = {
        "team": build_partial_answer(TEAM_QUESTION, "confidence"),
        "urgency": build_partial_answer(URGENCY_QUESTION, "confidence", "legend"),
    }

    answers = get_reply(model, MIXED_REQUEST).answers

    assert (answers["team"].confidence, answers["urgency"].confidence) == pytest.approx((0.85, 0.775))


@pytest.mark.parametrize("probabilities", [{}, {"Billing": "1", "Bugs": 0, "Sales": None}])
def test_invalid_probabilities_are_reported(server, model, probabilities):
    server.answers = {"team": {"type": "choice", "choice": "Billing", "probabilities": probabilities}}

    assert "probabilit" in str(get_model_error(model, MIXED_REQUEST))


@pytest.mark.parametrize(("question_id", "question"), [("team", TEAM_QUESTION), ("urgency", URGENCY_QUESTION)])
def test_missing_probabilities_are_rejected(server, model, question_id, question):
    server.answers = {question_id: build_partial_answer(question, "probabilities")}

    assert f"{question_id!r} is invalid: it has no probabilities" in str(get_model_error(model, MIXED_REQUEST))


@pytest.mark.parametrize(
    ("usage", "expected_cost"),
    [
        ({"cost": 0.5}, 0.5),
        ({"cost": 0}, 0),
        ({"cost": 0.1, "is_byok": True, "cost_details": {"upstream_inference_cost": 2}}, 2.1),
        ({"cost": 0.1, "is_byok": True}, None),
        ({}, 0.000042),
        ({"cost": -1}, 0.000042),
    ],
)
def test_cost_prefers_reported_charge(server, model, usage, expected_cost):
    body = {"model": "typesafe/jev-1.13-20260917", "answers": {"refund": {"type": "noul", "noul": 1}}}
    server.enqueue_responses(
        ScriptedResponse(body={**body, "usage": {"input_tokens": 1000, "output_tokens": 5, **usage}})
    )

    assert get_reply(model).cost == pytest.approx(expected_cost)


@pytest.mark.parametrize(
    ("name", "price"),
    [(MODEL_NAME, 0.042e-6), ("jev-1.13", 0.042e-6), ("google/gemini-decision-2", 0.1e-6), ("new/model", None)],
)
def test_estimate_uses_list_price(name, price):
    estimate = OpenRouter(name).estimate(NOUL_REQUEST)

    assert estimate.cost == pytest.approx(price and price * estimate.tokens)


@pytest.mark.parametrize(
    ("status", "message", "expected_type", "attempt_count"),
    [
        (402, "Insufficient credits", ModelUnavailable, 1),
        (400, "new/model is not a valid model ID", ModelUnavailable, 1),
        (403, "This key is disabled", ModelUnavailable, 1),
        (403, "Your chosen model requires moderation and your input was flagged", ModelError, 1),
        (403, "Request blocked: prompt injection patterns detected", ModelError, 1),
        (413, "Request payload too large", RequestTooLarge, 1),
        (524, "Request timed out", ModelError, 5),
    ],
)
def test_error_is_classified(server, model, status, message, expected_type, attempt_count):
    server.responder = lambda _: ScriptedResponse(status, {"error": {"code": status, "message": message}})

    error = get_model_error(model)

    assert type(error) is expected_type
    assert message in str(error)
    assert len(server.requests) == attempt_count


def build_limit_response(status, message, limit_source, headers=frozendict()):
    error = {"code": status, "message": message, "metadata": {"limit_source": limit_source}}
    return ScriptedResponse(status, {"error": error}, headers)


def test_in_flight_budget_is_retried_at_lower_rate(server, model):
    model.throttle = throttle = Mock(wraps=Throttle())
    server.enqueue_responses(
        build_limit_response(402, "Retry later", "openrouter_in_flight_budget", {"retry-after": "1"})
    )

    assert get_reply(model).answers["refund"].probability == 0.95

    first_request, second_request = server.requests
    assert second_request.time - first_request.time >= 1
    throttle.record_rejection.assert_called_once()


@pytest.mark.parametrize(
    ("status", "message", "limit_source", "hint"),
    [
        (403, "Budget limit exceeded", None, "spend limit"),
        (403, "No", "openrouter_guardrail_budget", "spend limit"),
        (403, "No", "openrouter_workspace_budget", "spend limit"),
        (402, "No", "openrouter_key_limit", "spend limit"),
        (402, "No", "openrouter_credits", "no credit"),
    ],
)
def test_exhausted_budget_stops_run(server, model, status, message, limit_source, hint):
    server.enqueue_responses(build_limit_response(status, message, limit_source))

    error = get_model_error(model)

    assert type(error) is ModelUnavailable
    assert hint in str(error)
    assert "API_KEY" not in str(error)
    assert len(server.requests) == 1
