"""The clock on each kind of device, NVML's two names for throttling, and the measured peak of a CPU."""

import itertools
import os
import sys
from types import SimpleNamespace

import pynvml
import pytest
import torch

from lightning_throughput.hardware import measure
from lightning_throughput.hardware.clock import clock_for
from lightning_throughput.hardware.telemetry import Telemetry


def unsupported(*args):
    raise RuntimeError("not on this driver")


@pytest.mark.parametrize("timed", [True, False])
def test_an_xpu_is_timed_by_its_events_if_they_keep_time(monkeypatch, timed):
    milliseconds = itertools.count(step=250)

    class Event(SimpleNamespace):
        def record(self, stream):
            self.at = next(milliseconds)

        def query(self):
            return True

        def elapsed_time(self, end):
            return end.at - self.at if timed else unsupported()

    monkeypatch.setattr(torch.xpu, "Event", Event)
    monkeypatch.setattr(torch.xpu, "current_stream", lambda device: None)
    clock = clock_for(torch.device("xpu"))
    assert clock.times_phases is timed
    assert (list(clock.spans([clock.mark(), clock.mark()])) == [0.25]) is timed


def test_the_host_clock_times_the_phases_of_a_cpu_only():
    assert clock_for(torch.device("cpu")).times_phases and not clock_for(torch.device("mps")).times_phases


@pytest.mark.parametrize(("known", "unknown"), [("Event", "Throttle"), ("Throttle", "Event")])
def test_throttling_by_either_name(monkeypatch, known, unknown):
    monkeypatch.setattr(pynvml, f"nvmlDeviceGetCurrentClocks{known}Reasons", lambda handle: 0x40, raising=False)
    monkeypatch.setattr(pynvml, f"nvmlDeviceGetCurrentClocks{unknown}Reasons", unsupported, raising=False)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetClockInfo", lambda *_: 1500)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMaxClockInfo", lambda *_: 2000)
    telemetry = Telemetry("handle")
    telemetry.poll()
    assert telemetry.read().throttle_loss == 0.25


@pytest.fixture
def four_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    measure._speed_of_one_core.cache_clear()
    yield
    measure._speed_of_one_core.cache_clear()


def test_a_cpus_peak_is_one_cores_times_its_threads(four_threads, monkeypatch):
    monkeypatch.setattr(torch, "mm", unsupported)  # nothing is timed here, where threads would wait for each other
    with_four = measure.measure_peak(torch.device("cpu"), False).flops
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert with_four == 2 * measure.measure_peak(torch.device("cpu"), False).flops > 1e9


def test_without_a_second_process_all_threads_are_timed_here(four_threads, monkeypatch, time):
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    monkeypatch.setattr(measure, "HostClock", lambda: time.clock(None))
    monkeypatch.setattr(torch, "mm", lambda *args, **kwargs: time.spend(2))
    assert measure.measure_peak(torch.device("cpu"), False).flops == 1024**3
