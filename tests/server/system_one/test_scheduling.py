"""Large requests to the embedded model: the limit, fair scheduling, cancellation and shutdown."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from threading import Event

import httpx2
import pytest

from adjudge import LocalModel, ModelError
from adjudge.testing import ScriptedModel
from harness.fake_server import FakeServer
from harness.serve_process import REFUND, ROUTE, build_request_body, start_server_process, start_server_thread

SENTENCE_COUNT = 18_000
LONG_STATE = " ".join(f"Report {index} covers staffing, travel and office moves." for index in range(SENTENCE_COUNT))


def create_questions(question_count):
    return {
        f"q{index}": {"type": "noul", "instructions": f"It mentions room {index}."} for index in range(question_count)
    }


LARGE_REQUESTS = {
    "long state": build_request_body(LONG_STATE[:200_000]),
    "many questions": build_request_body(LONG_STATE[:400], **create_questions(1000)),
}


class InstrumentedModel(LocalModel):
    """The embedded model, with events for the start and the end of its first call."""

    def __init__(self):
        super().__init__("local-fast")
        self.start_event, self.finish_event = Event(), Event()

    def answer(self, requests, /):
        if self.start_event.is_set():
            return super().answer(requests)
        self.start_event.set()
        self.first_replies = super().answer(requests)
        self.finish_event.set()
        return self.first_replies


@pytest.mark.parametrize(
    "options",
    [{"model": "local-fast"}, {"model": ScriptedModel({}), "escalate_to": "local-fast"}],
    ids=["primary", "escalation"],
)
def test_state_size_times_question_count_is_limited(options):
    with start_server_thread(**options) as client:
        response = client.post(ROUTE, json=build_request_body(LONG_STATE, **create_questions(1000)))

    assert response.status_code == 400
    assert response.json()["detail"]["error_type"] == "max_tokens_exceeded"
    assert "500,000" in response.json()["detail"]["message"]


def test_options_count_toward_token_limit():
    choice = {"type": "choice", "instructions": "Which?", "criteria": dict.fromkeys(["red", "green", "blue"])}
    with start_server_thread("local-fast") as client:
        assert client.post(ROUTE, json=build_request_body(LONG_STATE, colour=choice)).status_code == 400


def test_other_models_have_no_token_limit():
    questions = create_questions(10)
    with start_server_thread(ScriptedModel(dict.fromkeys(questions, 0.95))) as client:
        assert client.post(ROUTE, json=build_request_body(LONG_STATE, **questions)).status_code == 200


@pytest.mark.parametrize("large_request", LARGE_REQUESTS.values(), ids=LARGE_REQUESTS)
def test_large_request_runs_concurrently_and_ends_on_disconnect(large_request):
    model = InstrumentedModel()
    with start_server_thread(model) as client:
        with closing(HTTPConnection(client.base_url.host, client.base_url.port)) as connection:
            connection.request("POST", ROUTE, json.dumps(large_request))
            assert model.start_event.wait(60)

            response = client.post(ROUTE, json=build_request_body("Please refund my order.", refund=REFUND), timeout=60)

            assert response.json()["answers"]["refund"]["noul"] > 0.8
            assert not model.finish_event.is_set()
        assert model.finish_event.wait(60)

    (reply,) = model.first_replies
    assert isinstance(reply, ModelError)
    assert "cancelled" in str(reply)


@pytest.mark.parametrize(("stop_signal", "expected_exit_code"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_shutdown_timeout_cancels_running_request(tmp_path, stop_signal, expected_exit_code):
    release_event = Event()
    with (
        FakeServer(responder=lambda _: release_event.wait(60) and None) as upstream,
        start_server_process(f"--base-url {upstream.url} --shutdown-timeout 0", tmp_path) as (process, url),
        ThreadPoolExecutor(1) as pool,
    ):
        future = pool.submit(httpx2.post, url + ROUTE, json=build_request_body(), trust_env=False, timeout=60)
        upstream.wait_for_requests(1)
        process.send_signal(stop_signal)
        try:
            assert future.result().status_code == 503
            assert process.wait(30) == expected_exit_code
            assert "Traceback" not in process.stderr.read()
        finally:
            release_event.set()
