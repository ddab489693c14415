"""The commands that use labels: `grade`, `certify`, `learn` and `review`."""

# cyclopts requires a default instance of each option group, and those are immutable.
# ruff: noqa: B008

import shlex
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, cast

from cyclopts import Parameter

from adjudge.batch.labels import CorrectionReader, find_judged_keys, iter_table_datasets
from adjudge.batch.runner import track_progress
from adjudge.cli.options import (
    CERTIFIED_MODEL_FIELDS,
    InputOptions,
    JudgingOptions,
    LedgerOptions,
    ModelOptions,
    RecordingOptions,
)
from adjudge.cli.output import print_result, print_stderr
from adjudge.cli.parameters import (
    FRACTION_PARAMETER,
    Encoding,
    FilePath,
    Fraction,
    InputFile,
    JsonFlag,
    OptionalInputFile,
    Sheet,
    define_flags,
    format_flag,
)
from adjudge.core.errors import IncompleteRun, InputError
from adjudge.core.evidence import Verdict
from adjudge.core.formatting import escape_text, format_count
from adjudge.core.identity import Identity
from adjudge.core.policy import Goal, Policy
from adjudge.core.state import format_state
from adjudge.judge import Judge
from adjudge.models.registry import get_default_embedded_model_name, is_embedded_model_name
from adjudge.quality.datasets import ProgressTracker, build_review_fixtures
from adjudge.quality.grading import LabelledDataset, drop_other_certificates, grade_fixtures
from adjudge.quality.reports import Report
from adjudge.rules.labels import is_condition
from adjudge.runtime.engine import Engine
from adjudge.storage.files import create_text_writer
from adjudge.tables import Table, open_table
from adjudge.tables.columns import find_name, normalize_name

_MAX_LISTED_MISCLASSIFICATIONS = 5
_MAX_EXCERPT_LENGTH = 100
_SELECTION_BIAS_NOTE = "These rows may not be a random sample, so the metrics may be biased."
_EXCLUSION_MESSAGES = {
    "repeated": "Already recorded: {:,}.",
    "erased": "Excluded, because their decisions were erased: {:,}.",
    "unjudged": "Excluded, because their rows were blank or have no decision id: {:,}.",
    "untouched": "Excluded, because they contain the model's answer: {:,}. "
    "If you checked every row, add --checked, so that learn also uses the model's correct answers.",
    "unchanged": "Excluded, because they contain the model's answer and conflict with an earlier review: {:,}. "
    "To change that review, label a new column.",
}

LabelFlag = Annotated[
    list[str] | None, Parameter(metavar="[KEY=]COLUMN", help="The label column. KEY names its rule. May repeat.")
]
OverwriteFlag = Annotated[bool, Parameter(help="Replace an output file that was edited or that adjudge did not write.")]


@define_flags()
class DatasetOptions(JudgingOptions):
    """The additional flags that select the labels for `grade`, `certify` and `learn`.

    Attributes:
        from_reviews: Use the ledger's reviews instead of a file.
    """

    label: LabelFlag = None
    from_reviews: bool = False

    def load_datasets(self, file: str | None, purpose: str) -> list[LabelledDataset]:
        """Read one dataset for each labelled rule, from `file` or from the ledger's reviews."""
        if self.from_reviews == (file is not None) or (self.label and file is None):
            raise InputError("Pass either a file with --label COLUMN, or --from-reviews.")
        if file is None:
            return list(self._iter_review_datasets(purpose))
        config = self.rules.load_config()
        columns = _parse_label_flags(self.label or (), config.rules)
        policy = self.thresholds.override_policy(config.policy, config.rules)
        with self.rows.open_subjects(file, config.projection, list(columns.values())) as subjects:
            format_hint = partial(_format_review_hint, subjects.table.name)
            return list(iter_table_datasets(purpose, config.rules, columns, subjects, policy, format_hint))

    def create_writer(self, file: str | None, path: Path, flag: str, overwrite: bool) -> Callable[[str], None]:
        """Validate that `path` is writable and is not an input file, and return a function that writes it."""
        return create_text_writer(path, self.list_input_paths(file), flag, overwrite=overwrite)

    def _iter_review_datasets(self, purpose: str) -> Iterator[LabelledDataset]:
        if self.rows != InputOptions():
            raise InputError(
                "--from-reviews uses every review, with its recorded model input. "
                "Omit --column, --sample and the other input flags."
            )
        config = self.rules.load_config() if self.rules.has_rules else None
        with self.recording.open_ledger() as ledger:
            reviews = build_review_fixtures(ledger.iter_reviewed_decisions(), config.rules if config else None)
        policy = self.thresholds.override_policy(config.policy if config else Policy())
        if self.rules.name not in (None, *reviews):
            raise InputError(f'The ledger has no reviews of "{self.rules.name}". Reviewed rules: {", ".join(reviews)}.')
        for key, (rule, fixtures) in reviews.items():
            if self.rules.name in (None, key):
                task = Engine.create_task(
                    {key: rule},
                    drop_other_certificates(policy, key, reviews),
                    projection=attrgetter("state"),
                    identity_resolver=lambda decision: Identity(decision.subject, decision.owner, decision.row),
                    purpose=purpose,
                    should_isolate_code_errors=True,
                    is_replay=True,
                )
                yield LabelledDataset(key, task, fixtures, has_selection_bias=True)


