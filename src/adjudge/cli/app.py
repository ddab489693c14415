"""The command table, the help layout, and the mapping from exceptions to exit codes."""

import errno
import gc
import os
import re
import sys
import textwrap
import traceback
from collections.abc import Sequence
from enum import IntEnum
from itertools import pairwise
from typing import Any

from cyclopts import App, CycloptsError, Parameter, UnusedCliTokensError
from cyclopts.help import HelpPanel, PlainFormatter

from adjudge.cli.output import print_stderr
from adjudge.cli.parameters import HELP_GROUPS, format_flag
from adjudge.core.errors import (
    AdjudgeError,
    ErasureUnfinished,
    IncompleteRun,
    InputError,
    ModelError,
    NotInLedger,
    StorageError,
)
from adjudge.core.formatting import escape_text, option_formatter

# The function and summary of each command. A module is imported only when one of its commands is invoked.
COMMANDS = {
    "run": ("run:judge_file", "Judge each row of a file."),
    "review": ("quality:record_reviews", "Record the corrections that you made in a run's output."),
    "learn": ("quality:train_model", "Fit the embedded model to labelled rows."),
    "grade": ("quality:grade_rules", "Measure rules against labelled rows."),
    "certify": ("quality:certify_rules", "Find thresholds that provably bound the error rate."),
    "why": ("ledger:explain_decision", "Explain a past decision."),
    "log": ("ledger:list_decisions", "List past decisions, with their totals and cost."),
    "what-if": ("ledger:replay_decisions", "Show which past verdicts another policy would change."),
    "diff": ("ledger:compare_runs", "Show what changed between two runs, by subject."),
    "verify": ("ledger:verify_ledger", "Derive every verdict again and check the hash chain."),
    "erase": ("ledger:erase_decisions", "Erase decisions from the ledger and the cache, permanently."),
    "export": ("ledger:export_decisions", "Print past decisions with their evidence, as JSON Lines."),
    "view": ("serve:serve_viewer", "Browse past decisions and try thresholds in a web page."),
    "serve": ("serve:serve_model", "Answer System One requests over HTTP with any model."),
    "download": ("serve:download_model", "Download the embedded model, for later runs without a network."),
}
# A run has hundreds of rows in flight, which the garbage collector would scan repeatedly at the default threshold.
_GC_THRESHOLD = 100_000


class ExitCode(IntEnum):
    """The exit codes of failures. `NEGATIVE_RESULT` and 0 both guarantee that the output is complete."""

    NEGATIVE_RESULT = 1
    INVALID_INPUT = 2
    STOPPED = 3
    INTERRUPTED = 130


class _AlignedHelpFormatter(PlainFormatter):
    """Plain-text help in two columns."""

    def __call__(self, console: Any, options: Any, panel: HelpPanel) -> None:
        labels = [", ".join(entry.display_labels_with_metavar) for entry in panel.entries]
        if not labels:
            return
        indent, lines = " " * (max(map(len, labels)) + 4), [f"{panel.title}:"]
        for label, entry in zip(labels, panel.entries, strict=True):
            words = str(entry.description.primary_renderable).split()
            if entry.choices:
                words.append(f"[choices: {', '.join(entry.choices)}]")
            if entry.default not in (None, "False"):
                words.append(f"[default: {entry.default}]")
            if entry.required:
                words.append("[required]")
            first_indent = f"  {label}".ljust(len(indent))
            lines += textwrap.wrap(
                " ".join(words),
                max(console.width, 60),
                initial_indent=first_indent,
                subsequent_indent=indent,
                break_on_hyphens=False,
            )
        console.out(*lines, "", sep="\n", highlight=False)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, which defaults to `sys.argv[1:]`, and return its exit code."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    gc_thresholds, formatter_token = gc.get_threshold(), option_formatter.set(format_flag)
    gc.set_threshold(_GC_THRESHOLD)
    try:
        return _run_command(arguments)
    except KeyboardInterrupt:
        return ExitCode.INTERRUPTED
    except BaseException as error:
        # Python would exit 1 for an unexpected exception, and `sys.exit()` in a predicate would exit 0.
        return _report_error(error)
    finally:
        option_formatter.reset(formatter_token)
        gc.set_threshold(*gc_thresholds)


