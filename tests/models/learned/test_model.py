import pickle
import subprocess
import sys

import pytest

from adjudge import Judge, Request, choose_from, is_decided, means, truth_of
from tests.training_data import (
    DESK_BY_CATEGORY,
    create_fixtures,
    create_holdout_rows,
    create_rows,
    desk,
    get_labels,
    is_flagged,
    tier,
)


def get_model_versions(judgments):
    return {key: record.model for record in judgments.evidence.requests for key in record.questions}


@pytest.mark.parametrize(("text", "category"), create_holdout_rows()[::3])
def test_holdout_rows_are_correct(learned_judge, text, category):
    expression = learned_judge.given(text).with_policy(choice_confidence=0.5, score_confidence=0.5)
    judgments = expression.ask(flagged=is_flagged, desk=desk, tier=tier).run()

    actual_labels = {
        "flagged": judgments[is_flagged].value,
        "desk": judgments[desk].value,
        "tier": judgments[tier].value.level,
    }
    assert actual_labels == get_labels(category)


def test_unlearned_question_uses_base_model(learned_judge, base_judge):
    text, is_fruit = "Please send me ten oranges.", means("This is about fruit.")

    judgments = learned_judge.given(text).ask(flagged=is_flagged, is_fruit=is_fruit).run()
    base_judgments = base_judge.given(text).ask(is_fruit=is_fruit).run()

    assert get_model_versions(judgments)["flagged"].startswith("learned-")
    assert get_model_versions(judgments)["is_fruit"] == get_model_versions(base_judgments)["is_fruit"]
    assert judgments.evidence.judgments[-1].probability == pytest.approx(
        base_judgments.evidence.judgments[0].probability
    )


def test_reordered_options_use_same_head(learned_judge):
    reordered_rule = choose_from(list(DESK_BY_CATEGORY.values())[::-1], by="Which desk takes this?")

    judgment = learned_judge.given("Please send me ten oranges.").choose(reordered_rule).run()

    assert judgment.value == DESK_BY_CATEGORY["fruit"]


def test_compound_rule_uses_head(learned_judge):
    rule = ~is_flagged & "Something is requested."

    assert truth_of(learned_judge.given("Please send me ten oranges.").when(rule).run()) is False


@pytest.mark.parametrize(
    "text",
    [
        "The senate voted on the budget after a long night of debate.",
        "Mi abuela vive cerca del mar desde hace muchos años.",
        "Please send me ten hammers. " * 200 + "Please send me ten oranges.",
    ],
    ids=["other topic", "other language", "excessive length"],
)
def test_outlier_is_uncertain(learned_judge, text):
    judgments = learned_judge.given(text).ask(flagged=is_flagged, desk=desk).run()

    assert not any(map(is_decided, judgments.values()))


def test_answer_is_independent_of_batch(learned_judge):
    texts = [text for text, _ in create_holdout_rows()]

    batched_evidence = [
        outcome.judgments.evidence for outcome in learned_judge.each(texts).ask(flagged=is_flagged).stream()
    ]
    single_evidence = learned_judge.given(texts[4]).when(is_flagged).run().evidence

    assert batched_evidence[4].judgments[0].probability == pytest.approx(
        single_evidence.judgments[0].probability, abs=1e-4
    )


def test_mixed_request_is_fully_answered(learned_judge):
    questions = {"a": is_flagged.spec.question, "b": means("This is about fruit.").spec.question}
    model = pickle.loads(pickle.dumps(learned_judge.engine.model))

    (reply,) = model.answer([Request("Please send me ten oranges.", questions)])

    assert reply.model == model.version()
    assert [reply.answers[key].probability > 0.5 for key in questions] == [True, True]


def test_certify_rejects_training_rows(learned_judge):
    uppercase_rows = [(text.upper(), category) for text, category in create_rows()]

    certificate = learned_judge.certify(is_flagged, create_fixtures("flagged", uppercase_rows), max_error=0.2)

    assert not certificate
    assert "learned from 54 of these rows" in certificate.reason
    assert not learned_judge.engine.model.has_learned_from(create_holdout_rows()[0][0])


def test_retraining_invalidates_only_that_rule_in_cache(copied_directory, base_judge, tmp_path):
    def run_rules():
        with Judge(f"local/{copied_directory}", cache=tmp_path / "cache.db") as judge:
            return judge.given("Please send me ten oranges.").ask(flagged=is_flagged, desk=desk).run()

    original_judgments = run_rules()
    base_judge.learn(~is_flagged, create_fixtures("flagged"), out=copied_directory)
    retrained_judgments = run_rules()

    assert (original_judgments[is_flagged].value, retrained_judgments[is_flagged].value) == (True, False)
    assert {key: record.cached for record in retrained_judgments.evidence.requests for key in record.questions} == {
        "flagged": False,
        "desk": True,
    }
    assert len(list(copied_directory.glob("*.safetensors"))) == 3


def test_planning_skips_numpy_and_inference_skips_sklearn(model_directory):
    script = f"""if True:
        import sys, adjudge
        judge = adjudge.Judge({f"local/{model_directory}"!r})
        expression = judge.given("Ten apples.").ask(a="This is a case for Unit 7.", b="This is spam.")
        print(expression.plan().request_count, "numpy" in sys.modules)
        expression.run()
        print("sklearn" in sys.modules, "scipy" in sys.modules)
    """

    stdout = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout

    assert stdout.split() == ["2", "False", "False", "False"]
