"""Fetch answers from one model, and request each at most once.

`Dispatcher` runs on worker threads: it reads the cache, calls the model, validates replies and stores answers.
`AnswerResolver` runs in the caller's thread: it deduplicates the subjects of a run and builds request records.
`Budget` rejects a request that could exceed the engine's cost limit.
"""

import copy
import time
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from frozendict import frozendict

from adjudge.core.errors import (
    AdjudgeError,
    BudgetReached,
    InputError,
    ModelError,
    ModelUnavailable,
    RequestTooLarge,
    StorageError,
)
from adjudge.core.evidence import RequestRecord
from adjudge.core.formatting import format_cost, format_option
from adjudge.core.questions import Question, Usage
from adjudge.core.serialization import State
from adjudge.core.state import SerializedState
from adjudge.models.base import BaseModel, CancellationToken, Reply, Request, bisect_request, split_request
from adjudge.models.learned import LearnedModel
from adjudge.models.local import LocalModel
from adjudge.models.validation import check_answers
from adjudge.runtime.scheduling import BatchQueue, Steps, WorkerPool
from adjudge.storage.cache import Cache, CachedAnswer, CacheEntry, compute_question_digest
from adjudge.storage.forks import ForkSafeLock


class Budget:
    """Tracks spending, and rejects a request that, with those in flight, could exceed `limit` dollars.

    Attributes:
        total_cost: The dollars spent, or `None` once a reply had no known price.
        is_calibrated: Whether an estimate has been compared with an actual cost.
    """

    def __init__(self, limit: float | None) -> None:
        # Worker threads raise `BudgetReached`, and they do not inherit the caller's option formatter.
        self._option_name = format_option("max_cost")
        if limit is not None and not (isinstance(limit, int | float) and limit >= 0):
            raise InputError(f"{self._option_name} must be a non-negative number of dollars; got {limit!r}.")
        self.limit = limit
        self.total_cost: float | None = 0.0
        self.is_calibrated = False
        self._lock = ForkSafeLock()
        self._charged_cost = self._in_flight_cost = 0.0
        self._correction_factor = 1.0

    def reserve_cost(self, estimated_cost: float | None) -> float:
        """Count a request as in flight and return its reservation, or raise `BudgetReached`."""
        if self.limit is None:
            return 0.0
        if estimated_cost is None:
            raise BudgetReached(f"This model's price is unknown, so {self._option_name} cannot be enforced. Remove it.")
        with self._lock:
            if self._charged_cost + (self._in_flight_cost + estimated_cost) * self._correction_factor > self.limit:
                formatted_limit = format_cost(self.limit)
                raise BudgetReached(
                    f"Stopped before exceeding the budget of {formatted_limit}. Raise {self._option_name} to continue."
                )
            self._in_flight_cost += estimated_cost
        return estimated_cost

    def release_reservation(self, reserved_cost: float, *, is_possibly_billed: bool) -> None:
        """Release the reservation of a failed request. Its cost is unreported, so charge it if possibly billed."""
        with self._lock:
            self._in_flight_cost -= reserved_cost
            if is_possibly_billed:
                self._charged_cost += reserved_cost * self._correction_factor

    def settle_reservation(self, reserved_cost: float, cost: float | None) -> None:
        """Replace a reservation with the actual `cost`, and correct later estimates if it was too low."""
        with self._lock:
            self._in_flight_cost -= reserved_cost
            self._charged_cost += reserved_cost if cost is None else cost
            self.total_cost = None if cost is None or self.total_cost is None else self.total_cost + cost
            self.is_calibrated = self.is_calibrated or cost != 0 or not reserved_cost
            if cost and reserved_cost:
                self._correction_factor = max(self._correction_factor, cost / reserved_cost)

    def get_remaining_budget(self) -> float | None:
        """Return the remaining dollars, counting requests in flight as spent, or `None` if there is no limit."""
        if self.limit is None:
            return None
        with self._lock:
            return max(0.0, self.limit - self._charged_cost - self._in_flight_cost * self._correction_factor)

    def allocate_remaining_budget(self) -> float | None:
        """Charge and return the remaining budget, so that only the caller can spend that amount."""
        with self._lock:
            remaining_budget = self.get_remaining_budget()
            self._charged_cost += remaining_budget or 0.0
        return remaining_budget

    def refund_cost(self, cost: float | None) -> None:
        """Reverse a charge of `cost` dollars, such as the unspent remainder of an allocation."""
        with self._lock:
            self._charged_cost -= cost or 0.0


MAX_RECENT_STATES = 10_000
VERSION_TTL_SECONDS = 60.0
_LOOKUP_BATCH_SIZE = 500
# A larger request counts as several jobs, so that a batch of long texts does not run for minutes uncached.
_BYTES_PER_JOB, _TOKENS_PER_JOB = 500, 500
# One call of the embedded model can take minutes. Its requests are queued by size class, with these upper
# bounds in tokens, and the queues run concurrently, so a request never waits for one of a larger class.
_SIZE_CLASS_TOKENS = (2_000, 20_000, 100_000)
_ZERO_USAGE = Usage()

type Questions = Mapping[str, Question]
type ResolveFunction = Callable[[SerializedState, Questions, str], Steps[Resolution]]
type _LookupResult = dict[bytes, dict[bytes, dict[str | None, CachedAnswer]]]
"""Cached answers by state digest, question digest and model version."""
type _Responses = Mapping[str, CachedAnswer | _Refusal]


@dataclass(eq=False)
class RunContext:
    """The state of one run that worker threads read.

    Attributes:
        cancellation: Set when the caller stops waiting for the run.
        stop_error: The error after which no further request of the run is sent.
        size_class: The size class of the run's largest request so far, so that a long run uses one queue.
    """

    cancellation: CancellationToken = field(default_factory=CancellationToken)
    stop_error: AdjudgeError | None = None
    size_class: int = 0

    def stop_run(self, error: AdjudgeError) -> AdjudgeError:
        """Set `stop_error` if it is unset, and return it."""
        if self.stop_error is None:
            # One error can stop several runs, and each sets `result` on a separate copy.
            error_copy = copy.copy(error)
            error_copy.__cause__ = error.__cause__
            self.stop_error = error_copy
        return self.stop_error


class ModelCallResult(NamedTuple):
    """A validated reply, its duration, and its answers in cacheable form by question id."""

    reply: Reply
    duration_seconds: float
    answers: dict[str, CachedAnswer]


class _ModelCall(NamedTuple):
    run_context: RunContext
    request: Request
    state_digest: bytes


