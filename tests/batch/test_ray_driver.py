"""`decide` on a Ray Dataset. The tests share one cluster."""

import gc
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pytest

from adjudge import BudgetReached, InputError, Judge, Ledger, ModelUnavailable, SystemOne, means
from adjudge.testing import ScriptedModel
from harness.fake_server import FakeServer, ScriptedResponse
from harness.local_cluster import REPOSITORY_ROOT, add_node, start_local_cluster
from tests.core.sample_answers import quote_last_sentence
from tests.test_docs import iter_code_blocks

RULES = {"refund": means("The customer asks for a refund.")}
API_KEY = "sk-secret-test-key"

pytestmark = [
    pytest.mark.xdist_group("ray"),
    # Ray's defaults set these deprecated attributes.
    pytest.mark.filterwarnings(
        "ignore:`use_(push_based_shuffle|polars|arrow_tensor_v2)` is deprecated:DeprecationWarning"
    ),
]


@pytest.fixture(scope="module")
def cluster():
    with start_local_cluster(cpu_count=3) as local_cluster:
        yield local_cluster


@pytest.fixture
def create_tickets(cluster):
    import ray.data

    def create_dataset(row_count, get_body=lambda index: f"Ticket {index}"):
        bodies = [get_body(index) for index in range(row_count)]
        return ray.data.from_arrow(pa.table({"id": range(row_count), "body": bodies}))

    return create_dataset


def find_logs_containing(text, cluster):
    files = [file for file in Path(cluster.head_node.get_logs_dir_path()).rglob("*") if file.is_file()]
    return [file.name for file in files if text.encode() in file.read_bytes()]


def test_killed_worker_loses_no_row(create_tickets, tmp_path, request):
    has_postgres = bool(os.environ.get("ADJUDGE_TEST_POSTGRES"))
    ledger_location = request.getfixturevalue("postgres_url") if has_postgres else tmp_path / "ledger.db"
    kill_marker = tmp_path / "killed"

    def answer_refund(state):
        ticket_index = int(state.split()[1])
        (tmp_path / f"worker-{os.getpid()}").touch()
        if ticket_index == 1000:
            with suppress(FileExistsError):
                kill_marker.touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)
        return ticket_index % 3 == 0

    dataset = create_tickets(2000, lambda index: None if index == 7 else f"Ticket {index}")
    with Judge(ScriptedModel({"refund": answer_refund}), ledger=ledger_location, tags={"release": "7"}) as judge:
        rows = judge.decide(dataset, RULES, columns="body", id="id", workers=2).take_all()

    assert kill_marker.exists()
    assert len(list(tmp_path.glob("worker-*"))) >= 2
    assert [row["id"] for row in rows] == list(range(2000))
    assert rows.pop(7)["refund_status"] == "skipped"
    assert all(row["refund"] is (row["id"] % 3 == 0) for row in rows)
    with Ledger(ledger_location) as ledger:
        recorded_decisions = {decision.decision_id: decision for decision in ledger.log()}
        assert ledger.verify().ok
    assert [recorded_decisions[row["refund_decision_id"]].subject for row in rows] == [str(row["id"]) for row in rows]
    assert len({(decision.run, decision.tags["release"]) for decision in recorded_decisions.values()}) == 1
    assert not dataset.context.execution_options.preserve_order


def test_sentence_reaches_output_and_ledger(create_tickets, tmp_path):
    dataset = create_tickets(3, lambda index: f"Hello. Refund order {index}.")
    with Judge(ScriptedModel({"refund": quote_last_sentence}), ledger=tmp_path / "ledger.db") as judge:
        rows = judge.decide(dataset, RULES, columns="body", workers=1).take_all()

    assert [row["refund_supporting_sentence"] for row in rows] == [f"Refund order {index}." for index in range(3)]
    [request] = read_decisions(tmp_path / "ledger.db")[rows[0]["refund_decision_id"]].evidence.requests
    assert request.answers["refund"] == quote_last_sentence(rows[0]["body"])


def crash_process():
    os.kill(os.getpid(), signal.SIGKILL)


class BilledModel(ScriptedModel):
    """Reports a cost of 0.01 for each request of a batch that it completes, and logs that request's state."""

    batch_size = 8

    def __init__(self, billing_log_path, crashing_states=()):
        super().__init__({"refund": True})
        self.billing_log_path, self.crashing_states = billing_log_path, crashing_states

    def estimate(self, request):
        return replace(super().estimate(request), cost=0.01)

    def answer(self, requests):
        if any(request.state in self.crashing_states for request in requests):
            crash_process()
        with self.billing_log_path.open("a") as billing_log:
            billing_log.writelines(f"{request.state}\n" for request in requests)
        return [replace(reply, cost=0.01) for reply in super().answer(requests)]


