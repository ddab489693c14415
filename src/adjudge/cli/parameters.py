"""The value types and help groups of command-line parameters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, dataclass_transform

from cyclopts import Group, Parameter, Token
from cyclopts.validators import Number

_GROUP_TITLES = ("Arguments", "Options", "Input", "Rules", "Thresholds", "Filters", "Model", "Ledger")
HELP_GROUPS = {title: Group.create_ordered(title) for title in _GROUP_TITLES}

_SINGULAR_FLAGS = {"columns": "column", "options": "option", "levels": "level", "tags": "tag"}


@dataclass_transform(frozen_default=True, kw_only_default=True)
def define_flags[T](group_title: str = "Options") -> Callable[[type[T]], type[T]]:
    """Return a decorator that creates a frozen dataclass whose fields are flags, in the help group `group_title`."""
    return lambda cls: Parameter(name="*", group=HELP_GROUPS[group_title])(dataclass(frozen=True, kw_only=True)(cls))


def format_flag(keyword: str) -> str:
    """Return the flag that corresponds to a library keyword, such as `--max-cost` for `max_cost`."""
    return "--" + _SINGULAR_FLAGS.get(keyword, keyword).replace("_", "-")


# The default converters round "1.7" to 2, and read "none" as `None`, which would silently remove --max-cost.
def _parse_integer(_type: Any, tokens: Sequence[Token]) -> int:
    try:
        return int(tokens[0].value)
    except ValueError:
        raise ValueError(f"expected an integer; got {tokens[0].value!r}.") from None


def _parse_float(_type: Any, tokens: Sequence[Token]) -> float:
    return float(tokens[0].value)


def _parse_fraction(_type: Any, tokens: Sequence[Token]) -> float:
    text = tokens[0].value.strip()
    try:
        # Parsing "7e-2" returns exactly the float 0.07, and 7 / 100 may be rounded differently.
        fraction = float(f"{text[:-1].strip()}e-2" if text.endswith("%") else text)
    except ValueError:
        fraction = -1.0
    if not 0 <= fraction <= 1:
        raise ValueError(f"expected a fraction from 0 to 1, such as 0.05 or 5%; got {text!r}.")
    return fraction


def create_integer_parameter(minimum: int | None = None, maximum: int | None = None) -> Parameter:
    """Return the annotation for a decimal integer within inclusive bounds."""
    return Parameter(metavar="N", converter=_parse_integer, validator=Number(gte=minimum, lte=maximum))


FRACTION_PARAMETER = Parameter(metavar="FRACTION", converter=_parse_fraction)
_INPUT_FILE_PARAMETER = Parameter(help="CSV, TSV, JSON Lines, JSON, Parquet, xlsx, text, or -.")

Name = Annotated[str | None, Parameter(metavar="NAME")]
Text = Annotated[str | None, Parameter(metavar="TEXT")]
TextList = Annotated[list[str] | None, Parameter(metavar="TEXT")]
Id = Annotated[str | None, Parameter(metavar="ID")]
Url = Annotated[str | None, Parameter(metavar="URL")]
Date = Annotated[str | None, Parameter(metavar="DATE")]
FilePath = Annotated[Path | None, Parameter(metavar="FILE")]
Float = Annotated[float | None, Parameter(converter=_parse_float)]
Fraction = Annotated[float | None, FRACTION_PARAMETER]
PositiveInteger = Annotated[int | None, create_integer_parameter(1)]
InputFile = Annotated[str, _INPUT_FILE_PARAMETER]
OptionalInputFile = Annotated[str | None, _INPUT_FILE_PARAMETER]
Sheet = Annotated[Name, Parameter(help="The sheet of a workbook.")]
Encoding = Annotated[Name, Parameter(help="The encoding of a text file, such as cp1252. [default: utf-8]")]
JsonFlag = Annotated[bool, Parameter(name="--json", help="Report as JSON.")]
