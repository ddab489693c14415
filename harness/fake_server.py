"""A scriptable loopback server for the System One, OpenRouter and OpenAI Decisions APIs.

with FakeServer(answers={"refund": 0.97}, latency_seconds=0.01) as server:
    server.enqueue_responses(ScriptedResponse(503))  # later requests get the default response
    model = SystemOne(server.url)
    ...
    server.requests[0].state, server.requests[0].headers["authorization"]

Every setting is an attribute, and may be changed while the server runs.
"""

import json
import math
import select
import socket
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Literal, Self

from adjudge.core.questions import ChoiceAnswer, ScoreAnswer


@dataclass
class ReceivedRequest:
    """A recorded request. Header names are in lower case, and `port` identifies the connection."""

    path: str
    headers: dict[str, str]
    body: dict[str, Any]
    time: float
    port: int
    status: int | None = None

    @property
    def state(self) -> Any:
        return self.body["input" if self.is_for_openai else "state"]

    @property
    def is_for_openai(self) -> bool:
        return self.path.endswith("/decisions")

    @property
    def questions(self) -> dict[str, Any]:
        """The questions in System One format, for any API."""
        if self.is_for_openai:
            return {question["name"]: _convert_openai_question(question) for question in self.body["questions"]}
        return dict(self.body["questions"])


@dataclass
class ScriptedResponse:
    """A response. `body` is bytes or a JSON value; if omitted, status 200 has the default answers.

    `stall` stops before the headers or halfway through the body, until the client disconnects.
    `byte_delay_seconds` separates the bytes. `should_disconnect` closes the connection with no response.
    """

    status: int = 200
    body: Any = None
    headers: Mapping[str, str] = field(default_factory=dict)
    stall: Literal["headers", "body"] | None = None
    byte_delay_seconds: float = 0.0
    should_disconnect: bool = False


class RateLimit:
    """A token bucket or window rate limiter. `burst` is the bucket size, by default `requests_per_second`."""

    def __init__(
        self,
        requests_per_second: float,
        kind: Literal["bucket", "fixed", "sliding"] = "bucket",
        *,
        retry_after: str | None = None,
        burst: float | None = None,
    ) -> None:
        self.requests_per_second, self.kind, self.retry_after = requests_per_second, kind, retry_after
        self._tokens = self._burst = burst or requests_per_second
        self._last_refill_time = -math.inf
        self._admission_times: deque[float] = deque()

    def admit_request(self, now: float) -> bool:
        return self._acquire_token(now) if self.kind == "bucket" else self._acquire_window_slot(now)

    def _acquire_token(self, now: float) -> bool:
        self._tokens = min(self._burst, self._tokens + (now - self._last_refill_time) * self.requests_per_second)
        self._last_refill_time = now
        is_admitted = self._tokens >= 1
        self._tokens -= is_admitted
        return is_admitted

    def _acquire_window_slot(self, now: float) -> bool:
        window_start = math.floor(now) if self.kind == "fixed" else now - 1
        while self._admission_times and self._admission_times[0] < window_start:
            self._admission_times.popleft()
        if is_admitted := len(self._admission_times) < self.requests_per_second:
            self._admission_times.append(now)
        return is_admitted


