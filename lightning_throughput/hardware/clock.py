"""Time as the device sees it. Marking never waits; only `wait` does."""

import time
from collections.abc import Callable, Iterable
from itertools import pairwise
from operator import sub
from typing import Any, Protocol

import torch


class Clock(Protocol):
    @property
    def mark(self) -> Callable[[], Any]: ...

    def wait(self, mark: Any) -> None:
        """Block until the device has reached the mark."""

    def spans(self, marks: list[Any]) -> Iterable[float]:
        """The seconds from each mark to the next, once all have been reached."""

    def release(self, marks: Iterable[Any]) -> None:
        """Take back marks that will not be read again."""


class HostClock:
    def __init__(self) -> None:
        self.mark = time.perf_counter

    def wait(self, mark: float) -> None:
        pass

    def spans(self, marks: list[float]) -> Iterable[float]:
        return map(sub, marks[1:], marks)

    def release(self, marks: Iterable[float]) -> None:
        pass


class EventClock:
    """The host runs ahead of a GPU, so only events in its stream tell when work really happened."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device)  # passing it in makes `record` three times cheaper
        self._spare: list[torch.cuda.Event] = []

    def mark(self) -> torch.cuda.Event:
        event = self._spare.pop() if self._spare else torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event

    def wait(self, mark: torch.cuda.Event) -> None:
        if not mark.query():
            mark.synchronize()

    def spans(self, marks: list[torch.cuda.Event]) -> Iterable[float]:
        return [start.elapsed_time(end) / 1000 for start, end in pairwise(marks)]

    def release(self, marks: Iterable[torch.cuda.Event]) -> None:
        self._spare += marks


def clock_for(device: torch.device) -> Clock:
    return EventClock(device) if device.type == "cuda" else HostClock()
