import shutil

import pytest

from adjudge import Fixture, Judge
from tests.training_data import create_rows, desk, get_labels, is_flagged, tier


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("learned") / "model"
    rules = {"flagged": is_flagged, "desk": desk, "tier": tier}
    with Judge("local-fast") as judge:
        judge.learn(rules, [Fixture(text, get_labels(category)) for text, category in create_rows()], out=directory)
    return directory


@pytest.fixture(scope="session")
def learned_judge(model_directory):
    with Judge(f"local/{model_directory}") as judge:
        yield judge


@pytest.fixture
def copied_directory(model_directory, tmp_path):
    return shutil.copytree(model_directory, tmp_path / "copy")


@pytest.fixture(scope="session")
def base_judge():
    with Judge("local-fast") as judge:
        yield judge
