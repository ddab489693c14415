"""The commands `serve`, `view` and `download`."""

# cyclopts requires a default instance of each option group, and those are immutable.
# ruff: noqa: B008

import signal
import sys
from contextlib import suppress
from threading import Thread
from typing import Annotated, NoReturn

from cyclopts import Parameter

from adjudge.cli.options import LedgerOptions, ModelOptions, PolicyOptions, RecordingOptions
from adjudge.cli.output import print_result, print_stderr
from adjudge.cli.parameters import JsonFlag, Name, create_integer_parameter
from adjudge.core.errors import InputError
from adjudge.core.policy import Policy
from adjudge.models.base import BaseModel
from adjudge.models.registry import get_default_embedded_model_name, resolve_model

Port = Annotated[int, create_integer_parameter(0, 65535), Parameter(help="The port. 0 selects an unused port.")]


class _TerminationError(Exception):
    """The process received SIGTERM."""


def serve_model(
    *,
    models: ModelOptions = ModelOptions(),
    thresholds: PolicyOptions = PolicyOptions(),
    recording: RecordingOptions = RecordingOptions(),
    port: Port = 8787,
    host: Annotated[str, Parameter(metavar="ADDRESS")] = "127.0.0.1",
    max_pending: Annotated[int, create_integer_parameter(1)] = 256,
    shutdown_timeout: Annotated[int, create_integer_parameter(0), Parameter(metavar="SECONDS")] = 5,
    as_json: JsonFlag = False,
) -> None:
    """Answer System One requests over HTTP with any model.

    The official SDKs can use the printed address as their base URL.

    Args:
        models: The model flags.
        thresholds: The policy flags.
        recording: The ledger flags.
        port: The port.
        host: The address to listen on. A non-loopback address requires a key in ADJUDGE_SERVE_KEY.
        max_pending: The maximum number of pending requests. Further requests receive HTTP 429.
        shutdown_timeout: The timeout for accepted requests after Ctrl-C or SIGTERM.
        as_json: Report as JSON.
    """
    from adjudge.server.http import ApiAccessControl, create_listener, serve_app
    from adjudge.server.system_one import create_system_one_app

    access_control, policy = ApiAccessControl.from_host(host), thresholds.override_policy(Policy())
    with (
        suppress(_TerminationError),
        create_listener(port, access_control.address) as listener,
        recording.create_judge(models) as judge,
    ):
        judge.warm()
        # uvicorn finishes its requests and raises the signal again. The default handler would skip `judge.close`.
        signal.signal(signal.SIGTERM, _raise_termination)
        port, model_name = listener.getsockname()[1], judge.engine.model.full_name
        address = access_control.address
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        notice = f"Serving {model_name}. Use this URL as a client's base URL. Ctrl-C stops the server."
        _print_address({"url": url, "port": port, "model": model_name}, notice, as_json)
        serve_app(create_system_one_app(judge.engine, policy, access_control, max_pending), listener, shutdown_timeout)


def _raise_termination(*_: object) -> NoReturn:
    raise _TerminationError


def _print_address(details: dict[str, object], notice: str, as_json: bool) -> None:
    print_result(details, [str(details["url"])], as_json)
    if not as_json:
        print_stderr(notice)
    sys.stdout.flush()


def serve_viewer(
    *,
    location: LedgerOptions = LedgerOptions(),
    port: Port = 0,
    no_open: Annotated[bool, Parameter(help="Do not open a browser.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Browse past decisions and try thresholds in a web page.

    The server listens only on 127.0.0.1.
    """
    import webbrowser

    from adjudge.server.http import ViewerCredentials, create_listener, serve_app
    from adjudge.server.viewer.app import create_viewer_app

    with location.open_ledger() as ledger:
        if location.ledger:  # A ledger that --ledger names must exist. The default ledger may be created later.
            ledger.head()
    credentials = ViewerCredentials()
    with create_listener(port) as listener:
        host, port = listener.getsockname()
        app, url_prefix = create_viewer_app(location.open_ledger, credentials), f"http://{host}:{port}/?token="
        notice = f"Showing {ledger.name}. Do not share this URL. Ctrl-C stops the viewer."
        _print_address({"url": url_prefix + credentials.token, "port": port, "ledger": ledger.name}, notice, as_json)
        if not no_open:
            Thread(target=webbrowser.open, args=[url_prefix + credentials.issue_one_time_token()], daemon=True).start()
        serve_app(app, listener)


def download_model(*, model: Name = None, multilingual: bool = False, as_json: JsonFlag = False) -> None:
    """Download the embedded model, for later runs without a network.

    Args:
        model: local, local-fast, or local/<repository or directory>. [default: an embedded ADJUDGE_MODEL, else local]
        multilingual: Also install the models for other languages, which local and local-fast then use. This changes
            their versions, so answers are requested again and certificates must be renewed.
        as_json: Report as JSON.

    Raises:
        InputError: The model is hosted, or does not use the multilingual models.
    """
    from adjudge.models.learned import LearnedModel
    from adjudge.models.local import FAST_MODEL_NAME, LocalModel

    name = model or get_default_embedded_model_name()
    if multilingual:
        if model not in (None, "local", FAST_MODEL_NAME):
            raise InputError(f"--multilingual requires --model local or --model {FAST_MODEL_NAME}; got {model}.")
        embedded_model: BaseModel = LocalModel(name if name == FAST_MODEL_NAME else None, multilingual=True)
    else:
        embedded_model = resolve_model(name, timeout=None, concurrency=None)
    if not isinstance(embedded_model, LocalModel | LearnedModel):
        raise InputError(f"--model {name} is a hosted model, so there is nothing to download.")
    directory, version = embedded_model.download(), embedded_model.version()
    print_result({"model": version, "folder": str(directory)}, [f"{version} is ready in {directory}"], as_json)
