"""SQLite connections, journal modes and vacuuming, for both the cache and the ledger."""

import os
import re
import sqlite3
import time
from contextlib import suppress
from pathlib import Path

BUSY_TIMEOUT_SECONDS = 30.0
_CHECKPOINT_TIMEOUT_SECONDS = 3
# A FUSE mount may be remote, and a virtual machine's shared directory is also accessible to its host.
_NETWORK_FILE_SYSTEM_PATTERN = re.compile(
    r"nfs\d?|cifs|smb\w*|afpfs|(web)?dav\w*|afs|ceph|glusterfs|lustre|gpfs|beegfs|panfs|wekafs|gfs2|ocfs2"
    r"|9p|virtiofs|vboxsf|drvfs|prl_fs|fakeowner|(mac|osx)?fuse(fs)?(\..+)?",
    re.IGNORECASE,
)


class _Connection(sqlite3.Connection):
    """Closes without a `ResourceWarning` when it is collected, because closing a `Judge` is optional."""

    def __del__(self) -> None:
        # This also runs if `__init__` failed, and `close` then raises.
        with suppress(sqlite3.ProgrammingError):
            self.close()


def open_connection(path: Path) -> sqlite3.Connection:
    """Open an autocommit connection with `secure_delete`. Create the file with mode 0600 if it is missing."""
    # Closing any descriptor of a file releases this process's SQLite locks on it, so never open one that exists.
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # SQLite creates its journal files with the same mode.
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    connection = sqlite3.connect(
        path, timeout=BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False, factory=_Connection
    )
    connection.execute("PRAGMA secure_delete = ON")
    return connection


def is_on_network_file_system(path: Path) -> bool:
    import psutil

    resolved_path = path.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if resolved_path.is_relative_to(mount.mountpoint)]
    if not mounts:
        return resolved_path.drive.startswith("\\\\")  # A Windows UNC path has no mount point.
    # Of several file systems at one mount point, the last one listed is visible.
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint))
    return bool(_NETWORK_FILE_SYSTEM_PATTERN.fullmatch(mount.fstype)) or "remote" in mount.opts.split(",")


def set_journal_mode(connection: sqlite3.Connection, path: Path, *, is_new: bool) -> None:
    """Use a rollback journal on a network file system, and a write-ahead log for a new local file.

    A write-ahead log needs memory that all processes share, which two machines do not have. An existing
    local file retains its mode, because other machines may mount its directory.
    """
    if is_on_network_file_system(path):
        _switch_journal_mode(connection, "DELETE")
    elif is_new:
        _switch_journal_mode(connection, "WAL")


def _switch_journal_mode(connection: sqlite3.Connection, mode: str) -> None:
    # SQLite does not apply its busy timeout when two connections change the mode concurrently.
    deadline = time.monotonic() + BUSY_TIMEOUT_SECONDS
    while True:
        try:
            connection.execute(f"PRAGMA journal_mode = {mode}")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
        else:
            return


def vacuum_database(connection: sqlite3.Connection) -> bool:
    """Remove deleted rows' bytes from the file and its log. Return false if a reader still pins the old pages."""
    # `secure_delete` does not overwrite the stale copies of a row that page splits create.
    connection.execute("VACUUM")
    connection.execute(f"PRAGMA busy_timeout = {_CHECKPOINT_TIMEOUT_SECONDS * 1000}")
    try:
        return not connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
    finally:
        connection.execute(f"PRAGMA busy_timeout = {BUSY_TIMEOUT_SECONDS * 1000:.0f}")
