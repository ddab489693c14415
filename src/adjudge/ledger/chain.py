"""Appends records to the hash chain, and derives the index columns and totals that accelerate queries.

Each record's hash covers the previous hash, the record's header, and a salted commitment to its content. Erasing the
content and the salt therefore preserves the chain's validity, and prevents a dictionary attack on the content.
"""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from hashlib import sha256
from typing import Literal, NamedTuple

from adjudge.core.errors import LedgerError
from adjudge.core.evidence import CodeRecord, NoulRecord, Recorded
from adjudge.core.identity import normalize_identifier
from adjudge.core.serialization import get_type_adapter
from adjudge.core.state import serialize_state
from adjudge.ledger.database import Database, Transaction

GENESIS_HASH = bytes(32)
SALT_BYTES = 16
NO_BUCKET = -1
COST_UNIT_DOLLARS = 1e-12
"""Costs are stored as integer multiples of this amount, so that their sums are exact."""

_MAX_KEY_LENGTH = 200
# These limits prevent a commit's totals from overflowing a 64-bit column.
_MAX_TOKEN_COUNT = 10**12
_MAX_COST_DOLLARS = 1000

type RecordHeader = tuple[int, str, str | None, str, str | None, bytes]
"""The sequence number, kind, decision id, time, run id and commitment of a record."""
type VerdictRow = tuple[str, str, str, int]
"""The rule, status, value and bucket of a row of the table `verdicts`."""


class UnrecordableDecisionError(LedgerError):
    """One decision contains a value that cannot be stored. The ledger and other decisions are unaffected."""


class IndexColumns(NamedTuple):
    """The derived columns of `records`, by their SQL names. `state` is the digest that the cache uses as its key."""

    subject: str | None = None
    owner: str | None = None
    state: bytes | None = None
    tokens: int | None = None
    cost: int | None = None


class PendingRecord(NamedTuple):
    """A record that has no sequence number yet. `id` is the id of the decision that it contains or reviews."""

    kind: Literal["decision", "review", "erasure", "purge"]
    id: str | None
    time: str
    run: str | None
    content: str
    index_columns: IndexColumns = IndexColumns()
    verdicts: Sequence[VerdictRow] = ()


def compute_commitment(salt: bytes, content: str) -> bytes:
    """Return the salted digest of a record's content."""
    return sha256(salt + content.encode()).digest()


def compute_record_hash(previous_hash: bytes, header: RecordHeader) -> bytes:
    """Return the hash of the record that has `header`. The hash input is a stored format."""
    sequence_number, kind, decision_id, time, run, commitment = header
    header_text = (
        f"{sequence_number}\n{kind}\n{'-' if decision_id is None else decision_id}\n"
        f"{time}\n{'-' if run is None else run}"
    )
    return sha256(previous_hash + commitment + header_text.encode()).digest()


def read_chain_head(transaction: Transaction) -> tuple[int, bytes]:
    """Return the sequence number and the hash of the latest record, or 0 and `GENESIS_HASH` for an empty ledger."""
    return transaction.fetch_row("SELECT seq, hash FROM adjudge.records ORDER BY seq DESC LIMIT 1") or (0, GENESIS_HASH)


def append_records(transaction: Transaction, records: Sequence[PendingRecord]) -> range:
    """Append `records` in a write transaction, and return their sequence numbers."""
    head_sequence_number, record_hash = read_chain_head(transaction)
    sequence_numbers = range(head_sequence_number + 1, head_sequence_number + len(records) + 1)
    salts, rows = os.urandom(SALT_BYTES * len(records)), []
    for index, (kind, decision_id, time, run, content, index_columns, _) in enumerate(records):
        salt = salts[index * SALT_BYTES : (index + 1) * SALT_BYTES]
        header = sequence_numbers[index], kind, decision_id, time, run, compute_commitment(salt, content)
        record_hash = compute_record_hash(record_hash, header)
        rows.append((*header, record_hash, *index_columns, salt, content))
    sql = "INSERT INTO adjudge.records VALUES (?, ?, ?, ?, ?, ?, ?, NULL, ?, ?, ?, ?, ?, ?, ?)"
    transaction.execute_many(sql, rows)
    return sequence_numbers


def build_decision_record(decision: Recorded) -> PendingRecord:
    """Serialize a decision, or raise `UnrecordableDecisionError` if either database would reject it."""
    try:
        content = get_type_adapter(Recorded).dump_json(decision, warnings="error").decode()
        columns, verdicts = build_index_columns(decision), build_verdict_rows(decision)
    except ValueError, TypeError, OverflowError:
        raise UnrecordableDecisionError(
            "A decision cannot be recorded: the cache path, the model name or a field of the model's reply "
            "is not valid Unicode text, is not a finite number, or has an invalid type."
        ) from None
    if abs(columns.tokens or 0) > _MAX_TOKEN_COUNT or abs(columns.cost or 0) > _MAX_COST_DOLLARS / COST_UNIT_DOLLARS:
        raise UnrecordableDecisionError(
            f"A decision cannot be recorded: the model reported more than {_MAX_TOKEN_COUNT:,} input tokens "
            f"or a cost above ${_MAX_COST_DOLLARS:,}; got input_tokens={decision.input_tokens}, "
            f"cost={decision.evidence.cost}."
        )
    return PendingRecord("decision", decision.decision_id, decision.time, decision.run, content, columns, verdicts)


