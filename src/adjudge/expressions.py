"""The expression builders that `given` and `each` return."""

import inspect
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn, Self, cast

from frozendict import frozendict

from adjudge.core.errors import IncompleteRun, InputError, ModelUnavailable, RuleError
from adjudge.core.evidence import Evidence
from adjudge.core.identity import Identity, build_identity_function
from adjudge.core.policy import Policy
from adjudge.rules.builders import Condition, ConditionLike, Measurement, Rule, Scale, Selection, as_condition, is_async
from adjudge.rules.judgments import BranchName, Decision, Judgment, Judgments, Outcome, QueryResult, QueryResultBuilder
from adjudge.rules.ruleset import RuleSet, make_unique_name
from adjudge.runtime.engine import Engine, validate_policy
from adjudge.runtime.plan import Plan
from adjudge.runtime.scheduling import ResultStream, Steps, build_async_handler_error, run_async, run_blocking
from adjudge.runtime.task import Task


@dataclass(frozen=True, eq=False, repr=False)
class Expression[S]:
    """The base of all expressions. Each method returns a new expression, and only running one sends requests."""

    _engine: Engine
    _: KW_ONLY
    _policy: Policy | None = None
    _projection: Callable[[Any], object] | None = None
    _identity_resolver: Callable[[Any], Identity] | None = None

    def seen_as(self, projection: Callable[[S], object]) -> Self:
        """Send the model a projection of the subject. Predicates and handlers still receive the subject.

        Args:
            projection: A synchronous function from a subject to the model's input.

        Returns:
            A copy of this expression that uses the projection.

        Raises:
            RuleError: `projection` is not a synchronous function.
        """
        return replace(self, _projection=validate_sync_function(projection, "seen_as"))

    def identified_by(
        self, subject_id: Callable[[S], object] | None = None, *, owner: Callable[[S], object] | None = None
    ) -> Self:
        """Record each decision in the ledger under a subject id and an owner.

        Args:
            subject_id: A function that returns a subject's id.
            owner: A function that returns the id of the person whom a subject is about.

        Returns:
            A copy of this expression that records these ids.

        Raises:
            RuleError: An argument is neither `None` nor a synchronous function.
        """
        for function in (subject_id, owner):
            if function is not None:
                validate_sync_function(function, "identified_by")
        return replace(self, _identity_resolver=build_identity_function(subject_id, owner))

    def with_policy(
        self,
        policy: Policy | None = None,
        /,
        *,
        yes_above: float | None = None,
        no_below: float | None = None,
        choice_confidence: float | None = None,
        score_confidence: float | None = None,
    ) -> Self:
        """Replace the policy, override some of its thresholds, or both. A value that is `None` is unchanged.

        Args:
            policy: The policy to use instead of the current one.
            yes_above: The minimum P(yes) at which a condition is true.
            no_below: The maximum P(yes) at which a condition is false.
            choice_confidence: The minimum confidence at which a choice is decided.
            score_confidence: The minimum confidence at which a score is decided.

        Returns:
            A copy of this expression that uses the resulting policy.

        Raises:
            RuleError: `policy` is not a `Policy`, or a threshold is invalid.
        """
        policy = (validate_policy(policy) or self._policy or self._engine.policy).override(
            yes_above=yes_above,
            no_below=no_below,
            choice_confidence=choice_confidence,
            score_confidence=score_confidence,
        )
        return replace(self, _policy=policy)

    def __bool__(self) -> NoReturn:
        raise TypeError("An expression has no truth value. Call .run() on it, or await it.")

    def __repr__(self) -> str:
        return f"<{type(self).__name__}, not run yet>"

    def _convert_expression[E](self, expression_type: Callable[..., E], **changes: object) -> E:
        """Return an `expression_type` that has this expression's fields, updated with `changes`."""
        return expression_type(**vars(self) | changes)

    def _create_task(self, rules: RuleSet) -> Task:
        policy = self._policy or self._engine.policy
        return Engine.create_task(rules, policy, projection=self._projection, identity_resolver=self._identity_resolver)


