"""Rate limit utilisation and CPU time per request of the hosted client, relative to the official SDK.

As a command, this module is the fake System One server that `start_fake_server` runs.
"""

import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from typesafe_sdk import TypeSafeClient, TypeSafeError

from adjudge import Judge, SystemOne
from benchmarks.datasets import generate_messages
from benchmarks.measurement import Measurement, measure_cpu_microseconds
from harness.fake_server import FakeServer, RateLimit

_REFUND_SENTENCE = "The customer asks for a refund."
_DURATION_SECONDS = 20
_CPU_ROW_COUNT = 1000

type Client = Callable[[str, list[str]], int]
"""Sends texts to a URL, and returns the number of answered texts."""


def measure_rate_limits(options: Namespace) -> Iterator[Measurement]:
    for rate_limit, latency_seconds in ((20, 0.1), (80, 0.4)):
        row_count, label_prefix = (
            rate_limit * _DURATION_SECONDS,
            f"{rate_limit} requests/s, {latency_seconds * 1000:.0f} ms",
        )
        rows_per_second, failure_count, rejection_rate = _measure_throughput(
            _run_adjudge, rate_limit, latency_seconds, row_count
        )
        label = f"{label_prefix}: adjudge"
        yield Measurement(label, rows_per_second, "rows/s", "the rate limit", rate_limit, min_ratio=0.9)
        yield Measurement(f"{label}, failed", failure_count, "rows", "all rows", row_count, max_ratio=0)
        yield Measurement(f"{label}, rejected", rejection_rate * 100, "%", "all requests", 100, max_ratio=0.05)
        for concurrency in (8, 64):
            client, label = partial(_run_sdk, concurrency), f"{label_prefix}: SDK, {concurrency} in flight"
            rows_per_second, failure_count, _ = _measure_throughput(client, rate_limit, latency_seconds, row_count // 4)
            yield Measurement(label, rows_per_second, "rows/s", "the rate limit", rate_limit)
            yield Measurement(f"{label}, failed", failure_count, "rows", "all rows", row_count // 4)


def measure_request_overhead(options: Namespace) -> Iterator[Measurement]:
    texts = list(generate_messages(_CPU_ROW_COUNT))
    with start_fake_server(latency_seconds=0.05) as (url, _):
        cpu_time_us = measure_cpu_microseconds(partial(_run_adjudge, url, texts), len(texts))
        sdk_time_us = measure_cpu_microseconds(partial(_run_sdk, 64, url, texts), len(texts))
    yield Measurement("CPU time per hosted decision", cpu_time_us, "µs", "an SDK call", sdk_time_us)


def _measure_throughput(
    client: Client, rate_limit: int, latency_seconds: float, row_count: int
) -> tuple[float, int, float]:
    """Return answers per second, the number of failed rows, and the fraction of requests rejected."""
    with start_fake_server(rate_limit, latency_seconds) as (url, get_rejection_rate):
        start_time = time.perf_counter()
        answer_count = client(url, list(generate_messages(row_count)))
        return answer_count / (time.perf_counter() - start_time), row_count - answer_count, get_rejection_rate()


def _run_adjudge(url: str, texts: list[str]) -> int:
    with Judge(SystemOne(url)) as judge:
        return sum(outcome.error is None for outcome in judge.each(texts).where(_REFUND_SENTENCE).stream())


def _run_sdk(concurrency: int, url: str, texts: list[str]) -> int:
    def send_request(text: str) -> bool:
        try:
            return bool(client.system_one(text, {"q": {"type": "noul", "instructions": _REFUND_SENTENCE}}))
        except TypeSafeError:
            return False

    with TypeSafeClient(api_key="key", base_url=url) as client, ThreadPoolExecutor(concurrency) as executor:
        return sum(executor.map(send_request, texts))


@contextmanager
def start_fake_server(
    requests_per_second: float = 0, latency_seconds: float = 0
) -> Iterator[tuple[str, Callable[[], float]]]:
    """Run a fake server in a subprocess, which excludes its CPU time from measurements.

    Yields its URL, and a function that returns the fraction of requests that it has rejected with HTTP 429.
    """
    command = [sys.executable, "-m", "benchmarks.hosted", str(requests_per_second), str(latency_seconds)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def get_rejection_rate() -> float:
            print(file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield process.stdout.readline().strip(), get_rejection_rate


def _run_fake_server(requests_per_second: float, latency_seconds: float) -> None:
    """Print the server's URL, and then the rejection rate for each line of standard input until it is closed."""
    rate_limit = RateLimit(requests_per_second, "sliding") if requests_per_second else None
    with FakeServer(latency_seconds=latency_seconds, rate_limit=rate_limit) as server:
        print(server.url, flush=True)
        for _ in sys.stdin:
            print(sum(request.status == 429 for request in server.requests) / len(server.requests), flush=True)


if __name__ == "__main__":
    _run_fake_server(*map(float, sys.argv[1:]))
