import pytest

from adjudge import IncompleteRun, InputError, Judge
from tests.rules.sample_rules import Ticket, count_input_tokens, create_scripted_judge, is_stuck, needs_attention


def test_plan_matches_run_without_sending():
    judge, model = create_scripted_judge()
    rows = [Ticket("a"), Ticket("b"), Ticket("a"), Ticket("c", open=False), Ticket(" ")]
    query = judge.each(rows).seen_as(lambda ticket: ticket.body).where(needs_attention)

    plan = query.plan()

    assert model.requests == []
    assert (plan.subject_count, plan.decided_by_code, plan.question_count, plan.request_count) == (5, 1, 6, 2)
    assert "blank" in plan.notes[0]
    assert "reuse" in plan.notes[1]
    with pytest.raises(IncompleteRun) as exc_info:
        query.run()
    assert list(plan.requests) == model.requests
    assert plan.estimated_tokens == count_input_tokens(exc_info.value.result.evidence)


def test_hosted_plan_needs_no_key(server, monkeypatch):
    monkeypatch.setenv("TYPESAFE_BASE_URL", server.url)

    assert Judge("typesafe/jev-latest").given("text").when(is_stuck).plan().estimated_cost > 0
    assert server.requests == []


def test_plan_propagates_predicate_error():
    def raise_input_error(_):
        raise InputError("Invalid subject.")

    with pytest.raises(InputError, match="Invalid subject"):
        create_scripted_judge()[0].each(["a"]).where(is_stuck & raise_input_error).plan()


def test_plan_deduplicates_beyond_memory_limit(monkeypatch):
    monkeypatch.setattr("adjudge.runtime.plan.MAX_IN_MEMORY_HASHES", 3)

    plan = Judge().each(list("abcdef") * 2).where("It is a vowel.").plan()

    assert [request.state for request in plan.requests] == list("abcdef")
