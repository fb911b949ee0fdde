import threading
from types import SimpleNamespace

import pynvml
import pytest
import torch

from lightning_throughput.hardware.device import Device, find_device
from lightning_throughput.hardware.peaks import Peak
from lightning_throughput.hardware.telemetry import Telemetry
from tests.flops.test_prices import mlp, through
from tests.helpers import Module, fit, tokens

CARDS = {"GPU-a": "NVIDIA H100 80GB HBM3", "GPU-b": "NVIDIA A100-SXM4-80GB"}


def gone(*args):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)


def as_cuda_sees(monkeypatch, *devices):
    fields = [SimpleNamespace(uuid=uuid, name=name, multi_processor_count=sms) for uuid, name, sms in devices]
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: fields[device.index])
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", lambda uuid: uuid if uuid in CARDS else gone())
    monkeypatch.setattr(pynvml, "nvmlDeviceGetName", CARDS.get)


def test_the_peak_is_that_of_the_device_in_use(monkeypatch):
    as_cuda_sees(monkeypatch, ("a", "?", 132), ("b", "?", 108))
    device = find_device(torch.device("cuda", 1), None, False)
    assert (device.peak.flops, device.nvml_handle) == (312e12, "GPU-b")


def test_a_mig_slice_has_its_share_and_no_power_of_its_own(monkeypatch):
    as_cuda_sees(monkeypatch, ("b", "NVIDIA A100-SXM4-80GB MIG 1c.3g.40gb", 14))
    device = find_device(torch.device("cuda", 0), None, False)
    assert (device.peak.flops, device.nvml_handle) == (pytest.approx(312e12 * 14 / 108), None)


def test_without_nvml_the_name_is_torchs(monkeypatch):
    as_cuda_sees(monkeypatch, ("a", "AMD Instinct MI300X", 304))
    monkeypatch.setattr(pynvml, "nvmlInit", gone)
    assert find_device(torch.device("cuda", 0), None, False).peak.flops == 1307.4e12


def test_a_measured_peak_is_the_fastest_matmul_and_draws_no_random_number(time, monkeypatch):
    seconds = iter([9, 4, 2, 3] + [5] * 99)
    monkeypatch.setattr(torch, "mm", lambda *args, **kwargs: time.spend(next(seconds)))
    monkeypatch.setattr("lightning_throughput.hardware.measure.HostClock", lambda: time.clock(None))
    state = torch.get_rng_state()
    assert find_device(torch.device("cpu"), "measure", False).peak.flops == 1024**3
    assert torch.equal(state, torch.get_rng_state())


@pytest.fixture
def card(monkeypatch, time):
    """It draws 300 W, and is polled once a step in place of its thread."""
    card = SimpleNamespace(reasons=0x4, lost=False, polls=[])
    for name, reading in {
        "TotalEnergyConsumption": lambda: 7e9 + 300_000 * time.now,
        "PowerUsage": lambda: 333_000,
        "CurrentClocksThrottleReasons": lambda: card.reasons,
        "ClockInfo": lambda: 1200,
        "MaxClockInfo": lambda: 2000,
    }.items():
        monkeypatch.setattr(
            pynvml, f"nvmlDeviceGet{name}", lambda *_, reading=reading: gone() if card.lost else reading()
        )
    device = Device("GPU", Peak(1e9), nvml_handle="handle", tensor_cores=True)

    def telemetry(device):
        polled_by_hand = Telemetry(device.nvml_handle, lambda: time.now)
        card.polls.append(polled_by_hand.poll)
        polled_by_hand.poll()
        return polled_by_hand

    time.device, time.telemetry = lambda *args: device, telemetry

    def train(steps=10, lost_at=None, **trainer):
        def step(net, batch):
            time.spend(2)
            card.lost = time.now / 2 > (lost_at or steps)
            card.polls[0]()
            return through(4, 16)(net, batch)

        return fit(
            Module(mlp(), step), [tokens(2, 30)] * steps, {"precision": "bf16-mixed", "log_every_n_steps": 5, **trainer}
        )

    card.train = train
    return card


def test_power_and_energy(card):
    run = card.train()
    assert run.log["gpu/power_watts"][-1] == run.summary.rates["gpu/power_watts"] == pytest.approx(300)
    assert run.log["gpu/tokens_per_joule"][-1] == pytest.approx(0.1)
    assert run.log["gpu/energy_kwh"] == pytest.approx([3000 / 3.6e6, 6000 / 3.6e6])
    assert run.summary.findings == []  # the software power cap is healthy


def test_nvml_failing_in_the_middle_of_a_run(card):
    run = card.train(lost_at=7)
    assert (len(run.log["gpu/power_watts"]), len(run.log["throughput/tokens_per_sec"])) == (1, 2)


def test_throttling_is_a_finding(card):
    card.reasons = 0x40
    (finding,) = card.train(steps=12).summary.findings
    assert (finding.cause, finding.gain) == ("throttling", pytest.approx(2000 / 1200 - 1))


def test_float32_on_tensor_cores_is_a_finding(card):
    (finding,) = card.train(steps=12, precision="32-true").summary.findings
    assert finding.cause == "float32" and "bf16-mixed" in finding.change


def test_float32_convolutions_already_use_tf32(card, time):
    def step(net, batch):
        time.spend(2)
        return net(batch).sum()

    (finding,) = fit(Module(torch.nn.Conv2d(3, 4, 3), step), [torch.zeros(2, 3, 8, 8)] * 12).summary.findings
    assert (finding.cause, finding.gain) == ("float32", pytest.approx(1)) and "TF32" in finding.evidence


def test_nvml_is_polled_off_the_training_thread(monkeypatch):
    polled, threads = threading.Event(), set()
    monkeypatch.setattr(Telemetry, "_ask", lambda *args: threads.add(threading.current_thread()) or polled.set() or 0.0)
    telemetry = Telemetry("handle")
    telemetry.start()
    assert polled.wait(30)
    telemetry.read()
    telemetry.stop()
    (thread,) = threads
    thread.join(30)
    assert not thread.is_alive()
