"""Scale tasks of three or five levels."""

from collections.abc import Sequence
from pathlib import Path

from adjudge.core.questions import ScoreQuestion
from benchmarks.datasets import Row, load_bundled_dataset, load_dataset, sample_rows
from benchmarks.suite import Example, Tasks

_SENTIMENT_LEVELS = (
    {"anger", "annoyance", "disappointment", "disgust", "sadness", "disapproval"},
    {"neutral"},
    {"admiration", "joy", "love", "gratitude", "excitement", "optimism"},
)


def load_scale_tasks(data_directory: Path) -> Tasks:
    """Load scale tasks. Tickets state their deadlines, and most repair requests only imply theirs."""
    comments = load_dataset(data_directory, "goemotions_test")
    urgency_question, anger_question = "How urgent is this?", "How angry is the customer?"
    deadline_levels = ("It can wait.", "It is needed this week.", "It is needed today.")
    damage_levels = (
        "Nothing of importance is wrong.",
        "Something is inconvenient.",
        "There is danger or a major loss.",
    )
    urgency, anger = _load_levels("tickets", "urgency"), _load_levels("tickets", "anger")
    repair_urgency, repair_damage = _load_levels("repairs", "urgency"), _load_levels("repairs", "damage")
    stars = [(text, level - 1) for text, level in _load_levels("reviews", "stars")]
    polarity = [(text, (0, 0, 1, 2, 2)[level]) for text, level in stars]
    sentiment = _sample_by_level(comments, _SENTIMENT_LEVELS, 50)
    comment_anger = _sample_by_level(comments, ({"neutral", "approval"}, {"annoyance"}, {"anger"}), 25)
    unrelated_rows = [(row["text"], None) for row in sample_rows(load_dataset(data_directory, "clinc150_test"), 24)]
    return {
        "tickets, deadlines": _build_scale(urgency, urgency_question, *deadline_levels),
        "tickets, low to high": _build_scale(urgency, urgency_question, "Low", "Medium", "High"),
        "tickets, placeholder": _build_scale(urgency, "The urgency is ___.", "low", "medium", "high"),
        "tickets, fragments": _build_scale(urgency, urgency_question, "Whenever", "This week", "Today"),
        "tickets, anger": _build_scale(anger, anger_question, "Calm", "Annoyed", "Furious"),
        "tickets, anger 1 to 3": _build_scale(anger, anger_question, "1", "2", "3"),
        "repairs, deadlines": _build_scale(repair_urgency, urgency_question, *deadline_levels),
        "repairs, low to high": _build_scale(repair_urgency, urgency_question, "Low", "Medium", "High"),
        "repairs, priority 1 to 3": _build_scale(repair_urgency, "Rate the priority from 1 to 3.", "1", "2", "3"),
        "repairs, severity": _build_scale(repair_damage, "How serious is the problem?", "Minor", "Moderate", "Severe"),
        "repairs, damage": _build_scale(repair_damage, "How bad is it?", *damage_levels),
        "reviews, 1 to 5": _build_scale(stars, "How satisfied is the customer?", "1", "2", "3", "4", "5"),
        "reviews, five words": _build_scale(stars, "How was it?", "Terrible", "Poor", "Okay", "Good", "Excellent"),
        "reviews, placeholder": _build_scale(polarity, "The review is ___.", "negative", "mixed", "positive"),
        "reviews, quality": _build_scale(polarity, "Quality", "Low", "Medium", "High"),
        "goemotions, sentiment": _build_scale(sentiment, "What is the sentiment?", "Negative", "Neutral", "Positive"),
        "goemotions, anger": _build_scale(comment_anger, "How angry is the writer?", "Calm", "Annoyed", "Furious"),
        "unrelated, room": _build_scale(
            unrelated_rows, "How clean was the hotel room?", "Dirty", "Adequate", "Spotless"
        ),
        "unrelated, skill": _build_scale(
            unrelated_rows, "The candidate is ___.", "a beginner", "competent", "an expert"
        ),
    }


def _load_levels(name: str, column: str) -> list[tuple[str, int]]:
    return [(row["text"], int(row[column])) for row in load_bundled_dataset(name)]


def _sample_by_level(rows: Sequence[Row], levels: Sequence[set[str]], rows_per_level: int) -> list[tuple[str, int]]:
    return [
        (row["text"], level)
        for level, labels in enumerate(levels)
        for row in sample_rows([row for row in rows if row["label"] in labels], rows_per_level)
    ]


def _build_scale(rows: Sequence[tuple[str, int | None]], instructions: str, *levels: str) -> list[Example]:
    question = ScoreQuestion(instructions, levels)
    return [Example(text, question, label) for text, label in rows]
