"""`adjudge run`: judge a file, or with `--plan` describe the requests, and print the summary."""

# cyclopts requires a default instance of each option group, and those are immutable.
# ruff: noqa: B008

import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any
from uuid import uuid7

from cyclopts import Parameter

from adjudge.batch.rows import RowSubject, TableSubjects
from adjudge.batch.runner import STATUSES, RunStatistics, TableRunner, build_rule_cells, get_evaluation, get_status
from adjudge.cli.options import CACHE_FILE_NAME, JudgingOptions, ModelOptions
from adjudge.cli.output import print_json, print_stderr, print_stdout
from adjudge.cli.parameters import FilePath, InputFile, JsonFlag, define_flags
from adjudge.core.errors import ModelUnavailable, StorageError
from adjudge.core.formatting import escape_text, format_cost, format_count
from adjudge.core.state import format_state
from adjudge.judge import Judge
from adjudge.rules.evaluation import to_verdict
from adjudge.rules.explanation import format_model_name, format_tested_value
from adjudge.rules.judgments import Outcome
from adjudge.storage.files import STATE_DIRECTORY
from adjudge.tables import write_table
from adjudge.tables.columns import as_text

_MAX_PLAN_REQUESTS = 3
_MAX_LISTED_ANSWERS = 20
_MIN_COLUMN_WIDTH = 16
_MAX_VERDICT_WIDTH = 34


@define_flags()
class OutputOptions:
    """The flags that control the output of a run.

    Attributes:
        out: The output file. Its extension selects the format.
        overwrite: Replace input columns that have an output column's name, and an --out that was edited.
        no_escape: Do not escape CSV cells that a spreadsheet would run as formulas.
        trace: Explain each row.
    """

    out: FilePath = None
    overwrite: bool = False
    no_escape: bool = False
    trace: bool = False
    as_json: JsonFlag = False


def judge_file(
    file: InputFile,
    /,
    *,
    options: JudgingOptions = JudgingOptions(),
    output: OutputOptions = OutputOptions(),
    plan: Annotated[bool, Parameter(help="Describe the uncached requests, and send nothing.")] = False,
) -> int:
    r"""Judge each row of a file.

    Exit 0: every row was answered or skipped. 1: some failed. 2: invalid usage or input. 3: stopped early.

    For example:
      adjudge run tickets.xlsx --column body --name refund \
          --when "The customer asks for a refund." --out judged.xlsx

    Returns:
        The exit code.
    """
    config = options.rules.load_config()
    key_source = f"in {options.rules.rules}" if options.rules.rules else "with --name"
    hint = None if output.overwrite else f"Change the rule's key {key_source}, or replace the column with --overwrite."
    with options.rows.open_subjects(file, config.projection) as subjects:
        policy = options.thresholds.override_policy(config.policy, config.rules)
        runner = TableRunner(subjects, config.rules, policy, hint)
        if plan:
            _print_plan(options.models, runner, output.as_json)
            return 0
        with options.open_judge(subjects.table.name) as judge:
            summary = _RunSummary(judge, runner, output)
            with summary.report_early_stop(has_cache=not options.models.no_cache):
                _write_outcomes(judge, runner, output, summary, options.list_input_paths(file))
            summary.print_totals()
            return 1 if summary.failed_count else 0


def _print_plan(models: ModelOptions, runner: TableRunner, as_json: bool) -> None:
    # With a cache, `create_judge` would create the state directory.
    engine = replace(models, no_cache=True).create_judge().engine
    engine = engine.create_variant(None, None if models.no_cache else STATE_DIRECTORY / CACHE_FILE_NAME)
    subjects = runner.subjects.iter_subjects(runner.task)
    with redirect_stdout(sys.stderr):
        plan = engine.build_plan(runner.task, subjects, max_stored_requests=_MAX_PLAN_REQUESTS)
    if as_json:
        requests = [
            {"state": request.state, "questions": {key: item.to_wire() for key, item in request.questions.items()}}
            for request in plan.requests
        ]
        print_json(vars(plan) | {"requests": requests})
        return
    questions_text = format_count(plan.question_count, "question")
    tokens_text = format_count(plan.estimated_tokens, "input token")
    print_stdout(f"{format_count(plan.subject_count, 'row')}, {plan.decided_by_code:,} decided by code")
    requests_text = format_count(plan.request_count, "request")
    print_stdout(f"{requests_text} with {questions_text} to {engine.model.full_name}")
    print_stdout(f"About {tokens_text}, {format_cost(plan.estimated_cost)}")
    for note in plan.notes:
        print_stdout(note)
    for request in plan.requests[:1]:
        print_stdout(f"The first request's state: {escape_text(format_state(request.state), 400)}")
        for question in request.questions.values():
            print_stdout(f"  Question: {escape_text(question.instructions)}")
    print_stdout("Nothing was sent.")


