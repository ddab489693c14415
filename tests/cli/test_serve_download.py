from pathlib import Path

import pytest

from adjudge.models.local import LocalModel


def test_download_uses_embedded_default_model(adjudge, monkeypatch):
    monkeypatch.setenv("ADJUDGE_MODEL", "local-fast")

    assert adjudge("download --json").json["model"] == LocalModel("local-fast").version()


@pytest.mark.parametrize(("flags", "source"), [("", None), ("--model local-fast", "local-fast")])
def test_multilingual_flag_selects_multilingual_models(adjudge, monkeypatch, tmp_path, flags, source):
    monkeypatch.setenv("ADJUDGE_HOME", str(tmp_path))
    monkeypatch.setattr(LocalModel, "download", lambda _: tmp_path)

    assert (
        adjudge(f"download --multilingual --json {flags}").json["model"]
        == LocalModel(source, multilingual=True).version()
    )


@pytest.mark.parametrize("model", ["local/owner/name", "typesafe/jev-latest"])
def test_multilingual_flag_rejects_other_models(adjudge, model):
    result = adjudge(f"download --multilingual --model {model}")

    assert result.exit_code == 2
    assert "requires --model local or --model local-fast" in result.err


def test_directory_does_not_shadow_fast_model(adjudge, tickets):
    Path("local-fast").mkdir()

    assert adjudge("run tickets.csv --column body --when Refund. --model local-fast --plan").exit_code == 0
