"""Analysis of recorded decisions without a model: `why`, `what_if` and `diff`."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import astuple, dataclass, replace
from functools import lru_cache
from hashlib import blake2b
from typing import TYPE_CHECKING

from frozendict import frozendict

from adjudge.core.evidence import Evidence, Recorded, Review, Verdict
from adjudge.core.formatting import escape_text, format_timestamp
from adjudge.core.policy import Policy, Thresholds
from adjudge.core.questions import RuleSpec, get_rule_label
from adjudge.core.state import format_state, serialize_state
from adjudge.ledger.chain import build_identity_key
from adjudge.ledger.database import Database
from adjudge.ledger.reviews import read_decision
from adjudge.rules.evaluation import evaluate_evidence, to_verdict
from adjudge.rules.explanation import (
    Trace,
    VerdictFlip,
    build_trace,
    find_smallest_flip,
    format_model_name,
    iter_decisive_leaves,
)
from adjudge.rules.ruleset import match_certificates

if TYPE_CHECKING:
    import sqlite3

DEFAULT_MAX_EXAMPLES = 20
_MAX_DISPLAYED_STATE_LENGTH = 2000


@dataclass(frozen=True)
class Explanation:
    """The result of `Ledger.why`.

    Attributes:
        decision: The recorded decision.
        decisive: By rule key, the labels of the leaves that determined the verdict.
        flips: For each rule that has one, the smallest change of one threshold that would change its verdict.
        reviews: The decision's reviews, oldest first.
    """

    decision: Recorded
    decisive: Mapping[str, tuple[str, ...]]
    flips: tuple[VerdictFlip, ...]
    reviews: tuple[Review, ...]

    @property
    def decision_id(self) -> str:
        """The decision's id."""
        return self.decision.decision_id

    @property
    def verdicts(self) -> Mapping[str, Verdict]:
        """The decision's verdicts, by rule key."""
        return self.decision.verdicts

    @property
    def evidence(self) -> Evidence:
        """The decision's evidence."""
        return self.decision.evidence

    def explain(self) -> Trace:
        """Format the decision's header, trace, flips and reviews."""
        lines = [*map(escape_text, self._iter_header_lines()), ""]
        if self.decision.error is None:
            lines += [build_trace(evaluate_evidence(self.evidence), self.evidence), ""]
            lines += map(escape_text, self._iter_analysis_lines())
        else:
            lines.append(escape_text(f"{', '.join(self.verdicts)}: failed. {self.decision.error}"))
        return Trace("\n".join(lines).rstrip())

    __str__ = explain

    def _iter_header_lines(self) -> Iterator[str]:
        decision = self.decision
        yield f"Decision {decision.decision_id}, {format_timestamp(decision.time)} UTC, run {decision.run}"
        identifiers = {"subject": decision.subject, "owner": decision.owner}
        if formatted_fields := [
            f"{name}: {value}" for name, value in [*identifiers.items(), *decision.tags.items()] if value
        ]:
            yield ", ".join(formatted_fields)
        if decision.state is not None:
            state_text = escape_text(format_state(decision.state), _MAX_DISPLAYED_STATE_LENGTH)
            yield f"{'Intended model input' if decision.error else 'Model input'}: {state_text}"

    def _iter_analysis_lines(self) -> Iterator[str]:
        flips = {flip.rule: flip for flip in self.flips}
        for key, labels in self.decisive.items():
            if self.evidence.rules[key].kind != "question":
                yield f"{key} is determined by: {'; '.join(labels)}"
            if flip := flips.get(key):
                threshold_name = flip.threshold if flip.scope == key else f"{flip.threshold} of {flip.scope}"
                verdict_text = f'"{flip.verdict}"' if " " in str(flip.verdict) else flip.verdict
                yield f"{key} would be {verdict_text} with {threshold_name} {flip.to:g} (it was {flip.current:g})."
            else:
                request_suffix = " without a further request" if self.evidence.escalates_to else ""
                yield f"No change of one threshold would change {key}{request_suffix}."
        for review in self.reviews:
            yield f"Reviewed on {review.time[:10]}: {review.rule} is {Verdict('decided', review.label)}."


def explain_decision(database: Database, decision_id: str) -> Explanation:
    """Read a decision, and find the decisive leaves and the smallest flip of each of its rules."""
    with database.open_transaction() as transaction:
        decision, reviews = read_decision(database, transaction, decision_id)
    nodes = evaluate_evidence(decision.evidence) if decision.error is None else {}
    labels = {key: tuple(get_rule_label(leaf.spec) for leaf in iter_decisive_leaves(nodes[key])) for key in nodes}
    flips = (find_smallest_flip(decision.evidence, key, node) for key, node in nodes.items())
    return Explanation(decision, labels, tuple(filter(None, flips)), reviews)


