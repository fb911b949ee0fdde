import pytest
import torch

from lightning_throughput import ThroughputMFUCallback
from tests.report.simulated import Cpu, Gpu


@pytest.fixture
def cpu(monkeypatch):
    machine = Cpu()
    monkeypatch.setattr(ThroughputMFUCallback, "machine", machine)
    return machine


@pytest.fixture
def gpu(monkeypatch):
    machine = Gpu()
    monkeypatch.setattr(torch.cuda, "Event", machine.event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    monkeypatch.setattr(ThroughputMFUCallback, "machine", machine)
    return machine