@dataclass(frozen=True, eq=False, repr=False)
class GivenExpression[S](Expression[S]):
    """One subject with no rule yet. `given` returns it."""

    _subject: S

    def when(self, condition: ConditionLike) -> WhenExpression[S]:
        """Judge a condition.

        Args:
            condition: A `Condition`, a sentence, or a function of the subject.

        Returns:
            An expression that evaluates to a `Judgment[bool]`, or branches with `do`.

        Raises:
            RuleError: `condition` is none of these.
        """
        return self._apply_rule(WhenExpression, as_condition(condition))

    def measure(self, scale: Scale) -> SubjectExpression[S, Judgment[Measurement]]:
        """Score the subject on a scale.

        Args:
            scale: A rule that `scale` returned.

        Returns:
            An expression that evaluates to a `Judgment[Measurement]`.

        Raises:
            RuleError: `scale` is not a `Scale`.
        """
        return self._apply_rule(SubjectExpression, _validate_rule_type(scale, Scale, "measure"))

    def choose[T](self, selection: Selection[T]) -> SubjectExpression[S, Judgment[T]]:
        """Choose one option for the subject.

        Args:
            selection: A rule that `choose_from` returned.

        Returns:
            An expression that evaluates to a `Judgment` whose decided value is the chosen option.

        Raises:
            RuleError: `selection` is not a `Selection`.
        """
        return self._apply_rule(SubjectExpression, _validate_rule_type(selection, Selection, "choose"))

    def ask(self, /, **rules: Rule[Any] | ConditionLike) -> SubjectExpression[S, Judgments]:
        """Judge several rules in one request.

        Args:
            **rules: The rules by key. A sentence or a function is a condition.

        Returns:
            An expression that evaluates to `Judgments` with the same keys.

        Raises:
            RuleError: There is no rule, or a value is not a rule.
        """
        return self._convert_expression(SubjectExpression, _rules=RuleSet(rules), _result_key=None)

    def _apply_rule[E](self, expression_type: Callable[..., E], rule: Rule[Any]) -> E:
        key = rule.label
        return self._convert_expression(expression_type, _rules=RuleSet({key: rule}), _result_key=key)


@dataclass(frozen=True, eq=False, repr=False)
class BoundExpression[S](Expression[S]):
    """The base of the expressions that have one subject and its rules."""

    _subject: S
    _rules: RuleSet
    _result_key: str | None
    """The key of the one judgment to return, or `None` to return them all."""
    _handlers: Mapping[BranchName, Callable[[Any], object]] = frozendict()

    def plan(self) -> Plan:
        """Run the predicates and `seen_as`, without loading or calling a model.

        Returns:
            The requests that running the expression would send, and their estimated cost.
        """
        return self._engine.build_plan(self._create_task(self._rules), [self._subject], is_batch=False)

    def _add_handler[E](self, expression_type: Callable[..., E], branch: BranchName, handler: object) -> E:
        """Return an `expression_type` that has this expression's fields, and `handler` for `branch`."""
        if not callable(handler):
            raise RuleError(f"handler must be a function of the subject; got {type(handler).__name__}.")
        if branch in self._handlers:
            raise RuleError(f'The "{branch}" branch already has a handler.')
        return self._convert_expression(expression_type, _handlers={**self._handlers, branch: handler})


class SubjectExpression[S, R](BoundExpression[S]):
    """One subject and its rules. Call `run`, or await it."""

    def run(self) -> R:
        """Evaluate the expression and block until it finishes. This also works inside a running event loop.

        Returns:
            A `Judgment` after `when`, `measure` or `choose`, and `Judgments` after `ask`.

        Raises:
            InputError: The subject is blank, too large or not serializable.
            ModelError: The model returned no valid answer.
        """
        return run_blocking(self._create_steps())

    def __await__(self) -> Generator[Any, None, R]:
        return run_async(self._create_steps()).__await__()

    def _create_steps(self) -> Steps[R]:
        judgments = yield from self._engine.judge_subject(self._create_task(self._rules), self._subject)
        return cast(R, judgments if self._result_key is None else judgments[self._result_key])


