"""Parquet: the reader, the writer, and lossless type inference for columns from other formats."""

import datetime as dt
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from itertools import batched, islice
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from adjudge.core.errors import InputError
from adjudge.tables.base import DetachableFile, FileTable, InputSource, OutputSpec, Row, Table, TableWriter
from adjudge.tables.columns import as_text, assign_column_names
from adjudge.tables.number_formats import get_displayed_value

_READ_BATCH_ROW_COUNT = 2048
_WRITE_BATCH_ROW_COUNT = 1024
_ROW_GROUP_BYTES = 1 << 22
# Parquet readers reject a schema that is nested about 100 levels deep, and a list counts as two levels.
_MAX_NESTED_TYPES = 40
_ADDED_COLUMN_TYPES = {bool: pa.bool_(), float: pa.float64(), str: pa.string()}
_CONVERSION_ERRORS = (pa.ArrowException, ValueError, TypeError, OverflowError)


class ParquetTable(FileTable):
    """A Parquet file.

    Attributes:
        schema: The file's Arrow schema.
        intermediate_types: The Arrow type that each column is cast to, to convert it to Python and back exactly.
    """

    def __init__(self, source: InputSource) -> None:
        super().__init__(source)
        with self._open_file() as file:
            self.schema = file.schema_arrow
            self.intermediate_types = list(self.schema.types)
            self.row_count = sum(map(self._scan_batch, _iter_batches(file)))
        self.columns, self.notes = assign_column_names(dict(enumerate(self.schema.names)), self.name)

    def iter_rows(self) -> Iterator[Row]:
        self._check_file_unchanged()
        with self._open_file() as file:
            for batch in _iter_batches(file):
                columns = map(_convert_column, batch.columns, self.intermediate_types, strict=True)
                for cells in zip(*columns, strict=True):
                    yield dict(zip(self.columns, cells, strict=True))

    @contextmanager
    def _open_file(self) -> Iterator[Any]:
        path = self.source.path
        try:
            with path.open("rb") as stream, pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False) as file:
                yield file
        except MemoryError:
            raise
        except (pa.ArrowException, OSError, ValueError, OverflowError, KeyError) as error:
            raise InputError(f"{self.name} cannot be read as Parquet ({error}). Export it again.") from error

    def _scan_batch(self, batch: Any) -> int:
        """Validate `batch`, update `intermediate_types`, and return its row count."""
        batch.validate(full=True)
        for index, column in enumerate(batch.columns):
            intermediate_type = _get_intermediate_type(column.type)
            if intermediate_type != self.intermediate_types[index]:
                try:
                    column.to_pylist()
                except ValueError, OverflowError:
                    self.intermediate_types[index] = intermediate_type
            # Conversion rejects a map with duplicate keys.
            if "map<" in str(column.type):
                _convert_column(column, self.intermediate_types[index])
        return len(batch)


def _iter_batches(file: Any) -> Iterator[Any]:
    # An iterator over several row groups retains the earlier ones in memory.
    for group_index in range(file.num_row_groups):
        yield from file.iter_batches(_READ_BATCH_ROW_COUNT, row_groups=[group_index], use_threads=False)


def _convert_column(column: Any, intermediate_type: Any) -> Any:
    if column.type != intermediate_type:
        column = column.cast(intermediate_type)
    return column.to_pylist(maps_as_pydicts="strict" if "map<" in str(intermediate_type) else None)


def _get_intermediate_type(arrow_type: Any) -> Any:
    """Return a type that converts exactly, since Python's temporal types lack nanoseconds and years after 9999."""
    if pa.types.is_timestamp(arrow_type) and arrow_type.unit == "ns":
        return pa.string()
    if pa.types.is_temporal(arrow_type):
        return pa.int32() if arrow_type.bit_width == 32 else pa.int64()
    if pa.types.is_struct(arrow_type):
        return pa.struct([field.with_type(_get_intermediate_type(field.type)) for field in arrow_type])
    if pa.types.is_list(arrow_type):
        return pa.list_(arrow_type.value_field.with_type(_get_intermediate_type(arrow_type.value_type)))
    return arrow_type


def _infer_types(table: Table, columns: Sequence[str]) -> dict[str, Any]:
    """Return for each column the Arrow type that represents all its cells exactly, or else string."""
    if table.is_text_only:
        return dict.fromkeys(columns, pa.string())
    types = dict.fromkeys(columns, pa.null())
    for column, cells in _iter_column_chunks(table, columns):
        types[column] = _promote_type(types[column], cells)
    for column, cells in _iter_column_chunks(table, columns):
        if types[column] != pa.string() and not _is_lossless_type(types[column], cells):
            types[column] = pa.string()
    return {column: pa.string() if arrow_type == pa.null() else arrow_type for column, arrow_type in types.items()}


def _build_array(cells: list[Any], arrow_type: Any) -> Any:
    if arrow_type == pa.string():
        cells = [cell if cell is None or type(cell) is str else as_text(cell) for cell in cells]
    return pa.array(_coerce_cells(cells, arrow_type), arrow_type)


def _iter_column_chunks(table: Table, columns: Sequence[str]) -> Iterator[tuple[str, list[Any]]]:
    for batch in batched(table.iter_rows(), _READ_BATCH_ROW_COUNT, strict=False):
        for column in columns:
            yield column, [get_displayed_value(row[column]) for row in batch]


