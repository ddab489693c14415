"""Terminal output. Commands print only through this module, which escapes the control codes in users' text."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

from adjudge.core.formatting import escape_text


def print_stdout(text: str = "", stream: TextIO | None = None) -> None:
    """Print a command's result on standard output, or on `stream`."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    lines = "\n".join(map(escape_text, text.split("\n")))
    print(lines.encode(encoding, "backslashreplace").decode(encoding), file=stream)


def print_stderr(text: str = "") -> None:
    """Print a diagnostic on standard error."""
    print_stdout(text, sys.stderr)


def print_json(value: object, stream: TextIO | None = None) -> None:
    """Print `value` as one line of ASCII JSON."""
    from pydantic_core import to_jsonable_python

    print(json.dumps(to_jsonable_python(value)), file=stream or sys.stdout)


def print_result(value: object, lines: Iterable[str], as_json: bool) -> None:
    """Print a command's result: `value` if `as_json` is set, and otherwise `lines`."""
    if as_json:
        print_json(value)
    else:
        print_stdout("\n".join(lines))


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return aligned columns, with each cell truncated to 60 characters."""
    cells = [[escape_text(cell, 60) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=False)).rstrip() for row in cells)