def _write_outcomes(
    judge: Judge, runner: TableRunner, output: OutputOptions, summary: _RunSummary, input_paths: list[Path]
) -> None:
    """Judge the rows, and write each one to the terminal, to --out, or to standard output as JSON Lines."""

    def judge_rows(write_row: Callable[[Outcome[RowSubject]], None]) -> None:
        def write_traced_row(outcome: Outcome[RowSubject]) -> None:
            write_row(outcome)
            _print_explanation(outcome, runner.subjects)

        runner.judge_rows(judge.engine, summary, write_traced_row if output.trace else write_row, summary.run_id)

    if output.out is None and not output.as_json and sys.stdout.isatty():
        judge_rows(_TerminalTable(runner.task.rules.rules, runner.subjects).print_outcome)
        return
    with write_table(
        output.out,
        runner.subjects.table,
        runner.columns.types,
        should_escape=not output.no_escape,
        inputs=input_paths,
        overwrite=output.overwrite,
    ) as writer:
        # The rules' code may print, and standard output may be the table.
        with redirect_stdout(sys.stderr):
            judge_rows(lambda outcome: writer.write_row(outcome.item.row, runner.columns.build_cells(outcome)))
        summary.escaped_count = writer.escaped_count


class _TerminalTable:
    """A table with fixed column widths, so that each row can be printed as soon as it is judged."""

    def __init__(self, keys: Iterable[str], subjects: TableSubjects) -> None:
        self._keys, self._subjects = list(keys), subjects
        rule_count, number_width = len(self._keys), max(3, len(str(subjects.table.row_count)))
        available_width = shutil.get_terminal_size().columns - number_width - 2 * (rule_count + 1) - 1
        verdict_width = max(_MIN_COLUMN_WIDTH, min(_MAX_VERDICT_WIDTH, available_width * 2 // 3 // rule_count))
        subject_width = max(_MIN_COLUMN_WIDTH, available_width - verdict_width * rule_count)
        self._widths = [number_width, subject_width, *[verdict_width] * rule_count]
        self._print_row(["row", "subject", *self._keys])
        self._print_row(["─" * width for width in self._widths])

    def print_outcome(self, outcome: Outcome[RowSubject]) -> None:
        verdicts = [_format_verdict(outcome, key, self._widths[-1]) for key in self._keys]
        self._print_row([str(outcome.item.row_number), _format_excerpt(outcome, self._subjects), *verdicts])

    def _print_row(self, cells: list[str]) -> None:
        from rich.cells import set_cell_size

        columns = zip(cells, self._widths, strict=True)
        print_stdout("  ".join(set_cell_size(escape_text(cell, width), width) for cell, width in columns).rstrip())


def _print_explanation(outcome: Outcome[RowSubject], subjects: TableSubjects) -> None:
    """Print one row's trace, or the cause of its failure, on standard error."""
    print_stderr(f"{subjects.format_row_name(outcome.item)}: {escape_text(_format_excerpt(outcome, subjects), 200)}")
    if outcome.answered is not None:
        print_stderr(outcome.answered.explain() + ("\n" if outcome.error is None else ""))
    if outcome.error is not None:
        print_stderr("{_status}: {_note}\n".format_map(build_rule_cells(outcome, "")))


def _format_verdict(outcome: Outcome[RowSubject], key: str, width: int) -> str:
    cells = build_rule_cells(outcome, key)
    evaluation = get_evaluation(outcome, key)
    value_text = "" if evaluation is None else f" {format_tested_value(evaluation)}".rstrip()
    return escape_text(as_text(cells.get("", cells["_status"])), width - len(value_text)) + value_text


def _format_excerpt(outcome: Outcome[RowSubject], subjects: TableSubjects) -> str:
    try:
        state = subjects.projection(outcome.item)
    except Exception:  # The same exception has failed the row, and its note reports it.
        return ""
    return " | ".join(filter(None, map(as_text, state.values()))) if isinstance(state, dict) else as_text(state)


class _RunSummary(RunStatistics):
    """The runner's statistics, extended with the per-rule and usage counts that only the command line reports."""

    def __init__(self, judge: Judge, runner: TableRunner, output: OutputOptions) -> None:
        super().__init__()
        self.run_id, self.escaped_count = str(uuid7()), 0
        self._engine, self._subjects, self._output = judge.engine, runner.subjects, output
        self._status_counts: dict[str, Counter[str]] = {key: Counter() for key in runner.task.rules.rules}
        self._answer_counts: dict[str, Counter[str]] = {key: Counter() for key in self._status_counts}
        self._failed_row_names: list[str] = []
        self._model_names: dict[str, None] = {}
        self._request_count = self._cache_hit_count = self._input_token_count = 0
        self._start_time = time.monotonic()

    def record_outcome(self, outcome: Outcome[RowSubject]) -> None:
        super().record_outcome(outcome)
        if len(self.failures) > len(self._failed_row_names):
            self._failed_row_names.append(self._subjects.format_row_name(outcome.item))
        for key, status_counts in self._status_counts.items():
            evaluation = get_evaluation(outcome, key)
            status_counts[get_status(outcome, evaluation)] += 1
            if evaluation is not None and evaluation.is_decided:
                self._answer_counts[key][str(to_verdict(evaluation))] += 1
        for request in outcome.requests:
            self._model_names[format_model_name(request)] = None
            self._cache_hit_count += request.cached
            self._request_count += not request.cached
            self._input_token_count += request.usage.input_tokens

    def print_totals(self) -> None:
        """Print the summary of a complete run."""
        out, ledger = self._output.out, self._engine.ledger
        recording = {"ledger": ledger.name, "run": self.run_id, "head": ledger.head()} if ledger else {}
        if self._output.as_json:
            print_json(self._build_json() | recording, sys.stdout if out else sys.stderr)
            return
        print_stderr("\n".join(self._iter_lines()))
        if recording:
            print_stderr("Recorded in {ledger} as run {run}\nLedger head: {head}".format_map(recording))

    @contextmanager
    def report_early_stop(self, *, has_cache: bool) -> Iterator[None]:
        """Print the run's progress if an error or Ctrl-C stops it."""
        try:
            yield
        except (ModelUnavailable, StorageError, MemoryError, KeyboardInterrupt) as error:
            if not isinstance(error.__cause__, BrokenPipeError):
                row_count, cost = self._subjects.row_count, format_cost(self._engine.budget.total_cost)
                total_text = "rows" if row_count is None else f"of {format_count(row_count, 'row')}"
                print_stderr(f"Stopped after {self.judged_count:,} {total_text}, {cost}.")
                if self._output.out:
                    print_stderr(f"{self._output.out} was not written.")
                if has_cache and self.judged_count:
                    print_stderr("The received answers are cached, so a rerun requests only the remaining ones.")
            raise

    def _build_json(self) -> dict[str, Any]:
        status_counts = self._status_counts.items()
        return {
            "rows": self.judged_count,
            **({} if self._subjects.owner_column is None else {"rows_without_owner": self.missing_owner_count}),
            "rules": {key: {status: counts[status] for status in STATUSES} for key, counts in status_counts},
            "answers": {key: dict(counts.most_common()) for key, counts in self._answer_counts.items()},
            "models": list(self._model_names),
            "requests": self._request_count,
            "cached": self._cache_hit_count,
            "input_tokens": self._input_token_count,
            "cost": self._engine.budget.total_cost,
            "seconds": round(time.monotonic() - self._start_time, 3),
            "failures": [{"row": row_number, "cause": cause} for row_number, cause in self.failures],
            "out": self._output.out and str(self._output.out),
            "escaped": self.escaped_count,
        }

    def _iter_lines(self) -> Iterator[str]:
        table_row_count, elapsed_seconds = self._subjects.table.row_count or 0, time.monotonic() - self._start_time
        sample_text = f" (a sample of {table_row_count:,})" if self.judged_count < table_row_count else ""
        models_text = f" by {', '.join(self._model_names)}" if self._model_names else ""
        yield f"{format_count(self.judged_count, 'row')}{sample_text} judged in {elapsed_seconds:.1f} s{models_text}"
        for key, counts in self._status_counts.items():
            statuses_text = ", ".join(f"{counts[status]:,} {status}" for status in STATUSES if counts[status])
            yield f"  {key}: {statuses_text or 'no rows'}"
            if answers := self._answer_counts[key].most_common():
                texts = [f"{escape_text(answer, 40)} {count:,}" for answer, count in answers[:_MAX_LISTED_ANSWERS]]
                yield f"    {', '.join(texts)}{' and others' if len(answers) > len(texts) else ''}"
        cache_text = f", {self._cache_hit_count:,} more from the cache" if self._cache_hit_count else ""
        tokens_text = format_count(self._input_token_count, "input token")
        cost_text = format_cost(self._engine.budget.total_cost)
        yield f"{format_count(self._request_count, 'request')}{cache_text}, {tokens_text}, {cost_text}"
        if self.missing_owner_count and (owner_column := self._subjects.owner_column) is not None:
            yield (
                f"{format_count(self.missing_owner_count, 'row')} had no owner in the column "
                f'"{escape_text(owner_column, 60)}". `erase --owner` cannot select a row that has no owner.'
            )
        for row_name, failure in zip(self._failed_row_names, self.failures, strict=True):
            yield f"{row_name} failed: {failure.cause}"
        if unlisted_count := self.failed_count - len(self.failures):
            yield f"{format_count(unlisted_count, 'more row')} failed. Their note columns contain the causes."
        if self.escaped_count:
            yield f"{format_count(self.escaped_count, 'cell')} escaped with a leading apostrophe (formula syntax)."
        if self._output.out:
            yield f"Wrote {self._output.out}"
