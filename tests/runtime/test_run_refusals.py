"""A refused question fails only the rules that need it."""

import json

import pandas as pd
import pytest

from adjudge import (
    Decided,
    IncompleteRun,
    Judge,
    Ledger,
    ModelError,
    NoulAnswer,
    Reply,
    RequestTooLarge,
    ScoreAnswer,
    Usage,
    means,
    scale,
)
from adjudge.cli import main
from adjudge.rules.judgments import QuestionRefused
from harness.fake_server import FakeServer

yes_rule, no_rule, uncertain_rule, threat_rule = (
    means(f"{name}.").named(name) for name in ("yes", "no", "uncertain", "threat")
)
severity_scale = scale("How severe?", ["Low.", "High."]).named("severity")
DEFAULT_ANSWERS = {"yes": NoulAnswer(0.95), "no": NoulAnswer(0.01), "uncertain": NoulAnswer(0.5)}


class RefusingModel:
    """Bills 100 tokens and $0.25 per request, and refuses every question that is not in `answers`."""

    def __init__(self, answers=DEFAULT_ANSWERS, max_questions=10):
        self.answers, self.max_questions, self.requests = answers, max_questions, []

    def answer(self, requests):
        return [self._build_reply(list(request.questions)) for request in requests]

    def _build_reply(self, question_ids):
        if len(question_ids) > self.max_questions:
            return RequestTooLarge("Too many questions.")
        self.requests.append(question_ids)
        answers = {
            question_id: self.answers[question_id] for question_id in question_ids if question_id in self.answers
        }
        refused_ids = tuple(question_id for question_id in question_ids if question_id not in answers)
        return Reply("v1", answers, Usage(100), cost=0.25, refused=refused_ids)


def get_refusal_error(expression):
    with pytest.raises(QuestionRefused) as exc_info:
        expression.run()
    return exc_info.value


@pytest.mark.parametrize("max_questions", [10, 1])
def test_error_contains_answered_rules(max_questions):
    judge = Judge(RefusingModel(max_questions=max_questions))

    error = get_refusal_error(judge.given("text").ask(threat=threat_rule, yes=yes_rule))

    assert "refused to answer 'threat'" in str(error)
    assert error.failed_rules == ("threat",)
    assert dict(error.result) == {"yes": Decided(True)}


@pytest.mark.parametrize(("rule", "expected"), [(threat_rule | yes_rule, True), (~threat_rule & no_rule, False)])
def test_decided_compound_ignores_refusal(rule, expected):
    judgment = Judge(RefusingModel()).given("text").when(rule).run()

    assert judgment == Decided(expected)
    assert any("threat" in line and line.endswith("refused") for line in judgment.explain().splitlines())


@pytest.mark.parametrize(
    "rule", [threat_rule, ~threat_rule, threat_rule & yes_rule, threat_rule | no_rule, threat_rule & uncertain_rule]
)
def test_refusal_is_never_uncertain(rule):
    assert get_refusal_error(Judge(RefusingModel()).given("text").when(rule)).result is None


def test_duplicates_share_refusal():
    model = RefusingModel()
    query = Judge(model).each(["text"] * 600).ask(yes=yes_rule, threat=threat_rule, either=threat_rule | yes_rule)

    outcomes = list(query.stream())

    assert len(model.requests) == 1
    assert {outcome.error.failed_rules for outcome in outcomes} == {("threat",)}
    assert {tuple(outcome.answered) for outcome in outcomes} == {("yes", "either")}
    with pytest.raises(ModelError):
        _ = outcomes[-1].judgments


def test_rerun_sends_only_refused_question():
    model = RefusingModel()
    expression = Judge(model, cache=True).given("text").ask(yes=yes_rule, threat=threat_rule)

    errors = [get_refusal_error(expression) for _ in range(2)]

    assert model.requests == [["yes", "threat"], ["threat"]]
    assert errors[1].result["yes"] == Decided(True)


def test_filter_applies_when_another_rule_fails():
    with pytest.raises(IncompleteRun, match="1 of 1 items failed") as exc_info:
        Judge(RefusingModel()).each(["text"]).where(yes_rule).ask(threat=threat_rule).run()

    assert (exc_info.value.result.accepted, exc_info.value.result.failed) == (["text"], [])


@pytest.mark.parametrize(
    "build_query",
    [
        lambda items: items.where(threat_rule).ask(yes=yes_rule),
        lambda items: items.where(yes_rule).ranked_by(severity_scale),
        lambda items: items.ask(yes=yes_rule, threat=threat_rule),
    ],
)
def test_item_fails_when_refused_rule_is_required(build_query):
    with pytest.raises(IncompleteRun) as exc_info:
        build_query(Judge(RefusingModel()).each(["text"])).run()

    assert exc_info.value.result.failed == ["text"]


def test_rejected_item_needs_no_score():
    assert Judge(RefusingModel()).each(["text"]).where(no_rule).ranked_by(severity_scale).run().rejected == ["text"]


def test_score_does_not_override_refused_filter():
    model = RefusingModel({"severity": ScoreAnswer.from_probabilities([0.0, 1.0])})

    with pytest.raises(IncompleteRun) as exc_info:
        Judge(model).each(["text"]).where(threat_rule).ranked_by(severity_scale).run()

    assert exc_info.value.result.accepted == []


