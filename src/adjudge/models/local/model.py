"""`LocalModel`, the embedded model. numpy and onnxruntime are imported only when the weights are loaded."""

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from adjudge.core.errors import AdjudgeError, InputError, ModelError
from adjudge.core.questions import Usage
from adjudge.models.base import BaseModel, Device, Estimate, Reply, Request
from adjudge.models.local.artifacts import (
    EMBEDDER_REPOSITORY,
    GRAPH_VERSION,
    PINNED_REPOSITORIES,
    SMALL_REPOSITORY,
    ModelDirectory,
    ModelSource,
    Precision,
    compute_short_digest,
    get_home_directory,
    install_embedder,
    install_nli_model,
    is_multilingual_installed,
    read_fingerprint,
    resolve_source,
    translate_setup_errors,
)
from adjudge.models.local.text import render_state

if TYPE_CHECKING:
    from adjudge.models.local.inference import Embedder, ModelPool
    from adjudge.models.local.stages import StageRouter

FAST_MODEL_NAME = "local-fast"
_DEFAULT_NAME = "deberta-v3-large-two-stage"
# Filters run once per question, so `estimate` skips them above this product of question count and state length.
_MAX_FILTERED_CHARACTERS = 2_000_000

EDITION = 2
"""Increment when a change to this package or to a pinned revision can change an answer.

That invalidates users' caches and certificates.
"""


