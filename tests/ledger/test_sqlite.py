"""The SQLite backend: permissions, disk and lock errors, and journal modes."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from adjudge import Judge, Ledger, LedgerError, StorageError
from adjudge.core.questions import NoulAnswer, Passage
from adjudge.testing import ScriptedModel
from tests.ledger.sample_rules import (
    REFUND_RULE,
    TICKETS,
    create_ledger_judge,
    get_ledger_error,
    get_subject_ids,
    judge_tickets,
    open_sql_executor,
)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture
def ledger_path(tmp_path):
    path = tmp_path / "evidence" / "ledger.db"
    with create_ledger_judge(path, cache=path.with_name("cache.db")) as judge:
        judge_tickets(judge)
    yield path
    with suppress(FileNotFoundError):
        path.parent.chmod(0o700)


@pytest.mark.parametrize(("file_mode", "directory_mode"), [(0o400, 0o700), (0o600, 0o500), (0o400, 0o500)])
def test_read_only_ledger_is_readable_and_unchanged(ledger_path, file_mode, directory_mode):
    ledger_path.chmod(file_mode)
    ledger_path.parent.chmod(directory_mode)
    original_contents = read_files(ledger_path.parent)

    with Ledger(ledger_path) as ledger:
        decision = ledger.why(subject="T-1").decision
        assert ledger.verify().ok
        for write_ledger in (
            lambda: ledger.erase(subject="T-1"),
            lambda: ledger.review(decision.decision_id, "refund", False),
            lambda: ledger.record([decision]),
        ):
            with pytest.raises(LedgerError, match="read-only, so nothing was changed"):
                write_ledger()
        assert read_files(ledger_path.parent) == original_contents


def test_read_only_copy_reads_wal_without_checkpoint(ledger_path, tmp_path):
    copy_path = tmp_path / "copy.db"
    with create_ledger_judge(ledger_path) as judge:
        judge_tickets(judge, [("T-5", None, "Late, 0.5")])
        for suffix in ("", "-wal"):
            Path(shutil.copy(f"{ledger_path}{suffix}", f"{copy_path}{suffix}")).chmod(0o400)
    original_contents = copy_path.read_bytes()

    with Ledger(copy_path) as ledger:
        assert get_subject_ids(ledger.log())[-1] == "T-5"
    assert copy_path.read_bytes() == original_contents


def test_read_only_ledger_reads_later_decisions(ledger_path):
    ledger_path.chmod(0o400)
    with Ledger(ledger_path) as ledger:
        assert ledger.verify().records == len(TICKETS)
        ledger_path.chmod(0o600)
        with create_ledger_judge(ledger_path) as judge:
            judge_tickets(judge, [("T-5", None, "Late, 0.5")])

        assert ledger.verify().records == len(TICKETS) + 1


def test_write_succeeds_after_permissions_are_restored(ledger_path):
    ledger_path.parent.chmod(0o500)
    with Ledger(ledger_path) as ledger:
        with pytest.raises(LedgerError, match="read-only"):
            ledger.erase(subject="T-1")
        ledger_path.parent.chmod(0o700)

        assert ledger.erase(subject="T-1").erased == 1


def test_inaccessible_cache_aborts_erasure(ledger_path, monkeypatch):
    def deny_cache_access(path, *, original_stat=os.stat, **options):  # chmod would not restrict root.
        if str(path).endswith("cache.db"):
            raise PermissionError(13, "Permission denied")
        return original_stat(path, **options)

    monkeypatch.setattr(os, "stat", deny_cache_access)
    with Ledger(ledger_path) as ledger:
        with pytest.raises(StorageError, match=r"cache\.db: Permission denied"):
            ledger.erase(subject="T-1")
        assert "T-1" in get_subject_ids(ledger.log())


def test_full_disk_stops_stream_at_recorded_rows(ledger_path):
    streamed_ids = []
    with create_ledger_judge(ledger_path) as judge:
        with judge.engine.ledger.database.open_transaction() as transaction:
            transaction.execute("PRAGMA max_page_count = 400")
        outcomes = judge.each(f"Row {index}, 0.5" for index in range(5000)).ask(refund=REFUND_RULE).stream()
        with pytest.raises(LedgerError, match="Free some disk space"):
            streamed_ids.extend(outcome.decision_id for outcome in outcomes)

    with Ledger(ledger_path) as ledger:
        assert set(streamed_ids) <= {decision.decision_id for decision in ledger.log()}
        assert ledger.verify().ok


def test_lock_timeout_is_reported_and_recoverable(ledger_path, monkeypatch):
    monkeypatch.setattr("adjudge.storage.sqlite.BUSY_TIMEOUT_SECONDS", 0.05)
    with create_ledger_judge(ledger_path) as judge:
        with open_sql_executor(str(ledger_path)) as execute_sql:
            execute_sql("BEGIN IMMEDIATE")
            assert "Another program has held its lock" in get_ledger_error(judge)

        assert judge.given("Money, 0.95").when(REFUND_RULE).run().value is True


@pytest.mark.parametrize("intact_byte_count", [0, 100, 4096])
def test_corrupted_file_is_rejected_unchanged(ledger_path, intact_byte_count):
    original_bytes = ledger_path.read_bytes()
    corrupted_bytes = original_bytes[:intact_byte_count].ljust(len(original_bytes), b"x")
    ledger_path.write_bytes(corrupted_bytes)

    with create_ledger_judge(ledger_path) as judge:
        assert "is corrupted" in get_ledger_error(judge)
        assert not judge.engine.ledger.verify().ok
    assert ledger_path.read_bytes() == corrupted_bytes


def test_deleted_file_rejects_writes(ledger_path):
    with create_ledger_judge(ledger_path) as judge:
        judge.warm()
        shutil.rmtree(ledger_path.parent)

        assert "deleted or replaced" in get_ledger_error(judge)


def mock_file_system(monkeypatch, directory, file_system):
    mounts = [(os.sep, "ext4"), (str(directory.resolve()), file_system)]
    partitions = [
        SimpleNamespace(mountpoint=path, fstype=file_system_type, opts="rw") for path, file_system_type in mounts
    ]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: partitions)


def record_tickets_with_cache(directory):
    model = ScriptedModel({"refund": lambda text: NoulAnswer(0.95, Passage(text, 1, 2))})
    with Judge(model, ledger=directory / "ledger.db", cache=directory / "cache.db") as judge:
        judge_tickets(judge, [("T-1", "zoe@example.com", "A zebra."), ("T-2", "bob@example.com", "A horse.")])


def read_journal_modes(directory):
    modes = set()
    for name in ("ledger.db", "cache.db"):
        with open_sql_executor(str(directory / name)) as execute_sql:
            modes.update(execute_sql("PRAGMA journal_mode").fetchone())
    return modes


@pytest.mark.parametrize(
    ("file_system", "expected"), [("ext4", "wal"), ("nfs4", "delete"), ("cifs", "delete"), ("fuse.sshfs", "delete")]
)
def test_journal_mode_follows_file_system(tmp_path, monkeypatch, file_system, expected):
    mock_file_system(monkeypatch, tmp_path, file_system)

    record_tickets_with_cache(tmp_path)

    assert read_journal_modes(tmp_path) == {expected}


def test_erase_works_after_move_to_network_file_system(tmp_path, monkeypatch):
    record_tickets_with_cache(tmp_path)
    mock_file_system(monkeypatch, tmp_path, "nfs")

    with Ledger(tmp_path / "ledger.db") as ledger:
        assert ledger.erase(owner="zoe@example.com").erased == 1
        assert ledger.verify().ok

    contents = b"".join(map(Path.read_bytes, tmp_path.iterdir()))
    assert (b"zebra" in contents, b"horse" in contents) == (False, True)
    assert read_journal_modes(tmp_path) == {"delete"}
