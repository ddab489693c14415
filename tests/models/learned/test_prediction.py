from dataclasses import replace

import numpy as np
import pytest

from adjudge import Fixture, Judge, NoulAnswer, Request, choose_from, is_decided
from adjudge.core.questions import Guard, SupportingSentence
from adjudge.models.learned.head import embed_states
from adjudge.models.learned.prediction import predict_answers
from tests.training_data import create_fixtures, create_rows, desk, is_flagged, tier

FRUIT_SENTENCE = "Please send me ten oranges."
TWO_SENTENCE_TEXT = f"Hello. {FRUIT_SENTENCE}"


def get_answer(judge, text, rule):
    (reply,) = judge.engine.model.answer([Request(text, {"": rule.spec.question})])
    return reply.answers[""]


@pytest.fixture
def predict_flagged(learned_judge):
    """Return a function that applies the head of `is_flagged`, and also returns the sentences that it embedded."""
    model, question = learned_judge.engine.model, is_flagged.spec.question
    head = replace(model.select_member(question).head, base_weight=np.array(0.0))
    embedder = model.base_model.load_embedder()

    def predict_answer(text, base_answer, head=head):
        embedded_texts = []

        def embed_batch(texts):
            embedded_texts.extend(texts)
            return embed_states(embedder, texts)

        embeddings = embed_states(embedder, [text])
        (answer,) = predict_answers(head, [Request(text, {"": question})], embeddings, [base_answer], embed_batch)
        return answer, embedded_texts

    predict_answer.head = head
    return predict_answer


def test_denied_option_is_not_decided(base_judge, tmp_path):
    rule = choose_from(["A1", "B2"], by="Which queue takes this?", or_none="No queue.")
    templates = {"A1": "I want to cancel my {}.", "B2": "Where is my {}?", "none": "Thanks for the lovely {}."}
    nouns = ["order", "booking", "subscription", "purchase", "ticket", "delivery", "reservation", "parcel"]
    fixtures = [Fixture(template.format(noun), label) for label, template in templates.items() for noun in nouns]
    report = base_judge.learn(rule, fixtures, out=tmp_path / "model")

    with Judge(report.model) as judge:
        assert judge.given("I want to cancel my order.").choose(rule).run().value == "A1"
        assert not is_decided(judge.given("I do not want to cancel my order.").choose(rule).run())
        assert get_answer(judge, "I do not want to cancel my order.", rule).guard.name == "denied_option"
        assert judge.given("I do not want to cancel my order. Where is my parcel?").choose(rule).run().value == "B2"


def test_answer_names_head(learned_judge):
    answer = get_answer(learned_judge, FRUIT_SENTENCE, is_flagged)

    assert learned_judge.engine.model.select_member(is_flagged.spec.question).version().startswith(answer.answered_by)
    assert (answer.guard, answer.supporting_sentence) == (None, None)


def test_outlier_names_guard(learned_judge):
    answer = get_answer(learned_judge, "The senate voted on the budget. The debate took all night.", tier)

    assert (answer.guard.name, answer.supporting_sentence) == ("outlier", None)


def test_unlabelled_class_names_guard(base_judge, tmp_path):
    rule = choose_from({"north": None, "south": None, "weather": "The weather forecast."}, by="What is this about?")
    rows = [row for row in create_rows() if row[1] != "clothes"]
    report = base_judge.learn(rule, create_fixtures("desk", rows), out=tmp_path / "model")

    with Judge(report.model) as judge:
        assert get_answer(judge, "The forecast says heavy rain tomorrow.", rule).guard.name == "unlabelled_class"


@pytest.mark.parametrize("rule", [is_flagged, desk, tier], ids=["condition", "choice", "scale"])
def test_positive_answer_has_supporting_sentence(learned_judge, rule):
    sentence = get_answer(learned_judge, TWO_SENTENCE_TEXT, rule).supporting_sentence

    assert sentence.text == TWO_SENTENCE_TEXT[sentence.start : sentence.end]


def test_negative_answer_has_no_supporting_sentence(learned_judge):
    assert get_answer(learned_judge, "Hello. Please send me ten hammers.", is_flagged).supporting_sentence is None


def test_base_sentence_is_used_only_if_answers_agree(predict_flagged):
    base_sentence = SupportingSentence("Hello.", 0, 6)

    answer, embedded_texts = predict_flagged(TWO_SENTENCE_TEXT, NoulAnswer(0.9, supporting_sentence=base_sentence))
    assert (answer.supporting_sentence, embedded_texts) == (base_sentence, [])

    answer, _ = predict_flagged(TWO_SENTENCE_TEXT, NoulAnswer(0.1, supporting_sentence=base_sentence))
    assert answer.supporting_sentence == SupportingSentence(FRUIT_SENTENCE, 7, len(TWO_SENTENCE_TEXT))


def test_single_sentence_is_embedded_once(predict_flagged):
    answer, embedded_texts = predict_flagged(FRUIT_SENTENCE, NoulAnswer(0.1))

    assert (answer.probability > 0.5, embedded_texts) == (True, [])


def test_base_guard_is_retained_only_if_uncertain(predict_flagged):
    base_answer, head = NoulAnswer(0.6, guard=Guard("quantity", "Use a predicate.")), predict_flagged.head
    base_only_head = replace(head, weights=0 * head.weights, biases=0 * head.biases, base_weight=np.array(1.0))

    assert predict_flagged("Please send me ten apples.", base_answer)[0].guard is None
    assert predict_flagged("Please send me ten apples.", base_answer, base_only_head)[0].guard == base_answer.guard
