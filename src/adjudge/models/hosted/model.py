"""Hosted models: each is a provider combined with a wire format."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from adjudge.core.errors import InputError, ModelError
from adjudge.models.base import BaseModel, Estimate, Reply, Request, estimate_tokens
from adjudge.models.hosted.providers import (
    ApiKey,
    OpenAIProvider,
    OpenRouterProvider,
    Provider,
    TypeSafeProvider,
    get_token_price,
    validate_base_url,
)
from adjudge.models.hosted.rate_limit import INITIAL_WINDOW, RetryPolicy, Throttle, validate_seconds
from adjudge.storage.forks import ProcessLocal

if TYPE_CHECKING:
    import httpx2

    from adjudge.models.hosted.transport import ApiClient, WireFormat


class HostedModel(BaseModel):
    """A model that is called over HTTP, with a deadline, retries, rate limiting and a circuit breaker.

    A subclass sets `_create_provider`, and overrides `_load_wire_format` unless its server implements System One.

    Args:
        model: The model's name on the server.
        timeout: The seconds that one request may take, including queueing and retries.
        retry: The backoff delays. The default is `RetryPolicy()`.
        transport: Replaces the network transport, for example with `httpx2.MockTransport`.

    Raises:
        InputError: `model` is not a name, `timeout` is not a positive number, or `retry` is not a `RetryPolicy`.
    """

    throttle: Throttle | None = None
    """A rate limit shared with other processes. By default, the limit is per process."""
    _create_provider: Callable[[], Provider]

    def __init__(
        self,
        model: str,
        timeout: float = 60.0,
        *,
        retry: RetryPolicy | None = None,
        transport: httpx2.AsyncBaseTransport | None = None,
    ) -> None:
        self._provider, self._wire_format = self._create_provider(), self._load_wire_format()
        if not isinstance(model, str) or not model.strip() or not model.isprintable():
            raise InputError(f'model must be a non-empty, printable name, such as "jev-latest", not {model!r}.')
        if not isinstance(retry, RetryPolicy | None):
            raise InputError(f"retry must be a RetryPolicy, not {type(retry).__name__}.")
        self.name = model.strip()
        self.endpoint = self._provider.get_endpoint(self._wire_format.path)
        self.timeout = validate_seconds(timeout, "timeout")
        self._retry, self._transport = retry or RetryPolicy(), transport
        self._client = ProcessLocal(self._create_client)

    def answer(self, requests: Sequence[Request], /) -> Sequence[Reply | ModelError]:
        """Send the requests, one at a time.

        Args:
            requests: The states and their questions.

        Returns:
            A reply or an error for each request.

        Raises:
            ModelUnavailable: No request can succeed, for example because the API key is invalid.
        """
        client = self._client.get_or_create_value()
        return [client.send_request(request) for request in requests]

    def get_capacity(self) -> int:
        client = self._client.get_existing_value()
        return client.throttle.get_capacity() if client else INITIAL_WINDOW

    def estimate(self, request: Request) -> Estimate:
        token_count = estimate_tokens(request.state, request.questions.values())
        price = self._provider.estimate_token_price(self.name)
        is_within_limit = self._wire_format.is_within_limit(len(request.questions), token_count)
        return Estimate(token_count, None if price is None else token_count * price, is_within_limit)

    def warm(self) -> None:
        with self._client.get_or_create_value().http_client.acquire_client():
            get_token_price(self.name, self._provider.price_list)

    def close(self) -> None:
        if client := self._client.pop_existing_value():
            client.close()

    def _load_wire_format(self) -> WireFormat:
        # The wire formats import pydantic, which a program that uses no hosted model should not load.
        from adjudge.models.hosted.system_one import SystemOneFormat

        return SystemOneFormat()

    def _create_client(self) -> ApiClient:
        from adjudge.models.hosted.transport import ApiClient

        return ApiClient(
            self.name, self._provider, self._wire_format, self.timeout, self._retry, self._transport, self.throttle
        )

    def __setstate__(self, state: dict[str, object]) -> None:
        # A copy creates a separate client, because its settings, such as `timeout`, can differ from the original's.
        vars(self).update(state, _client=ProcessLocal(self._create_client))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name} at {self.endpoint}>"


class SystemOne(HostedModel):
    """A model on any server that implements System One.

    Args:
        base_url: The server's root URL, with no credentials or query.
        model: The model's name on the server.
        api_key: Sent as a bearer token. No provider's environment variable is ever used instead.
        timeout: The seconds that one request may take, including queueing and retries.
        retry: The backoff delays. The default is `RetryPolicy()`.
        transport: Replaces the network transport, for example with `httpx2.MockTransport`.

    Raises:
        InputError: An argument is invalid.
    """

    provider = Provider.name

    def __init__(
        self,
        base_url: str,
        model: str = "jev-latest",
        api_key: str | None = None,
        timeout: float = 60.0,
        *,
        retry: RetryPolicy | None = None,
        transport: httpx2.AsyncBaseTransport | None = None,
    ) -> None:
        if not isinstance(api_key, str | None):
            raise InputError(f"api_key must be a string, not {type(api_key).__name__}.")
        key = ApiKey(api_key, "api_key= (on the command line, ADJUDGE_API_KEY)", is_required=False)
        self._create_provider = partial(Provider, validate_base_url(base_url, "The base URL"), key)
        super().__init__(model, timeout, retry=retry, transport=transport)


class TypeSafe(HostedModel):
    """TypeSafe's hosted Jev. It reads `TYPESAFE_API_KEY` and `TYPESAFE_BASE_URL`.

    Args:
        model: A version, or an alias such as `jev-latest`.
        timeout: The seconds that one request may take, including queueing and retries.
        retry: The backoff delays. The default is `RetryPolicy()`.
        transport: Replaces the network transport, for example with `httpx2.MockTransport`.

    Raises:
        InputError: An argument or `TYPESAFE_BASE_URL` is invalid.
    """

    provider = TypeSafeProvider.name
    _create_provider = TypeSafeProvider

    def __init__(
        self,
        model: str = "jev-latest",
        timeout: float = 60.0,
        *,
        retry: RetryPolicy | None = None,
        transport: httpx2.AsyncBaseTransport | None = None,
    ) -> None:
        super().__init__(model, timeout, retry=retry, transport=transport)


class OpenRouter(HostedModel):
    """A decision model on OpenRouter. It reads `OPENROUTER_API_KEY` and `OPENROUTER_BASE_URL`.

    Args:
        model: OpenRouter's full name for the model, such as `typesafe/jev-1.13`.
        timeout: The seconds that one request may take, including queueing and retries.
        retry: The backoff delays. The default is `RetryPolicy()`.
        transport: Replaces the network transport, for example with `httpx2.MockTransport`.

    Raises:
        InputError: An argument or `OPENROUTER_BASE_URL` is invalid.
    """

    provider = OpenRouterProvider.name
    _create_provider = OpenRouterProvider


class OpenAI(HostedModel):
    """A model of OpenAI's Decisions API. It reads the same environment variables as OpenAI's SDK.

    Args:
        model: The model's name, such as `gpt-6-luna`.
        timeout: The seconds that one request may take, including queueing and retries.
        retry: The backoff delays. The default is `RetryPolicy()`.
        transport: Replaces the network transport, for example with `httpx2.MockTransport`.

    Raises:
        InputError: An argument or `OPENAI_BASE_URL` is invalid.
    """

    provider = OpenAIProvider.name
    _create_provider = OpenAIProvider

    def _load_wire_format(self) -> WireFormat:
        from adjudge.models.hosted.openai_decisions import OpenAIDecisionsFormat

        return OpenAIDecisionsFormat()
