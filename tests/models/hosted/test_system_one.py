import pytest
from frozendict import frozendict
from jevcompat.mock import MockConfig, Running

from adjudge import Judge, Uncertain, choose_from
from adjudge.core.errors import ModelError, ModelUnavailable
from adjudge.core.questions import NoulAnswer, Usage
from adjudge.models.base import Request
from adjudge.models.hosted import SystemOne
from adjudge.models.hosted.system_one import WireRequest
from harness.fake_server import ScriptedResponse, build_wire_answer
from tests.models.hosted.sample_requests import (
    MIXED_REQUEST,
    REFUND_QUESTION,
    URGENCY_QUESTION,
    get_model_error,
    get_reply,
)

VALID_BODY = {
    "model": "jev-1.14.0",
    "usage": {"input_tokens": 360, "output_tokens": 7},
    "answers": {"refund": {"type": "noul", "noul": 0.93}},
}


def test_reply_has_answers_and_metadata(server, model):
    server.answers = {"refund": 0.93, "team": "Bugs", "urgency": 2}
    server.enqueue_responses(ScriptedResponse(headers={"x-typesafe-request-id": "req-1"}))

    reply = get_reply(model, MIXED_REQUEST)

    assert reply.answers["refund"] == NoulAnswer(0.93)
    assert reply.answers["team"].choice == "Bugs"
    assert reply.answers["urgency"].probabilities == (0.05, 0.05, 0.9)
    assert (reply.model, reply.usage, reply.request_id) == ("jev-1.14.0", Usage(300, 20), "req-1")
    assert reply.cost == pytest.approx(300 * 0.042e-6)


def test_request_preserves_key_order(server, model):
    state = frozendict(z="é" * 2000, a=(1, frozendict(b=None)))

    get_reply(model, Request(state, MIXED_REQUEST.questions))

    (request,) = server.requests
    assert (request.path, request.body["model"]) == ("/v1/systemone", "jev-latest")
    assert list(request.state.items()) == [("z", "é" * 2000), ("a", [1, {"b": None}])]
    assert list(request.questions["team"]["criteria"].items())[:2] == [("Billing", "Payments."), ("Bugs", None)]
    assert request.questions["refund"]["criteria"] == {"true": "They dispute a charge."}
    assert "content-encoding" not in request.headers


def test_request_matches_server_model(server, model):
    get_reply(model, MIXED_REQUEST)

    body = server.requests[0].body
    assert WireRequest.model_validate(body).model_dump(exclude_unset=True) == body


def test_rounded_probabilities_are_unchanged(server, model):
    probabilities = {"Billing": 0.33, "Bugs": 0.33, "Sales": 0.33}
    server.answers = {"team": {"type": "choice", "choice": "Bugs", "probabilities": probabilities, "confidence": 0.4}}

    answer = get_reply(model, MIXED_REQUEST).answers["team"]

    assert (answer.choice, answer.probabilities, answer.confidence) == ("Bugs", probabilities, 0.4)


def test_score_probabilities_are_ordered_by_level(server, model):
    probabilities = {"2": 0.8, "0": 0.0, "1": 0.2}
    server.answers = {"urgency": {"type": "score", "score": 1.8, "probabilities": probabilities, "confidence": 0.7}}

    assert get_reply(model, MIXED_REQUEST).answers["urgency"].probabilities == (0.0, 0.2, 0.8)


