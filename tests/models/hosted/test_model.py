import copy
import subprocess
import sys

import pytest
from genai_prices.data_snapshot import get_snapshot

from adjudge.core.errors import InputError
from adjudge.core.questions import NoulQuestion
from adjudge.models.base import Request
from adjudge.models.hosted import SystemOne, TypeSafe
from adjudge.models.hosted.providers import MAX_JEV_LIST_PRICE, get_token_price
from harness.fake_server import ScriptedResponse
from tests.models.hosted.sample_requests import NOUL_REQUEST, format_exception_chain, get_model_error, get_reply


def test_estimate_imports_no_http_client(server):
    code = f"""
import sys
from adjudge.core.questions import NoulQuestion
from adjudge.models.hosted import SystemOne, TypeSafe
from adjudge.models.base import Request
for model in SystemOne({server.url!r}), TypeSafe("jev-latest"):
    assert model.estimate(Request("text", {{"q": NoulQuestion("It is so.")}})).cost > 0
    assert model.get_capacity() == 4
print([name for name in ("httpx2", "typesafe_sdk") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize(
    "url",
    [
        "",
        None,
        "localhost:8080",
        "ftp://localhost",
        "http://",
        "http://localhost:port",
        "http://[::1",
        "http://local host",
        "http://me:hunter2@localhost",
        "http://localhost?key=hunter2",
    ],
)
def test_malformed_base_url_is_rejected(url):
    with pytest.raises(InputError, match="base URL") as error_info:
        SystemOne(url)

    assert "hunter2" not in format_exception_chain(error_info.value)


@pytest.mark.parametrize("arguments", [{"timeout": 0}, {"timeout": float("nan")}, {"model": ""}, {"api_key": 1}])
def test_invalid_argument_is_rejected(server, arguments):
    with pytest.raises(InputError, match=next(iter(arguments))):
        SystemOne(server.url, **arguments)


@pytest.mark.parametrize("suffix", ["", "/", "/v1/systemone"])
def test_endpoint_is_server_root(server, suffix):
    model = SystemOne(f"{server.url}/api{suffix}", model="nimble")

    get_reply(model)

    assert (model.provider, model.name, model.endpoint) == ("systemone", "nimble", f"{server.url}/api")
    assert server.requests[0].path == "/api/v1/systemone"


def test_copy_has_independent_timeout(server, model):
    get_reply(model)
    model_copy = copy.copy(model)
    model_copy.timeout = 0.2
    server.enqueue_responses(ScriptedResponse(stall="headers"))

    assert "timed out after 0.2 s" in str(get_model_error(model_copy))


def test_alias_estimate_is_upper_bound(server):
    estimate = TypeSafe("jev-latest").estimate(NOUL_REQUEST)
    server.input_tokens = estimate.tokens

    for server.version in ("jev-1.13.0", "jev-1.14.0", "jev-1.16.0"):
        assert 0 < get_reply(TypeSafe("jev-latest")).cost <= estimate.cost


def test_max_jev_price_matches_price_table():
    (provider,) = (provider for provider in get_snapshot().providers if provider.id == "typesafe")

    assert max(get_token_price(model.id) or 0 for model in provider.models) == pytest.approx(MAX_JEV_LIST_PRICE)


def test_unknown_price_is_none(server, model):
    assert SystemOne(server.url, model="nimble").estimate(NOUL_REQUEST).cost is None
    for server.version in ("nimble", "jev-99.0.0"):
        assert get_reply(model).cost is None


def test_missing_usage_has_no_cost(server, model):
    server.enqueue_responses(
        ScriptedResponse(body={"model": "jev-1.14.0", "answers": {"refund": {"type": "noul", "noul": 1}}})
    )

    assert get_reply(model).cost is None


def test_only_multiple_questions_are_split(model):
    questions = {f"q{index}": NoulQuestion("票" * 900) for index in range(80)}

    assert not model.estimate(Request("text", questions)).fits
    assert model.estimate(Request("text", dict(list(questions.items())[:40]))).fits
    assert model.estimate(Request("票" * 100_000, NOUL_REQUEST.questions)).fits
