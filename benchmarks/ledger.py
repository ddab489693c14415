"""The ledger's write throughput, its read latency and memory when large, and its durability under SIGKILL.

    python -m benchmarks.ledger recording [--postgres URL]
    python -m benchmarks.ledger kills [--postgres URL]
    python -m benchmarks.ledger {queries,verify,what-if} FILE

URL is a database that contains no ledger. A missing FILE is first populated with --size decisions.
"""

import argparse
import random
import sqlite3
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import batched, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from uuid import uuid7

from adjudge import Judge, Ledger, choose_from, means
from adjudge.core.evidence import Recorded, get_current_timestamp
from adjudge.core.state import serialize_state
from adjudge.ledger.chain import PendingRecord, append_decisions, build_decision_record
from adjudge.testing import ScriptedModel
from benchmarks.measurement import measure_process, measure_seconds
from harness.crash_injection import kill_writers

_COMMIT_SIZE = 500  # The typical number of decisions per commit in a batch run.
_ROUND_COUNT = 3
_RUN_COUNT = 5

_GREETINGS = ("Hello,", "Hi team,", "Good morning.", "Urgent:", "Sorry to write again.", "To whom it concerns:")
_COMPLAINTS = (
    "I was charged twice for my subscription",
    "the export button does nothing",
    "I cannot sign in since the update",
    "my parcel arrived damaged",
    "the invoice shows the wrong address",
    "the app closes when I open a report",
    "we need ten more seats",
)
_CLOSINGS = ("Please refund me.", "Can you look into it?", "I may have to cancel.", "Thanks!", "Call me back.")
_TEAMS = ("billing", "bugs", "sales")


def is_open(ticket: dict[str, str]) -> bool:
    return not ticket["id"].endswith("9")


_IS_BLOCKED = means("The customer cannot use the product.").named("stuck")
_IS_CHURN_RISK = means("The customer threatens to leave.").named("leaving")
ONE_RULE = {"refund": means("The customer asks for a refund.")}
THREE_RULES = ONE_RULE | {
    "hot": (_IS_BLOCKED | _IS_CHURN_RISK) & is_open,
    "team": choose_from(_TEAMS, by="Which team should handle this?"),
}


def generate_decisions(rules: dict, decision_count: int) -> list[Recorded]:
    with TemporaryDirectory() as directory:
        _judge_tickets(location := f"{directory}/ledger.db", rules, decision_count)
        with Ledger(location) as ledger:
            return list(ledger.log())