@pytest.mark.parametrize("envelope", ["result", "data"])
def test_gateway_envelope_is_unwrapped(server, model, envelope):
    server.enqueue_responses(ScriptedResponse(body={"success": True, envelope: VALID_BODY}))

    reply = get_reply(model)

    assert (reply.answers["refund"].probability, reply.usage) == (0.93, Usage(360, 7))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"model": "jev-latest", "answers": {}}, "no answer to 'refund'"),
        ({"ok": True, "payload": VALID_BODY}, "top-level keys are: 'ok', 'payload'"),
        ({"success": False, "result": VALID_BODY}, "no successful answers"),
        ({"answers": {"refund": {"type": "refusal"}}}, "refused to answer 'refund'"),
        ({"answers": {"refund": {"type": "box"}}}, "Input tag 'box'"),
        ({"answers": {"refund": {"type": "noul"}}}, "'noul': Field required"),
        ({"answers": {"refund": {"type": "noul", "noul": "0.9"}}}, "valid number"),
        ({"answers": {"refund": {"type": "noul", "noul": True}}}, "valid number"),
        ({"answers": {"refund": {"type": "noul", "noul": float("nan")}}}, "not a number"),
        ({"answers": {"refund": None}}, "valid dictionary"),
        (b'{"answers": {"refund": {"type": "noul", "noul": 0.1, "noul": 0.9}}}', "duplicate key"),
        ([VALID_BODY], "not a JSON object"),
        (b"<html>Sign in</html>", "not JSON"),
        (b"", "not JSON"),
        pytest.param(b"[" * 100_000, "not JSON", id="deep"),
    ],
)
def test_malformed_response_is_not_retried(server, model, body, message):
    server.enqueue_responses(ScriptedResponse(body=body))

    error = get_model_error(model)

    assert type(error) is ModelError
    assert message in str(error)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("usage", "expected_usage"),
    [
        *((usage, Usage()) for usage in (None, 7, "text", [1], {"input_tokens": "9"})),
        ({"input_tokens": 9, "output_tokens": -1, "input_tokens_details": [1], "cost_details": "text"}, Usage(9)),
    ],
)
def test_invalid_usage_is_ignored(server, model, usage, expected_usage):
    server.enqueue_responses(ScriptedResponse(body={**VALID_BODY, "usage": usage, "input_tokens": 5}))

    assert get_reply(model).usage == expected_usage


def test_reordered_legend_is_rejected(server, model):
    legend = {"0": "High", "1": "Medium", "2": "Low"}
    server.answers = {"urgency": {**build_wire_answer(URGENCY_QUESTION.to_wire()), "legend": legend}}

    assert "'urgency' is invalid: its legend" in str(get_model_error(model, MIXED_REQUEST))


def test_oversized_response_is_rejected(server, model):
    server.enqueue_responses(ScriptedResponse(body=b" " * (33 << 20)))

    assert "larger than 32 MB" in str(get_model_error(model))


def test_lone_surrogate_is_not_sent(server, model):
    assert "cannot be sent" in str(get_model_error(model, Request("\ud800", {"refund": REFUND_QUESTION})))
    assert server.requests == []
    assert get_reply(model).model == "jev-1.14.0"


@pytest.fixture(scope="module")
def mock_server():
    config = MockConfig()
    with Running(config) as running_server:
        yield running_server.url, config


@pytest.mark.parametrize(
    "fault",
    [
        "first-question-only",
        "extra-answer",
        "boolean-type",
        "noul-range",
        "choice-sum",
        "choice-second",
        "choice-key-case",
        "legend-1-based",
        "score-keys-1-based",
        "score-sum",
        "score-argmax",
        "confidence-over",
        "xssi-200",
    ],
)
def test_jevcompat_fault_is_rejected(mock_server, fault):
    url, config = mock_server
    config.faults = frozenset({fault})

    error = get_model_error(SystemOne(url), MIXED_REQUEST)

    assert type(error) is ModelError
    assert "answer" in str(error) or "not JSON" in str(error)


@pytest.mark.parametrize(
    "faults", [(), ("no-usage", "nan", "score-no-legend"), ("float-usage", "plain-content-type", "auth-rejects-header")]
)
def test_jevcompat_variation_is_accepted(mock_server, faults):
    url, config = mock_server
    config.faults = frozenset(faults)

    reply = get_reply(SystemOne(url), MIXED_REQUEST)

    assert (reply.model, reply.cost) == ("jevcompat-mock-0.1", None)
    assert list(reply.answers) == ["refund", "team", "urgency"]


@pytest.mark.parametrize("faults", [(), ("error-flat",)])
def test_jevcompat_unknown_model_stops_run(mock_server, faults):
    url, config = mock_server
    config.faults = frozenset(faults)

    assert isinstance(get_model_error(SystemOne(url, model="jev-nope")), ModelUnavailable)


@pytest.mark.parametrize("reported_confidence", [0.1, 0.99])
def test_near_tie_choice_is_uncertain(server, model, reported_confidence):
    probabilities = {"Billing": 0.39, "Bugs": 0.40, "Sales": 0.21}
    answer = {"type": "choice", "choice": "Billing", "probabilities": probabilities}
    server.answers = {"team": {**answer, "confidence": reported_confidence}}

    with Judge(model) as judge:
        judgments = judge.given("text").ask(team=choose_from(list(probabilities), by="Which team?")).run()

    assert judgments["team"] == Uncertain()
    recorded_answer = judgments.evidence.requests[0].answers["team"]
    assert (recorded_answer.choice, recorded_answer.probabilities) == ("Billing", probabilities)
    assert recorded_answer.confidence == reported_confidence
