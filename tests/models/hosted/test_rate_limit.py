import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from adjudge.models.base import CancellationToken
from adjudge.models.hosted.rate_limit import MAX_WINDOW, AdaptiveRateLimiter, Throttle
from harness.fake_server import RateLimit
from tests.models.hosted.sample_requests import get_reply
from tests.models.hosted.simulation import Simulation


@pytest.mark.parametrize("backoff_seconds", [0.1, 1.0])
@pytest.mark.parametrize(("kind", "start_time"), [("bucket", 0), ("sliding", 0), ("fixed", 0), ("fixed", 0.6)])
@pytest.mark.parametrize(("limit", "latency_seconds"), [(20, 0.1), (80, 0.4)])
def test_rate_converges_to_limit(limit, latency_seconds, kind, start_time, backoff_seconds):
    simulation = Simulation(
        RateLimit(limit, kind).admit_request, latency_seconds, backoff_seconds=backoff_seconds, now=start_time
    )

    duration_seconds = simulation.process_rows(row_count=20 * limit)

    assert simulation.success_count == 20 * limit
    assert simulation.success_count / duration_seconds >= 0.9 * limit
    assert simulation.rejection_count <= 0.05 * (simulation.success_count + simulation.rejection_count)


def test_unlimited_server_is_not_throttled():
    simulation = Simulation(lambda _: True, latency_seconds=0.4)

    assert simulation.limiter.get_capacity() == 4
    simulation.process_rows(row_count=400)
    assert (simulation.limiter.rate, simulation.limiter.get_capacity()) == (math.inf, MAX_WINDOW)


def test_rate_tracks_changing_limit():
    limit = RateLimit(80, "sliding")
    simulation = Simulation(limit.admit_request, latency_seconds=0.2)

    for limit.requests_per_second in (80, 20, 80):
        simulation.process_rows(row_count=15 * limit.requests_per_second)
        assert simulation.limiter.rate == pytest.approx(limit.requests_per_second, rel=0.15)


def test_small_burst_size_does_not_lower_rate():
    simulation = Simulation(RateLimit(80, burst=2).admit_request, latency_seconds=0.1)

    simulation.process_rows(row_count=800)

    assert simulation.limiter.rate == pytest.approx(80, rel=0.15)


def test_pause_delays_next_request():
    limiter = AdaptiveRateLimiter()
    limiter.pause_until(5)

    assert (limiter.acquire_permit(2), limiter.acquire_permit(5)) == (3, 0)


def test_cancellation_unblocks_queue():
    throttle, cancellation = Throttle(), CancellationToken()
    throttle.apply_retry_after(600)

    with ThreadPoolExecutor(3) as executor:
        futures = [executor.submit(throttle.acquire_permit, 1e9, cancellation) for _ in range(3)]
        cancellation.cancel()

        assert [future.result(10) for future in futures] == [None] * 3


def test_rate_limit_loses_no_request(server, model):
    server.rate_limit = RateLimit(30, "sliding")

    with ThreadPoolExecutor(8) as executor:
        replies = list(executor.map(lambda _: get_reply(model), range(40)))

    assert [reply.answers["refund"].probability for reply in replies] == [0.95] * 40
    assert sum(request.status == 200 for request in server.requests) == 40
