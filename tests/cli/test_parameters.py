"""Flag parsing, where the parser's defaults would change a value or add a flag."""

import gc
import io
import pkgutil

import pytest

from adjudge.cli.app import COMMANDS
from adjudge.core.formatting import format_option

RUN_COMMAND = "run tickets.csv --column body --plan"


@pytest.mark.parametrize("name", COMMANDS)
def test_help_matches_summary_and_has_no_generated_flags(adjudge, name):
    function_path, summary = COMMANDS[name]
    result = adjudge(f"{name} --help")

    assert pkgutil.resolve_name(f"adjudge.cli.{function_path}").__doc__.splitlines()[0] == summary
    assert result.exit_code == 0
    assert [flag for flag in ("--empty-", "--no-json", "--no-no-") if flag in result.out] == []


@pytest.mark.parametrize(
    "flags", ["--max-cost none", "--max-cost nan", "--sample 1.7", "--seed null", "--no-trace", "--version"]
)
def test_invalid_flag_exits_2(adjudge, server, tickets, flags):
    result = adjudge(f"{RUN_COMMAND} --when A. {flags}")

    assert (result.exit_code, flags.split()[0] in result.err) == (2, True)


@pytest.mark.parametrize("value", ["-5 is low", "-x", "-", "-- Ann", "none", '["a"]'])
def test_value_is_passed_verbatim(adjudge, server, tickets, value):
    assert f"Question: {value}" in adjudge(f"{RUN_COMMAND} --when '{value}'").out


def test_value_that_resembles_flag_needs_equals_sign(adjudge, server, tickets):
    assert "Question: --json" in adjudge(f"{RUN_COMMAND} --when=--json").out


@pytest.mark.parametrize(
    "flags",
    [
        "--when --plan",
        "--when --out x.csv",
        "--when A. --including --plan",
        "--when A. --name --max-cost=0",
        "--when A. --ledger --no-cache",
    ],
)
def test_missing_value_does_not_consume_next_flag(adjudge, server, tickets, tmp_path, flags):
    result = adjudge(f"run tickets.csv --column body {flags}")

    assert (result.exit_code, server.requests, list(tmp_path.iterdir())) == (2, [], [tickets])
    assert "requires an argument" in result.err


@pytest.mark.parametrize("flag", ["--overwrite=no", "--overwrite=false", "--overwrite no", "--overwrit"])
def test_negated_overwrite_preserves_file(adjudge, server, tickets, tmp_path, flag):
    (tmp_path / "out.csv").write_text("unrelated")

    result = adjudge(f"run tickets.csv --column body --when A. --out out.csv {flag}")

    assert (result.exit_code, (tmp_path / "out.csv").read_text()) == (2, "unrelated")


@pytest.mark.parametrize("flag", ["--yes=false", "--yes=no", "--yes false", "--yes --dry-run", "--yes --subject="])
def test_negated_confirmation_erases_nothing(adjudge, server, tickets, monkeypatch, flag):
    adjudge("run tickets.csv --column body --id id --when A.")
    monkeypatch.setattr("sys.stdin", io.StringIO("n\n"))

    assert adjudge(f"erase --subject 007 {flag}").exit_code in (1, 2)
    assert len(adjudge("log --json").rows) == 3


@pytest.mark.parametrize("template", ["{}", "log {}", "log --{}", "log --limit {}", "erase --possible-copies {}"])
def test_usage_error_escapes_control_codes(adjudge, template):
    result = adjudge(template.format("'\x1b[2J[red]'"))

    assert (result.exit_code, "\x1b" in result.err, "[red]" in result.err) == (2, False, True)


def test_main_restores_process_state(adjudge):
    gc_thresholds = gc.get_threshold()

    assert adjudge("").exit_code == 2
    assert (gc.get_threshold(), format_option("max_cost")) == (gc_thresholds, "max_cost=")
