"""Judge the rows of a table: the output columns, the outcome counts and the progress bar."""

import os
import shutil
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

from adjudge.batch.rows import ColumnSelection, RowSubject, TableSubjects
from adjudge.core.errors import AdjudgeError, BlankSubject, InputError, ModelUnavailable, RuleError
from adjudge.core.formatting import escape_text, format_cost
from adjudge.core.policy import Policy
from adjudge.core.questions import ChoiceAnswer, NoulAnswer, ScoreAnswer
from adjudge.rules.builders import Condition, Rule, Scale
from adjudge.rules.evaluation import EvaluationNode, get_top_label
from adjudge.rules.explanation import find_supporting_sentence, format_uncertainty_note
from adjudge.rules.judgments import Judgments, Outcome
from adjudge.runtime.engine import Engine
from adjudge.runtime.scheduling import ResultStream

type RowStatus = Literal["decided", "uncertain", "failed", "skipped"]

STATUSES: tuple[RowStatus, ...] = ("decided", "uncertain", "failed", "skipped")

_MAX_FAILURE_NOTE_LENGTH = 300
_MAX_STORED_FAILURES = 5
_PACKAGE_DIRECTORY = f"{Path(__file__).parents[1]}{os.sep}"


class RowFailure(NamedTuple):
    """The number of a failed row, and the description of its error."""

    row_number: int
    cause: str


@dataclass
class RunStatistics:
    """The outcome counts of a run, or of the part that one Ray worker judged.

    Attributes:
        judged_count: The number of rows that have an outcome, including skipped and failed rows.
        failed_count: The number of rows on which at least one rule failed.
        missing_owner_count: The number of rows that the ledger recorded without an owner.
        failures: The first `_MAX_STORED_FAILURES` failed rows.
        stop_error: The error that ended the run early.
    """

    judged_count: int = 0
    failed_count: int = 0
    missing_owner_count: int = 0
    failures: list[RowFailure] = field(default_factory=list)
    stop_error: Exception | None = None

    def record_outcome(self, outcome: Outcome[RowSubject]) -> None:
        self.judged_count += 1
        self.missing_owner_count += outcome.identity is not None and outcome.identity.owner is None
        if outcome.error is not None and not isinstance(outcome.error, BlankSubject):
            self.failed_count += 1
            if len(self.failures) < _MAX_STORED_FAILURES:
                self.failures.append(RowFailure(outcome.item.row_number, _format_failure_cause(outcome.error)))

    def merge_statistics(self, statistics: RunStatistics) -> None:
        self.judged_count += statistics.judged_count
        self.failed_count += statistics.failed_count
        self.missing_owner_count += statistics.missing_owner_count
        self.failures = (self.failures + statistics.failures)[:_MAX_STORED_FAILURES]
        self.stop_error = self.stop_error or statistics.stop_error

    def report_problems(self, result: object, owner_column: str | None) -> None:
        """Warn the caller of `decide` about missing owners and failed rows, or raise `stop_error` with `result`."""
        total_text = f"of {self.judged_count:,} rows"
        if self.missing_owner_count and owner_column is not None:
            emit_warning(
                f"{self.missing_owner_count:,} {total_text} have no owner in the column {owner_column!r}. "
                "erase(owner=...) cannot select a row that has no owner."
            )
        if isinstance(self.stop_error, ModelUnavailable):
            self.stop_error.result = result
        if self.stop_error:
            raise self.stop_error
        if self.failures:
            emit_warning(
                f'{self.failed_count:,} {total_text} have the status "failed". The first: {self.failures[0].cause}'
            )


class TableRunner:
    """Judges a table's rows for the command line, `decide` and Ray. The constructor sends no request.

    Args:
        subjects: The rows.
        rules: The rules by key.
        policy: The thresholds and certificates.
        collision_hint: The hint in the error for an output column that the table already has.
            `None` allows such a column to be replaced.
    """

    def __init__(
        self, subjects: TableSubjects, rules: Mapping[str, Any], policy: Policy, collision_hint: str | None
    ) -> None:
        self.subjects, self.task = subjects, subjects.create_task(rules, policy)
        self.columns = OutputColumns(self.task.rules.rules)
        table = subjects.table
        if collision_hint and (duplicate_columns := [name for name in self.columns.types if name in table.columns]):
            raise InputError(f'{table.name} already has a column "{duplicate_columns[0]}". {collision_hint}')

    def judge_rows(
        self,
        engine: Engine,
        statistics: RunStatistics,
        write_outcome: Callable[[Outcome[RowSubject]], None],
        run_id: str | None = None,
        progress: bool | None = None,
    ) -> None:
        """Count each row's outcome in `statistics` and pass it to `write_outcome`, in row order."""
        with (
            ResultStream(engine.judge_subjects(self.task, self.subjects.iter_subjects(self.task), run_id)) as stream,
            track_progress(stream, self.subjects.row_count, engine, progress) as outcomes,
        ):
            for outcome in outcomes:
                statistics.record_outcome(outcome)
                write_outcome(outcome)


