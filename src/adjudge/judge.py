"""`Judge`, `configure`, and the module-level functions that use the default judge."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial, wraps
from typing import Any, Literal, Protocol, Self, cast, overload

from adjudge.batch.labels import LabelColumns, build_datasets
from adjudge.batch.rows import ColumnNames, ColumnSelection
from adjudge.batch.runner import FrameRunner, RunStatistics
from adjudge.core.errors import InputError
from adjudge.core.policy import Goal, Policy
from adjudge.expressions import EachExpression, GivenExpression, ItemSource
from adjudge.models.base import Device, Model
from adjudge.quality.datasets import Fixture, MultiRuleFixtures
from adjudge.quality.grading import grade_fixtures
from adjudge.quality.reports import Certificate, LearningReport, Report
from adjudge.rules.builders import ConditionLike, Rule
from adjudge.runtime.engine import CacheSetting, Engine, LedgerSetting

type RuleLike = Rule[Any] | ConditionLike
type Projection[S] = Callable[[S], object] | None
type FixtureSource[S] = Iterable[Fixture[S]] | DataFrameLike


class DataFrameLike(Protocol):
    """A pandas or Polars DataFrame, or a PyArrow Table."""

    @property
    def columns(self) -> Any: ...


class Judge:
    """A model and its settings. It is thread-safe, and loads the model on first use.

    Args:
        model: A name such as "typesafe/jev-latest", or a `Model`. The default is `$ADJUDGE_MODEL`, else "local".
        policy: The thresholds and certificates. The default is `Policy()`.
        cache: `True` caches answers in bounded memory, and a path caches them on disk.
        concurrency: The maximum number of requests in flight. By default it adapts to a provider's rate limit.
        timeout: The deadline of one hosted request in seconds, including its retries.
        max_cost: The total that this judge may spend, in dollars.
        ledger: A SQLite path, a postgresql:// URL or a `Ledger`. Each decision is committed before it is returned.
        tags: Names and values to record with each decision, such as the application's release.
        escalate_to: A second model, which receives only the questions that the first leaves uncertain.
        device: The embedded model's device: "cpu", or "cuda" with onnxruntime-gpu installed.

    Raises:
        InputError: The model is unknown, or a setting is invalid.
        RuleError: `policy` is not a `Policy`.
    """

    def __init__(
        self,
        model: str | Model | None = None,
        *,
        policy: Policy | None = None,
        cache: CacheSetting = None,
        concurrency: int | None = None,
        timeout: float | None = None,
        max_cost: float | None = None,
        ledger: LedgerSetting = None,
        tags: Mapping[str, object] | None = None,
        escalate_to: str | Model | None = None,
        device: Device | None = None,
    ) -> None:
        self.engine = Engine(**collect_keywords(locals()))

    def given[S](self, subject: S) -> GivenExpression[S]:
        """Start an expression about one subject.

        Args:
            subject: The text or object to judge.

        Returns:
            An expression, which sends nothing until it is run.
        """
        return GivenExpression(self.engine, subject)

    def each[S](self, items: Iterable[S]) -> EachExpression[S]:
        """Start an expression about many subjects.

        Args:
            items: The subjects to judge.

        Returns:
            An expression, which sends nothing until it is run.
        """
        return EachExpression(self.engine, ItemSource(items))

    def decide[FrameT](
        self,
        frame: FrameT,
        rules: Mapping[str, RuleLike],
        *,
        columns: ColumnNames = None,
        seen_as: Projection[Any] = None,
        id: str | None = None,
        owner: str | None = None,
        overwrite: bool = False,
        progress: bool | None = None,
        workers: int | None = None,
        cpus_per_worker: int | None = None,
    ) -> FrameT:
        """Judge each row of a DataFrame or a Ray Dataset. If rows fail, set their status and emit a `RuntimeWarning`.

        Args:
            frame: A pandas or Polars DataFrame, a PyArrow Table, or a Ray Dataset. It is not modified.
            rules: The rules by key. A key is the name of the rule's answer column, and the prefix of its others.
            columns: The model's input: one column as text, or several as an object. Optional for a one-column frame.
            seen_as: Instead of `columns`, a function that converts a row, as a dict, to the model's input.
            id: The column that identifies a row in the ledger.
            owner: The column that identifies the person whom a row is about.
            overwrite: Whether an output column may replace an input column of the same name.
            progress: Whether to show a progress bar. By default it shows on a terminal and in a notebook.
            workers: For a Ray Dataset, the number of workers. The default depends on the cluster's CPUs.
            cpus_per_worker: For a Ray Dataset, each worker's CPUs and inference threads. The default is 1.

        Returns:
            A new frame of the same type, with each rule's output columns appended.

        Raises:
            InputError: `frame`, a column name or a keyword is invalid.
            RuleError: `rules` is invalid, or does not match a certificate.
            ModelUnavailable: The run stopped early. The error's `result` is the frame with the completed rows' answers.
        """
        engine, selection, statistics = self.engine, ColumnSelection(columns, seen_as, id, owner), RunStatistics()
        if (ray_data := sys.modules.get("ray.data")) and isinstance(frame, ray_data.Dataset):
            from adjudge.batch.ray_driver import decide_on_cluster

            result = decide_on_cluster(
                engine, frame, rules, selection, statistics, overwrite, progress, workers, cpus_per_worker
            )
        elif workers is not None or cpus_per_worker is not None:
            raise InputError(f"workers= and cpus_per_worker= are for a Ray Dataset; got {type(frame).__name__}.")
        else:
            runner = FrameRunner(frame, rules, engine.policy, selection, overwrite)
            result = runner.judge_frame(engine, statistics, progress=progress)
        statistics.report_problems(result, owner)
        return cast(FrameT, result)

    def grade[S](
        self,
        rule: RuleLike,
        fixtures: FixtureSource[S],
        *,
        seen_as: Projection[S] = None,
        label: LabelColumns = None,
        columns: ColumnNames = None,
        id: str | None = None,
        owner: str | None = None,
    ) -> Report[S]:
        """Measure a rule's accuracy and coverage on labelled subjects.

        Args:
            rule: The rule to grade.
            fixtures: `Fixture` objects, or a DataFrame with a `label` column.
            seen_as: A function that converts a subject, or a row as a dict, to the model's input.
            label: The DataFrame's label column, or a mapping of rule keys to columns. Unlabelled rows are omitted.
            columns: The model's input from a DataFrame: one column as text, or several as an object.
            id: The DataFrame column that identifies a row in the ledger.
            owner: The DataFrame column that identifies the person whom a row is about.

        Returns:
            The metrics and the misclassified subjects.

        Raises:
            InputError: A label, a column name or a keyword is invalid.
            IncompleteRun: Some subjects failed. The error's `result` is the report on the others.
        """
        selection = ColumnSelection(columns, seen_as, id, owner)
        (dataset,) = build_datasets("grade", rule, fixtures, self.engine.policy, selection, label)
        return grade_fixtures(self.engine, dataset.task, dataset.fixtures)

    def certify[S](
        self,
        rule: RuleLike,
        fixtures: FixtureSource[S],
        *,
        max_error: float | None = None,
        min_precision: float | None = None,
        min_recall: float | None = None,
        confidence: float = 0.95,
        skip_learned: bool = False,
        seen_as: Projection[S] = None,
        label: LabelColumns = None,
        columns: ColumnNames = None,
        id: str | None = None,
        owner: str | None = None,
    ) -> Certificate:
        """Find the thresholds that decide the most subjects and provably meet a goal.

        Args:
            rule: The rule to certify.
            fixtures: A random sample of labelled subjects: `Fixture` objects, or a DataFrame with a `label` column.
            max_error: The maximum fraction of decided subjects that are incorrect.
            min_precision: For a condition, the minimum fraction of yes verdicts that are correct.
            min_recall: For a condition, the minimum fraction of positive subjects whose verdict is yes.
            confidence: The probability with which the goal must be met.
            skip_learned: Whether to omit the subjects that the model was trained on, instead of rejecting the sample.
            seen_as: A function that converts a subject, or a row as a dict, to the model's input.
            label: The DataFrame's label column, or a mapping of rule keys to columns. Unlabelled rows are omitted.
            columns: The model's input from a DataFrame: one column as text, or several as an object.
            id: The DataFrame column that identifies a row in the ledger.
            owner: The DataFrame column that identifies the person whom a row is about.

        Returns:
            A certificate, which is truthy and has a `policy` if the goal was met, and otherwise has a `reason`.

        Raises:
            InputError: The goal, a label, a column name or a keyword is invalid.
            IncompleteRun: Some subjects failed.
        """
        selection = ColumnSelection(columns, seen_as, id, owner)
        (dataset,) = build_datasets("certify", rule, fixtures, self.engine.policy, selection, label)
        goal = Goal(max_error, min_precision, min_recall, confidence)
        return dataset.certify_rule(self.engine, goal, skip_learned=skip_learned)

    @overload
    def learn[S](
        self,
        rules: Mapping[str, RuleLike],
        fixtures: MultiRuleFixtures[S] | DataFrameLike,
        /,
        *,
        out: str | os.PathLike[str],
        seen_as: Projection[S] = None,
        label: LabelColumns = None,
        columns: ColumnNames = None,
        id: str | None = None,
        owner: str | None = None,
    ) -> dict[str, LearningReport]: ...
    @overload
    def learn[S](
        self,
        rule: RuleLike,
        fixtures: FixtureSource[S],
        /,
        *,
        out: str | os.PathLike[str],
        seen_as: Projection[S] = None,
        label: LabelColumns = None,
        columns: ColumnNames = None,
        id: str | None = None,
        owner: str | None = None,
    ) -> LearningReport: ...
    def learn[S](
        self,
        rules: Any,
        fixtures: Any,
        /,
        *,
        out: str | os.PathLike[str],
        seen_as: Projection[S] = None,
        label: LabelColumns = None,
        columns: ColumnNames = None,
        id: str | None = None,
        owner: str | None = None,
    ) -> Any:
        """Fit the embedded model to labelled subjects, and save the result.

        Args:
            rules: One rule, or a mapping of rules by key.
            fixtures: `Fixture` objects, or a DataFrame with a `label` column for each rule.
            out: A new directory, or the directory of a learned model to add these rules to.
            seen_as: A function that converts a subject, or a row as a dict, to the model's input.
            label: The DataFrame's label column, or a mapping of rule keys to columns. Unlabelled rows are omitted.
            columns: The model's input from a DataFrame: one column as text, or several as an object.
            id: The DataFrame column that identifies a row in the ledger.
            owner: The DataFrame column that identifies the person whom a row is about.

        Returns:
            The report for one rule, or the reports by key for a mapping. A report's `model` names the new model.

        Raises:
            InputError: The judge's model is hosted, the labels are invalid or too few, or `out` is unusable.
        """
        from adjudge.quality.training import train_heads

        selection = ColumnSelection(columns, seen_as, id, owner)
        datasets = build_datasets("learn", rules, fixtures, self.engine.policy, selection, label)
        reports = train_heads(self.engine.model, datasets, out)
        return {report.rule: report for report in reports} if isinstance(rules, Mapping) else reports[0]

    @overload
    def query[F: Callable[..., Any]](
        self,
        function: F,
        /,
        *,
        model: Any = None,
        adapter: Literal["pydantic"] | None = None,
        threshold: float | None = None,
        on_uncertain: Literal["raise", "most_likely"] | None = None,
        policy: Policy | None = None,
        cache: CacheSetting = None,
        identified_by: str | None = None,
        owner: str | None = None,
    ) -> F: ...
    @overload
    def query[F: Callable[..., Any]](
        self,
        /,
        *,
        model: Any = None,
        adapter: Literal["pydantic"] | None = None,
        threshold: float | None = None,
        on_uncertain: Literal["raise", "most_likely"] | None = None,
        policy: Policy | None = None,
        cache: CacheSetting = None,
        identified_by: str | None = None,
        owner: str | None = None,
    ) -> Callable[[F], F]: ...
    def query(
        self,
        function: Any = None,
        /,
        *,
        model: Any = None,
        adapter: Literal["pydantic"] | None = None,
        threshold: float | None = None,
        on_uncertain: Literal["raise", "most_likely"] | None = None,
        policy: Policy | None = None,
        cache: CacheSetting = None,
        identified_by: str | None = None,
        owner: str | None = None,
    ) -> Any:
        """Make a function run the template in its docstring instead of its body.

        Args:
            function: The function or method. If it is omitted, a decorator with the keywords is returned.
            model: Replaces the judge's model. A generative model is `provider:name` or a Pydantic AI model.
            adapter: Accepted for compatibility. It has no effect.
            threshold: The probability above which a `bool`, a list label or a claim is true, never uncertain.
            on_uncertain: For an uncertain output whose type cannot represent uncertainty, "raise" (the default)
                raises `UncertainOutputError`, and "most_likely" returns the most probable value.
            policy: The thresholds that every output and claim must pass. The default is the judge's.
            cache: `True`, `False` or a path, as for `Judge`. The default is the judge's cache.
            identified_by: The binding, or field of one, that is the subject's id in the ledger, as in "ticket.id".
            owner: The binding, or field of one, that identifies the person whom the subject is about.

        Returns:
            A function with the same signature, or a decorator if `function` is omitted.

        Raises:
            InputError: A keyword is invalid.
            TemplateError: The docstring is not a valid template.
        """
        keywords = collect_keywords(locals(), "function")
        from adjudge.templates.decorator import TemplateSettings, wrap_query_function

        decorator = partial(wrap_query_function, settings=TemplateSettings(**keywords), get_engine=lambda: self.engine)
        return decorator if function is None else decorator(function)

    def warm(self) -> None:
        """Load the model and open the ledger now, so that the first request does not wait for them."""
        self.engine.open_ledger()
        for model in self.engine.models:
            model.warm()

    def close(self) -> None:
        """Wait for pending work, then release connections and memory. A later call opens them again."""
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Judge {self.engine.model.full_name}>"


def collect_keywords(arguments: Mapping[str, Any], *excluded_names: str) -> dict[str, Any]:
    """Return a method's `arguments` to forward, from the `locals()` of its first statement, without `self` or `cls`."""
    return {name: value for name, value in arguments.items() if name not in ("self", "cls", *excluded_names)}


