"""The Postgres backend: encodings, lost connections and privileges."""

from urllib.parse import quote, urlsplit
from uuid import uuid4

import pytest

from adjudge import ErasureUnfinished, Judge, Ledger, LedgerError
from adjudge.testing import ScriptedModel
from tests.ledger.sample_rules import create_ledger_judge, get_ledger_error, judge_tickets, open_sql_executor


@pytest.fixture
def latin1_url(postgres_url):
    database_name = f"adjudge_test_{uuid4().hex}"
    with open_sql_executor(postgres_url) as execute_sql:
        execute_sql(f"CREATE DATABASE {database_name} ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0")
        yield urlsplit(postgres_url)._replace(path=f"/{database_name}").geturl()
        execute_sql(f"DROP DATABASE {database_name} WITH (FORCE)")


def test_latin1_database_is_rejected_before_any_request(latin1_url):
    model = ScriptedModel({"refund": 0.95})
    with Judge(model, ledger=latin1_url) as judge, pytest.raises(LedgerError, match="encoding is LATIN1"):
        judge.warm()

    with Ledger(latin1_url) as ledger, pytest.raises(LedgerError, match="encoding is LATIN1"):
        ledger.head()
    assert model.requests == []


TERMINATE_OTHER_BACKENDS_SQL = (
    "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
    "WHERE datname = current_database() AND pid <> pg_backend_pid()"
)


def test_dropped_idle_connection_reconnects(postgres_url):
    with create_ledger_judge(postgres_url) as judge, open_sql_executor(postgres_url) as execute_sql:
        judge_tickets(judge)
        execute_sql(TERMINATE_OTHER_BACKENDS_SQL)
        judge_tickets(judge)

        assert judge.engine.ledger.verify().records == 8


def test_connection_loss_during_commit_raises(postgres_url):
    with create_ledger_judge(postgres_url) as judge, open_sql_executor(postgres_url) as execute_sql:
        judge_tickets(judge)
        execute_sql(
            "CREATE FUNCTION terminate_backend() RETURNS trigger LANGUAGE plpgsql AS "
            "'BEGIN PERFORM pg_terminate_backend(pg_backend_pid()); PERFORM pg_sleep(5); RETURN NEW; END'"
        )
        execute_sql("CREATE TRIGGER terminate_backend AFTER INSERT ON verdicts EXECUTE FUNCTION terminate_backend()")

        assert "Check the server" in get_ledger_error(judge)
        assert judge.engine.ledger.verify().records == 4


def test_erasure_without_vacuum_privilege_is_unfinished(postgres_url):
    role = f"adjudge_test_{uuid4().hex}"
    role_url = f"{postgres_url}{'&' if '?' in postgres_url else '?'}options={quote(f'-c role={role}')}"
    statistics_sql = "SELECT 1 FROM pg_stats WHERE schemaname = 'adjudge' AND most_common_vals::text ~ 'ann@'"
    with create_ledger_judge(postgres_url) as judge:
        judge_tickets(judge)
    with open_sql_executor(postgres_url) as execute_sql:
        execute_sql(f"CREATE ROLE {role}")
        try:
            execute_sql(f"GRANT USAGE ON SCHEMA adjudge TO {role}")
            execute_sql(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA adjudge TO {role}")
            execute_sql("ANALYZE")
            with Ledger(role_url) as ledger, pytest.raises(ErasureUnfinished, match="user who owns"):
                ledger.erase(owner="ann@example.com")
            assert execute_sql(statistics_sql).fetchall()
        finally:
            execute_sql(f"DROP OWNED BY {role}")
            execute_sql(f"DROP ROLE {role}")

        with Ledger(postgres_url) as ledger:
            assert ledger.erase(owner="ann@example.com").erased == 2
        assert not execute_sql(statistics_sql).fetchall()
