"""Fit the calibration of each of the embedded model's stages, and print the constants for `stages.py`."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import astuple, replace
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Literal, NamedTuple

from scipy.optimize import minimize

from adjudge import UNCERTAIN, ChoiceAnswer, NoulAnswer, Policy
from adjudge.core.questions import Answer, find_most_probable_level
from adjudge.models.local import stages as presets
from adjudge.models.local.calibration import Calibration, calibrate_answer
from adjudge.models.local.stages import Stages
from benchmarks.datasets import create_argument_parser
from benchmarks.logits import LabelledLogits, TaskLogits, compute_logits
from benchmarks.suite import Label, Tasks, get_source
from benchmarks.suite.choices import load_choice_tasks
from benchmarks.suite.conditions import load_condition_tasks, load_language_tasks, load_translation_tasks
from benchmarks.suite.scales import load_scale_tasks

type CalibratorName = Literal["condition", "choice", "scale"]

STAGES_BY_NAME = {
    "default": presets.DEFAULT_STAGES,
    "fast": presets.FAST_STAGES,
    "large": presets.LARGE_MODEL_STAGES,
    "ensemble": presets.ENSEMBLE_STAGES,
    "multilingual": presets.MULTILINGUAL_STAGES,
}
_TASK_LOADERS: dict[CalibratorName, Callable[[Path], Tasks]] = {
    "condition": load_condition_tasks,
    "choice": load_choice_tasks,
    "scale": load_scale_tasks,
}
_POLICY = Policy()
_MIN_PROBABILITY = 1e-12
# A confidence of 0.8 is a probability of up to 0.9, so a maximum likelihood fit is stricter than the policy intends.
_CHOICE_INVERSE_TEMPERATURE = 1.15


class GradedAnswer(NamedTuple):
    """An answer under the default policy, compared with its label. `likelihood` is its probability of the label."""

    is_correct: bool
    is_decided: bool
    likelihood: float


def load_training_tasks(name: CalibratorName, stages: Stages, data_directory: Path) -> Tasks:
    """Load the English suite. The stages for other languages get half of it, and the conditions in those languages."""
    tasks = _TASK_LOADERS[name](data_directory)
    if stages in (presets.DEFAULT_STAGES, presets.FAST_STAGES):
        return tasks
    tasks = {task_name: examples[::2] for task_name, examples in tasks.items()}
    if name == "condition":
        tasks = {task_name: examples for task_name, examples in tasks.items() if get_source(task_name) != "sib200"}
        tasks |= load_language_tasks(data_directory)
        tasks["translations"] = [example for examples in load_translation_tasks().values() for example in examples]
    return tasks


def fit_calibration(name: CalibratorName, task_logits: TaskLogits, calibration: Calibration) -> Calibration:
    """Return `calibration` with one calibrator fitted by maximum likelihood, weighting each source equally."""
    examples_by_source: dict[str, list[LabelledLogits]] = defaultdict(list)
    for task_name, examples in task_logits.items():
        examples_by_source[get_source(task_name)] += examples
    calibrator = getattr(presets.BASE_STAGES.calibration, name)

    initial_parameters = astuple(calibrator)
    if name == "condition" and not calibration.condition.length_slope:
        # With the large model, `length_slope` adds errors on minimal pairs, so it stays 0.
        initial_parameters = initial_parameters[:-1]

    def build_calibration(parameters: Sequence[float]) -> Calibration:
        return replace(calibration, **{name: type(calibrator)(*map(float, parameters))})

    def compute_loss(parameters: Sequence[float]) -> float:
        candidate = build_calibration(parameters)
        return fmean(_compute_log_loss(examples, candidate) for examples in examples_by_source.values() if examples)

    result = minimize(compute_loss, initial_parameters, method="BFGS", options={"gtol": 2e-3})
    inverse_temperature = _CHOICE_INVERSE_TEMPERATURE if name == "choice" else 1.0
    return build_calibration([round(inverse_temperature * parameter, 2) for parameter in result.x])


def grade_answer(answer: Answer, label: Label) -> GradedAnswer:
    if isinstance(answer, NoulAnswer):
        probability = answer.probability
        is_decided = _POLICY.noul.classify_probability(probability) is not UNCERTAIN
        return GradedAnswer((probability > 0.5) == label, is_decided, probability if label else 1 - probability)
    if isinstance(answer, ChoiceAnswer):
        prediction, policy, distribution = answer.choice, _POLICY.choice, answer.probabilities
    else:
        prediction, policy = find_most_probable_level(answer.probabilities), _POLICY.score
        distribution = dict(enumerate(answer.probabilities))
    if label is None:
        # No option is correct, so the ideal distribution is uniform, which maximises the geometric mean.
        likelihood = geometric_mean([max(probability, _MIN_PROBABILITY) for probability in distribution.values()])
    else:
        likelihood = distribution[label]
    return GradedAnswer(prediction == label, answer.confidence >= policy.min_confidence, likelihood)


def _compute_log_loss(examples: Sequence[LabelledLogits], calibration: Calibration) -> float:
    grades = (grade_answer(calibrate_answer(logits, calibration)[0], label) for logits, label in examples)
    return -fmean(math.log(max(grade.likelihood, _MIN_PROBABILITY)) for grade in grades)


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("names", nargs="*", choices=list(STAGES_BY_NAME), help="the stages to fit; by default, all")
    options = parser.parse_args()
    for stages_name in options.names or STAGES_BY_NAME:
        stages = STAGES_BY_NAME[stages_name]
        calibration = stages.calibration
        # The confidence of a choice or scale is limited by the condition calibrator, so that is fitted first.
        for name in _TASK_LOADERS:
            task_logits = compute_logits(load_training_tasks(name, stages, options.data), stages)
            calibration = fit_calibration(name, task_logits, calibration)
            print(stages_name, type(calibrator := getattr(calibration, name)).__name__, astuple(calibrator), flush=True)


if __name__ == "__main__":
    main()
