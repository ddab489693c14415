"""The results of `grade`, `certify` and `learn`, and their text and JSON forms."""

import html
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from typing import Any

from adjudge.core.errors import RuleError
from adjudge.core.evidence import Verdict
from adjudge.core.formatting import escape_text, format_count, format_truncated_list
from adjudge.core.policy import Goal, Policy
from adjudge.quality.datasets import GradedFixture
from adjudge.quality.statistics import compute_confidence_interval

_MAX_LISTED_CONFUSIONS = 8
_MAX_LISTED_CLASSES = 12
_COUNT_FIELDS = ("total", "decided", "abstentions", "correct", "skipped", "failed", "learned")
_RATE_FIELDS = ("accuracy", "accuracy_interval", "coverage", "coverage_interval", "constant_accuracy")
_CONDITION_FIELDS = ("true_positives", "true_negatives", "false_positives", "false_negatives", "precision", "recall")


@dataclass(frozen=True, repr=False)
class Report[S]:
    """The result of `grade`: how a rule performed on labelled rows. Print it for a summary.

    Attributes:
        rule: The rule's key.
        entries: Every judged fixture, in input order, with its `fixture`, `label`, `judgment` and `verdict`.
        skipped: The number of blank fixtures, which were not judged.
        failed: The number of fixtures that failed. It is nonzero only in the `result` of an `IncompleteRun`.
        learned: The number of entries that the model was trained on.
    """

    rule: str
    entries: Sequence[GradedFixture[S]]
    skipped: int = 0
    failed: int = 0
    learned: int = 0

    @property
    def total(self) -> int:
        """The number of judged fixtures."""
        return len(self.entries)

    @cached_property
    def abstained(self) -> list[GradedFixture[S]]:
        """The entries whose verdict is uncertain."""
        return [entry for entry in self.entries if not entry.evaluation.is_decided]

    @cached_property
    def misjudged(self) -> list[GradedFixture[S]]:
        """The decided entries whose verdict differs from their label."""
        return [entry for entry in self.entries if entry.verdict.value not in (None, entry.label)]

    @property
    def abstentions(self) -> int:
        """The number of uncertain entries."""
        return len(self.abstained)

    @property
    def decided(self) -> int:
        """The number of decided entries."""
        return self.total - self.abstentions

    @property
    def correct(self) -> int:
        """The number of decided entries whose verdict equals their label."""
        return self.decided - len(self.misjudged)

    @property
    def accuracy(self) -> float | None:
        """The fraction of decided entries that are correct, or `None` if none was decided."""
        return _compute_fraction(self.correct, self.decided)

    @property
    def coverage(self) -> float:
        """The fraction of entries that were decided."""
        return _compute_fraction(self.decided, self.total) or 0.0

    @property
    def accuracy_interval(self) -> tuple[float, float]:
        """The exact binomial 95% confidence interval of `accuracy`."""
        return compute_confidence_interval(self.correct, self.decided)

    @property
    def coverage_interval(self) -> tuple[float, float]:
        """The exact binomial 95% confidence interval of `coverage`."""
        return compute_confidence_interval(self.decided, self.total)

    @property
    def constant_accuracy(self) -> float | None:
        """The accuracy on the decided entries of always answering with their most frequent label."""
        label_counts = Counter(entry.label for entry in self.entries if entry.evaluation.is_decided)
        return _compute_fraction(max(label_counts.values(), default=0), self.decided)

    @cached_property
    def confusion(self) -> Mapping[str, Mapping[str, int]]:
        """The confusion matrix: entry counts by label, then by verdict."""
        confusion_matrix: dict[str, Counter[str]] = {}
        for entry in self.entries:
            confusion_matrix.setdefault(str(Verdict("decided", entry.label)), Counter())[str(entry.verdict)] += 1
        return {label: dict(verdict_counts) for label, verdict_counts in confusion_matrix.items()}

    @property
    def is_condition(self) -> bool:
        """Whether the rule is a yes/no rule. For other rules, the true and false counts are 0."""
        return any(isinstance(entry.label, bool) for entry in self.entries[:1])

    @property
    def true_positives(self) -> int:
        """The number of entries labelled true and judged true."""
        return self._get_confusion_count("true", "true")

    @property
    def true_negatives(self) -> int:
        """The number of entries labelled false and judged false."""
        return self._get_confusion_count("false", "false")

    @property
    def false_positives(self) -> int:
        """The number of entries labelled false and judged true."""
        return self._get_confusion_count("false", "true")

    @property
    def false_negatives(self) -> int:
        """The number of entries labelled true and judged false."""
        return self._get_confusion_count("true", "false")

    @property
    def precision(self) -> float | None:
        """The fraction of true verdicts that are correct, or `None` if there are none."""
        return _compute_fraction(self.true_positives, self.true_positives + self.false_positives)

    @property
    def recall(self) -> float | None:
        """The fraction of entries labelled true that were judged true. An uncertain verdict counts as an error."""
        return _compute_fraction(self.true_positives, sum(self.confusion.get("true", {}).values()))

    @property
    def findings(self) -> tuple[str, ...]:
        """Warnings about what the metrics may conceal, such as a class that is never predicted."""
        return tuple(_iter_findings(self))

    def as_json(self) -> dict[str, Any]:
        """Convert the report to the form that `adjudge grade --json` prints.

        Returns:
            The counts, rates, confusion matrix and findings, and a summary of each misjudged or abstained entry.
        """
        condition_fields = _CONDITION_FIELDS if self.is_condition else ()
        field_names = ("rule", *_COUNT_FIELDS, *_RATE_FIELDS, *condition_fields, "confusion", "findings")
        entry_lists = {name: list(map(_serialize_entry, getattr(self, name))) for name in ("misjudged", "abstained")}
        return {name: getattr(self, name) for name in field_names} | entry_lists

    def __str__(self) -> str:
        return "\n".join(map(escape_text, _iter_report_lines(self)))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"

    def _get_confusion_count(self, label: str, verdict: str) -> int:
        return self.confusion.get(label, {}).get(verdict, 0) if self.is_condition else 0


