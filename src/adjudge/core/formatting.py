"""Escaping of untrusted text for terminals, and formatting of values in messages."""

import re
from collections.abc import Callable, Collection
from contextvars import ContextVar
from itertools import islice

# Control characters, line and paragraph separators, bidirectional formatting characters and lone surrogates.
_UNSAFE_CHARACTER_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

option_formatter: ContextVar[Callable[[str], str]] = ContextVar("adjudge_option_formatter", default="{}=".format)
"""Formats an option's name in messages. The command line sets a formatter that returns flags."""


def format_option(keyword: str) -> str:
    """Return an option's name as the caller writes it: `max_cost=` in Python, `--max-cost` on the command line."""
    return option_formatter.get()(keyword)


def escape_text(text: str, max_length: int | None = None) -> str:
    """Truncate `text` to `max_length` characters, and return it as one line with unsafe characters escaped."""
    if max_length is not None and len(text) > max_length:
        text = text[: max_length - 1] + "…"
    return _UNSAFE_CHARACTER_PATTERN.sub(_escape_character, text)


def _escape_character(match: re.Match[str]) -> str:
    return " " if match[0] in "\r\n\t" else match[0].encode("unicode_escape").decode()


def escape_json_line(line: str) -> str:
    """Return equivalent JSON with no character that controls a terminal or breaks the line."""
    return _UNSAFE_CHARACTER_PATTERN.sub(lambda match: f"\\u{ord(match[0]):04x}", line)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_truncated_list[T](items: Collection[T], max_items: int, format_item: Callable[[T], str]) -> str:
    """Join the first `max_items` items, followed by the number of omitted ones."""
    suffix = f" and {len(items) - max_items:,} more" if len(items) > max_items else ""
    return ", ".join(map(format_item, islice(items, max_items))) + suffix


def format_cost(cost: float | None) -> str:
    if cost is None:
        return "cost unknown"
    if cost == 0:
        return "$0"
    return f"${cost:,.2f}" if cost >= 0.1 else f"${cost:.6f}"


def format_timestamp(timestamp: str) -> str:
    """Truncate an ISO 8601 timestamp to seconds, with a space between the date and the time."""
    return timestamp[:19].replace("T", " ")
