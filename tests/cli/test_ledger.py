"""The ledger commands, on SQLite and Postgres."""

import io
import subprocess
from pathlib import Path

import pytest

from tests.ledger.sample_rules import open_sql_executor

RUN_COMMAND = 'run tickets.csv --column body --id id --owner subject --when "Asks for a refund." --name refund'
READ_COMMANDS = ("why 0", "log", "log --runs", "what-if --yes-above 0.5", "diff last last", "verify", "export")


@pytest.fixture
def run_summary(adjudge, server, tickets, ledger_location, monkeypatch):
    """Record one run, and return its JSON summary."""
    monkeypatch.setenv("ADJUDGE_LEDGER", ledger_location)
    return adjudge(f"{RUN_COMMAND} --tag release=7 --out judged.jsonl --json").json


def test_run_outputs_decision_ids_and_head(adjudge, run_summary):
    rows = adjudge(RUN_COMMAND).rows
    explanation = adjudge(f"why {rows[2]['refund_decision_id']} --json").json

    assert (explanation["subject"], explanation["owner"], explanation["tags"]) == ("009", "Hm", {"file": "tickets.csv"})
    assert explanation["verdicts"] == {"refund": {"status": "uncertain", "value": None}}
    assert explanation["evidence"]["requests"][0]["state"] == "maybe later"
    assert [(flip["threshold"], flip["to"]) for flip in explanation["flips"]] == [("yes_above", 0.6)]
    assert rows[3]["refund_decision_id"] is None
    verification = adjudge(f"verify --head {run_summary['head']} --json").json
    assert (verification["ok"], verification["records"], verification["anchored"]) == (True, 6, True)


def test_log_and_export_share_filters(adjudge, run_summary):
    assert adjudge("log --status uncertain --json").get_column("subject") == ["009"]
    assert adjudge("export --verdict true").get_column("tags") == [{"file": "tickets.csv", "release": "7"}]
    assert adjudge("log --runs --json").get_column("run") == [run_summary["run"]]
    assert "3 decisions (2 decided, 1 uncertain)" in adjudge("log").err
    assert len(adjudge("log --limit 2").out.splitlines()) == 2
    assert adjudge("log --runs --status failed").exit_code == 2


def test_what_if_predicts_diff(adjudge, run_summary, server):
    request_count = len(server.requests)
    what_if_report = adjudge("what-if --yes-above 0.6 --json").json
    assert len(server.requests) == request_count
    adjudge(f"{RUN_COMMAND} --yes-above 0.6")
    diff = adjudge("diff previous last --json").json

    assert (what_if_report["total"], what_if_report["changed"], what_if_report["needs_model"]) == (3, 1, 0)
    assert (diff["compared"], diff["changed"], diff["transitions"]) == (3, 1, what_if_report["transitions"])


def test_verify_reports_missing_anchor_and_tampering(adjudge, run_summary, ledger_location):
    assert "Not anchored" in adjudge("verify").out
    with open_sql_executor(ledger_location) as execute_sql:
        execute_sql("UPDATE records SET owner = 'Eve' WHERE seq = 2")

    result = adjudge("verify")
    assert result.exit_code == 1
    assert "Record 2" in result.out


def test_erase_confirms_and_exits_1_on_no_match(adjudge, run_summary, monkeypatch):
    for answer, exit_code in [("", 2), ("n\n", 1), ("y\n", 0)]:
        monkeypatch.setattr("sys.stdin", io.StringIO(answer))
        result = adjudge("erase --subject 007")
        assert result.exit_code == exit_code

    assert "backups" in result.out
    assert adjudge("erase --subject 007 --yes").exit_code == adjudge("why --subject 007").exit_code == 1
    assert adjudge("erase --owner Login --yes --json").json["erased"] == 1


def test_erase_exits_1_with_open_reader(adjudge, server, tickets, monkeypatch):
    monkeypatch.setattr("adjudge.storage.sqlite._CHECKPOINT_TIMEOUT_SECONDS", 0)
    adjudge(RUN_COMMAND)
    with open_sql_executor(".adjudge/ledger.db") as execute_sql:
        execute_sql("BEGIN")
        execute_sql("SELECT * FROM records").fetchall()
        assert adjudge("erase --owner Login --yes").exit_code == 1

    assert adjudge("erase --owner Login --yes").exit_code == 0
    stored_bytes = b"".join(file.read_bytes() for file in Path(".adjudge").iterdir())
    assert [marker for marker in (b"my money", b"my password", b"Login") if marker in stored_bytes] == [b"my money"]


def test_erase_clears_default_cache(adjudge, server, tickets):
    adjudge(f"{RUN_COMMAND} --no-ledger")
    adjudge(f"{RUN_COMMAND} --no-cache")
    adjudge("erase --subject 007 --yes")

    with open_sql_executor(".adjudge/cache.db") as execute_sql:
        assert execute_sql("SELECT count(*) FROM answers").fetchone() == (2,)


