"""Fixtures, which are subjects with a known label: how they are judged, grouped by rule and built from reviews."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from adjudge.core.errors import BlankSubject, IncompleteRun, InputError
from adjudge.core.evidence import CodeRecord, Recorded, Verdict
from adjudge.core.questions import ChoiceQuestion, CodeSpec, QuestionSpec, RuleSpec, ScoreQuestion, iter_leaves
from adjudge.ledger.reviews import ReviewedDecision
from adjudge.rules.builders import Condition, Rule, Scale, Selection
from adjudge.rules.evaluation import EvaluationNode, to_verdict
from adjudge.rules.judgments import Judgment, Judgments
from adjudge.rules.labels import Label, convert_value_to_label
from adjudge.rules.ruleset import compute_rule_fingerprint
from adjudge.runtime.engine import Engine
from adjudge.runtime.scheduling import ResultStream
from adjudge.runtime.task import Task

type ProgressTracker = Callable[[Iterable[Any], int], AbstractContextManager[Iterable[Any]]]
"""Wraps a stream of one result per row, given the row count, to report progress as it is consumed."""

type MultiRuleFixtures[S] = Mapping[str, Iterable[Fixture[S]]] | Iterable[Fixture[S]]
"""Fixtures by rule key, or fixtures whose `expected` maps some rule keys to their labels."""

type _RuleWithFixtures = tuple[Rule[Any], list[Fixture[Any]]]


@dataclass(frozen=True)
class Fixture[S]:
    """A subject with its correct answer, for `grade`, `certify` and `learn`.

    Attributes:
        subject: What the rule judges.
        expected: True or false, one of a choice's options, or a level's index (from 0) or text. To learn several
            rules, a mapping of rule keys to such labels.
        note: Text that identifies the fixture in reports. The model does not receive it.
    """

    subject: S
    expected: object
    note: str | None = None


@dataclass(frozen=True)
class GradedFixture[S]:
    """A fixture with its judgment. `label` is the fixture's `expected`, converted to the form of a verdict's value."""

    fixture: Fixture[S]
    label: Label
    judgments: Judgments

    @property
    def judgment(self) -> Judgment[Any]:
        """The judgment of the graded rule."""
        return next(iter(self.judgments.values()))

    @property
    def evaluation(self) -> EvaluationNode:
        """The root of the graded rule's evaluation tree."""
        return next(iter(self.judgments.evaluations.values()))

    @property
    def verdict(self) -> Verdict:
        """The verdict of the graded rule."""
        return to_verdict(self.evaluation)

    def is_in_training_set(self, engine: Engine) -> bool:
        """Return whether one of the engine's models was trained on this row, or on one with the same state."""
        requests = self.judgments.evidence.requests[:1]
        return any(model.has_learned_from(request.state) for request in requests for model in engine.models)


@dataclass(frozen=True)
class GradingResults[S]:
    """One rule's judged fixtures, the error of each fixture that failed, and the number of blank fixtures."""

    entries: Sequence[GradedFixture[S]]
    errors: Sequence[Exception]
    skipped_count: int

    def raise_if_incomplete(self, partial_result: object = None) -> None:
        """Raise `IncompleteRun`, with `partial_result` as its `result`, if any fixture failed."""
        if errors := self.errors:
            summary = f"{len(errors):,} of {len(self.entries) + len(errors):,} labelled rows failed."
            raise IncompleteRun(f"{summary} The first error: {errors[0]}", partial_result) from errors[0]


def skip_progress(results: Iterable[Any], row_count: int) -> AbstractContextManager[Iterable[Any]]:
    """Pass `results` through without reporting progress. This is the default `ProgressTracker`."""
    return nullcontext(results)


def parse_fixture_labels[S](task: Task, fixtures: Sequence[Fixture[S]]) -> list[Label]:
    """Validate the fixtures of a task with one rule, and return their labels."""
    (rule,) = task.rules.rules.values()
    if not fixtures:
        raise InputError("There are no labelled rows; at least one is required.")
    labels = []
    for index, fixture in enumerate(fixtures):
        if not isinstance(fixture, Fixture):
            raise InputError(f"Each fixture must be a Fixture(subject, expected); got {type(fixture).__name__}.")
        try:
            labels.append(convert_value_to_label(rule, fixture.expected))
        except InputError as error:
            raise InputError(f"The fixture at index {index}: {error}") from None
    return labels


def judge_fixtures[S](
    engine: Engine, task: Task, fixtures: Iterable[Fixture[S]], track_progress: ProgressTracker = skip_progress
) -> GradingResults[S]:
    """Validate every label, then judge each fixture's subject. The model never receives a label."""
    fixtures = list(fixtures)
    labels = parse_fixture_labels(task, fixtures)
    entries, errors = [], []
    subjects = [fixture.subject for fixture in fixtures]
    with ResultStream(engine.judge_subjects(task, subjects)) as stream, track_progress(stream, len(labels)) as outcomes:
        for fixture, label, outcome in zip(fixtures, labels, outcomes, strict=True):
            if outcome.error is None:
                entries.append(GradedFixture(fixture, label, outcome.judgments))
            elif not isinstance(outcome.error, BlankSubject):
                errors.append(outcome.error)
    if not entries and not errors:
        hint = "Check the columns or the seen_as function."
        raise InputError(f"The model's input is blank for all {len(fixtures):,} labelled rows. {hint}")
    return GradingResults(entries, errors, len(fixtures) - len(entries) - len(errors))


