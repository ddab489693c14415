"""Compilation of a block to rules: its text to English sentences, and each output's type to rules and a decoder.

A question refers to an input by name, and never contains its value.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from types import NoneType
from typing import Any, Literal, NamedTuple, Union, cast, get_args, get_origin

from adjudge.core.errors import ModelError, RuleError
from adjudge.core.policy import Truth
from adjudge.core.questions import NoulAnswer
from adjudge.rules.builders import MAX_SENTENCES, Rule, choose_from, describe_enum_members, means, scale
from adjudge.rules.judgments import Decided, Judgments, Uncertain
from adjudge.runtime.capture import OutputPath
from adjudge.templates.syntax import BindingTarget, Block, replace_underscores
from adjudge.templates.types import (
    BooleanCriteria,
    ChoiceCriteria,
    Rubric,
    TypeMarker,
    format_type_name,
    get_description,
    get_field_types,
    unwrap_type,
)

_PLACEHOLDER = "___"
_NONE_OPTION_DESCRIPTION = "None of these."
_MAX_RECORD_DEPTH = 16

# In marked text, an output is \0name\0 and a mention is \1phrase\2. Template source cannot contain these characters.
_OUTPUT_PATTERN = re.compile("\0([^\0]+)\0")
_STANDALONE_OUTPUT_PATTERN = re.compile("\0[^\0]+\0[.?!]?")
_TRAILING_OUTPUT_PATTERN = re.compile("(?<=[?.])\\s*\0[^\0]+\0[.?!]?$|:\\s*\0[^\0]+\0(?=[.?!]?$)")
_IT_IS_THAT_PATTERN = re.compile("\\bit\\s+is\\s+\0[^\0]+\0\\s+that\\s+", re.IGNORECASE)
_LABEL_PREFIX_PATTERN = re.compile("(?:^|(?<=[\0\2]))[\\s,;]*+(?:[\\w'-]++ ?){1,3}:\\s*(?=[\0\1])")
_MARKERS_ONLY_PATTERN = re.compile("(?:\0[^\0]+\0|\1[^\2]*\2|[^\\w\0\1])*")
_DETERMINER_PATTERN = re.compile(r"(?i)\b(?:an?|the|this|these|those|each|every|my|your|his|our|their|its)\s+[\"'“‘]?$")


class OutputRule(NamedTuple):
    """One rule of an output. `is_decision_required` is true if the output's type cannot represent uncertainty."""

    path: OutputPath
    rule: Rule[Any]
    is_decision_required: bool = True


class CompiledOutput(NamedTuple):
    """The rules of an output, and the function that builds its value from their judgments."""

    rules: Sequence[OutputRule]
    build_value: Callable[[Judgments], Any]
    is_sentence_used: bool = False


def compile_outputs(
    block: Block, types: Sequence[Any], mentions: Sequence[str]
) -> tuple[dict[str, CompiledOutput], str]:
    """Compile each output of a block.

    Args:
        block: The block. A claim is compiled as one `bool` output named "claim".
        types: The declared type of each output.
        mentions: The phrase that refers to each substitution.

    Returns:
        The compiled outputs by name, and the text of the sentences that no question contains.

    Raises:
        TemplateError: A decision model does not support an output's type, or there are too many questions.
    """
    if not block.outputs:
        claim = _OutputSpec(("claim",), _BlockSentence(format_block_text(block, mentions)))
        return {"claim": _compile_type(claim, bool)}, ""
    sentences = _split_sentences(block, mentions)
    sentence_by_output = {sentence.outputs[0]: sentence for sentence in sentences if len(sentence.outputs) == 1}
    outputs: dict[str, CompiledOutput] = {}
    question_count = 0
    for target, declared_type in zip(block.outputs, types, strict=True):
        try:
            spec = _OutputSpec((target.name,), sentence_by_output.get(target.name))
            outputs[target.name] = _compile_type(spec, declared_type)
        except RuleError as error:
            raise target.location.build_error(str(error)) from None
        question_count += len(outputs[target.name].rules)
        if question_count > MAX_SENTENCES:
            raise target.location.build_error(f"The block exceeds the limit of {MAX_SENTENCES} questions. Split it.")
    context = " ".join(
        sentence.render_text()
        for sentence in sentences
        if not sentence.is_label and not any(outputs[name].is_sentence_used for name in sentence.outputs)
    )
    return outputs, context