def _compute_fraction(numerator: int, denominator: int) -> float | None:
    return numerator / denominator if denominator else None


def _serialize_entry(entry: GradedFixture[Any]) -> dict[str, object]:
    metadata = {"note": entry.fixture.note, "decision_id": entry.judgments.decision_id}
    return metadata | {"expected": entry.label, "value": entry.verdict.value}


def _iter_findings(report: Report[Any]) -> Iterator[str]:
    if report.learned:
        yield f"The model learned from {report.learned:,} of these rows, which inflates its accuracy."
    if not report.decided:
        yield "The rule decided nothing. Reword it, relax the policy, or train the model with `learn`."
        return
    predicted_labels = {verdict for verdict_counts in report.confusion.values() for verdict in verdict_counts}
    for label, verdict_counts in report.confusion.items():
        if label not in predicted_labels and (report.is_condition or len(report.confusion) <= _MAX_LISTED_CONFUSIONS):
            label_text = {"true": "yes", "false": "no"}[label] if report.is_condition else f'"{label}"'
            count_text = format_count(sum(verdict_counts.values()), "row")
            yield f"The rule never predicts {label_text}, although that is the label of {count_text}."
    if len(report.confusion) == 1:
        yield "Every label is the same, so these rows cannot show that the rule distinguishes between classes."
    elif (report.accuracy or 0) <= (constant_accuracy := report.constant_accuracy or 0):
        accuracy_text = f"{constant_accuracy:.1%}"
        yield f"On the decided rows, the rule does no better than a constant answer, which scores {accuracy_text}."


def _iter_report_lines(report: Report[Any]) -> Iterator[str]:
    excluded_counts = {"blank": report.skipped, "failed": report.failed}
    excluded_text = "".join(f", {count:,} {reason}" for reason, count in excluded_counts.items() if count)
    yield f"{report.rule}: {format_count(report.total, 'labelled row')}{excluded_text}"
    yield f"  coverage  {_format_rate(report.coverage, report.coverage_interval)}, {report.abstentions:,} uncertain"
    if report.accuracy is not None:
        error_count = len(report.misjudged)
        yield f"  accuracy  {_format_rate(report.accuracy, report.accuracy_interval)}, {error_count:,} incorrect"
    if report.is_condition:
        for label, counts in sorted(report.confusion.items(), reverse=True):
            count_texts = (f"{counts.get(verdict, 0):,} {verdict}" for verdict in ("true", "false", "uncertain"))
            yield f"  labelled {label}: {', '.join(count_texts)}"
    else:
        error_counts = Counter((entry.label, entry.verdict.value) for entry in report.misjudged)
        for (expected, verdict), count in error_counts.most_common(_MAX_LISTED_CONFUSIONS):
            yield f"  {count:,} labelled {expected} but judged {verdict}"
    yield from report.findings


def _format_rate(rate: float, bounds: tuple[float, float]) -> str:
    return f"{rate:.1%} (95% interval {bounds[0]:.1%} to {bounds[1]:.1%})"


