import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from adjudge import Fixture, InputError, Judge, Policy, choose_from, html_report, means, scale
from adjudge.testing import ScriptedModel
from harness.fake_server import FakeServer
from tests.cli.shell import Shell
from tests.server.viewer.sample_ledger import DISPLAYED_MARKUP, MARKUP, REFUND, extract_text

ANSWER_LABEL_PAIRS = [(0.99, True), (0.95, False), (0.92, True), (0.6, False), (0.03, False), (0.01, True)]


def grade_rows(rule=REFUND, rows=ANSWER_LABEL_PAIRS, **options):
    """Grade `rule` on `rows`, which are pairs of the model's answer and the label."""
    answers = {f"Row {index}": answer for index, (answer, _) in enumerate(rows)}
    script = {"refund": answers.get, "rule": answers.get, "other": 0.01}
    with Judge(ScriptedModel(script), **options) as judge:
        return judge.grade(rule, [Fixture(f"Row {index}", label) for index, (_, label) in enumerate(rows)])


def extract_table_rows(page):
    return [extract_text(row) for row in re.findall(r"<tr>.*?</tr>", page, re.DOTALL)][1:]


def extract_misclassified_indexes(page):
    return [int(index) for index in re.findall(r"Row (\d+)", page)]


def test_error_curve_marks_current_policy():
    page = html_report(grade_rows(policy=Policy.of(yes_above=0.98, no_below=0.05)))

    assert re.findall(r"\d: ([\d.]+)% decided, ([\d.]+)% incorrect", page) == [
        ("33.3", "50.0"),
        ("50.0", "33.3"),
        ("66.7", "50.0"),
        ("83.3", "40.0"),
        ("100.0", "50.0"),
    ]
    assert "This policy: 50.0% decided, 33.3% incorrect" in page


def test_condition_has_reliability_confusion_and_errors():
    page = html_report(grade_rows())

    assert "3 rows: predicted probability 95.3%, observed frequency 66.7%" in page
    assert extract_table_rows(page) == ["true 2 1 ·", "false 1 1 1"]
    assert extract_misclassified_indexes(page) == [5, 1]
    assert "P(yes) 0.01" in page


def test_compound_rule_has_no_reliability_plot():
    page = html_report(grade_rows(REFUND | means("It is something else.").named("other")))

    assert "it has no probability to check" in page
    assert "predicted probability" not in page
    assert "This policy: 83.3% decided, 40.0% incorrect" in page


def test_scale_errors_are_sorted_by_distance():
    rule = scale("How urgent?", ["low", "mid", "high"]).named("rule")
    page = html_report(grade_rows(rule, [(1, "low"), (2, "low"), (2, "high")]))

    assert extract_misclassified_indexes(page) == [1, 0]
    assert extract_table_rows(page) == ["low · 1 1 ·", "high · · 1 ·"]


def test_many_options_use_confusion_list():
    rule = choose_from([f"o{index}" for index in range(30)], by="Which?").named("rule")
    page = html_report(grade_rows(rule, [("o1", "o1"), ("o2", "o1"), ("o2", "o1"), ("o9", "o9")]))

    assert extract_table_rows(page) == ["o1 1 2 · o2 (2)", "o9 1 · ·"]


@pytest.mark.parametrize(
    ("probability", "finding"), [(0.5, "The rule decided nothing"), (0.01, "The rule never predicts yes")]
)
def test_findings_are_shown(probability, finding):
    assert finding in html_report(grade_rows(rows=[(probability, True), (probability, False)]))


def test_non_report_argument_is_rejected():
    with pytest.raises(InputError, match="must be one or more results of grade"):
        html_report([grade_rows()])


def test_page_is_self_contained_escaped_and_responsive(browser, tmp_path):
    with Judge(ScriptedModel({MARKUP: MARKUP})) as judge:
        rule = choose_from([MARKUP, "bugs"], by=MARKUP)
        markup_report = judge.grade(rule, [Fixture(MARKUP + "y" * 500, "bugs", MARKUP)])
    report_path = tmp_path / "report.html"
    report_path.write_text(html_report(grade_rows(), markup_report, notes=[MARKUP]), encoding="utf-8")

    with browser.new_context(viewport={"width": 360, "height": 700}, color_scheme="dark") as context:
        page, events = context.new_page(), []
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.goto(report_path.as_uri())

        expect(page.locator("#rule-2 .misclassification .user-text")).to_contain_text(DISPLAYED_MARKUP)
        expect(page.get_by_role("img", name="Error against coverage")).to_have_count(2)
        assert page.locator("img, script, link").count() == 0
        assert page.evaluate("() => document.documentElement.scrollWidth") <= 360
        assert page.evaluate(r"() => +getComputedStyle(document.body).backgroundColor.match(/\d+/)") < 50
    assert events == [report_path.as_uri()]


@pytest.fixture
def run_grade(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("rows.csv").write_text("body,a,b\nPay me back,yes,no\nThanks,no,no\n")
    Path("rules.toml").write_text('[refund]\nwhen = "It asks for money."\n[spam]\nwhen = "It is spam."\n')
    flags = "rows.csv --column body --rules rules.toml --label refund=a --label spam=b"
    with FakeServer() as server:
        yield lambda extra_flags: Shell(capsys)(f"grade {flags} --base-url {server.url} --model fake {extra_flags}")


def test_command_writes_report_when_gate_fails(run_grade):
    assert run_grade("--report grades.html --yes-above 1 --no-below 0 --min-coverage 1").exit_code == 1

    assert re.findall("<h1>(.*)</h1>", Path("grades.html").read_text(encoding="utf-8")) == ["refund", "spam"]


@pytest.mark.parametrize(
    ("report_path", "message"),
    [
        ("missing/x.html", "does not exist. Choose another --report, or create it"),
        ("link.html", "is the input file"),
        ("rules.toml", "must name an .html file"),
    ],
)
def test_invalid_report_path_is_rejected_before_grading(run_grade, report_path, message):
    Path("link.html").symlink_to("rows.csv")
    result = run_grade(f"--report {report_path}")

    assert result.exit_code == 2
    assert message in " ".join(result.err.split())
    assert not Path(".adjudge").exists()
