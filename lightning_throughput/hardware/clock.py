"""Time as the device sees it. Marking never waits; only `wait` does."""

import time
from collections.abc import Callable, Iterable
from itertools import pairwise
from operator import sub
from typing import Any, Protocol

import torch


class Clock(Protocol):
    """Marks moments in a device's work."""

    # False where the device runs behind the host and has no events to say by how much. Whole steps are still timed
    # right, but a phase would be charged with whatever work it happened to wait for, so there can be no breakdown.
    times_phases: bool

    @property
    def mark(self) -> Callable[[], Any]: ...

    def wait(self, mark: Any) -> None:
        """Block until the device has reached the mark."""

    def spans(self, marks: list[Any]) -> list[float]:
        """The seconds from each mark to the next, once all have been reached."""

    def release(self, marks: Iterable[Any]) -> None:
        """Take back marks that will not be read again."""


class HostClock:
    """The host's own time, which is also the CPU's."""

    def __init__(self, times_phases: bool = True) -> None:
        self.mark = time.perf_counter
        self.times_phases = times_phases

    def wait(self, mark: float) -> None:
        pass

    def spans(self, marks: list[float]) -> list[float]:
        return list(map(sub, marks[1:], marks))

    def release(self, marks: Iterable[float]) -> None:
        pass


class EventClock:
    """The host runs ahead of a GPU, so only events in its stream tell when work really happened."""

    times_phases = True

    def __init__(self, device: torch.device) -> None:
        self._backend: Any = torch.xpu if device.type == "xpu" else torch.cuda
        self._stream = self._backend.current_stream(device)  # passing it in makes `record` three times cheaper
        self._spare: list[Any] = []

    def mark(self) -> Any:
        event = self._spare.pop() if self._spare else self._backend.Event(enable_timing=True)
        event.record(self._stream)
        return event

    def wait(self, mark: Any) -> None:
        if not mark.query():
            mark.synchronize()

    def spans(self, marks: list[Any]) -> list[float]:
        return [start.elapsed_time(end) / 1000 for start, end in pairwise(marks)]

    def release(self, marks: Iterable[Any]) -> None:
        self._spare += marks


def clock_for(device: torch.device) -> Clock:
    """MPS's events are left alone: reading the time between two of them waits for the whole device."""
    if device.type == "cuda" or (device.type == "xpu" and _events_keep_time(device)):
        return EventClock(device)
    return HostClock(times_phases=device.type == "cpu")


def _events_keep_time(device: torch.device) -> bool:
    """On an XPU, that depends on the driver and on the compiler that built torch."""
    try:
        clock = EventClock(device)
        marks = [clock.mark(), clock.mark()]
        clock.wait(marks[-1])
        return all(seconds >= 0 for seconds in clock.spans(marks))
    except Exception:
        return False
