from pathlib import Path

import pytest
from openpyxl import Workbook

GRADE_COMMAND = 'grade l.csv --when "Refund?" --label truth --json'


def test_labels_are_parsed_and_not_sent(adjudge, server):
    labels = ["yes", " TRUE ", "1", "1.0", "Y", "No", "false", "0", "", " "]
    Path("l.csv").write_text("body,Truth\n" + "".join(f"money {index},{label}\n" for index, label in enumerate(labels)))

    report = adjudge(GRADE_COMMAND).json

    assert (report["total"], report["true_positives"], report["false_positives"]) == (8, 5, 3)
    assert {request.state for request in server.requests} == {f"money {index}" for index in range(8)}
    assert adjudge(f"{GRADE_COMMAND} --column body --column truth").exit_code == 2
    assert [adjudge(f"{GRADE_COMMAND} --min-accuracy {threshold}").exit_code for threshold in (0.6, 0.7, "nan")] == [
        0,
        1,
        2,
    ]


def test_xlsx_booleans_and_numbers_are_labels(adjudge, server):
    workbook = Workbook()
    for row in [("body", "truth"), ("money", True), ("more money", 1.0), ("hi", False), ("ho", 0), ("ha", None)]:
        workbook.active.append(row)
    workbook.save("l.xlsx")

    assert adjudge(GRADE_COMMAND.replace(".csv", ".xlsx")).json["correct"] == 4


def test_projection_excludes_label(adjudge, server):
    Path("l.csv").write_text("body,truth\nmoney,yes\n")
    Path("r.py").write_text("from adjudge import means\nrules = {'k': means('Refund?')}\nseen_as = dict\n")

    assert adjudge("grade l.csv --rules r.py --label truth").exit_code == 0
    assert server.requests[0].state == {"body": "money"}


@pytest.mark.parametrize(
    ("rule_flags", "labels"),
    [
        ('--when "Refund?"', ["yes", "no", "7"]),
        ('--choose "Team?" --option billing --option +bugs', ["Billing", "'+bugs", "7"]),
        ('--measure "How?" --level a --level b --level c', ["1", "3", "7"]),
    ],
)
def test_unknown_label_error_names_row(adjudge, server, rule_flags, labels):
    Path("l.csv").write_text("body,truth\n" + "".join(f"text,{label}\n" for label in labels))

    result = adjudge(f"grade l.csv {rule_flags} --label truth")

    assert (result.exit_code, server.requests) == (2, [])
    assert 'Row 4 of l.csv, column "truth": The label "7"' in result.err


def test_misclassified_text_is_printed(adjudge, server):
    Path("m.csv").write_text('body,truth\n"No money\nis owed",no\n')

    assert "    No money is owed" in adjudge("grade m.csv --column body --when Refund? --label truth").out