def test_ledger_failure_writes_no_row(adjudge, server, tickets):
    adjudge(RUN_COMMAND)
    with open_sql_executor(".adjudge/ledger.db") as execute_sql:
        execute_sql("CREATE TRIGGER no BEFORE INSERT ON records BEGIN SELECT RAISE(FAIL, 'refused'); END")

    result = adjudge(RUN_COMMAND)
    assert (result.exit_code, result.out) == (3, "")
    assert "Cannot use the ledger" in result.err


def test_unusable_ledger_prevents_requests(adjudge, server, tickets):
    assert adjudge(f"{RUN_COMMAND} --ledger tickets.csv").exit_code == 3
    assert server.requests == []


@pytest.mark.parametrize("command", [*READ_COMMANDS, "erase --owner x --yes"])
def test_missing_ledger_is_not_created(adjudge, command, tmp_path):
    result = adjudge(command)

    assert result.exit_code == 2
    assert "There is no ledger at .adjudge/ledger.db" in result.err
    assert list(tmp_path.iterdir()) == []


def test_control_codes_are_escaped(adjudge, server, tickets):
    control_codes = "\x1b[2J\x9b\u202e"
    tickets.write_text(
        f"id,subject,body\n7{control_codes},Ann{control_codes},maybe {control_codes}[bold]\n", encoding="utf-8"
    )
    decision_id = adjudge(f"{RUN_COMMAND} --tag t={control_codes}").get_column("refund_decision_id")[0]
    adjudge(f"{RUN_COMMAND} --yes-above 0.6")
    commands = (f"why {decision_id}", "log", "what-if --yes-above 0.6", "diff previous last")

    for command in (*commands, *(f"{command} --json" for command in commands), "export"):
        result = adjudge(command)
        assert "[2J" in result.out
        assert not set("\x1b\x9b\u202e") & set(result.out + result.err), command


def test_password_is_never_printed(adjudge, server, tickets, postgres_url):
    url = postgres_url + ("&" if "?" in postgres_url else "?") + "sslpassword=hunter2"
    command_lines = [
        f"{command} --ledger {url}"
        for command in (RUN_COMMAND, f"{RUN_COMMAND} --json", *READ_COMMANDS, "erase 0 --yes")
    ]

    for command in [*command_lines, f"log {url}", f"why {url}", f"log --run={url}"]:
        result = adjudge(command)
        assert "hunter2" not in result.out + result.err, command
    assert len(adjudge(f"export --ledger={url}").rows) == 6


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="Requires /dev/full.")
def test_export_to_full_disk_exits_3(adjudge, server, tickets):
    adjudge(RUN_COMMAND)
    with Path("/dev/full").open("w") as full_device:
        process = adjudge.start_process("export", stdout=full_device, stderr=subprocess.PIPE, text=True)
        stderr = process.communicate()[1]

    assert process.returncode == 3
    assert stderr == "Error: Cannot write to standard output: No space left on device.\n"


def test_erased_subject_prints_log_hint(adjudge, run_summary):
    query_commands = ("why --subject 007", "log --subject 007", "what-if --subject 007 --yes-above 0.6")
    decision_id = adjudge("why --subject 007 --json").json["decision_id"]
    assert "--erased" not in adjudge("why --subject nobody").err + adjudge("verify").out
    adjudge("erase --subject 007 --yes")

    assert all("adjudge log --erased" in adjudge(command).err for command in query_commands)
    assert "adjudge log --erased" in adjudge("verify").out
    (erased_record,) = adjudge("log --erased --json").rows
    assert (erased_record["decision_id"], erased_record["run"], erased_record["erased_by"]) == (
        decision_id,
        run_summary["run"],
        4,
    )
    assert erased_record["erased_at"] > erased_record["time"]
    assert f"{decision_id}  record {erased_record['record']}, erased on" in adjudge("log --erased").out
    assert adjudge("log --erased --subject 007").exit_code == 2


def test_verify_reports_anchor_sequence_number(adjudge, run_summary):
    assert "is the last record's" in adjudge(f"verify --head {run_summary['head']}").out
    adjudge(RUN_COMMAND)

    assert "does not cover the 3 later records" in adjudge(f"verify --head {run_summary['head']}").out
    assert adjudge(f"verify --head {run_summary['head']} --json").json["anchor"] == 3


def test_why_mentions_earlier_decisions(adjudge, run_summary):
    assert "pass it with --subject" in adjudge("why 007").err
    assert adjudge("why --subject 007").err == ""
    adjudge(RUN_COMMAND)

    assert "earlier decisions" in adjudge("why --subject 007").err


def test_what_if_distinguishes_no_match_from_no_change(adjudge, run_summary):
    assert "No decision in" in adjudge("what-if --rule refnd --yes-above 0.6").err
    assert adjudge("what-if --rule refund --yes-above 0.9").err == ""
    assert "--yes-above, --no-below" in adjudge("what-if").err


def test_what_if_help_has_no_default_threshold(adjudge):
    assert "default" not in adjudge("what-if --help").out.partition("Thresholds:")[2].partition("Filters:")[0]
    assert "[default: 0.9]" in adjudge("run --help").out
