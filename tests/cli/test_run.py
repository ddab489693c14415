import csv
import json
import os
import pty
import stat
import subprocess
from contextlib import suppress
from pathlib import Path

import openpyxl
import pyarrow.parquet
import pytest

from harness.fake_server import ScriptedResponse

RUN_REFUND_COMMAND = 'run tickets.csv --column body --when "The customer asks for a refund." --name refund'

pytestmark = pytest.mark.usefixtures("tickets")


def read_csv(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_embedded_model_needs_no_key(adjudge):
    result = adjudge(f"{RUN_REFUND_COMMAND} --out judged.csv")

    assert result.exit_code == 0
    assert [row["refund"] for row in read_csv("judged.csv")][:2] == ["true", "false"]
    assert "local/deberta" in result.err


def test_output_has_input_rows_and_added_columns(adjudge, server):
    result = adjudge(RUN_REFUND_COMMAND)

    assert result.exit_code == 0
    assert list(result.rows[0]) == [
        *("id", "subject", "body", "refund", "refund_status"),
        *("refund_probability", "refund_note", "refund_supporting_sentence", "refund_decision_id"),
    ]
    assert result.get_column("id") == ["007", "008", "009", "010"]
    assert result.get_column("refund") == [True, False, None, None]
    assert result.get_column("refund_status") == ["decided", "decided", "uncertain", "skipped"]
    assert result.get_column("refund_probability") == [0.97, 0.02, 0.6, None]
    assert result.get_column("refund_note") == [None, None, "P(yes) 0.60, yes needs 0.90", "blank input"]
    assert "refund: 2 decided, 1 uncertain, 1 skipped" in result.err
    assert len(server.requests) == 3


def test_state_is_text_or_object_by_column_count(adjudge, server):
    adjudge(RUN_REFUND_COMMAND)
    adjudge(f"{RUN_REFUND_COMMAND} --column SUBJECT")

    states = [request.state for request in server.requests]
    assert "I want my money back" in states
    assert {"body": "I want my money back", "SUBJECT": "Refund"} in states


def test_choice_and_scale_add_best_answer(adjudge, server):
    Path("teams.txt").write_text("billing\n\nbugs: Something is broken.\n")
    command_prefix = "run tickets.csv --column body"

    team_row = adjudge(f"{command_prefix} --choose 'Which team?' --option at:noon --options-file teams.txt").rows[0]
    no_team_row = adjudge(f"{command_prefix} --choose 'Which team?' --option billing --or-none 'No team fits.'").rows[0]
    urgency_row = adjudge(f"{command_prefix} --measure 'How urgent?' --level Later --level Today").rows[0]

    assert server.requests[0].questions["answer"]["criteria"] == {
        "at:noon": None,
        "billing": None,
        "bugs": "Something is broken.",
    }
    assert (team_row["answer"], team_row["answer_best"], no_team_row["answer"]) == ("bugs", "bugs", "none")
    assert (urgency_row["answer"], urgency_row["answer_best"]) == ("Today", "Today")
    assert 0.5 < urgency_row["answer_score"] <= 1
    assert "answer_score" not in team_row


def test_criteria_are_sent(adjudge, server):
    adjudge(f"{RUN_REFUND_COMMAND} --including 'A chargeback.' --excluding 'A voucher.'")

    assert server.requests[0].questions["refund"]["criteria"] == {"true": "A chargeback.", "false": "A voucher."}


def test_new_policy_uses_cached_answers(adjudge, server):
    adjudge(f"{RUN_REFUND_COMMAND} --model typesafe/jev-1.14.0")

    result = adjudge(f"{RUN_REFUND_COMMAND} --model typesafe/jev-1.14.0 --yes-above 0.55")

    assert result.get_column("refund") == [True, False, True, None]
    assert len(server.requests) == 3


def test_no_cache_repeats_requests(adjudge, server):
    adjudge(f"{RUN_REFUND_COMMAND} --no-cache")
    adjudge(f"{RUN_REFUND_COMMAND} --no-cache")

    assert len(server.requests) == 6
    assert not Path(".adjudge/cache.db").exists()


def test_state_directory_is_private_and_gitignored(adjudge, server):
    adjudge(RUN_REFUND_COMMAND)

    assert stat.S_IMODE(Path(".adjudge").stat().st_mode) == 0o700
    assert stat.S_IMODE(Path(".adjudge/cache.db").stat().st_mode) == 0o600
    assert Path(".adjudge/.gitignore").read_text() == "*\n"


def test_sample_is_seeded_and_cached(adjudge, server):
    Path("messages.txt").write_text("".join(f"message {index}\n" for index in range(50)))
    command = "run messages.txt --when Spam. --model typesafe/jev-1.14.0"

    sample = adjudge(f"{command} --sample 10").get_column("text")

    assert sample == adjudge(f"{command} --sample 10").get_column("text") != [f"message {index}" for index in range(10)]
    assert sample == sorted(sample, key=lambda text: int(text.split()[1]))
    assert len(adjudge(command).rows) == len(server.requests) == 50


def test_plan_has_no_side_effects(adjudge, server):
    plan = adjudge(f"{RUN_REFUND_COMMAND} --plan --json --out judged.csv").json

    assert (plan["subject_count"], plan["request_count"]) == (4, 3)
    assert plan["estimated_cost"] > 0
    assert "I want my money back" in adjudge(f"{RUN_REFUND_COMMAND} --plan").out
    assert server.requests == []
    assert [path.name for path in Path().iterdir()] == ["tickets.csv"]


def test_plan_excludes_cached_answers(adjudge, server):
    adjudge(RUN_REFUND_COMMAND)
    paths = sorted(Path().rglob("*"))

    plan = adjudge(f"{RUN_REFUND_COMMAND} --plan --json").json

    assert (plan["request_count"], plan["cached_count"]) == (1, 2)
    assert "2 answers will be read from the cache" in adjudge(f"{RUN_REFUND_COMMAND} --plan").out
    assert adjudge(f"{RUN_REFUND_COMMAND} --plan --json --no-cache").json["request_count"] == 3
    assert sorted(Path().rglob("*")) == paths


def test_trace_escapes_control_codes(adjudge, server):
    Path("special.jsonl").write_text(json.dumps({"id": "a\n1", "body": "money \x1b[2J [red]"}))

    result = adjudge("run special.jsonl --column body --id id --when Refund. --trace")

    assert "Row 1 (a 1): money \\x1b[2J [red]\nanswer: true" in result.err
    assert "P(yes) 0.97" in result.err


def test_json_summary_has_totals(adjudge, server):
    summary = adjudge(f"{RUN_REFUND_COMMAND} --out judged.jsonl --json").json

    assert summary["rules"] == {"refund": {"decided": 2, "uncertain": 1, "failed": 0, "skipped": 1}}
    assert (summary["requests"], summary["input_tokens"]) == (3, 900)
    assert summary["cost"] > 0


def test_failed_row_is_written_and_exits_1(adjudge, server):
    server.responder = lambda request: ScriptedResponse(body={"answers": {}}) if "password" in request.state else None

    result = adjudge(f"{RUN_REFUND_COMMAND} --id id --out judged.csv")

    assert result.exit_code == 1
    assert [row["refund_status"] for row in read_csv("judged.csv")] == [*("decided", "failed", "uncertain", "skipped")]
    assert "Row 3 (008) failed" in result.err


@pytest.mark.parametrize("extension", ["xlsx", "parquet", "json", "tsv"])
def test_output_format_round_trips(adjudge, server, extension):
    adjudge(f"{RUN_REFUND_COMMAND} --out judged.{extension}")

    result = adjudge(f"run judged.{extension} --column body --when 'The customer asks for a refund.'")

    assert result.get_column("id") == ["007", "008", "009", "010"]
    assert result.get_column("answer") == [True, False, None, None]


def test_typed_formats_preserve_added_column_types(adjudge, server):
    adjudge(f"{RUN_REFUND_COMMAND} --out judged.xlsx")
    adjudge(f"{RUN_REFUND_COMMAND} --out judged.parquet")

    assert openpyxl.load_workbook("judged.xlsx").active["D2"].value is True
    assert pyarrow.parquet.read_table("judged.parquet")["refund"].to_pylist() == [True, False, None, None]


def test_formula_is_escaped_by_default(adjudge, server):
    Path("special.txt").write_text("=HYPERLINK(A1)\n")

    result = adjudge("run special.txt --when Spam. --out a.csv")
    adjudge("run special.txt --when Spam. --out b.csv --no-escape")

    assert (read_csv("a.csv")[0]["text"], read_csv("b.csv")[0]["text"]) == ("'=HYPERLINK(A1)", "=HYPERLINK(A1)")
    assert "1 cell escaped with a leading apostrophe" in result.err


def test_column_collision_needs_overwrite(adjudge, server):
    command = "run tickets.csv --column body --when Refund. --name subject"

    assert 'already has a column "subject"' in adjudge(command).err
    assert adjudge(f"{command} --overwrite").get_column("subject") == [True, False, None, None]


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("tickets.csv --when A.", "several columns: id, subject, body"),
        ("tickets.csv --when A. --column bodies", "Did you mean --column body?"),
        ("tickets.csv --when A. --column body --id ticket", 'no column "ticket"'),
        ("missing.csv --when A.", "missing.csv"),
        ("tickets.csv --column body", "There is no rule"),
        ("tickets.csv --column body --when A. --when B.", "Pass only one --when"),
        ("tickets.csv --column body --when A. --level Low", "--level requires --measure"),
        ("tickets.csv --column body --when A. --rules r.toml", "--when cannot be used with --rules"),
        ("tickets.csv --column body --choose A? --option a", "at least two options"),
        ("tickets.csv --column body --choose A? --option a --option 'a: x'", "is duplicated"),
        ("tickets.csv --column body --measure A? --level Low", "2 to 10 levels"),
        ("tickets.csv --column body --when A. --yes-above 90", "from 0 to 1"),
        ("tickets.csv --column body --when A. --out tickets.csv", "never overwritten"),
        ("tickets.csv --column body --when A. --out missing/a.csv", "does not exist"),
        ("tickets.csv --column body --when A. --out a.pdf", "unknown extension"),
        ("tickets.csv --column body --when A. --model gpt", 'no model "gpt"'),
        ("tickets.csv --column body --when A. --sample 0", "--sample"),
        ("tickets.csv --column body --when A. --base-url http://127.0.0.1:1 --model m --max-cost 1", "unknown"),
    ],
)
def test_usage_error_exits_2_before_requests(adjudge, server, flags, expected_message):
    result = adjudge(f"run {flags}")

    assert (result.exit_code, result.out, server.requests) == (2, "", [])
    assert expected_message in result.err


