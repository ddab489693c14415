"""Reviews (human labels for recorded decisions), the lookup of decisions by id, and the review queue.

A review is a record of the chain, and is erased with its decision. The queue is not stored: its audit sample and
its order are derived from the SHA-256 of each decision id, so both are deterministic.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import batched, groupby
from operator import itemgetter
from time import monotonic
from typing import Any, NamedTuple, Self

from adjudge.core.errors import InputError, NotInLedger
from adjudge.core.evidence import Recorded, Review, get_current_timestamp
from adjudge.core.formatting import escape_text, format_option
from adjudge.core.serialization import get_type_adapter
from adjudge.ledger.chain import PendingRecord, append_records, build_identity_key, build_text_key
from adjudge.ledger.database import Database, Transaction
from adjudge.ledger.queries import (
    NOT_DECISION_SQL,
    PAGE_SIZE,
    TIME_LIMIT_SECONDS,
    RunSummary,
    build_placeholders,
    iter_record_rows,
    normalize_decision_id,
    parse_record,
    read_first_decision,
    read_records,
)
from adjudge.rules.labels import Label, format_labels, get_valid_labels

PARTITION_SIZE = 500
"""A larger run is split into partitions of about this many decisions, and a queue covers one of them."""

_MIN_AUDIT_COUNT = 20
_MIN_AUDIT_RATE = 0.01

type _DecisionWithReviews = tuple[Recorded, tuple[Review, ...]]


class ReviewRequest(NamedTuple):
    """A label to record for one rule of a decision. `is_audit` marks a decided verdict from the audit sample."""

    decision_id: str
    rule: str
    label: Label
    is_audit: bool = False


class ReviewedDecision(NamedTuple):
    """A decision with the latest review of each of its rules that has one."""

    decision: Recorded
    reviews: Mapping[str, Review]

    @classmethod
    def from_reviews(cls, decision: Recorded, reviews: Iterable[Review]) -> Self:
        """Select the last of `reviews` for each rule."""
        return cls(decision, {review.rule: review for review in reviews})

    def get_label(self, rule: str) -> Label | None:
        """Return the label of the latest review of `rule`, or `None` if it has none."""
        return self.reviews[rule].label if rule in self.reviews else None


class DecisionLookup(NamedTuple):
    """The result for one decision id. `reviewed_decision` is `None` if the id is unknown or was erased."""

    is_erased: bool
    reviewed_decision: ReviewedDecision | None


@dataclass(frozen=True)
class ReviewQueue:
    """The decisions to review for one rule: the uncertain verdicts, and an audit sample of the decided ones.

    Attributes:
        decision_ids: The decisions, shuffled. No field reveals which of them are audits.
        reviewed_ids: Those that have a review of the rule.
        partition: The partition of the run that the queue covers, from 1.
        partition_count: The run's number of partitions.
    """

    decision_ids: list[str]
    reviewed_ids: frozenset[str]
    partition: int
    partition_count: int

    def get_next_id(self, decision_id: str | None) -> str | None:
        """Return the next unreviewed id other than `decision_id`, wrapping around to include skipped ones."""
        index = self.decision_ids.index(decision_id) if decision_id in self.decision_ids else 0
        rotated_ids = self.decision_ids[index:] + self.decision_ids[:index]
        excluded_ids = {decision_id, *self.reviewed_ids}
        return next((next_id for next_id in rotated_ids if next_id not in excluded_ids), None)

    def get_previous_id(self, decision_id: str | None) -> str | None:
        """Return the id before `decision_id`, or the last id if `decision_id` is not in the queue."""
        index = self.decision_ids.index(decision_id) if decision_id in self.decision_ids else len(self.decision_ids)
        return self.decision_ids[index - 1] if index else None


def add_reviews(database: Database, requests: Sequence[ReviewRequest]) -> int:
    """Record reviews atomically, except those that repeat a rule's latest label, and return the number recorded."""
    records = []
    latest_labels: dict[tuple[str, str], Label] = {}
    with database.open_transaction(is_write=True) as transaction:
        pages = batched((request.decision_id for request in requests), PAGE_SIZE, strict=False)
        lookups = (lookup for page in pages for lookup in _look_up_page(transaction, page))
        for (decision_id, rule, label, is_audit), (_, reviewed_decision) in zip(requests, lookups, strict=True):
            # For a missing or erased decision, `read_decision` raises the error that states the reason.
            reviewed_decision = reviewed_decision or ReviewedDecision.from_reviews(
                *read_decision(database, transaction, decision_id)
            )
            _validate_label(reviewed_decision.decision, rule, label)
            review = Review(reviewed_decision.decision.decision_id, get_current_timestamp(), rule, label, is_audit)
            if label != latest_labels.get((review.decision_id, rule), reviewed_decision.get_label(rule)):
                latest_labels[review.decision_id, rule] = label
                content = get_type_adapter(Review).dump_json(review).decode()
                records.append(PendingRecord("review", review.decision_id, review.time, None, content))
        append_records(transaction, records)
    return len(records)


