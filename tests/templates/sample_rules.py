"""Templates and types that several test files share."""

from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Literal

DUPLICATE_TEMPLATE = ">> It is [duplicate: bool] that <ticket> describes a duplicate charge."
TWO_OUTPUT_TEMPLATE = f"{DUPLICATE_TEMPLATE}\nThe writer is [angry: bool]."
TEAM_TEMPLATE = '>> <ticket> is about [team: Literal["billing", "delivery"]].'
TAGS_TEMPLATE = '>> <ticket> is about [tags: list[Literal["money", "parcels"]]].'
URGENCY_TEMPLATE = '>> How urgent is <ticket>? [urgency: Annotated[float, Rubric(["Low", "Medium", "High"])]]'


def review_ticket(ticket: str) -> bool:
    """kedi
    >> It is [duplicate: bool] that <ticket> describes a duplicate charge.
    = `duplicate`
    """


async def review_ticket_async(ticket: str) -> bool:
    """kedi
    >> It is [duplicate: bool] that <ticket> describes a duplicate charge.
    = `duplicate`
    """


class Team(Enum):
    BILLING = "payments and invoices"
    HELP_DESK = 2


@dataclass
class Triage:
    late: Annotated[bool, "The parcel missed its date."]
    mood: Annotated[Literal["calm", "cross"], "How does the writer feel?"]


class Opaque:
    """An unsupported input type. It equals every object, and its `repr` and `str` fail the test."""

    def __eq__(self, other):
        return True

    def __hash__(self):
        return 0

    def __repr__(self):
        raise AssertionError("repr() or str() was called on an Opaque instance.")

    __str__ = __repr__


def get_last_instructions(model):
    return [question.instructions for question in model.requests[-1].questions.values()]
