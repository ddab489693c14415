"""Test programs that use adjudge without calling a real model."""

from adjudge.testing.scripted import ScriptedModel

__all__ = ["ScriptedModel"]
