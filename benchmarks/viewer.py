"""The HTTP latency of each page of the viewer on a large ledger, excluding the viewer's start-up.

    python -m benchmarks.viewer FILE

A missing FILE is first populated with --size decisions. The exit code is 1 if a page took 200 ms or more.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import httpx2

from adjudge import Ledger
from benchmarks.ledger import populate_ledger

_ROUND_COUNT = 9
_MAX_LATENCY_MS = 200


def build_page_paths(ledger: Ledger) -> dict[str, str]:
    runs = ledger.runs()
    run, decision = runs[len(runs) // 2], next(ledger.log(subject="T-777"))
    thresholds_path = f"runs/{run.run}/thresholds?yes_above=0.8&choice_confidence=0.7&rule="
    return {
        "runs": "",
        "a run": f"runs/{run.run}",
        "a decision": f"decisions/{decision.decision_id}",
        "thresholds, a sentence": f"{thresholds_path}refund",
        "thresholds, a choice": f"{thresholds_path}team",
        "thresholds, a compound": f"{thresholds_path}hot",
        "review, the latest run": "review",
        "review, a later page": f"review?run={run.run}&rule=team&part=7",
        "decisions": "decisions",
        "by run, rule and status": f"decisions?run={run.run}&rule=hot&status=uncertain",
        "by subject": "decisions?subject=T-777",
        "by owner": "decisions?owner=user99@example.com",
        "since a time": f"decisions?since={runs[-1].started[:19]}",
        "before a time": f"decisions?before={run.started[:19]}",
        "text, since a time": f"decisions?text=no+such+words&since={runs[-1].started[:19]}",
        "status with no match": "decisions?status=failed",
        "a verdict of another rule": "decisions?rule=hot&verdict=bugs",
        "frequent text": "decisions?text=parcel",
        "text with no match": "decisions?text=no+such+words",
        "non-ASCII text with no match": "decisions?text=größe",
        "verify, in progress": "verify?head=",
        "compare, in progress": "compare?first=previous&second=last",
    }


@contextmanager
def start_viewer(path: Path) -> Iterator[httpx2.Client]:
    command = [sys.executable, "-m", "adjudge", "view", "--ledger", str(path), "--no-open", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            with httpx2.Client(follow_redirects=True, trust_env=False, timeout=60) as client:
                client.base_url = client.get(json.loads(process.stdout.readline())["url"]).url
                yield client
        finally:
            process.terminate()


def report_latency(client: httpx2.Client, label: str, path: str) -> float:
    latencies_ms = []
    for _ in range(_ROUND_COUNT):
        start_time = time.perf_counter()
        page = client.get(path).raise_for_status().text
        latencies_ms.append((time.perf_counter() - start_time) * 1000)
    search_summary = re.search(r"Searched [^.]+", page)
    suffix = search_summary[0] if search_summary else ""
    print(f"{label:30} median {median(latencies_ms):4.0f} ms, max {max(latencies_ms):4.0f} ms  {suffix}")
    return max(latencies_ms)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--size", type=int, default=1_000_000)
    options = parser.parse_args()
    with Ledger(options.file) as ledger:
        if not options.file.exists():
            populate_ledger(ledger, options.size)
        paths = build_page_paths(ledger)
    with start_viewer(options.file) as client:
        max_latency_ms = max([report_latency(client, label, path) for label, path in paths.items()])
    sys.exit(max_latency_ms >= _MAX_LATENCY_MS)


if __name__ == "__main__":
    main()
