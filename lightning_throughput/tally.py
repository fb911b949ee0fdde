"""Follows each micro-batch: takes hold of it, has it observed, and launches its counts or calls the user's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lightning_throughput.batches.counts import UNKNOWN, Batch, BatchCounts, Counter
from lightning_throughput.batches.shelf import Shelf
from lightning_throughput.flops.estimator import Estimator, Ticket
from lightning_throughput.flops.trace.observer import Observer
from lightning_throughput.notes import Notes
from lightning_throughput.options import Options


@dataclass(slots=True)
class Entry:
    """A micro-batch. `values` holds all that may still be on the device: the starts of documents, what `flops=` gave,
    and then what `count=` gave or else our own readings.
    """

    batches: list[Batch]  # several if the step fetches for itself
    values: list[Sequence[Any]]
    ticket: Ticket | None = None
    disturbed: bool = False  # it compiled or was observed
    counted: bool = True


class Tally:
    def __init__(self, options: Options, counter: Counter, estimator: Estimator | None, notes: Notes) -> None:
        self._options, self._counter, self.estimator, self.notes = options, counter, estimator, notes
        self.observer: Observer | None = None  # while it is watching
        self.backwards, self.compiled = 0, False
        self._entry: Entry | None = None  # while it runs
        self._shelf: Shelf[Entry] = Shelf()

    def abandon(self) -> None:
        """Forget a batch that began and never ended."""
        if self._entry:
            self.unwatch()
            self._entry, self.backwards, self.compiled = None, 0, False

    def hold(self, batch: Any, parts: list[Any]) -> None:
        """`parts` are the batch's shares from each loader."""
        self._entry = entry = self._entry or Entry([], [(), ()])
        options = self._options
        if options.flops:
            entry.values[1] = [*entry.values[1], *(self._call_user("flops", batch) or [math.nan])]
        if options.count:
            entry.values.append(self._call_user("count", batch) or UNKNOWN)
            if not self.estimator:
                return
        try:
            entry.batches.append(self._counter.hold(parts))
        except Exception as error:
            entry.counted = False
            self.notes.failed("Counting", error)

    def _call_user(self, name: str, batch: Any) -> Sequence[Any] | None:
        try:
            result = getattr(self._options, name)(batch)
            if name == "count" and not isinstance(result, BatchCounts):
                raise TypeError(f"it must return BatchCounts, not {type(result).__name__}")
            return [_checked(value) for value in result] if name == "count" else [_checked(result, needed=True)]
        except Exception as error:
            self.notes.failed(f"The function given as {name}=", error)
            return None

    def watch(self, step: int) -> None:
        entry = self._entry
        if self.estimator and entry and entry.batches and entry.ticket is None:
            try:
                entry.ticket = self.estimator.begin(entry.batches[0], step)
                self.observer = entry.ticket.observer
            except Exception as error:
                self.notes.failed("Observing FLOPs", error)

    def unwatch(self) -> None:
        if self.observer and self.estimator:
            self.observer = None
            self.estimator.stop()

    def finish(self, step: int) -> Entry | None:
        """The batch is read after the step, which may have masked labels in place."""
        entry, backwards, compiled = self._entry, self.backwards, self.compiled
        if entry is None:
            return None
        self._entry, self.backwards, self.compiled = None, 0, False
        entry.disturbed = compiled
        if entry.ticket and self.estimator:
            entry.disturbed |= entry.ticket.observed
            try:
                entry.values[0] = self.estimator.end(entry.ticket, entry.batches[0], step, backwards, compiled)
            except Exception as error:
                self.estimator = None  # it may be in no state to go on
                self.notes.failed("Observing FLOPs", error)
        for batch in entry.batches:  # the shelf would not keep several in order
            if not self._options.count and (len(entry.batches) > 1 or not self._shelf.put(batch, entry)):
                self._read(batch, [entry])
            batch.values = ()
        if self._shelf.is_full:
            self.read()
        return entry

    def read(self) -> None:
        """Count the batches that wait on the shelf."""
        for batches, entries in self._shelf.take():
            self._read(batches, entries)

    def _read(self, batches: Batch, entries: list[Entry]) -> None:
        try:
            for readings in batches.read(self._options.ignore_index):
                for entry, reading in zip(entries, readings):
                    entry.values.append(reading)
        except Exception as error:
            for entry in entries:
                entry.counted = False
            self.notes.failed("Counting", error)


def _checked(value: Any, needed: bool = False) -> Any:
    if value is None and not needed:
        return None
    if isinstance(value, torch.Tensor) and not value.is_cpu:
        return value.detach().reshape(()).clone()
    number = value.item() if isinstance(value, (torch.Tensor, np.ndarray, np.generic)) else value
    if not isinstance(number, (int, float)) or not 0 <= number < math.inf:
        raise ValueError(f"it gave {value!r}, where a number of zero or more is needed")
    return number
