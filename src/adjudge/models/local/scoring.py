"""Answer one question about one state: select premise-hypothesis pairs for each stage, and pool their logits.

A scorer's methods are generators. Each yields the inputs that it needs scored and receives their outputs, so that
`score_requests` can batch the inputs of many questions.
"""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from adjudge.core.errors import ModelError
from adjudge.core.questions import (
    Answer,
    ChoiceAnswer,
    ChoiceQuestion,
    Guard,
    NoulQuestion,
    Passage,
    Question,
    ScoreQuestion,
    SupportingSentence,
)
from adjudge.core.serialization import State
from adjudge.models.local.artifacts import MULTILINGUAL_REPOSITORY, ModelSource
from adjudge.models.local.calibration import (
    UNTRUSTED_CONFIDENCE,
    HypothesisScore,
    QuestionLogits,
    calibrate_answer,
    find_top_index,
    lower_confidence,
)
from adjudge.models.local.english import lowercase_initial
from adjudge.models.local.filters import DENIAL_FILTER, NEGATION_PATTERN
from adjudge.models.local.guards import find_capability_guard
from adjudge.models.local.hypotheses import (
    MAX_EXHAUSTIVE_OPTIONS,
    TOP_K_OPTIONS,
    Hypothesis,
    get_attribute_hypothesis,
    verbalize_options,
)
from adjudge.models.local.inference import Embedder, ModelPool, NliModel, NliPair
from adjudge.models.local.language import Languages, detect_languages
from adjudge.models.local.sentences import find_sentences
from adjudge.models.local.stages import StageRouter
from adjudge.models.local.text import MAX_WINDOW_TOKENS, add_speaker_label, pool_logits, render_state, split_windows

_MIN_WINDOW_TOKENS = 64
# The token counts of separate segments can sum to slightly less than that of their concatenation.
_MARGIN_TOKENS = 16
_MAX_SPEAKER_LABEL_TOKENS = 4
# The logit of a pair that the first stage rejects, on the scale of the second stage.
_SCREENED_LOGIT = -8.0
# A window with this logit is entailed, so the remaining windows are not rescored.
_CONCLUSIVE_LOGIT = 3.0
# The models seldom entail a negative hypothesis, so a logit above this already indicates a denial.
_DENIAL_LOGIT = -2.0
_RESCORED_SENTENCE_COUNT = 2
_SENTENCE_PREFIX_LENGTH = 20
# The model entails such a hypothesis if most sentences of a window do.
_UNIVERSAL_GUARD = Guard(
    "universal",
    "The model cannot confirm a statement about all of a long text. Ask whether it contains a counterexample.",
)


@dataclass(frozen=True, slots=True)
class InferenceJob:
    """Inputs for one model. The reply's usage includes their tokens if `should_count_tokens`."""

    model: NliModel | Embedder
    inputs: Sequence[NliPair] | Sequence[str]
    should_count_tokens: bool = False


type Steps[T] = Generator[InferenceJob, list[Any], T]


