"""Run `decide` on a Ray Dataset: the driver, the job that it sends, and the worker that judges a block of rows."""

import gc
import os
import pickle
import random
import socket
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from hashlib import blake2b
from typing import Any, cast
from uuid import uuid7

import pyarrow
import ray
from ray import cloudpickle
from ray.data import ActorPoolStrategy, DataContext, Dataset
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from adjudge.batch.ray_coordinator import (
    MAX_ROW_CRASHES,
    MAX_SETUP_CRASHES,
    BlockId,
    Checkpoint,
    Coordinator,
    ReplyKey,
    SharedBudget,
    SharedThrottle,
    WorkerPhase,
    get_remote_result,
)
from adjudge.batch.rows import ColumnSelection
from adjudge.batch.runner import FrameRunner, OutputColumns, RunStatistics
from adjudge.core.errors import AdjudgeError, InputError, ModelError
from adjudge.core.identity import EMPTY_IDENTITY
from adjudge.core.questions import Usage
from adjudge.core.state import serialize_state
from adjudge.ledger.ledger import Ledger
from adjudge.models.base import BaseModel, Reply, Request
from adjudge.models.hosted.model import HostedModel
from adjudge.models.hosted.rate_limit import INITIAL_WINDOW, MAX_WINDOW
from adjudge.rules.judgments import Outcome
from adjudge.runtime.engine import Engine
from adjudge.runtime.run import MAX_ACTIVE_EVALUATIONS
from adjudge.runtime.scheduling import BatchQueue

type _AnswerFunction = Callable[[Sequence[Request]], Sequence[Reply | ModelError]]

# Set before the worker process starts, since a setup hook may import onnxruntime before adjudge.
_WORKER_ENVIRONMENT = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

_context_lock = threading.Lock()
_original_settings: dict[int, list[tuple[bool, bool]]] = {}
"""By the id of a `DataContext`, its settings before any override, once for each run that is using it."""

if hasattr(os, "register_at_fork"):
    # A run leaves Ray's native objects in reference cycles. If a forked child collects them, their
    # destructors close state that the parent shares, and the parent's next call to Ray never returns.
    os.register_at_fork(after_in_child=gc.freeze)


@dataclass(frozen=True, repr=False)
class ClusterJob:
    """The arguments from which each worker rebuilds the caller's engine and runner.

    Attributes:
        settings: The keywords of `Engine`.
        cpu_count: The number of CPUs for each worker.
    """

    model: BaseModel
    settings: dict[str, Any]
    rules: Mapping[str, Any]
    selection: ColumnSelection
    overwrite: bool
    cpu_count: int
    driver_hostname: str = field(default_factory=socket.gethostname)
    run_id: str = field(default_factory=lambda: str(uuid7()))

    def create_runner(self, block: Any) -> FrameRunner:
        return FrameRunner(block, self.rules, self.settings["policy"], self.selection, self.overwrite)

    def reject_local_storage(self) -> None:
        """Reject a file path, which on several nodes names separate files or a file that cannot be locked."""
        if not isinstance(self.settings["ledger"], str | None):
            raise InputError("A SQLite ledger cannot be shared by several nodes. Set ledger= to a postgresql:// URL.")
        if not isinstance(self.settings["cache"], bool | None):
            raise InputError("A cache on disk cannot be shared by several nodes. Set cache= to True or None.")


class PickledJob:
    """An opaque wrapper for a job. Ray may log an operator's arguments, and a job contains keys and passwords."""

    __slots__ = ("_content",)

    def __init__(self, job: ClusterJob) -> None:
        try:
            self._content = cloudpickle.dumps(job)  # type: ignore[no-untyped-call]
        except Exception as error:  # A custom `__reduce__` may raise any exception.
            raise InputError(
                f"The rules, seen_as and the model must be sent to each worker, but cannot be pickled: {error}. "
                "Open connections, locks and files inside the function that uses them."
            ) from None

    def load_job(self) -> ClusterJob:
        return cast(ClusterJob, cloudpickle.loads(self._content))


