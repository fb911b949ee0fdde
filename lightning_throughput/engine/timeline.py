"""This rank's measured steps in more detail than the collective carries: by name, and over the course of the run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import NamedTuple

from lightning_throughput.engine.records import (
    CHECKPOINT,
    FIRST_BATCH,
    OTHER,
    PASSES,
    PAUSES,
    Activity,
    Phase,
    StepRecord,
    add_by_key,
    phase_of,
)
from lightning_throughput.profiling.shares import OrdinaryStep

_FIRST_BLOCK_STEPS, _MOST_BLOCKS = 4, 128  # past that, neighbours are merged, so that memory stays flat
_MOST_UNSUMMED = 64  # steps of a block. Summing many at once is quicker
_ORDINARY_STEPS = 32  # those around the timed step, which it is checked against

# A slowdown sets the median of the first blocks against that of the last, so that one slow block is none.
_BLOCKS_COMPARED = 3
_SLOWDOWN = 1.5  # shared machines drift by less
_ONSET = 1.2  # it began after the last block that was within this factor of the first ones


class Lag(NamedTuple):
    """How a device that runs behind the host kept up with it, in seconds of forward and backward."""

    kept_up: float  # in passes that it finished as soon as the host had launched them
    could_idle: float  # the most that it can have waited for the host


@dataclass
class Block:
    """Some measured steps in a row."""

    first_step: int
    steps: int
    flops: float
    seconds: dict[Activity, float]

    @cached_property
    def step_seconds(self) -> float:
        return sum(spent for activity, spent in self.seconds.items() if phase_of(activity) not in PAUSES) / self.steps


class Slowdown(NamedTuple):
    since_step: int
    step_seconds_before: float
    step_seconds_now: float
    lost: dict[Activity, float]  # seconds since then, beyond the pace of the first steps

    @property
    def grew_most(self) -> Activity:
        return max(self.lost, key=self.lost.__getitem__)


class Timeline:
    def __init__(self) -> None:
        self.ordinary_steps: list[OrdinaryStep] = []
        self.steps_with: Counter[Activity] = Counter()  # a first batch, a save or a compilation
        self.kept_up_seconds = self.other_seconds = 0.0
        self.full_blocks = 0  # so far, however they have been merged
        self._blocks: list[Block] = []
        self._block_steps = _FIRST_BLOCK_STEPS
        self._after_last_step: dict[Activity, float] = {}
        # Of the steps since the last full block:
        self._recent_seconds: list[dict[Activity, float]] = []
        self._recent_flops = 0.0
        self._first_recent_step = self._recent_steps = 0

    def add(self, number: int, record: StepRecord, seconds: dict[Activity, float], lag: Lag | None) -> None:
        if CHECKPOINT in seconds:
            self.steps_with[CHECKPOINT] += 1
        if record.left_out:
            self.steps_with[Phase.COMPILE] += Phase.COMPILE in record.seconds
            return
        if not record.steps:
            self._after_last_step = seconds
            return
        self.other_seconds += record.seconds.get(OTHER, 0.0)
        if FIRST_BATCH in seconds:
            self.steps_with[FIRST_BATCH] += 1
        if lag:
            self.kept_up_seconds += lag.kept_up
        if len(self.ordinary_steps) < _ORDINARY_STEPS:
            passes = sum(map(record.seconds_in, PASSES))
            self.ordinary_steps.append(OrdinaryStep(passes, record.flops.model, lag.could_idle if lag else passes))
        if not self._recent_seconds:
            self._first_recent_step = number
        self._recent_seconds.append(seconds)
        self._recent_flops += record.flops.model
        self._recent_steps += 1
        if self._recent_steps >= self._block_steps:
            self._end_block()
        elif len(self._recent_seconds) >= _MOST_UNSUMMED:
            self._recent_seconds = [add_by_key(self._recent_seconds)]

    def total(self) -> Block:
        return _merged([*self._blocks, self._recent_block(), Block(0, 0, 0.0, self._after_last_step)])

    def slowdown(self) -> Slowdown | None:
        """Steps that have become slower, and have stayed so, with no more FLOPs to account for it."""
        blocks = self._blocks
        if len(blocks) < 2 * _BLOCKS_COMPARED:
            return None
        first, last = blocks[:_BLOCKS_COMPARED], blocks[-_BLOCKS_COMPARED:]
        usual = sorted(first, key=lambda block: block.step_seconds)[_BLOCKS_COMPARED // 2]
        if not usual.step_seconds or min(_slowness(block, usual) for block in last) < _SLOWDOWN:
            return None
        onset = max(index for index, block in enumerate(blocks) if _slowness(block, usual) < _ONSET) + 1
        since = _merged([*blocks[onset:], self._recent_block()])
        lost = {}
        for activity, spent in since.seconds.items():
            if phase_of(activity) not in PAUSES:
                lost[activity] = max(spent - usual.seconds.get(activity, 0.0) * since.steps / usual.steps, 0.0)
        return Slowdown(since.first_step, usual.step_seconds, median(block.step_seconds for block in last), lost)

    def _recent_block(self) -> Block:
        return Block(self._first_recent_step, self._recent_steps, self._recent_flops, add_by_key(self._recent_seconds))

    def _end_block(self) -> None:
        self._blocks.append(self._recent_block())
        self._recent_seconds, self._recent_flops, self._recent_steps = [], 0.0, 0
        self.full_blocks += 1
        if len(self._blocks) == _MOST_BLOCKS:
            self._blocks = [_merged(self._blocks[i : i + 2]) for i in range(0, _MOST_BLOCKS, 2)]
            self._block_steps *= 2


def _merged(blocks: Sequence[Block]) -> Block:
    steps, flops = sum(block.steps for block in blocks), sum(block.flops for block in blocks)
    return Block(blocks[0].first_step, steps, flops, add_by_key([block.seconds for block in blocks]))


def _slowness(block: Block, usual: Block) -> float:
    slowness = block.step_seconds / usual.step_seconds
    if usual.flops > 0 and block.flops > 0:
        more_work = (block.flops / block.steps) / (usual.flops / usual.steps)
        return slowness / max(more_work, 1.0)
    return slowness
