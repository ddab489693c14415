"""Convert a question to NLI hypotheses: one per criterion of a condition, option of a choice or level of a scale.

A template is a sentence with a `___` placeholder, which an option or a level replaces. Planning imports this module,
so it must not import numpy or onnxruntime.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from adjudge.core.questions import NONE_OPTION, ChoiceQuestion, NoulQuestion, Question, ScoreQuestion
from adjudge.models.local.english import (
    BE_FORMS,
    DETERMINERS,
    PREPOSITIONS,
    PRONOUNS,
    REPORTING_VERBS,
    TEXT_NOUNS,
    conjugate_third_person,
    format_sentence,
    is_adjective,
    is_sentence,
    lowercase_initial,
    to_statement,
    undo_inversion,
)
from adjudge.models.local.text import split_identifier

MAX_EXHAUSTIVE_OPTIONS = 8
TOP_K_OPTIONS = 5
"""Above `MAX_EXHAUSTIVE_OPTIONS`, the number of options that are scored, ranked by similarity to the premise."""

# Exceeds the question limit of one served request, so a request does not evict its own entries.
_CACHE_SIZE = 1024


@dataclass(frozen=True, slots=True)
class Hypothesis:
    """A sentence for the NLI model, and how to interpret its logit.

    Attributes:
        text: The sentence.
        is_negated: The user's sentence is the negation of `text`.
        is_universal: A long premise entails `text` only if every window does.
        is_exclusion: The answer is no if the user's sentence is true.
        is_screenable: A low logit of the first stage is reliable enough to skip the second.
    """

    text: str
    is_negated: bool = False
    is_universal: bool = False
    is_exclusion: bool = False
    is_screenable: bool = True


@dataclass(frozen=True, slots=True)
class VerbalizedOption:
    """The model inputs for one option of a choice.

    Attributes:
        hypothesis: The input of the NLI model, or `None` for a catch-all option without a usable description.
        topic: The input of the embedder, or `None` in the same case.
        is_catch_all: The option means "none of the above".
        fallback_hypothesis: `hypothesis` without the option's name. An arbitrary name such as "blue" prevents
            entailment, regardless of the description.
    """

    hypothesis: str | None
    topic: str | None
    is_catch_all: bool = False
    fallback_hypothesis: str | None = None


@dataclass(slots=True, unsafe_hash=True)
class _CacheKey[Q]:
    text: str
    question: Q = field(compare=False)


def cache_by_question[Q: Question, T](function: Callable[[Q], T]) -> Callable[[Q], T]:
    """Memoise `function` by `Question.key`, which unlike `==` distinguishes the order of a choice's options."""

    # lru_cache is thread-safe without a lock that a forked child could inherit while it is held.
    @lru_cache(_CACHE_SIZE)
    def compute_result(key: _CacheKey[Q]) -> T:
        return function(key.question)

    return lambda question: compute_result(_CacheKey(question.key, question))


@cache_by_question
def get_hypotheses(question: Question) -> tuple[Hypothesis | None, ...]:
    """Return one entry per criterion, option or level. An option without a hypothesis has `None`."""
    if isinstance(question, NoulQuestion):
        return tuple(build_condition_hypotheses(question))
    if isinstance(question, ScoreQuestion):
        # The levels are compared with each other, so a low logit is as informative as a high one.
        return tuple(Hypothesis(text, is_screenable=False) for text in build_level_hypotheses(question))
    return tuple(Hypothesis(option.hypothesis) if option.hypothesis else None for option in verbalize_options(question))


@cache_by_question
def get_attribute_hypothesis(question: Question) -> Hypothesis | None:
    """Return the attribute that an ascending scale measures: "This is urgent." for "How urgent is this?"."""
    if isinstance(question, ScoreQuestion):
        instructions, levels = _normalize_scale(question)
        if (match := _HOW_ADJECTIVE_PATTERN.fullmatch(instructions.rstrip("?."))) and not _is_descending(levels):
            return Hypothesis(_insert_phrase(_build_degree_template(match[2], match[3]), match[1]), is_screenable=False)
    return None


# Templates

