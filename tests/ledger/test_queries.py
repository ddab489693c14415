import json
from datetime import UTC, date, datetime
from pathlib import Path

import jsonschema
import pytest

from adjudge import InputError
from adjudge.core.evidence import Recorded
from tests.ledger.sample_rules import TICKETS, get_subject_ids, judge_tickets

DECISION_SCHEMA = json.loads((Path(__file__).parents[2] / "docs/schema/decision-v2.json").read_text())


def test_log_filters(judge, ledger):
    judge_tickets(judge, TICKETS[:2])
    cutoff_time = datetime.now(UTC)
    judge_tickets(judge, TICKETS[2:])

    for filters, expected_numbers in [
        ({}, "1234"),
        ({"run": "last"}, "34"),
        ({"run": "previous", "status": "uncertain"}, "2"),
        ({"run": ledger.runs()[1].run[:30].upper()}, "12"),
        ({"status": "decided"}, "13"),
        ({"status": "failed", "rule": "refund"}, "4"),
        ({"status": "failed", "verdict": "true"}, ""),
        ({"rule": "other"}, ""),
        ({"verdict": "false"}, "3"),
        ({"verdict": True}, "1"),
        ({"subject": " T-2 "}, "2"),
        ({"subject": "T-2", "run": "last"}, ""),
        ({"subject": "\udcff\0"}, ""),
        ({"owner": "Ann@Example.com", "status": "decided"}, "1"),
        ({"since": cutoff_time}, "34"),
        ({"before": cutoff_time.isoformat()}, "12"),
        ({"before": date(2020, 1, 1)}, ""),
        ({"text": "MONEY"}, "1"),
        ({"text": "GRÖßE"}, "3"),
        ({"text": "100% fine_"}, "3"),
        ({"text": "%"}, "3"),
        ({"text": "refund"}, ""),
    ]:
        assert sorted(get_subject_ids(ledger.log(**filters))) == [f"T-{number}" for number in expected_numbers], filters


def test_log_paginates_in_both_directions(judge, ledger):
    judge_tickets(judge, [(index, "ann", f"Row {index}, 0.5") for index in range(450)])
    chronological_subjects = get_subject_ids(ledger.log())

    assert sorted(map(int, chronological_subjects)) == list(range(450))
    for filters in ({}, {"owner": "ann"}, {"status": "uncertain"}, {"run": "last"}, {"rule": "refund"}):
        assert get_subject_ids(ledger.log(newest_first=True, **filters)) == chronological_subjects[::-1]


def test_invalid_filter_is_rejected(judge, ledger):
    judge_tickets(judge)

    for filters in ({"since": "03/04/2027"}, {"status": "yes"}, {"run": ""}, {"run": "\0"}):
        with pytest.raises(InputError):
            list(ledger.log(**filters))
    with pytest.raises(TypeError, match="rul"):
        ledger.log(rul="x")
    with pytest.raises(InputError, match="Unknown filter 'rul'"):
        ledger.search_decisions({"rul": "x"}, limit=1)


def test_run_summary_totals(judge, ledger):
    judge_tickets(judge)

    (summary,) = ledger.runs()
    assert summary.statuses == {"refund": {"decided": 2, "uncertain": 1, "failed": 1}}
    assert summary.input_tokens == sum(decision.input_tokens for decision in ledger.log()) > 0


def test_export_matches_published_schema(judge, ledger):
    judge_tickets(judge)
    records = [json.loads(line) for line in ledger.export()]

    assert Recorded.json_schema() == DECISION_SCHEMA, "Run `make schema`."
    assert len(records) == 4
    for record in records:
        jsonschema.validate(record, DECISION_SCHEMA)