_default_judge_lock = threading.Lock()
_default_judge: Judge | None = None


def get_default_judge() -> Judge:
    """Return the judge that `configure` set, or create one with the default settings."""
    if _default_judge is not None:
        return _default_judge
    with _default_judge_lock:
        return _default_judge or configure()


def configure(
    model: str | Model | None = None,
    *,
    policy: Policy | None = None,
    cache: CacheSetting = None,
    concurrency: int | None = None,
    timeout: float | None = None,
    max_cost: float | None = None,
    ledger: LedgerSetting = None,
    tags: Mapping[str, object] | None = None,
    escalate_to: str | Model | None = None,
    device: Device | None = None,
) -> Judge:
    """Replace the default judge with a new `Judge`. An omitted keyword reverts to its default.

    Returns:
        The new default judge, which the module-level functions use.
    """
    global _default_judge
    _default_judge = Judge(**locals())
    return _default_judge


# The parameters of `configure` are those of `Judge`, so `help` shows the same sections for both.
configure.__doc__ = f"{configure.__doc__}\n{(Judge.__doc__ or '').partition('\n')[2]}"


class _DefaultJudgeProxy(Judge):
    """A judge that reads the default judge's engine on each use, so that a later `configure` takes effect."""

    def __init__(self) -> None:
        """Create no engine, so that importing this module resolves no model."""

    @property
    def engine(self) -> Engine:  # type: ignore[override]
        return get_default_judge().engine


