from concurrent.futures import ThreadPoolExecutor

import pytest

import adjudge
from adjudge import (
    InteractiveSession,
    ModelError,
    capture_decisions,
)
from adjudge.testing import ScriptedModel
from tests.templates.sample_rules import DUPLICATE_TEMPLATE, TWO_OUTPUT_TEMPLATE


@pytest.fixture
def snapshot_path(tmp_path):
    return tmp_path / "session.json"


def list_operations(session, snapshot_path):
    return [
        lambda: session.execute("[x] = a"),
        lambda: session.bind(x=1),
        lambda: session.value("ticket"),
        lambda: session.decision_info("ticket"),
        lambda: session.dump(snapshot_path),
    ]


def test_fragments_share_bindings_and_prelude(session, model):
    assert (
        session.execute(f"```\ndef double_number(n):\n    return n * 2\n```\n[n: int] = `1`\n{DUPLICATE_TEMPLATE}")
        is None
    )
    session.execute("[n] := `double_number(n) + duplicate`")

    assert (session.value("n"), len(model.requests)) == (3, 1)
    with pytest.raises(NameError):
        session.value("double_number")


def test_fragment_names_are_sequential_and_unique(session):
    with capture_decisions() as capture:
        session.execute(DUPLICATE_TEMPLATE)
        session.execute(f"\n  {DUPLICATE_TEMPLATE}")
        session.execute(DUPLICATE_TEMPLATE, source_name="cell")

    assert [info.source for info in capture.decisions] == [
        ("<interactive:1>", 1, 1),
        ("<interactive:2>", 2, 3),
        ("cell", 1, 1),
    ]
    with pytest.raises(ValueError, match="cell"):
        session.execute(DUPLICATE_TEMPLATE, source_name="cell")


def test_failure_preserves_completed_statements(session, model):
    model.script["angry"] = ModelError("Service unavailable.")
    with pytest.raises(ModelError):
        session.execute(f"[duplicate] = old\n{TWO_OUTPUT_TEMPLATE}\n[duplicate] = new")

    assert session.value("duplicate") == "old"


def test_settings_are_fixed_at_construction(model):
    adjudge.configure(model=model)
    session = InteractiveSession(threshold=0.01)
    adjudge.configure(model=ScriptedModel())
    session.bind(ticket="T")
    session.execute(TWO_OUTPUT_TEMPLATE)

    assert session.value("angry") is True


def test_closed_session_rejects_operations(session, snapshot_path):
    session.close()
    session.close()

    for operation in (*list_operations(session, snapshot_path), session.__enter__):
        with pytest.raises(RuntimeError, match="closed"):
            operation()


def test_running_session_rejects_operations(session, snapshot_path):
    with ThreadPoolExecutor(1) as executor:
        for operation in (*list_operations(session, snapshot_path), session.close):
            session.bind(operation=operation, executor=executor)
            for fragment in ("`operation()`", "`executor.submit(operation).result()`"):
                with pytest.raises(RuntimeError, match="running"):
                    session.execute(fragment)
