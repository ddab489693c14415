"""Limits on the load sent to a server: backoff settings, an adaptive rate limit and a circuit breaker."""

import math
import threading
import time
from bisect import bisect_left, insort
from collections import deque
from dataclasses import dataclass, field, fields

from adjudge.core.errors import InputError
from adjudge.models.base import CancellationToken

# The initial and maximum number of concurrent requests to one hosted model.
INITIAL_WINDOW = 4
MAX_WINDOW = 128

# Window growth. Below `_SLOW_START_THRESHOLD`, a success adds latency / `_LATENCY_SECONDS_PER_INCREMENT` to the window.
_LATENCY_SECONDS_PER_INCREMENT = 0.13
_SLOW_START_THRESHOLD = 36
_MAX_STAGGER_SECONDS = 0.004

# Request spacing. Arrival times have jitter, so the period of a per-second rate has a 1% margin.
_PERIOD_SECONDS = 1.01
_MIN_RATE = 0.5
_MAX_CATCH_UP_SECONDS = 0.02
_HISTORY_SECONDS = 5.0

# Limit estimation. Increments are in requests per second, added per success.
_SMALL_BURST_SIZE = 12
_FAST_RATE_INCREMENT = 2.0
_INITIAL_RATE_INCREMENT = 0.15
_MAX_INCREMENT_GROWTH = 0.1
_INCREMENT_DAMPING = 3
_COUNT_TOLERANCE = 1.5
_MAX_EXTRA_PROBE_SUCCESSES = 20
_DOUBLING_PERIODS = 11
_MIN_DECREASE_FACTOR = 0.85

# Failures of a single subject may be caused by its content, so they never open the circuit breaker.
_MIN_FAILED_SUBJECTS = 2

# The limiter's period is one second, so it already delays other requests by a `Retry-After` up to this long.
_MIN_PAUSE_SECONDS = 1.0


def validate_seconds(value: object, parameter: str) -> float:
    """Validate a duration, naming `parameter` in the error.

    Returns:
        The duration as a float.

    Raises:
        InputError: `value` is not a positive, finite number.
    """
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise InputError(f"{parameter} must be a positive number of seconds, not {value!r}.")
    # Sockets and locks raise OverflowError for very large timeouts.
    return min(float(value), 1e6)


@dataclass(frozen=True, slots=True)
class RetryPolicy:
    """The delays, in seconds, that apply within a request's `timeout`.

    Args:
        initial_backoff: The delay before the first retry. It doubles with each retry.
        max_backoff: The maximum delay between retries, unless `Retry-After` is longer.
        connect_timeout: The time limit for one attempt to open a connection.
        breaker_cooldown: How long requests fail without being sent after the circuit breaker opens.

    Raises:
        InputError: A value is not a positive number.
    """

    initial_backoff: float = 0.1
    max_backoff: float = 5.0
    connect_timeout: float = 10.0
    breaker_cooldown: float = 1.0

    def __post_init__(self) -> None:
        for parameter in fields(self):
            validate_seconds(getattr(self, parameter.name), parameter.name)


