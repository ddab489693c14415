"""Predict which cached answers a run would reuse, without loading a model, sending a request or writing a file.

A cached answer is reused only for the version that the model has at run time. That version is known in advance
for an embedded model and for a pinned name. For an alias or a custom model, it is inferred.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from adjudge.core.errors import StorageError
from adjudge.core.questions import Question
from adjudge.models.base import BaseModel
from adjudge.models.hosted.model import HostedModel
from adjudge.models.learned import LearnedModel
from adjudge.models.local import LocalModel
from adjudge.models.registry import is_version_available
from adjudge.runtime.dispatch import Dispatcher, Questions
from adjudge.storage.cache import Cache, compute_question_digest


class CachePreview:
    """A read-only view of the answers that a dispatcher would find in its cache.

    Attributes:
        assumption: The unconfirmed statement about the model's version on which the hits depend, if any.
        needs_version_probe: Whether a run must receive a reply before it can use the cache.
        notes: Why cached answers may have been ignored.
    """

    def __init__(self, dispatcher: Dispatcher, cache: Cache | None) -> None:
        self._dispatcher, self._cache = dispatcher, cache
        self._entry_keys: dict[str, tuple[bytes, str | None]] = {}
        self.assumption: str | None = None
        self.needs_version_probe = False
        self.notes: list[str] = []

    def resolve_versions(self, questions: Iterable[Question], *, should_reuse_version: bool) -> None:
        """Select the version whose cached answers count, for each of `questions`."""
        model, namespace = self._dispatcher.model, self._dispatcher.cache_namespace
        questions_by_digest = {compute_question_digest(namespace, question.key): question for question in questions}
        if self._cache is None or not (versions := self._cache.find_versions(list(questions_by_digest))):
            return
        is_embedded = isinstance(model, LocalModel | LearnedModel)
        if isinstance(model, LocalModel | LearnedModel) and not is_version_available(model):
            self.notes.append(
                f"{model.full_name} is not installed, so its version is unknown and no cached answer counts."
            )
        elif is_embedded or self._dispatcher.version is not None:
            for digest, question in questions_by_digest.items():
                self._entry_keys[question.key] = digest, model.select_member(question).version()
        elif candidates := [model.name] if model.name in versions else self._infer_versions(versions):
            version = candidates[-1]
            self._entry_keys = {question.key: (digest, version) for digest, question in questions_by_digest.items()}
            if version != model.name and not (should_reuse_version and self._dispatcher.get_recent_version()):
                self.assumption = f"{model.name} still answers as {version or 'an unnamed version'}"
                self.needs_version_probe = type(model).version is BaseModel.version
        elif not isinstance(model, HostedModel):
            self.notes.append(f"The cache has several versions, and that of {model.name} is unknown, so none counts.")

    def find_missing_questions(self, state_digest: bytes, questions: Questions) -> Questions:
        """Return those of `questions` that have no cached answer for the state."""
        if self._cache is None or not self._entry_keys:
            return questions
        keys = {
            (entry.question_digest, entry.cached_answer.model) for entry in self._cache.find_entries([state_digest])
        }
        return {key: question for key, question in questions.items() if self._entry_keys.get(question.key) not in keys}

    def _infer_versions(self, cached_versions: set[str | None]) -> list[str | None]:
        """Return the versions that the model may have, with the most probable one last."""
        model = self._dispatcher.model
        if last_reply_version := self._dispatcher.last_reply_version:
            return [last_reply_version[0]]
        if not isinstance(model, HostedModel):
            return list(cached_versions) if len(cached_versions) == 1 else []
        # All models of a provider share a cache namespace. A version of "jev-latest" has the form "jev-1.14.0".
        family = re.sub(r"-(latest|preview)$", "", model.name.rpartition("/")[2])
        pattern = re.compile(rf"(.*/)?{re.escape(family)}([-.]\d.*)?")
        return sorted(
            (version for version in cached_versions if version is None or pattern.fullmatch(version)),
            key=lambda version: [int(number) for number in re.findall(r"\d+", version or "")],
        )


@contextmanager
def open_cache_preview(
    dispatcher: Dispatcher, questions: Mapping[str, Question], *, should_reuse_version: bool
) -> Iterator[CachePreview]:
    """Yield a preview for `questions`. A missing or unreadable cache file has no hits."""
    with _open_reader(dispatcher.cache) as cache:
        preview = CachePreview(dispatcher, cache)
        try:
            preview.resolve_versions(questions.values(), should_reuse_version=should_reuse_version)
        except StorageError as error:
            preview.notes.append(f"No cached answer counts. {error}")
        yield preview


@contextmanager
def _open_reader(cache: Cache | None) -> Iterator[Cache | None]:
    if cache is None or cache.location is None:
        yield cache
    elif (path := Path(cache.location)).is_file() and path.stat().st_size:
        from adjudge.storage.disk_cache import DiskCache

        with closing(DiskCache(path, is_read_only=True)) as reader:
            yield reader
    else:
        yield None
