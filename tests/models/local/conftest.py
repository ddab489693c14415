import os
import shutil
import subprocess
import sys
import textwrap
from contextlib import closing

import pytest
from frozendict import frozendict

from adjudge.core.questions import NoulQuestion
from adjudge.core.serialization import freeze_json
from adjudge.models.base import Reply, Request
from adjudge.models.local import LocalModel
from adjudge.models.local.artifacts import (
    LARGE_REPOSITORY,
    MULTILINGUAL_REPOSITORY,
    SMALL_REPOSITORY,
    install_embedder,
    install_nli_model,
)


# `multilingual=False` makes the answers independent of whether the developer has installed the multilingual models.
@pytest.fixture(scope="session")
def local_model():
    with closing(LocalModel(multilingual=False)) as model:
        yield model


@pytest.fixture(scope="session")
def fast_model():
    with closing(LocalModel("local-fast", multilingual=False)) as model:
        model.download()
        yield model


@pytest.fixture(scope="session")
def multilingual_home(tmp_path_factory):
    """An ADJUDGE_HOME with the multilingual embedder, whose presence in the developer's would change every version."""
    home_directory = tmp_path_factory.mktemp("multilingual")
    (home_directory / "models").mkdir()
    repositories = (SMALL_REPOSITORY, LARGE_REPOSITORY, MULTILINGUAL_REPOSITORY)
    for directory in [install_embedder(), *(install_nli_model(repository, "int8") for repository in repositories)]:
        (home_directory / "models" / directory.name).symlink_to(directory, target_is_directory=True)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("ADJUDGE_HOME", str(home_directory))
        LocalModel(multilingual=True).download()
    yield home_directory
    shutil.rmtree(home_directory)


@pytest.fixture
def answer_question(local_model):
    """Return a function that returns the embedded model's answer to one question about one state."""

    def get_answer(state, question, model=local_model):
        [reply] = model.answer([Request(freeze_json(state), {"q": question})])
        assert isinstance(reply, Reply), reply
        return reply.answers["q"]

    return get_answer


@pytest.fixture
def predict_probability(answer_question, local_model):
    """Return a function that computes P(yes) for a sentence, with optional `true=` and `false=` criteria."""

    def get_probability(state, sentence, model=local_model, **criteria):
        return answer_question(state, NoulQuestion(sentence, frozendict(criteria) or None), model).probability

    return get_probability


@pytest.fixture
def start_python():
    """Return a function that starts a script in a new interpreter, with additional environment variables."""
    processes = []

    def start_process(script, **variables):
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        command = [sys.executable, "-c", textwrap.dedent(script)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        processes.append(subprocess.Popen(command, env=environment, text=True, **pipes))
        return processes[-1]

    yield start_process
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def run_python(start_python):
    """Return a function that captures a script's stdout, and asserts exit code 0 and an empty stderr."""

    def run_script(script, **variables):
        process = start_python(script, **variables)
        stdout, stderr = process.communicate()
        assert (process.returncode, stderr) == (0, ""), stderr
        return stdout.strip()

    return run_script
