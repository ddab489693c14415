from collections.abc import Iterator

import pytest

from adjudge.models.hosted import TypeSafe
from harness.fake_server import FakeServer
from tests.models.hosted.sample_requests import API_KEY, FAST_RETRY_POLICY


@pytest.fixture(autouse=True)
def server(monkeypatch: pytest.MonkeyPatch) -> Iterator[FakeServer]:
    with FakeServer() as fake_server:
        for name, value in fake_server.get_environment().items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("TYPESAFE_API_KEY", API_KEY)
        yield fake_server


@pytest.fixture
def model(server: FakeServer) -> Iterator[TypeSafe]:
    hosted_model = TypeSafe("jev-latest", timeout=20, retry=FAST_RETRY_POLICY)
    yield hosted_model
    hosted_model.close()
