"""Turns one rank's steps into rows. While they run it only takes marks and launches counts; it reads them later."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from operator import add
from typing import Any

import torch

from lightning_throughput.books import Books
from lightning_throughput.hardware.clock import Clock
from lightning_throughput.record import (
    BACKWARD,
    FIELDS,
    LEFT_OUT,
    OPTIMIZER,
    OTHER,
    STEPS,
    WORK,
    Ledger,
    Row,
    book_as_warmup,
    sum_rows,
)
from lightning_throughput.tally import Entry, Tally

WARMUP_STEPS = 2
_BACKLOG = 256  # micro-batches that may wait on the device

_Step = tuple[int, list[Any], list[int], list[Entry]]  # its number, its marks, what began at each, its micro-batches


class Meter:
    def __init__(self, clock: Clock, tally: Tally, books: Books, world_size: int, on_device: bool) -> None:
        self._clock, self._tally, self._books, self._on_device = clock, tally, books, on_device
        self._mark = clock.mark
        self._ledger = Ledger(world_size)
        self.steps = 0  # since the run began
        self._taken = 0
        self._marks, self._phases = [clock.mark()], [OTHER]
        self._entries: list[Entry] = []
        self._closed: list[_Step] = []
        self._backlog = 0
        self._in_transit: tuple[list[_Step], Any] = ([], None)

    def enter(self, phase: int) -> int:
        """From now on, time goes to this phase. Returns the one before."""
        previous = self._phases[-1]
        if phase != previous:
            self._marks.append(self._mark())
            self._phases.append(phase)
            if phase == BACKWARD:
                self._tally.backwards += 1
        if self._tally.observer:
            self._tally.observer.set_optimizing(phase == OPTIMIZER)
        return previous

    def end_batch(self, ends_step: bool) -> None:
        if self._phases[-1] != OTHER:
            self.enter(OTHER)
        if entry := self._tally.finish(self.steps):
            self._entries.append(entry)
        self._backlog += 1
        if ends_step:  # at its last mark, where the next begins
            self._closed.append((self.steps, self._marks, self._phases, self._entries))
            self._marks, self._phases, self._entries = [self._marks[-1]], [OTHER], []
            self.steps += 1
            if self._backlog >= _BACKLOG:
                self._rotate()

    def take(self) -> list[Row]:
        """The rows since the last call. There are as many on every rank, whatever has failed."""
        steps, self._taken = self.steps - self._taken, self.steps
        self._settle()
        return self._ledger.take(steps)

    def untaken(self) -> Row:
        """The sum of what `take` would give, and of the micro-batches of an unfinished step."""
        self._settle()
        return sum_rows([*self._ledger.rows, self.tail()])

    def tail(self) -> Row:
        """The row of what came after the last step: a part of another, validation, a checkpoint."""
        try:
            self._marks.append(self._mark())
            self._phases.append(self._phases[-1])
            step = self.steps, self._marks, self._phases, self._entries
            self._clock.wait(self._download([step]))
            row = self._row(step)
            row[STEPS] = 0.0
            return row
        except Exception as error:
            self._tally.notes.failed("Reading the device", error)
            return [math.nan] * len(FIELDS)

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
                self._ledger.add(list(map(self._row, arrived)))
                self._clock.release(chain([mark], chain.from_iterable(marks[:-1] for _, marks, _, _ in arrived)))
            if closed:
                self._in_transit = closed, self._download(closed)
        except Exception as error:  # the ledger notices that steps are missing
            self._tally.notes.failed("Reading the device", error)

    def _download(self, steps: list[_Step]) -> Any:
        """Returns the mark at which the values will be there."""
        self._tally.read()
        if self._on_device:
            _copy_to_host([entry.values for *_, entries in steps for entry in entries])
        return self._mark()

    def _row(self, step: _Step) -> Row:
        number, marks, phases, entries = step
        row, left_out = [0.0] * len(FIELDS), number < WARMUP_STEPS
        row[STEPS] = 1.0
        for phase, seconds in zip(phases, self._clock.spans(marks)):
            row[phase] += seconds
        for entry in entries:
            work = self._books.work(entry)
            row[WORK] = work if entry is entries[0] else map(add, row[WORK], work)
            left_out |= entry.disturbed
        if left_out:
            row[LEFT_OUT] = 1.0
            book_as_warmup(row)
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
