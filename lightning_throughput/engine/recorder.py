"""Sets marks on the clock while steps run, and keeps them until they can be read without waiting for the device."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from lightning_throughput.engine.micro_batch import MicroBatch
from lightning_throughput.engine.records import (
    DATA_WAIT,
    FIRST_BATCH,
    OTHER,
    PAUSES,
    Activity,
    Phase,
    RecordQueue,
    StepRecord,
    add_records,
    unknown_record,
)
from lightning_throughput.engine.step_reader import MarkedStep, StepReader
from lightning_throughput.hardware.clock import Clock, HostClock
from lightning_throughput.messages import Messages
from lightning_throughput.units import Unit

WARMUP_STEPS = 2  # the first allocates memory and picks kernels, and in the second DDP rebuilds its buckets

# How much may wait to be read when no log step comes. A device is never this far behind the host.
_MAX_BACKLOG = 2**21  # elements of copied ids, masks and labels: 16 MiB
_BACKLOG_OF_A_BATCH = _MAX_BACKLOG // 256  # so that small batches are read too, 256 at a time


class Recorder:
    def __init__(
        self,
        clock: Clock,
        host_seconds: Callable[[], float],
        reader: StepReader,
        units: Sequence[Unit],
        world_size: int,
        messages: Messages,
    ) -> None:
        self.clock, self._mark, self.host_seconds = clock, clock.mark, host_seconds
        self.runs_behind = not isinstance(clock, HostClock)
        self._reader, self.timeline = reader, reader.timeline
        self.on_enter: Callable[[Activity], None] | None = None
        self._units, self._messages = units, messages
        self._queue = RecordQueue(world_size, units)
        self.steps = 0  # that have ended since the run began
        self.steps_left_out = 0  # of those
        self._steps_taken = 0
        self._unread: list[tuple[Any, ...]] = []  # the fields of each `MarkedStep`, which takes longer to make
        self._older = 0  # how many of those had ended when the backlog was last read
        self._backlog = 0
        self._micro_batches_in_last_step = 1
        self._epoch_began = 0, 0  # the step, and the index of its mark
        # Of the current step:
        self.activity: Activity = OTHER
        self.left_out_as: Phase | None = Phase.WARMUP  # None if it counts towards the rates
        self._marks = [self._mark()]
        self._activities: list[Activity] = [self.activity]
        self._host_times = [host_seconds()] if self.runs_behind else []
        self._micro_batches: list[MicroBatch] = []

    @property
    def has_untaken_steps(self) -> bool:
        return self.steps > self._steps_taken

    @property
    def earlier_micro_batches(self) -> int:
        """Of this step."""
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

    def end_batch(self, micro_batch: MicroBatch | None, ends_step: bool) -> None:
        """A step ends at its last mark, where the next one begins."""
        marks, micro_batches = self._marks, self._micro_batches
        self._backlog += _BACKLOG_OF_A_BATCH
        if micro_batch is not None:
            micro_batches.append(micro_batch)
            if micro_batch.pending:
                self._backlog += micro_batch.pending.elements
        if not ends_step:
            return
        self._unread.append((self.steps, marks, self._activities, self._host_times, micro_batches, self.left_out_as))
        self._marks, self._activities, self._micro_batches = [marks[-1]], [self.activity], []
        if self.runs_behind:
            self._host_times = [self._host_times[-1]]
        if micro_batches:
            self._micro_batches_in_last_step = len(micro_batches)
        self.steps += 1
        if self.left_out_as:
            self.steps_left_out += 1
            self.left_out_as = Phase.WARMUP if self.steps < WARMUP_STEPS else None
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
            left_out_as = self.left_out_as and Phase.WARMUP
            tail = MarkedStep(self.steps, self._marks, self._activities, [], self._micro_batches, left_out_as)
            return self._reader.read_tail(tail, is_final)
        except Exception as error:
            self._messages.failed("Reading the device", error)
            return unknown_record(self._units, steps=0)

    def _read_all_steps(self) -> None:
        if self.runs_behind:  # while the device runs the last step, the others are read at no cost to it
            self._read_steps(len(self._unread) - 1)
        self._read_steps(len(self._unread))
        self._reader.note_device_caught_up()

    def _read_steps(self, count: int) -> None:
        """Reads so many of the oldest unread steps."""
        steps, later_steps = self._unread[:count], self._unread[count:]
        self._unread, self._older, self._backlog = later_steps, len(later_steps), 0
        if not steps:
            return
        try:
            # A step's copies to the host come after its last mark, and before the first one that the next step sets.
            later_marks = MarkedStep._make(later_steps[0]).marks[1:] if later_steps else []
            self.clock.wait(later_marks[0] if later_marks else self._mark())
            records = self._reader.read(steps)
        except Exception as error:
            self._messages.failed("Reading the device", error)
            records = [unknown_record(self._units)] * len(steps)
        self._queue.extend(records)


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
