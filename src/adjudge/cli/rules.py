"""Build rules from flags, an options file, `rules.toml` or `rules.py`."""

import csv
import io
import re
import sys
import tomllib
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field, fields
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

from cyclopts import Parameter

from adjudge.batch.rows import require_value
from adjudge.cli.output import print_stderr
from adjudge.cli.parameters import FilePath, Name, Text, TextList, define_flags, format_flag
from adjudge.core.errors import AdjudgeError, InputError, RuleError
from adjudge.core.formatting import format_option
from adjudge.core.policy import Policy, Thresholds
from adjudge.expressions import validate_sync_function
from adjudge.rules.builders import Rule, as_rule, choose_from, means, scale, validate_text
from adjudge.tables import read_text
from adjudge.tables.base import InputSource, open_source, translate_read_errors
from adjudge.tables.columns import (
    as_text,
    format_names,
    normalize_cell_text,
    normalize_name,
    normalize_text,
    truncate_text,
)
from adjudge.tables.delimited import RecordReader, detect_dialect
from adjudge.tables.header import Record
from adjudge.tables.registry import detect_binary_format, resolve_format
from adjudge.tables.text import TextFile

type _RowCells = dict[int, str]
"""The non-blank cells of a row, by column index."""

_FIELDS_BY_KIND = {"when": ("including", "excluding"), "choose": ("options", "or_none"), "measure": ("levels",)}
_LIST_FIELDS = ("options", "levels", "including", "excluding")
_RULES_MODULE_NAME = "adjudge_rules"
# A colon with no space after it belongs to the name, as in "10:30" or "topic:billing".
_DESCRIPTION_SEPARATOR_PATTERN = re.compile(r":(?:\s|$)")

_OPTION_HEADERS = ("option", "options", "choice", "choices", "category", "categories", "labels")
_QUESTION_NOUN_PATTERN = re.compile(r"\b(?:which|what) (\w+)")
_NAME_HEADERS = {"name", "names"}
_DESCRIPTION_HEADERS = {"description", "descriptions", "definition", "meaning"}
_QUOTED_CELL_PATTERN = re.compile(r'"((?:[^"]|"")*)"')


@dataclass(frozen=True)
class RuleConfig:
    """Rules by key, with the `seen_as` function and the policy that their file defines."""

    rules: Mapping[str, Rule[Any]]
    projection: Callable[[Any], object] | None = None
    policy: Policy = field(default_factory=Policy)


@define_flags("Rules")
class RuleOptions:
    """The flags that define one rule, or name a file of rules.

    Attributes:
        when: A statement or a yes/no question.
        including: What counts as true. May repeat.
        excluding: What counts as false. May repeat.
        choose: A question that selects one option.
        option: "name" or "name: description". Repeat for each option.
        options_file: Options, one per line or row.
        options_encoding: The encoding of --options-file. [default: utf-8]
        or_none: The description of one more option, named "none".
        measure: A question that selects a level.
        level: A level. Repeat for each, lowest first.
        name: The rule's key, which names its columns. [default: answer]
        rules: Several rules, in a .toml or a .py file.
    """

    when: Annotated[list[str] | None, Parameter(metavar="SENTENCE")] = None
    including: TextList = None
    excluding: TextList = None
    choose: Annotated[list[str] | None, Parameter(metavar="QUESTION")] = None
    option: TextList = None
    options_file: FilePath = None
    options_encoding: Name = None
    or_none: Text = None
    measure: Annotated[list[str] | None, Parameter(metavar="QUESTION")] = None
    level: TextList = None
    name: Annotated[str | None, Parameter(metavar="KEY")] = None
    rules: FilePath = None

    @property
    def has_rules(self) -> bool:
        return any(value is not None for name, value in vars(self).items() if name != "name")

    def load_config(self) -> RuleConfig:
        """Read the rules file, or build the one rule that the flags define."""
        if self.rules is None:
            key = validate_text("answer" if self.name is None else self.name, "--name")
            return RuleConfig({key: self._build_definition().build_rule(format_flag)})
        if conflicting_fields := [name for name, value in vars(self).items() if value is not None and name != "rules"]:
            raise InputError(
                f"{format_flag(conflicting_fields[0])} cannot be used with --rules. Define that rule in the file."
            )
        return read_rules(self.rules)

    def _build_definition(self) -> RuleDefinition:
        questions = {kind: getattr(self, kind) for kind in _FIELDS_BY_KIND}
        if not any(questions.values()):
            raise InputError("There is no rule. Pass --when, --choose, --measure or --rules FILE.")
        if (rule_count := sum(len(texts or ()) for texts in questions.values())) > 1:
            raise InputError(
                f"Pass only one --when, --choose or --measure; got {rule_count}. For several rules, use --rules FILE."
            )
        return RuleDefinition(
            **{kind: texts[0] for kind, texts in questions.items() if texts},
            options=[*(self.option or ()), *self._read_options_file()],
            levels=self.level or (),
            including=self.including or (),
            excluding=self.excluding or (),
            or_none=self.or_none,
        )

    def _read_options_file(self) -> list[str]:
        if self.options_file is None:
            return []
        # For the question "Which team?", a first line "Team" is a header.
        nouns = _QUESTION_NOUN_PATTERN.findall(normalize_name(" ".join(self.choose or ())))
        headers = [*_OPTION_HEADERS, *nouns, *(f"{noun}s" for noun in nouns)]
        options = read_option_list(self.options_file, headers, self.options_encoding)
        if not options:
            raise InputError(f"{self.options_file} has no options. Write one on each line.")
        names_text = format_names([option.partition(": ")[0] for option in options])
        print_stderr(f"Options in {self.options_file}: {names_text}.")
        return options


