"""Throughput and start-up time of the embedded model, relative to the transformers zero-shot pipeline.

adjudge runs with default settings and full evidence. The pipeline runs in the `--peer-python` interpreter.
"""

import json
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from adjudge import Judge, choose_from, means
from adjudge.models.local.artifacts import BASE_REPOSITORY, LARGE_REPOSITORY, HubRepository
from benchmarks.datasets import load_dataset, sample_rows
from benchmarks.measurement import Measurement, measure_process, measure_seconds
from benchmarks.suite import load_suite_dataset

_SPAM_SENTENCE = "This message is spam."
_TEN_SENTENCES = [
    f"This message is about {topic}."
    for topic in ("money", "food", "travel", "work", "family", "sport", "music", "health", "school", "shopping")
]
_ADJUDGE_SCRIPT = "import adjudge; adjudge.given('I want my money back.').when('This asks for a refund.').run()"
_PIPELINE_SCRIPT = (
    f"from transformers import pipeline; pipeline('zero-shot-classification', {LARGE_REPOSITORY.name!r}, "
    f"revision={LARGE_REPOSITORY.revision!r}, dtype='float32')('I want my money back.', ['a refund'])"
)


class InferenceResult(NamedTuple):
    """P(yes) for each text, and the inference time excluding model loading."""

    probabilities: list[float]
    seconds: float

    @property
    def rate(self) -> float:
        return len(self.probabilities) / self.seconds

    def compute_accuracy_percent(self, labels: Sequence[bool]) -> float:
        pairs = zip(self.probabilities, labels, strict=True)
        return 100 * fmean((probability > 0.5) == label for probability, label in pairs)


def measure_messages(options: Namespace) -> Iterator[Measurement]:
    label_by_text = _sample_distinct_texts(options.data, "sms_spam", 200)
    texts, labels = list(label_by_text), list(label_by_text.values())
    for name, repository, min_ratio in (("local-fast", BASE_REPOSITORY, 15), ("local", LARGE_REPOSITORY, 12)):
        peer_name = f"the pipeline on {Path(repository.name).name}"
        peer_result = _run_pipeline(options.peer_python, repository, texts, [_SPAM_SENTENCE], [8, 16])
        with Judge(name) as judge:
            result = _run_judge(judge, texts, [_SPAM_SENTENCE])
            start_time = time.perf_counter()
            judgments = [judge.given(text).when(_SPAM_SENTENCE).run().evidence.judgments[0] for text in texts]
            sequential_rate = len(texts) / (time.perf_counter() - start_time)
        accuracy, peer_accuracy = (item.compute_accuracy_percent(labels) for item in (result, peer_result))
        pairs = zip(judgments, result.probabilities, strict=True)
        max_delta = max(abs(judgment.probability - probability) for judgment, probability in pairs)
        yield Measurement(
            f"{name}, 200 short messages", result.rate, "rows/s", peer_name, peer_result.rate, min_ratio=min_ratio
        )
        yield Measurement(f"{name}, accuracy", accuracy, "%", peer_name, peer_accuracy)
        yield Measurement(f"{name}, sequential", sequential_rate, "rows/s", "a batch", result.rate)
        yield Measurement(f"{name}, max difference from a batch", max_delta, "", "the tolerance", 0.005, max_ratio=1)
    yield _compare_with_large_pipeline(options, "local, ten rules", texts[:16], _TEN_SENTENCES, 16, min_ratio=25)


def measure_passages(options: Namespace) -> Iterator[Measurement]:
    parts = [row["text"] for row in load_suite_dataset("long_texts")]
    texts = ["\n\n".join(sample_rows(parts, 1 + index % 4, index))[:5000] for index in range(12)]
    sentences = ["The customer asks for a refund."]
    yield _compare_with_large_pipeline(options, "local, 1,000 to 5,000 characters", texts, sentences, 2, min_ratio=12)
    choice = choose_from(["a bug", "a purchase", "a meeting"], by="What is this text about?")
    with Judge("local") as choice_judge, Judge("local") as condition_judge:
        choice_judge.warm()
        seconds = measure_seconds(choice_judge.each(texts).choose(choice).run)
        condition_seconds = _run_judge(condition_judge, texts, sentences).seconds
    yield Measurement(
        "local, a choice of three on those", seconds, "s", "a condition", condition_seconds, max_ratio=1.5
    )


