"""Four processes write to one ledger while they are killed at random. The benchmark uses more kills."""

import multiprocessing
import os
import random
import signal
import time
from itertools import count
from pathlib import Path
from typing import NamedTuple

from adjudge import Judge, Ledger, truth_of
from adjudge.core.evidence import Recorded, get_type_adapter
from adjudge.testing import ScriptedModel

WRITER_COUNT = 4
_FORK_CONTEXT = multiprocessing.get_context("fork")


class CrashReport(NamedTuple):
    acknowledged_count: int
    lost_count: int
    recorded_count: int
    is_verified: bool


def kill_writers(location: str, directory: Path, *, kill_count: int, seed: int = 0) -> CrashReport:
    """Kill `kill_count` writers. The ledger need not exist, so early kills can interrupt its creation."""
    rng, log_path = random.Random(seed), directory / "acknowledged.txt"
    log_path.touch()
    get_type_adapter(Recorded)  # Built before forking, so that writers start writing at once.
    Ledger(location)
    writers = [_start_writer(location, log_path) for _ in range(WRITER_COUNT)]
    try:
        for _ in range(kill_count - WRITER_COUNT):
            time.sleep(rng.uniform(0, 0.15))
            _kill_writer(writers.pop(rng.randrange(WRITER_COUNT)))
            writers.append(_start_writer(location, log_path))
        log_size = log_path.stat().st_size
        while log_path.stat().st_size == log_size and all(writer.is_alive() for writer in writers):
            time.sleep(0.01)
    finally:
        for writer in writers:
            writer.kill()
    for writer in writers:
        _kill_writer(writer)
    return _build_report(location, {line for line in log_path.read_text().split("\n") if line.endswith(".")})


def _build_report(location: str, acknowledged_entries: set[str]) -> CrashReport:
    with Ledger(location) as ledger:
        recorded_entries = {f"{decision.decision_id} {decision.verdicts['q'].value}." for decision in ledger.log()}
        return CrashReport(
            len(acknowledged_entries),
            len(acknowledged_entries - recorded_entries),
            len(recorded_entries),
            ledger.verify().ok,
        )


def _start_writer(location: str, log_path: Path) -> multiprocessing.Process:
    writer = _FORK_CONTEXT.Process(target=_write_decisions, args=(location, log_path))
    writer.start()
    return writer


def _kill_writer(writer: multiprocessing.Process) -> None:
    writer.kill()
    writer.join()
    assert writer.exitcode == -signal.SIGKILL, "A writer exited before it was killed."


def _write_decisions(location: str, log_path: Path) -> None:
    judge = Judge(ScriptedModel({"q": lambda text: len(text) % 2 == 0}), ledger=location)
    log_descriptor = os.open(log_path, os.O_WRONLY | os.O_APPEND)

    def log_judgment(judgment):
        os.write(log_descriptor, f"\n{judgment.decision_id} {truth_of(judgment)}.".encode())

    for index in count():
        log_judgment(judge.given(f"single {index}").ask(q="It is so.").run()["q"])
        for outcome in judge.each(f"row {row}" for row in range(30)).ask(q="It is so.").stream():
            log_judgment(outcome.judgments["q"])
