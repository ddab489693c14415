"""HTTP for hosted models: the event loop, the client, error classification and retries.

Each HTTP exchange runs on one event loop thread per process, where a timeout or a cancellation can interrupt
it at any point. Retries and rate limiting run on the calling thread, because a `Throttle` may block.
"""

import asyncio
import json
import math
import os
import random
import re
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, aclosing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from email.utils import mktime_tz, parsedate_tz
from functools import partial
from ipaddress import ip_address
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlsplit

import httpx2
import tenacity
from anyio.from_thread import BlockingPortalProvider

from adjudge.core.errors import ModelError, ModelUnavailable, RequestTooLarge
from adjudge.core.questions import Usage
from adjudge.models.base import CancellationToken, Reply, Request
from adjudge.models.hosted.providers import Provider, Redactor, preload_prices
from adjudge.models.hosted.rate_limit import CircuitBreaker, RetryPolicy, Throttle
from adjudge.models.hosted.system_one import DecodedResponse, parse_identifier, parse_json_object
from adjudge.models.validation import check_answers
from adjudge.storage.forks import ProcessLocal

_MAX_RESPONSE_MEGABYTES = 32
_KEEPALIVE_SECONDS = 30
_MAX_TRANSIENT_ATTEMPTS = 5
_MAX_CONNECT_ATTEMPTS = 4
_MAX_ERROR_LENGTH = 600

_OVERLOAD_STATUSES = (429, 529)
_UNKNOWN_MODEL_PATTERN = re.compile(
    r"(unknown|invalid|unsupported|no such)[ _]model\b|model_not_found|^body\.model:"
    r"|\bmodel (\S+ )?(is |was )?(not found|does not exist|unknown)|not a valid model"
)
_TOO_LARGE_PATTERN = re.compile("max_tokens_exceeded|context_length_exceeded")
# OpenRouter uses 403 for a flagged subject and for an exhausted budget, as well as for a disabled key.
_MODERATION_PATTERN = re.compile("moderation|flagged|request blocked")
_SPEND_LIMIT_PATTERN = re.compile("(budget|key) limit exceeded")
# Values of `error.code` and `error.type` (OpenAI, with status 429) and of `error.metadata` (OpenRouter).
_NO_CREDIT_CODES = {"insufficient_quota", "billing_not_active", "credit_balance_exhausted"}
_SPEND_LIMIT_CODES = {
    "api_key_spend_limit_exceeded",
    "project_spend_limit_exceeded",
    "organization_spend_limit_exceeded",
    "organization_usage_limit_exceeded",
    "usage_limit_exceeded",
    "openrouter_key_limit",
    "openrouter_guardrail_budget",
    "openrouter_workspace_budget",
}
_IN_FLIGHT_BUDGET_CODE = "openrouter_in_flight_budget"
_MODERATION_CODE = "content_policy_violation"


class WireFormat(Protocol):
    """Converts between adjudge's types and the JSON bodies of one HTTP API, for any provider."""

    path: str
    """The path of the API, relative to a provider's base URL."""

    def is_within_limit(self, question_count: int, token_count: int) -> bool:
        """Return whether a request of this size is within the API's limits."""

    def encode_request(self, model_name: str, request: Request) -> dict[str, Any]:
        """Build the request body, or raise `ModelError` if the API cannot express a question."""

    def decode_response(self, request: Request, body: dict[str, Any]) -> DecodedResponse:
        """Decode a successful response, or raise `ModelError`. `check_answers` then validates the numbers."""


class _EventLoop(asyncio.SelectorEventLoop):
    """Resolves host names on daemon threads.

    The default executor's threads are joined when the loop closes and at exit, so a stalled lookup would
    block both. That executor also rejects work once the main thread has finished.
    """

    async def getaddrinfo(self, host: Any, port: Any, **options: Any) -> Any:
        future: Future[Any] = Future()

        def resolve_host() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(socket.getaddrinfo(host, port, **options))
                except Exception as error:
                    future.set_exception(error)

        threading.Thread(target=resolve_host, name="adjudge-resolver", daemon=True).start()
        return await asyncio.wrap_future(future)


