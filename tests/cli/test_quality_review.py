from pathlib import Path

import pytest
from openpyxl import load_workbook


@pytest.fixture(autouse=True)
def _run_tickets(adjudge, server, tickets, ledger_location, monkeypatch):
    monkeypatch.setenv("ADJUDGE_LEDGER", ledger_location)
    adjudge('run tickets.csv --column body --id id --when "Refund?" --name refund --out o.xlsx')


def edit_column(column, *values):
    workbook = load_workbook("o.xlsx")
    header = [cell.value for cell in workbook.active[1]]
    column_number = [*header, column].index(column) + 1
    for row_number, value in enumerate([column, *values], 1):
        workbook.active.cell(row_number, column_number, value)
    workbook.save("o.xlsx")


def test_changed_answers_are_recorded_once(adjudge):
    edit_column("refund", True, "Yes", False)

    assert [adjudge("review o.xlsx --label refund --json").json["recorded"] for _ in range(2)] == [2, 0]
    assert "refund is true" in adjudge("why --subject 008").out
    report = adjudge("grade --from-reviews --json").json
    assert (report["total"], report["false_negatives"], report["abstentions"]) == (2, 1, 1)
    assert adjudge("certify --from-reviews --max-error 0.1").exit_code == 1
    assert "Omit --column" in adjudge("grade --from-reviews --sample 1").err
    assert adjudge("verify").exit_code == 0


def test_invalid_label_records_nothing(adjudge):
    edit_column("truth", "yes", "perhaps")

    result = adjudge("review o.xlsx --label truth")

    assert result.exit_code == 2
    assert "Row 3" in result.err
    assert "no reviews" in adjudge("grade --from-reviews").err


def test_erased_and_skipped_rows_are_counted(adjudge):
    edit_column("truth", "yes", "no", "no", "no")
    assert adjudge("review o.xlsx --label truth --json").json["recorded"] == 3
    assert adjudge("erase --subject 007 --yes").exit_code == 0

    counts = adjudge("review o.xlsx --label truth --json").json

    assert [counts[name] for name in ("recorded", "repeated", "erased", "unjudged")] == [0, 2, 1, 1]
    assert adjudge("grade --from-reviews --json").json["total"] == 2
    assert adjudge("verify").exit_code == 0


def test_unknown_id_or_conflicting_labels_are_rejected(adjudge):
    decision_id = adjudge("why --subject 007 --json").json["decision_id"]
    for second_id, message in [("erased", "has no"), (decision_id, "two labels")]:
        Path("f.csv").write_text(f"refund_decision_id,truth\n{decision_id},yes\n{second_id},no\n")

        result = adjudge("review f.csv --label truth")

        assert result.exit_code == 2
        assert message in result.err


def test_reviews_are_graded_without_rules(adjudge):
    Path("r.py").write_text(
        "from adjudge import choose_from, predicate, scale\n"
        "is_old = predicate(lambda row: row['id'] == '008')\n"
        "rules = {'hot': is_old | (~is_old & 'Refund?'), 'team': choose_from(['a', 'b'], by='Who?'),\n"
        "         'rush': scale('When?', ['Later.', 'Now.'])}\n"
    )
    adjudge("run tickets.csv --column body --rules r.py --out o.xlsx")
    for column, values in {"x": ("yes", "yes"), "y": ("A", "B"), "z": ("now", "later")}.items():
        edit_column(column, *values)

    assert adjudge("review o.xlsx --label hot=x --label team=y --label rush=z").exit_code == 0
    reports = adjudge("grade --from-reviews --json").json["rules"]

    assert {key: report["correct"] for key, report in reports.items()} == {"hot": 2, "team": 1, "rush": 1}