@dataclass(frozen=True)
class RuleDefinition:
    """One rule as text. The field names are the keys of a table in `rules.toml`."""

    when: str | None = None
    choose: str | None = None
    measure: str | None = None
    options: Sequence[str] | Mapping[str, str] = ()
    levels: Sequence[str] = ()
    including: Sequence[str] = ()
    excluding: Sequence[str] = ()
    or_none: str | None = None

    def build_rule(self, format_field: Callable[[str], str]) -> Rule[Any]:
        """Validate the fields and build the rule. `format_field` formats a field's name for error messages."""
        kinds = [kind for kind in _FIELDS_BY_KIND if getattr(self, kind) is not None]
        if len(kinds) != 1:
            kind_names = ", ".join(map(format_field, _FIELDS_BY_KIND))
            raise RuleError(f"A rule requires exactly one of {kind_names}; got {len(kinds)}.")
        for kind, names in _FIELDS_BY_KIND.items():
            if kind != kinds[0] and (name := next((name for name in names if getattr(self, name)), None)):
                raise RuleError(f"{format_field(name)} requires {format_field(kind)}, not {format_field(kinds[0])}.")
        if self.choose is not None and (option_count := len(self.options) + (self.or_none is not None)) < 2:
            raise RuleError(
                f"{format_field('choose')} needs at least two options in {format_field('options')}; got {option_count}."
            )

        if self.choose is not None:
            return choose_from(self._parse_options(), by=self.choose, or_none=self.or_none)
        if self.measure is not None:
            return scale(self.measure, self.levels)
        condition = means(self.when or "")
        condition = condition.including(*self.including) if self.including else condition
        return condition.excluding(*self.excluding) if self.excluding else condition

    def _parse_options(self) -> Mapping[str, str]:
        if isinstance(self.options, Mapping):
            return self.options
        descriptions: dict[str, str] = {}
        for option in self.options:
            name, *description = (part.strip() for part in _DESCRIPTION_SEPARATOR_PATTERN.split(option, maxsplit=1))
            if name in descriptions:
                raise RuleError(f'The option "{name}" is duplicated. Option names must be unique.')
            descriptions[name] = "".join(description)
        return descriptions


_THRESHOLD_KEYS = tuple(Thresholds.__annotations__)
_TOML_KEYS = (*(rule_field.name for rule_field in fields(RuleDefinition)), *_THRESHOLD_KEYS)


