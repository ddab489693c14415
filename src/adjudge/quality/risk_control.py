"""Learn-then-Test: selects thresholds that meet a goal, while bounding the probability of a false certificate.

1. `build_policy_sequences` lists the candidate policies, in sequences that start from the most conservative. They
   depend on the goal and the rule, never on the data. The significance level, alpha, is divided among a few starting
   points by weights that sum to 1. If every candidate had a weight, no test would pass on a small sample.
2. `sweep_thresholds` counts the rule evaluator's verdicts for the sample under every candidate.
3. `select_best_candidate` applies an exact binomial test to each candidate. One that passes transfers its alpha to
   the next; one that fails discards it. This is Wiens's fallback procedure. It controls the family-wise error rate.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy.special import bdtr, betaincinv

from adjudge.core.evidence import Evidence
from adjudge.core.policy import Goal, NoulPolicy, Policy
from adjudge.core.questions import Answer, CompoundSpec, NoulAnswer, Question, QuestionSpec, RuleSpec
from adjudge.rules.evaluation import build_evidence_evaluator, evaluate_spec, to_verdict
from adjudge.rules.labels import Label, is_condition

_LOG_ODDS_GRID = [index / 10 for index in range(90, 50, -5)] + [index / 10 for index in range(50, -1, -1)]
_CONFIDENCE_THRESHOLDS = [0.9999, 0.999, 0.998, 0.995, *(index / 100 for index in range(99, -1, -1))]
_GROWTH_FACTORS = [1.1**index for index in range(1, 37)]

# Weights by the centre, then the half-width, of the uncertain band, in log-odds. Wide bands suit an overconfident
# model, narrow bands an underconfident one, and off-centre bands one that is biased towards yes or no.
_BAND_ALPHA_WEIGHTS = {0.0: {7.0: 0.05, 4.5: 0.2, 3.1: 0.3, 1.8: 0.28, 0.8: 0.03}, 1.3: {3.0: 0.07}, -1.3: {3.0: 0.07}}
_CONFIDENCE_ALPHA_WEIGHTS = {0.99: 0.15, 0.95: 0.2, 0.9: 0.25, 0.75: 0.25, 0.5: 0.15}
# Weights by the offset in log-odds from `min_precision`.
_PRECISION_ALPHA_WEIGHTS = {2.5: 0.15, 1.0: 0.25, -0.4: 0.45, -1.5: 0.15}
_MIXED_GOAL_ALPHA_WEIGHTS = dict.fromkeys((-9.0, -4.0, -3.0, -2.0, -1.0, 0.0, 1.0, 2.0), 1 / 8)


class PolicySequence(NamedTuple):
    """Candidate policies in testing order, and the fraction of alpha that each one adds."""

    policies: tuple[Policy, ...]
    alpha_weights: tuple[float, ...]


class CalibrationExample(NamedTuple):
    """One distinct row's evidence for one rule, and the number of its occurrences with each label."""

    evidence: Evidence
    label_counts: Mapping[Label, int]


class VerdictCounts(NamedTuple):
    """Integer arrays of shape `(2, policy_count)`.

    In row 0, duplicate examples count once, and as an error unless all their labels agree. In row 1, every duplicate
    counts separately.
    """

    decided_count: Any
    error_count: Any
    predicted_positive_count: Any
    false_positive_count: Any
    actual_positive_count: Any


class ValidCandidate(NamedTuple):
    """A policy that passed its test. Each of its `counts` is an integer, over the distinct rows."""

    policy: Policy
    counts: VerdictCounts


@dataclass(frozen=True)
class _BinomialTest:
    error_count: Any
    trial_count: Any
    max_error_rate: float

    @cached_property
    def upper_error_rate(self) -> Any:
        """The 75th percentile of the error rate's posterior under the Jeffreys prior, elementwise."""
        return betaincinv(self.error_count + 0.5, self.trial_count - self.error_count + 0.5, 0.75)

    def extrapolate_counts(self, growth_factor: float) -> _BinomialTest:
        added_count = np.floor(self.trial_count * (growth_factor - 1)).astype(np.int64)
        error_count = self.error_count + np.rint(added_count * self.upper_error_rate).astype(np.int64)
        return _BinomialTest(error_count, self.trial_count + added_count, self.max_error_rate)


def build_policy_sequences(spec: RuleSpec, goal: Goal) -> Sequence[PolicySequence]:
    """Return the candidate policies for a rule and a goal."""
    if is_condition(spec):
        return _build_condition_sequences(goal, _has_negation(spec))
    policies = [Policy.of(choice_confidence=value, score_confidence=value) for value in _CONFIDENCE_THRESHOLDS]
    return [_build_sequence(policies, _CONFIDENCE_THRESHOLDS, _CONFIDENCE_ALPHA_WEIGHTS)]


