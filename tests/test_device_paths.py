"""What a GPU would do, against fakes: a device that runs behind the host, and tensors that tell when they are read."""

import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_throughput import ThroughputMFUCallback
from tests.flops.test_prices import mlp, through
from tests.helpers import PEAK, Batches, Module, fit, make_trainer, packed, padded, tokens
from tests.models import llama, lm_loss


def launching(gpu, seconds):
    """A module whose step is one kernel. The host runs ahead of the device by three of them at most."""
    gpu.queue_length = 4
    return Module(step=lambda net, batch: gpu.run("a kernel", seconds))


@pytest.mark.parametrize("log_every", [1, 10])
def test_time_is_the_devices_own(gpu, log_every):
    run = fit(launching(gpu, 1), [tokens(1, 1)] * 20, {"log_every_n_steps": log_every})
    rates = run.log["throughput/batches_per_sec"]
    assert rates == pytest.approx([1] * (17 if log_every == 1 else 2))


@pytest.mark.parametrize(("loading", "idle"), [(0.5, 0), (2, 0.5)])
def test_data_wait_is_the_time_the_device_stood_idle(gpu, loading, idle):
    batches = Batches([tokens(1, 1)] * 20, on_fetch=lambda: gpu.spend(loading))
    run = fit(launching(gpu, 1), batches, {"log_every_n_steps": 50})
    assert run.log["time/data_wait_fraction"] == pytest.approx([idle])


def test_the_host_waits_only_at_log_steps_and_events_are_reused(gpu):
    fit(launching(gpu, 1), [tokens(1, 1)] * 2000, {"log_every_n_steps": 1000})
    # Before the step whose operators are timed. At a log step, for the last step to begin and then for it to end.
    assert gpu.waits == [13, 999, 1000, 1999, 2000]
    assert gpu.events < 6 * 2 * 256


@pytest.mark.parametrize("has_model", [False, True])
def test_no_value_of_a_tensor_is_read_between_log_steps(monkeypatch, has_model):
    def telling(method):
        def told(tensor, *args, **kwargs):
            if "lightning_throughput" in sys._getframe(1).f_globals["__name__"]:
                steps.add(trainer.global_step)
            return method(tensor, *args, **kwargs)

        return told

    steps = set()
    for name in ("numpy", "tolist", "cpu", "item", "__bool__", "__int__", "__float__", "__index__", "__array__"):
        monkeypatch.setattr(torch.Tensor, name, telling(getattr(torch.Tensor, name)))
    trainer = make_trainer(ThroughputMFUCallback(peak_flops=PEAK), log_every_n_steps=20)
    module = Module(llama(), lm_loss) if has_model else Module(mlp(), through(4, 16))
    trainer.fit(module, Batches([padded([8, 5], prompt=3), packed([3, 5], [8])] * 20))
    assert steps - {0, 1, 2, 13} == {20, 40}  # the first two steps are observed, and one is timed
    assert trainer.logger["seen/loss_tokens"] == [200, 400]


@pytest.mark.parametrize(
    "batch", [padded([8, 5], prompt=3), packed([3, 5], [8]), tokens(2, 8)], ids=["padded", "packed", "plain"]
)
@pytest.mark.parametrize("options", [{}, {"flops_per_token": 1e6}], ids=["observed", "by names"])
def test_a_batch_costs_at_most_four_launches(batch, options):
    class Launches(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if not func.is_view and 3 <= trainer.global_step < 13:
                self.count += 1
            return func(*args, **(kwargs or {}))

    launched = []
    for callbacks in ([], [ThroughputMFUCallback(peak_flops=PEAK, verbose=False, **options)]):
        trainer, mode = make_trainer(*callbacks, log_every_n_steps=50), Launches()
        mode.count = 0
        with mode:
            trainer.fit(Module(llama(), lm_loss), Batches([batch] * 20))
        launched.append(mode.count)
    assert 0 < launched[1] - launched[0] <= 4 * 10
