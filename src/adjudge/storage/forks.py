"""Per-process values, and locks and database connections that are safe across `os.fork`.

A child has none of its parent's threads, so a lock that one of them held would never be released. A child that
inherits an open SQLite file also assumes that it holds its parent's file locks, and can lose committed writes.
A fork therefore acquires every lock and closes every connection first, and each process reconnects on demand.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol


class _Closable(Protocol):
    def close(self) -> None: ...


class ProcessLocal[T]:
    """A lazily created value for each process: `self._client = ProcessLocal(self._create_client)`.

    A forked child creates a new value. The parent's value remains referenced there, so the child never finalizes it.
    Pickling includes the factory and omits the value.

    Args:
        create_value: The factory. If threads race on first use, each may call it, and all receive the same result.
    """

    def __init__(self, create_value: Callable[[], T]) -> None:
        self._create_value = create_value
        self._values: dict[int, T] = {}

    def get_or_create_value(self) -> T:
        """Return this process's value, and create it on first use."""
        if (value := self.get_existing_value()) is not None:
            return value
        return self._values.setdefault(os.getpid(), self._create_value())

    def get_existing_value(self) -> T | None:
        """Return this process's value, or `None` if it has not been created."""
        return self._values.get(os.getpid())

    def pop_existing_value(self) -> T | None:
        """Remove and return this process's value, or return `None` if it has not been created."""
        return self._values.pop(os.getpid(), None)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_values": {}}


class ForkSafeLock:
    """A lock that no other thread holds at a fork. Never acquire one while holding another."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        with _REGISTRY_LOCK:
            _REGISTRY.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def prepare_for_fork(self) -> None:
        """Release any resource that a child must not inherit. The caller holds the lock."""


class LazyConnection[C: _Closable](ForkSafeLock):
    """One connection that opens on demand, is used by one thread at a time, and closes before a fork."""

    def __init__(self, create_connection: Callable[[], C]) -> None:
        self._create_connection = create_connection
        self._connection: C | None = None
        super().__init__()

    @contextmanager
    def acquire_connection(self) -> Iterator[C]:
        with self:
            if self._connection is None:
                self._connection = self._create_connection()
            yield self._connection

    def close(self) -> None:
        with self:
            connection, self._connection = self._connection, None
            if connection is not None:
                connection.close()

    def prepare_for_fork(self) -> None:
        self.close()


_REGISTRY: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()
_REGISTRY_LOCK = threading.RLock()
_acquired_locks: list[ForkSafeLock] = []


def _acquire_all_locks() -> None:
    _REGISTRY_LOCK.acquire()
    for lock in list(_REGISTRY):
        lock.__enter__()
        _acquired_locks.append(lock)
        lock.prepare_for_fork()


def _release_all_locks() -> None:
    while _acquired_locks:
        _acquired_locks.pop().__exit__()
    _REGISTRY_LOCK.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_acquire_all_locks, after_in_parent=_release_all_locks, after_in_child=_release_all_locks
    )
