"""The syntax tree of a template, and its source lines with their locations in a file or fragment."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, repeat
from tokenize import TokenError
from types import CodeType
from typing import Any, NamedTuple

from adjudge.core.errors import TemplateError
from adjudge.core.evidence import DecisionSource

MAX_DEPTH = 64
MAX_SOURCE_BYTES = 256 * 1024

_DOCSTRING_START_PATTERN = re.compile(r"""(^\s*|["'])kedi\s*$""")
_RAW_DOCSTRING_START_PATTERN = re.compile(r"""\b[rR]["']{3}\s*kedi\s*$""")
_ESCAPE_PATTERN = re.compile(r"\\(.)", re.DOTALL)
_CONTROL_CHARACTER_PATTERN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff]")


class SourceLocation(NamedTuple):
    """A path, line and column, with the stripped text of that line."""

    source: DecisionSource
    text: str = ""

    def shift_column(self, column_count: int) -> SourceLocation:
        column = self.source.column
        return SourceLocation(self.source._replace(column=column and column + column_count), self.text)

    def build_error(self, message: str) -> TemplateError:
        return TemplateError(message, *self.source, text=self.text)


class SourceLine(NamedTuple):
    """An unparsed line. `location` points to its first non-whitespace character."""

    raw_text: str
    indent: int
    location: SourceLocation


@dataclass(frozen=True, slots=True)
class PythonCode:
    """A compiled expression or function body. `names` contains every identifier in it."""

    code: CodeType
    names: frozenset[str]
    location: SourceLocation


@dataclass(frozen=True, slots=True)
class ComputedSubstitution:
    """A Python expression in text. `is_bare` is true if it has no angle brackets."""

    expression: PythonCode
    is_bare: bool


@dataclass(frozen=True, slots=True)
class BindingReference:
    """A `<name>` substitution."""

    name: str


@dataclass(frozen=True, slots=True)
class BindingTarget:
    """`[name: type]`: an output of a block, or the target of an assignment."""

    name: str
    type: PythonCode | None
    location: SourceLocation


Substitution = BindingReference | ComputedSubstitution
type TextSegment = str | Substitution | BindingTarget
type TemplateText = tuple[TextSegment, ...]
type TemplateValue = PythonCode | TemplateText


@dataclass(frozen=True, eq=False)
class Block:
    """Rows of text that are evaluated in one model call. A claim is a block with one row and no outputs."""

    rows: tuple[TemplateText, ...]
    outputs: tuple[BindingTarget, ...]
    substitutions: tuple[Substitution, ...]
    source_text: str
    location: SourceLocation

    @cached_property
    def input_names(self) -> frozenset[str]:
        return frozenset(segment.name for segment in self.substitutions if isinstance(segment, BindingReference))


@dataclass(frozen=True, slots=True)
class Assignment:
    """`[name: type] = value` if `is_declaration`, otherwise `[name] := value`."""

    target: BindingTarget
    value: TemplateValue
    is_declaration: bool


@dataclass(frozen=True, slots=True)
class ReturnStatement:
    """`= value`."""

    value: TemplateValue
    location: SourceLocation


@dataclass(frozen=True, slots=True)
class IfStatement:
    """`> if:` and its optional `> else:`. The test is a Python expression or a claim."""

    test: PythonCode | Block
    then_body: tuple[Statement, ...]
    else_body: tuple[Statement, ...]


type Statement = Block | Assignment | ReturnStatement | IfStatement | PythonCode


@dataclass(frozen=True, eq=False)
class Program:
    """A parsed template. `prelude` is the code fence that precedes all other statements, if any."""

    prelude: PythonCode | None
    statements: tuple[Statement, ...]


def walk_statements(statements: Iterable[Statement]) -> Iterator[Statement]:
    """Yield each statement and `if` test in source order, including nested ones."""
    for statement in statements:
        yield statement
        if isinstance(statement, IfStatement):
            yield from walk_statements((statement.test, *statement.then_body, *statement.else_body))


def split_fragment(source: str, name: str) -> list[SourceLine]:
    """Split a session's fragment into lines whose locations have `name` as their path."""
    numbered_lines = enumerate(_split_lines(source, SourceLocation(DecisionSource(name, 1, 1))), 1)
    return [_build_source_line(text, _locate_line(name, line_number, text)) for line_number, text in numbered_lines]


def read_docstring_lines(function: Callable[..., Any]) -> list[SourceLine]:
    """Return the lines of `function`'s docstring that follow its first line, `kedi`."""
    try:
        file_lines, first_line_number = inspect.getsourcelines(function)
        path = inspect.getsourcefile(inspect.unwrap(function))
    except OSError, TypeError, SyntaxError, TokenError:
        file_lines, first_line_number, path = [], 0, None
    location = SourceLocation(_locate_line(path, first_line_number, file_lines[0]) if file_lines else DecisionSource())
    lines = _split_lines((function.__doc__ or "").lstrip(), location)
    if lines[0].strip() != "kedi":
        raise location.build_error(f'The first line of the docstring of {function.__name__} must be "kedi".')
    positions = chain(_iter_line_positions(file_lines, first_line_number, path), repeat(DecisionSource(path)))
    return list(map(_build_source_line, lines[1:], positions, strict=False))


def replace_underscores(name: str) -> str:
    return " ".join(name.replace("_", " ").split()) or name


def _iter_line_positions(file_lines: list[str], first_line_number: int, path: str | None) -> Iterator[DecisionSource]:
    """Yield the position of each docstring line. Escapes in a non-raw string split and join the file's lines."""
    start_indexes = (index for index, line in enumerate(file_lines) if _DOCSTRING_START_PATTERN.search(line))
    body_index = next(start_indexes, len(file_lines)) + 1
    is_raw = _RAW_DOCSTRING_START_PATTERN.search("".join(file_lines[:body_index])) is not None
    is_continuation = False
    for line_number, line in enumerate(file_lines[body_index:], first_line_number + body_index):
        if not is_continuation:
            yield _locate_line(path, line_number, line)
        escapes = [] if is_raw else list(_ESCAPE_PATTERN.finditer(line))
        yield from (DecisionSource(path, line_number, escape.end() + 1) for escape in escapes if escape[1] in "nr")
        is_continuation = bool(escapes) and escapes[-1][1] == "\n"


def _split_lines(source: str, location: SourceLocation) -> list[str]:
    if len(source) > MAX_SOURCE_BYTES or len(source.encode(errors="replace")) > MAX_SOURCE_BYTES:
        raise location.build_error("The template exceeds the limit of 256 KB. Pass long text as an input.")
    return re.split(r"\r\n?|\n", source.removeprefix("\ufeff"))


def _build_source_line(raw_text: str, source: DecisionSource) -> SourceLine:
    location = SourceLocation(source, raw_text.strip())
    if control_match := _CONTROL_CHARACTER_PATTERN.search(raw_text):
        raise location.build_error(
            f"The line contains the control character {control_match[0]!r}. If it has backslashes, use a raw string."
        )
    return SourceLine(raw_text, _measure_indent(raw_text.expandtabs()), location)


def _locate_line(path: str | None, line_number: int, text: str) -> DecisionSource:
    return DecisionSource(path, line_number, _measure_indent(text) + 1)


def _measure_indent(line: str) -> int:
    return len(line) - len(line.lstrip())
