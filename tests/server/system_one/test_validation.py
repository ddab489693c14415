import json
import socket
from compression import zstd

import pytest

from adjudge.server.http import ApiAccessControl
from adjudge.testing import ScriptedModel
from harness.serve_process import REFUND, ROUTE, SERVE_KEY, URGENCY, build_request_body, start_server_thread
from tests.cli.shell import Shell

MAX_BODY_BYTES = 2 * 2**20
UNCOMPRESSED_BODY = json.dumps(build_request_body()).encode()
ZSTD_HEADERS = {"content-encoding": "zstd"}


@pytest.fixture(scope="module")
def client():
    with start_server_thread(ScriptedModel({"refund": 0.95})) as client:
        yield client


@pytest.mark.parametrize(("byte_count", "expected_status"), [(MAX_BODY_BYTES, 200), (MAX_BODY_BYTES + 1, 413)])
def test_body_limit_applies_to_every_encoding(client, byte_count, expected_status):
    content = UNCOMPRESSED_BODY.ljust(byte_count)
    responses = [
        client.post(ROUTE, content=content),
        client.post(ROUTE, content=iter([content[:100], content[100:]])),
        client.post(ROUTE, content=zstd.compress(content), headers=ZSTD_HEADERS),
    ]

    assert [response.status_code for response in responses] == [expected_status] * 3


@pytest.mark.parametrize(("content_length", "expected_status"), [(10**10, b"413"), (100, b"408")])
def test_oversized_or_stalled_body_is_rejected_early(client, monkeypatch, content_length, expected_status):
    monkeypatch.setattr("adjudge.server.system_one._BODY_TIMEOUT_SECONDS", 0.05)
    with socket.create_connection((client.base_url.host, client.base_url.port), timeout=30) as connection:
        request_head = f"POST {ROUTE} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {content_length}\r\n\r\n"
        connection.sendall(request_head.encode())

        assert connection.recv(100).split()[1] == expected_status


@pytest.mark.parametrize(
    "content", [UNCOMPRESSED_BODY, zstd.compress(UNCOMPRESSED_BODY)[:-4], zstd.compress(UNCOMPRESSED_BODY) * 2]
)
def test_corrupt_zstd_body_is_rejected(client, content):
    response = client.post(ROUTE, content=content, headers=ZSTD_HEADERS)

    assert response.status_code == 422
    assert "zstd" in response.text


def test_unsupported_encoding_is_rejected(client):
    assert client.post(ROUTE, content=UNCOMPRESSED_BODY, headers={"content-encoding": "br"}).status_code == 415


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (build_request_body(" "), "blank"),
        (build_request_body(7), "text, an object or an array"),
        (build_request_body("secret" * 200_000), "1 MB"),
        (build_request_body(json.loads("[" * 70 + "1" + "]" * 70)), "64 levels"),
        (build_request_body("\ud800"), "not JSON"),
        (build_request_body([float("nan")]), "not JSON"),
        ({**build_request_body("secret"), "assets": {"photo": {}}}, "text only"),
        (build_request_body("secret", refund={**REFUND, "criteria": {"yes": "secret"}}), "'true' or 'false'"),
        (build_request_body("secret", refund={"type": "noul"}), "needs instructions"),
        (build_request_body("secret", urgency={**URGENCY, "criteria": ["Low"]}), "2 to 10 levels"),
        (build_request_body("secret", **{str(index): REFUND for index in range(1001)}), "1000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_validation_error_omits_input(client, body, message):
    response = client.post(ROUTE, content=json.dumps(body))

    assert response.status_code == 422
    assert message in response.json()["detail"][0]["msg"]
    assert "secret" not in response.text


def test_unknown_route_lists_routes(client):
    response = client.post("/v1/v1/systemone", json=build_request_body())

    assert response.status_code == 404
    assert ROUTE in response.json()["detail"]["message"]


@pytest.mark.parametrize("headers", [{"host": "site.example"}, {"origin": "http://site.example"}])
def test_cross_origin_request_is_rejected(client, headers):
    assert client.post(ROUTE, json=build_request_body(), headers=headers).status_code == 403
    assert {client.get(path, headers=headers).status_code for path in ("/v1/models", "/health", "/other")} == {403}


def test_public_address_requires_key():
    with start_server_thread(ScriptedModel({"refund": 0.95}), ApiAccessControl("0.0.0.0", SERVE_KEY)) as client:
        client.headers["host"] = "judge.example"
        authorizations = [
            f"Bearer {SERVE_KEY}",
            f"Bearer {SERVE_KEY[:-1]}",
            f"Basic {SERVE_KEY}",
            "Bearer",
            "Bearer é".encode(),
        ]
        statuses = [
            client.post(ROUTE, json=build_request_body(), headers={"authorization": authorization}).status_code
            for authorization in authorizations
        ]

        assert statuses == [200, 401, 401, 401, 401]
        assert [client.get(path).status_code for path in ("/v1/models", "/health", "/other")] == [401, 200, 401]


@pytest.mark.parametrize(
    ("key", "flags", "message"),
    [
        (None, "--host 0.0.0.0", "needs a key"),
        (" ", "", "empty. Set ADJUDGE_SERVE_KEY"),
        (SERVE_KEY, "--host everywhere", "IP address"),
    ],
)
def test_invalid_access_settings_prevent_startup(capsys, monkeypatch, key, flags, message):
    monkeypatch.delenv("ADJUDGE_SERVE_KEY", raising=False)
    monkeypatch.setattr("adjudge.server.http.create_listener", lambda *_: pytest.fail("create_listener was called."))
    if key is not None:
        monkeypatch.setenv("ADJUDGE_SERVE_KEY", key)

    result = Shell(capsys)(f"serve {flags}")

    assert result.exit_code == 2
    assert message in result.err
