"""Immutable value types and pure functions: questions, answers, policies, evidence and errors."""
