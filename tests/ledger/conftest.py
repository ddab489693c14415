import pytest

from adjudge import Ledger
from tests.ledger.sample_rules import create_ledger_judge


@pytest.fixture
def judge(ledger_location):
    with create_ledger_judge(ledger_location) as judge:
        yield judge


@pytest.fixture
def ledger(ledger_location):
    """Open a connection separate from the judge's, which reads only committed records."""
    with Ledger(ledger_location) as ledger:
        yield ledger
