import pytest

from raykiln.storage import outages
from support.s3_proxy import Proxy, serving


class FakeTime:
    """Stands in for the `time` module. Only sleeping moves it."""

    def __init__(self):
        self.now = 1e9

    def sleep(self, seconds):
        self.now += seconds

    def time(self):
        return self.now

    monotonic = time


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(outages, "time", clock := FakeTime())
    return clock


@pytest.fixture
def proxy(bucket, s3_server, monkeypatch):
    """In front of `bucket`."""
    with serving(Proxy(s3_server["AWS_ENDPOINT_URL"])) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy
