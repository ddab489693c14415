"""`Ledger`, the interface to recorded decisions, and the selection of its database backend."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from adjudge.core.errors import InputError, NotInLedger
from adjudge.core.evidence import Recorded, VerdictStatus
from adjudge.core.formatting import escape_text, format_option
from adjudge.core.policy import Policy, Thresholds
from adjudge.ledger.analysis import (
    DEFAULT_MAX_EXAMPLES,
    Explanation,
    RunDiff,
    WhatIfResult,
    diff_runs,
    explain_decision,
    simulate_policy,
)
from adjudge.ledger.chain import append_decisions, build_decision_record, read_chain_head
from adjudge.ledger.database import Database
from adjudge.ledger.queries import (
    ErasedDecision,
    Filters,
    RunSummary,
    SearchResult,
    VerdictCount,
    build_erasure_hint,
    find_decisions,
    iter_erased_decisions,
    list_runs,
    read_first_decision,
    read_run_summary,
    read_verdict_counts,
    search_decisions,
)
from adjudge.ledger.reviews import (
    DecisionLookup,
    ReviewedDecision,
    ReviewQueue,
    ReviewRequest,
    add_reviews,
    build_review_queue,
    find_latest_reviewable_run,
    iter_reviewed_decisions,
    look_up_decisions,
    read_reviewed_decision,
)
from adjudge.ledger.verification import VerificationResult, verify_ledger

if TYPE_CHECKING:
    from adjudge.ledger.erasure import CopyAction, ErasureResult

type _Path = str | os.PathLike[str]


class Ledger:
    """The append-only record of decisions, in SQLite or Postgres.

    No method calls a model or imports the rules' code. The database is opened on first use, so any method raises
    `InputError` if there is no ledger at `location`, and `LedgerError` if the database cannot be used. Use the
    ledger as a context manager, or call `close`.

    Args:
        location: The path of a SQLite file, or a `postgresql://` URL.

    Raises:
        InputError: `location` is neither, or is a URL and the `postgres` extra is not installed.
    """

    def __init__(self, location: _Path) -> None:
        self.database = _create_database(location)

    @property
    def name(self) -> str:
        """The ledger's location without credentials, for messages."""
        return self.database.name

    @property
    def path(self) -> Path | None:
        """The absolute path of a SQLite ledger, or `None` for Postgres."""
        return self.database.path

    def why(self, decision_id: str | None = None, *, subject: object = None) -> Explanation:
        """Explain one decision.

        Args:
            decision_id: The decision's id.
            subject: A subject id, to explain that subject's latest decision instead.

        Returns:
            The `decision`, its `decisive` parts, the threshold changes that would flip its verdicts (`flips`) and
            its `reviews`. Its `str` is the trace.

        Raises:
            InputError: Both arguments were passed, or neither.
            NotInLedger: The decision does not exist or was erased.
        """
        if (decision_id is None) == (subject is None):
            raise InputError(f"Specify either a decision id or {format_option('subject')}, and not both.")
        if decision_id is None:
            decision = next(self.log(subject=subject, newest_first=True), None)
            if decision is None:
                subject_text, hint = escape_text(str(subject), 200), self.build_erasure_hint()
                raise NotInLedger(f'{self.name} has no decision about the subject "{subject_text}".{hint}')
            decision_id = decision.decision_id
        return explain_decision(self.database, decision_id)

    def log(
        self,
        *,
        run: str | None = None,
        rule: str | None = None,
        status: VerdictStatus | None = None,
        verdict: str | bool | None = None,
        subject: object = None,
        owner: object = None,
        since: str | date | None = None,
        before: str | date | None = None,
        text: str | None = None,
        newest_first: bool = False,
    ) -> Iterator[Recorded]:
        """Iterate over the decisions that match every filter. Erased decisions are omitted.

        Args:
            run: A run id, a unique prefix of one, "last" or "previous".
            rule: A rule's key.
            status: "decided", "uncertain" or "failed": the status of `rule`, or of any rule if that is not set.
            verdict: True, false, an option's id or a level's text, for `rule` or for any rule.
            subject: A subject id, as `identified_by` returned it: a string, a number, a UUID or an enum member.
            owner: An owner, in the same forms as `subject`.
            since: The earliest time, inclusive: a date, a datetime or an ISO 8601 string. UTC unless it has a zone.
            before: The latest time, exclusive, in the same forms as `since`.
            text: A case-insensitive substring of the model's input or of a failure's message. It has no index.
            newest_first: Whether to reverse the order of recording.

        Yields:
            Each matching decision, in the order of recording.

        Raises:
            InputError: A filter is invalid, or `run` does not match exactly one run. Raised on iteration.
        """
        filters = Filters(run, rule, status, verdict, subject, owner, since, before, text)
        yield from find_decisions(self.database, filters, newest_first=newest_first)

    def export(
        self,
        *,
        run: str | None = None,
        rule: str | None = None,
        status: VerdictStatus | None = None,
        verdict: str | bool | None = None,
        subject: object = None,
        owner: object = None,
        since: str | date | None = None,
        before: str | date | None = None,
        text: str | None = None,
    ) -> Iterator[str]:
        """Serialize the decisions that match every filter. See `log` for each filter's accepted forms.

        Args:
            run: A run id, a unique prefix of one, "last" or "previous".
            rule: A rule's key.
            status: "decided", "uncertain" or "failed".
            verdict: True, false, an option's id or a level's text.
            subject: A subject id.
            owner: An owner.
            since: The earliest time, inclusive.
            before: The latest time, exclusive.
            text: A substring of the model's input or of a failure's message.

        Yields:
            One line of JSON per decision, which conforms to `Recorded.json_schema()`.

        Raises:
            InputError: A filter is invalid. Raised on iteration.
        """
        filters = Filters(run, rule, status, verdict, subject, owner, since, before, text)
        for decision in find_decisions(self.database, filters):
            yield decision.to_json()

    def what_if(
        self,
        policy: Policy | None = None,
        *,
        yes_above: float | None = None,
        no_below: float | None = None,
        choice_confidence: float | None = None,
        score_confidence: float | None = None,
        examples: int = DEFAULT_MAX_EXAMPLES,
        run: str | None = None,
        rule: str | None = None,
        status: VerdictStatus | None = None,
        verdict: str | bool | None = None,
        subject: object = None,
        owner: object = None,
        since: str | date | None = None,
        before: str | date | None = None,
        text: str | None = None,
    ) -> WhatIfResult:
        """Re-evaluate recorded answers under other thresholds. See `log` for each filter's accepted forms.

        Args:
            policy: The policy to apply. By default, each decision's recorded policy.
            yes_above: Overrides the probability at which a condition is true.
            no_below: Overrides the probability at which a condition is false.
            choice_confidence: Overrides the confidence at which a choice is decided.
            score_confidence: Overrides the confidence at which a scale is decided.
            examples: The maximum length of the result's `changes`.
            run: A run id, a unique prefix of one, "last" or "previous".
            rule: A rule's key. The overrides apply to a rule with per-rule thresholds only if it is named here.
            status: The recorded status: "decided", "uncertain" or "failed".
            verdict: The recorded verdict: true, false, an option's id or a level's text.
            subject: A subject id.
            owner: An owner.
            since: The earliest time, inclusive.
            before: The latest time, exclusive.
            text: A substring of the model's input or of a failure's message.

        Returns:
            The `total` number of verdicts, how many would have `changed`, their `transitions`, and example
            `changes`. `needs_model` counts those that depend on an answer that was never requested.

        Raises:
            InputError: Neither `policy` nor a threshold was passed, or a filter is invalid.
        """
        thresholds = Thresholds(yes_above=yes_above, no_below=no_below)
        thresholds |= {"choice_confidence": choice_confidence, "score_confidence": score_confidence}
        if policy is None and all(value is None for value in thresholds.values()):
            raise InputError(f"Specify a policy or a threshold to change: {', '.join(map(format_option, thresholds))}")
        filters = Filters(run, rule, status, verdict, subject, owner, since, before, text)
        return simulate_policy(find_decisions(self.database, filters), policy, thresholds, rule, examples)

    def diff(self, first: str, second: str, *, examples: int = DEFAULT_MAX_EXAMPLES) -> RunDiff:
        """Compare the verdicts of two runs. Subjects are matched by id, or else by the model's input.

        Args:
            first: The baseline run: an id, a unique prefix of one, "last" or "previous".
            second: The run to compare with it, in the same forms.
            examples: The maximum length of the result's `changes`.

        Returns:
            How many subjects were `compared` and `changed`, the `transitions`, example `changes`, and the `causes`:
            which of wording, model, policy and input differ.

        Raises:
            InputError: `first` or `second` does not match exactly one run.
        """
        return diff_runs(self.log(run=first), self.log(run=second), examples)

    def runs(self, *, limit: int = 50, older_than: str | None = None) -> list[RunSummary]:
        """List runs with their totals.

        Args:
            limit: The maximum number of runs.
            older_than: A full run id, to list only earlier runs.

        Returns:
            The runs' summaries, newest first.
        """
        return list_runs(self.database, older_than=older_than, limit=limit)

    def erased(self, *, newest_first: bool = False) -> Iterator[ErasedDecision]:
        """Iterate over the decisions whose content was erased.

        Args:
            newest_first: Whether to reverse the order of recording.

        Returns:
            Each one's id, time and run, and the time of its erasure.
        """
        return iter_erased_decisions(self.database, newest_first=newest_first)

    def head(self) -> str:
        """Read the hash of the latest record.

        Returns:
            64 hexadecimal digits. Store them outside the ledger, and `verify` can prove that no earlier record changed.
        """
        with self.database.open_transaction() as transaction:
            _, head_hash = read_chain_head(transaction)
        return head_hash.hex()

    def verify(self, head: str | None = None) -> VerificationResult:
        """Check the hash chain, re-evaluate every verdict from its answers, and check the indexes and totals.

        Args:
            head: An earlier result of `head`. Without it, a truncated or rewritten chain is not detected.

        Returns:
            A result that is true if the ledger is intact. Otherwise, its `problem` describes the first failed check.

        Raises:
            InputError: `head` is not 64 hexadecimal digits.
        """
        return verify_ledger(self.database, head)

    def erase(
        self,
        decision_id: str | None = None,
        *,
        subject: object = None,
        owner: object = None,
        before: str | date | None = None,
        caches: _Path | Iterable[_Path] = (),
        confirm: Callable[[int], bool] = lambda decision_count: True,
        possible_copies: CopyAction = "report",
    ) -> ErasureResult:
        """Erase the decisions that match every argument, and their answers in the caches.

        Args:
            decision_id: A decision's id.
            subject: A subject id. Unless `decision_id` or `before` is set, other decisions from the same
                input rows are erased too.
            owner: An owner, with the same effect as `subject`.
            before: A date or time, exclusive. UTC unless it has a zone.
            caches: Cache files to clear, in addition to those that the decisions were recorded with.
            confirm: Called first with the number of decisions. Nothing is erased if it returns false.
            possible_copies: The action for decisions that may contain the same text and cannot be attributed:
                "report" them with an error, "erase" them, or "keep" them.

        Returns:
            The number of decisions `erased`, the number retained that have the `same_text`, and descriptions of the
            `unreachable` locations that may still contain the content.

        Raises:
            InputError: No decision is selected, or an argument is invalid.
            NotInLedger: No decision matches.
            ErasureUnfinished: Erased bytes may remain in a file, or possible copies do: see its `decision_ids`.
        """
        from adjudge.ledger.erasure import ErasureRequest, erase_decisions

        if decision_id is subject is owner is before is None:
            option_names_text = ", ".join(map(format_option, ("subject", "owner", "before")))
            raise InputError(f"Specify what to erase: a decision id, or one of {option_names_text}")
        if possible_copies not in ("report", "erase", "keep"):
            raise InputError(f'possible_copies must be "report", "erase" or "keep"; got {possible_copies!r}.')
        cache_paths = [caches] if isinstance(caches, str | os.PathLike) else caches
        request = ErasureRequest(decision_id, Filters(subject=subject, owner=owner, before=before), cache_paths)
        return erase_decisions(self.database, request, possible_copies, confirm)

    def review(self, decision_id: str, rule: str, label: bool | str) -> None:
        """Record a human label for one rule of a decision.

        Args:
            decision_id: The decision's id.
            rule: The rule's key.
            label: True or false, an option's id or a level's text.

        Raises:
            InputError: The decision, the rule or the label does not exist.
        """
        self.add_reviews([ReviewRequest(decision_id, rule, label)])

    def record(self, decisions: Sequence[Recorded]) -> None:
        """Append decisions in one transaction, and create the ledger if it does not exist.

        Args:
            decisions: The decisions, such as those from another ledger's `log`.

        Raises:
            LedgerError: A decision has a value that cannot be stored. Nothing is recorded.
        """
        self.database.enable_creation()
        append_decisions(self.database, [build_decision_record(decision) for decision in decisions])

    def read_run_summary(self, run: str) -> RunSummary:
        """Read one run's totals.

        Args:
            run: A run id, a unique prefix of one, "last" or "previous".

        Returns:
            The summary, whose `run` is the full id.

        Raises:
            InputError: `run` matches no run, or several.
        """
        return read_run_summary(self.database, run)

    def read_first_decision(self, run_id: str) -> Recorded | None:
        """Read the earliest decision of a run that has not been erased.

        Args:
            run_id: The run's full id.

        Returns:
            The decision, or `None` if the run has none.
        """
        return read_first_decision(self.database, run_id)

    def read_verdict_counts(self, run_id: str) -> list[VerdictCount]:
        """Read a run's verdict counts from the index, without reading its decisions.

        Args:
            run_id: The run's full id.

        Returns:
            One count per combination of rule, status, value and probability bucket.
        """
        return read_verdict_counts(self.database, run_id)

    def search_decisions(self, filters: Mapping[str, Any], *, limit: int, below: int | None = None) -> SearchResult:
        """Find one page of matching decisions, newest first, within an interactive time limit.

        Args:
            filters: The filter keywords of `log`, as a mapping.
            limit: The maximum number of decisions.
            below: The `next_cursor` of the previous page.

        Returns:
            The matches, which may be fewer than `limit` even when `next_cursor` is not `None`.

        Raises:
            InputError: A filter is invalid.
        """
        if unknown_names := filters.keys() - Filters._fields:
            raise InputError(f"Unknown filter {min(unknown_names)!r}; expected {', '.join(Filters._fields)}.")
        return search_decisions(self.database, Filters(**filters), limit=limit, below=below)

    def build_erasure_hint(self) -> str:
        """Build the hint to append to a "no match" message.

        Returns:
            A sentence with a leading space if the ledger has an erasure record, otherwise "".
        """
        return build_erasure_hint(self.database)

    def add_reviews(self, requests: Sequence[ReviewRequest]) -> int:
        """Record several reviews in one transaction.

        Args:
            requests: The reviews. One that repeats its rule's latest review is skipped.

        Returns:
            The number of reviews recorded.

        Raises:
            InputError: A decision, rule or label is invalid. Nothing is recorded.
        """
        return add_reviews(self.database, requests)

    def read_reviewed_decision(self, decision_id: str) -> ReviewedDecision:
        """Read one decision and its reviews.

        Args:
            decision_id: The decision's id.

        Returns:
            The decision and the latest review of each rule that has one.

        Raises:
            NotInLedger: The decision does not exist or was erased.
        """
        return read_reviewed_decision(self.database, decision_id)

    def look_up_decisions(self, decision_ids: Sequence[str]) -> Iterator[DecisionLookup]:
        """Read many decisions and their reviews, a page at a time.

        Args:
            decision_ids: The ids, which may include unknown and erased ones.

        Returns:
            One result per id, in order.
        """
        return look_up_decisions(self.database, decision_ids)

    def iter_reviewed_decisions(self) -> Iterator[ReviewedDecision]:
        """Iterate over the decisions that have a review.

        Returns:
            The decisions with their reviews, most recently reviewed first.
        """
        return iter_reviewed_decisions(self.database)

    def find_latest_reviewable_run(self) -> str | None:
        """Find the latest run that did not grade, certify or learn from labelled rows.

        Returns:
            The run's id, or `None`.
        """
        return find_latest_reviewable_run(self.database)

    def build_review_queue(self, run: RunSummary, rule: str, partition: int | None = None) -> ReviewQueue:
        """Select a rule's uncertain verdicts, and an audit sample of its decided ones, for review.

        Args:
            run: The run's summary.
            rule: A key of `run.statuses`.
            partition: The partition of a large run, from 1. By default, the first with a pending review.

        Returns:
            The queue, which is the same on every call.
        """
        return build_review_queue(self.database, run, rule, partition)

    def close(self) -> None:
        """Close the connection. A later call opens a new one."""
        self.database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Ledger {self.name}>"


def _create_database(location: _Path) -> Database:
    # An invalid `location` may contain a password, so no error message includes it.
    location_text = os.fspath(location).strip() if isinstance(location, str | os.PathLike) else ""
    if scheme_match := re.match(r"postgres(ql)?(\+\w+)?://", location_text, re.IGNORECASE):
        try:
            from adjudge.ledger.postgres import PostgresDatabase
        except ImportError:
            raise InputError(
                "A Postgres ledger requires adjudge's postgres extra. In a clone, run: pip install '.[postgres]'"
            ) from None
        return PostgresDatabase(location_text[scheme_match.end() :])
    if not location_text or re.search(
        r"^[\w+]{2,}:/|://|\b(password|dbname)\s*=|:[^/\\]+@|\0|^:memory:$", location_text
    ):
        raise InputError("The ledger location must be a file path or a postgresql:// URL.")
    from adjudge.ledger.sqlite import SqliteDatabase

    return SqliteDatabase(Path(location).expanduser())