@dataclass(frozen=True, slots=True)
class VerdictChange:
    """One rule's verdict `before` and `after` a change. `after` is `None` if it depends on a missing answer."""

    decision_id: str
    subject: str | None
    rule: str
    before: Verdict
    after: Verdict | None


@dataclass(frozen=True, slots=True)
class Transition:
    """The number of a rule's verdicts that changed from `before` to `after`."""

    rule: str
    before: str
    after: str
    count: int


class _ChangeCollector:
    """Counts verdict changes by transition, and stores the first `max_examples` of them."""

    def __init__(self, max_examples: int) -> None:
        self._max_examples = max_examples
        self.transition_counts: Counter[tuple[str, str, str]] = Counter()
        self.examples: list[VerdictChange] = []

    def compare_verdicts(self, decision: Recorded, rule: str, before: Verdict, after: Verdict | None) -> None:
        if before == after:
            return
        if after is not None:
            self.transition_counts[rule, str(before), str(after)] += 1
        if len(self.examples) < self._max_examples:
            self.examples.append(VerdictChange(decision.decision_id, decision.subject, rule, before, after))

    def get_transitions(self) -> tuple[Transition, ...]:
        return tuple(Transition(*key, count) for key, count in self.transition_counts.most_common())


@dataclass(frozen=True)
class WhatIfResult:
    """The result of `Ledger.what_if`.

    Attributes:
        total: The number of verdicts that were re-evaluated.
        changed: The number that would differ.
        transitions: The changed verdicts, counted by rule, old verdict and new verdict, most frequent first.
        needs_model: The number that cannot be determined without a new request.
        changes: The first examples of verdicts that would differ or cannot be determined.
        held: The number whose rule has a certificate, so that the threshold overrides did not apply.
    """

    total: int
    changed: int
    transitions: tuple[Transition, ...]
    needs_model: int
    changes: tuple[VerdictChange, ...]
    held: int = 0


def simulate_policy(
    decisions: Iterable[Recorded], policy: Policy | None, thresholds: Thresholds, rule: str | None, max_examples: int
) -> WhatIfResult:
    """Re-evaluate `rule`, or every rule, under `policy` or the recorded policy, with `thresholds` as overrides."""

    @lru_cache(maxsize=64)
    def resolve_policy(recorded_policy: Policy, specs: Mapping[str, RuleSpec]) -> Policy:
        base_policy = recorded_policy if policy is None else match_certificates(policy, specs)
        return base_policy.override(**thresholds) if rule is None else base_policy.for_rule(rule, **thresholds)

    collector, total_count, needs_model_count, certified_count = _ChangeCollector(max_examples), 0, 0, 0
    has_overrides = any(value is not None for value in thresholds.values())
    for decision in decisions:
        if decision.error is not None:
            continue
        new_policy = resolve_policy(decision.evidence.policy, decision.evidence.rules)
        for key, node in evaluate_evidence(decision.evidence, new_policy).items():
            if rule in (None, key):
                new_verdict = None if node.needs_model else to_verdict(node)
                collector.compare_verdicts(decision, key, decision.verdicts[key], new_verdict)
                total_count += 1
                needs_model_count += new_verdict is None
                certified_count += has_overrides and key in new_policy.certificates
    transitions, changes = collector.get_transitions(), tuple(collector.examples)
    return WhatIfResult(
        total_count, collector.transition_counts.total(), transitions, needs_model_count, changes, certified_count
    )


@dataclass(frozen=True)
class RunDiff:
    """The result of `Ledger.diff`.

    Attributes:
        compared: The number of subjects that both runs judged.
        changed: The number of those that have a different verdict in the second run.
        transitions: The changed verdicts, counted by rule, old verdict and new verdict, most frequent first.
        only_in_first: The number of subjects that only the first run judged.
        only_in_second: The number that only the second run judged.
        causes: What differs between the runs: any of "input", "model", "policy" and "wording".
        changes: The first examples of changed verdicts.
    """

    compared: int
    changed: int
    transitions: tuple[Transition, ...]
    only_in_first: int
    only_in_second: int
    causes: tuple[str, ...]
    changes: tuple[VerdictChange, ...]


