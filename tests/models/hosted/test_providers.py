"""Behaviour common to all providers that are selected by name."""

import logging
import os
import pickle
from pathlib import Path

import pytest

from adjudge import Judge, means, truth_of
from adjudge.core.errors import InputError, ModelError, ModelUnavailable
from adjudge.models.registry import resolve_model
from harness.fake_server import ScriptedResponse
from tests.cli.shell import Shell
from tests.models.hosted.sample_requests import SUBJECT, format_exception_chain, get_model_error, get_reply

MODEL_NAMES = ["typesafe/jev-latest", "openrouter/~typesafe/jev-latest", "openai/gpt-6-luna"]
RUN_COMMAND = "run tickets.csv --when 'They want money back.'"
RULES = {"refund": means("They want money back."), "threat": means("They make a threat.")}


@pytest.fixture(params=MODEL_NAMES)
def model_name(request):
    return request.param


@pytest.fixture
def key_variable(model_name):
    return f"{model_name.partition('/')[0].upper()}_API_KEY"


@pytest.fixture
def model(model_name):
    hosted_model = resolve_model(model_name, timeout=20, concurrency=None)
    yield hosted_model
    hosted_model.close()


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("tickets.csv").write_text("body\nI want my money back\nI forgot my password\n")
    return Shell(capsys)


def test_provider_receives_only_its_key(server, model, key_variable):
    get_reply(model)

    request = server.requests[0]
    sent_key_variables = [
        variable
        for variable in server.get_environment()
        if variable.endswith("_KEY") and os.environ[variable] in repr(request)
    ]
    assert sent_key_variables == [key_variable]


def test_missing_key_has_no_fallback(server, monkeypatch, model_name, key_variable):
    monkeypatch.delenv(key_variable)
    monkeypatch.setenv("ADJUDGE_API_KEY", "for-another-server")
    model = resolve_model(model_name, timeout=None, concurrency=None)

    error = get_model_error(model)

    assert isinstance(error, ModelUnavailable)
    assert f"Set {key_variable}" in str(error)
    assert server.requests == []
    monkeypatch.setenv(key_variable, "set-afterwards")
    get_reply(model)
    assert server.requests[0].headers["authorization"] == "Bearer set-afterwards"


def test_echoed_key_is_masked(server, model, key_variable, caplog):
    caplog.set_level(logging.DEBUG)
    key = os.environ[key_variable]
    id_headers = {"x-request-id": key, "x-typesafe-request-id": key}
    server.enqueue_responses(
        ScriptedResponse(401, {"error": {"message": f"Incorrect API key provided: {key}"}}, id_headers)
    )
    server.responder = lambda request: ScriptedResponse(
        200, {**server.build_response_body(request), "id": key, "model": key}, id_headers
    )

    error = get_model_error(model)
    evidence = Judge(model=model).given(SUBJECT).ask(**RULES).run().evidence

    assert key_variable in str(error)
    assert evidence.requests[0].request_id == "***"
    assert key not in f"{format_exception_chain(error)} {evidence.to_json()} {caplog.text} {model!r} {vars(model)}"


def test_transient_errors_are_retried(server, model):
    server.enqueue_responses(
        ScriptedResponse(524),
        ScriptedResponse(should_disconnect=True),
        ScriptedResponse(429, {"error": {"code": "rate_limit_exceeded"}}),
    )

    assert get_reply(model).answers["refund"].probability == 0.95
    assert len(server.requests) == 4


def test_pickled_model_requires_no_environment(server, model, monkeypatch):
    get_reply(model)
    pickled_model = pickle.dumps(model)
    for variable in server.get_environment():
        monkeypatch.delenv(variable)

    get_reply(pickle.loads(pickled_model))

    first_request, second_request = server.requests
    assert (second_request.path, second_request.headers) == (first_request.path, first_request.headers)


def test_refusal_is_not_cached(server, model_name, tmp_path):
    server.answers = {"refund": 0.02, "threat": {"type": "refusal"}}

    with Judge(model=model_name, cache=tmp_path / "cache.db") as judge:
        with pytest.raises(ModelError, match=r"refused to answer 'threat'\. Reword the rule, or use another model\.$"):
            judge.given(SUBJECT).ask(**RULES).run()
        with pytest.raises(ModelError, match="refused"):
            judge.given(SUBJECT).when(RULES["refund"] | RULES["threat"].named("threat")).run()
        server.answers = {}
        judgments = judge.given(SUBJECT).ask(**RULES).run()

    assert [list(request.questions) for request in server.requests] == [["refund", "threat"], ["threat"], ["threat"]]
    assert (truth_of(judgments["refund"]), truth_of(judgments["threat"])) == (False, True)


def test_refused_row_fails_and_is_billed(server, run_command, model_name):
    server.answers = lambda state, _: {"type": "refusal"} if "password" in state else 0.97
    server.input_tokens, server.openrouter_cost = 10_000, 0.001

    result = run_command(f"{RUN_COMMAND} --model {model_name}")

    assert (result.exit_code, result.get_column("answer_status")) == (1, ["decided", "failed"])
    assert result.get_column("answer") == [True, None]
    assert "refused" in result.rows[1]["answer_note"]
    assert ("$0.00084" if model_name == MODEL_NAMES[0] else "$0.002") in result.err
    assert run_command("verify").exit_code == 0


def test_rerun_uses_cache(server, run_command, model_name):
    first_result = run_command(f"{RUN_COMMAND} --model {model_name} --max-cost 1")
    second_result = run_command(f"{RUN_COMMAND} --model {model_name}")

    assert first_result.get_column("answer") == second_result.get_column("answer") == [True, True]
    assert len(server.requests) <= 3


def test_plan_requires_no_key(server, run_command, monkeypatch, model_name, key_variable):
    monkeypatch.delenv(key_variable)

    plan = run_command(f"{RUN_COMMAND} --model {model_name} --plan --json").json

    price = 0.1e-6 if model_name.startswith("openai") else 0.042e-6
    assert plan["estimated_cost"] == pytest.approx(plan["estimated_tokens"] * price)
    assert server.requests == []


def test_uncertain_row_escalates_across_providers(server, run_command):
    server.enqueue_responses(ScriptedResponse(body={"answers": {"answer": {"type": "noul", "noul": 0.5}}}))

    result = run_command(f"{RUN_COMMAND} --model {MODEL_NAMES[1]} --escalate-to {MODEL_NAMES[2]}")

    assert result.get_column("answer") == [True, True]
    authorization_by_path = {request.path: request.headers["authorization"] for request in server.requests}
    assert authorization_by_path == {
        "/openrouter/v1/systemone": f"Bearer {os.environ['OPENROUTER_API_KEY']}",
        "/openai/v1/decisions": f"Bearer {os.environ['OPENAI_API_KEY']}",
    }


def test_learn_rejects_hosted_model(server, run_command, model_name):
    Path("labelled.csv").write_text("body,label\nMy money,yes\nMy password,no\n")

    result = run_command(f"learn labelled.csv --column body --label label --when Refund --out out --model {model_name}")

    assert (result.exit_code, server.requests) == (2, [])
    assert "never calls another model" in result.err


@pytest.mark.parametrize("unknown_name", ["gpt-6-luna", "openai", "openrouter/"])
def test_unknown_name_lists_providers(unknown_name):
    with pytest.raises(InputError, match="typesafe/<name>, openrouter/<name> or openai/<name>"):
        Judge(model=unknown_name)


def test_help_lists_providers(run_command):
    help_text = run_command("run --help").out

    assert "openrouter/<name>" in help_text
    assert "openai/<name>" in help_text
