"""Everything that the engine asks of the machine, in one object that it is handed."""

import math
import time
from datetime import timedelta
from functools import cache

import torch

from lightning_throughput.hardware.clock import Clock, clock_for
from lightning_throughput.hardware.device import Device, find_device
from lightning_throughput.hardware.telemetry import Telemetry


class Machine:
    """The real machine. A test hands in a subclass with another clock or device."""

    patience = timedelta(seconds=30)  # how long ranks wait for each other before they go on without

    def clock(self, device: torch.device) -> Clock:
        return clock_for(device)

    def host_seconds(self) -> float:
        return time.perf_counter()

    def device(self, device: torch.device, peak_flops: float | str | None, uses_bf16: bool) -> Device:
        if peak_flops == "measure":
            return _measured_once(device, uses_bf16, torch.get_num_threads())
        return find_device(device, peak_flops, uses_bf16)

    def telemetry(self, device: Device) -> Telemetry | None:
        """Started, if NVML knows the device."""
        if device.nvml_handle is None:
            return None
        telemetry = Telemetry(device.nvml_handle)
        telemetry.start()
        return telemetry

    def peak_memory_bytes(self, device: torch.device) -> float:
        return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else math.nan


@cache
def _measured_once(device: torch.device, uses_bf16: bool, threads: int) -> Device:
    """Measuring takes far longer than a short `predict`. A CPU's peak depends on its number of threads."""
    return find_device(device, "measure", uses_bf16)