# A forked child has no event loop thread, so it starts a new one.
_PORTAL_PROVIDER = ProcessLocal(partial(BlockingPortalProvider, backend_options={"loop_factory": _EventLoop}))


class HttpResponse(NamedTuple):
    """A response whose body has been read."""

    status_code: int
    headers: Mapping[str, str]
    content: bytes


type _ClientHandle = tuple[asyncio.AbstractEventLoop, httpx2.AsyncClient]


class HttpClient:
    """A blocking, thread-safe interface to an `httpx2.AsyncClient`, for use in one process.

    It opens on first use. The event loop thread runs only while at least one client is open.

    Args:
        url: The URL of every request.
        headers: The headers of every request.
        connect_timeout: The seconds allowed for opening a connection.
        transport: Replaces the network transport.
    """

    def __init__(
        self, url: str, headers: Mapping[str, str], connect_timeout: float, transport: httpx2.AsyncBaseTransport | None
    ) -> None:
        self._url, self._headers = url, headers
        self._connect_timeout, self._transport = connect_timeout, transport
        self._lock = threading.Lock()
        self._resources = ExitStack()
        self._handle: _ClientHandle | None = None
        self._active_count = 0
        self._is_closing = False

    def post_request(self, content: bytes, deadline: float, cancellation: CancellationToken) -> HttpResponse:
        """Send one request and read the complete response.

        Returns:
            The response, regardless of its status code.

        Raises:
            TimeoutError: The monotonic clock reached `deadline`.
            CancelledError: `cancellation` was cancelled.
            ModelError: The response is too large, or the client cannot be created.
            httpx2.HTTPError: The connection failed.
        """
        with self.acquire_client() as (loop, client):
            # `portal.start_task_soon` waits for the task to start, which costs two more thread switches.
            future = asyncio.run_coroutine_threadsafe(self._exchange_messages(client, content, deadline), loop)
            with cancellation.register_listener(future.cancel):
                return future.result()

    @contextmanager
    def acquire_client(self) -> Iterator[_ClientHandle]:
        """Open the client if necessary, and defer any `close` until the block exits."""
        with self._lock:
            handle = self._handle = self._handle or self._open_client()
            self._active_count += 1
        try:
            yield handle
        finally:
            with self._lock:
                self._active_count -= 1
                self._close_client_if_idle()

    def close(self) -> None:
        """Close the connections as soon as no request is in flight."""
        with self._lock:
            self._is_closing = True
            self._close_client_if_idle()

    def _close_client_if_idle(self) -> None:
        if self._is_closing and not self._active_count:
            self._handle = None
            self._resources.close()

    def _open_client(self) -> _ClientHandle:
        try:
            client = httpx2.AsyncClient(
                headers=self._headers,
                verify=httpx2.create_ssl_context(),
                timeout=httpx2.Timeout(None, connect=self._connect_timeout),
                limits=httpx2.Limits(max_connections=None, keepalive_expiry=_KEEPALIVE_SECONDS),
                follow_redirects=False,
                # A proxy would route the subject through another machine, although the server is local.
                trust_env=not _is_local_url(self._url),
                transport=self._transport,
            )
        except (OSError, ImportError, ValueError, httpx2.InvalidURL) as error:
            # The error's message is omitted, because a proxy URL may contain a password.
            raise ModelUnavailable(
                f"Cannot create an HTTP client for {self._url} ({type(error).__name__}). "
                "Check the proxy variables, SSL_CERT_FILE and SSL_CERT_DIR."
            ) from None
        portal = self._resources.enter_context(_PORTAL_PROVIDER.get_or_create_value())
        self._resources.callback(portal.call, client.aclose)
        return portal.call(asyncio.get_running_loop), client

    async def _exchange_messages(self, client: httpx2.AsyncClient, content: bytes, deadline: float) -> HttpResponse:
        # httpx2's timeouts restart with every chunk, so they cannot bound the entire exchange.
        async with (
            asyncio.timeout(deadline - time.monotonic()),
            client.stream("POST", self._url, content=content) as response,
            aclosing(response.aiter_bytes()) as chunks,
        ):
            body = bytearray()
            async for chunk in chunks:
                body += chunk
                if len(body) > _MAX_RESPONSE_MEGABYTES << 20:
                    raise ModelError(f"The response is larger than {_MAX_RESPONSE_MEGABYTES} MB.")
        return HttpResponse(response.status_code, response.headers, bytes(body))