class Dispatcher:
    """The cache and request queues of one model, shared by all runs of an engine.

    Attributes:
        version: The version that the model declares. It is read when the cache first returns an entry.
        last_reply_version: The version in the latest reply, with its `time.monotonic()` timestamp.
    """

    def __init__(self, model: BaseModel, cache: Cache | None, budget: Budget, concurrency: int | None) -> None:
        self.model, self.cache, self._budget, self._concurrency = model, cache, budget, concurrency
        self.version: str | None = None
        self.last_reply_version: tuple[str | None, float] | None = None
        self.cache_namespace = f"{model.provider} {model.endpoint}"
        self.lookup_queue = BatchQueue(self._read_cache, batch_size=_LOOKUP_BATCH_SIZE)
        self._is_embedded = isinstance(model, LocalModel | LearnedModel)
        queue_count = len(_SIZE_CLASS_TOKENS) + 1 if self._is_embedded else 1
        self._call_queues = [
            WorkerPool(self._execute_calls, batch_size=model.batch_size, get_capacity=self._get_capacity)
            for _ in range(min(queue_count, concurrency or queue_count))
        ]

    def submit_request(
        self, run_context: RunContext, state: SerializedState, request: Request
    ) -> Future[ModelCallResult | AdjudgeError]:
        weight, queue = max(1, state.byte_count / _BYTES_PER_JOB), self._call_queues[0]
        if self._is_embedded:
            token_count = self.model.estimate(request).tokens
            weight = max(weight, token_count / _TOKENS_PER_JOB)
            run_context.size_class = max(run_context.size_class, bisect_left(_SIZE_CLASS_TOKENS, token_count))
            queue = self._call_queues[min(run_context.size_class, len(self._call_queues) - 1)]
        return queue.submit_job(run_context, _ModelCall(run_context, request, state.digest), weight)

    def get_recent_version(self) -> tuple[str | None] | None:
        """Return the version of a reply from the last `VERSION_TTL_SECONDS`, in a tuple because it may be `None`."""
        last_reply = self.last_reply_version
        return (last_reply[0],) if last_reply and time.monotonic() - last_reply[1] < VERSION_TTL_SECONDS else None

    def cancel_run(self, run_context: RunContext) -> None:
        run_context.cancellation.cancel()
        for queue in self._call_queues:
            queue.discard_jobs(run_context)

    def wait_until_idle(self) -> None:
        self.lookup_queue.wait_until_idle()
        for queue in self._call_queues:
            queue.wait_until_idle()

    def _get_capacity(self) -> int:
        if self._budget.limit is not None and not self._budget.is_calibrated:
            return 1
        try:
            capacity = self.model.get_capacity()
            return min(capacity, self._concurrency or capacity)
        except Exception as error:
            raise self._wrap_error(error, "get_capacity") from error

    def _wrap_error(self, error: Exception, method_name: str) -> AdjudgeError:
        """Return the error that callers receive when a method of the model raises `error`."""
        if isinstance(error, AdjudgeError):
            return copy.copy(error)
        wrapped_error = ModelError(
            f"In {method_name}(), the model {self.model.name} raised {type(error).__name__}: {error}"
        )
        wrapped_error.__cause__ = error
        return wrapped_error

    def _read_cache(self, state_digests: Sequence[bytes]) -> _LookupResult:
        assert self.cache is not None
        result: _LookupResult = {}
        for state_digest, question_digest, answer in self.cache.find_entries([*dict.fromkeys(state_digests)]):
            result.setdefault(state_digest, {}).setdefault(question_digest, {})[answer.model] = answer
        if self.version is None and result:
            try:
                self.version = self.model.version()
            except Exception as error:
                raise self._wrap_error(error, "version") from error
        return result

    def _execute_calls(self, calls: Sequence[_ModelCall]) -> list[ModelCallResult | AdjudgeError]:
        reservations = [(call, self._reserve_cost(call)) for call in calls]
        requests = [call.request for call, cost in reservations if isinstance(cost, float)]
        start_time = time.perf_counter()
        replies = iter(self._call_model(requests) if requests else ())
        duration_seconds = (time.perf_counter() - start_time) / max(1, len(requests))
        results = [
            self._process_reply(call, next(replies), cost, duration_seconds) if isinstance(cost, float) else cost
            for call, cost in reservations
        ]
        if self.cache is not None:
            self._store_answers(self.cache, calls, results)
        return results

    def _reserve_cost(self, call: _ModelCall) -> float | AdjudgeError:
        """Return the cost reserved for `call`, or the error that prevents sending it."""
        if call.run_context.stop_error is not None:
            return call.run_context.stop_error
        if self._budget.limit is None:
            return 0.0
        try:
            return float(self._budget.reserve_cost(self.model.estimate(call.request).cost))
        except ModelUnavailable as error:
            return call.run_context.stop_run(error)
        except Exception as error:
            return self._wrap_error(error, "estimate")

    def _call_model(self, requests: list[Request]) -> Sequence[Reply | AdjudgeError]:
        try:
            replies = list(self.model.answer(requests))
        except Exception as error:
            return [error if isinstance(error, AdjudgeError) else self._wrap_error(error, "answer")] * len(requests)
        if len(replies) != len(requests):
            message = f"The model {self.model.name} returned {len(replies)} replies to {len(requests)} requests."
            return [ModelError(message)] * len(requests)
        return replies

    def _process_reply(
        self, call: _ModelCall, reply: Reply | AdjudgeError, reserved_cost: float, duration_seconds: float
    ) -> ModelCallResult | AdjudgeError:
        try:
            if not isinstance(reply, AdjudgeError):
                check_answers(call.request, reply)
        except ModelError as error:
            reply = error
        if isinstance(reply, AdjudgeError):
            # A request that timed out or received an invalid reply may have been billed. A rejected one was not.
            is_rejected = isinstance(reply, RequestTooLarge | ModelUnavailable)
            is_timeout = isinstance(reply.__cause__, TimeoutError)
            self._budget.release_reservation(reserved_cost, is_possibly_billed=is_timeout or not is_rejected)
            return call.run_context.stop_run(reply) if isinstance(reply, ModelUnavailable) else reply
        self._budget.settle_reservation(reserved_cost, reply.cost)
        self.last_reply_version = reply.model, time.monotonic()
        token_count, remainder = divmod(reply.usage.input_tokens, len(call.request.questions))
        answers = {
            question_id: CachedAnswer(reply.answers[question_id], reply.model, token_count + (index < remainder))
            for index, question_id in enumerate(call.request.questions)
            if question_id in reply.answers
        }
        return ModelCallResult(reply, duration_seconds, answers)

    def _store_answers(self, cache: Cache, calls: Sequence[_ModelCall], results: Sequence[object]) -> None:
        entries = [
            CacheEntry(
                digest, compute_question_digest(self.cache_namespace, request.questions[question_id].key), answer
            )
            for (_, request, digest), result in zip(calls, results, strict=True)
            if isinstance(result, ModelCallResult)
            for question_id, answer in result.answers.items()
        ]
        try:
            if entries:
                cache.store_entries(entries)
        except StorageError as error:
            for call in calls:
                call.run_context.stop_run(error)
            raise


