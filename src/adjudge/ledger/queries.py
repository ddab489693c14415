"""Read-only queries: pagination, run totals, filters, time-limited search and erased decisions.

Records are read a page at a time, so that memory use is constant and every read transaction is short.
"""

import json
from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from datetime import date, datetime
from itertools import chain, islice
from time import monotonic
from typing import Any, NamedTuple, get_args

from adjudge.core.errors import InputError
from adjudge.core.evidence import Recorded, Verdict, VerdictStatus, to_timestamp
from adjudge.core.formatting import escape_text, format_option
from adjudge.core.identity import serialize_id
from adjudge.core.serialization import format_validation_error, get_type_adapter
from adjudge.core.state import format_state
from adjudge.ledger.chain import COST_UNIT_DOLLARS, build_identity_key, build_text_key, read_chain_head
from adjudge.ledger.database import Database, LedgerCorruptionError, Transaction

PAGE_SIZE = 200
TIME_LIMIT_SECONDS = 0.06
"""The duration after which an interactive query returns a partial result."""
LIVE_DECISION_SQL = "r.kind = 'decision' AND r.erased_by IS NULL"
NOT_DECISION_SQL = "kind <> 'decision'"
"""The condition of the partial index `records_by_kind`. A query must include it to use that index."""

_ALL_SEQUENCE_NUMBERS = range(1, 2**62)
_RUN_ALIAS_OFFSETS = {"last": 0, "previous": 1}
_STATUSES = get_args(VerdictStatus)
# A search reads ranges of sequence numbers, and doubles their length (the stride) while they are fast to read.
_INITIAL_STRIDE = 250
_MAX_TEXT_STRIDE = 2000
_MAX_INDEX_STRIDE = 128_000


class Filters(NamedTuple):
    """The filter keywords of `Ledger.log`, in its order. A decision must match every one that is not `None`."""

    run: str | None = None
    rule: str | None = None
    status: VerdictStatus | None = None
    verdict: str | bool | None = None
    subject: object = None
    owner: object = None
    since: str | date | None = None
    before: str | date | None = None
    text: str | None = None


@dataclass(frozen=True)
class RunSummary:
    """A run's totals, without its erased decisions.

    A run is one command, one `each` expression, or the single calls of one judge in one process.

    Attributes:
        run: The run id.
        started: The timestamp of its first record.
        decisions: The number of decisions.
        statuses: The number of verdicts by rule, then by status.
        input_tokens: The total of the decisions' input tokens.
        cost: The total cost in dollars, or `None` if any price is unknown.
    """

    run: str
    started: str
    decisions: int
    statuses: Mapping[str, Mapping[str, int]]
    input_tokens: int
    cost: float | None


class VerdictCount(NamedTuple):
    """The number of a rule's verdicts that have one status, value and bucket. See `chain.compute_bucket`."""

    rule: str
    status: VerdictStatus
    value: str
    bucket: int
    verdict_count: int


class SearchResult(NamedTuple):
    """One page of a search.

    Attributes:
        decisions: The matches, newest first.
        searched_count: The number of records read so far, including those of earlier pages.
        total_count: The number of records to search.
        next_cursor: The exclusive upper bound of the unread sequence numbers, or `None` if all were read.
    """

    decisions: list[Recorded]
    searched_count: int
    total_count: int
    next_cursor: int | None


@dataclass(frozen=True, slots=True)
class ErasedDecision:
    """The header of an erased decision. `record` is its sequence number, and `erased_by` is its erasure's."""

    record: int
    decision_id: str
    time: str
    run: str
    erased_by: int
    erased_at: str | None


def iter_record_rows(
    database: Database,
    columns: str,
    where: str,
    parameters: Sequence[object] = (),
    *,
    newest_first: bool = False,
    start: int = 1,
) -> Iterator[Any]:
    """Iterate over the sequence number and `columns` of each matching row of `records`, whose alias is `r`."""
    sql = f"SELECT r.seq, {columns} FROM adjudge.records r WHERE {where}"
    bounds = range(start, _ALL_SEQUENCE_NUMBERS.stop)
    return chain.from_iterable(_iter_pages(database, sql, parameters, bounds, newest_first))


def _iter_pages(
    database: Database, sql: str, parameters: Sequence[object], bounds: range, newest_first: bool
) -> Iterator[list[Any]]:
    """Paginate `sql`, which selects `r.seq` first and ends with a WHERE clause, over the sequence numbers `bounds`."""
    sql += f" AND r.seq >= ? AND r.seq < ? ORDER BY r.seq {'DESC' if newest_first else 'ASC'} LIMIT {PAGE_SIZE}"
    while rows := database.fetch_rows(sql, *parameters, bounds.start, bounds.stop):
        yield rows
        if len(rows) < PAGE_SIZE:
            return
        bounds = range(bounds.start, rows[-1][0]) if newest_first else range(rows[-1][0] + 1, bounds.stop)


