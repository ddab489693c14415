import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from adjudge import Decided, Judge, ModelUnavailable, SystemOne
from harness.fake_server import ScriptedResponse
from tests.rules.sample_rules import create_scripted_judge, create_texts, is_stuck
from tests.storage.test_forks import requires_fork, run_in_forked_process


@pytest.mark.parametrize("cache", [None, True, "cache.db"])
def test_threads_receive_matching_answers(cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    judge, _ = create_scripted_judge({"stuck": lambda number: int(number) % 2}, cache=cache)

    def judge_subjects(start_index):
        single_verdict = judge.given(start_index).when(is_stuck).run().value
        return single_verdict, judge.each(range(start_index, start_index + 100)).where(is_stuck).run().accepted

    with judge, ThreadPoolExecutor(8) as pool:
        results = list(pool.map(judge_subjects, range(16)))

    assert results == [
        (bool(start_index % 2), list(range(start_index | 1, start_index + 100, 2))) for start_index in range(16)
    ]


def test_concurrent_callers_are_batched():
    judge, model = create_scripted_judge()
    release_event, batch_sizes, original_answer = threading.Event(), [], model.answer

    def answer_after_release(requests):
        release_event.wait(10)
        batch_sizes.append(len(requests))
        return original_answer(requests)

    model.answer = answer_after_release

    async def main():
        tasks = [asyncio.ensure_future(judge.given(text).when(is_stuck)) for text in create_texts(20)]
        await asyncio.sleep(0)  # Each task queues its requests in its first step.
        release_event.set()
        return await asyncio.gather(*tasks)

    assert asyncio.run(main()) == [Decided(True)] * 20
    assert len(batch_sizes) <= 2


def test_slow_request_is_independent_and_cancellable(server):
    server.enqueue_responses(ScriptedResponse(stall="headers"))

    async def main(judge):
        slow_task = asyncio.ensure_future(judge.given("slow").when(is_stuck))
        await asyncio.to_thread(server.wait_for_requests, 1)
        assert await asyncio.wait_for(judge.given("fast").when(is_stuck), 10) == Decided(True)
        assert not slow_task.done()
        slow_task.cancel()
        await asyncio.wait([slow_task])

    with Judge(SystemOne(server.url)) as judge:
        asyncio.run(main(judge))

        assert server.disconnect_event.wait(10)


def test_long_query_does_not_starve_single_call():
    release_event = threading.Event()
    judge, model = create_scripted_judge({"stuck": lambda _: release_event.wait(10)})

    async def main():
        expressions = [judge.each(create_texts(400)).where(is_stuck), judge.given("urgent").when(is_stuck)]
        tasks = [asyncio.ensure_future(expression) for expression in expressions]
        await asyncio.sleep(0)  # Each task queues its requests in its first step.
        release_event.set()
        await asyncio.gather(*tasks)

    asyncio.run(main())

    assert [request.state for request in model.requests].index("urgent") < 2 * model.batch_size


def test_stopped_runs_have_separate_results():
    server_error = ModelUnavailable("The server is unavailable.")
    judge, _ = create_scripted_judge({"stuck": lambda text: server_error if text == "last" else 1})

    errors = []

    for text in "ab":
        with pytest.raises(ModelUnavailable) as exc_info:
            judge.each([text, "last"]).where(is_stuck).run()
        errors.append(exc_info.value)

    assert [error.result.accepted for error in errors] == [["a"], ["b"]]


@requires_fork
@pytest.mark.parametrize("cache", [True, "cache.db"])
def test_forked_child_reuses_judge_with_unique_ids(cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    judge, _ = create_scripted_judge(cache=cache)
    judge.given("old").when(is_stuck).run()

    def judge_subjects():
        return judge.each(["old", "new"]).where(is_stuck).run().evidence.requests

    child_requests, parent_requests = run_in_forked_process(judge_subjects), judge_subjects()

    assert [request.cached for request in child_requests] == [True, False]
    assert [request.cached for request in parent_requests] == [True, cache is not True]
    assert len({request.decision_id[-8:] for request in child_requests + parent_requests}) == 4
