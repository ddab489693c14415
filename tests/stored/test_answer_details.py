"""Files of format version 2 whose answer has a supporting sentence, a guard and a stage name. Never regenerate them."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from adjudge import Evidence, Guard, InteractiveSession, Judge, Ledger, NoulAnswer, SupportingSentence, means
from adjudge.core.fingerprints import compute_fingerprint
from adjudge.testing import ScriptedModel
from adjudge.testing.replay import Recording

VERSION_2_DIRECTORY = Path(__file__).with_name("v2")
STATE = {"0": ["Hello.", "👋 Hi. Money back."]}
RULE = means("It asks for a refund.").named("refund")
DETAILS = {
    "supporting_sentence": SupportingSentence("Money back.", 6, 17, ("0", 1)),
    "guard": Guard("quoted_mail", "Quoted mail was excluded."),
    "answered_by": "large",
}
ANSWER = NoulAnswer(0.99, **DETAILS)


def judge_state(script, **options):
    with Judge(ScriptedModel(script), **options) as judge:
        return judge.given(STATE).when(RULE).run()


def get_answer(evidence):
    return evidence.requests[0].answers["refund"]


def test_evidence_and_snapshot_load():
    text = (VERSION_2_DIRECTORY / "details-evidence.json").read_text("utf-8")
    evidence = Evidence.from_json(text)

    assert (get_answer(evidence), evidence.version, evidence.to_json()) == (ANSWER, 2, text)
    assert InteractiveSession.load(VERSION_2_DIRECTORY / "details-snapshot.json").value("judgment").evidence == evidence


def test_ledger_verifies_and_exports(tmp_path):
    with Ledger(shutil.copy(VERSION_2_DIRECTORY / "details-ledger.db", tmp_path)) as ledger:
        assert [get_answer(decision.evidence) for decision in ledger.log()] == [ANSWER]
        assert ledger.verify().ok
        assert list(ledger.export()) == (VERSION_2_DIRECTORY / "details-export.jsonl").read_text("utf-8").splitlines()


def test_cache_returns_details(tmp_path):
    judgment = judge_state({}, cache=shutil.copy(VERSION_2_DIRECTORY / "details-cache.db", tmp_path))

    assert get_answer(judgment.evidence) == ANSWER


def test_recording_round_trip_is_unchanged(tmp_path):
    path = VERSION_2_DIRECTORY / "details-recording.json"
    question = judge_state({"refund": ANSWER}).evidence.requests[0].questions["refund"]

    record = Recording(path).find_answer("custom", STATE, question)
    Recording(tmp_path / "copy.json").add_answers([record])

    assert record.answer == ANSWER
    assert (tmp_path / "copy.json").read_bytes() == path.read_bytes()


def test_fingerprint_covers_each_detail():
    assert compute_fingerprint(ANSWER) == (
        "adjudge-v1:sha256:b53168b82e44fc70fa82f69344f9f142ff7dcc990311b3c449996bb8e9465eec"
    )
    assert len({compute_fingerprint(replace(ANSWER, **{name: None})) for name in DETAILS}) == len(DETAILS)


@pytest.mark.parametrize(("details", "expected"), [({}, 1), *(({name: DETAILS[name]}, 2) for name in DETAILS)])
def test_any_detail_requires_version_2(tmp_path, details, expected):
    judgment = judge_state({"refund": NoulAnswer(0.99, **details)}, cache=tmp_path / "cache.db")

    assert judgment.evidence.version == expected
    with closing(sqlite3.connect(tmp_path / "cache.db")) as connection:
        assert connection.execute("PRAGMA user_version").fetchone() == (expected,)
