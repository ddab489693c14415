import json
import socket

import numpy as np
import pytest

from adjudge.core.errors import ModelUnavailable
from adjudge.models.local import LocalModel
from adjudge.models.local.artifacts import (
    CONFIG_FILE,
    GRAPH_FILE,
    SMALL_REPOSITORY,
    TOKENIZER_FILE,
    get_or_build_model_directory,
    install_nli_model,
)
from adjudge.models.local.onnx_export import WEIGHTS_FILE, GraphBuilder

NLI_LABELS = ["contradiction", "entailment", "neutral"]


@pytest.fixture
def create_model_directory(tmp_path, monkeypatch):
    """Return a function that writes an ONNX model with the constant logits [-4, 5, -4] and `labels`."""
    tokenizer_path = install_nli_model(SMALL_REPOSITORY, "int8") / TOKENIZER_FILE
    monkeypatch.setenv("ADJUDGE_HOME", str(tmp_path / "home"))

    def create_directory(labels):
        directory = tmp_path / "-".join(labels)
        (directory / "onnx").mkdir(parents=True)
        (directory / TOKENIZER_FILE).write_bytes(tokenizer_path.read_bytes())
        (directory / CONFIG_FILE).write_text(json.dumps({"model_type": "bert", "id2label": dict(enumerate(labels))}))
        with (directory / "onnx" / WEIGHTS_FILE).open("wb") as weights_file:
            graph = GraphBuilder(weights_file)
            shape = graph.add_node("Concat", graph.add_node("Shape", "input_ids", end=1), [3], axis=0)
            logits = graph.add_node("Expand", graph.add_weight(np.array([[-4, 5, -4]], np.float32)), shape)
            graph.save_model(directory / "onnx" / GRAPH_FILE, logits, ["rows", "classes"])
        return directory

    return create_directory


def test_entailment_class_is_found_by_name(create_model_directory, predict_probability):
    entailed_model, contradicted_model = (
        LocalModel(str(create_model_directory(labels)))
        for labels in (NLI_LABELS, ["NEUTRAL", "CONTRADICTION", "ENTAILMENT"])
    )

    assert predict_probability("Hello.", "It is a greeting.", entailed_model) >= 0.9
    assert predict_probability("Hello.", "It is a greeting.", contradicted_model) <= 0.1
    assert entailed_model.version().rpartition("-")[2] != contradicted_model.version().rpartition("-")[2]


def test_unnamed_labels_are_rejected(create_model_directory):
    with pytest.raises(ModelUnavailable, match=r"LABEL_0, LABEL_1, LABEL_2.*id2label"):
        LocalModel(str(create_model_directory(["LABEL_0", "LABEL_1", "LABEL_2"]))).version()


def test_missing_graph_is_rejected(create_model_directory):
    directory = create_model_directory(NLI_LABELS)
    (directory / "onnx" / GRAPH_FILE).unlink()

    with pytest.raises(ModelUnavailable, match="Export it to ONNX"):
        LocalModel(str(directory)).warm()


def test_corrupt_file_error_has_hint(create_model_directory):
    directory = create_model_directory(NLI_LABELS)
    (directory / TOKENIZER_FILE).write_text("{")

    with pytest.raises(ModelUnavailable, match="adjudge download"):
        LocalModel(str(directory)).warm()


def test_missing_directory_error_has_path(tmp_path):
    with pytest.raises(ModelUnavailable, match=r"no directory .*absent"):
        LocalModel(str(tmp_path / "absent")).warm()


def test_planning_imports_and_installs_nothing(run_python, tmp_path):
    script = """
        import sys
        from adjudge.core.questions import NoulQuestion
        from adjudge.models.local import LocalModel
        from adjudge.models.base import Request

        model = LocalModel()
        model.version()
        cost = model.estimate(Request("Hello.", {"q": NoulQuestion("It is spam.")})).cost
        print(cost, {"numpy", "onnxruntime", "tokenizers", "huggingface_hub"} & set(sys.modules))
    """

    assert run_python(script, ADJUDGE_HOME=tmp_path) == "0.0 set()"
    assert list(tmp_path.iterdir()) == []


def test_offline_download_error_has_hint(run_python, tmp_path):
    script = """
        from adjudge.core.errors import ModelUnavailable
        from adjudge.models.local import LocalModel

        try:
            LocalModel().download()
        except ModelUnavailable as error:
            print(error)
    """
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{bound_socket.getsockname()[1]}"
        message = run_python(
            script, ADJUDGE_HOME=tmp_path, HF_HUB_CACHE=tmp_path / "hub", HF_ENDPOINT=endpoint, NO_PROXY="127.0.0.1"
        )

    assert "Could not download" in message
    assert "adjudge download" in message
    assert not any(entry.is_dir() for entry in (tmp_path / "models").iterdir())


def test_concurrent_processes_build_once(start_python, tmp_path):
    script = """
        import time
        from adjudge.models.local.artifacts import get_or_build_model_directory

        def write_files(directory):
            print("built", end=" ")
            time.sleep(0.5)  # Holds the lock while the other processes start.
            (directory / "graph").write_text("complete")

        print((get_or_build_model_directory("model", write_files) / "graph").read_text())
    """

    processes = [start_python(script, ADJUDGE_HOME=tmp_path) for _ in range(3)]

    assert sorted(process.communicate()[0].strip() for process in processes) == [
        "built complete",
        "complete",
        "complete",
    ]


def test_killed_build_is_discarded(start_python, tmp_path, monkeypatch):
    script = """
        import time
        from adjudge.models.local.artifacts import get_or_build_model_directory

        def write_files(directory):
            (directory / "partial").touch()
            print(flush=True)
            time.sleep(600)

        get_or_build_model_directory("model", write_files)
    """
    build_process = start_python(script, ADJUDGE_HOME=tmp_path)
    build_process.stdout.readline()
    build_process.kill()
    monkeypatch.setenv("ADJUDGE_HOME", str(tmp_path))

    directory = get_or_build_model_directory(
        "model", lambda staging_directory: (staging_directory / "complete").touch()
    )

    assert [file.name for file in directory.iterdir()] == ["complete"]
