"""What a GPU would do, against fakes: a device that runs behind the host, and tensors that tell when they are read."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_throughput import ThroughputMFUCallback
from lightning_throughput.hardware.clock import EventClock
from tests.flops.test_prices import mlp, through
from tests.helpers import PEAK, Batches, Module, fit, make_trainer, packed, padded, tokens


class Gpu:
    """The host queues work and runs ahead, by three seconds of it at most."""

    def __init__(self):
        self.host = self.busy_until = 0.0
        self.waits, self.events = [], 0

    def run_on_host(self, seconds):
        self.host += seconds

    def launch(self, seconds):
        self.busy_until = max(self.busy_until, self.host) + seconds
        self.host = max(self.host + 0.01, self.busy_until - 3)

    def event(gpu, enable_timing):
        class Event:
            def record(self, stream):
                self.time = max(gpu.host, gpu.busy_until)

            def query(self):
                return gpu.host >= self.time

            def synchronize(self):
                gpu.waits.append(self.time)
                gpu.host = max(gpu.host, self.time)

            def elapsed_time(self, end):
                assert self.query() and end.query(), "CUDA raises for an event that has not been reached"
                return 1000 * (end.time - self.time)

        gpu.events += 1
        return Event()


@pytest.fixture
def gpu(monkeypatch):
    fake = Gpu()
    monkeypatch.setattr(torch.cuda, "Event", fake.event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    monkeypatch.setattr("lightning_throughput.run.clock_for", EventClock)
    return fake


@pytest.mark.parametrize("log_every", [1, 10])
def test_time_is_the_devices_own(gpu, log_every):
    run = fit(Module(step=lambda net, batch: gpu.launch(1)), [tokens(1, 1)] * 20, {"log_every_n_steps": log_every})
    rates = run.log["throughput/batches_per_sec"]
    assert rates == pytest.approx([1] * (18 if log_every == 1 else 2))


@pytest.mark.parametrize(("loading", "idle"), [(0.5, 0), (1.99, 0.5)])
def test_data_wait_is_the_time_the_device_stood_idle(gpu, loading, idle):
    batches = Batches([tokens(1, 1)] * 20, on_fetch=lambda: gpu.run_on_host(loading))
    run = fit(Module(step=lambda net, batch: gpu.launch(1)), batches, {"log_every_n_steps": 50})
    assert run.log["time/data_wait_fraction"] == pytest.approx([idle])


def test_the_host_waits_only_at_log_steps_and_events_are_reused(gpu):
    fit(Module(step=lambda net, batch: gpu.launch(1)), [tokens(1, 1)] * 2000, {"log_every_n_steps": 1000})
    assert gpu.waits == [1000, 2000]
    assert gpu.events < 6 * 2 * 256


def test_no_value_of_a_device_tensor_is_read_between_log_steps(monkeypatch):
    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags:
                steps.add(trainer.global_step)
            return func(*args, **(kwargs or {}))

    def telling(method):
        return lambda tensor, *args, **kwargs: steps.add(trainer.global_step) or method(tensor, *args, **kwargs)

    steps = set()
    monkeypatch.setattr("lightning_throughput.batches.reading._array", lambda tensor: tensor)
    monkeypatch.setattr("lightning_throughput.batches.reading.Grid.is_on_host", lambda grid: False)
    monkeypatch.setattr("lightning_throughput.batches.shelf.Shelf.put", lambda *_: False)
    monkeypatch.setattr(
        "lightning_throughput.meter.Meter._on_device", property(lambda _: True, lambda *_: None), raising=False
    )
    for name in ("numpy", "tolist", "cpu"):
        monkeypatch.setattr(torch.Tensor, name, telling(getattr(torch.Tensor, name)))
    trainer = make_trainer(ThroughputMFUCallback(peak_flops=PEAK), log_every_n_steps=20)
    with Reads():
        trainer.fit(Module(mlp(), through(4, 16)), Batches([padded([8, 5], prompt=3), packed([8], [8])] * 20))
    assert steps - {0, 1, 2} == {20, 40}  # the first two steps are observed
    assert trainer.logger["seen/loss_tokens"] == [210, 420]
