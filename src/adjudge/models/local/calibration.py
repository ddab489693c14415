"""Convert the raw logits of NLI models to answers with calibrated probabilities."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter

from adjudge.core.questions import (
    Answer,
    ChoiceAnswer,
    ChoiceQuestion,
    Guard,
    NoulAnswer,
    NoulQuestion,
    Passage,
    Question,
    ScoreAnswer,
    compute_choice_confidence,
    compute_score_confidence,
    find_most_probable_level,
)
from adjudge.models.local.hypotheses import Hypothesis, VerbalizedOption, verbalize_options

UNTRUSTED_CONFIDENCE = 0.45
"""The weight of an unreliable distribution when it is mixed with a uniform one.

It preserves the argmax, and limits the confidence to less than the thresholds of the default policy.
"""

# The breakpoint of the piecewise linear calibration. It is negative because many true hypotheses have a low logit.
_BREAKPOINT_LOGIT = -3.0
# The range of window lengths, in characters, over which `length_slope` applies.
_SHORT_WINDOW_LENGTH, _MAX_WINDOW_LENGTH = 150, 600
# The upper bound of the logit that is assumed for an option outside the top k.
_UNSCORED_LOGIT = -7.0


@dataclass(frozen=True, slots=True)
class HypothesisScore:
    """A hypothesis's raw logit for the entire premise. `passage` locates the top `window` of a long premise."""

    hypothesis: Hypothesis
    logit: float
    window: str = ""
    passage: Passage | None = None


@dataclass(frozen=True, slots=True)
class QuestionLogits:
    """The uncalibrated model outputs for one question.

    Attributes:
        question: The question.
        scores: One entry per hypothesis of a condition, option of a choice or level of a scale. An option that was
            not scored has `None`.
        similarities: The cosine similarity of the premise to each option's topic, or `None` if it has no topic.
        attribute_score: The score of the attribute that a scale measures, if its question names one.
    """

    question: Question
    scores: tuple[HypothesisScore | None, ...]
    similarities: tuple[float | None, ...] = ()
    attribute_score: HypothesisScore | None = None


@dataclass(frozen=True, slots=True)
class ConditionCalibrator:
    """Maps a raw logit to log-odds, with one slope below `_BREAKPOINT_LOGIT` and another above.

    A small model mistakes word overlap for entailment, and a long window has more of it. So the upper slope changes
    by `length_slope` times the log of the window's length relative to `_SHORT_WINDOW_LENGTH`.
    """

    lower_slope: float
    upper_slope: float
    bias: float
    length_slope: float = 0.0

    def compute_log_odds(self, score: HypothesisScore) -> float:
        relative_length = min(max(len(score.window), _SHORT_WINDOW_LENGTH), _MAX_WINDOW_LENGTH) / _SHORT_WINDOW_LENGTH
        upper_slope = self.upper_slope + self.length_slope * math.log(relative_length)
        return _apply_piecewise_slope(score.logit, self.lower_slope, upper_slope) + self.bias


@dataclass(frozen=True, slots=True)
class ChoiceCalibrator:
    """A softmax over the options and a residual class, which means that no option matches.

    The residual class has `none_logit` if the choice has a catch-all option, and otherwise `abstention_logit`.
    `entailment_bias` is added to the log-odds of entailment, which limit the confidence.
    """

    logit_weight: float
    similarity_weight: float
    none_logit: float
    abstention_logit: float
    option_count_weight: float
    entailment_bias: float = 0.0

    def compute_probabilities(
        self, logits: Sequence[float], similarities: Sequence[float], has_catch_all: bool
    ) -> list[float]:
        """Return the probability of each option, then that of the residual class."""
        features = zip(logits, similarities, strict=True)
        scores = [self.logit_weight * logit + self.similarity_weight * similarity for logit, similarity in features]
        # The maximum score increases with the option count by chance, so the catch-all's logit is offset.
        catch_all_logit = self.none_logit + self.option_count_weight * math.log(len(scores) or 1)
        return _compute_softmax([*scores, catch_all_logit if has_catch_all else self.abstention_logit])


