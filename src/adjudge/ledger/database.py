"""The base class of the ledger's backends: connections, transactions, the schema and its migrations.

SQL is written once, with `?` placeholders and the table prefix `adjudge.`, and each backend translates it.

The table `records` is the hash chain. Its columns from `subject` to `cost`, and the tables `verdicts`, `tallies` and
`runs`, are derived from `content` to accelerate queries, and `verify` derives them again. `pending_erasures` lists the
unprocessed records of unfinished erasures.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from hashlib import blake2s, sha256
from pathlib import Path
from typing import Any

from frozendict import frozendict

from adjudge.core.errors import InputError, LedgerError
from adjudge.core.formatting import format_option
from adjudge.core.identity import InputRow, RowKey, normalize_identifier
from adjudge.core.serialization import describe_unsupported_version
from adjudge.storage.forks import LazyConnection

LOCK_TIMEOUT_SECONDS = 30
_SECRET_BYTES = 32

_MIGRATIONS = [
    [
        "CREATE TABLE adjudge.ledger_format (version BIGINT NOT NULL)",
        "INSERT INTO adjudge.ledger_format VALUES (0)",
        """CREATE TABLE adjudge.records (
            seq BIGINT PRIMARY KEY, kind TEXT NOT NULL, id TEXT, time TEXT NOT NULL, run TEXT,
            commitment BYTEA NOT NULL, hash BYTEA NOT NULL, erased_by BIGINT,
            subject TEXT, owner TEXT, state BYTEA, tokens BIGINT, cost BIGINT, salt BYTEA, content TEXT
        )""",
        "CREATE INDEX records_by_id ON adjudge.records (id)",
        "CREATE INDEX records_by_run ON adjudge.records (run, seq)",
        "CREATE INDEX records_by_time ON adjudge.records (time, seq)",
        "CREATE INDEX records_by_subject ON adjudge.records (subject, seq) WHERE subject IS NOT NULL",
        "CREATE INDEX records_by_owner ON adjudge.records (owner, seq) WHERE owner IS NOT NULL",
        "CREATE INDEX records_by_kind ON adjudge.records (kind, seq) WHERE kind <> 'decision'",
        """CREATE TABLE adjudge.verdicts (
            seq BIGINT NOT NULL, rule TEXT NOT NULL, status TEXT NOT NULL, value TEXT NOT NULL,
            bucket BIGINT NOT NULL, PRIMARY KEY (seq, rule)
        ) /* keyed */""",
        "CREATE INDEX verdicts_by_rule ON adjudge.verdicts (rule, seq)",
        "CREATE INDEX verdicts_by_value ON adjudge.verdicts (value, seq)",
        """CREATE TABLE adjudge.tallies (
            run TEXT NOT NULL, rule TEXT NOT NULL, status TEXT NOT NULL, value TEXT NOT NULL,
            bucket BIGINT NOT NULL, n BIGINT NOT NULL, PRIMARY KEY (run, rule, status, value, bucket)
        ) /* keyed */""",
        """CREATE TABLE adjudge.runs (
            run TEXT PRIMARY KEY, n BIGINT NOT NULL, tokens BIGINT NOT NULL, cost BIGINT NOT NULL,
            priced BIGINT NOT NULL
        ) /* keyed */""",
    ],
    [
        "ALTER TABLE adjudge.ledger_format ADD COLUMN row_key_secret BYTEA",
        # `request` is "" for a decision to erase. For a possible copy, it is a digest of the erased name.
        """CREATE TABLE adjudge.pending_erasures (
            seq BIGINT NOT NULL, request TEXT NOT NULL, PRIMARY KEY (seq, request)
        ) /* keyed */""",
    ],
]
FORMAT_VERSION = len(_MIGRATIONS)


class LedgerCorruptionError(LedgerError):
    """The stored data differs from what adjudge wrote."""


class RowHasher:
    """Computes keyed digests of cells and column names. `key_id` identifies `secret` without revealing it.

    The secret is never exported, so an export allows no dictionary attack on a column that was not in the
    model's input. A row key is part of its decision's content, and is erased with it.
    """

    def __init__(self, secret: bytes) -> None:
        self._keyed_hash = blake2s(key=secret, digest_size=8)
        self.key_id = blake2s(key=secret, digest_size=4).hexdigest()
        self._hash_column = lru_cache(maxsize=4096)(self._compute_column_digest)

    def hash_text(self, text: str) -> str:
        """Return the digest of a cell or a name, or "" if it is blank."""
        if not (normalized_text := normalize_identifier(text)):
            return ""
        text_hash = self._keyed_hash.copy()
        text_hash.update(normalized_text.encode(errors="surrogatepass"))
        return text_hash.hexdigest()

    def hash_row(self, row: InputRow) -> RowKey:
        """Return the row key of an input row."""
        cells = {self._hash_column(column): self.hash_text(text) for column, text in row.cells.items()}
        id_column, owner_column = (
            None if column is None else self._hash_column(column) for column in (row.id_column, row.owner_column)
        )
        return RowKey(self.key_id, frozendict(cells), id_column, owner_column)

    def _compute_column_digest(self, column: str) -> str:
        return self.hash_text(f"column:{' '.join(column.casefold().split())}")[:10]


class Transaction:
    """Executes the ledger's SQL on one connection, in the backend's dialect."""

    def __init__(self, connection: Any, translate_sql: Callable[[str], str]) -> None:
        self._cursor, self._translate_sql = connection.cursor(), translate_sql

    def execute(self, sql: str, *parameters: object) -> None:
        self._cursor.execute(self._translate_sql(sql), parameters)

    def execute_many(self, sql: str, rows: Sequence[Sequence[object]]) -> None:
        if rows:
            self._cursor.executemany(self._translate_sql(sql), rows)

    def fetch_rows(self, sql: str, *parameters: object) -> list[Any]:
        self.execute(sql, *parameters)
        return list(self._cursor.fetchall())

    def fetch_row(self, sql: str, *parameters: object) -> Any:
        return next(iter(self.fetch_rows(sql, *parameters)), None)


class Database(ABC):
    """One lazily opened connection to a ledger.

    Attributes:
        name: The location without credentials, for messages.
        path: The absolute path, if the database is a file.
        error_types: The driver's exceptions, which are translated to `LedgerError`.
        unerasable_locations: Descriptions of the backend's storage that an erasure cannot clear.
    """

    name: str
    path: Path | None = None
    error_types: tuple[type[Exception], ...]
    unerasable_locations: tuple[str, ...] = ()
    _list_tables_sql: str

    def __init__(self) -> None:
        self._connection = LazyConnection(self._open_connection)
        self._should_create = False
        self._row_hasher: RowHasher | None = None

    def enable_creation(self) -> None:
        """Allow a missing ledger to be created. Only writers do, so that a reader's mistyped path is an error."""
        self._should_create = True

    @contextmanager
    def open_transaction(self, *, is_write: bool = False) -> Iterator[Transaction]:
        """Open a transaction on a consistent snapshot. Writers are serialized across processes and machines."""
        with self._translate_errors(), self._connection:
            try:
                with self._connection.acquire_connection() as connection:
                    self._begin_transaction(connection, is_write=is_write)
            except self.error_types as error:
                if not self._is_stale_connection(error):
                    raise
                self._connection.close()
                with self._connection.acquire_connection() as connection:
                    self._begin_transaction(connection, is_write=is_write)
            with self._finalize_transaction(connection) as transaction:
                row_hasher = self._prepare_write(transaction) if is_write else self._row_hasher
                yield transaction
            # A secret that a migration generated is valid only once that transaction has committed.
            self._row_hasher = row_hasher

    def fetch_rows(self, sql: str, *parameters: object) -> list[Any]:
        """Run one query in a separate read transaction."""
        with self.open_transaction() as transaction:
            return transaction.fetch_rows(sql, *parameters)

    def get_row_hasher(self) -> RowHasher:
        """Return the hasher for new decisions' row keys. Only the first call opens or migrates the ledger."""
        while (row_hasher := self._row_hasher) is None:
            with self.open_transaction(is_write=True):
                pass
        return row_hasher

    def read_row_hasher(self) -> RowHasher | None:
        """Return the hasher of the stored row keys without writing, or `None` for a version 1 ledger."""
        with self.open_transaction() as transaction:
            secret = self.read_row_key_secret(transaction)
        return None if secret is None else RowHasher(secret)

    def read_row_key_secret(self, transaction: Transaction) -> bytes | None:
        """Return the secret of the row keys, or `None` for a version 1 ledger, which has none."""
        if self._read_format_version(transaction) == 1:
            return None
        match transaction.fetch_row("SELECT row_key_secret FROM adjudge.ledger_format"):
            case (bytes(stored_secret),) if stored_secret == _append_checksum(secret := stored_secret[:_SECRET_BYTES]):
                return secret
        raise self._build_corruption_error()

    def purge_deleted_rows(self) -> bool:
        """Remove the bytes of deleted rows from storage. Return false if another connection blocks that."""
        with self._translate_errors(), self._connection.acquire_connection() as connection:
            return self._purge_deleted_rows(connection)

    def close(self) -> None:
        """Close the connection. The next transaction opens a new one."""
        self._connection.close()

    def find_integrity_error(self, transaction: Transaction) -> str | None:
        """Return the first error that the backend's integrity check finds, if it has such a check."""
        return None

    @contextmanager
    def _finalize_transaction(self, connection: Any) -> Iterator[Transaction]:
        try:
            yield Transaction(connection, self._translate_sql)
            connection.execute("COMMIT")
        except BaseException:
            with suppress(*self.error_types):
                connection.execute("ROLLBACK")
            raise

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except self.error_types as error:
            with suppress(*self.error_types):
                self._connection.close()
            raise self._translate_error(error) from None
        except KeyboardInterrupt:  # An interrupt just after BEGIN would otherwise leave the write lock held.
            self._connection.close()
            raise

    def _prepare_write(self, transaction: Transaction) -> RowHasher:
        """Migrate an older ledger, which only a write does, and return its hasher."""
        # Reading the version also rejects a ledger that a newer adjudge has migrated since it was opened.
        if self._read_format_version(transaction) < FORMAT_VERSION:
            self._migrate_schema(transaction)
        return self._row_hasher or RowHasher(self.read_row_key_secret(transaction) or b"")

    def _open_connection(self) -> Any:
        self._row_hasher = None
        connection = self._create_connection()
        try:
            self._begin_transaction(connection, is_write=False)
            with self._finalize_transaction(connection) as transaction:
                is_new = self._detect_format_version(transaction) == 0
            if is_new and not self._should_create:
                raise self._build_not_found_error()
            self._configure_connection(connection, is_new=is_new)
            if is_new:
                self._begin_transaction(connection, is_write=True)
                with self._finalize_transaction(connection) as transaction:
                    self._migrate_schema(transaction)
        except BaseException:
            connection.close()
            raise
        return connection

    def _detect_format_version(self, transaction: Transaction) -> int:
        """Return the ledger's format version, or 0 for an empty database."""
        tables = {name for (name,) in transaction.fetch_rows(self._list_tables_sql)}
        if tables and "ledger_format" not in tables:
            raise LedgerError(f"{self.name} is another kind of database, not a ledger. Use a different location.")
        return self._read_format_version(transaction) if tables else 0

    def _read_format_version(self, transaction: Transaction) -> int:
        match transaction.fetch_rows("SELECT version FROM adjudge.ledger_format"):
            case [(int(version),)] if version > FORMAT_VERSION:
                raise LedgerError(describe_unsupported_version(f"The ledger {self.name}", version, FORMAT_VERSION))
            case [(int(version),)] if version > 0:
                return version
        raise self._build_corruption_error()

    def _migrate_schema(self, transaction: Transaction) -> None:
        # The version is read again under the write lock, so that only the first of several processes migrates.
        version = self._detect_format_version(transaction)
        if version == 0:
            self._create_schema(transaction)
        for statements in _MIGRATIONS[version:]:
            for statement in statements:
                transaction.execute(statement)
        transaction.execute("UPDATE adjudge.ledger_format SET version = ?", FORMAT_VERSION)
        sql = "UPDATE adjudge.ledger_format SET row_key_secret = ? WHERE row_key_secret IS NULL"
        transaction.execute(sql, _append_checksum(os.urandom(_SECRET_BYTES)))

    def _build_corruption_error(self) -> LedgerCorruptionError:
        return LedgerCorruptionError(f"The table ledger_format of {self.name} is corrupted. Restore it from a backup.")

    def _build_not_found_error(self) -> InputError:
        return InputError(
            f"There is no ledger at {self.name}. Check {format_option('ledger')} or ADJUDGE_LEDGER. Without either, "
            "run the command in the directory where the decisions were recorded."
        )

    def _create_schema(self, transaction: Transaction) -> None:  # noqa: B027
        """Create the namespace of the ledger's tables, if the backend has namespaces."""

    def _configure_connection(self, connection: Any, *, is_new: bool) -> None:  # noqa: B027
        """Apply settings outside a transaction, once the database is known to be a ledger or empty."""

    @abstractmethod
    def _create_connection(self) -> Any:
        """Open a DB-API connection in autocommit mode."""

    @abstractmethod
    def _begin_transaction(self, connection: Any, *, is_write: bool) -> None:
        """Begin a transaction, and acquire the write lock if `is_write`."""

    @abstractmethod
    def _translate_sql(self, sql: str) -> str:
        """Convert the ledger's SQL to the backend's dialect."""

    @abstractmethod
    def _purge_deleted_rows(self, connection: Any) -> bool:
        """Implement `purge_deleted_rows` outside a transaction."""

    @abstractmethod
    def _is_stale_connection(self, error: Exception) -> bool:
        """Return whether `error` means that the open connection is unusable but a new one could succeed."""

    @abstractmethod
    def _translate_error(self, error: Exception) -> LedgerError:
        """Convert one of `error_types` to an error whose message has no credentials or stored text."""


def _append_checksum(secret: bytes) -> bytes:
    # The chain does not cover the secret, and a corrupted secret would silently match no stored row key.
    return secret + sha256(secret).digest()
