"""The ledger commands: `why`, `log`, `export`, `what-if`, `diff`, `verify` and `erase`."""

# cyclopts requires a default instance of each option group, and those are immutable.
# ruff: noqa: B008

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from itertools import chain, islice
from typing import Annotated, Literal

from cyclopts import Parameter

from adjudge.cli.options import CACHE_FILE_NAME, FilterOptions, LedgerOptions, PolicyChangeOptions
from adjudge.cli.output import format_table, print_json, print_result, print_stderr, print_stdout
from adjudge.cli.parameters import Date, Id, JsonFlag, Name, PositiveInteger, create_integer_parameter, format_flag
from adjudge.core.errors import InputError, StorageError
from adjudge.core.evidence import Recorded, sum_costs
from adjudge.core.formatting import escape_json_line, escape_text, format_cost, format_count, format_timestamp
from adjudge.core.state import format_state
from adjudge.ledger.analysis import DEFAULT_MAX_EXAMPLES, Transition, VerdictChange
from adjudge.ledger.ledger import Ledger
from adjudge.ledger.queries import ErasedDecision, RunSummary
from adjudge.storage.files import STATE_DIRECTORY

_UNLIMITED_RUN_COUNT = 2**31
_MAX_LISTED_COPIES = 20

DecisionId = Annotated[str | None, Parameter(name="ID", help="A decision's id.")]
ExampleCount = Annotated[int, create_integer_parameter(0), Parameter(name="--show", help="List at most N changes.")]


def explain_decision(
    decision_id: DecisionId = None,
    /,
    *,
    location: LedgerOptions = LedgerOptions(),
    subject: Id = None,
    as_json: JsonFlag = False,
) -> None:
    """Explain a past decision.

    Shows its trace, the decisive answers, and the thresholds that would change the verdict.

    Args:
        decision_id: A decision's id.
        location: The ledger.
        subject: Explain this subject's latest decision.
        as_json: Report as JSON.
    """
    with location.open_ledger() as ledger:
        result = ledger.why(decision_id, subject=subject)
        has_earlier_decisions = subject is not None and any(islice(ledger.log(subject=subject), 1, 2))
    details = {name: getattr(result, name) for name in ("evidence", "decisive", "flips", "reviews")}
    print_result(_summarize_decision(result.decision) | details, [result.explain()], as_json)
    if has_earlier_decisions:
        print_stderr("This subject has earlier decisions too. `adjudge log --subject` lists their ids.")


