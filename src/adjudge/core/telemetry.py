"""Disables the telemetry of dependencies, in this process and in its child processes."""

import os
import sys

_ONNXRUNTIME_OPT_OUT = "ORT_DISABLE_TELEMETRY"

HAS_ONNXRUNTIME_STARTED_TELEMETRY = "onnxruntime" in sys.modules and os.environ.get(_ONNXRUNTIME_OPT_OUT) != "1"
"""Whether the program imported onnxruntime before adjudge, without the opt-out that it reads on import."""


def disable_telemetry() -> None:
    """Set the opt-out variables. huggingface_hub forwards its opt-out to hf-xet."""
    os.environ[_ONNXRUNTIME_OPT_OUT] = "1"
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
