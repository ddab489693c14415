"""Start the System One server on the loopback interface, in a thread or a subprocess, and build its requests."""

import json
import os
import shlex
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from threading import Event, Thread

import httpx2
import uvicorn

from adjudge.runtime.engine import Engine
from adjudge.server.http import ApiAccessControl, create_listener
from adjudge.server.system_one import create_system_one_app
from adjudge.testing import ScriptedModel

SERVE_KEY = "serve-key-5b4a39281706"
ROUTE = "/v1/systemone"
REFUND = {"type": "noul", "instructions": "The customer asks for a refund."}
TEAM = {"type": "choice", "instructions": "Which team?", "criteria": {"billing": "Payments.", "bugs": None}}
URGENCY = {"type": "score", "instructions": "How urgent?", "criteria": ["Low", "High"]}


def build_request_body(state="I was charged twice.", **questions):
    return {"model": "jev-latest", "state": state, "questions": questions or {"refund": REFUND}}


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class BlockingModel(ScriptedModel):
    """Blocks until `release_event` is set. `batches` records the states of each call."""

    def __init__(self):
        super().__init__({"refund": 0.95})
        self.release_event, self.batches = Event(), []

    def answer(self, requests, /):
        self.batches.append([request.state for request in requests])
        assert self.release_event.wait(30)
        return super().answer(requests)


@contextmanager
def serve_in_thread(app):
    """Serve an ASGI application on a free loopback port, and yield its base URL."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off"))
    with create_listener(0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


@contextmanager
def start_server_thread(model, access_control=None, max_pending=256, **engine_options):
    """Serve `model` in a thread, and yield an HTTP client for it."""
    with closing(Engine(model, **engine_options)) as engine:
        app = create_system_one_app(engine, engine.policy, access_control or ApiAccessControl(), max_pending)
        with serve_in_thread(app) as url, httpx2.Client(base_url=url, trust_env=False, timeout=30) as client:
            yield client


@contextmanager
def start_server_process(flags, directory, **variables):
    """Run `adjudge serve` with additional environment variables, and yield its process and base URL."""
    environment = {name: value for name, value in os.environ.items() if name != "ADJUDGE_SERVE_KEY"} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-m", "adjudge", "serve", "--port", "0", "--json", *shlex.split(flags)]
    with subprocess.Popen(command, cwd=directory, env=environment, **pipes) as process:
        try:
            yield process, json.loads(process.stdout.readline() or process.stderr.read())["url"]
        finally:
            process.kill()
