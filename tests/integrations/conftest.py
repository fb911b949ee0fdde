import os
from unittest import mock

import pytest

from lightning_throughput.integrations.integration import Integration
from tests.helpers import FakeTime


@pytest.fixture
def time(monkeypatch):
    """The clock of every integration moves only when a test says so."""
    fake = FakeTime()
    monkeypatch.setattr(Integration, "machine", fake)
    return fake


@pytest.fixture(autouse=True)
def own_environment():
    """transformers 4.45 passes its arguments on in environment variables, which would reach later tests."""
    with mock.patch.dict(os.environ):
        yield
