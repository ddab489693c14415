"""Finds thresholds under which a rule provably meets a goal, or reports the reason that there are none."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from frozendict import frozendict

from adjudge.core.errors import InputError
from adjudge.core.evidence import CodeRecord
from adjudge.core.fingerprints import compute_fingerprint
from adjudge.core.formatting import format_count, format_option
from adjudge.core.policy import Goal, Guarantee, Policy, RulePolicy
from adjudge.core.questions import QuestionSpec, RuleSpec
from adjudge.core.state import serialize_state
from adjudge.quality.datasets import Fixture, GradedFixture, ProgressTracker, judge_fixtures
from adjudge.quality.reports import Certificate
from adjudge.quality.risk_control import (
    CalibrationExample,
    build_policy_sequences,
    compute_min_sample_size,
    estimate_growth_factor,
    select_best_candidate,
    sweep_thresholds,
)
from adjudge.rules.code_fingerprints import find_mutable_labels, fingerprint_functions
from adjudge.rules.evaluation import evaluate_evidence
from adjudge.rules.labels import is_condition
from adjudge.rules.ruleset import collect_model_versions, compute_rule_fingerprint, get_state_fields, get_user_functions
from adjudge.runtime.engine import Engine
from adjudge.runtime.task import Task

# In a cascade, this policy escalates every question that any candidate policy could classify as uncertain.
_STRICTEST_POLICY = Policy.of(yes_above=1, no_below=0, choice_confidence=1, score_confidence=1)
_BOUND_NAMES = ("max_error", "min_precision", "min_recall")
_MAX_LISTED_ROWS = 10


def certify_fixtures(
    engine: Engine,
    task: Task,
    fixtures: Iterable[Fixture[Any]],
    goal: Goal,
    columns: tuple[str, ...] | None,
    skip_learned: bool,
    track_progress: ProgressTracker,
) -> Certificate:
    """Judge a random sample with a task's only rule, and select the best thresholds that meet `goal`."""
    ((key, spec),) = task.rules.specs.items()
    _validate_goal(goal, spec)
    # An existing certificate would reject a newer model or wording, and so prevent certifying it.
    task = replace(task, policy=task.policy.drop_certificates())
    judging_task = replace(task, policy=_STRICTEST_POLICY) if engine.escalation_model else task
    functions = get_user_functions(task.rules.rules[key], task.projection)
    initial_fingerprints = fingerprint_functions(functions)
    results = judge_fixtures(engine, judging_task, fixtures, track_progress)
    results.raise_if_incomplete()

    training_entries: list[GradedFixture[Any]] = []
    held_out_entries: list[GradedFixture[Any]] = []
    for entry in results.entries:
        (training_entries if entry.is_in_training_set(engine) else held_out_entries).append(entry)
    examples = _deduplicate_examples(held_out_entries)
    certificate = Certificate(key, goal, len(examples), learned=len(training_entries))
    if training_entries and not (skip_learned and examples):
        return replace(certificate, reason=_format_leakage_reason(training_entries, is_entire_sample=not examples))
    requests = [request for example in examples for request in example.evidence.requests]
    model_versions = collect_model_versions(requests)
    if reason := next(_iter_rejection_reasons(engine, task, examples, model_versions, goal), None):
        return replace(certificate, reason=reason)

    sequences = build_policy_sequences(spec, goal)
    sequence_counts = sweep_thresholds(examples, [sequence.policies for sequence in sequences])
    candidate = select_best_candidate(sequences, sequence_counts, goal)
    if candidate is None:
        growth_factor = estimate_growth_factor(sequences, sequence_counts, goal)
        return _add_sample_size_reason(certificate, growth_factor, compute_min_sample_size(sequences, goal))
    policy, counts = candidate
    if counts.predicted_positive_count == len(examples):
        reason = f"Only a true verdict for every row would meet this goal. Add {format_option('min_precision')}."
        return replace(certificate, reason=reason)
    if is_condition(spec) and not counts.predicted_positive_count:
        hint = f"To find true cases, add {format_option('min_recall')}."
        certificate = replace(certificate, caveat=f"Under these thresholds the rule was true for no row. {hint}")
    state_fields = {get_state_fields(request.state) for request in requests}
    guarantee = Guarantee(
        "",
        goal,
        len(examples),
        compute_rule_fingerprint(spec),
        tuple(sorted(state_fields)),
        tuple(sorted(model_versions)),
        examples[0].evidence.escalates_to,
        columns,
        frozendict(fingerprint_functions(functions, find_mutable_labels(functions, initial_fingerprints))),
    )
    return replace(
        certificate,
        coverage=counts.decided_count / len(examples),
        error=counts.error_count / counts.decided_count,
        _policy=Policy(rules={key: _build_rule_policy(spec, policy).attach_certificate(guarantee)}),
    )


def _validate_goal(goal: Goal, spec: RuleSpec) -> None:
    bounds = {name: bound for name in _BOUND_NAMES if (bound := getattr(goal, name)) is not None}
    if not bounds:
        raise InputError(f"Specify a goal with at least one of: {', '.join(map(format_option, _BOUND_NAMES))}")
    for name, bound in {**bounds, "confidence": goal.confidence}.items():
        if not isinstance(bound, int | float) or not 0 < bound < 1:
            raise InputError(f"{format_option(name)} must be between 0 and 1, such as 0.05 for 5%; got {bound!r}.")
    if goal.confidence < 0.5:
        hint = f"Did you mean {1 - goal.confidence:g}?"
        raise InputError(f"{format_option('confidence')} must be at least 0.5; got {goal.confidence}. {hint}")
    if bounds.keys() - {"max_error"} and not is_condition(spec):
        hint = f"Use {format_option('max_error')} for a choice or a scale."
        raise InputError(f"Precision and recall apply only to yes/no rules. {hint}")


