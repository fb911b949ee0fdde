"""What one rank records of a step, as plain numbers on the host. NaN means unknown, and survives every sum."""

import math
from collections.abc import Iterable, Sequence
from enum import Enum
from itertools import groupby
from typing import NamedTuple, TypeVar

from lightning_throughput.units import Counts, Unit

Key = TypeVar("Key")


class Phase(str, Enum):
    """What a run is doing. Every second belongs to one phase."""

    FORWARD = "forward"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"
    DATA_WAIT = "data_wait"
    VALIDATION = "validation"
    CHECKPOINT = "checkpoint"
    WARMUP = "warmup"
    COMPILE = "compile"  # a step after warm-up in which torch compiled
    OBSERVATION = "observation"  # a step after warm-up that we observed, and our work on what we saw
    OTHER = "other"

    __hash__ = str.__hash__  # an enum's own is written in Python, and phases are hashed many times in each step


# Looking up an enum's member is slow, so the code that runs at every step takes them from here.
FORWARD, BACKWARD, OPTIMIZER = Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER
DATA_WAIT, CHECKPOINT, OTHER = Phase.DATA_WAIT, Phase.CHECKPOINT, Phase.OTHER

# These stay out of every rate. All other phases are training time.
LEFT_OUT = (Phase.WARMUP, Phase.COMPILE, Phase.OBSERVATION)
PAUSES = frozenset({*LEFT_OUT, Phase.VALIDATION, Phase.CHECKPOINT})

PASSES = (Phase.FORWARD, Phase.BACKWARD)


class Part(NamedTuple):
    """A part of a phase that has a name of its own. Names stay on their rank: only phases are exchanged."""

    phase: Phase
    kind: str  # "hook", "logger", "progress_bar", "first_batch" or "monitor"
    name: str


FIRST_BATCH = Part(Phase.DATA_WAIT, "first_batch", "each epoch's first batch")
MONITOR = Part(Phase.OTHER, "monitor", "our log steps")

Activity = Phase | Part


def phase_of(activity: Activity) -> Phase:
    return activity.phase if isinstance(activity, Part) else activity


class Flops(NamedTuple):
    """FLOPs, and for each convention of MFU the seconds that they would take at the peak of the device that ran them.

    Seconds add up over devices with different peaks, and over precisions.
    """

    model: float
    recompute: float
    padding: float  # the part of `model` that went to padding
    model_sec_at_peak: float
    palm_sec_at_peak: float
    hardware_sec_at_peak: float
    useful_sec_at_peak: float


NO_FLOPS = Flops._make([0.0] * len(Flops._fields))
UNKNOWN_FLOPS = Flops._make([math.nan] * len(Flops._fields))


class StepRecord(NamedTuple):
    """One step, or the sum of several steps or ranks."""

    counts: Counts
    flops: Flops
    seconds: dict[Phase, float]
    steps: float = 1
    left_out: bool = False  # of the rates: it was warm-up, compiled or was observed

    @property
    def is_measured(self) -> bool:
        return self.steps > 0 and not self.left_out

    @property
    def training_seconds(self) -> float:
        return sum([seconds for phase, seconds in self.seconds.items() if phase not in PAUSES])

    def seconds_in(self, phase: Phase) -> float:
        return self.seconds.get(phase, 0.0)


class RankState(NamedTuple):
    """What a rank reports of itself at a log step."""

    peak_flops: float = math.nan
    total_flops: float = math.nan  # of this run. It includes steps that were explained only after they were logged
    memory_bytes: float = math.nan
    watts: float = math.nan
    joules: float = math.nan
    throttle_loss: float = math.nan
    gc_seconds: float = math.nan  # of Python's garbage collection, in this run's measured steps
    other_seconds: float = math.nan  # of `Phase.OTHER`, in the same steps
    collective_seconds: float = math.nan  # in the timed step, with the wait for slower ranks
    # Of the first batches, to tell which ranks share their data. See `counting/sharing.py`.
    batch_checksum: float = math.nan
    input_checksum: float = math.nan
    input_share: float = math.nan


