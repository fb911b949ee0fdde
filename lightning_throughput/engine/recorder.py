"""Turns one rank's steps into records. While steps run it only sets marks on the clock. It reads them later."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lightning_throughput.engine.micro_batch import MicroBatch
from lightning_throughput.engine.records import (
    DATA_WAIT,
    FIRST_BATCH,
    OTHER,
    PASSES,
    PAUSES,
    Activity,
    Flops,
    Phase,
    RecordQueue,
    StepRecord,
    add_by_key,
    add_flops,
    add_records,
    as_left_out,
    unknown_record,
)
from lightning_throughput.engine.timeline import Lag, Timeline
from lightning_throughput.hardware.clock import Clock, HostClock
from lightning_throughput.messages import Messages
from lightning_throughput.units import Counts, Unit

WARMUP_STEPS = 2  # the first allocates memory and picks kernels, and in the second DDP rebuilds its buckets

# How much may wait to be read when no log step comes. A device is never this far behind the host.
_MAX_BACKLOG = 2**21  # elements of copied ids, masks and labels: 16 MiB
_BACKLOG_OF_A_BATCH = _MAX_BACKLOG // 256  # so that small batches are read too, 256 at a time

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
        self._lag = 0.0  # seconds by which the device was behind the host, at the last mark that has been read
        self._unread: list[_Step] = []
        self._older = 0  # how many of those had ended when the backlog was last read
        self._backlog = 0
        # Of the current step:
        self.activity: Activity = OTHER
        self._marks = [self._mark()]
        self._activities: list[Activity] = [self.activity]
        self._host_times = [host_seconds()]
        self._micro_batches: list[MicroBatch] = []
        self._micro_batches_in_last_step = 1
        self._epoch_began = 0, 0  # the step, and the index of its mark

    @property
    def has_untaken_steps(self) -> bool:
        return self.steps > self._steps_taken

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
        previous = self.activity
        if activity is not previous or mark_anyway:
            self.activity = activity
            self._activities.append(activity)
            try:
                self._marks.append(self._mark())
            except Exception as error:
                self._marks.append(None)  # which makes the step unknown when it is read
                self._messages.failed("Reading the device", error)
            if self.runs_behind:
                self._host_times.append(self.host_seconds())
        if self.on_enter:
            self.on_enter(activity)
        return previous

    def begin_wait_for_first_batch(self) -> None:
        self._epoch_began = self.steps, len(self._activities)
        self.enter(self.activity, mark_anyway=self.activity is DATA_WAIT)

    def end_wait_for_first_batch(self) -> None:
        """Waiting for data since the epoch began gets a name of its own."""
        step, first_mark = self._epoch_began
        for index in range(first_mark if step == self.steps else 0, len(self._activities)):
            if self._activities[index] is DATA_WAIT:
                self._activities[index] = FIRST_BATCH

    def add(self, micro_batch: MicroBatch) -> None:
        self._micro_batches.append(micro_batch)
        elements = micro_batch.pending.elements if micro_batch.pending else 0
        self._backlog += max(elements, _BACKLOG_OF_A_BATCH)

    def end_step(self, left_out_as: Phase | None) -> None:
        """The step ends at its last mark, where the next one begins."""
        marks, micro_batches = self._marks, self._micro_batches
        self._unread.append(_Step(self.steps, marks, self._activities, self._host_times, micro_batches, left_out_as))
        self._marks, self._activities, self._micro_batches = [marks[-1]], [self.activity], []
        if self.runs_behind:
            self._host_times = [self._host_times[-1]]
        self.steps += 1
        if micro_batches:
            self._micro_batches_in_last_step = len(micro_batches)
        else:
            self._backlog += _BACKLOG_OF_A_BATCH
        if self._backlog >= _MAX_BACKLOG:
            self._read_steps(self._older)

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
            step = _Step(self.steps, self._marks, self._activities, self._host_times, self._micro_batches, None)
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

    def _read_all_steps(self) -> None:
        if self.runs_behind:  # while the device runs the last step, the others are read at no cost to it
            self._read_steps(len(self._unread) - 1)
        self._read_steps(len(self._unread))
        self._lag = -math.inf  # the device has caught up. Starting afresh keeps the two clocks from drifting apart

    def _read_steps(self, count: int) -> None:
        """Reads so many of the oldest unread steps."""
        steps, later_steps = self._unread[:count], self._unread[count:]
        self._unread, self._older, self._backlog = later_steps, len(later_steps), 0
        if not steps:
            return
        try:
            # A step's copies to the host come after its last mark, and before the first one that the next step sets.
            later_marks = [mark for step in later_steps[:1] for mark in step.marks[1:]]
            self.clock.wait(later_marks[0] if later_marks else self._mark())
            records = [self._read_step(step) for step in steps]
            self.clock.release(mark for step in steps for mark in step.marks[:-1])
        except Exception as error:
            self._messages.failed("Reading the device", error)
            records = [unknown_record(self._units)] * len(steps)
        self._queue.extend(records)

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
        if len(step.micro_batches) == 1:
            counts, flops = self._read(step.micro_batches[0])
        else:
            results = list(map(self._read, step.micro_batches))
            counts = add_by_key([counts for counts, _ in results])
            flops = add_flops([flops for _, flops in results])
        record = StepRecord(counts, flops, seconds)
        return as_left_out(record, step.left_out_as) if step.left_out_as else record


def _by_activity(step: _Step, spans: list[float]) -> dict[Activity, float]:
    seconds = dict.fromkeys(step.activities[: len(spans)], 0.0)
    for activity, spent in zip(step.activities, spans):
        seconds[activity] += spent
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
