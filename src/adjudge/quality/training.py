"""Implements `learn`: builds each rule's training set, fits a head on the embedded model, and saves the heads.

Only the labels are training data. No hosted model is called.
"""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from adjudge.core.errors import BlankSubject, InputError, ModelError
from adjudge.core.policy import Policy
from adjudge.core.questions import ChoiceQuestion, NoulAnswer, NoulQuestion, Question, QuestionSpec, iter_leaves
from adjudge.core.state import serialize_subject
from adjudge.models.base import BaseModel, Request
from adjudge.models.learned import LearnedModel
from adjudge.models.learned.head import (
    Float64Array,
    IndexArray,
    build_answer,
    compute_state_digest,
    embed_states,
    get_probabilities,
)
from adjudge.models.learned.storage import (
    BaseModelConfig,
    get_class_labels,
    get_question_identity,
    save_heads,
    validate_output_directory,
)
from adjudge.models.local import LocalModel
from adjudge.models.local.hypotheses import verbalize_options
from adjudge.quality.datasets import Fixture, ProgressTracker, parse_fixture_labels, skip_progress
from adjudge.quality.grading import LabelledDataset
from adjudge.quality.model_selection import FitResult, HeadSelector, TrainingExample, ValidationPredictions
from adjudge.quality.reports import LearningReport, ValidationMetrics
from adjudge.rules.evaluation import evaluate_spec
from adjudge.rules.labels import Label
from adjudge.rules.ruleset import SubjectEvaluator
from adjudge.runtime.task import Task

_MIN_ROW_COUNT = 10
_MIN_ROWS_PER_CLASS = 3
_MIN_CORRECTION_COUNT = 3
_BATCH_SIZE = 32


@dataclass(frozen=True)
class _TrainingSet:
    """The distinct examples for one rule's question, sorted by digest.

    `skipped_count` counts the rows that are blank, or whose label does not determine the question's answer.
    """

    key: str
    spec: QuestionSpec
    policy: Policy
    examples: Sequence[TrainingExample]
    skipped_count: int
    duplicate_count: int


def train_heads(
    model: BaseModel,
    datasets: Sequence[LabelledDataset],
    output_directory: str | os.PathLike[str],
    *,
    track_progress: ProgressTracker = skip_progress,
) -> list[LearningReport]:
    """Fit one head per dataset, and save them all or none.

    Args:
        model: Supplies the base model if it is embedded. Otherwise the default embedded model is used.
        datasets: The labelled rows of each rule.
        output_directory: A new or empty directory, or a learned model to update.
        track_progress: Wraps the base model's replies for each dataset.

    Returns:
        One report per dataset, in order.

    Raises:
        InputError: A dataset cannot be learned, or `output_directory` cannot be used.
        StorageError: Saving failed, and the previous model is unchanged.
    """
    directory = Path(output_directory).expanduser()
    model = model.base_model if isinstance(model, LearnedModel) else model
    requested_config = _build_base_config(model) if isinstance(model, LocalModel) else BaseModelConfig()
    base_config = validate_output_directory(directory, requested_config)
    training_sets = [_build_training_set(dataset.key, dataset.task, dataset.fixtures) for dataset in datasets]
    _require_distinct_questions(training_sets)
    with closing(LocalModel(base_config.source, precision=base_config.precision)) as temporary_model:
        base_model = model if isinstance(model, LocalModel) and base_config == requested_config else temporary_model
        results = [_fit_head(base_model, training_set, track_progress) for training_set in training_sets]
    heads, reports = [], []
    for dataset, training_set, result in zip(datasets, training_sets, results, strict=True):
        if dataset.has_selection_bias or dataset.has_unlabelled_decided_rows:
            _reject_corrections_only(training_set, result.base_predictions)
        heads.append((training_set.spec.question, result.head.to_bytes() if result.head else None))
        reports.append(_build_report(training_set, result, f"local/{os.fspath(output_directory)}"))
    save_heads(directory, base_config, heads)
    return reports


def _build_base_config(model: LocalModel) -> BaseModelConfig:
    source = model.source_name
    if source is not None and (path := Path(source).expanduser()).is_dir():
        source = str(path.resolve())
    return BaseModelConfig(source, model.precision)


