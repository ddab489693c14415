"""The record types that users store: evidence, ledger entries and captured decisions.

Class and field names are part of the formats, and class docstrings are copied to docs/schema/.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, NamedTuple

from frozendict import frozendict

from adjudge.core.errors import InputError
from adjudge.core.fingerprints import compute_fingerprint
from adjudge.core.identity import RowKey
from adjudge.core.policy import Policy, Truth
from adjudge.core.questions import Answer, Question, RuleSpec, Usage
from adjudge.core.serialization import (
    Frozen,
    FrozenMap,
    State,
    TaggedUnion,
    declare_added_field,
    get_type_adapter,
    parse_versioned_json,
)

FORMAT_VERSION = 2

# A field that is added later must have a default and must not be listed here, so that older files still load.
_REQUIRED_KEYS = ("requests", "rules", "judgments", "policy", "version")


@dataclass(frozen=True, slots=True)
class RequestRecord:
    """One request and its reply.

    If `cached` is true, the request used no tokens in this run, and `saved_tokens` is its original token count.
    `duration` is in seconds. `cost` is in US dollars, or null if the price is unknown.
    `escalated` is true for a request to the second model of a cascade.
    """

    decision_id: str
    provider: str
    model: str | None
    state: State
    questions: FrozenMap[Question]
    answers: FrozenMap[Answer]
    usage: Usage
    cost: float | None
    cached: bool = False
    saved_tokens: int = 0
    duration: float = 0.0
    request_id: str | None = None
    escalated: bool = False


@dataclass(frozen=True, slots=True)
class CodeRecord:
    """The result of the predicate at index `position` in the rule whose key is `rule`."""

    decision_id: str
    rule: str
    label: str
    position: int
    truth: bool
    kind: Literal["code"] = "code"


@dataclass(frozen=True, slots=True)
class _AnswerRecord:
    decision_id: str
    rule: str
    label: str
    question_id: str
    instructions: str


@dataclass(frozen=True, slots=True)
class NoulRecord(_AnswerRecord):
    """A yes/no answer and its `truth` under the policy. `probability` is P(yes)."""

    probability: float
    truth: Truth
    kind: Literal["noul"] = "noul"


@dataclass(frozen=True, slots=True)
class ChoiceRecord(_AnswerRecord):
    """A choice. `accepted` is whether its confidence met the policy's threshold."""

    choice: str
    confidence: float
    probabilities: FrozenMap[float]
    accepted: bool
    kind: Literal["choice"] = "choice"


@dataclass(frozen=True, slots=True)
class ScoreRecord(_AnswerRecord):
    """A score. `accepted` is whether its confidence met the threshold. `probabilities` is indexed by level."""

    score: float
    confidence: float
    probabilities: tuple[float, ...]
    accepted: bool
    kind: Literal["score"] = "score"


JudgmentRecord = Annotated[CodeRecord | NoulRecord | ChoiceRecord | ScoreRecord, TaggedUnion("kind")]