def populate_ledger(ledger: Ledger, decision_count: int) -> None:
    """Append five runs of `THREE_RULES`. Copying decisions under new ids is faster than judging each."""
    source_records = [(decision, build_decision_record(decision)) for decision in generate_decisions(THREE_RULES, 3000)]
    ledger.record([])
    for seed in range(_RUN_COUNT):
        run_id, rng = str(uuid7()), random.Random(seed)
        for indexes in batched(range(decision_count // _RUN_COUNT), 5000, strict=False):
            records = [_copy_record(*rng.choice(source_records), run_id, index) for index in indexes]
            append_decisions(ledger.database, records)


def _copy_record(decision: Recorded, record: PendingRecord, run_id: str, index: int) -> PendingRecord:
    decision_id, timestamp = str(uuid7()), get_current_timestamp()
    subject, owner = f"T-{index}", f"user{index // 4}@example.com"
    state = f"{decision.state.partition('#')[0]}#{index:07}){decision.state.partition(')')[2]}"
    old_values = (decision.decision_id, decision.time, decision.run, decision.subject, decision.owner, decision.state)
    content = record.content
    for old_value, new_value in zip(old_values, (decision_id, timestamp, run_id, subject, owner, state), strict=True):
        content = content.replace(f'"{old_value}"', f'"{new_value}"')
    columns = record.index_columns._replace(subject=subject, owner=owner, state=serialize_state(state).digest)
    return record._replace(id=decision_id, time=timestamp, run=run_id, content=content, index_columns=columns)


def _generate_tickets(ticket_count: int) -> Iterator[dict[str, str]]:
    rng = random.Random(0)
    for index in range(ticket_count):
        body = f"{rng.choice(_GREETINGS)} {rng.choice(_COMPLAINTS)} (order #{index:07}). {rng.choice(_CLOSINGS)}"
        yield {"id": f"T-{index}", "owner": f"user{index // 4}@example.com", "body": body}


def _create_random_model() -> ScriptedModel:
    rng = random.Random(0)

    def sample_probability(_: object) -> float:
        return round(rng.betavariate(0.15, 0.3), 4)

    def sample_distribution(_: object) -> dict[str, float]:
        weights = [rng.random() ** 6 for _ in _TEAMS]
        return {team: weight / sum(weights) for team, weight in zip(_TEAMS, weights, strict=True)}

    return ScriptedModel(
        {**dict.fromkeys(("refund", "stuck", "leaving"), sample_probability), "team": sample_distribution}
    )


def _judge_tickets(location: str, rules: dict, decision_count: int) -> None:
    with Judge(_create_random_model(), ledger=location) as judge:
        tickets = judge.each(_generate_tickets(decision_count)).seen_as(lambda ticket: ticket["body"])
        tickets = tickets.identified_by(lambda ticket: ticket["id"], owner=lambda ticket: ticket["owner"])
        deque(tickets.ask(**rules).stream(), maxlen=0)


def measure_recording(postgres_url: str | None, decision_count: int = 10_000) -> None:
    for name, rules in (("one rule", ONE_RULE), ("three rules", THREE_RULES)):
        decisions = generate_decisions(rules, decision_count)
        rows = [(decision.to_json(),) for decision in decisions]
        print(f"{name}, {median(len(row[0]) for row in rows):,.0f} bytes of JSON, decisions per second:")
        variants = {
            "recording": partial(_record_decisions, decisions=decisions),
            "unindexed inserts": partial(_insert_rows, rows=rows),
            "judging and recording": partial(_judge_tickets, rules=rules, decision_count=decision_count),
        }
        for label, function in variants.items():
            seconds = median(_measure_seconds_on_new_file(function) for _ in range(_ROUND_COUNT))
            print(f"  {label:24}{decision_count / seconds:8,.0f}")
        if postgres_url:
            seconds = measure_seconds(partial(_record_decisions, postgres_url, decisions))
            print(f"  {'recording in Postgres':24}{decision_count / seconds:8,.0f}")


def _record_decisions(location: str, decisions: Sequence[Recorded]) -> None:
    with Ledger(location) as ledger:
        for batch in batched(decisions, _COMMIT_SIZE, strict=False):
            ledger.record(batch)


def _insert_rows(location: str, rows: Sequence[tuple[str]]) -> None:
    """Insert serialised JSON into an unindexed table, with the ledger's journal and synchronous settings."""
    with closing(sqlite3.connect(location)) as connection:
        connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE records (json)")
        for batch in batched(rows, _COMMIT_SIZE, strict=False):
            with connection:
                connection.executemany("INSERT INTO records VALUES (?)", batch)


def _measure_seconds_on_new_file(function: Callable[[str], None]) -> float:
    with TemporaryDirectory() as directory:
        return measure_seconds(partial(function, f"{directory}/ledger.db"))


def check_durability(postgres_url: str | None) -> None:
    with TemporaryDirectory() as directory:
        report = kill_writers(postgres_url or f"{directory}/ledger.db", Path(directory), kill_count=200)
    print(report)
    sys.exit(bool(report.lost_count or not report.is_verified))


def measure_queries(ledger: Ledger) -> None:
    runs, rng = ledger.runs(), random.Random(0)
    subjects = [f"T-{rng.randrange(runs[0].decisions)}" for _ in range(100)]
    decision_ids = [next(ledger.log(subject=subject)).decision_id for subject in subjects]
    _print_latency("why", lambda decision_id: ledger.why(decision_id).explain(), decision_ids)
    _print_latency("why --subject", lambda subject: ledger.why(subject=subject).explain(), subjects)

    def read_page(filters: dict[str, str]) -> object:
        return list(islice(ledger.log(newest_first=True, **filters), 50))

    for filters in (
        {"run": runs[2].run},
        {"owner": "user99@example.com"},
        {"status": "failed"},
        {"rule": "no such rule"},
        {"run": runs[3].run, "rule": "hot", "status": "uncertain"},
        {"rule": "hot", "verdict": "bugs"},
        {"since": runs[-1].started},
        {"before": runs[-2].started},
    ):
        _print_latency(f"50 by {', '.join(filters)}", read_page, [filters] * 5)
    _print_latency("text with no match", lambda text: list(ledger.log(text=text)), ["no such words"])


def _print_latency[T](label: str, query: Callable[[T], object], arguments: Sequence[T]) -> None:
    latencies_ms = [measure_seconds(partial(query, argument)) * 1000 for argument in arguments]
    print(f"{label:28} median {median(latencies_ms):8,.1f} ms, max {max(latencies_ms):8,.1f} ms")


def measure_command(arguments: Sequence[str], path: Path) -> None:
    """Run an `adjudge` command in a subprocess, so that the peak memory excludes this process."""
    usage = measure_process([sys.executable, "-m", "adjudge", *arguments, "--ledger", path])
    print(f"{arguments[0]}: {usage.wall_seconds:.0f} s, peak memory {usage.peak_memory_mb:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=["recording", "kills", "queries", "verify", "what-if"])
    parser.add_argument("file", type=Path, nargs="?")
    parser.add_argument("--postgres", metavar="URL")
    parser.add_argument("--size", type=int, default=1_000_000)
    options = parser.parse_args()
    if options.benchmark == "recording":
        return measure_recording(options.postgres)
    if options.benchmark == "kills":
        return check_durability(options.postgres)
    if options.file is None:
        parser.error(f"{options.benchmark} requires a FILE")
    with Ledger(options.file) as ledger:
        if not options.file.exists():
            populate_ledger(ledger, options.size)
        if options.benchmark == "queries":
            return measure_queries(ledger)
    flags = ["--yes-above", "0.8", "--show", "0"] if options.benchmark == "what-if" else []
    return measure_command([options.benchmark, *flags], options.file)


if __name__ == "__main__":
    main()