@lru_cache(maxsize=16)
def _build_condition_sequences(goal: Goal, has_negation: bool) -> Sequence[PolicySequence]:
    sequences = [_build_band_sequence(*item) for item in _BAND_ALPHA_WEIGHTS.items()] if goal.max_error else []
    if not (goal.min_precision or goal.min_recall):
        return sequences
    # A negated part makes the rule true through `no_below`, so it needs the mirrored sequence too.
    mirror_flags = [False, True] if has_negation else [False]
    sequences += [
        _scale_weights(_build_one_sided_sequence(goal, is_mirrored), 1 / len(mirror_flags))
        for is_mirrored in mirror_flags
    ]
    # The band sequences and the one-sided sequences each get half of alpha.
    return [_scale_weights(sequence, 0.5) for sequence in sequences] if goal.max_error else sequences


def _build_band_sequence(centre: float, start_weights: Mapping[float, float]) -> PolicySequence:
    """Build a sequence whose uncertain band narrows to zero width around `centre`."""
    bands = [(_to_probability(centre + offset), _to_probability(centre - offset)) for offset in _LOG_ODDS_GRID]
    return _build_sequence([Policy(NoulPolicy(*band)) for band in bands], _LOG_ODDS_GRID, start_weights)


def _build_one_sided_sequence(goal: Goal, is_mirrored: bool) -> PolicySequence:
    """Build a sequence that moves only the threshold for a true verdict. The goal does not bound false verdicts."""
    grid = sorted({*_LOG_ODDS_GRID, *(-log_odds for log_odds in _LOG_ODDS_GRID)}, reverse=goal.min_recall is None)
    bands = [(yes_above, min(yes_above, NoulPolicy().no_below)) for yes_above in map(_to_probability, grid)]
    if is_mirrored:
        bands = [(round(1 - no_below, 4), round(1 - yes_above, 4)) for yes_above, no_below in bands]
    return _build_sequence([Policy(NoulPolicy(*band)) for band in bands], grid, _get_one_sided_weights(goal))


def _get_one_sided_weights(goal: Goal) -> Mapping[float, float]:
    if goal.min_precision and not goal.min_recall:
        target_log_odds = math.log(goal.min_precision / (1 - goal.min_precision))
        return {target_log_odds + offset: weight for offset, weight in _PRECISION_ALPHA_WEIGHTS.items()}
    # Recall decreases monotonically with the threshold, so a goal of recall alone needs one starting point.
    return _MIXED_GOAL_ALPHA_WEIGHTS if goal.min_precision or goal.max_error else {-_LOG_ODDS_GRID[0]: 1.0}


def _build_sequence(
    policies: Sequence[Policy], grid: Sequence[float], start_weights: Mapping[float, float]
) -> PolicySequence:
    alpha_weights = [0.0] * len(grid)
    for start, weight in start_weights.items():
        distances = [abs(grid_value - start) for grid_value in grid]
        alpha_weights[distances.index(min(distances))] += weight
    return PolicySequence(tuple(policies), tuple(alpha_weights))


def _scale_weights(sequence: PolicySequence, factor: float) -> PolicySequence:
    return PolicySequence(sequence.policies, tuple(weight * factor for weight in sequence.alpha_weights))


def _to_probability(log_odds: float) -> float:
    return min(0.9999, max(0.0001, round(1 / (1 + math.exp(-log_odds)), 4)))


def _has_negation(spec: RuleSpec) -> bool:
    return isinstance(spec, CompoundSpec) and (spec.kind == "not" or any(map(_has_negation, spec.parts)))


def sweep_thresholds(
    examples: Sequence[CalibrationExample], sequences: Sequence[Sequence[Policy]]
) -> list[VerdictCounts]:
    """Count the examples' verdicts under every policy of each sequence."""
    tables = [np.zeros((len(policies), 2, len(VerdictCounts._fields)), dtype=np.int64) for policies in sequences]
    for evidence, label_counts in examples:
        (key,), evaluate_with_policy = evidence.rules, build_evidence_evaluator(evidence)
        answers = [
            (request.questions[question_id], answer)
            for request in evidence.requests
            for question_id, answer in request.answers.items()
        ]
        for policies, table in zip(sequences, tables, strict=True):
            # A verdict can change only where an answer's classification does, so only those indexes are evaluated.
            classifiers = (_create_answer_classifier(question, answer, policies) for question, answer in answers)
            change_points = {
                index for classifier in classifiers for index in _iter_change_points(classifier, len(policies))
            }
            for start, end in pairwise([0, *sorted(change_points), len(policies)]):
                verdict = to_verdict(evaluate_with_policy(policies[start])[key])
                table[start:end] += _count_verdict(verdict.value, label_counts)
    return [VerdictCounts(*table.T) for table in tables]


