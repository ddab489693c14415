import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.server.viewer.sample_ledger import start_viewer


@pytest.fixture
def ledger_path(tmp_path):
    return str(tmp_path / "ledger.db")


@pytest.fixture
def viewer(ledger_path):
    with start_viewer(ledger_path) as session:
        yield session


@pytest.fixture(scope="module")
def browser():
    if not (executable_path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path)