@define_flags()
class TrainingOptions(DatasetOptions):
    """`learn` calls no hosted model and neither caches nor records, so its help hides those flags."""

    models: Annotated[ModelOptions, Parameter(show=False)] = ModelOptions()
    recording: Annotated[RecordingOptions, Parameter(show=False)] = RecordingOptions()


def _format_review_hint(file: str, key: str, column: str) -> str:
    command = shlex.join(["adjudge", "review", file, "--label", f"{key}={column}"])
    return f"If you corrected some of them there, record those with `{command}`, then use --from-reviews."


def _parse_label_flags(values: Sequence[str], keys: Collection[str] | None) -> dict[str, str]:
    """Map rule keys to label columns. `keys` is `None` for a file to review that has no decision id column."""
    if not values:
        raise InputError("Name the label column with --label COLUMN.")
    columns: dict[str, str] = {}
    for value in values:
        key, separator, column = value.partition("=")
        if keys is not None:
            key = _resolve_explicit_key(key, column, keys) if separator else _infer_key(value, keys)
        elif not separator:
            raise InputError(
                "This file has no KEY_decision_id column, so its rows cannot be matched to decisions. "
                "Use the output of adjudge run, with its original headers."
            )
        if key in columns:
            raise InputError(f'--label is repeated for "{key}". Each rule takes one label column.')
        columns[key] = column if separator else value
    return columns


def _resolve_explicit_key(key: str, column: str, keys: Collection[str]) -> str:
    normalized_keys = set(map(normalize_name, keys))
    if normalize_name(key) not in normalized_keys and normalize_name(column) in normalized_keys:
        raise InputError(f"The rule's key comes first: --label {shlex.quote(f'{column}={key}')}")
    return find_name(key, list(keys), source_name="This command", kind="rule", flag="--label")


def _infer_key(column: str, keys: Collection[str]) -> str:
    """Return the only key, or the key that matches the name of `column`."""
    if len(keys) == 1:
        return min(keys)
    if normalize_name(column) in map(normalize_name, keys):
        return _resolve_explicit_key(column, column, keys)
    alternatives = " or ".join(f"--label {shlex.quote(f'{key}={column}')}" for key in keys)
    raise InputError(f'Name the rule that the column "{column}" labels: {alternatives}')


def _create_progress_tracker(judge: Judge) -> ProgressTracker:
    return partial(track_progress, engine=judge.engine)


def _print_reports(
    reports: Sequence[Any], as_json: bool, format_report: Callable[[Any], str] = str, **totals: object
) -> None:
    """Print `reports`. With `as_json`, print the only report, or `totals` with every report by rule."""
    reports_by_rule = {report.rule: report.as_json() for report in reports}
    value = reports_by_rule[reports[0].rule] if len(reports) == 1 else totals | {"rules": reports_by_rule}
    print_result(value, ["\n\n".join(map(format_report, reports))], as_json)


