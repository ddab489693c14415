import time
from email.utils import formatdate

import pytest

from adjudge import Judge
from adjudge.core.errors import ModelError, ModelUnavailable, RequestTooLarge
from adjudge.models.hosted import SystemOne
from adjudge.models.hosted.transport import parse_retry_after
from harness.fake_server import FakeServer, ScriptedResponse, create_error_response, get_unused_url
from tests.models.hosted.sample_requests import FAST_RETRY_POLICY, get_model_error, get_reply

VALIDATION_ERROR_BODY = {
    "detail": [{"loc": ["body", "questions", "model"], "msg": "At most 255 options", "input": "x"}]
}


@pytest.mark.parametrize(
    ("response", "error_type", "message"),
    [
        (create_error_response(401, "authentication_error", "Bad key"), ModelUnavailable, "TYPESAFE_API_KEY"),
        (create_error_response(403, "authentication_error", "No key"), ModelUnavailable, "TYPESAFE_API_KEY"),
        (ScriptedResponse(403), ModelUnavailable, "TYPESAFE_API_KEY"),
        (ScriptedResponse(409), ModelError, "returned 409"),
        (ScriptedResponse(402), ModelUnavailable, "no credit"),
        (ScriptedResponse(404, {"error": "no route"}), ModelUnavailable, "no route"),
        (ScriptedResponse(501), ModelUnavailable, "decision model"),
        (create_error_response(400, "api_usage_error", "Unknown model 'jev-9'"), ModelUnavailable, "jev-9"),
        (ScriptedResponse(400, {"error": "model 'nimble' not found"}), ModelUnavailable, "model's name"),
        (create_error_response(400, "max_tokens_exceeded"), RequestTooLarge, "too large"),
        (ScriptedResponse(413, b"<h1>Too big</h1>"), RequestTooLarge, "Too big"),
        (ScriptedResponse(400, {"detail": "A choice needs options."}), ModelError, "400: A choice needs options."),
        (ScriptedResponse(400, {"error": "This model got an unknown field"}), ModelError, "unknown field"),
        (ScriptedResponse(422, VALIDATION_ERROR_BODY), ModelError, "body.questions.model: At most 255 options."),
    ],
)
def test_client_error_is_not_retried(server, model, response, error_type, message):
    server.enqueue_responses(response)

    error = get_model_error(model)

    assert type(error) is error_type
    assert message in str(error)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "error_response",
    [
        ScriptedResponse(408),
        ScriptedResponse(502, b"\xff<html>"),
        ScriptedResponse(should_disconnect=True),
        ScriptedResponse(529, headers={"retry-after": "0"}),
    ],
)
def test_transient_error_is_retried(server, model, error_response):
    server.enqueue_responses(error_response, error_response)

    assert get_reply(model).answers["refund"].probability == 0.95
    assert len(server.requests) == 3


def test_server_error_fails_after_five_attempts(server, model):
    server.responder = lambda _: ScriptedResponse(500, {"error": {"message": "Out of memory"}})

    error = get_model_error(model)

    assert type(error) is ModelError
    assert "500: Out of memory" in str(error)
    assert len(server.requests) == 5


def test_overload_is_retried_until_success(server, model):
    server.enqueue_responses(*[ScriptedResponse(429, headers={"retry-after": "0"})] * 7)

    assert get_reply(model).model == "jev-1.14.0"


def test_retry_honors_retry_after(server, model):
    server.enqueue_responses(ScriptedResponse(503, headers={"retry-after-ms": "200"}))

    get_reply(model)

    first_request, second_request = server.requests
    assert second_request.time - first_request.time >= 0.2


def test_retry_past_deadline_is_skipped(server, model):
    server.enqueue_responses(ScriptedResponse(429, headers={"retry-after": "3600"}))

    assert "A retry in 3600.0 s would exceed the timeout of 20 s" in str(get_model_error(model))
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("headers", "expected_seconds"),
    [
        ({"retry-after": "2"}, 2),
        ({"retry-after": "2", "retry-after-ms": "250"}, 0.25),
        ({"retry-after": "2", "retry-after-ms": "soon"}, 2),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        *[({"retry-after": invalid_value}, None) for invalid_value in ("-1", "nan", "inf", "soon", "")],
        ({}, None),
    ],
)
def test_retry_after_is_parsed(headers, expected_seconds):
    assert parse_retry_after(headers) == expected_seconds


def test_retry_after_accepts_date():
    date = formatdate(time.time() + 1000, usegmt=True)

    assert parse_retry_after({"retry-after": date}) == pytest.approx(1000, abs=60)


def test_refused_connection_stops_run():
    url = get_unused_url()

    error = get_model_error(SystemOne(url, retry=FAST_RETRY_POLICY))

    assert isinstance(error, ModelUnavailable)
    assert f"Cannot reach {url}" in str(error)


def test_redirect_is_not_followed(server, model):
    with FakeServer() as redirect_target:
        server.enqueue_responses(ScriptedResponse(307, headers={"location": f"{redirect_target.url}/v1/systemone"}))

        assert isinstance(get_model_error(model), ModelUnavailable)
        assert redirect_target.requests == []


def test_firewall_block_fails_only_its_row(server, model):
    firewall_response = ScriptedResponse(403, b"<!DOCTYPE html><title>Blocked</title>", {"content-type": "text/html"})
    server.responder = lambda request: firewall_response if "curl" in request.state else None
    subjects = ["curl one", "curl two", *(f"text {index}" for index in range(20))]

    with Judge(model) as judge:
        errors = [outcome.error for outcome in judge.each(subjects).where("It is urgent.").stream()]

    assert [type(error) for error in errors[:2]] == [ModelError] * 2
    assert "firewall" in str(errors[0])
    assert errors[2:] == [None] * 20
    assert len(server.requests) == 22
