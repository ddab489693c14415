"""The three kinds of rule (conditions, scales and selections) and the functions that build them."""

import ast
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from functools import lru_cache
from itertools import pairwise
from typing import Any, Literal, NoReturn, Self, cast, overload

from frozendict import frozendict

from adjudge.core.errors import InputError, RuleError
from adjudge.core.questions import (
    MAX_LEVELS,
    MAX_OPTIONS,
    NONE_OPTION,
    ChoiceQuestion,
    CodeSpec,
    CompoundSpec,
    NoulQuestion,
    QuestionSpec,
    RuleSpec,
    ScoreAnswer,
    ScoreQuestion,
    describe_spec,
    get_rule_label,
    iter_leaves,
)
from adjudge.core.state import format_state, freeze_value, is_blank
from adjudge.rules.evaluation import EvaluationNode

MAX_SENTENCES = 256
MAX_RULE_DEPTH = 64

type ConditionLike = Condition | str | Callable[[Any], object]


@dataclass(frozen=True, eq=False, repr=False)
class Rule[T]:
    """The base class of conditions, scales and selections. `T` is the type of the decided value.

    Attributes:
        spec: The rule as data, which is what evidence stores.
        predicates: The functions that `spec` refers to by index.
    """

    spec: RuleSpec
    predicates: tuple[Callable[[Any], object], ...] = ()

    @property
    def label(self) -> str:
        """The rule's name or, if it has none, its text."""
        return get_rule_label(self.spec)

    def named(self, name: str) -> Self:
        """Name the rule.

        Args:
            name: The label of the rule in evidence, traces and policies.

        Returns:
            A copy of this rule that has the name.

        Raises:
            RuleError: `name` is blank or not a string.
        """
        return replace(self, spec=replace(self.spec, name=validate_text(name, "name")))

    def describe(self) -> str:
        """Describe the rule in English.

        Returns:
            One line, in which each named part appears by its name.
        """
        return describe_spec(self.spec)

    def extract_value(self, evaluation: EvaluationNode) -> T:
        """Convert a decided evaluation of this rule to the `value` of its judgment.

        Args:
            evaluation: The root node of the evaluation.

        Returns:
            A `bool` for a condition, a `Measurement` for a scale, or the chosen option for a selection.
        """
        return cast(T, evaluation.verdict)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "A rule has no truth value. Combine rules with `&`, `|` and `~`, not `and`, `or` "
            "and `not`, then call given(subject).when(rule).run()."
        )

    def __repr__(self) -> str:
        name_prefix = "" if self.spec.name in (None, self.describe()) else f"{self.spec.name}: "
        return f"<{type(self).__name__} {name_prefix}{self.describe()}>"


class Condition(Rule[bool]):
    """A rule that is true, false or uncertain. Combine conditions with `&`, `|` and `~`.

    Attributes:
        spec: The rule as data, which is what evidence stores.
        predicates: The functions that `spec` refers to by index.
    """

    def unless(self, exception: ConditionLike) -> Condition:
        """Add an exception to the condition.

        Args:
            exception: A condition, a sentence, or a function of the subject.

        Returns:
            The condition `self & ~exception`.
        """
        return self & ~as_condition(exception)

    def __and__(self, other: ConditionLike) -> Condition:
        return all_of(self, other)

    def __rand__(self, other: ConditionLike) -> Condition:
        return all_of(other, self)

    def __or__(self, other: ConditionLike) -> Condition:
        return any_of(self, other)

    def __ror__(self, other: ConditionLike) -> Condition:
        return any_of(other, self)

    def __invert__(self) -> Condition:
        return _validate_limits(Condition(CompoundSpec("not", (self.spec,)), self.predicates))


