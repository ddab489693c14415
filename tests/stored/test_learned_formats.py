"""A learned model of each manifest version answers on the base model that it was fitted to."""

import json
import shutil
from pathlib import Path

import pytest

from adjudge import InputError, Judge, truth_of
from adjudge.models.learned import LearnedModel
from adjudge.models.local.artifacts import BASE_REPOSITORY, SMALL_REPOSITORY
from tests.training_data import create_fixtures, desk, is_flagged

STORED_DIRECTORY = Path(__file__).parent
# The P(yes) of the head and of the base model, in the release that wrote manifest version 1.
VERSION_1_PROBABILITIES = {
    "Please send me ten oranges.": {"head": 0.914, "base": 0.932},
    "The saws arrived yesterday.": {"head": 0.286, "base": 0.023},
    "The committee postponed its vote on the budget until spring.": {"head": 0.294, "base": 0.029},
}


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(STORED_DIRECTORY / "v1/learned", tmp_path / "learned")


def assert_version_1_answers(directory):
    with Judge(f"local/{directory}") as judge:
        for text, expected in VERSION_1_PROBABILITIES.items():
            requests = judge.given(text).ask(head=is_flagged, base="This is about fruit.").run().evidence.requests
            answers = {key: answer for request in requests for key, answer in request.answers.items()}
            # int8 kernels round differently on each instruction set.
            assert {key: answer.probability for key, answer in answers.items()} == pytest.approx(expected, abs=0.02)
            assert answers["base"].answered_by == Path(BASE_REPOSITORY.name).name


def test_version_1_retains_probabilities(directory):
    assert_version_1_answers(directory)


def test_learning_into_version_1_retains_base_model(directory):
    with Judge("local") as judge:
        judge.learn(desk, create_fixtures("desk"), out=directory)

    manifest = json.loads((directory / "adjudge-model.json").read_text())
    assert (manifest["version"], manifest["base"]["source"], len(manifest["heads"])) == (2, BASE_REPOSITORY.name, 2)
    assert_version_1_answers(directory)


def test_version_1_rejects_other_base_model(directory):
    with pytest.raises(InputError, match="different embedded model"):
        Judge("local-fast").learn(desk, create_fixtures("desk"), out=directory)


def test_version_1_small_source_is_unpinned(directory):
    manifest_path = directory / "adjudge-model.json"
    manifest_path.write_text(manifest_path.read_text().replace("null", json.dumps(SMALL_REPOSITORY.name)))

    assert LearnedModel(directory).base_model.source_name == f"{SMALL_REPOSITORY.name}@main"


def test_version_2_uses_default_model():
    with Judge(f"local/{STORED_DIRECTORY / 'v2/learned'}") as judge:
        assert judge.engine.model.base_model.version() == Judge("local").engine.model.version()
        assert truth_of(judge.given("Please send me ten apples.").when(is_flagged).run()) is True
