"""Providers of hosted models: their base URLs, API keys, headers, retry rules and prices.

Text from a provider is redacted here too, so that no error contains an API key, a subject or a control character.
"""

import json
import logging
import os
import re
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Self
from urllib.parse import quote, urlsplit

from adjudge.core.errors import InputError, ModelUnavailable
from adjudge.core.serialization import State

if TYPE_CHECKING:
    from adjudge.models.hosted.system_one import ResponseMetadata

MAX_JEV_LIST_PRICE = 0.042e-6
"""The highest Jev price per token in genai-prices, which is slow to import. A test compares them."""

_TYPESAFE_PRICE_LIST = "typesafe"
_JEV_NAME_PATTERN = re.compile(r"(~?typesafe/)?jev-(\d|latest$|preview$)")
# Below the threshold of any long-input price tier.
_SAMPLE_TOKEN_COUNT = 1000
_OPENAI_HEADER_VARIABLES = {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"}

# Redaction. Lengths are in characters.
_KEY_FRAGMENT_LENGTH = 8
_MAX_MESSAGE_LENGTH = 300
_SUBJECT_FRAGMENT_LENGTH = 16
_MIN_SUBJECT_VALUE_LENGTH = 4
_HTTP_LOGGER_NAMES = ("httpx2", "httpcore2.http11")

_observed_jev_prices = {MAX_JEV_LIST_PRICE}


@dataclass(frozen=True, slots=True)
class ApiKey:
    """An API key, not yet validated.

    Args:
        value: The key as the user supplied it.
        source: The variable or parameter that sets it, for error messages.
        is_required: Whether a missing key is an error.
    """

    value: str | None = field(repr=False)
    source: str
    is_required: bool

    @classmethod
    def read_variable(cls, variable: str) -> Self:
        """Read a required key from an environment variable."""
        return cls(os.environ.get(variable), variable, is_required=True)

    def validate_value(self) -> str | None:
        """Check that the key can be sent.

        Returns:
            The trimmed key, or `None` if it is optional and unset.

        Raises:
            ModelUnavailable: The key is missing, empty or not valid in an HTTP header.
        """
        if self.value is None and not self.is_required:
            return None
        key = (self.value or "").strip()
        if not key:
            problem = "There is no API key" if self.value is None else "The API key is empty"
            raise ModelUnavailable(f"{problem}. Set {self.source}.")
        if not (key.isascii() and key.isprintable()) or " " in key:
            raise ModelUnavailable(f"The API key contains whitespace or a non-ASCII character. Check {self.source}.")
        return key


class Provider:
    """A server and an account on it. This base class describes any System One server.

    Args:
        base_url: A URL from `validate_base_url`.
        api_key: The only key that is sent to `base_url`.
    """

    name = "systemone"
    """Stored in evidence and cache keys."""
    price_list = _TYPESAFE_PRICE_LIST
    """The provider id in genai-prices."""
    request_id_header = "x-typesafe-request-id"
    retry_statuses: tuple[int, ...] = (408,)
    """The 4xx statuses that are transient, other than 429."""
    should_retry_header: str | None = None
    """A response header whose value, "true" or "false", overrides the retry rule of the status."""

    def __init__(self, base_url: str, api_key: ApiKey) -> None:
        self.base_url = base_url
        self.api_key = api_key
        self.headers: Mapping[str, str] = {}

    def get_endpoint(self, path: str) -> str:
        """Return the URL to which a wire format's `path` is appended. It is part of the cache key."""
        return self.base_url.removesuffix(path)

    def resolve_api_key(self) -> str | None:
        """Return the result of `ApiKey.validate_value` for the current key."""
        # In a notebook, the variable may be set after the model was created.
        if self.api_key.is_required and self.api_key.value is None:
            self.api_key = ApiKey.read_variable(self.api_key.source)
        return self.api_key.validate_value()

    def get_request_id(self, headers: Mapping[str, str], metadata: ResponseMetadata) -> str | None:
        return headers.get(self.request_id_header)

    def estimate_token_price(self, model_name: str) -> float | None:
        """Return the price in dollars per input token for plans and budgets, or `None` if unknown."""
        return get_max_jev_price() if _JEV_NAME_PATTERN.match(model_name) else None

    def compute_cost(self, model_name: str, metadata: ResponseMetadata) -> float | None:
        """Return a response's cost in dollars, or `None` if unknown."""
        return _compute_list_cost(metadata.model, self.price_list, input_tokens=metadata.input_tokens)


class TypeSafeProvider(Provider):
    """TypeSafe, configured by `TYPESAFE_API_KEY` and `TYPESAFE_BASE_URL`."""

    name = "typesafe"

    def __init__(self) -> None:
        base_url = _read_base_url("TYPESAFE_BASE_URL", "https://api.typesafe.ai")
        super().__init__(base_url, ApiKey.read_variable("TYPESAFE_API_KEY"))

    def estimate_token_price(self, model_name: str) -> float:
        return get_max_jev_price()


class OpenRouterProvider(Provider):
    """OpenRouter, configured by `OPENROUTER_API_KEY` and `OPENROUTER_BASE_URL`."""

    name = price_list = "openrouter"

    def __init__(self) -> None:
        base_url = _read_base_url("OPENROUTER_BASE_URL", "https://openrouter.ai/api")
        super().__init__(base_url, ApiKey.read_variable("OPENROUTER_API_KEY"))

    def get_endpoint(self, path: str) -> str:
        # OpenRouter's SDK includes /v1 in the base URL, and TypeSafe's does not.
        return super().get_endpoint(path).removesuffix("/v1")

    def get_request_id(self, headers: Mapping[str, str], metadata: ResponseMetadata) -> str | None:
        return metadata.id

    def estimate_token_price(self, model_name: str) -> float | None:
        return super().estimate_token_price(model_name) or get_token_price(model_name, self.price_list)

    def compute_cost(self, model_name: str, metadata: ResponseMetadata) -> float | None:
        if metadata.cost is None:
            return super().compute_cost(model_name, metadata)
        # With a user-supplied upstream key (BYOK), `cost` is only OpenRouter's fee.
        upstream_cost = metadata.upstream_cost if metadata.is_byok else 0.0
        return None if upstream_cost is None else metadata.cost + upstream_cost


class OpenAIProvider(Provider):
    """OpenAI, configured by the same variables as its SDK, whose retry rules also apply."""

    name = "openai"
    price_list = "openai-decisions"
    request_id_header = "x-request-id"
    retry_statuses = (408, 409)
    should_retry_header = "x-should-retry"

    def __init__(self) -> None:
        base_url = _read_base_url("OPENAI_BASE_URL", "https://api.openai.com/v1")
        super().__init__(base_url, ApiKey.read_variable("OPENAI_API_KEY"))
        values = {header: os.environ.get(variable, "").strip() for header, variable in _OPENAI_HEADER_VARIABLES.items()}
        self.headers = {header: value for header, value in values.items() if value}

    def estimate_token_price(self, model_name: str) -> float | None:
        return get_token_price(model_name, self.price_list)

    def compute_cost(self, model_name: str, metadata: ResponseMetadata) -> float | None:
        token_counts = metadata.model_dump(include={"input_tokens", "cache_read_tokens", "cache_write_tokens"})
        return _compute_list_cost(model_name, self.price_list, **token_counts)


def _read_base_url(variable: str, default: str) -> str:
    return validate_base_url(os.environ.get(variable, "").strip() or default, variable)


def validate_base_url(url: object, source: str) -> str:
    """Validate and normalize a base URL.

    Args:
        url: The value to validate. Error messages omit it, because it may contain a secret.
        source: The variable or parameter to name in error messages.

    Returns:
        `url` with a lower-case host and no trailing slash.

    Raises:
        InputError: `url` is not an HTTP URL, or has credentials, a query or a fragment.
    """
    if not isinstance(url, str) or not _is_http_url(url := url.strip()):
        raise InputError(f"{source} must be an http or https URL, such as http://localhost:11434.")
    parts = urlsplit(url)
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise InputError(
            f"{source} must not contain a user name, a password, a query or a fragment. "
            "Pass the key separately, as the API key."
        )
    return f"{parts.scheme}://{parts.netloc.lower()}{parts.path.rstrip('/')}"


def _is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_valid_host = bool((parts.hostname or "").encode("idna")) and parts.port != 0
    except ValueError:
        return False
    return has_valid_host and parts.scheme in ("http", "https") and url.isprintable() and " " not in url


def get_max_jev_price() -> float:
    """Return the highest known price per token of any Jev version, since an alias can resolve to any."""
    return max(_observed_jev_prices.copy())


@cache
def preload_prices(model_name: str, price_list: str) -> None:
    """Import the price table in the background, concurrently with the first request."""
    threading.Thread(target=get_token_price, args=(model_name, price_list)).start()


@lru_cache(maxsize=64)
def get_token_price(model_name: str, price_list: str = _TYPESAFE_PRICE_LIST) -> float | None:
    """Return the list price of one input token in a short request, or `None` if it is not listed."""
    sample_cost = _query_price_table(model_name, price_list, input_tokens=_SAMPLE_TOKEN_COUNT)
    if sample_cost is None:
        return None
    price = sample_cost / _SAMPLE_TOKEN_COUNT
    if _JEV_NAME_PATTERN.match(model_name):
        _observed_jev_prices.add(price)
    return price


def _compute_list_cost(model_name: str | None, price_list: str, **token_counts: int | None) -> float | None:
    # `input_tokens` includes cache reads and writes. Decision models do not bill output tokens.
    if model_name is None or token_counts["input_tokens"] is None or get_token_price(model_name, price_list) is None:
        return None
    return _query_price_table(model_name, price_list, **token_counts)


@lru_cache(maxsize=4096)
def _query_price_table(model_name: str, price_list: str, **token_counts: int | None) -> float | None:
    if price_list == _TYPESAFE_PRICE_LIST and not _JEV_NAME_PATTERN.match(model_name):
        return None
    from genai_prices import Usage, calc_price

    try:
        return float(calc_price(Usage(**token_counts), model_name, provider_id=price_list).total_price)
    except LookupError, ValueError:  # An unknown model, or inconsistent token counts.
        return None


@dataclass(frozen=True, slots=True)
class Redactor:
    """Masks an API key, if there is one, and subjects in text from a provider. It is also a logging filter."""

    key: str | None = field(repr=False)

    def install_log_filter(self) -> None:
        """Mask `key` in the HTTP libraries' logs, which include response headers that may echo it."""
        for logger_name in _HTTP_LOGGER_NAMES:
            logging.getLogger(logger_name).addFilter(self)  # `addFilter` skips a filter equal to an installed one.

    def filter(self, record: logging.LogRecord) -> bool:
        message = record.getMessage()
        if (masked_message := self.mask_key(message)) != message:
            record.msg, record.args = masked_message, None
        return True

    def has_key_prefix(self, content: bytes) -> bool:
        return self.key is not None and self.key[:_KEY_FRAGMENT_LENGTH].encode() in content

    def mask_key(self, text: str) -> str:
        """Mask each complete occurrence of `key`, including escaped ones."""
        if (key := self.key) is None:
            return text
        for variant in (key, json.dumps(key)[1:-1], repr(key)[1:-1], quote(key, safe="")):
            if len(key) >= _KEY_FRAGMENT_LENGTH:
                text = text.replace(variant, "***")
            elif variant in text:
                # A very short key can be a substring of an unrelated word or number.
                text = re.sub(rf"(?<![\w.-]){re.escape(variant)}(?![\w-])", "***", text)
        return text

    def mask_key_fragments(self, text: str) -> str:
        """Mask `key` and each substring of it with at least `_KEY_FRAGMENT_LENGTH` characters."""
        return _mask_common_substrings(self.mask_key(text), self.key or "", _KEY_FRAGMENT_LENGTH, "***")

    def redact_message(self, text: str, state: State) -> str:
        """Return `text` as one truncated, printable line, with fragments of `key` and `state` masked."""
        text = _normalize_text(self.mask_key_fragments(text[: _MAX_MESSAGE_LENGTH * 8]))
        values = [_normalize_text(value) for value in _iter_scalar_values(state)]
        variants = {*values, *(json.dumps(value)[1:-1] for value in values)}
        text = _mask_common_substrings(
            text[: _MAX_MESSAGE_LENGTH * 2], "\n".join(variants), _SUBJECT_FRAGMENT_LENGTH, "[subject]"
        )
        for variant in variants:
            if _MIN_SUBJECT_VALUE_LENGTH <= len(variant) < _SUBJECT_FRAGMENT_LENGTH and variant in text:
                text = re.sub(rf"(?<!\w){re.escape(variant)}(?!\w)", "[subject]", text)
        return text if len(text) <= _MAX_MESSAGE_LENGTH else text[:_MAX_MESSAGE_LENGTH] + "…"


def _normalize_text(text: str) -> str:
    text = " ".join(text.split())
    return text if text.isprintable() else "".join(filter(str.isprintable, text))


def _iter_scalar_values(state: State) -> Iterator[str]:
    if isinstance(state, Mapping | tuple | list):
        for value in state.values() if isinstance(state, Mapping) else state:
            yield from _iter_scalar_values(value)
    elif isinstance(state, str | int | float) and not isinstance(state, bool):
        yield str(state)


def _mask_common_substrings(text: str, secret: str, min_length: int, mask: str) -> str:
    """Mask each substring of `text`, of at least `min_length` characters, that also occurs in `secret`."""
    parts: list[str] = []
    mask_end_index = 0
    for start_index in range(len(text) - min_length + 1):
        if text[start_index : start_index + min_length] in secret:
            if start_index > mask_end_index or not parts:
                parts += text[mask_end_index:start_index], mask
            mask_end_index = start_index + min_length
    return "".join(parts) + text[mask_end_index:]