_TOPIC_TEMPLATE = "This text is about ___."
_PLACEHOLDER_PATTERN = re.compile(r"_{3,}")
_WH_QUESTION_PATTERN = re.compile(r"(?:which|what)(?: [\w-]+){0,3}? ((?:is|are|was|were|does|do|did) .+)", re.I)
_NON_TOPIC_PATTERN = re.compile(
    r"\b(express\w*|feel\w*|sounds?|written in) ___|"
    r"^the (?!(\w+ )?(topic|subject|category|intent|type|kind|reason|issue|problem|team)\b).* is ___",
    re.I,
)


def _parse_template(instructions: str) -> str | None:
    """Return a template if `instructions` has a placeholder or is a wh-question."""
    if _PLACEHOLDER_PATTERN.search(instructions):
        return instructions.rstrip("? ")
    match = _WH_QUESTION_PATTERN.fullmatch(instructions.strip().rstrip("?."))
    words = match[1].split() if match else []
    if len(words) < 2 or words[1].lower() not in DETERMINERS | PRONOUNS:
        return None
    has_predicate = words[-1] in PREPOSITIONS or words[-1].endswith("ing")
    if instructions.lower().split()[1] in BE_FORMS and not has_predicate:
        return f"{' '.join(words[1:])} {words[0]} ___."
    return f"{undo_inversion(words)} ___."


def _build_option_template(instructions: str) -> str:
    template = _parse_template(instructions)
    # The model is most accurate with the topic template, so it replaces any wh-question whose answer is a topic.
    if template and (_PLACEHOLDER_PATTERN.search(instructions) or _NON_TOPIC_PATTERN.search(template)):
        return template
    return _TOPIC_TEMPLATE


def _fill_template(template: str, text: str) -> str:
    """Insert `text` into `template`, unless `text` is already a sentence."""
    return format_sentence(text) if is_sentence(text) else _insert_phrase(template, text)


def _insert_phrase(template: str, phrase: str) -> str:
    phrase = lowercase_initial(phrase.rstrip("."))
    if template == _TOPIC_TEMPLATE:
        # An option that lists several topics matches any one of them.
        phrase = phrase.replace(" and ", " or ")
        if is_adjective(phrase):
            return format_sentence(f"This text is {phrase}")
    return format_sentence(_PLACEHOLDER_PATTERN.sub(lambda _: phrase, template))


def _match_template(template: str, text: str) -> tuple[str, str] | None:
    """Return the placeholder's value and any trailing sentences, if `text` is an instance of `template`."""
    prefix, *suffixes = _PLACEHOLDER_PATTERN.split(template.strip().rstrip("?.!"))
    if len(suffixes) != 1:
        return None
    match = re.fullmatch(rf"{re.escape(prefix)}(.+?){re.escape(suffixes[0])}(?:[.?!]+(?: (.+))?)?", text, re.I | re.S)
    return (match[1], match[2] or "") if match and (prefix or suffixes[0]) else None


# Conditions

