"""The ledger backend for a SQLite file."""

import os
import sqlite3
from functools import lru_cache
from os.path import samestat
from pathlib import Path
from typing import Any

from adjudge.core.errors import LedgerError
from adjudge.ledger.database import LOCK_TIMEOUT_SECONDS, Database, LedgerCorruptionError, Transaction
from adjudge.storage.sqlite import open_connection, set_journal_mode, vacuum_database

_ERROR_HINTS = {
    sqlite3.SQLITE_FULL: "Free some disk space, then retry.",
    sqlite3.SQLITE_BUSY: f"Another program has held its lock for {LOCK_TIMEOUT_SECONDS} seconds. Close that program.",
}
_DIALECT_TOKENS = {
    "adjudge.": "",
    "BYTEA": "BLOB",
    "BIGINT": "INTEGER",  # An INTEGER PRIMARY KEY is the rowid, which saves an index.
    "ILIKE": "LIKE",
    "/* keyed */": "WITHOUT ROWID",
}


class _FileChangedError(OSError):
    """A file that was opened as immutable has changed, so SQLite's cached pages are stale."""


class _ReadOnlyError(OSError):
    """A write to a read-only ledger. Like any `OSError`, it closes the connection, so permissions are rechecked."""


class SqliteDatabase(Database):
    """A ledger in the file at `path`. It is opened read-only if the file or its directory is not writable."""

    path: Path
    error_types = (sqlite3.Error, OSError)
    _list_tables_sql = "SELECT name FROM sqlite_master WHERE type = 'table'"

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.name, self.path = str(path), path.absolute()
        self._file_stat: os.stat_result | None = None
        self._is_read_only = False
        self._file_signature: tuple[int, ...] | None = None

    def find_integrity_error(self, transaction: Transaction) -> str | None:
        (result,) = transaction.fetch_row("PRAGMA integrity_check(1)")
        return None if result == "ok" else str(result)

    def _create_connection(self) -> sqlite3.Connection:
        if not self._should_create and not self.path.exists():
            raise self._build_not_found_error()
        self._file_signature = None
        real_path = self.path.resolve()
        self._is_read_only = real_path.is_file() and not (_is_writable(real_path) and _is_writable(real_path.parent))
        if self._is_read_only:
            return self._create_read_only_connection()
        connection = open_connection(self.path)
        self._file_stat = self.path.stat()
        return connection

    def _create_read_only_connection(self) -> sqlite3.Connection:
        # Without `immutable`, SQLite would leave read-only -wal and -shm files, which would block the ledger's writers.
        self._file_signature = self._read_file_signature()
        uri = f"{self.path.as_uri()}?{'immutable=1' if self._file_signature else 'mode=ro'}"
        return sqlite3.connect(
            uri, uri=True, timeout=LOCK_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
        )

    def _read_file_signature(self) -> tuple[int, ...] | None:
        """Return the file metadata that any write changes, or `None` if a WAL or a journal must be read too."""
        file_stat = self.path.stat()
        has_journal_file = any(Path(f"{self.path.resolve()}{suffix}").exists() for suffix in ("-wal", "-journal"))
        return (
            None
            if has_journal_file
            else (file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns)
        )

    def _configure_connection(self, connection: Any, *, is_new: bool) -> None:
        if not self._is_read_only:
            connection.execute("PRAGMA synchronous = FULL")
            set_journal_mode(connection, self.path, is_new=is_new)

    def _begin_transaction(self, connection: Any, *, is_write: bool) -> None:
        if self._file_signature and self._file_signature != self._read_file_signature():
            raise _FileChangedError("it changed while it was being opened")
        if is_write and self._is_read_only:
            raise _ReadOnlyError
        # SQLite would continue to write to an unlinked file, whose records could never be read.
        if is_write and self._file_stat and not (self.path.exists() and samestat(self._file_stat, self.path.stat())):
            raise OSError("it was deleted or replaced while it was open")
        connection.execute("BEGIN IMMEDIATE" if is_write else "BEGIN")

    @staticmethod
    @lru_cache(maxsize=256)
    def _translate_sql(sql: str) -> str:
        for postgres_token, sqlite_token in _DIALECT_TOKENS.items():
            sql = sql.replace(postgres_token, sqlite_token)
        return sql

    def _purge_deleted_rows(self, connection: Any) -> bool:
        return vacuum_database(connection)

    def _is_stale_connection(self, error: Exception) -> bool:
        return isinstance(error, _FileChangedError)

    def _translate_error(self, error: Exception) -> LedgerError:
        if isinstance(error, _ReadOnlyError):
            hint = "Make both writable, then retry."
            return LedgerError(f"The ledger {self.name} or its directory is read-only, so nothing was changed. {hint}")
        error_code = getattr(error, "sqlite_errorcode", None)
        error_code = error_code and error_code & 0xFF
        is_malformed = isinstance(error, sqlite3.OperationalError) and error_code in (None, sqlite3.SQLITE_ERROR)
        if error_code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB) or is_malformed:
            # The rest of a decoding error's message quotes the stored text.
            cause = str(error).partition(" with text")[0]
            return LedgerCorruptionError(
                f"{self.name} is corrupted or is not a ledger: {cause}. Restore it from a backup."
            )
        hint = _ERROR_HINTS.get(error_code or 0, "Check the path, its permissions and the free disk space.")
        return LedgerError(f"Cannot use the ledger {self.name}: {error}. {hint}")


def _is_writable(path: Path) -> bool:
    # `os.access` is always true for root, but a file without write permission bits is read-only by intent.
    return os.access(path, os.W_OK) and bool(path.stat().st_mode & 0o222)