def format_block_text(block: Block, mentions: Sequence[str]) -> str:
    """Return a claim's question or a generative model's instructions, with each output as `[name]`."""
    marked_text = "\n".join(_mark_rows(block, mentions)).strip()
    return _BlockSentence(_OUTPUT_PATTERN.sub(r"[\1]", marked_text)).render_text()


class _BlockSentence(NamedTuple):
    """A sentence of a block.

    Attributes:
        text: Marked text, without a trailing output such as the one in "Is it late? [late: bool]".
        outputs: The names of its outputs, including a trailing one.
        is_label: Whether it only labels inputs or outputs, as "Note: <note>" does.
    """

    text: str
    outputs: tuple[str, ...] = ()
    is_label: bool = False

    @classmethod
    def from_marked_text(cls, text: str) -> _BlockSentence:
        is_label = _MARKERS_ONLY_PATTERN.fullmatch(_LABEL_PREFIX_PATTERN.sub("", text)) is not None
        return cls(_TRAILING_OUTPUT_PATTERN.sub("", text).strip(), tuple(_OUTPUT_PATTERN.findall(text)), is_label)

    @property
    def has_inline_output(self) -> bool:
        return "\0" in self.text

    def render_text(self, replacement: str = _PLACEHOLDER) -> str:
        """Return the capitalised sentence without markers, with `replacement` substituted for each output."""
        text = _OUTPUT_PATTERN.sub(lambda _: replacement, self.text).replace("\1", "").replace("\2", "")
        return text[:1].upper() + text[1:]

    def render_statement(self) -> str:
        """Return the sentence as a yes/no question: "It is [x] that ..." is removed, or the output's name is used."""
        output_name = replace_underscores("".join(self.outputs[:1]))
        return _BlockSentence(_IT_IS_THAT_PATTERN.sub("", self.text)).render_text(output_name)


def _mark_rows(block: Block, mentions: Sequence[str]) -> Iterator[str]:
    remaining_mentions = iter(mentions)
    for row in block.rows:
        text = ""
        for segment in row:
            if isinstance(segment, str):
                text += segment
            elif isinstance(segment, BindingTarget):
                text += f"\0{segment.name}\0"
            else:
                mention = next(remaining_mentions)
                text += f"\1{mention.removeprefix('the ') if _DETERMINER_PATTERN.search(text[-16:]) else mention}\2"
        yield text


def _split_sentences(block: Block, mentions: Sequence[str]) -> list[_BlockSentence]:
    texts: list[str] = []
    for row in _mark_rows(block, mentions):
        for index, part in enumerate(re.split(r"(?<=[.?!])\s+", row.strip())):
            if texts and _STANDALONE_OUTPUT_PATTERN.fullmatch(part) and (index or _expects_output(texts[-1])):
                texts[-1] += " " + part
            elif part:
                texts.append(part)
    return [_BlockSentence.from_marked_text(text) for text in texts]


def _expects_output(marked_text: str) -> bool:
    """Return whether a standalone output on the next row belongs to this sentence."""
    return marked_text.endswith(("?", ":")) or (marked_text.endswith(".") and "\0" not in marked_text)


@dataclass(frozen=True)
class _OutputSpec:
    """An output, or a field of one. `sentence` is `None` for a field, and for outputs that share a sentence."""

    path: tuple[str, ...]
    sentence: _BlockSentence | None
    metadata: tuple[Any, ...] = ()

    @property
    def key(self) -> str:
        return ".".join(self.path)

    @property
    def description(self) -> str | None:
        return next(filter(None, map(get_description, self.metadata)), None)

    def get_question(self) -> _BlockSentence:
        if self.description is not None:
            return _BlockSentence(self.description)
        if self.sentence is None:
            raise RuleError(
                f'"{self.key}" is a field or shares its sentence, so it requires a description. '
                'Declare its type as Annotated[type, "The question."].'
            )
        return self.sentence

    def add_metadata(self, declared_type: Any) -> _OutputSpec:
        """Return a copy with the `Annotated` metadata of `declared_type` appended."""
        return replace(self, metadata=self.metadata + unwrap_type(declared_type)[1])

    def find_metadata[T](self, metadata_type: type[T]) -> T | None:
        return next((item for item in reversed(self.metadata) if isinstance(item, metadata_type)), None)

    def validate_criteria(self, *allowed_types: type) -> None:
        for item in self.metadata:
            if isinstance(item, BooleanCriteria | ChoiceCriteria | Rubric) and not isinstance(item, allowed_types):
                raise RuleError(f'{type(item).__name__} does not apply to the type of "{self.key}".')

    def build_output(self, rules: Sequence[OutputRule], build_value: Callable[[Judgments], Any]) -> CompiledOutput:
        return CompiledOutput(rules, build_value, is_sentence_used=self.description is None)


