"""`adjudge serve` with the official SDKs and the jevcompat conformance suite."""

import gc
import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import httpx2
import pytest
from jevcompat.runner import run
from typesafe_sdk import Choice, Noul, Score, TypeSafeClient

from adjudge import Ledger, SystemOne
from adjudge.server.http import ApiAccessControl
from harness.fake_server import FakeServer
from harness.serve_process import (
    ROUTE,
    SERVE_KEY,
    build_request_body,
    start_server_process,
    start_server_thread,
    wait_until,
)

TEST_DIRECTORY = Path(__file__).parent


@pytest.fixture(scope="module")
def server_url(tmp_path_factory):
    """The base URL of a subprocess that serves `local-fast` with default settings."""
    with start_server_process("--model local-fast --ledger ledger.db", tmp_path_factory.mktemp("serve")) as (_, url):
        yield url


# jevcompat does not close the HTTPError of a rejected request.
ignore_unclosed_http_errors = pytest.mark.filterwarnings("ignore:Implicitly cleaning up <HTTPError:ResourceWarning")


def assert_conformance(report, expected_should_count):
    gc.collect()  # Finalize jevcompat's responses while the warning filter applies.
    assert [(result.id, result.findings) for result in report.results if result.status == "fail"] == []
    assert report.verdict == "conformant"
    assert (report.count("MUST", "pass"), report.count("SHOULD", "pass")) == (32, expected_should_count)


@ignore_unclosed_http_errors
def test_embedded_model_passes_jevcompat(server_url):
    assert_conformance(run(server_url), expected_should_count=12)


@ignore_unclosed_http_errors
def test_authenticated_server_passes_jevcompat(server_url):
    with start_server_thread(SystemOne(server_url), ApiAccessControl(key=SERVE_KEY)) as client:
        assert_conformance(run(str(client.base_url), key=SERVE_KEY), expected_should_count=14)


def test_python_sdk_sends_compressed_request(server_url):
    questions = {
        "refund": Noul(instructions="The customer asks for a refund."),
        "weather": Noul(instructions="This is about the weather."),
        "topic": Choice(instructions="What is this about?", criteria={"payments": None, "gardening": None}),
        "urgency": Score(instructions="How urgent is this?", criteria=["It can wait.", "It is needed today."]),
    }
    with TypeSafeClient(api_key="none", base_url=server_url, compression="zstd", timeout=120) as client:
        # The SDK compresses only bodies of a kilobyte or more.
        reply = client.system_one(
            "I was charged twice. Please give me my money back today.", questions, extra_body={"x_padding": "." * 1024}
        )
        (model_entry,) = client.models.list().models

    assert reply.raw_http_response.request.headers["content-encoding"] == "zstd"
    assert reply.answers["refund"].noul > 0.5 > reply.answers["weather"].noul
    assert reply.answers["topic"].choice == "payments"
    assert reply.answers["urgency"].score > 0.5
    assert reply.model.startswith(model_entry.name.removeprefix("local/"))


@pytest.mark.skipif(
    not (shutil.which("node") and (TEST_DIRECTORY / "node_modules/@typesafe-ai/sdk").exists()),
    reason="No Node.js, or no @typesafe-ai/sdk: run `npm ci` in tests/server/system_one.",
)
def test_javascript_sdk_gets_answers(server_url):
    environment = {"PATH": os.environ["PATH"], "TYPESAFE_BASE_URL": server_url, "TYPESAFE_API_KEY": "none"}

    answers = json.loads(subprocess.check_output(["node", TEST_DIRECTORY / "client.mjs"], env=environment))["answers"]

    assert answers["refund"]["noul"] > 0.5 > answers["weather"]["noul"]
    assert answers["topic"]["choice"] == "payments"
    assert answers["urgency"]["score"] > 0.5


def is_listening(url):
    try:
        return httpx2.get(f"{url}/health", trust_env=False).is_success
    except httpx2.TransportError:
        return False


@pytest.mark.parametrize(("stop_signal", "expected_exit_code"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_shutdown_finishes_requests_and_key_is_not_forwarded(tmp_path, stop_signal, expected_exit_code):
    release_event, headers = Event(), {"authorization": f"Bearer {SERVE_KEY}"}
    environment_variables = {"ADJUDGE_SERVE_KEY": SERVE_KEY}
    with (
        FakeServer(responder=lambda _: release_event.wait(60) and None) as upstream,
        start_server_process(f"--base-url {upstream.url} --ledger ledger.db", tmp_path, **environment_variables) as (
            process,
            url,
        ),
        httpx2.Client(base_url=url, trust_env=False, timeout=60) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        assert client.post(ROUTE, json=build_request_body()).status_code == 401
        future = pool.submit(client.post, ROUTE, json=build_request_body(), headers=headers)
        upstream.wait_for_requests(1)
        process.send_signal(stop_signal)
        wait_until(lambda: not is_listening(url))
        release_event.set()

        assert future.result().json()["answers"]["refund"]["noul"] == 0.95
        assert (process.wait(30), process.stderr.read().strip()) == (expected_exit_code, "")

    assert SERVE_KEY not in repr(upstream.requests)
    with Ledger(tmp_path / "ledger.db") as ledger:
        assert len(list(ledger.log())) == 1