_REPORTING_VERB_REGEX = "|".join(sorted(REPORTING_VERBS))
_REPORTING_GERUND_REGEX = "|".join(sorted(f"{verb.removesuffix('e')}ing" for verb in REPORTING_VERBS))
_TEXT_NOUN_REGEX = "|".join(sorted(TEXT_NOUNS))
_TEXT_SUBJECT_REGEX = rf"(?:this|it|(?:this|the) (?:\w+ )?(?:{_TEXT_NOUN_REGEX}))"
_NEGATION_REGEX = r"(?: not|n['’]t)"
_NEGATED_VERB_PATTERN = re.compile(rf"(.+?) (does|do|did){_NEGATION_REGEX} ({_REPORTING_VERB_REGEX})\b(.*)", re.I)
_ABSENCE_PATTERNS = [
    re.compile(rf"(.+? (?:is|are)){_NEGATION_REGEX}( (?:{_REPORTING_GERUND_REGEX}|mentioned|requested)\b.*)", re.I),
    re.compile(rf"({_TEXT_SUBJECT_REGEX} is){_NEGATION_REGEX}( (?!\w+(?:ing|ed)\b).*)", re.I),
    re.compile(rf"(.+?) never( (?:{_REPORTING_VERB_REGEX}).*)", re.I),
    re.compile(rf"(.+? (?:{_REPORTING_VERB_REGEX})e?s?|{_TEXT_SUBJECT_REGEX} has) no( .*)", re.I),
    re.compile(r"(there (?:is|are)) no( (?:mention|request|sign|reference|threat|complaint)s?\b.*)", re.I),
    re.compile(r"()no (.+ (?:is|are) (?:mentioned|requested|named|given|included)\b.*)", re.I),
]
_UNIVERSAL_PATTERN = re.compile(
    r"^(all|every\w*|each|nothing|nobody|no one|none)\b|\b(throughout|entirely|free of|free from)\b"
    rf"|\b(whole|entire) ({_TEXT_NOUN_REGEX})\b|^{_TEXT_SUBJECT_REGEX} (\w+ )?only\b",
    re.I,
)
# A text does not entail that it is a ticket or an email, so any hypothesis that presupposes it has a low logit.
_MEDIUM_PATTERN = re.compile(rf"^(the|this) (?:ticket|e-?mail)(?= (?:is about|(?:{_REPORTING_VERB_REGEX})e?s)\b)", re.I)
_REPLY_PATTERN = re.compile(
    r"(?P<reply>(?:the|this) [\w']+(?: \w+)??) (?:\w+ly )?(?:answers|addresses|responds to) "
    r"(?:what )?(?P<question>the (?:[\w']+ )??(?:question|query|message|request|prompt))\b[\w ]*\.",
    re.I,
)
# A multi-label question followed by one label: "Which topics does the post cover? billing".
_LIST_LABEL_PATTERN = re.compile(
    r"((?:which|what)\b[^?]*\?|(?:list|select|pick|choose|name|tag) (?:the|all|any|every|each)\b[^.]*\.) ([^.?!]+)",
    re.I,
)


def build_condition_hypotheses(question: NoulQuestion) -> list[Hypothesis]:
    """Return the hypothesis of the instructions, then one per line of the "true" and "false" criteria."""
    hypotheses = [_build_hypothesis(question.instructions, is_exclusion=False)]
    if not hypotheses[0].is_negated and (match := _REPLY_PATTERN.fullmatch(hypotheses[0].text)):
        # The model entails that any text after a question answers it, but it detects an irrelevant one.
        text = f"{match['reply']} is irrelevant to {match['question']}."
        hypotheses.append(Hypothesis(text, is_exclusion=True, is_screenable=False))
    for key in ("true", "false"):
        lines = ((question.criteria or {}).get(key) or "").splitlines()
        hypotheses += [_build_hypothesis(line, is_exclusion=key == "false") for line in lines if line.strip()]
    return hypotheses


def _build_hypothesis(sentence: str, *, is_exclusion: bool) -> Hypothesis:
    match = _LIST_LABEL_PATTERN.fullmatch(sentence.strip())
    text = _fill_template(_build_option_template(match[1]), match[2]) if match else to_statement(sentence)
    text = _MEDIUM_PATTERN.sub(r"\1 message", text)
    # The model rarely predicts entailment for a statement of absence, so the positive statement is scored.
    if positive_statement := _negate_absence(text):
        return Hypothesis(positive_statement, is_negated=True, is_exclusion=is_exclusion)
    return Hypothesis(text, is_universal=bool(_UNIVERSAL_PATTERN.search(text)), is_exclusion=is_exclusion)


def _negate_absence(text: str) -> str | None:
    """Return the positive form of a single clause that states an absence, or `None` for any other `text`."""
    if re.search(r"\b(and|but|because|although|if|when|that|who|which|why)\b|[,;]|\. ", text, re.I):
        return None
    if match := _NEGATED_VERB_PATTERN.fullmatch(text):
        subject, auxiliary, verb, remainder = match.groups()
        verb_forms = {"does": conjugate_third_person(verb), "do": verb, "did": f"did {verb}"}
        return f"{subject} {verb_forms[auxiliary.lower()]}{remainder}"
    match = next(filter(None, (pattern.fullmatch(text) for pattern in _ABSENCE_PATTERNS)), None)
    return format_sentence(match[1] + match[2]) if match else None


# Choices

