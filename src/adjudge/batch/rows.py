"""Convert a `Table` and its column options to subjects and a task."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from functools import partial
from types import NoneType
from typing import Any

from adjudge.core.errors import InputError, RuleError
from adjudge.core.formatting import escape_text, format_option
from adjudge.core.identity import Identity, InputRow, extract_cells, serialize_id
from adjudge.core.policy import Policy
from adjudge.expressions import validate_sync_function
from adjudge.runtime.engine import Engine
from adjudge.runtime.task import Task
from adjudge.tables import Table
from adjudge.tables.columns import CellError, as_text, find_name, format_names, normalize_cell_text, normalize_name

type ColumnNames = str | Sequence[str] | None

_STRINGIFIED_TYPES = (int, float, Decimal, date, time, timedelta, NoneType)
_NON_KEY_TYPES = (dict, list, tuple, bytes, CellError)


@dataclass(frozen=True)
class ColumnSelection:
    """The role of each column, as the keywords `columns`, `seen_as`, `id` and `owner` assign it."""

    columns: ColumnNames = None
    seen_as: Callable[[Any], object] | None = None
    id: str | None = None
    owner: str | None = None


class RowSubject(dict[str, Any]):
    """The normalized copy of a row that predicates and `seen_as` receive. Key lookup ignores case and spacing.

    Attributes:
        row: The original cells, including the label columns.
        row_number: The number that identifies the row in messages.
    """

    __slots__ = ("_find_column", "row", "row_number")

    def __init__(
        self, cells: dict[str, Any], row: Mapping[str, Any], row_number: int, find_column: Callable[..., str]
    ) -> None:
        super().__init__(cells)
        self.row, self.row_number, self._find_column = row, row_number, find_column

    def __missing__(self, name: str) -> Any:
        try:
            return super().get(self._find_column(str(name), flag="the column"))
        except InputError as error:
            raise _ColumnNotFoundError(str(error)) from None

    # Unlike `dict.get`, this reads through `__getitem__` and `__missing__`.
    get = Mapping.get  # type: ignore[assignment]

    def copy_with_error(self, error: CellError) -> RowSubject:
        """Return a copy that raises `error` when any of its cells is read."""
        return _SubjectWithErrors(dict.fromkeys(self, error), self.row, self.row_number, self._find_column)


class _SubjectWithErrors(RowSubject):
    """A row that raises when one of its `CellError` cells is read. Other rows avoid this overhead."""

    __slots__ = ()

    def __getitem__(self, name: str) -> Any:
        return require_value(super().__getitem__(name))

    def __iter__(self) -> Iterator[str]:
        # With this method overridden, `dict(row)`, `row.copy()` and `**row` read through `__getitem__`.
        return super().__iter__()

    def items(self) -> Any:
        return dict(self).items()

    def values(self) -> Any:
        return dict(self).values()

    def pop(self, *arguments: Any) -> Any:
        return require_value(super().pop(*arguments))

    def __repr__(self) -> str:
        return repr(dict(self))


class _ColumnNotFoundError(InputError, KeyError):
    __str__ = Exception.__str__


class TableSubjects:
    """The rows of a table as subjects. The constructor resolves and validates every column name.

    Args:
        table: The source of the rows.
        selection: The input, id and owner columns.
        label_columns: The columns to exclude from the model's input, the rules' code and the row key.
        key_columns: The columns to read for the row key, or `None` for all.
        sample_size: The size of a random sample of the rows, or `None` for all.
        seed: The seed of that sample.

    Attributes:
        row_count: The number of subjects, or `None` if the table's is unknown.
        input_columns: The normalized names of the columns in the model's input, or `None` with `seen_as`.
    """

    def __init__(
        self,
        table: Table,
        selection: ColumnSelection,
        label_columns: Iterable[str] = (),
        *,
        key_columns: Sequence[str] | None = None,
        sample_size: int | None = None,
        seed: int = 0,
    ) -> None:
        self.table, self._key_columns = table, key_columns
        # Subjects do not reference the table, so copying or pickling one does not copy every row.
        self._find_column = partial(find_name, names=table.columns, source_name=table.name, kind="column")
        self.id_column, self.owner_column = (
            None if name is None else self._resolve_column(name, keyword)
            for keyword, name in (("id", selection.id), ("owner", selection.owner))
        )
        self.label_columns = tuple(self._resolve_column(name, "label") for name in label_columns)
        if selection.seen_as is None:
            self._columns_by_field = self._resolve_input_columns(selection.columns)
            self.projection = _create_projection(self._columns_by_field)
        elif selection.columns is None:
            self._columns_by_field, self.projection = {}, validate_sync_function(selection.seen_as, "seen_as")
        else:
            raise InputError("columns= and seen_as= are mutually exclusive: both define the model's input.")
        self.input_columns = tuple(map(normalize_name, self._columns_by_field)) or None
        self._sample_indexes = None if sample_size is None else _sample_row_indexes(table, sample_size, seed)
        self.row_count = table.row_count if self._sample_indexes is None else len(self._sample_indexes)

    def create_task(self, rules: Mapping[str, Any], policy: Policy, purpose: str | None = None) -> Task:
        """Build the task for these subjects, and check that each certificate covers the same input columns."""
        if not isinstance(rules, Mapping):
            raise RuleError(f'rules must be a mapping by key, such as {{"refund": rule}}; got {type(rules).__name__}.')
        task = Engine.create_task(
            rules,
            policy,
            projection=self.projection,
            identity_resolver=self.get_identity,
            purpose=purpose,
            should_isolate_code_errors=True,
        )
        for key, certificate in task.policy.certificates.items():
            if certificate.columns and self.input_columns and certificate.columns != self.input_columns:
                raise RuleError(
                    f'"{key}" was certified on {format_names(certificate.columns)}, but the input columns are now '
                    f"{format_names(self.input_columns)}. Use the same {format_option('columns')}, or certify it again."
                )
        return task

    def iter_numbered_rows(self) -> Iterator[tuple[int, Mapping[str, Any]]]:
        """Iterate over the row numbers and original cells of the sampled rows."""
        rows = self.table.iter_numbered_rows()
        if self._sample_indexes is None:
            return rows
        return (row for index, row in enumerate(rows) if index in self._sample_indexes)

    def iter_subjects(self, task: Task) -> Iterator[RowSubject]:
        """Yield each row's subject, which has only the input columns unless `task` runs user code."""
        columns = None if task.rules.has_predicates else list(self._columns_by_field.values()) or None
        for row_number, row in self.iter_numbered_rows():
            yield self.create_subject(row, row_number, columns)

    def create_subject(
        self, row: Mapping[str, Any], row_number: int, columns: Iterable[str] | None = None
    ) -> RowSubject:
        """Return the subject for `row`, restricted to `columns` unless that is `None`."""
        cells, subject_type = {}, RowSubject
        for column in row if columns is None else columns:
            if column not in self.label_columns:
                cell = row[column]
                if type(cell) is CellError:
                    subject_type = _SubjectWithErrors
                cells[column] = _normalize_cell(cell)
        return subject_type(cells, row, row_number, self._find_column)

    def get_identity(self, subject: RowSubject) -> Identity:
        """Return the id, owner and row key under which the ledger records `subject`."""
        row = subject.row
        subject_id, owner = (
            None if column is None else serialize_id(_normalize_cell(require_value(row[column])))
            for column in (self.id_column, self.owner_column)
        )
        scalars = {
            column: _normalize_cell(cell)
            for column in (row if self._key_columns is None else self._key_columns)
            if column not in self.label_columns and not isinstance(cell := row[column], _NON_KEY_TYPES)
        }
        return Identity(subject_id, owner, InputRow(extract_cells(scalars), self.id_column, self.owner_column))

    def format_row_name(self, subject: RowSubject) -> str:
        """Return the row's name in messages, such as `Row 3 (T-17)`."""
        name = f"Row {subject.row_number:,}"
        if self.id_column is None:
            return name
        return f"{name} ({escape_text(normalize_cell_text(as_text(subject.row[self.id_column])), 60)})"

    def _resolve_column(self, name: object, keyword: str) -> str:
        # pandas allows column names that are not strings.
        return self.table.find_column(str(name), flag=format_option(keyword))

    def _resolve_input_columns(self, names: object) -> dict[str, str]:
        """Map each field of the model's input to its column. There is no default among several columns."""
        table, option = self.table, format_option("columns")
        if isinstance(names, str) or not isinstance(names, Iterable):
            names = [] if names is None else [names]
        if columns := {name: self._find_column(name, flag=option) for name in map(str, names)}:
            if leaked_columns := set(columns.values()) & set(self.label_columns):
                raise InputError(
                    f'"{min(leaked_columns)}" is a label column, so it cannot be model input. Remove it from {option}.'
                )
            return columns
        candidates = [name for name in table.columns if name not in self.label_columns]
        if len(candidates) > 1:
            raise InputError(
                f"{table.name} has several columns: {format_names(candidates)}. Select the model's input with {option}."
            )
        return {name: name for name in candidates}