def _is_local_url(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        address = ip_address(host)
    except ValueError:
        return host.removesuffix(".") == "localhost"
    # A server bound to all interfaces prints 0.0.0.0 as its address, and users copy that.
    return address.is_loopback or address.is_unspecified


def _close_abandoned_client(client: HttpClient, process_id: int) -> None:
    if process_id != os.getpid():
        return
    if not threading.current_thread().is_alive():
        # The main thread is running exit handlers, and would not wait for another thread.
        client.close()
    else:
        # Garbage collection can run on the event loop's thread, where `close` would deadlock.
        threading.Thread(target=client.close, name="adjudge-close", daemon=True).start()


@dataclass(frozen=True, slots=True)
class AttemptFailure:
    """A failed attempt.

    Args:
        error: The error to report if the request is not retried.
        max_attempts: The number of attempts allowed for this kind of failure.
        retry_after: The delay in seconds that the server requested.
        is_overload: Whether to reduce the request rate.
        may_be_outage: Whether the cause may be the server rather than the request.
    """

    error: ModelError
    max_attempts: float = 1
    retry_after: float | None = None
    is_overload: bool = False
    may_be_outage: bool = False


def classify_response(
    response: HttpResponse, provider: Provider, endpoint: str, redact_text: Callable[[str], str]
) -> AttemptFailure:
    """Map an unsuccessful response to an error and a retry rule."""
    status = response.status_code
    try:
        body = json.loads(response.content)
        reason = _extract_reason(body)
    except ValueError, RecursionError:
        body, reason = None, response.content[:4096].decode(errors="replace")
    if status == 403 and body is None and reason.strip():
        # The APIs report authentication errors as JSON, so a firewall generated this page.
        message = f"{endpoint} returned 403 with a non-JSON page: a firewall or proxy blocked this request."
        return AttemptFailure(ModelError(message), may_be_outage=True)
    codes = _extract_error_codes(body)
    redacted_reason = redact_text(reason).rstrip(".")
    message = f"{endpoint} returned {status}" + (f": {redacted_reason}." if redacted_reason else ".")
    is_overload = status in _OVERLOAD_STATUSES
    if status == 402 and _IN_FLIGHT_BUDGET_CODE in codes:
        is_overload = True
    elif status == 403 and (_MODERATION_CODE in codes or _MODERATION_PATTERN.search(reason.lower())):
        return AttemptFailure(ModelError(message))
    elif hint := _get_fatal_error_hint(status, codes, redacted_reason.lower(), provider.api_key.source):
        return AttemptFailure(ModelUnavailable(f"{message} {hint}"))
    elif status == 413 or (status < 500 and not is_overload and _TOO_LARGE_PATTERN.search(reason)):
        hint = "The request is too large for the model. Reduce the subject with seen_as or columns."
        return AttemptFailure(RequestTooLarge(f"{message} {hint}"))
    should_retry = provider.should_retry_header and response.headers.get(provider.should_retry_header)
    if not (is_overload or status >= 500 or status in provider.retry_statuses or should_retry == "true"):
        return AttemptFailure(ModelError(message))
    max_attempts = 1 if should_retry == "false" else math.inf if is_overload else _MAX_TRANSIENT_ATTEMPTS
    retry_after = parse_retry_after(response.headers)
    return AttemptFailure(ModelError(message), max_attempts, retry_after, is_overload, may_be_outage=True)


def _get_fatal_error_hint(status: int, codes: set[str], reason: str, key_source: str) -> str | None:
    """Return the hint for an error that applies to all requests, or `None` for any other error."""
    if codes & _SPEND_LIMIT_CODES or (status == 403 and _SPEND_LIMIT_PATTERN.search(reason)):
        return "The account or key has reached a spend limit. Increase it or wait for its reset."
    if status == 402 or codes & _NO_CREDIT_CODES:
        return "The account has no credit remaining. Add credit, then run again."
    if status in (401, 403):
        return f"The API key is missing or invalid. Check {key_source}."
    if status in (404, 405, 501):
        return "Check the base URL, and that the server has a decision model of that name."
    if 300 <= status < 400:
        return "Redirects are not followed, since they could disclose the key. Check the base URL."
    if status in (400, 422) and _UNKNOWN_MODEL_PATTERN.search(reason):
        return "Check the model's name."
    return None


def classify_exception(error: Exception, endpoint: str, redact_text: Callable[[str], str]) -> AttemptFailure:
    """Map an exception from `HttpClient.post_request` to an error and a retry rule."""
    if isinstance(error, ModelError):
        return AttemptFailure(error)
    reason = redact_text(str(error)).rstrip(".") or type(error).__name__
    if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError):
        message = f"Cannot reach {endpoint}: {reason}. Check the URL, and that the server is running."
        return AttemptFailure(ModelUnavailable(message), _MAX_CONNECT_ATTEMPTS, may_be_outage=True)
    max_attempts = _MAX_TRANSIENT_ATTEMPTS if isinstance(error, httpx2.TransportError) else 1
    return AttemptFailure(ModelError(f"The request to {endpoint} failed: {reason}."), max_attempts, may_be_outage=True)


def parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the delay in seconds from `retry-after-ms` or `Retry-After`, or `None` if neither is valid."""
    for header, units_per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[header]) / units_per_second) < math.inf:
                return seconds
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(headers.get("retry-after")):
            return max(0.0, mktime_tz(date) - time.time())
    return None


def _extract_reason(body: Any) -> str:
    """Join the explanatory fields of an error body. Other fields, such as `input`, may echo the subject."""
    if isinstance(body, list):
        return "; ".join(filter(None, map(_extract_reason, body[:5])))
    if not isinstance(body, dict):
        return body if isinstance(body, str) else ""
    location = ".".join(map(str, body["loc"])) if isinstance(body.get("loc"), list) else None
    field_names = ("error_type", "code", "detail", "error", "errors", "message", "msg")
    return ": ".join(filter(None, map(_extract_reason, (location, *map(body.get, field_names)))))


def _extract_error_codes(body: Any) -> set[str]:
    """Return the machine-readable codes in an error body and its `error`, `detail` and `metadata` objects."""
    if not isinstance(body, dict):
        return set()
    values = map(body.get, ("code", "type", "error_type", "limit_source"))
    codes = {value for value in values if isinstance(value, str)}
    return codes.union(*(_extract_error_codes(body.get(key)) for key in ("error", "detail", "metadata")))


@dataclass(slots=True)
class _RetryContext:
    """The state of one request across its attempts."""

    request: Request
    content: bytes
    throttle: Throttle
    start_time: float
    deadline: float
    cancellation: CancellationToken = field(default_factory=CancellationToken)
    """Cancelled when the caller cancels the request or the circuit breaker opens."""
    failures: list[AttemptFailure] = field(default_factory=list)
    no_response_error: TimeoutError | None = None
    """Set if an attempt was sent and received no response. The provider may bill that attempt."""


type _AttemptResult = HttpResponse | AttemptFailure | None
"""A successful response, a failure, or `None` after a timeout or a cancellation."""


@dataclass(eq=False)
class ApiClient:
    """Sends one model's requests from one process. It is thread-safe.

    Args:
        model_name: The model's name on the server.
        provider: The server and account.
        wire_format: The API that the server implements.
        timeout: The seconds that one request may take, including queueing and retries.
        retry_policy: The backoff delays.
        transport: Replaces the network transport.
        shared_throttle: A rate limit shared with other processes, if there is one.

    Raises:
        ModelUnavailable: The API key is missing or malformed.
    """

    model_name: str
    provider: Provider
    wire_format: WireFormat
    timeout: float
    retry_policy: RetryPolicy
    transport: httpx2.AsyncBaseTransport | None
    shared_throttle: Throttle | None

    def __post_init__(self) -> None:
        self._endpoint = self.provider.get_endpoint(self.wire_format.path)
        self._redactor = Redactor(self.provider.resolve_api_key())
        headers = {**self.provider.headers, "accept": "application/json", "content-type": "application/json"}
        if self._redactor.key is not None:
            headers["authorization"] = f"Bearer {self._redactor.key}"
            self._redactor.install_log_filter()
        url = self._endpoint + self.wire_format.path
        self.http_client = HttpClient(url, headers, self.retry_policy.connect_timeout, self.transport)
        self._finalizer = weakref.finalize(self, _close_abandoned_client, self.http_client, os.getpid())
        self.throttle = self.shared_throttle or Throttle()
        self._breaker = CircuitBreaker(self.timeout, self.retry_policy.breaker_cooldown)
        self._backoff = tenacity.wait_exponential(self.retry_policy.initial_backoff, self.retry_policy.max_backoff)

    def close(self) -> None:
        self._finalizer.detach()
        self.http_client.close()

    def send_request(self, request: Request) -> Reply | ModelError:
        """Send a request, with retries, and decode the response.

        Returns:
            The reply, or an error that applies only to this request.

        Raises:
            ModelUnavailable: No request can succeed.
        """
        preload_prices(self.model_name, self.provider.price_list)
        try:
            return self._decode_reply(request, self._fetch_response(request))
        except ModelUnavailable:
            raise
        except ModelError as error:
            # A new instance, without the traceback or the chained exceptions, which may contain the key.
            return type(error)(self._redactor.mask_key_fragments(str(error)[:_MAX_ERROR_LENGTH]))

    def _encode_request(self, request: Request) -> bytes:
        body = self.wire_format.encode_request(self.model_name, request)
        try:
            return json.dumps(body, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
        except (TypeError, ValueError) as error:
            raise ModelError(f"The request cannot be sent as JSON ({type(error).__name__}).") from None

    def _decode_reply(self, request: Request, response: HttpResponse) -> Reply:
        answers, metadata = self.wire_format.decode_response(request, parse_json_object(response.content))
        request_id = parse_identifier(self.provider.get_request_id(response.headers, metadata))
        reply = Reply(
            model=metadata.model and self._redactor.mask_key(metadata.model),
            answers={question_id: answer for question_id, answer in answers.items() if answer is not None},
            usage=Usage(metadata.input_tokens or 0, metadata.output_tokens or 0),
            cost=self.provider.compute_cost(self.model_name, metadata),
            request_id=request_id and self._redactor.mask_key(request_id),
            refused=tuple(question_id for question_id, answer in answers.items() if answer is None),
        )
        # Validation errors quote invalid values. Validate here if those could contain the key, to mask it.
        if self._redactor.has_key_prefix(response.content):
            check_answers(request, reply)
        return reply

    def _fetch_response(self, request: Request) -> HttpResponse:
        now = time.monotonic()
        context = _RetryContext(request, self._encode_request(request), self.throttle, now, now + self.timeout)
        breaker_token = self._breaker.get_cancellation_token(now)
        cancel_request = context.cancellation.cancel
        with request.cancellation.register_listener(cancel_request), breaker_token.register_listener(cancel_request):
            result = self._send_attempt(context)
            # `Retrying` creates reference cycles that retain the request, so a success bypasses it.
            if isinstance(result, AttemptFailure):
                result = self._retry_request(context, result)
        if isinstance(result, HttpResponse):
            return result
        if request.cancellation.is_cancelled:
            raise ModelError("The request was cancelled.")
        error = result.error if result else self._build_timeout_error(context)
        if result is None and not breaker_token.is_cancelled:
            self._record_failure(context, error, max(0.0, context.deadline - time.monotonic()))
        if breaker_token.is_cancelled:
            # The rate that was estimated during the outage would slow the recovery.
            self.throttle = self.shared_throttle or Throttle()
            raise ModelUnavailable(
                f"No request to {self._endpoint} succeeded within the timeout of {self.timeout:g} s. "
                f"Last failure: {self._breaker.last_failure_message}"
            ) from context.no_response_error
        raise error

    def _send_attempt(self, context: _RetryContext) -> _AttemptResult:
        send_time = context.throttle.acquire_permit(context.deadline, context.cancellation)
        if send_time is None:
            return None
        redact_text = partial(self._redactor.redact_message, state=context.request.state)
        try:
            response = self.http_client.post_request(context.content, context.deadline, context.cancellation)
        except TimeoutError, CancelledError:
            context.no_response_error = TimeoutError("A request was sent and received no response.")
            return None
        except Exception as error:
            failure = classify_exception(error, self._endpoint, redact_text)
        else:
            if 200 <= response.status_code < 300:
                self._breaker.record_success(time.monotonic())
                context.throttle.record_success(send_time)
                return response
            failure = classify_response(response, self.provider, self._endpoint, redact_text)
        # `Retry-After: 0` requests an immediate retry, not a lower rate.
        if failure.is_overload and failure.retry_after != 0:
            context.throttle.record_rejection(send_time)
        if failure.may_be_outage:
            self._record_failure(context, failure.error)
        else:
            # Rejecting one request for its content shows that the server is available.
            self._breaker.record_success(time.monotonic())
        context.failures.append(failure)
        return failure

    def _retry_request(self, context: _RetryContext, first_failure: AttemptFailure) -> _AttemptResult:
        retry_controller = tenacity.Retrying(
            retry=tenacity.retry_if_result(partial(self._should_retry, context)),
            wait=partial(self._compute_delay, context),
            stop=tenacity.stop_before_delay(context.deadline - time.monotonic()),
            sleep=partial(self._sleep_before_retry, context),
            retry_error_callback=partial(self._handle_expired_retry, context),
        )
        pending_results = [first_failure]
        return retry_controller(lambda: pending_results.pop() if pending_results else self._send_attempt(context))

    def _should_retry(self, context: _RetryContext, result: _AttemptResult) -> bool:
        if not isinstance(result, AttemptFailure) or result.max_attempts == 1:
            return False
        # Each exhausted request increments the attempt limit of the others, until a request succeeds. An outage
        # then fails only a few rows before it ends or the breaker opens, rather than every row.
        extra_attempt_count = 0 if isinstance(result.error, ModelUnavailable) else self._breaker.exhausted_count
        if sum(not failure.is_overload for failure in context.failures) < result.max_attempts + extra_attempt_count:
            return True
        self._breaker.record_exhaustion()
        return False

    def _compute_delay(self, context: _RetryContext, retry_state: tenacity.RetryCallState) -> float:
        # Proportional jitter: tenacity's additive jitter is clipped once the delay reaches its maximum.
        return max(context.failures[-1].retry_after or 0.0, self._backoff(retry_state) * random.uniform(0.75, 1))

    def _sleep_before_retry(self, context: _RetryContext, seconds: float) -> None:
        if context.failures[-1].is_overload:
            context.throttle.apply_retry_after(context.failures[-1].retry_after or 0)
            context.throttle.sleep_for_backoff(seconds, context.cancellation)
        else:
            context.cancellation.wait_for_cancellation(seconds)

    def _handle_expired_retry(self, context: _RetryContext, retry_state: tenacity.RetryCallState) -> AttemptFailure:
        last_error, delay = context.failures[-1].error, retry_state.upcoming_sleep
        reason = f"A retry in {delay:.1f} s would exceed the timeout of {self.timeout:g} s."
        error = type(last_error)(f"{last_error} {reason}")
        self._record_failure(context, error, delay)
        return replace(context.failures[-1], error=error)

    def _record_failure(self, context: _RetryContext, error: ModelError, delay: float = 0.0) -> None:
        subject_hash, start_time, now = hash(repr(context.request.state)), context.start_time, time.monotonic()
        self._breaker.record_failure(subject_hash, str(error), start_time=start_time, now=now, retry_delay=delay)

    def _build_timeout_error(self, context: _RetryContext) -> ModelError:
        message = f"The request to {self._endpoint} timed out after {self.timeout:g} s."
        if not context.failures:
            return ModelError(f"{message} Try again, or increase the timeout.")
        last_error = context.failures[-1].error
        return type(last_error)(f"{message} Its last failure was: {last_error}")
