"""`adjudge run` and `adjudge serve` as subprocesses, with the cache and the ledger enabled."""

import asyncio
import csv
import json
import subprocess
import sys
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import pyarrow
import pyarrow.parquet
import xlsxwriter

from adjudge import Judge
from benchmarks.datasets import generate_messages, load_dataset
from benchmarks.measurement import Measurement, ProcessUsage, measure_process, measure_seconds
from harness.serve_process import REFUND, ROUTE, build_request_body, start_server_process

_INSTANT_MODEL_COMMAND = [sys.executable, "-I", Path(__file__).with_name("instant_model.py")]
_EMBEDDED_MODEL_COMMAND = [sys.executable, "-m", "adjudge"]
_RUN_FLAGS = ["--column", "text", "--id", "id", "--when", "This message is spam."]


def measure_formats(options: Namespace) -> Iterator[Measurement]:
    """Compare the throughput of each file format with that of CSV."""
    suffixes = (".csv", ".tsv", ".jsonl", ".json", ".parquet", ".xlsx")
    for row_count in (100, 20_000):
        rates = {suffix: row_count / _measure_instant_run(suffix, row_count).wall_seconds for suffix in suffixes}
        for suffix, rate in rates.items():
            yield Measurement(f"run, {row_count:,} rows of {suffix}", rate, "rows/s", "CSV", rates[".csv"])


def measure_scaling(options: Namespace) -> Iterator[Measurement]:
    """Compare the time and peak memory for `--size` rows with those for 10% of `--size`."""
    for suffix in (".csv", ".jsonl", ".parquet"):
        baseline_seconds, baseline_mb = _measure_instant_run(suffix, options.size // 10)
        seconds, memory_mb = _measure_instant_run(suffix, options.size)
        label, baseline_label = f"run, {options.size:,} rows of {suffix}", "10% of the rows"
        yield Measurement(f"{label}: time", seconds, "s", baseline_label, baseline_seconds, max_ratio=12)
        yield Measurement(f"{label}: peak memory", memory_mb, "MB", baseline_label, baseline_mb, max_ratio=1.25)


def measure_cached_run(options: Namespace) -> Iterator[Measurement]:
    """Compare a repeated command with its first run on the embedded model, including start-up."""
    dataset_names = ("sms_spam", "banking77_train", "goemotions_test", "clinc150_test", "banking77_test")
    texts = list(dict.fromkeys(row["text"] for name in dataset_names for row in load_dataset(options.data, name)))
    del texts[options.cached :]
    usages = _measure_runs(_EMBEDDED_MODEL_COMMAND, ".csv", texts, run_count=4)
    first_rate, *cached_rates = (len(texts) / usage.wall_seconds for usage in usages)
    label = f"run, {len(texts):,} cached rows"
    yield Measurement(label, max(cached_rates), "rows/s", "the first run", first_rate, min_ratio=50)


def _measure_instant_run(suffix: str, row_count: int) -> ProcessUsage:
    return _measure_runs(_INSTANT_MODEL_COMMAND, suffix, generate_messages(row_count), run_count=1)[0]


def _measure_runs(command_prefix: list, suffix: str, texts: Iterable[str], run_count: int) -> list[ProcessUsage]:
    with TemporaryDirectory() as directory:
        _write_table(Path(directory, f"in{suffix}"), texts)
        command = [*command_prefix, "run", f"in{suffix}", *_RUN_FLAGS, "--out", f"out{suffix}"]
        return [measure_process(command, Path(directory)) for _ in range(run_count)]


def _write_table(path: Path, texts: Iterable[str]) -> None:
    """Write the columns `id` and `text` in the format of `path`'s extension."""
    rows = ({"id": f"{index:07}", "text": text} for index, text in enumerate(texts))
    match path.suffix:
        case ".parquet":
            schema = pyarrow.schema({"id": pyarrow.string(), "text": pyarrow.string()})
            with pyarrow.parquet.ParquetWriter(path, schema) as writer:
                for row_group in batched(rows, 50_000, strict=False):
                    writer.write_table(pyarrow.Table.from_pylist(row_group, schema))
        case ".xlsx":
            with xlsxwriter.Workbook(path, {"constant_memory": True}) as workbook:
                sheet = workbook.add_worksheet()
                for index, row in enumerate([{"id": "id", "text": "text"}, *rows]):
                    sheet.write_row(index, 0, list(row.values()))
        case ".json":
            path.write_text(json.dumps(list(rows)), encoding="utf-8")
        case ".jsonl":
            with path.open("w", encoding="utf-8", newline="") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows)
        case _:
            with path.open("w", encoding="utf-8", newline="") as file:
                writer = csv.DictWriter(file, ["id", "text"], delimiter="," if path.suffix == ".csv" else "\t")
                writer.writeheader()
                writer.writerows(rows)


