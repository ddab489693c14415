import random
from contextlib import ExitStack

import pytest

import adjudge
from adjudge import (
    Fixture,
    InputError,
    Judge,
    LocalModel,
    NoulAnswer,
    Reply,
    choose_from,
    is_decided,
    predicate,
    truth_of,
)
from adjudge.testing import ScriptedModel
from tests.training_data import (
    DESK_BY_CATEGORY,
    PRODUCTS_BY_CATEGORY,
    SENTENCE_TEMPLATES,
    create_fixtures,
    create_rows,
    desk,
    is_flagged,
)

ORANGES_TEXT, SAWS_TEXT = "Please send me ten oranges.", "Please send me ten saws."


@pytest.fixture(scope="module")
def judge():
    with Judge("local-fast") as judge:
        yield judge


@pytest.fixture
def create_judge():
    """Return a function that creates a judge, which is closed after the test."""
    with ExitStack() as stack:
        yield lambda model: stack.enter_context(Judge(model))


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "model"


def test_report_compares_base_model_and_head(output_directory):
    with adjudge.configure():
        report = adjudge.learn(is_flagged, create_fixtures("flagged"), out=output_directory)

    assert report.before.accuracy < 0.8 < 0.9 < report.accuracy
    assert (report.total, report.kept_plain, report.model) == (54, False, f"local/{output_directory}")
    assert "(cross-validated)" in str(report)


def test_row_order_and_duplicates_are_ignored(judge, tmp_path):
    repeated_fixtures = create_fixtures("flagged") * 2 + create_fixtures(
        "flagged", [(f" {text} ", category) for text, category in create_rows()]
    )
    random.Random(0).shuffle(repeated_fixtures)

    original_report = judge.learn(is_flagged, create_fixtures("flagged"), out=tmp_path / "original")
    repeated_report = judge.learn(is_flagged, repeated_fixtures, out=tmp_path / "repeated")

    assert (repeated_report.total, repeated_report.duplicates) == (54, 108)
    assert repeated_report.after == original_report.after


def test_duplicates_do_not_leak_across_folds(judge, output_directory):
    rng = random.Random(0)
    random_rows = [(text, rng.random() < 0.5) for text, _ in create_rows()]
    repeated_fixtures = [
        Fixture(transform_text(text), label)
        for text, label in random_rows
        for transform_text in (str, str.upper, "{}!".format)
    ]

    report = judge.learn(is_flagged, repeated_fixtures, out=output_directory)

    assert report.accuracy < 0.7
    assert report.kept_plain or report.after.coverage < 0.1


class PerfectModel(LocalModel):
    def answer(self, requests):
        probabilities = {text: float(category == "fruit") for text, category in create_rows()}
        return [
            Reply("", dict.fromkeys(request.questions, NoulAnswer(probabilities[request.state])))
            for request in requests
        ]


def test_base_model_is_used_without_improvement(judge, create_judge, output_directory):
    judge.learn(is_flagged, create_fixtures("flagged"), out=output_directory)

    report = create_judge(PerfectModel("local-fast")).learn(
        is_flagged, create_fixtures("flagged"), out=output_directory
    )

    assert (report.kept_plain, report.after) == (True, report.before)
    assert "the base model is used" in str(report)
    assert create_judge(report.model).engine.model.version() == judge.engine.model.version()


def test_rows_decided_by_predicate_are_skipped(judge, create_judge, output_directory):
    rule = predicate(lambda row: row["open"]) & ~is_flagged
    fixtures = [Fixture({"text": text, "open": True}, category != "fruit") for text, category in create_rows()]
    fixtures += [
        Fixture({"text": f"Lost: {product}", "open": False}, False) for product in PRODUCTS_BY_CATEGORY["tools"]
    ]
    fixtures.append(Fixture({"text": " ", "open": True}, True))

    report = judge.learn(rule, fixtures, out=output_directory, seen_as=lambda row: row["text"])

    assert (report.total, report.skipped) == (54, 8)
    learned_judge = create_judge(report.model)
    assert truth_of(learned_judge.given(ORANGES_TEXT).when(is_flagged).run()) is True
    assert truth_of(learned_judge.given(SAWS_TEXT).when(is_flagged).run()) is False


