from dataclasses import dataclass
from datetime import date
from enum import Enum
from typing import List  # noqa: UP035
from uuid import UUID

import pydantic
import pytest

from adjudge import (
    UNCERTAIN,
    BlankSubject,
    Decided,
    InputError,
    Policy,
    TemplateError,
    Truth,
    Uncertain,
    capture_decisions,
)
from tests.templates.sample_rules import DUPLICATE_TEMPLATE, Opaque, Team, Triage, get_last_instructions

RUBRIC_SOURCE = 'Rubric(["low", "medium", "high"])'


class Case(pydantic.BaseModel):
    triage: Triage
    sure: Truth = pydantic.Field(description="The writer is sure.", alias="isSure")


@dataclass
class UndescribedRecord:
    late: bool


class Queue(Enum):
    Q1 = 1
    """Invoices and payments."""
    Q2 = 2
    """Lost parcels."""


MODULE_GLOBALS = {"Team": Team, "Triage": Triage, "Case": Case, "UndescribedRecord": UndescribedRecord, "List": List}  # noqa: UP006
MODULE_GLOBALS["Queue"] = Queue


@pytest.fixture
def evaluate_output(define_query, model):
    """Return a function that runs a block with a scripted `answer`, and returns the value of its output `x`."""

    def evaluate_block(block, answer=None, **options):
        model.script["x"] = answer
        return define_query(f">> {block}\n= `x`", module_globals=MODULE_GLOBALS, **options)("T")

    return evaluate_block


def get_only_question(model):
    (question,) = model.requests[-1].questions.values()
    return question.to_wire()


@pytest.mark.parametrize(
    ("block", "expected_question", "expected_context"),
    [
        ("It is [x: bool] that <ticket> describes a charge.", "The ticket describes a charge.", None),
        ("Given <ticket>, it is [x: bool] that we erred.", "Given the ticket, we erred.", None),
        ("<ticket> is [off_topic: bool].", "The ticket is off topic.", None),
        ("The <order_note> is [x: bool].", "The order note is x.", None),
        ("An <order_note> says that <ticket> is [x: bool].", "An order note says that the ticket is x.", None),
        ("Is <ticket> urgent? [x: bool]", "Is the ticket urgent?", None),
        ("Is <ticket> urgent?\n[x: bool]", "Is the ticket urgent?", None),
        ("<ticket> is urgent: [x: bool]", "The ticket is urgent", None),
        ("<ticket> is urgent. [x: bool]", "The ticket is urgent.", None),
        ("<ticket> is urgent.\n[x: bool]", "The ticket is urgent.", None),
        ("<`1 + 1`> is above `1`: [x: bool].", "Value 1 is above value 2.", None),
        ("Order note: <order_note>\nIs it late? [x: bool]", "Is it late?", None),
        ("Be strict! Read <ticket>. Is it v1.2? [x: bool]", "Is it v1.2?", "Be strict! Read the ticket."),
        ('Note: <ticket>\n[x: Annotated[bool, "It missed its date."]]', "It missed its date.", None),
        ('Is <ticket> late? [x: Annotated[bool, "It missed."]]', "It missed.", "Is the ticket late?"),
    ],
)
def test_block_text_becomes_question_and_context(session, model, block, expected_question, expected_context):
    model.script |= {"x": 0.9, "off_topic": 0.9}
    session.bind(order_note="Leave it outside.")
    session.execute(f">> {block}")

    assert get_last_instructions(model) == [expected_question]
    assert model.requests[0].state.get("context") == expected_context


def test_shared_sentence_uses_descriptions(session, model):
    session.execute('>> <ticket> is [duplicate: Annotated[bool, "A."]] and [angry: Annotated[bool, "B."]].')

    assert get_last_instructions(model) == ["A.", "B."]
    assert model.requests[0].state["context"] == "The ticket is ___ and ___."


def test_state_keys_are_unique_and_ordered(session, model):
    session.bind(tags={"b", "a"}, key=UUID(int=1), value_1="user value", context=date(2020, 1, 2))
    session.execute(">> Compare <tags>, <key>, <tags>, <value_1>, <context>, `7` and <`8`>. It is [angry: bool].")

    assert list(model.requests[0].state.items())[:-1] == [
        ("tags", ("a", "b")),
        ("key", "00000000-0000-0000-0000-000000000001"),
        ("value_1", "user value"),
        ("context", "2020-01-02"),
        ("value_1_", 7),
        ("value_2", 8),
    ]
    assert list(model.requests[0].state)[-1] == "context_"


def test_mutated_reference_becomes_computed_value(session, model):
    session.bind(queue=["a", "b"])
    session.execute(">> <queue> less <`queue.pop()`> is <queue>: [angry: bool]")

    assert model.requests[0].state == {"queue": ("a", "b"), "value_1": "b", "value_2": ("a",)}
    assert get_last_instructions(model) == ["The queue less value 1 is value 2"]


