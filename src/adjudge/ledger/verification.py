"""Verifies a ledger: the hash chain, every verdict, and the derived columns and tables."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from adjudge.core.errors import InputError
from adjudge.core.evidence import Erasure, Recorded, Review
from adjudge.core.formatting import format_count, format_option
from adjudge.ledger.chain import (
    GENESIS_HASH,
    SALT_BYTES,
    IndexColumns,
    build_index_columns,
    build_verdict_rows,
    compute_commitment,
    compute_record_hash,
)
from adjudge.ledger.database import Database, LedgerCorruptionError, Transaction
from adjudge.ledger.queries import LIVE_DECISION_SQL, PAGE_SIZE, build_placeholders, parse_record, read_records
from adjudge.rules.evaluation import build_judgment_records, evaluate_evidence, to_verdicts

_DERIVED_TABLE_QUERIES = {
    "tallies": "SELECT r.run, v.rule, v.status, v.value, v.bucket, count(*) FROM adjudge.verdicts v "
    "JOIN adjudge.records r ON r.seq = v.seq GROUP BY 1, 2, 3, 4, 5",
    "runs": "SELECT r.run, count(*), sum(r.tokens), coalesce(sum(r.cost), 0), count(r.cost) "
    f"FROM adjudge.records r WHERE {LIVE_DECISION_SQL} GROUP BY 1",
}
_MIN_SEQUENCE_NUMBER = -(2**63)


@dataclass(frozen=True)
class VerificationResult:
    """The result of `Ledger.verify`. It is true if the ledger is intact.

    Attributes:
        ok: Whether every check passed.
        records: The number of records that were verified before any failed check.
        head: The hash of the last of those records.
        anchored: Whether the `head` argument is in the chain.
        erased: The number of erased decisions that were checked.
        problem: A description of the first failed check.
        record: The sequence number of the record that failed that check, if any.
        anchor: The sequence number of the record whose hash is the `head` argument. It covers no later record.
    """

    ok: bool
    records: int
    head: str
    anchored: bool
    erased: int
    problem: str | None = None
    record: int | None = None
    anchor: int | None = None

    def __bool__(self) -> bool:
        return self.ok

    def describe_assurance(self) -> str:
        """Describe what a successful verification proves."""
        if self.anchor is None:
            return "Not anchored: without an earlier head, a truncated or rewritten chain cannot be detected."
        if self.anchor == self.records:
            return "The specified head is the last record's, so no record was changed, removed or added undetected."
        return (
            f"The specified head is that of record {self.anchor:,}, so no record up to it was changed undetected. "
            f"It does not cover the {format_count(self.records - self.anchor, 'later record')}."
        )


class _RecordRow(NamedTuple):
    sequence_number: int
    kind: str
    id: str | None
    time: str
    run: str | None
    commitment: bytes
    hash: bytes
    erased_by: int | None
    index_columns: IndexColumns
    salt: bytes
    content: str


class _IntegrityError(Exception):
    """An integrity violation that `verify` reports in its result instead of raising it."""

    def __init__(self, problem: str, sequence_number: int | None = None) -> None:
        self.problem, self.sequence_number = problem, sequence_number


def verify_ledger(database: Database, head: str | None) -> VerificationResult:
    """Verify the ledger, and that its chain includes `head` unless that is `None`."""
    if head is not None and not re.fullmatch("[0-9a-fA-F]{64}", head := head.strip()):
        raise InputError(
            f"{format_option('head')} must be 64 hexadecimal digits, as printed by `adjudge verify`; got {head!r}."
        )
    return _Verifier(database, None if head is None else bytes.fromhex(head)).verify_chain()


class _Verifier:
    def __init__(self, database: Database, anchor: bytes | None) -> None:
        self._database, self._anchor = database, anchor
        self._record_count, self._head_hash, self._erased_count = 0, GENESIS_HASH, 0
        self._anchor_sequence_number = 0 if anchor == GENESIS_HASH else None
        self._missing_erasure_error: _IntegrityError | None = None
        self._get_erased_sequence_numbers = lru_cache(maxsize=16)(self._read_erased_sequence_numbers)

    def verify_chain(self) -> VerificationResult:
        problem, sequence_number = None, None
        try:
            self._check_ledger()
        except _IntegrityError as error:
            problem, sequence_number = error.problem, error.sequence_number
        except LedgerCorruptionError as error:
            problem = f"After record {self._record_count}: {error}"
        if problem and self._missing_erasure_error and self._missing_erasure_error.problem != problem:
            problem += f" {self._missing_erasure_error.problem}"
        return VerificationResult(
            ok=problem is None,
            records=self._record_count,
            head=self._head_hash.hex(),
            anchored=self._anchor_sequence_number is not None,
            erased=self._erased_count,
            problem=problem,
            record=sequence_number,
            anchor=self._anchor_sequence_number,
        )

    def _check_ledger(self) -> None:
        while self._check_page():
            pass
        if self._anchor is not None and self._anchor_sequence_number is None:
            raise _IntegrityError(
                f"The specified head is not in this chain. The chain was truncated at record {self._record_count + 1}, "
                "it was rewritten, or the head belongs to another ledger.",
                self._record_count + 1,
            )
        if self._missing_erasure_error:
            raise self._missing_erasure_error
        with self._database.open_transaction() as transaction:
            _check_derived_tables(transaction)
            self._database.read_row_key_secret(transaction)
            if problem := self._database.find_integrity_error(transaction):
                raise _IntegrityError(f"The database's internal structure is corrupted: {problem}.")

    def _check_page(self) -> bool:
        """Check the next page of records, and return whether more may follow."""
        # The first page has no lower bound, so that a record numbered below 1 is detected.
        start_sequence_number = self._record_count + 1 if self._record_count else _MIN_SEQUENCE_NUMBER
        with self._database.open_transaction() as self._transaction:
            sql = f"SELECT * FROM adjudge.records WHERE seq >= ? ORDER BY seq LIMIT {PAGE_SIZE}"
            rows = self._transaction.fetch_rows(sql, start_sequence_number)
            sql = "SELECT * FROM adjudge.verdicts WHERE seq > ? AND seq <= ?"
            verdicts: dict[int, set[Any]] = defaultdict(set)
            for row in self._transaction.fetch_rows(sql, self._record_count, self._record_count + len(rows)):
                verdicts[row[0]].add(row[1:])
            for row in rows:
                self._check_record(_RecordRow._make((*row[:8], IndexColumns(*row[8:13]), *row[13:])), verdicts[row[0]])
        return len(rows) == PAGE_SIZE

    def _check_record(self, row: _RecordRow, verdicts: set[Any]) -> None:
        sequence_number = self._record_count + 1
        try:
            problem = next(self._iter_record_problems(row, verdicts), None)
        except LedgerCorruptionError, ValueError, TypeError, LookupError, AttributeError:
            problem = "has a value that cannot be parsed"
        if problem is not None:
            record_description = f" ({row.kind} {row.id})" if row.id and row.sequence_number == sequence_number else ""
            raise _IntegrityError(f"Record {sequence_number}{record_description} {problem}.", sequence_number)
        self._record_count, self._head_hash = sequence_number, row.hash
        if row.hash == self._anchor:
            self._anchor_sequence_number = sequence_number

    def _iter_record_problems(self, row: _RecordRow, verdicts: set[Any]) -> Iterator[str]:
        if row.sequence_number != self._record_count + 1:
            yield "is missing"
        if "-" in (row.id, row.run) or row.hash != compute_record_hash(self._head_hash, row[:6]):
            yield "has a hash that does not match its header and the previous hash: it was changed or moved"
        if row.erased_by is not None:
            yield from self._iter_erased_record_problems(row, verdicts)
        elif len(row.salt) != SALT_BYTES or compute_commitment(row.salt, row.content) != row.commitment:
            yield "has content that does not match its commitment"
        elif row.kind == "decision":
            yield from _iter_decision_problems(row, verdicts)
        elif verdicts or row.index_columns != IndexColumns():
            yield "has index values although it is not a decision"
        elif row.kind == "erasure":
            yield from self._iter_erasure_problems(row)
        elif row.kind == "review" and parse_record(Review, row.content, row.sequence_number).decision_id != row.id:
            yield "has the id of a different decision than its content"

    def _iter_erased_record_problems(self, row: _RecordRow, verdicts: set[Any]) -> Iterator[str]:
        self._erased_count += row.kind == "decision"
        if row.kind not in ("decision", "review"):
            yield "is marked as erased, but only a decision or a review can be"
        if (
            row.sequence_number not in self._get_erased_sequence_numbers(row.erased_by)
            and not self._missing_erasure_error
        ):
            # The cause may be a later truncation or change that removed the erasure record, so the scan continues.
            problem = f"Record {row.sequence_number} ({row.kind} {row.id}) has no content, and no erasure lists it."
            self._missing_erasure_error = _IntegrityError(problem, row.sequence_number)
        if verdicts or any(value is not None for value in (*row.index_columns, row.salt, row.content)):
            yield "is marked as erased, but still has content or index values"

    def _iter_erasure_problems(self, row: _RecordRow) -> Iterator[str]:
        if sequence_numbers := self._get_erased_sequence_numbers(row.sequence_number):
            placeholders = build_placeholders(sequence_numbers)
            sql = f"SELECT count(*) FROM adjudge.records WHERE erased_by = ? AND seq IN ({placeholders})"
            if self._transaction.fetch_row(sql, row.sequence_number, *sequence_numbers)[0] != len(sequence_numbers):
                yield "erased a record that has since been restored or removed"

    def _read_erased_sequence_numbers(self, sequence_number: int) -> frozenset[int]:
        """Return the sequence numbers that an erasure record lists, or none if it is missing or corrupted."""
        with suppress(LedgerCorruptionError):
            erasures = read_records(self._transaction, Erasure, "seq = ? AND kind = 'erasure'", sequence_number)
            return frozenset(erasures[0].records if erasures else ())
        return frozenset()


def _iter_decision_problems(row: _RecordRow, verdicts: set[Any]) -> Iterator[str]:
    decision = parse_record(Recorded, row.content, row.sequence_number)
    evidence = decision.evidence
    if (decision.decision_id, decision.time, decision.run) != (row.id, row.time, row.run):
        yield "has a header that its content contradicts"
    if decision.error is None:
        evaluations = evaluate_evidence(evidence)
        question_items = (item for request in evidence.requests for item in request.questions.items())
        question_ids = {question.key: question_id for question_id, question in question_items}
        if to_verdicts(evaluations) != decision.verdicts:
            yield "has a verdict that does not follow from its evidence"
        if build_judgment_records(evaluations, decision.decision_id, question_ids) != evidence.judgments:
            yield "has a judgment that does not follow from its answers"
    if build_index_columns(decision) != row.index_columns:
        yield "has an index column that was changed"
    if set(build_verdict_rows(decision)) != verdicts:
        yield "has an entry in the table verdicts that was changed"


def _check_derived_tables(transaction: Transaction) -> None:
    is_orphan_sql = "NOT EXISTS (SELECT 1 FROM adjudge.records r WHERE r.seq = v.seq)"
    if row := transaction.fetch_row(f"SELECT seq FROM adjudge.verdicts v WHERE {is_orphan_sql} LIMIT 1"):
        raise _IntegrityError(f"The table verdicts has an entry for record {row[0]}, which does not exist.")
    for table, derived_sql in _DERIVED_TABLE_QUERIES.items():
        stored_sql = f"SELECT * FROM adjudge.{table}"
        sql = (
            f"WITH derived AS ({derived_sql}) SELECT * FROM ({stored_sql} EXCEPT SELECT * FROM derived) extra "
            f"UNION ALL SELECT * FROM (SELECT * FROM derived EXCEPT {stored_sql}) missing LIMIT 1"
        )
        if row := transaction.fetch_row(sql):
            raise _IntegrityError(f"The table {table} does not match the records of run {row[0]}.")
