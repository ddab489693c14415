"""Supporting sentences, guards and stage names in traces and in output columns."""

from dataclasses import replace

import pandas as pd
import pytest

from adjudge import (
    ChoiceAnswer,
    Guard,
    InteractiveSession,
    Judge,
    NoulAnswer,
    ScoreAnswer,
    UncertainOutputError,
    choose_from,
    means,
    predicate,
    scale,
)
from adjudge.core.questions import Passage
from adjudge.testing import ScriptedModel
from tests.core.sample_answers import QUANTITY_GUARD, locate_sentence

TEXT = "It broke. Refund me. I am leaving."
BROKE, REFUND, LEAVING = (locate_sentence(TEXT, text) for text in ("It broke.", "Refund me.", "I am leaving."))
PASSAGE = Passage(TEXT, 1, 2)
SCRIPT = {
    "refund": NoulAnswer(0.97, PASSAGE, supporting_sentence=REFUND, answered_by="large"),
    "leaving": NoulAnswer(0.95, supporting_sentence=LEAVING),
    "spam": NoulAnswer(0.02, supporting_sentence=BROKE),
    "late": NoulAnswer(0.6, PASSAGE, supporting_sentence=BROKE, guard=QUANTITY_GUARD),
    "team": replace(ChoiceAnswer.from_probabilities({"bugs": 1.0, "sales": 0.0}), supporting_sentence=BROKE),
    "urgency": replace(ScoreAnswer.from_probabilities([1.0, 0.0]), supporting_sentence=LEAVING),
}
refund, leaving, spam, late = (means(f"It is {name}.").named(name) for name in ("refund", "leaving", "spam", "late"))
always = predicate(lambda _: True)


def explain_rule(rule, script=SCRIPT, text=TEXT, **options):
    return Judge(ScriptedModel(script), **options).given(text).ask(k=rule).run().explain()


def decide_row(**rules):
    return Judge(ScriptedModel(SCRIPT)).decide(pd.DataFrame({"body": [TEXT]}), rules).iloc[0].dropna()


def test_trace_quotes_only_sentence():
    assert explain_rule(refund).splitlines()[1:-1] == [
        "└─ refund    true        P(yes) 0.97, by large",
        '   "Refund me."',
    ]


def test_uncertain_trace_has_guard_and_passage():
    assert explain_rule(late).splitlines()[2:-1] == [
        "   guard quantity: Use a predicate.",
        f'   passage 1 of 2: "{TEXT}"',
    ]


def test_false_trace_has_guard_but_no_sentence():
    trace = explain_rule(spam, {"spam": replace(SCRIPT["spam"], guard=QUANTITY_GUARD)})

    assert trace.splitlines()[2:-1] == ["   guard quantity: Use a predicate."]


def test_cascade_trace_has_details_of_both_models():
    trace = explain_rule(late, escalate_to=ScriptedModel({"late": SCRIPT["refund"]}, name="second"))

    assert trace.splitlines()[2:-1] == [
        "   escalated; the first model returned P(yes) 0.60, yes needs 0.90; guard quantity: Use a predicate.",
        '   "Refund me."',
    ]


def test_trace_escapes_control_characters():
    text = "Red\x1b[31m\ntext."
    answer = NoulAnswer(1, supporting_sentence=locate_sentence(text, text), guard=Guard(text, text), answered_by=text)

    assert explain_rule(refund, {"refund": answer}, text).count(r"Red\x1b[31m text.") == 4


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (refund, REFUND.text),
        (spam, None),
        (late, None),
        (choose_from(["bugs", "sales"], by="Which team?").named("team"), BROKE.text),
        (scale("How urgent?", ["Low", "High"]).named("urgency"), LEAVING.text),
        (spam | late | leaving, LEAVING.text),
        (always & ~spam & refund, REFUND.text),
        (~(spam & refund), None),
        (~refund, None),
        (refund & spam, None),
        (refund & late, None),
        (always | refund, None),
        ((always | refund) & leaving, LEAVING.text),
    ],
)
def test_column_has_sentence_of_decisive_part(rule, expected):
    row = decide_row(k=rule, other=refund)

    assert row["k_status"] != "failed"
    assert row.get("k_supporting_sentence") == expected


def test_note_names_guard():
    assert decide_row(k=late)["k_note"] == "P(yes) 0.60, yes needs 0.90; guard quantity: Use a predicate."


def test_long_label_does_not_displace_guard():
    long_text = "Word " * 100 + "end."
    rule = means(long_text) & means("It is so.")
    judge = Judge(ScriptedModel(dict.fromkeys([long_text, "It is so."], SCRIPT["late"])))

    [note] = judge.decide(pd.DataFrame({"body": [TEXT]}), {"k": rule})["k_note"]

    assert note.endswith("…; guard quantity: Use a predicate.")


def test_uncertain_output_error_names_guard():
    judge = Judge(ScriptedModel({"late": NoulAnswer(0.6, guard=QUANTITY_GUARD)}))
    with InteractiveSession(judge=judge) as session:
        session.bind(text=TEXT)
        with pytest.raises(UncertainOutputError, match=r"guard quantity: Use a predicate\."):
            session.execute(">> It is [late: bool] that <text> is late.")
