"""Atomic file writes, output files that are validated before a run, and the command line's state directory."""

import hashlib
import io
import os
import secrets
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from adjudge.core.errors import InputError, StorageError
from adjudge.core.formatting import format_option

STATE_DIRECTORY = Path(".adjudge")


class OutputFile:
    """A file that a command writes. It replaces no input, and other content only with `overwrite`.

    The digest of each output is stored per user and not in `.adjudge/`, so it is independent of the working directory.

    Args:
        target: The path as the user specified it.
        inputs: The files that the command reads, which need not exist yet.
        flag: The option that named `target`, as error messages show it. The default is the `out` option.
        overwrite: Whether to replace a file that differs from what adjudge last wrote there.

    Raises:
        InputError: `target` is an input, is not writable, or needs `overwrite`.
    """

    def __init__(self, target: Path, inputs: Iterable[Path], flag: str = "", *, overwrite: bool = False) -> None:
        self._target, self._should_overwrite = target, overwrite
        self.path = Path(os.path.realpath(target))
        hint = _format_hint(flag)
        if input_path := next((candidate for candidate in inputs if _is_same_file(self.path, candidate)), None):
            raise InputError(f"{target} is the input file {input_path}, which is never overwritten. {hint}.")
        try:
            if not self.path.parent.is_dir():
                raise InputError(f"The directory {target.parent} does not exist. {hint}, or create it.")
            cause = _find_unwritable_cause(self.path)
        except OSError as error:
            cause = error.strerror
        if cause:
            raise InputError(f"{target} cannot be written: {cause}. {hint}.")
        if not self._can_replace_file():
            raise InputError(
                f"{target} exists, and was edited since adjudge wrote it or was not written by adjudge. "
                f"{hint}, or add {format_option('overwrite')} to replace it."
            )

    def write_content(self, buffer: IO[bytes], prefix: bytes = b"") -> None:
        """Replace the file with `prefix` and the content of `buffer`.

        Raises:
            StorageError: The file was changed during the run. The output is saved in the same directory.
        """
        with _stage_file(self.path, prefix, buffer) as staged_path:
            digest = _compute_digest(staged_path)
            # Staging a large file is slow, so the check runs after it.
            path = self.path
            if not self._can_replace_file():
                path = path.with_stem(f"{path.stem}.{secrets.token_hex(4)}")
            staged_path.replace(path)
        _store_digest(path, digest)
        if path != self.path:
            raise StorageError(f"{self._target} changed during the run, and was not replaced. The output is in {path}.")

    def _can_replace_file(self) -> bool:
        if self._should_overwrite or not self.path.exists():
            return True
        try:
            return _get_digest_path(self.path).read_bytes() == _compute_digest(self.path)
        except OSError:
            return False


def check_standard_output(inputs: Iterable[Path]) -> None:
    """Raise `InputError` if the shell redirected standard output into one of `inputs`."""
    for path in inputs:
        # An input may not exist yet, and a substitute for standard output has no descriptor.
        with suppress(OSError):
            file_stat = os.fstat(sys.stdout.fileno())
            if stat.S_ISREG(file_stat.st_mode) and os.path.samestat(file_stat, path.stat()):
                raise InputError(f"Standard output is redirected to {path}, an input of this command.")


def open_temporary_file(path: Path, flag: str = "") -> IO[bytes]:
    """Open an unnamed file in the directory of `path`, which is deleted even if the process is killed."""
    try:
        return tempfile.TemporaryFile(dir=path.parent)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. {_format_hint(flag)}.") from error


def write_file_atomically(path: Path, content: bytes, *, is_private: bool = False) -> None:
    """Create or replace `path`, so that a reader or a crash never observes partial content.

    Args:
        path: The destination, in an existing directory.
        content: The complete new content.
        is_private: Whether to set mode 0600. Otherwise an existing file retains its mode, and a new one uses umask.

    Raises:
        OSError: The write failed, and `path` is unchanged.
    """
    with _stage_file(path, content, io.BytesIO(), is_private=is_private) as staged_path:
        staged_path.replace(path)


def create_text_writer(
    target: Path, inputs: Iterable[Path], flag: str = "", *, overwrite: bool = False
) -> Callable[[str], None]:
    """Validate an `OutputFile` now, and return a function that writes text to it."""
    output = OutputFile(target, inputs, flag, overwrite=overwrite)
    open_temporary_file(output.path, flag).close()

    def write_text(text: str) -> None:
        try:
            output.write_content(io.BytesIO(text.encode()))
        except OSError as error:
            raise StorageError(f"{target} could not be written: {error.strerror}.") from None

    return write_text


def prepare_state_path(name: str) -> Path:
    """Return the path of `name` in `STATE_DIRECTORY`, and create that directory if it is missing."""
    try:
        STATE_DIRECTORY.mkdir(mode=0o700, exist_ok=True)
        if not (gitignore_path := STATE_DIRECTORY / ".gitignore").exists():
            gitignore_path.write_text("*\n")
    except OSError as error:
        message = f"Cannot create {STATE_DIRECTORY.resolve()}: {error.strerror}. Run from a writable directory."
        raise StorageError(message) from None
    return STATE_DIRECTORY / name


@contextmanager
def _stage_file(path: Path, prefix: bytes, buffer: IO[bytes], *, is_private: bool = False) -> Iterator[Path]:
    """Yield a synced temporary file in the directory of `path` that contains `prefix`, then the content of `buffer`."""
    staged_path = path.with_name(f".adjudge-{secrets.token_hex(8)}.tmp")
    is_replacement = path.exists()
    try:
        staged_path.touch(mode=0o600 if is_private or is_replacement else 0o666, exist_ok=False)
        with staged_path.open("wb") as file:
            file.write(prefix)
            buffer.seek(0)
            shutil.copyfileobj(buffer, file)
            file.flush()
            os.fsync(file.fileno())
        if is_replacement and not is_private:
            shutil.copymode(path, staged_path)
        yield staged_path
    finally:
        staged_path.unlink(missing_ok=True)


def _compute_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()


def _get_digest_path(path: Path) -> Path:
    from platformdirs import user_state_path

    path_digest = hashlib.sha256(os.fsencode(path)).hexdigest()
    return user_state_path("adjudge", appauthor=False) / "outputs" / path_digest


def _store_digest(path: Path, digest: bytes) -> None:
    # The output is already complete. Without its digest, the next run requires `overwrite`.
    with suppress(OSError):
        digest_path = _get_digest_path(path)
        digest_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        digest_path.write_bytes(digest)


def _is_same_file(path: Path, other_path: Path) -> bool:
    try:
        return path.samefile(other_path)
    except OSError:
        return str(path) == os.path.realpath(other_path)


def _find_unwritable_cause(path: Path) -> str | None:
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(mode):
        return "it is a directory" if stat.S_ISDIR(mode) else "it is not a regular file"
    return None if os.access(path, os.W_OK) else "it is read-only"


def _format_hint(flag: str) -> str:
    return f"Choose another {flag or format_option('out')}"