def read_rules(path: Path) -> RuleConfig:
    """Load a `.toml` or `.py` rules file."""
    if (suffix := path.suffix.lower()) not in (".toml", ".py"):
        raise InputError(f"--rules must name a .toml or .py file; got {path}.")
    text = normalize_text(read_text(path))
    try:
        config = _load_toml(text) if suffix == ".toml" else _load_python(text, path)
    except RuleError as error:
        raise RuleError(f"{path}: {error}") from None
    if not config.rules:
        raise RuleError(f"{path} has no rules. Add at least one.")
    return config


def _load_toml(text: str) -> RuleConfig:
    try:
        tables = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hint = ' Strings need straight quotes ("), not curly ones.' if "“" in text else ""
        raise RuleError(f"Invalid TOML: {error}.{hint}") from None
    rules: dict[str, Rule[Any]] = {}
    policy = Policy()
    for key, table in tables.items():
        if not isinstance(table, dict):
            raise RuleError(f'The key "{key}" is outside any rule. Start each rule with a header such as [refund].')
        try:
            settings = _parse_settings(table)
            if thresholds := {name: settings.pop(name) for name in _THRESHOLD_KEYS if name in settings}:
                policy = policy.for_rule(key, **thresholds)
            rules[validate_text(key, "A rule's key")] = RuleDefinition(**settings).build_rule('"{}"'.format)
        except RuleError as error:
            raise RuleError(f"In [{key}]: {error}") from None
    return RuleConfig(rules, policy=policy)


