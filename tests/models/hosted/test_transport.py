import gc
import multiprocessing
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Barrier, Event, get_ident

import httpx2
import pytest

from adjudge.core.errors import ModelError
from adjudge.models.base import Request
from adjudge.models.hosted import SystemOne
from adjudge.models.hosted.rate_limit import Throttle
from adjudge.models.hosted.transport import HttpClient
from harness.fake_server import ScriptedResponse, get_unused_url
from harness.serve_process import wait_until
from tests.models.hosted.sample_requests import NOUL_REQUEST, get_model_error, get_reply

SLOW_RESPONSES = [
    ScriptedResponse(stall="headers"),
    ScriptedResponse(stall="body"),
    ScriptedResponse(byte_delay_seconds=0.05),
]


@pytest.mark.parametrize("is_connected", [False, True])
@pytest.mark.parametrize("slow_response", SLOW_RESPONSES)
def test_timeout_closes_connection(server, slow_response, is_connected):
    model = SystemOne(server.url, timeout=1)
    if is_connected:
        get_reply(model)
    server.enqueue_responses(slow_response)

    error = get_model_error(model)

    assert type(error) is ModelError
    assert "timed out after 1 s" in str(error)
    assert server.disconnect_event.wait(10)


def test_timeout_covers_dns_lookup(server, monkeypatch):
    model, release_event = SystemOne(server.url.replace("127.0.0.1", "localhost"), timeout=1), Event()
    server.enqueue_responses(ScriptedResponse(400, headers={"connection": "close"}))
    get_model_error(model)
    monkeypatch.setattr("socket.getaddrinfo", lambda *_, **__: release_event.wait() and [])

    with ThreadPoolExecutor(1) as executor:
        try:
            error = executor.submit(get_model_error, model).result(20)
        finally:
            release_event.set()

    assert str(error).endswith("timed out after 1 s. Try again, or increase the timeout.")
    assert len(server.requests) == 1


def test_timeout_covers_retries(server):
    server.responder = lambda _: ScriptedResponse(429, headers={"retry-after": "0"})

    assert "0.4 s" in str(get_model_error(SystemOne(server.url, timeout=0.4)))
    assert len(server.requests) <= 3


@pytest.mark.parametrize("slow_response", [*SLOW_RESPONSES, ScriptedResponse(503, headers={"retry-after": "15"})])
def test_cancellation_aborts_request(server, model, slow_response):
    get_reply(model)
    server.enqueue_responses(slow_response)
    request = Request(NOUL_REQUEST.state, NOUL_REQUEST.questions)

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(get_model_error, model, request)
        server.wait_for_requests(2)
        request.cancellation.cancel()

        assert str(future.result(10)) == "The request was cancelled."
    assert slow_response.status == 503 or server.disconnect_event.wait(10)
    assert get_reply(model).model == "jev-1.14.0"
    assert len(server.requests) == 3


def test_cancelled_request_is_not_sent(server, model):
    request = Request(NOUL_REQUEST.state, NOUL_REQUEST.questions)
    request.cancellation.cancel()

    assert "cancelled" in str(get_model_error(model, request))
    assert server.requests == []


def test_connection_is_reused_until_close(server, model):
    get_reply(model)
    get_reply(model)
    model.close()
    get_reply(model)

    first_port, second_port, third_port = (request.port for request in server.requests)
    assert first_port == second_port != third_port


def test_concurrent_requests_reuse_connections(server, model):
    barrier = Barrier(4, timeout=10)

    def wait_for_other_requests(_):
        barrier.wait()

    server.responder = wait_for_other_requests

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda _: get_reply(model), range(12)))

    assert len({request.port for request in server.requests}) == 4


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="The platform does not support fork.")
def test_forked_child_opens_new_connection(server, model):
    get_reply(model)
    child = multiprocessing.get_context("fork").Process(target=lambda: (get_reply(model), model.close()))
    child.start()
    child.join(30)
    get_reply(model)

    first_parent_port, child_port, second_parent_port = (request.port for request in server.requests)
    assert child.exitcode == 0
    assert first_parent_port == second_parent_port != child_port


def test_successful_request_leaves_no_reference_cycle(model):
    gc.collect()
    gc.disable()
    try:
        request = Request(NOUL_REQUEST.state, NOUL_REQUEST.questions)
        cancellation_ref = weakref.ref(request.cancellation)
        get_reply(model)  # The first request's imports create cycles that refer to its stack frames.
        get_reply(model, request)
        del request

        wait_until(lambda: cancellation_ref() is None)
    finally:
        gc.enable()


def test_open_model_is_picklable(model):
    get_reply(model)

    assert get_reply(pickle.loads(pickle.dumps(model))).model == "jev-1.14.0"


def test_loopback_request_bypasses_proxy(model, monkeypatch):
    monkeypatch.setenv("http_proxy", get_unused_url())
    monkeypatch.setenv("no_proxy", "")

    assert get_reply(model).model == "jev-1.14.0"


@pytest.mark.parametrize(
    ("host", "is_proxy_allowed"),
    [
        *((host, False) for host in ("localhost", "127.0.0.1", "127.0.1.1", "0.0.0.0", "[::1]", "[::]")),
        *((host, True) for host in ("example.com", "localhost.example.com", "192.0.2.1")),
    ],
)
def test_proxy_applies_only_to_remote_hosts(host, is_proxy_allowed):
    # The client is only built, and sends nothing.
    with (
        closing(HttpClient(f"http://{host}:8000", {}, 1, None)) as http_client,
        http_client.acquire_client() as (_, client),
    ):
        assert client.trust_env is is_proxy_allowed


def test_injected_transport_receives_requests(server):
    def handle_request(request):
        return httpx2.Response(200, json={"answers": {"refund": {"type": "noul", "noul": 0.25}}})

    with closing(SystemOne(server.url, transport=httpx2.MockTransport(handle_request))) as model:
        assert get_reply(model).answers["refund"].probability == 0.25
    assert server.requests == []


def test_throttle_is_called_on_calling_thread(server, model):
    thread_ids = set()

    class RecordingThrottle(Throttle):
        def __getattribute__(self, name):
            thread_ids.add(get_ident())
            return super().__getattribute__(name)

    model.throttle = RecordingThrottle()
    server.enqueue_responses(ScriptedResponse(429))

    get_reply(model)

    assert thread_ids == {get_ident()}


@pytest.mark.parametrize(
    "final_statement",
    [
        "pass",
        "model.close(); assert not any('portal' in thread.name for thread in threading.enumerate())",
        "threading.Thread(target=lambda: (threading.main_thread().join(), get_reply(model))).start()",
        "request = Request('stall', NOUL_REQUEST.questions); "
        "threading.Thread(target=model.answer, args=([request],), daemon=True).start(); get_reply(model)",
    ],
    ids=["open", "closed", "request_after_main_thread", "request_in_flight"],
)
def test_process_exits_cleanly(server, final_statement):
    server.responder = lambda request: ScriptedResponse(stall="headers") if request.state == "stall" else None
    code = f"""
import threading
from tests.models.hosted.sample_requests import NOUL_REQUEST, Request, get_reply
from adjudge import SystemOne
model = SystemOne({server.url!r}, timeout=600)
get_reply(model)
{final_statement}
"""

    process = subprocess.run([sys.executable, "-Werror", "-c", code], capture_output=True, text=True, timeout=120)

    assert (process.returncode, process.stderr) == (0, "")