@dataclass(frozen=True, repr=False)
class Certificate:
    """The result of `certify`: thresholds that meet a goal, or the reason for a refusal. It is true if certified.

    Attributes:
        rule: The rule's key.
        goal: The bounds and the confidence that were requested.
        labels: The number of distinct labelled rows that were used.
        coverage: The fraction of those rows that the selected thresholds decided.
        error: The fraction of the decided rows that were incorrect, or `None` after a refusal.
        reason: The reason for a refusal.
        more_labels: After a refusal, an estimate of how many more labels would be enough, if any number would.
        caveat: A warning about certified thresholds, such as that they produce no true verdict.
        learned: The number of rows that the model was trained on. A certificate never uses them.
    """

    rule: str
    goal: Goal
    labels: int
    coverage: float = 0.0
    error: float | None = None
    reason: str | None = None
    more_labels: int | None = None
    caveat: str | None = None
    learned: int = 0
    _policy: Policy | None = None

    @property
    def certified(self) -> bool:
        """Whether thresholds that meet the goal were found."""
        return self._policy is not None

    @property
    def policy(self) -> Policy:
        """The certified policy. After a refusal, this raises `RuleError`, so that no default is used by mistake."""
        if self._policy is None:
            raise RuleError(f'"{self.rule}" is not certified, so it has no policy. {self.reason}')
        return self._policy

    def as_json(self) -> dict[str, object]:
        """Convert the certificate to the form that `adjudge certify --json` prints.

        Returns:
            The fields, `certified`, and `policy`, which is `None` after a refusal.
        """
        values = {field.name.removeprefix("_"): getattr(self, field.name) for field in fields(self)}
        return {"rule": self.rule, "certified": self.certified} | values

    def __bool__(self) -> bool:
        return self.certified

    def __str__(self) -> str:
        if self._policy is None:
            return escape_text(f"{self.rule}: not certified. {self.reason}")
        rule_policy = self._policy.rules[self.rule]
        thresholds_text = ", ".join(f"{name} {value:g}" for name, value in rule_policy.thresholds.items())
        return (
            f"{escape_text(self.rule)}: certified. For data like this sample, {self.goal}.\n"
            f"  {thresholds_text}\n"
            f"  On {format_count(self.labels, 'distinct labelled row')}: {self.coverage:.1%} decided, "
            f"{self.error:.1%} of those incorrect"
        ) + (f"\n  {self.caveat}" if self.caveat else "")

    __repr__ = __str__


@dataclass(frozen=True)
class ValidationMetrics:
    """One model's performance on the labelled rows of `learn`.

    Attributes:
        accuracy: The accuracy of the most probable answer, over all rows.
        coverage: The fraction of rows that the policy decides.
        decided_accuracy: The accuracy on those rows, or `None` if there are none.
        rows: The number of rows that were measured.
    """

    accuracy: float
    coverage: float
    decided_accuracy: float | None
    rows: int

    def __str__(self) -> str:
        coverage_text = f"decides {self.coverage:.1%}"
        if self.decided_accuracy is not None:
            coverage_text += f", and {self.decided_accuracy:.1%} of those are correct"
        return f"accuracy {self.accuracy:.1%} on {self.rows:,} rows; {coverage_text}"


@dataclass(frozen=True)
class LearningReport:
    """The result of `learn` for one rule. Print it for a summary.

    Attributes:
        rule: The rule's key.
        model: The learned model's name, to pass to `Judge`.
        total: The number of distinct rows that were used.
        skipped: The number of rows that were excluded because they are blank or predicates decided them.
        duplicates: The number of rows that were excluded as duplicates.
        before: The base model's `accuracy`, `coverage`, `decided_accuracy` and number of `rows` measured.
        after: The same metrics for the learned model, cross-validated.
        kept_plain: Whether no head outperformed the base model, which therefore still answers this rule.
        uses_entailment: Whether answers need the base model. If not, they need only embeddings, which is much faster.
        unlabelled: The options or levels that had no labels.
    """

    rule: str
    model: str
    total: int
    skipped: int
    duplicates: int
    before: ValidationMetrics
    after: ValidationMetrics
    kept_plain: bool
    uses_entailment: bool
    unlabelled: tuple[str, ...]

    @property
    def accuracy(self) -> float:
        """The learned model's cross-validated accuracy, over all rows."""
        return self.after.accuracy

    def as_json(self) -> dict[str, Any]:
        """Convert the report to the form that `adjudge learn --json` prints.

        Returns:
            `accuracy` and the fields.
        """
        return {"accuracy": self.accuracy, **asdict(self)}

    def __str__(self) -> str:
        return "\n".join(map(escape_text, self._iter_lines()))

    def _iter_lines(self) -> Iterator[str]:
        excluded_counts = {"repeated": self.duplicates, "blank or decided by code": self.skipped}
        excluded_text = "".join(f", excluding {count:,} {reason}" for reason, count in excluded_counts.items() if count)
        yield f"{self.rule}: {self.total:,} labelled rows{excluded_text}"
        yield f"  before  {self.before}"
        if self.kept_plain:
            yield "  No trained head outperformed the base model, so the base model is used for this rule."
            return
        yield f"  after   {self.after} (cross-validated)"
        if self.unlabelled:
            classes_text = format_truncated_list(self.unlabelled, _MAX_LISTED_CLASSES, str)
            yield f"  These had no labels, so a row that is predicted as one is uncertain: {classes_text}"
