"""Compute the requests that a run would send, without calling a model."""

from collections import Counter
from collections.abc import Hashable, Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING

from frozendict import frozendict

from adjudge.core.errors import InputError, StorageError
from adjudge.core.evidence import sum_costs
from adjudge.core.formatting import format_cost, format_count
from adjudge.core.serialization import State
from adjudge.core.state import serialize_subject
from adjudge.models.base import BaseModel, Request, split_request
from adjudge.rules.ruleset import SubjectEvaluator
from adjudge.runtime.cache_preview import CachePreview
from adjudge.runtime.dispatch import Questions
from adjudge.runtime.task import Task

if TYPE_CHECKING:
    import sqlite3

MAX_IN_MEMORY_HASHES = 10_000


@dataclass(frozen=True)
class Plan:
    """The requests that a run would send to its primary model, as returned by `.plan()`.

    Planning runs predicates and `seen_as`, and reads the cache. It loads no model, sends nothing and writes nothing.
    The requests, questions, tokens and cost exclude the cached answers.

    Attributes:
        subject_count: The number of subjects.
        decided_by_code: The number of subjects that predicates decide without a model.
        question_count: The number of questions in all requests. Duplicates count once.
        request_count: The number of requests.
        requests: The requests, in order.
        estimated_tokens: The estimated input tokens of all requests.
        estimated_cost: The estimated cost in dollars, or `None` if the model's price is unknown.
        notes: Messages about invalid subjects, duplicates, the cache, the price and escalation.
        cached_count: The number of answers that the cache supplies. Duplicates count once.
    """

    subject_count: int
    decided_by_code: int
    question_count: int
    request_count: int
    requests: tuple[Request, ...]
    estimated_tokens: int
    estimated_cost: float | None
    notes: tuple[str, ...]
    cached_count: int = 0


class _DiskBackedSet:
    """A set of key hashes with bounded memory. Beyond `MAX_IN_MEMORY_HASHES`, it uses a temporary database."""

    def __init__(self) -> None:
        self._memory_hashes: set[int] = set()
        self._connection: sqlite3.Connection | None = None

    def add_key(self, key: Hashable) -> bool:
        """Add `key`, and return whether it is new."""
        if (key_hash := hash(key)) in self._memory_hashes:
            return False
        if len(self._memory_hashes) >= MAX_IN_MEMORY_HASHES:
            return self._insert_on_disk(key_hash)
        self._memory_hashes.add(key_hash)
        return True

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()

    def _insert_on_disk(self, key_hash: int) -> bool:
        if self._connection is None:
            import sqlite3

            self._connection = sqlite3.connect("")
            self._connection.execute("CREATE TABLE hashes (hash INTEGER PRIMARY KEY)")
        try:
            return self._connection.execute("INSERT OR IGNORE INTO hashes VALUES (?)", [key_hash]).rowcount > 0
        except self._connection.OperationalError as error:
            raise StorageError(f"Cannot write a temporary file: {error}. Free disk space, or change TMPDIR.") from error


@dataclass
class _RequestTotals:
    request_count: int = 0
    question_count: int = 0
    token_count: int = 0
    cost: float | None = 0.0

    def add_questions(self, model: BaseModel, state: State, questions: Questions) -> list[Request]:
        """Count the requests that contain `questions`, and return them."""
        requests = split_request(model, Request(state, frozendict(questions))) if questions else []
        for estimate in map(model.estimate, requests):
            self.token_count += estimate.tokens
            self.cost = sum_costs([self.cost, estimate.cost])
        self.request_count += len(requests)
        self.question_count += len(questions)
        return requests


def plan_requests(
    model: BaseModel, task: Task, subjects: Iterable[object], max_stored_requests: int | None, cache: CachePreview
) -> Plan:
    """Return the plan of a run. It counts all requests, and stores at most `max_stored_requests`."""
    stored_requests: list[Request] = []
    error_counts: Counter[str] = Counter()
    subject_count = code_decided_count = duplicate_count = cached_count = bypassed_hit_count = 0
    totals, uncached_totals = _RequestTotals(), _RequestTotals()
    with closing(_DiskBackedSet()) as planned_keys:
        for subject in subjects:
            subject_count += 1
            try:
                questions = SubjectEvaluator(task.rules, subject, task.policy).questions
                if not questions:
                    code_decided_count += 1
                    continue
                projected_subject = task.project_subject(subject)
            except Exception as error:
                if not task.should_isolate_code_errors:
                    raise
                error_counts[str(error) if isinstance(error, InputError) else type(error).__name__] += 1
                continue
            try:
                serialized_state = serialize_subject(projected_subject)
            except InputError as error:
                error_counts[str(error)] += 1
                continue
            questions = {
                question_id: question
                for question_id, question in questions.items()
                if planned_keys.add_key((serialized_state.digest, question.key))
            }
            if not questions:
                duplicate_count += 1
                continue
            missing_questions = cache.find_missing_questions(serialized_state.digest, questions)
            if cache.needs_version_probe and not totals.request_count:
                bypassed_hit_count, missing_questions = len(questions) - len(missing_questions), questions
            if cache.assumption:
                uncached_totals.add_questions(model, serialized_state.state, questions)
            cached_count += len(questions) - len(missing_questions)
            for request in totals.add_questions(model, serialized_state.state, missing_questions):
                if max_stored_requests is None or len(stored_requests) < max_stored_requests:
                    stored_requests.append(request)
    notes = [f"{format_count(count, 'subject')} will not be sent: {reason}" for reason, count in error_counts.items()]
    if duplicate_count:
        notes.append(f"{format_count(duplicate_count, 'subject')} will reuse the answers of an identical one.")
    if cached_count:
        notes.append(f"{format_count(cached_count, 'answer')} will be read from the cache, and not requested.")
    if bypassed_hit_count:
        notes.append(f"The first subject is sent despite the cache, because only a reply resolves {model.name}.")
    if cached_count and cache.assumption:
        notes.append(
            f"This assumes that {cache.assumption}. With a new version, the run needs "
            f"{format_count(uncached_totals.request_count, 'request')} and about "
            f"{format_count(uncached_totals.token_count, 'input token')}, {format_cost(uncached_totals.cost)}."
        )
    notes += cache.notes
    if totals.cost is None:
        notes.append(f"The price of {model.name} is unknown.")
    counts = subject_count, code_decided_count, totals.question_count, totals.request_count
    return Plan(*counts, tuple(stored_requests), totals.token_count, totals.cost, tuple(notes), cached_count)
