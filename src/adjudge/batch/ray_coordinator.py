"""The Ray actor that stores a run's shared state, and the workers' proxies for it.

The state is the rate limits, the budget, the statistics, and a checkpoint for each block that survives a crash.
"""

import math
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, cast

import ray
from ray.exceptions import RayError, RayTaskError

from adjudge.batch.runner import RunStatistics
from adjudge.core.errors import AdjudgeError, ModelUnavailable
from adjudge.models.base import CancellationToken
from adjudge.models.hosted.rate_limit import Throttle
from adjudge.runtime.dispatch import Budget

MAX_ROW_CRASHES = 2
"""A row fails after this many crashes while it is judged alone. One crash may have another cause."""
MAX_SETUP_CRASHES = 3
"""The run stops after this many consecutive crashes while a worker is judging no row."""

# A worker that crashes with the first request in flight never reports its cost.
_COST_PROBE_TIMEOUT_SECONDS = 60.0
# Above both limits, the fault is in the code or the model, and restarting for every row would take days.
_MAX_CRASHED_ROW_COUNT = 20
_MAX_CRASHED_ROW_FRACTION = 0.25

type WorkerPhase = Literal["setup", "batch"] | int
"""A worker's activity: judging no row, judging many rows, or judging only the row at this index."""

type ReplyKey = tuple[int, bytes, tuple[tuple[str, str], ...]]
"""A model's index in the engine, the digest of a state, and the id and key of each question."""


@dataclass(repr=False)
class Checkpoint:
    """The state from which a restarted worker resumes a block.

    Attributes:
        rows: The output cells of the leading rows that are finished and in the ledger.
        replies: Every reply received for the block, pickled, so that no request is billed again.
        phase: The phase to which the next crash is attributed.
        crash_counts: The number of crashes in each phase.
        is_finished: Whether the block's result was returned to Ray, which may still lose it.
    """

    rows: list[list[object]] = field(default_factory=list)
    replies: dict[ReplyKey, bytes] = field(default_factory=dict)
    phase: WorkerPhase = "setup"
    crash_counts: Counter[WorkerPhase] = field(default_factory=Counter)
    is_finished: bool = False


class BlockId(NamedTuple):
    """Identifies a block across retries. Ray retries a task on the same actor, under the same task id.

    The digest prevents a checkpoint from being applied to other rows if Ray has recomputed the task's input.
    """

    actor_id: str
    task_id: str
    index_in_task: int
    digest: bytes


