"""Run ONNX text models: tokenization, batching by length, device selection and sentence embeddings."""

import gc
import math
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import batched, chain
from pathlib import Path
from typing import ClassVar

import numpy as np
import onnxruntime
import tokenizers
from cachetools import LRUCache
from numpy.typing import NDArray
from tokenizers import Encoding, normalizers

from adjudge.core.errors import ModelUnavailable
from adjudge.core.telemetry import HAS_ONNXRUNTIME_STARTED_TELEMETRY
from adjudge.models.base import Device
from adjudge.models.local.artifacts import (
    GRAPH_FILE,
    MULTILINGUAL_REPOSITORY,
    TOKENIZER_FILE,
    HubRepository,
    ModelSource,
    NliLabels,
    Precision,
    install_embedder,
    install_nli_model,
    read_config,
    translate_setup_errors,
)
from adjudge.models.local.text import MAX_SEQUENCE_LENGTH
from adjudge.storage.forks import ProcessLocal

type Float32Array = NDArray[np.float32]
type TokenizerInput = str | tuple[str, str]
type NliPair = tuple[str, str]
"""A premise and a hypothesis."""

type RowPredicate = Callable[[int], bool]
"""Returns whether the row at an index is still required. It is called immediately before its batch runs."""

_MAX_CPU_BATCH_TOKENS, _MAX_GPU_BATCH_TOKENS = 256, 8192
_MAX_CHUNK_ROWS = 2048
_CACHE_SIZE = 4096
_MULTILINGUAL_CONTRADICTION_INDEX = 2
# Each running batch allocates its activations, and attention memory is quadratic in the sequence length.
_MAX_THREADS, _MAX_LONG_ROW_THREADS = 16, 3
_CPU_PROVIDER, _CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"
_FATAL_LOG_SEVERITY = 4
_SPECIAL_TOKENS = ("[CLS]", "[SEP]", "[PAD]", "[UNK]", "[MASK]", "<s>", "</s>", "<pad>", "<unk>", "<mask>")


class Tokenizer:
    """A model's tokenizer, without padding or implicit truncation. Special tokens in the input are encoded as text."""

    def __init__(self, path: Path) -> None:
        tokenizer = tokenizers.Tokenizer.from_file(path)
        tokenizer.padding = tokenizer.truncation = None
        # A vocabulary may also list "[SEP]" as an ordinary token, so a space is inserted after normalisation.
        steps = [normalizers.Replace(token, f"{token[0]} {token[1:]}") for token in _SPECIAL_TOKENS]
        tokenizer.normalizer = normalizers.Sequence([tokenizer.normalizer, *steps] if tokenizer.normalizer else steps)
        self._tokenizer = tokenizer.compile()

    def encode_text(self, text: TokenizerInput, truncation_length: int | None = None) -> Encoding:
        truncation = tokenizers.Truncation(truncation_length) if truncation_length else None
        return self._tokenizer.encode(text, encode_special_tokens=True, truncation=truncation)

    def count_tokens(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False, encode_special_tokens=True))


@dataclass(frozen=True, slots=True)
class InferenceOutput:
    """The model's output for one row, and the row's sequence length."""

    values: Float32Array
    token_count: int


