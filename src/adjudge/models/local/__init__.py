"""The embedded model: open natural language inference (NLI) models that run on this machine."""

from adjudge.models.local.model import FAST_MODEL_NAME, LocalModel

__all__ = ["FAST_MODEL_NAME", "LocalModel"]
