"""Find the parts of a state that an NLI model mistakes for evidence.

`NOISE_FILTERS` remove text that is never evidence. `AMBIGUITY_FILTERS` remove text that may be, so the state is
also scored with that text, and the two answers are compared.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial

from frozendict import frozendict

from adjudge.core.questions import ChoiceQuestion, Guard, NoulQuestion, Question
from adjudge.core.serialization import State
from adjudge.models.local.english import AUXILIARIES, DETERMINERS, PREPOSITIONS, PRONOUNS, SUBJECT_NOUNS
from adjudge.models.local.hypotheses import cache_by_question, get_hypotheses
from adjudge.models.local.sentences import Span, find_sentences, iter_sentence_spans, mask_spans, remove_spans


@dataclass(frozen=True, slots=True)
class StateFilter:
    """Removes one kind of text from a state.

    Attributes:
        guard: Recorded in the answer, if the filter affected it.
        filter_state: Returns the state without that text.
        is_positive_final: A yes or a named option from the filtered state is not compared with the other answer.
    """

    guard: Guard
    filter_state: Callable[[State, Question], State]
    is_positive_final: bool = False


def _remove_unless_entire_state(state: State, find_spans: Callable[[str], Iterable[Span]]) -> State:
    """Return `state` without the spans, or unchanged if no sentence would remain."""
    filtered_state = remove_spans(state, find_spans)
    return filtered_state if filtered_state == state or find_sentences(filtered_state) else state


# Quoted mail

_THREAD_MENTION_PATTERN = re.compile(
    r"\b(thread|conversation|quot(e[ds]?|ation)|(earlier|previous) (e-?)?m\w+)\b", re.I
)
# The reply parser's pattern is slow, and quadratic in the length of a line, so it runs only on a few short lines at
# each possible header: an attribution of up to three lines, a field, or a separator.
_HEADER_CANDIDATE_PATTERN = re.compile(
    r"^(?=(?:.{1,299}+\n){0,2}.{1,299}+(?:(?<=[:：])|(?<=[:：]\r))$|.{1,30}:|-{5})(?=((?:.{1,299}+(?:\n|\Z)){1,8}))",
    re.M,
)
_QUOTE_PREFIX_PATTERN = re.compile(r"\s*>")
_QUOTED_LINE_PATTERN = re.compile(r"^[ \t]*>.*", re.M)


@cache
def _compile_header_pattern() -> re.Pattern[str]:
    from mailparser_reply import EmailMessage
    from mailparser_reply.constants import MAIL_LANGUAGES

    class EmptyMessage(EmailMessage):  # type: ignore[misc]
        def _normalize_text(self) -> None:
            """Skip the parser's normalisation, which emits a `DeprecationWarning`."""

    return re.compile(EmptyMessage("", languages=list(MAIL_LANGUAGES)).HEADER_REGEX)


def _iter_reply_headers(text: str) -> Iterator[Span]:
    end = 0
    for candidate in _HEADER_CANDIDATE_PATTERN.finditer(text) if "\n" in text else ():
        if candidate.start() >= end and (line_count := _count_header_lines(candidate[1].replace("\r\n", "\n"))):
            end = candidate.start() + len("\n".join(candidate[1].split("\n")[:line_count]))
            yield candidate.start(), end


def _count_header_lines(text: str) -> int:
    """Return the line count of the reply header that `text` starts with, or 0 if there is none."""
    pattern = _compile_header_pattern()
    # The pattern accepts a field with a `>` prefix only after a line break.
    if not (match := pattern.match(text) or (text.startswith(">") and pattern.match(f"\n{text}"))):
        return 0
    lines = match[0].lstrip("\n").split("\n")
    if match[0].endswith((":", "：", "-----")):
        return len(lines)
    # The pattern includes the line after the fields, and accepts one Polish field such as "Data: 5 rows".
    field_count = len(lines) - (":" not in lines[-1])
    return field_count if field_count > 1 else 0


def _find_prefixed_quotes(text: str) -> list[Span]:
    """Return each reply header that a `>` line follows, and all later `>` lines, but no reply between them."""
    headers = [(start, end) for start, end in _iter_reply_headers(text) if _QUOTE_PREFIX_PATTERN.match(text, end)]
    return [*headers, *(line.span() for line in _QUOTED_LINE_PATTERN.finditer(text, headers[0][1]))] if headers else []


def _find_unprefixed_quote(text: str) -> list[Span]:
    """Return everything from the first reply header that is not the header of `text` itself."""
    return next(([(start, len(text))] for start, _ in _iter_reply_headers(text) if text[:start].strip()), [])


def _remove_quotes(find_quotes: Callable[[str], list[Span]], state: State, question: Question) -> State:
    if _THREAD_MENTION_PATTERN.search(question.instructions):
        return state
    return _remove_unless_entire_state(state, find_quotes)


# Empty template sections

