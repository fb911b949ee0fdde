"""Turns one rank's steps into records. While steps run it only sets marks on the clock. It reads them later."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lightning_throughput.engine.micro_batches import MicroBatch
from lightning_throughput.engine.records import (
    Flops,
    Phase,
    RecordQueue,
    StepRecord,
    add_flops,
    add_records,
    as_warmup,
    unknown_record,
)
from lightning_throughput.hardware.clock import Clock
from lightning_throughput.messages import Messages
from lightning_throughput.units import Counts, Unit, add_counts

WARMUP_STEPS = 2  # the first allocates memory and picks kernels, and in the second DDP rebuilds its buckets

# How much may wait to be read when no log step comes. A device is never this far behind the host.
_MAX_WAITING_BATCHES = 256
_MAX_WAITING_ELEMENTS = 2**21  # of copied ids, masks and labels: 16 MiB


class _Step(NamedTuple):
    number: int
    marks: list[Any]
    phases: list[Phase]  # the one that began at each mark
    micro_batches: list[MicroBatch]


class Recorder:
    """`read` gives a micro-batch's counts and FLOPs, once the device has run it."""

    def __init__(
        self,
        clock: Clock,
        read: Callable[[MicroBatch], tuple[Counts, Flops]],
        units: Sequence[Unit],
        world_size: int,
        messages: Messages,
    ) -> None:
        self._clock, self._mark, self._read = clock, clock.mark, read
        self._units, self._messages = units, messages
        self._queue = RecordQueue(world_size, units)
        self.steps = 0  # that have ended since the run began
        self._steps_taken = 0
        self._marks, self._phases = [self._mark()], [Phase.OTHER]
        self._micro_batches: list[MicroBatch] = []
        self._recent: list[_Step] = []
        self._older: list[_Step] = []
        self._older_done_mark: Any = None
        self._waiting_batches = self._waiting_elements = 0

    def enter(self, phase: Phase) -> Phase:
        """From now on, time goes to this phase. Returns the one before."""
        previous = self._phases[-1]
        if phase is not previous:
            try:
                self._marks.append(self._mark())
            except Exception as error:
                self._marks.append(None)  # which makes the step unknown when it is read
                self._messages.failed("Reading the device", error)
            self._phases.append(phase)
        return previous

    def add(self, micro_batch: MicroBatch) -> None:
        self._micro_batches.append(micro_batch)
        self._waiting_batches += 1
        self._waiting_elements += micro_batch.elements

    def end_step(self) -> None:
        """The step ends at its last mark, where the next one begins."""
        self._recent.append(_Step(self.steps, self._marks, self._phases, self._micro_batches))
        self._marks, self._phases, self._micro_batches = [self._marks[-1]], [self._phases[-1]], []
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
        return add_records([*self._queue.records, self.tail()])

    def tail(self) -> StepRecord:
        """What came after the last step: a part of another, validation, a checkpoint."""
        try:
            self._marks.append(self._mark())
            self._phases.append(self._phases[-1])
            self._clock.wait(self._marks[-1])
            step = _Step(self.steps, self._marks, self._phases, self._micro_batches)
            return self._record(step)._replace(steps=0)
        except Exception as error:
            self._messages.failed("Reading the device", error)
            return unknown_record(self._units, steps=0)

    def _read_all_steps(self) -> None:
        self._read_older_steps()
        self._read_older_steps()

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
                self._clock.wait(done_mark)
                records = [self._record(step) for step in older]
                self._clock.release([done_mark, *(mark for step in older for mark in step.marks[:-1])])
        except Exception as error:
            self._messages.failed("Reading the device", error)
        for record in records or [unknown_record(self._units)] * len(older):
            self._queue.add(record)

    def _record(self, step: _Step) -> StepRecord:
        seconds: dict[Phase, float] = {}
        for phase, spent in zip(step.phases, self._clock.spans(step.marks)):
            seconds[phase] = seconds.get(phase, 0.0) + spent
        counts: Counts = {}
        flops = []
        left_out = step.number < WARMUP_STEPS
        for micro_batch in step.micro_batches:
            more_counts, more_flops = self._read(micro_batch)
            add_counts(counts, more_counts)
            flops.append(more_flops)
            left_out = left_out or micro_batch.disturbed
        record = StepRecord(counts, add_flops(flops), seconds)
        return as_warmup(record) if left_out else record
