"""Download and install the embedded model's files.

A source is a Hugging Face repository or a local directory. It is installed once per user, as a directory with a
config, a tokenizer and an ONNX graph. `download_file` is the embedded model's only network access.
"""

import hashlib
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from adjudge.core.errors import AdjudgeError, ModelUnavailable

Precision = Literal["int8", "fp32"]

GRAPH_VERSION = 2
"""Increment when the exported graph changes, to invalidate installed graphs and cached answers."""

CONFIG_FILE = "config.json"
TOKENIZER_FILE = "tokenizer.json"
GRAPH_FILE = "model.onnx"
_FINGERPRINT_FILE = "fingerprint"

_METADATA_TIMEOUT_SECONDS = 10.0
_MAX_TIMEOUT_SECONDS = 24 * 3600
_ENTAILMENT_LABEL_PATTERN = re.compile(r"entail(ment|ed|s)?", re.I)


@dataclass(frozen=True, slots=True)
class HubRepository:
    """A model on Hugging Face. If `revision` is a branch, the first installed commit is pinned."""

    name: str
    revision: str = "main"

    def compute_cache_key(self) -> str:
        return compute_short_digest(self.name, self.revision)

    def resolve_file(self, name: str) -> Path | None:
        return download_file(self.name, self.revision, name)


@dataclass(frozen=True, slots=True)
class ModelDirectory:
    """A local directory with the layout of a Hugging Face repository."""

    name: str
    path: Path

    def compute_cache_key(self) -> str:
        """Hash each file's path, size and modification time, which is faster than hashing its content."""
        files = sorted(file for file in (*self.path.glob("*"), *self.path.glob("onnx/*")) if file.is_file())
        return compute_short_digest(*((file, file.stat().st_size, file.stat().st_mtime_ns) for file in files))

    def resolve_file(self, name: str) -> Path | None:
        return self.path / name if (self.path / name).is_file() else None


type ModelSource = HubRepository | ModelDirectory

SMALL_REPOSITORY = HubRepository(
    "MoritzLaurer/deberta-v3-xsmall-zeroshot-v1.1-all-33", "262ae02f29173eec1c250f90804dc7edc677dcff"
)
BASE_REPOSITORY = HubRepository(
    "MoritzLaurer/deberta-v3-base-zeroshot-v2.0", "8e7e5af5983a0ddb1a5b45a38b129ab69e2258e8"
)
LARGE_REPOSITORY = HubRepository(
    "MoritzLaurer/deberta-v3-large-zeroshot-v2.0", "cf44676c28ba7312e5c5f8f8d2c22b3e0c9cdae2"
)
MULTILINGUAL_REPOSITORY = HubRepository(
    "MoritzLaurer/mDeBERTa-v3-base-mnli-xnli", "8adb042d524ecd5c26d3e3ba0e3fbcf7e2d0864c"
)
PINNED_REPOSITORIES = (SMALL_REPOSITORY, BASE_REPOSITORY)
"""The models that `source` can name without a revision. Their versions are known without installing them."""

EMBEDDER_REPOSITORY = HubRepository("Xenova/all-MiniLM-L6-v2", "751bff37182d3f1213fa05d7196b954e230abad9")
MULTILINGUAL_EMBEDDER_REPOSITORY = HubRepository(
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "e8f8c211226b894fcb81acc59f3b34ba3efd5f42"
)


@dataclass(frozen=True, slots=True)
class NliLabels:
    """Class indexes in a model's logits. The order differs between models, so it is read from `id2label`."""

    entailment_index: int
    other_indexes: list[int]

    @classmethod
    def from_config(cls, config: Mapping[str, Any], model_name: str) -> Self:
        labels = {int(index): str(label) for index, label in config.get("id2label", {}).items()}
        matches = [index for index, label in labels.items() if _ENTAILMENT_LABEL_PATTERN.fullmatch(label.strip())]
        if len(matches) != 1 or len(labels) < 2:
            raise ModelUnavailable(
                f"The labels of {model_name} ({', '.join(labels.values()) or 'none'}) must include one entailment "
                "class and at least one other. Set id2label in its config.json, or choose another model."
            )
        return cls(matches[0], sorted(labels.keys() - matches))


