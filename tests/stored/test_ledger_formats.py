"""The ledger's migration from format version 1, and the files that version 2 wrote."""

import json
import shutil
from pathlib import Path

import jsonschema
import pytest

from adjudge import Judge, Ledger
from adjudge.core.errors import ErasureUnfinished
from adjudge.testing import ScriptedModel
from tests.ledger.sample_rules import open_sql_executor
from tests.stored.test_version_1 import REFUND, TICKET

STORED_DIRECTORY = Path(__file__).parent
SCHEMA_DIRECTORY = Path(__file__).parents[2] / "docs/schema"


@pytest.fixture
def version_1_location(ledger_location):
    if ledger_location.startswith("postgresql://"):
        import psycopg

        with psycopg.connect(ledger_location) as connection:
            connection.execute((STORED_DIRECTORY / "v1/ledger.sql").read_bytes())
    else:
        shutil.copyfile(STORED_DIRECTORY / "v1/ledger.db", ledger_location)
    return ledger_location


@pytest.fixture
def version_2_ledger(tmp_path):
    with Ledger(shutil.copyfile(STORED_DIRECTORY / "v2/ledger.db", tmp_path / "ledger.db")) as ledger:
        yield ledger


def read_format_version(location):
    with open_sql_executor(location) as execute_sql:
        return execute_sql("SELECT version FROM ledger_format").fetchone()[0]


def test_only_write_migrates(version_1_location):
    with Ledger(version_1_location) as ledger:
        head, exported_lines = ledger.head(), list(ledger.export())
        assert ledger.verify().ok
        assert read_format_version(version_1_location) == 1

        with Judge(ScriptedModel({"refund": 0.5}), ledger=version_1_location) as judge:
            judge.given("A new one.").when(REFUND).run()

        assert read_format_version(version_1_location) == 2
        assert list(ledger.export())[:-1] == exported_lines
        assert [decision.version for decision in ledger.log()] == [1, 1, 2]
        verification = ledger.verify(head)
        assert (verification.ok, verification.anchored) == (True, True)


def test_read_only_version_1_copy_opens_unchanged(tmp_path):
    source_path = STORED_DIRECTORY / "v1/ledger.db"
    path = shutil.copyfile(source_path, tmp_path / "ledger.db")
    path.chmod(0o444)

    with Ledger(path) as ledger:
        assert ledger.verify((STORED_DIRECTORY / "v1/head-sqlite.txt").read_text().strip()).ok
        assert ledger.why(subject="T-1").decision.state == TICKET

    assert path.read_bytes() == source_path.read_bytes()


def test_version_1_decision_is_erased_by_subject_id(version_1_location):
    with Ledger(version_1_location) as ledger:
        head = ledger.head()

        assert ledger.erase(subject="T-1").erased == 1
        assert [decision.subject for decision in ledger.log()] == ["T-3"]
        assert ledger.verify(head).ok


def test_version_1_sample_validates_against_both_schemas():
    for filename in ("decision-v1.json", "decision-v2.json"):
        validator = jsonschema.Draft202012Validator(json.loads((SCHEMA_DIRECTORY / filename).read_text()))
        lines = (STORED_DIRECTORY / "v1/export.jsonl").read_text("utf-8").splitlines()
        assert all(validator.is_valid(json.loads(line)) for line in lines)


def test_version_2_ledger_verifies_and_exports_unchanged(version_2_ledger):
    expected = (STORED_DIRECTORY / "v2/export.jsonl").read_text("utf-8").splitlines()

    assert version_2_ledger.verify((STORED_DIRECTORY / "v2/head-sqlite.txt").read_text().strip()).ok
    assert list(version_2_ledger.export()) == expected


def test_version_2_row_keys_are_reproducible(version_2_ledger):
    row = {
        "id": "T-1",
        "email": "ann@example.com",
        "title": "Größe",
        "body": "I was charged twice for the zebra.",
    }
    with Judge(ScriptedModel({"refund": 0.5}), ledger=version_2_ledger.path) as judge:
        decision_id = judge.given(row).seen_as(lambda row: row["id"]).when(REFUND).run().decision_id

    stored_key = version_2_ledger.why(subject="T-1").decision.row
    assert version_2_ledger.why(decision_id).decision.row.cells == stored_key.cells
    assert version_2_ledger.erase(owner="ann@example.com").erased == 3


def test_version_2_unfinished_erasure_resumes(version_2_ledger):
    with pytest.raises(ErasureUnfinished):
        version_2_ledger.erase(owner="cy@example.com")

    assert version_2_ledger.erase(owner="cy@example.com", possible_copies="erase").erased == 1
    assert list(version_2_ledger.log(text="mule")) == []