class Coordinator:
    """The actor class. Each call runs in a separate thread. `model_index` is an index into `Engine.models`."""

    def __init__(self, model_count: int, worker_count: int, cost_limit: float | None) -> None:
        self._throttles = [Throttle() for _ in range(model_count)]
        self._worker_count = worker_count
        self._budget = Budget(cost_limit)
        self._condition = threading.Condition()
        self._probing_worker_id: str | None = None
        self._statistics = RunStatistics()
        self._worker_handles: list[Any] = []
        self._checkpoints: dict[BlockId, Checkpoint] = {}
        self._crashed_row_count = 0

    def register_worker(self, worker: Any) -> None:
        self._worker_handles.append(worker)

    def acquire_permit(self, model_index: int, timeout_seconds: float) -> float | None:
        return self._throttles[model_index].acquire_permit(time.monotonic() + timeout_seconds, CancellationToken())

    def record_response(self, model_index: int, send_time: float, is_success: bool) -> int:
        """Update a model's rate limit, and return the number of concurrent requests that each worker may send."""
        throttle = self._throttles[model_index]
        record_result = throttle.record_success if is_success else throttle.record_rejection
        record_result(send_time)
        return math.ceil(throttle.get_capacity() / self._worker_count)

    def apply_retry_after(self, model_index: int, retry_after_seconds: float) -> None:
        self._throttles[model_index].apply_retry_after(retry_after_seconds)

    def reserve_cost(self, worker_id: str, estimated_cost: float | None) -> float:
        """Reserve a request's cost. Only one worker sends until an estimate has been compared with an actual cost."""
        with self._condition:
            self._condition.wait_for(
                lambda: self._budget.is_calibrated or self._probing_worker_id in (None, worker_id),
                _COST_PROBE_TIMEOUT_SECONDS,
            )
            reserved_cost = self._budget.reserve_cost(estimated_cost)
            self._probing_worker_id = worker_id
            return reserved_cost

    def release_reservation(self, reserved_cost: float, is_possibly_billed: bool) -> None:
        self._budget.release_reservation(reserved_cost, is_possibly_billed=is_possibly_billed)
        self._end_cost_probe()

    def settle_reservation(self, reserved_cost: float, cost: float | None) -> None:
        self._budget.settle_reservation(reserved_cost, cost)
        self._end_cost_probe()

    def refund_cost(self, cost: float) -> None:
        """Offset the second charge for a reply that a worker replays from a checkpoint."""
        self._budget.refund_cost(cost)

    def start_block(self, block_id: BlockId) -> tuple[Checkpoint, Exception | None]:
        """Return a block's checkpoint and the error that stopped the run. A second start implies a crash."""
        with self._condition:
            if block_id in self._checkpoints:
                self._count_crash(self._checkpoints[block_id])
            else:
                self._drop_earlier_checkpoints(block_id)
                self._checkpoints[block_id] = Checkpoint()
            return self._checkpoints[block_id], self._statistics.stop_error

    def set_phase(self, block_id: BlockId, phase: WorkerPhase) -> Exception | None:
        """Record a worker's next `phase`, and return the error that stopped the run, if any."""
        with self._condition:
            checkpoint = self._checkpoints[block_id]
            checkpoint.phase, checkpoint.crash_counts["setup"] = phase, 0
            return self._statistics.stop_error

    def save_progress(
        self, block_id: BlockId, rows: list[list[object]], statistics: RunStatistics, replies: dict[ReplyKey, bytes]
    ) -> None:
        """Add finished `rows`, which `statistics` counts, and pickled `replies` to a block's checkpoint."""
        with self._condition:
            self._checkpoints[block_id].rows += rows
            self._checkpoints[block_id].replies |= replies
            self._statistics.merge_statistics(statistics)

    def finish_block(self, block_id: BlockId, statistics: RunStatistics) -> Exception | None:
        """Mark a block as finished and add `statistics`. Return the stop error if there can be no partial result."""
        with self._condition:
            self._checkpoints[block_id].phase, self._checkpoints[block_id].is_finished = "setup", True
            totals = self.merge_statistics(statistics)
            may_have_rows = totals.judged_count or not all(item.is_finished for item in self._checkpoints.values())
            return None if may_have_rows and isinstance(totals.stop_error, ModelUnavailable) else totals.stop_error

    def merge_statistics(self, statistics: RunStatistics) -> RunStatistics:
        """Add `statistics` to the run's totals, and return the totals."""
        with self._condition:
            self._statistics.merge_statistics(statistics)
            return self._statistics

    def finish_run(self) -> tuple[RunStatistics, float | None, list[Any]]:
        """Return the run's totals, its remaining budget and the handles of its workers."""
        return self._statistics, self._budget.get_remaining_budget(), self._worker_handles

    def _drop_earlier_checkpoints(self, block_id: BlockId) -> None:
        # An actor runs one task at a time, so Ray has stored the results of its earlier tasks.
        for other_block_id in list(self._checkpoints):
            if other_block_id.actor_id == block_id.actor_id and other_block_id.task_id != block_id.task_id:
                del self._checkpoints[other_block_id]

    def _count_crash(self, checkpoint: Checkpoint) -> None:
        phase, checkpoint.phase = checkpoint.phase, "setup"
        checkpoint.crash_counts[phase] += 1
        if phase == "setup" and checkpoint.crash_counts[phase] >= MAX_SETUP_CRASHES:
            self._stop_run(f"A Ray worker crashed {MAX_SETUP_CRASHES} times at start-up, before judging a row.")
        elif isinstance(phase, int) and checkpoint.crash_counts[phase] == MAX_ROW_CRASHES:
            self._crashed_row_count += 1
            crashed_count, row_count = self._crashed_row_count, self._statistics.judged_count + 1
            if crashed_count > max(_MAX_CRASHED_ROW_COUNT, _MAX_CRASHED_ROW_FRACTION * row_count):
                self._stop_run(f"{crashed_count:,} of {row_count:,} rows crashed their Ray worker.")

    def _stop_run(self, reason: str) -> None:
        hint = "Check the model, the rules' code and the workers' memory. Ray's worker logs show the cause."
        self._statistics.merge_statistics(RunStatistics(stop_error=ModelUnavailable(f"{reason} {hint}")))

    def _end_cost_probe(self) -> None:
        with self._condition:
            self._probing_worker_id = None
            self._condition.notify_all()


