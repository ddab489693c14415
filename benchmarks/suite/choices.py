"""Choice tasks: few and many options, with and without a none option."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from frozendict import frozendict

from adjudge.core.questions import NONE_OPTION, ChoiceQuestion
from benchmarks.datasets import Row, load_bundled_dataset, load_dataset, sample_rows
from benchmarks.suite import Example, Tasks, load_suite_dataset

BANKING_QUESTION = "What does this bank customer need help with?"
CLINC_QUESTION = "What is the user asking the assistant for?"
EMOTION_QUESTION = "Which emotion does this comment express?"
TOPIC_QUESTION = "What is this text about?"

_TEAMS = {
    "billing": "Payments, invoices and refunds.",
    "technical": "Bugs, outages and feature requests.",
    "account": "Signing in, passwords and users.",
    "shipping": "Deliveries and parcels.",
}
_NO_TEAM = {NONE_OPTION: "No team fits."}
_BASIC_EMOTIONS = ("anger", "disgust", "fear", "joy", "sadness", "surprise", "neutral")
_HOTEL_FACILITIES = ("restaurant", "swimming_pool", "parking", "pets", "wifi", "gym", "spa", "room_service")


def load_choice_tasks(data_directory: Path) -> Tasks:
    """Load the choice tasks. banking77's test split is not among them."""
    banking, clinc, comments, topics, contracts, hotels = (
        load_dataset(data_directory, name)
        for name in (
            "banking77_train",
            "clinc150_test",
            "goemotions_test",
            "sib200",
            "legalbench_contracts",
            "nlupp_hotels",
        )
    )
    intents = [row for row in clinc if row["label"]]
    emotions = [row for row in comments if row["label"] != "neutral"]
    basic_emotions = [row for row in comments if row["label"] in _BASIC_EMOTIONS]
    english_topics = [row for row in topics if row["language"] == "eng_Latn"]
    clauses = [
        row | {"label": row["task"].removeprefix("cuad_")}
        for row in contracts
        if row["label"] and "cuad" in row["task"]
    ]
    facilities = [
        row | {"label": labels[0] if labels else None}
        for row in hotels
        if len(labels := [label for label in row["labels"] if label in _HOTEL_FACILITIES]) <= 1
    ]
    # Most messages name no facility, so nine in ten of those are omitted.
    facilities = [row for index, row in enumerate(facilities) if row["label"] or index % 10 == 0]
    code_names = dict(zip(_TEAMS, ("red", "blue", "green", "pink"), strict=True))
    return {
        "banking77, 77": build_full_choice(banking, BANKING_QUESTION, 100),
        "banking77, 4": _build_subset_choice(banking, BANKING_QUESTION, 4),
        "banking77, 4 or none": _build_subset_choice(banking, BANKING_QUESTION, 4, NONE_OPTION),
        "banking77, 40 or none": _build_subset_choice(banking, BANKING_QUESTION, 40, NONE_OPTION),
        "clinc150, 150 or none": build_full_choice(clinc, CLINC_QUESTION, 100),
        "clinc150, 25 or none": _build_subset_choice(intents, CLINC_QUESTION, 25, NONE_OPTION),
        "clinc150, 5 that may not apply": _build_subset_choice(intents, CLINC_QUESTION, 5, None),
        "goemotions, 27": build_full_choice(emotions, EMOTION_QUESTION, 80),
        "goemotions, 7": build_full_choice(basic_emotions, EMOTION_QUESTION, 60),
        "goemotions, 3": _build_subset_choice(emotions, EMOTION_QUESTION, 3),
        "sib200, 7": build_full_choice(english_topics, TOPIC_QUESTION, 99),
        "contracts, 4": _build_subset_choice(clauses, "What kind of clause is this?", 4),
        "contracts, 20 or none": _build_subset_choice(clauses, "What kind of clause is this?", 20, NONE_OPTION)[:24],
        "hotels, 8 or none": build_full_choice(facilities, "Which facility is the guest asking about?", 80),
        "tickets, described": _build_team_choice(_TEAMS),
        "tickets, named": _build_team_choice(dict.fromkeys(_TEAMS)),
        "tickets, described or none": _build_team_choice(_TEAMS | _NO_TEAM),
        "tickets, named or none": _build_team_choice(dict.fromkeys(_TEAMS) | _NO_TEAM),
        "tickets, code names": _build_team_choice(_TEAMS, code_names),
        "denials": [
            Example(row["text"], ChoiceQuestion(row["question"], frozendict.fromkeys(row["options"])), row["label"])
            for row in load_suite_dataset("denials")
        ],
        "long texts": [
            Example(row["text"], ChoiceQuestion(choice["question"], frozendict(choice["options"])), choice["label"])
            for row in load_suite_dataset("long_texts")
            if (choice := row["choice"])
        ],
    }


def load_language_choice_tasks(data_directory: Path) -> Tasks:
    """Load an English choice on texts in other languages. The source of a task is its language."""
    rows = load_dataset(data_directory, "sib200")
    question = ChoiceQuestion(TOPIC_QUESTION, frozendict.fromkeys(_get_labels(rows)))
    return {
        language: [
            Example(row["text"], question, row["label"])
            for row in sample_rows([row for row in rows if row["language"] == language], 20, language)
        ]
        for language in sorted({row["language"] for row in rows} - {"eng_Latn"})
    }


def build_full_choice(rows: Sequence[Row], instructions: str, row_count: int) -> list[Example]:
    """Sample `row_count` examples whose options are all the labels of `rows`."""
    question = ChoiceQuestion(instructions, frozendict.fromkeys(_get_labels(rows)))
    return [Example(row["text"], question, row["label"] or NONE_OPTION) for row in sample_rows(rows, row_count)]


def _build_subset_choice(
    rows: Sequence[Row], instructions: str, option_count: int, omitted_label: str | None = ""
) -> list[Example]:
    """Sample examples with `option_count` options each.

    If `omitted_label` is given, every fourth example lacks its correct option and has that label instead.
    """
    labels, examples = _get_labels(rows), []
    for index, row in enumerate(sample_rows(rows, 48, option_count)):
        is_omitted = omitted_label != "" and index % 4 == 0
        distractors = sample_rows([label for label in labels if label != row["label"]], option_count, index)
        options = distractors if is_omitted else [*distractors[1:], row["label"]]
        criteria = frozendict.fromkeys(sorted([*options, *filter(None, [omitted_label])]))
        label = omitted_label if is_omitted else row["label"]
        examples.append(Example(row["text"], ChoiceQuestion(instructions, criteria), label))
    return examples


def _build_team_choice(teams: Mapping[str, str | None], names: Mapping[str, str] = frozendict()) -> list[Example]:
    """Route the bundled tickets. `names` replaces the names of the teams."""
    criteria = frozendict({names.get(team, team): description for team, description in teams.items()})
    question = ChoiceQuestion("Which team should handle this?", criteria)
    return [
        Example(row["text"], question, names.get(row["team"], row["team"]) if row["team"] in teams else None)
        for row in load_bundled_dataset("tickets")
    ]


def _get_labels(rows: Sequence[Row]) -> list[str]:
    return sorted({row["label"] or NONE_OPTION for row in rows})