@dataclass(frozen=True, slots=True)
class ScaleCalibrator:
    """A softmax over the levels and a residual class, whose probability is distributed uniformly over the levels.

    A premise at either extreme often entails the intermediate levels too, so a term linear in the level index is
    added. Its slope depends on the difference between the last and first logits, and on the attribute's logit.
    """

    lower_slope: float
    upper_slope: float
    abstention_logit: float
    contrast_weight: float
    attribute_weight: float
    entailment_bias: float = 0.0

    def compute_probabilities(self, logits: Sequence[float], attribute_logit: float | None) -> list[float]:
        """Return the probability of each level."""
        level_slope = self.contrast_weight * (logits[-1] - logits[0])
        level_slope += 0.0 if attribute_logit is None else self.attribute_weight * (attribute_logit - _BREAKPOINT_LOGIT)
        scores = [
            _apply_piecewise_slope(logit, self.lower_slope, self.upper_slope)
            + level_slope * (2 * level / max(1, len(logits) - 1) - 1)
            for level, logit in enumerate(logits)
        ]
        *probabilities, residual = _compute_softmax([*scores, self.abstention_logit])
        return [probability + residual / len(probabilities) for probability in probabilities]


@dataclass(frozen=True, slots=True)
class Calibration:
    """One calibrator per question type."""

    condition: ConditionCalibrator
    choice: ChoiceCalibrator
    scale: ScaleCalibrator


def calibrate_answer(logits: QuestionLogits, calibration: Calibration) -> tuple[Answer, HypothesisScore | None]:
    """Return the answer, and the score of the hypothesis that supports it, or `None` for a no or an absence."""
    if isinstance(logits.question, NoulQuestion):
        return _calibrate_condition(logits, calibration.condition)
    answer: ChoiceAnswer | ScoreAnswer
    if isinstance(logits.question, ChoiceQuestion):
        answer = _calibrate_choice(logits, logits.question, calibration)
    else:
        answer = _calibrate_scale(logits, calibration)
    score = logits.scores[find_top_index(answer)]
    return (replace(answer, passage=score.passage) if score and score.passage else answer), score


def lower_confidence(answer: Answer, guard: Guard) -> Answer:
    """Return `answer` with the same argmax, uncertain under the default policy, and attributed to `guard`."""
    answer = replace(answer, guard=guard, supporting_sentence=None)
    probabilities = list_probabilities(answer)
    if isinstance(answer, ScoreAnswer):
        level = ScoreAnswer.from_probabilities(_cap_confidence(probabilities, 0, compute_score_confidence))
        return replace(answer, score=level.score, probabilities=level.probabilities, confidence=level.confidence)
    probabilities = _smooth_probabilities(probabilities, UNTRUSTED_CONFIDENCE)
    if isinstance(answer, NoulAnswer):
        return replace(answer, probability=probabilities[0])
    probability_by_option = dict(zip(answer.probabilities, probabilities, strict=True))
    return replace(answer, probabilities=probability_by_option, confidence=compute_choice_confidence(probabilities))


def find_top_index(answer: Answer) -> int:
    return find_most_probable_level(list_probabilities(answer))


def is_positive_answer(question: Question, answer: Answer) -> bool:
    """Return whether the argmax is yes or a named option, as opposed to no, a catch-all option or a level."""
    if isinstance(question, ChoiceQuestion):
        return not verbalize_options(question)[find_top_index(answer)].is_catch_all
    return isinstance(answer, NoulAnswer) and answer.probability > 0.5


def list_probabilities(answer: Answer) -> list[float]:
    """Return P(yes) and P(no), or the probability of each option or level in the answer's order."""
    if isinstance(answer, NoulAnswer):
        return [answer.probability, 1 - answer.probability]
    return list(answer.probabilities.values() if isinstance(answer, ChoiceAnswer) else answer.probabilities)


def _calibrate_condition(
    logits: QuestionLogits, calibrator: ConditionCalibrator
) -> tuple[NoulAnswer, HypothesisScore | None]:
    """Evaluate `(sentence or any inclusion) and no exclusion`, as the maximum and minimum of log-odds."""
    inclusions, exclusions = [], []
    for index, score in enumerate(filter(None, logits.scores)):
        log_odds = calibrator.compute_log_odds(score) * (-1 if score.hypothesis.is_negated else 1)
        if index > 0 and log_odds <= 0:
            # Double the negative log-odds of a criterion, or each added criterion would raise the uncertain rate.
            log_odds *= 2
        if score.hypothesis.is_exclusion:
            exclusions.append((-log_odds, score))
        else:
            inclusions.append((log_odds, score))
    top_inclusion = max(inclusions, key=itemgetter(0))
    log_odds, deciding_score = min([top_inclusion, *exclusions], key=itemgetter(0))
    has_evidence = log_odds > 0 and not top_inclusion[1].hypothesis.is_negated
    return NoulAnswer(_compute_sigmoid(log_odds), deciding_score.passage), top_inclusion[1] if has_evidence else None