class Sentence(Condition):
    """A condition that a model judges."""

    def including(self, *cases: str) -> Self:
        """Describe cases in which the sentence is true.

        Args:
            *cases: One or more sentences, which are sent to the model with the question.

        Returns:
            A copy of this rule with the cases appended.

        Raises:
            RuleError: `cases` is empty, or a case is blank or not a string.
        """
        return self._add_criteria("true", cases)

    def excluding(self, *cases: str) -> Self:
        """Describe cases in which the sentence is false.

        Args:
            *cases: One or more sentences, which are sent to the model with the question.

        Returns:
            A copy of this rule with the cases appended.

        Raises:
            RuleError: `cases` is empty, or a case is blank or not a string.
        """
        return self._add_criteria("false", cases)

    def _add_criteria(self, key: str, cases: tuple[str, ...]) -> Self:
        if not cases:
            raise RuleError("including() and excluding() need at least one sentence; got none.")
        spec = cast(QuestionSpec, self.spec)
        criteria = dict(cast(NoulQuestion, spec.question).criteria or {})
        text = "\n".join(validate_text(case, "A criterion") for case in cases)
        criteria[key] = f"{criteria[key]}\n{text}" if key in criteria else text
        # "true" precedes "false" in any call order, because the key order is part of the question's cache key.
        question = NoulQuestion(spec.question.instructions, frozendict(sorted(criteria.items(), reverse=True)))
        return replace(self, spec=replace(spec, question=question))


def means(sentence: str) -> Sentence:
    """Build a condition that a model judges.

    Args:
        sentence: A statement about the subject, or a yes/no question.

    Returns:
        A `Condition` that also has the methods `including` and `excluding`.

    Raises:
        RuleError: `sentence` is blank or not a string.
    """
    return Sentence(QuestionSpec(NoulQuestion(validate_text(sentence, "sentence"))))


def predicate(function: Callable[[Any], object], *, name: str | None = None) -> Condition:
    """Build a condition from a function. Predicates run before any request is sent.

    Args:
        function: A synchronous function. It receives the subject, not its `seen_as` projection.
        name: The label in evidence and traces. The default is the function's name.

    Returns:
        A condition that is true if the function returns a truthy value.

    Raises:
        RuleError: `function` is async or not callable, or `name` is blank.
    """  # noqa: DOC501
    if not callable(function):
        raise RuleError(f"A predicate must be a function; got {type(function).__name__}.")
    label = getattr(function, "__name__", type(function).__name__) if name is None else name
    if is_async(function):
        raise build_async_predicate_error(label)
    return Condition(CodeSpec(0, validate_text(label, "name")), (function,))


def all_of(*conditions: ConditionLike) -> Condition:
    """Combine conditions with "and".

    Args:
        *conditions: Conditions, sentences or functions of the subject.

    Returns:
        A condition that is true if every part is true, false if any part is false, and otherwise uncertain.

    Raises:
        RuleError: `conditions` is empty or invalid, or the result exceeds 256 sentences or 64 nesting levels.
    """
    return _combine_conditions("all", conditions)


def any_of(*conditions: ConditionLike) -> Condition:
    """Combine conditions with "or".

    Args:
        *conditions: Conditions, sentences or functions of the subject.

    Returns:
        A condition that is true if any part is true, false if every part is false, and otherwise uncertain.

    Raises:
        RuleError: `conditions` is empty or invalid, or the result exceeds 256 sentences or 64 nesting levels.
    """
    return _combine_conditions("any", conditions)


def as_condition(condition: object) -> Condition:
    if isinstance(condition, Condition):
        return condition
    if isinstance(condition, str):
        return means(condition)
    if callable(condition):
        return predicate(condition)
    hint = " Use measure() for a scale and choose() for a selection." if isinstance(condition, Rule) else ""
    raise RuleError(f"A condition must be a Condition, a string or a function; got {type(condition).__name__}.{hint}")


def as_rule(rule: Rule[Any] | ConditionLike) -> Rule[Any]:
    return rule if isinstance(rule, Rule) else as_condition(rule)


