"""Removes decisions' content from the ledger and the caches, and appends a record of the erasure.

An erasure first stores the sequence numbers to erase, in one commit. It then erases them a page at a time, and
finally purges the deleted bytes from storage. Any later erasure resumes from the step that was interrupted.
"""

import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from stat import S_ISREG
from typing import Any, Literal

from adjudge.core.errors import ErasureUnfinished, NotInLedger, StorageError
from adjudge.core.evidence import Erasure, Recorded, get_current_timestamp
from adjudge.core.formatting import format_count, format_truncated_list
from adjudge.core.serialization import get_type_adapter
from adjudge.ledger.attribution import DecisionAttributor, ErasureSelection
from adjudge.ledger.chain import (
    IndexColumns,
    PendingRecord,
    append_records,
    build_identity_key,
    build_index_columns,
    build_verdict_rows,
    update_totals,
)
from adjudge.ledger.database import Database, RowHasher, Transaction
from adjudge.ledger.queries import (
    LIVE_DECISION_SQL,
    NOT_DECISION_SQL,
    PAGE_SIZE,
    Filters,
    build_placeholders,
    build_where_clause,
    format_identity_filter,
    iter_record_rows,
    normalize_decision_id,
    parse_record,
    read_records,
)
from adjudge.storage.cache import evict_from_memory_caches
from adjudge.storage.disk_cache import DiskCache

type CopyAction = Literal["report", "erase", "keep"]

_UNERASABLE_LOCATIONS = ("output files and exports", "backups and copies", "data that a hosted provider retains")
_NULL_ASSIGNMENTS_SQL = ", ".join(f"{column} = NULL" for column in (*IndexColumns._fields, "salt", "content"))
_CONFIRMED_REQUEST_DIGEST = ""
"""The value of `pending_erasures.request` for a decision to erase, as opposed to a possible copy."""
_MAX_LISTED_IDS = 5


@dataclass(frozen=True)
class ErasureResult:
    """The result of `Ledger.erase`.

    Attributes:
        erased: The number of decisions erased.
        same_text: The number of other decisions that have the same state and were not erased.
        unreachable: Descriptions of the locations that may still contain the content.
    """

    erased: int
    same_text: int
    unreachable: tuple[str, ...]


class PossibleCopiesError(ErasureUnfinished):
    """Every attributed decision is erased, but others may contain the same person's text.

    Attributes:
        decision_ids: The decisions that could be neither attributed nor excluded.
        erased: The number of decisions that this call erased.
    """

    def __init__(self, decision_ids: tuple[str, ...], erased_count: int) -> None:
        super().__init__(decision_ids, erased_count)
        self.decision_ids, self.erased = decision_ids, erased_count

    def __str__(self) -> str:
        return (
            f"Erased {format_count(self.erased, 'decision')}, but {format_count(len(self.decision_ids), 'other')} "
            "may contain a copy of the text and cannot be attributed: "
            f"{format_truncated_list(self.decision_ids, _MAX_LISTED_IDS, str)}. "
            'Inspect them with why(), then repeat with possible_copies="erase" or possible_copies="keep".'
        )


class ErasureRequest:
    """The selection of one erasure, from the arguments of `Ledger.erase`.

    Attributes:
        where: The SQL condition that selects decisions.
        parameters: The parameters of `where`.
        subject: With `owner`, the names whose other decisions are erased too. Both are `None` to erase
            only the decisions that `where` selects.
        owner: See `subject`.
        extra_cache_paths: Cache files to clear, in addition to those that the decisions were recorded with.
    """

    def __init__(
        self, decision_id: str | None, filters: Filters, cache_paths: Iterable[str | os.PathLike[str]]
    ) -> None:
        self.where, self.parameters = build_where_clause(filters)
        if decision_id is not None:
            self.where += " AND r.id = ?"
            self.parameters.append(normalize_decision_id(decision_id))
        names = (filters.subject, filters.owner) if decision_id is filters.before is None else (None, None)
        self.subject, self.owner = (None if name is None else format_identity_filter(name) for name in names)
        paths = (Path(path).expanduser().absolute() for path in cache_paths)
        self.extra_cache_paths = {str(path) for path in paths if _is_existing_cache(path)}

    def select_decisions(self, database: Database) -> ErasureSelection:
        """Find the decisions to erase, and their possible copies."""
        if self.subject is None and self.owner is None:
            rows = iter_record_rows(database, "r.id", self.where, self.parameters)
            return ErasureSelection(frozenset(row[0] for row in rows))
        return DecisionAttributor(database, self.subject, self.owner).select_decisions(self.where, self.parameters)

    def hash_names(self, hasher: RowHasher) -> str:
        """Return the digest under which this request's possible copies are stored in `pending_erasures`."""
        names = [name and build_identity_key(name) for name in (self.subject, self.owner)]
        return hasher.hash_text(json.dumps(names))


