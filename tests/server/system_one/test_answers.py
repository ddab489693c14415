import json
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from adjudge import Judge, Ledger, SystemOne, means
from adjudge.core.errors import ModelError, ModelUnavailable, RequestTooLarge
from adjudge.testing import ScriptedModel
from harness.fake_server import FakeServer
from harness.serve_process import (
    REFUND,
    ROUTE,
    TEAM,
    URGENCY,
    BlockingModel,
    build_request_body,
    start_server_thread,
    wait_until,
)
from tests.core.sample_answers import quote_last_sentence


def test_response_has_answers_and_model():
    model = ScriptedModel(
        {"refund": 0.5, "team": {"billing": 0.9, "bugs": 0.1}, "urgency": [0.25, 0.75]}, name="desk-2"
    )
    with start_server_thread(model) as client:
        reply = client.post(ROUTE, json=build_request_body(refund=REFUND, team=TEAM, urgency=URGENCY)).json()

    assert reply["model"] == "desk-2"
    assert reply["answers"] == {
        "refund": {"type": "noul", "noul": 0.5},
        "team": {
            "type": "choice",
            "choice": "billing",
            "probabilities": {"billing": 0.9, "bugs": 0.1},
            "confidence": 0.8,
        },
        "urgency": {
            "type": "score",
            "score": 0.75,
            "legend": {"0": "Low", "1": "High"},
            "probabilities": {"0": 0.25, "1": 0.75},
            "confidence": 0.5,
        },
    }


def test_response_omits_answer_details():
    with start_server_thread(ScriptedModel({"refund": quote_last_sentence})) as client:
        reply = client.post(ROUTE, json=build_request_body("Hello. Refund me.", refund=REFUND)).json()

    assert reply["answers"] == {"refund": {"type": "noul", "noul": 0.95}}


def test_request_is_forwarded_unchanged():
    refund = {**REFUND, "criteria": {"true": "They dispute a charge.", "false": "They want a receipt."}}
    body = build_request_body({"z": "last", "a": [1, None]}, refund=refund, team=TEAM, urgency=URGENCY)
    with FakeServer() as upstream, start_server_thread(SystemOne(upstream.url)) as client:
        client.post(ROUTE, json=body).raise_for_status()

    assert json.dumps(upstream.requests[0].state) == json.dumps(body["state"])
    assert upstream.requests[0].questions == body["questions"]


def test_question_ids_are_preserved_and_duplicates_merged(ledger_location):
    model, question_ids = ScriptedModel({REFUND["instructions"]: 0.95}), [" ", "' '", "질문", "a\0b", "x" * 5000]
    with start_server_thread(model, ledger=ledger_location) as client:
        reply = client.post(ROUTE, json=build_request_body(**dict.fromkeys(question_ids, REFUND))).json()

    assert list(reply["answers"]) == question_ids
    assert len(model.requests[0].questions) == 1


def test_cascade_names_model_per_answer():
    primary_model = ScriptedModel({"refund": 0.5, "team": "billing"}, name="small")
    with start_server_thread(primary_model, escalate_to=ScriptedModel({"refund": 0.99}, name="large")) as client:
        cascade_reply = client.post(ROUTE, json=build_request_body(refund=REFUND, team=TEAM)).json()
        single_replies = [
            client.post(ROUTE, json=body).json()
            for body in (build_request_body(team=TEAM), build_request_body(refund=REFUND))
        ]

    assert cascade_reply["model"] == "large+small"
    assert cascade_reply["answers"]["refund"] == {"type": "noul", "noul": 0.99, "x_model": "large"}
    assert cascade_reply["answers"]["team"]["x_model"] == "small"
    assert [reply["model"] for reply in single_replies] == ["small", "large"]


def test_cache_is_shared_with_library(tmp_path):
    model, cache_path = ScriptedModel({"refund": 0.95}), tmp_path / "cache.db"
    with Judge(model, cache=cache_path) as judge:
        judge.given("I was charged twice.").ask(refund=means(REFUND["instructions"])).run()
    with start_server_thread(model, cache=cache_path) as client:
        reply = client.post(ROUTE, json=build_request_body()).json()

    assert (reply["answers"]["refund"]["noul"], reply["usage"]["input_tokens"]) == (0.95, 0)
    assert len(model.requests) == 1


def test_decision_is_recorded_under_request_id(ledger_location):
    with start_server_thread(ScriptedModel({"refund": 0.95}), ledger=ledger_location) as client:
        response = client.post(ROUTE, json=build_request_body())
        with Ledger(ledger_location) as ledger:
            (decision,) = ledger.log()
            assert ledger.verify().ok

    assert decision.decision_id == response.headers["x-typesafe-request-id"]
    assert decision.evidence.requests[0].state == "I was charged twice."


def test_ledger_failure_returns_503(tmp_path, caplog):
    (ledger_path := tmp_path / "ledger.db").write_text("This is not a database, whatever its name.")
    with start_server_thread(ScriptedModel({"refund": 0.95}), ledger=ledger_path) as client:
        response = client.post(ROUTE, json=build_request_body())

    assert response.status_code == 503
    assert "ledger.db" in caplog.text
    assert "ledger.db" not in response.text


@pytest.mark.parametrize(
    ("error", "expected_status"),
    [(ModelError("It refused."), 502), (ModelUnavailable("It is unavailable."), 503), (RequestTooLarge("Long."), 400)],
)
def test_model_error_fails_only_its_request(error, expected_status):
    model = ScriptedModel({"refund": lambda state: error if state == "failing" else 0.95})
    with start_server_thread(model) as client:
        statuses = [client.post(ROUTE, json=build_request_body(state)).status_code for state in ("failing", "valid")]

    assert statuses == [expected_status, 200]


def test_exhausted_budget_returns_402():
    with FakeServer() as upstream, start_server_thread(SystemOne(upstream.url), max_cost=0) as client:
        assert client.post(ROUTE, json=build_request_body()).status_code == 402

    assert upstream.requests == []


def test_pending_requests_are_batched_and_limited():
    model = BlockingModel()
    with start_server_thread(model, max_pending=4) as client, ThreadPoolExecutor(7) as pool:
        futures = [pool.submit(client.post, ROUTE, json=build_request_body("first"))]
        wait_until(lambda: model.batches)
        futures += [pool.submit(client.post, ROUTE, json=build_request_body(f"state {index}")) for index in range(6)]
        wait_until(lambda: sum(future.done() for future in futures) == 3)
        assert client.get("/health").json() == {"status": "ok"}
        model.release_event.set()
        responses = [future.result() for future in futures]
        assert client.post(ROUTE, json=build_request_body()).status_code == 200

    assert sorted(response.status_code for response in responses) == [200] * 4 + [429] * 3
    assert {response.headers["retry-after"] for response in responses if response.status_code == 429} == {"1"}
    assert list(map(len, model.batches)) == [1, 3, 1]


def test_disconnect_cancels_pending_request():
    model = BlockingModel()
    with start_server_thread(model, max_pending=2) as client, ThreadPoolExecutor(1) as pool:
        first_future = pool.submit(client.post, ROUTE, json=build_request_body("first"))
        wait_until(lambda: model.batches)
        with pytest.raises(httpx2.ReadTimeout):
            client.post(ROUTE, json=build_request_body("abandoned"), timeout=httpx2.Timeout(30, read=0.3))
        wait_until(lambda: client.post(ROUTE, json={}).status_code == 422)
        model.release_event.set()
        assert first_future.result().status_code == 200
        assert client.post(ROUTE, json=build_request_body("last")).status_code == 200

    assert model.batches == [["first"], ["last"]]