def read_decisions(ledger_path):
    with Ledger(ledger_path) as ledger:
        assert ledger.verify().ok
        return {decision.decision_id: decision for decision in ledger.log()}


def test_model_crash_fails_only_its_rows(create_tickets, tmp_path):
    model = BilledModel(tmp_path / "billing.log", {"Ticket 50", "Ticket 51"})
    # 106 answers, and up to 12 requests in flight at a crash, which count toward `max_cost`. Replays have no cost.
    judge = Judge(model, ledger=tmp_path / "ledger.db", max_cost=1.185)

    with judge, pytest.warns(RuntimeWarning, match="2 of 108 rows.*worker crashed"):
        rows = judge.decide(create_tickets(108), RULES, columns="body", id="id", workers=1).take_all()

    assert [row["id"] for row in rows] == list(range(108))
    assert [row["id"] for row in rows if row["refund"] is not True] == [50, 51]
    assert sorted(model.billing_log_path.read_text().splitlines()) == sorted(
        row["body"] for row in rows if row["refund"]
    )
    decisions = read_decisions(tmp_path / "ledger.db")
    recorded_decisions = [decisions[row["refund_decision_id"]] for row in rows]
    assert [decision.subject for decision in recorded_decisions] == [str(index) for index in range(108)]
    assert (rows[50]["refund_status"], rows[50]["refund_note"]) == ("failed", recorded_decisions[50].error)
    assert len({decision.run for decision in recorded_decisions}) == 1


@pytest.mark.parametrize("crash_site", ["predicate", "seen_as"])
def test_code_crash_fails_only_its_row(create_tickets, tmp_path, crash_site):
    def get_body(row):
        if row["id"] == 9:
            with (tmp_path / "attempts").open("a") as attempt_log:
                attempt_log.write("x")
            crash_process()
        return row["body"]

    if crash_site == "predicate":
        rules, options = {"refund": RULES["refund"] & get_body}, {"columns": "body"}
    else:
        rules, options = RULES, {"seen_as": get_body}
    model = BilledModel(tmp_path / "billing.log")
    model.script = {"The customer asks for a refund.": True}
    dataset = create_tickets(40, lambda index: f"Ticket {min(index, 20)}")

    with Judge(model, ledger=tmp_path / "ledger.db") as judge, pytest.warns(RuntimeWarning, match="1 of 40"):
        rows = judge.decide(dataset, rules, id="id", workers=1, **options).take_all()

    assert [row["id"] for row in rows if row["refund"] is not True] == [9]
    assert (tmp_path / "attempts").read_text() == "xxx"
    assert model.billing_log_path.read_text().splitlines().count("Ticket 20") == 1
    failure = read_decisions(tmp_path / "ledger.db")[rows[9]["refund_decision_id"]]
    assert (failure.subject, failure.error) == ("9", rows[9]["refund_note"])


class PreloadCrashModel(ScriptedModel):
    def warm(self):
        crash_process()


class UnpickleCrashModel(ScriptedModel):
    def __setstate__(self, state):
        crash_process()


@pytest.mark.parametrize("model_class", [PreloadCrashModel, UnpickleCrashModel])
def test_startup_crash_stops_run(create_tickets, model_class):
    with pytest.raises(ModelUnavailable, match="crashed 3 times at start-up"):
        Judge(model_class()).decide(create_tickets(600), RULES, columns="body", workers=1)


@pytest.mark.skipif(sys.platform != "linux", reason="Reads the initial environment from /proc.")
def test_worker_process_starts_with_telemetry_disabled(create_tickets):
    import ray

    def read_telemetry_setting(_):
        return str(b"ORT_DISABLE_TELEMETRY=1" in Path("/proc/self/environ").read_bytes().split(b"\0"))

    model = ScriptedModel({"refund": lambda state: state == "True"})
    result = Judge(model).decide(create_tickets(1), RULES, seen_as=read_telemetry_setting, workers=1)

    assert ray.get(ray.remote(lambda: os.environ.get("ORT_DISABLE_TELEMETRY")).remote()) is None
    assert [row["refund"] for row in result.take_all()] == [True]