def _run_command(arguments: list[str]) -> int:
    # A usage error quotes the invalid argument, and a database URL may contain a password.
    for previous_argument, argument in pairwise(["", *arguments]):
        if previous_argument != "--ledger" and re.match(r"(?!--ledger=)(-[\w-]+=)?postgres\S*://", argument, re.I):
            raise InputError("A database URL is accepted only as the value of --ledger or ADJUDGE_LEDGER.")
    app = _create_app(arguments[0] if arguments else None)
    if not arguments:
        app.help_print([], console=app.error_console)
        return ExitCode.INVALID_INPUT
    try:
        command, bound_arguments, _ = app.parse_args(
            _join_dash_values(arguments), print_error=False, exit_on_error=False
        )
    except CycloptsError as error:
        message = escape_text(str(error))
        if isinstance(error, UnusedCliTokensError):
            unused_text = escape_text(" ".join(error.unused_tokens or ()), 80)
            message = (
                f'Unexpected argument "{unused_text}". Put quotes around a name or a sentence that contains spaces.'
            )
        help_command = " ".join(["adjudge", *(error.command_chain or ()), "--help"])
        raise InputError(f"{message}\nSee `{help_command}`.") from None
    return command(*bound_arguments.args, **bound_arguments.kwargs) or 0


def _join_dash_values(arguments: list[str]) -> list[str]:
    """Rewrite `--flag -value` as `--flag=-value`, which the parser accepts."""
    # With `allow_leading_hyphen` instead, a flag whose value is missing would consume the next flag, such as --plan.
    tokens: list[str] = []
    for argument in arguments:
        is_dash_value = argument.startswith("-") and not re.fullmatch(r"--?|--\w[\w-]*(=.*)?", argument, re.S)
        if is_dash_value and tokens and re.fullmatch(r"--\w[\w-]*", tokens[-1]):
            tokens[-1] += f"={argument}"
        else:
            tokens.append(argument)
    return tokens


def _create_app(command_name: str | None) -> App:
    app = App(
        name="adjudge",
        help="Judge your data with natural-language rules, and get verdicts with explicit uncertainty and evidence.",
        version=_format_version,
        help_flags="--help",
        help_format="plaintext",
        help_formatter=_AlignedHelpFormatter(),
        # No --no-x or --empty-x flags. A value is never JSON, and a repeated flag overrides its earlier value.
        default_parameter=Parameter(negative=(), json_list=False, json_dict=False, allow_repeating=True),
        group_arguments=HELP_GROUPS["Arguments"],
        group_parameters=HELP_GROUPS["Options"],
    )
    for index, (name, (function_path, summary)) in enumerate(COMMANDS.items()):
        # `help=None` selects the function's entire docstring.
        help_text = None if name == command_name else summary
        app.command(f"adjudge.cli.{function_path}", name=name, help=help_text, sort_key=index, version_flags=())
    return app


def _format_version() -> str:
    from importlib.metadata import version

    return f"adjudge {version('adjudge')}"


def _report_error(error: BaseException) -> int:
    """Print `error` without a traceback, and return its exit code."""
    exception_chain = (error, error.__cause__)
    if any(isinstance(cause, BrokenPipeError) for cause in exception_chain):
        # Python flushes standard output again at exit, which would print another error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    elif any(
        isinstance(cause, MemoryError) or getattr(cause, "errno", None) == errno.ENOMEM for cause in exception_chain
    ):
        # The traceback's frames reference the objects that exhausted the memory.
        traceback.clear_frames(error.__traceback__)
        print_stderr("Error: Out of memory. Split the input, or raise the process's memory limit.")
        return ExitCode.STOPPED
    elif isinstance(error, AdjudgeError):
        print_stderr(f"Error: {error}")
    else:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        print_stderr(f"Error: Stopped by {type(error).__name__} at {frame.filename}, line {frame.lineno}: {error}")
    if isinstance(error, NotInLedger | ErasureUnfinished | IncompleteRun):
        return ExitCode.NEGATIVE_RESULT
    is_invalid_input = isinstance(error, AdjudgeError) and not isinstance(error, ModelError | StorageError)
    return ExitCode.INVALID_INPUT if is_invalid_input else ExitCode.STOPPED
