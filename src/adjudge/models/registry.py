"""Resolve the `model` argument, which is a name or an object, to a `BaseModel`."""

import copy
import os
from collections.abc import Callable, Sequence

from adjudge.core.errors import InputError, ModelError, ModelUnavailable
from adjudge.core.formatting import format_option
from adjudge.models.base import BaseModel, Model, Reply, Request
from adjudge.models.hosted import OpenAI, OpenRouter, TypeSafe
from adjudge.models.hosted.model import HostedModel
from adjudge.models.hosted.rate_limit import validate_seconds
from adjudge.models.learned import LearnedModel, is_learned_model_directory
from adjudge.models.local import FAST_MODEL_NAME, LocalModel
from adjudge.models.local.artifacts import (
    PINNED_REPOSITORIES,
    SMALL_REPOSITORY,
    is_nli_model_installed,
    resolve_source,
)

_HOSTED_MODEL_CLASSES: dict[str, Callable[[str], HostedModel]] = {
    model_class.provider: model_class for model_class in (TypeSafe, OpenRouter, OpenAI)
}
MODEL_NAME_FORMATS = (
    "local, local-fast, local/<repository or directory>, typesafe/<name>, openrouter/<name> or openai/<name>"
)


def get_default_model_name() -> str:
    """Return the value of `ADJUDGE_MODEL`, or "local" if it is unset or blank."""
    return os.environ.get("ADJUDGE_MODEL", "").strip() or "local"


def is_embedded_model_name(name: str) -> bool:
    return name == FAST_MODEL_NAME or name.partition("/")[0] == "local"


def get_default_embedded_model_name() -> str:
    """Return the value of `ADJUDGE_MODEL` if it names an embedded model, and otherwise "local"."""
    return name if is_embedded_model_name(name := get_default_model_name()) else "local"


def format_model_argument(model: BaseModel) -> str:
    """Return the value of `--model` that selects `model`. The `full_name` of a built-in embedded model does not."""
    if isinstance(model, LocalModel):
        return {None: "local", SMALL_REPOSITORY.name: FAST_MODEL_NAME}.get(model.source_name, model.full_name)
    return model.full_name


def is_version_available(model: LocalModel | LearnedModel) -> bool:
    """Return whether `model.version()` installs nothing. The version of a user's model hashes its installed files."""
    model = model.base_model if isinstance(model, LearnedModel) else model
    if model.source_name is None or model.source_name in (repository.name for repository in PINNED_REPOSITORIES):
        return True
    try:
        return is_nli_model_installed(resolve_source(model.source_name), model.precision)
    except ModelUnavailable, OSError:
        return False


def resolve_model(model: str | Model | None, *, timeout: float | None, concurrency: int | None) -> BaseModel:
    """Return the `BaseModel` for a name or an object, without loading it or sending a request."""
    if model is None:
        model = get_default_model_name()
    if isinstance(model, str):
        model = _create_model(model)
    if timeout is not None:
        timeout = validate_seconds(timeout, "timeout")
        if isinstance(model, HostedModel):
            model = copy.copy(model)
            model.timeout = timeout
    if isinstance(model, BaseModel):
        return model
    if isinstance(model, Model):
        return _ModelAdapter(model, concurrency or 1)
    raise InputError(f"model= must be a name or an object with an answer() method; got {type(model).__name__}.")


def _create_model(name: str) -> BaseModel:
    provider, _, model_name = name.partition("/")
    if name == FAST_MODEL_NAME:
        return LocalModel(name)
    if provider == "local":
        is_learned = model_name and is_learned_model_directory(model_name)
        return LearnedModel(model_name) if is_learned else LocalModel(model_name or None)
    if provider in _HOSTED_MODEL_CLASSES and model_name:
        return _HOSTED_MODEL_CLASSES[provider](model_name)
    raise InputError(
        f'There is no model "{name}". Use {MODEL_NAME_FORMATS}. '
        f"For another server, set the URL of a SystemOne model with {format_option('base_url')}."
    )


class _ModelAdapter(BaseModel):
    """Adapts an object that has only `answer`. At most `concurrency` threads call it concurrently."""

    def __init__(self, model: Model, concurrency: int) -> None:
        self._model, self._concurrency = model, concurrency
        self.name = type(model).__name__
        self.endpoint = f"{type(model).__module__}.{type(model).__qualname__}"
        self.batch_size = 32 if concurrency == 1 else 1

    def answer(self, requests: Sequence[Request], /) -> Sequence[Reply | ModelError]:
        return self._model.answer(requests)

    def get_capacity(self) -> int:
        return self._concurrency