def _compile_type(spec: _OutputSpec, declared_type: Any) -> CompiledOutput:
    spec = spec.add_metadata(declared_type)
    declared_type, metadata = unwrap_type(declared_type)
    origin, arguments = get_origin(declared_type), get_args(declared_type)
    if declared_type is bool or declared_type == Truth or TypeMarker.PROBABILITY in metadata:
        return _compile_boolean(spec, declared_type)
    if declared_type in (int, float) and (rubric := spec.find_metadata(Rubric)):
        return _compile_score(spec, rubric, is_integer=declared_type is int)
    if options := _get_options(declared_type):
        return _compile_choice(spec, options, is_optional=False)
    if origin is Union and len(arguments) == 2:
        value_type = arguments[1] if arguments[0] in (Uncertain, NoneType) else arguments[0]
        if Uncertain in arguments:
            return _compile_judgment(spec, value_type)
        if NoneType in arguments and (options := _get_options(value_type)):
            return _compile_choice(spec.add_metadata(value_type), options, is_optional=True)
    if origin is list and arguments and (options := _get_options(arguments[0])):
        return _compile_multilabel(spec.add_metadata(arguments[0]), options)
    if field_types := get_field_types(declared_type):
        return _compile_record(spec, declared_type, field_types)
    raise RuleError(
        f'A decision model does not support {format_type_name(declared_type)} as the type of "{spec.key}". Use bool, '
        "Truth, Probability, a Literal of strings, an Enum, a list of those, a number with a Rubric, "
        "or a generative model."
    )


def _compile_boolean(spec: _OutputSpec, declared_type: Any) -> CompiledOutput:
    """Compile a `bool`, a `Truth`, or a `Probability`, whose unwrapped type is `float`."""
    spec.validate_criteria(BooleanCriteria)
    key, rule = spec.key, means(spec.get_question().render_statement())
    if criteria := spec.find_metadata(BooleanCriteria):
        rule = rule.including(criteria.true) if criteria.true is not None else rule
        rule = rule.excluding(criteria.false) if criteria.false is not None else rule
    path = OutputPath(key, spec.path, has_threshold=declared_type is not float)
    rules = [OutputRule(path, rule, is_decision_required=declared_type is bool)]

    def build_value(judgments: Judgments) -> object:
        evaluation = judgments.evaluations[key]
        return cast(NoulAnswer, evaluation.answer).probability if declared_type is float else evaluation.truth

    return spec.build_output(rules, build_value)


def _compile_judgment(spec: _OutputSpec, decided_type: Any) -> CompiledOutput:
    key, arguments = spec.key, get_args(decided_type) if get_origin(decided_type) is Decided else ()
    output = _compile_type(spec, arguments[0]) if arguments else None
    if output is None or [rule.path for rule in output.rules] != [OutputPath(key, spec.path)]:
        raise RuleError(f'"{key}" must be a Judgment of one bool, choice or score.')

    def build_value(judgments: Judgments) -> object:
        judgment = judgments[key]
        return replace(judgment, value=output.build_value(judgments)) if isinstance(judgment, Decided) else judgment

    return output._replace(rules=[output.rules[0]._replace(is_decision_required=False)], build_value=build_value)


def _compile_score(spec: _OutputSpec, rubric: Rubric, *, is_integer: bool) -> CompiledOutput:
    spec.validate_criteria(Rubric)
    key, sentence = spec.key, spec.get_question()
    rule = scale(sentence.render_text(), rubric.levels)
    if sentence.has_inline_output:
        rule = scale(sentence.render_text(), [sentence.render_text(level.rstrip(".")) for level in rule.levels])

    def build_value(judgments: Judgments) -> float:
        score = min(max(0.0, rule.extract_value(judgments.evaluations[key]).score), len(rule.levels) - 1.0)
        return math.floor(round(score, 9) + 0.5) if is_integer else score

    return spec.build_output([OutputRule(OutputPath(key, spec.path), rule)], build_value)