class WhenExpression[S](SubjectExpression[S, Judgment[bool]]):
    """A condition about one subject. Run it, or branch on it with `do`."""

    def do[R](self, handler: Callable[[S], R]) -> IncompleteBranch[S, R]:
        """Set the handler for a true condition.

        Args:
            handler: A function of the subject. An async one requires awaiting the branch.

        Returns:
            A branch that can run once it has `when_uncertain`.

        Raises:
            RuleError: `handler` is not callable.
        """
        return self._add_handler(IncompleteBranch, "do", handler)


class IncompleteBranch[S, R](BoundExpression[S]):
    """A branch that cannot run until it has `when_uncertain`."""

    def otherwise[U](self, handler: Callable[[S], U]) -> IncompleteBranch[S, R | U]:
        """Set the handler for a false condition.

        Args:
            handler: A function of the subject.

        Returns:
            A copy of this branch with the handler.

        Raises:
            RuleError: `handler` is not callable, or `otherwise` was already called.
        """
        return self._add_handler(IncompleteBranch, "otherwise", handler)

    def when_uncertain[U](self, handler: Callable[[S], U]) -> Branch[S, R | U]:
        """Set the handler for an uncertain condition.

        Args:
            handler: A function of the subject.

        Returns:
            A branch that evaluates to a `Decision`.

        Raises:
            RuleError: `handler` is not callable.
        """
        return self._add_handler(Branch, "uncertain", handler)

    if not TYPE_CHECKING:  # A type checker reports `run` as missing. At run time, the error explains why.

        def run(self) -> None:
            """Raise `RuleError`, because the branch has no `when_uncertain` handler."""
            raise RuleError("This branch has no handler for an uncertain condition. Add .when_uncertain(handler).")

        __await__ = run


class Branch[S, R](SubjectExpression[S, Decision[R]]):
    """A condition and its handlers. Running it takes exactly one branch."""

    def otherwise[U](self, handler: Callable[[S], U]) -> Branch[S, R | U]:
        """Set the handler for a false condition.

        Args:
            handler: A function of the subject.

        Returns:
            A copy of this branch with the handler.

        Raises:
            RuleError: `handler` is not callable, or `otherwise` was already called.
        """
        return self._add_handler(Branch, "otherwise", handler)

    def run(self) -> Decision[R]:
        """Judge the condition and call one handler. If judging fails, no handler is called.

        Returns:
            The branch that was taken, its handler's result and the judgment.

        Raises:
            RuleError: A handler is async. Await the branch instead.
            InputError: The subject is blank, too large or not serializable.
            ModelError: The model returned no valid answer.
        """  # noqa: DOC501
        if any(map(is_async, self._handlers.values())):
            raise build_async_handler_error()
        return super().run()

    def _create_steps(self) -> Steps[Decision[Any]]:
        judgment: Any = yield from super()._create_steps()
        branch: BranchName = "uncertain"
        if judgment.status == "decided":
            branch = "do" if judgment.value else "otherwise"
        result = self._handlers[branch](self._subject) if branch in self._handlers else None
        # Only a coroutine is awaited here. A future or a task is returned for the caller to await.
        if inspect.iscoroutine(result):
            result = yield result
        return Decision(branch, result, judgment)