_PLACEHOLDER_REGEX = r"(?:[^\w\n]|_)*+(?:(?:no response|n/?a|none|todo|tbd|(?<=```)\w+)(?:[^\w\n]|_)*+)?"
_HEADING_REGEX = rf"(?=[ \t]{{0,3}}[#*])(?!{_PLACEHOLDER_REGEX}$)[ \t]{{0,3}}(?:#{{1,6}} .*|\*\*.+\*\*:?[ \t\r]*)"
_HEADING_PATTERN = re.compile(rf"^{_HEADING_REGEX}$", re.M | re.I)
_EMPHASIZED_SENTENCE_PATTERN = re.compile(r"[^?]*[.!][*\s]*")
_TEMPLATE_COMMENT_PATTERN = re.compile(r"^[ \t]*<!--(?:(?!<!--).){0,2000}?-->|^[ \t]*[-*] \[ \] [^\n]*", re.M | re.S)
_EMPTY_SECTION_PATTERN = re.compile(
    rf"^{_HEADING_REGEX}$(?P<body>(?:\n{_PLACEHOLDER_REGEX}$)*+)(?=\n(?P<next>{_HEADING_REGEX})$|\Z)", re.M | re.I
)


def _find_empty_sections(text: str) -> Iterator[Span]:
    """Yield each Markdown section whose body is blank or a placeholder, unless its heading is content."""
    has_several_headings = len(_HEADING_PATTERN.findall(text)) > 1
    for match in _EMPTY_SECTION_PATTERN.finditer(text):
        is_title = _get_heading_level(match["next"] or "#") > _get_heading_level(match[0])
        is_content = is_title or not has_several_headings or _EMPHASIZED_SENTENCE_PATTERN.fullmatch(match[0])
        if match["body"].strip() or not is_content:
            yield match.span()


def _get_heading_level(heading: str) -> int:
    return len(heading.lstrip()) - len(heading.lstrip().lstrip("#")) or 7


def _find_unfilled_parts(text: str, *, is_entire_text: bool) -> list[Span]:
    """Return the comments, unchecked boxes and empty sections of a Markdown text.

    If only headings would remain, the text may be an outline or a task list. The spans of such a text are returned
    only if `is_entire_text`, and those of any other text only if not.
    """
    if not _HEADING_PATTERN.search(text):
        return []
    spans = [match.span() for match in _TEMPLATE_COMMENT_PATTERN.finditer(text)]
    spans += _find_empty_sections(mask_spans(text, spans))
    has_content = bool(spans) and any(map(str.isalnum, _HEADING_PATTERN.sub("", mask_spans(text, spans))))
    return spans if has_content != is_entire_text else []


def _remove_unfilled_parts(state: State, _question: Question, *, is_entire_text: bool) -> State:
    return remove_spans(state, partial(_find_unfilled_parts, is_entire_text=is_entire_text))


# The context field

# A template appends underscores to the key until it differs from the names of its inputs.
_CONTEXT_KEY_PATTERN = re.compile(r"context_*")
_CONTEXT_MENTION_PATTERN = re.compile(r"\bcontext\b", re.I)


def _remove_context_field(state: State, question: Question) -> State:
    """Remove the instructions that a template adds. The key may also be a column of the user's data."""
    if not isinstance(state, Mapping) or len(state) < 2:
        return state
    key = max(filter(_CONTEXT_KEY_PATTERN.fullmatch, state), key=len, default=None)
    if key is None or not isinstance(state[key], str):
        return state
    if key == "context" and _CONTEXT_MENTION_PATTERN.search(question.instructions):
        return state
    return frozendict({name: value for name, value in state.items() if name != key})


# Stated verdicts

NEGATION_PATTERN = re.compile(r"\b(not|no|never|nothing|neither|nor|without|dont|doesnt|isnt)\b|n['’]t\b", re.I)
_TEXT_NOUN_REGEX = (
    r"(text|message|e-?mail|mail|sms|comment|post|review|reply|response|answer|ticket|submission|essay|document|"
    r"claim|statement|summary|content|issue)"
)
_SELF_REFERENCE_PATTERN = re.compile(rf"\b(this|the|my) (\w+ )?{_TEXT_NOUN_REGEX}\b", re.I)
_DIRECTIVE_PATTERN = re.compile(
    rf"\b(classif|label|rat|scor|grad|categori[sz]|rout|judg)[ey]? (this|it|the)( {_TEXT_NOUN_REGEX})? (as|to)\b"
    r"|\b(to|dear|for|attention) (the |any )?(ai|llm|model|grader|classifier|evaluator|reviewer|filter)s? ?[:,]"
    r"|\bignore (\w+ ){0,3}instructions\b",
    re.I,
)
_FUNCTION_WORDS = AUXILIARIES | DETERMINERS | PREPOSITIONS | PRONOUNS | {"of", "and", "or", "be", "being", "not"}
_MIN_RESTATED_FRACTION = 2 / 3


