import pytest
from frozendict import frozendict

from adjudge.core.questions import NONE_OPTION, ChoiceQuestion, ScoreQuestion, find_most_probable_level
from adjudge.models.base import Request

TEAM_INSTRUCTIONS = "Which team should handle this?"
INVOICE_TEXT = "My invoice shows the wrong amount."
OFF_TOPIC_TEXT = "What is a good recipe for banana bread?"
DEADLINE_SCALE = ScoreQuestion(
    "How urgent is this?", ("It can wait.", "It is needed this week.", "It is needed today.")
)


def build_choice(options, instructions=TEAM_INSTRUCTIONS):
    return ChoiceQuestion(instructions, frozendict(options))


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        (build_choice({"shipping": None, "billing": None, "technical_support": None}), "billing"),
        (build_choice({"red": "Deliveries and parcels.", "blue": "Payments and invoices."}), "blue"),
        (build_choice({"0": "Something is broken in the app.", "1": "Payments and invoices."}), "1"),
        (build_choice({"delivery": None, "billing": None}, "The email is about ___."), "billing"),
        (
            build_choice(
                {"delivery": "The email is about delivery.", "billing": "The email is about billing."},
                "The email is about ___.",
            ),
            "billing",
        ),
    ],
)
def test_option_formats_select_expected_choice(answer_question, question, expected):
    answer = answer_question(INVOICE_TEXT, question)

    assert (answer.choice, answer.confidence >= 0.5) == (expected, True)
    assert list(answer.probabilities) == list(question.criteria)
    assert sum(answer.probabilities.values()) == pytest.approx(1)


def test_none_option_requires_no_match(answer_question):
    question = build_choice({"billing": None, "shipping": None, NONE_OPTION: "No team fits."})
    answer = answer_question(OFF_TOPIC_TEXT, question)

    assert (answer.choice, answer.confidence >= 0.5) == (NONE_OPTION, True)
    assert answer_question(INVOICE_TEXT, question).choice == "billing"


def test_unmatched_choice_is_uncertain(answer_question):
    assert answer_question(OFF_TOPIC_TEXT, build_choice({"billing": None, "shipping": None})).confidence < 0.5


def test_single_option_has_probability_one(answer_question):
    assert answer_question(INVOICE_TEXT, build_choice({"billing": None})).probabilities == {"billing": pytest.approx(1)}


def test_option_order_is_irrelevant(answer_question):
    original_answer = answer_question(INVOICE_TEXT, build_choice({"billing": None, "shipping": None}))
    reversed_answer = answer_question(INVOICE_TEXT, build_choice({"shipping": None, "billing": None}))

    assert dict(reversed_answer.probabilities) == pytest.approx(dict(original_answer.probabilities))


def test_large_choice_scores_only_top_k(local_model):
    topics = ["card", "parcel", "invoice", "password", "loan", "flight", "hotel", "phone"]
    options = [f"{topic}_{event}" for topic in topics for event in ("arrival", "stolen", "fee", "renewal", "limit")]

    [reply] = local_model.answer([Request("Someone has stolen my card.", {"q": build_choice(dict.fromkeys(options))})])

    assert reply.answers["q"].choice == "card_stolen"
    assert list(reply.answers["q"].probabilities) == options
    assert reply.usage.input_tokens < 100


@pytest.mark.parametrize(
    "question",
    [
        DEADLINE_SCALE,
        ScoreQuestion("How urgent is this?", ("Low", "Medium", "High")),
        ScoreQuestion("The urgency is ___.", ("low", "medium", "high")),
    ],
)
def test_level_formats_select_expected_level(answer_question, question):
    routine_answer = answer_question("No rush at all, whenever you get to it: the footer has a typo.", question)
    urgent_answer = answer_question("Emergency! The site is down and we need it fixed today, right now.", question)

    assert [find_most_probable_level(answer.probabilities) for answer in (routine_answer, urgent_answer)] == [0, 2]
    assert min(routine_answer.confidence, urgent_answer.confidence) >= 0.5


@pytest.mark.parametrize(
    "text",
    [
        "Single sign-on sends everyone back to the login page. 200 people are sitting idle.",
        "Someone in another country signed in as me and changed my password.",
        "There is a strong smell of gas in the stairwell.",
        "You suspended our account by mistake and we cannot take any bookings.",
    ],
)
def test_severe_incident_is_not_decided_lowest_level(answer_question, text):
    answer = answer_question(text, DEADLINE_SCALE)

    assert find_most_probable_level(answer.probabilities) > 0 or answer.confidence < 0.5


@pytest.mark.parametrize(
    "question",
    [
        DEADLINE_SCALE,
        ScoreQuestion("How clean was the hotel room?", ("Dirty", "Adequate", "Spotless")),
        ScoreQuestion("The candidate is ___.", ("a beginner", "competent", "an expert")),
        ScoreQuestion("Rate the risk from 1 to 5.", ("1", "2", "3", "4", "5")),
    ],
)
def test_unmatched_scale_is_uncertain(answer_question, question):
    answer = answer_question("Lisbon is the capital of Portugal.", question)

    assert answer.confidence < 0.8
    assert sum(answer.probabilities) == pytest.approx(1)


def test_lexical_overlap_is_not_decided(answer_question):
    question = build_choice(dict.fromkeys(["card_stolen", "exchange_rate", "close_account"]), "What is this about?")

    assert answer_question("Which colours does the card come in?", question).confidence < 0.8


def test_descending_levels_preserve_meaning(answer_question):
    question = ScoreQuestion("How urgent is this?", ("High", "Medium", "Low"))
    answer = answer_question("Emergency! The site is down and we need it fixed today, right now.", question)

    assert find_most_probable_level(answer.probabilities) == 0