@dataclass
class FakeServer:
    """`answers` maps a question's id, or a part of its instructions, to P(yes), an option, a level's
    number or a complete wire answer. It may instead be a function of the state and the wire question.
    Other questions get P(yes) 0.95, the first option or the lowest level.

    `responder` is called with each request and may return its response. `key`, if set, is required.
    """

    answers: Mapping[str, Any] | Callable[[Any, dict[str, Any]], Any] = field(default_factory=dict)
    version: str = "jev-1.14.0"
    latency_seconds: float = 0.0
    input_tokens: int = 300
    openrouter_cost: float = 0.00002
    key: str | None = None
    rate_limit: RateLimit | None = None
    responder: Callable[[ReceivedRequest], ScriptedResponse | None] | None = None
    tls: ssl.SSLContext | None = None

    def __post_init__(self) -> None:
        self.requests: list[ReceivedRequest] = []
        self.in_flight_count = self.max_in_flight = 0
        self.disconnect_event = threading.Event()
        """Set when a client closes a stalled or delayed response."""
        self.stop_event = threading.Event()
        self._condition = threading.Condition()
        self._response_queue: deque[ScriptedResponse] = deque()

    def __enter__(self) -> Self:
        self._http_server = _FakeHttpServer(("127.0.0.1", 0), _FakeRequestHandler)
        self._http_server.fake_server = self
        if self.tls:
            self._http_server.socket = self.tls.wrap_socket(self._http_server.socket, server_side=True)
        self.url = f"{'https' if self.tls else 'http'}://127.0.0.1:{self._http_server.server_port}"
        threading.Thread(target=self._http_server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_event.set()
        self._http_server.shutdown()
        self._http_server.server_close()

    def get_environment(self) -> dict[str, str]:
        """Return environment variables that direct every provider to this server, each with a distinct key."""
        paths = {"TYPESAFE": "", "OPENROUTER": "/openrouter/v1", "OPENAI": "/openai/v1"}
        urls = {f"{provider}_BASE_URL": self.url + path for provider, path in paths.items()}
        return urls | {f"{provider}_API_KEY": f"sk-{provider[::-1]}-5b4a3928" for provider in paths}

    def enqueue_responses(self, *responses: ScriptedResponse) -> None:
        """Queue one response for each of the next requests."""
        self._response_queue.extend(responses)

    def wait_for_requests(self, request_count: int, timeout_seconds: float = 30) -> None:
        with self._condition:
            assert self._condition.wait_for(lambda: len(self.requests) >= request_count, timeout_seconds)

    def build_response_body(self, request: ReceivedRequest) -> dict[str, Any]:
        """Build the default body of a 200 response."""
        answers = {
            name: build_wire_answer(question, self._get_configured_answer(request.state, name, question))
            for name, question in request.questions.items()
        }
        usage = {"input_tokens": self.input_tokens, "output_tokens": 20}
        body = {"model": self.version, "usage": usage, "answers": answers}
        if request.path.startswith("/openrouter/"):
            usage_with_cost = {**usage, "cost": self.openrouter_cost}
            return {**body, "id": f"gen-{request.time:.6f}", "provider": "TypeSafe", "usage": usage_with_cost}
        return _convert_to_openai_response(body, request.body["model"]) if request.is_for_openai else body

    def _get_configured_answer(self, state: Any, name: str, question: dict[str, Any]) -> Any:
        if callable(self.answers):
            return self.answers(state, question)
        matching_answers = (value for substring, value in self.answers.items() if substring in question["instructions"])
        return self.answers.get(name, next(matching_answers, None))

    def _handle_request(self, request: ReceivedRequest) -> ScriptedResponse:
        with self._condition:
            self.requests.append(request)
            self.in_flight_count += 1
            self.max_in_flight = max(self.max_in_flight, self.in_flight_count)
            response = self._response_queue.popleft() if self._response_queue else self._get_rejection(request)
            self._condition.notify_all()
        try:
            if response is None:
                self.stop_event.wait(self.latency_seconds)
                response = (self.responder and self.responder(request)) or ScriptedResponse()
            request.status = response.status
            return response
        finally:
            with self._condition:
                self.in_flight_count -= 1

    def _get_rejection(self, request: ReceivedRequest) -> ScriptedResponse | None:
        authorization = request.headers.get("authorization")
        if self.key is not None and authorization != f"Bearer {self.key}":
            return create_error_response(
                401 if authorization else 403, "authentication_error", "The key was not accepted."
            )
        if (limit := self.rate_limit) and not limit.admit_request(time.monotonic()):
            headers = {"retry-after": limit.retry_after} if limit.retry_after else {}
            return ScriptedResponse(429, {"detail": "Too many requests."}, headers)
        return None


def create_error_response(status: int, error_type: str, message: str | None = None) -> ScriptedResponse:
    return ScriptedResponse(status, {"detail": {"error_type": error_type, **({"message": message} if message else {})}})


def build_wire_answer(question: Mapping[str, Any], expected: Any = None) -> Any:
    if isinstance(expected, dict):
        return expected
    if question["type"] == "noul":
        return {"type": "noul", "noul": 0.95 if expected is None else expected}
    criteria = question["criteria"]
    if question["type"] == "choice":
        choice = ChoiceAnswer.from_probabilities(_build_distribution(list(criteria), expected))
        fields = {"choice": choice.choice, "probabilities": dict(choice.probabilities)}
        return {"type": "choice", "confidence": choice.confidence, **fields}
    legend = {str(level): text for level, text in enumerate(criteria)}
    probabilities = _build_distribution(list(legend), expected)
    score = ScoreAnswer.from_probabilities(list(probabilities.values()))
    fields = {"legend": legend, "probabilities": probabilities}
    return {"type": "score", "score": score.score, "confidence": score.confidence, **fields}


def _convert_openai_question(question: Mapping[str, Any]) -> dict[str, Any]:
    base_fields = {"type": question["type"], "instructions": question["instructions"]}
    if question["type"] == "choice":
        return {
            **base_fields,
            "criteria": {choice["value"]: choice.get("description") for choice in question["choices"]},
        }
    if question["type"] == "score":
        return {**base_fields, "criteria": [level["label"] for level in question["levels"]]}
    return {**base_fields, "type": "noul"}


def _convert_to_openai_response(body: Mapping[str, Any], model: str) -> dict[str, Any]:
    usage = {
        **body["usage"],
        "total_tokens": sum(body["usage"].values()),
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    answers = [{"name": name, **_convert_to_openai_answer(**answer)} for name, answer in body["answers"].items()]
    return {"model": model, "answers": answers, "usage": usage}


def _convert_to_openai_answer(legend: Mapping[str, str] | None = None, **answer: Any) -> dict[str, Any]:
    if answer["type"] == "noul":
        return {"type": "predicate", "probability": answer["noul"]}
    if answer["type"] == "refusal":
        return answer
    probabilities = [
        {
            "probability": probability,
            **({"value": int(key), "label": legend[key]} if legend else {"value": key}),
        }
        for key, probability in answer["probabilities"].items()
    ]
    return {**answer, "probabilities": probabilities}


def _build_distribution(names: Sequence[str], expected: Any) -> dict[str, float]:
    if len(names) == 1:
        return {names[0]: 1.0}
    return {
        **dict.fromkeys(names, 0.1 / (len(names) - 1)),
        names[0] if expected is None else str(expected): 0.9,
    }


def get_unused_url() -> str:
    """Return a loopback URL on which nothing listens."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return f"http://127.0.0.1:{listener.getsockname()[1]}"


class _FakeHttpServer(ThreadingHTTPServer):
    request_queue_size = 256
    fake_server: FakeServer


class _FakeRequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _FakeHttpServer

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self) -> None:
        fake_server, length = self.server.fake_server, int(self.headers["content-length"])
        content = self.rfile.read(length)
        if fake_server.stop_event.is_set() or len(content) < length:
            self.close_connection = True
            return
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = ReceivedRequest(self.path, headers, json.loads(content), time.monotonic(), self.client_address[1])
        response = fake_server._handle_request(request)
        self.close_connection = bool(response.should_disconnect or response.stall)
        if not response.should_disconnect:
            self._send_response(response, *self._encode_response(response, request))

    def _encode_response(self, response: ScriptedResponse, request: ReceivedRequest) -> tuple[bytes, bytes]:
        body = response.body
        if body is None:
            body = self.server.fake_server.build_response_body(request) if response.status == 200 else b""
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        id_header = "x-request-id" if request.is_for_openai else "x-typesafe-request-id"
        headers = {
            "content-type": "application/json",
            "content-length": len(content),
            id_header: f"req-{request.port}-{request.time:.6f}",
            **response.headers,
        }
        lines = [f"HTTP/1.1 {response.status} Fake", *(f"{name}: {value}" for name, value in headers.items())]
        return "\r\n".join([*lines, "", ""]).encode(), content

    def _send_response(self, response: ScriptedResponse, header_bytes: bytes, content: bytes) -> None:
        if response.stall:
            self.wfile.write(header_bytes + content[: len(content) // 2] if response.stall == "body" else b"")
            while not self._wait_for_disconnect(0.05):
                pass
        elif response.byte_delay_seconds:
            for byte in header_bytes + content:
                if self._wait_for_disconnect(response.byte_delay_seconds):
                    break
                self.wfile.write(bytes([byte]))
        else:
            self.wfile.write(header_bytes + content)

    def _wait_for_disconnect(self, timeout_seconds: float) -> bool:
        # A client sends nothing while it waits, so a readable socket is one that it has closed.
        if is_closed := bool(select.select([self.connection], [], [], timeout_seconds)[0]):
            self.server.fake_server.disconnect_event.set()
        return is_closed or self.server.fake_server.stop_event.is_set()

    def log_message(self, format: str, *args: Any) -> None:
        pass
