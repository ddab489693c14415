"""The answer cache in a SQLite file. It is a separate module because importing it loads sqlite3 and pydantic."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from adjudge.core.errors import StorageError
from adjudge.core.questions import Answer
from adjudge.core.serialization import describe_unsupported_version
from adjudge.storage.cache import CachedAnswer, CacheEntry
from adjudge.storage.forks import LazyConnection
from adjudge.storage.sqlite import open_connection, set_journal_mode, vacuum_database

FORMAT_VERSION = 2
_APPLICATION_ID = int.from_bytes(b"adjC")
_CREATE_TABLE_SQL = """
CREATE TABLE answers (
    state BLOB NOT NULL, question BLOB NOT NULL, model TEXT NOT NULL,
    answer BLOB NOT NULL, tokens INTEGER NOT NULL,
    PRIMARY KEY (state, question, model)
) WITHOUT ROWID
"""
_ANSWER_ADAPTER: TypeAdapter[Answer] = TypeAdapter(Answer)


class DiskCache:
    """A `Cache` that commits every write immediately, so a killed process loses no stored answer.

    With `is_read_only`, the file must exist, and lookups do not change it.
    """

    def __init__(self, path: Path, *, is_read_only: bool = False) -> None:
        self.path = path.absolute()
        self.location: str | None = str(self.path)
        self._connection = LazyConnection(self._open_read_only_connection if is_read_only else self._open_connection)

    def find_entries(self, state_digests: Sequence[bytes]) -> Iterable[CacheEntry]:
        placeholders = ",".join("?" * len(state_digests))
        query = f"SELECT state, question, answer, model, tokens FROM answers WHERE state IN ({placeholders})"
        with self._acquire_connection() as connection:
            rows = connection.execute(query, state_digests).fetchall()
            return [
                CacheEntry(
                    state_digest,
                    question_digest,
                    CachedAnswer(_ANSWER_ADAPTER.validate_json(answer_json), model or None, token_count),
                )
                for state_digest, question_digest, answer_json, model, token_count in rows
            ]

    def find_versions(self, question_digests: Sequence[bytes]) -> set[str | None]:
        """Return the model versions that answered any of these questions."""
        query = f"SELECT DISTINCT model FROM answers WHERE question IN ({','.join('?' * len(question_digests))})"
        with self._acquire_connection() as connection:
            return {model or None for (model,) in connection.execute(query, question_digests)}

    def store_entries(self, entries: Sequence[CacheEntry]) -> None:
        rows = [
            (state_digest, question_digest, model or "", _ANSWER_ADAPTER.dump_json(answer), token_count)
            for state_digest, question_digest, (answer, model, token_count) in entries
        ]
        required_version = max((entry.cached_answer.answer.format_version for entry in entries), default=1)
        with self._acquire_connection() as connection, connection:
            connection.execute("BEGIN IMMEDIATE")
            # A release that reads only version 1 would ignore the added fields, and its erasure would miss them.
            if required_version > 1 and required_version > _read_format_version(connection):
                connection.execute(f"PRAGMA user_version = {required_version}")
            connection.executemany("INSERT OR REPLACE INTO answers VALUES (?, ?, ?, ?, ?)", rows)

    def evict_states(self, state_digests: Sequence[bytes]) -> None:
        with self._acquire_connection() as connection, connection:
            connection.execute("BEGIN IMMEDIATE")
            connection.executemany("DELETE FROM answers WHERE state = ?", [(digest,) for digest in state_digests])

    def find_quoted_states(self) -> set[bytes]:
        """Return the digests of the states from which a cached answer quotes a passage or a sentence."""
        query = (
            "SELECT state FROM answers WHERE json_type(CAST(answer AS TEXT), '$.passage') = 'object' "
            "OR json_type(CAST(answer AS TEXT), '$.supporting_sentence') = 'object'"
        )
        with self._acquire_connection() as connection:
            return {state_digest for (state_digest,) in connection.execute(query)}

    def purge_deleted_rows(self) -> bool:
        with self._acquire_connection() as connection:
            return vacuum_database(connection)

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def _acquire_connection(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._connection.acquire_connection() as connection:
                yield connection
        except (sqlite3.Error, OSError, ValidationError) as error:
            cause = "an entry is corrupt" if isinstance(error, ValidationError) else error
            raise StorageError(
                f"Cannot use the cache {self.path}: {cause}. Free disk space or fix its permissions; "
                "if it is corrupt, delete it, and its answers will be requested again."
            ) from None

    def _open_connection(self) -> sqlite3.Connection:
        connection = open_connection(self.path)
        try:
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                is_new = not connection.execute("SELECT 1 FROM sqlite_master").fetchone()
                self._prepare_schema(connection, is_new=is_new)
            set_journal_mode(connection, self.path, is_new=is_new)
            if connection.execute("PRAGMA journal_mode").fetchone() == ("wal",):
                # A power failure may lose the latest answers, which can be requested again.
                connection.execute("PRAGMA synchronous = NORMAL")
        except BaseException:
            connection.close()
            raise
        return connection

    def _open_read_only_connection(self) -> sqlite3.Connection:
        # A connection with `mode=ro` creates the write-ahead log's files, and cannot delete them when it closes.
        connection = open_connection(self.path)
        try:
            connection.execute("PRAGMA query_only = ON")
            self._prepare_schema(connection, is_new=False)
        except BaseException:
            connection.close()
            raise
        return connection

    def _prepare_schema(self, connection: sqlite3.Connection, *, is_new: bool) -> None:
        if is_new:
            connection.execute(_CREATE_TABLE_SQL)
            connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            connection.execute("PRAGMA user_version = 1")
        if connection.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise StorageError(f"{self.path} is a database of another type, not a cache. Choose another path.")
        if (version := _read_format_version(connection)) > FORMAT_VERSION:
            raise StorageError(describe_unsupported_version(f"The cache {self.path}", version, FORMAT_VERSION))


def _read_format_version(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])