def list_decisions(
    *,
    location: LedgerOptions = LedgerOptions(),
    filters: FilterOptions = FilterOptions(),
    limit: Annotated[PositiveInteger, Parameter(help="Only the latest N, newest first.")] = None,
    runs: Annotated[bool, Parameter(help="List the runs instead.")] = False,
    erased: Annotated[bool, Parameter(help="List the erased decisions instead.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """List past decisions, with their totals and cost."""
    if runs and (erased or filters != FilterOptions()):
        raise InputError("--runs lists entire runs, so it takes no filter but --limit.")
    if erased and filters != FilterOptions():
        raise InputError("An erased decision has no content to match, so --erased takes no filter but --limit.")
    with location.open_ledger() as ledger, _translate_output_errors():
        if runs:
            _print_runs(ledger.runs(limit=limit or _UNLIMITED_RUN_COUNT), as_json)
        elif erased:
            _print_erased_decisions(islice(ledger.erased(newest_first=limit is not None), limit), as_json)
        else:
            decisions = ledger.log(newest_first=limit is not None, **asdict(filters))
            if not _print_decisions(islice(decisions, limit), as_json):
                print_stderr(filters.format_no_match(ledger))


def export_decisions(*, location: LedgerOptions = LedgerOptions(), filters: FilterOptions = FilterOptions()) -> None:
    """Print past decisions with their evidence, as JSON Lines."""
    with location.open_ledger() as ledger, _translate_output_errors():
        for line in ledger.export(**asdict(filters)):
            sys.stdout.buffer.write(escape_json_line(line).encode() + b"\n")


@contextmanager
def _translate_output_errors() -> Iterator[None]:
    try:
        yield
        sys.stdout.flush()
    except OSError as error:
        raise StorageError(f"Cannot write to standard output: {error.strerror}.") from error


def _summarize_decision(decision: Recorded) -> dict[str, object]:
    names = ("decision_id", "time", "run", "subject", "owner", "tags", "verdicts", "error", "input_tokens")
    return {name: getattr(decision, name) for name in names} | {"cost": decision.evidence.cost}


def _print_decisions(decisions: Iterable[Recorded], as_json: bool) -> int:
    """Print one line for each decision and then the totals, and return the decision count."""
    status_counts: Counter[str] = Counter()
    decision_count = token_count = 0
    cost: float | None = 0.0
    for decision in decisions:
        decision_count += 1
        token_count += decision.input_tokens
        cost = sum_costs([cost, decision.evidence.cost])
        status_counts.update(verdict.status for verdict in decision.verdicts.values())
        if as_json:
            print_json(_summarize_decision(decision))
        else:
            verdicts_text = ", ".join(
                f"{escape_text(key, 40)}: {verdict}" for key, verdict in decision.verdicts.items()
            )
            cells = [format_timestamp(decision.time), decision.decision_id, decision.subject, verdicts_text]
            print_stdout(escape_text("  ".join(filter(None, cells))))
    if decision_count and not as_json:
        statuses_text = ", ".join(f"{count:,} {status}" for status, count in sorted(status_counts.items()))
        total_text = format_count(decision_count, "decision") + (statuses_text and f" ({statuses_text})")
        print_stderr(f"{total_text}, {token_count:,} input tokens, {format_cost(cost)}")
    return decision_count


def _print_erased_decisions(decisions: Iterable[ErasedDecision], as_json: bool) -> None:
    decision_count = 0
    for decision in decisions:
        decision_count += 1
        if as_json:
            print_json(decision)
        else:
            timestamp = f" on {format_timestamp(decision.erased_at)}" if decision.erased_at else ""
            erasure = f"record {decision.record}, erased{timestamp} by record {decision.erased_by}"
            print_stdout(escape_text(f"{format_timestamp(decision.time)}  {decision.decision_id}  {erasure}"))
    if not as_json:
        print_stderr(format_count(decision_count, "erased decision"))


def _print_runs(runs: list[RunSummary], as_json: bool) -> None:
    if as_json:
        for run in runs:
            print_json(run)
        return
    rows = [
        (run.run, format_timestamp(run.started), f"{run.decisions:,}", format_cost(run.cost), ", ".join(run.statuses))
        for run in runs
    ]
    print_stdout(format_table(("run", "started (UTC)", "decisions", "cost", "rules"), rows))


def replay_decisions(
    *,
    location: LedgerOptions = LedgerOptions(),
    policy: PolicyChangeOptions = PolicyChangeOptions(),
    filters: FilterOptions = FilterOptions(),
    max_examples: ExampleCount = DEFAULT_MAX_EXAMPLES,
    as_json: JsonFlag = False,
) -> None:
    """Show which past verdicts another policy would change.

    No model is called. An omitted threshold has its recorded value, or its value in --policy.

    To be stricter, raise --yes-above and lower --no-below.

    Raises:
        InputError: Neither a threshold nor --policy is set.
    """
    thresholds = policy.get_thresholds()
    if policy == PolicyChangeOptions():
        raise InputError(f"Pass --policy, or a threshold to change: {', '.join(map(format_flag, thresholds))}.")
    with location.open_ledger() as ledger:
        result = ledger.what_if(policy.read_policy(), examples=max_examples, **thresholds, **asdict(filters))
        if not result.total and next(ledger.log(**asdict(filters)), None) is None:
            print_stderr(filters.format_no_match(ledger))
    lines = [f"{result.changed:,} of {format_count(result.total, 'verdict')} would change."]
    if result.needs_model:
        lines.append(f"{result.needs_model:,} more would need an answer that was never requested.")
    if result.held:
        hint = "To override those, name the rule with --rule."
        lines.append(f"{result.held:,} used the thresholds of a certificate. {hint}")
    print_result(result, chain(lines, _iter_change_tables(result.transitions, result.changes)), as_json)


def compare_runs(
    first: Annotated[str, Parameter(help="The earlier run: its id, or previous.")],
    second: Annotated[str, Parameter(help="The later run: its id, or last.")],
    /,
    *,
    location: LedgerOptions = LedgerOptions(),
    max_examples: ExampleCount = DEFAULT_MAX_EXAMPLES,
    as_json: JsonFlag = False,
) -> None:
    """Show what changed between two runs, by subject."""
    with location.open_ledger() as ledger:
        result = ledger.diff(first, second, examples=max_examples)
    lines = [f"{result.changed:,} of {format_count(result.compared, 'subject')} changed."]
    if result.causes:
        lines.append(f"The runs differ in: {', '.join(result.causes)}.")
    if result.only_in_first or result.only_in_second:
        lines.append(
            f"Not compared: {result.only_in_first:,} only in the first run, "
            f"{result.only_in_second:,} only in the second."
        )
    print_result(result, chain(lines, _iter_change_tables(result.transitions, result.changes)), as_json)


def _iter_change_tables(transitions: Sequence[Transition], changes: Sequence[VerdictChange]) -> Iterator[str]:
    if transitions:
        counts = [(item.rule, item.before, item.after, f"{item.count:,}") for item in transitions]
        yield "\n" + format_table(("rule", "before", "after", "count"), counts)
    if changes:
        rows = [
            (item.decision_id, item.subject or "", item.rule, str(item.before), str(item.after or "needs a model"))
            for item in changes
        ]
        yield "\n" + format_table(("decision", "subject", "rule", "before", "after"), rows)


def verify_ledger(
    *,
    location: LedgerOptions = LedgerOptions(),
    head: Annotated[str | None, Parameter(metavar="HASH", help="A ledger head that you stored elsewhere.")] = None,
    as_json: JsonFlag = False,
) -> int:
    """Derive every verdict again and check the hash chain.

    Exit 1 names the first invalid record.

    Returns:
        The exit code.
    """
    with location.open_ledger() as ledger:
        result = ledger.verify(head)
    if as_json:
        print_json(result)
    elif not result.ok:
        print_stdout(f"Not verified. {result.problem}")
    else:
        erasure_clause = f", with {format_count(result.erased, 'decision')} erased on record" if result.erased else ""
        print_stdout(f"Verified {format_count(result.records, 'record')}{erasure_clause}.\nHead: {result.head}")
        print_stdout(result.describe_assurance() + ("" if result.anchored else " Pass one with --head."))
        if result.erased:
            print_stdout("`adjudge log --erased` lists what was erased, and when.")
    return 0 if result.ok else 1


def erase_decisions(
    decision_id: DecisionId = None,
    /,
    *,
    location: LedgerOptions = LedgerOptions(),
    subject: Id = None,
    owner: Name = None,
    before: Date = None,
    possible_copies: Literal["report", "erase", "keep"] = "report",
    yes: bool = False,
    as_json: JsonFlag = False,
) -> int:
    """Erase decisions from the ledger and the cache, permanently.

    Exit 1 if the erasure was declined, or if a copy of the text may remain.

    Args:
        decision_id: A decision's id.
        location: The ledger.
        subject: Every decision about this subject.
        owner: Every decision about this owner.
        before: Every decision before this date, in UTC.
        possible_copies: The action for decisions that may contain the same text and cannot be attributed.
        yes: Do not prompt for confirmation.
        as_json: Report as JSON.

    Returns:
        The exit code.
    """
    from adjudge.ledger.erasure import PossibleCopiesError

    is_confirmed = True

    def confirm_erasure(decision_count: int) -> bool:
        nonlocal is_confirmed
        is_confirmed = yes or _prompt_for_confirmation(decision_count)
        return is_confirmed

    with location.open_ledger() as ledger:
        try:
            result = ledger.erase(
                decision_id,
                subject=subject,
                owner=owner,
                before=before,
                caches=[STATE_DIRECTORY / CACHE_FILE_NAME],
                confirm=confirm_erasure,
                possible_copies=possible_copies,
            )
        except PossibleCopiesError as error:
            _report_possible_copies(ledger, error.erased, error.decision_ids, as_json)
            return 1
        head = ledger.head()
    if as_json:
        print_json(vars(result) | {"head": head})
    elif is_confirmed:
        print_stdout(f"Erased {format_count(result.erased, 'decision')}.")
        if result.same_text:
            count_text = format_count(result.same_text, "other decision")
            print_stdout(f"Retained {count_text} with the same text. `adjudge log --text` finds them.")
        print_stdout(f"Not erased: {'; '.join(result.unreachable)}.\nLedger head: {head}")
    else:
        print_stderr("Nothing was erased.")
    return 0 if is_confirmed else 1


def _report_possible_copies(ledger: Ledger, erased_count: int, copy_ids: Sequence[str], as_json: bool) -> None:
    if as_json:
        print_json({"erased": erased_count, "possible_copies": copy_ids, "head": ledger.head()})
    print_stderr(
        f"Erased {format_count(erased_count, 'decision')}, but the erasure is not finished. "
        f"{format_count(len(copy_ids), 'other decision')} may contain a copy of the text, "
        "and cannot be attributed:"
    )
    for decision_id in copy_ids[:_MAX_LISTED_COPIES]:
        decision = ledger.why(decision_id).decision
        excerpt = decision.error or "" if decision.state is None else format_state(decision.state)
        cells = filter(None, (decision_id, decision.tags.get("file"), excerpt))
        print_stderr("  " + escape_text("  ".join(cells), 140))
    if len(copy_ids) > _MAX_LISTED_COPIES:
        print_stderr(f"  and {len(copy_ids) - _MAX_LISTED_COPIES:,} more, which --json lists.")
    print_stderr(
        "To finish, repeat this command with --possible-copies erase. If some have other owners, erase the "
        "rest with `adjudge erase ID`, then repeat it with --possible-copies keep."
    )


def _prompt_for_confirmation(decision_count: int) -> bool:
    prompt = f"Erase {format_count(decision_count, 'decision')}? This cannot be undone. [y/N] "
    print(prompt, end="", file=sys.stderr, flush=True)
    if not (answer := sys.stdin.readline()):
        raise InputError("Standard input ended without a confirmation, so nothing was erased. In a script, pass --yes.")
    return answer.strip().lower() in ("y", "yes")