@dataclass(frozen=True, slots=True)
class Evidence:
    """The data needed to explain, verify and replay one or more decisions without a model.

    Attributes:
        requests: Each request with its state, questions, answers, usage and cost.
        rules: The spec of each rule, by key.
        judgments: A record for each predicate that ran and each answer that was evaluated.
        policy: The policy under which the answers were evaluated.
        escalates_to: The name of a cascade's second model, if there is one.
        version: The lowest format version that can store the content. It is computed from `policy` and the answers.
    """

    requests: tuple[RequestRecord, ...] = ()
    rules: FrozenMap[RuleSpec] = field(default_factory=frozendict)
    judgments: tuple[JudgmentRecord, ...] = ()
    policy: Policy = field(default_factory=Policy)
    escalates_to: str | None = None
    version: Literal[1, 2] = 1

    def __post_init__(self) -> None:
        # The lowest sufficient version is stored, so that older releases can read as much as possible.
        version = self.policy.format_version
        for request in self.requests:
            for answer in request.answers.values():
                if answer.format_version > version:
                    version = answer.format_version
        if self.version != version:
            object.__setattr__(self, "version", version)

    @property
    def cost(self) -> float | None:
        """The total cost of the requests in this run, in US dollars, or `None` if a price is unknown."""
        return sum_costs(request.cost for request in self.requests)

    def to_json(self, *, indent: int | None = None) -> str:
        """Serialize the evidence.

        Args:
            indent: The number of spaces per nesting level, or `None` for one line.

        Returns:
            JSON that `from_json` reads.
        """
        return get_type_adapter(Evidence).dump_json(self, indent=indent).decode()

    @staticmethod
    def from_json(text: str | bytes) -> Evidence:
        """Parse evidence that `to_json` wrote.

        Args:
            text: The JSON text.

        Returns:
            The evidence.

        Raises:
            InputError: `text` is not valid evidence, or has a newer format version.
        """
        return parse_versioned_json(
            Evidence, text, format_name="evidence", required_keys=_REQUIRED_KEYS, max_version=FORMAT_VERSION
        )

    @staticmethod
    def json_schema() -> dict[str, Any]:
        """Describe the format that `to_json` writes.

        Returns:
            A JSON Schema, draft 2020-12.
        """
        return _build_json_schema(Evidence) | {"required": list(_REQUIRED_KEYS)}


VerdictStatus = Literal["decided", "uncertain", "failed"]


@dataclass(frozen=True, slots=True)
class Verdict:
    """The result of one rule. `value` is a boolean, an option's id or a level's text, and null unless decided."""

    status: VerdictStatus
    value: bool | str | None = None

    def __str__(self) -> str:
        if isinstance(self.value, bool):
            return "true" if self.value else "false"
        if self.value in ("uncertain", "failed"):  # Quoted, to distinguish an option's id from a status.
            return f'"{self.value}"'
        return self.status if self.value is None else self.value


@dataclass(frozen=True, slots=True)
class Recorded:
    """One decision in the ledger.

    Attributes:
        decision_id: The decision's unique id.
        time: When the decision was made, as an ISO 8601 timestamp in UTC.
        run: The id of the run that made the decision.
        verdicts: The verdict of each rule, by key.
        evidence: The requests, rules and policy that produced the verdicts.
        subject: The subject's id, if it has one.
        owner: The id of the person whom the subject is about, if it has one.
        tags: The tags of the run, by name.
        error: The error message, if the decision failed.
        unanswered: For a failed decision, the state that was to be sent to the model.
        cache: The path of the cache file that may contain the answers, so that an erasure can delete them.
        version: The format version.
        row: Keyed digests that identify the input row. Format version 1 has none.
    """

    decision_id: str
    time: str
    run: str
    verdicts: FrozenMap[Verdict]
    evidence: Evidence
    subject: str | None = None
    owner: str | None = None
    tags: FrozenMap[str] = field(default_factory=frozendict)
    error: str | None = None
    unanswered: State = None
    cache: str | None = None
    version: Literal[1, 2] = 2
    row: RowKey | None = declare_added_field()

    @property
    def state(self) -> State:
        """The model's input, or `None` if predicates alone decided every rule."""
        return self.evidence.requests[0].state if self.evidence.requests else self.unanswered

    @property
    def input_tokens(self) -> int:
        """The total number of input tokens of the requests."""
        return sum([request.usage.input_tokens for request in self.evidence.requests])

    def to_json(self) -> str:
        """Serialize the decision.

        Returns:
            One line of JSON, as `export` writes it.
        """
        return get_type_adapter(Recorded).dump_json(self).decode()

    @staticmethod
    def json_schema() -> dict[str, Any]:
        """Describe the format of each line that `export` writes.

        Returns:
            A JSON Schema, draft 2020-12.
        """
        return _build_json_schema(Recorded)


@dataclass(frozen=True, slots=True)
class Review:
    """A reviewer's label for one rule of a decision. `is_audit` is true if the decision was sampled at random."""

    decision_id: str
    time: str
    rule: str
    label: bool | str
    is_audit: bool = False


