"""Fits candidate classifier heads, and selects one by cross-validation if it outperforms the base model.

A candidate is a logistic regression on embeddings. Stacking calibrates it and may combine it with the base model.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from sklearn.linear_model import LogisticRegression

from adjudge.core.serialization import State
from adjudge.models.learned.head import (
    BooleanMask,
    ClassifierHead,
    Float64Array,
    IndexArray,
    OutlierDetector,
    TextEmbeddings,
    apply_outlier_smoothing,
    compute_log_probabilities,
    compute_softmax,
)

# The base model is slow, so it is evaluated on a sample.
_MAX_VALIDATION_ROWS = 400
_MAX_FOLD_COUNT = 5
_INVERSE_PENALTIES = (1.0, 30.0)
_MIN_SCALE = 0.01
_MIN_GAIN_Z_SCORE = 2.0
# The base model needs one forward pass per option. Above this class count, it is omitted if embeddings alone reduce
# the error rate to this fraction of the base model's.
_LARGE_CLASS_COUNT, _MAX_ERROR_RATIO = 8, 0.75

# Above this class count, each class has too few rows to fit a stacking bias.
_MAX_CLASSES_WITH_BIAS = 10
# L2 penalties of the stacking weights, so that perfect validation accuracy does not yield probabilities of 1.
_CLASSIFIER_PENALTY, _BASE_PENALTY, _BIAS_PENALTY = 0.3, 1.0, 1.0

_INLIER_QUANTILE = 0.98
_COVARIANCE_SHRINKAGE = 0.3
# In a text much longer than the training texts, mean pooling dilutes the relevant words.
_LENGTH_QUANTILE, _LENGTH_MULTIPLIER, _MIN_TOKEN_LIMIT = 0.95, 3, 64


class TrainingExample(NamedTuple):
    """A labelled state. `target` is an index into `get_class_labels(question)`."""

    state: State
    digest: bytes
    target: int


@dataclass(frozen=True)
class ValidationPredictions:
    """Out-of-sample predictions for a subset of the examples.

    Attributes:
        row_indexes: Ascending indexes into the examples, of shape `(row_count,)`.
        probabilities: Shape `(row_count, class_count)`.
        targets: The true class indexes, of shape `(row_count,)`.
        sample_weights: The weights that correct for stratified sampling, of shape `(row_count,)`.
    """

    row_indexes: IndexArray
    probabilities: Float64Array
    targets: IndexArray
    sample_weights: Float64Array

    @property
    def is_correct(self) -> BooleanMask:
        return np.asarray(self.probabilities.argmax(axis=1) == self.targets)

    @property
    def accuracy(self) -> float:
        return round(float(np.average(self.is_correct, weights=self.sample_weights)), 12)

    @property
    def log_losses(self) -> Float64Array:
        return -compute_log_probabilities(self.probabilities[range(len(self.targets)), self.targets])

    @property
    def mean_log_loss(self) -> float:
        return float(np.average(self.log_losses, weights=self.sample_weights))

    def align_rows(self, reference: ValidationPredictions) -> ValidationPredictions:
        """Return these predictions for the rows and sample weights of `reference`, whose rows are a subset."""
        indexes = np.searchsorted(self.row_indexes, reference.row_indexes)
        return replace(reference, probabilities=self.probabilities[indexes])


@dataclass(frozen=True)
class FitResult:
    """The selected head and its predictions. If `head` is `None`, `final_predictions` is `base_predictions`."""

    base_predictions: ValidationPredictions
    final_predictions: ValidationPredictions
    head: ClassifierHead | None


class _StackingData(NamedTuple):
    """Out-of-fold logits of shape `(row_count, labelled_class_count)`, with targets and sample weights.

    `base_logits` is zero for a candidate that does not use the base model.
    """

    classifier_logits: Float64Array
    base_logits: Float64Array
    targets: IndexArray
    sample_weights: Float64Array

    def select_rows(self, mask: BooleanMask) -> _StackingData:
        return _StackingData._make(array[mask] for array in self)

    def predict_probabilities(self, weights: Float64Array) -> Float64Array:
        """Apply stacking weights, in the layout that `_fit_stacking_weights` returns."""
        classifier_weight, base_weight, *biases = weights
        logits = classifier_weight * self.classifier_logits + base_weight * self.base_logits
        return compute_softmax(logits + (biases or 0.0))


class _HeadCandidate(NamedTuple):
    inverse_penalty: float
    stacking_data: _StackingData
    predictions: ValidationPredictions


class HeadSelector:
    """Cross-validates candidates on one set of folds, and compares them with the base model's predictions.

    Args:
        examples: The labelled states.
        embeddings: One row per example.
        option_embeddings: An additional training vector of shape `(dimension,)` for some class indexes.
        predict_base_probabilities: Maps example indexes to probabilities of shape `(row_count, class_count)`.
    """

    def __init__(
        self,
        examples: Sequence[TrainingExample],
        embeddings: TextEmbeddings,
        option_embeddings: Mapping[int, Float64Array],
        predict_base_probabilities: Callable[[IndexArray], Float64Array],
    ) -> None:
        self._examples, self._vectors = examples, embeddings.vectors
        self._targets = np.array([example.target for example in examples])
        row_indexes, sample_weights = _sample_validation_rows(self._targets)
        self._baseline = ValidationPredictions(
            row_indexes, predict_base_probabilities(row_indexes), self._targets[row_indexes], sample_weights
        )
        # The classifier has only the labelled classes, renumbered from zero.
        classes, self._encoded_targets = np.unique(self._targets, return_inverse=True)
        self._is_labelled = np.isin(range(self._baseline.probabilities.shape[1]), classes)
        self._option_embeddings = {
            index: option_embeddings[target]
            for index, target in enumerate(classes.tolist())
            if target in option_embeddings
        }
        self._folds = _assign_stratified_folds(examples)
        self._outlier_detector, self._is_inlier = _fit_outlier_detector(embeddings, self._targets, self._folds)

    def select_head(self) -> FitResult:
        """Fit the candidate with the lowest cross-validated log loss, if any outperforms the base model."""
        if (candidate := self._select_candidate()) is None:
            return FitResult(self._baseline, self._baseline, None)
        # Refit on all examples, and multiply the stacking weights into the classifier's.
        classifier_weight, base_weight, *stacking_biases = _fit_stacking_weights(candidate.stacking_data)
        weights, biases = self._fit_classifier(np.arange(len(self._targets)), candidate.inverse_penalty)
        head = ClassifierHead(
            weights=classifier_weight * weights,
            biases=classifier_weight * biases + (stacking_biases or 0.0),
            base_weight=np.array(base_weight),
            is_labelled=self._is_labelled,
            digests=np.array([list(example.digest) for example in self._examples], np.uint8),
            outlier_detector=self._outlier_detector,
        )
        return FitResult(self._baseline, candidate.predictions, head)

    def _select_candidate(self) -> _HeadCandidate | None:
        candidates = self._iter_candidates(should_use_base=False) if self._is_labelled.all() else ()
        # A gain on a small sample can be noise, so omitting the base model requires a significant one.
        best_candidate = self._select_lowest_loss(
            candidate for candidate in candidates if self._compute_gain_z_score(candidate) > _MIN_GAIN_Z_SCORE
        )
        max_error_rate = _MAX_ERROR_RATIO * (1 - self._baseline.accuracy)
        has_many_classes = len(self._is_labelled) > _LARGE_CLASS_COUNT
        if best_candidate and has_many_classes and 1 - best_candidate.predictions.accuracy <= max_error_rate:
            return best_candidate
        return self._select_lowest_loss(filter(None, [best_candidate, *self._iter_candidates(should_use_base=True)]))

    def _select_lowest_loss(self, candidates: Iterable[_HeadCandidate]) -> _HeadCandidate | None:
        candidates = filter(self._is_better_than_base, candidates)
        return min(
            candidates,
            key=lambda candidate: candidate.predictions.align_rows(self._baseline).mean_log_loss,
            default=None,
        )

    def _is_better_than_base(self, candidate: _HeadCandidate) -> bool:
        accuracy = min(candidate.predictions.accuracy, candidate.predictions.align_rows(self._baseline).accuracy)
        return accuracy >= self._baseline.accuracy and self._compute_gain_z_score(candidate) > 0

    def _compute_gain_z_score(self, candidate: _HeadCandidate) -> float:
        """Return the mean reduction in log loss from the base model's, in standard errors."""
        log_losses = candidate.predictions.align_rows(self._baseline).log_losses
        gains = self._baseline.sample_weights * (self._baseline.log_losses - log_losses)
        return float(gains.mean() * np.sqrt(len(gains)) / (gains.std(ddof=1) + 1e-9))

    def _iter_candidates(self, *, should_use_base: bool) -> Iterator[_HeadCandidate]:
        """Yield one candidate per penalty. With the base model, only its validation sample can be used."""
        base_probabilities = self._baseline.probabilities if should_use_base else None
        row_indexes = self._baseline.row_indexes if should_use_base else np.arange(len(self._targets))
        sample_weights = self._baseline.sample_weights if should_use_base else np.ones(len(row_indexes))
        base_logits = np.zeros((len(row_indexes), self._is_labelled.sum()))
        if base_probabilities is not None:
            base_logits = compute_log_probabilities(base_probabilities[:, self._is_labelled])
        for inverse_penalty, logits in self._out_of_fold_logits.items():
            stacking_data = _StackingData(
                logits[row_indexes], base_logits, self._encoded_targets[row_indexes], sample_weights
            )
            probabilities = _predict_out_of_fold(stacking_data, self._folds[row_indexes])
            probabilities = apply_outlier_smoothing(
                probabilities, self._is_labelled, base_probabilities, self._is_inlier[row_indexes]
            )
            predictions = ValidationPredictions(row_indexes, probabilities, self._targets[row_indexes], sample_weights)
            yield _HeadCandidate(inverse_penalty, stacking_data, predictions)

    @cached_property
    def _out_of_fold_logits(self) -> dict[float, Float64Array]:
        """The classifier's logits by inverse penalty, each of shape `(example_count, labelled_class_count)`."""
        logits = {penalty: np.empty((len(self._targets), self._is_labelled.sum())) for penalty in _INVERSE_PENALTIES}
        for inverse_penalty, is_held_out in product(_INVERSE_PENALTIES, _list_fold_masks(self._folds)):
            weights, biases = self._fit_classifier(np.flatnonzero(~is_held_out), inverse_penalty)
            logits[inverse_penalty][is_held_out] = self._vectors[is_held_out] @ weights + biases
        return logits

    def _fit_classifier(self, row_indexes: IndexArray, inverse_penalty: float) -> tuple[Float64Array, Float64Array]:
        """Return weights of shape `(dimension, labelled_class_count)` and biases; zero for a class without rows."""
        vectors, class_count = self._vectors[row_indexes], self._is_labelled.sum()
        # Near-duplicate texts have a small variance. Standardising prevents the penalty from suppressing it.
        mean, scale = vectors.mean(axis=0), np.sqrt(vectors.var(axis=0).sum()) + _MIN_SCALE
        features = ((np.vstack([vectors, *self._option_embeddings.values()]) - mean) / scale).astype(np.float32)
        targets = [*self._encoded_targets[row_indexes], *self._option_embeddings]
        classifier = LogisticRegression(alpha=1 / inverse_penalty, max_iter=1000).fit(features, targets)
        # A binary classifier has one row of coefficients, which is split between the two classes.
        multipliers = np.array([-0.5, 0.5]) if len(classifier.classes_) == 2 else 1.0
        weights, biases = np.zeros((features.shape[1], class_count)), np.zeros(class_count)
        weights[:, classifier.classes_] = classifier.coef_.T * multipliers
        biases[classifier.classes_] = classifier.intercept_ * multipliers
        # Logits grow with `inverse_penalty`, and the stacking prior assumes a common scale.
        logit_scale = float((features[: len(row_indexes)] @ weights).std(axis=0).mean()) + _MIN_SCALE
        return weights / scale / logit_scale, (biases - mean @ weights / scale) / logit_scale


