"""Unusable storage is detected before any billable request is sent."""

import asyncio
import sqlite3
from contextlib import closing

import pandas as pd
import pytest

from adjudge import Fixture, Judge, Ledger, LedgerError, StorageError, configure, means, query
from adjudge.cli import main
from adjudge.testing import ScriptedModel

urgent_rule = means("It is urgent.")
TEXTS = [f"message {index}" for index in range(20)]


async def await_expression(expression):
    return await expression


@query
def is_urgent(text: str) -> bool:
    """kedi
    >> It is [urgent: bool] that <text> is urgent.
    = `urgent`
    """
    raise NotImplementedError


FRONT_ENDS = {
    "given": lambda judge: judge.given("text").when(urgent_rule).run(),
    "await": lambda judge: asyncio.run(await_expression(judge.given("text").when(urgent_rule))),
    "each": lambda judge: judge.each(TEXTS).where(urgent_rule).run(),
    "stream": lambda judge: next(judge.each(TEXTS).where(urgent_rule).stream()),
    "decide": lambda judge: judge.decide(pd.DataFrame({"body": TEXTS}), {"urgent": urgent_rule}),
    "grade": lambda judge: judge.grade(urgent_rule, [Fixture(text, True) for text in TEXTS]),
}


class CountingLedger(Ledger):
    """Counts the checks, which are commits of no decisions."""

    check_count = 0

    def record(self, decisions):
        self.check_count += not decisions
        return super().record(decisions)


@pytest.fixture
def model():
    return ScriptedModel({"It is urgent.": 0.99})


@pytest.mark.parametrize("setting", ["ledger", "cache"])
@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_unusable_path_sends_no_request(tmp_path, model, setting, front_end):
    (tmp_path / "file").touch()

    with Judge(model, **{setting: tmp_path / "file" / "x.db"}) as judge, pytest.raises(StorageError):
        FRONT_ENDS[front_end](judge)

    assert model.requests == []


@pytest.mark.parametrize("setting", ["ledger", "cache"])
def test_unusable_path_blocks_template_request(tmp_path, model, setting):
    (tmp_path / "file").touch()
    configure(model, **{setting: tmp_path / "file" / "x.db"})

    with pytest.raises(StorageError):
        is_urgent("text")

    assert model.requests == []


@pytest.mark.parametrize("command", ["serve --port 0", "grade in.csv --when Urgent. --label label"])
def test_command_stops_on_unusable_ledger(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    (tmp_path / "in.csv").write_text("body,label\nNow!,yes\nLater.,no\n")

    assert main([*command.split(), "--ledger", "file/ledger.db"]) == 3
    assert "ledger.db" in capsys.readouterr().err


def test_ledger_is_checked_once(tmp_path, model):
    async def judge_texts_concurrently(judge):
        await asyncio.gather(*(judge.given(text).when(urgent_rule) for text in TEXTS))
        await judge.each(TEXTS).where(urgent_rule)

    ledger = CountingLedger(tmp_path / "ledger.db")
    with Judge(model, ledger=ledger) as judge:
        asyncio.run(judge_texts_concurrently(judge))

    assert ledger.check_count == 1


def test_locked_ledger_does_not_block_event_loop(tmp_path, model):
    async def unlock_ledger_while_judging(judge, connection):
        task = asyncio.ensure_future(judge.given("text").when(urgent_rule))
        for _ in range(3):
            await asyncio.sleep(0)
        assert (task.done(), model.requests) == (False, [])
        connection.execute("ROLLBACK")
        return await task

    path = tmp_path / "ledger.db"
    with Ledger(path) as ledger:
        ledger.record(())
    with closing(sqlite3.connect(path, autocommit=True)) as connection, Judge(model, ledger=path) as judge:
        connection.execute("BEGIN IMMEDIATE")
        assert asyncio.run(unlock_ledger_while_judging(judge, connection)).value is True


def test_failed_commit_stops_requests_until_ledger_recovers(tmp_path, model):
    path = tmp_path / "ledger.db"
    with Judge(model, ledger=path) as judge:
        expression = judge.given("text").when(urgent_rule)
        expression.run()
        with closing(sqlite3.connect(path, autocommit=True)) as connection:
            connection.execute("UPDATE ledger_format SET version = version + 100")
            for _ in range(3):
                with pytest.raises(LedgerError):
                    expression.run()
            assert len(model.requests) == 2
            connection.execute("UPDATE ledger_format SET version = version - 100")

        assert expression.run().value is True
