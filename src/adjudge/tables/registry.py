"""Format detection, and the selection of a reader or writer for a file."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO

from adjudge.core.errors import InputError
from adjudge.core.formatting import format_option
from adjudge.storage.files import OutputFile, check_standard_output, open_temporary_file
from adjudge.tables.base import TEXT_COLUMN, FileTable, InputSource, OutputSpec, Table, TableWriter, open_source
from adjudge.tables.columns import has_names
from adjudge.tables.delimited import DelimitedTable, DelimitedWriter, detect_dialect
from adjudge.tables.json import JsonArrayWriter, JsonLinesWriter, JsonTable, PipeWriter
from adjudge.tables.text import LinesTable, TextFile

FORMATS = ("csv", "tsv", "jsonl", "json", "parquet", "xlsx", "text")

_FORMAT_ALIASES = {"ndjson": "jsonl", "txt": "text", "tab": "tsv", "pq": "parquet", "xlsm": "xlsx", "xls": "xlsx"}
_FORMATS_BY_SIGNATURE = {b"PAR1\x15": "parquet", b"PK\x03\x04": "xlsx", b"\xd0\xcf\x11\xe0": "xlsx"}
_COMPRESSION_SIGNATURES = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh91AY")
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*(\{|"|\]\s*$))')
_MARKUP_START = re.compile(r"\s*(<(\?xml|!doctype|html|table)|%PDF-)", re.IGNORECASE)
_OUTPUT_EXTENSIONS = ".csv, .tsv, .jsonl, .ndjson, .json, .parquet, .xlsx"


def resolve_format(name: str) -> str | None:
    """Return the member of `FORMATS` for a format name, alias or extension, or `None` if it is unknown."""
    name = name.strip().lower().removeprefix(".")
    return name if name in FORMATS else _FORMAT_ALIASES.get(name)


def detect_binary_format(source: InputSource) -> str | None:
    """Return the format that the file's signature identifies. Raise `InputError` for a compressed file."""
    prefix = source.read_prefix(8)
    if prefix.startswith(_COMPRESSION_SIGNATURES):
        raise InputError(
            f'{source.name} is compressed. Decompress it, or pipe the data to standard input and pass "-" as the path.'
        )
    return next((name for signature, name in _FORMATS_BY_SIGNATURE.items() if prefix.startswith(signature)), None)


@contextmanager
def open_table(
    source: str | Path,
    *,
    sheet: str | None = None,
    format: str | None = None,
    expected_columns: Sequence[str] = (),
    encoding: str | None = None,
    has_header: bool = True,
) -> Iterator[FileTable]:
    """Validate an entire file and open it as a table.

    Args:
        source: The path, or "-" for standard input.
        sheet: The sheet of a workbook. By default, the first visible one that has `expected_columns`.
        format: One of `FORMATS`. By default, it is detected from the extension and the content.
        expected_columns: Hints for detecting the header, the separator and the sheet. They need not exist.
        encoding: The encoding of a text file that has no byte-order mark. The default is UTF-8.
        has_header: If false, the columns of a sheet or delimited file are `column_1`, `column_2`, ...

    Yields:
        The table, which can be read until the context exits.

    Raises:
        InputError: The file is unreadable or malformed, or an option does not apply to it.
    """
    format_flag = format_option("format")
    requested_format = None if format is None else resolve_format(format)
    if format is not None and requested_format is None:
        raise InputError(f'{format_flag} must be one of {", ".join(FORMATS)}; got "{format}".')
    with open_source(source) as input_source:
        name, binary_format = input_source.name, detect_binary_format(input_source)
        extension = Path(name).suffix
        format = binary_format or requested_format or resolve_format(extension)
        if binary_format == "xlsx":
            from adjudge.tables.excel import SheetTable

            yield SheetTable(input_source, sheet, expected_columns, has_header=has_header)
        elif sheet is not None:
            raise InputError(f"{name} is not an Excel workbook, so it has no sheets. Omit {format_option('sheet')}.")
        elif extension and not format:
            raise InputError(f"{name} has an unknown extension. Set {format_flag} to one of {', '.join(FORMATS)}.")
        elif format == "parquet":
            from adjudge.tables.parquet import ParquetTable

            yield ParquetTable(input_source)
        else:
            file = TextFile.from_source(input_source, encoding, format_option("encoding"))
            is_plain_text = requested_format == "text"
            yield LinesTable(file) if is_plain_text else _create_text_table(file, format, expected_columns, has_header)