def erase_decisions(
    database: Database, request: ErasureRequest, copy_action: CopyAction, confirm_erasure: Callable[[int], bool]
) -> ErasureResult:
    """Execute `request`. Also finish any interrupted erasure, whose decisions the result counts too."""
    reported_copies: frozenset[int] = frozenset()
    if hasher := database.read_row_hasher():
        _process_pending_erasures(database, request.extra_cache_paths)
        # Their reference decisions are erased, so a new search would not find these possible copies.
        reported_copies = _read_pending_erasures(database, request.hash_names(hasher))
    matches, copies = request.select_decisions(database)
    copies = (copies | reported_copies) - matches
    target_sequence_numbers = matches | copies if copy_action == "erase" else matches
    unresolved_copies = copies if copy_action == "report" else frozenset()
    if target_sequence_numbers and not confirm_erasure(len(target_sequence_numbers)):
        return ErasureResult(0, 0, ())
    same_text_count = _count_same_state_decisions(database, target_sequence_numbers)
    if target_sequence_numbers or copies:
        _store_pending_erasures(database, request, target_sequence_numbers, unresolved_copies)
        _process_pending_erasures(database, request.extra_cache_paths)
    purge_result = _purge_erasures(database)
    erased_count, missing_cache_paths = purge_result or (0, [])
    if unresolved_copies:
        raise PossibleCopiesError(tuple(_iter_column_values(database, "id", unresolved_copies)), erased_count)
    if purge_result is None and not target_sequence_numbers and not copies:
        raise NotInLedger(f"No decision in {database.name} matches, so nothing was erased.")
    cache_notes = (f"the cache {path}, which is not on this machine" for path in missing_cache_paths)
    unreachable_locations = (*cache_notes, *database.unerasable_locations, *_UNERASABLE_LOCATIONS)
    return ErasureResult(erased_count, same_text_count, unreachable_locations)


def _count_same_state_decisions(database: Database, target_sequence_numbers: Collection[int]) -> int:
    if not target_sequence_numbers:
        return 0
    digests = set(_iter_column_values(database, "state", target_sequence_numbers))
    return sum(
        digest in digests and sequence_number not in target_sequence_numbers
        for sequence_number, digest in _iter_state_digests(database)
    )


def _iter_state_digests(database: Database) -> Iterator[tuple[int, bytes]]:
    return iter_record_rows(database, "r.state", "r.state IS NOT NULL")


def _iter_column_values(database: Database, column: str, sequence_numbers: Collection[int]) -> Iterator[Any]:
    for page in batched(sorted(sequence_numbers), PAGE_SIZE, strict=False):
        for _, value in iter_record_rows(database, f"r.{column}", f"r.seq IN ({build_placeholders(page)})", page):
            yield value


def _read_pending_erasures(database: Database, request_digest: str) -> frozenset[int]:
    sql = (
        "SELECT p.seq FROM adjudge.pending_erasures p JOIN adjudge.records r ON r.seq = p.seq "
        f"WHERE p.request = ? AND {LIVE_DECISION_SQL}"
    )
    return frozenset(sequence_number for (sequence_number,) in database.fetch_rows(sql, request_digest))


def _store_pending_erasures(
    database: Database,
    request: ErasureRequest,
    target_sequence_numbers: Collection[int],
    unresolved_copies: Collection[int],
) -> None:
    request_digest = request.hash_names(database.get_row_hasher())
    rows = [(sequence_number, _CONFIRMED_REQUEST_DIGEST) for sequence_number in target_sequence_numbers]
    rows += [(sequence_number, request_digest) for sequence_number in unresolved_copies]
    with database.open_transaction(is_write=True) as transaction:
        transaction.execute("DELETE FROM adjudge.pending_erasures WHERE request = ?", request_digest)
        transaction.execute_many("INSERT INTO adjudge.pending_erasures VALUES (?, ?) ON CONFLICT DO NOTHING", rows)
        if not target_sequence_numbers and not unresolved_copies:
            # The deleted digest would allow a dictionary attack on the name. An erasure record triggers its purge.
            _append_erasure(transaction, Erasure((), 0, ()))


def _process_pending_erasures(database: Database, extra_cache_paths: set[str]) -> None:
    for page in batched(sorted(_read_pending_erasures(database, _CONFIRMED_REQUEST_DIGEST)), PAGE_SIZE, strict=False):
        _erase_page(database, page, extra_cache_paths)


def _append_erasure(transaction: Transaction, erasure: Erasure) -> int:
    content = get_type_adapter(Erasure).dump_json(erasure).decode()
    return append_records(transaction, [PendingRecord("erasure", None, get_current_timestamp(), None, content)])[0]


def _erase_page(database: Database, page: Collection[int], extra_cache_paths: set[str]) -> None:
    # The caches are cleared first, because their keys are erased with the decisions. The read uses a write
    # transaction so that a read-only ledger fails before any cache changes.
    with database.open_transaction(is_write=True) as transaction:
        decisions = _read_live_decisions(transaction, page)
    cache_paths = sorted({decision.cache for decision in decisions if decision.cache} | extra_cache_paths)
    state_digests = [digest for decision in decisions if (digest := build_index_columns(decision).state)]
    evict_from_memory_caches(state_digests)
    for cache in _open_local_caches(database, cache_paths):
        cache.evict_states(state_digests)
    with database.open_transaction(is_write=True) as transaction:
        if decisions := _read_live_decisions(transaction, page):
            _clear_decisions(transaction, decisions, cache_paths)


