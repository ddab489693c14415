"""The CPU overhead of templates and capture relative to expressions, and with --data, their relative accuracy."""

import argparse
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Literal
from unittest.mock import patch

from rich.console import Console
from rich.table import Table

from adjudge import Judge, Policy, capture_decisions, choose_from, means, scale
from adjudge.templates.parser import parse_template
from adjudge.testing import ScriptedModel
from benchmarks.datasets import Row, load_bundled_dataset, load_dataset, sample_rows
from benchmarks.measurement import measure_seconds

_ROUND_COUNT, _CALL_COUNT = 40, 100
_TICKET = "The same invoice was charged twice."
_ARGMAX_POLICY = Policy.of(yes_above=0.5, no_below=0.5, choice_confidence=0, score_confidence=0)
_INTENTS = ("request_refund", "lost_or_stolen_card", "exchange_rate", "change_pin", "terminate_account")
_URGENCY_LEVELS = ("It can wait.", "It is needed this week.", "It is needed today.")
_SENTIMENT_LEVELS = ("Negative", "Neutral", "Positive")
_EMOTIONS = ("anger", "neutral", "joy")
_TOPICS = {"refund": "a refund", "login": "signing in", "late": "a late delivery"}

# The templates refer to these types.
Intent = Literal[_INTENTS]
Topic = Literal[tuple(_TOPICS.values())]


def is_duplicate_charge(ticket: str) -> bool:
    """kedi
    >> It is [duplicate: bool] that <ticket> describes a duplicate charge.
    = `duplicate`
    """


def is_spam(message: str) -> bool:
    """kedi
    >> <message> is [spam: bool].
    = `spam`
    """


def classify_intent_inline(message: str) -> str:
    """kedi
    >> <message> is about [intent: Intent].
    = `intent`
    """


def classify_intent_trailing(message: str) -> str:
    """kedi
    >> What does <message> ask about? [intent: Intent]
    = `intent`
    """


def rate_urgency(ticket: str) -> int:
    """kedi
    >> How urgent is <ticket>? [urgency: Annotated[int, Rubric(_URGENCY_LEVELS)]]
    = `urgency`
    """


def rate_sentiment(comment: str) -> int:
    """kedi
    >> What is the sentiment of <comment>? [sentiment: Annotated[int, Rubric(_SENTIMENT_LEVELS)]]
    = `sentiment`
    """


def extract_topics(ticket: str) -> list[str]:
    """kedi
    >> <ticket> is about [topics: list[Topic]].
    = `topics`
    """


def report_overhead() -> None:
    model = ScriptedModel({"duplicate": 0.95})
    judge, rule = Judge(model), means("The ticket describes a duplicate charge.").named("duplicate")
    with patch("adjudge.templates.parser.parse_template", wraps=parse_template) as parse_spy:
        query = judge.query(is_duplicate_charge)
        tickets = [f"{_TICKET} {index}" for index in range(_CALL_COUNT)]
        variants: dict[str, Callable[[], object]] = {
            "expression": lambda: [judge.given({"ticket": text}).when(rule).run() for text in tickets],
            "template": lambda: [query(text) for text in tickets],
            "batch": lambda: judge.each({"ticket": text} for text in tickets).where(rule).run(),
        }
        variants |= {f"{name}, captured": _wrap_in_capture(function) for name, function in variants.items()}
        # The variants are interleaved, so that varying machine load affects all of them equally.
        rounds = [
            {name: _measure_cpu_seconds(function, model) for name, function in variants.items()}
            for _ in range(_ROUND_COUNT)
        ]
    table = Table(
        "", "CPU µs per subject", "baseline", "ratio", title=f"Scripted model, medians of {_ROUND_COUNT} rounds"
    )
    for name in variants:
        baseline = "expression" if name == "template" else name.removesuffix(", captured")
        ratio = median(durations[name] / durations[baseline] for durations in rounds)
        microseconds = median(durations[name] for durations in rounds) / _CALL_COUNT * 1e6
        table.add_row(name, f"{microseconds:.0f}", *((baseline, f"{ratio:.2f}") if baseline != name else ()))
    Console().print(table, f"Parses in {2 * _ROUND_COUNT * _CALL_COUNT} template calls: {parse_spy.call_count}")


def _wrap_in_capture(function: Callable[[], object]) -> Callable[[], None]:
    def run_with_capture() -> None:
        with capture_decisions() as capture:
            function()
        assert len(capture.decisions) == _CALL_COUNT

    return run_with_capture


