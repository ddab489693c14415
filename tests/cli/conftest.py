import pytest

from harness.fake_server import FakeServer
from tests.cli.shell import Shell


@pytest.fixture
def adjudge(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return Shell(capsys)


@pytest.fixture
def server(monkeypatch):
    """Serve the default model on loopback. P(yes) is 0.6 for "maybe", 0.97 for "money", and otherwise 0.02."""

    def answer_question(state, question):
        text = str(state)
        if question["type"] == "noul":
            return 0.6 if "maybe" in text else 0.97 if "money" in text else 0.02
        return list(question["criteria"])[-1] if question["type"] == "choice" else 1

    with FakeServer(answers=answer_question) as fake_server:
        monkeypatch.setenv("ADJUDGE_MODEL", "typesafe/jev-latest")
        monkeypatch.setenv("TYPESAFE_BASE_URL", fake_server.url)
        monkeypatch.setenv("TYPESAFE_API_KEY", "ts-secret-key")
        yield fake_server


@pytest.fixture
def tickets(tmp_path):
    path = tmp_path / "tickets.csv"
    path.write_text(
        "id,subject,body\n007,Refund,I want my money back\n008,Login,I forgot my password\n"
        "009,Hm,maybe later\n010,Empty,  \n"
    )
    return path