def _validate_label(decision: Recorded, rule: str, label: Label) -> None:
    specs = decision.evidence.rules
    if rule not in specs:
        raise InputError(f'The decision {decision.decision_id} has no rule "{rule}". Its rules: {", ".join(specs)}.')
    labels = get_valid_labels(specs[rule])
    if not isinstance(label, bool | str) or label not in labels:
        raise InputError(f'"{label}" is not a valid label for "{rule}"; expected one of {format_labels(labels)}.')


def read_decision(database: Database, transaction: Transaction, decision_id: str) -> _DecisionWithReviews:
    """Read a decision and its reviews, oldest first, or raise `NotInLedger` with the reason."""
    sql = "SELECT seq, erased_by, content FROM adjudge.records WHERE id = ? ORDER BY seq"
    rows = transaction.fetch_rows(sql, normalize_decision_id(decision_id))
    if not rows:
        sql = "SELECT 1 FROM adjudge.records WHERE subject = ? LIMIT 1"
        is_subject = transaction.fetch_row(sql, build_identity_key(str(decision_id)))
        hint = f" That is a subject id, so pass it with {format_option('subject')}." if is_subject else ""
        raise NotInLedger(f'There is no decision "{escape_text(str(decision_id), 200)}" in {database.name}.{hint}')
    if (erased_by := rows[0][1]) is not None:
        erasure_row = transaction.fetch_row("SELECT time FROM adjudge.records WHERE seq = ?", erased_by)
        date_suffix = f" on {erasure_row[0][:10]}" if erasure_row else ""
        raise NotInLedger(f"The decision {decision_id} was erased{date_suffix}, by record {erased_by}.")
    return _parse_decision_rows(rows)


def _parse_decision_rows(rows: Sequence[Any]) -> _DecisionWithReviews:
    """Parse the (sequence number, erased_by, content) rows of a decision and of its reviews."""
    (decision_sequence_number, _, decision_content), *review_rows = rows
    decision = parse_record(Recorded, decision_content, decision_sequence_number)
    return decision, tuple(
        parse_record(Review, content, sequence_number) for sequence_number, _, content in review_rows
    )


def read_reviewed_decision(database: Database, decision_id: str) -> ReviewedDecision:
    """Read one decision and its reviews, or raise `NotInLedger`."""
    with database.open_transaction() as transaction:
        return ReviewedDecision.from_reviews(*read_decision(database, transaction, decision_id))


def look_up_decisions(database: Database, decision_ids: Iterable[str]) -> Iterator[DecisionLookup]:
    """Yield one result per id, in order."""
    for page in batched(decision_ids, PAGE_SIZE, strict=False):
        with database.open_transaction() as transaction:
            lookups = _look_up_page(transaction, page)
        yield from lookups


def iter_reviewed_decisions(database: Database) -> Iterator[ReviewedDecision]:
    """Iterate over the decisions that have a review, most recently reviewed first."""
    where = f"{NOT_DECISION_SQL} AND kind = 'review' AND erased_by IS NULL"
    decision_ids = dict.fromkeys(row[1] for row in iter_record_rows(database, "id", where, newest_first=True))
    return (
        reviewed_decision for _, reviewed_decision in look_up_decisions(database, decision_ids) if reviewed_decision
    )