_CATCH_ALL_PATTERN = re.compile(r"(none|others?|neither|none of (these|the above)|(something|anything) else)\.?", re.I)
_NO_MATCH_PATTERN = re.compile(r"\b(no|not|none|nothing|neither|other|else)\b|n['’]t\b", re.I)


@cache_by_question
def verbalize_options(question: ChoiceQuestion) -> list[VerbalizedOption]:
    template = _build_option_template(question.instructions)
    return [_verbalize_option(template, key, (text or "").strip()) for key, text in question.criteria.items()]


def _verbalize_option(template: str, key: str, description: str) -> VerbalizedOption:
    name = "" if key.isdigit() and description else split_identifier(key)
    if key == NONE_OPTION or _CATCH_ALL_PATTERN.fullmatch(name or description):
        if not description or _NO_MATCH_PATTERN.search(description):
            return VerbalizedOption(None, None, is_catch_all=True)
        return VerbalizedOption(_fill_template(template, description), description, is_catch_all=True)
    if not description:
        return VerbalizedOption(_fill_template(template, name), name)
    if parts := _match_template(template, description):
        # The template's words are common to all options, and would raise every similarity.
        topic = f"{parts[0]}: {lowercase_initial(parts[1])}" if parts[1] else parts[0]
        return VerbalizedOption(_insert_phrase(template, topic), topic)
    unnamed_hypothesis = _fill_template(template, description)
    if not name or re.search(rf"\b{re.escape(name)}\b", description.replace("_", " "), re.I):
        return VerbalizedOption(unnamed_hypothesis, description)
    topic = f"{name}: {lowercase_initial(description)}"
    return VerbalizedOption(_insert_phrase(template, topic), topic, fallback_hypothesis=unnamed_hypothesis)


# Scales

_HOW_ADJECTIVE_PATTERN = re.compile(r"how (?!much|many)(\w+)(?: (is|are|was|were|does|do) (.+))?", re.I)
_HOW_COPULA_PATTERN = re.compile(r"how (is|are|was|were) (.+)", re.I)
_COPULA_QUESTION_PATTERN = re.compile(r"(is|are|was|were) (.+) (\w+)\?", re.I)
_TRAILING_PLACEHOLDER_PATTERN = re.compile(r"(?<=\?)\s*_{3,}\.?$")
_RATING_VERB_PATTERN = re.compile(r"^(rate|score|assess|judge|estimate|how (would|do) you rate) ", re.I)
_RANGE_PATTERN = re.compile(
    r",? ?\(?\b(on a scale )?((from|of|between) )?\d+ ?(to|and|-|–) ?\d+\)?(?=[,?.:]|$),?", re.I
)
_NUMBER_PREFIX_PATTERN = re.compile(r"^\d+(\s*[:=)]\s*|\.\s+|\s+[-–—]\s+)(?=[^\W\d])")
_RATING_PATTERN = re.compile(r"the (?!(\w+ )?(number|count|amount|total|age|size)\b).* (is|was) _{3,}\.?", re.I)
_DEGREE_PATTERN = re.compile(
    r"\d+|(very |extremely )?(low|high)(est)?|medium|moderate(ly)?|normal|none|not( at all)?"
    r"|a (little|bit|lot)|slight(ly)?|somewhat|fairly|quite|very|extreme(ly)?|critical|no|maybe|yes",
    re.I,
)
_HIGHEST_DEGREE_PATTERN = re.compile(r"(very |extremely )?high(est)?|very|extreme(ly)?|critical|a lot|yes", re.I)
_LOWEST_DEGREE_PATTERN = re.compile(r"(very |extremely )?low(est)?|none|no|not( at all)?", re.I)
_DEGREE_ADVERBS_BY_COUNT = {
    2: ["not", "very"],
    3: ["not", "somewhat", "very"],
    4: ["not", "somewhat", "very", "extremely"],
    10: ["not", "hardly", "slightly", "a little", "somewhat", "fairly", "quite", "really", "very", "extremely"],
}
_MAGNITUDES_BY_COUNT = {
    2: ["low", "high"],
    3: ["low", "medium", "high"],
    4: ["very low", "low", "high", "very high"],
    5: ["very low", "low", "medium", "high", "very high"],
}