def _read_live_decisions(transaction: Transaction, page: Collection[int]) -> list[Recorded]:
    return read_records(transaction, Recorded, f"erased_by IS NULL AND seq IN ({build_placeholders(page)})", *page)


def _clear_decisions(transaction: Transaction, decisions: list[Recorded], cache_paths: list[str]) -> None:
    """Clear the records of `decisions` and of their reviews, and append the erasure record that lists them."""
    sql = f"SELECT seq FROM adjudge.records WHERE id IN ({build_placeholders(decisions)}) ORDER BY seq"
    rows = transaction.fetch_rows(sql, *(decision.decision_id for decision in decisions))
    erasure = Erasure(tuple(sequence_number for (sequence_number,) in rows), len(decisions), tuple(cache_paths))
    assignments = f"erased_by = {_append_erasure(transaction, erasure)}, {_NULL_ASSIGNMENTS_SQL}"
    transaction.execute_many("DELETE FROM adjudge.pending_erasures WHERE seq = ?", rows)
    transaction.execute_many(f"UPDATE adjudge.records SET {assignments} WHERE seq = ?", rows)
    transaction.execute_many("DELETE FROM adjudge.verdicts WHERE seq = ?", rows)
    totals = [(decision.run, build_index_columns(decision), build_verdict_rows(decision)) for decision in decisions]
    update_totals(transaction, totals, -1)


def _purge_erasures(database: Database) -> tuple[int, list[str]] | None:
    """Purge the bytes of every erasure that no purge record covers, then append a purge record.

    Returns:
        Those erasures' decision count and the paths of their caches that are not on this machine, or `None` if
        there is no such erasure.
    """
    sql = f"SELECT content FROM adjudge.records WHERE {NOT_DECISION_SQL} AND kind = 'purge' ORDER BY seq DESC LIMIT 1"
    # A purge record's content is the sequence number of the last erasure that it covers.
    [(purged_sequence_number,)] = database.fetch_rows(sql) or [(0,)]
    where = f"{NOT_DECISION_SQL} AND kind = 'erasure'"
    rows = iter_record_rows(database, "content", where, start=int(purged_sequence_number) + 1)
    erased_count, last_sequence_number, cache_paths = 0, 0, set[str]()
    for last_sequence_number, content in rows:
        erasure = parse_record(Erasure, content, last_sequence_number)
        erased_count, cache_paths = erased_count + erasure.decisions, cache_paths | set(erasure.caches)
    if not last_sequence_number:
        return None
    _purge_storage(database, sorted(cache_paths))
    with database.open_transaction(is_write=True) as transaction:
        purge_record = PendingRecord("purge", None, get_current_timestamp(), None, str(last_sequence_number))
        append_records(transaction, [purge_record])
    return erased_count, [path for path in sorted(cache_paths) if not _is_existing_cache(Path(path))]


def _purge_storage(database: Database, cache_paths: list[str]) -> None:
    problem = "The decisions can no longer be read, but their bytes may remain"
    database.get_row_hasher()  # Migrates a version 1 ledger whose erasure was left unfinished.
    try:
        for cache in _open_local_caches(database, cache_paths):
            _delete_unrecorded_quotes(database, cache)
        caches = _open_local_caches(database, cache_paths)
        locked_locations = [str(cache.path) for cache in caches if not cache.purge_deleted_rows()]
        locked_locations += [] if database.purge_deleted_rows() else [database.name]
    except StorageError as error:
        raise ErasureUnfinished(f"{problem} until you run the same erase again. {error}") from None
    if locked_locations:
        locations_text, hint = " and ".join(locked_locations), "Close it, then run the same erase again."
        raise ErasureUnfinished(f"{problem} in {locations_text}, which another program is reading. {hint}")


def _delete_unrecorded_quotes(database: Database, cache: DiskCache) -> None:
    """Evict the passages and sentences that a killed run, or a run without a ledger, cached. They have no owner."""
    if state_digests := cache.find_quoted_states():
        state_digests.difference_update(digest for _, digest in _iter_state_digests(database))
        cache.evict_states(list(state_digests))


def _open_local_caches(database: Database, cache_paths: list[str]) -> Iterator[DiskCache]:
    """Open each cache that exists, and any file of the same name in the ledger's directory, which may have moved."""
    paths = [Path(path) for path in cache_paths]
    if database.path:
        paths += [database.path.with_name(path.name) for path in paths]
    for path in dict.fromkeys(path.resolve() for path in paths if _is_existing_cache(path)):
        with closing(DiskCache(path)) as cache:
            yield cache


def _is_existing_cache(path: Path) -> bool:
    # `Path.is_file` returns false for a permission error, so an inaccessible cache would be skipped as missing.
    try:
        return S_ISREG(path.stat().st_mode)
    except PermissionError as error:
        hint = "Erase as a user who has permission."
        raise StorageError(f"Cannot access the cache {path}: {error.strerror}. {hint}") from None
    except OSError, ValueError:
        return False