def test_decide_never_starts_ray(create_tickets, monkeypatch):
    dataset = create_tickets(1)
    monkeypatch.setattr("ray.is_initialized", lambda: False)

    with pytest.raises(InputError, match="Ray is not initialized"):
        Judge(ScriptedModel()).decide(dataset, RULES, columns="body")


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded, use of fork:DeprecationWarning")
def test_fork_while_connected(create_tickets, tmp_path):
    with Judge(ScriptedModel({"refund": True}), ledger=tmp_path / "ledger.db") as judge:
        judge.decide(create_tickets(1), RULES, columns="body", workers=1)
        child = multiprocessing.get_context("fork").Process(
            target=judge.decide, args=(pa.table({"body": ["Ticket 1"]}), RULES)
        )
        child.start()
        child.join()

    assert child.exitcode == 0
    assert len(read_decisions(tmp_path / "ledger.db")) == 2


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded, use of fork:DeprecationWarning")
def test_garbage_collection_in_forked_child(create_tickets):
    judge = Judge(ScriptedModel({"refund": True}))
    child = multiprocessing.get_context("fork").Process(target=gc.collect, daemon=True)
    gc.disable()
    try:
        judge.decide(create_tickets(1), RULES, columns="body", workers=1)
        child.start()
    finally:
        gc.enable()
    child.join(60)

    assert child.exitcode == 0
    assert judge.decide(create_tickets(1), RULES, columns="body", workers=1).count() == 1


