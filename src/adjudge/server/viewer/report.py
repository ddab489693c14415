"""Grading reports as one HTML file, with no scripts and no external resources."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from importlib.resources import files
from statistics import fmean
from typing import Any, NamedTuple

from adjudge.core.errors import InputError
from adjudge.core.evidence import Verdict
from adjudge.core.policy import Goal
from adjudge.core.questions import ChoiceAnswer, NoulAnswer, RuleSpec, ScoreAnswer
from adjudge.quality.datasets import GradedFixture
from adjudge.quality.reports import Report
from adjudge.quality.statistics import compute_confidence_interval
from adjudge.rules.evaluation import get_top_label
from adjudge.rules.explanation import format_model_name, iter_decisive_leaves
from adjudge.rules.labels import get_valid_labels
from adjudge.server.viewer.view_models import (
    build_rule_trees,
    create_jinja_environment,
    format_state_fields,
    get_probability_or_confidence,
    get_rule_thresholds,
)

_BIN_COUNT = 10
_ERROR_AXIS_LIMITS = (0.04, 0.1, 0.2, 0.4, 0.6, 0.8, 1.0)
_MAX_MISCLASSIFICATIONS = 10


def html_report(*reports: Report[Any], notes: Iterable[str] = ()) -> str:
    """Render grading reports as one self-contained HTML page.

    For each rule, the page plots error against coverage and reliability, tabulates labels against verdicts, and
    quotes the worst misjudged rows. It therefore contains data from the fixtures.

    Args:
        *reports: One or more results of `grade`.
        notes: Paragraphs to display above the reports. Markup in them is escaped.

    Returns:
        The HTML document, to be saved as UTF-8.

    Raises:
        InputError: `reports` is empty, or contains a value that is not a `Report`.
    """
    if not reports or not all(isinstance(report, Report) for report in reports):
        type_names = ", ".join(type(report).__name__ for report in reports)
        raise InputError(
            "reports must be one or more results of grade, as separate arguments: html_report(a, b); "
            f"got {type_names or 'no arguments'}."
        )
    sections = [(report, ReportSection(report) if report.entries else None) for report in reports]
    stylesheet = files("adjudge.server.viewer").joinpath("static/viewer.css").read_text(encoding="utf-8")
    template = create_jinja_environment().get_template("report.html")
    return template.render(sections=sections, notes=list(notes), stylesheet=stylesheet)


class PlotPoint(NamedTuple):
    """A proportion `y` of `row_count` rows, with the bounds of its 95% confidence interval."""

    x: float
    y: float
    lower_bound: float
    upper_bound: float
    row_count: int


class Misclassification:
    """A fixture whose decided verdict differs from its label."""

    def __init__(self, entry: GradedFixture[Any]) -> None:
        evidence = entry.judgments.evidence
        self.note = entry.fixture.note or entry.judgments.decision_id
        self.label = Verdict("decided", entry.label)
        self.fields = format_state_fields(evidence.requests[0].state if evidence.requests else None)
        (self.tree,) = build_rule_trees(evidence).values()


class ReportSection:
    """The plots and tables of one rule. `current_point` is `None` if the report's policy decided no row."""

    def __init__(self, report: Report[Any]) -> None:
        requests = (request for entry in report.entries for request in entry.judgments.evidence.requests)
        first_entry, misclassified_entries = report.entries[0], report.misjudged
        self.spec = first_entry.evaluation.spec
        self.models = list(dict.fromkeys(map(format_model_name, requests)))
        self.thresholds = get_rule_thresholds(self.spec, first_entry.evaluation.policy)
        self.is_cascade = first_entry.judgments.evidence.escalates_to is not None
        self.labels = [str(Verdict("decided", label)) for label in get_valid_labels(self.spec)]
        self.error_curve = _compute_error_curve(self.spec, report.entries)
        self.current_point = (
            _build_point(report.coverage, len(misclassified_entries), report.decided) if report.decided else None
        )
        points = [*(point for point, _ in self.error_curve), *filter(None, [self.current_point])]
        self.error_axis_limit = _select_error_axis_limit(points)
        self.reliability_curve = _compute_reliability_curve(report.entries)
        worst_entries = sorted(misclassified_entries, key=_compute_error_severity, reverse=True)[
            :_MAX_MISCLASSIFICATIONS
        ]
        self.misclassifications = list(map(Misclassification, worst_entries))


