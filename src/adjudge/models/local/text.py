"""Build the NLI model's premises: render a state as text, and split it into windows."""

import math
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping

from adjudge.core.serialization import State

type TokenCounter = Callable[[str], int]

MAX_SEQUENCE_LENGTH = 512
MAX_WINDOW_TOKENS = 192
"""The maximum window length. It is below the model's limit, because a long premise lowers recall of one sentence."""

_OVERLAP_RATIO = 1 / 4
_WINDOW_COUNT_PENALTY = 0.7
_PENALTY_MIDPOINT_LOGIT = 2.0
_SENTENCE_END_PATTERN = re.compile(r"(?<=[.!?\n])(?=\s)|(?<=[。！？])")
_AUTHOR_ROLE_PATTERN = re.compile(r"The (customer|user|client|sender|caller|guest|reviewer)\b")
_FIRST_PERSON_PATTERN = re.compile(r"\b(i|my|me|we|our|us)\b", re.I)
_BLANK_LINES_PATTERN = re.compile(r"\n{3,}")


def render_state(state: State) -> str:
    """Return a string unchanged, and any other state as one `Label: value.` line per field."""
    text = state if isinstance(state, str) else "\n".join(_iter_lines(state, ()))
    # Replace lone surrogates, which the tokenizer rejects.
    return _BLANK_LINES_PATTERN.sub("\n\n", text.encode(errors="replace").decode().strip())


def add_speaker_label(premise: str, hypothesis: str) -> str:
    """Prefix a first-person `premise` with the role that `hypothesis` gives its author."""
    # "I cannot sign in." does not entail "The customer cannot sign in.", because it does not state who "I" is.
    match = _AUTHOR_ROLE_PATTERN.match(hypothesis)
    if match and match[1] not in premise.lower() and _FIRST_PERSON_PATTERN.search(premise):
        return f"{match[1].title()}: {premise}"
    return premise


def split_identifier(name: str) -> str:
    """Convert `card_arrival`, `cardArrival` or `CARD_ARRIVAL` to "card arrival"."""
    if " " in name.strip():
        return name.strip()
    words = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])|_+", " ", name).strip()
    is_acronym = words.isupper() and len(words) <= 3
    return words if is_acronym else words.lower()


def _iter_lines(value: State, path: tuple[str, ...]) -> Iterator[str]:
    if isinstance(value, Mapping) and value:
        for key, item in value.items():
            yield from _iter_lines(item, (*path, split_identifier(str(key))))
    elif isinstance(value, tuple | list) and not all(map(_is_short_scalar, value)):
        for item_number, item in enumerate(value, 1):
            yield from _iter_lines(item, (*path, str(item_number)) if path else ("item", str(item_number)))
    else:
        label, text = " ".join(path), _format_value(value)
        # The tokenizer drops line breaks, so a full stop separates the fields.
        terminator = "" if text.endswith((".", "!", "?")) else "."
        yield f"{label[:1].upper()}{label[1:]}: {text}{terminator}" if label else text + terminator


def _is_short_scalar(value: State) -> bool:
    return not isinstance(value, Mapping | tuple | list) and len(str(value).split()) <= 3


def _format_value(value: State) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Mapping | tuple | list):
        return ", ".join(map(_format_value, value)) or "none"
    return "none" if value is None else str(value).strip() or "none"


def split_windows(text: str, count_tokens: TokenCounter, window_size: int) -> list[str]:
    """Cover `text` with overlapping windows of up to about `window_size` tokens, split between sentences."""
    overlap_tokens = int(window_size * _OVERLAP_RATIO)
    windows: list[str] = []
    segments: deque[tuple[str, int]] = deque()
    total_tokens = 0
    for sentence in _SENTENCE_END_PATTERN.split(text):
        for segment, token_count in _bisect_text(sentence, count_tokens, overlap_tokens):
            if total_tokens + token_count > window_size:
                windows.append(_join_segments(segments))
                while total_tokens > overlap_tokens:
                    total_tokens -= segments.popleft()[1]
            segments.append((segment, token_count))
            total_tokens += token_count
    return [*windows, _join_segments(segments)]


def _join_segments(segments: Iterable[tuple[str, int]]) -> str:
    return "".join(segment for segment, _ in segments).strip()


def _bisect_text(text: str, count_tokens: TokenCounter, max_tokens: int) -> Iterator[tuple[str, int]]:
    """Yield segments of at most `max_tokens` with their token counts, splitting at a space where possible."""
    token_count = count_tokens(text)
    if token_count <= max_tokens or len(text) == 1:
        yield text, token_count
        return
    midpoint = len(text) // 2
    space_index = text.rfind(" ", midpoint // 2 + 1, midpoint + 1)
    split_index = space_index if space_index > 0 else midpoint
    yield from _bisect_text(text[:split_index], count_tokens, max_tokens)
    yield from _bisect_text(text[split_index:], count_tokens, max_tokens)


def pool_logits(max_logit: float, min_logit: float, window_count: int) -> float:
    """Max-pool a hypothesis's logits over windows, with a correction for multiple comparisons.

    The maximum increases with the window count by chance, so a penalty proportional to the log of the count is
    subtracted. The penalty decays as `max_logit` increases, so one high logit still dominates.

    Args:
        max_logit: The highest logit of any window or sentence.
        min_logit: The lowest logit of any window.
        window_count: The number of distinct windows.

    Returns:
        The logit that at least one window entails the hypothesis.
    """
    penalty_weight = (1 - math.tanh((max_logit - _PENALTY_MIDPOINT_LOGIT) / 2)) / 2
    return max(max_logit - penalty_weight * _WINDOW_COUNT_PENALTY * math.log(window_count), min_logit)
