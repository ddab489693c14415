"""Pins the types that mypy infers from the public API. This file is type-checked, never run.

Strict mypy reports an unused ignore comment, so each one here marks a call that must be a type error.
"""

from dataclasses import dataclass
from enum import Enum
from typing import assert_never, assert_type

from adjudge import (
    Condition,
    Decided,
    Decision,
    DecisionInfo,
    InteractiveSession,
    Judge,
    Judgment,
    Measurement,
    Outcome,
    QueryResult,
    Selection,
    Truth,
    Uncertain,
    capture_decisions,
    choose_from,
    each,
    given,
    is_decided,
    means,
    query,
    scale,
    truth_of,
)


@dataclass
class Ticket:
    body: str


class Team(Enum):
    BILLING = "Payments."


def count_words(ticket: Ticket) -> int:
    return len(ticket.body.split())


is_stuck = means("Stuck.").named("stuck").including("No sign-in.")
urgency = scale("How urgent?", ["Later.", "Now."])
team = choose_from(Team, by="Which team?", or_none="None fits.")
subject = given(Ticket("Help")).seen_as(lambda ticket: ticket.body)

assert_type(count_words & ("Leaving." | ~is_stuck), Condition)
assert_type(choose_from({1: "One."}, by="Which?"), Selection[int])
assert_type(subject.when(is_stuck).with_policy(yes_above=0.8).run(), Judgment[bool])
assert_type(subject.measure(urgency).run(), Judgment[Measurement])
assert_type(subject.choose(team).run(), Judgment[Team | None])
assert_type(subject.ask(team=team).run()[team], Judgment[Team | None])
assert_type(truth_of(subject.when(is_stuck).run()), Truth)
assert_type(
    subject.when(is_stuck).do(count_words).when_uncertain(lambda ticket: ticket.body).run(), Decision[int | str]
)
assert_type(each([Ticket("Help")]).where(is_stuck).ranked_by(urgency).take(1).run(), QueryResult[Ticket])


async def check_async_types(tickets: list[Ticket]) -> None:
    assert_type(await subject.when(is_stuck), Judgment[bool])
    async for outcome in each(tickets).ask(stuck=is_stuck).stream():
        assert_type(outcome, Outcome[Ticket])


def check_narrowing(judgment: Judgment[Team]) -> None:
    if is_decided(judgment):
        assert_type(judgment.value, Team)
    match judgment:
        case Decided(value):
            assert_type(value, Team)
        case Uncertain():
            pass
        case _:
            assert_never(judgment)


async def check_type_errors() -> None:
    subject.when(is_stuck).do(count_words).otherwise(count_words).run()  # type: ignore[attr-defined]
    await subject.when(is_stuck).do(count_words)  # type: ignore[misc]
    print(subject.when(is_stuck).run().value)  # type: ignore[union-attr]
    (is_stuck & "Leaving.").including("No sign-in.")  # type: ignore[attr-defined]
    subject.when(urgency)  # type: ignore[arg-type]
    subject.with_policy(yes=0.8)  # type: ignore[call-arg]
    given("text").when(is_stuck).do(count_words)  # type: ignore[arg-type]
    Judge(cash=True)  # type: ignore[call-arg]


@query
def review_ticket(ticket: str, *, strict: bool = False) -> Truth:
    """kedi"""
    raise NotImplementedError


class TicketRouter:
    @Judge().query(threshold=0.85)
    async def route_ticket(self, ticket: str) -> Judgment[Team]:
        """kedi"""
        raise NotImplementedError


async def check_template_types() -> None:
    with capture_decisions() as capture:
        assert_type(review_ticket("text", strict=True), Truth)
        assert_type(await TicketRouter().route_ticket("text"), Judgment[Team])
    assert_type(capture.decisions, tuple[DecisionInfo, ...])
    assert_type(InteractiveSession.load("session.json").decision_info("team"), DecisionInfo | None)
    review_ticket(1)  # type: ignore[arg-type]
    query(treshold=0.85)  # type: ignore[call-overload]
    capture.decisions[0].probability = 1.0  # type: ignore[misc]