def measure_server(options: Namespace) -> Iterator[Measurement]:
    """Compare `adjudge serve`, under concurrent clients that send one text per request, with a library batch."""
    with Judge("local") as judge:
        judge.warm()
        batch_rate = 2000 / measure_seconds(judge.each(list(generate_messages(2000))).where(REFUND["instructions"]).run)
    texts, batch_label = generate_messages(10**9), "a batch in the library"
    with (
        TemporaryDirectory() as directory,
        start_server_process("--model local --ledger ledger.db", directory) as (process, url),
    ):
        _run_load_test(url, texts, client_count=64, duration_seconds=10)
        initial_mb = _get_resident_mb(process)
        status_counts, rate = _run_load_test(url, texts, client_count=64, duration_seconds=60)
        yield Measurement("64 clients for 60 s", rate, "rows/s", batch_label, batch_rate, min_ratio=0.8)
        yield Measurement("  HTTP 200", status_counts[200], "", "all requests", status_counts.total(), min_ratio=1)
        yield Measurement(
            "  final memory", _get_resident_mb(process), "MB", "initial memory", initial_mb, max_ratio=1.1
        )
        status_counts, rate = _run_load_test(url, texts, client_count=600, duration_seconds=10)
        yield Measurement("600 clients", rate, "rows/s", batch_label, batch_rate)
        handled_count = status_counts[200] + status_counts[429]
        yield Measurement("  HTTP 200 or 429", handled_count, "", "all requests", status_counts.total(), min_ratio=1)
        _, rate = _run_load_test(url, texts, client_count=1, duration_seconds=5)
        yield Measurement("one client", rate, "rows/s", batch_label, batch_rate)


def _run_load_test(
    url: str, texts: Iterator[str], *, client_count: int, duration_seconds: float
) -> tuple[Counter[int], float]:
    """Return the count of each HTTP status, and the answers per second."""
    status_counts: Counter[int] = Counter()

    async def run_clients() -> None:
        deadline = time.monotonic() + duration_seconds
        await asyncio.gather(
            *(_run_client(urlsplit(url).port, texts, deadline, status_counts) for _ in range(client_count))
        )

    seconds = measure_seconds(lambda: asyncio.run(run_clients()))
    return status_counts, status_counts[200] / seconds


async def _run_client(port: int, texts: Iterator[str], deadline: float, status_counts: Counter[int]) -> None:
    # An HTTP library would compete with the server for CPU time, so this client uses a raw socket.
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    while time.monotonic() < deadline:
        body = json.dumps(build_request_body(next(texts))).encode()
        writer.write(f"POST {ROUTE} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
        headers = (await reader.readuntil(b"\r\n\r\n")).lower()
        await reader.readexactly(int(headers.partition(b"content-length:")[2].split()[0]))
        status_counts[status := int(headers.split()[1])] += 1
        if status == 429:
            await asyncio.sleep(1)
    writer.close()


def _get_resident_mb(process: subprocess.Popen) -> float:
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(process.pid)])) / 1024
