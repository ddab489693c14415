"""Worker queues, and the drivers that run one generator implementation either blocking or under asyncio.

An evaluation is a generator (`Steps`) that calls user code in the caller's thread and yields a `Future` whenever
it must wait. `run_blocking` blocks on those futures and `run_async` awaits them; nothing else differs.
"""

import atexit
import inspect
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import Any, Self
from weakref import WeakSet

from adjudge.core.errors import RuleError
from adjudge.storage.forks import ProcessLocal

type Steps[T] = Generator[Future[Any] | Awaitable[Any], Any, T]

_IDLE_TIMEOUT_SECONDS = 2.0
_EXIT_TIMEOUT_SECONDS = 5.0
# A forked child has none of its parent's threads, so it must not wait for them at exit.
_WORKER_QUEUES = ProcessLocal[WeakSet[Any]](WeakSet)


class _WorkerQueue[Job, Result]:
    """A queue whose threads start on demand, process jobs in batches, and exit when idle.

    Batches are filled round-robin by caller, so a long run does not starve a single call. The threads are
    daemons, because `ThreadPoolExecutor` would make Ctrl-C wait for a running call with no timeout.

    Args:
        process_batch: Returns one result per job. If it raises, every job of the batch fails.
        batch_size: The total weight at which a batch is full.
        get_capacity: Returns the maximum number of concurrent batches. If it raises, the queued jobs fail.
            Like `process_batch`, it is never called with the lock held.
    """

    def __init__(
        self,
        process_batch: Callable[[Sequence[Job]], Sequence[Result]],
        *,
        batch_size: int,
        get_capacity: Callable[[], int] = lambda: 1,
    ) -> None:
        self._process_batch, self._get_capacity = process_batch, get_capacity
        self._batch_size, self._capacity = max(1, batch_size), 1
        self._lock = threading.Lock()
        self._work_condition = threading.Condition(self._lock)
        self._idle_condition = threading.Condition(self._lock)
        self._queues: dict[object, deque[tuple[Job, float, Future[Result]]]] = {}
        self._thread_count = self._busy_thread_count = 0
        _WORKER_QUEUES.get_or_create_value().add(self)

    def wait_until_idle(self, timeout_seconds: float | None = None) -> None:
        """Block until no job is queued or running."""
        with self._lock:
            self._idle_condition.wait_for(lambda: not self._busy_thread_count and not self._queues, timeout_seconds)

    def drain_jobs(self) -> list[Future[Result]]:
        """Remove all queued jobs, and return their unresolved futures."""
        with self._lock:
            queues, self._queues = self._queues, {}
            self._idle_condition.notify_all()
        return [future for queue in queues.values() for _, _, future in queue]

    def _enqueue_job(self, caller: object, job: Job, weight: float, future: Future[Result]) -> None:
        """Append a job to the queue of `caller`. The lock must be held."""
        self._queues.setdefault(caller, deque()).append((job, weight, future))
        self._wake_worker()

    def _refresh_capacity(self) -> BaseException | None:
        """Store the current capacity, or return the error that reading it raised."""
        try:
            self._capacity = max(1, self._get_capacity())
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # SystemExit would end a worker silently.
            return error
        return None

    def _can_start_batch(self) -> bool:
        return bool(self._queues) and self._busy_thread_count < self._capacity

    def _wake_worker(self) -> None:
        if not self._can_start_batch():
            return
        if self._thread_count > self._busy_thread_count:
            self._work_condition.notify()
            return
        try:
            threading.Thread(target=self._run_worker, name="adjudge-worker", daemon=True).start()
        except RuntimeError:  # The process is at its thread limit. A running worker will process the job.
            if not self._thread_count:
                raise
        else:
            self._thread_count += 1

    def _run_worker(self) -> None:
        while batch := self._dequeue_batch():
            try:
                self._execute_batch(batch)
            finally:
                del batch
                with self._lock:
                    self._busy_thread_count -= 1
                    self._idle_condition.notify_all()

    def _dequeue_batch(self) -> list[tuple[Job, Future[Result]]]:
        if self._queues and (error := self._refresh_capacity()):
            for future in self.drain_jobs():
                future.set_exception(error)
        with self._lock:
            if not self._work_condition.wait_for(self._can_start_batch, _IDLE_TIMEOUT_SECONDS):
                self._thread_count -= 1
                return []
            batch, remaining_weight = [], float(self._batch_size)
            while self._queues and remaining_weight >= 1:
                caller = next(iter(self._queues))
                queue = self._queues.pop(caller)
                job, weight, future = queue.popleft()
                batch.append((job, future))
                remaining_weight -= weight
                if queue:
                    self._queues[caller] = queue
            self._busy_thread_count += 1
            self._wake_worker()
            return batch

    def _execute_batch(self, batch: list[tuple[Job, Future[Result]]]) -> None:
        try:
            results = self._process_batch([job for job, _ in batch])
        except BaseException as error:
            for _, future in batch:
                future.set_exception(error)
        else:
            for (_, future), result in zip(batch, results, strict=True):
                future.set_result(result)