class Premise:
    """A state's text, with the sentences, languages, stages and windows that its questions share."""

    def __init__(self, state: State, router: StageRouter, models: ModelPool) -> None:
        self.text, self.sentences = render_state(state), find_sentences(state)
        self.languages = Languages()
        if router.fallback != router.english:
            count_tokens = models.load_nli_model(router.english.first_model).count_tokens
            self.languages = detect_languages([sentence.text for sentence in self.sentences], count_tokens)
        stages = router.select_stages(self.languages.non_english_codes)
        self.is_language_supported, self.stages = stages is not None, stages or router.english
        self._models = models
        self._windows_by_size: dict[int, list[str]] = {}

    def get_windows(self, hypothesis: str) -> list[str]:
        """Return the text, split into windows if it exceeds the sequence length together with `hypothesis`."""
        max_premise_tokens = self.get_max_premise_tokens(hypothesis)
        if self._token_count <= max_premise_tokens:
            return [self.text]
        if max_premise_tokens < _MIN_WINDOW_TOKENS + _MARGIN_TOKENS:
            raise ModelError(
                f'The sentence that begins "{hypothesis[:40]}" has {self.count_tokens(hypothesis)} tokens, which '
                "leaves too few of the embedded model's input tokens for the subject. Shorten it, or split it into "
                "several rules."
            )
        window_size = min(MAX_WINDOW_TOKENS, max_premise_tokens - _MARGIN_TOKENS)
        if window_size not in self._windows_by_size:
            self._windows_by_size[window_size] = split_windows(self.text, self.count_tokens, window_size)
        return self._windows_by_size[window_size]

    def get_window_sentences(self, window: str) -> dict[SupportingSentence, str]:
        """Return the sentences in `window` with their premises or, if none is complete, the first that overlaps it."""
        items = self._rendered_sentences.items()
        if complete_sentences := {sentence: text for sentence, text in items if text in window}:
            return complete_sentences
        return next(({sentence: window} for sentence, text in items if window[:_SENTENCE_PREFIX_LENGTH] in text), {})

    def count_tokens(self, text: str) -> int:
        return max(model.count_tokens(text) for model in self._window_models)

    def get_max_premise_tokens(self, hypothesis: str) -> int:
        label_tokens = _MAX_SPEAKER_LABEL_TOKENS if self.stages.should_label_speaker else 0
        return min(model.get_max_premise_tokens(hypothesis) for model in self._window_models) - label_tokens

    @cached_property
    def _window_models(self) -> list[NliModel]:
        """One model for each vocabulary of the stages. A window must be within the limit of each."""
        sources = [self.stages.first_model]
        if self.stages.first_model == MULTILINGUAL_REPOSITORY and self.stages.second_model:
            sources.append(self.stages.second_model)
        return list(map(self._models.load_nli_model, sources))

    @cached_property
    def _rendered_sentences(self) -> dict[SupportingSentence, str]:
        return {sentence: render_state(sentence.text) for sentence in self.sentences}

    @cached_property
    def _token_count(self) -> int:
        return self.count_tokens(self.text)


