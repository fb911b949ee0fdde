"""Measures a device's peak, for `peak_flops="measure"`."""

import os
import subprocess
import sys
from functools import cache

import torch

from lightning_throughput.hardware import core_speed
from lightning_throughput.hardware.clock import HostClock, clock_for
from lightning_throughput.hardware.peaks import Peak

_SIZE, _REPEATS = 8192, 12  # on an accelerator


def measure_peak(device: torch.device, bf16_on_cpu: bool) -> Peak:
    return Peak(_cpu_peak(bf16_on_cpu) if device.type == "cpu" else _accelerator_peak(device))


def _cpu_peak(with_bf16: bool) -> float:
    """The speed of one core, times the cores that torch uses.

    A matmul on several threads waits for the slowest. When anything else runs, the system puts two of them on one core
    for seconds at a time, and the reading halves or worse. One thread always finds a core to itself for a moment.
    """
    threads = torch.get_num_threads()
    if hasattr(os, "sched_getaffinity"):
        threads = min(threads, len(os.sched_getaffinity(0)))
    one_core = _speed_of_one_core(with_bf16) if torch.get_num_threads() > 1 else None
    if one_core is None:
        return core_speed.fastest_rate(with_bf16, HostClock().mark)
    return one_core * threads


@cache
def _speed_of_one_core(with_bf16: bool) -> float | None:
    """In another process, because `set_num_threads` also changes settings of MKL that cannot be put back."""
    if getattr(sys, "frozen", False):  # then the executable is the user's program
        return None
    command = [sys.executable, core_speed.__file__, str(with_bf16)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120, check=True)
        return float(result.stdout.split()[-1])
    except (OSError, ValueError, IndexError, subprocess.SubprocessError):
        return None


def _accelerator_peak(device: torch.device) -> float:
    """The best of several large matmuls, on random data from a generator of our own."""
    native_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = torch.bfloat16 if native_bf16 else torch.float16
    matrix = torch.randn(_SIZE, _SIZE, device=device, dtype=dtype, generator=torch.Generator(device))
    product, clock = torch.empty_like(matrix), clock_for(device)
    marks = [clock.mark()]
    for _ in range(_REPEATS):
        torch.mm(matrix, matrix, out=product)
        product[0, 0].item()  # a host clock would otherwise time only the launch
        marks.append(clock.mark())
    clock.wait(marks[-1])
    return 2 * _SIZE**3 / min(clock.spans(marks))
