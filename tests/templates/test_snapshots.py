import hashlib
import json
import random
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest

from adjudge import (
    UNCERTAIN,
    InputError,
    InteractiveSession,
    SessionDumpError,
    SessionLoadError,
)
from adjudge.testing import ScriptedModel
from tests.templates.sample_rules import (
    DUPLICATE_TEMPLATE,
    TAGS_TEMPLATE,
    TEAM_TEMPLATE,
    TWO_OUTPUT_TEMPLATE,
    URGENCY_TEMPLATE,
    Opaque,
    Team,
)

V1_SNAPSHOT_PATH = Path(__file__).parents[1] / "stored/v1/snapshot.json"
UNCERTAIN_OUTPUTS_TEMPLATE = ">> <ticket> is [claim: Truth].\nIs it a duplicate? [duplicate: Judgment[bool]]"
SERIALIZABLE_VALUES = [
    *(None, True, 2**80, -0.0, float("inf"), "\ud800é", b"\0\xff", Decimal("1.50"), UUID(int=1), UNCERTAIN),
    *(date(2020, 1, 2), time(1, 2, tzinfo=UTC), timedelta(-1, 2, 3), [1, (2.0, {3}, frozenset("a"))], {(1, 2): {}}),
    *(datetime(2020, 10, 25, 1, 30, fold=1, tzinfo=ZoneInfo("Europe/London")), bytearray(b"a"), range(1, 9, 2)),
]


@pytest.fixture
def snapshot_path(tmp_path):
    return tmp_path / "session.json"


def test_snapshot_preserves_evidence(session, model, snapshot_path):
    model.script |= {"tags.money": 0.9, "tags.parcels": 0.1}
    session.execute(
        f"{TWO_OUTPUT_TEMPLATE}\n{TEAM_TEMPLATE}\n{TAGS_TEMPLATE}\n{URGENCY_TEMPLATE}\n"
        f"{UNCERTAIN_OUTPUTS_TEMPLATE}\n[team_info] = `decision_info('team')`"
    )
    unused_model = ScriptedModel()

    assert session.dump(str(snapshot_path)) == snapshot_path
    loaded_session = InteractiveSession.load(snapshot_path, model=unused_model)

    for name in ("angry", "team", "tags", "urgency", "claim", "duplicate", "team_info"):
        assert loaded_session.value(name) == session.value(name)
        assert loaded_session.decision_info(name) == session.decision_info(name)
    assert loaded_session.value("duplicate").explain() == session.value("duplicate").explain()
    assert loaded_session.decision_info("angry").matches_inputs(ticket="Charged twice.")
    assert unused_model.requests == []
    assert snapshot_path.read_text().count(session.decision_info("claim").request_fingerprint) == 1


@pytest.mark.parametrize("value", SERIALIZABLE_VALUES, ids=ascii)
def test_value_round_trips(session, snapshot_path, value):
    session.bind(x=value)

    assert repr(InteractiveSession.load(session.dump(snapshot_path)).value("x")) == repr(value)


def test_snapshot_preserves_types_names_and_mutation_detection(session, model, snapshot_path):
    model.script |= {"tags.money": 0.9, "tags.parcels": 0.1}
    session.execute(f"[counts: dict[str, tuple[int, ...] | None]] = `{{}}`\n{TAGS_TEMPLATE}")
    loaded_session = InteractiveSession.load(session.dump(snapshot_path), model=model)

    loaded_session.execute(f"[counts] := `{{'a': (1, 2), 'b': None}}`\n`tags.clear()`\n{DUPLICATE_TEMPLATE}")

    assert loaded_session.decision_info("tags") is None
    assert loaded_session.decision_info("duplicate").source.path == "<interactive:2>"
    for statement in ("[counts] := `{'a': ('1',)}`", "[tags] := `['other']`"):
        with pytest.raises(TypeError):
            loaded_session.execute(statement)