def append_decisions(database: Database, records: Sequence[PendingRecord]) -> None:
    """Append decision records and update the derived tables, in one transaction."""
    with database.open_transaction(is_write=True) as transaction:
        numbered_records = zip(append_records(transaction, records), records, strict=True)
        rows = [(sequence_number, *row) for sequence_number, record in numbered_records for row in record.verdicts]
        transaction.execute_many("INSERT INTO adjudge.verdicts VALUES (?, ?, ?, ?, ?)", rows)
        update_totals(transaction, [(str(record.run), record.index_columns, record.verdicts) for record in records], 1)


def build_index_columns(decision: Recorded) -> IndexColumns:
    """Derive a decision's columns of `records`."""
    state, cost = decision.state, decision.evidence.cost
    return IndexColumns(
        decision.subject and build_identity_key(decision.subject),
        decision.owner and build_identity_key(decision.owner),
        None if state is None else serialize_state(state).digest,
        decision.input_tokens,
        None if cost is None else round(cost / COST_UNIT_DOLLARS),
    )


def build_verdict_rows(decision: Recorded) -> list[VerdictRow]:
    """Derive a decision's rows of `verdicts`. Only a rule that is a single question has a bucket."""
    buckets = {
        record.rule: compute_bucket(record.probability if isinstance(record, NoulRecord) else record.confidence)
        for record in decision.evidence.judgments
        if not isinstance(record, CodeRecord) and decision.evidence.rules[record.rule].kind == "question"
    }
    return [
        (build_text_key(key), verdict.status, build_text_key(str(verdict)), buckets.get(key, NO_BUCKET))
        for key, verdict in decision.verdicts.items()
    ]


def compute_bucket(probability: float) -> int:
    """Quantize a probability so that `bucket / 200` compares with every two-decimal threshold as it does.

    Returns:
        An even number for an exact hundredth, or the odd number between the two nearest hundredths.
    """
    percent = round(probability * 100)
    return 2 * percent + int(probability > percent / 100) - int(probability < percent / 100)


def build_text_key(text: str) -> str:
    """Return an indexable form of `text`. Both databases reject lone surrogates, and Postgres NUL and long keys."""
    text = text.encode(errors="backslashreplace").decode()
    if len(text) <= _MAX_KEY_LENGTH and "\0" not in text:
        return text
    digest = sha256(text.encode()).hexdigest()[:32]
    return f"{text[: _MAX_KEY_LENGTH - 33].replace('\0', ' ')}…{digest}"


def build_identity_key(identifier: str) -> str:
    """Return the key of a subject id or an owner, normalized so that an erasure matches every variant of it."""
    return build_text_key(normalize_identifier(identifier))


def update_totals(
    transaction: Transaction, decisions: Iterable[tuple[str, IndexColumns, Sequence[VerdictRow]]], sign: int
) -> None:
    """Add decisions, each with its run id, to the tables `tallies` and `runs`, or subtract them if `sign` is -1."""
    verdict_counts: Counter[tuple[str, VerdictRow]] = Counter()
    columns_by_run: dict[str, list[IndexColumns]] = {}
    for run, index_columns, verdicts in decisions:
        columns_by_run.setdefault(run, []).append(index_columns)
        for verdict in verdicts:
            verdict_counts[run, verdict] += sign
    transaction.execute_many(
        "INSERT INTO adjudge.tallies AS t VALUES (?, ?, ?, ?, ?, ?) "
        "ON CONFLICT (run, rule, status, value, bucket) DO UPDATE SET n = t.n + excluded.n",
        [(run, *verdict, count) for (run, verdict), count in verdict_counts.items()],
    )
    transaction.execute_many(
        "INSERT INTO adjudge.runs AS t VALUES (?, ?, ?, ?, ?) ON CONFLICT (run) DO UPDATE SET n = t.n + excluded.n, "
        "tokens = t.tokens + excluded.tokens, cost = t.cost + excluded.cost, priced = t.priced + excluded.priced",
        [(run, *(sign * total for total in _sum_run_totals(columns))) for run, columns in columns_by_run.items()],
    )
    if sign < 0:
        run_rows = [(run,) for run in columns_by_run]
        for table in ("tallies", "runs"):
            transaction.execute_many(f"DELETE FROM adjudge.{table} WHERE run = ? AND n = 0", run_rows)


def _sum_run_totals(index_columns: list[IndexColumns]) -> tuple[int, ...]:
    costs = [columns.cost for columns in index_columns if columns.cost is not None]
    return len(index_columns), sum(columns.tokens or 0 for columns in index_columns), sum(costs), len(costs)