class _BlockProgress(RunStatistics):
    """The statistics of one block, which copy each finished row and each reply to the block's checkpoint.

    The inherited counters include only the rows that finished after `stop_error` was set, which are out of order.
    """

    def __init__(self, coordinator: Any, block_id: BlockId, checkpoint: Checkpoint, columns: OutputColumns) -> None:
        super().__init__()
        self.checkpoint = checkpoint
        self.is_resumed = bool(checkpoint.rows or checkpoint.crash_counts["batch"])
        self._coordinator, self._block_id, self._columns = coordinator, block_id, columns
        self.save_queue = BatchQueue(self._save_items, batch_size=MAX_ACTIVE_EVALUATIONS)
        self._pending_saves: set[Future[None]] = set()

    def record_outcome(self, outcome: Outcome[Any]) -> None:
        if self.stop_error:
            super().record_outcome(outcome)
        else:
            self._pending_saves.add(self.save_queue.submit_job(outcome))

    def flush_rows(self) -> None:
        """Wait until every counted row is in `checkpoint.rows`, here and on the coordinator."""
        while self._pending_saves:
            self._pending_saves.pop().result()

    def finish_block(self) -> None:
        """Mark the block as finished. Raise the run's stop error if the run can have no partial result."""
        self.save_queue.wait_until_idle()
        statistics = RunStatistics()
        statistics.merge_statistics(self)
        if fatal_error := get_remote_result(self._coordinator.finish_block.remote(self._block_id, statistics)):
            raise fatal_error

    def _save_items(self, items: Sequence[Outcome[Any] | dict[ReplyKey, object]]) -> None:
        rows, statistics = [], RunStatistics()
        replies: dict[ReplyKey, bytes] = {}
        for item in items:
            if isinstance(item, Outcome):
                rows.append(self._columns.build_cells(item))
                statistics.record_outcome(item)
            else:
                replies |= _pickle_replies(item)
        get_remote_result(self._coordinator.save_progress.remote(self._block_id, rows, statistics, replies))
        self.checkpoint.rows += rows


class DecideWorker:
    """The Ray actor that judges one block at a time and resumes after a crash. Ray's progress bars show its name.

    The constructor runs none of the user's code: Ray restarts an actor that crashes there without limit.
    """

    _progress: _BlockProgress

    def __init__(self, job: PickledJob, coordinator: Any) -> None:
        self._pickled_job, self._coordinator = job, coordinator
        self._block_id: BlockId | None = None
        coordinator.register_worker.remote(ray.get_runtime_context().current_actor)

    def __call__(self, block: Any) -> Any:
        self._block_id = block_id = _get_block_id(block, self._block_id)
        checkpoint, stop_error = get_remote_result(self._coordinator.start_block.remote(block_id))
        if checkpoint.crash_counts["setup"] > MAX_SETUP_CRASHES:
            raise stop_error
        try:
            runner = self._job.create_runner(block)
            self._progress = progress = _BlockProgress(self._coordinator, block_id, checkpoint, runner.columns)
            progress.stop_error = stop_error
            if stop_error or progress.is_resumed:
                self._resume_block(block)
                result = runner.build_frame(checkpoint.rows, progress.stop_error)
            else:
                result = self._judge_rows(runner, "batch")
        except AdjudgeError as error:
            get_remote_result(self._coordinator.merge_statistics.remote(RunStatistics(stop_error=error)))
            raise
        progress.finish_block()
        return result

    def _judge_rows(self, runner: FrameRunner, phase: WorkerPhase) -> Any:
        engine = self._engine  # A crash while the model loads belongs to the "setup" phase.
        self._progress.stop_error = get_remote_result(self._coordinator.set_phase.remote(self._block_id, phase))
        result = runner.judge_frame(engine, self._progress, self._job.run_id, progress=False)
        self._progress.flush_rows()
        return result

    def _resume_block(self, block: Any) -> None:
        """Judge the unfinished rows one at a time, so that another crash identifies its row."""
        progress, checkpoint = self._progress, self._progress.checkpoint
        for index in range(len(checkpoint.rows), len(block)):
            if progress.stop_error:
                break
            runner = self._job.create_runner(block.slice(index, 1))
            if checkpoint.crash_counts[index] < MAX_ROW_CRASHES:
                self._judge_rows(runner, index)
            else:
                progress.record_outcome(self._record_crashed_row(runner))
                progress.flush_rows()

    def _record_crashed_row(self, runner: FrameRunner) -> Outcome[Any]:
        """Record the failure of the only row of `runner`, without running its predicates or `seen_as`."""
        (row,) = runner.subjects.iter_subjects(runner.task)
        error = AdjudgeError(
            f"The Ray worker crashed on each of {MAX_ROW_CRASHES} attempts to judge this row alone. "
            "Ray's worker logs show the cause."
        )
        identity = EMPTY_IDENTITY
        # An invalid id or owner fails only its row, and this row has already failed.
        with suppress(AdjudgeError):
            identity = runner.subjects.get_identity(row)
        return self._engine.record_failure(runner.task, row, identity, error, self._job.run_id)

    @cached_property
    def _job(self) -> ClusterJob:
        return self._pickled_job.load_job()

    @cached_property
    def _engine(self) -> Engine:
        job = self._job
        if socket.gethostname() != job.driver_hostname:
            job.reject_local_storage()
        engine = Engine(job.model, **job.settings)
        if engine.budget.limit is not None:
            engine.budget = SharedBudget(self._coordinator, engine.budget.limit)
        engine.open_ledger()
        for index, model in enumerate(engine.models):
            if isinstance(model, HostedModel):
                model.throttle = SharedThrottle(self._coordinator, index)
            with _limit_cpu_affinity(job.cpu_count):
                model.warm()
            # Patch this process's copy instead of wrapping it, because the engine depends on the model's class.
            vars(model)["answer"] = partial(self._answer_requests, index, model.answer)
        return engine

    def _answer_requests(
        self, model_index: int, answer: _AnswerFunction, requests: Sequence[Request]
    ) -> Sequence[Reply | ModelError]:
        """Call a model's `answer` and save its replies, unless the checkpoint already has them."""
        keys = [_get_reply_key(model_index, request) for request in requests]
        saved_replies = self._progress.checkpoint.replies
        if all(key in saved_replies for key in keys):
            replies = [pickle.loads(saved_replies[key]) for key in keys]
            if cost := sum(reply.cost or 0.0 for reply in replies):
                get_remote_result(self._coordinator.refund_cost.remote(cost))
        else:
            replies = list(answer(requests))
            replies_by_key = dict(zip(keys, replies, strict=True)) if len(replies) == len(keys) else {}
            save_future = self._progress.save_queue.submit_job(replies_by_key)
            # A zero-cost reply does not justify a round trip to the coordinator before the next request.
            if any(isinstance(reply, Reply) and reply.cost for reply in replies):
                save_future.result()
        if self._progress.is_resumed:
            # Each row is now a separate run, so the engine no longer deduplicates equal states.
            saved_replies |= _pickle_replies(dict(zip(keys, map(_remove_cost, replies), strict=False)))
        return replies