def test_query_cost_includes_failed_items():
    with pytest.raises(IncompleteRun) as exc_info:
        Judge(RefusingModel()).each(["a", "b"]).where(threat_rule).run()

    assert exc_info.value.result.evidence.cost == 0.5


def test_cascade_escalates_uncertain_questions_only():
    escalation_model = RefusingModel({"uncertain": NoulAnswer(0.01), "threat": NoulAnswer(0.99)})
    subject = Judge(RefusingModel(), escalate_to=escalation_model).given("text")

    error = get_refusal_error(subject.ask(both=threat_rule & uncertain_rule, threat=threat_rule))

    assert escalation_model.requests == [["uncertain"]]
    assert dict(error.result) == {"both": Decided(False)}


def test_escalation_refusal_preserves_primary_verdicts():
    subject = Judge(RefusingModel(), escalate_to=RefusingModel({})).given("text")

    error = get_refusal_error(subject.ask(yes=yes_rule, uncertain=uncertain_rule))

    assert (error.failed_rules, list(error.result)) == (("uncertain",), ["yes"])
    assert error.result.evidence.cost == 0.5


@pytest.mark.parametrize("escalation_model", [None, RefusingModel({})])
def test_ledger_records_verdicts_and_failure(ledger_location, escalation_model):
    with Judge(RefusingModel(), escalate_to=escalation_model, ledger=ledger_location) as judge:
        items = judge.each(["text", "text"]).identified_by(lambda _: "7", owner=lambda _: "ann")
        outcomes = list(items.ask(either=threat_rule | yes_rule, threat=threat_rule).stream())

    with Ledger(ledger_location) as ledger:
        decisions = list(ledger.log(subject="7", owner="ann"))
        verdicts = [{key: str(verdict) for key, verdict in decision.verdicts.items()} for decision in decisions]
        assert verdicts == [{"threat": "failed"}, {"either": "true"}] * 2
        assert (ledger.runs()[0].input_tokens, ledger.runs()[0].cost) == (100, 0.25)
        assert ledger.verify().ok
        assert "threat: failed. The model refused" in ledger.why(outcomes[0].decision_id).explain()
        assert "either: true" in ledger.why(outcomes[0].answered.decision_id).explain()
        assert "refused by the model: threat" in ledger.why(subject="7").explain()
        replay = ledger.what_if(yes_above=0.99)
        assert (replay.total, replay.changed, replay.needs_model) == (2, 0, 2)


def test_diff_compares_partially_failed_subject_once(tmp_path):
    path = tmp_path / "ledger.db"
    for answers in (DEFAULT_ANSWERS, {"yes": NoulAnswer(0.01), "threat": NoulAnswer(0.99)}):
        with Judge(RefusingModel(answers), ledger=path) as judge:
            list(judge.each(["text"]).ask(yes=yes_rule, threat=threat_rule).stream())

    with Ledger(path) as ledger:
        diff = ledger.diff(*dict.fromkeys(decision.run for decision in ledger.log()))

    assert (diff.compared, diff.only_in_first, diff.causes) == (1, 0, ())
    assert sorted(change.rule for change in diff.changes) == ["threat", "yes"]


def test_decide_fails_only_refused_columns():
    frame = pd.DataFrame({"body": ["text"]})

    with pytest.warns(RuntimeWarning, match="1 of 1 rows"):
        row = Judge(RefusingModel()).decide(frame, {"yes": yes_rule, "threat": threat_rule}).iloc[0]

    assert (row["yes"], row["yes_status"], row["threat_status"]) == (True, "decided", "failed")
    assert pd.isna(row["threat"])
    assert row["yes_decision_id"] != row["threat_decision_id"]


@pytest.mark.parametrize(("first_sentence", "expected_status"), [("Refund.", "decided"), ("Bomb.", "failed")])
def test_run_counts_tokens_of_refused_requests(tmp_path, monkeypatch, capsys, first_sentence, expected_status):
    def answer_question(state, question):
        return 0.97 if question["instructions"] == "Refund." else {"type": "refusal"}

    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.csv").write_text("id,body\n1,I want my money back\n")
    (tmp_path / "rules.toml").write_text(f'[first]\nwhen = "{first_sentence}"\n[threat]\nwhen = "Threat."\n')
    with FakeServer(answers=answer_question) as server:
        monkeypatch.setenv("TYPESAFE_BASE_URL", server.url)
        monkeypatch.setenv("TYPESAFE_API_KEY", "test-key")
        arguments = "run in.csv --column body --rules rules.toml --model typesafe/jev-latest --out out.jsonl"
        exit_code = main([*arguments.split(), "--json", "--trace"])

    summary, row = json.loads(capsys.readouterr().out), json.loads((tmp_path / "out.jsonl").read_text())
    assert (exit_code, row["first_status"], row["threat_status"]) == (1, expected_status, "failed")
    with Ledger(summary["ledger"]) as ledger:
        assert summary["input_tokens"] == ledger.runs()[0].input_tokens > 0
    assert summary["requests"] == 1
