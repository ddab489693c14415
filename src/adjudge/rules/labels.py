"""Labels: the correct answers to a rule, converted from Python values or parsed from table cells."""

import difflib
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from adjudge.core.errors import InputError
from adjudge.core.formatting import escape_text, format_truncated_list
from adjudge.core.questions import NoulQuestion, QuestionSpec, RuleSpec, ScoreQuestion
from adjudge.core.state import freeze_value
from adjudge.rules.builders import Measurement, Rule, Selection

type Label = bool | str
"""A boolean, an option's id, or a level's text."""

# Spreadsheet applications write booleans to CSV in the language of their locale.
_LOCALIZED_BOOLEANS = (
    ("wahr", "falsch"),
    ("vrai", "faux"),
    ("verdadero", "falso"),
    ("verdadeiro", "falso"),
    ("vero", "falso"),
    ("waar", "onwaar"),
    ("sant", "falskt"),
    ("sand", "falsk"),
    ("sann", "usann"),
    ("tosi", "epätosi"),
    ("prawda", "fałsz"),
    ("pravda", "nepravda"),
    ("igaz", "hamis"),
    ("истина", "ложь"),
)
_BOOLEAN_LABELS: dict[str, Label] = {
    **{text: truth for pair in _LOCALIZED_BOOLEANS for text, truth in zip(pair, (True, False), strict=True)},
    **dict.fromkeys(("true", "yes", "y", "t", "1"), True),
    **dict.fromkeys(("false", "no", "n", "f", "0"), False),
}
_MAX_LISTED_LABELS = 12


def get_valid_labels(spec: RuleSpec) -> tuple[Label, ...]:
    if isinstance(spec, QuestionSpec) and not isinstance(spec.question, NoulQuestion):
        return tuple(spec.question.criteria)
    return (True, False)


def is_condition(spec: RuleSpec) -> bool:
    return get_valid_labels(spec) == (True, False)


def convert_value_to_label(rule: Rule[Any], value: object) -> Label:
    """Return the label for `value`, or raise `InputError` if it is not a possible result of `rule`."""
    labels = get_valid_labels(rule.spec)
    if isinstance(rule, Selection):
        for option_id, option in rule.options.items():
            if option is value or (type(option) is type(value) and option == value):
                return option_id
    normalized_value = value.level if isinstance(value, Measurement) else freeze_value(value)
    if _is_scale(rule.spec) and type(normalized_value) is int and 0 <= normalized_value < len(labels):
        return labels[normalized_value]
    if normalized_value in labels:
        return labels[labels.index(normalized_value)]
    raise InputError(_describe_unknown_label(str(normalized_value), labels))


def parse_labels(spec: RuleSpec, locations: Mapping[str, str]) -> Mapping[str, Label]:
    """Parse the distinct cell texts of a label column, ignoring case and spacing.

    Args:
        spec: The rule that the column labels.
        locations: For each text, the location of a cell that contains it, for error messages.

    Returns:
        The label for each text.

    Raises:
        InputError: A text matches no label, or level numbers could be either 0-based or 1-based.
    """
    labels = get_valid_labels(spec)
    labels_by_text = _BOOLEAN_LABELS
    if not is_condition(spec):
        # Labels that are equal after normalization are ambiguous, so they match only exactly.
        texts = [_normalize_label(str(label)) for label in labels]
        labels_by_text = {text: label for text, label in zip(texts, labels, strict=True) if texts.count(text) == 1}
    if _is_scale(spec) and labels_by_text.keys().isdisjoint(map(_normalize_label, locations)):
        labels_by_text = _infer_level_numbering(labels, locations)
    unknown_texts = [text for text in locations if text not in labels and _normalize_label(text) not in labels_by_text]
    if unknown_texts:
        text, *other_texts = unknown_texts
        message = f"{locations[text]}: {_describe_unknown_label(text, labels)}{_format_suggestion(text, labels)}"
        if other_texts:
            message += f" The column also has {format_truncated_list(other_texts, _MAX_LISTED_LABELS, _quote_text)}."
        raise InputError(message)
    return {text: text if text in labels else labels_by_text[_normalize_label(text)] for text in locations}


def format_labels(labels: Sequence[Label]) -> str:
    return format_truncated_list(
        labels, _MAX_LISTED_LABELS, lambda label: f'"{label}"' if isinstance(label, str) else str(label).lower()
    )


def _format_suggestion(text: str, labels: tuple[Label, ...]) -> str:
    labels_by_text = {_normalize_label(label): label for label in labels if isinstance(label, str)}
    matches = difflib.get_close_matches(_normalize_label(text), labels_by_text, n=1)
    return f' The nearest is "{labels_by_text[matches[0]]}".' if matches else ""


def _infer_level_numbering(levels: tuple[Label, ...], locations: Mapping[str, str]) -> dict[str, Label]:
    """Return the levels by number, 0-based or 1-based, whichever matches more of the texts in `locations`."""
    normalized_texts = set(map(_normalize_label, locations))
    numberings = [{str(level_number): level for level_number, level in enumerate(levels, start)} for start in (0, 1)]
    if normalized_texts and all(normalized_texts <= numbering.keys() for numbering in numberings):
        raise InputError(
            f"{next(iter(locations.values()))}: These level numbers could be 0-based or 1-based. "
            "Write each level's text instead."
        )
    return max(numberings, key=lambda numbering: len(normalized_texts & numbering.keys()))


def _is_scale(spec: RuleSpec) -> bool:
    return isinstance(spec, QuestionSpec) and isinstance(spec.question, ScoreQuestion)


def _normalize_label(text: str) -> str:
    # Spreadsheets and adjudge's CSV writer mark a cell as text with a leading apostrophe.
    normalized_text = unicodedata.normalize("NFKC", text).casefold().removeprefix("'")
    return " ".join(normalized_text.replace("_", " ").split()).removesuffix(".0").rstrip(".")


def _describe_unknown_label(text: str, labels: tuple[Label, ...]) -> str:
    return f"The label {_quote_text(text)} is not one of this rule's answers: {format_labels(labels)}."


def _quote_text(text: str) -> str:
    return f'"{escape_text(text, 60)}"'