def diff_runs(first_run: Iterable[Recorded], second_run: Iterable[Recorded], max_examples: int) -> RunDiff:
    """Compare two runs' decisions, matching them by subject id, or by state where either has no id."""
    import sqlite3

    collector, compared_count, changed_count, second_only_count = _ChangeCollector(max_examples), 0, 0, 0
    causes: set[str] = set()
    # An unnamed database spills to a deleted file, so memory use is constant. It contains no subject's text or id.
    with closing(sqlite3.connect("")) as connection:
        connection.execute("CREATE TABLE first (subject, state, data)")
        rows = map(_build_baseline_row, _merge_partial_failures(first_run))
        connection.executemany("INSERT INTO first VALUES (?, ?, ?)", rows)
        connection.execute("CREATE INDEX by_subject ON first (subject, state)")
        connection.execute("CREATE INDEX by_state ON first (state)")
        for decision in _merge_partial_failures(second_run):
            if not (baseline_json := _pop_baseline(connection, *_compute_match_keys(decision))):
                second_only_count += 1
                continue
            baseline_verdicts, baseline_hashes = json.loads(baseline_json)
            hashes = _hash_causes(decision)
            causes |= {name for name in hashes.keys() & baseline_hashes if hashes[name] != baseline_hashes[name]}
            verdict_pairs = _pair_verdicts(
                {key: Verdict(*row) for key, row in baseline_verdicts.items()}, decision.verdicts
            )
            compared_count += bool(verdict_pairs)
            changed_count += any(before != after for _, before, after in verdict_pairs)
            for key, before, after in verdict_pairs:
                collector.compare_verdicts(decision, key, before, after)
        (first_only_count,) = connection.execute("SELECT count(*) FROM first").fetchone()
    transitions, changes = collector.get_transitions(), tuple(collector.examples)
    return RunDiff(
        compared_count, changed_count, transitions, first_only_count, second_only_count, tuple(sorted(causes)), changes
    )


def _merge_partial_failures(decisions: Iterable[Recorded]) -> Iterator[Recorded]:
    """Merge each failure of some rules into the next decision, if that has the same subject's other rules."""
    failure: Recorded | None = None
    for decision in decisions:
        if failure is not None:
            has_other_rules = failure.verdicts.keys().isdisjoint(decision.verdicts)
            if has_other_rules and _compute_match_keys(failure) == _compute_match_keys(decision):
                rules = frozendict({**decision.evidence.rules, **failure.evidence.rules})
                verdicts = frozendict({**decision.verdicts, **failure.verdicts})
                yield replace(decision, verdicts=verdicts, evidence=replace(decision.evidence, rules=rules))
                failure = None
                continue
            yield failure
        failure = None if decision.error is None else decision
        if failure is None:
            yield decision
    if failure is not None:
        yield failure


def _build_baseline_row(decision: Recorded) -> tuple[bytes | None, bytes | None, str]:
    verdicts = {key: astuple(verdict) for key, verdict in decision.verdicts.items()}
    return *_compute_match_keys(decision), json.dumps([verdicts, _hash_causes(decision)])


def _pop_baseline(connection: sqlite3.Connection, subject_key: bytes | None, state_key: bytes | None) -> str | None:
    """Remove the best match from the table `first`, and return its JSON."""
    conditions = ["subject = :subject AND state = :state", "subject = :subject", "subject IS NULL AND state = :state"]
    for condition in conditions if subject_key else ["state = :state"]:
        sql = f"SELECT rowid, data FROM first WHERE {condition} LIMIT 1"
        if row := connection.execute(sql, {"subject": subject_key, "state": state_key}).fetchone():
            connection.execute("DELETE FROM first WHERE rowid = ?", row[:1])
            return str(row[1])
    return None


def _compute_match_keys(decision: Recorded) -> tuple[bytes | None, bytes | None]:
    subject, state = decision.subject, decision.state
    subject_key = None if subject is None else blake2b(build_identity_key(subject).encode(), digest_size=16).digest()
    return subject_key, None if state is None else serialize_state(state).digest


def _hash_causes(decision: Recorded) -> dict[str, int]:
    """Hash each input that can change a verdict between runs, keyed by its name in `RunDiff.causes`."""
    evidence = decision.evidence
    hashes = {"wording": hash(frozenset(evidence.rules.values())), "policy": hash(evidence.policy)}
    if evidence.requests:
        hashes |= {"model": hash(frozenset(map(format_model_name, evidence.requests))), "input": hash(decision.state)}
    return hashes


def _pair_verdicts(
    first_verdicts: Mapping[str, Verdict], second_verdicts: Mapping[str, Verdict]
) -> list[tuple[str, Verdict, Verdict]]:
    # An unnamed rule's key is its wording, which may be what changed, so two single rules are always paired.
    if len(first_verdicts) == len(second_verdicts) == 1:
        first_verdicts = dict(zip(second_verdicts, first_verdicts.values(), strict=True))
    return [(key, first_verdicts[key], after) for key, after in second_verdicts.items() if key in first_verdicts]
