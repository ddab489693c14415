import asyncio
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from adjudge import Judge, Ledger, ModelError, choose_from, means, scale
from adjudge.testing import ScriptedModel
from harness.crash_injection import kill_writers
from tests.ledger.sample_rules import REFUND_RULE, create_ledger_judge, get_subject_ids, judge_tickets


def test_decision_stores_evidence_identity_and_tags(ledger_location, ledger):
    with create_ledger_judge(ledger_location, tags={"release": 7}) as judge:
        expression = judge.given("Money, 0.95").identified_by(lambda _: 42, owner=lambda _: "ann")
        judgment = expression.when(REFUND_RULE).run()
        (decision,) = ledger.log()

    assert (decision.decision_id, decision.evidence) == (judgment.decision_id, judgment.evidence)
    assert (decision.subject, decision.owner, decision.tags) == ("42", "ann", {"release": "7"})
    assert decision.verdicts["refund"].value is True


def test_commit_precedes_handler(judge, ledger):
    branch = judge.given("Money, 0.95").when(REFUND_RULE).do(lambda _: len(list(ledger.log())))

    assert branch.when_uncertain(print).run().result == 1


def test_commit_precedes_streamed_outcome(judge, ledger):
    for outcome in judge.each(f"Row {index}, 0.5" for index in range(20)).ask(refund=REFUND_RULE).stream():
        assert ledger.why(outcome.decision_id).evidence == outcome.judgments.evidence


def test_commit_precedes_awaited_result(judge, ledger):
    async def judge_row(index):
        return ledger.why((await judge.given(f"Row {index}, 0.5").when(REFUND_RULE)).decision_id).decision.state

    async def judge_rows():
        return await asyncio.gather(*map(judge_row, range(20)))

    assert asyncio.run(judge_rows()) == [f"Row {index}, 0.5" for index in range(20)]


def test_model_failure_is_recorded_with_state(judge, ledger):
    with pytest.raises(ModelError):
        judge.given("No number").when(REFUND_RULE).run()

    (failure,) = ledger.log(status="failed")
    assert (failure.state, failure.error) == ("No number", "It timed out.")
    assert "refund: failed. It timed out." in str(ledger.why(failure.decision_id))


def test_predicate_exception_is_recorded_and_raised(judge, ledger):
    with pytest.raises(ZeroDivisionError):
        judge.given("Text").when(REFUND_RULE & (lambda _: 1 / 0)).run()

    assert [decision.error for decision in ledger.log()] == ["ZeroDivisionError: division by zero"]


def test_predicate_and_cached_decisions_are_recorded(ledger_location, ledger):
    with create_ledger_judge(ledger_location, cache=True) as judge:
        judge.given("Secret").when(REFUND_RULE & (lambda _: False)).run()
        judge.given("Money, 0.95").when(REFUND_RULE).run()
        judge.given("Money, 0.95").when(REFUND_RULE).run()

    cached_flags = [[request.cached for request in decision.evidence.requests] for decision in ledger.log()]
    assert cached_flags == [[], [False], [True]]
    assert "Secret" not in "".join(ledger.export())
    assert ledger.verify().ok


def test_forked_children_share_chain(judge, ledger):
    judge_tickets(judge)
    child_processes = [
        multiprocessing.get_context("fork").Process(target=judge_tickets, args=(judge,)) for _ in range(3)
    ]
    for child in child_processes:
        child.start()
    judge_tickets(judge)
    for child in child_processes:
        child.join()

    assert len({decision.decision_id for decision in ledger.log()}) == 20
    assert (len(ledger.runs()), ledger.verify().records) == (5, 20)


def test_concurrent_workers_create_one_ledger(ledger_location, ledger):
    barrier = Barrier(8)

    def run_worker(index):
        with create_ledger_judge(ledger_location) as judge:
            barrier.wait()
            judge.warm()
            judge_tickets(judge, [(index, None, "0.5")])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run_worker, range(8)))

    assert sorted(get_subject_ids(ledger.log())) == list("01234567")
    assert ledger.verify().ok


def test_killed_writer_loses_no_acknowledged_result(ledger_location, tmp_path):
    result = kill_writers(ledger_location, tmp_path, kill_count=16)

    assert result.acknowledged_count > 0
    assert (result.lost_count, result.is_verified) == (0, True)


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(st.text(), children, max_size=3),
    max_leaves=6,
)
names = st.text(min_size=1).filter(str.strip) | st.sampled_from(["a\0b", "x" * 5000, "%s ?", "10e400"])


@settings(max_examples=40, suppress_health_check=list(HealthCheck))
@given(value=json_values, name=names)
def test_state_and_name_round_trip(judge, ledger, value, name):
    expression = judge.given({"p": "0.5", "value": value}).identified_by(lambda _: name, owner=lambda _: name)
    judgment = expression.when(REFUND_RULE).run()

    assert ledger.why(subject=name).evidence == judgment.evidence
    assert ledger.verify().ok


def test_deep_rule_and_all_answer_types_verify(ledger_location):
    rule, state = means("It is so.").named("so"), ["text", 10**40, 1e22, -0.0]
    for index in range(62):
        rule, state = (rule | "It is so.") if index % 2 else (rule & "It is so."), [state]
    model = ScriptedModel({"so": 0.95, "team": "b\0" * 200, "size": 1})
    team, size = choose_from(["a", "b\0" * 200], by="Which?"), scale("How big?", ["Small.", "Big."])
    with Judge(model, ledger=ledger_location) as judge:
        judge.given(state).ask(deep=rule, team=team, size=size).run()

    with Ledger(ledger_location) as ledger:
        assert ledger.verify().problem is None
        assert len(list(ledger.log(verdict="b\0" * 200))) == len(list(ledger.log(verdict="Big."))) == 1
