"""Caches and certificates are bound to a model's version, so one version must always return the same answers.

If a change alters these probabilities intentionally, increment `EDITION` and update `expected_answers.json`.
"""

import json
from functools import partial
from pathlib import Path

import pytest

from adjudge import Judge, LocalModel, NoulAnswer, choose_from, means, scale
from adjudge.models.local.artifacts import BASE_REPOSITORY
from tests import training_data

EXPECTED_ANSWERS_PATH = Path(__file__).with_name("expected_answers.json")
LEARNED_MODEL_DIRECTORY = Path(__file__).parents[1] / "stored/v1/learned"
# int8 kernels round differently on each instruction set.
PROBABILITY_TOLERANCE = 0.02

REFUND_RULE = means("The customer asks for a refund.")
TEAM_RULE = choose_from(
    {"billing": "Payments and invoices.", "bugs": "Software defects.", "shipping": None},
    by="Which team should handle this?",
    or_none="None of these.",
)
URGENCY_RULE = scale("How urgent is this?", ["It can wait.", "It is needed this week.", "It is an emergency."])
LONG_TEXT = "The quarterly report covers staffing and office moves. " * 80 + "Please refund my last payment."
LOCAL_CASES = {
    "true condition": (REFUND_RULE, "I was charged twice. Please send my money back."),
    "false condition": (REFUND_RULE, "How do I change my password?"),
    "borderline condition": (REFUND_RULE, "This is not what I paid for."),
    "question": (means("Is the customer angry?"), "Third time I have had to write. Unacceptable."),
    "criteria": (REFUND_RULE.including("They dispute a charge.").excluding("They want a repair."), "Wrong charge!"),
    "record": (REFUND_RULE, {"subject": "Order 7", "body": "It broke. I would like to be reimbursed."}),
    "long text": (REFUND_RULE, LONG_TEXT),
    "other language": (REFUND_RULE, "Ich möchte mein Geld zurück, weil die Lieferung nie angekommen ist."),
    "choice": (TEAM_RULE, "The app crashes when I open the settings."),
    "choice of none": (TEAM_RULE, "Happy new year to you all."),
    "scale": (URGENCY_RULE, "Production is down and nobody can sign in."),
}
LEARNED_CASES = {
    "true condition": (training_data.is_flagged, "Please send me ten oranges."),
    "false condition": (training_data.is_flagged, "The saws arrived yesterday."),
    "outlier": (training_data.is_flagged, "The committee postponed its vote on the budget until spring."),
}
MODELS = {
    "local": (partial(LocalModel, multilingual=False), LOCAL_CASES),
    "local-fast": (partial(LocalModel, "local-fast", multilingual=False), LOCAL_CASES),
    "base": (partial(LocalModel, BASE_REPOSITORY.name), LOCAL_CASES),
    "learned": (lambda: f"local/{LEARNED_MODEL_DIRECTORY}", LEARNED_CASES),
}


def compute_answers(create_model, cases):
    """Return the model version and the probabilities of each case."""
    answers = {}
    with Judge(create_model()) as judge:
        for name, (rule, subject) in cases.items():
            (request,) = judge.given(subject).ask(rule=rule).run().evidence.requests
            (answer,) = request.answers.values()
            probabilities = answer.probability if isinstance(answer, NoulAnswer) else answer.probabilities
            answers[name] = {"version": request.model, "probabilities": probabilities}
    return answers


@pytest.mark.parametrize("model", MODELS)
def test_version_returns_expected_probabilities(model):
    expected = json.loads(EXPECTED_ANSWERS_PATH.read_bytes())[model]

    actual = compute_answers(*MODELS[model])

    assert actual == {
        name: answer | {"probabilities": pytest.approx(answer["probabilities"], abs=PROBABILITY_TOLERANCE)}
        for name, answer in expected.items()
    }