class LocalModel(BaseModel):
    """A natural language inference (entailment) model that runs on this machine.

    The weights are downloaded and loaded lazily, on the first request. `download` and `warm` do so eagerly.

    Args:
        source: `None` for the default model, in which a small model screens for a large one; "local-fast" for the
            small model alone; a Hugging Face repository (`owner/name` or `owner/name@revision`); or a directory
            with the same layout.
        precision: "int8" quantises a DeBERTa-v3 model. "fp32" runs it unquantised, at about half the speed.
        device: "cpu" or "cuda". "cuda" implies "fp32", because the int8 operators exist only for CPUs.
        multilingual: Whether a multilingual model answers texts in other languages. By default it does if
            `adjudge download --multilingual` has installed it. It does not apply to a model of your own.

    Raises:
        InputError: `precision` or `device` is not one of these values.
    """

    provider = "local"
    batch_size = 128

    def __init__(
        self,
        source: str | None = None,
        *,
        precision: Precision = "int8",
        device: Device = "cpu",
        multilingual: bool | None = None,
    ) -> None:
        _validate_option("precision", precision, get_args(Precision))
        _validate_option("device", device, get_args(Device))
        is_fast = source in (FAST_MODEL_NAME, SMALL_REPOSITORY.name)
        self.name = Path(SMALL_REPOSITORY.name).name if is_fast else source or _DEFAULT_NAME
        source = SMALL_REPOSITORY.name if is_fast else source
        self._multilingual = multilingual
        self.source_name, self._device = source, device
        self.precision: Precision = precision if device == "cpu" else "fp32"

    def answer(self, requests: Sequence[Request], /) -> Sequence[Reply | ModelError]:
        """Answer requests in shared batches, loading the model on the first call.

        Args:
            requests: The states and their questions.

        Returns:
            A reply or an error for each request, in order.

        Raises:
            ModelUnavailable: The model cannot be downloaded or loaded.
            AdjudgeError: Any other adjudge error is propagated, and fails all of `requests`.
        """
        from adjudge.models.local.guards import answer_plans, plan_request

        try:
            return answer_plans(list(map(plan_request, requests)), self._answer_subrequests)
        except AdjudgeError:
            raise
        except Exception as error:  # tokenizers and onnxruntime raise bare Exception.
            if len(requests) == 1:
                return [ModelError(f"The embedded model could not process this request: {error}")]
        # Retry each request separately, so that only the invalid request fails.
        return [self.answer([request])[0] for request in requests]

    def version(self) -> str:
        """Identify the weights and every setting that can change an answer.

        Returns:
            The version that each reply reports. A `source` other than the default is installed to compute it.

        Raises:
            ModelUnavailable: `source` cannot be installed.
        """
        return self._version

    def estimate(self, request: Request) -> Estimate:
        """Estimate the size of a request without loading the model.

        Args:
            request: A state and its questions.

        Returns:
            The approximate input token count, and a cost of 0.
        """
        from adjudge.models.local.estimation import estimate_input_tokens
        from adjudge.models.local.guards import plan_request

        is_oversized = len(request.questions) * len(render_state(request.state)) > _MAX_FILTERED_CHARACTERS
        subrequests = [request] if is_oversized else plan_request(request).subrequests
        return Estimate(sum(map(estimate_input_tokens, subrequests)), cost=0.0)

    def to_device(self, device: Device) -> LocalModel:
        """Select the device to run on.

        Args:
            device: "cpu" or "cuda".

        Returns:
            This model if it already uses `device`, and otherwise a new one with the same `source`.
        """
        if device == self._device:
            return self
        return LocalModel(self.source_name, precision=self.precision, device=device, multilingual=self._is_multilingual)

    def download(self) -> Path:
        """Download and install the model's files, so that later calls require no network access.

        Returns:
            The directory that contains them. To use a copy on another machine, set `ADJUDGE_HOME` to the copy.

        Raises:
            ModelUnavailable: The download or the installation failed.
        """
        with translate_setup_errors(self.name):
            for stages in self._stage_router.list_stages():
                for source in stages.list_nli_sources():
                    install_nli_model(source, self.precision)
                install_embedder(stages.embedder)
        return get_home_directory()

    def warm(self) -> None:
        """Load the weights eagerly, before the first request."""
        from adjudge.models.local.language import load_identifier

        self._install_models()
        load_identifier()
        for stages in self._stage_router.list_stages():
            for source in stages.list_nli_sources():
                self._model_pool.load_nli_model(source)
            self._model_pool.load_embedder(stages.embedder)

    def close(self) -> None:
        """Free the memory of the weights. A later request loads them again."""
        if "_model_pool" in vars(self):
            self._model_pool.unload_models()

    def load_embedder(self) -> Embedder:
        """Load the sentence embedding model, which choices and learned models use.

        Returns:
            The embedder, which is reused until `close`.

        Raises:
            ModelUnavailable: It cannot be downloaded or loaded.
        """
        return self._model_pool.load_embedder(EMBEDDER_REPOSITORY)

    def __reduce__(self) -> tuple[Any, ...]:
        options = {"precision": self.precision, "device": self._device, "multilingual": self._is_multilingual}
        return partial(LocalModel, **options), (self.source_name,)  # type: ignore[arg-type]

    @cached_property
    def _model_source(self) -> ModelSource | None:
        return None if self.source_name is None else resolve_source(self.source_name)

    @cached_property
    def _is_multilingual(self) -> bool:
        if self.source_name not in (None, SMALL_REPOSITORY.name):
            return False
        return is_multilingual_installed() if self._multilingual is None else self._multilingual

    @cached_property
    def _stage_router(self) -> StageRouter:
        from adjudge.models.local.stages import build_router

        return build_router(self._model_source, self._is_multilingual)

    @cached_property
    def _version(self) -> str:
        source, weights_id = self._model_source, self.source_name
        if source and source not in PINNED_REPOSITORIES:
            with translate_setup_errors(self.name):
                weights_id = read_fingerprint(install_nli_model(source, self.precision))
        digest = compute_short_digest(weights_id, self._device, GRAPH_VERSION, EDITION)
        name = Path(source.name).name if source else _DEFAULT_NAME
        return f"{name}{'-multilingual' if self._is_multilingual else ''}-{self.precision}-{digest}"

    @property
    def _model_pool(self) -> ModelPool:
        from adjudge.models.local.inference import ModelPool

        # Unlike cached_property, setdefault gives concurrent first calls the same pool.
        pool: ModelPool = vars(self).get("_model_pool") or vars(self).setdefault(
            "_model_pool", ModelPool(self.precision, self._device)
        )
        return pool

    def _install_models(self) -> None:
        """Install every stage and embedder before the first answer, so that no later request requires the network."""
        if not self._model_pool.is_loaded and not isinstance(self._model_source, ModelDirectory):
            self.download()

    def _answer_subrequests(self, requests: Sequence[Request]) -> list[Reply | ModelError]:
        from adjudge.models.local.pipeline import score_requests
        from adjudge.models.local.scoring import QuestionScorer

        self._install_models()
        return [
            result.error or Reply(self.version(), result.values, Usage(sum(result.token_count_by_input.values())))
            for result in score_requests(requests, self._stage_router, self._model_pool, QuestionScorer.compute_answer)
        ]


def _validate_option(name: str, value: object, allowed_values: tuple[str, ...]) -> None:
    if value not in allowed_values:
        raise InputError(f"{name} must be {' or '.join(map(repr, allowed_values))}; got {value!r}.")