def test_unlabelled_option_is_never_decided(judge, create_judge, output_directory):
    options = {"north": None, "south": None, "clothing": "Shirts, coats and other clothes."}
    rule = choose_from(options, by="Which desk takes this?")
    fixtures = [Fixture(text, DESK_BY_CATEGORY[category]) for text, category in create_rows() if category != "clothes"]

    report = judge.learn(rule, fixtures, out=output_directory)
    learned_judge = create_judge(report.model)

    assert (report.kept_plain, report.unlabelled) == (False, ("clothing",))
    assert not any(
        is_decided(learned_judge.given(template.format("coats")).choose(rule).run()) for template in SENTENCE_TEMPLATES
    )


def test_large_choice_omits_base_model(judge, create_judge, output_directory):
    combinations = [(category, template) for category in PRODUCTS_BY_CATEGORY for template in SENTENCE_TEMPLATES]
    rule = choose_from([f"bin {index}" for index in range(len(combinations))], by="Which bin?")
    fixtures = [
        Fixture(template.format(product), f"bin {index}")
        for index, (category, template) in enumerate(combinations)
        for product in PRODUCTS_BY_CATEGORY[category][:-1]
    ]

    report = judge.learn(rule, fixtures, out=output_directory)

    assert not report.uses_entailment
    assert create_judge(report.model).given(ORANGES_TEXT).choose(rule).run().value == "bin 0"


def test_end_of_long_text_is_embedded(judge, output_directory):
    prefix = "Our office is closed on public holidays, and the front desk opens at nine. " * 40
    long_rows = [(prefix + f"{text} " * 12, category) for text, category in create_rows()[:36:3]]

    report = judge.learn(is_flagged, create_fixtures("flagged", long_rows), out=output_directory)

    assert report.before.accuracy < 0.8 < report.accuracy


def test_configured_model_is_not_called(output_directory):
    model = ScriptedModel({})

    reports = Judge(model).learn({"desk": desk}, {"desk": create_fixtures("desk")}, out=output_directory)

    assert reports["desk"].accuracy > 0.9
    assert model.requests == []


INVALID_DATASETS = {
    "unknown label": (desk, [*create_fixtures("desk"), Fixture("Nails.", "east")], '"east" is not one of'),
    "one class": (is_flagged, create_fixtures("flagged")[:18], "have the same label"),
    "too few rows": (is_flagged, create_fixtures("flagged")[14:22], "too few labels"),
    "too few rows in one class": (is_flagged, create_fixtures("flagged")[16:], "too few labels"),
    "too few distinct rows": (is_flagged, create_fixtures("flagged")[14:22] * 9, "too few labels"),
    "no labels": (is_flagged, [], "no labelled rows"),
    "two sentences": (is_flagged & "It is late.", create_fixtures("flagged"), "Label each sentence"),
    "only predicates": (predicate(len), create_fixtures("flagged"), "only code predicates"),
    "unserialisable subject": (is_flagged, [Fixture(object(), True)], "seen_as"),
    "labels without keys": ({"a": is_flagged, "b": desk}, create_fixtures("flagged"), "{key: expected}"),
    "labels for unknown rule": ({"a": is_flagged}, {"b": create_fixtures("flagged")}, 'labels for "b"'),
    "rule without labels": ({"a": is_flagged, "b": desk}, {"a": create_fixtures("flagged")}, 'no labels for "b"'),
    "duplicate question": (
        {"a": is_flagged, "b": ~is_flagged},
        dict.fromkeys("ab", create_fixtures("flagged")),
        "same question",
    ),
}


@pytest.mark.parametrize(("rule", "fixtures", "message"), INVALID_DATASETS.values(), ids=INVALID_DATASETS)
def test_invalid_dataset_writes_nothing(judge, output_directory, rule, fixtures, message):
    with pytest.raises(InputError, match=message):
        judge.learn(rule, fixtures, out=output_directory)

    assert not output_directory.exists()


@pytest.mark.parametrize("relative_path", ["", "notes.txt", "missing/model"])
def test_invalid_output_directory_is_unchanged(judge, tmp_path, relative_path):
    (tmp_path / "notes.txt").write_text("user data")

    with pytest.raises(InputError, match="Choose"):
        judge.learn(is_flagged, create_fixtures("flagged"), out=tmp_path / relative_path)

    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("notes.txt", "user data")]