def require_value(cell: Any) -> Any:
    """Return `cell`, or raise `InputError` if it is a `CellError`."""
    if type(cell) is CellError:
        raise InputError(cell.message)
    return cell


def _sample_row_indexes(table: Table, sample_size: int, seed: int) -> frozenset[int] | None:
    row_count = sum(1 for _ in table.iter_rows()) if table.row_count is None else table.row_count
    return None if sample_size >= row_count else frozenset(random.Random(seed).sample(range(row_count), sample_size))


def _normalize_cell(cell: object) -> object:
    if isinstance(cell, str):
        return normalize_cell_text(cell)
    return None if isinstance(cell, float) and math.isnan(cell) else cell


def _create_projection(columns_by_field: Mapping[str, str]) -> Callable[[Any], object]:
    """Return a function that projects one column to plain text, or several to an object."""
    if len(columns_by_field) == 1:
        (only_column,) = columns_by_field.values()
        return lambda row: _project_cell(row[only_column])
    return lambda row: {field: _project_cell(row[column]) for field, column in columns_by_field.items()}


def _project_cell(cell: object) -> object:
    """Convert a cell of a `RowSubject`, which is already normalized, to model input."""
    if isinstance(cell, bytes):
        raise InputError("An input cell contains bytes; expected text. Decode the column first.")
    # Numbers and dates become text, so that a row gets the same answer in every file format.
    return as_text(cell) if isinstance(cell, _STRINGIFIED_TYPES) else cell
