"""The three question types, their answers, and the specs that represent a rule as data.

Questions and answers have the fields of the System One wire format, where a yes/no question is a "noul".
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from frozendict import frozendict

from adjudge.core.serialization import FrozenMap, TaggedUnion, declare_added_field

MAX_OPTIONS = 255
MAX_LEVELS = 10
NONE_OPTION = "none"
"""The id of the option that `or_none` adds to a choice."""


class _Question:
    def to_wire(self) -> dict[str, Any]:
        """Return this question as the JSON object of a System One request."""
        values = {name: getattr(self, name) for name in ("type", "instructions", "criteria")}
        return {name: value for name, value in values.items() if value is not None}

    @cached_property
    def key(self) -> str:
        """Canonical text, equal only for questions with the same content and the same order of criteria."""
        return json.dumps(self.to_wire(), ensure_ascii=False)


@dataclass(frozen=True)
class NoulQuestion(_Question):
    """A yes/no question. `criteria` may describe the cases that count as "true", as "false", or both."""

    instructions: str
    criteria: FrozenMap[str] | None = None
    type: Literal["noul"] = "noul"


@dataclass(frozen=True)
class ChoiceQuestion(_Question):
    """A multiple-choice question. `criteria` maps each option's id to its description, or to null."""

    instructions: str
    criteria: FrozenMap[str | None]
    type: Literal["choice"] = "choice"


@dataclass(frozen=True)
class ScoreQuestion(_Question):
    """A question on an ordinal scale. `criteria` has the levels, lowest first."""

    instructions: str
    criteria: tuple[str, ...]
    type: Literal["score"] = "score"


Question = Annotated[NoulQuestion | ChoiceQuestion | ScoreQuestion, TaggedUnion("type")]


@dataclass(frozen=True, slots=True)
class Passage:
    """The chunk of a long text that determined an answer: chunk `number` (1-based) of `total`."""

    text: str
    number: int
    total: int


@dataclass(frozen=True, slots=True)
class SupportingSentence:
    """The sentence of a state that most supports an answer.

    Attributes:
        text: The sentence, which equals `string[start:end]`.
        start: The offset of its first character in the string that contains it, in code points.
        end: The offset after its last character.
        path: The keys and indexes that select that string in a structured state. It is empty for a string state.
    """

    text: str
    start: int
    end: int
    path: tuple[str | int, ...] = ()


@dataclass(frozen=True, slots=True)
class Guard:
    """A check that changed a model's input or lowered the confidence of its answer.

    Attributes:
        name: The identifier of the check, such as "quantity".
        reason: What it detected and what the user can do. It quotes no part of the state.
    """

    name: str
    reason: str


@dataclass(frozen=True, slots=True, kw_only=True)
class _AnswerDetails:
    supporting_sentence: SupportingSentence | None = declare_added_field()
    guard: Guard | None = declare_added_field()
    answered_by: str | None = declare_added_field()

    @property
    def format_version(self) -> Literal[1, 2]:
        """The lowest format version of evidence, a cache or a recording that can store this answer."""
        return 1 if self.supporting_sentence is None and self.guard is None and self.answered_by is None else 2


@dataclass(frozen=True, slots=True)
class NoulAnswer(_AnswerDetails):
    """A model's answer to a yes/no question.

    Attributes:
        probability: P(yes), from 0 to 1.
        passage: The chunk of a long text that determined the answer, if the model reports one.
        supporting_sentence: The sentence that most supports the answer, if the model reports one. Keyword-only.
        guard: The check that changed the model's input or lowered its confidence, if any. Keyword-only.
        answered_by: The stage that produced the answer, for a model that has several. Keyword-only.
        type: Always "noul".
    """

    probability: float
    passage: Passage | None = None
    type: Literal["noul"] = "noul"


@dataclass(frozen=True, slots=True)
class ChoiceAnswer(_AnswerDetails):
    """A model's answer to a multiple-choice question.

    Attributes:
        choice: The id of the most probable option.
        probabilities: The probability of each option, by id.
        confidence: 0 for a uniform distribution, and 1 if one option has all the probability.
        passage: The chunk of a long text that determined the answer, if the model reports one.
        supporting_sentence: The sentence that most supports the answer, if the model reports one. Keyword-only.
        guard: The check that changed the model's input or lowered its confidence, if any. Keyword-only.
        answered_by: The stage that produced the answer, for a model that has several. Keyword-only.
        type: Always "choice".
    """

    choice: str
    probabilities: FrozenMap[float]
    confidence: float
    passage: Passage | None = None
    type: Literal["choice"] = "choice"

    def __post_init__(self) -> None:
        # Copied, so that a model that mutates its dict later cannot change the evidence.
        if isinstance(self.probabilities, Mapping):
            object.__setattr__(self, "probabilities", frozendict(self.probabilities))

    @classmethod
    def from_probabilities(cls, probabilities: Mapping[str, float], passage: Passage | None = None) -> Self:
        """Build an answer from a probability distribution.

        Args:
            probabilities: The probability of each option, by id.
            passage: The chunk of text that determined the answer.

        Returns:
            An answer with `choice` and `confidence` computed from `probabilities`.
        """
        top_option = max(probabilities, key=probabilities.__getitem__)
        confidence = compute_choice_confidence(list(probabilities.values()))
        return cls(top_option, probabilities, confidence, passage)


