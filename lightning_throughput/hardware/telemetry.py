"""Power, energy and throttling. A thread polls NVML, because one energy reading can take 13 ms."""

import math
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

# Hardware slowdown, software thermal, hardware thermal and power brake. A healthy card sits at its software power
# cap (0x4) under any long matmul, so that reason is not among them.
_THROTTLED = 0x08 | 0x20 | 0x40 | 0x80


class Readings(NamedTuple):
    watts: float = math.nan  # the mean since the last reading
    joules: float = math.nan  # since the start
    throttle_loss: float = math.nan  # the share of clock cycles lost to throttling since the start


class Telemetry:
    """The readings of one card, by its NVML handle."""

    def __init__(self, handle: Any, now: Callable[[], float] = time.monotonic) -> None:
        import pynvml

        self._nvml, self._handle, self._now = pynvml, handle, now
        self._stopped = threading.Event()
        self._first_joules: float | None = None
        self._polls, self._clock_lost = 0, 0.0
        self._latest = (math.nan, Readings())  # replaced whole, so that reading it needs no lock
        self._previous = self._latest

    def start(self, period: float = 0.5) -> None:
        def keep_polling() -> None:
            self.poll()
            while not self._stopped.wait(period):
                self.poll()

        threading.Thread(target=keep_polling, name="lightning-throughput-nvml", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def poll(self) -> None:
        joules = self._ask("nvmlDeviceGetTotalEnergyConsumption") / 1000
        if self._first_joules is None and not math.isnan(joules):
            self._first_joules = joules
        when, watts = self._now(), self._ask("nvmlDeviceGetPowerUsage") / 1000
        self._polls += 1
        reasons = self._ask("nvmlDeviceGetCurrentClocksEventReasons")
        if math.isnan(reasons):  # drivers before 535 have only the old name, which CUDA 14 drops
            reasons = self._ask("nvmlDeviceGetCurrentClocksThrottleReasons")
        if reasons > 0 and int(reasons) & _THROTTLED:
            sm = self._nvml.NVML_CLOCK_SM
            lost = 1 - self._ask("nvmlDeviceGetClockInfo", sm) / self._ask("nvmlDeviceGetMaxClockInfo", sm)
            self._clock_lost += lost if lost > 0 else 0.0
        self._latest = when, Readings(watts, joules - (self._first_joules or 0.0), self._clock_lost / self._polls)

    def read(self) -> Readings:
        """What the thread last saw. It never calls NVML."""
        (then, before), (now, latest) = self._previous, self._latest
        self._previous = now, latest
        if now > then and latest.joules > before.joules:
            return latest._replace(watts=(latest.joules - before.joules) / (now - then))
        return latest

    def _ask(self, query: str, *args: int) -> float:
        try:
            return getattr(self._nvml, query)(self._handle, *args)
        except Exception:  # not supported on this card, or the driver has gone
            return math.nan
