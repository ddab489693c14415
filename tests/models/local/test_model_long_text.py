import random
from itertools import pairwise

import pytest
from frozendict import frozendict

from adjudge.core.errors import ModelError
from adjudge.core.questions import ChoiceQuestion, NoulQuestion, SupportingSentence
from adjudge.models.base import Reply, Request
from adjudge.models.local.artifacts import SMALL_REPOSITORY
from adjudge.models.local.inference import NliModel
from adjudge.models.local.text import pool_logits, split_windows

REFUND_SENTENCE = "The customer asks for a refund."
REFUND_TEXT = "Please refund my last payment."


def generate_neutral_text(sentence_count):
    choose_item = random.Random(0).choice
    actors = ["Our team", "My colleague", "The office manager", "A visitor", "The intern"]
    verbs = ["reviewed", "printed", "discussed", "filed", "updated"]
    objects = ["the roadmap", "the seating plan", "the style guide", "the holiday calendar", "the meeting notes"]
    times = ["on Monday", "after lunch", "last spring", "before the workshop"]
    return " ".join(" ".join(map(choose_item, (actors, verbs, objects, times))) + "." for _ in range(sentence_count))


@pytest.fixture(scope="module")
def nli_model():
    return NliModel(SMALL_REPOSITORY, "int8", "cpu")


def test_last_sentence_decides_and_sets_passage(answer_question):
    answer = answer_question(f"{generate_neutral_text(200)} {REFUND_TEXT}", NoulQuestion(REFUND_SENTENCE))

    assert answer.probability >= 0.9
    assert answer.passage.text.endswith(REFUND_TEXT)
    assert answer.passage.number == answer.passage.total > 10


def test_middle_sentence_decides_and_has_offsets(answer_question):
    text = f"{generate_neutral_text(45)}\r\n\r\n{REFUND_TEXT} {generate_neutral_text(60)}"

    answer = answer_question(text, NoulQuestion(REFUND_SENTENCE))

    assert answer.probability >= 0.9
    assert REFUND_TEXT in answer.passage.text
    start = text.index(REFUND_TEXT)
    assert answer.supporting_sentence == SupportingSentence(REFUND_TEXT, start, start + len(REFUND_TEXT))


@pytest.mark.parametrize("excess_token_count", [0, 1])
def test_windows_start_above_max_premise_tokens(answer_question, nli_model, excess_token_count):
    prefix = generate_neutral_text(45)
    speaker_label_token_count = 4
    padding_count = (
        nli_model.get_max_premise_tokens(REFUND_SENTENCE)
        - speaker_label_token_count
        - nli_model.count_tokens(f"{prefix} {REFUND_TEXT}")
        + excess_token_count
    )

    answer = answer_question(f"{prefix} {'so ' * padding_count}{REFUND_TEXT}", NoulQuestion(REFUND_SENTENCE))

    assert answer.probability > 0.8
    assert (answer.passage is not None) == bool(excess_token_count)


def test_length_does_not_increase_probability(predict_probability):
    assert predict_probability(generate_neutral_text(200), REFUND_SENTENCE) <= min(
        0.1, predict_probability(generate_neutral_text(5), REFUND_SENTENCE) + 0.03
    )


def test_one_sentence_refutes_absence(predict_probability):
    sentence = "The customer does not ask for a refund."

    assert predict_probability(generate_neutral_text(70), sentence) >= 0.9
    assert predict_probability(f"{generate_neutral_text(70)} {REFUND_TEXT}", sentence) <= 0.1


def test_one_window_refutes_universal_hypothesis(predict_probability):
    positive_text = "The staff were lovely and the room was wonderful. " * 60
    sentence = "Everything in this review is positive."

    assert predict_probability(positive_text, sentence) > 0.3
    assert predict_probability(positive_text + "The food was disgusting and I hated it. " * 12, sentence) <= 0.1


def test_universal_hypothesis_is_not_confirmed_on_long_text(answer_question):
    text = "I loved everything about this wonderful hotel. " * 60 + "The food was disgusting and I hated it. " * 12

    answer = answer_question(text, NoulQuestion("Everything in this review is positive."))

    assert answer.guard.name == "universal"
    assert 0.1 < answer.probability < 0.9


def test_first_person_is_the_customer(predict_probability):
    assert predict_probability("I cannot sign in.", "The customer cannot sign in.") > 0.8


def test_ticket_in_hypothesis_refers_to_premise(predict_probability):
    text = "I was charged twice for the March invoice."

    assert predict_probability(text, "The ticket describes a duplicate charge.") >= 0.9


def test_choice_scores_last_window(answer_question):
    question = ChoiceQuestion("Which team?", frozendict(billing=None, shipping=None))

    answer = answer_question(
        f"{generate_neutral_text(70)} My parcel has not been delivered and the courier lost it.", question
    )

    assert answer.choice == "shipping"
    assert answer.passage.number == answer.passage.total


def test_oversized_hypothesis_fails_only_its_request(fast_model):
    requests = [
        Request(REFUND_TEXT, {"q": NoulQuestion(sentence)}) for sentence in (generate_neutral_text(70), REFUND_SENTENCE)
    ]

    error, reply = fast_model.answer(requests)

    assert isinstance(error, ModelError)
    assert "too few of the embedded model's input tokens" in str(error)
    assert isinstance(reply, Reply)


@pytest.mark.parametrize("separator", [". ", " ", "", "。", "\n"])
def test_windows_overlap_and_cover_text(nli_model, separator):
    words = [f"w{index}x" for index in range(1500)]

    windows = split_windows(separator.join(words), nli_model.count_tokens, 192)

    assert max(map(nli_model.count_tokens, windows)) <= 192
    word_sets = [{word for word in words if word in window} for window in windows]
    assert set().union(*word_sets) == set(words)
    assert all(previous_words & next_words for previous_words, next_words in pairwise(word_sets))


@pytest.mark.timeout(30)
def test_segments_without_tokens_take_linear_time():
    text = "First." + "\n " * 300_000 + "Last."

    assert split_windows(text, lambda segment: len(segment.split()), 192) == [text]


def test_pooling_penalises_only_low_logits():
    assert pool_logits(0.0, -8.0, 1000) < -4
    assert pool_logits(7.0, -8.0, 1000) > 6.9