def _build_training_set(key: str, task: Task, fixtures: Sequence[Fixture[Any]]) -> _TrainingSet:
    """Build the training set of a task with one rule, without loading a model."""
    spec = _get_single_question(key, task)
    all_examples = [
        example
        for index, (fixture, label) in enumerate(zip(fixtures, parse_fixture_labels(task, fixtures), strict=True))
        if (example := _build_example(task, spec, fixture, label, index))
    ]
    distinct_examples = {(example.digest, example.target): example for example in all_examples}
    examples = [distinct_examples[identity] for identity in sorted(distinct_examples)]
    _require_minimum_examples(key, examples)
    skipped_count, duplicate_count = len(fixtures) - len(all_examples), len(all_examples) - len(examples)
    return _TrainingSet(key, spec, task.policy.resolve_scope(key), examples, skipped_count, duplicate_count)


def _get_single_question(key: str, task: Task) -> QuestionSpec:
    if not task.rules.questions:
        raise InputError(f'Rule "{key}" has only code predicates, so it has no question to learn. Omit it.')
    if (question_count := len(task.rules.questions)) > 1:
        raise InputError(
            f'Rule "{key}" has {question_count} sentences, and a label for the rule does not determine their answers. '
            "Label each sentence and learn it as a separate rule; this rule then uses those heads."
        )
    return next(leaf for leaf in iter_leaves(task.rules.specs[key]) if isinstance(leaf, QuestionSpec))


def _build_example(
    task: Task, spec: QuestionSpec, fixture: Fixture[Any], label: Label, index: int
) -> TrainingExample | None:
    try:
        is_condition = isinstance(spec.question, NoulQuestion)
        class_label = _infer_question_label(task, spec, fixture.subject, label) if is_condition else label
        if class_label is None:
            return None
        state = serialize_subject(task.project_subject(fixture.subject)).state
    except BlankSubject:
        return None
    except Exception as error:
        if not (task.should_isolate_code_errors or isinstance(error, InputError)):
            raise
        row_name = fixture.note or f"at index {index}"
        raise InputError(f"The labelled row {row_name} cannot be read: {type(error).__name__}: {error}") from error
    return TrainingExample(state, compute_state_digest(state), list(get_class_labels(spec.question)).index(class_label))


def _infer_question_label(task: Task, spec: QuestionSpec, subject: object, label: Label) -> bool | None:
    """Return the answer under which the rule's verdict is `label`, or `None` unless exactly one answer qualifies."""
    if not SubjectEvaluator(task.rules, subject, task.policy).questions:
        return None
    [rule] = task.rules.rules.values()
    evaluate_predicate = cache(lambda index: bool(rule.predicates[index](subject)))

    def is_consistent_answer(value: bool) -> bool:
        answers = {spec.question.key: NoulAnswer(float(value))}
        return evaluate_spec(rule.spec, evaluate_predicate, answers, Policy()).verdict is label

    consistent_values = list(filter(is_consistent_answer, (True, False)))
    return consistent_values[0] if len(consistent_values) == 1 else None


def _require_minimum_examples(key: str, examples: Sequence[TrainingExample]) -> None:
    if len({example.target for example in examples}) == 1:
        raise InputError(f'All rows for "{key}" have the same label. Label rows of at least two classes.')
    target_by_digest = {example.digest: example.target for example in examples}
    class_count = sum(row_count >= _MIN_ROWS_PER_CLASS for row_count in Counter(target_by_digest.values()).values())
    if len(target_by_digest) < _MIN_ROW_COUNT or class_count < 2:
        raise InputError(
            f'"{key}" has too few labels: learning requires {_MIN_ROW_COUNT} distinct rows that reach the model and '
            f"2 classes with {_MIN_ROWS_PER_CLASS} rows each; got {len(target_by_digest)} rows and {class_count} such "
            "classes. About 100 labelled rows are recommended."
        )