class OnnxRunner:
    """Runs an installed model in parallel batches. No thread outlives a call, so it is fork-safe.

    Args:
        directory: The installed model.
        device: The device to run on.
        reduce_output: Maps a row's raw output and sequence length to the values to return.
        truncation_length: The token count to truncate each row to, or `None` for no truncation.
    """

    def __init__(
        self,
        directory: Path,
        device: Device,
        reduce_output: Callable[[Float32Array, int], Float32Array] = lambda values, _: values,
        truncation_length: int | None = None,
    ) -> None:
        config = read_config(directory)
        self.tokenizer = Tokenizer(directory / TOKENIZER_FILE)
        self.max_sequence_length: int = min(MAX_SEQUENCE_LENGTH, config.get("max_position_embeddings", math.inf))
        self._pad_token_id: int = config.get("pad_token_id") or 0
        self._reduce_output, self._truncation_length = reduce_output, truncation_length
        self._session = _open_session(directory / GRAPH_FILE, device)
        self._input_names = [graph_input.name for graph_input in self._session.get_inputs()]
        self._thread_count = min(count_available_cpus(), _MAX_THREADS) if device == "cpu" else 1
        self._max_batch_tokens = _MAX_CPU_BATCH_TOKENS if device == "cpu" else _MAX_GPU_BATCH_TOKENS

    def run_inference(
        self, texts: Sequence[TokenizerInput], is_needed: RowPredicate | None = None
    ) -> list[InferenceOutput | None]:
        """Return one output per text, or `None` where `is_needed` returned false."""
        outputs: dict[int, InferenceOutput] = {}
        is_needed = is_needed or (lambda _: True)
        for chunk in batched(range(len(texts)), _MAX_CHUNK_ROWS, strict=False):
            indexes = filter(is_needed, chunk)
            rows = {index: self.tokenizer.encode_text(texts[index], self._truncation_length) for index in indexes}
            long_rows = {index: rows.pop(index) for index in list(rows) if len(rows[index]) > _MAX_CPU_BATCH_TOKENS}
            outputs |= self._run_rows(long_rows, is_needed, min(self._thread_count, _MAX_LONG_ROW_THREADS))
            outputs |= self._run_rows(rows, is_needed, self._thread_count)
        return [outputs.get(index) for index in range(len(texts))]

    def _run_rows(
        self, rows: dict[int, Encoding], is_needed: RowPredicate, thread_count: int
    ) -> dict[int, InferenceOutput]:
        def run_needed_rows(batch: list[int]) -> list[tuple[int, InferenceOutput]]:
            indexes = list(filter(is_needed, batch))
            outputs = self._run_batch([rows[index] for index in indexes]) if indexes else []
            return list(zip(indexes, outputs, strict=True))

        batches = _build_batches({index: len(row) for index, row in rows.items()}, thread_count, self._max_batch_tokens)
        if len(batches) <= 1:
            return dict(run_needed_rows(batches[0])) if batches else {}
        with ThreadPoolExecutor(thread_count, "adjudge-local") as pool:
            return dict(chain.from_iterable(pool.map(run_needed_rows, batches)))

    def _run_batch(self, rows: Sequence[Encoding]) -> list[InferenceOutput]:
        inputs = {
            "input_ids": _pad_rows([row.ids for row in rows], self._pad_token_id),
            "attention_mask": _pad_rows([row.attention_mask for row in rows], 0),
            "token_type_ids": _pad_rows([row.type_ids for row in rows], 0),
        }
        outputs = zip(self._session.run(None, {name: inputs[name] for name in self._input_names})[0], rows, strict=True)
        return [InferenceOutput(self._reduce_output(values, len(row)), len(row)) for values, row in outputs]