def _get_block_id(block: Any, previous_id: BlockId | None) -> BlockId:
    context, stream = ray.get_runtime_context(), pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(stream, block.schema) as writer:
        writer.write_table(block)
    task_id = str(context.get_task_id())
    index = previous_id.index_in_task + 1 if previous_id and previous_id.task_id == task_id else 0
    return BlockId(str(context.get_actor_id()), task_id, index, blake2b(stream.getvalue()).digest())


def _get_reply_key(model_index: int, request: Request) -> ReplyKey:
    questions = tuple((question_id, question.key) for question_id, question in request.questions.items())
    return model_index, serialize_state(request.state).digest, questions


def _remove_cost(reply: object) -> object:
    return replace(reply, cost=0.0, usage=Usage()) if isinstance(reply, Reply) else reply


def _pickle_replies(replies: dict[ReplyKey, object]) -> dict[ReplyKey, bytes]:
    """Omit errors, and a custom model's reply that cannot be pickled. A retry requests those again."""
    pickled_replies = {}
    for key, reply in replies.items():
        if isinstance(reply, Reply):
            with suppress(Exception):
                pickled_replies[key] = pickle.dumps(reply)
    return pickled_replies


@contextmanager
def _limit_cpu_affinity(cpu_count: int) -> Iterator[None]:
    """Expose only `cpu_count` CPUs while a model loads and sizes its thread pool. Ray does not enforce the limit."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    allowed_cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, random.SystemRandom().sample(sorted(allowed_cpus), min(cpu_count, len(allowed_cpus))))
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed_cpus)


def decide_on_cluster(
    engine: Engine,
    dataset: Dataset,
    rules: Mapping[str, Any],
    selection: ColumnSelection,
    statistics: RunStatistics,
    overwrite: bool,
    progress: bool | None,
    workers: int | None,
    cpus_per_worker: int | None,
) -> Any:
    """Judge `dataset` now: a lazy result would be judged, billed and recorded again on each read."""
    if not ray.is_initialized():
        # Several Ray calls would start a cluster, which requests cloud metadata addresses.
        raise InputError("Ray is not initialized, and adjudge never starts it. Call ray.init() before decide.")
    for keyword, value in (("cpus_per_worker", cpus_per_worker), ("workers", workers)):
        if value is not None and (type(value) is not int or value < 1):
            raise InputError(f"{keyword} must be a positive integer; got {value!r}.")
    settings: dict[str, Any] = dict(engine.settings)
    if engine.ledger and engine.ledger.path:
        settings["ledger"] = engine.ledger.path
    elif isinstance(settings["ledger"], Ledger):
        raise InputError("On Ray, ledger= must be a URL, not a Ledger: each worker opens a separate connection.")
    job = ClusterJob(engine.model, settings, rules, selection, overwrite, cpus_per_worker or 1)
    pickled_job = PickledJob(job)
    if sum(node["Alive"] for node in ray.nodes()) > 1:  # type: ignore[no-untyped-call]
        job.reject_local_storage()
    worker_count = workers or _get_default_worker_count(engine, job.cpu_count)
    engine.open_ledger()
    with (
        _override_context(dataset.context, progress),
        _start_coordinator(engine, worker_count, statistics) as coordinator,
    ):
        blocks = dataset.repartition(target_num_rows_per_block=MAX_ACTIVE_EVALUATIONS)
        return blocks.map_batches(
            DecideWorker,
            fn_constructor_args=(pickled_job, coordinator),
            batch_format="pyarrow",
            compute=ActorPoolStrategy(
                min_size=1,
                max_size=worker_count,
                initial_size=worker_count,
                # A block takes seconds, so one that is queued behind another would leave some worker idle.
                max_tasks_in_flight_per_actor=1,
                # Otherwise Ray calls the worker on a helper thread, where the task id is not available.
                enable_true_multi_threading=True,
            ),
            num_cpus=job.cpu_count,
            runtime_env={"env_vars": _WORKER_ENVIRONMENT},
        ).materialize()
    return None  # `_start_coordinator` suppressed Ray's error, and stored its cause in `statistics`.


def _get_default_worker_count(engine: Engine, cpu_count: int) -> int:
    """Return the number of workers that fit in the cluster, with one CPU left for reading the dataset."""
    cluster_cpu_count = int(ray.cluster_resources().get("CPU", 0))
    if cluster_cpu_count < cpu_count + 1:
        raise InputError(
            f"One worker and Ray's read tasks need {cpu_count + 1} CPUs, and the cluster has {cluster_cpu_count}. "
            "Lower cpus_per_worker=, or set workers= if the cluster autoscales."
        )
    worker_count = (cluster_cpu_count - 1) // cpu_count
    # A few workers already saturate a hosted provider's rate limit.
    return min(worker_count, INITIAL_WINDOW) if isinstance(engine.model, HostedModel) else worker_count


@contextmanager
def _override_context(context: DataContext, should_show_progress: bool | None) -> Iterator[None]:
    """Preserve the row order and apply `progress` until the last run that uses `context` ends."""
    # A derived dataset shares its parent's context, and Ray has no public API to replace it.
    execution_options = context.execution_options
    with _context_lock:
        saved_settings = _original_settings.setdefault(id(context), [])
        saved_settings.append(
            saved_settings[0] if saved_settings else (execution_options.preserve_order, context.enable_progress_bars)
        )
        execution_options.preserve_order = True
        if should_show_progress is not None:
            context.enable_progress_bars = should_show_progress
    try:
        yield
    finally:
        with _context_lock:
            original_settings = saved_settings.pop()
            if not saved_settings:
                execution_options.preserve_order, context.enable_progress_bars = original_settings
                del _original_settings[id(context)]


@contextmanager
def _start_coordinator(engine: Engine, worker_count: int, statistics: RunStatistics) -> Iterator[Any]:
    """Yield a coordinator. On exit, copy its totals to `statistics`, whose `stop_error` replaces Ray's error."""
    actor_class: Any = ray.remote(Coordinator)
    coordinator = actor_class.options(
        num_cpus=0,
        max_concurrency=MAX_WINDOW + 2 * worker_count,
        scheduling_strategy=NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True),
    ).remote(len(engine.models), worker_count, engine.budget.allocate_remaining_budget())
    try:
        try:
            yield coordinator
        finally:
            totals, remaining_budget, workers = get_remote_result(coordinator.finish_run.remote())
            statistics.merge_statistics(totals)
            engine.budget.refund_cost(remaining_budget)
            # After an error, workers retain their CPUs until the exception is garbage-collected.
            for worker in workers:
                ray.kill(worker)
    except Exception:
        if statistics.stop_error is None:
            raise
    finally:
        ray.kill(coordinator)
