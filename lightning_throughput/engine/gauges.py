"""This rank's device: which it is, its peak, and what it reports of itself."""

import math

from lightning_throughput.counting.sharing import Checksums
from lightning_throughput.engine.job import Job
from lightning_throughput.engine.records import RankState
from lightning_throughput.hardware.device import Device
from lightning_throughput.hardware.machine import Machine
from lightning_throughput.hardware.telemetry import Readings
from lightning_throughput.messages import Messages
from lightning_throughput.options import Options
from lightning_throughput.patching import Patches


class Gauges:
    def __init__(self, job: Job, options: Options, messages: Messages, machine: Machine, patches: Patches) -> None:
        self._job, self._options, self._messages, self._machine = job, options, messages, machine
        self.device = messages.attempt("Finding the device", self._find_device) or Device(str(job.device))
        self.peak_flops = self.device.peak.flops if self.device.peak else math.nan
        self._telemetry = messages.attempt("Reading NVML", machine.telemetry, self.device)
        if self._telemetry:
            patches.on_undo(self._telemetry.stop)

    def speedup(self, bits: int) -> float:
        return self.device.peak.speedup(bits) if self.device.peak else 1.0

    def rank_state(self, total_flops: float, checksums: Checksums) -> RankState:
        readings = self._telemetry.read() if self._telemetry else Readings()
        return RankState(
            peak_flops=self.peak_flops,
            total_flops=total_flops,
            memory_bytes=self._machine.peak_memory_bytes(self._job.device),
            watts=readings.watts,
            joules=readings.joules,
            throttle_loss=readings.throttle_loss,
            batch_checksum=checksums.batch,
            input_checksum=checksums.model_input,
            input_share=checksums.input_share,
        )

    def _find_device(self) -> Device:
        device = self._machine.device(self._job.device, self._options.peak_flops, self._job.uses_bf16)
        if device.peak is None:
            remedy = 'Pass peak_flops=<FLOP/s of one device>, or "measure" to time a large matmul'
            self._messages.say("MFU is absent", f"{device.name} has no rated peak. {remedy}")
        return device