def _build_batches(lengths: dict[int, int], thread_count: int, max_tokens: int) -> list[list[int]]:
    """Group row indexes by length, longest first, into enough batches to occupy `thread_count` threads."""
    token_budget = min(max_tokens, sum(lengths.values()) // thread_count)
    batches: list[list[int]] = []
    for index in sorted(lengths, key=lengths.__getitem__, reverse=True):
        if batches and (len(batches[-1]) + 1) * lengths[batches[-1][0]] <= token_budget:
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches


def _pad_rows(rows: Sequence[list[int]], pad_value: int) -> NDArray[np.int64]:
    """Return an array of shape `(row_count, max_length)`."""
    max_length = max(map(len, rows))
    return np.array([row + [pad_value] * (max_length - len(row)) for row in rows], np.int64)


@dataclass(frozen=True, slots=True)
class EntailmentScore:
    """The uncalibrated log-odds of entailment against the other classes, and the pair's token count."""

    logit: float
    token_count: int


class NliModel:
    """An NLI model, which is installed if necessary."""

    def __init__(self, source: ModelSource, precision: Precision, device: Device) -> None:
        directory = install_nli_model(source, precision)
        self._labels = NliLabels.from_config(read_config(directory), directory.name)
        if source == MULTILINGUAL_REPOSITORY:
            # This model predicts neutral for most topic hypotheses, true or false, so that class is ignored.
            self._labels = replace(self._labels, other_indexes=[_MULTILINGUAL_CONTRADICTION_INDEX])
        self._runner = runner = OnnxRunner(directory, device)
        self.count_tokens = runner.tokenizer.count_tokens

        # A cached bound method would form a reference cycle, and retain the weights in memory after `close`.
        @lru_cache(_CACHE_SIZE)
        def get_max_premise_tokens(hypothesis: str) -> int:
            return runner.max_sequence_length - len(runner.tokenizer.encode_text(("", hypothesis)))

        self.get_max_premise_tokens = get_max_premise_tokens

    def score_pairs(
        self, pairs: Sequence[NliPair], is_needed: RowPredicate | None = None
    ) -> list[EntailmentScore | None]:
        """Return each pair's score, or `None` where `is_needed` returned false. Pairs are never truncated."""
        return [
            EntailmentScore(self._compute_log_odds(output.values), output.token_count) if output else None
            for output in self._runner.run_inference(pairs, is_needed)
        ]

    def _compute_log_odds(self, logits: Float32Array) -> float:
        return float(logits[self._labels.entailment_index] - np.logaddexp.reduce(logits[self._labels.other_indexes]))


class Embedder:
    """An installed sentence embedding model."""

    def __init__(self, directory: Path, device: Device = "cpu") -> None:
        self._runner = OnnxRunner(directory, device, _compute_normalized_mean, MAX_SEQUENCE_LENGTH)
        self.count_tokens = self._runner.tokenizer.count_tokens
        # A forked child could inherit a held lock and a partly updated cache.
        self._topic_cache = ProcessLocal(lambda: (threading.Lock(), LRUCache[str, Float32Array](_CACHE_SIZE)))

    def embed_texts(self, texts: Sequence[str], is_needed: RowPredicate | None = None) -> list[Float32Array | None]:
        """Return a unit vector for the first 512 tokens of each text, or `None` where `is_needed` returned false."""
        return [output.values if output else None for output in self._runner.run_inference(texts, is_needed)]

    def embed_topics(self, topics: Sequence[str]) -> dict[str, Float32Array]:
        """Return the unit vector of each topic of a choice. Topics repeat across requests, so they are cached."""
        lock, cache = self._topic_cache.get_or_create_value()
        with lock:
            vectors = {topic: cache[topic] for topic in topics if topic in cache}
        if missing_topics := [topic for topic in topics if topic not in vectors]:
            topic_vectors = zip(missing_topics, self.embed_texts(missing_topics), strict=True)
            vectors |= {topic: vector for topic, vector in topic_vectors if vector is not None}
            with lock:
                cache.update(vectors)
        return vectors


class ModelPool:
    """Installs and loads each model on first use, and retains it until `unload_models`. Thread-safe."""

    _loaded_pools: ClassVar[weakref.WeakSet[ModelPool]] = weakref.WeakSet()

    def __init__(self, precision: Precision, device: Device) -> None:
        require_device(device)
        self._precision, self._device = precision, device
        # A forked child could inherit the lock from a thread that does not exist in the child.
        self._lock = ProcessLocal(threading.Lock)
        self._nli_models: dict[ModelSource, NliModel] = {}
        self._embedders: dict[HubRepository, Embedder] = {}

    def load_nli_model(self, source: ModelSource) -> NliModel:
        def create_model() -> NliModel:
            return NliModel(source, self._precision, self._device)

        return self._nli_models.get(source) or self._load_model(self._nli_models, source, create_model)

    def load_embedder(self, repository: HubRepository) -> Embedder:
        def create_model() -> Embedder:
            return Embedder(install_embedder(repository), self._device)

        return self._embedders.get(repository) or self._load_model(self._embedders, repository, create_model)

    @property
    def is_loaded(self) -> bool:
        return bool(self._nli_models)

    def unload_models(self) -> None:
        if self._nli_models or self._embedders:
            self._nli_models, self._embedders = {}, {}
            self._loaded_pools.discard(self)
            _trim_heap()

    def _load_model[S: ModelSource, M](self, models: dict[S, M], source: S, create_model: Callable[[], M]) -> M:
        with self._lock.get_or_create_value(), translate_setup_errors(source.name):
            if (model := models.get(source)) is None:
                if self._loaded_pools and self not in self._loaded_pools and gc.isenabled():
                    # A Judge that was discarded without `close` is cyclic garbage, and its weights do not count
                    # towards the collector's thresholds. Free them before loading another copy.
                    gc.collect()
                    _trim_heap()
                model = models[source] = create_model()
                self._loaded_pools.add(self)
            return model


def _trim_heap() -> None:
    """Return freed memory to the OS. glibc otherwise retains about 250 MB for each thread that loaded a model."""
    import ctypes

    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)


