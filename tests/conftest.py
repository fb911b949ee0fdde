import functools
import gc
import logging

import pytest
import torch
from lightning.fabric.utilities import registry

from lightning_throughput import ThroughputMFUCallback
from tests.helpers import FakeTime
from tests.simulated import Cpu, Gpu


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish():
    registry.entry_points = functools.cache(registry.entry_points)  # or else each Trainer scans all packages
    gc.freeze()  # or else each full collection walks all of torch and transformers


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def time(monkeypatch):
    """The host clock moves only when a test says so."""
    fake = FakeTime()
    monkeypatch.setattr(ThroughputMFUCallback, "machine", fake)
    return fake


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
