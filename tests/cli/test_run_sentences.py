"""The column `K_supporting_sentence` in each output format."""

import csv
import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from openpyxl import load_workbook

from adjudge.runtime.engine import override_models
from adjudge.testing import ScriptedModel
from tests.core.sample_answers import quote_last_sentence

SENTENCE = '=SUM(1,2) is "owed" 💸'
COLUMN = "refund_supporting_sentence"
RUN_COMMAND = "run in.jsonl --column body --when Refund? --name refund"


@pytest.fixture(autouse=True)
def _script_model(adjudge, server):
    Path("in.jsonl").write_text(json.dumps({"body": f"Hello. {SENTENCE}"}))
    model = ScriptedModel({"refund": quote_last_sentence})
    with override_models(lambda *_: model):
        yield


def read_csv_rows(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_sentence_is_text_in_every_format(adjudge):
    for extension in ("csv", "xlsx", "parquet", "json"):
        assert adjudge(f"{RUN_COMMAND} --out out.{extension}").exit_code == 0

    excel_cell = {header.value: cell for header, cell in load_workbook("out.xlsx").active.columns}[COLUMN]
    assert (excel_cell.value, excel_cell.data_type) == (SENTENCE, "s")
    assert read_csv_rows("out.csv")[0][COLUMN] == f"'{SENTENCE}"
    assert pq.read_table("out.parquet")[COLUMN].to_pylist() == [SENTENCE]
    assert json.loads(Path("out.json").read_bytes())[0][COLUMN] == SENTENCE
    assert adjudge(RUN_COMMAND).get_column(COLUMN) == [SENTENCE]


def test_why_quotes_sentence(adjudge):
    [decision_id] = adjudge(RUN_COMMAND).get_column("refund_decision_id")

    assert f'guard quantity: Use a predicate.\n   "{SENTENCE}"\n' in adjudge(f"why {decision_id}").out


def test_existing_sentence_column_is_not_overwritten(adjudge):
    Path("in.jsonl").write_text(json.dumps({"body": "Hello.", COLUMN: "mine"}))

    assert f'already has a column "{COLUMN}"' in adjudge(RUN_COMMAND).err


@pytest.mark.parametrize("has_column", [True, False])
def test_review_does_not_require_sentence_column(adjudge, has_column):
    [row] = adjudge(RUN_COMMAND).rows
    if not has_column:
        del row[COLUMN]
    Path("edited.jsonl").write_text(json.dumps(row | {"refund": False}))

    assert adjudge("review edited.jsonl --label refund --json").json["recorded"] == 1
