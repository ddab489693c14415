"""Judge the first tickets, and print a few traces, a table of answers and a comparison with the labels."""

import csv
from collections import Counter
from pathlib import Path

from rules import Ticket, rules, seen_as

from adjudge import Decided, Judgment, Judgments, Measurement, each

TICKET_COUNT = 12
TRACE_EXAMPLES = (
    ("1012", "refund", "A decided yes quotes its supporting sentence."),
    ("1001", "needs_attention", "A rule mixes code and sentences."),
    ("1009", "needs_attention", "An answer between the thresholds is uncertain, so a person can decide it."),
)
COMPARISON_RESULTS = ("matches", "differs", "uncertain")


def read_tickets() -> list[Ticket]:
    with Path(__file__).with_name("tickets.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def format_answer(judgment: Judgment[object]) -> str:
    """Return the value as the `label_` columns spell it, or "?" if `judgment` is uncertain."""
    match judgment:
        case Decided(bool() as value):
            return "yes" if value else "no"
        case Decided(Measurement(level_description=description)):
            return str(description)
        case Decided(option):
            return str(option or "none")
        case _:
            return "?"


def compare_with_label(judgment: Judgment[object], label: str) -> str:
    if not isinstance(judgment, Decided):
        return "uncertain"
    return "matches" if format_answer(judgment) == label else "differs"


def print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths, strict=True)).rstrip())


def print_traces(results: list[tuple[Ticket, Judgments]]) -> None:
    result_by_id = {ticket["id"]: (ticket, judgments) for ticket, judgments in results}
    for ticket_id, key, caption in TRACE_EXAMPLES:
        ticket, judgments = result_by_id[ticket_id]
        print(f"\n{caption}\n#{ticket_id} {ticket['subject']}: {ticket['body']}\n{judgments[key].explain()}")


def print_answers(results: list[tuple[Ticket, Judgments]]) -> None:
    print("\nThe answers (? is uncertain):")
    rows = [
        [ticket["id"], ticket["subject"], *(format_answer(judgments[key]) for key in rules)]
        for ticket, judgments in results
    ]
    print_table([["id", "subject", *rules], *rows])


def print_comparison(results: list[tuple[Ticket, Judgments]]) -> None:
    print("\nCompared with the tickets' labels, which a model wrote:")
    rows = [["rule", *COMPARISON_RESULTS]]
    for key in rules:
        counts = Counter(compare_with_label(judgments[key], ticket[f"label_{key}"]) for ticket, judgments in results)
        rows.append([key, *(str(counts[result]) for result in COMPARISON_RESULTS)])
    print_table(rows)


def main() -> None:
    tickets = read_tickets()[:TICKET_COUNT]
    print(f"Judging {len(tickets)} support tickets by the {len(rules)} rules of rules.py.", flush=True)
    outcomes = each(tickets).seen_as(seen_as).ask(**rules).stream()
    results = [(outcome.item, outcome.judgments) for outcome in outcomes]
    print_traces(results)
    print_answers(results)
    print_comparison(results)


if __name__ == "__main__":
    main()
