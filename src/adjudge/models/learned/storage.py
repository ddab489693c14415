"""Read and write a learned model's directory: a JSON manifest, and one safetensors file per head.

Head files are named by their digest and the manifest is replaced last, so a save is atomic for readers.
"""

import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from typing import Self

from adjudge.core.errors import InputError, StorageError
from adjudge.core.formatting import format_option
from adjudge.core.questions import ChoiceQuestion, Question
from adjudge.core.serialization import parse_versioned_json
from adjudge.models.local.artifacts import BASE_REPOSITORY, EMBEDDER_REPOSITORY, SMALL_REPOSITORY, Precision
from adjudge.storage.files import write_file_atomically

MANIFEST_VERSION = 2
MANIFEST_FILE = "adjudge-model.json"
HEAD_FILE_PATTERN = "adjudge-head-*.safetensors"
LOCK_FILE = ".adjudge-model.lock"
"""Locked for the duration of a save."""

_TEMPORARY_FILE_PATTERN = ".adjudge-*.tmp"
# The files of a first save that was killed before it wrote the manifest, and macOS Finder's metadata.
_IGNORED_FILE_PATTERNS = (LOCK_FILE, HEAD_FILE_PATTERN, _TEMPORARY_FILE_PATTERN, ".DS_Store")
_EMBEDDER_ID = f"{EMBEDDER_REPOSITORY.name}@{EMBEDDER_REPOSITORY.revision}"
# In manifest version 1, the default was the base model, and the small model was an unpinned, uncalibrated repository.
_VERSION_1_SOURCES = {None: BASE_REPOSITORY.name, SMALL_REPOSITORY.name: f"{SMALL_REPOSITORY.name}@main"}


@dataclass(frozen=True)
class BaseModelConfig:
    """The arguments of the `LocalModel` that the heads were trained on. The field names are manifest keys."""

    source: str | None = None
    precision: Precision = "int8"


@dataclass(frozen=True)
class _ModelManifest:
    version: int
    embedder: str
    base: BaseModelConfig
    heads: dict[str, Question]


@dataclass(frozen=True)
class StoredHead:
    """A question and its serialised head."""

    question: Question
    data: bytes = field(repr=False)

    @property
    def digest(self) -> str:
        """The hash of `question` and `data`, so that an edited manifest cannot assign the head to another question."""
        return sha256(get_question_identity(self.question).encode() + self.data).hexdigest()[:32]


@dataclass(frozen=True)
class LearnedModelContents:
    """The contents of a learned model's directory. `heads` is keyed by `get_question_identity`."""

    base: BaseModelConfig
    heads: Mapping[str, StoredHead] = field(default_factory=dict)

    def replace_head(self, question: Question, data: bytes | None) -> Self:
        """Return a copy with `data` as the head of `question`, or without that head if `data` is `None`."""
        identity = get_question_identity(question)
        heads = {key: head for key, head in self.heads.items() if key != identity}
        return replace(self, heads=heads if data is None else heads | {identity: StoredHead(question, data)})

    def serialize_files(self) -> dict[str, bytes]:
        """Return the content of each file by name, with the manifest last."""
        questions = {head.digest: head.question.to_wire() for head in self.heads.values()}
        manifest = {"version": MANIFEST_VERSION, "embedder": _EMBEDDER_ID, "base": vars(self.base), "heads": questions}
        head_files = {_format_head_file_name(head.digest): head.data for head in self.heads.values()}
        return head_files | {MANIFEST_FILE: json.dumps(manifest, indent=2).encode() + b"\n"}


def get_class_labels(question: Question) -> list[str] | list[bool]:
    """Return the possible answers to `question`, in the order of a head's classes."""
    if isinstance(question, ChoiceQuestion):
        return sorted(question.criteria)
    return [True, False] if question.type == "noul" else list(question.criteria)


def get_question_identity(question: Question) -> str:
    """Return a canonical string for `question` that ignores the order of a choice's options."""
    return json.dumps(question.to_wire(), sort_keys=True)


def is_learned_model_directory(name: str) -> bool:
    """Return whether the directory `name` has a manifest or a head file. Neither is validated."""
    try:
        directory = Path(name).expanduser()
        return (directory / MANIFEST_FILE).exists() or any(directory.glob(HEAD_FILE_PATTERN))
    except OSError, RuntimeError:  # LocalModel reports an unusable path.
        return False


def read_contents(directory: Path) -> LearnedModelContents:
    """Read every file into memory, so that a later save to `directory` cannot change a model that is in use."""
    # The first save writes its heads before any manifest exists, so wait for its lock.
    if not (directory / MANIFEST_FILE).exists() and (directory / LOCK_FILE).exists():
        from filelock import FileLock

        with suppress(OSError), FileLock(directory / LOCK_FILE):  # The directory may be read-only.
            pass
    try:
        while (contents := _read_revision(directory)) is None:
            pass
    except OSError as error:
        file_name = Path(error.filename or MANIFEST_FILE).name
        raise _build_corruption_error(directory, f"{file_name} cannot be read: {error.strerror}") from None
    return contents


