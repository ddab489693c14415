"""Locate the sentences of a state, and remove text from a state without changing the offsets of the remainder."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from frozendict import frozendict

from adjudge.core.questions import SupportingSentence
from adjudge.core.serialization import State

type Span = tuple[int, int]

_BOUNDARY_PATTERN = re.compile(
    r"""
    (?: (?<!\b[^\W\d]) (?<!^\d) (?<!\b(?:Mr|Ms|Dr|St|No|vs)) (?<!\b(?:Mrs|Inc|Ltd|Fig)) \. | [!?؟।] ) ["'”’)]* (?=\s)
    | [。！？] [」』）]*
    | \n (?=[ \t\r]*\n)  # a paragraph
    | \n (?=[ \t]*(?:[-*•>]|\#+|\d+[.)])[ ] | [^\n.]{1,40}:[ ])  # a list item, a heading or a turn of a transcript
    | ^(?:\#{1,6}[ ]|>).* | \Z
    """,
    re.M | re.X,
)
# Text without a boundary is split at a space after about 600 characters.
_SEGMENT_PATTERN = re.compile(r"\S.{0,600}(?=\s|$)|\S{1,600}", re.S)


def find_sentences(state: State, path: tuple[str | int, ...] = ()) -> list[SupportingSentence]:
    """Return the sentences of every string in `state`, in order."""
    if isinstance(state, str):
        return [SupportingSentence(state[start:end], start, end, path) for start, end in iter_sentence_spans(state)]
    items = state.items() if isinstance(state, Mapping) else enumerate(state) if isinstance(state, tuple | list) else ()
    return [sentence for key, item in items for sentence in find_sentences(item, (*path, key))]


def iter_sentence_spans(text: str) -> Iterator[Span]:
    """Yield the span of each sentence that contains a letter or digit, without surrounding whitespace."""
    start = 0
    for boundary in _BOUNDARY_PATTERN.finditer(text):
        for match in _SEGMENT_PATTERN.finditer(text, start, boundary.end()):
            if any(map(str.isalnum, match[0])):
                yield match.start(), match.start() + len(match[0].rstrip())
        start = boundary.end()


def remove_spans(state: State, find_spans: Callable[[str], Iterable[Span]]) -> State:
    """Overwrite with line breaks the spans that `find_spans` returns for each string of `state`."""
    if isinstance(state, Mapping):
        return frozendict({key: remove_spans(item, find_spans) for key, item in state.items()})
    if isinstance(state, tuple | list):
        return type(state)(remove_spans(item, find_spans) for item in state)
    return mask_spans(state, list(find_spans(state))) if isinstance(state, str) else state


def mask_spans(text: str, spans: Sequence[Span]) -> str:
    """Overwrite each of `spans` with line breaks."""
    if not spans:
        return text
    characters = list(text)
    for start, end in spans:
        characters[start:end] = "\n" * (end - start)
    return "".join(characters)
