from contextlib import closing

import pytest

from adjudge import Decided, Judge, ModelError, ModelUnavailable, SystemOne
from adjudge.models.base import Request
from adjudge.models.hosted import RetryPolicy
from adjudge.models.hosted.rate_limit import CircuitBreaker
from harness.fake_server import ScriptedResponse
from tests.cli.shell import Shell
from tests.models.hosted.sample_requests import NOUL_REQUEST, get_model_error

RULE = "The customer wants money back."
SUBJECTS = [f"text {index}" for index in range(300)]
parametrize_outages = pytest.mark.parametrize(
    "failure",
    [ScriptedResponse(stall="headers"), ScriptedResponse(429), ScriptedResponse(503)],
    ids=["stall", "429", "503"],
)
LONG_RETRY_AFTER_RESPONSE = ScriptedResponse(503, headers={"retry-after": "3600"})


@pytest.fixture
def breaker():
    return CircuitBreaker(timeout=60, cooldown=5)


def record_failures(breaker, *failures):
    for subject_hash, start_time, now in failures:
        breaker.record_failure(subject_hash, "503", start_time=start_time, now=now)


@pytest.mark.parametrize(
    ("failures", "is_open"),
    [
        pytest.param([(1, 0, 1), (2, 0, 60)], True, id="two_subjects"),
        pytest.param([(1, 0, 1), (2, 0, 59)], False, id="before_timeout"),
        pytest.param([(1, 0, 60), (1, 60, 120)], False, id="one_subject"),
        pytest.param([(1, 0, 1), (2, 500, 501)], False, id="idle_period"),
    ],
)
def test_breaker_opens_after_sustained_failures(breaker, failures, is_open):
    record_failures(breaker, *failures)

    assert breaker.get_cancellation_token(failures[-1][2]).is_cancelled is is_open


def test_success_resets_breaker(breaker):
    breaker.record_success(30)
    record_failures(breaker, (1, 0, 60), (2, 0, 60))

    assert not breaker.get_cancellation_token(60).is_cancelled


def test_breaker_closes_after_cooldown(breaker):
    record_failures(breaker, (1, 0, 60), (2, 0, 60))

    assert [breaker.get_cancellation_token(now).is_cancelled for now in (64, 65)] == [True, False]


@parametrize_outages
def test_outage_exits_with_status_3(server, tmp_path, monkeypatch, capsys, failure):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text("\n".join(["body", *SUBJECTS]))
    server.enqueue_responses(*[ScriptedResponse()] * 19)
    server.responder = lambda _: failure

    result = Shell(capsys)(f"run rows.csv --column body --when '{RULE}' --base-url {server.url} --timeout 2")

    assert result.exit_code == 3
    assert "within the timeout of 2 s" in " ".join(result.err.split())
    assert len({request.state for request in server.requests}) < len(SUBJECTS) / 2


@pytest.mark.parametrize("failure", [ScriptedResponse(stall="headers"), ScriptedResponse(500)], ids=["stall", "500"])
@pytest.mark.parametrize("concurrency", [1, None])
def test_one_failing_subject_does_not_stop_run(server, failure, concurrency):
    server.responder = lambda request: failure if request.state == SUBJECTS[0] else None

    with Judge(SystemOne(server.url, timeout=2), concurrency=concurrency) as judge:
        errors = [outcome.error for outcome in judge.each(SUBJECTS[:20]).where(RULE).stream()]

    assert type(errors[0]) is ModelError
    assert errors[1:] == [None] * 19


def test_open_breaker_sends_no_request(server):
    server.responder = lambda _: LONG_RETRY_AFTER_RESPONSE

    with closing(SystemOne(server.url, retry=RetryPolicy(breaker_cooldown=3600))) as model:
        errors = [get_model_error(model, Request(text, NOUL_REQUEST.questions)) for text in SUBJECTS[:3]]

    assert [type(error) for error in errors] == [ModelError, ModelUnavailable, ModelUnavailable]
    assert len(server.requests) == 2


@parametrize_outages
def test_judge_recovers_with_server(server, failure):
    server.responder = lambda _: failure

    with Judge(SystemOne(server.url, timeout=2, retry=RetryPolicy(breaker_cooldown=1e-9))) as judge:
        with pytest.raises(ModelUnavailable):
            judge.each(SUBJECTS).where(RULE).run()
        server.responder = None

        assert judge.given("new text").when(RULE).run() == Decided(True)


def test_abandoned_request_uses_budget(server):
    server.responder = lambda _: ScriptedResponse(stall="headers")
    model = SystemOne(server.url, timeout=0.5, retry=RetryPolicy(breaker_cooldown=3600))

    with Judge(model, max_cost=1) as judge:
        remaining_budgets = [judge.engine.budget.get_remaining_budget()]
        for subject in SUBJECTS[:3]:
            with pytest.raises(ModelError):
                judge.given(subject).when(RULE).run()
            remaining_budgets.append(judge.engine.budget.get_remaining_budget())

    # The second request opens the breaker, so the third is never sent.
    assert len(server.requests) == 2
    assert remaining_budgets[0] > remaining_budgets[1] > remaining_budgets[2]
    assert remaining_budgets[2] == pytest.approx(remaining_budgets[3], abs=1e-12)