@pytest.mark.parametrize(("column", "values"), [("refund", (True, False, "no")), ("truth", (None, None, "no"))])
def test_checked_records_unchanged_answers(adjudge, column, values):
    edit_column(column, *values)
    assert adjudge(f"review o.xlsx --label {column} --json").json["recorded"] == 1

    assert adjudge(f"review o.xlsx --label {column} --checked --json").json["recorded"] == 2
    report = adjudge("grade --from-reviews --json").json
    assert (report["total"], report["correct"]) == (3, 2)


def test_unchanged_answer_never_overrides_review(adjudge):
    assert "model's answer: 2. If you checked every row, add --checked" in adjudge("review o.xlsx --label refund").out
    edit_column("truth", "no")
    adjudge("review o.xlsx --label truth")

    counts = adjudge("review o.xlsx --label refund --checked --json").json

    assert (counts["recorded"], counts["unchanged"]) == (1, 1)


@pytest.mark.parametrize(("true_text", "false_text"), [("WAHR", "FALSCH"), ("VRAI", "FAUX"), ("PRAWDA", "FAŁSZ")])
def test_localized_booleans_are_parsed(adjudge, true_text, false_text):
    edit_column("truth", true_text, false_text)

    assert adjudge("review o.xlsx --label truth").exit_code == 0
    assert adjudge("grade --from-reviews --json").json["correct"] == 2


def test_column_named_after_rule_needs_no_key(adjudge):
    Path("r.toml").write_text('[refund]\nwhen = "Refund?"\n[team]\nchoose = "Who?"\noptions = ["billing", "bugs"]\n')
    adjudge("run tickets.csv --column body --rules r.toml --out o.xlsx")
    edit_column("team", "billing")
    edit_column("My team", "biling", "?", "sales")

    assert adjudge("review o.xlsx --label Team --label refund --json").json["recorded"] == 1
    assert "--label 'team=My team'" in adjudge("review o.xlsx --label 'My team'").err
    assert "--label 'team=My team'" in adjudge("review o.xlsx --label 'My team=team'").err
    typo_error = adjudge("review o.xlsx --label 'team=My team'").err
    assert 'The nearest is "billing". The column also has "?", "sales".' in typo_error


def test_missing_id_column_is_reported(adjudge):
    Path("f.csv").write_text("team,team_status,refund_decision_id\na,decided,x\n")

    assert 'has no column "team_decision_id"' in adjudge("review f.csv --label team").err


@pytest.mark.parametrize(
    ("column", "values"),
    [("truth", ["yes"]), ("refund", [False]), ("refund", [True, "yes"]), ("refund", [True, False, True])],
)
def test_rerun_preserves_edited_output(adjudge, column, values):
    command = 'run tickets.csv --column body --when "Money?" --name refund --out o.xlsx'
    edit_column(column, *values)
    edited_content = Path("o.xlsx").read_bytes()

    result = adjudge(command)

    assert (result.exit_code, "--overwrite" in result.err) == (2, True)
    assert Path("o.xlsx").read_bytes() == edited_content
    assert adjudge(f"{command} --overwrite").exit_code == 0


@pytest.mark.parametrize("output_name", ["o.csv", "o.xlsx"])
def test_unedited_output_is_replaced(adjudge, output_name):
    Path("other.csv").write_text("body,=sum\nmaybe,1\n")
    for command in (
        "tickets.csv --when Refund? --yes-above 0.8 --no-below 0.7",
        "tickets.csv --choose Who? --option a --option=-b --name team",
        "other.csv --measure When? --level Later. --level Now.",
        "other.csv --when Refund?",
        "tickets.csv --when Refund?",
    ):
        assert adjudge(f"run {command} --column body --out {output_name}").exit_code == 0


def test_review_accepts_encoding(adjudge):
    adjudge("run tickets.csv --column body --when Money? --name refund --out o.csv")
    header, first_row, *_ = Path("o.csv").read_text().splitlines()
    Path("o.csv").write_text(f"{header},vérité\n{first_row},no\n", encoding="cp1252")

    assert adjudge("review o.csv --label vérité --encoding cp1252 --json").json["recorded"] == 1
