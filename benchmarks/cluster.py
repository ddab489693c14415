"""The throughput limits of `decide` on a Ray cluster: a worker, the ledger, the coordinator and a provider.

    python -m benchmarks.cluster [--postgres URL]

URL is a database that contains no ledger. Without it, the ledger is not measured.
"""

import argparse
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pyarrow

from adjudge import Judge, Ledger, SystemOne
from adjudge.ledger.chain import append_decisions, build_decision_record
from adjudge.models.base import CancellationToken
from benchmarks.datasets import generate_messages
from benchmarks.instant_model import InstantModel
from benchmarks.ledger import ONE_RULE, generate_decisions
from benchmarks.measurement import Measurement, measure_seconds
from harness.fake_server import FakeServer, RateLimit
from harness.local_cluster import start_local_cluster


def measure_cluster(postgres_url: str | None) -> Iterator[Measurement]:
    with start_local_cluster(cpu_count=3):
        yield (embedded_measurement := measure_worker("embedded model", Judge("local"), 512))
        yield measure_worker("zero-latency model", Judge(InstantModel()), 20_000)
        yield measure_coordinator()
        yield from measure_rate_limit()
    if postgres_url:
        yield from measure_ledger(postgres_url, baseline_rate=100 * embedded_measurement.value)


def measure_worker(name: str, judge: Judge, row_count: int) -> Measurement:
    """Measure rows per CPU second. The time of a one-row run is subtracted, to exclude model loading."""
    rate = row_count / (_measure_worker_seconds(judge, row_count + 1) - _measure_worker_seconds(judge, 1))
    judge.warm()
    seconds = measure_seconds(
        lambda: judge.decide(_build_table(row_count), ONE_RULE, progress=False), time.process_time
    )
    return Measurement(f"one worker, {name}", rate, "rows/s", "decide without Ray", row_count / seconds)


def measure_coordinator() -> Measurement:
    import ray

    from adjudge.batch.ray_coordinator import Coordinator, SharedThrottle
    from adjudge.models.hosted.rate_limit import Throttle

    def measure_rate(throttle: Throttle, call_count: int = 2000) -> float:
        def acquire_and_release_permit(_: int) -> None:
            throttle.record_success(throttle.acquire_permit(time.monotonic() + 60, CancellationToken()))

        with ThreadPoolExecutor(16) as executor:
            list(executor.map(acquire_and_release_permit, range(300)))
            return call_count / measure_seconds(
                lambda: list(executor.map(acquire_and_release_permit, range(call_count)))
            )

    actor = ray.remote(Coordinator).options(max_concurrency=32).remote(1, 1, None)
    rate = measure_rate(SharedThrottle(actor, 0))
    ray.kill(actor)
    return Measurement("coordinator throttle", rate, "calls/s", "in-process throttle", measure_rate(Throttle()))


def measure_rate_limit(rate_limit: int = 50, row_count: int = 1024) -> Iterator[Measurement]:
    with FakeServer(latency_seconds=0.1, rate_limit=RateLimit(rate_limit, "sliding")) as server:
        _decide_on_cluster(Judge(SystemOne(server.url)), row_count, worker_count=2)
    answer_count = sum(request.status == 200 for request in server.requests)
    rate = answer_count / (server.requests[-1].time - server.requests[0].time)
    yield Measurement(
        f"two workers, rate limit {rate_limit}/s", rate, "rows/s", "the rate limit", rate_limit, min_ratio=0.9
    )
    rejection_count = len(server.requests) - answer_count
    yield Measurement("  requests rejected", rejection_count, "", "all rows", row_count, max_ratio=0.1)
    yield Measurement("  rows answered", answer_count, "", "all rows", row_count, min_ratio=1)


def measure_ledger(url: str, baseline_rate: float) -> Iterator[Measurement]:
    """Measure only the part of a commit that holds the write lock, which workers cannot parallelise."""
    records = iter([build_decision_record(decision) for decision in generate_decisions(ONE_RULE, 10_000)])
    with Ledger(url) as ledger:
        ledger.record([])
        for commit_size, commit_count in ((1, 300), (16, 100), (128, 50)):
            batches = [list(islice(records, commit_size)) for _ in range(commit_count)]
            start_time = time.perf_counter()
            for batch in batches:
                append_decisions(ledger.database, batch)
            rate = commit_size * commit_count / (time.perf_counter() - start_time)
            yield Measurement(
                f"Postgres ledger, commits of {commit_size}", rate, "rows/s", "100 workers", baseline_rate
            )


def _build_table(row_count: int) -> pyarrow.Table:
    return pyarrow.table({"body": list(generate_messages(row_count))})


def _decide_on_cluster(judge: Judge, row_count: int, worker_count: int):
    import ray.data

    return judge.decide(ray.data.from_arrow(_build_table(row_count)), ONE_RULE, workers=worker_count, progress=False)


def _measure_worker_seconds(judge: Judge, row_count: int) -> float:
    return _decide_on_cluster(judge, row_count, worker_count=1).get_stats_summary().operators_stats[-1].cpu_time.sum


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", metavar="URL")
    for measurement in measure_cluster(parser.parse_args().postgres):
        print(measurement, flush=True)