class ItemSource[S]:
    """The items of a query. Reading an exhausted iterator raises, so that it is not mistaken for empty input."""

    def __init__(self, items: Iterable[S]) -> None:
        if isinstance(items, str | bytes | Mapping) or hasattr(items, "columns"):
            raise InputError(
                f"each() would iterate over the characters, keys or columns of this {type(items).__name__}. "
                "Pass a list of items, or use given() for one subject."
            )
        if not isinstance(items, Iterable):
            raise InputError(f"each() takes an iterable of items; got {type(items).__name__}.")
        self._items: Iterable[S] | None = items

    def materialize_items(self) -> Iterable[S]:
        """Return the items, buffering an iterator so that it can be read again."""
        items = self.consume_items()
        self._items = list(items) if isinstance(items, Iterator) else items
        return self._items

    def consume_items(self) -> Iterable[S]:
        """Return the items without buffering. An iterator is returned only once."""
        if (items := self._items) is None:
            raise RuleError("stream() has already consumed the iterator passed to each(). Pass a list.")
        if isinstance(items, Iterator):
            self._items = None
        return items


@dataclass(frozen=True, eq=False, repr=False)
class EachExpression[S](Expression[S]):
    """Many subjects with no rule yet. `each` returns it. All the rules about one item share one request."""

    _items: ItemSource[S]
    _filter: Condition | None = None
    _rank_scale: Scale | None = None
    _is_descending: bool = True
    _extra_rules: Mapping[str, Rule[Any]] = frozendict()
    _limit: int | None = None

    def where(self, condition: ConditionLike) -> Query[S]:
        """Accept the items for which a condition is true. Repeated calls are combined with "and".

        Args:
            condition: A `Condition`, a sentence, or a function of the item.

        Returns:
            A query with the filter.

        Raises:
            RuleError: `condition` is none of these.
        """
        condition = as_condition(condition)
        return self._convert_expression(Query, _filter=condition if self._filter is None else self._filter & condition)

    when = where

    def ranked_by(self, scale: Scale, *, descending: bool = True) -> Query[S]:
        """Sort the accepted items, and separately the uncertain ones, by score. The sort is stable.

        Args:
            scale: A rule that `scale` returned.
            descending: Whether the highest score comes first.

        Returns:
            A ranked query.

        Raises:
            RuleError: `scale` is not a `Scale`, or the query is already ranked.
        """
        if self._rank_scale is not None:
            raise RuleError("This query is already ranked. Call ranked_by() only once.")
        _validate_rule_type(scale, Scale, "ranked_by")
        return self._convert_expression(Query, _rank_scale=scale, _is_descending=descending)

    def ask(self, /, **rules: Rule[Any] | ConditionLike) -> Query[S]:
        """Judge rules for every item. The results are in each outcome's `judgments`.

        Args:
            **rules: The rules by key. A sentence or a function is a condition.

        Returns:
            A query that includes the rules.

        Raises:
            RuleError: There is no rule, a value is not a rule, or the query already has one of the keys.
        """
        if duplicate_keys := rules.keys() & self._extra_rules.keys():
            raise RuleError(
                f'This query already has a rule with the key "{min(duplicate_keys)}". Rule keys must be unique.'
            )
        return self._convert_expression(Query, _extra_rules={**self._extra_rules, **RuleSet(rules).rules})

    def measure(self, scale: Scale) -> Query[S]:
        """Score every item on a scale, as `ask` does with the rule's label as the key.

        Args:
            scale: A rule that `scale` returned.

        Returns:
            A query that includes the rule.

        Raises:
            RuleError: `scale` is not a `Scale`, or the query already has its key.
        """
        return self.ask(**{_validate_rule_type(scale, Scale, "measure").label: scale})

    def choose(self, selection: Selection[Any]) -> Query[S]:
        """Choose one option for every item, as `ask` does with the rule's label as the key.

        Args:
            selection: A rule that `choose_from` returned.

        Returns:
            A query that includes the rule.

        Raises:
            RuleError: `selection` is not a `Selection`, or the query already has its key.
        """
        return self.ask(**{_validate_rule_type(selection, Selection, "choose").label: selection})