def grade_rules(
    file: OptionalInputFile = None,
    /,
    *,
    options: DatasetOptions = DatasetOptions(),
    min_accuracy: Annotated[Fraction, Parameter(help="Exit 1 if accuracy is below this.")] = None,
    min_coverage: Annotated[Fraction, Parameter(help="Exit 1 if coverage is below this.")] = None,
    report: Annotated[FilePath, Parameter(help="Write an .html page with plots and misclassified rows.")] = None,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> int:
    r"""Measure rules against labelled rows.

    Coverage is the fraction of rows that were decided, and accuracy is the fraction of those that were correct.

    For example:
      adjudge grade labelled.xlsx --column body --rules rules.toml \
          --label team=correct_team --model local/learned --report grades.html

    Returns:
        The exit code.

    Raises:
        InputError: A flag or the input is invalid.
    """
    datasets = options.load_datasets(file, "grade")
    if report and report.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--report must name an .html file; got {report}.")
    write_page = options.create_writer(file, report, "--report", overwrite) if report else None
    with options.open_judge(file) as judge:
        results = [_grade_dataset(judge, dataset) for dataset in datasets]
    notes = [_SELECTION_BIAS_NOTE] if any(dataset.has_selection_bias for dataset in datasets) else []
    for note in notes:
        print_stderr(note)
    _print_reports(results, as_json, _format_grade_report)
    if write_page:
        from adjudge.server.viewer.report import html_report

        write_page(html_report(*results, notes=notes))
        print_stderr(f"Wrote {report}.")
    violations = [line for result in results for line in _iter_violations(result, min_accuracy, min_coverage)]
    for violation in violations:
        print_stderr(violation)
    return 1 if violations or any(result.failed for result in results) else 0


def _grade_dataset(judge: Judge, dataset: LabelledDataset) -> Report[Any]:
    try:
        return grade_fixtures(judge.engine, dataset.task, dataset.fixtures, _create_progress_tracker(judge))
    except IncompleteRun as error:
        print_stderr(f"{dataset.key}: {error}")
        return cast(Report[Any], error.result)


def _format_grade_report(report: Report[Any]) -> str:
    """Return the text of `report`, followed by its first misclassified rows."""
    lines = [str(report)]
    for entry in report.misjudged[:_MAX_LISTED_MISCLASSIFICATIONS]:
        label, decision_id = Verdict("decided", entry.label), entry.judgments.decision_id
        lines.append(escape_text(f"  {entry.fixture.note}: {entry.verdict}, labelled {label} ({decision_id})"))
        for request in entry.judgments.evidence.requests[:1]:
            lines.append(f"    {escape_text(' '.join(format_state(request.state).split()), _MAX_EXCERPT_LENGTH)}")
    return "\n".join(lines)


def _iter_violations(report: Report[Any], min_accuracy: float | None, min_coverage: float | None) -> Iterator[str]:
    for metric, minimum in (("accuracy", min_accuracy), ("coverage", min_coverage)):
        value = getattr(report, metric)
        if minimum is not None and (value is None or value < minimum):
            value_text = "unknown" if value is None else f"{value:.1%}"
            yield f"{report.rule}: {metric} is {value_text}, and the minimum is {minimum:.1%}."


def certify_rules(
    file: OptionalInputFile = None,
    /,
    *,
    options: DatasetOptions = DatasetOptions(),
    max_error: Fraction = None,
    min_precision: Fraction = None,
    min_recall: Fraction = None,
    confidence: Annotated[float, FRACTION_PARAMETER] = 0.95,
    out: FilePath = None,
    skip_learned: bool = False,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> int:
    r"""Find thresholds that provably bound the error rate.

    The input must be a labelled random sample of new rows. Exit 1 if no thresholds meet the goal.

    For example:
      adjudge certify sample.xlsx --column body --rules rules.toml \
          --label team=correct_team --max-error 5% --out policy.json

    Args:
        file: The labelled rows.
        options: The shared flags.
        max_error: The maximum fraction of decided rows that are incorrect.
        min_precision: The minimum fraction of yes verdicts that are correct.
        min_recall: The minimum fraction of true cases that have a yes verdict.
        confidence: The probability with which the goal must be met.
        out: The output path of the policy, for run --policy.
        skip_learned: Omit the rows whose text the model was trained on.
        overwrite: Replace an edited output file.
        as_json: Report as JSON.

    Returns:
        The exit code.

    Raises:
        InputError: A flag or the input is invalid.
    """
    if max_error is None and min_precision is None and min_recall is None:
        raise InputError("Pass a goal, such as --max-error 5%. For a rare event, use --min-recall 80%.")
    datasets = options.load_datasets(file, "certify")
    goals = _assign_goals(datasets, Goal(max_error, min_precision, min_recall, confidence))
    write_policy = options.create_writer(file, out, "--out", overwrite) if out else None
    with options.open_judge(file) as judge:
        tracker = _create_progress_tracker(judge)
        results = [
            dataset.certify_rule(judge.engine, goal, skip_learned=skip_learned, track_progress=tracker)
            for dataset, goal in zip(datasets, goals, strict=True)
        ]
    policy = (
        Policy(rules={result.rule: result.policy.rules[result.rule] for result in results}) if all(results) else None
    )
    if write_policy and policy:
        write_policy(policy.to_json())
    coverage = min(result.coverage for result in results)
    _print_reports(results, as_json, certified=all(results), coverage=coverage, policy=policy)
    overlapping_results = [result for result in results if result.learned and result.labels]
    if skip_learned:
        for result in overlapping_results:
            print_stderr(f"{result.rule}: excluded {format_count(result.learned, 'row')} that the model learned from.")
    elif overlapping_results:
        print_stderr("To certify on the other rows, add --skip-learned.")
    if out and policy:
        values = {name: getattr(options.models, name) for name in CERTIFIED_MODEL_FIELDS} | {"policy": str(out)}
        flags = " ".join(f"{format_flag(name)} {shlex.quote(value)}" for name, value in values.items() if value)
        print_stderr(f"Wrote {out}. To apply it, run the same rules and columns with: {flags}")
    elif out:
        print_stderr(f"{out} was not written{', as it needs every rule to be certified' if any(results) else ''}.")
    return 0 if policy else 1


def _assign_goals(datasets: Sequence[LabelledDataset], goal: Goal) -> list[Goal]:
    """Apply precision and recall only to conditions, so that one policy can cover every kind of rule."""
    condition_keys = {dataset.key for dataset in datasets if is_condition(dataset.task.rules.specs[dataset.key])}
    error_goal = replace(goal, min_precision=None, min_recall=None)
    other_keys = [dataset.key for dataset in datasets if dataset.key not in condition_keys]
    if other_keys and goal != error_goal and (goal.max_error is None or not condition_keys):
        hint = f'"{other_keys[0]}" takes only --max-error.'
        raise InputError(f"--min-precision and --min-recall are for yes/no rules. {hint}")
    return [goal if dataset.key in condition_keys else error_goal for dataset in datasets]


def train_model(
    file: OptionalInputFile = None,
    /,
    *,
    options: TrainingOptions = TrainingOptions(),
    out: Annotated[Path, Parameter(metavar="DIRECTORY", help="A new directory, or a learned model to extend.")],
    as_json: JsonFlag = False,
) -> None:
    r"""Fit the embedded model to labelled rows.

    --model names the base model, which must be embedded. No hosted model is called.

    For example:
      adjudge learn --from-reviews --out learned
      adjudge learn labelled.xlsx --column body --rules rules.toml \
          --label team=correct_team --out learned
    """
    from adjudge.quality.training import train_heads

    models = replace(options.models, model=_get_base_model_name(options.models), no_cache=True)
    datasets = options.load_datasets(file, "learn")
    with models.create_judge() as judge:
        reports = train_heads(judge.engine.model, datasets, out, track_progress=_create_progress_tracker(judge))
    if any(dataset.has_selection_bias for dataset in datasets):
        print_stderr(_SELECTION_BIAS_NOTE)
    _print_reports(reports, as_json, accuracy=min(report.accuracy for report in reports))
    print_stderr(f"Wrote {out}. Use it with: --model {shlex.quote(reports[0].model)}")


def _get_base_model_name(models: ModelOptions) -> str:
    """Return the embedded model to train on. A hosted ADJUDGE_MODEL is for other commands, and is ignored."""
    name = models.model or get_default_embedded_model_name()
    if models.base_url or models.escalate_to or models.escalate_base_url or not is_embedded_model_name(name):
        raise InputError(
            "learn fits the embedded model to your labels, and never calls another model. "
            "Omit a hosted --model, --base-url and --escalate-to."
        )
    return name


def record_reviews(
    file: InputFile,
    /,
    *,
    location: LedgerOptions = LedgerOptions(),
    label: LabelFlag = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    checked: Annotated[bool, Parameter(help="You checked every row, so an unchanged answer is correct.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Record the corrections that you made in a run's output.

    Rows are matched by their decision ids. Run it in the directory where you ran adjudge run.

    If you corrected the answer columns:
      adjudge review judged.xlsx --label team --label refund --checked
    If you added a column:
      adjudge review judged.xlsx --label "team=Correct team"

    Raises:
        InputError: A flag, a label or a decision id is invalid.
    """
    label = label or []
    expected_columns = [value.split("=", 1)[-1] for value in label]
    with (
        location.open_ledger() as ledger,
        open_table(file, sheet=sheet, expected_columns=expected_columns, encoding=encoding) as table,
    ):
        for note in table.notes:
            print_stderr(note)
        _require_id_columns(table, label)
        columns = _parse_label_flags(label, find_judged_keys(table.columns) or None)
        try:
            readers = [CorrectionReader(ledger, table, key, column, checked) for key, column in columns.items()]
            reviews = [review for reader in readers for review in reader.iter_corrections()]
            recorded_count = ledger.add_reviews(reviews)
        except InputError as error:
            raise InputError(f"{error} No review was recorded.") from None
    counts = {reason: sum(reader.excluded_counts[reason] for reader in readers) for reason in _EXCLUSION_MESSAGES}
    counts["repeated"] = len(reviews) - recorded_count
    exclusion_messages = [_EXCLUSION_MESSAGES[reason].format(count) for reason, count in counts.items() if count]
    lines = [f"Recorded {format_count(recorded_count, 'review')}.", *exclusion_messages]
    print_result({"recorded": recorded_count} | counts, lines, as_json)


def _require_id_columns(table: Table, label_values: Sequence[str]) -> None:
    columns = set(map(normalize_name, table.columns))
    for key in (value.partition("=")[0] for value in label_values):
        if normalize_name(f"{key}_status") in columns and normalize_name(f"{key}_decision_id") not in columns:
            raise InputError(
                f'{table.name} has no column "{key}_decision_id", which links each row to its decision. '
                "Restore it, or pass this file to grade or learn with a separate label column."
            )
