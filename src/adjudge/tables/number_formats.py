"""Excel number formats (ECMA-376 part 1, 18.8.30 and 18.8.31): the text that a numeric cell displays."""

import re
from dataclasses import dataclass, field
from decimal import ROUND_HALF_UP, Decimal, localcontext
from functools import cached_property, lru_cache
from operator import eq, ge, gt, le, lt, ne
from typing import Any

_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|e[+-]|.', re.IGNORECASE | re.DOTALL)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)\s*(-?\d+(?:\.\d+)?)\]")
_COMPARISONS = {"<=": le, ">=": ge, "<>": ne, "<": lt, ">": gt, "=": eq}
_DECIMAL_FORMAT = re.compile(r"0(\.0+)?")
_GROUP_BOUNDARY = re.compile(r"(?<=\d)(?=(\d{3})+$)")
_UNSUPPORTED_TOKENS = frozenset(["e+", "e-", *"ymdhs"])


class FormattedCell:
    """A numeric cell with a number format.

    Attributes:
        value: The stored number.
        number_format: The format code, such as `0.0%`.
    """

    value: float
    number_format: str

    @cached_property
    def text(self) -> str:
        """The displayed text."""
        return format_number(self.value, self.number_format)


class _FormattedInt(FormattedCell, int):
    """An integer quantity, which predicates can compare with numbers."""


class _FormattedFloat(FormattedCell, float):
    """A fractional quantity, which predicates can compare with numbers."""


class _FormattedIdentifier(FormattedCell, str):
    """A postcode, phone number or other identifier, which is a string for predicates, ids and owners."""


def apply_number_format(value: float, number_format: str) -> Any:
    """Return `value` as a `FormattedCell`, or unchanged if `number_format` has no visible effect."""
    is_integer = isinstance(value, int)
    if is_integer and number_format == "0":
        return value
    cell: FormattedCell
    if is_integer and _is_identifier_format(number_format):
        cell = _FormattedIdentifier(format_number(value, number_format))
    else:
        cell = _FormattedInt(value) if is_integer else _FormattedFloat(value)
    cell.value, cell.number_format = value, number_format
    return cell


def get_displayed_value(cell: Any) -> Any:
    """Convert a `FormattedCell` for JSON or Parquet: a number if only its decimals are set, else text."""
    if not isinstance(cell, FormattedCell):
        return cell
    if not _parse_sections(cell.number_format):
        return cell.value
    return Decimal(cell.text) if _DECIMAL_FORMAT.fullmatch(cell.number_format) else cell.text


def format_number(value: float, number_format: str) -> str:
    """Render a number as Excel does in an English locale, without padding for alignment.

    Args:
        value: The stored number.
        number_format: The format code.

    Returns:
        The displayed text, or `str(value)` for scientific notation, fractions and formats that hide the cell.
    """
    sections = _parse_sections(number_format)
    if not sections:
        return str(value)
    has_sign = value < 0
    if any(section.condition for section in sections):
        section = next((candidate for candidate in sections if candidate.matches_value(value)), sections[-1])
        has_sign &= section.matches_value(0) or section.matches_value(-value)
    elif value < 0 and len(sections) > 1:
        section, has_sign = sections[1], False
    else:
        section = sections[2 if value == 0 and len(sections) > 2 else 0]
    text = section.render_value(abs(value)).strip()
    # Excel omits the sign of a number that rounds to zero.
    return ("-" if has_sign and re.search("[1-9]", text) else "") + text or str(value)


@dataclass(frozen=True, slots=True)
class _Placeholder:
    """The position of one digit. `0` always displays a digit; `#` and `?` only a significant one."""

    is_required: bool


