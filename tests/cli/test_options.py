"""The options that select input files, on files as spreadsheets and editors save them."""

import csv
import unicodedata
from pathlib import Path

import openpyxl
import pytest

MULTILINE_BODY = "Très déçu, I want my money\nback"
ROWS = [["id", "body", "truth"], ["-a1", MULTILINE_BODY, "yes"], ["@b2", "- a list\n- maybe", "no"], ["c3", "=)", "no"]]
RULE_FLAGS = "--column body --id id --when Refund. --name refund"
OPTION_DESCRIPTIONS = {"billing": "Charges, refunds.", "bugs": "Très cassé.", "sales": ""}
OPTION_PAIRS = [list(pair) for pair in OPTION_DESCRIPTIONS.items()]
OPTION_LINES = [[f"{name}: {text}" if text else name] for name, text in OPTION_PAIRS]


def save_rows(name, rows, encoding="utf-8", delimiter=",", transform_cell=str):
    rows = [[transform_cell(cell) for cell in row] for row in rows]
    if name.lower().endswith(".xlsx"):
        workbook = openpyxl.Workbook()
        for row in rows:
            workbook.active.append(row)
        for row in workbook.active:
            for cell in row:
                cell.data_type = "s"
        workbook.save(name)
    else:
        with Path(name).open("w", encoding=encoding, newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows(rows)
    return name


def load_rows(name):
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def get_sent_states(server):
    return sorted(request.state for request in server.requests)


SAVE_OPTIONS = {
    "windows": {"name": "IN.CSV", "encoding": "cp1252", "transform_cell": lambda cell: cell.replace("\n", "\r\n")},
    "unicode text": {"name": "in.txt", "encoding": "utf-16", "delimiter": "\t"},
    "decomposed": {"name": "in.csv", "transform_cell": lambda cell: unicodedata.normalize("NFD", cell)},
    "padded": {"name": "in.csv", "delimiter": ";", "transform_cell": lambda cell: cell.replace(" ", "\xa0") + " "},
    "workbook": {"name": "in.XLSX"},
}


@pytest.mark.parametrize("command", ["run", "grade --label truth", "certify --label truth --max-error 0.9"])
@pytest.mark.parametrize("variant", SAVE_OPTIONS)
def test_state_is_independent_of_file_format(adjudge, server, command, variant):
    file = save_rows(rows=[["Tickets"], [], ["ID", " Body", "TRUTH"], [], *ROWS[1:]], **SAVE_OPTIONS[variant])

    encoding_flag = "--encoding cp1252" if variant == "windows" else ""

    result = adjudge(f"{command} {file} {RULE_FLAGS} {encoding_flag} --no-ledger --no-cache")

    assert result.exit_code < 2, result.err
    assert get_sent_states(server) == sorted(row[1] for row in ROWS[1:])


def test_predicates_receive_normalized_cells(adjudge, server):
    Path("rules.py").write_text("rules = {'is_open': lambda row: row['status'] == 'open'}\nseen_as = str")

    result = adjudge(f"run {save_rows('in.csv', [['id', 'status'], ['1', 'open ']])} --rules rules.py")

    assert (result.get_column("is_open"), result.get_column("status")) == ([True], ["open "])


def test_escaped_output_round_trips(adjudge, server):
    adjudge(f"run {save_rows('in.csv', ROWS)} {RULE_FLAGS} --out out.csv")
    assert load_rows("out.csv")[3][:2] == ["c3", "'=)"]

    rerun_result = adjudge(f"run out.csv {RULE_FLAGS} --overwrite --trace --out rerun.csv")
    grade_result = adjudge(f"grade out.csv {RULE_FLAGS} --label truth")

    assert (grade_result.exit_code, set(get_sent_states(server))) == (0, {row[1] for row in ROWS[1:]})
    assert "Row 2 (-a1)" in rerun_result.err
    assert [row[:3] for row in load_rows("rerun.csv")] == [row[:3] for row in load_rows("out.csv")]
    assert adjudge("log --subject=@b2 --json").out.count("@b2") >= 2


@pytest.mark.parametrize("label", ["refund", "REFUND", "refund=refund"])
def test_review_ignores_header_case(adjudge, server, label):
    adjudge(f"run {save_rows('in.csv', ROWS)} {RULE_FLAGS} --out out.csv")
    header, *rows = load_rows("out.csv")
    rows[1][header.index("refund")] = "no"
    save_rows("upper.csv", [[name.upper() for name in header], *rows])

    assert adjudge(f"review upper.csv --label {label} --json").json["recorded"] == 1
    assert "contains a model's answers" in adjudge(f"grade upper.csv {RULE_FLAGS} --label {label}").err


def test_review_rejects_renamed_headers(adjudge, server):
    adjudge(f"run {save_rows('in.csv', ROWS)} {RULE_FLAGS} --out out.csv")
    header, *rows = load_rows("out.csv")
    save_rows("renamed.csv", [[name.replace("_", " ") for name in header], *rows])

    assert "no KEY_decision_id column" in adjudge("review renamed.csv --label truth").err


@pytest.mark.parametrize(
    "rows",
    [
        OPTION_PAIRS,
        OPTION_LINES,
        [["Team"], *OPTION_LINES],
        [["Ours"], ["Id", "Meaning"], [], *OPTION_PAIRS],
        [["Description", "Owner", "Team"], *([text, "Ann", name] for name, text in OPTION_PAIRS)],
        [["```text"], *OPTION_LINES, ["```"]],
    ],
)
@pytest.mark.parametrize("variant", SAVE_OPTIONS)
def test_options_file_is_independent_of_format(adjudge, server, rows, variant):
    Path("one.txt").write_text("hello")
    command = 'run one.txt --choose "Which team?" --no-ledger --no-cache'

    adjudge(command + "".join(f' --option "{option}"' for [option] in OPTION_LINES))
    encoding_flag = "--options-encoding cp1252" if variant == "windows" else ""
    adjudge(f"{command} --options-file {save_rows(rows=rows, **SAVE_OPTIONS[variant])} {encoding_flag}")

    flags_request, file_request = server.requests
    assert file_request.questions == flags_request.questions


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("billing: Charges, refunds.\nbugs: Broken, or slow.\n", "Options in o.csv: billing, bugs."),
        ("billing,Charges, refunds\nbugs,Broken\n", 'the row of "billing" has 3 cells'),
        ('billing,"Charges\nbugs,Broken\n', "a quoted cell is not closed"),
        ("price,Costs\nword,Meaning\nbugs,Broken\n", "Options in o.csv: price, word, bugs."),
        ("name,description\n,Charges\nbugs,Broken\n", 'the row of "Charges" has no value in the column "name"'),
        ("name,description\nbilling,Charges, refunds\n", 'the row of "billing" has 3 cells'),
        ("id,title,description\n1,a,b\n", "several columns that may contain the names: id, title"),
        ("Options\n", "o.csv has no options"),
    ],
)
def test_options_csv_is_read_or_rejected(adjudge, server, text, message):
    Path("o.csv").write_text(text)

    assert message in adjudge("run o.csv --format text --choose Which? --options-file o.csv").err


