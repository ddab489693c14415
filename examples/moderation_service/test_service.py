"""These tests replay answers.json, so they load no model."""

import importlib

import pytest
import service
from fastapi.testclient import TestClient

from adjudge import Judge, ModelError
from adjudge.testing import ScriptedModel

POLITE = "Thanks, this recipe worked well for me."
INSULT = "You are a stupid idiot and nobody likes you."
ADVERT = "Buy cheap watches now, 90% off at our online store!"
BORDERLINE = "I bought mine at Hartley's, they have a sale on."


@pytest.fixture
def client(tmp_path, monkeypatch):
    monkeypatch.setenv("MODERATION_LEDGER", str(tmp_path / "moderation.db"))
    monkeypatch.setenv("MODERATION_KEY", "test-key")
    with TestClient(importlib.reload(service).app, headers={"Authorization": "Bearer test-key"}) as client:
        yield client


def post_comment(client, text, id="c1", author="u1"):
    return client.post("/comments", json={"id": id, "author": author, "text": text})


@pytest.mark.parametrize(
    ("text", "action"), [(POLITE, "publish"), (INSULT, "reject"), (ADVERT, "reject"), (BORDERLINE, "hold")]
)
def test_comment_action(client, text, action):
    assert post_comment(client, text).json()["action"] == action


def test_decision_is_explained(client):
    result = post_comment(client, INSULT).json()

    explanation = client.get("/comments/c1/why").text

    assert result["decision_id"] in explanation
    assert "breaks_the_rules: true" in explanation


def test_erasure_removes_only_author(client, tmp_path):
    post_comment(client, INSULT, id="c1", author="u1")
    post_comment(client, POLITE, id="c2", author="u2")

    assert client.delete("/authors/u1").json() == {"erased": 1}

    assert [client.get(f"/comments/{id}/why").status_code for id in ("c1", "c2")] == [404, 200]
    stored_bytes = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert (INSULT.encode() in stored_bytes, POLITE.encode() in stored_bytes) == (False, True)
    assert service.ledger.verify().ok


def test_outage_returns_503(client, monkeypatch):
    monkeypatch.setattr(service, "judge", Judge(ScriptedModel({"insult": ModelError("It is down.")})))

    assert post_comment(client, POLITE).status_code == 503


def test_blank_comment_and_wrong_key_are_rejected(client):
    assert [post_comment(client, blank).status_code for blank in ("  ", "\x1f")] == [422, 422]
    assert client.delete("/authors/u1", headers={"Authorization": "Bearer wrong"}).status_code == 401
