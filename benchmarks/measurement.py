"""A measurement with its baseline and target, and functions that measure time and memory."""

import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

# A child process's peak memory includes its parent's at the fork, so this minimal script starts the measured command.
_USAGE_SCRIPT = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
exit_code = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
print(time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
sys.exit(exit_code)
"""


class Measurement(NamedTuple):
    """One output line. `min_ratio` and `max_ratio` are optional targets for `value / baseline`."""

    label: str
    value: float
    unit: str
    baseline_label: str
    baseline: float
    min_ratio: float | None = None
    max_ratio: float | None = None

    def __str__(self) -> str:
        ratio = self.value / self.baseline
        target_text = ""
        if self.min_ratio is not None:
            target_text = f"{'met' if ratio >= self.min_ratio else 'MISSED'}: {self.min_ratio:g} or more"
        if self.max_ratio is not None:
            target_text = f"{'met' if ratio <= self.max_ratio else 'MISSED'}: {self.max_ratio:g} or less"
        comparison_text = f"{ratio:7.3g} x {self.baseline_label} ({_format_number(self.baseline)})"
        return f"{self.label:52}{_format_number(self.value):>9} {self.unit:8}{comparison_text}  {target_text}".rstrip()


class ProcessUsage(NamedTuple):
    wall_seconds: float
    peak_memory_mb: float


def measure_seconds(function: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    start_time = clock()
    function()
    return clock() - start_time


def measure_cpu_microseconds(function: Callable[[], object], item_count: int) -> float:
    """Return the CPU time of `function` per item, as the minimum of three runs."""
    return min(measure_seconds(function, time.process_time) for _ in range(3)) / item_count * 1e6


def measure_process(command: Sequence[object], working_directory: Path | None = None) -> ProcessUsage:
    wrapped_command = [sys.executable, "-S", "-c", _USAGE_SCRIPT, *map(str, command)]
    result = subprocess.run(wrapped_command, cwd=working_directory, capture_output=True, text=True, check=False)
    if result.returncode:
        raise SystemExit(f"{command} exited with code {result.returncode}:\n{result.stderr[-2000:]}")
    return ProcessUsage(*map(float, result.stdout.split()))


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