@pytest.mark.parametrize("name", ["in.csv", "in.xlsx"])
def test_row_number_matches_spreadsheet(adjudge, server, name):
    rows = [[], [], ["Tickets"], [], ROWS[0], ROWS[1], [], ["d4", "Hello", "perhaps"]]

    result = adjudge(f"grade {save_rows(name, rows)} {RULE_FLAGS} --label truth")

    assert f"Row 8 of {name}" in result.err


def test_partial_column_name_error_has_suggestion(adjudge, server):
    result = adjudge(f"run {save_rows('in.csv', [['id', 'Support Ticket Body'], ['1', 'Hi']])} {RULE_FLAGS}")

    assert "Did you mean --column 'Support Ticket Body'?" in result.err


def test_missing_model_directory_exits_2(adjudge):
    result = adjudge(f"run {save_rows('in.csv', ROWS)} {RULE_FLAGS} --model local/lerned")

    assert (result.exit_code, 'no directory "lerned"' in result.err) == (2, True)


def test_model_receives_displayed_numbers(adjudge, server):
    workbook = openpyxl.Workbook()
    for row in (["postcode", "rate"], [2134, 0.15]):
        workbook.active.append(row)
    workbook.active["A2"].number_format, workbook.active["B2"].number_format = "00000", "0%"
    workbook.save("in.xlsx")

    adjudge("run in.xlsx --column postcode --column rate --when Local.")

    assert get_sent_states(server) == [{"postcode": "02134", "rate": "15%"}]


def test_error_cell_fails_only_rows_that_read_it(adjudge, server):
    file = save_rows("in.csv", [["id", "body", "other"], ["1", "#N/A", "x"], ["2", "money", "#N/A"]])

    result = adjudge(f"run {file} {RULE_FLAGS}")

    assert (result.exit_code, result.get_column("refund_status"), get_sent_states(server)) == (
        1,
        ["failed", "decided"],
        ["money"],
    )
    assert (result.rows[0]["body"], "Cell B2" in result.rows[0]["refund_note"]) == ("#N/A", True)
