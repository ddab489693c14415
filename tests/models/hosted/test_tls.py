import ssl

import pytest
import trustme

from adjudge.models.hosted import SystemOne
from harness.fake_server import FakeServer, ScriptedResponse
from tests.models.hosted.sample_requests import FAST_RETRY_POLICY, get_model_error, get_reply


@pytest.fixture
def certificate_authority():
    return trustme.CA()


@pytest.fixture
def server(certificate_authority):
    ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    certificate_authority.issue_cert("127.0.0.1").configure_cert(ssl_context)
    with FakeServer(tls=ssl_context) as fake_server:
        yield fake_server


@pytest.mark.parametrize(
    "slow_response", [ScriptedResponse(stall="headers"), ScriptedResponse(byte_delay_seconds=0.05)]
)
def test_timed_out_tls_connection_is_replaced(server, certificate_authority, monkeypatch, tmp_path, slow_response):
    certificate_authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    model = SystemOne(server.url, timeout=2)
    get_reply(model)
    server.enqueue_responses(slow_response)

    assert "timed out after 2 s" in str(get_model_error(model))
    assert get_reply(model).model == "jev-1.14.0"
    first_port, second_port, third_port = (request.port for request in server.requests)
    assert first_port == second_port != third_port


def test_untrusted_certificate_is_rejected(server):
    assert (
        "certificate"
        in str(get_model_error(SystemOne(server.url, api_key="secret-key", retry=FAST_RETRY_POLICY))).lower()
    )
    assert server.requests == []