def resolve_source(source: str) -> ModelSource:
    """Parse a directory path, `owner/name` or `owner/name@revision`. A calibrated model has a pinned revision."""
    for repository in PINNED_REPOSITORIES:
        if source == repository.name:
            return repository
    path = Path(source).expanduser()
    if source and path.is_dir():
        return ModelDirectory(path.resolve().name, path.resolve())
    if match := re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)(?:@(.+))?", source):
        return HubRepository(match[1], match[2] or "main")
    raise ModelUnavailable(
        f'There is no directory "{source}", and a Hugging Face repository name has the form owner/name. '
        'Check the path, or use "local" for the default model.'
    )


def compute_short_digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]


def download_file(repository: str, revision: str, name: str) -> Path | None:
    """Return a file's path in the Hugging Face cache, downloading it on a miss, or `None` if it does not exist."""
    import huggingface_hub as hub
    from huggingface_hub import constants, errors

    if isinstance(cached_path := hub.try_to_load_from_cache(repository, name, revision=revision), str):
        return Path(cached_path)
    # huggingface_hub reads the environment variable of this name on import, possibly before adjudge sets it.
    constants.HF_HUB_DISABLE_TELEMETRY = True
    # A very large value, which users set to disable the timeout, overflows httpcore2's epoll call.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    try:
        # hf_hub_download retries with a long backoff, so a metadata request first checks that the file is reachable.
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, name, revision=revision), timeout=_METADATA_TIMEOUT_SECONDS)
        return Path(hub.hf_hub_download(repository, name, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # huggingface_hub does not wrap the errors of its HTTP client or storage backend.
        if isinstance(error, errors.HfHubHTTPError) and (status_code := error.response.status_code) in (401, 403, 404):
            raise ModelUnavailable(
                f"Hugging Face returned HTTP {status_code} for {name} of {repository}, and no local directory has "
                "that name. Check the name and revision; for a private or gated model, set HF_TOKEN."
            ) from error
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise ModelUnavailable(
            f"Could not download {repository} from Hugging Face: {cause}. The embedded model requires network access "
            "once. Connect and run `adjudge download`, or run it on another machine, copy the directory that it "
            "prints, and set ADJUDGE_HOME to the copy."
        ) from error


def get_home_directory() -> Path:
    """Return `ADJUDGE_HOME`, or the user's cache directory if it is not set."""
    if configured_path := os.environ.get("ADJUDGE_HOME"):
        return Path(configured_path).expanduser()
    from platformdirs import user_cache_path

    return user_cache_path("adjudge", appauthor=False)


@contextmanager
def translate_setup_errors(model_name: str) -> Iterator[None]:
    """Raise `ModelUnavailable` for any failure to install or load a model."""
    try:
        yield
    except AdjudgeError:
        raise
    except Exception as error:  # onnx, onnxruntime, safetensors and tokenizers have no common base error.
        raise ModelUnavailable(
            f"Could not set up the embedded model {model_name}: {str(error).rstrip('.')}. Check that its files are "
            f"complete, and that {get_home_directory()} (set by ADJUDGE_HOME) is writable and has free space. "
            "To reinstall the model, delete the `models` subdirectory and run `adjudge download`."
        ) from error


def get_or_build_model_directory(name: str, write_files: Callable[[Path], None]) -> Path:
    """Return the model directory `name`. If it is missing, one process creates it atomically with `write_files`."""
    directory = get_home_directory() / "models" / name
    if not directory.is_dir():
        from filelock import FileLock

        directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(directory.with_name(f"{name}.lock")):
            if not directory.is_dir():
                _build_atomically(directory, write_files)
    return directory


def _build_atomically(directory: Path, write_files: Callable[[Path], None]) -> None:
    staging_directory = directory.with_name(f"{directory.name}.draft")
    # The caller holds the lock, so an existing staging directory belongs to a killed process.
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir()
    try:
        write_files(staging_directory)
        for path in staging_directory.iterdir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        staging_directory.rename(directory)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def install_nli_model(source: ModelSource, precision: Precision) -> Path:
    return _install_model(source, f"{precision}-{GRAPH_VERSION}", partial(_write_nli_graph, source, precision))


def is_nli_model_installed(source: ModelSource, precision: Precision) -> bool:
    return _is_installed(source, f"{precision}-{GRAPH_VERSION}")


def install_embedder(repository: HubRepository = EMBEDDER_REPOSITORY) -> Path:
    return _install_model(repository, "onnx", partial(_write_embedder_graph, repository))


def is_multilingual_installed() -> bool:
    """Return whether the multilingual embedder is installed. It is installed after the multilingual NLI model."""
    return _is_installed(MULTILINGUAL_EMBEDDER_REPOSITORY, "onnx")


def read_config(directory: Path) -> dict[str, Any]:
    return dict(json.loads((directory / CONFIG_FILE).read_bytes()))


def read_fingerprint(directory: Path) -> str:
    """Return the digest of an installed model's files."""
    return (directory / _FINGERPRINT_FILE).read_text()


def _install_model(source: ModelSource, variant: str, write_graph: Callable[[Path], None]) -> Path:
    def write_files(directory: Path) -> None:
        shutil.copyfile(_require_file(source, CONFIG_FILE), directory / CONFIG_FILE)
        write_graph(directory)
        shutil.copyfile(_require_file(source, TOKENIZER_FILE), directory / TOKENIZER_FILE)
        (directory / _FINGERPRINT_FILE).write_text(compute_short_digest(*map(_hash_file, sorted(directory.iterdir()))))

    return get_or_build_model_directory(_format_directory_name(source, variant), write_files)


def _is_installed(source: ModelSource, variant: str) -> bool:
    return (get_home_directory() / "models" / _format_directory_name(source, variant)).is_dir()


def _format_directory_name(source: ModelSource, variant: str) -> str:
    return f"{Path(source.name).name}-{source.compute_cache_key()}-{variant}"


def _write_embedder_graph(repository: HubRepository, directory: Path) -> None:
    if repository == EMBEDDER_REPOSITORY:
        _copy_graph(repository, directory)
    else:
        from adjudge.models.local.onnx_export import export_embedder_graph

        export_embedder_graph(
            read_config(directory), _require_file(repository, "model.safetensors"), directory / GRAPH_FILE
        )


def _write_nli_graph(source: ModelSource, precision: Precision, directory: Path) -> None:
    from adjudge.models.local.onnx_export import export_graph, is_supported_architecture

    config = read_config(directory)
    # Validate the labels before downloading the weights.
    NliLabels.from_config(config, source.name)
    if is_supported_architecture(config) and (weights_path := source.resolve_file("model.safetensors")):
        if sys.stderr and sys.stderr.isatty():
            print(f"Converting {source.name} to ONNX. This happens once.", file=sys.stderr)
        export_graph(config, weights_path, directory / GRAPH_FILE, should_quantise=precision == "int8")
    else:
        _copy_graph(source, directory)


def _copy_graph(source: ModelSource, directory: Path) -> None:
    for prefix in ("onnx/", ""):
        if graph_path := source.resolve_file(prefix + GRAPH_FILE):
            shutil.copyfile(graph_path, directory / GRAPH_FILE)
            for name in _list_external_data_files(graph_path):
                shutil.copyfile(_require_file(source, prefix + name), directory / name)
            return
    raise ModelUnavailable(
        f"{source.name} is not a DeBERTa-v3 model with model.safetensors, and has no onnx/{GRAPH_FILE} or "
        f"{GRAPH_FILE}. Export it to ONNX and pass that directory, or choose another model."
    )


def _list_external_data_files(graph_path: Path) -> set[str]:
    import onnx

    tensors = onnx.load(graph_path, load_external_data=False).graph.initializer
    return {Path(entry.value).name for tensor in tensors for entry in tensor.external_data if entry.key == "location"}


def _require_file(source: ModelSource, name: str) -> Path:
    if path := source.resolve_file(name):
        return path
    raise ModelUnavailable(f"{source.name} has no {name}. Choose a model that includes this file.")


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