def build_placeholders(values: Sized) -> str:
    """Return one SQL placeholder per value, separated by commas."""
    return ", ".join("?" * len(values))


def parse_record[T](record_type: type[T], content: str, sequence_number: int) -> T:
    """Deserialize a record's content, or raise `LedgerCorruptionError`."""
    try:
        return get_type_adapter(record_type).validate_json(content)
    except ValueError as error:
        cause = format_validation_error(error)
        raise LedgerCorruptionError(f"Record {sequence_number} is corrupted: {cause}. Run `adjudge verify`.") from None


def read_records[T](source: Database | Transaction, record_type: type[T], where: str, *parameters: object) -> list[T]:
    """Read and deserialize the content of the rows of `records` that match `where`."""
    rows = source.fetch_rows(f"SELECT content, seq FROM adjudge.records WHERE {where}", *parameters)
    return [parse_record(record_type, *row) for row in rows]


def normalize_decision_id(decision_id: str) -> str:
    """Return a decision id in its stored form, escaped so that either database accepts it."""
    return escape_text(str(decision_id).strip().lower())


def _resolve_run_id(database: Database, run: str) -> str:
    """Return the full id of the run that a prefix, "last" or "previous" identifies, or raise `InputError`."""
    prefix = escape_text(str(run).strip().lower())
    if prefix in _RUN_ALIAS_OFFSETS:
        sql = "SELECT run FROM adjudge.runs ORDER BY run DESC LIMIT 1 OFFSET ?"
        rows = database.fetch_rows(sql, _RUN_ALIAS_OFFSETS[prefix])
    else:
        sql = "SELECT run FROM adjudge.runs WHERE substr(run, 1, ?) = ? LIMIT 2"
        rows = database.fetch_rows(sql, len(prefix), prefix)
    if len(rows) != 1 or not prefix:
        problem = "Several runs start with" if rows and prefix else "There is no run"
        raise InputError(f'{problem} "{run}" in {database.name}. `adjudge log --runs` lists the runs.')
    return str(rows[0][0])


def list_runs(database: Database, *, older_than: str | None, limit: int) -> list[RunSummary]:
    """Return the summaries of at most `limit` runs, newest first."""
    where, parameters = ("WHERE run < ?", [older_than]) if older_than else ("", [])
    sql = f"SELECT * FROM adjudge.runs {where} ORDER BY run DESC LIMIT ?"
    with database.open_transaction() as transaction:
        return [_build_run_summary(transaction, row) for row in transaction.fetch_rows(sql, *parameters, limit)]


def read_run_summary(database: Database, run: str) -> RunSummary:
    """Return the summary of the run that an id, a prefix or an alias identifies."""
    run = _resolve_run_id(database, run)
    with database.open_transaction() as transaction:
        return _build_run_summary(transaction, transaction.fetch_row("SELECT * FROM adjudge.runs WHERE run = ?", run))


def _build_run_summary(transaction: Transaction, run_row: Sequence[Any]) -> RunSummary:
    run, decision_count, token_count, cost_units, priced_count = run_row
    (start_time,) = transaction.fetch_row("SELECT time FROM adjudge.records WHERE run = ? ORDER BY seq LIMIT 1", run)
    statuses: dict[str, dict[str, int]] = {}
    sql = "SELECT rule, status, sum(n) FROM adjudge.tallies WHERE run = ? GROUP BY rule, status ORDER BY 1, 2"
    for rule, status, verdict_count in transaction.fetch_rows(sql, run):
        statuses.setdefault(rule, {})[status] = int(verdict_count)
    cost = round(cost_units * COST_UNIT_DOLLARS, 12) if priced_count == decision_count else None
    return RunSummary(run, start_time, decision_count, statuses, token_count, cost)


def read_verdict_counts(database: Database, run_id: str) -> list[VerdictCount]:
    """Return a run's rows of the table `tallies`."""
    sql = "SELECT rule, status, value, bucket, n FROM adjudge.tallies WHERE run = ?"
    return [VerdictCount(*row) for row in database.fetch_rows(sql, run_id)]


def read_first_decision(database: Database, run_id: str) -> Recorded | None:
    """Return a run's earliest decision that has not been erased, or `None`."""
    decisions = read_records(database, Recorded, "run = ? AND erased_by IS NULL ORDER BY seq LIMIT 1", run_id)
    return decisions[0] if decisions else None