def _fit_stacking_weights(data: _StackingData) -> Float64Array:
    """Fit the maximum a posteriori weights. The prior mean is the base model alone, if `data` uses it.

    Returns:
        The classifier's weight, the base model's weight and, up to `_MAX_CLASSES_WITH_BIAS` classes, a bias per class.
    """
    class_count = data.classifier_logits.shape[1]
    bias_count = class_count if class_count <= _MAX_CLASSES_WITH_BIAS else 0
    prior_mean = np.array([0.0, float(data.base_logits.any()), *[0.0] * bias_count])
    penalties = np.array([_CLASSIFIER_PENALTY, _BASE_PENALTY, *[_BIAS_PENALTY] * bias_count])
    target_indexes = (np.arange(len(data.targets)), data.targets)

    def compute_loss_and_gradient(weights: Float64Array) -> tuple[float, Float64Array]:
        probabilities, offsets = data.predict_probabilities(weights), weights - prior_mean
        loss = -float(data.sample_weights @ np.log(np.maximum(probabilities[target_indexes], np.finfo(float).tiny)))
        probabilities[target_indexes] -= 1
        residuals = probabilities * data.sample_weights[:, None]
        weight_gradient = [np.vdot(residuals, data.classifier_logits), np.vdot(residuals, data.base_logits)]
        gradient = np.array([*weight_gradient, *residuals.sum(0)[:bias_count]])
        return loss + penalties @ offsets**2 / 2, gradient + penalties * offsets

    # A classifier that is worse than chance out of fold has fitted noise, so its weight must not become negative.
    bounds = [(0, None), *[(None, None)] * (1 + bias_count)]
    return np.asarray(minimize(compute_loss_and_gradient, prior_mean, jac=True, method="L-BFGS-B", bounds=bounds).x)