def _compute_normalized_mean(token_embeddings: Float32Array, length: int) -> Float32Array:
    """Reduce shape `(padded_length, dimension)` to a unit vector of shape `(dimension,)`."""
    mean = token_embeddings[:length].mean(axis=0)
    return np.asarray(mean / np.linalg.norm(mean))


def require_device(device: Device) -> None:
    """Raise `ModelUnavailable` if the installed onnxruntime has no execution provider for `device`."""
    if device == "cuda" and _CUDA_PROVIDER not in onnxruntime.get_available_providers():
        raise ModelUnavailable(
            "Device 'cuda' requires onnxruntime-gpu instead of onnxruntime. Install it, or use 'cpu'."
        )


def _open_session(graph_path: Path, device: Device) -> onnxruntime.InferenceSession:
    """Open a single-threaded session on `device`, with no fallback to another device."""
    require_device(device)
    # The Windows ETW backend ignores ORT_DISABLE_TELEMETRY, as does an onnxruntime that was imported earlier.
    onnxruntime.disable_telemetry_events()
    if HAS_ONNXRUNTIME_STARTED_TELEMETRY:
        warnings.warn(
            "onnxruntime was imported before adjudge, so it has started its telemetry. Its events are now "
            "disabled, but it may send the initialization event and has stored a device id. Import adjudge "
            "first, or set ORT_DISABLE_TELEMETRY=1.",
            RuntimeWarning,
            stacklevel=2,
        )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = _FATAL_LOG_SEVERITY
    # onnxruntime caches one memory pattern per input shape, and batches have hundreds of shapes.
    options.enable_mem_pattern = False
    if device == "cpu":
        return onnxruntime.InferenceSession(graph_path, options, [_CPU_PROVIDER])
    onnxruntime.preload_dlls()
    # TF32 is less precise than the CPU arithmetic that the calibration was fitted on.
    session = onnxruntime.InferenceSession(graph_path, options, [(_CUDA_PROVIDER, {"use_tf32": 0}), _CPU_PROVIDER])
    if _CUDA_PROVIDER not in session.get_providers():
        raise ModelUnavailable(
            "CUDA could not be started. Check the GPU, its driver, and that the CUDA and cuDNN versions match "
            "onnxruntime-gpu; or use device 'cpu'."
        )
    session.disable_fallback()
    return session


def count_available_cpus(
    cgroup_root: Path = Path("/sys/fs/cgroup"), membership_file: Path = Path("/proc/self/cgroup")
) -> int:
    """Return the CPU count of the affinity mask, limited by the quotas of this process's cgroups and their parents."""
    cgroups = [Path(line.split(":", 2)[-1].lstrip("/")) for line in _read_fields(membership_file)]
    paths = {Path(), *cgroups, *(parent for cgroup in cgroups for parent in cgroup.parents)}
    quotas = [_read_cpu_quota(root / path) for root in (cgroup_root, cgroup_root / "cpu") for path in paths]
    return max(1, math.ceil(min(os.process_cpu_count() or 1, *quotas)))


def _read_cpu_quota(cgroup: Path) -> float:
    v1_fields = _read_fields(cgroup / "cpu.cfs_quota_us") + _read_fields(cgroup / "cpu.cfs_period_us")
    match _read_fields(cgroup / "cpu.max") or v1_fields:
        case [quota, period] if quota.isdigit():
            return int(quota) / int(period)
    return math.inf


def _read_fields(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