def _count_verdict(value: Label | None, label_counts: Mapping[Label, int]) -> tuple[list[int], list[int]]:
    """Return one example's contribution to the two rows of `VerdictCounts`."""
    decided_count = 0 if value is None else sum(label_counts.values())
    error_count = 0 if value is None else decided_count - label_counts.get(value, 0)
    is_true = value is True
    counts = [decided_count, error_count, decided_count * is_true, error_count * is_true, label_counts.get(True, 0)]
    return [min(count, 1) for count in counts], counts


def _create_answer_classifier(
    question: Question, answer: Answer, policies: Sequence[Policy]
) -> Callable[[int], object]:
    if isinstance(answer, NoulAnswer):
        return lambda index: policies[index].noul.classify_probability(answer.probability)
    evaluate_question = partial(evaluate_spec, QuestionSpec(question), lambda _: None, {question.key: answer})
    return lambda index: evaluate_question(policies[index]).is_decided


def _iter_change_points(classifier: Callable[[int], object], policy_count: int) -> Iterator[int]:
    """Yield each index at which the result of `classifier` changes. No result recurs, so bisection works."""
    start, last_result = 0, classifier(policy_count - 1)
    while (result := classifier(start)) is not last_result:
        start = bisect_left(range(policy_count), True, start, key=lambda index: classifier(index) is not result)
        yield start


def select_best_candidate(
    sequences: Sequence[PolicySequence], sequence_counts: Sequence[VerdictCounts], goal: Goal
) -> ValidCandidate | None:
    """Select the passing candidate with the most decided rows or, for recall alone, the fewest false positives."""
    candidates = [
        ValidCandidate(sequence.policies[index], VerdictCounts(*(int(array[0, index]) for array in counts)))
        for sequence, counts in zip(sequences, sequence_counts, strict=True)
        for index in _run_fallback_procedure(sequence, _build_tests(counts, goal), goal)
    ]
    is_recall_only = goal.max_error is None and goal.min_precision is None

    def get_rank(candidate: ValidCandidate) -> tuple[int, int]:
        counts = candidate.counts
        return counts.false_positive_count if is_recall_only else -counts.decided_count, counts.error_count

    return min(candidates, key=get_rank, default=None)


def estimate_growth_factor(
    sequences: Sequence[PolicySequence], sequence_counts: Sequence[VerdictCounts], goal: Goal
) -> float | None:
    """Estimate how many times larger the sample must be for a candidate to pass.

    The best candidate's observed error rate is biased low by selection, so new rows are assumed to have a higher one.

    Returns:
        The smallest of `_GROWTH_FACTORS` that is expected to pass, or `None` if none is.
    """
    sequence_tests = [_build_tests(counts, goal) for counts in sequence_counts]
    for growth_factor in _GROWTH_FACTORS:
        for sequence, tests in zip(sequences, sequence_tests, strict=True):
            if _run_fallback_procedure(sequence, [test.extrapolate_counts(growth_factor) for test in tests], goal):
                return growth_factor
    return None


def compute_min_sample_size(sequences: Sequence[PolicySequence], goal: Goal) -> int:
    """Return the smallest sample size that can pass if the rule decides every row correctly."""
    alpha = max(max(sequence.alpha_weights) for sequence in sequences) * (1 - goal.confidence)
    bounds = (goal.max_error and 1 - goal.max_error, goal.min_precision, goal.min_recall)
    return math.ceil(math.log(alpha, max(filter(None, bounds))))


def _run_fallback_procedure(sequence: PolicySequence, tests: Sequence[_BinomialTest], goal: Goal) -> list[int]:
    """Return the indexes of the policies of `sequence` that pass."""
    # Every bound of the goal must be met in both rows of `VerdictCounts`, so the largest p-value is tested.
    p_values = np.max([bdtr(test.error_count, test.trial_count, test.max_error_rate) for test in tests], axis=(0, 1))
    valid_indexes, alpha = [], 0.0
    for index, p_value in enumerate(p_values.tolist()):
        alpha += sequence.alpha_weights[index] * (1 - goal.confidence)
        if alpha and p_value <= alpha:
            valid_indexes.append(index)
        else:
            alpha = 0.0
    return valid_indexes


def _build_tests(counts: VerdictCounts, goal: Goal) -> list[_BinomialTest]:
    decided_count, error_count, predicted_positive_count, false_positive_count, actual_positive_count = counts
    false_negative_count = actual_positive_count - (predicted_positive_count - false_positive_count)
    bounded_rates = [
        (error_count, decided_count, goal.max_error),
        (false_positive_count, predicted_positive_count, goal.min_precision and 1 - goal.min_precision),
        (false_negative_count, actual_positive_count, goal.min_recall and 1 - goal.min_recall),
    ]
    return [
        _BinomialTest(failure_count, trial_count, max_rate)
        for failure_count, trial_count, max_rate in bounded_rates
        if max_rate
    ]