def _predict_out_of_fold(data: _StackingData, folds: IndexArray) -> Float64Array:
    """Return each row's probabilities under stacking weights that were fitted on the other folds."""
    probabilities = np.empty_like(data.classifier_logits)
    for is_held_out in _list_fold_masks(folds):
        weights = _fit_stacking_weights(data.select_rows(~is_held_out))
        probabilities[is_held_out] = data.select_rows(is_held_out).predict_probabilities(weights)
    return probabilities


def _fit_outlier_detector(
    embeddings: TextEmbeddings, targets: IndexArray, folds: IndexArray
) -> tuple[OutlierDetector, BooleanMask]:
    """Return a detector that accepts `_INLIER_QUANTILE` of held-out rows, and the out-of-fold inlier mask."""
    fold_detectors = [
        (mask, _fit_unbounded_detector(embeddings[~mask], targets[~mask])) for mask in _list_fold_masks(folds)
    ]
    distances = np.concatenate([detector.compute_distances(embeddings[mask]) for mask, detector in fold_detectors])
    max_distance = np.array(np.quantile(distances, _INLIER_QUANTILE, method="higher"))
    is_inlier = np.empty(len(folds), bool)
    for mask, detector in fold_detectors:
        is_inlier[mask] = replace(detector, max_distance=max_distance).compute_inlier_mask(embeddings[mask])
    return replace(_fit_unbounded_detector(embeddings, targets), max_distance=max_distance), is_inlier


