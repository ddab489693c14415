import pytest

from harness.fake_server import FakeServer


@pytest.fixture
def server():
    with FakeServer() as fake_server:
        yield fake_server
