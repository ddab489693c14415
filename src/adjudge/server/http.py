"""Infrastructure for both servers: the listening socket, uvicorn's settings and access control.

`AccessMiddleware` checks every request before routing. Each server supplies its authentication scheme: a cookie for
the viewer (`ViewerCredentials`), and a bearer key for the System One API (`ApiAccessControl`).
"""

import errno
import os
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from ipaddress import ip_address
from secrets import compare_digest, token_hex, token_urlsafe
from typing import Protocol, Self

import uvicorn
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from adjudge.core.errors import InputError, ModelUnavailable
from adjudge.core.formatting import format_option
from adjudge.models.hosted.providers import ApiKey

API_KEY_VARIABLE = "ADJUDGE_SERVE_KEY"
HEALTH_PATH = "/health"

_LOOPBACK_ADDRESSES = ("127.0.0.1", "::1")
_LOOPBACK_HOST_PATTERN = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?", re.IGNORECASE)
_COOKIE_NAME = "adjudge"
BROWSER_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    # With no-referrer, a browser would post the viewer's forms with "Origin: null".
    "Referrer-Policy": "same-origin",
    # A decision that is erased from the ledger must not remain in the browser's cache.
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}


def create_listener(port: int, address: str = "127.0.0.1") -> socket.socket:
    """Bind a listening TCP socket, or raise `InputError`. If `port` is 0, the system selects a free port."""
    try:
        listener = socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    except OSError as error:
        is_address_error = error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
        target, option = (address, "host") if is_address_error else (f"port {port}", "port")
        reason = os.strerror(error.errno or 0)
        raise InputError(f"Cannot listen on {target}: {reason}. Choose another with {format_option(option)}.") from None
    # With Nagle's algorithm, a response body waits about 40 ms for the client to acknowledge the headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve_app(app: ASGIApp, listener: socket.socket, shutdown_timeout_seconds: int | None = None) -> None:
    """Serve until SIGINT or SIGTERM, then wait up to `shutdown_timeout_seconds` for accepted requests."""
    config = uvicorn.Config(
        app,
        log_level="error",
        access_log=False,  # A URL may contain the access token or a search query.
        proxy_headers=False,
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=shutdown_timeout_seconds,
    )
    uvicorn.Server(config).run([listener])


class AccessControl(Protocol):
    """One server's authentication scheme."""

    @property
    def is_loopback_only(self) -> bool:
        """Whether to reject a request whose `Host` or `Origin` is not this server on the loopback interface."""

    def authenticate_request(self, request: Request) -> Response | None:
        """Return the response that replaces the application's, or `None` to allow the request."""

    def build_forbidden_response(self, reason: str) -> Response:
        """Build a 403 response in the server's error format."""


@dataclass(frozen=True)
class AccessMiddleware:
    """Applies `access_control` to every request before routing, and adds `response_headers` to every response."""

    app: ASGIApp
    access_control: AccessControl
    response_headers: Mapping[str, str] = field(default_factory=dict)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(self.response_headers)
            await send(message)

        request = Request(scope)
        if self.access_control.is_loopback_only and (header_name := _find_cross_origin_header(request.headers)):
            handler: ASGIApp = self.access_control.build_forbidden_response(
                f"the {header_name} header names another site"
            )
        else:
            handler = self.access_control.authenticate_request(request) or self.app
        await handler(scope, receive, send_with_headers)


def _find_cross_origin_header(headers: Mapping[str, str]) -> str | None:
    # After DNS rebinding to 127.0.0.1, a browser still sends the other site's name as `Host`. Any port is allowed
    # there, to support an SSH tunnel, but `Origin` must equal `Host`.
    host = headers.get("host", "")
    if not _LOOPBACK_HOST_PATTERN.fullmatch(host):
        return "Host"
    expected_origin = f"http://{host}"
    return None if headers.get("origin", expected_origin).lower() == expected_origin.lower() else "Origin"