def _require_distinct_questions(training_sets: Sequence[_TrainingSet]) -> None:
    key_by_question: dict[str, str] = {}
    for training_set in training_sets:
        key = training_set.key
        if (first_key := key_by_question.setdefault(get_question_identity(training_set.spec.question), key)) != key:
            raise InputError(f'"{first_key}" and "{key}" have the same question. Learn one; both will use its head.')


def _reject_corrections_only(training_set: _TrainingSet, base_predictions: ValidationPredictions) -> None:
    """Reject labels that never confirm the base model. A head would discount it, undetected by cross-validation."""
    is_correct = base_predictions.is_correct[_compute_decided_mask(training_set, base_predictions)]
    if len(is_correct) >= _MIN_CORRECTION_COUNT and not is_correct.any():
        raise InputError(
            f'The labels of "{training_set.key}" cover only rows that the model misclassified or left uncertain. '
            "Training on that biased sample would reduce accuracy on the other rows, so nothing was written. "
            "Label correctly answered rows too. If you checked every row of a run's output, label each one, "
            "or record them all with `adjudge review FILE --label COLUMN --checked`."
        )


def _fit_head(base_model: LocalModel, training_set: _TrainingSet, track_progress: ProgressTracker) -> FitResult:
    def predict_base_probabilities(row_indexes: IndexArray) -> Float64Array:
        requests = [
            Request(training_set.examples[index].state, {"": training_set.spec.question}) for index in row_indexes
        ]
        batches = batched(requests, _BATCH_SIZE, strict=False)
        probabilities = []
        with track_progress(
            (reply for batch in batches for reply in base_model.answer(batch)), len(row_indexes)
        ) as replies:
            for reply in replies:
                if isinstance(reply, ModelError):
                    raise reply
                probabilities.append(get_probabilities(reply.answers[""]))
        return np.array(probabilities)

    embeddings = embed_states(base_model.load_embedder(), [example.state for example in training_set.examples])
    option_embeddings = _embed_option_topics(base_model, training_set.spec.question)
    return HeadSelector(training_set.examples, embeddings, option_embeddings, predict_base_probabilities).select_head()


def _embed_option_topics(base_model: LocalModel, question: Question) -> dict[int, Float64Array]:
    """Embed each option's topic by class index. As an extra example, it improves accuracy when labels are few."""
    if not isinstance(question, ChoiceQuestion):
        return {}
    options = dict(zip(question.criteria, verbalize_options(question), strict=True))
    topics = {index: topic for index, key in enumerate(sorted(options)) if (topic := options[key].topic)}
    if not topics:
        return {}
    return dict(zip(topics, embed_states(base_model.load_embedder(), list(topics.values())).vectors, strict=True))


def _build_report(training_set: _TrainingSet, result: FitResult, model_name: str) -> LearningReport:
    targets = {example.target for example in training_set.examples}
    class_labels = get_class_labels(training_set.spec.question)
    return LearningReport(
        training_set.key,
        model_name,
        len(training_set.examples),
        training_set.skipped_count,
        training_set.duplicate_count,
        _compute_metrics(training_set, result.base_predictions),
        _compute_metrics(training_set, result.final_predictions),
        kept_plain=result.head is None,
        uses_entailment=result.head is None or result.head.needs_base_model,
        unlabelled=tuple(str(label) for index, label in enumerate(class_labels) if index not in targets),
    )


def _compute_decided_mask(training_set: _TrainingSet, predictions: ValidationPredictions) -> list[bool]:
    spec, policy = training_set.spec, training_set.policy
    answers = (build_answer(spec.question, probabilities) for probabilities in predictions.probabilities.tolist())
    return [evaluate_spec(spec, lambda _: None, {spec.question.key: answer}, policy).is_decided for answer in answers]


def _compute_metrics(training_set: _TrainingSet, predictions: ValidationPredictions) -> ValidationMetrics:
    weights = predictions.sample_weights * _compute_decided_mask(training_set, predictions)
    coverage = float(weights.sum() / predictions.sample_weights.sum())
    decided_accuracy = float(np.average(predictions.is_correct, weights=weights)) if weights.any() else None
    return ValidationMetrics(predictions.accuracy, coverage, decided_accuracy, len(predictions.targets))
