"""Result types: judgments, the outcome of one item, and the results of branches and queries."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple, NoReturn, TypeGuard, TypeVar, cast, overload

from adjudge.core.errors import ModelError, RuleError
from adjudge.core.evidence import Evidence, RequestRecord
from adjudge.core.identity import Identity
from adjudge.core.policy import UNCERTAIN, Truth, combine_truths
from adjudge.core.questions import ScoreAnswer
from adjudge.rules.builders import Rule
from adjudge.rules.evaluation import EvaluationNode, evaluate_evidence
from adjudge.rules.explanation import Trace, build_trace

type BranchName = Literal["do", "otherwise", "uncertain"]


class _ExplainMixin:
    """Displays the trace in rich and notebooks, and prevents use as a `bool`."""

    def explain(self) -> Trace:
        raise NotImplementedError

    def __rich__(self) -> object:
        return self.explain().__rich__()

    def _repr_html_(self) -> str:
        return self.explain()._repr_html_()

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "A judgment may be uncertain, so it cannot be converted to bool. Write "
            "`truth_of(judgment) is True`, or match on Decided(value) and Uncertain()."
        )


@dataclass(frozen=True, kw_only=True)
class _BaseJudgment(_ExplainMixin):
    key: str = field(default="", repr=False, compare=False)
    decision_id: str = field(default="", repr=False, compare=False)
    evidence: Evidence = field(default_factory=Evidence, repr=False, compare=False)

    def explain(self) -> Trace:
        """Explain the verdict from the evidence, without calling a model.

        Returns:
            A string with one line for each part of the rule: its verdict, probability and threshold.
        """
        evaluations = evaluate_evidence(self.evidence)
        return build_trace({key: evaluations[key] for key in evaluations if key == self.key}, self.evidence)


@dataclass(frozen=True)
class Decided[T](_BaseJudgment):
    """An answer that met the policy's threshold. It may still be incorrect. Equality compares only `value`.

    Attributes:
        value: A `bool` for a condition, the option for a selection, or a `Measurement` for a scale.
        status: Always "decided".
        key: The rule's key in `evidence.rules`.
        decision_id: The id of the decision, which is also its id in the ledger.
        evidence: The requests, answers and policy that produced the judgment.
    """

    value: T
    status: ClassVar[Literal["decided"]] = "decided"


@dataclass(frozen=True)
class Uncertain(_BaseJudgment):
    """An answer that did not meet the policy's threshold. A failure is an exception, never `Uncertain`.

    Attributes:
        status: Always "uncertain".
        key: The rule's key in `evidence.rules`.
        decision_id: The id of the decision, which is also its id in the ledger.
        evidence: The requests, answers and policy that produced the judgment.
    """

    status: ClassVar[Literal["uncertain"]] = "uncertain"


# Not a `type` statement: templates inspect the members of `Judgment[X]` at run time.
_Value = TypeVar("_Value")
Judgment = Decided[_Value] | Uncertain


def is_decided[T](judgment: Judgment[T]) -> TypeGuard[Decided[T]]:
    """Test whether a judgment is decided, and narrow its type.

    Args:
        judgment: The judgment of any rule.

    Returns:
        `True` for `Decided` and `False` for `Uncertain`.
    """
    return isinstance(judgment, Decided)


def truth_of(judgment: Judgment[bool]) -> Truth:
    """Convert the judgment of a condition to a three-valued truth.

    Args:
        judgment: The judgment of a condition.

    Returns:
        `True`, `False` or `UNCERTAIN`. Compare it with `is`.

    Raises:
        RuleError: `judgment` is not a judgment, or its decided value is not a `bool`.
    """
    if isinstance(judgment, Uncertain):
        return UNCERTAIN
    if isinstance(judgment, Decided) and isinstance(judgment.value, bool):
        return judgment.value
    actual = f"Decided[{type(judgment.value).__name__}]" if isinstance(judgment, Decided) else type(judgment).__name__
    raise RuleError(f"truth_of() takes the judgment of a condition, from given(...).when(...).run(); got {actual}.")


class Judgments(_ExplainMixin, Mapping[str, Judgment[Any]]):
    """The judgments of one subject: a read-only mapping that is indexed by key or by rule.

    Args:
        rules: The rules by key.
        evaluations: The evaluation tree of each rule that was judged, by key.
        decision_id: The id that all the judgments share.
        evidence: The evidence that all the judgments share.
    """

    def __init__(
        self,
        rules: Mapping[str, Rule[Any]],
        evaluations: Mapping[str, EvaluationNode],
        decision_id: str,
        evidence: Evidence,
    ) -> None:
        self._rules, self.evaluations = rules, evaluations
        self.decision_id, self.evidence = decision_id, evidence

    @overload
    def __getitem__[T](self, key: Rule[T]) -> Judgment[T]: ...
    @overload
    def __getitem__(self, key: str) -> Judgment[Any]: ...
    def __getitem__(self, key: str | Rule[Any]) -> Judgment[Any]:
        if isinstance(key, Rule):  # An unknown rule is not replaced, so the lookup below raises `KeyError`.
            key = next((name for name, rule in self._rules.items() if rule is key), cast(str, key))
        if not (evaluation := self.evaluations[key]).is_decided:
            return Uncertain(key=key, decision_id=self.decision_id, evidence=self.evidence)
        value = self._rules[key].extract_value(evaluation)
        return Decided(value, key=key, decision_id=self.decision_id, evidence=self.evidence)

    def __iter__(self) -> Iterator[str]:
        return iter(self.evaluations)

    def __len__(self) -> int:
        return len(self.evaluations)

    def __repr__(self) -> str:
        return f"Judgments({dict(self)})"

    def explain(self) -> Trace:
        """Explain every verdict from the evidence, without calling a model.

        Returns:
            A string with one tree for each rule.
        """
        return build_trace(self.evaluations, self.evidence)


class QuestionRefused(ModelError):
    """The model refused a question that at least one rule needs.

    Args:
        message: The error message.
        failed_rules: The keys of the rules that need a refused question.
        result: The judgments of the other rules, or `None` if every rule failed.
    """

    def __init__(self, message: str, failed_rules: tuple[str, ...] = (), result: Judgments | None = None) -> None:
        super().__init__(message)
        self.failed_rules, self.result = failed_rules, result


@dataclass(frozen=True)
class Outcome[S]:
    """An item with its judgments, or with the `error` that made one or more of its rules fail.

    Attributes:
        item: The subject, as it was passed to `each`.
        decision_id: The id of the failure if there is an `error`, and otherwise that of the judgments.
        requests: Every request that received a reply, including those of rules that failed.
        identity: The identity recorded in the ledger, or `None` if nothing was recorded.
    """

    item: S
    decision_id: str
    _result: Judgments | Exception
    requests: tuple[RequestRecord, ...] = field(default=(), repr=False)
    identity: Identity | None = field(default=None, repr=False)

    @property
    def error(self) -> Exception | None:
        """The exception that made a rule fail, or `None`."""
        return self._result if isinstance(self._result, Exception) else None

    @property
    def judgments(self) -> Judgments:
        """The judgments of all the rules. Raises `error` if there is one."""
        if isinstance(self._result, Exception):
            raise self._result
        return self._result

    @property
    def answered(self) -> Judgments | None:
        """The judgments of the rules that did not fail, or `None` if every rule failed."""
        if not isinstance(self._result, Exception):
            return self._result
        return self._result.result if isinstance(self._result, QuestionRefused) else None


@dataclass(frozen=True)
class Decision[R]:
    """The result of running a branch.

    Attributes:
        branch: The branch that was taken: "do", "otherwise" or "uncertain".
        result: The return value of that branch's handler, or `None` if it has no handler.
        judgment: The judgment of the condition, with its evidence.
    """

    branch: BranchName
    result: R | None
    judgment: Judgment[bool]

    def __bool__(self) -> NoReturn:
        raise TypeError('A Decision has three branches and no truth value. Write `decision.branch == "do"`.')


class ScoredItem[S](NamedTuple):
    """An accepted item of a ranked query, with the `score` and `normalized` score of its `Measurement`."""

    item: S
    score: float
    normalized: float


@dataclass(frozen=True)
class QueryResult[S]:
    """The items of a query, partitioned by result. A ranked query sorts `accepted` and `uncertain` by score.

    Attributes:
        accepted: The items whose filter is true and whose score, if the query is ranked, is decided. With
            neither a filter nor a ranking, those for which every rule is decided.
        rejected: The items whose filter is false.
        uncertain: The items that were judged, but neither accepted nor rejected.
        failed: The items for which an error prevented a judgment that the query requires.
        scored: The accepted items with their scores. Empty unless the query is ranked.
        outcomes: The outcome of every item, in input order.
        evidence: The requests and judgments of all the items.
    """

    accepted: list[S]
    rejected: list[S]
    uncertain: list[S]
    failed: list[S]
    scored: list[ScoredItem[S]]
    outcomes: list[Outcome[S]]
    evidence: Evidence

    def __repr__(self) -> str:
        counts = (f"{len(getattr(self, name))} {name}" for name in ("accepted", "rejected", "uncertain", "failed"))
        return f"<QueryResult: {', '.join(counts)}>"


@dataclass(frozen=True)
class QueryResultBuilder:
    """Partitions a query's outcomes. `base_evidence` has the query's rules and policy, and no requests."""

    base_evidence: Evidence
    filter_key: str | None
    rank_key: str | None
    is_descending: bool
    limit: int | None

    def build_result[S](self, outcomes: list[Outcome[S]]) -> QueryResult[S]:
        buckets: dict[Truth | None, list[Outcome[S]]] = {True: [], False: [], UNCERTAIN: [], None: []}
        for outcome in outcomes:
            buckets[self._select_bucket(outcome)].append(outcome)
        if (rank_key := self.rank_key) is not None:
            for truth in (True, UNCERTAIN):
                buckets[truth].sort(key=lambda outcome: _get_score(outcome, rank_key), reverse=self.is_descending)
        buckets[True] = buckets[True][: self.limit]
        scored_items = [] if rank_key is None else [_build_scored_item(outcome, rank_key) for outcome in buckets[True]]
        accepted, rejected, uncertain, failed = ([outcome.item for outcome in bucket] for bucket in buckets.values())
        return QueryResult(
            accepted, rejected, uncertain, failed, scored_items, outcomes, self._merge_evidence(outcomes)
        )

    def is_incomplete(self, outcome: Outcome[Any]) -> bool:
        """Return whether a rule that the query needs failed. A rejected item needs no score."""
        if isinstance(outcome.error, QuestionRefused) and outcome.error.failed_rules == (self.rank_key,):
            return self._select_bucket(outcome) is not False
        return outcome.error is not None

    def _select_bucket(self, outcome: Outcome[Any]) -> Truth | None:
        """Return the truth value of the item's bucket, or `None` if it depends on a rule that failed."""
        if (judgments := outcome.answered) is None:
            return None
        evaluations = judgments.evaluations
        keys = [key for key in (self.filter_key, self.rank_key) if key is not None]
        truths = [
            evaluations[key].truth if key == self.filter_key else evaluations[key].is_decided or UNCERTAIN
            for key in keys or evaluations
            if key in evaluations
        ]
        truth = combine_truths(truths, short_circuit_value=False)
        has_required_judgments = outcome.error is None or 0 < len(keys) == len(truths)
        return truth if truth is False or has_required_judgments else None

    def _merge_evidence(self, outcomes: list[Outcome[Any]]) -> Evidence:
        item_evidence = [outcome.answered.evidence for outcome in outcomes if outcome.answered is not None]
        return replace(
            self.base_evidence,
            # The requests of failed items are included, so that the total cost is what was billed.
            requests=tuple(request for outcome in outcomes for request in outcome.requests),
            judgments=tuple(record for evidence in item_evidence for record in evidence.judgments),
            escalates_to=item_evidence[0].escalates_to if item_evidence else None,
        )


def _get_score(outcome: Outcome[Any], key: str) -> float:
    return cast(ScoreAnswer, cast(Judgments, outcome.answered).evaluations[key].answer).score


def _build_scored_item[S](outcome: Outcome[S], key: str) -> ScoredItem[S]:
    measurement = cast(Decided[Any], cast(Judgments, outcome.answered)[key]).value
    return ScoredItem(outcome.item, measurement.score, measurement.normalized)
