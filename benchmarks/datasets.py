"""Benchmark inputs: the public datasets under `--data`, the bundled TSV datasets, and generated messages."""

import argparse
import csv
import json
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

type Row = dict[str, Any]


def create_argument_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser that has the `--data` option."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, default=Path("data"), help="directory of JSON Lines datasets")
    return parser


def load_dataset(data_directory: Path, name: str) -> list[Row]:
    path = data_directory / f"{name}.jsonl"
    if not path.is_file():
        raise SystemExit(f"{path} does not exist. Set --data to the directory of labelled datasets.")
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def load_bundled_dataset(name: str) -> list[Row]:
    """Load a dataset that a language model generated and labelled for this project."""
    with Path(__file__).with_name(f"{name}.tsv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def sample_rows[T](rows: Sequence[T], row_count: int, seed: object = 0) -> list[T]:
    return random.Random(str(seed)).sample(rows, min(row_count, len(rows)))


def generate_messages(message_count: int, tickets_per_message: int = 1) -> Iterator[str]:
    """Yield `message_count` distinct, deterministic messages, each a concatenation of bundled tickets."""
    rng, tickets = random.Random(0), [row["text"] for row in load_bundled_dataset("tickets")]
    return (f"{' '.join(rng.choices(tickets, k=tickets_per_message))} Order {index}." for index in range(message_count))