def group_fixtures_by_rule[S](keys: Collection[str], fixtures: MultiRuleFixtures[S]) -> dict[str, list[Fixture[S]]]:
    """Return each rule's fixtures, or raise `InputError` for a rule without labels or a label without a rule."""
    if not keys:
        raise InputError("There is no rule to learn; at least one is required.")
    if isinstance(fixtures, Mapping):
        fixtures_by_key = {key: list(rule_fixtures) for key, rule_fixtures in fixtures.items()}
    else:
        fixtures_by_key = {}
        for fixture in fixtures:
            for key, label in _get_labels_by_key(keys, fixture).items():
                fixtures_by_key.setdefault(key, []).append(replace(fixture, expected=label))
    if unknown_keys := [str(key) for key in fixtures_by_key if key not in keys]:
        raise InputError(f'There are labels for "{unknown_keys[0]}", but the rules are: {", ".join(keys)}.')
    if unlabelled_keys := [key for key in keys if not fixtures_by_key.get(key)]:
        raise InputError(f'There are no labels for "{unlabelled_keys[0]}". Add some, or omit the rule.')
    return {key: fixtures_by_key[key] for key in keys}


def _get_labels_by_key(keys: Collection[str], fixture: object) -> Mapping[str, Any]:
    if isinstance(fixture, Fixture):
        if isinstance(fixture.expected, Mapping):
            return fixture.expected
        if len(keys) == 1:
            return dict.fromkeys(keys, fixture.expected)
    actual = f"expected={fixture.expected!r}" if isinstance(fixture, Fixture) else type(fixture).__name__
    raise InputError(f"With several rules, each fixture must be a Fixture(subject, {{key: expected}}); got {actual}.")


def build_review_fixtures(
    reviewed_decisions: Iterable[ReviewedDecision], rules: Mapping[str, Rule[Any]] | None
) -> dict[str, _RuleWithFixtures]:
    """Build fixtures from a ledger's reviews. Only a reviewer's label is used, never a model's answer.

    Args:
        reviewed_decisions: The decisions and their reviews, most recently reviewed first.
        rules: The rules by key, or `None` to use the recorded rules.

    Returns:
        Each reviewed rule with its fixtures. A fixture's subject is a `Recorded`, whose `state` is the model's input.

    Raises:
        InputError: No rule has reviews, or a rule differs from the reviewed one in a way that cannot be replayed.
    """
    fixture_groups: dict[str, dict[str, list[Fixture[Recorded]]]] = {}  # By rule key, then by rule fingerprint.
    for decision, reviews in reviewed_decisions:
        for key, review in reviews.items():
            if decision.error is None or decision.state is not None:
                fixture = Fixture(decision, review.label, decision.subject or decision.decision_id)
                fingerprint = compute_rule_fingerprint(decision.evidence.rules[key])
                fixture_groups.setdefault(key, {}).setdefault(fingerprint, []).append(fixture)
    keys = [key for key in rules or fixture_groups if key in fixture_groups]
    if not keys:
        detail = f" of these rules, only of: {', '.join(fixture_groups)}" if fixture_groups else ""
        raise InputError(f"The ledger has no reviews{detail}. Add some in `adjudge view` or with `adjudge review`.")
    return {key: _select_rule_fixtures(key, rules[key] if rules else None, fixture_groups[key]) for key in keys}


def _select_rule_fixtures(
    key: str, rule: Rule[Any] | None, fixtures_by_fingerprint: Mapping[str, list[Fixture[Recorded]]]
) -> _RuleWithFixtures:
    latest_fixtures = next(iter(fixtures_by_fingerprint.values()))
    if rule is None:
        return _build_replay_rule(key, latest_fixtures[0].subject.evidence.rules[key]), latest_fixtures
    if fixtures := fixtures_by_fingerprint.get(compute_rule_fingerprint(rule.spec)):
        return _build_replay_rule(key, rule.spec), fixtures
    if len(fixtures_by_fingerprint) > 1:
        raise InputError(
            f'The reviews of "{key}" are of {len(fixtures_by_fingerprint)} different wordings, and none matches this '
            "rule. Omit the rule to use the latest wording, or supply the labels in a file."
        )
    if rule.predicates:
        raise InputError(f'"{key}" has changed, and its predicates need complete rows. Supply the labels in a file.')
    return rule, latest_fixtures


def _build_replay_rule(key: str, spec: RuleSpec) -> Rule[Any]:
    """Build the rule of `spec`, with predicates that return their recorded results."""
    question = spec.question if isinstance(spec, QuestionSpec) else None
    if isinstance(question, ChoiceQuestion):
        return Selection(spec, options={option: option for option in question.criteria})
    if isinstance(question, ScoreQuestion):
        return Scale(spec)
    positions = sorted(leaf.position for leaf in iter_leaves(spec) if isinstance(leaf, CodeSpec))
    return Condition(spec, tuple(partial(_get_recorded_result, key, position) for position in positions))


def _get_recorded_result(key: str, position: int, decision: Recorded) -> bool:
    for record in decision.evidence.judgments:
        if isinstance(record, CodeRecord) and (record.rule, record.position) == (key, position):
            return record.truth
    raise InputError(
        f'Decision {decision.decision_id} failed, so the ledger has no predicate results for "{key}". '
        "Supply the labels in a file."
    )
