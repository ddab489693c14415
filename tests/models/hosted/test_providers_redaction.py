import json
import logging

import pytest
from frozendict import frozendict

from adjudge.core.errors import ModelUnavailable
from adjudge.models.base import Request
from adjudge.models.hosted import SystemOne, TypeSafe
from harness.fake_server import ScriptedResponse
from tests.models.hosted.sample_requests import (
    API_KEY,
    NOUL_REQUEST,
    SUBJECT,
    format_exception_chain,
    get_model_error,
    get_reply,
)


def test_key_is_trimmed(server, monkeypatch):
    monkeypatch.setenv("TYPESAFE_API_KEY", f" {API_KEY}\r\n")

    get_reply(TypeSafe("jev-latest"))
    get_reply(SystemOne(server.url, api_key="other-key\n"))

    assert [request.headers["authorization"] for request in server.requests] == [
        f"Bearer {API_KEY}",
        "Bearer other-key",
    ]


def test_custom_server_receives_no_typesafe_key(server):
    get_reply(SystemOne(server.url))

    assert "authorization" not in server.requests[0].headers


@pytest.mark.parametrize("key", ["", " \n", f"{API_KEY}\n{API_KEY}", f"{API_KEY}é", f"Bearer {API_KEY}"])
def test_malformed_key_is_not_sent(server, monkeypatch, key):
    monkeypatch.setenv("TYPESAFE_API_KEY", key)
    models = {"TYPESAFE_API_KEY": TypeSafe("jev-latest"), "ADJUDGE_API_KEY": SystemOne(server.url, api_key=key)}

    for variable, model in models.items():
        error = get_model_error(model)

        assert isinstance(error, ModelUnavailable)
        assert variable in str(error)
        assert API_KEY not in format_exception_chain(error)
    assert server.requests == []


def test_preloading_reports_missing_key(monkeypatch):
    monkeypatch.delenv("TYPESAFE_API_KEY")
    model = TypeSafe("jev-latest")

    assert model.estimate(NOUL_REQUEST).cost > 0
    with pytest.raises(ModelUnavailable, match="Set TYPESAFE_API_KEY"):
        model.warm()


def test_authentication_error_names_parameter(server):
    server.key = "expected"

    assert "api_key=" in str(get_model_error(SystemOne(server.url)))


@pytest.mark.parametrize(
    "response",
    [
        ScriptedResponse(401, {"detail": f"Bearer {API_KEY} is invalid"}, {"x-echo": API_KEY}),
        ScriptedResponse(400, f"{'x' * 290}{API_KEY}".encode()),
        ScriptedResponse(400, {"error": f"The key {API_KEY[:20]}... is invalid"}),
        ScriptedResponse(body={API_KEY: 1}),
        ScriptedResponse(body={"answers": {"refund": {"type": API_KEY}}}),
        ScriptedResponse(body={"answers": {"refund": {"type": "noul", "noul": API_KEY}}}),
        ScriptedResponse(body={"answers": {API_KEY: {}}}),
        ScriptedResponse(headers={f"invalid {API_KEY}": "header"}),
    ],
)
def test_key_is_masked_in_errors(server, model, response):
    server.responder = lambda _: response

    assert API_KEY[:10] not in format_exception_chain(get_model_error(model))


def test_key_is_masked_in_replies_and_logs(server, model, caplog):
    caplog.set_level(logging.DEBUG)
    server.version = f"model-for-{API_KEY}"
    server.enqueue_responses(ScriptedResponse(headers={"x-typesafe-request-id": API_KEY}))

    reply = get_reply(model)

    assert reply.model == "model-for-***"
    assert "b'x-typesafe-request-id', b'***'" in caplog.text
    assert API_KEY not in f"{reply!r} {caplog.text} {model!r} {vars(model)}"


@pytest.mark.parametrize(
    "response_body",
    [
        {"detail": [{"loc": ["body", "state"], "msg": "Cannot read", "input": SUBJECT}]},
        {"error": f"Cannot read {SUBJECT[:30]}..."},
        {"error": "Cannot read 'Okafor'"},
        f"Cannot read {json.dumps({'body': SUBJECT, 'name': 'Okafor'})}".encode(),
    ],
)
def test_subject_is_masked_in_errors(server, model, response_body):
    server.enqueue_responses(ScriptedResponse(422, response_body))

    message = str(get_model_error(model, Request(frozendict(body=SUBJECT, name="Okafor"), NOUL_REQUEST.questions)))

    assert "Cannot read" in message
    assert "Okafor" not in message


def test_error_is_one_printable_line(server, model):
    server.enqueue_responses(ScriptedResponse(400, {"error": "No\x1b[2J\r\ngood\u202e" + "!" * 5000}))

    message = str(get_model_error(model))

    assert "No[2J good!" in message
    assert message.isprintable()
    assert len(message) < 400