def _parse_settings(table: Mapping[str, object]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in table.items():
        name = normalize_name(key).replace("-", "_")
        if name not in _TOML_KEYS:
            raise RuleError(f'There is no setting "{key}". Valid settings: {", ".join(_TOML_KEYS)}.')
        if name in settings:
            raise RuleError(f'"{name}" is set twice. Remove one.')
        if name in _LIST_FIELDS and not (name == "options" and isinstance(value, dict)):
            items = value if isinstance(value, list) else [value]
            value = [validate_text(item, f'Each of "{name}"') for item in items]
        settings[name] = value
    return settings


def _load_python(text: str, path: Path) -> RuleConfig:
    namespace = _execute_module(text, path)
    rules, seen_as, policy = namespace.get("rules"), namespace.get("seen_as"), namespace.get("policy", Policy())
    if not isinstance(rules, Mapping):
        raise RuleError(f'The module must define rules = {{"key": rule, ...}}; got {type(rules).__name__}.')
    if not isinstance(policy, Policy):
        raise RuleError(f"policy must be an adjudge.Policy; got {type(policy).__name__}.")
    rules = {validate_text(key, "A rule's key"): as_rule(rule) for key, rule in rules.items()}
    return RuleConfig(rules, None if seen_as is None else validate_sync_function(seen_as, "seen_as"), policy)


def _execute_module(text: str, path: Path) -> dict[str, Any]:
    module = sys.modules[_RULES_MODULE_NAME] = ModuleType(_RULES_MODULE_NAME)
    module.__file__ = str(path)
    sys.path.append(str(path.resolve().parent))
    try:
        with redirect_stdout(sys.stderr):
            exec(compile(text, str(path), "exec"), vars(module))
    except MemoryError:
        raise
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        cause = str(error) if isinstance(error, AdjudgeError) else f"{type(error).__name__}: {error}"
        raise RuleError(f"Line {frames[-1].lineno}: {cause}" if frames else cause) from None
    return vars(module)


def read_option_list(path: Path, headers: Collection[str], encoding: str | None = None) -> list[str]:
    """Read options from lines of `name: description`, or from a name column and a description column.

    A header row is skipped. If the file has more than two columns, the header selects those two.

    Args:
        path: A text, CSV or Excel file.
        headers: Normalized words, besides "name", that identify the name column in a header.
        encoding: The encoding of a text file that has no byte-order mark. The default is UTF-8.

    Returns:
        Each option as `name` or `name: description`.

    Raises:
        InputError: The file is unreadable, or a row or the header is ambiguous.
    """
    with open_source(path) as source, translate_read_errors(source.name):
        rows = list(map(_get_nonblank_cells, _read_records(source, encoding)))
    # A list that was copied from Markdown may include the code fences.
    rows = [row for row in rows if row and not row.get(0, "").startswith("```")]
    entries = [list(row.values()) for row in _strip_header(rows, headers, source.name)]
    for cells in entries:
        if len(cells) > 2:
            raise InputError(
                f'{source.name}: the row of "{truncate_text(cells[0])}" has {len(cells)} cells; expected a name and '
                "an optional description. Quote a description that contains a comma."
            )
    return [": ".join(cells) for cells in entries]


def _get_nonblank_cells(record: Record) -> _RowCells:
    texts = (" ".join(normalize_cell_text(as_text(require_value(cell))).split()) for cell in record)
    return {index: text for index, text in enumerate(texts) if text}


def _strip_header(rows: list[_RowCells], headers: Collection[str], source_name: str) -> list[_RowCells]:
    """Return the rows below the header, or all of `rows` if there is no header."""
    is_first_multicell_row = True
    for row_number, row in enumerate(rows, 1):
        description_indexes = [index for index, text in row.items() if normalize_name(text) in _DESCRIPTION_HEADERS]
        other_indexes = [index for index in row if index not in description_indexes]
        name_indexes = [index for index in other_indexes if normalize_name(row[index]) in (*headers, *_NAME_HEADERS)]
        if description_indexes and other_indexes and (name_indexes or is_first_multicell_row):
            if len(candidate_indexes := name_indexes or other_indexes) > 1:
                names_text = format_names([row[index] for index in candidate_indexes])
                raise InputError(
                    f"{source_name} has several columns that may contain the names: {names_text}; expected 1."
                )
            column_indexes = (candidate_indexes[0], description_indexes[0])
            return [_select_entry_cells(row, data_row, column_indexes, source_name) for data_row in rows[row_number:]]
        is_first_multicell_row &= len(row) == 1
    return rows[1:] if rows and normalize_name(next(iter(rows[0].values()))) in headers else rows


def _select_entry_cells(header: _RowCells, row: _RowCells, indexes: tuple[int, int], source_name: str) -> _RowCells:
    """Return the name and the description, which are at `indexes` in `row`, followed by any cell without a header."""
    if (name_index := indexes[0]) not in row:
        first_cell, column = truncate_text(next(iter(row.values()))), truncate_text(header[name_index])
        raise InputError(f'{source_name}: the row of "{first_cell}" has no value in the column "{column}".')
    return {index: row[index] for index in (*indexes, *(row.keys() - header.keys())) if index in row}


def _read_records(source: InputSource, encoding: str | None) -> Iterable[Record]:
    if detect_binary_format(source) == "xlsx":
        from adjudge.tables.excel import read_first_sheet

        return read_first_sheet(source)
    file = TextFile.from_source(source, encoding, format_option("options_encoding"))
    text = normalize_text("".join(file.iter_lines()))
    if resolve_format(Path(source.name).suffix) == "csv":
        return _iter_delimited_records(file, text)
    return [[_unquote_cell(cell) for cell in line.split("\t")] for line in text.splitlines()]


def _iter_delimited_records(file: TextFile, text: str) -> Iterator[Record]:
    dialect = detect_dialect(file, (), default_separator=",").dialect
    lines = io.StringIO(text).readlines()[dialect.is_declared :]
    reader = RecordReader(lines, dialect, strict=True)
    try:
        for record in reader:
            # A separator after "name: " is part of the description.
            is_inline_entry = bool(record) and ": " in record[0]
            yield [dialect.separator.join(record).rstrip(dialect.separator)] if is_inline_entry else record
    except csv.Error:
        raise InputError(
            f"{file.name}, line {reader.line_number}: a quoted cell is not closed. "
            'Close it, and double each quote inside the cell ("").'
        ) from None


def _unquote_cell(cell: str) -> str:
    # Excel quotes a cell that contains a comma, even in a text file.
    quote_match = _QUOTED_CELL_PATTERN.fullmatch(cell)
    return quote_match[1].replace('""', '"') if quote_match else cell