def _calibrate_choice(logits: QuestionLogits, question: ChoiceQuestion, calibration: Calibration) -> ChoiceAnswer:
    options = verbalize_options(question)
    probabilities = _compute_option_probabilities(logits, options, calibration.choice)
    scores = [score for score, option in zip(logits.scores, options, strict=True) if not option.is_catch_all]
    max_confidence = _compute_max_entailment(scores, calibration.condition, calibration.choice.entailment_bias)
    if options[find_most_probable_level(probabilities)].is_catch_all:
        max_confidence = 1 - max_confidence
    probabilities = _cap_confidence(probabilities, max_confidence, compute_choice_confidence)
    return ChoiceAnswer.from_probabilities(dict(zip(question.criteria, probabilities, strict=True)))


def _compute_option_probabilities(
    logits: QuestionLogits, options: Sequence[VerbalizedOption], calibrator: ChoiceCalibrator
) -> list[float]:
    similarities = {index: similarity for index, similarity in enumerate(logits.similarities) if similarity is not None}
    catch_all_indexes = [index for index, option in enumerate(options) if option.is_catch_all]
    min_logit = min([_UNSCORED_LOGIT, *(score.logit for score in logits.scores if score)])
    option_logits = [score.logit if (score := logits.scores[index]) else min_logit for index in similarities]
    *topic_probabilities, residual = calibrator.compute_probabilities(
        option_logits, list(similarities.values()), bool(catch_all_indexes)
    )
    probabilities = [0.0] * len(options)
    for index, probability in zip(similarities, topic_probabilities, strict=True):
        probabilities[index] = probability
    # Without a catch-all option the residual probability is distributed uniformly, which lowers the confidence.
    for index in (residual_indexes := catch_all_indexes or range(len(options))):
        probabilities[index] += residual / len(residual_indexes)
    return probabilities


def _calibrate_scale(logits: QuestionLogits, calibration: Calibration) -> ScoreAnswer:
    level_logits = [score.logit for score in logits.scores if score]
    attribute_logit = logits.attribute_score.logit if logits.attribute_score else None
    probabilities = calibration.scale.compute_probabilities(level_logits, attribute_logit)
    max_confidence = _compute_max_entailment(
        [*logits.scores, logits.attribute_score], calibration.condition, calibration.scale.entailment_bias
    )
    return ScoreAnswer.from_probabilities(_cap_confidence(probabilities, max_confidence, compute_score_confidence))


def _compute_max_entailment(
    scores: Sequence[HypothesisScore | None], calibrator: ConditionCalibrator, bias: float
) -> float:
    """Return the highest calibrated probability that one of the hypotheses is entailed."""
    return max((_compute_sigmoid(calibrator.compute_log_odds(score) + bias) for score in scores if score), default=0.0)


def _cap_confidence(
    probabilities: Sequence[float], max_confidence: float, compute_confidence: Callable[[Sequence[float]], float]
) -> list[float]:
    """Limit the confidence to `max_confidence`, because the argmax of a softmax is not necessarily entailed."""
    max_confidence = max(max_confidence, UNTRUSTED_CONFIDENCE)
    return _smooth_probabilities(probabilities, max_confidence / max(max_confidence, compute_confidence(probabilities)))


def _smooth_probabilities(probabilities: Sequence[float], weight: float) -> list[float]:
    """Mix `probabilities`, at `weight`, with the uniform distribution."""
    return [min(1.0, weight * probability + (1 - weight) / len(probabilities)) for probability in probabilities]


def _apply_piecewise_slope(logit: float, lower_slope: float, upper_slope: float) -> float:
    return (logit - _BREAKPOINT_LOGIT) * (lower_slope if logit < _BREAKPOINT_LOGIT else upper_slope)


def _compute_softmax(logits: Sequence[float]) -> list[float]:
    max_logit = max(logits)
    weights = [math.exp(logit - max_logit) for logit in logits]
    total = sum(weights)
    return [weight / total for weight in weights]


def _compute_sigmoid(log_odds: float) -> float:
    return (1 + math.tanh(log_odds / 2)) / 2
