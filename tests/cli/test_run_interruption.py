import signal
import subprocess
from pathlib import Path

import pytest
from jevcompat.mock import MockConfig, Running

ROW_COUNT = 120
RUN_COMMAND = "run messages.txt --when Spam. --concurrency 4 --model typesafe/jev-1.14.0"


@pytest.fixture(autouse=True)
def _write_files(tmp_path):
    (tmp_path / "messages.txt").write_text("".join(f"message {index}\n" for index in range(ROW_COUNT)))
    (tmp_path / "out.jsonl").write_text("previous\n")


@pytest.mark.parametrize(("signal_number", "exit_code"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_rerun_after_signal_repeats_only_pending_requests(adjudge, server, signal_number, exit_code):
    server.latency_seconds = 0.02
    process = adjudge.start_process(f"{RUN_COMMAND} --out out.jsonl --overwrite", stderr=subprocess.PIPE)
    server.wait_for_requests(ROW_COUNT // 2)
    process.send_signal(signal_number)
    _, stderr = process.communicate()

    assert (process.returncode, Path("out.jsonl").read_text()) == (exit_code, "previous\n")
    assert b"Traceback" not in stderr
    assert adjudge(f"{RUN_COMMAND} --out out.jsonl --overwrite").exit_code == 0
    assert len(Path("out.jsonl").read_text().splitlines()) == ROW_COUNT
    assert ROW_COUNT <= len(server.requests) <= ROW_COUNT + 4


def test_invalid_key_stops_run(adjudge, server):
    server.key = "other-key"

    result = adjudge(f"{RUN_COMMAND} --out out.jsonl --overwrite")

    assert (result.exit_code, Path("out.jsonl").read_text()) == (3, "previous\n")
    assert "TYPESAFE_API_KEY" in result.err
    assert "ts-secret-key" not in result.err
    assert len(server.requests) <= 4


def test_max_cost_stops_run(adjudge, server):
    total_cost = adjudge(f"{RUN_COMMAND} --no-cache --out full.jsonl --json").json["cost"]
    server.requests.clear()

    result = adjudge(f"{RUN_COMMAND} --out out.jsonl --overwrite --max-cost {total_cost / 2}")

    assert (result.exit_code, Path("out.jsonl").read_text()) == (3, "previous\n")
    assert ROW_COUNT / 4 < len(server.requests) <= ROW_COUNT / 2
    assert adjudge(RUN_COMMAND).exit_code == 0
    assert len(server.requests) == ROW_COUNT


def test_closed_pipe_exits_3_silently(adjudge, server):
    server.latency_seconds = 0.02
    process = adjudge.start_process(RUN_COMMAND, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    process.stdout.readline()
    process.stdout.close()

    with process.stderr:
        assert (process.stderr.read(), process.wait()) == (b"", 3)


@pytest.mark.parametrize(("faults", "exit_code"), [((), 0), (("noul-range",), 1), (("extra-answer",), 1)])
def test_invalid_reply_fails_rows(adjudge, faults, exit_code):
    with Running(MockConfig(faults=frozenset(faults))) as mock_server:
        result = adjudge(f"run messages.txt --when Spam. --sample 5 --base-url {mock_server.url} --model jev-latest")

    assert result.exit_code == exit_code
    assert [status == "failed" for status in result.get_column("answer_status")] == [bool(faults)] * 5
