"""The overhead of the library's interfaces: expressions, `grade`, `certify` and `decide`."""

import asyncio
import random
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from tempfile import TemporaryDirectory

import pandas
import polars
import pyarrow
from typesafe_sdk import TypeSafeClient

from adjudge import Fixture, Judge, all_of, choose_from, means, scale
from benchmarks.datasets import generate_messages
from benchmarks.hosted import start_fake_server
from benchmarks.instant_model import InstantModel, compute_hash_probability
from benchmarks.measurement import Measurement, measure_cpu_microseconds, measure_seconds

_REFUND = means("The customer asks for a refund.")
_TWENTY_RULES = {
    **{f"rule{index}": means(f"The ticket is about topic {index}.") for index in range(17)},
    "all": all_of(*(f"The ticket mentions thing {index}." for index in range(3))),
    "urgency": scale("How urgent?", ["It can wait.", "This week.", "Today."]),
    "team": choose_from(["billing", "bugs", "sales"], by="Which team?"),
}
_LARGE_CHOICE = choose_from([f"option {index}" for index in range(150)], by="Which?")
_FRAME_CONSTRUCTORS = {"pandas": pandas.DataFrame, "Polars": polars.DataFrame, "PyArrow": pyarrow.table}
_ROUND_COUNT = 3


def measure_overhead(options: Namespace) -> Iterator[Measurement]:
    """Compare the CPU time per decision, including its evidence, with that of one call of the official SDK."""
    judge, row_count = Judge(InstantModel()), 5000
    cases = {
        "one rule": (1, {"refund": _REFUND}),
        "one rule, long tickets": (100, {"refund": _REFUND}),
        "20 rules": (1, _TWENTY_RULES),
        "150 options": (1, {"which": _LARGE_CHOICE}),
    }
    for name, (tickets_per_message, rules) in cases.items():
        texts = list(generate_messages(row_count, tickets_per_message))
        sdk_time_us = _measure_sdk_call(texts[0], rules)
        cpu_time_us = measure_cpu_microseconds(partial(_consume_stream, judge.each(texts).ask(**rules)), row_count)
        yield Measurement(f"each().stream(), {name}", cpu_time_us, "µs", "an SDK call", sdk_time_us, max_ratio=0.5)
        if name == "one rule":
            for label, function in _build_interface_variants(judge, texts).items():
                yield Measurement(
                    label, measure_cpu_microseconds(function, row_count), "µs", "an SDK call", sdk_time_us
                )


def measure_grading(options: Namespace) -> Iterator[Measurement]:
    """Compare `grade` and `certify` with only judging the same rows."""
    judge, rng = Judge(InstantModel()), random.Random(0)
    functions = {
        "grade": lambda fixtures: judge.grade(_REFUND, fixtures).as_json(),
        "certify": lambda fixtures: judge.certify(_REFUND, fixtures, max_error=0.1),
    }
    for row_count in (300, 10_000):
        texts = list(generate_messages(row_count))
        fixtures = [Fixture(text, rng.random() < compute_hash_probability(text)) for text in texts]
        baseline_us = measure_cpu_microseconds(judge.each(texts).where(_REFUND).run, row_count)
        for name, function in functions.items():
            cpu_time_us = measure_cpu_microseconds(partial(function, fixtures), row_count)
            yield Measurement(f"{name}, {row_count:,} labels, per label", cpu_time_us, "µs", "judging", baseline_us)


def measure_dataframes(options: Namespace) -> Iterator[Measurement]:
    """Compare `decide` on each dataframe library with streaming the same texts."""
    yield from _measure_decide("embedded model", Judge("local"), 256, min_ratio=0.9)
    yield from _measure_decide("zero-latency model", Judge(InstantModel()), 20_000)


def _measure_decide(name: str, judge: Judge, row_count: int, min_ratio: float | None = None) -> Iterator[Measurement]:
    texts = list(generate_messages(row_count))
    variants = {"stream": lambda: _consume_stream(judge.each(texts).ask(refund=_REFUND))}
    for library, create_frame in _FRAME_CONSTRUCTORS.items():
        frame = create_frame({"id": list(range(row_count)), "body": texts})
        variants[library] = partial(judge.decide, frame, {"refund": _REFUND}, columns="body", progress=False)
    judge.warm()
    # The variants are interleaved, so that varying machine load affects all of them equally.
    rounds = [{key: measure_seconds(function) for key, function in variants.items()} for _ in range(_ROUND_COUNT)]
    rates = {key: row_count / min(durations[key] for durations in rounds) for key in variants}
    for library in _FRAME_CONSTRUCTORS:
        label = f"decide, {library}, {name}"
        yield Measurement(label, rates[library], "rows/s", "each().stream()", rates["stream"], min_ratio)


def _measure_sdk_call(text: str, rules: dict) -> float:
    request = Judge(InstantModel()).given(text).ask(**rules).plan().requests[0]
    questions = {key: question.to_wire() for key, question in request.questions.items()}
    with start_fake_server() as (url, _), TypeSafeClient(api_key="key", base_url=url, compression=False) as client:
        return measure_cpu_microseconds(lambda: [client.system_one(text, questions) for _ in range(200)], 200)


def _build_interface_variants(judge: Judge, texts: list[str]) -> dict[str, Callable[[], object]]:
    async def consume_async_stream() -> None:
        async for _ in judge.each(texts).where(_REFUND).stream():
            pass

    async def await_subjects() -> None:
        for text in texts:
            await judge.given(text).when(_REFUND)

    def stream_with_storage() -> None:
        with (
            TemporaryDirectory() as directory,
            Judge(InstantModel(), cache=f"{directory}/cache.db", ledger=f"{directory}/ledger.db") as recording_judge,
        ):
            _consume_stream(recording_judge.each(texts).where(_REFUND))

    return {
        "each().run()": lambda: judge.each(texts).where(_REFUND).run(),
        "async for over each().stream()": lambda: asyncio.run(consume_async_stream()),
        "each().stream() with a cache and a ledger": stream_with_storage,
        "given().run(), sequential": lambda: [judge.given(text).when(_REFUND).run() for text in texts],
        "await given(), sequential": lambda: asyncio.run(await_subjects()),
    }


def _consume_stream(expression) -> None:
    deque(expression.stream(), maxlen=0)