def get_remote_result(object_ref: Any) -> Any:
    """Wait for a coordinator call, and return its result or raise its `AdjudgeError`."""
    try:
        return ray.get(object_ref)
    except RayError as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, AdjudgeError):
            raise error.cause from None
        raise ModelUnavailable("The run's Ray coordinator actor is unavailable. Repeat the call.") from error


class _SendTime(float):
    """A timestamp of the worker's monotonic clock, with the corresponding timestamp of the coordinator's."""

    coordinator_time: float


class SharedThrottle(Throttle):
    """A worker's proxy for the coordinator's rate limiter of one model."""

    def __init__(self, coordinator: Any, model_index: int) -> None:
        super().__init__()
        self._coordinator, self._model_index, self._worker_capacity = coordinator, model_index, 1

    def get_capacity(self) -> int:
        return self._worker_capacity + min(self._backoff_count, self._worker_capacity)

    def acquire_permit(self, deadline: float, cancellation: CancellationToken) -> float | None:
        object_ref = self._coordinator.acquire_permit.remote(self._model_index, deadline - time.monotonic())
        wake_event = threading.Event()
        object_ref.future().add_done_callback(lambda _: wake_event.set())
        with cancellation.register_listener(wake_event.set):
            is_before_deadline = wake_event.wait(deadline - time.monotonic())
        has_result = is_before_deadline and not cancellation.is_cancelled
        if not has_result or (coordinator_time := get_remote_result(object_ref)) is None:
            return None
        send_time = _SendTime(time.monotonic())
        send_time.coordinator_time = coordinator_time
        return send_time

    def record_success(self, send_time: float) -> None:
        self._record_response(send_time, is_success=True)

    def record_rejection(self, send_time: float) -> None:
        self._record_response(send_time, is_success=False)

    def apply_retry_after(self, retry_after_seconds: float) -> None:
        if retry_after_seconds:
            get_remote_result(self._coordinator.apply_retry_after.remote(self._model_index, retry_after_seconds))

    def _record_response(self, send_time: float, *, is_success: bool) -> None:
        coordinator_time = cast(_SendTime, send_time).coordinator_time
        object_ref = self._coordinator.record_response.remote(self._model_index, coordinator_time, is_success)
        self._worker_capacity = get_remote_result(object_ref)


class SharedBudget(Budget):
    """A worker's proxy for the coordinator's budget. A zero-cost request makes no remote call."""

    def __init__(self, coordinator: Any, cost_limit: float) -> None:
        super().__init__(cost_limit)
        # A restart preserves the actor id, so a worker does not wait for the request that it sent before the crash.
        self._coordinator, self._worker_id = coordinator, ray.get_runtime_context().get_actor_id()

    def reserve_cost(self, estimated_cost: float | None) -> float:
        if estimated_cost == 0:
            return 0.0
        return cast(float, get_remote_result(self._coordinator.reserve_cost.remote(self._worker_id, estimated_cost)))

    def release_reservation(self, reserved_cost: float, *, is_possibly_billed: bool) -> None:
        if reserved_cost:
            get_remote_result(self._coordinator.release_reservation.remote(reserved_cost, is_possibly_billed))

    def settle_reservation(self, reserved_cost: float, cost: float | None) -> None:
        super().settle_reservation(0.0, cost)
        if reserved_cost or cost:
            get_remote_result(self._coordinator.settle_reservation.remote(reserved_cost, cost))