def test_dump_lists_unserializable_names_and_preserves_file(session, snapshot_path):
    original_content, aliased_list, cyclic_list = session.dump(snapshot_path).read_bytes(), [], []
    cyclic_list.append(cyclic_list)
    session.bind(
        opaque=[Opaque()],
        member=Team.BILLING,
        function=len,
        cycle=cyclic_list,
        first=aliased_list,
        second=(aliased_list,),
    )
    session.execute("```\nprelude_name = 1\n```\n[numbers: list[int]] = `[]`\n`numbers.append('text')`")

    with pytest.raises(SessionDumpError) as exc_info:
        session.dump(snapshot_path)

    for name in ("opaque", "member", "function", "cycle", "second", "prelude_name", "numbers"):
        assert f'"{name}"' in str(exc_info.value)
    assert isinstance(exc_info.value, InputError)
    assert (snapshot_path.read_bytes(), list(snapshot_path.parent.iterdir())) == (original_content, [snapshot_path])


def test_snapshot_is_private_and_omits_api_key(server, snapshot_path):
    snapshot_path.touch(mode=0o644)
    with InteractiveSession(model="typesafe/jev-latest") as session:
        session.bind(ticket="T")
        session.execute(UNCERTAIN_OUTPUTS_TEMPLATE)
        session.dump(snapshot_path)

    assert snapshot_path.stat().st_mode & 0o777 == 0o600
    assert "a-key-for" not in snapshot_path.read_text()
    assert server.url not in snapshot_path.read_text()


def test_error_names_invalid_path(session, tmp_path):
    missing_path = tmp_path / "missing" / "session.json"

    with pytest.raises(SessionDumpError, match="missing"):
        session.dump(missing_path)
    with pytest.raises(SessionLoadError, match="missing"):
        InteractiveSession.load(missing_path)


def test_version_1_snapshot_loads():
    session = InteractiveSession.load(V1_SNAPSHOT_PATH)

    assert [session.value(name) for name in ("angry", "team", "tags")] == [False, "billing", ["money"]]
    assert session.value("claim") is UNCERTAIN
    assert session.value("duplicate").evidence.judgments[-1].probability == 0.95
    assert repr(session.value("values")) == repr(SERIALIZABLE_VALUES)
    assert session.decision_info("urgency").rubric == {0: "Low", 1: "Medium", 2: "High"}
    assert session.decision_info("angry").matches_inputs(
        ticket={"body": "Charged twice.", "on": date(2020, 1, 2), "sums": [Decimal("1.5"), 2, 0.5]}
    )


def test_truncated_or_modified_snapshot_is_rejected(snapshot_path):
    content, rng = V1_SNAPSHOT_PATH.read_bytes(), random.Random(1)
    offsets = [offset for offset, byte in enumerate(content) if chr(byte).isalnum()]

    for offset in rng.sample(offsets, 50):
        for corrupt_content in (content[:offset], content[:offset] + b"_" + content[offset + 1 :]):
            snapshot_path.write_bytes(corrupt_content)
            with pytest.raises(SessionLoadError):
                InteractiveSession.load(snapshot_path)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"version": 3}, "Upgrade adjudge"), ({"version": True}, "corrupt"), ({"format": "x"}, "not a")],
)
def test_unsupported_format_is_rejected(snapshot_path, overrides, message):
    snapshot_path.write_text(json.dumps(json.loads(V1_SNAPSHOT_PATH.read_text()) | overrides))

    with pytest.raises(SessionLoadError, match=message):
        InteractiveSession.load(snapshot_path)


@pytest.mark.parametrize(
    "overrides",
    [
        {"value": "text"},
        {"value": True},
        {"value": ["os.system", "true"]},
        {"type": ["os.system"]},
        {"info": ["DecisionInfo", [99, 0]]},
        {"info": ["DecisionInfo", [2, 0]]},
    ],
)
def test_inconsistent_snapshot_with_valid_checksum_is_rejected(snapshot_path, overrides):
    def write_checksummed_snapshot(document):
        document["checksum"] = hashlib.sha256(json.dumps(document["content"]).encode()).hexdigest()
        snapshot_path.write_text(json.dumps(document))
        return snapshot_path

    document = json.loads(V1_SNAPSHOT_PATH.read_text())
    assert InteractiveSession.load(write_checksummed_snapshot(document)).value("angry") is False
    document["content"]["bindings"]["angry"] |= overrides

    with pytest.raises(SessionLoadError, match="was not loaded"):
        InteractiveSession.load(write_checksummed_snapshot(document))
