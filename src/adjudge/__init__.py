"""Evaluate natural-language rules on data, and return typed answers with their evidence."""

import lazy_loader

from adjudge.core.telemetry import disable_telemetry as _disable_telemetry

# This runs before any submodule can import onnxruntime or huggingface_hub.
_disable_telemetry()

# The public names are in __init__.pyi. Each is imported when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