def validate_text(text: object, description: str) -> str:
    """Return `text` as an exact `str`. Raise `RuleError`, starting with `description`, if it is invalid or blank."""
    if not isinstance(text, str):
        raise RuleError(f"{description} must be text; got {type(text).__name__}.")
    if not text.strip():
        raise RuleError(f"{description} must not be blank; got {text!r}.")
    try:
        return text.encode().decode()
    except UnicodeError:
        hint = "Check the encoding of its source."
        raise RuleError(f"{description} is not valid Unicode text; got {text!r}. {hint}") from None


def is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def build_async_predicate_error(name: str) -> RuleError:
    return RuleError(
        f"The predicate {name} is async, and a coroutine is always truthy. "
        "Await its inputs first, and pass a synchronous function."
    )


def _combine_conditions(kind: Literal["all", "any"], conditions: tuple[ConditionLike, ...]) -> Condition:
    if not conditions:
        raise RuleError(f"{kind}_of() needs at least one condition; got none.")
    parts: list[RuleSpec] = []
    predicates: list[Callable[[Any], object]] = []
    for condition in map(as_condition, conditions):
        spec = _offset_positions(condition.spec, len(predicates)) if predicates else condition.spec
        # An unnamed operand of the same kind is flattened, so that `a & b & c` has one level.
        parts += spec.parts if isinstance(spec, CompoundSpec) and spec.kind == kind and spec.name is None else [spec]
        predicates += condition.predicates
    return _validate_limits(Condition(CompoundSpec(kind, tuple(parts)), tuple(predicates)))


def _offset_positions(spec: RuleSpec, offset: int) -> RuleSpec:
    if isinstance(spec, CompoundSpec):
        return replace(spec, parts=tuple(_offset_positions(part, offset) for part in spec.parts))
    return replace(spec, position=spec.position + offset) if isinstance(spec, CodeSpec) else spec


def _compute_depth(spec: RuleSpec) -> int:
    return 1 + max(map(_compute_depth, spec.parts)) if isinstance(spec, CompoundSpec) else 0


def _validate_limits(condition: Condition) -> Condition:
    sentence_count = sum(isinstance(leaf, QuestionSpec) for leaf in iter_leaves(condition.spec))
    if sentence_count > MAX_SENTENCES:
        raise RuleError(f"This rule has {sentence_count} sentences, and the limit is {MAX_SENTENCES}. Split it.")
    if (depth := _compute_depth(condition.spec)) > MAX_RULE_DEPTH:
        raise RuleError(f"This rule has a nesting depth of {depth}; the limit is {MAX_RULE_DEPTH} levels. Split it.")
    return condition


@dataclass(frozen=True, slots=True)
class Measurement:
    """The decided value of a scale.

    Attributes:
        score: The expected value of the 0-based level.
        normalized: `score` rescaled to the range 0 to 1.
        level: The 0-based index of the most probable level.
        level_description: The text of that level.
        confidence: From 0 to 1, how concentrated the distribution is around that level.
        probabilities: The probability of each level, lowest first.
    """

    score: float
    normalized: float
    level: int
    level_description: str
    confidence: float
    probabilities: tuple[float, ...]


class Scale(Rule[Measurement]):
    """A rule that scores a subject on ordered levels. `scale` builds one.

    Attributes:
        spec: The rule as data, which is what evidence stores.
        predicates: Always empty.
    """

    @property
    def levels(self) -> tuple[str, ...]:
        """The text of each level, lowest first."""
        return cast(ScoreQuestion, cast(QuestionSpec, self.spec).question).criteria

    def extract_value(self, evaluation: EvaluationNode) -> Measurement:
        answer, level = cast(ScoreAnswer, evaluation.answer), cast(int, evaluation.verdict)
        # Clamped, because a server's rounding can put `score` slightly outside the range of levels.
        normalized = min(1.0, max(0.0, answer.score / (len(self.levels) - 1)))
        confidence = cast(float, evaluation.confidence)
        return Measurement(answer.score, normalized, level, self.levels[level], confidence, answer.probabilities)


