import os
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit
from uuid import uuid4

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

_CONFIG_VARIABLES = ("ADJUDGE_MODEL", "ADJUDGE_LEDGER", "ADJUDGE_API_KEY")
_PROVIDER_PREFIXES = ("TYPESAFE_", "OPENROUTER_", "OPENAI_")


@pytest.fixture(autouse=True)
def _isolate_settings(monkeypatch, tmp_path_factory):
    """Isolate each test from the developer's API keys and output digests, and reset the default judge."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))
    for name in [name for name in os.environ if name in _CONFIG_VARIABLES or name.startswith(_PROVIDER_PREFIXES)]:
        monkeypatch.delenv(name)
    monkeypatch.setattr("adjudge.judge._default_judge", None)


@pytest.fixture
def postgres_url() -> Iterator[str]:
    """A new, empty database on the server that ADJUDGE_TEST_POSTGRES names."""
    if not (server_url := os.environ.get("ADJUDGE_TEST_POSTGRES")):
        pytest.skip("No Postgres server: set ADJUDGE_TEST_POSTGRES to the URL of one.")
    import psycopg

    database_name = f"adjudge_test_{uuid4().hex}"
    with psycopg.connect(server_url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {database_name}")
    yield urlsplit(server_url)._replace(path=f"/{database_name}").geturl()
    with psycopg.connect(server_url, autocommit=True) as connection:
        connection.execute(f"DROP DATABASE {database_name} WITH (FORCE)")


@pytest.fixture(params=["sqlite", "postgres"])
def ledger_location(request: pytest.FixtureRequest, tmp_path: Path) -> str:
    """A path or URL for a new ledger, parametrized by database."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return str(tmp_path / "ledger.db")
