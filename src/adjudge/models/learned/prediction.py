"""Convert a head's probabilities to answers, each with its guard or its supporting sentence."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from adjudge.core.policy import UNCERTAIN, ConfidencePolicy, NoulPolicy
from adjudge.core.questions import Answer, NoulAnswer, ScoreAnswer, SupportingSentence
from adjudge.core.serialization import State
from adjudge.models.base import Request
from adjudge.models.learned.head import ClassifierHead, TextEmbeddings, build_answer, get_probabilities
from adjudge.models.local.calibration import find_top_index, is_positive_answer
from adjudge.models.local.sentences import find_sentences

type EmbedFunction = Callable[[Sequence[State]], TextEmbeddings]


def predict_answers(
    head: ClassifierHead,
    requests: Sequence[Request],
    embeddings: TextEmbeddings,
    base_answers: Sequence[Answer],
    embed_batch: EmbedFunction,
) -> list[Answer]:
    """Answer requests that each contain only the question of `head`.

    Args:
        head: The classifier.
        requests: At least one request.
        embeddings: One row per request.
        base_answers: The base model's answer to each request, or none if `head` does not use them.
        embed_batch: Embeds the candidates for a supporting sentence.

    Returns:
        One answer per request.
    """
    base_probabilities = np.array(list(map(get_probabilities, base_answers))) if base_answers else None
    probabilities, guards = head.predict_probabilities(embeddings, base_probabilities)
    answers, candidates_by_index = [], {}
    for index, (request, guard) in enumerate(zip(requests, guards, strict=True)):
        [question] = request.questions.values()
        base_answer = base_answers[index] if base_answers else None
        answer = build_answer(question, probabilities[index].tolist(), base_answer.passage if base_answer else None)
        if not guard and base_answer and base_answer.guard and _is_uncertain(answer):
            guard = base_answer.guard
        if guard:
            answer = replace(answer, guard=guard)
        elif isinstance(answer, ScoreAnswer) or is_positive_answer(question, answer):
            if (
                base_answer
                and base_answer.supporting_sentence
                and find_top_index(base_answer) == find_top_index(answer)
            ):
                answer = replace(answer, supporting_sentence=base_answer.supporting_sentence)
            elif len(sentences := find_sentences(request.state)) > 1:
                candidates_by_index[index] = sentences
        answers.append(answer)
    if candidates_by_index:
        class_indexes = probabilities[list(candidates_by_index)].argmax(axis=1).tolist()
        sentences = _select_sentences(head, list(candidates_by_index.values()), class_indexes, embed_batch)
        for index, sentence in zip(candidates_by_index, sentences, strict=True):
            answers[index] = replace(answers[index], supporting_sentence=sentence)
    return answers


def _select_sentences(
    head: ClassifierHead,
    candidate_lists: Sequence[Sequence[SupportingSentence]],
    class_indexes: Sequence[int],
    embed_batch: EmbedFunction,
) -> list[SupportingSentence]:
    """Return the sentence of each list to which `head` gives that list's class the highest probability."""
    embeddings = embed_batch([sentence.text for candidates in candidate_lists for sentence in candidates])
    sentences, start = [], 0
    for candidates, class_index in zip(candidate_lists, class_indexes, strict=True):
        end = start + len(candidates)
        sentences.append(candidates[head.find_most_probable_row(embeddings[start:end], class_index)])
        start = end
    return sentences


def _is_uncertain(answer: Answer) -> bool:
    """Return whether the default policy leaves `answer` uncertain."""
    if isinstance(answer, NoulAnswer):
        return NoulPolicy().classify_probability(answer.probability) is UNCERTAIN
    return answer.confidence < ConfidencePolicy().min_confidence
