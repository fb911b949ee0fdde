"""The counts and FLOPs of each micro-batch, from our own reading or from the user's functions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import add
from typing import Any

import numpy as np
import torch

from lightning_throughput.batches.counts import UNKNOWN, Batch, BatchCounts, Counter, Lengths, add_up
from lightning_throughput.batches.layout import Layout
from lightning_throughput.flops.estimator import Estimator, Ticket
from lightning_throughput.flops.observer import Observer
from lightning_throughput.flops.rows import Cost
from lightning_throughput.hardware.peaks import Peak
from lightning_throughput.notes import Notes
from lightning_throughput.options import Options
from lightning_throughput.record import COLUMN, COUNTS

_COUNT_COLUMNS = [(COLUMN[name], COLUMN[f"has_{name}"]) for name in COUNTS]
_FLOPS = slice(COLUMN["flops"], COLUMN["useful_mfu"] + 1)
_NO_COST = Cost(math.nan, math.nan, math.nan), math.nan


@dataclass(slots=True)
class Entry:
    """A micro-batch that has run. `values` holds all that may still be on the device: the starts of documents, what
    `flops=` gave, and then what `count=` gave or else our own readings.
    """

    layouts: list[Layout]
    values: list[Sequence[Any]]
    ticket: Ticket | None
    disturbed: bool  # it compiled or was observed
    counted: bool


class Tally:
    def __init__(
        self,
        options: Options,
        counter: Counter,
        estimator: Estimator | None,
        peak: Peak | None,
        sharing: int,
        notes: Notes,
    ) -> None:
        self._options, self._counter, self.estimator, self.notes = options, counter, estimator, notes
        self._peak, self._sharing = peak or Peak(math.nan), sharing
        self.observer: Observer | None = None  # while it is watching
        self._reset()

    def _reset(self) -> None:
        self.backwards, self.compiled = 0, False
        self._held = self._failed = False
        self._batches: list[Batch] = []  # several if the step fetches for itself
        self._values: list[Any] = [(), ()]
        self._ticket: Ticket | None = None

    def abandon(self) -> None:
        """Forget a batch that began and never ended."""
        if self._held:
            self.unwatch()
            self._reset()

    def hold(self, batch: Any, parts: list[Any]) -> None:
        """`parts` are the batch's shares from each loader."""
        self._held = True
        options = self._options
        if options.count:
            self._values.append(self._call_user("count", batch) or UNKNOWN)
        if options.flops:
            self._values[1] = [*self._values[1], *(self._call_user("flops", batch) or [math.nan])]
        if options.count and not self.estimator:
            return
        try:
            self._batches.append(self._counter.hold(parts))
        except Exception as error:
            self._failed = True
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
        if self.estimator and self._batches and self._ticket is None:
            try:
                self._ticket = self.estimator.begin(self._batches[0], step)
                self.observer = self._ticket.observer
            except Exception as error:
                self.notes.failed("Observing FLOPs", error)

    def unwatch(self) -> None:
        if self.observer and self.estimator:
            self.observer = None
            self.estimator.stop()

    def finish(self, step: int) -> Entry | None:
        """Launch the counts. It is done after the step, which may have masked labels in place."""
        if not self._held:
            return None
        ticket, values = self._ticket, self._values
        entry = Entry([], values, ticket, self.compiled or (ticket is not None and ticket.observed), not self._failed)
        try:
            for batch in self._batches:
                entry.layouts.append(batch.layout)
                if not self._options.count:
                    batch.read(self._options.ignore_index, values)
        except Exception as error:
            entry.counted = False
            self.notes.failed("Counting", error)
        try:
            if ticket and self.estimator:
                values[0] = self.estimator.end(ticket, self._batches[0], step, self.backwards, self.compiled)
        except Exception as error:
            self.estimator = None  # it may be in no state to go on
            self.notes.failed("Observing FLOPs", error)
        self._reset()
        return entry

    def book(self, entry: Entry, row: list[float]) -> None:
        """Add an entry to its step's row, once its values are on the host."""
        all_counts, lengths = self._counts(entry)
        tokens = padding = 0.0
        for counts in all_counts:
            for (column, has), value in zip(_COUNT_COLUMNS, counts):
                if value is not None:
                    row[column] += float(value)
                    row[has] = 1.0
            tokens += math.nan if counts[1] is None else float(counts[1])
            padding += 0 if counts[2] is None else float(counts[2])
        try:
            (model, palm, recompute, fp8), wasted = self._cost(entry, tokens, padding, lengths) or _NO_COST
        except Exception as error:
            (model, palm, recompute, fp8), wasted = _NO_COST
            self.notes.failed("Pricing FLOPs", error)
        peak, fp8_speedup = self._peak
        pace = (1 - fp8 / model * (1 - 1 / fp8_speedup) if fp8 else 1) / peak  # seconds a FLOP
        ideal = model * pace
        variants = ideal + (palm - model) / peak, ideal + recompute * pace, ideal - wasted * pace
        row[_FLOPS] = map(add, row[_FLOPS], (model, recompute, wasted, ideal, *variants))

    def _counts(self, entry: Entry) -> tuple[list[Sequence[Any]], Lengths | None]:
        """The counts of each batch, and the row lengths if there is just one and we read it ourselves."""
        if self._options.count:
            return entry.values[2:], None
        if not entry.counted:
            return [UNKNOWN], None
        found, readings = [], iter(entry.values[2:])
        for layout in entry.layouts:
            counts, lengths = add_up(layout, readings)
            found.append(counts)
            if layout.doubts or counts[1] is math.nan:
                self._explain(layout)
            elif layout.texts and counts[0] > layout.texts[0].rows and entry.ticket and self.estimator:
                self.estimator.saw_more_samples_than_rows(entry.ticket, layout)
        return found, lengths if len(found) == 1 else None

    def _explain(self, layout: Layout) -> None:
        for name in layout.doubts or ["tokens"]:
            if (topic := f"{name.capitalize()} are not counted") not in self.notes.said:
                seen = ", ".join(map(str, layout.entries[:8])) or "no tensors"
                remedy = "count=lambda batch: BatchCounts(...)" + (", or pad_token_id=" if name == "tokens" else "")
                self.notes.say(
                    topic, f"a batch of {seen} can be read in more than one way. To settle it, pass {remedy}"
                )

    def _cost(self, entry: Entry, tokens: float, padding: float, lengths: Lengths | None) -> tuple[Cost, float] | None:
        """With the FLOPs that went to padding."""
        options = self._options
        if options.flops:
            return Cost(sum(map(float, entry.values[1])), math.nan, math.nan), math.nan if padding else 0.0
        if options.flops_per_token:
            if math.isnan(tokens) and not self.notes.said.keys() & {
                "Counting failed",
                "The function given as count= failed",
            }:
                self.notes.say(
                    "FLOPs and MFU are absent", "flops_per_token= needs batches with tokens. Pass flops= or count="
                )
            per_token = options.flops_per_token / self._sharing
            return Cost(per_token * (tokens + padding), math.nan, math.nan), per_token * padding
        if entry.ticket is None or self.estimator is None:
            return None
        priced = self.estimator.price(entry.ticket, entry.layouts[0], entry.values[0], lengths)
        if priced and padding and lengths is None:
            return priced[0], priced[0].model * padding / (tokens + padding)
        return priced


def _checked(value: Any, needed: bool = False) -> Any:
    if value is None and not needed:
        return None
    if isinstance(value, torch.Tensor) and not value.is_cpu:
        return value.detach().reshape(()).clone()
    number = value.item() if isinstance(value, (torch.Tensor, np.ndarray, np.generic)) else value
    if not isinstance(number, (int, float)) or not 0 <= number < math.inf:
        raise ValueError(f"it gave {value!r}, where a number of zero or more is needed")
    return number