class Query[S](EachExpression[S]):
    """Many subjects and their rules. Call `run` or `stream`, or await it."""

    def take(self, count: int) -> Query[S]:
        """Limit the number of accepted items. Every item is still judged.

        Args:
            count: The maximum length of `accepted`.

        Returns:
            A copy of this query with the limit.

        Raises:
            RuleError: `count` is not a non-negative integer.
        """
        if type(count) is not int or count < 0:
            raise RuleError(f"count must be a non-negative integer; got {count!r}.")
        return replace(self, _limit=count if self._limit is None else min(count, self._limit))

    def plan(self) -> Plan:
        """Run the predicates and `seen_as`, without loading or calling a model.

        Returns:
            The requests that `run` would send, and their estimated cost.
        """
        return self._engine.build_plan(self._compile_query()[0], self._items.materialize_items())

    def run(self) -> QueryResult[S]:
        """Judge every item and block until all finish. This also works inside a running event loop.

        Returns:
            The items partitioned into accepted, rejected, uncertain and failed.

        Raises:
            IncompleteRun: Some items failed. The error's `result` is the `QueryResult`.
            ModelUnavailable: No request can succeed. The error's `result` has the items judged until then.
        """
        return run_blocking(self._create_steps())

    def stream(self) -> ResultStream[Outcome[S]]:
        """Judge the items lazily, in bounded memory.

        Returns:
            Each item's `Outcome` in input order, for `for` or `async for`.

        Raises:
            RuleError: The query has `take`, or its iterator is already consumed.
        """
        if self._limit is not None:
            raise RuleError("take() needs the complete result, so it cannot be streamed. Use .run() instead.")
        return ResultStream(self._engine.judge_subjects(self._compile_query()[0], self._items.consume_items()))

    def __await__(self) -> Generator[Any, None, QueryResult[S]]:
        return run_async(self._create_steps()).__await__()

    def _compile_query(self) -> tuple[Task, QueryResultBuilder]:
        rules: dict[str, Rule[Any]] = {}

        def add_rule(rule: Rule[Any]) -> str:
            key = make_unique_name(rule.label, {**rules, **self._extra_rules})
            rules[key] = rule
            return key

        filter_key = None if self._filter is None else add_rule(self._filter)
        rank_key = None if self._rank_scale is None else add_rule(self._rank_scale)
        task = self._create_task(RuleSet({**rules, **self._extra_rules}, guard_key=filter_key))
        evidence = Evidence(rules=task.rules.specs, policy=task.policy)
        return task, QueryResultBuilder(evidence, filter_key, rank_key, self._is_descending, self._limit)

    def _create_steps(self) -> Steps[QueryResult[S]]:
        task, builder = self._compile_query()
        outcomes: list[Outcome[S]] = []
        try:
            with closing(self._engine.judge_subjects(task, self._items.materialize_items())) as events:
                for event in events:
                    if isinstance(event, Future):
                        yield event
                    else:
                        outcomes.append(event)
        except ModelUnavailable as error:
            error.result = builder.build_result([*outcomes, *error.result])
            raise
        result = builder.build_result(outcomes)
        if failed_indexes := [index for index, outcome in enumerate(outcomes) if builder.is_incomplete(outcome)]:
            first_error = outcomes[failed_indexes[0]].error
            message = (
                f"{len(failed_indexes):,} of {len(outcomes):,} items failed. The first, at index "
                f"{failed_indexes[0]}: {first_error} The other items are in this error's .result."
            )
            raise IncompleteRun(message, result) from first_error
        return result


def validate_sync_function[S, R](function: Callable[[S], R], parameter_name: str) -> Callable[[S], R]:
    """Return `function`, or raise `RuleError` if it is async or not callable."""
    if not callable(function) or is_async(function):
        actual_type = "an async function" if callable(function) else type(function).__name__
        raise RuleError(f"{parameter_name} takes a synchronous function of the subject; got {actual_type}.")
    return function


def _validate_rule_type[R](rule: R, expected_type: type, method_name: str) -> R:
    if not isinstance(rule, expected_type):
        builder_name = "scale" if expected_type is Scale else "choose_from"
        raise RuleError(f"{method_name}() takes a rule built by {builder_name}(); got {type(rule).__name__}.")
    return rule
