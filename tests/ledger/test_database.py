"""An unusable database raises a clear error, and no unrecorded result is returned."""

import socket
import traceback

import pytest

from adjudge import AdjudgeError, InputError, Judge, LedgerError, ModelError
from adjudge.testing import ScriptedModel
from tests.ledger.sample_rules import (
    REFUND_RULE,
    create_ledger_judge,
    get_ledger_error,
    judge_tickets,
    open_sql_executor,
)


def test_invalid_unicode_raises_model_error(tmp_path):
    with Judge(ScriptedModel({"refund": 0.95}, name="\udcff"), ledger=tmp_path / "ledger.db") as judge:
        expression = judge.given("text").when(REFUND_RULE)
        with pytest.raises(ModelError, match="valid Unicode"):
            expression.run()


def test_foreign_database_is_rejected_unchanged(tmp_path):
    with open_sql_executor(path := str(tmp_path / "shop.db")) as execute_sql, create_ledger_judge(path) as judge:
        execute_sql("CREATE TABLE orders (id)")

        assert "not a ledger" in get_ledger_error(judge)
        assert execute_sql("SELECT name FROM sqlite_master").fetchall() == [("orders",)]


def test_newer_format_is_rejected_by_open_writer(judge, ledger, ledger_location):
    judge_tickets(judge)
    with open_sql_executor(ledger_location) as execute_sql:
        execute_sql("UPDATE ledger_format SET version = 99")

    assert "format version 99" in get_ledger_error(judge)
    with pytest.raises(LedgerError, match="Upgrade adjudge"):
        ledger.head()


def test_read_does_not_create_ledger(ledger, tmp_path):
    for read_ledger in (ledger.verify, ledger.head, lambda: list(ledger.log()), lambda: ledger.erase(owner="ann")):
        with pytest.raises(InputError, match="There is no ledger"):
            read_ledger()

    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://ann:hunter2@127.0.0.1:{port}/db",
        "postgresql+psycopg://ann:hunter2@127.0.0.1:{port}/db",
        "postgresql://127.0.0.1:{port}/db?password=hunter2",
        "postgresql://127.0.0.1:{port}/db?password=a&hunter2",
        "postgresql://ann:a@hunter2@127.0.0.1:{port}/db",
        "postgresql://ann:a/hunter2@127.0.0.1:{port}/db",
        "postgresql://ann:%zzhunter2@127.0.0.1:{port}/db",
        "postgresql://127.0.0.1:hunter2",
        "postgresql:/ann:hunter2@127.0.0.1:{port}/db",
        "postgresql//ann:hunter2@127.0.0.1:{port}/db",
        "ann:hunter2@127.0.0.1/db",
        "hunter2\0",
        "mysql://ann:hunter2@127.0.0.1/db",
        "host=127.0.0.1 password=hunter2",
    ],
)
def test_errors_omit_password(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket() as closed_port_socket:
        closed_port_socket.bind(("127.0.0.1", 0))
        with pytest.raises(AdjudgeError) as exc_info:
            create_ledger_judge(url.format(port=closed_port_socket.getsockname()[1])).warm()

    assert "hunter2" not in "".join(traceback.format_exception(exc_info.value))
    assert list(tmp_path.iterdir()) == []