def build_level_hypotheses(question: ScoreQuestion) -> list[str]:
    """Return one self-contained sentence per level, since the model's input excludes the question and other levels."""
    instructions, levels = _normalize_scale(question)
    if match := _HOW_ADJECTIVE_PATTERN.fullmatch(instructions.rstrip("?.")):
        template = _build_degree_template(match[2], match[3])
        if 2 * sum(bool(_DEGREE_PATTERN.fullmatch(level.rstrip("."))) for level in levels) > len(levels):
            # Labels such as "Low" and "3" are relative, so each is replaced with the degree adverb for its index.
            adverbs = _select_labels(len(levels), _DEGREE_ADVERBS_BY_COUNT)
            levels = [f"{adverb} {match[1]}" for adverb in (adverbs[::-1] if _is_descending(levels) else adverbs)]
    else:
        template = _parse_template(instructions) or _build_rating_template(instructions)
        if _RATING_PATTERN.fullmatch(template) and _is_integer_sequence(levels):
            levels = _select_labels(len(levels), _MAGNITUDES_BY_COUNT)
    return [_fill_template(template, level) for level in levels]


def _normalize_scale(question: ScoreQuestion) -> tuple[str, list[str]]:
    """Return the instructions without a numeric range, and the label of each level."""
    levels = [_extract_level_label(question.instructions, level.strip()) for level in question.criteria]
    instructions = _RANGE_PATTERN.sub("", _TRAILING_PLACEHOLDER_PATTERN.sub("", question.instructions)).strip()
    if (match := _COPULA_QUESTION_PATTERN.fullmatch(instructions)) and is_adjective(match[3]):
        instructions = f"How {match[3]} {match[1].lower()} {match[2]}?"
    return instructions, levels


def _extract_level_label(instructions: str, level: str) -> str:
    """Remove the surrounding template and any numeric prefix from `level`."""
    parts = _match_template(instructions, level)
    if parts and not parts[1]:
        label = _NUMBER_PREFIX_PATTERN.sub("", parts[0])
        # A lower-case clause depends on the template, so it is not a standalone sentence.
        return level if label[0].islower() and is_sentence(label) else label
    return _NUMBER_PREFIX_PATTERN.sub("", level)


def _is_descending(levels: Sequence[str]) -> bool:
    first_level, last_level = levels[0].rstrip("."), levels[-1].rstrip(".")
    if first_level.isdecimal() and last_level.isdecimal():
        return int(first_level) > int(last_level)
    return bool(_HIGHEST_DEGREE_PATTERN.fullmatch(first_level) or _LOWEST_DEGREE_PATTERN.fullmatch(last_level))


def _is_integer_sequence(levels: list[str]) -> bool:
    return any(levels == [str(start + offset) for offset in range(len(levels))] for start in (0, 1))


def _build_degree_template(verb: str | None, subject: str | None) -> str:
    """Build the template for "How <adjective> <verb> <subject>?"."""
    if not verb or not subject:
        return "This is ___."
    if verb not in BE_FORMS or subject.endswith(" needed"):
        return f"{undo_inversion([verb, *subject.split()])} ___."
    noun, *complement = re.split(r"(?= (?:to|with|about) )", subject, maxsplit=1)
    return f"{noun} {verb} ___{''.join(complement)}."


def _build_rating_template(instructions: str) -> str:
    """Build the template for instructions such as "Priority", "Rate the urgency." or "How was the food?"."""
    attribute = _RATING_VERB_PATTERN.sub("", instructions.rstrip("?.:"))
    if match := _HOW_COPULA_PATTERN.fullmatch(attribute):
        return f"{match[2]} {match[1]} ___."
    if is_sentence(attribute) and not attribute.startswith("the "):
        return f"{instructions if instructions.endswith('?') else format_sentence(attribute)} It is ___."
    return f"The {lowercase_initial(attribute).removeprefix('the ')} is ___."


def _select_labels(level_count: int, labels_by_count: Mapping[int, list[str]]) -> list[str]:
    """Return `level_count` labels, sampled evenly from the longest list if no list has that length."""
    labels = labels_by_count.get(level_count) or labels_by_count[max(labels_by_count)]
    return [labels[round(level * (len(labels) - 1) / max(1, level_count - 1))] for level in range(level_count)]