def _compile_choice(spec: _OutputSpec, options: Sequence[Any], *, is_optional: bool) -> CompiledOutput:
    key, sentence = spec.key, spec.get_question()
    criteria = _get_option_criteria(spec, [*options, None] if is_optional else options)

    def describe_option(option: Any) -> str:
        text = sentence.render_text(_format_option(option)) if sentence.has_inline_output else ""
        if not text and isinstance(option, Enum) and _format_option(option).casefold() != option.name.casefold():
            text = _format_option(option)
        return " ".join(filter(None, [text, criteria.get(option)]))

    none_description = criteria.get(None, _NONE_OPTION_DESCRIPTION) if is_optional else None
    rule: Rule[Any] = choose_from(options, by=sentence.render_text(), seen_as=describe_option, or_none=none_description)
    rules = [OutputRule(OutputPath(key, spec.path), rule)]
    return spec.build_output(rules, lambda judgments: rule.extract_value(judgments.evaluations[key]))


def _compile_multilabel(spec: _OutputSpec, options: Sequence[Any]) -> CompiledOutput:
    sentence, criteria = spec.get_question(), _get_option_criteria(spec, options)
    rules, option_by_key = [], {}
    for option in options:
        label, text = option.name if isinstance(option, Enum) else option, _format_option(option)
        rule = means(sentence.render_text(text) if sentence.has_inline_output else f"{sentence.render_text()} {text}")
        rule = rule.including(criteria[option]) if option in criteria else rule
        option_by_key[key := f"{spec.key}.{label}"] = option
        rules.append(OutputRule(OutputPath(key, spec.path, label), rule))

    def build_value(judgments: Judgments) -> list[Any]:
        return [option for key, option in option_by_key.items() if judgments.evaluations[key].verdict]

    return spec.build_output(rules, build_value)


def _compile_record(spec: _OutputSpec, record_type: Any, field_types: dict[str, Any]) -> CompiledOutput:
    spec.validate_criteria()
    if len(spec.path) > _MAX_RECORD_DEPTH:
        raise RuleError(f"{record_type.__name__} is recursive, or exceeds the limit of {_MAX_RECORD_DEPTH} levels.")
    fields = {
        name: _compile_type(_OutputSpec((*spec.path, name), None), field_type)
        for name, field_type in field_types.items()
    }
    is_dataclass = not hasattr(record_type, "model_validate")

    def build_value(judgments: Judgments) -> object:
        values = {name: field.build_value(judgments) for name, field in fields.items()}
        try:
            return record_type(**values) if is_dataclass else record_type.model_validate(values, by_name=True)
        except ValueError as error:
            raise ModelError(f"The model's answers are not a valid {record_type.__name__}: {error}") from error

    return CompiledOutput([rule for field in fields.values() for rule in field.rules], build_value)


def _get_options(declared_type: Any) -> list[Any]:
    """Return the members of an `Enum` or the values of a `Literal` of strings, or else `[]`."""
    declared_type = unwrap_type(declared_type)[0]
    if isinstance(declared_type, type) and issubclass(declared_type, Enum):
        return list(declared_type)
    options = get_args(declared_type) if get_origin(declared_type) is Literal else ()
    return list(options) if all(type(option) is str for option in options) else []


def _format_option(option: Any) -> str:
    if isinstance(option, Enum):
        option = option.value if isinstance(option.value, str) else option.name.lower()
    return replace_underscores(option)


def _get_option_criteria(spec: _OutputSpec, options: Sequence[Any]) -> dict[Any, str]:
    """Return descriptions by option, from `ChoiceCriteria` or else from the docstrings of enum members."""
    spec.validate_criteria(ChoiceCriteria)
    members = [option for option in options if isinstance(option, Enum)]
    option_by_alias = {member.name: member for member in members}
    option_by_alias |= {member.value: member for member in members if isinstance(member.value, str)}
    option_by_alias |= {option: option for option in options}
    declared_criteria = (spec.find_metadata(ChoiceCriteria) or ChoiceCriteria({})).options
    if unknown_aliases := [alias for alias in declared_criteria if alias not in option_by_alias]:
        raise RuleError(f'ChoiceCriteria describes {unknown_aliases[0]!r}, which is not an option of "{spec.key}".')
    docstrings = describe_enum_members(type(members[0])) if members else {}
    criteria = {member: docstrings[member.name] for member in members if member.name in docstrings}
    return criteria | {option_by_alias[alias]: text for alias, text in declared_criteria.items()}
