"""Support-ticket subjects and rules that the library's tests share."""

from dataclasses import dataclass
from enum import Enum

from adjudge import Judge, choose_from, means, scale
from adjudge.testing import ScriptedModel


@dataclass(frozen=True)
class Ticket:
    body: str
    open: bool = True


class Team(Enum):
    BILLING = "Payments and refunds."
    BUGS = "Something is broken."


def is_open(ticket: Ticket) -> bool:
    return ticket.open


is_stuck = means("The customer cannot use the product.").named("stuck")
urgency = scale("How urgent is this?", ["It can wait.", "This week.", "Today."]).named("urgency")
team = choose_from(Team, by="Which team?", or_none="No team fits.").named("team")
needs_attention = (is_stuck | "The customer threatens to leave.") & is_open & ~means("This is spam.")

SCRIPT = {
    "stuck": 0.95,
    "The customer threatens to leave.": 0.04,
    "This is spam.": 0.02,
    "urgency": [0.0, 0.2, 0.8],
    "team": Team.BUGS,
}


def create_scripted_judge(script=None, **options) -> tuple[Judge, ScriptedModel]:
    model = ScriptedModel(SCRIPT | (script or {}))
    return Judge(model, **options), model


def create_texts(text_count: int) -> list[str]:
    return [f"ticket {index}" for index in range(text_count)]


def count_input_tokens(evidence) -> int:
    return sum(request.usage.input_tokens for request in evidence.requests)
