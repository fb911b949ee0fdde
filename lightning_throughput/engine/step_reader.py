"""Turns steps that the device has run into records: marks into seconds, and micro-batches into counts and FLOPs."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from lightning_throughput.engine.micro_batch import MicroBatch
from lightning_throughput.engine.records import (
    PASSES,
    Activity,
    Flops,
    Phase,
    StepRecord,
    add_by_key,
    add_flops,
    as_left_out,
)
from lightning_throughput.engine.timeline import Lag, Timeline
from lightning_throughput.hardware.clock import Clock
from lightning_throughput.units import Counts

# A device that ends a pass within this share of its length after the host has launched it was waiting for the host.
_KEEPING_UP = 0.05

_PHASES = frozenset(Phase)


class MarkedStep(NamedTuple):
    """What the recorder keeps of a step."""

    number: int
    marks: list[Any]
    activities: list[Activity]  # the one that began at each mark
    host_times: list[float]  # at which each mark was set, if the device runs behind the host
    micro_batches: list[MicroBatch]
    left_out_as: Phase | None


class StepReader:
    """`read_batch` gives a micro-batch's counts and FLOPs."""

    def __init__(self, clock: Clock, read_batch: Callable[[MicroBatch], tuple[Counts, Flops]]) -> None:
        self._clock, self._read_batch = clock, read_batch
        self.timeline = Timeline()
        self._lag = 0.0  # seconds by which the device was behind the host, at the last mark that has been read

    def read(self, steps: Iterable[tuple[Any, ...]]) -> list[StepRecord]:
        """Each has the fields of a `MarkedStep`."""
        records, clock = [], self._clock
        used_marks = []
        for number, marks, activities, host_times, micro_batches, left_out_as in steps:
            spans = clock.spans(marks)
            seconds = _by_activity(activities, spans)
            record = self._record(seconds, micro_batches, left_out_as)
            lag = self._follow_lag(activities, spans, host_times) if host_times else None
            self.timeline.add(number, record, seconds, lag)
            records.append(record)
            used_marks += marks[:-1]  # the last is the next step's first
        clock.release(used_marks)
        return records

    def read_tail(self, tail: MarkedStep, is_final: bool) -> StepRecord:
        """It is no whole step, and may be read again as it grows."""
        seconds = _by_activity(tail.activities, self._clock.spans(tail.marks))
        record = self._record(seconds, tail.micro_batches, tail.left_out_as)._replace(steps=0)
        if is_final:
            self.timeline.add(tail.number, record, seconds, None)
        return record

    def note_device_caught_up(self) -> None:
        """Starting afresh keeps the two clocks from drifting apart."""
        self._lag = -math.inf

    def _record(
        self, by_activity: dict[Activity, float], micro_batches: list[MicroBatch], left_out_as: Phase | None
    ) -> StepRecord:
        if len(micro_batches) == 1:
            counts, flops = self._read_batch(micro_batches[0])
        else:
            results = list(map(self._read_batch, micro_batches))
            counts = add_by_key([counts for counts, _ in results])
            flops = add_flops([flops for _, flops in results])
        seconds: dict[Any, float] = by_activity.copy()
        for part in seconds.keys() - _PHASES:
            seconds[part.phase] = seconds.get(part.phase, 0.0) + seconds.pop(part)
        record = StepRecord(counts, flops, seconds)
        return as_left_out(record, left_out_as) if left_out_as else record

    def _follow_lag(self, activities: list[Activity], spans: list[float], host_times: list[float]) -> Lag:
        """From mark to mark, the device falls behind by as much as it takes longer than the host."""
        kept_up = could_idle = 0.0
        for activity, span, began, ended in zip(activities, spans, host_times, host_times[1:]):
            lag_before, self._lag = self._lag, max(self._lag + span - (ended - began), 0.0)
            if activity in PASSES:
                could_idle += min(max(ended - began - lag_before, 0.0), span)
                if self._lag <= _KEEPING_UP * span:
                    kept_up += span
        return Lag(kept_up, could_idle)


def _by_activity(activities: list[Activity], spans: list[float]) -> dict[Activity, float]:
    seconds: dict[Activity, float] = {}
    for activity, spent in zip(activities, spans):
        seconds[activity] = seconds.get(activity, 0.0) + spent
    return seconds