def test_custom_server_never_receives_typesafe_key(adjudge, server, monkeypatch):
    adjudge(f"{RUN_REFUND_COMMAND} --base-url {server.url} --model nimble --no-cache")
    monkeypatch.setenv("ADJUDGE_API_KEY", "custom-key")
    adjudge(f"{RUN_REFUND_COMMAND} --base-url {server.url} --model nimble --no-cache")

    assert server.requests[0].body["model"] == "nimble"
    assert "ts-secret-key" not in str([request.headers for request in server.requests])
    assert server.requests[-1].headers["authorization"] == "Bearer custom-key"


def test_stdin_is_read_as_file(adjudge, server):
    process = adjudge.start_process("run - --when Refund.", stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    stdout, _ = process.communicate(b"my money\nhello\n")

    assert [json.loads(line)["answer"] for line in stdout.splitlines()] == [True, False]


def test_terminal_shows_table_and_progress(adjudge, server):
    primary_fd, secondary_fd = pty.openpty()
    process = adjudge.start_process(
        RUN_REFUND_COMMAND, stdout=secondary_fd, stderr=secondary_fd, env=os.environ | {"TERM": "xterm"}
    )
    os.close(secondary_fd)
    terminal_output = b""
    with suppress(OSError):
        while chunk := os.read(primary_fd, 4096):
            terminal_output += chunk
    os.close(primary_fd)

    assert process.wait() == 0
    assert b"true 0.97" in terminal_output
    assert b"rows/s" in terminal_output


def test_summary_counts_each_answer(adjudge, server, tickets):
    command = 'run tickets.csv --column body --when "Refund?" --out o.csv'

    assert "true 1, false 1" in adjudge(command).err
    assert adjudge(f"{command} --json").json["answers"] == {"answer": {"true": 1, "false": 1}}