def _compare_with_large_pipeline(
    options: Namespace, name: str, texts: Sequence[str], sentences: Sequence[str], batch_size: int, *, min_ratio: float
) -> Measurement:
    peer_result = _run_pipeline(options.peer_python, LARGE_REPOSITORY, texts, sentences, [batch_size])
    with Judge("local") as judge:
        rate = _run_judge(judge, texts, sentences).rate
    return Measurement(name, rate, "rows/s", "the pipeline on the large model", peer_result.rate, min_ratio=min_ratio)


def measure_large_choice(options: Namespace) -> Iterator[Measurement]:
    judge, label_by_text = Judge("local"), _sample_distinct_texts(options.data, "banking77_test", 3080)
    texts, labels = list(label_by_text)[:100], sorted(set(label_by_text.values()))
    choice = choose_from(labels, by="What does this bank customer need help with?")
    conditions = {label: means(f"This message is about {label.replace('_', ' ')}.") for label in labels}
    judge.given("Warming up.").choose(choice).run()
    rate = len(texts) / measure_seconds(judge.each(texts).choose(choice).run)
    baseline_rate = 20 / measure_seconds(judge.each(texts[:20]).ask(**conditions).run)
    yield Measurement("a choice of 77 options", rate, "rows/s", "NLI on every option", baseline_rate, min_ratio=10)


def measure_startup(options: Namespace) -> Iterator[Measurement]:
    """Measure the start-up time of new processes, with the model already on disk."""
    interpreter_seconds = _measure_script_seconds(sys.executable, "pass", 10)

    def measure_script_milliseconds(script: str, run_count: int) -> float:
        return (_measure_script_seconds(sys.executable, script, run_count) - interpreter_seconds) * 1000

    import_ms, sdk_ms = (
        measure_script_milliseconds("import adjudge", 10),
        measure_script_milliseconds("import typesafe_sdk", 10),
    )
    yield Measurement("import adjudge", import_ms, "ms", "import typesafe_sdk", sdk_ms, max_ratio=0.5)
    help_ms = measure_script_milliseconds("from adjudge.cli import main; main(['--help'])", 5)
    yield Measurement("adjudge --help", help_ms, "ms", "import typesafe_sdk", sdk_ms)
    seconds = _measure_script_seconds(sys.executable, _ADJUDGE_SCRIPT, 3)
    pipeline_seconds = _measure_script_seconds(options.peer_python, _PIPELINE_SCRIPT, 3)
    yield Measurement("first answer", seconds, "s", "the pipeline", pipeline_seconds, max_ratio=1 / 4)


def _measure_script_seconds(python: str | Path, script: str, run_count: int) -> float:
    return min(measure_process([python, "-I", "-c", script]).wall_seconds for _ in range(run_count))


def _sample_distinct_texts(data_directory: Path, name: str, text_count: int) -> dict[str, Any]:
    """Return labels by text, in random order. Duplicates are removed, because adjudge would deduplicate them."""
    label_by_text = {row["text"]: row["label"] for row in load_dataset(data_directory, name)}
    return dict(sample_rows(list(label_by_text.items()), text_count))


def _run_judge(judge: Judge, texts: Sequence[str], sentences: Sequence[str]) -> InferenceResult:
    rules = {f"rule_{index}": means(sentence) for index, sentence in enumerate(sentences)}
    judge.warm()
    start_time = time.perf_counter()
    outcomes = list(judge.each(texts).ask(**rules).stream())
    seconds = time.perf_counter() - start_time
    return InferenceResult([outcome.judgments.evidence.judgments[0].probability for outcome in outcomes], seconds)


def _run_pipeline(
    python: Path, repository: HubRepository, texts: Sequence[str], sentences: Sequence[str], batch_sizes: Sequence[int]
) -> InferenceResult:
    """Run the pipeline once per batch size, in fp32 on texts sorted by length, and return the fastest result."""
    job = {
        "model": repository.name,
        "revision": repository.revision,
        "texts": texts,
        "sentences": sentences,
        "batch_sizes": batch_sizes,
    }
    # -I excludes this directory from `sys.path`, where `datasets.py` would shadow a dependency of transformers.
    command = [python, "-I", Path(__file__).with_name("transformers_peer.py")]
    process = subprocess.run(command, input=json.dumps(job), capture_output=True, text=True, check=False)
    if process.returncode:
        raise SystemExit(
            f"The {repository.name} pipeline exited with code {process.returncode}:\n{process.stderr[-2000:]}"
        )
    return max((InferenceResult(**result) for result in json.loads(process.stdout)), key=lambda result: result.rate)