@pytest.mark.parametrize(
    ("ticket", "error_type"), [([Opaque()], InputError), (" ", BlankSubject)], ids=["opaque", "blank"]
)
def test_invalid_input_sends_no_request(define_query, model, ticket, error_type):
    with pytest.raises(error_type):
        define_query(f"{DUPLICATE_TEMPLATE} Be strict.")(ticket)

    assert model.requests == []


def test_input_is_never_parsed(define_query, model):
    query, text = define_query(f"{DUPLICATE_TEMPLATE}\n= <ticket>"), "[x: bool] <y> `1 / 0`\n>> \\n # {0} \0\1"
    query("text")

    assert query(text) == text
    assert model.requests[1].state == {"ticket": text}
    assert model.requests[1].questions == model.requests[0].questions


@pytest.mark.parametrize(
    ("declared_type", "probability", "options", "expected_value"),
    [
        ("Truth", 0.9, {}, True),
        ("Truth", 0.1, {}, False),
        ("Truth", 0.6, {}, UNCERTAIN),
        ("Truth", 0.6, {"threshold": 0.5}, UNCERTAIN),
        ("Truth", 0.6, {"policy": Policy.of(yes_above=0.6)}, True),
        ("Truth", 0.6, {"on_uncertain": "most_likely"}, UNCERTAIN),
        ("bool", 0.9, {}, True),
        ("bool", 0.1, {}, False),
        ("bool", 0.6, {"on_uncertain": "most_likely"}, True),
        ("bool", 0.5, {"on_uncertain": "most_likely"}, False),
        ("bool", 0.6, {"on_uncertain": "most_likely", "threshold": 0.7}, False),
        ("bool", 0.6, {"policy": Policy.of(no_below=0.7)}, False),
        ("bool", 0.6, {"policy": Policy().for_rule("x", yes_above=0.6)}, True),
        ("bool", 0.85, {"threshold": 0.85}, False),
        ("bool", 0.86, {"threshold": 0.85}, True),
        ("bool", 0.01, {"threshold": 0}, True),
        ("bool", 1.0, {"threshold": 1}, False),
    ],
)
def test_type_and_settings_determine_verdict(evaluate_output, declared_type, probability, options, expected_value):
    assert evaluate_output(f"<ticket> is [x: {declared_type}].", probability, **options) is expected_value


@pytest.mark.parametrize(
    ("probability", "threshold", "expected_result"), [(0.9, None, "yes"), (0.1, None, "no"), (0.85, 0.85, "no")]
)
def test_claim_is_evaluated_as_bool(define_query, model, probability, threshold, expected_result):
    model.script["claim"] = probability

    assert define_query("> if: <ticket> is odd\n  = yes\n> else:\n  = no", threshold=threshold)("T") == expected_result


def test_probability_output_has_no_threshold(evaluate_output):
    with capture_decisions() as capture:
        assert evaluate_output("<ticket> is [x: Probability].", 0.95) == 0.95

    assert (capture.decisions[0].threshold, capture.decisions[0].comparator) == (None, None)


def test_boolean_criteria_are_sent(evaluate_output, model):
    evaluate_output('<ticket> is [x: Annotated[bool, BooleanCriteria(true="Yes so.", false="Not so.")]].', 0.9)

    assert get_only_question(model)["criteria"] == {"true": "Yes so.", "false": "Not so."}


def test_option_description_joins_sentence_and_criteria(evaluate_output, model):
    declared_type = 'Annotated[Literal["billing", "late_parcel"], ChoiceCriteria({"billing": "Invoices."})]'

    assert evaluate_output(f"<ticket> is about [x: {declared_type}].", "late_parcel") == "late_parcel"
    assert get_only_question(model) == {
        "type": "choice",
        "instructions": "The ticket is about ___.",
        "criteria": {
            "billing": "The ticket is about billing. Invoices.",
            "late_parcel": "The ticket is about late parcel.",
        },
    }


@pytest.mark.parametrize("answer", [Team.BILLING, Team.HELP_DESK, None])
def test_optional_enum_returns_member_or_none(evaluate_output, model, answer):
    assert evaluate_output("Who handles <ticket>? [x: Team | None]", answer) is answer
    assert get_only_question(model)["criteria"] == {
        "BILLING": "payments and invoices",
        "HELP_DESK": "help desk",
        "none": "None of these.",
    }


@pytest.mark.parametrize(
    ("declared_type", "probabilities", "expected_score"),
    [
        ("float", [0.5, 0, 0.5], 1.0),
        ("float", [0.5, 0.5, 0], 0.5),
        ("int", [0.5, 0.5, 0], 1),
        ("int", [0.6, 0.4, 0], 0),
    ],
)
def test_score_is_expected_level_and_int_rounds_half_up(
    evaluate_output, model, declared_type, probabilities, expected_score
):
    score = evaluate_output(
        f"The urgency of <ticket> is [x: Annotated[{declared_type}, {RUBRIC_SOURCE}]].",
        probabilities,
        on_uncertain="most_likely",
    )

    assert (score, type(score)) == (expected_score, type(expected_score))
    assert get_only_question(model)["instructions"] == "The urgency of the ticket is ___."
    assert get_only_question(model)["criteria"][2] == "The urgency of the ticket is high."


