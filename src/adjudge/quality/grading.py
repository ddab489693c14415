"""Grades or certifies one rule on a labelled dataset, for any source of rows."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

from adjudge.core.policy import Goal, Policy
from adjudge.quality.datasets import Fixture, ProgressTracker, judge_fixtures, skip_progress
from adjudge.quality.reports import Certificate, Report
from adjudge.runtime.engine import Engine
from adjudge.runtime.task import Task, declare_rule_names

_SELECTION_BIAS_REASON = (
    "These rows were selected for labelling by their verdicts, such as by being uncertain, so they are not "
    "representative. Label a random sample."
)


@dataclass(frozen=True)
class LabelledDataset:
    """One rule's task and fixtures: the input of `grade`, `certify` and `learn`.

    Attributes:
        key: The rule's key.
        task: The task that judges only this rule.
        fixtures: The labelled rows.
        columns: The table columns in the model's input, which a certificate records.
        has_selection_bias: Whether a row's verdict influenced whether it was labelled, so the sample is not random.
        has_unlabelled_decided_rows: Whether the rows are from a run's output in which some decided rows have no
            label, so that the labels may be only corrections.
    """

    key: str
    task: Task
    fixtures: list[Fixture[Any]]
    columns: tuple[str, ...] | None = None
    has_selection_bias: bool = False
    has_unlabelled_decided_rows: bool = False

    def certify_rule(
        self, engine: Engine, goal: Goal, *, skip_learned: bool = False, track_progress: ProgressTracker = skip_progress
    ) -> Certificate:
        """Find thresholds that meet `goal`. With `skip_learned`, exclude training rows instead of rejecting them."""
        from adjudge.quality.certification import certify_fixtures

        if self.has_selection_bias:
            return Certificate(self.key, goal, len(self.fixtures), reason=_SELECTION_BIAS_REASON)
        return certify_fixtures(engine, self.task, self.fixtures, goal, self.columns, skip_learned, track_progress)


def grade_fixtures[S](
    engine: Engine, task: Task, fixtures: Iterable[Fixture[S]], track_progress: ProgressTracker = skip_progress
) -> Report[S]:
    """Grade a task's only rule. If any row fails, raise `IncompleteRun` with the report on the other rows."""
    results = judge_fixtures(engine, task, fixtures, track_progress)
    (key,) = task.rules.rules
    learned_count = sum(entry.is_in_training_set(engine) for entry in results.entries)
    report = Report(key, results.entries, results.skipped_count, len(results.errors), learned_count)
    results.raise_if_incomplete(report)
    return report


def drop_other_certificates(policy: Policy, key: str, keys: Collection[str]) -> Policy:
    """Return `policy` without the certificates of the other rules in `keys`, which separate tasks judge."""
    declare_rule_names(keys)
    other_keys = {name for name in policy.certificates if name != key and name in keys}
    return replace(policy, rules={name: policy.rules[name] for name in policy.rules if name not in other_keys})
