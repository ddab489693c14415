"""Finds the decisions about a person or a subject, including those that were recorded without the identifier.

A decision is attributed through its `RowKey`. One that may contain the same text, but whose row key is missing
or inconclusive, is a possible copy: it is reported, and is erased only on request.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

from adjudge.core.evidence import Recorded
from adjudge.core.identity import RowKey
from adjudge.ledger.chain import build_identity_key
from adjudge.ledger.database import Database, RowHasher
from adjudge.ledger.queries import LIVE_DECISION_SQL, iter_record_rows, iter_texts, parse_record, read_records

_MIN_DISTINCTIVE_LENGTH = 20
"""Unrelated rows often share a text with fewer characters, such as "Thanks"."""
_QUOTED_PREFIX_LENGTH = 40
"""An error message may truncate the text that it quotes, so only a prefix is searched for."""
_SEPARATOR_PATTERN = re.compile(r"(?:\\[nrt]|[\W_])+")


class ErasureSelection(NamedTuple):
    """The sequence numbers of the decisions to erase, and of their possible copies."""

    certain_matches: frozenset[int]
    possible_copies: frozenset[int] = frozenset()


class _MatchLevel(IntEnum):
    NONE = 0
    POSSIBLE = 1
    CERTAIN = 2


class _Overlap(IntEnum):
    NONE = 0
    SHORT_TEXT = 1
    DISTINCTIVE_TEXT = 2


@dataclass(frozen=True, slots=True)
class _DecisionFeatures:
    """The parts of a decision that attribution compares.

    Attributes:
        texts: Each scalar value of the state, as its digest and its normalized words.
        digests: The digests of those values and of the row's cells.
        error: The normalized words of a failure's message.
    """

    run: str
    file: str | None
    subject: str | None
    owner: str | None
    row: RowKey | None
    texts: tuple[tuple[str, str], ...]
    digests: frozenset[str]
    error: str

    def get_cell_digest(self, column: str | None) -> str | None:
        """Return the digest of the row's cell in `column`, or `None` if there is no such cell."""
        return self.row.cells.get(column) if self.row and column else None