def _build_point(x: float, positive_count: int, row_count: int) -> PlotPoint:
    return PlotPoint(x, positive_count / row_count, *compute_confidence_interval(positive_count, row_count), row_count)


def _compute_error_curve(
    spec: RuleSpec, entries: Sequence[GradedFixture[Any]]
) -> list[tuple[PlotPoint, dict[str, float]]]:
    """Return error rate against coverage, in order of coverage, with the strictest thresholds for each point."""
    # This module imports numpy, which `from adjudge import *` must not load.
    from adjudge.quality.risk_control import CalibrationExample, build_policy_sequences, sweep_thresholds

    policies = build_policy_sequences(spec, Goal(max_error=0.05))[0].policies
    examples = [CalibrationExample(entry.judgments.evidence, {entry.label: 1}) for entry in entries]
    (counts,) = sweep_thresholds(examples, [policies])
    curve = {}
    decided_counts, error_counts = map(int, counts.decided_count[1]), map(int, counts.error_count[1])
    for decided_count, error_count, policy in zip(decided_counts, error_counts, policies, strict=True):
        if decided_count and (decided_count, error_count) not in curve:
            point = _build_point(decided_count / len(entries), error_count, decided_count)
            curve[decided_count, error_count] = point, get_rule_thresholds(spec, policy)
    return list(curve.values())


def _select_error_axis_limit(points: Sequence[PlotPoint]) -> float:
    # Only the interval at the highest coverage must fit: a point with few rows has a very wide interval.
    max_error_rate = max([*(point.y for point in points), max(points).upper_bound]) if points else 1.0
    return next(limit for limit in _ERROR_AXIS_LIMITS if max_error_rate <= limit)


def _compute_reliability_curve(entries: Sequence[GradedFixture[Any]]) -> list[PlotPoint]:
    """Return observed frequency against predicted probability. The curve of a compound rule is empty."""
    bins = defaultdict(list)
    for probability, is_positive in filter(None, map(_get_calibration_sample, entries)):
        bins[min(math.floor(probability * _BIN_COUNT), _BIN_COUNT - 1)].append((probability, is_positive))
    columns = (zip(*samples, strict=True) for samples in bins.values())
    return sorted(_build_point(fmean(predictions), sum(outcomes), len(outcomes)) for predictions, outcomes in columns)


def _get_calibration_sample(entry: GradedFixture[Any]) -> tuple[float, bool] | None:
    """Return the probability of yes, or of the top option or level, and whether that outcome is the label."""
    match entry.evaluation.answer:
        case NoulAnswer(probability):
            return probability, entry.label is True
        case ChoiceAnswer(probabilities=option_probabilities):
            return max(option_probabilities.values()), get_top_label(entry.evaluation) == entry.label
        case ScoreAnswer(probabilities=level_probabilities):
            return max(level_probabilities), get_top_label(entry.evaluation) == entry.label
    return None


def _compute_error_severity(entry: GradedFixture[Any]) -> tuple[int, float]:
    """Return the distance in levels from the label, and the minimum confidence of the decisive answers."""
    level_distance, confidences = 0, []
    if isinstance(entry.evaluation.answer, ScoreAnswer):
        levels = get_valid_labels(entry.evaluation.spec)
        level_distance = abs(levels.index(entry.label) - levels.index(entry.verdict.value))
    for leaf in iter_decisive_leaves(entry.evaluation):
        if leaf.answer is not None:
            value = get_probability_or_confidence(leaf)
            confidences.append(abs(2 * value - 1) if isinstance(leaf.answer, NoulAnswer) else value)
    return level_distance, min(confidences, default=1.0)
