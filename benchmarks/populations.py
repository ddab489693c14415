"""Simulated models and labels, for which the true error of any thresholds is known exactly.

A population is finite, and is sampled with replacement. Each row passes through the library's runtime and threshold
sweep once, so a sample's verdict counts are a sum, and one simulation takes milliseconds.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from adjudge import Fixture, Judge, all_of, means
from adjudge.core.policy import Goal
from adjudge.quality.risk_control import (
    CalibrationExample,
    VerdictCounts,
    build_policy_sequences,
    estimate_growth_factor,
    select_best_candidate,
    sweep_thresholds,
)
from adjudge.testing import ScriptedModel


def simulate_logistic_model(rng, row_count, *, standard_deviation=3.5, mean=0.0, slope=1.0, shift=0.0, decimals=6):
    """Simulate a model that is calibrated unless `slope` or `shift` transforms its log-odds."""
    log_odds = rng.normal(mean, standard_deviation, row_count)
    return expit(slope * log_odds + shift).round(decimals)[:, None], rng.random(row_count) < expit(log_odds)


def simulate_conjunction(rng, row_count):
    operands = [
        simulate_logistic_model(rng, row_count, standard_deviation=4, mean=1.5, slope=slope) for slope in (1.4, 0.8)
    ]
    probabilities, labels = zip(*operands, strict=True)
    return np.hstack(probabilities), np.logical_and(*labels)


def simulate_constant_error(rng, row_count, *, error_rate):
    """Simulate a model whose error rate is approximately equal at each of 50 probabilities."""
    probabilities = np.resize(np.r_[np.arange(1, 26), np.arange(75, 100)] / 100, row_count)
    return probabilities[:, None], (probabilities > 0.5) ^ (np.arange(row_count) < error_rate * row_count)


def simulate_random_model(rng, row_count, *, positive_rate=0.5):
    return rng.random((row_count, 1)), rng.random(row_count) < positive_rate


class Scenario(NamedTuple):
    """A simulated model, the number of labels to sample, and the goal to certify.

    `simulate_model(rng, row_count)` returns P(yes) of shape `(row_count, sentence_count)`, and one label per row.
    """

    simulate_model: Callable
    label_count: int = 500
    goal: Goal = Goal(max_error=0.05)


SCENARIOS = {
    "calibrated": Scenario(simulate_logistic_model),
    "overconfident": Scenario(partial(simulate_logistic_model, slope=2.5)),
    "underconfident": Scenario(partial(simulate_logistic_model, slope=0.5)),
    "positive bias": Scenario(partial(simulate_logistic_model, shift=1.5)),
    "two-decimal ties": Scenario(partial(simulate_logistic_model, slope=1.5, decimals=2)),
    "compound": Scenario(simulate_conjunction),
    "few labels": Scenario(partial(simulate_logistic_model, standard_deviation=12, slope=0.4), 150),
    "rare, recall": Scenario(partial(simulate_logistic_model, mean=-6.5), 2000, Goal(min_recall=0.8)),
    "rare, precision": Scenario(
        partial(simulate_logistic_model, mean=-8, standard_deviation=5), 2000, Goal(min_precision=0.8)
    ),
    "error above goal": Scenario(partial(simulate_constant_error, error_rate=0.0505)),
}


class Population:
    """Simulated rows, and a rule that is the conjunction of one sentence per column of probabilities.

    In its methods, `thresholds` is `(yes_above, no_below)`, and `indexes` are the row indexes of a sample.
    """

    def __init__(self, scenario: Scenario, row_count: int) -> None:
        self.goal = scenario.goal
        probabilities, self.labels = scenario.simulate_model(np.random.default_rng(0), row_count)
        # A conjunction has the verdict of its least probable operand.
        self.scores = probabilities.min(axis=1)
        script = {f"s{index}": partial(_get_probability, column) for index, column in enumerate(probabilities.T)}
        self.rule, self.judge = all_of(*map(means, script)), Judge(ScriptedModel(script))
        self._sequences = build_policy_sequences(self.rule.spec, self.goal)
        entries = self.judge.grade(self.rule, self.build_fixtures(range(row_count))).entries
        self._verdict_counts_by_row = np.array([self._sweep_entry(entry) for entry in entries])

    def build_fixtures(self, indexes):
        # `sequence_number` makes repeated rows distinct subjects.
        return [
            Fixture(f"{index} {sequence_number}", bool(self.labels[index]))
            for sequence_number, index in enumerate(indexes)
        ]

    def sample_indexes(self, seed, label_count):
        return np.random.default_rng([1, seed]).integers(len(self.labels), size=label_count)

    def select_thresholds(self, indexes):
        """Return the thresholds that `adjudge.certify` would select, or `None`."""
        candidate = select_best_candidate(self._sequences, self._count_verdicts(indexes), self.goal)
        return candidate and (candidate.policy.noul.yes_above, candidate.policy.noul.no_below)

    def estimate_growth_factor(self, indexes):
        return estimate_growth_factor(self._sequences, self._count_verdicts(indexes), self.goal)

    def violates_goal(self, thresholds):
        """Check the goal on the entire population, independently of the library."""
        is_yes, is_decided, goal = *self._classify_rows(thresholds), self.goal
        return bool(
            (goal.max_error and (is_yes != self.labels)[is_decided].mean() > goal.max_error)
            or (goal.min_precision and self.labels[is_yes].mean() < goal.min_precision)
            or (goal.min_recall and is_yes[self.labels].mean() < goal.min_recall)
        )

    def compute_utility(self, thresholds):
        """Return coverage for an error goal, recall for a precision goal, and precision for a recall goal."""
        if thresholds is None:
            return 0.0
        is_yes, is_decided = self._classify_rows(thresholds)
        if self.goal.max_error:
            return is_decided.mean()
        return self.labels[is_yes].mean() if self.goal.min_recall else is_yes[self.labels].mean()

    def _classify_rows(self, thresholds):
        yes_above, no_below = thresholds
        is_no = self.scores <= no_below
        is_yes = ~is_no & (self.scores >= yes_above)
        return is_yes, is_yes | is_no

    def _sweep_entry(self, entry):
        example = CalibrationExample(entry.judgments.evidence, {entry.label: 1})
        counts = sweep_thresholds([example], [sequence.policies for sequence in self._sequences])
        return np.concatenate(counts, axis=2)[:, :1].astype(np.int8)

    def _count_verdicts(self, indexes):
        end_offsets = np.cumsum([len(sequence.policies) for sequence in self._sequences])
        totals = self._verdict_counts_by_row[indexes].sum(axis=0, dtype=np.int16).astype(np.int64)
        return [VerdictCounts(*counts) for counts in np.split(totals, end_offsets[:-1], axis=2)]


def _get_probability(column, state):
    return column[int(state.split()[0])]