class FrameRunner(TableRunner):
    """A runner that returns a DataFrame, or a Ray block, with the output columns appended."""

    def __init__(
        self, frame: Any, rules: Mapping[str, Any], policy: Policy, selection: ColumnSelection, overwrite: bool
    ) -> None:
        from adjudge.tables.dataframe import DataFrameTable

        self._table = DataFrameTable(frame)
        subjects = TableSubjects(self._table, selection, key_columns=self._table.get_scalar_columns())
        super().__init__(subjects, rules, policy, None if overwrite else "Change the key, or pass overwrite=True.")

    def judge_frame(
        self, engine: Engine, statistics: RunStatistics, run_id: str | None = None, progress: bool | None = None
    ) -> Any:
        """Return the judged frame. `ModelUnavailable` is stored in `statistics.stop_error` and not raised."""
        rows: list[list[object]] = []
        build_cells = self.columns.build_cells
        try:
            if not statistics.stop_error:
                self.judge_rows(engine, statistics, lambda outcome: rows.append(build_cells(outcome)), run_id, progress)
        except ModelUnavailable as error:
            # `error.result` has the outcomes that finished after the row that stopped the run. They were billed.
            statistics.stop_error, later_outcomes, error.result = error, error.result, None
            rows = self._pad_rows(rows, error)
            for outcome in later_outcomes:
                statistics.record_outcome(outcome)
                rows[outcome.item.row_number - 1] = build_cells(outcome)
        return self.build_frame(rows, statistics.stop_error)

    def build_frame(self, rows: list[list[object]], stop_error: Exception | None) -> Any:
        """Append the output cells of the leading `rows` to the frame. The other rows fail with `stop_error`."""
        return self._table.append_columns(self.columns.types, self._pad_rows(rows, stop_error) if stop_error else rows)

    def _pad_rows(self, rows: list[list[object]], stop_error: Exception) -> list[list[object]]:
        return rows + [self.columns.build_unprocessed_cells(stop_error)] * (self._table.row_count - len(rows))


class OutputColumns:
    """The columns that a set of rules appends to each row.

    Attributes:
        types: The cell type of each column, in output order.
    """

    def __init__(self, rules: Mapping[str, Rule[Any]]) -> None:
        self._suffixes = {key: _get_suffix_types(rule) for key, rule in rules.items()}
        self.types: dict[str, type] = {}
        for key, suffixes in self._suffixes.items():
            for suffix, cell_type in suffixes.items():
                if key + suffix in self.types:
                    raise RuleError(f'Two rules would both add the column "{key + suffix}". Change one rule\'s key.')
                self.types[key + suffix] = cell_type

    def build_cells(self, outcome: Outcome[Any]) -> list[object]:
        """Return one row's cells, in the order of `types`."""
        cells: list[object] = []
        for key, suffixes in self._suffixes.items():
            cells += map(build_rule_cells(outcome, key).get, suffixes)
        return cells

    def build_unprocessed_cells(self, stop_error: Exception) -> list[object]:
        """Return the cells of a row that was not judged because `stop_error` ended the run."""
        cells = _build_failure_cells(stop_error)
        return [cells.get(suffix) for suffixes in self._suffixes.values() for suffix in suffixes]


def _get_suffix_types(rule: Rule[Any]) -> dict[str, type]:
    types: dict[str, type]
    if isinstance(rule, Condition):
        types = {"": bool, "_status": str, "_probability": float}
    else:
        score_types = {"_score": float} if isinstance(rule, Scale) else {}
        types = {"": str, "_status": str, "_best": str, **score_types, "_probability": float, "_confidence": float}
    return types | {"_note": str, "_supporting_sentence": str, "_decision_id": str}


