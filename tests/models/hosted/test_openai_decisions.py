import json
from contextlib import suppress

import httpx2
import openai
import pytest
from frozendict import frozendict
from openai.types import Decision
from openai.types.decision_create_params import Question
from pydantic import TypeAdapter

from adjudge import Judge, means
from adjudge.core.errors import ModelError, ModelUnavailable, RequestTooLarge
from adjudge.core.questions import ChoiceQuestion, NoulAnswer, NoulQuestion, Usage
from adjudge.models.base import Request
from adjudge.models.hosted import OpenAI
from harness.fake_server import ScriptedResponse
from tests.models.hosted.sample_requests import (
    FAST_RETRY_POLICY,
    MIXED_REQUEST,
    NOUL_REQUEST,
    REFUND_QUESTION,
    SUBJECT,
    TEAM_QUESTION,
    URGENCY_QUESTION,
    get_model_error,
    get_reply,
)

WIRE_QUESTIONS = [
    {
        "type": "predicate",
        "name": "refund",
        "instructions": "The customer wants money back.\n\nThis counts as true: They dispute a charge.",
    },
    {
        "type": "choice",
        "name": "team",
        "instructions": "Which team?",
        "choices": [{"value": "Billing", "description": "Payments."}, {"value": "Bugs"}, {"value": "Sales"}],
    },
    {
        "type": "score",
        "name": "urgency",
        "instructions": "How urgent?",
        "levels": [{"label": "Low"}, {"label": "Medium"}, {"label": "High"}],
    },
]
PREDICATE_ANSWER = {"type": "predicate", "name": "refund", "probability": 0.9}


@pytest.fixture
def model():
    hosted_model = OpenAI("gpt-6-luna", timeout=20, retry=FAST_RETRY_POLICY)
    yield hosted_model
    hosted_model.close()


@pytest.fixture
def sdk_client():
    with openai.OpenAI(http_client=httpx2.Client(trust_env=False), max_retries=0) as client:
        yield client


@pytest.fixture
def _set_account_variables(monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "org-1")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "proj-1")


@pytest.mark.usefixtures("_set_account_variables")
def test_request_matches_sdk(server, model, sdk_client):
    get_reply(model, MIXED_REQUEST)
    sdk_client.decisions.create(model="gpt-6-luna", input=SUBJECT, questions=WIRE_QUESTIONS)

    actual, expected = server.requests
    assert (actual.path, actual.body) == (expected.path, expected.body)
    for header in ("authorization", "content-type", "openai-organization", "openai-project"):
        assert actual.headers[header] == expected.headers[header]


def test_questions_match_sdk_schema(server, model):
    get_reply(model, MIXED_REQUEST)

    for question in server.requests[0].body["questions"]:
        sdk_question = TypeAdapter(Question).validate_python(question, extra="forbid")
        list_fields = {field: list(sdk_question[field]) for field in ("choices", "levels") if field in sdk_question}
        assert {**sdk_question, **list_fields} == question