class WorkerPool[Job, Result](_WorkerQueue[Job, Result]):
    """A worker queue in which each job has a caller, a weight and a separate future."""

    def submit_job(self, caller: object, job: Job, weight: float = 1) -> Future[Result]:
        """Queue a job that counts as `weight` jobs toward `batch_size`."""
        future: Future[Result] = Future()
        if error := self._refresh_capacity():
            future.set_exception(error)
        else:
            with self._lock:
                self._enqueue_job(caller, job, weight, future)
        return future

    def discard_jobs(self, caller: object) -> None:
        """Remove the queued jobs of `caller`. Their futures are never resolved."""
        with self._lock:
            self._queues.pop(caller, None)
            self._idle_condition.notify_all()


class BatchQueue[Job, Result](_WorkerQueue[list[Job], Result]):
    """A single-threaded worker queue whose batches share one future, since a future costs more than a small job."""

    def __init__(self, process_batch: Callable[[Sequence[Job]], Result], *, batch_size: int) -> None:
        super().__init__(lambda batches: [process_batch(batches[0])], batch_size=1)
        self._max_job_count = batch_size

    def submit_job(self, job: Job) -> Future[Result]:
        """Add `job` to the last queued batch or to a new one, and return the future of that batch."""
        with self._lock:
            if not self._queues or len(self._queues[None][-1][0]) >= self._max_job_count:
                self._enqueue_job(None, [], 1, Future())
            elif not self._thread_count:  # The thread for the queued batch failed to start.
                self._wake_worker()
            jobs, _, future = self._queues[None][-1]
            jobs.append(job)
        return future


@atexit.register
def _shut_down_queues() -> None:
    # The interpreter aborts if it finalizes while a thread is in native code.
    for queue in list(_WORKER_QUEUES.get_or_create_value()):
        queue.drain_jobs()
        queue.wait_until_idle(_EXIT_TIMEOUT_SECONDS)


def wait_for_future[T](future: Future[T]) -> Steps[T]:
    """Suspend the evaluation until `future` is done, and return its result."""
    if not future.done():
        yield future
    return future.result()


def run_blocking[T](steps: Steps[T]) -> T:
    """Run `steps` to completion, blocking the calling thread."""
    with closing(steps):
        try:
            while isinstance(waitable := next(steps), Future):
                waitable.exception()
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        if inspect.iscoroutine(waitable):
            waitable.close()
        raise build_async_handler_error()


def build_async_handler_error() -> RuleError:
    return RuleError("A handler is async, so .run() cannot call it. Write `await expression` instead.")


async def run_async[T](steps: Steps[T]) -> T:
    """Run `steps` to completion without blocking the event loop."""
    with closing(steps):
        result = None
        while True:
            try:
                waitable = steps.send(result)
            except StopIteration as stop:
                return stop.value  # type: ignore[no-any-return]
            result = await (_wait_until_done(waitable) if isinstance(waitable, Future) else waitable)


async def _wait_until_done(future: Future[Any]) -> None:
    import asyncio

    # Unlike asyncio.wrap_future, this does not read the result and never cancels a shared future.
    loop, done_event = asyncio.get_running_loop(), asyncio.Event()

    def set_done_event(_: object) -> None:
        with suppress(RuntimeError):  # The loop is closed, so there is no waiter.
            loop.call_soon_threadsafe(done_event.set)

    future.add_done_callback(set_done_event)
    await done_event.wait()


class ResultStream[T]:
    """An iterator for both `for` and `async for`. Closing or garbage-collecting it cancels the remaining work."""

    def __init__(self, events: Generator[T | Future[None]]) -> None:
        self._events = events

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> T:
        for result in run_blocking(self._read_next_result()):
            return result
        raise StopIteration

    async def __anext__(self) -> T:
        for result in await run_async(self._read_next_result()):
            return result
        raise StopAsyncIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancel the remaining work."""
        self._events.close()

    async def aclose(self) -> None:
        """Cancel the remaining work, as `contextlib.aclosing` expects."""
        self.close()

    def _read_next_result(self) -> Steps[tuple[T, ...]]:
        """Return a tuple of the next result, or an empty tuple at the end of the stream."""
        try:
            for event in self._events:
                if not isinstance(event, Future):
                    return (event,)
                yield event
        except GeneratorExit:  # The consumer was cancelled or interrupted while it waited.
            self.close()
            raise
        return ()
