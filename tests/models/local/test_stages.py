from contextlib import closing

import pytest
from frozendict import frozendict

from adjudge.core.questions import ChoiceQuestion, NoulQuestion
from adjudge.models.local import LocalModel, stages
from adjudge.models.local.artifacts import BASE_REPOSITORY, SMALL_REPOSITORY, HubRepository
from adjudge.models.local.scoring import Premise
from adjudge.models.local.text import MAX_SEQUENCE_LENGTH

REFUND_QUESTION = NoulQuestion("The customer asks for a refund.")
SMALL_NAME, LARGE_NAME = "deberta-v3-xsmall-zeroshot-v1.1-all-33", "deberta-v3-large-zeroshot-v2.0"
TURKISH_TEXT = "Paramı geri istiyorum, lütfen."


@pytest.fixture(scope="module")
def multilingual_model(multilingual_home):
    with pytest.MonkeyPatch.context() as monkeypatch, closing(LocalModel(multilingual=True)) as model:
        monkeypatch.setenv("ADJUDGE_HOME", str(multilingual_home))
        model.warm()
        monkeypatch.undo()
        yield model


@pytest.mark.parametrize(
    ("source", "is_multilingual", "language_codes", "expected"),
    [
        (None, False, set(), stages.DEFAULT_STAGES),
        (None, False, {"de", "fr"}, stages.LARGE_MODEL_STAGES),
        (None, False, {"de", "tr"}, None),
        (None, True, set(), stages.DEFAULT_STAGES),
        (None, True, {"de", "tr"}, stages.ENSEMBLE_STAGES),
        (SMALL_REPOSITORY, False, set(), stages.FAST_STAGES),
        (SMALL_REPOSITORY, False, {"de"}, None),
        (SMALL_REPOSITORY, True, {"de"}, stages.MULTILINGUAL_STAGES),
        (BASE_REPOSITORY, False, set(), stages.BASE_STAGES),
        (BASE_REPOSITORY, False, {"de"}, None),
    ],
)
def test_languages_select_stages(source, is_multilingual, language_codes, expected):
    assert stages.build_router(source, is_multilingual).select_stages(language_codes) == expected


def test_custom_model_answers_every_language():
    source = HubRepository("owner/name")

    assert stages.build_router(source, False).select_stages({"tr"}).first_model == source


def test_screened_no_names_small_model(answer_question):
    answer = answer_question("What a lovely sunny morning.", REFUND_QUESTION)

    assert (answer.probability <= 0.1, answer.answered_by) == (True, SMALL_NAME)


def test_yes_names_last_stage(answer_question, fast_model):
    answer = answer_question("Please refund my order.", REFUND_QUESTION)

    assert (answer.probability >= 0.9, answer.answered_by) == (True, LARGE_NAME)
    assert answer_question("Please refund my order.", REFUND_QUESTION, fast_model).answered_by == SMALL_NAME


def test_multilingual_models_decide_turkish(answer_question, multilingual_model):
    choice = ChoiceQuestion("Which team?", frozendict(billing=None, shipping=None))

    answer = answer_question(TURKISH_TEXT, REFUND_QUESTION, multilingual_model)

    assert (answer.probability >= 0.9, answer.guard) == (True, None)
    assert answer_question("Faturamdaki tutar yanlış görünüyor.", choice, multilingual_model).choice == "billing"


def test_installing_multilingual_models_changes_version(multilingual_home, local_model, monkeypatch, tmp_path):
    monkeypatch.setenv("ADJUDGE_HOME", str(tmp_path))
    assert LocalModel().version() == local_model.version()

    monkeypatch.setenv("ADJUDGE_HOME", str(multilingual_home))
    assert LocalModel().version() == LocalModel(multilingual=True).version() != local_model.version()


def test_windows_are_within_limit_of_both_vocabularies(multilingual_model):
    # The English vocabulary requires about twice as many tokens for this hypothesis as the multilingual one.
    hypothesis, models = "Müşteri ödediği ücretin iadesini istiyor. " * 8, multilingual_model._model_pool
    large_model = models.load_nli_model(stages.ENSEMBLE_STAGES.second_model)

    for sentence_count in range(15, 45):
        windows = Premise(f"{TURKISH_TEXT} " * sentence_count, multilingual_model._stage_router, models).get_windows(
            hypothesis
        )
        assert max(large_model.count_tokens(f"{window} {hypothesis}") for window in windows) + 3 <= MAX_SEQUENCE_LENGTH
