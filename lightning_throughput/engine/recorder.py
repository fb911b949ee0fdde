"""Turns one rank's steps into records. While steps run it only sets marks on the clock. It reads them later."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lightning_throughput.engine.micro_batches import MicroBatch
from lightning_throughput.engine.records import (
    PASSES,
    PAUSES,
    Activity,
    Flops,
    Phase,
    RecordQueue,
    StepRecord,
    add_flops,
    add_records,
    as_left_out,
    unknown_record,
)
from lightning_throughput.engine.timeline import Lag, Timeline
from lightning_throughput.hardware.clock import Clock, HostClock
from lightning_throughput.messages import Messages
from lightning_throughput.units import Counts, Unit, add_counts

WARMUP_STEPS = 2  # the first allocates memory and picks kernels, and in the second DDP rebuilds its buckets

# How much may wait to be read when no log step comes. A device is never this far behind the host.
_MAX_WAITING_BATCHES = 256
_MAX_WAITING_ELEMENTS = 2**21  # of copied ids, masks and labels: 16 MiB

# A device that ends a pass within this share of its length after the host has launched it was waiting for the host.
_KEEPING_UP = 0.05

_PHASES = frozenset(Phase)


class _Step(NamedTuple):
    number: int
    marks: list[Any]
    activities: list[Activity]  # the one that began at each mark
    host_times: list[float]  # at which each mark was set, if the device runs behind the host
    micro_batches: list[MicroBatch]
    left_out_as: Phase | None


class Recorder:
    """`read` gives a micro-batch's counts and FLOPs, once the device has run it."""

    def __init__(
        self,
        clock: Clock,
        host_seconds: Callable[[], float],
        read: Callable[[MicroBatch], tuple[Counts, Flops]],
        units: Sequence[Unit],
        world_size: int,
        messages: Messages,
    ) -> None:
        self.clock, self._mark, self.host_seconds, self._read = clock, clock.mark, host_seconds, read
        self.runs_behind = not isinstance(clock, HostClock)
        self.timeline = Timeline()
        self.on_enter: Callable[[Activity], None] | None = None
        self._units, self._messages = units, messages
        self._queue = RecordQueue(world_size, units)
        self.steps = 0  # that have ended since the run began
        self._steps_taken = 0
        self._marks = [self._mark()]
        self._activities: list[Activity] = [Phase.OTHER]
        self._host_times = [host_seconds()]
        self._lag = 0.0  # seconds by which the device was behind the host, at the last mark that has been read
        self._micro_batches_in_last_step = 1
        self._micro_batches: list[MicroBatch] = []
        self._recent: list[_Step] = []
        self._older: list[_Step] = []
        self._older_done_mark: Any = None
        self._waiting_batches = self._waiting_elements = 0

    @property
    def has_untaken_steps(self) -> bool:
        return self.steps > self._steps_taken

    @property
    def activity(self) -> Activity:
        return self._activities[-1]

    @property
    def micro_batches_in_step(self) -> int:
        """That have ended."""
        return len(self._micro_batches)

    @property
    def is_at_last_micro_batch(self) -> bool:
        """If this step has as many as the one before."""
        return len(self._micro_batches) + 1 == self._micro_batches_in_last_step

    def enter(self, activity: Activity, mark_anyway: bool = False) -> Activity:
        """From now on, time goes to this activity. Returns the one before."""
        previous = self._activities[-1]
        if activity is not previous or mark_anyway:
            try:
                self._marks.append(self._mark())
            except Exception as error:
                self._marks.append(None)  # which makes the step unknown when it is read
                self._messages.failed("Reading the device", error)
            self._activities.append(activity)
            if self.runs_behind:
                self._host_times.append(self.host_seconds())
            if self.on_enter:
                self.on_enter(activity)
        return previous

    def add(self, micro_batch: MicroBatch) -> None:
        self._micro_batches.append(micro_batch)
        self._waiting_batches += 1
        self._waiting_elements += micro_batch.elements

    def end_step(self, left_out_as: Phase | None) -> None:
        """The step ends at its last mark, where the next one begins."""
        self._recent.append(self._step_so_far(left_out_as))
        self._micro_batches_in_last_step = len(self._micro_batches) or 1
        self._marks, self._activities, self._micro_batches = [self._marks[-1]], [self._activities[-1]], []
        if self.runs_behind:
            self._host_times = [self._host_times[-1]]
        self.steps += 1
        too_many = max(self._waiting_batches, len(self._recent)) >= _MAX_WAITING_BATCHES
        if too_many or self._waiting_elements >= _MAX_WAITING_ELEMENTS:
            self._read_older_steps()

    def take(self) -> list[StepRecord]:
        """The records since the last call. There are as many on every rank, whatever has failed."""
        self._read_all_steps()
        steps, self._steps_taken = self.steps - self._steps_taken, self.steps
        return self._queue.take(steps)

    def untaken(self) -> StepRecord:
        """The sum of what `take` would give, and of what came after the last step."""
        self._read_all_steps()
        return add_records([*self._queue.records, self.tail(is_final=False)])

    def tail(self, is_final: bool = True) -> StepRecord:
        """What came after the last step: a part of another, validation, a checkpoint."""
        try:
            self.enter(self.activity, mark_anyway=True)
            self.clock.wait(self._marks[-1])
            step = self._step_so_far(None)
            if step.number < WARMUP_STEPS or any(micro_batch.disturbed for micro_batch in step.micro_batches):
                step = step._replace(left_out_as=Phase.WARMUP)
            seconds = _by_activity(step, list(self.clock.spans(step.marks)))
            record = self._record(step, seconds)._replace(steps=0)
            if is_final:
                self.timeline.add(step.number, record, seconds, None)
            return record
        except Exception as error:
            self._messages.failed("Reading the device", error)
            return unknown_record(self._units, steps=0)

    def _step_so_far(self, left_out_as: Phase | None) -> _Step:
        return _Step(self.steps, self._marks, self._activities, self._host_times, self._micro_batches, left_out_as)

    def _read_all_steps(self) -> None:
        self._read_older_steps()
        self._read_older_steps()
        self._lag = -math.inf  # the device has caught up. Starting afresh keeps the two clocks from drifting apart

    def _read_older_steps(self) -> None:
        """Reads the steps that had ended by the previous call. The recent ones become the older."""
        older, done_mark = self._older, self._older_done_mark
        self._older, self._recent = self._recent, []
        self._waiting_batches = self._waiting_elements = 0
        records = []
        try:
            if self._older:
                self._older_done_mark = self._mark()  # it follows the copies to the host too
            if older:
                self.clock.wait(done_mark)
                records = [self._read_step(step) for step in older]
                self.clock.release([done_mark, *(mark for step in older for mark in step.marks[:-1])])
        except Exception as error:
            self._messages.failed("Reading the device", error)
        for record in records or [unknown_record(self._units)] * len(older):
            self._queue.add(record)

    def _read_step(self, step: _Step) -> StepRecord:
        spans = list(self.clock.spans(step.marks))
        seconds = _by_activity(step, spans)
        record = self._record(step, seconds)
        self.timeline.add(step.number, record, seconds, self._follow_lag(step, spans) if self.runs_behind else None)
        return record

    def _follow_lag(self, step: _Step, spans: list[float]) -> Lag:
        """From mark to mark, the device falls behind by as much as it takes longer than the host."""
        kept_up = could_idle = 0.0
        for activity, span, began, ended in zip(step.activities, spans, step.host_times, step.host_times[1:]):
            lag_before, self._lag = self._lag, max(self._lag + span - (ended - began), 0.0)
            if activity in PASSES:
                could_idle += min(max(ended - began - lag_before, 0.0), span)
                if self._lag <= _KEEPING_UP * span:
                    kept_up += span
        return Lag(kept_up, could_idle)

    def _record(self, step: _Step, by_activity: dict[Activity, float]) -> StepRecord:
        seconds: dict[Any, float] = by_activity.copy()
        for part in seconds.keys() - _PHASES:
            seconds[part.phase] = seconds.get(part.phase, 0.0) + seconds.pop(part)
        counts: Counts = {}
        flops = []
        for micro_batch in step.micro_batches:
            more_counts, more_flops = self._read(micro_batch)
            add_counts(counts, more_counts)
            flops.append(more_flops)
        record = StepRecord(counts, add_flops(flops), seconds)
        return as_left_out(record, step.left_out_as) if step.left_out_as else record


def _by_activity(step: _Step, spans: list[float]) -> dict[Activity, float]:
    seconds: dict[Activity, float] = {}
    for activity, spent in zip(step.activities, spans):
        seconds[activity] = seconds.get(activity, 0.0) + spent
    return seconds


class Section:
    """A context whose time goes to one activity. It may be entered again and again, and from within itself.

    It does nothing in a pause, which keeps its time, or in another thread, which does not hold up training.
    """

    def __init__(self, recorder: Recorder, activity: Activity) -> None:
        self._recorder, self._activity = recorder, activity
        self._thread = threading.get_ident()
        self._before: list[Activity] = []

    def __enter__(self) -> None:
        if threading.get_ident() == self._thread:
            before = self._recorder.activity
            self._before.append(before)
            if before not in PAUSES:
                self._recorder.enter(self._activity)

    def __exit__(self, *_: Any) -> None:
        if threading.get_ident() == self._thread:
            self._recorder.enter(self._before.pop())