class QuestionScorer:
    """Scores the `hypotheses` of one question against one premise."""

    def __init__(
        self, premise: Premise, question: Question, hypotheses: Sequence[Hypothesis | None], models: ModelPool
    ) -> None:
        self._premise, self._question, self._hypotheses, self._models = premise, question, hypotheses, models
        self.stages = premise.stages
        self._unscreenable_texts: set[str] = set()
        self._first_logits: dict[NliPair, float] = {}
        self._second_logits: dict[NliPair, float] = {}

    def compute_answer(self) -> Steps[Answer]:
        answer, evidence = calibrate_answer((yield from self.compute_logits()), self.stages.calibration)
        model = self.stages.second_model if self._second_logits else None
        answer = replace(answer, answered_by=Path((model or self.stages.first_model).name).name)
        if guard := self.find_guard(evidence):
            return lower_confidence(answer, guard)
        if evidence is None:
            return answer
        if len(self._premise.sentences) > 1 and (logits := (yield from self._score_sentences(evidence))):
            answer = replace(answer, supporting_sentence=max(logits, key=logits.__getitem__))
        if (yield from self._is_option_denied(answer, evidence)):
            return lower_confidence(answer, DENIAL_FILTER.guard)
        return answer

    def compute_logits(self) -> Steps[QuestionLogits]:
        question, hypotheses = self._question, self._hypotheses
        similarities: tuple[float | None, ...] = ()
        if isinstance(question, ChoiceQuestion):
            similarities = yield from self._compute_similarities(question)
            hypotheses = _select_similar_options(hypotheses, similarities)
        *scores, attribute_score = yield from self._score_hypotheses([*hypotheses, get_attribute_hypothesis(question)])
        if isinstance(question, ChoiceQuestion):
            scores = yield from self._apply_fallback_hypotheses(question, scores)
        return QuestionLogits(question, tuple(scores), similarities, attribute_score)

    def find_guard(self, evidence: HypothesisScore | None = None) -> Guard | None:
        """Return the known limit of the model that makes this answer unreliable, if there is one."""
        if guard := find_capability_guard(self._premise.text, self._question):
            return guard
        if evidence and evidence.hypothesis.is_universal and evidence.passage:
            return _UNIVERSAL_GUARD
        languages = self._premise.languages
        # One English sentence can entail a hypothesis, whatever the other sentences mean.
        has_english_evidence = (
            languages.has_english
            and evidence is not None
            and evidence.logit > 0
            and not (evidence.hypothesis.is_universal or isinstance(self._question, ScoreQuestion))
        )
        if self._premise.is_language_supported or has_english_evidence:
            return None
        codes = ", ".join(sorted(languages.non_english_codes))
        return Guard(
            "language", f"The text is in an unsupported language ({codes}). Run `adjudge download --multilingual`."
        )

    def _is_option_denied(self, answer: Answer, evidence: HypothesisScore) -> Steps[bool]:
        """Return whether the evidence for a confident option is a negated sentence that declines the option."""
        if not isinstance(self._question, ChoiceQuestion) or not isinstance(answer, ChoiceAnswer):
            return False
        text = answer.supporting_sentence.text if answer.supporting_sentence else evidence.window
        topic = verbalize_options(self._question)[find_top_index(answer)].topic
        if not topic or answer.confidence <= UNTRUSTED_CONFIDENCE or not NEGATION_PATTERN.search(text):
            return False
        hypothesis = f"The writer does not need help with {lowercase_initial(topic).rstrip('.')}."
        if self._premise.count_tokens(text) > self._premise.get_max_premise_tokens(hypothesis):
            return False
        pair = render_state(text), hypothesis
        yield from self._run_first_stage([pair], False)
        yield from self._run_second_stage([pair])
        return self._get_logit(pair) > _DENIAL_LOGIT

    def _compute_similarities(self, question: ChoiceQuestion) -> Steps[tuple[float | None, ...]]:
        """Return each option's highest cosine similarity to a window, or `None` for an option without a topic."""
        embedder = self._models.load_embedder(self.stages.embedder)
        vectors = np.array((yield InferenceJob(embedder, list(dict.fromkeys(self._premise.get_windows(""))))))
        topics = [option.topic for option in verbalize_options(question)]
        topic_vectors = embedder.embed_topics([topic for topic in topics if topic])
        return tuple(float((vectors @ topic_vectors[topic]).max()) if topic else None for topic in topics)

    def _score_hypotheses(self, hypotheses: Sequence[Hypothesis | None]) -> Steps[list[HypothesisScore | None]]:
        self._unscreenable_texts |= {item.text for item in hypotheses if item and not item.is_screenable}
        pairs_by_hypothesis = {
            hypothesis: [
                (window, hypothesis.text) for window in dict.fromkeys(self._premise.get_windows(hypothesis.text))
            ]
            for hypothesis in filter(None, hypotheses)
        }
        yield from self._run_first_stage([pair for pairs in pairs_by_hypothesis.values() for pair in pairs], True)
        ranked_pairs = {
            hypothesis: sorted(pairs, key=self._first_logits.__getitem__, reverse=not hypothesis.is_universal)
            for hypothesis, pairs in pairs_by_hypothesis.items()
        }
        yield from self._run_second_stage([pairs[0] for pairs in ranked_pairs.values()])
        if isinstance(self._question, NoulQuestion):
            # The opposite answer requires every window, not only the one that the first stage ranked highest.
            yield from self._run_second_stage([
                pair
                for hypothesis, pairs in ranked_pairs.items()
                if _get_sign(hypothesis) * self._get_logit(pairs[0]) < _CONCLUSIVE_LOGIT
                for pair in pairs[1:]
            ])  # fmt: skip
        scores: list[HypothesisScore | None] = []
        for hypothesis in hypotheses:
            scores.append((yield from self._pool_windows(hypothesis, ranked_pairs[hypothesis])) if hypothesis else None)
        return scores

    def _pool_windows(self, hypothesis: Hypothesis, ranked_pairs: Sequence[NliPair]) -> Steps[HypothesisScore]:
        windows = self._premise.get_windows(hypothesis.text)
        if len(windows) == 1:
            return HypothesisScore(hypothesis, self._get_logit(ranked_pairs[0]), windows[0])
        sign = _get_sign(hypothesis)
        logits = {pair[0]: sign * self._get_logit(pair) for pair in ranked_pairs if self._has_final_logit(pair)}
        window = max(logits, key=logits.__getitem__)
        score = HypothesisScore(
            hypothesis, logits[window], window, Passage(window, windows.index(window) + 1, len(windows))
        )
        max_logit = score.logit
        if isinstance(self._question, NoulQuestion) and not hypothesis.is_universal and max_logit > 0:
            # The other sentences of a window can lower the logit of the one that entails the hypothesis.
            max_logit = max([max_logit, *(yield from self._score_sentences(score)).values()])
        min_logit = min(logits.values()) if len(logits) == len(ranked_pairs) else _SCREENED_LOGIT
        return replace(score, logit=sign * pool_logits(max_logit, min_logit, len(ranked_pairs)))

    def _apply_fallback_hypotheses(
        self, question: ChoiceQuestion, scores: list[HypothesisScore | None]
    ) -> Steps[list[HypothesisScore | None]]:
        """Also score the options without their names, if the premise is a single window and entails no option."""
        if any(score and (score.passage or score.logit > 0) for score in scores):
            return scores
        fallbacks = [
            Hypothesis(option.fallback_hypothesis) if score and option.fallback_hypothesis else None
            for score, option in zip(scores, verbalize_options(question), strict=True)
        ]
        return [
            fallback if score and fallback and fallback.logit > score.logit else score
            for score, fallback in zip(scores, (yield from self._score_hypotheses(fallbacks)), strict=True)
        ]

    def _score_sentences(self, score: HypothesisScore) -> Steps[Mapping[SupportingSentence, float]]:
        """Return the logits of the sentences of `score.window` that most support its hypothesis."""
        sentences = self._premise.get_window_sentences(score.window)
        pairs = {sentence: (text, score.hypothesis.text) for sentence, text in sentences.items()}
        yield from self._run_first_stage(list(pairs.values()), False)
        top_sentences = sorted(pairs, key=lambda sentence: -self._first_logits[pairs[sentence]])[
            :_RESCORED_SENTENCE_COUNT
        ]
        yield from self._run_second_stage([pairs[sentence] for sentence in top_sentences])
        return {sentence: self._get_logit(pairs[sentence]) for sentence in top_sentences}

    def _run_first_stage(self, pairs: Sequence[NliPair], should_count_tokens: bool) -> Steps[None]:
        yield from self._run_model(self.stages.first_model, self._first_logits, pairs, should_count_tokens)

    def _run_second_stage(self, pairs: Sequence[NliPair]) -> Steps[None]:
        if self.stages.second_model:
            unscreened_pairs = [pair for pair in pairs if not self._is_screened(pair)]
            yield from self._run_model(self.stages.second_model, self._second_logits, unscreened_pairs, False)

    def _run_model(
        self, source: ModelSource, logits: dict[NliPair, float], pairs: Sequence[NliPair], should_count_tokens: bool
    ) -> Steps[None]:
        if new_pairs := [pair for pair in dict.fromkeys(pairs) if pair not in logits]:
            inputs = (
                [(add_speaker_label(*pair), pair[1]) for pair in new_pairs]
                if self.stages.should_label_speaker
                else new_pairs
            )
            outputs = yield InferenceJob(self._models.load_nli_model(source), inputs, should_count_tokens)
            logits.update(zip(new_pairs, (output.logit for output in outputs), strict=True))

    def _is_screened(self, pair: NliPair) -> bool:
        return self._first_logits[pair] < self.stages.screening_logit and pair[1] not in self._unscreenable_texts

    def _has_final_logit(self, pair: NliPair) -> bool:
        return not self.stages.second_model or pair in self._second_logits or self._is_screened(pair)

    def _get_logit(self, pair: NliPair) -> float:
        if not self.stages.second_model:
            return self._first_logits[pair]
        if self._is_screened(pair):
            return _SCREENED_LOGIT
        weight = self.stages.first_weight
        return weight * self._first_logits[pair] + (1 - weight) * self._second_logits[pair]


def _get_sign(hypothesis: Hypothesis) -> int:
    """Return -1 for a universal hypothesis, which a single window refutes, so that its negated logits are pooled."""
    return -1 if hypothesis.is_universal else 1


def _select_similar_options(
    hypotheses: Sequence[Hypothesis | None], similarities: Sequence[float | None]
) -> Sequence[Hypothesis | None]:
    """Replace with `None` the hypothesis of each option outside the top k by similarity."""
    if len(hypotheses) <= MAX_EXHAUSTIVE_OPTIONS:
        return hypotheses
    similarity_by_index = {index: value for index, value in enumerate(similarities) if value is not None}
    top_indexes = sorted(similarity_by_index, key=similarity_by_index.__getitem__, reverse=True)[:TOP_K_OPTIONS]
    return [hypothesis if index in top_indexes else None for index, hypothesis in enumerate(hypotheses)]