def _fit_unbounded_detector(embeddings: TextEmbeddings, targets: IndexArray) -> OutlierDetector:
    """Fit a detector without a distance limit. The covariance is shrunk, as rows may be fewer than dimensions."""
    eigenvalues, eigenvectors = np.linalg.eigh(np.cov(embeddings.vectors.T))
    class_sums = np.column_stack([embeddings.vectors[targets == target].sum(axis=0) for target in np.unique(targets)])
    token_limit = _LENGTH_MULTIPLIER * np.quantile(embeddings.token_counts, _LENGTH_QUANTILE)
    return OutlierDetector(
        mean=embeddings.vectors.mean(axis=0),
        whitening=eigenvectors / np.sqrt(eigenvalues + _COVARIANCE_SHRINKAGE * eigenvalues.mean() + 1e-9),
        max_distance=np.array(np.inf),
        class_centroids=class_sums / np.linalg.norm(class_sums, axis=0),
        max_token_count=np.array(max(_MIN_TOKEN_LIMIT, token_limit), float),
    )


def _assign_stratified_folds(examples: Sequence[TrainingExample]) -> IndexArray:
    """Return each example's fold, round-robin within a class. Examples with the same digest are in one fold."""
    target_by_digest = {example.digest: example.target for example in examples}
    fold_count = min(_MAX_FOLD_COUNT, int(np.bincount(list(target_by_digest.values())).max()))
    sorted_digests = sorted(target_by_digest, key=target_by_digest.__getitem__)
    fold_by_digest = {digest: index % fold_count for index, digest in enumerate(sorted_digests)}
    return np.array([fold_by_digest[example.digest] for example in examples])


def _list_fold_masks(folds: IndexArray) -> list[BooleanMask]:
    return [folds == fold for fold in np.unique(folds)]


def _sample_validation_rows(targets: IndexArray) -> tuple[IndexArray, Float64Array]:
    """Sample round-robin over classes, so that rare ones are included. Return the indexes and the sample weights."""
    ranks_in_class = np.empty(len(targets))
    for target in np.unique(targets):
        ranks_in_class[targets == target] = np.arange((targets == target).sum())
    row_indexes = np.sort(np.argsort(ranks_in_class, kind="stable")[:_MAX_VALIDATION_ROWS])
    sample_weights = (
        np.bincount(targets)[targets[row_indexes]] / np.bincount(targets[row_indexes])[targets[row_indexes]]
    )
    return row_indexes, sample_weights / sample_weights.mean()
