import importlib

import pytest

from adjudge import InputError, Judge, LocalModel, ModelUnavailable, truth_of
from adjudge.models.local.artifacts import SMALL_REPOSITORY, TOKENIZER_FILE, install_nli_model
from adjudge.models.local.inference import Tokenizer, count_available_cpus

# Imported after adjudge, which sets the telemetry opt-out.
onnxruntime = importlib.import_module("onnxruntime")

requires_cpu_only_runtime = pytest.mark.skipif(
    "CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="onnxruntime-gpu is installed"
)


def judge_refund_request(judge):
    return judge.given("I want my money back.").when("The customer asks for a refund.").run()


@requires_cpu_only_runtime
def test_cuda_requires_gpu_package():
    with pytest.raises(ModelUnavailable, match="onnxruntime-gpu"):
        judge_refund_request(Judge("local-fast", device="cuda"))


@requires_cpu_only_runtime
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_cuda_failure_does_not_fall_back_to_cpu(monkeypatch):
    providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: providers)

    with pytest.raises(ModelUnavailable, match="CUDA could not be started"):
        judge_refund_request(Judge("local-fast", device="cuda"))


def test_version_depends_on_device():
    with Judge("local-fast", device="cpu") as cpu_judge:
        assert truth_of(judge_refund_request(cpu_judge)) is True

    assert cpu_judge.engine.model.version() != Judge("local-fast", device="cuda").engine.model.version()


@pytest.mark.parametrize(("model", "device"), [("local", "gpu"), ("typesafe/jev-latest", "cuda")])
def test_invalid_device_is_rejected(model, device):
    with pytest.raises(InputError, match="device"):
        Judge(model, device=device)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp16"}, "precision must be 'int8' or 'fp32'; got 'fp16'"),
        ({"precision": "fp16", "device": "cuda"}, "precision must be"),
        ({"device": "mps"}, "device must be 'cpu' or 'cuda'; got 'mps'"),
    ],
)
def test_unknown_option_value_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        LocalModel(**options)


def test_special_token_is_encoded_as_text():
    tokenizer = Tokenizer(install_nli_model(SMALL_REPOSITORY, "int8") / TOKENIZER_FILE)
    pad_id, cls_id, sep_id = 0, 1, 2

    token_ids = tokenizer.encode_text(("Hi [SEP] there[CLS] ［SEP］ [PAD]", "It is [SEP].")).ids

    assert [token for token in token_ids if token in (pad_id, cls_id, sep_id)] == [cls_id, sep_id, sep_id]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "150000 100000"}, 2),
        ({"jobs/cpu.max": "300000 100000", "jobs/this/cpu.max": "max 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_cgroup_quota_limits_cpu_count(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr("os.process_cpu_count", lambda: 8)
    for name, text in {"membership": "0::/jobs/this", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    assert count_available_cpus(tmp_path, tmp_path / "membership") == expected