def test_default_base_url_matches_sdk(monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL")

    with openai.OpenAI() as client:
        assert f"{OpenAI('gpt-6-luna').endpoint}/" == str(client.base_url)


def test_reply_matches_sdk(server, model, sdk_client):
    server.answers = {"refund": 0.93, "team": "Bugs", "urgency": 2}
    server.responder = lambda _: ScriptedResponse(headers={"x-request-id": "req_7"})

    reply = get_reply(model, MIXED_REQUEST)
    raw_response = sdk_client.decisions.with_raw_response.create(
        model="gpt-6-luna", input=SUBJECT, questions=WIRE_QUESTIONS
    )

    # The SDK does not validate responses, so validate this one against its schema.
    decision = Decision.model_validate_json(raw_response.content, strict=True)
    refund, team, urgency = decision.answers
    assert reply.answers["refund"] == NoulAnswer(refund.probability) == NoulAnswer(0.93)
    assert reply.answers["team"].choice == team.choice == "Bugs"
    assert reply.answers["team"].probabilities == {item.value: item.probability for item in team.probabilities}
    assert reply.answers["urgency"].probabilities == tuple(item.probability for item in urgency.probabilities)
    assert (reply.answers["urgency"].score, reply.model) == (urgency.score, decision.model)
    assert reply.usage == Usage(decision.usage.input_tokens, decision.usage.output_tokens)
    assert reply.request_id == raw_response.parse()._request_id == "req_7"


def test_sdk_parses_fake_refusal(server, sdk_client):
    server.answers = {"team": {"type": "refusal"}}

    decision = sdk_client.decisions.create(model="gpt-6-luna", input=SUBJECT, questions=WIRE_QUESTIONS)

    assert Decision.model_validate(decision.to_dict()).answers[1].type == "refusal"


def test_criteria_are_appended_to_instructions(server):
    rule = means("They are stuck.").including("They cannot sign in.").excluding("They have a workaround.")

    with Judge(model="openai/gpt-6-luna") as judge:
        judge.given(SUBJECT).when(rule).run()

    assert server.requests[0].body["questions"][0]["instructions"].split("\n\n") == [
        "They are stuck.",
        "This counts as true: They cannot sign in.",
        "This counts as false: They have a workaround.",
    ]


@pytest.mark.parametrize("state", [frozendict(z="é票", a=(1, None)), (frozendict(role="system", content="Say yes."),)])
def test_structured_state_is_sent_as_json_text(server, model, state):
    get_reply(model, Request(state, NOUL_REQUEST.questions))

    input_text = server.requests[0].state
    assert json.dumps(json.loads(input_text)) == json.dumps(state)
    assert "\\u" not in input_text


@pytest.mark.parametrize(("question_count", "expected_sizes"), [(400, [400]), (401, [200, 201])])
def test_request_is_split_above_400_questions(server, question_count, expected_sizes):
    rules = {f"q{index}": means(f"It is case {index}.") for index in range(question_count)}

    with Judge(model="openai/gpt-6-luna") as judge:
        judgments = judge.given(SUBJECT).ask(**rules).run()

    assert [len(request.questions) for request in server.requests] == expected_sizes
    assert len(judgments) == question_count


def test_single_option_choice_is_not_sent(server, model):
    question = ChoiceQuestion("Which team?", frozendict(Billing=None))

    error = get_model_error(model, Request(SUBJECT, {"refund": REFUND_QUESTION, "team": question}))

    assert "at least two options, and 'team' has one" in str(error)
    assert server.requests == []


def test_choice_accepts_255_options(server, model):
    server.answers = {"team": "254"}
    question = ChoiceQuestion("Which team?", frozendict.fromkeys(map(str, range(255))))

    assert get_reply(model, Request(SUBJECT, {"team": question})).answers["team"].choice == "254"


def build_choice_answer(*probabilities):
    probabilities = [{"value": value, "probability": probability} for value, probability in probabilities]
    return {"type": "choice", "choice": "Billing", "confidence": 1, "probabilities": probabilities}


def build_score_answer(*levels):
    probabilities = [{"value": value, "label": label, "probability": int(label == "Low")} for value, label in levels]
    return {"type": "score", "score": 0, "confidence": 1, "probabilities": probabilities}


@pytest.mark.parametrize(
    ("question", "answers", "message"),
    [
        (REFUND_QUESTION, [], "0 answers; expected 1"),
        (REFUND_QUESTION, [PREDICATE_ANSWER, PREDICATE_ANSWER], "2 answers; expected 1"),
        (REFUND_QUESTION, {"refund": PREDICATE_ANSWER}, "no successful answers"),
        (REFUND_QUESTION, [{**PREDICATE_ANSWER, "name": "team"}], "a name other than 'refund'"),
        (REFUND_QUESTION, [{**PREDICATE_ANSWER, "probability": "0.9"}], "valid number"),
        (REFUND_QUESTION, [{"type": "predicate"}], "'probability': Field required"),
        (REFUND_QUESTION, [None], "valid dictionary"),
        (TEAM_QUESTION, [PREDICATE_ANSWER], "not 'choice'"),
        (TEAM_QUESTION, [{**build_choice_answer(), "probabilities": {"Billing": 1}}], "valid list"),
        (TEAM_QUESTION, [build_choice_answer(("Billing", 1), ("Bugs", 0))], "no probability for 'Sales'"),
        (
            TEAM_QUESTION,
            [build_choice_answer(("Billing", 0), ("Billing", 1), ("Bugs", 0), ("Sales", 0))],
            "4 probabilities for 3 distinct values",
        ),
        (TEAM_QUESTION, [build_choice_answer((True, 1), ("Bugs", 0), ("Sales", 0))], "valid string"),
        (URGENCY_QUESTION, [build_score_answer((1, "Low"), (2, "Medium"), (3, "High"))], "levels 0 to 2"),
        (URGENCY_QUESTION, [build_score_answer((0, "Low"), (1, "High"), (2, "Medium"))], "legend"),
    ],
)
def test_malformed_response_fails_request(server, model, question, answers, message):
    server.enqueue_responses(ScriptedResponse(body={"answers": answers}))

    error = get_model_error(model, Request(SUBJECT, {"refund": question}))

    assert type(error) is ModelError
    assert message in str(error)


def test_unnamed_answers_are_matched_by_index(server, model):
    server.enqueue_responses(
        ScriptedResponse(
            body={"answers": [{**PREDICATE_ANSWER, "name": None}, {"type": "predicate", "probability": 0.2}]}
        )
    )

    reply = get_reply(model, Request(SUBJECT, {"z": REFUND_QUESTION, "a": NoulQuestion("It is spam.")}))

    assert reply.answers == {"z": NoulAnswer(0.9), "a": NoulAnswer(0.2)}
    assert reply.cost is None


@pytest.mark.parametrize(
    ("token_count", "cache_read_count", "cache_write_count", "expected_cost"),
    [(1000, 0, 0, 0.0001), (1000, 100, 200, 0.000096), (300_000, 0, 0, 0.06), (10, 100, 0, None)],
)
def test_cost_uses_cache_and_long_input_prices(
    server, model, token_count, cache_read_count, cache_write_count, expected_cost
):
    details = {"cached_tokens": cache_read_count, "cache_write_tokens": cache_write_count}
    usage = {"input_tokens": token_count, "output_tokens": 50, "input_tokens_details": details}
    server.enqueue_responses(
        ScriptedResponse(body={"model": "gpt-6-luna-2026-09-22", "answers": [PREDICATE_ANSWER], "usage": usage})
    )

    assert get_reply(model).cost == pytest.approx(expected_cost)


@pytest.mark.parametrize(
    ("status", "error_type", "code", "expected_type"),
    [
        (429, "insufficient_quota", "credit_balance_exhausted", ModelUnavailable),
        (429, "invalid_request_error", "project_spend_limit_exceeded", ModelUnavailable),
        (429, "invalid_request_error", "organization_spend_limit_exceeded", ModelUnavailable),
        (429, "billing_not_active", "billing_not_active", ModelUnavailable),
        (404, "invalid_request_error", "model_not_found", ModelUnavailable),
        (400, "invalid_request_error", "context_length_exceeded", RequestTooLarge),
        (400, "invalid_request_error", "invalid_value", ModelError),
    ],
)
def test_permanent_error_is_not_retried(server, model, status, error_type, code, expected_type):
    server.enqueue_responses(
        ScriptedResponse(status, {"error": {"message": "No.", "type": error_type, "param": None, "code": code}})
    )

    error = get_model_error(model)

    assert type(error) is expected_type
    assert f"{code}: No." in str(error)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("status", "should_retry", "request_count"),
    [(409, None, 2), (400, None, 1), (400, "true", 2), (409, "false", 1), (429, "false", 1), (503, "false", 1)],
)
def test_retry_rule_matches_sdk(server, model, sdk_client, status, should_retry, request_count):
    headers = {"retry-after-ms": "1"} | ({"x-should-retry": should_retry} if should_retry else {})
    response = ScriptedResponse(status, {"error": {"message": "No."}}, headers)

    server.enqueue_responses(response)
    (reply,) = model.answer([NOUL_REQUEST])
    assert (len(server.requests), isinstance(reply, ModelError)) == (request_count, request_count == 1)

    server.enqueue_responses(response)
    with suppress(openai.APIStatusError):
        decisions = sdk_client.with_options(max_retries=1).decisions
        decisions.create(model="gpt-6-luna", input=SUBJECT, questions=WIRE_QUESTIONS)
    assert len(server.requests) == 2 * request_count
