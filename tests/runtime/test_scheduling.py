import threading

import pytest

from adjudge.runtime.scheduling import BatchQueue, WorkerPool


def create_blocked_pool(get_capacity):
    """Return a pool whose first batch blocks, with events for its start and its release."""
    start_event, release_event = threading.Event(), threading.Event()

    def process_batch(jobs):
        start_event.set()
        assert release_event.wait(30)
        return jobs

    return WorkerPool(process_batch, batch_size=1, get_capacity=get_capacity), start_event, release_event


@pytest.mark.parametrize("error", [RuntimeError("no capacity"), SystemExit(1)], ids=repr)
def test_capacity_error_fails_queued_jobs(error):
    def get_capacity():
        if release_event.is_set():
            raise error
        return 1

    pool, start_event, release_event = create_blocked_pool(get_capacity)
    running_future = pool.submit_job("first", 1)
    assert start_event.wait(30)
    queued_futures = [pool.submit_job(caller, 2) for caller in ("first", "second")]
    release_event.set()

    assert running_future.result(30) == 1
    assert [future.exception(30) for future in queued_futures] == [error, error]


def test_capacity_is_read_without_lock():
    def get_capacity():
        pool.discard_jobs("another caller")  # This acquires the lock.
        return 1

    pool, _, release_event = create_blocked_pool(get_capacity)
    release_event.set()

    assert pool.submit_job("caller", 1).result(30) == 1


def test_batch_queue_recovers_from_thread_limit(monkeypatch):
    def raise_thread_limit_error(_):
        raise RuntimeError("can't start new thread")

    queue = BatchQueue(list, batch_size=2)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", raise_thread_limit_error)
        with pytest.raises(RuntimeError, match="new thread"):
            queue.submit_job(1)

    assert queue.submit_job(2).result(5) == [2]


def test_jobs_queued_during_batch_share_futures():
    start_event, release_event = threading.Event(), threading.Event()

    def process_batch(jobs):
        start_event.set()
        assert release_event.wait(30)
        return list(jobs)

    queue = BatchQueue(process_batch, batch_size=2)
    futures = [queue.submit_job(0)]
    assert start_event.wait(30)
    futures += [queue.submit_job(job) for job in (1, 2, 3)]
    release_event.set()

    assert [future.result(30) for future in futures] == [[0], [1, 2], [1, 2], [3]]
    assert futures[1] is futures[2]
