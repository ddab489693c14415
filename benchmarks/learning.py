"""The accuracy and throughput of learned models relative to the base model, on large choices and on conditions."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from adjudge import Fixture, Judge, LearningReport, NoulAnswer, Rule, choose_from, means
from adjudge.core.questions import NONE_OPTION
from adjudge.rules.evaluation import EvaluationNode, get_top_prediction
from benchmarks.datasets import Row, create_argument_parser, load_dataset, sample_rows
from benchmarks.suite.choices import BANKING_QUESTION, CLINC_QUESTION, EMOTION_QUESTION
from benchmarks.suite.conditions import load_one_vs_rest_tasks

_CONDITION_TASK_COUNT, _CONDITION_ROW_COUNT = 10, 160
_CONDITION_LABEL_COUNT = 100
# A model that runs entailment is slow on many options, so it is evaluated on a sample.
_ENTAILMENT_SAMPLE_SIZE = 300


class ModelMetrics(NamedTuple):
    accuracy: float
    coverage: float
    decided_accuracy: float
    rows_per_second: float

    def __str__(self) -> str:
        return "accuracy {:.3f}, coverage {:.3f}, decided accuracy {:.3f}, {:.0f} rows/s".format(*self)


def build_choice_rule(rows: Sequence[Row], question: str) -> Rule[Any]:
    options = sorted({row["label"] for row in rows if row["label"]})
    has_none_label = any(row["label"] is None for row in rows)
    return choose_from(options, by=question, or_none="None of these." if has_none_label else None)


def sample_per_class(rows: Sequence[Row], rows_per_class: int, seed: int) -> list[Row]:
    labels = sorted({row["label"] for row in rows}, key=str)
    classes = ([row for row in rows if row["label"] == label] for label in labels)
    return [row for class_rows in classes for row in sample_rows(class_rows, rows_per_class, seed)]


@contextmanager
def train_model(rule: Rule[Any], rows: Sequence[Row]) -> Iterator[LearningReport]:
    with TemporaryDirectory() as directory, Judge("local") as judge:
        yield judge.learn(rule, [Fixture(row["text"], row["label"]) for row in rows], out=directory)


def is_correct(evaluation: EvaluationNode, row: Row) -> bool:
    assert evaluation.answer is not None
    if isinstance(evaluation.answer, NoulAnswer):
        return (evaluation.answer.probability >= 0.5) is row["label"]
    return get_top_prediction(evaluation.answer) == (row["label"] or NONE_OPTION)


def report_banking77(data_directory: Path, seed_count: int) -> None:
    train_rows, test_rows = (load_dataset(data_directory, name) for name in ("banking77_train", "banking77_test"))
    _report_choice("banking77", BANKING_QUESTION, train_rows, test_rows, seed_count)


def report_clinc150(data_directory: Path, seed_count: int) -> None:
    train_rows, test_rows = _split_rows(load_dataset(data_directory, "clinc150_test"))
    _report_choice("clinc150", CLINC_QUESTION, train_rows, test_rows, seed_count)


def report_goemotions(data_directory: Path, seed_count: int) -> None:
    train_rows, test_rows = _split_rows(load_dataset(data_directory, "goemotions_test"))
    _report_choice("goemotions", EMOTION_QUESTION, train_rows, test_rows, seed_count)


def report_conditions(data_directory: Path, seed_count: int) -> None:
    tasks, base_metrics, learned_metrics = load_one_vs_rest_tasks(data_directory, _CONDITION_ROW_COUNT), [], []
    complete_tasks = [name for name, examples in tasks.items() if len(examples) == _CONDITION_ROW_COUNT]
    for name in sample_rows(complete_tasks, _CONDITION_TASK_COUNT):
        rule = means(tasks[name][0].question.instructions)
        rows = [{"text": example.state, "label": example.label} for example in tasks[name]]
        for shuffled_rows in (sample_rows(rows, len(rows), seed) for seed in range(seed_count)):
            train_rows, test_rows = shuffled_rows[:_CONDITION_LABEL_COUNT], shuffled_rows[_CONDITION_LABEL_COUNT:]
            with train_model(rule, train_rows) as report:
                base_metrics.append(_evaluate_model("local", rule, test_rows))
                learned_metrics.append(_evaluate_model(report.model, rule, test_rows))
            print(f"{name}, on {len(test_rows)} rows: {base_metrics[-1]} -> {learned_metrics[-1]}", flush=True)
    for label, metrics in (("base model", base_metrics), ("learned", learned_metrics)):
        print(f"mean of the tasks, {label}: {ModelMetrics(*map(mean, zip(*metrics, strict=True)))}")


def _report_choice(name: str, question: str, train_rows: list[Row], test_rows: list[Row], seed_count: int) -> None:
    rule, test_sample = build_choice_rule(train_rows, question), sample_rows(test_rows, _ENTAILMENT_SAMPLE_SIZE)
    print(f"{name}, base model: {_evaluate_model('local', rule, test_sample)}", flush=True)
    for dataset in (train_rows, *(sample_per_class(train_rows, 10, seed) for seed in range(seed_count))):
        start_time = time.perf_counter()
        with train_model(rule, dataset) as report:
            seconds = time.perf_counter() - start_time
            rows = test_sample if report.uses_entailment else test_rows
            print(
                f"{name}, {len(dataset):,} labels, learned in {seconds:.0f} s (cross-validated "
                f"{report.accuracy:.3f}), on {len(rows):,} rows: {_evaluate_model(report.model, rule, rows)}",
                flush=True,
            )


def _evaluate_model(model: str, rule: Rule[Any], rows: Sequence[Row]) -> ModelMetrics:
    with Judge(model) as judge:
        judge.warm()
        start_time = time.perf_counter()
        outcomes = list(judge.each([row["text"] for row in rows]).ask(rule=rule).stream())
        seconds = time.perf_counter() - start_time
    evaluations = [outcome.judgments.evaluations["rule"] for outcome in outcomes]
    correct_flags = list(map(is_correct, evaluations, rows, strict=True))
    decided_flags = [flag for flag, evaluation in zip(correct_flags, evaluations, strict=True) if evaluation.is_decided]
    return ModelMetrics(
        mean(correct_flags), len(decided_flags) / len(rows), mean(decided_flags or [0]), len(rows) / seconds
    )


def _split_rows(rows: Sequence[Row]) -> tuple[list[Row], list[Row]]:
    shuffled_rows = sample_rows(rows, len(rows))
    return shuffled_rows[::2], shuffled_rows[1::2]


def main() -> None:
    report_functions = {
        "banking77": report_banking77,
        "clinc150": report_clinc150,
        "goemotions": report_goemotions,
        "yes_or_no": report_conditions,
    }
    parser = create_argument_parser(__doc__)
    parser.add_argument("--only", choices=report_functions, action="append", help="print only this report; repeatable")
    parser.add_argument("--seeds", type=int, default=3, help="number of random training samples")
    options = parser.parse_args()
    for name in options.only or report_functions:
        report_functions[name](options.data, options.seeds)


if __name__ == "__main__":
    main()
