"""Files of format version 2 with a certificate that is bound to code. Never regenerate them."""

import re
import shutil
from pathlib import Path

import pytest

from adjudge import Decided, Evidence, InteractiveSession, Judge, Ledger, Policy, RuleError, means, predicate
from adjudge.testing import ScriptedModel

VERSION_2_DIRECTORY = Path(__file__).with_name("v2")
TICKET = {"subject": "Hello", "body": "Money  back.", "is_open": True}

# The stored certificate is bound to the definitions from here to the first test.
WHITESPACE = re.compile(r"\s+")
RULE = (predicate(lambda row: row["is_open"]) & means("It asks for a refund.").named("asks")).named("refund")


def normalize_text(text):
    return WHITESPACE.sub(" ", text)


def get_body(row, column="body"):
    return normalize_text(row[column])


def test_stored_certificate_checks_code():
    policy = Policy.from_json((VERSION_2_DIRECTORY / "certified-policy.json").read_bytes())
    subject = Judge(ScriptedModel({"asks": 0.99}), policy=policy).given(TICKET)

    assert subject.seen_as(get_body).when(RULE).run() == Decided(True)
    with pytest.raises(RuleError, match="`seen_as`"):
        subject.seen_as(lambda row: row["subject"]).when(RULE).run()


def test_evidence_and_snapshot_load():
    evidence = Evidence.from_json((VERSION_2_DIRECTORY / "certified-evidence.json").read_bytes())
    judgment = InteractiveSession.load(VERSION_2_DIRECTORY / "certified-snapshot.json").value("judgment")

    assert judgment.evidence == evidence
    assert evidence.version == 2
    assert "seen_as > normalize_text > WHITESPACE" in evidence.policy.certificates["refund"].code


def test_ledger_verifies(tmp_path):
    with Ledger(shutil.copy(VERSION_2_DIRECTORY / "certified-ledger.db", tmp_path)) as ledger:
        (decision,) = ledger.log()

        assert ledger.verify().ok
        assert "predicate 1" in decision.evidence.policy.certificates["refund"].code
