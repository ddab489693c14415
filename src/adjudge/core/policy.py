"""Three-valued logic, the thresholds that convert an answer to a judgment, and their certificates."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from hashlib import sha256
from numbers import Real
from typing import Any, ClassVar, Final, Literal, NoReturn, Self, TypedDict

from frozendict import frozendict

from adjudge.core.errors import RuleError
from adjudge.core.serialization import FrozenMap, declare_added_field, get_type_adapter, parse_versioned_json

FORMAT_VERSION: Final = 2


class Doubt(StrEnum):
    """The type of the third truth value, `UNCERTAIN`."""

    UNCERTAIN = "uncertain"

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "UNCERTAIN is neither true nor false. Write `truth is True`, `truth is False` or `truth is UNCERTAIN`."
        )

    def __repr__(self) -> str:
        return "UNCERTAIN"


UNCERTAIN: Final = Doubt.UNCERTAIN

Truth = bool | Literal[Doubt.UNCERTAIN]


def combine_truths(truths: Sequence[Truth], *, short_circuit_value: bool) -> Truth:
    """Apply Kleene's "and" if `short_circuit_value` is false, and Kleene's "or" if it is true."""
    if short_circuit_value in truths:
        return short_circuit_value
    return UNCERTAIN if UNCERTAIN in truths else not short_circuit_value


class Thresholds(TypedDict, total=False):
    """The thresholds of a policy, by keyword. An omitted or `None` threshold is unchanged."""

    yes_above: float | None
    no_below: float | None
    choice_confidence: float | None
    score_confidence: float | None


def validate_probability(name: str, value: object) -> float:
    """Return `value` as a float, or raise `RuleError` for the parameter `name` unless it is from 0 to 1."""
    if isinstance(value, bool) or not isinstance(value, Real) or value < 0 or not value <= 1:
        raise RuleError(f"{name} must be a number from 0 to 1; got {value!r}.")
    return float(value)


@dataclass(frozen=True, slots=True)
class NoulPolicy:
    """The thresholds of a yes/no answer: true from `yes_above` up, false up to `no_below`, and uncertain between.

    If the thresholds are equal, no answer is uncertain, and true requires a probability above them.
    """

    yes_above: float = 0.9
    no_below: float = 0.1

    def __post_init__(self) -> None:
        validate_probability("yes_above", self.yes_above)
        validate_probability("no_below", self.no_below)
        if self.no_below > self.yes_above:
            raise RuleError(
                f"no_below ({self.no_below}) is above yes_above ({self.yes_above}), so an answer between "
                "them would be both yes and no. Decrease no_below or increase yes_above."
            )

    def classify_probability(self, probability: float) -> Truth:
        if probability <= self.no_below:
            return False
        return True if probability >= self.yes_above else UNCERTAIN


@dataclass(frozen=True, slots=True)
class ConfidencePolicy:
    """The confidence below which a choice or a score is uncertain."""

    min_confidence: float = 0.8

    def __post_init__(self) -> None:
        validate_probability("min_confidence", self.min_confidence)


@dataclass(frozen=True, slots=True)
class Goal:
    """The bounds that a certificate guarantees with probability `confidence`.

    `max_error` bounds the error rate of decided rows. `min_precision` and `min_recall` apply to the answer "yes".
    """

    max_error: float | None = None
    min_precision: float | None = None
    min_recall: float | None = None
    confidence: float = 0.95

    def __str__(self) -> str:
        bounds = {
            "at most {} of decided rows are wrong": self.max_error,
            "precision is at least {}": self.min_precision,
            "recall is at least {}": self.min_recall,
        }
        clauses = [template.format(f"{bound * 100:g}%") for template, bound in bounds.items() if bound is not None]
        return f"with {self.confidence * 100:g}% confidence, {' and '.join(clauses)}"


@dataclass(frozen=True, slots=True)
class Guarantee:
    """The stored form of a certificate: its goal, and the conditions under which it is valid.

    `id` is a digest of the other fields and of the thresholds, so that an edit to either is detected.
    `labels` is the sample size, and `rule` the fingerprint of the rule's spec. `fields` has each distinct list
    of state keys in the sample, and `columns` the input columns of its table. `models` has every model version
    that answered. `code` has the fingerprints of `seen_as` and of each predicate. It is empty if the rule ran
    no user code, and absent from certificates of format version 1, which are not bound to code.
    """

    id: str
    goal: Goal
    labels: int
    rule: str
    fields: tuple[tuple[str, ...], ...]
    models: tuple[str, ...]
    escalates_to: str | None = None
    columns: tuple[str, ...] | None = None
    code: FrozenMap[str] | None = declare_added_field()


@dataclass(frozen=True)
class RulePolicy:
    """The thresholds of one named rule. A null threshold is inherited from the enclosing policy."""

    yes_above: float | None = None
    no_below: float | None = None
    choice_confidence: float | None = None
    score_confidence: float | None = None
    certificate: Guarantee | None = None

    def __post_init__(self) -> None:
        if self.certificate is not None and self.certificate.id != self._compute_certificate_id(self.certificate):
            raise RuleError("This certificate, or one of its thresholds, was edited. Certify the rule again.")

    @property
    def thresholds(self) -> dict[str, float]:
        values = {name: getattr(self, name) for name in Thresholds.__annotations__}
        return {name: float(value) for name, value in values.items() if value is not None}

    def claim_warning(self) -> bool:
        """Set the flag that a warning was emitted, and return whether it was unset. Policy copies share the flag."""
        is_first_call = "_has_warned" not in vars(self)
        vars(self)["_has_warned"] = True
        return is_first_call

    def attach_certificate(self, guarantee: Guarantee) -> RulePolicy:
        """Return a copy that has `guarantee`, with its id computed for these thresholds."""
        return replace(self, certificate=replace(guarantee, id=self._compute_certificate_id(guarantee)))

    def _compute_certificate_id(self, guarantee: Guarantee) -> str:
        values = list(astuple(replace(guarantee, code=None))[1:-1])  # Every field except `id` and `code`.
        # The id of a certificate without user code is the same in every format version.
        if guarantee.code:
            values.append(sorted(guarantee.code.items()))
        return sha256(json.dumps([self.thresholds, values]).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Policy:
    """The thresholds that convert an answer to a judgment. Build one with `Policy.of`.

    Attributes:
        noul: The thresholds of yes/no answers: `yes_above` (default 0.9) and `no_below` (default 0.1).
        choice: The `min_confidence` of a choice (default 0.8).
        score: The `min_confidence` of a score (default 0.8).
        rules: The thresholds and certificates of individual rules, by name or key.
    """

    noul: NoulPolicy = NoulPolicy()
    choice: ConfidencePolicy = ConfidencePolicy()
    score: ConfidencePolicy = ConfidencePolicy()
    rules: FrozenMap[RulePolicy] = field(default_factory=frozendict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "rules", frozendict(self.rules))
        # Every decision resolves these scopes, so they are cached. Building them now also validates them.
        object.__setattr__(self, "_scoped_policies", {})
        for name in self.rules:
            self.resolve_scope(name)

    @classmethod
    def of(
        cls,
        *,
        yes_above: float | None = None,
        no_below: float | None = None,
        choice_confidence: float | None = None,
        score_confidence: float | None = None,
    ) -> Self:
        """Build a policy. A threshold that is `None` has its default value.

        Args:
            yes_above: The minimum P(yes) at which a condition is true.
            no_below: The maximum P(yes) at which a condition is false.
            choice_confidence: The minimum confidence at which a choice is decided.
            score_confidence: The minimum confidence at which a score is decided.

        Returns:
            The policy.

        Raises:
            RuleError: A threshold is not a number from 0 to 1, or `no_below` exceeds `yes_above`.
        """
        thresholds = _validate_thresholds(yes_above, no_below, choice_confidence, score_confidence)
        return cls()._apply_thresholds(thresholds, {})

    def override(
        self,
        *,
        yes_above: float | None = None,
        no_below: float | None = None,
        choice_confidence: float | None = None,
        score_confidence: float | None = None,
    ) -> Self:
        """Change some thresholds. Those that are `None`, and those set by `for_rule`, are unchanged.

        Args:
            yes_above: The minimum P(yes) at which a condition is true.
            no_below: The maximum P(yes) at which a condition is false.
            choice_confidence: The minimum confidence at which a choice is decided.
            score_confidence: The minimum confidence at which a score is decided.

        Returns:
            A copy of this policy with the new thresholds.

        Raises:
            RuleError: A threshold is not a number from 0 to 1, or `no_below` exceeds `yes_above`.
        """
        thresholds = _validate_thresholds(yes_above, no_below, choice_confidence, score_confidence)
        return self._apply_thresholds(thresholds, self.rules)

    def for_rule(
        self,
        name: str,
        *,
        yes_above: float | None = None,
        no_below: float | None = None,
        choice_confidence: float | None = None,
        score_confidence: float | None = None,
    ) -> Self:
        """Set thresholds for one rule and its parts. A threshold that is `None` is unchanged.

        Args:
            name: The rule's name or key. If no rule has it, running the policy emits a `RuntimeWarning`.
            yes_above: The minimum P(yes) at which a condition is true.
            no_below: The maximum P(yes) at which a condition is false.
            choice_confidence: The minimum confidence at which a choice is decided.
            score_confidence: The minimum confidence at which a score is decided.

        Returns:
            A copy of this policy. Setting any threshold removes the rule's certificate.

        Raises:
            RuleError: A threshold is not a number from 0 to 1, or `no_below` exceeds `yes_above`.
        """
        thresholds: Any = _validate_thresholds(yes_above, no_below, choice_confidence, score_confidence)
        return self.override_rules({name: thresholds})

    def override_rules(self, thresholds_by_rule: Mapping[str, Thresholds]) -> Self:
        """Set thresholds for several rules, as repeated calls of `for_rule` do.

        Args:
            thresholds_by_rule: The keyword arguments of `for_rule`, by rule name or key.

        Returns:
            A copy of this policy with the new thresholds.

        Raises:
            RuleError: A threshold is unknown or not a number from 0 to 1, or `no_below` exceeds `yes_above`.
        """
        rules, keywords = dict(self.rules), Thresholds.__annotations__.keys()
        for name, thresholds in thresholds_by_rule.items():
            if unknown_keywords := thresholds.keys() - keywords:
                raise RuleError(f"Unknown threshold {min(unknown_keywords)!r}; expected one of {', '.join(keywords)}.")
            rules.setdefault(name, RulePolicy())
            if overrides := _validate_thresholds(*map(thresholds.get, keywords)):
                # A certificate is valid only for the thresholds that it was issued with.
                rules[name] = replace(rules[name], certificate=None, **overrides)
        return replace(self, rules=rules)

    @cached_property
    def certificates(self) -> Mapping[str, Guarantee]:
        """The certificates, by the name or key of the certified rule."""
        return frozendict({name: rule.certificate for name, rule in self.rules.items() if rule.certificate})

    @cached_property
    def format_version(self) -> Literal[1, 2]:
        """The lowest format version of a policy file, or of evidence, that can store this policy."""
        return 2 if any(certificate.code is not None for certificate in self.certificates.values()) else 1

    def drop_certificates(self) -> Self:
        """Remove the certificates, and the thresholds that they set.

        Returns:
            A copy of this policy that has only the uncertified entries of `rules`.
        """
        return replace(self, rules={name: rule for name, rule in self.rules.items() if not rule.certificate})

    def to_json(self) -> str:
        """Serialize the policy, including its certificates.

        Returns:
            The text of a policy file, which `from_json` reads.
        """
        policy_file = _PolicyFile(self.format_version, self)
        return get_type_adapter(_PolicyFile).dump_json(policy_file, indent=2).decode() + "\n"

    @staticmethod
    def from_json(text: str | bytes) -> Policy:
        """Parse a policy file.

        Args:
            text: JSON that `to_json` wrote.

        Returns:
            The policy.

        Raises:
            InputError: `text` is not a valid policy, has a newer format version, or has an edited certificate.
        """
        return parse_versioned_json(
            _PolicyFile, text, format_name="policy", required_keys=("version", "policy"), max_version=FORMAT_VERSION
        ).policy

    def resolve_scope(self, name: str | None) -> Policy:
        """Resolve the thresholds that apply within one rule.

        Args:
            name: The rule's name or key, or `None` for an unnamed rule.

        Returns:
            This policy with the thresholds of `rules[name]` applied, or itself if there is no such entry.
        """
        if name is None or name not in self.rules:
            return self
        scoped_policies: dict[str, Policy] = vars(self)["_scoped_policies"]
        if name not in scoped_policies:
            policy = self._apply_thresholds(self.rules[name].thresholds, {})
            # `rules` is set after construction, because `__post_init__` would resolve every scope recursively.
            # A certificate covers an entire rule, so the parts of a certified rule cannot override its thresholds.
            if self.rules[name].certificate is None:
                object.__setattr__(policy, "rules", self.rules)
            # Other threads read `scoped_policies` without a lock, so it receives only complete policies.
            scoped_policies[name] = policy
        return scoped_policies[name]

    def _apply_thresholds(self, thresholds: Mapping[str, float], rules: Mapping[str, RulePolicy]) -> Self:
        noul, get_threshold = self.noul, thresholds.get
        return type(self)(
            NoulPolicy(get_threshold("yes_above", noul.yes_above), get_threshold("no_below", noul.no_below)),
            ConfidencePolicy(get_threshold("choice_confidence", self.choice.min_confidence)),
            ConfidencePolicy(get_threshold("score_confidence", self.score.min_confidence)),
            rules,
        )


@dataclass(frozen=True)
class _PolicyFile:
    __pydantic_config__: ClassVar[Any] = {"extra": "forbid"}

    version: Literal[1, 2]
    policy: Policy


def _validate_thresholds(*values: object) -> dict[str, Any]:
    """Return the `values` that are not `None`, as floats by keyword. They are in the field order of `Thresholds`."""
    thresholds = zip(Thresholds.__annotations__, values, strict=True)
    return {name: validate_probability(name, value) for name, value in thresholds if value is not None}
