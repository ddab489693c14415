"""The pytest entry point. Every pytest run loads it, so it is outside the package and imports adjudge lazily."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("adjudge_recording", "The JSON file of recorded answers that replaces adjudge's models.")
    help_text = "Send the questions that are missing from adjudge_recording to the real model, and record its answers."
    parser.getgroup("adjudge").addoption("--adjudge-record", action="store_true", help=help_text)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "adjudge_live: use the real model instead of adjudge_recording.")


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    # A conftest may import an application that calls `Judge.warm`, so replay starts before any conftest is loaded.
    should_record = early_config.known_args_namespace.adjudge_record
    if recording_path := early_config.getini("adjudge_recording"):
        from adjudge.testing.replay import install_replay

        install_replay(early_config, recording_path, should_record=should_record)
    elif should_record:
        raise pytest.UsageError("--adjudge-record needs a file. Set adjudge_recording in pytest's configuration.")
