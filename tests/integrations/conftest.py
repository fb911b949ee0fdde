import pytest

from lightning_throughput.integrations.integration import Integration
from tests.helpers import FakeTime


@pytest.fixture
def time(monkeypatch):
    """The clock of every integration moves only when a test says so."""
    fake = FakeTime()
    monkeypatch.setattr(Integration, "machine", fake)
    return fake
