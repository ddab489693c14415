"""Regression tests for bugs of similar tools. Each docstring cites the public bug report.

Reports about one reply or one model are tested under tests/models:

    Effect-TS/effect#8379                  test_rounded_probabilities_are_unchanged
    jkudish/jev-mcp#10                     test_invalid_answer_error_names_question
    kentcdodds/kody#2369                   test_gateway_envelope_is_unwrapped
    typesafe-ai/typesafe-sdk-python#9      test_key_is_trimmed, and the other tests in test_providers_redaction.py
    tamaratran/fast-jev-compaction#34      test_timeout_closes_connection
    NandhaKishorM/laya#174                 test_windows_start_above_max_premise_tokens
    huggingface/transformers#8059          test_entailment_class_is_found_by_name
"""

import pytest

from adjudge import (
    BlankSubject,
    Decided,
    IncompleteRun,
    Judge,
    ModelError,
    ModelUnavailable,
    Policy,
    RequestTooLarge,
    RuleError,
    SystemOne,
    Uncertain,
    choose_from,
)
from harness.fake_server import FakeServer, ScriptedResponse, create_error_response
from tests.rules.sample_rules import create_scripted_judge, create_texts, is_stuck


@pytest.fixture
def server():
    with FakeServer() as fake_server:
        yield fake_server


def test_missing_answer_is_uncached_error(server):
    """y0usaf/pi-jev#3"""
    server.enqueue_responses(ScriptedResponse(body={"model": "jev-latest", "answers": {}}))

    with Judge(SystemOne(server.url), cache=True) as judge:
        with pytest.raises(ModelError, match="no answer to 'stuck'"):
            judge.given("text").when(is_stuck).run()
        assert judge.given("text").when(is_stuck).run() == Decided(True)


def test_per_rule_threshold():
    """tamaratran/fast-jev-compaction#56"""
    expression = (
        create_scripted_judge({"keep": 0.4, "drop": 0.4})[0].given("text").ask(keep="Keep it.", drop="Drop it.")
    )

    judgments = expression.with_policy(Policy().for_rule("keep", yes_above=0.35)).run()

    assert dict(judgments) == {"keep": Decided(True), "drop": Uncertain()}
    assert "P(yes) 0.40" in judgments["drop"].explain()


def test_chinese_token_estimate():
    """mrmps/classifier-dev#31"""
    plan = create_scripted_judge()[0].each([f"{index}{'退' * 900}" for index in range(60)]).where(is_stuck).plan()

    assert plan.estimated_tokens > 60 * 900


def test_oversized_request_is_split(server):
    """mrmps/classifier-dev#31"""
    size_error_response = create_error_response(400, "max_tokens_exceeded")
    server.responder = lambda request: (
        size_error_response if request.state == "huge" or len(request.questions) > 2 else None
    )
    rules = {name: f"It is {name}." for name in "abcde"}

    with Judge(SystemOne(server.url)) as judge, pytest.raises(IncompleteRun) as exc_info:
        judge.each(["huge", "large"]).ask(**rules).run()

    failed_outcome, split_outcome = exc_info.value.result.outcomes
    assert isinstance(failed_outcome.error, RequestTooLarge)
    assert dict(split_outcome.judgments) == dict.fromkeys(rules, Decided(True))
    assert [name for request in split_outcome.judgments.evidence.requests for name in request.questions] == list(rules)


@pytest.mark.parametrize(("option_count", "or_none", "expected_count"), [(311, None, 311), (255, "None fits.", 256)])
def test_option_limit_error_names_count(option_count, or_none, expected_count):
    """davila7/claude-code-templates#965"""
    with pytest.raises(RuleError, match=f"{expected_count} options.* limit is 255"):
        choose_from(create_texts(option_count), by="Which?", or_none=or_none)


def test_blank_row_is_not_sent():
    """lotus-data/lotus#71"""
    judge, model = create_scripted_judge()
    blank_subjects = ["", None, " \t\u3000", float("nan"), {"subject": "", "body": None}]

    outcomes = list(judge.each([*blank_subjects, "text"]).where(is_stuck).stream())

    assert [isinstance(outcome.error, BlankSubject) for outcome in outcomes] == [True] * 5 + [False]
    assert [request.state for request in model.requests] == ["text"]


def test_full_run_reuses_sample_answers(tmp_path):
    """lotus-data/lotus#85"""
    for rows, request_count in [(create_texts(1000)[::10], 100), (create_texts(1000), 900)]:
        judge, model = create_scripted_judge(cache=tmp_path / "cache.db")
        with judge:
            assert judge.each(rows).where(is_stuck).run().accepted == rows
        assert len(model.requests) == request_count


@pytest.mark.parametrize("api_key", [None, "invalid-key"])
def test_invalid_key_stops_run(server, api_key):
    """typesafe-ai/skills#8"""
    server.key = "valid-key"

    with (
        Judge(SystemOne(server.url, api_key=api_key), concurrency=2) as judge,
        pytest.raises(ModelUnavailable, match="ADJUDGE_API_KEY"),
    ):
        judge.each(create_texts(1000)).where(is_stuck).run()

    assert len(server.requests) <= 2


def test_fatal_error_preserves_completed_answers(server):
    """tamaratran/fast-jev-compaction#33"""
    server.latency_seconds = 0.02
    server.enqueue_responses(ScriptedResponse(), ScriptedResponse(), ScriptedResponse(), ScriptedResponse(402))

    with Judge(SystemOne(server.url), concurrency=3) as judge, pytest.raises(ModelUnavailable) as exc_info:
        judge.each(create_texts(200)).where(is_stuck).run()

    answered_states = [request.state for request in server.requests if request.status == 200]
    assert sorted(exc_info.value.result.accepted) == sorted(answered_states)
    assert server.max_in_flight <= 3
    assert len(server.requests) < 20
