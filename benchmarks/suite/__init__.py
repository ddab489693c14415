"""The labelled tasks on which the embedded model is calibrated and its accuracy is measured."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from adjudge.core.questions import Question
from adjudge.core.serialization import State
from benchmarks.datasets import Row, sample_rows

POSITIVE_RATE = 0.4

type Label = bool | str | int | None
"""`None` means that no option or level is correct, so any decided answer is an error."""


@dataclass(frozen=True)
class Example:
    state: State
    question: Question
    label: Label


type Tasks = dict[str, list[Example]]
"""Examples by task name. The text before a comma is the source, whose tasks are held out together."""


def get_source(task_name: str) -> str:
    return task_name.partition(",")[0]


def load_suite_dataset(name: str) -> list[Row]:
    """Load a JSON Lines dataset that a language model wrote and labelled for this project."""
    with Path(__file__).with_name(f"{name}.jsonl").open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def sample_by_class(examples: Sequence[Example], max_count: int, seed: str) -> list[Example]:
    """Return up to `max_count` yes/no examples, of which about `POSITIVE_RATE` are true."""
    positives, negatives = ([example for example in examples if example.label is label] for label in (True, False))
    count = min(max_count, len(positives) / POSITIVE_RATE, len(negatives) / (1 - POSITIVE_RATE))
    return [
        *sample_rows(positives, round(count * POSITIVE_RATE), seed),
        *sample_rows(negatives, round(count * (1 - POSITIVE_RATE)), seed),
    ]