def find_decisions(database: Database, filters: Filters, *, newest_first: bool = False) -> Iterator[Recorded]:
    """Yield each decision that matches `filters`."""
    filters, bounds = _resolve_run_filter(database, filters), _ALL_SEQUENCE_NUMBERS
    if not (filters.subject or filters.owner):
        bounds = _narrow_bounds(database, filters, bounds)
    for _, decision in _iter_matches(database, filters, bounds, newest_first=newest_first):
        yield decision


def _iter_matches(
    database: Database, filters: Filters, bounds: range, *, newest_first: bool
) -> Iterator[tuple[int, Recorded]]:
    """Yield each matching decision whose sequence number is in `bounds`, with that number."""
    where, parameters = build_where_clause(filters)
    table, conditions = _choose_index(filters)
    index_sql = f"SELECT DISTINCT r.seq FROM adjudge.{table} r WHERE {' AND '.join(conditions) or 'TRUE'}"
    for page in _iter_pages(database, index_sql, list(conditions.values()), bounds, newest_first):
        sql = f"SELECT r.seq, content FROM adjudge.records r WHERE r.seq IN ({build_placeholders(page)}) AND {where}"
        rows = database.fetch_rows(sql, *chain.from_iterable(page), *parameters)
        for sequence_number, content in sorted(rows, reverse=newest_first):
            decision = parse_record(Recorded, content, sequence_number)
            if not filters.text or _contains_text(decision, filters.text):
                yield sequence_number, decision


def _resolve_run_filter(database: Database, filters: Filters) -> Filters:
    return filters if filters.run is None else filters._replace(run=_resolve_run_id(database, filters.run))


def _choose_index(filters: Filters) -> tuple[str, Mapping[str, str]]:
    """Return the table and the conditions that select candidates by one index. SQLite's planner has no statistics."""
    if identity_conditions := _build_identity_conditions(filters):
        return "records", dict(islice(identity_conditions.items(), 1))
    columns = _build_verdict_columns(filters)
    if columns.get("status", "decided") != "decided":
        columns.setdefault("value", columns["status"])
    if not columns:
        return "records", {} if filters.run is None else {"run = ?": filters.run}
    # Concatenating '' to the other columns excludes their indexes from the query plan.
    index_column = "value" if "value" in columns else "rule"
    return "verdicts", {
        f"{name} = ?" if name == index_column else f"{name} || '' = ?": columns[name] for name in columns
    }


def _narrow_bounds(database: Database, filters: Filters, bounds: range) -> range:
    """Intersect `bounds` with the sequence number ranges of the run and of the period that `filters` selects."""
    intervals: list[Any] = [(bounds.start, bounds.stop - 1)]
    if filters.run is not None:
        sql = "SELECT seq FROM adjudge.records WHERE run = ? ORDER BY seq"
        intervals += database.fetch_rows(f"SELECT ({sql} ASC LIMIT 1), ({sql} DESC LIMIT 1)", filters.run, filters.run)
    if conditions := _build_time_conditions(filters):
        # With min(seq) instead of min(seq + 0), Postgres would scan the primary key instead of `records_by_time`.
        sql = f"SELECT min(seq + 0), max(seq + 0) FROM adjudge.records r WHERE {' AND '.join(conditions)}"
        intervals += database.fetch_rows(sql, *conditions.values())
    starts, ends = zip(*intervals, strict=True)
    return range(0) if None in starts or max(starts) > min(ends) else range(max(starts), min(ends) + 1)


def build_where_clause(filters: Filters) -> tuple[str, list[object]]:
    """Translate filters to SQL.

    Args:
        filters: The filters, in which `run` is a full id.

    Returns:
        A condition on `records r`, and its parameters. For `text`, it selects a superset of the matches.

    Raises:
        InputError: A filter's value is invalid.
    """
    if filters.status not in (None, *_STATUSES):
        raise InputError(f"{format_option('status')} must be one of {', '.join(_STATUSES)}; got {filters.status!r}.")
    conditions = _build_identity_conditions(filters) | _build_time_conditions(filters)
    if filters.run is not None:
        conditions["r.run = ?"] = filters.run
    if (text := filters.text) and text.isascii() and text.isprintable() and not set(text) & set("'\\"):
        pattern = json.dumps(text)[1:-1].replace("!", "!!").replace("%", "!%").replace("_", "!_")
        conditions["r.content ILIKE ? ESCAPE '!'"] = f"%{pattern}%"
    clauses, verdict_columns = [LIVE_DECISION_SQL, *conditions], _build_verdict_columns(filters)
    if verdict_columns:
        verdict_clause = " AND ".join(f"v.{column} = ?" for column in verdict_columns)
        clauses.append(f"EXISTS (SELECT 1 FROM adjudge.verdicts v WHERE v.seq = r.seq AND {verdict_clause})")
    return " AND ".join(clauses), [*conditions.values(), *verdict_columns.values()]