def get_evaluation(outcome: Outcome[Any], key: str) -> EvaluationNode | None:
    """Return the evaluation of the rule `key`, or `None` if that rule failed or the row was skipped."""
    judgments = outcome.answered
    return None if judgments is None else judgments.evaluations.get(key)


def get_status(outcome: Outcome[Any], evaluation: EvaluationNode | None) -> RowStatus:
    """Return the status of the rule for which `get_evaluation` returned `evaluation`."""
    if evaluation is None:
        return "skipped" if isinstance(outcome.error, BlankSubject) else "failed"
    return "decided" if evaluation.is_decided else "uncertain"


def build_rule_cells(outcome: Outcome[Any], key: str) -> dict[str, Any]:
    """Return the output cells of the rule `key` by column suffix. Empty cells may be omitted."""
    evaluation = get_evaluation(outcome, key)
    status = get_status(outcome, evaluation)
    if status == "skipped":
        return {"_status": status, "_note": "blank input"}
    if evaluation is None:
        return _build_failure_cells(cast(Exception, outcome.error)) | {"_decision_id": outcome.decision_id}
    cells: dict[str, Any] = {
        "_status": status,
        "_confidence": evaluation.confidence,
        "_decision_id": cast(Judgments, outcome.answered).decision_id,
    }
    match answer := evaluation.answer:
        case NoulAnswer():
            cells["_probability"] = answer.probability
        case ChoiceAnswer():
            cells.update(_best=answer.choice, _probability=answer.probabilities[answer.choice])
        case ScoreAnswer():
            cells.update(_best=get_top_label(evaluation), _probability=max(answer.probabilities), _score=answer.score)
    if status == "decided":
        cells[""] = cells.get("_best", evaluation.verdict)
        if (sentence := find_supporting_sentence(evaluation)) is not None:
            cells["_supporting_sentence"] = sentence.text
    else:
        cells["_note"] = format_uncertainty_note(evaluation)
    return cells


def _build_failure_cells(error: Exception) -> dict[str, Any]:
    return {"_status": "failed", "_note": escape_text(_format_failure_cause(error), _MAX_FAILURE_NOTE_LENGTH)}


def _format_failure_cause(error: Exception) -> str:
    if isinstance(error, AdjudgeError):
        return str(error)
    return f"A predicate or seen_as raised {type(error).__name__}: {error}"


@dataclass(frozen=True)
class _CostDisplay:
    """Formats the engine's current cost each time tqdm redraws the bar."""

    engine: Engine

    def __str__(self) -> str:
        return format_cost(self.engine.budget.total_cost)


@contextmanager
def track_progress[T](
    items: Iterable[T], row_count: int | None, engine: Engine, is_enabled: bool | None = None
) -> Iterator[Iterable[T]]:
    """Wrap `items` in a progress bar on standard error, which by default shows on a terminal or in a notebook."""
    if not (sys.stderr.isatty() or "ipykernel" in sys.modules if is_enabled is None else is_enabled):
        yield items
        return
    from tqdm import tqdm
    from tqdm.contrib import DummyTqdmFile

    completion_format = "{n:,}" if row_count is None else "{percentage:3.0f}% {bar} {n:,}/{total:,} {remaining} left"
    terminal_size = shutil.get_terminal_size()  # tqdm's size detection hides the bar if a terminal reports no size.
    with ExitStack() as stack:
        progress_bar = tqdm(
            items,
            total=None if row_count is None else row_count or 1,
            unit=" rows",
            bar_format=completion_format + ", {rate_noinv_fmt}, {postfix[0]}",
            postfix=cast(Any, [_CostDisplay(engine)]),
            leave=False,
            smoothing=0,
            ncols=terminal_size.columns - 1,
            nrows=terminal_size.lines,
        )
        stack.enter_context(progress_bar)
        # Other output is printed above the bar, so that it does not overwrite it.
        for stream, redirect in ((sys.stdout, redirect_stdout), (sys.stderr, redirect_stderr)):
            if stream.isatty():
                stack.enter_context(redirect(DummyTqdmFile(stream)))  # type: ignore[type-var]
        yield progress_bar


def emit_warning(message: str) -> None:
    """Issue a `RuntimeWarning` at the first stack frame outside adjudge."""
    warnings.warn(message, RuntimeWarning, skip_file_prefixes=(_PACKAGE_DIRECTORY,))