def scale(question: str, levels: Sequence[str]) -> Scale:
    """Build a rule that scores a subject on ordered levels.

    Args:
        question: The question that the levels answer.
        levels: The descriptions of 2 to 10 distinct levels, lowest first.

    Returns:
        A rule whose decided value is a `Measurement`.

    Raises:
        RuleError: A text is blank, or `levels` is not a sequence of 2 to 10 distinct strings.
    """
    if isinstance(levels, str) or not isinstance(levels, Sequence):
        raise RuleError(f"levels must be a list of strings, lowest first; got {type(levels).__name__}.")
    if not 2 <= len(levels) <= MAX_LEVELS:
        raise RuleError(f"A scale needs 2 to {MAX_LEVELS} levels; got {len(levels)}.")
    level_texts = tuple(validate_text(level, "A level") for level in levels)
    if len(set(level_texts)) < len(level_texts):
        raise RuleError(f"levels must be distinct, but two have the same text; got {list(level_texts)}.")
    return Scale(QuestionSpec(ScoreQuestion(validate_text(question, "question"), level_texts)))


@dataclass(frozen=True, eq=False, repr=False)
class Selection[T](Rule[T]):
    """A rule that chooses one of several options. `choose_from` builds one.

    Attributes:
        spec: The rule as data, which is what evidence stores.
        predicates: Always empty.
        options: The caller's objects, by option id.
    """

    options: Mapping[str, T] = frozendict()

    def extract_value(self, evaluation: EvaluationNode) -> T:
        return self.options[cast(str, evaluation.verdict)]


@overload
def choose_from[T](
    options: Iterable[T],
    *,
    by: str,
    seen_as: Callable[[T], object] | None = None,
    key: Callable[[T], object] | None = None,
    or_none: None = None,
) -> Selection[T]: ...
@overload
def choose_from[T](
    options: Iterable[T],
    *,
    by: str,
    seen_as: Callable[[T], object] | None = None,
    key: Callable[[T], object] | None = None,
    or_none: str,
) -> Selection[T | None]: ...
def choose_from(
    options: Iterable[Any],
    *,
    by: str,
    seen_as: Callable[[Any], object] | None = None,
    key: Callable[[Any], object] | None = None,
    or_none: str | None = None,
) -> Selection[Any]:
    """Build a rule that chooses one of the caller's objects.

    Args:
        options: Up to 255 options: a sequence of objects, an `Enum` class, or a mapping from option to description.
        by: The question that the options answer.
        seen_as: A function that returns an option's description for the model. The default is the mapping's value,
            an enum member's docstring, or the option itself.
        key: A function that returns an option's id. The default is an enum member's name, a string itself, or
            otherwise the option's index.
        or_none: The description of one additional option, whose value is `None`.

    Returns:
        A rule whose decided value is the chosen object.

    Raises:
        RuleError: `options` is empty, unordered or too long, two ids are equal, or an option cannot be described.
    """
    values = _validate_options(options, has_none_option=or_none is not None)
    options_by_id: dict[str, object] = {}
    descriptions: dict[str, str | None] = {}
    for index, value in enumerate(values):
        option_id = _get_option_id(value, index, key)
        if option_id in options_by_id or (option_id == NONE_OPTION and or_none is not None):
            raise RuleError(f'Two options have the id "{option_id}". Rename one, or use key=.')
        options_by_id[option_id] = value
        descriptions[option_id] = _describe_option(value, option_id, options, seen_as)
    if or_none is not None:
        options_by_id[NONE_OPTION], descriptions[NONE_OPTION] = None, validate_text(or_none, "or_none")
    question = ChoiceQuestion(validate_text(by, "by"), frozendict(descriptions))
    return Selection(QuestionSpec(question), options=frozendict(options_by_id))


def _validate_options[T](options: Iterable[T], *, has_none_option: bool) -> list[T]:
    if isinstance(options, str | bytes | set | frozenset) or not isinstance(options, Iterable):
        raise RuleError(f"options must be ordered: a list, an Enum class or a mapping; got {type(options).__name__}.")
    if not (values := list(options)):
        raise RuleError("options must contain at least one option; got none.")
    if (option_count := len(values) + has_none_option) > MAX_OPTIONS:
        raise RuleError(
            f"This choice has {option_count} options{', counting or_none,' if has_none_option else ''} and the limit "
            f"is {MAX_OPTIONS}. Choose a group first, then an option within it."
        )
    return values


