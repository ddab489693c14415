"""A classifier head for one question: its input embeddings, its predictions and its safetensors format.

Inference requires only numpy. A head's classes are in the order of `get_class_labels`.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load, save

from adjudge.core.errors import ModelError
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
)
from adjudge.core.serialization import State
from adjudge.models.learned.storage import get_class_labels
from adjudge.models.local.calibration import UNTRUSTED_CONFIDENCE, list_probabilities
from adjudge.models.local.text import MAX_WINDOW_TOKENS, render_state, split_windows

if TYPE_CHECKING:
    from adjudge.models.local.inference import Embedder

type Float64Array = NDArray[np.float64]
type IndexArray = NDArray[np.intp]
type BooleanMask = NDArray[np.bool_]

_DIGEST_BYTES = 12
_MIN_PROBABILITY = 1e-4
# The centroid similarity that makes a text an inlier. Templated training rows make `max_distance` too small.
_MIN_CENTROID_SIMILARITY = 0.5

OUTLIER_GUARD = Guard(
    "outlier", "The text differs from the rows that the model learned from. Label similar rows, and learn again."
)
UNLABELLED_CLASS_GUARD = Guard(
    "unlabelled_class", "The most probable option or level had no labelled rows. Label some, and learn again."
)

# Field name to safetensors key. The keys are stored data and must not change.
_HEAD_KEYS = {
    "weights": "weights",
    "biases": "biases",
    "base_weight": "plain_weight",
    "is_labelled": "labelled",
    "digests": "digests",
}
_DETECTOR_KEYS = {
    "mean": "centre",
    "whitening": "whitening",
    "max_distance": "reach",
    "class_centroids": "landmarks",
    "max_token_count": "longest",
}


@dataclass(frozen=True)
class TextEmbeddings:
    """Unit `vectors` of shape `(row_count, dimension)`, and `token_counts` of shape `(row_count,)`."""

    vectors: Float64Array
    token_counts: IndexArray

    def __getitem__(self, rows: IndexArray | BooleanMask | slice) -> TextEmbeddings:
        return TextEmbeddings(self.vectors[rows], self.token_counts[rows])


@dataclass(frozen=True)
class OutlierDetector:
    """Detects texts outside the training distribution.

    Attributes:
        mean: The mean training embedding, of shape `(dimension,)`.
        whitening: The transform whose output norm is the Mahalanobis distance, of shape `(dimension, dimension)`.
        max_distance: The scalar distance above which a text is an outlier, unless it is similar to a centroid.
        class_centroids: The normalised mean embedding of each class, of shape `(dimension, labelled_class_count)`.
        max_token_count: The scalar length above which any text is an outlier.
    """

    mean: Float64Array
    whitening: Float64Array
    max_distance: Float64Array
    class_centroids: Float64Array
    max_token_count: Float64Array

    def compute_distances(self, embeddings: TextEmbeddings) -> Float64Array:
        return np.asarray(np.linalg.norm(_multiply_matrices(embeddings.vectors - self.mean, self.whitening), axis=1))

    def compute_inlier_mask(self, embeddings: TextEmbeddings) -> BooleanMask:
        is_inlier = _multiply_matrices(embeddings.vectors, self.class_centroids).max(axis=1) >= _MIN_CENTROID_SIMILARITY
        is_inlier[~is_inlier] = self.compute_distances(embeddings[~is_inlier]) <= self.max_distance
        return np.asarray(is_inlier & (embeddings.token_counts <= self.max_token_count))


@dataclass(frozen=True)
class ClassifierHead:
    """A linear classifier of a text's embedding and the base model's log-probabilities.

    Attributes:
        weights: Shape `(dimension, labelled_class_count)`.
        biases: Shape `(labelled_class_count,)`.
        base_weight: The scalar weight of the base model's log-probabilities.
        is_labelled: Whether each class occurs in the training labels, of shape `(class_count,)`.
        digests: The state digest of each training example, of shape `(example_count, 12)`.
        outlier_detector: Selects the rows whose probabilities are smoothed.
    """

    weights: Float64Array
    biases: Float64Array
    base_weight: Float64Array
    is_labelled: BooleanMask
    digests: NDArray[np.uint8]
    outlier_detector: OutlierDetector

    @property
    def needs_base_model(self) -> bool:
        return bool(self.base_weight) or not self.is_labelled.all()

    def predict_probabilities(
        self, embeddings: TextEmbeddings, base_probabilities: Float64Array | None
    ) -> tuple[Float64Array, list[Guard | None]]:
        """Return the probabilities, and for each row the guard that smoothed it, if any.

        The probabilities and `base_probabilities` have the shape `(row_count, class_count)`.
        """
        logits = self._compute_embedding_logits(embeddings)
        if base_probabilities is not None:
            logits += self.base_weight * compute_log_probabilities(base_probabilities[:, self.is_labelled])
        is_inlier = self.outlier_detector.compute_inlier_mask(embeddings)
        probabilities = apply_outlier_smoothing(
            compute_softmax(logits), self.is_labelled, base_probabilities, is_inlier
        )
        is_labelled = self.is_labelled[probabilities.argmax(axis=1)]
        return probabilities, [
            UNLABELLED_CLASS_GUARD if not is_row_labelled else None if is_row_inlier else OUTLIER_GUARD
            for is_row_labelled, is_row_inlier in zip(is_labelled.tolist(), is_inlier.tolist(), strict=True)
        ]

    def find_most_probable_row(self, embeddings: TextEmbeddings, class_index: int) -> int:
        """Return the index of the row whose embedding gives a labelled class the highest probability."""
        # No smoothing: a sentence is often an outlier of a head that was trained on longer texts.
        probabilities = compute_softmax(self._compute_embedding_logits(embeddings))
        return int(probabilities[:, self.is_labelled[:class_index].sum()].argmax())

    def to_bytes(self) -> bytes:
        arrays = {key: getattr(self, name) for name, key in _HEAD_KEYS.items()}
        arrays |= {key: getattr(self.outlier_detector, name) for name, key in _DETECTOR_KEYS.items()}
        return bytes(save({key: _to_storage_array(array) for key, array in arrays.items()}))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        arrays = load(data)
        detector = OutlierDetector(**{name: arrays[key] for name, key in _DETECTOR_KEYS.items()})
        return cls(**{name: arrays[key] for name, key in _HEAD_KEYS.items()}, outlier_detector=detector)

    def _compute_embedding_logits(self, embeddings: TextEmbeddings) -> Float64Array:
        return _multiply_matrices(embeddings.vectors, self.weights) + self.biases


def embed_states(
    embedder: Embedder, states: Sequence[State], is_needed: Callable[[int], bool] | None = None
) -> TextEmbeddings:
    """Embed each state as the normalised mean of its windows' embeddings, so that no text is truncated.

    Args:
        embedder: The sentence embedding model.
        states: At least one state.
        is_needed: Called before each window is embedded.

    Returns:
        One row per state.

    Raises:
        ModelError: `is_needed` returned false.
    """
    texts = [render_state(state) for state in states]
    token_counts = [embedder.count_tokens(text) for text in texts]
    windows_by_text = [
        [text] if token_count <= MAX_WINDOW_TOKENS else split_windows(text, embedder.count_tokens, MAX_WINDOW_TOKENS)
        for text, token_count in zip(texts, token_counts, strict=True)
    ]
    vectors = embedder.embed_texts([window for windows in windows_by_text for window in windows], is_needed)
    if any(vector is None for vector in vectors):
        raise ModelError("The request was cancelled before its text was embedded.")
    vector_sums = np.add.reduceat(np.array(vectors, np.float64), np.cumsum([0, *map(len, windows_by_text[:-1])]))
    return TextEmbeddings(vector_sums / np.linalg.norm(vector_sums, axis=1, keepdims=True), np.array(token_counts))


def compute_state_digest(state: State) -> bytes:
    """Hash a state, ignoring case, whitespace, punctuation and line order."""
    text = render_state(state).casefold()
    lines = sorted(filter(None, (" ".join(re.findall(r"\w+", line)) for line in text.splitlines())))
    return blake2b((" ".join(lines) or text).encode(), digest_size=_DIGEST_BYTES).digest()


def compute_log_probabilities(probabilities: Float64Array) -> Float64Array:
    return np.log(np.maximum(probabilities, _MIN_PROBABILITY))


def compute_softmax(logits: Float64Array) -> Float64Array:
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(exponentials / exponentials.sum(axis=1, keepdims=True))


def apply_outlier_smoothing(
    head_probabilities: Float64Array,
    is_labelled: BooleanMask,
    base_probabilities: Float64Array | None,
    is_inlier: BooleanMask,
) -> Float64Array:
    """Extend a head's probabilities to all classes, and smooth unreliable rows towards uniform.

    A class absent from training retains the base model's probability. Outliers, and rows that predict such a class,
    are smoothed so that they are uncertain under the default policy.

    Args:
        head_probabilities: Shape `(row_count, labelled_class_count)`.
        is_labelled: Shape `(class_count,)`.
        base_probabilities: Shape `(row_count, class_count)`, or `None` if the head does not use the base model.
        is_inlier: Shape `(row_count,)`.

    Returns:
        Probabilities of shape `(row_count, class_count)`.
    """
    probabilities = np.zeros((len(head_probabilities), len(is_labelled)))
    if base_probabilities is not None:
        probabilities += base_probabilities * ~is_labelled
    probabilities[:, is_labelled] = head_probabilities * np.maximum(0, 1 - probabilities.sum(axis=1, keepdims=True))
    weight = np.where(is_inlier & is_labelled[probabilities.argmax(axis=1)], 1, UNTRUSTED_CONFIDENCE)[:, None]
    return np.asarray(np.minimum(1, weight * probabilities + (1 - weight) / len(is_labelled)))


def get_probabilities(answer: Answer) -> list[float]:
    """Return an answer's probabilities in class order."""
    if isinstance(answer, ChoiceAnswer):
        return [probability for _, probability in sorted(answer.probabilities.items())]
    return list_probabilities(answer)


def build_answer(question: Question, probabilities: list[float], passage: Passage | None = None) -> Answer:
    """Build an answer from `probabilities` in class order."""
    if isinstance(question, NoulQuestion):
        return NoulAnswer(probabilities[0], passage)
    if isinstance(question, ChoiceQuestion):
        probability_by_key = dict(zip(get_class_labels(question), probabilities, strict=True))
        return ChoiceAnswer.from_probabilities({key: probability_by_key[key] for key in question.criteria}, passage)
    return ScoreAnswer.from_probabilities(probabilities, passage)


def _multiply_matrices(left: Float64Array, right: Float64Array) -> Float64Array:
    # `@` uses BLAS, whose threads then busy-wait on the CPUs that the next batch's embedding requires.
    return np.asarray(np.einsum("ij,jk->ik", left, right))


def _to_storage_array(array: NDArray[np.generic]) -> NDArray[np.generic]:
    return np.array(array, np.float32 if array.dtype == np.float64 else array.dtype, order="C")