def _measure_cpu_seconds(function: Callable[[], object], model: ScriptedModel) -> float:
    model.requests.clear()
    return measure_seconds(function, time.process_time)


def report_accuracy(data_directory: Path, row_count: int) -> None:
    """Compare most probable answers. The subject of an expression is the unwrapped text, as in typical use."""
    judge = Judge("local", policy=_ARGMAX_POLICY)
    table = Table("task", "rows", "template", "expression", title="Accuracy on the embedded model")

    def add_comparison(title: str, rows: Sequence[Row], template: Callable, predictor: Callable) -> None:
        accuracies = (
            fmean(function(row["text"]) == row["label"] for row in rows)
            for function in (
                judge.query(template, on_uncertain="most_likely"),
                lambda text: predictor(judge.given(text)),
            )
        )
        table.add_row(title, str(len(rows)), *(f"{accuracy:.3f}" for accuracy in accuracies))

    def build_predictor(rule: object) -> Callable:
        return lambda expression: expression.ask(answer=rule).run()["answer"].value

    def build_level_predictor(question: str, levels: Sequence[str]) -> Callable:
        predictor = build_predictor(scale(question, levels))
        return lambda expression: int(predictor(expression).score + 0.5)

    banking_rows = load_dataset(data_directory, "banking77_test")
    charges = _relabel_rows(banking_rows, lambda row: row["label"] == "transaction_charged_twice")
    charges = _sample_balanced_rows(charges, row_count)
    messages = _sample_balanced_rows(load_dataset(data_directory, "sms_spam"), row_count)
    duplicate_rule, spam_rule = means("The ticket describes a duplicate charge."), means("The message is spam.")
    add_comparison("yes/no: duplicate charge", charges, is_duplicate_charge, build_predictor(duplicate_rule))
    add_comparison("yes/no: spam", messages, is_spam, build_predictor(spam_rule))
    intents = sample_rows([row for row in banking_rows if row["label"] in _INTENTS], row_count)
    predict_intent = build_predictor(choose_from(_INTENTS, by="What does the message ask about?"))
    add_comparison("choice of 5, inline field", intents, classify_intent_inline, predict_intent)
    add_comparison("choice of 5, trailing field", intents, classify_intent_trailing, predict_intent)
    tickets = load_bundled_dataset("tickets")
    urgencies = _relabel_rows(tickets, lambda row: int(row["urgency"]))
    add_comparison(
        "scale: urgency", urgencies, rate_urgency, build_level_predictor("How urgent is the ticket?", _URGENCY_LEVELS)
    )
    emotion_rows = [row for row in load_dataset(data_directory, "goemotions_test") if row["label"] in _EMOTIONS]
    comments = [
        {"text": row["text"], "label": index}
        for index, emotion in enumerate(_EMOTIONS)
        for row in sample_rows([row for row in emotion_rows if row["label"] == emotion], row_count // len(_EMOTIONS))
    ]
    predict_sentiment = build_level_predictor("What is the sentiment of the comment?", _SENTIMENT_LEVELS)
    add_comparison("scale: sentiment", comments, rate_sentiment, predict_sentiment)
    topics = _relabel_rows(tickets, lambda row: [_TOPICS[key] for key in _TOPICS if key in row["topics"]])
    predictors = {topic: build_predictor(means(f"The ticket is about {topic}.")) for topic in _TOPICS.values()}

    def predict_topics(expression: object) -> list[str]:
        return [topic for topic, predictor in predictors.items() if predictor(expression)]

    add_comparison("3 labels, exact match", topics, extract_topics, predict_topics)
    Console().print(table)


def _relabel_rows(rows: Iterable[Row], get_label: Callable[[Row], object]) -> list[Row]:
    return [{"text": row["text"], "label": get_label(row)} for row in rows]


def _sample_balanced_rows(rows: Sequence[Row], row_count: int) -> list[Row]:
    """Sample `row_count` rows, of which up to half are positive."""
    positives = sample_rows([row for row in rows if row["label"]], row_count // 2)
    return positives + sample_rows([row for row in rows if not row["label"]], row_count - len(positives))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="directory of JSON Lines datasets; enables the accuracy report")
    parser.add_argument("--rows", type=int, default=200, help="row count from each public dataset")
    options = parser.parse_args()
    report_overhead()
    if options.data:
        report_accuracy(options.data, options.rows)


if __name__ == "__main__":
    main()
