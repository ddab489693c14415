"""The answer cache's interface and its in-memory implementation, keyed by state, question, endpoint and version."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple, Protocol
from weakref import WeakSet

from adjudge.core.questions import Answer
from adjudge.storage.forks import ForkSafeLock

MAX_MEMORY_STATES = 10_000


class CachedAnswer(NamedTuple):
    """An answer, the model version that produced it, and its portion of its request's input tokens."""

    answer: Answer
    model: str | None
    token_count: int


class CacheEntry(NamedTuple):
    """A cached answer with its key. `question_digest` comes from `compute_question_digest`."""

    state_digest: bytes
    question_digest: bytes
    cached_answer: CachedAnswer


class Cache(Protocol):
    """A thread-safe store of answers. `location` is the path of its file, or `None` if it is in memory."""

    location: str | None

    def find_entries(self, state_digests: Sequence[bytes]) -> Iterable[CacheEntry]: ...
    def find_versions(self, question_digests: Sequence[bytes]) -> set[str | None]: ...
    def store_entries(self, entries: Sequence[CacheEntry]) -> None: ...
    def evict_states(self, state_digests: Sequence[bytes]) -> None: ...
    def close(self) -> None: ...


@lru_cache(maxsize=4096)
def compute_question_digest(endpoint: str, question_key: str) -> bytes:
    return blake2b(f"{endpoint}\n{question_key}".encode(), digest_size=16).digest()


class MemoryCache:
    """An LRU cache of the answers about at most `MAX_MEMORY_STATES` states."""

    location: str | None = None

    def __init__(self) -> None:
        self._lock = ForkSafeLock()
        self._entries_by_state: OrderedDict[bytes, dict[tuple[bytes, str | None], CacheEntry]] = OrderedDict()
        _MEMORY_CACHES.add(self)

    def find_entries(self, state_digests: Sequence[bytes]) -> Iterable[CacheEntry]:
        with self._lock:
            cached_digests = [digest for digest in state_digests if digest in self._entries_by_state]
            return [entry for digest in cached_digests for entry in self._touch_state(digest).values()]

    def find_versions(self, question_digests: Sequence[bytes]) -> set[str | None]:
        with self._lock:
            keys = {key for entries in self._entries_by_state.values() for key in entries}
        return {version for question_digest, version in keys if question_digest in question_digests}

    def store_entries(self, entries: Sequence[CacheEntry]) -> None:
        with self._lock:
            for entry in entries:
                self._touch_state(entry.state_digest)[entry.question_digest, entry.cached_answer.model] = entry
            while len(self._entries_by_state) > MAX_MEMORY_STATES:
                self._entries_by_state.popitem(last=False)

    def evict_states(self, state_digests: Sequence[bytes]) -> None:
        with self._lock:
            for state_digest in state_digests:
                self._entries_by_state.pop(state_digest, None)

    def close(self) -> None:
        with self._lock:
            self._entries_by_state.clear()

    def _touch_state(self, state_digest: bytes) -> dict[tuple[bytes, str | None], CacheEntry]:
        entries = self._entries_by_state.setdefault(state_digest, {})
        self._entries_by_state.move_to_end(state_digest)
        return entries


_MEMORY_CACHES: WeakSet[MemoryCache] = WeakSet()


def evict_from_memory_caches(state_digests: Sequence[bytes]) -> None:
    """Evict the answers about these states from every memory cache of this process."""
    for cache in list(_MEMORY_CACHES):
        cache.evict_states(state_digests)