def _get_option_id(value: object, index: int, key: Callable[[Any], object] | None) -> str:
    if key is not None:
        return validate_text(_as_text(key(value)), "An option's id")
    if isinstance(value, Enum):
        return value.name
    return validate_text(value, "An option") if isinstance(value, str) else str(index)


def _describe_option(
    value: object, option_id: str, options: Iterable[object], projection: Callable[[Any], object] | None
) -> str | None:
    if projection is not None:
        return _as_text(projection(value))
    if isinstance(options, Mapping) and (description := _as_text(options[value])) is not None:
        return description
    if isinstance(value, Enum):
        if docstring := describe_enum_members(type(value)).get(value.name):
            return validate_text(docstring, "An option's description")
        if not isinstance(value.value, str):
            return None
    text = _as_text(value)
    return None if text is None or text.casefold() == option_id.casefold() else text


def _as_text(value: object) -> str | None:
    try:
        state = freeze_value(value)
    except InputError as error:
        raise RuleError(f"An option of type {type(value).__name__} cannot be described. {error}") from None
    return None if is_blank(state) else validate_text(format_state(state), "An option's description")


def describe_enum_members(enum_type: type[Enum]) -> dict[str, str]:
    """Read the docstrings of an enum's members.

    A `__doc__` attribute set on a member takes precedence over the string literal that follows the member's
    assignment. Python discards such literals, so they are read from the source file or the IPython history,
    and are unavailable if the class has neither. An alias's docstring applies if its member has none.

    Args:
        enum_type: The enum class.

    Returns:
        The docstring of each member that has one, by member name.
    """
    source_docstrings = _read_attribute_docstrings(enum_type)
    descriptions: dict[str, str] = {}
    for name, member in enum_type.__members__.items():
        # `member.__doc__` would fall back to the class docstring, which describes no single member.
        for docstring in (vars(member).get("__doc__"), source_docstrings.get(name)):
            if isinstance(docstring, str) and docstring.strip():
                descriptions.setdefault(member.name, inspect.cleandoc(docstring).strip())
    return descriptions


@lru_cache(maxsize=256)
def _read_attribute_docstrings(enum_type: type[Enum]) -> Mapping[str, str]:
    docstrings: dict[str, str] = {}
    for statements in pairwise(_find_class_body(enum_type)):
        match statements:
            case (
                ast.Assign(targets=[ast.Name(id=name), *_]) | ast.AnnAssign(target=ast.Name(id=name)),
                ast.Expr(value=ast.Constant(value=str(docstring))),
            ):
                docstrings[name] = docstring
    return docstrings


def _find_class_body(enum_type: type[Enum]) -> list[ast.stmt]:
    """Return the statements of the class definition, or an empty list if its source is unavailable."""
    first_line_number = vars(enum_type).get("__firstlineno__")
    if first_line_number is None:  # The functional API has no class statement.
        return []
    for source in _iter_module_sources(enum_type.__module__):
        with suppress(SyntaxError):
            for node in ast.walk(ast.parse(source)):
                if (
                    isinstance(node, ast.ClassDef)
                    and node.name == enum_type.__name__
                    and (node.decorator_list[0] if node.decorator_list else node).lineno == first_line_number
                ):
                    return node.body
    return []


def _iter_module_sources(module_name: str) -> Iterator[str]:
    """Yield a module's source file, then its IPython cells from newest to oldest."""
    if (module := sys.modules.get(module_name)) is None:
        return
    with suppress(OSError, TypeError):
        yield inspect.getsource(module)
    if isinstance(cells := vars(module).get("In"), list):
        yield from (cell for cell in reversed(cells) if isinstance(cell, str))
