import runpy
import textwrap

import pytest

from adjudge import InteractiveSession, Judge
from adjudge.testing import ScriptedModel
from harness.fake_server import FakeServer


@pytest.fixture
def model():
    return ScriptedModel({"duplicate": 0.95, "angry": 0.05, "claim": 0.95, "team": "billing", "urgency": 1})


@pytest.fixture
def judge(model):
    with Judge(model) as judge:
        yield judge


@pytest.fixture
def session(judge):
    with InteractiveSession(judge=judge) as session:
        session.bind(ticket="Charged twice.")
        yield session


@pytest.fixture
def server(monkeypatch):
    with FakeServer() as server:
        monkeypatch.setenv("TYPESAFE_BASE_URL", server.url)
        monkeypatch.setenv("TYPESAFE_API_KEY", "a-key-for-the-fake-server")
        yield server


@pytest.fixture
def query_file(tmp_path):
    return tmp_path / "queries.py"


@pytest.fixture
def define_query(judge, query_file):
    """Return a function that defines a query of `ticket` in `query_file`. Its template starts at line 4, column 5."""

    def load_query(template, *, prefix="r", module_globals=None, **options):
        body = textwrap.indent(template, "    ")
        source = f'@decorator\ndef query(ticket):\n    {prefix}"""kedi\n{body}\n    """\n'
        query_file.write_text(source, encoding="utf-8")
        return runpy.run_path(str(query_file), {"decorator": judge.query(**options), **(module_globals or {})})["query"]

    return load_query
