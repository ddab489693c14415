"""`grade`, `certify` and `learn` on a frame."""

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from adjudge import Fixture, InputError, Judge, Ledger, RuleError, choose_from, means
from adjudge.testing import ScriptedModel
from harness.local_cluster import REPOSITORY_ROOT

REFUND_RULE = means("The customer asks for a refund.").named("refund")


@pytest.fixture
def model():
    return ScriptedModel({"refund": lambda state: {"yes": 0.97, "no": 0.02}.get(state.split()[0], 0.5)})


@pytest.fixture(scope="module")
def local_judge():
    with Judge("local-fast") as judge:
        yield judge


def create_labelled_frame(row_count=300):
    words = (["yes", "no", "perhaps"] * row_count)[:row_count]
    bodies = [f"{word} {index}" for index, word in enumerate(words)]
    return pd.DataFrame({"subject": bodies, "body": bodies, "truth": [word == "yes" for word in words]})


@pytest.mark.parametrize("create_frame", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize(
    "labels", [[" Yes", "TRUE", "", "n", None], [True, True, None, False, None], [1, 1, None, 0, None]]
)
def test_grade_parses_label_variants_and_omits_blanks(model, create_frame, labels):
    frame = create_frame({"body": ["yes 1", "no 2", "yes 3", "perhaps 4", "no 5"], "truth": labels})

    report = Judge(model).grade(REFUND_RULE, frame, label="truth")

    assert (report.total, report.accuracy, report.abstentions) == (3, 0.5, 1)
    assert [entry.fixture for entry in report.misjudged] == [Fixture({"body": "no 2"}, True, "Row 2")]
    assert [request.state for request in model.requests] == ["yes 1", "no 2", "perhaps 4"]


def test_seen_as_excludes_label_and_id_is_recorded(model, tmp_path):
    frame, rows = pl.DataFrame({"id": ["T-1"], "body": ["no"], "truth": ["yes"]}), []

    with Judge(model, ledger=tmp_path / "ledger.db") as judge:
        report = judge.grade(REFUND_RULE, frame, label="truth", id="id", seen_as=lambda row: rows.append(row) or "no")

    assert rows == [{"id": "T-1", "body": "no"}]
    assert report.misjudged[0].fixture.note == "Row 1 (T-1)"
    with Ledger(tmp_path / "ledger.db") as ledger:
        assert [(decision.subject, decision.tags["purpose"]) for decision in ledger.log()] == [("T-1", "grade")]


@pytest.mark.parametrize(
    ("options", "error_type", "pattern"),
    [
        ({"columns": "body"}, InputError, "with label="),
        ({"label": "truht", "columns": "body"}, InputError, "Did you mean"),
        ({"label": "truth"}, InputError, "several columns"),
        ({"label": "truth", "columns": ["body", "truth"]}, InputError, "cannot be model input"),
        ({"label": "subject", "columns": "body"}, InputError, 'Row 1 of DataFrame, column "subject"'),
        ({"label": "blank", "columns": "body"}, InputError, "has no labels"),
        ({"label": {"other": "truth"}, "columns": "body"}, InputError, "one column for each rule"),
        ({"label": "refund", "columns": "body"}, InputError, "a model's answers, not labels"),
        ({"labels": "truth"}, TypeError, "unexpected keyword argument 'labels'"),
    ],
)
def test_invalid_label_argument_sends_no_request(model, options, error_type, pattern):
    frame = create_labelled_frame(3).assign(blank=None, refund=True, refund_decision_id="d")

    with pytest.raises(error_type, match=pattern):
        Judge(model).grade(REFUND_RULE, frame, **options)

    assert model.requests == []


def test_certificate_is_bound_to_input_columns(model):
    certificate = Judge(model).certify(
        REFUND_RULE, create_labelled_frame(), label="truth", columns="body", max_error=0.05
    )
    judge = Judge(model, policy=certificate.policy)

    assert judge.decide(create_labelled_frame(2), {"requested": REFUND_RULE}, columns="body")["requested"].tolist() == [
        True,
        False,
    ]
    with pytest.raises(RuleError, match="certified on body, but the input columns are now subject"):
        judge.decide(create_labelled_frame(2), {"requested": REFUND_RULE}, columns="subject")


@pytest.mark.parametrize("key", ["refund", "another_key"])
def test_selection_bias_blocks_certify_and_warns_in_grade(model, key):
    judge = Judge(model)
    judged_frame = judge.decide(create_labelled_frame(), {key: REFUND_RULE}, columns="body")
    judged_frame["truth"] = judged_frame["truth"].where(judged_frame[f"{key}_status"] == "uncertain")

    certificate = judge.certify(REFUND_RULE, judged_frame, label="truth", columns="body", max_error=0.05)

    assert not certificate
    assert "Label a random sample" in certificate.reason
    with pytest.warns(RuntimeWarning, match="over-represent uncertain rows"):
        judge.grade(REFUND_RULE, judged_frame, label="truth", columns="body")


def test_learn_reads_one_label_column_per_rule(tmp_path):
    tickets = pd.read_csv(REPOSITORY_ROOT / "examples/support_desk/tickets.csv")
    tickets.loc[0, "label_refund"] = None
    rules = {"refund": REFUND_RULE, "team": choose_from(sorted(set(tickets["label_team"])), by="Which team?")}
    labels = {"refund": "label_refund", "team": "label_team"}

    with Judge("local-fast") as judge:
        reports = judge.learn(rules, tickets, label=labels, columns="body", out=tmp_path / "model")

    row_counts = {key: report.as_json()["total"] for key, report in reports.items()}
    assert row_counts == {"refund": len(tickets) - 1, "team": len(tickets)}
    with Judge(reports["team"].model) as learned_judge:
        assert learned_judge.engine.model.has_learned_from(tickets["body"][1])


@pytest.mark.filterwarnings("ignore:The labels in")
@pytest.mark.parametrize("uncertain_count", [0, 40])
def test_learn_rejects_labels_on_misclassified_rows_only(local_judge, tmp_path, uncertain_count):
    refund_requests = [f"I want a refund for order {index}." for index in range(12)]
    bodies = refund_requests + [f"Where is shop {index}?" for index in range(12 + uncertain_count)]
    judge, output_directory = local_judge, tmp_path / "model"
    judged_frame = judge.decide(pd.DataFrame({"body": bodies}), {"refund": REFUND_RULE}, columns="body")
    judged_frame.loc[24:, "refund_status"] = "uncertain"
    judged_frame["truth"] = [False] * 6 + [None] * 12 + [True] * (6 + uncertain_count)

    with pytest.raises(InputError, match="only rows that the model misclassified"):
        judge.learn(REFUND_RULE, judged_frame, label="truth", columns="body", out=output_directory)

    assert not output_directory.exists()
    judged_frame["truth"] = judged_frame["truth"].where(judged_frame["truth"].notna(), judged_frame["refund"])
    assert judge.learn(REFUND_RULE, judged_frame, label="truth", columns="body", out=output_directory).total == len(
        bodies
    )