@dataclass(frozen=True, slots=True)
class Erasure:
    """The sequence numbers of the records whose content was erased, and the caches that had their answers."""

    records: tuple[int, ...]
    decisions: int
    caches: tuple[str, ...]


class DecisionSource(NamedTuple):
    """The source location at which a template block starts. An unknown part is `None`.

    Attributes:
        path: The file's path.
        line: The 1-based line number.
        column: The 1-based column number.
    """

    path: str | None = None
    line: int | None = None
    column: int | None = None


@dataclass(frozen=True, slots=True)
class DecisionInfo:
    """One output of one call: its answers and fingerprints of its inputs, without the subject's text.

    A fingerprint is `None` if its value is cyclic or has an opaque part.

    Attributes:
        call_id: The id that all the outputs of one call share.
        field_path: A tuple that contains the output's name.
        provider: The provider of the model that answered.
        model: The version of the model that answered, if known.
        source: The source location of the template block.
        prompt_fingerprint: The fingerprint of the block's text and its input values.
        inputs: The fingerprint of each template input, by name.
        state_fingerprint: The fingerprint of the model's input.
        criteria_fingerprint: The fingerprint of the questions and their criteria.
        config_fingerprint: The fingerprint of the model's name and the policy.
        request_fingerprint: A combination of the state, criteria and config fingerprints.
        has_computed_inputs: Whether the block has a substitution that is not a variable name.
        answers: The model's answers for this output.
        probability: P(yes), for a yes/no output.
        threshold: The threshold that decided a yes/no output, if one did.
        comparator: The operator with which `probability` was compared to `threshold`.
        confidence: The confidence, for a choice or a score.
        distribution: The probability of each option or level.
        rubric: The description of each level, for a score.
    """

    call_id: str
    field_path: tuple[str, ...]
    provider: str
    model: str | None
    source: DecisionSource
    prompt_fingerprint: str
    inputs: FrozenMap[str | None]
    state_fingerprint: str | None
    criteria_fingerprint: str | None
    config_fingerprint: str | None
    request_fingerprint: str | None
    has_computed_inputs: bool = field(repr=False)
    answers: tuple[FrozenMap[Any], ...]
    probability: float | None = None
    threshold: float | None = None
    comparator: Literal[">", ">=", "<="] | None = None
    confidence: float | None = None
    distribution: Frozen[Mapping[Any, float]] | None = None
    rubric: Frozen[Mapping[int, str]] | None = None

    def matches_inputs(self, /, **inputs: object) -> bool:
        """Compare values with the inputs that were judged. External state that they refer to is not compared.

        Args:
            **inputs: A value for each name in `self.inputs`.

        Returns:
            Whether every value has the recorded fingerprint.

        Raises:
            InputError: The names differ, a value has no fingerprint, or the block has a computed substitution.
        """
        if self.has_computed_inputs:
            raise InputError("This block has a computed substitution, so its inputs cannot be compared.")
        if inputs.keys() != self.inputs.keys():
            raise InputError(
                f"matches_inputs() requires exactly these names: {', '.join(self.inputs)}; "
                f"got {', '.join(inputs) or 'none'}."
            )
        fingerprints = {name: compute_fingerprint(value) for name, value in inputs.items()}
        for name, fingerprint in fingerprints.items():
            if fingerprint is None or self.inputs[name] is None:
                raise InputError(f'The value of "{name}" has no fingerprint, so it cannot be compared.')
        return fingerprints == self.inputs


def sum_costs(costs: Iterable[float | None]) -> float | None:
    """Return the total of `costs`, or `None` if any cost is unknown."""
    values: list[Any] = list(costs)
    return None if None in values else sum(values, 0.0)


def get_current_timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


def to_timestamp(instant: datetime) -> str:
    """Format `instant` in UTC so that text order is time order. A naive datetime is interpreted as UTC."""
    utc_instant = instant.replace(tzinfo=UTC) if instant.tzinfo is None else instant.astimezone(UTC)
    return utc_instant.isoformat(timespec="microseconds")


def _build_json_schema(record_type: type) -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **get_type_adapter(record_type).json_schema()}
