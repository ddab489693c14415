"""Internal names that are stored in users' files. The expected values come from format version 1."""

import json
import shutil
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import pytest
import safetensors.numpy
from frozendict import frozendict

from adjudge import (
    UNCERTAIN,
    Decided,
    Decision,
    Evidence,
    Fixture,
    InteractiveSession,
    Judge,
    Ledger,
    Policy,
    Recorded,
    Uncertain,
    capture_decisions,
    choose_from,
    means,
    scale,
)
from adjudge.core.fingerprints import compute_fingerprint
from adjudge.core.policy import Goal, Guarantee, RulePolicy
from adjudge.models.learned.head import ClassifierHead
from adjudge.testing import ScriptedModel

VERSION_1_DIRECTORY = Path(__file__).with_name("v1")
REFUND = means("The customer asks for a refund.").named("refund")
TEAM = choose_from(["billing", "bugs"], by="Which team?")
URGENCY = scale("How urgent?", ["Low", "High"])
# Every threshold is explicit, so that a change of default does not change the expected fingerprints.
POLICY = Policy.of(yes_above=0.9, no_below=0.1, choice_confidence=0.5, score_confidence=0.5)
ANSWERS = {"refund": 0.99, "rude": 0.5, "team": "billing", "urgency": 1}


def read_json(filename):
    return json.loads((VERSION_1_DIRECTORY / filename).read_bytes())


def compute_value_fingerprints():
    values = {
        "text": "Größe",
        "scalars": (None, True, 7, 0.5, b"\x00", Decimal("1.50")),
        "dates": [date(2027, 1, 2), datetime(2027, 1, 2, 3, 4, tzinfo=UTC)],
        "frozendict": frozendict(body="text", tags=("a", "b")),
        "set": {"a", "b"},
        "uncertain": UNCERTAIN,
        "policy": POLICY,
        "rule policy": POLICY.for_rule("refund", yes_above=0.95),
        "certified policy": Policy.from_json((VERSION_1_DIRECTORY / "policy.json").read_bytes()),
    }
    return {name: compute_fingerprint(value) for name, value in values.items()}


def compute_decision_fingerprints():
    with Judge(ScriptedModel(ANSWERS), policy=POLICY) as judge, capture_decisions() as capture:
        judge.given({"body": "I was charged twice."}).ask(refund=REFUND, team=TEAM, urgency=URGENCY).run()
    kinds = ("prompt", "state", "criteria", "config", "request")
    return {kind: getattr(capture.decisions[0], f"{kind}_fingerprint") for kind in kinds}


def compute_record_fingerprints():
    """Fingerprint adjudge's result types, which can be template inputs. The digests include their type names."""
    session = InteractiveSession.load(VERSION_1_DIRECTORY / "snapshot-tags.json")
    records = {name: session.value(name) for name in ("decided", "uncertain", "measurement")}
    records["evidence"] = Evidence.from_json((VERSION_1_DIRECTORY / "evidence.json").read_bytes())
    records["decision info"] = InteractiveSession.load(VERSION_1_DIRECTORY / "snapshot.json").decision_info("angry")
    return {name: compute_fingerprint(record) for name, record in records.items()}


def compute_certificate_ids():
    fixtures = [Fixture(f"{topic} {index}", topic == "refund") for index in range(100) for topic in ("refund", "help")]
    model = ScriptedModel({"refund": lambda text: 0.99 if text.startswith("refund") else 0.01})
    with Judge(model, policy=POLICY) as judge:
        issued_certificate = judge.certify(REFUND, fixtures, max_error=0.05).policy.certificates["refund"]
    full_guarantee = Guarantee(
        id="",
        goal=Goal(max_error=0.1, min_precision=0.8, min_recall=0.7, confidence=0.9),
        labels=300,
        rule=issued_certificate.rule,
        fields=(("subject", "body"),),
        models=("first", "then second"),
        escalates_to="second",
        columns=("subject", "body"),
    )
    full_certificate = RulePolicy(yes_above=0.95, no_below=0.05).attach_certificate(full_guarantee).certificate
    return {"earned": issued_certificate.id, "rule": issued_certificate.rule, "every field": full_certificate.id}


