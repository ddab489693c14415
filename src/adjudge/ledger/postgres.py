"""The ledger backend for Postgres, whose tables are in the schema `adjudge`."""

from contextlib import suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from adjudge.core.errors import InputError, LedgerError
from adjudge.ledger.database import LOCK_TIMEOUT_SECONDS, Database, LedgerCorruptionError, Transaction

_ADVISORY_LOCK_ID = int.from_bytes(b"adjudge")
_DEFAULT_SETTINGS = {"connect_timeout": 10, "tcp_user_timeout": 30_000, "keepalives_idle": 30}
# A SQL_ASCII database stores the client's UTF-8 bytes without conversion.
_UNICODE_ENCODINGS = ("UTF8", "SQL_ASCII")
_SET_LOCK_TIMEOUT_SQL = f"SET LOCAL lock_timeout = '{LOCK_TIMEOUT_SECONDS}s'"
_BEGIN_READ_SQL = f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {_SET_LOCK_TIMEOUT_SQL}"
# The idle timeout terminates a writer that hangs or disconnects while it holds the write lock.
_BEGIN_WRITE_SQL = (
    f"BEGIN ISOLATION LEVEL READ COMMITTED; {_SET_LOCK_TIMEOUT_SQL}; "
    f"SET LOCAL idle_in_transaction_session_timeout = '{LOCK_TIMEOUT_SECONDS}s'; "
    f"SELECT pg_advisory_xact_lock({_ADVISORY_LOCK_ID})"
)
_ERROR_HINTS: dict[type[Exception], str] = {
    psycopg.errors.DiskFull: "Free some disk space on the server, then retry.",
    psycopg.errors.LockNotAvailable: f"Another program has held its lock for {LOCK_TIMEOUT_SECONDS} seconds. Stop it.",
    psycopg.errors.InsufficientPrivilege: "Grant this user privileges on the schema adjudge.",
}


class PostgresDatabase(Database):
    """A ledger on the server at `address`, which is a URL without its scheme."""

    error_types = (psycopg.Error,)
    unerasable_locations = ("the Postgres server's write-ahead log, its replicas, and freed space until it is reused",)
    _list_tables_sql = "SELECT tablename FROM pg_tables WHERE schemaname = 'adjudge'"

    def __init__(self, address: str) -> None:
        super().__init__()
        self._settings: dict[str, Any] = _DEFAULT_SETTINGS | _parse_address(address) | {"client_encoding": "utf8"}
        host_and_port = ":".join(str(self._settings[part]) for part in ("host", "port") if part in self._settings)
        self.name = f"postgresql://{host_and_port}/{self._settings.get('dbname', '')}"
        self._has_connected = False
        self._encoding: str | None = None

    def _build_not_found_error(self) -> InputError:
        self._check_encoding()
        return super()._build_not_found_error()

    def _create_schema(self, transaction: Transaction) -> None:
        # IF NOT EXISTS would require the CREATE privilege even if an administrator has created the schema.
        if not transaction.fetch_row("SELECT 1 FROM pg_namespace WHERE nspname = 'adjudge'"):
            transaction.execute("CREATE SCHEMA adjudge")

    def _create_connection(self) -> Any:
        self._has_connected = False
        connection = psycopg.connect(autocommit=True, prepare_threshold=None, **self._settings)
        self._has_connected = True
        self._encoding = connection.info.parameter_status("server_encoding")
        return connection

    def _check_encoding(self) -> None:
        if self._encoding not in _UNICODE_ENCODINGS:
            raise LedgerError(
                f"Cannot use {self.name}: its encoding is {self._encoding}, which cannot represent all of Unicode. "
                "Use a database that was created with ENCODING 'UTF8' TEMPLATE template0."
            )

    def _begin_transaction(self, connection: Any, *, is_write: bool) -> None:
        if self._should_create:  # Existing decisions can be read and erased in any encoding.
            self._check_encoding()
        connection.execute(_BEGIN_WRITE_SQL if is_write else _BEGIN_READ_SQL)

    def _translate_sql(self, sql: str) -> str:
        return sql.replace("?", "%s")

    def _purge_deleted_rows(self, connection: Any) -> bool:
        # If the user may not vacuum a table, the server skips it with a warning instead of an error.
        notices: list[tuple[str, str]] = []

        def collect_notice(notice: psycopg.errors.Diagnostic) -> None:
            notices.append((notice.severity_nonlocalized or "", notice.message_primary or ""))

        connection.add_notice_handler(collect_notice)
        try:
            connection.execute("SET client_min_messages = warning")
            # ANALYZE replaces the planner's samples, which may quote an erased row.
            table_list_sql = "adjudge.records, adjudge.verdicts, adjudge.tallies, adjudge.pending_erasures"
            connection.execute(f"VACUUM ANALYZE {table_list_sql}")
        finally:
            connection.remove_notice_handler(collect_notice)
        if warning := next((text for severity, text in notices if severity == "WARNING"), None):
            hint = "Erase as the user who owns the ledger's tables."
            raise LedgerError(f"VACUUM of {self.name} warned: {warning}. {hint}")
        return True

    def _is_stale_connection(self, error: Exception) -> bool:
        is_lock_timeout = isinstance(error, psycopg.errors.LockNotAvailable)
        return self._has_connected and isinstance(error, psycopg.OperationalError) and not is_lock_timeout

    def _translate_error(self, error: Exception) -> LedgerError:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        for secret in filter(None, map(self._settings.get, ("password", "sslpassword"))):
            cause = cause.replace(str(secret), "***")
        if isinstance(error, psycopg.errors.UndefinedTable | psycopg.errors.UndefinedColumn):
            return LedgerCorruptionError(f"{self.name} is corrupted: {cause}. Restore it from a backup.")
        hint = _ERROR_HINTS.get(type(error), "Check the server and the URL.")
        return LedgerError(f"Cannot use the ledger {self.name}: {cause}. {hint}")


def _parse_address(address: str) -> dict[str, Any]:
    # With an unescaped @ or / in the password, part of it would be parsed, and printed, as a host or a port.
    if not set(address.rpartition("@")[0]) & set("@/"):
        with suppress(psycopg.Error, ValueError):
            settings = conninfo_to_dict(f"postgresql://{address}")
            if all(port.isdigit() for port in str(settings.get("port", "")).split(",") if port):
                return settings
    raise InputError(
        "The ledger URL is invalid. Use postgresql://user:password@host:port/database, "
        "and percent-encode any @, / or % in the password."
    )
