"""Turns one rank's steps into rows. While they run it only takes marks and launches counts; it reads them later."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch

from lightning_throughput.clock import Clock
from lightning_throughput.record import BACKWARD, COLUMN, FIELDS, OPTIMIZER, OTHER, TRAINING, WARMUP, Ledger
from lightning_throughput.tally import Entry, Tally

WARMUP_STEPS = 2
_BACKLOG = 256  # micro-batches that may wait on the device


@dataclass(slots=True)
class _Step:
    marks: list[Any]
    phases: list[int]  # what began at each mark
    left_out: bool
    entries: list[Entry]


class Meter:
    def __init__(self, clock: Clock, tally: Tally, world_size: int, on_device: bool) -> None:
        self._clock, self.tally, self._on_device = clock, tally, on_device
        self._mark = clock.mark
        self._ledger = Ledger(world_size)
        self.steps = 0  # since the run began
        self._taken = 0
        self._step = _Step([clock.mark()], [OTHER], left_out=True, entries=[])
        self._closed: list[_Step] = []
        self._backlog = 0
        self._in_transit: tuple[list[_Step], Any] = ([], None)

    def enter(self, phase: int) -> int:
        """From now on, time goes to this phase. Returns the one before."""
        step = self._step
        previous = step.phases[-1]
        if phase != previous:
            step.marks.append(self._mark())
            step.phases.append(phase)
            if phase == BACKWARD:
                self.tally.backwards += 1
        if self.tally.observer:
            self.tally.observer.set_optimizing(phase == OPTIMIZER)
        return previous

    def end_batch(self, ends_step: bool) -> None:
        step = self._step
        if step.phases[-1] != OTHER:
            self.enter(OTHER)
        if entry := self.tally.finish(self.steps):
            step.entries.append(entry)
            step.left_out |= entry.disturbed
        self._backlog += 1
        if ends_step:  # at its last mark, where the next begins
            self.steps += 1
            self._closed.append(step)
            self._step = _Step([step.marks[-1]], [OTHER], self.steps < WARMUP_STEPS, [])
            if self._backlog >= _BACKLOG:
                self._rotate()

    def take(self) -> np.ndarray:
        """The rows since the last call. Their shape is the same on every rank, whatever has failed."""
        steps, self._taken = self.steps - self._taken, self.steps
        self._settle()
        return self._ledger.take(steps)

    def untaken(self) -> np.ndarray:
        """The sum of what `take` would give, and of the micro-batches of an unfinished step."""
        self._settle()
        return self._ledger.total() + self.tail()

    def tail(self) -> np.ndarray:
        """The row of what came after the last step: a part of another, validation, a checkpoint."""
        try:
            step = self._step
            step.marks.append(self._clock.mark())
            step.phases.append(step.phases[-1])
            self._clock.wait(self._download([step]))
            return np.array(self._row(step, steps=0))
        except Exception as error:
            self.tally.notes.failed("Reading the device", error)
            return np.full(len(FIELDS), math.nan)

    def _settle(self) -> None:
        self._rotate()
        self._rotate()

    def _rotate(self) -> None:
        """Start copying the closed steps to the host, and book those whose copy began last time. Between log steps
        that was hundreds of steps ago, so there is nothing to wait for.
        """
        (arrived, mark), closed = self._in_transit, self._closed
        self._in_transit, self._closed, self._backlog = ([], None), [], 0
        try:
            if arrived:
                self._clock.wait(mark)
                self._ledger.add(np.array([self._row(step) for step in arrived]))
                self._clock.release(chain([mark], *[step.marks[:-1] for step in arrived]))
            if closed:
                self._in_transit = closed, self._download(closed)
        except Exception as error:  # the ledger notices that steps are missing
            self.tally.notes.failed("Reading the device", error)

    def _download(self, steps: list[_Step]) -> Any:
        """Returns the mark at which the values will be there."""
        if self._on_device:
            _copy_to_host([entry.values for step in steps for entry in step.entries])
        return self._clock.mark()

    def _row(self, step: _Step, steps: float = 1.0) -> list[float]:
        row = [0.0] * len(FIELDS)
        row[COLUMN["steps"]], row[COLUMN["left_out"]] = steps, float(step.left_out)
        for phase, seconds in zip(step.phases, self._clock.spans(step.marks)):
            row[phase] += seconds
        if step.left_out:
            row[WARMUP] += sum(row[TRAINING])
            row[TRAINING] = [0.0] * len(row[TRAINING])
        for entry in step.entries:
            self.tally.book(entry, row)
        return row


def _copy_to_host(entries: list[list[Sequence[Any]]]) -> None:
    """Puts a NumPy array in the place of each tensor. They travel in one copy for each dtype, and do not wait."""
    places = defaultdict(list)
    for values in entries:
        for position, group in enumerate(values):
            group = values[position] = list(group)
            for index, value in enumerate(group):
                if isinstance(value, torch.Tensor):
                    places[value.dtype, value.device].append((group, index))
    for (dtype, device), found in places.items():
        tensors = [group[index] for group, index in found]
        flat = torch.cat([tensor if tensor.ndim == 1 else tensor.reshape(-1) for tensor in tensors]).detach()
        flat = flat.float() if dtype == torch.bfloat16 else flat
        host, start = flat.to("cpu", non_blocking=device.type == "cuda").numpy(), 0
        for (group, index), tensor in zip(found, tensors):
            group[index] = host[start : (start := start + tensor.numel())].reshape(tensor.shape)