class DecisionAttributor:
    """Selects the decisions from one person's or one subject's input rows.

    Each attributed decision becomes a reference, with which the remaining decisions (the candidates) are compared.

    Args:
        database: The ledger to search.
        subject: The subject id to erase, or `None` to erase every subject of `owner`.
        owner: The owner to erase, or `None` for any owner of `subject`.
    """

    def __init__(self, database: Database, subject: str | None, owner: str | None) -> None:
        self._database = database
        # A version 1 ledger has no secret and no row keys, so its texts can be hashed with any key.
        self._hasher = database.read_row_hasher() or RowHasher(b"")
        self._identifier_field, self._identifier = ("owner", owner or "") if subject is None else ("subject", subject)
        self._identifier_digest = self._hasher.hash_text(self._identifier)
        self._required_owner = build_identity_key(owner) if subject is not None and owner is not None else None
        self._id_layouts, self._owner_layouts = self._read_layouts("subject"), self._read_layouts("owner")
        self._certain_matches: set[int] = set()
        self._references: set[_DecisionFeatures] = set()
        self._references_by_digest: dict[str, list[_DecisionFeatures]] = defaultdict(list)
        self._references_by_key_digest: dict[str, list[_DecisionFeatures]] = defaultdict(list)
        self._references_by_words: dict[str, list[_DecisionFeatures]] = defaultdict(list)

    def select_decisions(self, where: str, parameters: list[object]) -> ErasureSelection:
        """Select the decisions that match `where`, which have the identifier, and all others from the same rows."""
        for sequence_number, features in self._iter_features(where, parameters):
            self._attribute_decision(sequence_number, features)
        if not self._identifier_digest:
            return ErasureSelection(frozenset(self._certain_matches))
        identifier_parameters: list[object] = [f'%"{self._identifier_digest}"%']
        # This first scan is cheap, and usually finds every decision that the full scan would attribute.
        self._classify_decisions(f"{LIVE_DECISION_SQL} AND r.content LIKE ?", identifier_parameters)
        full_scan_sql = f"{LIVE_DECISION_SQL} AND (r.{self._identifier_field} IS NULL OR r.content LIKE ?)"
        while True:
            reference_count = len(self._references)
            possible_copies = self._classify_decisions(full_scan_sql, identifier_parameters)
            if len(self._references) == reference_count:
                possible_copies |= self._find_unmatched_decisions()
                return ErasureSelection(frozenset(self._certain_matches), frozenset(possible_copies))

    def _classify_decisions(self, where: str, parameters: list[object]) -> set[int]:
        """Attribute every certain match among the selected decisions, and return the possible ones."""
        possible_copies = set()
        for sequence_number, candidate in self._iter_features(where, parameters):
            match self._classify_candidate(candidate):
                case _MatchLevel.CERTAIN:
                    self._attribute_decision(sequence_number, candidate)
                case _MatchLevel.POSSIBLE:
                    possible_copies.add(sequence_number)
        return possible_copies

    def _iter_features(self, where: str, parameters: list[object]) -> Iterator[tuple[int, _DecisionFeatures]]:
        for sequence_number, content in iter_record_rows(self._database, "r.content", where, parameters):
            if sequence_number not in self._certain_matches:
                yield sequence_number, self._extract_features(parse_record(Recorded, content, sequence_number))

    def _extract_features(self, decision: Recorded) -> _DecisionFeatures:
        row = decision.row if decision.row and decision.row.key_id == self._hasher.key_id else None
        digest_text_pairs = ((self._hasher.hash_text(text), text) for text in iter_texts(decision.state))
        texts = tuple((digest, _normalize_words(text)) for digest, text in digest_text_pairs if digest)
        digests = {digest for digest, _ in texts}.union(row.cells.values() if row else ())
        return _DecisionFeatures(
            decision.run,
            decision.tags.get("file"),
            decision.subject and build_identity_key(decision.subject),
            decision.owner and build_identity_key(decision.owner),
            row,
            texts,
            frozenset(digests - {""}),
            _normalize_words(decision.error or ""),
        )

    def _read_layouts(self, field: str) -> dict[str, set[frozenset[str]]]:
        """Return each column that a run read `field` from, with the column sets of those runs' rows."""
        where = f"seq IN (SELECT min(seq) FROM adjudge.records WHERE {field} IS NOT NULL GROUP BY run)"
        layouts: dict[str, set[frozenset[str]]] = {}
        for decision in read_records(self._database, Recorded, where):
            row = decision.row
            if row and (column := row.owner_column if field == "owner" else row.id_column):
                layouts.setdefault(column, set()).add(frozenset(row.cells))
        return layouts

    def _attribute_decision(self, sequence_number: int, features: _DecisionFeatures) -> None:
        self._certain_matches.add(sequence_number)
        if features.row:
            features = replace(features, row=self._infer_identifier_columns(features.row))
        if features in self._references:
            return
        self._references.add(features)
        for digest in features.digests:
            self._references_by_digest[digest].append(features)
        row = features.row
        identifier_digests = (
            (features.get_cell_digest(row.id_column), features.get_cell_digest(row.owner_column)) if row else ()
        )
        for key in filter(None, (features.subject, *identifier_digests, *(digest for digest, _ in features.texts))):
            self._references_by_key_digest[key].append(features)
        for _, words in features.texts:
            self._references_by_words[words].append(features)

    def _infer_identifier_columns(self, row: RowKey) -> RowKey:
        """Infer the id and owner columns of a row whose run declared none, from the other runs."""
        id_column = row.id_column or min(row.cells.keys() & self._id_layouts.keys(), default=None)
        if self._identifier_field == "subject":
            owner_columns = row.cells.keys() & self._owner_layouts.keys()
            owner_column = row.owner_column or min(owner_columns, default=None)
        else:
            identifier_columns = self._find_identifier_columns(row)
            preferred_columns = (
                identifier_columns & {row.owner_column} or identifier_columns & self._owner_layouts.keys()
            )
            owner_column = min(preferred_columns or identifier_columns, default=None)
            if owner_column:
                self._owner_layouts.setdefault(owner_column, set()).add(frozenset(row.cells))
        return replace(row, id_column=id_column, owner_column=owner_column)

    def _find_identifier_columns(self, row: RowKey) -> set[str]:
        return {column for column, digest in row.cells.items() if digest == self._identifier_digest}

    def _classify_candidate(self, candidate: _DecisionFeatures) -> _MatchLevel:
        if self._required_owner and candidate.owner not in (None, self._required_owner):
            return _MatchLevel.NONE
        row = candidate.row
        identifier_columns = self._find_identifier_columns(row) if row else set()
        if row and self._identifier_field == "owner" and self._is_owner_cell(row, identifier_columns, candidate.owner):
            return _MatchLevel.CERTAIN
        if getattr(candidate, self._identifier_field) is not None:
            # It was recorded under another identifier, which can come from another column of the same row.
            is_same_row = any(_is_same_row(reference, candidate) for reference in self._find_references(candidate))
            return _MatchLevel.CERTAIN if is_same_row else _MatchLevel.NONE
        layouts = self._owner_layouts if self._identifier_field == "owner" else self._id_layouts
        has_declared_identifier = bool(identifier_columns & layouts.keys())
        if (
            self._identifier_field == "owner"
            and not has_declared_identifier
            and any(map(candidate.get_cell_digest, layouts))
        ):
            return _MatchLevel.POSSIBLE if self._has_corrected_owner(candidate) else _MatchLevel.NONE
        references = self._find_references(candidate)
        match = max((_compare_features(reference, candidate) for reference in references), default=_MatchLevel.NONE)
        # A number such as 7 occurs in unrelated cells too, so it matches only in a known id or owner column.
        has_identifier = has_declared_identifier or (
            bool(identifier_columns) and not self._identifier.strip().isdigit()
        )
        if has_identifier and self._identifier_field == "owner":
            has_text_overlap = any(_measure_overlap(reference, candidate) for reference in references)
            return _MatchLevel.CERTAIN if has_text_overlap else max(match, _MatchLevel.POSSIBLE)
        return _MatchLevel.POSSIBLE if has_identifier and not self._references else match

    def _has_corrected_owner(self, candidate: _DecisionFeatures) -> bool:
        """Return whether a row with another owner has the id and the distinctive text of an attributed row."""
        return any(
            reference.row
            and reference.get_cell_digest(reference.row.id_column) == id_digest
            and _measure_overlap(reference, candidate) is _Overlap.DISTINCTIVE_TEXT
            for id_digest in filter(None, map(candidate.get_cell_digest, self._id_layouts))
            for reference in self._references_by_key_digest.get(id_digest, ())
        )

    def _is_owner_cell(self, row: RowKey, identifier_columns: set[str], recorded_owner: str | None) -> bool:
        """Return whether the row has the owner's identifier in a column that another run read owners from."""
        # An email address is unique across tables. Other identifiers are unique only within one.
        is_unique = "@" in self._identifier and recorded_owner is None
        return any(
            is_unique or layout <= row.cells.keys() or (len(row.cells) > 1 and row.cells.keys() <= layout)
            for column in identifier_columns
            for layout in self._owner_layouts.get(column, ())
        )

    def _find_references(self, candidate: _DecisionFeatures) -> list[_DecisionFeatures]:
        """Return the attributed decisions that share an identifier or a text with `candidate`."""
        groups = [self._references_by_key_digest.get(key or "") for key in (candidate.subject, *candidate.digests)]
        groups += [self._references_by_digest.get(digest) for digest, _ in candidate.texts]
        groups += [group for words, group in self._references_by_words.items() if _is_quoted(words, candidate)]
        for _, candidate_words in candidate.texts:
            if len(candidate_words) >= _MIN_DISTINCTIVE_LENGTH:
                groups += [group for words, group in self._references_by_words.items() if candidate_words in words]
        return list({reference for group in groups if group for reference in group})

    def _find_unmatched_decisions(self) -> set[int]:
        """Find the decisions without an identifier or a row key, from the references' files, that match no other row.

        Their states may come from a column that no identified run used, so a text comparison cannot exclude them.

        Returns:
            Their sequence numbers.
        """
        files = {reference.file for reference in self._references if reference.file}
        if not files:
            return set()
        sql = f"SELECT run FROM adjudge.records WHERE {self._identifier_field} IS NOT NULL GROUP BY run"
        identified_runs = {run for (run,) in self._database.fetch_rows(sql)}
        sequence_numbers_by_key: dict[str, set[int]] = defaultdict(set)
        unmatched_sequence_numbers = set()
        no_row_key_sql = f"{LIVE_DECISION_SQL} AND r.{self._identifier_field} IS NULL AND r.content NOT LIKE ?"
        for sequence_number, candidate in self._iter_features(no_row_key_sql, [f'%"key_id":"{self._hasher.key_id}"%']):
            if (
                candidate.file in files
                and candidate.run not in identified_runs
                and (candidate.texts or candidate.error)
            ):
                unmatched_sequence_numbers.add(sequence_number)
                longest_digest, _ = max(candidate.texts, key=lambda text: len(text[1]), default=("", ""))
                for key in filter(None, (candidate.subject, longest_digest)):
                    sequence_numbers_by_key[key].add(sequence_number)
        for _, other_features in self._iter_features(LIVE_DECISION_SQL, []) if unmatched_sequence_numbers else ():
            if other_features.run in identified_runs and other_features.file in files:
                for key in (other_features.subject or "", *other_features.digests):
                    unmatched_sequence_numbers -= sequence_numbers_by_key.pop(key, set())
        return unmatched_sequence_numbers