@dataclass(slots=True)
class AdaptiveRateLimiter:
    """Estimates a server's rate limit from its rejections. It reads no clock: callers pass the time.

    Until the first rejection the rate is unlimited, and the concurrency window grows with each success.
    A rejection sets the limit to the number of requests accepted in the preceding second. Requests are then
    spaced evenly at that rate, which increases until the next rejection.
    """

    rate: float = math.inf
    _limit: float = math.inf
    _rate_increment: float = 0.0
    _window: float = INITIAL_WINDOW
    _latency_seconds: float = 0.0
    _send_times: list[float] = field(default_factory=list)
    """The send times of recent requests, sorted, excluding rejected ones."""
    _next_send_time: float = -math.inf
    _rejection_time: float = -math.inf
    _success_count: int = 0

    def get_capacity(self, backoff_count: int = 0) -> int:
        """Return the minimum concurrency that sustains the rate: queue time counts against timeouts."""
        concurrency = math.ceil(min(self._window, self.rate * (1.25 * self._latency_seconds + 0.1) + 1))
        # A request in backoff after a 429 still occupies a worker, so add `backoff_count` to the limit.
        return min(concurrency + min(backoff_count, concurrency), MAX_WINDOW)

    def acquire_permit(self, now: float) -> float:
        """Return 0 and record a request as sent, or return the seconds to wait before calling again."""
        if (delay := max(self._next_send_time, self._get_quota_reset_time(now)) - now) > 1e-6:
            return delay
        # Advance from the scheduled time rather than `now`, so that a late wake-up costs no throughput.
        interval = self._get_send_interval()
        earliest_time = now - min(_MAX_CATCH_UP_SECONDS, interval / 2)
        self._next_send_time = max(self._next_send_time, earliest_time) + interval
        insort(self._send_times, now)
        if self._send_times[0] < now - 2 * (_HISTORY_SECONDS + self._latency_seconds):
            del self._send_times[: bisect_left(self._send_times, now - _HISTORY_SECONDS - self._latency_seconds)]
        return 0.0

    def record_success(self, send_time: float, now: float) -> None:
        self._latency_seconds += (now - send_time - self._latency_seconds) * (0.2 if self._latency_seconds else 1)
        self._window = min(self._window + self._get_window_increment(), MAX_WINDOW)
        if self.rate < math.inf and send_time > self._rejection_time:
            self._success_count += 1
            # Probing a higher rate costs one or two rejections, so a low limit is probed less often.
            period_count = self._success_count / (self._limit + min(self._limit, _MAX_EXTRA_PROBE_SUCCESSES))
            probe_factor = 1 + (period_count / _DOUBLING_PERIODS) ** 5
            self.rate = self._limit * probe_factor + self._rate_increment * self._success_count

    def record_rejection(self, send_time: float, now: float) -> None:
        index = bisect_left(self._send_times, send_time)
        if self._send_times[index : index + 1] != [send_time]:
            return
        del self._send_times[index]
        accepted_rate = max(_MIN_RATE, index - bisect_left(self._send_times, send_time - 1))
        if self.rate == math.inf:
            # A few simultaneous requests can overflow a small token bucket far below its refill rate.
            self._rate_increment = (
                _FAST_RATE_INCREMENT if accepted_rate <= _SMALL_BURST_SIZE else _INITIAL_RATE_INCREMENT
            )
            self._limit = accepted_rate
        else:
            if self._success_count:
                # `accepted_rate` lags an increasing rate, so their difference measures the estimate's error.
                relative_error = max(0.0, (self.rate - _COUNT_TOLERANCE) / accepted_rate - 1)
                self._rate_increment = (
                    min(relative_error, self._rate_increment + _MAX_INCREMENT_GROWTH) / _INCREMENT_DAMPING
                )
            self._limit = max(min(accepted_rate, self.rate), self._limit * _MIN_DECREASE_FACTOR)
        self.rate = self._limit
        self._rejection_time = now
        self._success_count = 0

    def pause_until(self, resume_time: float) -> None:
        self._next_send_time = max(self._next_send_time, resume_time)

    def _get_send_interval(self) -> float:
        if self.rate < math.inf:
            return _PERIOD_SECONDS / self.rate
        if self._window >= MAX_WINDOW:
            return 0.0
        # With staggering, the first rejection arrives before an entire burst has been sent.
        return min(self._latency_seconds / (2 * self._window), _MAX_STAGGER_SECONDS)

    def _get_window_increment(self) -> float:
        """Grow faster at high latency, and slower once a burst could cause many rejections."""
        if self._window >= _SLOW_START_THRESHOLD:
            return 0.5
        return min(max(self._latency_seconds / _LATENCY_SECONDS_PER_INCREMENT, 0.5), 3)

    def _get_quota_reset_time(self, now: float) -> float:
        """Return the time at which the trailing period contains fewer than `rate` requests."""
        # One period after a rejection, even spacing is sufficient, and it does not accumulate wake-up delays.
        is_spacing_sufficient = now > self._rejection_time + _PERIOD_SECONDS
        if is_spacing_sufficient or self._rate_increment >= _FAST_RATE_INCREMENT or len(self._send_times) < self.rate:
            return -math.inf
        return self._send_times[-max(1, round(self.rate))] + _PERIOD_SECONDS