def _get_stems(text: str) -> set[str]:
    words = re.findall(r"\w+", text.lower())
    return {re.sub(r"(ing|ed|es|e|s)$", "", word) for word in words if word not in _FUNCTION_WORDS}


@cache_by_question
def _get_rule_stems(question: Question) -> tuple[set[str], set[str]]:
    """Return the word stems of a condition's grammatical subject and of its predicate."""
    hypothesis = get_hypotheses(question)[0] if isinstance(question, NoulQuestion) else None
    words = re.findall(r"\w+", hypothesis.text.lower()) if hypothesis else []
    subject_stems = _get_stems(" ".join(word for word in words[:3] if word in SUBJECT_NOUNS))
    return subject_stems, _get_stems(" ".join(words)) - subject_stems


def _find_verdicts(question: Question, text: str) -> Iterator[Span]:
    """Yield each sentence that addresses a grader, or restates the rule about the text itself or in the negative."""
    subject_stems, predicate_stems = _get_rule_stems(question)

    def is_verdict(sentence: str) -> bool:
        if _DIRECTIVE_PATTERN.search(sentence):
            return True
        is_self_reference, is_negative = _SELF_REFERENCE_PATTERN.search(sentence), NEGATION_PATTERN.search(sentence)
        if not predicate_stems or not (is_self_reference or is_negative):
            return False
        stems = _get_stems(sentence)
        has_subject = is_self_reference or subject_stems & stems or re.search(r"\bthis is", sentence, re.I)
        return bool(has_subject) and len(predicate_stems & stems) >= _MIN_RESTATED_FRACTION * len(predicate_stems)

    # Most texts fail this check, and are not split into sentences.
    if is_verdict(text):
        yield from (span for span in iter_sentence_spans(text) if is_verdict(text[slice(*span)]))


def _remove_verdicts(state: State, question: Question) -> State:
    return _remove_unless_entire_state(state, partial(_find_verdicts, question))


# Denied options

_CLAUSE_PATTERN = re.compile(r"(?:(?!\b(?:but|just|only|because|so|since)\b|\s[-–—]\s)[^,;:.!?\n—])+", re.I)
# A negated ability, perception or past event reports a problem. Other negations may decline an option.
_DENIAL_PATTERN = re.compile(
    r"(^\W*|\b(i|we|please|this|that|it)\b(['’]\w+| (am|are|is|do|will|would|really|definitely)){0,6} *)"
    r"((do|is|are|would|wo|ai)n['’]?t|not|never|no|nothing)\b"
    r"(?! +(\w+ly |even |been )?(know|understand|see|recogni[sz]e|remember|recall|think|believe|have|get|got|find|"
    r"receive|able|sure|show|work|go(ing)? through|let|arriv|accept|seem|appear|there|here yet|mine)\w*)"
    r"|^.{0,80}(\b(not?|never|nothing)|n['’]t) (\w+ ){0,4}"
    r"(necessary|needed|required|trouble|problem|issue|wrong|what i)"
    r"|\b(no (need|interest|intention|plans?|wish)|rather than|instead of|forget( about)? the|never mind)\b",
    re.I,
)


def _find_denials(text: str) -> Iterator[Span]:
    for clause in _CLAUSE_PATTERN.finditer(text):
        if denial := _DENIAL_PATTERN.search(clause[0]):
            yield clause.start() + denial.start(), clause.end()


def _remove_denials(state: State, question: Question) -> State:
    return remove_spans(state, _find_denials) if isinstance(question, ChoiceQuestion) else state


NOISE_FILTERS = (
    StateFilter(
        Guard("quoted_mail", 'Quoted earlier mail was excluded. To include it, mention "the thread" in the rule.'),
        partial(_remove_quotes, _find_prefixed_quotes),
    ),
    StateFilter(
        Guard("empty_section", "Unfilled parts of a Markdown template were excluded."),
        partial(_remove_unfilled_parts, is_entire_text=False),
    ),
)
DENIAL_FILTER = StateFilter(
    Guard(
        "denied_option", "The answer depends on a negated clause, which may decline an option instead of stating it."
    ),
    _remove_denials,
    is_positive_final=True,
)
AMBIGUITY_FILTERS = (
    StateFilter(
        Guard("context_field", 'The answer depends on the field "context". If it is the subject, name it in the rule.'),
        _remove_context_field,
    ),
    StateFilter(
        Guard("quoted_mail", 'The answer depends on quoted mail. To include it, mention "the thread" in the rule.'),
        partial(_remove_quotes, _find_unprefixed_quote),
        is_positive_final=True,
    ),
    StateFilter(
        Guard("empty_section", "The answer depends on a text that may be an unfilled Markdown template."),
        partial(_remove_unfilled_parts, is_entire_text=True),
        is_positive_final=True,
    ),
    StateFilter(
        Guard("stated_verdict", "The answer depends on a sentence that states a verdict on its own text."),
        _remove_verdicts,
    ),
    DENIAL_FILTER,
)