@dataclass(frozen=True, slots=True)
class ScoreAnswer(_AnswerDetails):
    """A model's answer to a question on a scale.

    Attributes:
        score: The expected value of the 0-based level.
        probabilities: The probability of each level, lowest first.
        confidence: From 0 to 1, how concentrated the distribution is around the most probable level.
        passage: The chunk of a long text that determined the answer, if the model reports one.
        supporting_sentence: The sentence that most supports the answer, if the model reports one. Keyword-only.
        guard: The check that changed the model's input or lowered its confidence, if any. Keyword-only.
        answered_by: The stage that produced the answer, for a model that has several. Keyword-only.
        type: Always "score".
    """

    score: float
    probabilities: tuple[float, ...]
    confidence: float
    passage: Passage | None = None
    type: Literal["score"] = "score"

    def __post_init__(self) -> None:
        if isinstance(self.probabilities, Sequence):
            object.__setattr__(self, "probabilities", tuple(self.probabilities))

    @classmethod
    def from_probabilities(cls, probabilities: Sequence[float], passage: Passage | None = None) -> Self:
        """Build an answer from a probability distribution.

        Args:
            probabilities: The probability of each level, lowest first.
            passage: The chunk of text that determined the answer.

        Returns:
            An answer with `score` and `confidence` computed from `probabilities`.
        """
        score = sum(level * probability for level, probability in enumerate(probabilities))
        return cls(score, tuple(probabilities), compute_score_confidence(probabilities), passage)


Answer = Annotated[NoulAnswer | ChoiceAnswer | ScoreAnswer, TaggedUnion("type")]


@dataclass(frozen=True, slots=True)
class Usage:
    """The token counts of one request, as the provider reported them.

    Attributes:
        input_tokens: The number of tokens in the request.
        output_tokens: The number of tokens in the reply.
    """

    input_tokens: int = 0
    output_tokens: int = 0


def find_most_probable_level(probabilities: Sequence[float]) -> int:
    return max(range(len(probabilities)), key=probabilities.__getitem__)


def compute_choice_confidence(probabilities: Sequence[float]) -> float:
    """Compute System One's confidence: the top probability, rescaled so that a uniform distribution maps to 0."""
    if len(probabilities) == 1:
        return 1.0
    uniform_probability = 1 / len(probabilities)
    return _clamp_confidence((max(probabilities) - uniform_probability) / (1 - uniform_probability))


def compute_score_confidence(probabilities: Sequence[float]) -> float:
    """Compute System One's confidence: 1 minus the mean deviation from the mode, relative to a uniform distribution."""
    level_count = len(probabilities)
    if level_count == 1:
        return 1.0
    top_level = find_most_probable_level(probabilities)
    deviation = sum(probability * abs(level - top_level) for level, probability in enumerate(probabilities))
    uniform_deviation = sum(abs(level - (level_count - 1) / 2) for level in range(level_count)) / level_count
    return _clamp_confidence(1 - deviation / uniform_deviation)


def _clamp_confidence(confidence: float) -> float:
    # Rounded, so that floating-point error cannot put a confidence of exactly 0.5 below a threshold of 0.5.
    return min(1.0, max(0.0, round(confidence, 12)))


@dataclass(frozen=True, slots=True)
class QuestionSpec:
    """A rule that is one question to a model: a sentence, a choice or a scale."""

    question: Question
    name: str | None = None
    kind: Literal["question"] = "question"


@dataclass(frozen=True, slots=True)
class CodeSpec:
    """A predicate. Lambdas share a name, so it is identified by `position`, its index among the rule's predicates."""

    position: int
    name: str
    kind: Literal["code"] = "code"


@dataclass(frozen=True, slots=True)
class CompoundSpec:
    """The conjunction ("all") or disjunction ("any") of `parts`, or the negation ("not") of its one part."""

    kind: Literal["all", "any", "not"]
    parts: tuple[RuleSpec, ...]
    name: str | None = None


RuleSpec = Annotated[QuestionSpec | CodeSpec | CompoundSpec, TaggedUnion("kind")]


def iter_leaves(spec: RuleSpec) -> Iterator[QuestionSpec | CodeSpec]:
    """Yield a rule's questions and predicates, left to right."""
    if isinstance(spec, CompoundSpec):
        for part in spec.parts:
            yield from iter_leaves(part)
    else:
        yield spec


def get_rule_label(spec: RuleSpec) -> str:
    """Return a rule's name or, if it has none, its instructions or description."""
    if spec.name is not None:
        return spec.name
    return spec.question.instructions if isinstance(spec, QuestionSpec) else describe_spec(spec)


def describe_spec(spec: RuleSpec) -> str:
    """Return a one-line English description of a rule."""
    if isinstance(spec, CodeSpec):
        return spec.name
    if isinstance(spec, QuestionSpec):
        return _describe_question(spec.question)
    parts = [_describe_part(part) for part in spec.parts]
    return f"not {parts[0]}" if spec.kind == "not" else {"all": " and ", "any": " or "}[spec.kind].join(parts)


def _describe_part(spec: RuleSpec) -> str:
    if spec.name is not None:
        return spec.name
    return f"({describe_spec(spec)})" if spec.kind in ("all", "any") else describe_spec(spec)


def _describe_question(question: Question) -> str:
    if isinstance(question, NoulQuestion):
        keywords = {"true": "including", "false": "excluding"}
        criteria = (question.criteria or {}).items()
        suffix = "".join(f' {keywords[key]} "{" ".join(text.splitlines())}"' for key, text in criteria)
    else:
        separator = " / " if isinstance(question, ChoiceQuestion) else " < "
        suffix = f" ({separator.join(question.criteria)})"
    return f'"{question.instructions}"{suffix}'
