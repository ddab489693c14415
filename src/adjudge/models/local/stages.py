"""The models that answer each language, and their calibrations, which `python -m benchmarks.calibrate` fits."""

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass, replace

from frozendict import frozendict

from adjudge.models.local.artifacts import (
    BASE_REPOSITORY,
    EMBEDDER_REPOSITORY,
    LARGE_REPOSITORY,
    MULTILINGUAL_EMBEDDER_REPOSITORY,
    MULTILINGUAL_REPOSITORY,
    SMALL_REPOSITORY,
    HubRepository,
    ModelSource,
)
from adjudge.models.local.calibration import Calibration, ChoiceCalibrator, ConditionCalibrator, ScaleCalibrator


@dataclass(frozen=True, slots=True)
class Stages:
    """One or two NLI models, and the calibration of their combined logit.

    Attributes:
        calibration: Converts logits to probabilities.
        first_model: Scores every window of the premise.
        second_model: Rescores the windows that `first_model` ranks highest.
        screening_logit: A logit of `first_model` below this is final, and is not rescored.
        first_weight: The weight of `first_model` in a rescored logit.
        embedder: Computes the similarity of the premise to the options of a choice.
        should_label_speaker: Whether premises pass through `add_speaker_label`.
    """

    calibration: Calibration
    first_model: ModelSource
    second_model: ModelSource | None = None
    screening_logit: float = -math.inf
    first_weight: float = 0.0
    embedder: HubRepository = EMBEDDER_REPOSITORY
    should_label_speaker: bool = True

    def list_nli_sources(self) -> list[ModelSource]:
        return [self.first_model, *filter(None, [self.second_model])]


@dataclass(frozen=True, slots=True)
class StageRouter:
    """The stages for `english`, for each ISO 639 code in `by_language`, and the `fallback` for other languages."""

    english: Stages
    by_language: Mapping[str, Stages] = frozendict()
    fallback: Stages | None = None

    def select_stages(self, non_english_codes: Set[str]) -> Stages | None:
        """Return the stages that support all of `non_english_codes`, or `None` if there are none."""
        candidates = {self.by_language.get(code, self.fallback) for code in non_english_codes} or {self.english}
        return candidates.pop() if len(candidates) == 1 else self.fallback

    def list_stages(self) -> list[Stages]:
        return list(dict.fromkeys(filter(None, [self.english, *self.by_language.values(), self.fallback])))


# Fitted to the base model, on which learned models of manifest version 1 were trained. It must not change.
BASE_STAGES = Stages(
    Calibration(
        ConditionCalibrator(0.56, 0.46, -0.02),
        ChoiceCalibrator(0.28, 8.72, 0.08, -1.01, 0.67),
        ScaleCalibrator(0.43, 0.18, -0.5, 0.09, 0.19),
    ),
    BASE_REPOSITORY,
    should_label_speaker=False,
)
DEFAULT_STAGES = Stages(
    Calibration(
        ConditionCalibrator(0.51, 0.45, -0.99),
        ChoiceCalibrator(0.45, 5.01, 0.57, -3.14, 0.16, 2.38),
        ScaleCalibrator(0.32, 0.19, -2.21, 0.07, 0.2, 3.29),
    ),
    SMALL_REPOSITORY,
    LARGE_REPOSITORY,
    screening_logit=-6.5,
    first_weight=0.2,
)
FAST_STAGES = Stages(
    Calibration(
        ConditionCalibrator(0.54, 0.42, -0.73, -0.22),
        ChoiceCalibrator(0.39, 6.5, 1.21, -2.89, 0.26, 2.01),
        ScaleCalibrator(0.57, 0.35, 0.38, 0.08, 0.32, -0.38),
    ),
    SMALL_REPOSITORY,
)
LARGE_MODEL_STAGES = Stages(
    Calibration(
        ConditionCalibrator(0.51, 0.4, -0.48),
        ChoiceCalibrator(0.42, 4.76, 0.93, -2.4, 0.25, 1.03),
        ScaleCalibrator(0.35, 0.18, -1.08, 0.06, 0.27, 3.0),
    ),
    LARGE_REPOSITORY,
)
MULTILINGUAL_STAGES = Stages(
    Calibration(
        ConditionCalibrator(0.22, 0.37, -1.46, -0.08),
        ChoiceCalibrator(0.33, 8.58, 2.21, -1.2, 0.5, 4.71),
        ScaleCalibrator(-0.12, 0.11, -0.38, 0.12, -0.09, -0.06),
    ),
    MULTILINGUAL_REPOSITORY,
    embedder=MULTILINGUAL_EMBEDDER_REPOSITORY,
)
ENSEMBLE_STAGES = Stages(
    Calibration(
        ConditionCalibrator(0.74, 0.53, -1.37),
        ChoiceCalibrator(0.53, 4.3, 0.78, -2.31, 0.29, 1.32),
        ScaleCalibrator(0.12, 0.37, 0.26, 0.07, 0.31, 1.79),
    ),
    MULTILINGUAL_REPOSITORY,
    LARGE_REPOSITORY,
    first_weight=0.5,
    embedder=MULTILINGUAL_EMBEDDER_REPOSITORY,
)

LARGE_MODEL_LANGUAGES = ("de", "es", "fr", "it", "nl", "pl", "pt", "sv", "zh")
"""The languages other than English in which at least 93% of the large model's decided answers were correct."""


def build_router(source: ModelSource | None, is_multilingual: bool) -> StageRouter:
    """Return the router of the default model if `source` is `None`, and otherwise that of `source` alone."""
    if source is None and is_multilingual:
        return StageRouter(DEFAULT_STAGES, fallback=ENSEMBLE_STAGES)
    if source is None:
        return StageRouter(DEFAULT_STAGES, frozendict.fromkeys(LARGE_MODEL_LANGUAGES, LARGE_MODEL_STAGES))
    if source == SMALL_REPOSITORY:
        return StageRouter(FAST_STAGES, fallback=MULTILINGUAL_STAGES if is_multilingual else None)
    stages = replace(BASE_STAGES, first_model=source)
    # The languages of a user's model are unknown, so it answers all of them.
    return StageRouter(stages, fallback=None if source == BASE_REPOSITORY else stages)
