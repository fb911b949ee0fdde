"""Time as the device sees it. Marking never waits; only `wait` does."""

import time
from typing import Any, Protocol

import torch


class Clock(Protocol):
    def mark(self) -> Any: ...

    def wait(self, mark: Any) -> None:
        """Block until the device has reached the mark."""

    def seconds(self, start: Any, end: Any) -> float:
        """The time between two marks that have been reached."""

    def release(self, marks: list[Any]) -> None:
        """Take back marks that will not be read again."""


class HostClock:
    def mark(self) -> float:
        return time.perf_counter()

    def wait(self, mark: float) -> None:
        pass

    def seconds(self, start: float, end: float) -> float:
        return end - start

    def release(self, marks: list[float]) -> None:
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

    def seconds(self, start: torch.cuda.Event, end: torch.cuda.Event) -> float:
        return start.elapsed_time(end) / 1000

    def release(self, marks: list[torch.cuda.Event]) -> None:
        self._spare += marks


def clock_for(device: torch.device) -> Clock:
    return EventClock(device) if device.type == "cuda" else HostClock()
