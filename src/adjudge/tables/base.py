"""The `Table` protocol, and the base classes of the file readers and writers."""

import io
import os
import shutil
import stat
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, BinaryIO, Protocol

from adjudge.core.errors import AdjudgeError, InputError, StorageError
from adjudge.tables.columns import as_text, find_name, truncate_text

type Row = dict[str, Any]

STDIN_PATH = Path("/dev/stdin")
TEXT_COLUMN = "text"
"""The column name for a file whose rows are strings."""
_WRITE_ERRORS = (OSError, ValueError, TypeError)


class Table(Protocol):
    """A source of rows with named columns, such as a file, a data frame, a directory or a SQL query.

    An implementation inherits from this class, sets `name`, `columns` and `row_count`, and defines `iter_rows`.

    Attributes:
        name: The table's name in messages.
        columns: The distinct column names, in order.
        row_count: The number of rows, or `None` if it is unknown until they are read.
        notes: Messages for the user about what was skipped or assumed in reading the source.
        has_number_formats: Whether any cell may be a `FormattedCell`.
        is_text_only: Whether every cell is a string, so that a writer need not infer column types.
        is_json: Whether cells may contain values that only JSON can encode, such as a lone surrogate.
    """

    name: str
    columns: tuple[str, ...]
    row_count: int | None
    notes: tuple[str, ...] = ()
    has_number_formats: bool = False
    is_text_only: bool = False
    is_json: bool = False

    @abstractmethod
    def iter_rows(self) -> Iterator[Mapping[str, Any]]:
        """Yield every row in order. Each call starts again from the first row."""

    def iter_numbered_rows(self) -> Iterator[tuple[int, Mapping[str, Any]]]:
        """Yield each row with the number that identifies it in messages."""
        return enumerate(self.iter_rows(), 1)

    def find_column(self, name: str, *, flag: str) -> str:
        """Return the column that matches `name`, ignoring case and spacing. Errors name the option `flag`."""
        return find_name(name, self.columns, source_name=self.name, kind="column", flag=flag)


@dataclass(frozen=True, slots=True)
class InputSource:
    """An input that can be read repeatedly.

    Attributes:
        name: The input's name in messages.
        path: A regular file with the content. For a pipe, it is a temporary copy.
        original_path: The path that the caller specified.
    """

    name: str
    path: Path
    original_path: Path

    def read_prefix(self, byte_count: int) -> bytes:
        with translate_read_errors(self.name), self.path.open("rb") as file:
            return file.read(byte_count)


@contextmanager
def open_source(location: str | Path) -> Iterator[InputSource]:
    """Open the file at `location`, or standard input for "-". A pipe is copied to a temporary file."""
    with ExitStack() as stack:
        if str(location) != "-":
            name, path = str(Path(location)), Path(location).absolute()
            with translate_read_errors(name), path.open("rb") as file:
                is_regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
                source = InputSource(name, path if is_regular else _spool_stream(file, name, stack), path)
        elif sys.stdin is None:
            raise InputError("Standard input is closed. Pipe rows into it, or specify a file.")
        else:
            source = InputSource("standard input", _spool_stream(sys.stdin.buffer, "standard input", stack), STDIN_PATH)
        yield source


def _spool_stream(stream: BinaryIO, name: str, stack: ExitStack) -> Path:
    try:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="adjudge-")), "input")
        path.touch(mode=0o600)
        with path.open("wb") as spool_file:
            shutil.copyfileobj(stream, spool_file)
    except OSError as error:
        raise StorageError(
            f"Cannot copy {name} to a temporary file: {error.strerror or error}. "
            "Free disk space, or set TMPDIR to another directory."
        ) from error
    return path


@contextmanager
def translate_read_errors(name: str) -> Iterator[None]:
    """Convert an `OSError` to an `InputError` that names the file."""
    try:
        yield
    except FileNotFoundError as error:
        raise InputError(f"{name} does not exist. Check the path.") from error
    except IsADirectoryError as error:
        raise InputError(f"{name} is a directory; expected a file.") from error
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror or error}.") from error


