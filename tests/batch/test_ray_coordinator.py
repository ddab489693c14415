"""The coordinator's crash accounting, tested without a cluster."""

import pytest

from adjudge import ModelUnavailable
from adjudge.batch.ray_coordinator import BlockId, Coordinator
from adjudge.batch.runner import RunStatistics


def crash_on_row(coordinator, block_id, index):
    """Simulate a worker that crashes while it judges row `index` in isolation, and restarts."""
    coordinator.set_phase(block_id, index)
    return coordinator.start_block(block_id)[1]


@pytest.mark.parametrize(("judged_count", "is_stopped"), [(0, True), (1000, False)])
def test_mostly_crashing_rows_stop_run(judged_count, is_stopped):
    coordinator, block_id = Coordinator(1, 1, None), BlockId("actor", "task", 0, b"")
    coordinator.merge_statistics(RunStatistics(judged_count=judged_count))
    coordinator.start_block(block_id)

    stop_errors = [crash_on_row(coordinator, block_id, index) for index in range(21) for _ in range(2)]

    assert stop_errors[:-1] == [None] * 41
    assert isinstance(stop_errors[-1], ModelUnavailable) is is_stopped


def test_separate_startup_crashes_do_not_stop_run():
    coordinator, block_id = Coordinator(1, 1, None), BlockId("actor", "task", 0, b"")
    coordinator.start_block(block_id)

    for index in range(5):
        coordinator.start_block(block_id)
        assert crash_on_row(coordinator, block_id, index) is None