class Resolution(NamedTuple):
    """Records that answer or refuse every question, or an `error` with the records that were billed before it."""

    records: list[RequestRecord]
    error: Exception | None = None


class _Refusal(NamedTuple):
    """A refused question. Duplicate subjects of the same run share it; the cache never stores it."""

    model: str | None
    token_count: int = 0


@dataclass(slots=True)
class _SharedResponses:
    """The responses about one state in a run, by `Question.key`. Duplicates wait on `fetch_future`."""

    responses: dict[str, CachedAnswer | _Refusal] = field(default_factory=dict)
    is_fetching: bool = False
    fetch_future: Future[Exception | None] | None = None

    def complete_fetch(self, error: Exception | None) -> None:
        future, self.fetch_future, self.is_fetching = self.fetch_future, None, False
        if future is not None:
            future.set_result(error)


class AnswerResolver:
    """Resolves the questions of one run for one model. Only the caller's thread uses it, so it has no lock.

    With `should_reuse_version`, an alias resolves to the version of a reply from the last `VERSION_TTL_SECONDS`.
    Otherwise every single call would send a request to resolve the alias before it can use the cache.
    """

    def __init__(self, dispatcher: Dispatcher, run_context: RunContext, *, should_reuse_version: bool) -> None:
        self._dispatcher, self._run_context, self._provider = dispatcher, run_context, dispatcher.model.provider
        self._recent_states: OrderedDict[bytes, _SharedResponses] = OrderedDict()
        self._alias_version = dispatcher.get_recent_version() if should_reuse_version else None
        self._version_probe: Future[Any] | None = None

    def resolve_answers(self, state: SerializedState, questions: Questions, decision_id: str) -> Steps[Resolution]:
        """Resolve `questions` from earlier subjects with the same state, then the cache, then the model."""
        state_entry = self._get_shared_responses(state.digest)
        while state_entry.is_fetching:
            state_entry.fetch_future = future = state_entry.fetch_future or Future()
            yield future
            if (fetch_error := future.result()) is not None:
                return Resolution([], fetch_error)
        reused_responses = {
            question_id: state_entry.responses[question.key]
            for question_id, question in questions.items()
            if question.key in state_entry.responses
        }
        records: list[RequestRecord] = []
        if missing_questions := _exclude_questions(questions, reused_responses):
            state_entry.is_fetching = True
            new_responses: dict[str, CachedAnswer | _Refusal] = {}
            try:
                if self._dispatcher.cache:
                    new_responses |= yield from self._get_cached_answers(state, missing_questions)
                    reused_responses |= new_responses
                requests = self._build_requests(state, _exclude_questions(missing_questions, new_responses))
                while requests:
                    request = requests.pop(0)
                    result = yield from self._send_request(state, request)
                    if isinstance(result, ModelCallResult):
                        records.append(self._build_request_record(decision_id, request, result))
                        new_responses |= _get_responses(request, result)
                    elif isinstance(result, RequestTooLarge) and len(request.questions) > 1:
                        requests[:0] = bisect_request(request)
                    else:
                        raise result.with_traceback(None)
            except Exception as error:
                state_entry.complete_fetch(error)
                return Resolution(records, error)
            for question_id, response in new_responses.items():
                state_entry.responses[questions[question_id].key] = response
            state_entry.complete_fetch(None)
        if reused_responses:
            records[:0] = self._build_reuse_records(decision_id, state.state, questions, reused_responses)
        return Resolution(records)

    def _get_shared_responses(self, state_digest: bytes) -> _SharedResponses:
        if (state_entry := self._recent_states.get(state_digest)) is None:
            state_entry = self._recent_states[state_digest] = _SharedResponses()
            if len(self._recent_states) > MAX_RECENT_STATES:
                self._recent_states.popitem(last=False)
        return state_entry

    def _get_cached_answers(self, state: SerializedState, questions: Questions) -> Steps[dict[str, CachedAnswer]]:
        dispatcher = self._dispatcher
        yield (lookup_future := dispatcher.lookup_queue.submit_job(state.digest))
        if not (entries := lookup_future.result().get(state.digest)):
            return {}
        cached_answers = {}
        for question_id, question in questions.items():
            if answers_by_version := entries.get(compute_question_digest(dispatcher.cache_namespace, question.key)):
                if dispatcher.version is not None:
                    version = dispatcher.model.select_member(question).version()
                elif (version := dispatcher.model.name) not in answers_by_version:
                    # The name may be an alias, which only a reply resolves. If no request is in flight,
                    # this subject bypasses the cache to obtain one.
                    while self._alias_version is None and self._version_probe is not None:
                        yield self._version_probe
                    if self._alias_version is None:
                        return {}
                    (version,) = self._alias_version
                if version in answers_by_version:
                    cached_answers[question_id] = answers_by_version[version]
        return cached_answers

    def _build_requests(self, state: SerializedState, questions: Questions) -> list[Request]:
        if not questions:
            return []
        return split_request(self._dispatcher.model, Request(state.state, questions, self._run_context.cancellation))

    def _send_request(self, state: SerializedState, request: Request) -> Steps[ModelCallResult | AdjudgeError]:
        future = self._dispatcher.submit_request(self._run_context, state, request)
        self._version_probe = self._version_probe or future
        try:
            yield future
        finally:
            if self._version_probe is future:
                self._version_probe = None
        if isinstance(result := future.result(), ModelCallResult):
            self._alias_version = (result.reply.model,)
        return result

    def _build_request_record(self, decision_id: str, request: Request, result: ModelCallResult) -> RequestRecord:
        reply = result.reply
        return RequestRecord(
            decision_id,
            self._provider,
            reply.model,
            request.state,
            request.questions,
            frozendict({question_id: entry.answer for question_id, entry in result.answers.items()}),
            reply.usage,
            reply.cost,
            duration=result.duration_seconds,
            request_id=reply.request_id,
        )

    def _build_reuse_records(
        self, decision_id: str, state: State, questions: Questions, responses: _Responses
    ) -> list[RequestRecord]:
        """Return one zero-cost record for each model version in `responses`."""
        responses_by_version: dict[str | None, dict[str, CachedAnswer | _Refusal]] = {}
        for question_id, response in responses.items():
            responses_by_version.setdefault(response.model, {})[question_id] = response
        return [
            RequestRecord(
                decision_id,
                self._provider,
                version,
                state,
                questions
                if len(group) == len(questions)
                else frozendict({question_id: questions[question_id] for question_id in group}),
                frozendict(
                    {
                        question_id: response.answer
                        for question_id, response in group.items()
                        if isinstance(response, CachedAnswer)
                    }
                ),
                _ZERO_USAGE,
                cost=0.0,
                cached=True,
                saved_tokens=sum(response.token_count for response in group.values()),
            )
            for version, group in responses_by_version.items()
        ]


def _get_responses(request: Request, result: ModelCallResult) -> _Responses:
    if not result.reply.refused:
        return result.answers
    return dict.fromkeys(request.questions, _Refusal(result.reply.model)) | result.answers


def _exclude_questions(questions: Questions, responses: _Responses) -> Questions:
    """Return the questions whose ids are not in `responses`."""
    if not responses:
        return questions
    remaining_questions = {
        question_id: question for question_id, question in questions.items() if question_id not in responses
    }
    return frozendict(remaining_questions) if remaining_questions else {}
