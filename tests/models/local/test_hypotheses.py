import pytest

from adjudge.core.questions import NoulQuestion, ScoreQuestion
from adjudge.core.serialization import freeze_json
from adjudge.models.local.english import to_statement
from adjudge.models.local.hypotheses import Hypothesis, build_condition_hypotheses, build_level_hypotheses
from adjudge.models.local.text import render_state


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        ("Is this spam?", "This is spam."),
        ("Is this text message spam?", "This text message is spam."),
        ("Is this a refund request?", "This is a refund request."),
        ("is this about billing", "This is about billing."),
        ("Is the credit card expired?", "The credit card is expired."),
        ("Is the tone of the email rude?", "The tone of the email is rude."),
        ("Is there a deadline?", "There is a deadline."),
        ("Does the customer request a refund?", "The customer requests a refund."),
        ("Does the bug report mention a crash?", "The bug report mentions a crash."),
        ("Do these two listings match?", "These two listings match."),
        ("Has the customer been charged twice?", "The customer has been charged twice."),
        ("Can the customer sign in?", "The customer can sign in."),
        ("In the end, is the answer to the question yes?", "In the end, the answer to the question is yes."),
        ("asks for a refund", "This message asks for a refund."),
        ("criticises the staff", "This message criticises the staff."),
        ("cannot sign in", "The writer cannot sign in."),
        ("urgent", "This message is urgent."),
        ("a personal note", "This message is a personal note."),
        ("billing", "This message is about billing."),
        ("Prices went up.", "Prices went up."),
        ("Reports are missing.", "Reports are missing."),
    ],
)
def test_question_or_phrase_converts_to_statement(sentence, expected):
    assert to_statement(sentence) == expected


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        ("The text doesn't mention a price.", Hypothesis("The text mentions a price.", is_negated=True)),
        ("The message contains no insults.", Hypothesis("The message contains insults.", is_negated=True)),
        ("This is not spam.", Hypothesis("This is spam.", is_negated=True)),
        ("The product is not working.", Hypothesis("The product is not working.")),
        ("The parcel did not arrive.", Hypothesis("The parcel did not arrive.")),
        ("It does not say why and is rude.", Hypothesis("It does not say why and is rude.")),
        ("Every sentence is polite.", Hypothesis("Every sentence is polite.", is_universal=True)),
    ],
)
def test_only_absence_is_negated(sentence, expected):
    assert build_condition_hypotheses(NoulQuestion(sentence)) == [expected]


def test_numeric_levels_use_question_adjective():
    assert build_level_hypotheses(ScoreQuestion("How angry is the customer?", ("1", "2", "3"))) == [
        "The customer is not angry.",
        "The customer is somewhat angry.",
        "The customer is very angry.",
    ]


def test_rendered_state_labels_each_field():
    state = {"order_id": 7, "isPaid": False, "tags": ["new", "vip"], "notes": [{"by": "Ann"}], "due": None}

    assert render_state(freeze_json(state)).splitlines() == [
        "Order id: 7.",
        "Is paid: no.",
        "Tags: new, vip.",
        "Notes 1 by: Ann.",
        "Due: none.",
    ]


@pytest.mark.parametrize(
    ("instructions", "levels", "expected_first", "expected_last"),
    [
        ("Rate the priority from 1 to 3.", "1|2|3", "The priority is low.", "The priority is high."),
        ("What is the risk (1-5)?", "1|2|3|4|5", "The risk is very low.", "The risk is very high."),
        ("On a scale of 1 to 3, how rude is it?", "1|2|3", "It is not rude.", "It is very rude."),
        ("The number of guests is ___.", "1|2|3", "The number of guests is 1.", "The number of guests is 3."),
        ("How was the food?", "1 - Poor|2 - Good", "The food was poor.", "The food was good."),
        ("Is this urgent?", "No|Maybe|Yes", "This is not urgent.", "This is very urgent."),
        ("How urgent is this? ___", "Low|High", "This is not urgent.", "This is very urgent."),
        ("How happy is he with it?", "1|2", "He is not happy with it.", "He is very happy with it."),
        ("The risk is ___.", "The risk is Low.|The risk is High.", "The risk is low.", "The risk is high."),
        ("Urgency is ___.", "Urgency is It can wait.|Urgency is It is due.", "It can wait.", "It is due."),
    ],
)
def test_levels_convert_to_standalone_sentences(instructions, levels, expected_first, expected_last):
    hypotheses = build_level_hypotheses(ScoreQuestion(instructions, tuple(levels.split("|"))))

    assert (hypotheses[0], hypotheses[-1]) == (expected_first, expected_last)


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        ("Which topics does the post cover? billing", "This text is about billing."),
        ("List the topics of the post. password reset", "This text is about password reset."),
        ("Which emotions does the post express? anger", "The post expresses anger."),
    ],
)
def test_list_label_converts_to_statement(sentence, expected):
    assert build_condition_hypotheses(NoulQuestion(sentence)) == [Hypothesis(expected)]