def _look_up_page(transaction: Transaction, decision_ids: Sequence[str]) -> list[DecisionLookup]:
    keys = [normalize_decision_id(decision_id) for decision_id in decision_ids]
    sql = f"SELECT id, seq, erased_by, content FROM adjudge.records WHERE id IN ({build_placeholders(keys)})"
    lookups = {}
    for key, group in groupby(transaction.fetch_rows(f"{sql} ORDER BY id, seq", *keys), itemgetter(0)):
        rows = [row[1:] for row in group]
        is_erased = rows[0][1] is not None
        reviewed_decision = None if is_erased else ReviewedDecision.from_reviews(*_parse_decision_rows(rows))
        lookups[key] = DecisionLookup(is_erased, reviewed_decision)
    return [lookups.get(key, DecisionLookup(False, None)) for key in keys]


def find_latest_reviewable_run(database: Database) -> str | None:
    """Return the id of the latest run without a `purpose` tag. A run with one, such as grading, has labels already."""
    runs = database.fetch_rows("SELECT run FROM adjudge.runs ORDER BY run DESC")
    first_decisions = (read_first_decision(database, run) for (run,) in runs)
    return next((decision.run for decision in first_decisions if decision and "purpose" not in decision.tags), None)


def build_review_queue(database: Database, run: RunSummary, rule: str, partition: int | None = None) -> ReviewQueue:
    """Build the queue of `partition`. By default, skip fully reviewed partitions for up to `TIME_LIMIT_SECONDS`."""
    start_time, queue = monotonic(), _build_partition_queue(database, run, rule, partition or 1)
    while (
        not (partition or queue.get_next_id(None))
        and queue.partition < queue.partition_count
        and monotonic() - start_time < TIME_LIMIT_SECONDS
    ):
        queue = _build_partition_queue(database, run, rule, queue.partition + 1)
    return queue


def _build_partition_queue(database: Database, run: RunSummary, rule: str, partition: int) -> ReviewQueue:
    partition_count, audit_rate = math.ceil(run.decisions / PARTITION_SIZE), _compute_audit_rate(run.statuses[rule])
    partition = max(1, min(partition, partition_count))
    # A decision without a state was decided by predicates, so it has no text to review.
    sql = (
        "SELECT id, (SELECT status FROM adjudge.verdicts v WHERE v.seq = r.seq AND rule = ?) "
        "FROM adjudge.records r WHERE run = ? AND seq - seq / ? * ? = ? AND state IS NOT NULL"
    )
    rows = database.fetch_rows(sql, rule, run.run, partition_count, partition_count, partition - 1)
    decision_ids = [
        decision_id
        for decision_id, status in rows
        if status == "uncertain" or (status == "decided" and _hash_to_unit_interval("audit", decision_id) < audit_rate)
    ]
    # Changing a namespace would change the sample or the order of a review that is in progress.
    decision_ids.sort(key=lambda decision_id: _hash_to_unit_interval("place", decision_id))
    return ReviewQueue(decision_ids, _read_reviewed_ids(database, decision_ids, rule), partition, partition_count)


def _compute_audit_rate(status_counts: Mapping[str, int]) -> float:
    # About a third of the queue is audits, so that a reviewer cannot assume that a verdict was uncertain.
    target_count = max(_MIN_AUDIT_COUNT, status_counts.get("uncertain", 0) / 2)
    return max(_MIN_AUDIT_RATE, target_count / status_counts.get("decided", 1))


def _hash_to_unit_interval(namespace: str, decision_id: str) -> float:
    return int.from_bytes(sha256(f"{namespace} {decision_id}".encode()).digest()[:6]) / 2**48


def _read_reviewed_ids(database: Database, decision_ids: list[str], rule: str) -> frozenset[str]:
    where = f"id IN ({build_placeholders(decision_ids)}) AND kind = 'review' AND erased_by IS NULL"
    reviews = read_records(database, Review, where, *decision_ids) if decision_ids else []
    return frozenset(review.decision_id for review in reviews if build_text_key(review.rule) == rule)
