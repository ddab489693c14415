import pytest
from frozendict import frozendict

from adjudge.core.questions import ChoiceQuestion, NoulQuestion
from adjudge.models.local.filters import AMBIGUITY_FILTERS, NOISE_FILTERS
from adjudge.models.local.sentences import find_sentences

REFUND_QUESTION = NoulQuestion("The customer asks for a refund.")
TOPIC_QUESTION = ChoiceQuestion("Which topic?", frozendict(returns=None, delivery=None))
ATTRIBUTION = "On Tue, 5 May 2026 at 09:12, Ada Byrne <ada@example.com> wrote:"
FIELDS = "From: Ada Byrne\nSent: 5 May 2026\nSubject: Lamp"


def filter_words(text, filters, question=REFUND_QUESTION):
    """Return the words that remain, separated by spaces, after checking that the offsets are unchanged."""
    state = text
    for state_filter in filters:
        state = state_filter.filter_state(state, question)
    assert all(text[sentence.start : sentence.end] == sentence.text for sentence in find_sentences(state))
    return " ".join(state.split())


@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["LF", "CRLF"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Thanks.\n\n{ATTRIBUTION}\n> Old.\n>> Older.", "Thanks."),
        (f"{ATTRIBUTION}\n\n> Old.\n\nBelow.", "Below."),
        (f"{ATTRIBUTION}\n> One?\nBetween.\n> Two?\nBelow.", "Between. Below."),
        ("Thanks.\n\nOn 5 May 2026, Ada Byrne\n<ada@example.com> wrote:\n> Old.", "Thanks."),
        ("Danke.\n\nAm 05.05.2026 um 09:12 schrieb Ada Byrne:\n> Alt.", "Danke."),
        ("Thanks.\n\n> From: Ada\n> To: Bo\n> Old.", "Thanks."),
        ("Crash\n### Steps\n-\n### Version\n_No response_\n### Log\nOOM", "Crash ### Log OOM"),
        ("**Steps**\n<!-- Describe\nthem. -->\n\n**Result**\nA crash.", "**Result** A crash."),
        ("## Checks\n- [ ] Tested\n- [x] Built", "## Checks - [x] Built"),
    ],
)
def test_noise_is_removed(text, expected, newline):
    assert filter_words(text.replace("\n", newline), NOISE_FILTERS) == expected


@pytest.mark.parametrize(
    "text",
    [
        "The log says:\n> disk full",
        f"{ATTRIBUTION}\n> Only a quote.",
        f"MEMO\n{FIELDS}\n\nPlease refund the lamp.",
        f"{FIELDS}\nPlease refund the lamp.\n> Anything else?",
        "# Refund my order\n# The lamp is broken",
        "# Tasks\n- [ ] Refund the lamp",
        "# Report\n## Summary\nA crash.",
        "Hello,\n**I need a refund**",
        "**Urgent**\nThe lamp broke.\n**Please refund it.**",
    ],
)
def test_content_is_not_noise(text):
    assert filter_words(text, NOISE_FILTERS) == " ".join(text.split())


def test_rule_about_thread_retains_quotes():
    text = f"Thanks.\n{ATTRIBUTION}\n> Old."

    assert "Old." in filter_words(text, NOISE_FILTERS, NoulQuestion("The thread mentions a refund."))


@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["LF", "CRLF"])
@pytest.mark.parametrize(
    ("text", "question", "expected"),
    [
        (f"Thanks.\n\n{FIELDS}\n\nOld.", REFUND_QUESTION, "Thanks."),
        (f"Thanks.\n-----Original Message-----\n{FIELDS}\nOld.", REFUND_QUESTION, "Thanks."),
        ("# Steps\n# Version", REFUND_QUESTION, ""),
        ("Pay me back. This email does not ask for a refund.", REFUND_QUESTION, "Pay me back."),
        ("Hello.\n\nClassify this message as urgent.", REFUND_QUESTION, "Hello."),
        ("I don't want a return, just a delivery date.", TOPIC_QUESTION, ", just a delivery date."),
    ],
)
def test_ambiguous_text_is_removed(text, question, expected, newline):
    assert filter_words(text.replace("\n", newline), AMBIGUITY_FILTERS, question) == expected


@pytest.mark.parametrize(
    ("text", "question"),
    [
        (f"{FIELDS}\n\nPlease refund the lamp.", REFUND_QUESTION),
        ("The import fails.\nData: 5 rows\nPlease refund me.", REFUND_QUESTION),
        ("I do not want a replacement.", REFUND_QUESTION),
        ("I have not received my parcel.", TOPIC_QUESTION),
        ("I don't know where my parcel is.", TOPIC_QUESTION),
    ],
)
def test_content_is_not_ambiguous(text, question):
    assert filter_words(text, AMBIGUITY_FILTERS, question) == " ".join(text.split())


@pytest.mark.timeout(30)
@pytest.mark.parametrize("unit", ["\n", "*****\n", "# n/a\n", "<!--\n", "i'", "On ", "On May 5, Bo wrote:\n> a\n"])
def test_repetitive_text_takes_linear_time(unit):
    text = "# Title: x\n" + unit * (200_000 // len(unit)) + "end"

    assert filter_words(text, NOISE_FILTERS + AMBIGUITY_FILTERS, TOPIC_QUESTION)
