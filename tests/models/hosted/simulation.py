"""Run an `AdaptiveRateLimiter` against a rate limit on a simulated clock, as `ApiClient` would."""

import heapq
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass, field

from adjudge.models.hosted.rate_limit import AdaptiveRateLimiter

_POLL_INTERVAL_SECONDS = 0.0005


@dataclass
class Simulation:
    admit_request: Callable[[float], bool]
    latency_seconds: float
    rejection_latency_seconds: float = 0.002
    backoff_seconds: float = 0.1
    now: float = 0.0
    limiter: AdaptiveRateLimiter = field(default_factory=AdaptiveRateLimiter)

    def __post_init__(self) -> None:
        self.success_count = self.rejection_count = self._running_count = self._queued_count = self._backoff_count = 0
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._sequence_numbers = itertools.count()
        self._random = random.Random(0)
        self._is_polling = False

    def process_rows(self, row_count: int) -> float:
        """Process `row_count` more rows, and return the simulated duration in seconds."""
        start_time, self._remaining_count = self.now, row_count
        self._start_calls()
        while self._events:
            self.now, _, callback = heapq.heappop(self._events)
            callback()
        return self.now - start_time

    def _schedule_event(self, delay_seconds: float, callback: Callable[[], None]) -> None:
        heapq.heappush(self._events, (self.now + delay_seconds, next(self._sequence_numbers), callback))

    def _start_calls(self) -> None:
        while self._remaining_count and self._running_count < self.limiter.get_capacity(self._backoff_count):
            self._remaining_count -= 1
            self._running_count += 1
            self._enqueue_request()

    def _enqueue_request(self) -> None:
        self._queued_count += 1
        if not self._is_polling:
            self._is_polling = True
            self._schedule_event(_POLL_INTERVAL_SECONDS, self._poll_limiter)

    def _poll_limiter(self) -> None:
        if (delay := self.limiter.acquire_permit(self.now)) == 0:
            self._queued_count -= 1
            send_time = self.now
            self._schedule_event(self._random.uniform(0, 0.004), lambda: self._receive_request(send_time))
        self._is_polling = self._queued_count > 0
        if self._is_polling:
            self._schedule_event(delay + _POLL_INTERVAL_SECONDS, self._poll_limiter)

    def _receive_request(self, send_time: float) -> None:
        if self.admit_request(self.now):
            self._schedule_event(self.latency_seconds, lambda: self._record_success(send_time))
        else:
            self._schedule_event(self.rejection_latency_seconds, lambda: self._record_rejection(send_time))

    def _record_success(self, send_time: float) -> None:
        self.limiter.record_success(send_time, self.now)
        self.success_count += 1
        self._running_count -= 1
        self._start_calls()

    def _record_rejection(self, send_time: float) -> None:
        self.limiter.record_rejection(send_time, self.now)
        self.rejection_count += 1
        self._backoff_count += 1
        self._schedule_event(self.backoff_seconds, self._retry_request)

    def _retry_request(self) -> None:
        self._backoff_count -= 1
        self._enqueue_request()