def _read_revision(directory: Path) -> LearnedModelContents | None:
    """Return the manifest's contents, or `None` if a concurrent save replaced it and deleted a head."""
    # While the manifest is open, a new one cannot reuse its inode number.
    with (directory / MANIFEST_FILE).open("rb") as file:
        manifest = _parse_manifest(directory, file.read())
        try:
            heads = [_read_head(directory, digest, question) for digest, question in manifest.heads.items()]
        except FileNotFoundError:
            if os.path.samestat(os.fstat(file.fileno()), (directory / MANIFEST_FILE).stat()):
                raise
            return None
    return LearnedModelContents(manifest.base, {get_question_identity(head.question): head for head in heads})


def _parse_manifest(directory: Path, content: bytes) -> _ModelManifest:
    keys = _ModelManifest.__annotations__
    try:
        manifest = parse_versioned_json(
            _ModelManifest, content, format_name="learned model", required_keys=keys, max_version=MANIFEST_VERSION
        )
    except InputError as error:
        raise InputError(f"{directory / MANIFEST_FILE}: {error}") from None
    if manifest.embedder != _EMBEDDER_ID:
        raise InputError(
            f"{directory} was trained on the embedder {manifest.embedder}; this version of adjudge uses "
            f"{_EMBEDDER_ID}. Run learn again with a new output directory."
        )
    if manifest.version == 1:
        source = _VERSION_1_SOURCES.get(manifest.base.source, manifest.base.source)
        return replace(manifest, base=replace(manifest.base, source=source))
    return manifest


def _read_head(directory: Path, digest: str, question: Question) -> StoredHead:
    if not (digest.isascii() and digest.isalnum()):
        raise _build_corruption_error(directory, f"{MANIFEST_FILE} has the invalid head digest {digest!r}")
    file_name = _format_head_file_name(digest)
    head = StoredHead(question, (directory / file_name).read_bytes())
    if head.digest != digest:
        raise _build_corruption_error(directory, f"{file_name} or its question does not match the stored digest")
    return head


def _format_head_file_name(digest: str) -> str:
    return HEAD_FILE_PATTERN.replace("*", digest)


def _build_corruption_error(directory: Path, cause: str) -> InputError:
    return InputError(
        f"The learned model in {directory} is corrupt: {cause}. Restore it, or run learn with a new output directory."
    )


def validate_output_directory(directory: Path, requested_base: BaseModelConfig) -> BaseModelConfig:
    """Check that a model can be saved to `directory`, and return the base model to train on."""
    try:
        base = _read_contents_for_update(directory, requested_base).base
        tempfile.TemporaryFile(dir=directory if directory.exists() else directory.parent).close()
    except OSError as error:
        raise InputError(f"Cannot write to {directory}: {error.strerror}. {_format_output_hint()}") from None
    return base


def save_heads(directory: Path, base: BaseModelConfig, heads: Iterable[tuple[Question, bytes | None]]) -> None:
    """Atomically set the serialised head of each question in `heads`, or remove it for `None`."""
    from filelock import FileLock

    try:
        directory.mkdir(exist_ok=True)
        with FileLock(directory / LOCK_FILE):
            contents = _read_contents_for_update(directory, base)
            if contents.base != base:
                raise InputError(
                    f"A concurrent learn saved to {directory} with a different embedded model, so nothing was "
                    f"written. Run learn again, or choose another {format_option('out')}."
                )
            _remove_unused_files(directory, contents)
            for question, data in heads:
                contents = contents.replace_head(question, data)
            for name, data in contents.serialize_files().items():
                write_file_atomically(directory / name, data)
            _remove_unused_files(directory, contents)
    except OSError as error:
        raise StorageError(f"Cannot write to {directory}: {error.strerror}. {_format_output_hint()}") from None


def _read_contents_for_update(directory: Path, requested_base: BaseModelConfig) -> LearnedModelContents:
    # List before checking the manifest, or a concurrent first save's manifest is reported as an unrelated file.
    files = list(directory.iterdir()) if directory.exists() else []
    if not (directory / MANIFEST_FILE).exists():
        if not all(any(map(file.match, _IGNORED_FILE_PATTERNS)) for file in files):
            raise InputError(f"{directory} is not empty and contains no learned model. {_format_output_hint()}")
        return LearnedModelContents(requested_base)
    contents = read_contents(directory)
    if requested_base not in (BaseModelConfig(), contents.base) and contents.heads:
        raise InputError(
            f"{directory} was trained on a different embedded model. {_format_output_hint()} To extend it on its "
            f"own base model, set {format_option('model')} to local/{directory}."
        )
    return contents if contents.heads else LearnedModelContents(requested_base)


def _remove_unused_files(directory: Path, contents: LearnedModelContents) -> None:
    """Delete replaced heads and the temporary files of killed saves. The caller holds the lock."""
    used_names = contents.serialize_files()
    for file in [*directory.glob(HEAD_FILE_PATTERN), *directory.glob(_TEMPORARY_FILE_PATTERN)]:
        if file.name not in used_names:
            file.unlink(missing_ok=True)


def _format_output_hint() -> str:
    return f"Choose another directory for {format_option('out')}."