class CircuitBreaker:
    """Detects an outage: failures for several subjects, and no success, for `timeout` seconds.

    It is thread-safe and reads no clock: callers pass the time.

    Args:
        timeout: The duration without a success that opens the breaker.
        cooldown: The seconds for which it stays open. It then closes with no recorded failures.
    """

    def __init__(self, timeout: float, cooldown: float) -> None:
        self._timeout, self._cooldown = timeout, cooldown
        self._lock = threading.Lock()
        self._cancellation = CancellationToken()
        self._success_time = self._failure_time = self._close_time = -math.inf
        self._outage_start_time = math.inf
        self._failed_subject_hashes: set[int] = set()
        self.last_failure_message = ""
        """The error message of the failure that last opened the breaker."""
        self.exhausted_count = 0
        """The number of requests that have used all their attempts since the last success."""

    def get_cancellation_token(self, now: float) -> CancellationToken:
        """Return a token that is cancelled when the breaker opens, or is already cancelled if it is open."""
        with self._lock:
            if self._cancellation.is_cancelled and now >= self._close_time:
                self._cancellation = CancellationToken()
                self._clear_failures()
            return self._cancellation

    def record_success(self, now: float) -> None:
        with self._lock:
            self._success_time = now
            self._clear_failures()

    def record_exhaustion(self) -> None:
        with self._lock:
            self.exhausted_count += 1

    def record_failure(
        self, subject_hash: int, message: str, *, start_time: float, now: float, retry_delay: float = 0.0
    ) -> None:
        """Record a failed attempt, and open the breaker if the failures now indicate an outage.

        Args:
            subject_hash: Identifies the request's subject.
            message: The error message.
            start_time: The time of the request's first attempt.
            now: The current time.
            retry_delay: The seconds until the request could be retried, which count as time with no success.
        """
        with self._lock:
            if self._cancellation.is_cancelled:
                return
            if start_time > self._failure_time + self._timeout:
                # An idle period between two failures is not evidence of an outage.
                self._clear_failures()
            self._failure_time = now
            self._outage_start_time = min(self._outage_start_time, max(start_time, self._success_time))
            if len(self._failed_subject_hashes) < _MIN_FAILED_SUBJECTS:
                self._failed_subject_hashes.add(subject_hash)
            has_timed_out = now + retry_delay >= self._outage_start_time + self._timeout
            if has_timed_out and len(self._failed_subject_hashes) >= _MIN_FAILED_SUBJECTS:
                self.last_failure_message, self._close_time = message, now + self._cooldown
                self._cancellation.cancel()

    def _clear_failures(self) -> None:
        self._outage_start_time = math.inf
        self._failed_subject_hashes.clear()
        self.exhausted_count = 0


class Throttle:
    """A first-in first-out queue of threads in front of an `AdaptiveRateLimiter`.

    Its methods may block, so never call them on an event loop.
    """

    def __init__(self) -> None:
        self._limiter = AdaptiveRateLimiter()
        self._lock = threading.Lock()
        self._queue: deque[threading.Event] = deque()
        self._backoff_count = 0

    def get_capacity(self) -> int:
        """Return the current limit on concurrent requests."""
        with self._lock:
            return self._limiter.get_capacity(self._backoff_count)

    def acquire_permit(self, deadline: float, cancellation: CancellationToken) -> float | None:
        """Block until a request may be sent.

        Args:
            deadline: The latest time to wait until, on the monotonic clock.
            cancellation: Ends the wait.

        Returns:
            The send time, or `None` if the deadline passed or the request was cancelled.
        """
        wake_event = threading.Event()
        with self._lock:
            self._queue.append(wake_event)
        try:
            with cancellation.register_listener(wake_event.set):
                while True:
                    wake_event.clear()
                    with self._lock:
                        now = time.monotonic()
                        if cancellation.is_cancelled or now >= deadline:
                            return None
                        delay = self._limiter.acquire_permit(now) if self._queue[0] is wake_event else deadline - now
                    if delay == 0:
                        return now
                    wake_event.wait(min(delay, deadline - now))
        finally:
            with self._lock:
                self._queue.remove(wake_event)
                if self._queue:
                    self._queue[0].set()

    def record_success(self, send_time: float) -> None:
        """Record the success of the request for which `acquire_permit` returned `send_time`."""
        with self._lock:
            self._limiter.record_success(send_time, time.monotonic())

    def record_rejection(self, send_time: float) -> None:
        """Record the rejection of the request for which `acquire_permit` returned `send_time`."""
        with self._lock:
            self._limiter.record_rejection(send_time, time.monotonic())

    def sleep_for_backoff(self, seconds: float, cancellation: CancellationToken) -> None:
        """Sleep through a rejected request's backoff, allowing one more concurrent request meanwhile."""
        with self._lock:
            self._backoff_count += 1
        try:
            cancellation.wait_for_cancellation(seconds)
        finally:
            with self._lock:
                self._backoff_count -= 1

    def apply_retry_after(self, retry_after: float) -> None:
        """Apply one response's `Retry-After`, in seconds, to all requests."""
        if retry_after > _MIN_PAUSE_SECONDS:
            with self._lock:
                self._limiter.pause_until(time.monotonic() + retry_after)