def _get_identifier_columns(row: RowKey) -> set[str]:
    return {column for column in (row.id_column, row.owner_column) if column and row.cells.get(column)}


def _is_same_row(reference: _DecisionFeatures, candidate: _DecisionFeatures) -> bool:
    """Return whether two rows are equal, identifiers included, apart from columns that were added to one of them."""
    if not reference.row or not candidate.row:
        return False
    identifier_columns = _get_identifier_columns(reference.row)
    smaller_row, larger_row = sorted((reference.row.cells, candidate.row.cells), key=len)
    has_identifiers = bool(identifier_columns) and identifier_columns <= smaller_row.keys()
    return has_identifiers and len(smaller_row) > 1 and smaller_row.items() <= larger_row.items()


def _compare_features(reference: _DecisionFeatures, candidate: _DecisionFeatures) -> _MatchLevel:
    """Classify whether `candidate`, which lacks the identifier to erase, came from the row of `reference`."""
    if _is_same_row(reference, candidate):
        return _MatchLevel.CERTAIN
    if reference.file and reference.run == candidate.run:
        return _MatchLevel.NONE  # A run on a file judges each row once.
    overlap = _measure_overlap(reference, candidate)
    has_same_id = reference.subject is not None and reference.subject == candidate.subject
    has_other_id = None not in (reference.subject, candidate.subject) and not has_same_id
    is_same_source = reference.file == candidate.file
    differing_columns: set[str] = set()
    if reference.row and candidate.row:
        cells, other_cells = reference.row.cells, candidate.row.cells
        id_column, owner_column = reference.row.id_column, reference.row.owner_column
        differing_columns = {column for column in cells if other_cells.get(column, cells[column]) != cells[column]}
        has_all_columns = cells.keys() <= other_cells.keys()
        # A cell that is blank in `candidate` may have been set later, so it is not a contradiction.
        nonblank_differing_columns = {column for column in differing_columns if other_cells[column]}
        if id_column in nonblank_differing_columns and has_all_columns:
            return _MatchLevel.NONE
        id_digest = reference.get_cell_digest(id_column)
        if id_digest and id_digest == candidate.get_cell_digest(id_column):
            has_same_id = True
        if owner_column in differing_columns and reference.get_cell_digest(owner_column):
            if owner_column in nonblank_differing_columns or (nonblank_differing_columns and not has_same_id):
                return _MatchLevel.NONE
            if has_same_id:
                differing_columns.remove(owner_column)
        is_same_source = has_all_columns
    if has_same_id:
        if overlap is _Overlap.DISTINCTIVE_TEXT or (overlap and is_same_source and not differing_columns):
            return _MatchLevel.CERTAIN
        return _MatchLevel.POSSIBLE if overlap or is_same_source else _MatchLevel.NONE
    required_overlap = _Overlap.DISTINCTIVE_TEXT if differing_columns or has_other_id else _Overlap.SHORT_TEXT
    return _MatchLevel.POSSIBLE if overlap >= required_overlap else _MatchLevel.NONE