def unknown_record(units: Iterable[Unit], steps: float = 1) -> StepRecord:
    counts = {unit.name: math.nan for unit in units}
    return StepRecord(counts, UNKNOWN_FLOPS, {}, steps, left_out=True)


def add_flops(flops: Sequence[Flops]) -> Flops:
    if len(flops) == 1:
        return flops[0]
    return Flops._make(map(sum, zip(NO_FLOPS, *flops)))


def add_by_key(parts: Sequence[dict[Key, float]]) -> dict[Key, float]:
    """A log step adds up many, and most have the same keys as their neighbours. Those are added by column."""
    total: dict[Key, float] = {}
    for keys, neighbours in groupby(parts, tuple):
        for key, column in zip(keys, zip(*map(dict.values, neighbours))):
            total[key] = sum(column, total.get(key, 0))
    return total


def add_records(records: Sequence[StepRecord]) -> StepRecord:
    if len(records) == 1:
        return records[0]
    if not records:
        return StepRecord({}, NO_FLOPS, {}, steps=0)
    counts, flops, seconds, steps, left_out = zip(*records)
    return StepRecord(add_by_key(counts), add_flops(flops), add_by_key(seconds), sum(steps), any(left_out))


def scaled(record: StepRecord, factor: float) -> StepRecord:
    return record._replace(
        counts={name: count * factor for name, count in record.counts.items()},
        flops=Flops._make(value * factor for value in record.flops),
        seconds={phase: seconds * factor for phase, seconds in record.seconds.items()},
        steps=record.steps * factor,
    )


def as_left_out(record: StepRecord, reason: Phase) -> StepRecord:
    seconds = {phase: spent for phase, spent in record.seconds.items() if phase in PAUSES}
    seconds[reason] = record.seconds_in(reason) + record.training_seconds
    return record._replace(seconds=seconds, left_out=True)


def as_one_second_and_the_rest(records: Sequence[StepRecord]) -> list[StepRecord]:
    """Two records for an evaluation, in which ranks may run different numbers of steps.

    The first is a mean second of this rank's measured work, so that the job's rate is the sum of the ranks' own. The
    second is left out of the rates, and makes the totals whole.
    """
    measured = add_records([record for record in records if record.is_measured])
    seconds = measured.training_seconds
    one_second = scaled(measured, 1 / (seconds or 1))
    rest = add_records([*records, scaled(one_second, -1)])
    return [one_second._replace(left_out=not seconds), rest._replace(left_out=True)]


class RecordQueue:
    """The records since the last exchange. Past `limit` steps, neighbours are merged, so that memory stays flat."""

    def __init__(self, world_size: int, units: Sequence[Unit]) -> None:
        # Each record costs the collective 24 bytes a rank, so 512 records of 512 ranks are 6 MB.
        self._limit = 512 if world_size <= 512 else 64
        self._units = units
        self.records: list[StepRecord] = []
        self.steps = 0
        self._steps_per_record = 1

    def extend(self, records: list[StepRecord]) -> None:
        if self.steps + len(records) <= self._limit:
            self.records += records
            self.steps += len(records)
            return
        for record in records:
            self.add(record)

    def add(self, record: StepRecord) -> None:
        if self.steps % self._steps_per_record:
            record = add_records([self.records.pop(), record])
        self.records.append(record)
        self.steps += 1
        if len(self.records) > self._limit:
            self.records = [add_records(self.records[i : i + 2]) for i in range(0, len(self.records), 2)]
            self._steps_per_record *= 2

    def take(self, steps: int) -> list[StepRecord]:
        """The number of records depends on `steps` alone, which all ranks share. Missing steps are unknown."""
        while self.steps < steps:
            self.add(unknown_record(self._units))
        records = self.records
        self.records, self.steps, self._steps_per_record = [], 0, 1
        return records
