"""Models that answer over HTTP. The HTTP client is imported at the first request, not with this package."""

from adjudge.models.hosted.model import OpenAI, OpenRouter, SystemOne, TypeSafe
from adjudge.models.hosted.rate_limit import RetryPolicy

__all__ = ["OpenAI", "OpenRouter", "RetryPolicy", "SystemOne", "TypeSafe"]
