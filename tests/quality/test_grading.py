import pytest

from adjudge import Fixture, IncompleteRun, InputError, Judge, choose_from, scale
from adjudge.testing import ScriptedModel

judge = Judge(ScriptedModel({"yes": float, "Which?": str, "How much?": int}))


def test_condition_metrics_cover_decided_rows():
    labelled_subjects = [("0.95", True), ("0.99", False), ("0.01", False), ("0.02", False), ("0.5", True), (" ", True)]

    report = judge.grade("yes", [Fixture(subject, label) for subject, label in labelled_subjects])

    assert (report.total, report.decided, report.abstentions, report.skipped) == (5, 4, 1, 1)
    assert (report.accuracy, report.coverage, report.precision, report.recall) == (0.75, 0.8, 0.5, 0.5)
    assert report.accuracy_interval == pytest.approx((0.1941, 0.9937), abs=1e-4)
    assert [(entry.fixture.subject, entry.judgment.value) for entry in report.misjudged] == [("0.99", True)]
    assert "no better than a constant" in str(report)


def test_choice_and_scale_confusion_matrices():
    choice_report = judge.grade(choose_from(["a", "b"], by="Which?"), [Fixture("a", "a"), Fixture("a", "b")])
    scale_report = judge.grade(scale("How much?", ["low", "high"]), [Fixture("1", 1), Fixture("1", "low")])

    assert choice_report.confusion == {"a": {"a": 1}, "b": {"a": 1}}
    assert scale_report.confusion == {"high": {"high": 1}, "low": {"high": 1}}


@pytest.mark.parametrize("fixtures", [[], [Fixture("0.9", "perhaps")], [("0.9", True)], [Fixture(" ", True)]])
def test_invalid_fixtures_are_rejected(fixtures):
    with pytest.raises(InputError):
        judge.grade("yes", fixtures)


def test_failure_is_not_counted_as_abstention():
    with pytest.raises(IncompleteRun) as exc_info:
        judge.grade("yes", [Fixture("0.95", True), Fixture("no number", True)])

    assert (exc_info.value.result.failed, exc_info.value.result.abstentions) == (1, 0)


def test_option_named_uncertain_is_not_abstention():
    mood_rule = choose_from(["sure", "uncertain"], by="Mood?")
    judge = Judge(ScriptedModel({"Mood?": "uncertain"}))

    assert judge.grade(mood_rule, [Fixture("a", "sure")]).confusion == {"sure": {'"uncertain"': 1}}