def _create_text_table(
    file: TextFile, format: str | None, expected_columns: Sequence[str], has_header: bool
) -> FileTable:
    with file.open_stream() as stream:
        prefix = stream.read(1 << 12)
    has_expected_names = bool(expected_columns) and not has_names([TEXT_COLUMN], expected_columns)
    if format in ("json", "jsonl") or (_JSON_START.match(prefix) and (format != "text" or has_expected_names)):
        return JsonTable(file, expected_columns, is_json_lines=format == "jsonl")
    if format not in ("text", None) and _MARKUP_START.match(prefix):
        raise InputError(f"{file.name} is a web page or a document, not a table. Export it as xlsx or CSV.")
    candidate = detect_dialect(file, expected_columns, "\t" if format == "tsv" else ",", has_header=has_header)
    # Without a .csv or .tsv extension, a header needs evidence: a false positive would drop the first row.
    if (
        format in ("csv", "tsv")
        or candidate.dialect.is_declared
        or has_names(candidate.header, expected_columns)
        or (candidate.is_tabular and (has_expected_names or (format != "text" and not expected_columns)))
    ):
        return DelimitedTable(file, candidate.dialect, expected_columns, has_header=has_header)
    if format == "xlsx":
        raise InputError(f"{file.name} is not an Excel workbook. Save it as xlsx, or set {format_option('format')}.")
    return LinesTable(file)


@contextmanager
def write_table(
    target: Path | None,
    source: Table,
    added_columns: Mapping[str, type],
    *,
    should_escape: bool = True,
    inputs: Sequence[Path] = (),
    overwrite: bool = False,
) -> Iterator[TableWriter]:
    """Open a writer for the rows of `source` with added columns.

    Entering the context raises `InputError` for every predictable failure. `target` is replaced atomically, and
    only if the context exits without an exception.

    Args:
        target: The output path, whose extension selects the format. `None` writes JSON Lines to standard output.
        source: The table whose rows will be written.
        added_columns: The type of each added column, by name.
        should_escape: Whether to escape CSV and TSV cells that a spreadsheet would evaluate as formulas.
        inputs: Other input files, which `target` must not replace.
        overwrite: Whether to replace a file that differs from what adjudge last wrote to `target`.

    Yields:
        The writer.
    """
    if isinstance(source, FileTable):
        inputs = [source.source.original_path, *inputs]
    if target is None:
        check_standard_output(inputs)
        yield PipeWriter(sys.stdout.buffer, OutputSpec("Standard output", source, added_columns))
        return
    output = OutputSpec(str(target), source, added_columns)
    file = OutputFile(target, inputs, overwrite=overwrite)
    temporary_file = open_temporary_file(file.path)
    try:
        with output.translate_write_errors():
            writer = _create_writer(target.suffix.lower(), temporary_file, output, should_escape)
        with closing(writer):
            yield writer
            with output.translate_write_errors():
                writer.finalize_file()
                temporary_file.flush()
                file.write_content(temporary_file, writer.prefix)
    finally:
        # Closing flushes, which on a full disk would fail again and mask the first error.
        with suppress(OSError):
            temporary_file.close()


def _create_writer(extension: str, file: IO[bytes], output: OutputSpec, should_escape: bool) -> TableWriter:
    match extension:
        case ".csv" | ".tsv":
            return DelimitedWriter(file, output, "," if extension == ".csv" else "\t", should_escape=should_escape)
        case ".jsonl" | ".ndjson":
            return JsonLinesWriter(file, output)
        case ".json":
            return JsonArrayWriter(file, output)
        case ".parquet":
            from adjudge.tables.parquet import ParquetWriter

            return ParquetWriter(file, output)
        case ".xlsx":
            from adjudge.tables.excel import XlsxWriter

            return XlsxWriter(file, output)
    raise InputError(f"{output.name} has an unknown extension. Use one of: {_OUTPUT_EXTENSIONS}.")