@dataclass
class _Section:
    """One semicolon-separated part of a format: placeholders and literals around the decimal point."""

    integer_parts: list[_Placeholder | str] = field(default_factory=list)
    fraction_parts: list[_Placeholder | str] | None = None
    condition: tuple[str, float] | None = None
    exponent: int = 0
    """The power of ten that scales the value: 2 for each `%`, -3 for each trailing comma."""
    is_grouped: bool = False
    is_general: bool = False
    is_text: bool = False

    def matches_value(self, value: float) -> bool:
        return self.condition is None or _COMPARISONS[self.condition[0]](value, self.condition[1])

    def render_value(self, value: float) -> str:
        # Excel rounds the value's first 15 significant digits, with halves away from zero.
        scaled_value = Decimal(value if isinstance(value, int) else f"{value:.15g}").scaleb(self.exponent)
        if self.is_general:
            return "".join(part if isinstance(part, str) else f"{scaled_value:f}" for part in self.integer_parts)
        fraction_digit_count = len(_find_placeholder_indexes(self.fraction_parts or []))
        with localcontext(rounding=ROUND_HALF_UP):
            integer_digits, _, fraction_digits = f"{scaled_value:.{fraction_digit_count}f}".partition(".")
        text = self._render_integer(integer_digits.lstrip("0"))
        if self.fraction_parts is None:
            return text
        return f"{text}.{''.join(_fill_placeholders(self.fraction_parts, fraction_digits.rstrip('0')))}"

    def _render_integer(self, digits: str) -> str:
        indexes = _find_placeholder_indexes(self.integer_parts)
        parts = _fill_placeholders(self.integer_parts[::-1], digits[::-1])[::-1]
        if not indexes:
            return "".join(parts) + (digits if self.fraction_parts else "")
        parts[indexes[0]] = digits[: -len(indexes)] + parts[indexes[0]]
        if self.is_grouped:
            span = slice(indexes[0], indexes[-1] + 1)
            parts[span] = [_GROUP_BOUNDARY.sub(",", "".join(parts[span]))]
        return "".join(parts)


def _find_placeholder_indexes(parts: list[_Placeholder | str]) -> list[int]:
    return [index for index, part in enumerate(parts) if not isinstance(part, str)]


def _fill_placeholders(parts: list[_Placeholder | str], digits: str) -> list[str]:
    remaining_digits = iter(digits)
    return [part if isinstance(part, str) else next(remaining_digits, "0" * part.is_required) for part in parts]


@lru_cache(maxsize=1024)
def _parse_sections(number_format: str) -> tuple[_Section, ...]:
    """Parse the sections that apply to numbers. The result is empty for an unsupported format."""
    sections = [_Section()]
    tokens = _TOKEN.findall(number_format)
    for index, token in enumerate(tokens):
        section = sections[-1]
        parts = section.integer_parts if section.fraction_parts is None else section.fraction_parts
        if token.lower() in _UNSUPPORTED_TOKENS or (token == "/" and "?" in tokens):
            return ()
        if token == ";":
            sections.append(_Section())
        elif token in ("0", "#", "?") or token.lower() == "general":
            parts.append(_Placeholder(is_required=token == "0"))
            section.is_general |= len(token) > 1
        elif token == "." and section.fraction_parts is None:
            section.fraction_parts = []
        elif token == "," and parts and not isinstance(parts[-1], str):
            is_between_digits = "".join(tokens[index:]).lstrip(",").startswith(("0", "#", "?"))
            section.is_grouped |= is_between_digits
            section.exponent -= 0 if is_between_digits else 3
        elif condition := _CONDITION.fullmatch(token):
            section.condition = condition[1], float(condition[2])
        else:
            section.is_text |= token == "@"
            section.exponent += 2 * (token == "%")
            parts.append(_parse_literal(token))
    return tuple(section for section in sections[:3] if not section.is_text)


def _parse_literal(token: str) -> str:
    if len(token) == 1:
        return token
    if token.startswith("[$"):
        # A currency symbol and a locale id, as in [$€-407].
        return token[2:-1].partition("-")[0]
    # Other tokens are colours, or padding with _ and *.
    return {'"': token[1:-1], "\\": token[1:]}.get(token[0], "")


@lru_cache(maxsize=1024)
def _is_identifier_format(number_format: str) -> bool:
    """Return whether a format pads with zeros, separates digits, or prefixes letters, as `"INV"0` does."""
    for section in _parse_sections(number_format)[:1]:
        indexes = _find_placeholder_indexes(section.integer_parts)
        if indexes and section.fraction_parts is None and not (section.is_grouped or section.exponent):
            prefix = "".join(map(str, section.integer_parts[: indexes[0]]))
            is_zero_padded = section.integer_parts.count(_Placeholder(is_required=True)) > 1
            return is_zero_padded or indexes[-1] - indexes[0] >= len(indexes) or any(map(str.isalpha, prefix))
    return False
