"""Convert label columns to datasets for `grade`, `certify` and `learn`, and to reviews for the ledger."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

from adjudge.batch.rows import ColumnSelection, TableSubjects, require_value
from adjudge.batch.runner import emit_warning
from adjudge.core.errors import InputError
from adjudge.core.formatting import escape_text, format_option
from adjudge.core.policy import Policy
from adjudge.expressions import validate_sync_function
from adjudge.ledger.ledger import Ledger
from adjudge.ledger.reviews import ReviewRequest
from adjudge.quality.datasets import Fixture, group_fixtures_by_rule
from adjudge.quality.grading import LabelledDataset, drop_other_certificates
from adjudge.quality.statistics import has_significant_difference
from adjudge.rules.builders import Rule, as_rule
from adjudge.rules.labels import Label, parse_labels
from adjudge.runtime.engine import Engine
from adjudge.runtime.task import Task, declare_rule_names
from adjudge.tables import Table
from adjudge.tables.columns import CellError, as_text, normalize_name

type LabelColumns = str | Mapping[str, str] | None

type _StatusCounts = Counter[tuple[bool, str]]
"""Row counts by whether the row has a label, and by its status in an earlier run."""


def build_datasets(
    purpose: str, rules: Any, source: Any, policy: Policy, selection: ColumnSelection, label: LabelColumns
) -> list[LabelledDataset]:
    """Convert the arguments of the library's `grade`, `certify` or `learn` to datasets.

    Args:
        purpose: The name of the calling function.
        rules: One rule, or for `learn` a mapping of rules by key.
        source: Fixtures or a DataFrame.
        policy: The judge's policy.
        selection: The input, id and owner columns of a DataFrame.
        label: The label columns of a DataFrame.

    Returns:
        One dataset for each rule.

    Raises:
        InputError: A keyword does not apply to `source`, or a column or label is invalid.
    """
    has_keys = purpose == "learn" and isinstance(rules, Mapping)
    if has_keys:
        declare_rule_names(rules)
    else:
        rule = as_rule(rules)
        rules = {rule.label: rule}
    # An existing certificate must not prevent a new certification or training.
    policy = policy if purpose == "grade" else policy.drop_certificates()
    # Check the type, because reading `columns` of a lazy frame can run its query.
    if hasattr(type(source), "columns"):
        return _build_frame_datasets(purpose, rules, source, policy, selection, label)
    for keyword, value in {"label": label, **vars(selection)}.items():
        if value is not None and keyword != "seen_as":
            raise InputError(
                f"{keyword}= names a column of a DataFrame, but {purpose}() got a {type(source).__name__}. "
                f"Pass a DataFrame, or Fixture objects without {keyword}=."
            )
    projection = None if selection.seen_as is None else validate_sync_function(selection.seen_as, "seen_as")
    fixtures_by_key = group_fixtures_by_rule(rules, source) if has_keys else {key: list(source) for key in rules}
    create_task = partial(Engine.create_task, policy=policy, projection=projection, purpose=purpose)
    return [LabelledDataset(key, create_task({key: rules[key]}), fixtures) for key, fixtures in fixtures_by_key.items()]


def _build_frame_datasets(
    purpose: str, rules: Mapping[str, Any], frame: Any, policy: Policy, selection: ColumnSelection, label: LabelColumns
) -> list[LabelledDataset]:
    from adjudge.tables.dataframe import DataFrameTable

    table = DataFrameTable(frame)
    if label is None:
        raise InputError(f"{purpose}() needs the label column of a DataFrame. Name it with label=.")
    if not isinstance(label, Mapping):
        label = dict.fromkeys(rules, label) if len(rules) == 1 else {}
    if not rules or set(label) != set(rules):
        example = ", ".join(f'"{key}": ...' for key in rules)
        raise InputError(f"label= must name one column for each rule, as in {{{example}}}.")
    subjects = TableSubjects(table, selection, [label[key] for key in rules], key_columns=table.get_scalar_columns())
    hint = "Put the labels in a separate column, and name that with label=."
    datasets = list(iter_table_datasets(purpose, rules, rules, subjects, policy, lambda _key, _column: hint))
    for dataset, column in zip(datasets, subjects.label_columns, strict=True):
        if dataset.has_selection_bias and purpose != "certify":
            emit_warning(f'The labels in "{column}" over-represent uncertain rows, so the metrics are biased.')
    return datasets


def iter_table_datasets(
    purpose: str,
    rules: Mapping[str, Rule[Any]],
    labelled_keys: Iterable[str],
    subjects: TableSubjects,
    policy: Policy,
    format_hint: Callable[[str, str], str],
) -> Iterator[LabelledDataset]:
    """Convert the label columns of a file or a DataFrame to datasets. Rows with a blank label are omitted.

    Args:
        purpose: "grade", "certify" or "learn".
        rules: Every rule by key, including any that has no label column.
        labelled_keys: The rule key of each of `subjects.label_columns`.
        subjects: The rows.
        policy: The thresholds and certificates.
        format_hint: Maps a rule key and a column of model answers to the hint for the error.

    Yields:
        One dataset for each of `labelled_keys`.

    Raises:
        InputError: A label column is an output column of a run, is empty, or has an invalid label.
    """
    judged_keys = [normalize_name(key) for key in find_judged_keys(subjects.table.columns)]
    for key, column in zip(labelled_keys, subjects.label_columns, strict=True):
        if normalize_name(column).removesuffix("_best") in judged_keys:
            raise InputError(f'"{column}" contains a model\'s answers, not labels. {format_hint(key, column)}')
        task = subjects.create_task({key: rules[key]}, drop_other_certificates(policy, key, rules), purpose)
        yield _build_table_dataset(subjects, task, key, column, judged_keys)


def _build_table_dataset(
    subjects: TableSubjects, task: Task, key: str, column: str, judged_keys: list[str]
) -> LabelledDataset:
    table, normalized_key = subjects.table, normalize_name(key)
    is_same_rule = normalized_key in judged_keys
    columns_by_name = {normalize_name(name): name for name in table.columns}
    status_counts: list[tuple[str, _StatusCounts]] = [
        (columns_by_name.get(f"{judged_key}_status", ""), Counter())
        for judged_key in ([normalized_key] if is_same_rule else judged_keys)
    ]
    labelled_subjects, label_texts = [], {}
    for row_number, row in subjects.iter_numbered_rows():
        if type(cell := row[column]) is CellError:
            labelled_subjects.append(subjects.create_subject(row, row_number).copy_with_error(cell))
        elif label_text := _get_label_text(cell):
            labelled_subjects.append(subjects.create_subject(row, row_number))
            label_texts[row_number] = label_text
        for status_column, counts in status_counts:
            counts[row_number in label_texts, normalize_name(as_text(row.get(status_column)))] += 1
    if not label_texts:
        raise InputError(f'The column "{column}" of {table.name} has no labels: every cell is blank.')
    labels = parse_labels(task.rules.specs[key], _locate_label_texts(label_texts.items(), column, table.name))
    # A fixture needs a valid label. That of a row with a `CellError` is never compared, because the row fails.
    placeholder = next(iter(label_texts.values()))
    fixtures = [
        Fixture(subject, labels[label_texts.get(subject.row_number, placeholder)], subjects.format_row_name(subject))
        for subject in labelled_subjects
    ]
    has_bias = any(_has_selection_bias(counts, is_same_rule) for _, counts in status_counts)
    has_unlabelled_decided_rows = any(counts[False, "decided"] for _, counts in status_counts)
    return LabelledDataset(key, task, fixtures, subjects.input_columns, has_bias, has_unlabelled_decided_rows)


def _has_selection_bias(counts: _StatusCounts, is_same_rule: bool) -> bool:
    """Return whether labelled and unlabelled rows differ in the fraction that an earlier run left uncertain."""
    if is_same_rule and counts[True, "uncertain"] and not counts[True, "decided"]:
        return True
    return has_significant_difference(
        [[counts[has_label, status] for status in ("uncertain", "decided")] for has_label in (True, False)]
    )


def find_judged_keys(columns: Iterable[str]) -> list[str]:
    """Return the keys of the rules whose output columns are among `columns`."""
    return [name[: -len("_decision_id")] for name in columns if name.lower().endswith("_decision_id")]


def _get_label_text(cell: object) -> str:
    """Return a label cell as text, which is empty for a blank or NaN."""
    return "" if cell != cell else as_text(cell).strip()


def _locate_label_texts(label_texts: Iterable[tuple[int, str]], column: str, table_name: str) -> dict[str, str]:
    """Map each distinct label text to the location of its first occurrence, for error messages."""
    locations: dict[str, str] = {}
    for row_number, label_text in label_texts:
        if label_text not in locations:
            locations[label_text] = f'Row {row_number:,} of {table_name}, column "{column}"'
    return locations


def _find_matching_key(key: str, keys: Collection[str]) -> str | None:
    """Return the item of `keys` that matches `key`. The case of a header may have been changed after the run."""
    return key if key in keys else next((name for name in keys if normalize_name(name) == normalize_name(key)), None)


class _LabelCell(NamedTuple):
    row_number: int
    decision_id: str
    label_text: str
    is_in_answer_column: bool


class CorrectionReader:
    """Matches one rule's labels in the output of a run to the ledger's decisions.

    Args:
        ledger: The ledger that recorded the run.
        table: The output of the run, with a user's corrections.
        key: The rule's key.
        label_column: The rule's answer column, or a column that the user added.
        is_checked: Whether an unchanged answer counts as confirmed.

    Attributes:
        excluded_counts: The number of labels that are not recorded, by reason.
    """

    def __init__(self, ledger: Ledger, table: Table, key: str, label_column: str, is_checked: bool) -> None:
        column, id_column = (
            table.find_column(name, flag=format_option("label")) for name in (label_column, f"{key}_decision_id")
        )
        if normalize_name(column) == normalize_name(f"{key}_best"):
            raise InputError(f'"{column}" contains the model\'s most likely answers. Correct "{key}", or add a column.')
        self._ledger, self._table_name, self._key, self._is_checked = ledger, table.name, key, is_checked
        answer_column = _find_matching_key(key, table.columns)
        # With `is_checked`, a blank in an added column confirms the answer in the same row.
        fallback_column = answer_column if is_checked and answer_column else column
        cells = []
        for row_number, row in table.iter_numbered_rows():
            source_column = column if _get_label_text(row[column]) else fallback_column
            if label_text := _get_label_text(require_value(row[source_column])):
                decision_id = _get_label_text(row[id_column])
                cells.append(_LabelCell(row_number, decision_id, label_text, source_column == answer_column))
        self._cells = [cell for cell in cells if cell.decision_id]
        self.excluded_counts = Counter(unjudged=len(cells) - len(self._cells))
        locations = _locate_label_texts(
            ((cell.row_number, cell.label_text) for cell in self._cells), column, table.name
        )
        self._parse_labels = cache(lambda spec: parse_labels(spec, locations))

    def iter_corrections(self) -> Iterator[ReviewRequest]:
        """Yield the reviews to record, and count the other labels in `excluded_counts`."""
        first_labels: dict[str, tuple[int, Label]] = {}
        lookups = self._ledger.look_up_decisions([cell.decision_id for cell in self._cells])
        for cell, (is_erased, match) in zip(self._cells, lookups, strict=True):
            if is_erased:
                self.excluded_counts["erased"] += 1
                continue
            if match is None or not (key := _find_matching_key(self._key, match.decision.verdicts)):
                raise InputError(
                    f'Row {cell.row_number:,} of {self._table_name}: {self._ledger.name} has no "{self._key}" '
                    f'decision with the id "{escape_text(cell.decision_id, 60)}". '
                    f"Name the run's ledger with {format_option('ledger')}."
                )
            decision, previous_label = match.decision, match.get_label(key)
            label = self._parse_labels(decision.evidence.rules[key])[cell.label_text]
            first_row_number, first_label = first_labels.setdefault(decision.decision_id, (cell.row_number, label))
            if first_label != label:
                raise InputError(
                    f"Rows {first_row_number:,} and {cell.row_number:,} of {self._table_name} have the same "
                    f"decision id but two labels: {first_label!r} and {label!r}."
                )
            # An unedited cell in the answer column is the model's answer, not the user's.
            is_unedited = cell.is_in_answer_column and label == decision.verdicts[key].value
            if is_unedited and previous_label not in (None, label):
                self.excluded_counts["unchanged"] += 1
            elif is_unedited and previous_label is None and not self._is_checked:
                self.excluded_counts["untouched"] += 1
            else:
                yield ReviewRequest(decision.decision_id, key, label)