class FileTable(Table):
    """The base class of the file readers. Each constructor validates the entire file and counts its rows."""

    row_count: int

    def __init__(self, source: InputSource) -> None:
        self.source, self.name = source, source.name
        self._file_version = self._get_file_version()

    def check_header(self) -> None:
        """Raise `InputError` if the header may be a data row. Call it when no named column confirms the header."""

    def _get_file_version(self) -> tuple[int, int]:
        with translate_read_errors(self.name):
            file_stat = self.source.path.stat()
        return file_stat.st_size, file_stat.st_mtime_ns

    def _check_file_unchanged(self) -> None:
        if self._get_file_version() != self._file_version:
            raise InputError(f"{self.name} changed after it was validated. Save it, then run again.")


class OutputSpec:
    """The content of an output file: the columns of `table`, followed by `added_columns`.

    Attributes:
        name: The output's name in messages.
        columns: The output's columns. An added column replaces an input column of the same name.
        retained_columns: The input columns that no added column replaces.
    """

    def __init__(self, name: str, table: Table, added_columns: Mapping[str, type]) -> None:
        self.name, self.table, self.added_columns = name, table, added_columns
        self.columns = tuple(dict.fromkeys((*table.columns, *added_columns)))
        self.retained_columns = tuple(column for column in table.columns if column not in added_columns)

    def check_cells(self, find_violation: Callable[[Any], str | None]) -> None:
        """Raise `InputError` for the first column name or cell in which `find_violation` describes a violation."""
        for column in self.columns:
            if violation := find_violation(column):
                raise self.create_error(f'the header "{truncate_text(column)}" has {violation}')
        for row_number, row in self.table.iter_numbered_rows():
            for column in self.retained_columns:
                if violation := find_violation(row[column]):
                    raise self.create_error(f'row {row_number:,}, column "{truncate_text(column)}", has {violation}')

    def check_utf8_encodable(self) -> None:
        """Raise `InputError` for a lone surrogate, which only JSON input can contain."""
        if self.table.is_json:
            self.check_cells(find_lone_surrogate)

    @contextmanager
    def translate_write_errors(self) -> Iterator[None]:
        """Convert an operating system or library error to a `StorageError` that names the output."""
        try:
            yield
        except AdjudgeError:
            raise
        except _WRITE_ERRORS as error:
            raise _create_write_error(self.name, error) from error

    def create_error(self, cause: str) -> InputError:
        return InputError(f"{self.name} cannot store {self.table.name}: {cause}. Write a .jsonl file instead.")


def find_lone_surrogate(cell: Any) -> str | None:
    """Describe the violation if `cell` cannot be encoded as UTF-8."""
    try:
        as_text(cell).encode()
    except UnicodeEncodeError:
        return "a lone surrogate (an incomplete Unicode character)"
    return None


class TableWriter(ABC):
    """The base class of the file writers. Each constructor rejects input that its format cannot represent.

    Attributes:
        escaped_count: The number of cells prefixed with an apostrophe so that they are not evaluated as formulas.
        prefix: Bytes to insert at the start of the file, such as a byte-order mark, once every row is written.
    """

    escaped_count = 0
    prefix = b""

    def __init__(self, file: IO[bytes], output: OutputSpec) -> None:
        self._file, self._output = file, output

    def write_row(self, row: Mapping[str, Any], added_values: Sequence[Any]) -> None:
        """Write `row` with one value per added column. Raise `StorageError` if that fails."""
        output_row = dict(row)
        output_row.update(zip(self._output.added_columns, added_values, strict=True))
        try:
            self._write_row(output_row)
        except _WRITE_ERRORS as error:
            raise _create_write_error(self._output.name, error) from error

    @abstractmethod
    def _write_row(self, row: Row) -> None: ...

    def finalize_file(self) -> None:  # noqa: B027
        """Write the trailer that follows the last row, if the format has one."""

    def close(self) -> None:  # noqa: B027
        """Release the writer's resources, whether or not the file was finalized."""


def _create_write_error(name: str, error: Exception) -> StorageError:
    if isinstance(error, BrokenPipeError):
        return StorageError(f"{name} was closed by the process that was reading it.")
    if isinstance(error, OSError):
        return StorageError(
            f"{name} could not be written: {error.strerror or error}. "
            "Check that the disk has free space and that no other program has the file open, then run again."
        )
    return StorageError(f"{name} could not be written: {error}. Write a .jsonl file instead.")


class DetachableFile:
    """A proxy for an output file. Libraries write to an abandoned file when their writer is garbage-collected."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def detach_file(self) -> None:
        """Redirect later writes to memory, where they cannot fail."""
        self._file = io.BytesIO()