def _measure_overlap(first_features: _DecisionFeatures, second_features: _DecisionFeatures) -> _Overlap:
    overlap = _Overlap.NONE
    for source, target in ((first_features, second_features), (second_features, first_features)):
        for digest, words in source.texts:
            if digest in target.digests or _is_quoted(words, target):
                if len(words) >= _MIN_DISTINCTIVE_LENGTH:
                    return _Overlap.DISTINCTIVE_TEXT
                if digest not in target.digests:
                    overlap = _Overlap.SHORT_TEXT
        if source.texts and all(digest in target.digests for digest, _ in source.texts):
            overlap = _Overlap.SHORT_TEXT
    return overlap


def _is_quoted(words: str, target: _DecisionFeatures) -> bool:
    """Return whether `words` occur in the error message of `target`, or are a distinctive part of one of its texts."""
    if len(words) >= _MIN_DISTINCTIVE_LENGTH:
        return words[:_QUOTED_PREFIX_LENGTH] in target.error or any(words in text for _, text in target.texts)
    return bool(words and target.error) and f" {words} " in f" {target.error} "


def _normalize_words(text: str) -> str:
    """Remove case, punctuation and escapes, so that a text matches its `repr`."""
    return _SEPARATOR_PATTERN.sub(" ", text.casefold()).strip()