def _export_method[F: Callable[..., Any]](method: F, get_judge: Callable[[], Judge] = get_default_judge) -> F:
    """Return a function with the signature and docstring of the bound `method`, which calls it on `get_judge()`."""

    @wraps(method)
    def call_method(*arguments: Any, **keywords: Any) -> Any:
        return getattr(get_judge(), method.__name__)(*arguments, **keywords)

    call_method.__qualname__ = method.__name__  # pickle locates a function by its qualified name.
    return cast(F, call_method)


_PROXY = _DefaultJudgeProxy()

given = _export_method(_PROXY.given)
"""Start an expression about one subject: `Judge.given` on the default judge."""

each = _export_method(_PROXY.each)
"""Start an expression about many subjects: `Judge.each` on the default judge."""

decide = _export_method(_PROXY.decide)
"""Judge each row of a DataFrame or a Ray Dataset: `Judge.decide` on the default judge."""

grade = _export_method(_PROXY.grade)
"""Measure a rule on labelled subjects: `Judge.grade` on the default judge."""

certify = _export_method(_PROXY.certify)
"""Find thresholds that provably meet a goal: `Judge.certify` on the default judge."""

learn = _export_method(_PROXY.learn)
"""Fit the embedded model to labelled subjects: `Judge.learn` on the default judge."""

query = _export_method(_PROXY.query, lambda: _PROXY)
"""Make a function run the template in its docstring: `Judge.query` on the default judge at each call."""