def _format_leakage_reason(training_entries: Sequence[GradedFixture[Any]], *, is_entire_sample: bool) -> str:
    reason = f"The model learned from {len(training_entries):,} of these rows, which would inflate its accuracy."
    if is_entire_sample:
        return f"{reason} Label new rows."
    notes = [entry.fixture.note for entry in training_entries if entry.fixture.note]
    notes_suffix = f": {'; '.join(notes)}" if 0 < len(notes) <= _MAX_LISTED_ROWS else ""
    return f"{reason} That includes rows with the same text as a training row. Exclude them{notes_suffix}."


def _deduplicate_examples(entries: Sequence[GradedFixture[Any]]) -> list[CalibrationExample]:
    """Merge the entries that have the same state and predicate results, because they are not independent trials."""
    examples_by_key: dict[object, CalibrationExample] = {}
    for index, entry in enumerate(entries):
        evidence = entry.judgments.evidence
        predicate_results = tuple(
            (record.position, record.truth) for record in evidence.judgments if isinstance(record, CodeRecord)
        )
        state_digest = serialize_state(evidence.requests[0].state).digest if evidence.requests else None
        key = (state_digest or compute_fingerprint(entry.fixture.subject) or index, predicate_results)
        label_counts = Counter(examples_by_key[key].label_counts if key in examples_by_key else ())
        examples_by_key[key] = CalibrationExample(evidence, label_counts + Counter([entry.label]))
    return list(examples_by_key.values())


def _iter_rejection_reasons(
    engine: Engine, task: Task, examples: Sequence[CalibrationExample], model_versions: set[str], goal: Goal
) -> Iterator[str]:
    label_counts = Counter(label for example in examples for label in example.label_counts)
    if len(label_counts) < 2:
        yield (
            "Every label is the same, so a constant answer would meet any goal. Label enough rows to include "
            f"each class, and for a rare event use {format_option('min_recall')}."
        )
    yield from _iter_constant_baseline_reasons(label_counts, goal)
    (key,) = task.rules.rules
    first_stage_evidence = (replace(evidence, escalates_to=None) for evidence, _ in examples)
    if not any(evaluate_evidence(evidence, task.policy)[key].is_decided for evidence in first_stage_evidence):
        yield (
            "Every row is uncertain under the policy, which suggests that they were selected for that. Label a "
            "random sample or, if this is one, relax the policy so that it decides some rows."
        )
    version_counts = Counter(int(name.startswith("then ")) for name in model_versions)
    if any(version_counts[stage] > 1 and model.version() is None for stage, model in enumerate(engine.models)):
        yield "The model's version changed while these rows were judged. Certify again."


def _iter_constant_baseline_reasons(label_counts: Counter[Any], goal: Goal) -> Iterator[str]:
    for label, row_count in label_counts.most_common(2):
        fraction = row_count / label_counts.total()
        is_goal_met = goal.max_error is None or 1 - fraction <= goal.max_error + 1e-12
        if goal.min_precision is not None or goal.min_recall is not None:
            is_goal_met &= label is True and fraction >= (goal.min_precision or 0)
        if is_goal_met and (goal.max_error or goal.min_precision):
            hint = f", or for a rare event use {format_option('min_recall')}" if label is False else ""
            yield (
                f"{fraction:.1%} of the labels are {str(label).lower() if isinstance(label, bool) else label}, "
                f"so a constant answer would meet this goal. Make the goal stricter{hint}."
            )


def _add_sample_size_reason(certificate: Certificate, growth_factor: float | None, min_sample_size: int) -> Certificate:
    """Explain why no candidate passed, and estimate how many more labels would let one pass."""
    problem = f"{format_count(certificate.labels, 'distinct labelled row')} cannot certify this goal."
    if growth_factor is not None:
        estimated_count = max(10, certificate.labels * (growth_factor - 1))
        rounding_step = 10 ** int(math.log10(estimated_count) - 1)  # Two significant digits.
        label_count = math.ceil(estimated_count / rounding_step) * rounding_step
        reason = f"{problem} About {label_count:,} more labels would likely be enough."
        return replace(certificate, reason=reason, more_labels=label_count)
    if (missing_count := min_sample_size - certificate.labels) > 0:
        reason = f"{problem} Even a rule without errors needs at least {missing_count:,} more labels"
        return replace(certificate, reason=f"{reason}, and these rows do not show that any number is enough.")
    reason = "No thresholds meet this goal on the sample by a sufficient margin, so more labels may not help."
    return replace(certificate, reason=f"{reason} Reword the rule, use `learn`, or relax the goal.")


def _build_rule_policy(spec: RuleSpec, policy: Policy) -> RulePolicy:
    """Extract the thresholds of `policy` that apply to the rule's question type."""
    question_type = spec.question.type if isinstance(spec, QuestionSpec) else "noul"
    if question_type == "noul":
        return RulePolicy(policy.noul.yes_above, policy.noul.no_below)
    if question_type == "choice":
        return RulePolicy(choice_confidence=policy.choice.min_confidence)
    return RulePolicy(score_confidence=policy.score.min_confidence)