def test_fork_after_cluster_shutdown():
    script = """
import gc, multiprocessing
from harness.local_cluster import start_local_cluster
with start_local_cluster(cpu_count=1):
    pass
child = multiprocessing.get_context("fork").Process(target=gc.collect)
child.start()
child.join()
raise SystemExit(child.exitcode)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=REPOSITORY_ROOT, check=False).returncode == 0


def test_retry_after_applies_to_all_workers(create_tickets, cluster):
    def is_second_block(request):
        return int(request.state.split()[1]) >= 512

    rejected_requests, both_workers_event = [], threading.Event()

    def reject_request_once(request):
        if not rejected_requests and len(set(map(is_second_block, server.requests))) == 2:
            rejected_requests.append(request)
            both_workers_event.set()
            return ScriptedResponse(429, {"detail": f"Slow down, {API_KEY}."}, {"retry-after": "3"})
        both_workers_event.wait(50)
        server.stop_event.wait(0.1)
        return None

    dataset = create_tickets(1024, lambda index: f"Ticket {index}" if index % 32 == 0 else None)
    with FakeServer(key=API_KEY, responder=reject_request_once) as server:
        result = Judge(SystemOne(server.url, api_key=API_KEY)).decide(dataset, RULES, columns="body", workers=2)

    request_delays = [
        (request.time - rejected_requests[0].time, is_second_block(request)) for request in server.requests
    ]
    assert Counter(row["refund_status"] for row in result.take_all()) == {"decided": 32, "skipped": 992}
    assert [delay for delay, _ in request_delays if 1.5 < delay < 3] == []
    assert {is_in_second_block for delay, is_in_second_block in request_delays if delay >= 3} == {False, True}
    assert find_logs_containing(API_KEY, cluster) == []


def test_workers_share_budget(create_tickets):
    with FakeServer() as server:
        with Judge(SystemOne(server.url)) as judge:
            request_cost = judge.given("One").when(RULES["refund"]).run().evidence.cost
        server.requests.clear()
        judge = Judge(SystemOne(server.url), max_cost=40 * request_cost)

        with pytest.raises(BudgetReached) as error_info:
            judge.decide(create_tickets(1500), RULES, columns="body", workers=2)
        with judge, pytest.raises(BudgetReached):
            judge.each(f"Later {index}" for index in range(40)).where(RULES["refund"]).run()

    billed_count = sum(request.state.startswith("Ticket") for request in server.requests)
    statuses = Counter(row["refund_status"] for row in error_info.value.result.take_all())
    assert 20 <= billed_count <= len(server.requests) <= 40
    assert statuses == {"decided": billed_count, "failed": 1500 - billed_count}


def test_stop_preserves_other_workers_pending_answers(create_tickets):
    first_request_event, rejection_event = threading.Event(), threading.Event()

    def build_response(request):
        ticket_index = int(request.state.split()[1])
        if ticket_index == 0:
            first_request_event.set()
            rejection_event.wait(30)
            time.sleep(2)  # The other worker must finish its block, which emits no observable event.
            return None
        first_request_event.wait(50)
        if ticket_index >= 512:
            rejection_event.set()
        return ScriptedResponse(402)

    with FakeServer(responder=build_response) as server, pytest.raises(ModelUnavailable) as error_info:
        Judge(SystemOne(server.url)).decide(create_tickets(1024), RULES, columns="body", workers=2)

    statuses = Counter(row["refund_status"] for row in error_info.value.result.take_all())
    assert statuses == {"decided": 1, "failed": 1023}


def test_invalid_key_stops_run_and_is_not_logged(create_tickets, cluster):
    with (
        FakeServer(responder=lambda _: ScriptedResponse(401, {"detail": f"{API_KEY} is invalid."})) as server,
        pytest.raises(ModelUnavailable, match="API key is missing or invalid") as error_info,
    ):
        Judge(SystemOne(server.url, api_key=API_KEY)).decide(create_tickets(3000), RULES, columns="body", workers=1)

    assert type(error_info.value) is ModelUnavailable
    assert len(server.requests) < 10
    assert API_KEY not in str(error_info.value)
    assert find_logs_containing("API key is missing or invalid", cluster)
    assert find_logs_containing(API_KEY, cluster) == []


def test_worker_input_error_is_reraised(create_tickets):
    with pytest.raises(InputError, match=r'^DataFrame has no column "text"'):
        Judge(ScriptedModel()).decide(create_tickets(3), RULES, columns="text", workers=1)

    import ray

    assert ray.get(ray.remote(num_cpus=3)(lambda: "No worker reserves a CPU.").remote(), timeout=60)


def test_empty_dataset_returns_empty_dataset(create_tickets):
    assert Judge(ScriptedModel()).decide(create_tickets(0), RULES, columns="body", workers=1).take_all() == []


def test_invalid_job_is_rejected_before_start(create_tickets):
    judge, lock = Judge(ScriptedModel()), threading.Lock()

    with pytest.raises(InputError, match="must be sent to each worker"):
        judge.decide(create_tickets(3), RULES, seen_as=lambda row: lock and row["body"])
    with pytest.raises(InputError, match="workers must be a positive integer"):
        judge.decide(create_tickets(3), RULES, columns="body", workers=0)
    with pytest.raises(InputError, match="cluster has 3"):
        judge.decide(create_tickets(3), RULES, columns="body", cpus_per_worker=4)


def test_documented_example_runs_embedded_model(cluster, tmp_path, monkeypatch):
    (script,) = (
        block for block in iter_code_blocks(REPOSITORY_ROOT / "docs/dataframes.md") if "title" in block.options
    )
    (tmp_path / "example.py").write_text(script.text)
    (tmp_path / "tickets.csv").write_bytes((REPOSITORY_ROOT / "examples/support_desk/tickets.csv").read_bytes())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LEDGER_URL", "ledger.db")
    monkeypatch.setenv("SHARED_DIRECTORY", str(tmp_path))
    monkeypatch.setenv("ADJUDGE_MODEL", "local-fast")

    judged_rows = runpy.run_path("example.py")["judged"].take_all()

    with Judge() as judge:
        expected = judge.decide(pa.table({"body": [row["body"] for row in judged_rows]}), RULES)
    assert [row["refund_probability"] for row in judged_rows] == pytest.approx(
        expected["refund_probability"].to_pylist()
    )
    assert len(read_decisions("ledger.db")) == len(judged_rows)
    assert list(Path("judged").glob("*.parquet"))


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="CPU affinity is available only on Linux.")
def test_worker_loads_model_once_with_assigned_cpus(create_tickets):
    from adjudge.models.local.inference import count_available_cpus

    class CpuCountingModel(ScriptedModel):
        cpu_counts = ()

        def warm(self):
            self.cpu_counts += (count_available_cpus(),)
            self.script = {"refund": self.cpu_counts == (1,)}

    result = Judge(CpuCountingModel()).decide(create_tickets(1100), RULES, columns="body", workers=1)

    assert {row["refund"] for row in result.take_all()} == {True}


@pytest.fixture
def second_node(cluster):
    node = add_node(cluster, num_cpus=0)
    yield
    cluster.remove_node(node)


@pytest.mark.usefixtures("second_node")
def test_local_storage_is_rejected_on_multiple_nodes(create_tickets, tmp_path):
    with pytest.raises(InputError, match=r"SQLite ledger.*postgresql://"):
        Judge(ScriptedModel(), ledger=tmp_path / "ledger.db").decide(create_tickets(3), RULES, columns="body")
    with pytest.raises(InputError, match="cache on disk"):
        Judge(ScriptedModel(), cache=tmp_path / "cache.db").decide(create_tickets(3), RULES, columns="body")
    assert list(tmp_path.iterdir()) == []