def format_identity_filter(name: object) -> str:
    """Convert the value of a `subject` or `owner` filter to text."""
    return name if type(name) is str else serialize_id(name) or ""


def _build_identity_conditions(filters: Filters) -> dict[str, str]:
    names = {"r.subject = ?": filters.subject, "r.owner = ?": filters.owner}
    return {
        condition: build_identity_key(format_identity_filter(name))
        for condition, name in names.items()
        if name is not None
    }


def _build_verdict_columns(filters: Filters) -> dict[str, str]:
    verdict = None if filters.verdict is None else Verdict("decided", filters.verdict)
    columns = {"rule": filters.rule, "status": filters.status, "value": verdict}
    return {column: build_text_key(str(value)) for column, value in columns.items() if value is not None}


def _build_time_conditions(filters: Filters) -> dict[str, str]:
    bounds = [("r.time >= ?", "since", filters.since), ("r.time < ?", "before", filters.before)]
    return {condition: _parse_timestamp(name, bound) for condition, name, bound in bounds if bound is not None}


def _parse_timestamp(keyword: str, value: str | date) -> str:
    try:
        return to_timestamp(value if isinstance(value, datetime) else datetime.fromisoformat(str(value).strip()))
    except ValueError, OverflowError:
        expected_format = "an ISO 8601 date or datetime, such as 2027-01-31 or 2027-01-31T14:30 (UTC)"
        raise InputError(f"{format_option(keyword)} must be {expected_format}; got {str(value)!r}.") from None


def _contains_text(decision: Recorded, query: str) -> bool:
    if any(query.casefold() in text.casefold() for text in iter_texts(decision.state)):
        return True
    # An error message usually quotes a text with `repr`, which escapes apostrophes only if the text also has a `"`.
    variants = (query, repr(query)[1:-1], repr(f'"{query}')[2:-1])
    return any(variant.casefold() in (decision.error or "").casefold() for variant in variants)


def iter_texts(state: Any) -> Iterator[str]:
    """Yield each scalar value of a state as text."""
    if isinstance(state, dict | tuple):
        for part in state.values() if isinstance(state, dict) else state:
            yield from iter_texts(part)
    elif state is not None:
        yield format_state(state)


def search_decisions(database: Database, filters: Filters, *, limit: int, below: int | None = None) -> SearchResult:
    """Search backwards from `below` until `limit` matches, the oldest record or `TIME_LIMIT_SECONDS`."""
    filters = _resolve_run_filter(database, filters)
    build_where_clause(filters)  # Validates the filters even if there is no record to search.
    with database.open_transaction() as transaction:
        head_sequence_number, _ = read_chain_head(transaction)
    bounds = _narrow_bounds(database, filters, range(1, head_sequence_number + 1))
    cursor = bounds.stop if below is None else max(bounds.start, min(below, bounds.stop))
    is_full_scan = filters.text and not (filters.subject or filters.owner)
    stride, max_stride = _INITIAL_STRIDE, _MAX_TEXT_STRIDE if is_full_scan else _MAX_INDEX_STRIDE
    start_time = monotonic()
    matches: list[tuple[int, Recorded]] = []
    while cursor > bounds.start and len(matches) < limit:
        window, stride_start_time = range(max(bounds.start, cursor - stride), cursor), monotonic()
        matches += islice(_iter_matches(database, filters, window, newest_first=True), limit - len(matches))
        cursor = matches[-1][0] if len(matches) == limit else window.start
        if monotonic() - start_time > TIME_LIMIT_SECONDS:
            break
        if monotonic() - stride_start_time < TIME_LIMIT_SECONDS / 8:
            stride = min(2 * stride, max_stride)
    next_cursor = cursor if cursor > bounds.start else None
    return SearchResult([decision for _, decision in matches], bounds.stop - cursor, len(bounds), next_cursor)


def iter_erased_decisions(database: Database, *, newest_first: bool) -> Iterator[ErasedDecision]:
    """Iterate over the headers of the erased decisions."""
    columns = "r.id, r.time, r.run, r.erased_by, (SELECT e.time FROM adjudge.records e WHERE e.seq = r.erased_by)"
    where = "r.kind = 'decision' AND r.erased_by IS NOT NULL"
    return (ErasedDecision(*row) for row in iter_record_rows(database, columns, where, newest_first=newest_first))


def build_erasure_hint(database: Database) -> str:
    """Return a sentence to append to a "no match" message if the ledger has an erasure, or "" if it has none."""
    if not database.fetch_rows(f"SELECT 1 FROM adjudge.records WHERE {NOT_DECISION_SQL} AND kind = 'erasure' LIMIT 1"):
        return ""
    return " Erased decisions have no subject or owner to match: `adjudge log --erased` lists them."
