"""A pandas, Polars or PyArrow DataFrame as a `Table`, and the conversion of its cells to Python types."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from functools import cache, partial
from typing import Any

import narwhals as nw

from adjudge.core.errors import InputError
from adjudge.core.state import MAX_STATE_DEPTH
from adjudge.tables.base import Table

_BATCH_ROW_COUNT = 4096
_DTYPES: dict[type, tuple[Any, str]] = {
    bool: (nw.Boolean, "boolean"),
    str: (nw.String, "string"),
    float: (nw.Float64, "Float64"),
}
_DUPLICATE_COLUMN_MESSAGE = "Two columns of the DataFrame have the same name. Rename one."


class DataFrameTable(Table):
    """An eager DataFrame, read through narwhals."""

    name = "DataFrame"
    row_count: int

    def __init__(self, native_frame: Any) -> None:
        try:
            self._frame = nw.from_native(native_frame, eager_only=True)
        except TypeError:
            raise InputError(
                f"Expected a pandas or Polars DataFrame or a PyArrow Table; got {type(native_frame).__name__}. "
                "Collect a lazy frame first, call to_frame() on a series, and use each() for a list."
            ) from None
        except nw.exceptions.DuplicateError:
            raise InputError(_DUPLICATE_COLUMN_MESSAGE) from None
        self._is_pandas = self._frame.implementation.is_pandas_like()
        if self._is_pandas and self._frame.to_native().columns.nlevels > 1:
            raise InputError("The DataFrame's columns have several levels (a MultiIndex). Flatten them first.")
        # pandas allows column names that are not strings.
        self._column_indexes = {str(name): index for index, name in enumerate(self._frame.columns)}
        self.columns, self.row_count = tuple(self._column_indexes), len(self._frame)
        if len(self.columns) < len(self._frame.columns):
            raise InputError(_DUPLICATE_COLUMN_MESSAGE)

    def iter_rows(self) -> Iterator[Mapping[str, Any]]:
        """Yield each row with built-in types for cells, and `None` for every kind of missing value."""
        # A column is converted when one of its cells is first read, so unused columns cost nothing.
        for start in range(0, self.row_count, _BATCH_ROW_COUNT):
            batch = self._frame[start : start + _BATCH_ROW_COUNT]
            get_column = cache(partial(self._convert_column, batch))
            yield from (_LazyRow(self.columns, get_column, index) for index in range(len(batch)))

    def get_scalar_columns(self) -> list[str]:
        """Return the columns whose type is neither nested nor binary."""
        column_dtypes = zip(self.columns, self._frame.schema.dtypes(), strict=True)
        return [name for name, dtype in column_dtypes if not dtype.is_nested() and dtype != nw.Binary]

    def append_columns(self, types: Mapping[str, type], rows: Sequence[Sequence[object]]) -> Any:
        """Return a new native frame with the columns `types`. `rows` are matched by position, not by index label."""
        backend = self._frame.implementation
        added_columns = ((name, _DTYPES[types[name]], [row[index] for row in rows]) for index, name in enumerate(types))
        if not self._is_pandas:
            series = [nw.new_series(name, values, dtype, backend=backend) for name, (dtype, _), values in added_columns]
            return self._frame.with_columns(series).to_native()
        # Use pandas' nullable dtypes: the NumPy ones would convert a missing answer to False.
        output_frame, create_array = self._frame.to_native().copy(deep=False), backend.to_native_namespace().array
        for name, (_, dtype), values in added_columns:
            output_frame[name] = create_array(values, dtype=dtype)
        return output_frame

    def _convert_column(self, batch: Any, name: str) -> list[Any]:
        index = self._column_indexes[name]
        series = batch.to_native().iloc[:, index] if self._is_pandas else batch[:, index]
        return [cell if type(cell) is str else _convert_cell(cell) for cell in series.to_list()]


class _LazyRow(Mapping[str, Any]):
    __slots__ = ("_columns", "_get_column", "_index")

    def __init__(self, columns: Sequence[str], get_column: Callable[[str], list[Any]], index: int) -> None:
        self._columns, self._get_column, self._index = columns, get_column, index

    def __getitem__(self, column: str) -> Any:
        return self._get_column(column)[self._index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)


def _convert_cell(cell: Any, depth: int = 0) -> Any:
    cell_type = type(cell)
    if cell_type.__module__ == "numpy":
        return _convert_cell(_convert_numpy_cell(cell), depth)
    if cell_type.__module__.startswith("pandas"):
        return _convert_pandas_cell(cell)
    if isinstance(cell, float | Decimal):
        return None if cell != cell else cell
    # A deeper value may be cyclic, and serialization rejects it anyway.
    if depth <= MAX_STATE_DEPTH and cell_type is dict:
        return {key: _convert_cell(item, depth + 1) for key, item in cell.items()}
    if depth <= MAX_STATE_DEPTH and cell_type in (list, tuple):
        return cell_type(_convert_cell(item, depth + 1) for item in cell)
    return cell


def _convert_numpy_cell(cell: Any) -> object:
    # `tolist` returns an integer for a nanosecond time, and a NumPy scalar for a `longdouble`.
    target_dtypes = {"M": "M8[us]", "m": "m8[us]"} if cell.dtype.name.endswith("[ns]") else {"f": "f8"}
    return cell.astype(target_dtypes.get(cell.dtype.kind, cell.dtype)).tolist()


def _convert_pandas_cell(cell: Any) -> object:
    match type(cell).__name__:
        case "NAType" | "NaTType":
            return None
        case "Timedelta":
            return cell.to_pytimedelta()
        case "Period" | "Interval":
            return str(cell)
    return cell
