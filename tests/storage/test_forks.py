import multiprocessing
import os
import pickle
import threading

import pytest

from adjudge.storage.forks import ForkSafeLock, ProcessLocal

requires_fork = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")


def run_in_forked_process(function):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe()
    child = context.Process(target=lambda: sender.send(function()))
    child.start()
    try:
        assert receiver.poll(20)
        return receiver.recv()
    finally:
        child.kill()
        child.join()


@requires_fork
def test_held_lock_is_released_in_child():
    lock, acquired_event = ForkSafeLock(), threading.Event()

    def hold_lock(duration_seconds=0.0):
        with lock:
            acquired_event.set()
            return not threading.Event().wait(duration_seconds)

    threading.Thread(target=hold_lock, args=(0.1,)).start()
    acquired_event.wait()

    assert run_in_forked_process(hold_lock) is True


@requires_fork
def test_child_creates_separate_value():
    local_process_id = ProcessLocal(os.getpid)
    assert local_process_id.get_or_create_value() == os.getpid()

    assert run_in_forked_process(local_process_id.get_existing_value) is None
    assert run_in_forked_process(local_process_id.get_or_create_value) != os.getpid()


def test_value_is_reused_until_popped():
    local_list = ProcessLocal(list)
    value = local_list.get_or_create_value()

    assert local_list.get_or_create_value() is value
    assert local_list.pop_existing_value() is value
    assert local_list.get_or_create_value() is not value


def test_pickle_omits_value():
    local_list = ProcessLocal(list)
    local_list.get_or_create_value().append(1)

    assert pickle.loads(pickle.dumps(local_list)).get_or_create_value() == []
