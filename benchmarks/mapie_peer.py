"""MAPIE's risk control under each of its procedures and threshold grids. Requires `pip install mapie`."""

import warnings
from itertools import product

import numpy as np
from mapie.risk_control import BinaryClassificationController, BinaryRisk
from mapie.risk_control.fwer_control import FWERFixedSequenceTesting, control_fwer

# The error rate among decided rows. NaN is an uncertain prediction.
_ERROR_RISK = BinaryRisk(
    lambda labels, predictions: predictions == 1 - labels, lambda _, predictions: ~np.isnan(predictions), False
)
# Bonferroni is omitted, because Holm accepts a superset of its thresholds.
_PROCEDURES = {
    "Holm": "bonferroni_holm",
    **{f"fixed sequence from {start_count}": FWERFixedSequenceTesting(start_count) for start_count in (1, 3, 5, 10)},
}
_BETA_GRID = np.logspace(-25, 0, 100)
_TAIL_PROBABILITIES = (0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5)


def select_mapie_thresholds(population, indexes):
    """Return the `(yes_above, no_below)` that each variant selects on the sample `indexes`, or `None`, by variant."""
    goal, scores, labels = population.goal, population.scores[indexes], population.labels[indexes].astype(int)
    selections, split_index = {}, len(indexes) * 3 // 10
    with warnings.catch_warnings(action="ignore"):
        for grid_name, grid in _build_grids(goal).items():
            p_values = np.ravel(_create_controller(goal, grid, "bonferroni").calibrate(scores, labels).p_values)
            for procedure_name, procedure in _PROCEDURES.items():
                candidates = grid[control_fwer(p_values, 1 - goal.confidence, procedure)]
                selections[f"{grid_name}, {procedure_name}"] = _select_best_thresholds(goal, candidates, scores)
            controller = _create_controller(goal, grid, "split_fixed_sequence")
            controller.learn_fixed_sequence_order(scores[:split_index], labels[:split_index], _BETA_GRID, binary=True)
            candidates = controller.calibrate(scores[split_index:], labels[split_index:]).valid_predict_params
            selections[f"{grid_name}, split fixed sequence"] = _select_best_thresholds(goal, candidates, scores)
    return selections


def _build_grids(goal):
    """Return arrays of `(yes_above, no_below)` by name, each starting with the pair most likely to meet `goal`."""
    if not goal.max_error:
        thresholds = np.arange(100) / 100
        return {"1-D": np.array([(value, value) for value in (thresholds if goal.min_recall else thresholds[::-1])])}
    tails = product(_TAIL_PROBABILITIES, repeat=2)
    return {
        "1-D": np.array([(1 - percent / 100, percent / 100) for percent in range(1, 51)]).round(2),
        "2-D": np.array([(1 - upper_tail, lower_tail) for upper_tail, lower_tail in tails]).round(2),
    }


def _create_controller(goal, grid, procedure):
    risk = _ERROR_RISK if goal.max_error else "recall" if goal.min_recall else "precision"
    target = goal.max_error or goal.min_recall or goal.min_precision
    return BinaryClassificationController(_predict_labels, risk, target, goal.confidence, risk, grid, procedure)


def _predict_labels(scores, yes_above, no_below):
    return np.where(scores <= no_below, 0.0, np.where(scores >= yes_above, 1.0, np.nan))


def _select_best_thresholds(goal, candidates, scores):
    def compute_objective(thresholds):
        if goal.max_error:
            return np.count_nonzero(~np.isnan(_predict_labels(scores, *thresholds)))
        return thresholds[0] if goal.min_recall else -thresholds[0]

    return max(map(tuple, candidates), key=compute_objective, default=None)