@pytest.mark.parametrize(
    ("block", "first_question"),
    [("<ticket> is about [x: {}].", "The ticket is about c."), ("<ticket> mentions: [x: {}]", "The ticket mentions c")],
)
def test_list_preserves_label_order(evaluate_output, model, block, first_question):
    model.script |= {"x.c": 0.9, "x.a": 0.1, "x.b": 0.99}

    assert evaluate_output(block.format('list[Literal["c", "a", "b"]]')) == ["c", "b"]
    assert (get_last_instructions(model)[0], len(get_last_instructions(model))) == (first_question, 3)


def test_enum_list_applies_threshold(evaluate_output, model):
    model.script |= {"x.BILLING": 0.8, "x.HELP_DESK": 0.9}

    assert evaluate_output("<ticket> is for [x: list[Team]].", threshold=0.85) == [Team.HELP_DESK]


def test_nested_record_uses_one_request(evaluate_output, model):
    model.script |= {"x.triage.late": 0.9, "x.triage.mood": "cross", "x.sure": 0.7}

    case = evaluate_output("Ticket: <ticket>\n[x: Case]")

    assert (type(case), case.triage) == (Case, Triage(True, "cross"))
    assert case.sure is UNCERTAIN
    assert get_last_instructions(model) == [
        "The parcel missed its date.",
        "How does the writer feel?",
        "The writer is sure.",
    ]


@pytest.mark.parametrize(
    ("declared_type", "decided_answer", "expected_value", "uncertain_answer"),
    [
        ("bool", 0.05, False, 0.6),
        ("Team", Team.BILLING, Team.BILLING, {Team.BILLING: 0.55, Team.HELP_DESK: 0.45}),
        (f"Annotated[int, {RUBRIC_SOURCE}]", 2, 2, [0.4, 0.2, 0.4]),
    ],
)
def test_judgment_follows_policy(evaluate_output, declared_type, decided_answer, expected_value, uncertain_answer):
    decided_judgment, uncertain_judgment = (
        evaluate_output(f"<ticket> is [x: Judgment[{declared_type}]].", answer)
        for answer in (decided_answer, uncertain_answer)
    )

    assert (type(decided_judgment), type(uncertain_judgment)) == (Decided, Uncertain)
    assert decided_judgment.value is expected_value
    assert uncertain_judgment.evidence.requests[0].state == {"ticket": "T"}


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        *(
            (f"x: {declared_type}", "does not support")
            for declared_type in ("str", "int", "list", "List", "list[str]", "Literal[1, 2]")
        ),
        ("x", "does not support"),
        ("x: bool | None", "does not support"),
        ("x: Judgment[Probability]", "Judgment of one"),
        ("x: Judgment[list[Team]]", "Judgment of one"),
        ("x: UndescribedRecord", "requires a description"),
        ("x: bool] or [y: bool", "requires a description"),
        ('x: Annotated[int, Rubric(["one"])]', "2 to 10"),
        (f"x: Annotated[bool, {RUBRIC_SOURCE}]", "does not apply"),
        ('x: Annotated[Team, ChoiceCriteria({"other": "text"})]', "not an option"),
        ("x: list[Literal[tuple(map(str, range(257)))]]", "256 questions"),
    ],
)
def test_unsupported_type_sends_no_request(evaluate_output, model, declaration, message):
    with pytest.raises(TemplateError, match=message) as exc_info:
        evaluate_output(f"<ticket> is [{declaration}].")

    assert (exc_info.value.line, exc_info.value.column, model.requests) == (4, 20, [])


def test_prelude_type_is_valid_output(define_query, model):
    prelude = "```\nfrom pydantic import BaseModel\nclass Note(BaseModel):\n    late: Annotated[bool, 'Late.']\n```"
    model.script["x.late"] = 0.9

    assert define_query(f"{prelude}\n>> Ticket: <ticket>\n[x: Note]\n= `x.late`")("T") is True


@pytest.mark.parametrize(
    ("declared_type", "second_description"),
    [("Queue", "Lost parcels."), ('Annotated[Queue, ChoiceCriteria({"Q2": "Returns."})]', "Returns.")],
)
def test_enum_docstrings_describe_options(evaluate_output, model, declared_type, second_description):
    assert evaluate_output(f"Who handles <ticket>? [x: {declared_type}]", Queue.Q2) is Queue.Q2
    assert get_only_question(model)["criteria"] == {"Q1": "Invoices and payments.", "Q2": second_description}


def test_enum_docstrings_describe_list_labels(evaluate_output, model):
    model.script |= {"x.Q1": 0.99, "x.Q2": 0.01}

    assert evaluate_output("<ticket> is for [x: list[Queue]].") == [Queue.Q1]
    assert model.requests[0].questions["x_Q2"].criteria == {"true": "Lost parcels."}


def test_unsupported_input_error_recommends_substitution(define_query):
    with pytest.raises(InputError, match="a substitution such as") as exc_info:
        define_query(DUPLICATE_TEMPLATE)(Opaque())

    assert "seen_as" not in str(exc_info.value)