def get_schema_fields(schema):
    definitions = schema["$defs"] | {schema["title"]: schema}
    return {name: list(definition.get("properties", ())) for name, definition in definitions.items()}


def dump_tagged_values(path):
    with Judge(ScriptedModel(ANSWERS), policy=POLICY) as judge, InteractiveSession(judge=judge) as session:
        rules = {"refund": REFUND, "rude": means("It is rude."), "urgency": URGENCY}
        judgments = judge.given("I was charged twice.").ask(**rules).run()
        session.bind(
            truth=UNCERTAIN,
            decided=judgments["refund"],
            uncertain=judgments["rude"],
            measurement=judgments["urgency"].value,
            mapping=frozendict(key=1),
        )
        session.dump(path)


def get_snapshot_values(path):
    """Return each binding's tagged value, or only the tag of a judgment, whose decision id is random."""
    bindings = json.loads(path.read_bytes())["content"]["bindings"]
    return {
        name: binding["value"][:1] if name in ("decided", "uncertain") else binding["value"]
        for name, binding in bindings.items()
    }


@pytest.mark.parametrize(
    ("group", "compute_fingerprints"),
    [
        ("values", compute_value_fingerprints),
        ("decision", compute_decision_fingerprints),
        ("records", compute_record_fingerprints),
        ("certificates", compute_certificate_ids),
    ],
)
def test_fingerprints_are_unchanged(group, compute_fingerprints):
    assert compute_fingerprints() == read_json("fingerprints.json")[group]


def test_branch_decision_fingerprint_is_unchanged():
    assert compute_fingerprint(Decision("do", 1, None)) == (
        "adjudge-v1:sha256:fcc60f06005dc8d59726b832bdfcd69a91e78592efcff8f33826e90a4c6569b9"
    )


@pytest.mark.parametrize("record_type", [Recorded, Evidence])
def test_schema_preserves_class_and_field_names(record_type):
    actual = get_schema_fields(record_type.json_schema())
    expected = read_json("schema-names.json")[record_type.__name__]

    retained_fields = {name: [field for field in actual[name] if field in fields] for name, fields in expected.items()}
    assert retained_fields == expected


def test_snapshot_tags_are_unchanged(tmp_path):
    dump_tagged_values(tmp_path / "snapshot.json")

    expected = get_snapshot_values(VERSION_1_DIRECTORY / "snapshot-tags.json")
    assert get_snapshot_values(tmp_path / "snapshot.json") == expected
    assert {value[0] for value in expected.values()} >= {"Doubt", "Measurement", "Decided", "Uncertain"}


def test_snapshot_tags_load():
    session = InteractiveSession.load(VERSION_1_DIRECTORY / "snapshot-tags.json")

    assert session.value("truth") is UNCERTAIN
    assert session.value("decided") == Decided(True)
    assert isinstance(session.value("uncertain"), Uncertain)
    assert session.value("measurement").level_description == "High"


def test_safetensors_keys_are_unchanged():
    (path,) = VERSION_1_DIRECTORY.glob("learned/*.safetensors")
    content = path.read_bytes()

    assert set(safetensors.numpy.load(content)) == {
        *("weights", "biases", "plain_weight", "labelled", "digests"),
        *("centre", "whitening", "reach", "landmarks", "longest"),
    }
    assert ClassifierHead.from_bytes(content).to_bytes() == content


def test_export_is_unchanged(tmp_path):
    with Ledger(shutil.copy(VERSION_1_DIRECTORY / "ledger.db", tmp_path)) as ledger:
        assert list(ledger.export()) == (VERSION_1_DIRECTORY / "export.jsonl").read_text("utf-8").splitlines()


@pytest.mark.parametrize(("record_type", "filename"), [(Evidence, "evidence.json"), (Policy, "policy.json")])
def test_json_round_trip_is_unchanged(record_type, filename):
    text = (VERSION_1_DIRECTORY / filename).read_text("utf-8")

    assert record_type.from_json(text).to_json() == text


def test_local_model_import_path():
    import adjudge
    from adjudge.models.local import LocalModel

    assert LocalModel is adjudge.LocalModel