def _coerce_cells(cells: list[Any], arrow_type: Any) -> list[Any]:
    """Convert `cells` to one class: a sheet yields midnight as a date, and JSON mixes floats with decimals."""
    if pa.types.is_decimal(arrow_type):
        return [Decimal(str(cell)) if type(cell) in (int, float) else cell for cell in cells]
    if pa.types.is_timestamp(arrow_type):
        return [dt.datetime.combine(cell, dt.time()) if type(cell) is dt.date else cell for cell in cells]
    return cells


def _promote_type(arrow_type: Any, cells: list[Any]) -> Any:
    cell_types = set(map(type, cells)) - {type(None)}
    if arrow_type == pa.string() or (bool in cell_types and len(cell_types) > 1):
        return pa.string()
    if dt.datetime in cell_types:
        cells = _coerce_cells(cells, pa.timestamp("us"))
    if Decimal in cell_types or pa.types.is_decimal(arrow_type):
        cells = _coerce_cells(cells, pa.decimal128(1))
    try:
        schemas = [pa.schema({"cell": field_type}) for field_type in (arrow_type, pa.array(cells).type)]
        promoted_type = pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except _CONVERSION_ERRORS:
        return pa.string()
    is_storable = "struct<>" not in str(promoted_type) and str(promoted_type).count("<") <= _MAX_NESTED_TYPES
    return promoted_type if is_storable else pa.string()


def _is_lossless_type(arrow_type: Any, cells: list[Any]) -> bool:
    try:
        decoded_cells = _build_array(cells, arrow_type).to_pylist()
    except _CONVERSION_ERRORS:
        return False
    # NaN is the only value that is not equal to itself.
    pairs = zip(_coerce_cells(cells, arrow_type), decoded_cells, strict=True)
    return all(cell == decoded_cell or (cell != cell and decoded_cell != decoded_cell) for cell, decoded_cell in pairs)


class ParquetWriter(TableWriter):
    """Writes Parquet in row groups of about `_ROW_GROUP_BYTES` bytes."""

    def __init__(self, file: IO[bytes], output: OutputSpec) -> None:
        super().__init__(file, output)
        output.check_utf8_encodable()
        self._schema, self._intermediate_types = _build_schema(output)
        self._proxy = DetachableFile(file)
        self._rows: list[Row] = []
        self._batches: list[Any] = []
        try:
            # Converting the first rows detects an unsupported cast before the run starts.
            first_rows = islice(output.table.iter_rows(), 8)
            self._build_batch([{column: row[column] for column in output.retained_columns} for row in first_rows])
            self._writer = pq.ParquetWriter(self._proxy, self._schema)
        except _CONVERSION_ERRORS as error:
            raise output.create_error(f"a column's type cannot be written ({error})") from error

    def _write_row(self, row: Row) -> None:
        self._rows.append(row)
        if len(self._rows) == _WRITE_BATCH_ROW_COUNT:
            self._flush_rows(min_bytes=_ROW_GROUP_BYTES)

    def finalize_file(self) -> None:
        self._flush_rows(min_bytes=0)
        self._writer.close()

    def close(self) -> None:
        self._proxy.detach_file()
        with suppress(pa.ArrowException, OSError):
            self._writer.close()

    def _flush_rows(self, min_bytes: int) -> None:
        """Convert the pending rows to a batch, and write a row group if the batches total `min_bytes`."""
        self._batches.append(self._build_batch(self._rows))
        self._rows = []
        if sum(batch.nbytes for batch in self._batches) >= min_bytes:
            self._writer.write_table(pa.Table.from_batches(self._batches, self._schema))
            self._batches = []

    def _build_batch(self, rows: list[Row]) -> Any:
        if self._output.table.has_number_formats:
            rows = [{column: get_displayed_value(cell) for column, cell in row.items()} for row in rows]
        arrays = [
            _build_array([row.get(name) for row in rows], self._intermediate_types.get(name, dtype)).cast(dtype)
            for name, dtype in zip(self._output.columns, self._schema.types, strict=True)
        ]
        return pa.RecordBatch.from_arrays(arrays, schema=self._schema)


def _build_schema(output: OutputSpec) -> tuple[Any, dict[str, Any]]:
    """Return the output's schema, and the intermediate type of each retained column of a Parquet input."""
    table, metadata, intermediate_types = output.table, None, {}
    types = {name: _ADDED_COLUMN_TYPES[python_type] for name, python_type in output.added_columns.items()}
    if isinstance(table, ParquetTable):
        fields = {name: field.with_name(name) for name, field in zip(table.columns, table.schema, strict=True)}
        input_types = zip(table.columns, table.intermediate_types, strict=True)
        intermediate_types = {name: arrow_type for name, arrow_type in input_types if name not in types}
        # The metadata describes the input's columns, so it is invalid once one is replaced.
        metadata = table.schema.metadata if output.retained_columns == table.columns else None
    else:
        fields, types = {}, types | _infer_types(table, output.retained_columns)
    fields |= {name: pa.field(name, arrow_type) for name, arrow_type in types.items()}
    return pa.schema([fields[name] for name in output.columns], metadata), intermediate_types
