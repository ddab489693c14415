"""Yes/no tasks. Each has about 40% true cases."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from adjudge.core.questions import NoulQuestion
from adjudge.core.serialization import freeze_json
from benchmarks.datasets import Row, load_bundled_dataset, load_dataset
from benchmarks.suite import Example, Tasks, load_suite_dataset, sample_by_class

# For each dataset, the labels that make each rule true. Rules are statements and questions, as users write both.
_POSITIVE_LABELS_BY_RULE: dict[str, dict[str, str]] = {
    "goemotions_test": {
        "This comment expresses gratitude.": "gratitude",
        "Is the writer angry or annoyed?": "anger annoyance",
        "The writer finds something funny.": "amusement",
        "Does this comment express fear?": "fear nervousness",
        "The writer is sad.": "sadness grief",
        "The writer apologises or expresses regret.": "remorse",
        "Is the writer confused?": "confusion",
        "The writer is hopeful.": "optimism",
        "The writer disagrees or disapproves.": "disapproval",
        "Is the writer surprised?": "surprise",
    },
    "clinc150_test": {
        "The user asks about the weather.": "weather",
        "Does the user want a translation?": "translate",
        "This message is about car maintenance.": "oil_change_how oil_change_when tire_change tire_pressure "
        "schedule_maintenance last_maintenance jump_start",
        "Does the user ask about time off work?": "pto_request pto_balance pto_used pto_request_status",
        "The user asks about the assistant itself.": "are_you_a_bot how_old_are_you where_are_you_from who_made_you "
        "what_is_your_name who_do_you_work_for what_are_your_hobbies do_you_have_pets what_can_i_ask_you",
        "The user wants to make a booking.": "book_flight book_hotel restaurant_reservation car_rental uber",
        "Is the user reporting a problem with a card?": "card_declined damaged_card report_lost_card",
        "The user wants to know how much money they have.": "balance",
    },
    "banking77_train": {
        "The customer writes about a refund.": "request_refund Refund_not_showing_up",
        "Was the customer charged twice?": "transaction_charged_twice",
        "The customer's card is lost or stolen.": "lost_or_stolen_card",
        "Does the customer want to close their account?": "terminate_account",
        "The customer reports a transaction that they did not make.": "card_payment_not_recognised "
        "cash_withdrawal_not_recognised direct_debit_payment_not_recognised",
        "The customer is waiting for a card to arrive.": "card_arrival card_delivery_estimate",
        "Is this about verifying the customer's identity?": "verify_my_identity why_verify_identity "
        "unable_to_verify_identity",
        "The customer complains about an exchange rate.": "card_payment_wrong_exchange_rate "
        "wrong_exchange_rate_for_cash_withdrawal",
    },
}
_TOPIC_RULES = {
    "science/technology": "This text is about science or technology.",
    "travel": "Is this text about travel?",
    "politics": "This text is about politics.",
    "sports": "Is this text about sports?",
    "health": "This text is about health.",
    "entertainment": "Is this text about entertainment?",
    "geography": "This text is about geography.",
}
_TICKET_RULES = {
    "refund": "The customer asks for a refund.",
    "duplicate": "The ticket describes a duplicate charge.",
    "leave": "The customer threatens to leave.",
    "login": "The customer cannot sign in.",
    "late": "A delivery is late.",
    "thanks": "The customer says thank you.",
}
_TRANSLATION_RULES = {
    "refund": "The customer asks for a refund.",
    "login": "The customer cannot sign in.",
    "delivery": "A parcel has not arrived.",
    "cancel": "Does the customer want to cancel a subscription?",
    "thanks": "Is the customer thanking the staff?",
}


def load_condition_tasks(data_directory: Path) -> Tasks:
    tasks = load_one_vs_rest_tasks(data_directory, 30)

    def add_task(name: str, examples: Iterable[Example], max_count: int) -> None:
        tasks[name] = sample_by_class(list(examples), max_count, name)

    for dataset, rule, max_count in (
        ("sms_spam", "Is this text message spam?", 150),
        ("isarcasm", "The writer is being sarcastic.", 150),
        ("abt_buy", "Do these two listings describe the same product?", 120),
        ("halueval_general", "The response contains false or unverifiable claims.", 80),
        ("boolq", None, 150),
        ("pubmedqa", None, 80),
    ):
        add_task(dataset, (_build_example(row, rule) for row in load_dataset(data_directory, dataset)), max_count)
    for name, rows in groupby(load_dataset(data_directory, "legalbench_contracts"), itemgetter("task")):
        add_task(f"contracts, {name}", map(_build_example, rows), 8)
    rows = load_dataset(data_directory, "nlupp_hotels")
    for intent in load_dataset(data_directory, "nlupp_hotels_labels"):
        examples = (_build_example(row, intent["question"], intent["name"] in row["labels"]) for row in rows)
        add_task(f"hotels, {intent['name']}", examples, 10)
    rows = [row for row in load_dataset(data_directory, "sib200") if row["language"] == "eng_Latn"]
    for topic, rule in _TOPIC_RULES.items():
        add_task(f"sib200, {topic}", (_build_example(row, rule, row["label"] == topic) for row in rows), 25)
    rows = load_bundled_dataset("tickets")
    for topic, rule in _TICKET_RULES.items():
        add_task(f"tickets, {topic}", (_build_example(row, rule, topic in row["topics"].split()) for row in rows), 30)
    add_task("minimal pairs", load_minimal_pairs("minimal_pairs"), 400)
    for kind, rows in groupby(sorted(load_suite_dataset("field_pairs"), key=itemgetter("kind")), itemgetter("kind")):
        add_task(f"field pairs, {kind}", map(_build_example, rows), 60)
    rules = (row | rule for row in load_suite_dataset("long_texts") for rule in row["rules"])
    add_task("long texts", map(_build_example, rules), 200)
    return tasks


def load_one_vs_rest_tasks(data_directory: Path, max_count: int) -> Tasks:
    """Load the rules that select some labels of a dataset, each with up to `max_count` examples."""
    tasks: Tasks = {}
    for dataset, labels_by_rule in _POSITIVE_LABELS_BY_RULE.items():
        rows = load_dataset(data_directory, dataset)
        for rule, labels in labels_by_rule.items():
            name = f"{dataset.partition('_')[0]}, {rule}"
            examples = [_build_example(row, rule, row["label"] in labels.split()) for row in rows]
            tasks[name] = sample_by_class(examples, max_count, name)
    return tasks


def load_minimal_pairs(name: str) -> list[Example]:
    rows = load_suite_dataset(name)
    return [Example(row[key], NoulQuestion(row["rule"]), key == "true") for row in rows for key in ("true", "false")]


def load_language_tasks(data_directory: Path) -> Tasks:
    """Load English rules on texts in other languages. The source of a task is its language."""
    return _build_language_tasks(load_dataset(data_directory, "sib200"), _TOPIC_RULES, "label", 15)


def load_translation_tasks() -> Tasks:
    """Load English rules on customer messages in other languages. The source of a task is its language."""
    rows = sorted(load_suite_dataset("translations"), key=itemgetter("language"))
    return _build_language_tasks(rows, _TRANSLATION_RULES, "topic", 5)


def load_detection_tasks() -> Tasks:
    """Load texts whose language is hard to detect: very short, mixed, or English with foreign names."""
    tasks: Tasks = {}
    for row in load_bundled_dataset("languages"):
        for topic in ("refund", "login", "delivery"):
            example = _build_example(row, _TRANSLATION_RULES[topic], row["topics"] == topic)
            tasks.setdefault(row["kind"], []).append(example)
    return tasks


def _build_language_tasks(all_rows: Iterable[Row], rules: Mapping[str, str], topic_key: str, max_count: int) -> Tasks:
    """Build one task per language and topic. The rows of each language are consecutive in `all_rows`."""
    tasks: Tasks = {}
    for language, group in groupby(all_rows, itemgetter("language")):
        rows = list(group)
        for topic, rule in rules.items():
            examples = [_build_example(row, rule, row[topic_key] == topic) for row in rows]
            tasks[f"{language}, {topic}"] = sample_by_class(examples, max_count, f"{language} {topic}")
    return tasks


def _build_example(row: Row, rule: str | None = None, label: bool | None = None) -> Example:
    """Build an example from `row`, which supplies the rule and the label unless they are given."""
    instructions = rule or row.get("rule") or row["question"]
    if instructions[0].islower():
        instructions = instructions.removesuffix("?") + "?"
    state = row["text"] if "text" in row else freeze_json(row["state"])
    return Example(state, NoulQuestion(instructions), row["label"] if label is None else label)
