"""Clocks for timing single operators. They correct what is too small to matter over a whole step."""

import sys
import time
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any, NamedTuple

from lightning_throughput.hardware.clock import Clock, HostClock

if sys.platform == "linux":
    import resource


class _Mark(NamedTuple):
    seconds: float
    cpu_seconds: float  # of this thread
    sleeps: int  # how often it has given up its core of its own accord


class SharedCpuClock:
    """The kernel takes a core away for milliseconds at a time, which would make whatever ran then look slow.

    So where the thread did not sleep, we take its CPU time, and spread the time that it lost evenly over all of that.
    """

    times_phases = True

    def __init__(self) -> None:
        self._last = self._now()
        self._awake_seconds = self._awake_cpu_seconds = 0.0

    def mark(self) -> _Mark:
        last, now = self._last, self._now()
        if now.sleeps == last.sleeps:
            self._awake_seconds += now.seconds - last.seconds
            self._awake_cpu_seconds += now.cpu_seconds - last.cpu_seconds
        self._last = now
        return now

    def wait(self, mark: _Mark) -> None:
        pass

    def spans(self, marks: list[_Mark]) -> list[float]:
        stretch = self._awake_seconds / self._awake_cpu_seconds if self._awake_cpu_seconds else 1.0
        spans = []
        for start, end in pairwise(marks):
            if end.sleeps == start.sleeps:
                spans.append((end.cpu_seconds - start.cpu_seconds) * stretch)
            else:
                spans.append(end.seconds - start.seconds)
        return spans

    def release(self, marks: Iterable[_Mark]) -> None:
        pass

    @staticmethod
    def _now() -> _Mark:
        return _Mark(time.perf_counter(), time.thread_time(), resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw)


class _QueueMark(NamedTuple):
    event: Any
    host_seconds: float


class QueueClock:
    """A device's events, each with the host's time. Between two events, an idle device also waits for the launch."""

    times_phases = True

    def __init__(self, events: Clock, host_seconds: Callable[[], float]) -> None:
        self._events, self._host_seconds = events, host_seconds
        events.wait(events.mark())
        self._in_step = self.mark()  # the device is idle, so it reaches this one as soon as it is set

    def mark(self) -> _QueueMark:
        return _QueueMark(self._events.mark(), self._host_seconds())

    def wait(self, mark: _QueueMark) -> None:
        self._events.wait(mark.event)

    def spans(self, marks: list[_QueueMark]) -> list[float]:
        return self._events.spans([mark.event for mark in marks])

    def release(self, marks: Iterable[_QueueMark]) -> None:
        pass  # the run needs only a few of so many

    def wait_for_launch(self, start: _QueueMark, end: _QueueMark) -> float:
        """From when the device reached `start` until the host had set `end`."""
        (reached_start,) = self.spans([self._in_step, start])
        return max(end.host_seconds - self._in_step.host_seconds - reached_start, 0.0)


def clock_for_operators(clock: Clock, device_type: str, host_seconds: Callable[[], float]) -> Clock:
    """`clock` is the run's own."""
    if not isinstance(clock, HostClock):
        return QueueClock(clock, host_seconds)
    if sys.platform != "linux" or device_type != "cpu" or clock.mark is not time.perf_counter:
        return clock
    # Sandboxes count CPU time in ticks, and sleeps not at all. Any thread that has started up has slept.
    keeps_accounts = time.thread_time() != time.thread_time() and resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    return SharedCpuClock() if keeps_accounts else clock
