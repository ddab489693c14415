import pytest
from frozendict import frozendict

from adjudge.core.questions import NoulQuestion
from adjudge.models.local.claims import build_nli_inputs

SOURCE = "The museum opened in 1974. It is closed on Mondays."
STATE = frozendict(id=7, source_text=SOURCE, claim="It is old. It is a museum.")
SUPPORT_SENTENCE = "The claim is supported by the source."


@pytest.mark.parametrize(
    ("sentence", "is_negated"),
    [
        ("The claim is supported by the source text.", False),
        ("Does the source text support the claim?", False),
        ("The claim is not supported by the source text.", True),
    ],
)
def test_claim_sentences_become_hypotheses(sentence, is_negated):
    premise, hypotheses = build_nli_inputs(STATE, NoulQuestion(sentence))

    assert premise == {"source_text": SOURCE}
    assert [hypothesis.text for hypothesis in hypotheses] == ["It is old.", "It is a museum."]
    assert hypotheses[0].is_negated is is_negated


@pytest.mark.parametrize(
    "state", [SOURCE, {"source": SOURCE}, {"source": SOURCE, "claim": ""}, {"source": SOURCE, "claim": None}]
)
def test_state_without_claim_is_unchanged(state):
    assert build_nli_inputs(state, NoulQuestion(SUPPORT_SENTENCE))[0] is state


def test_supported_claim_is_decided_with_source_sentence(answer_question):
    state = {"source": SOURCE, "claim": "The museum is not open on Mondays."}

    answer = answer_question(state, NoulQuestion(SUPPORT_SENTENCE))

    assert answer.probability >= 0.9
    assert (answer.supporting_sentence.text, answer.supporting_sentence.path) == (
        "It is closed on Mondays.",
        ("source",),
    )


@pytest.mark.parametrize(
    "claim", ["The museum is open every day.", "The museum opened in 1974. It has a rooftop pool."]
)
def test_unsupported_claim_is_decided(predict_probability, claim):
    assert predict_probability({"source": SOURCE, "claim": claim}, SUPPORT_SENTENCE) <= 0.1