def _is_matching_secret(received_secret: str, expected_secret: str) -> bool:
    # Digests have a fixed length, so the comparison time does not disclose the secret's length.
    return compare_digest(sha256(received_secret.encode()).digest(), sha256(expected_secret.encode()).digest())


class ViewerCredentials:
    """Cookie authentication for one launch of the viewer.

    A browser sends a host's cookies to all its ports. The pages are therefore under a random `root_path`, unknown
    to other servers on the machine, and the cookie is restricted to that path.
    """

    is_loopback_only = True

    def __init__(self) -> None:
        self.token, self.root_path = token_urlsafe(24), f"/{token_hex(6)}"
        self._one_time_tokens: set[str] = set()

    def issue_one_time_token(self) -> str:
        """Create a single-use token for a browser's command line, which other users can read."""
        self._one_time_tokens.add(token := token_urlsafe(24))
        return token

    def authenticate_request(self, request: Request) -> Response | None:
        if request.method not in ("GET", "HEAD") and "origin" not in request.headers:
            return self.build_forbidden_response("the Origin header is missing")
        token = request.query_params.get("token", "")
        if token in self._one_time_tokens or _is_matching_secret(token, self.token):
            self._one_time_tokens.discard(token)
            # The token moves to a cookie before any page loads, so that no `Referer` header contains it.
            response = RedirectResponse(f"{self.root_path}/", 303)
            response.set_cookie(_COOKIE_NAME, self.token, path=self.root_path, httponly=True)
            return response
        if _is_matching_secret(request.cookies.get(_COOKIE_NAME, ""), self.token):
            return None
        return self.build_forbidden_response("no valid token. Open the complete URL that `adjudge view` printed")

    def build_forbidden_response(self, reason: str) -> Response:
        return PlainTextResponse(f"Access denied: {reason}.\n", 403)


class ApiError(Exception):
    """An error with a response in the System One format: `{"detail": {"error_type": ..., "message": ...}}`."""

    def __init__(self, status: int, error_type: str, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.response = JSONResponse({"detail": {"error_type": error_type, "message": message}}, status, headers)


@dataclass(frozen=True)
class ApiAccessControl:
    """Bearer authentication for the System One API. `key` is required unless `address` is a loopback address."""

    address: str = "127.0.0.1"
    key: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.key is None and not self.is_loopback_only:
            hint = f"Set {API_KEY_VARIABLE}, or omit {format_option('host')}."
            raise InputError(f"A server on {self.address} needs a key, because other machines can reach it. {hint}")

    @classmethod
    def from_host(cls, host: str) -> Self:
        """Validate `host` and read the key from the environment. An empty key is an error: a secret may be unset."""
        try:
            address = str(ip_address("127.0.0.1" if host == "localhost" else host))
        except ValueError:
            message = f"{format_option('host')} must be a local IP address, such as 0.0.0.0; got {host!r}."
            raise InputError(message) from None
        try:
            key = ApiKey(os.environ.get(API_KEY_VARIABLE), API_KEY_VARIABLE, is_required=False).validate_value()
        except ModelUnavailable as error:
            raise InputError(str(error)) from None
        return cls(address, key)

    @property
    def is_loopback_only(self) -> bool:
        return self.address in _LOOPBACK_ADDRESSES

    def authenticate_request(self, request: Request) -> Response | None:
        # `request.url` is built from the `Host` header, so the path is read from the scope.
        if self.key is None or request.scope["path"] == HEALTH_PATH:
            return None
        scheme, _, received_key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and _is_matching_secret(received_key.strip(), self.key):
            return None
        message = "The API key is missing or invalid. Send the server's key as a bearer token."
        return ApiError(401, "authentication_error", message, {"WWW-Authenticate": "Bearer"}).response

    def build_forbidden_response(self, reason: str) -> Response:
        return ApiError(403, "permission_error", f"This server accepts only local requests, and {reason}.").response
