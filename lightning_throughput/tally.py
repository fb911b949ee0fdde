"""The counts and FLOPs of each micro-batch, from our own reading or from the user's functions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lightning_throughput.batches.counts import UNKNOWN, Batch, BatchCounts, Counter, add_up, row_lengths
from lightning_throughput.batches.layout import Layout
from lightning_throughput.flops.estimator import Estimator, Ticket
from lightning_throughput.flops.observer import Observer
from lightning_throughput.flops.rows import Cost
from lightning_throughput.hardware.peaks import Peak
from lightning_throughput.notes import Notes
from lightning_throughput.options import Options
from lightning_throughput.record import COLUMN, COUNTS

_FIRST_COUNT, _FLOPS = COLUMN[COUNTS[0]], COLUMN["flops"]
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
        self, options: Options, counter: Counter, estimator: Estimator | None, peak: Peak | None, sharing: int, notes: Notes
    ) -> None:
        self._options, self._counter, self.estimator, self.notes = options, counter, estimator, notes
        self._peak, self._sharing = peak or Peak(math.nan), sharing
        self._reset()

    def _reset(self) -> None:
        self.backwards, self.compiled = 0, False
        self._held = self._failed = False
        self._batches: list[Batch] = []  # several if the step fetches for itself
        self._given_counts: list[Sequence[Any]] = []
        self._given_flops: list[Any] = []
        self._ticket: Ticket | None = None
        self._observer: Observer | None = None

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
            self._given_counts.append(self._call_user("count", batch) or UNKNOWN)
        if options.flops:
            self._given_flops += self._call_user("flops", batch) or [math.nan]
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
            except Exception as error:
                self.notes.failed("Observing FLOPs", error)

    def unwatch(self) -> None:
        if self.estimator and self.estimator.observer:
            self._observer = self.estimator.stop()

    def set_optimizing(self, optimizing: bool) -> None:
        if self.estimator and self.estimator.observer:
            self.estimator.observer.set_optimizing(optimizing)

    def finish(self, step: int) -> Entry | None:
        """Launch the counts. It is done after the step, which may have masked labels in place."""
        if not self._held:
            return None
        ticket, values = self._ticket, [(), self._given_flops, *self._given_counts]
        counted = bool(self._given_counts) or not self._failed
        try:
            for batch in () if self._given_counts else self._batches:
                values += self._counter.read(batch)
        except Exception as error:
            counted = False
            self.notes.failed("Counting", error)
        try:
            if ticket and self.estimator:
                values[0] = self.estimator.end(ticket, self._batches[0], self._observer, step, self.backwards, self.compiled)
        except Exception as error:
            ticket = self.estimator = None  # it may be in no state to go on
            self.notes.failed("Observing FLOPs", error)
        disturbed = self.compiled or self._observer is not None
        entry = Entry([batch.layout for batch in self._batches], values, ticket, disturbed, counted)
        self._reset()
        return entry

    def book(self, entry: Entry, row: list[float]) -> None:
        """Add an entry to its step's row, once its values are on the host."""
        tokens = padding = 0.0
        for counts in self._counts(entry):
            for column, value in enumerate(counts, _FIRST_COUNT):
                if value is not None:
                    row[column] += float(value)
                    row[column + len(COUNTS)] = 1
            tokens += math.nan if counts[1] is None else float(counts[1])
            padding += 0 if counts[2] is None else float(counts[2])
        try:
            (model, palm, recompute, fp8), wasted = self._cost(entry, tokens, padding) or _NO_COST
        except Exception as error:
            (model, palm, recompute, fp8), wasted = _NO_COST
            self.notes.failed("Pricing FLOPs", error)
        peak, fp8_speedup = self._peak
        pace = (1 - fp8 / model * (1 - 1 / fp8_speedup) if fp8 else 1) / peak  # seconds a FLOP
        ideal = model * pace
        figures = model, recompute, wasted, ideal, ideal + (palm - model) / peak, ideal + recompute * pace
        for column, value in enumerate((*figures, ideal - wasted * pace), _FLOPS):
            row[column] += value

    def _counts(self, entry: Entry) -> list[Sequence[Any]]:
        if self._options.count or not entry.counted:
            return entry.values[2:] if entry.counted else [UNKNOWN]
        found: list[Sequence[Any]] = []
        start = 2
        for layout in entry.layouts:
            end = start + len(layout.texts) + len(layout.graph_indices)
            counts, start = add_up(layout, entry.values[start:end]), end
            found.append(counts)
            if layout.doubts or counts.tokens is math.nan:
                self._explain(layout)
            if entry.ticket and self.estimator and layout.texts and counts.samples > sum(t.rows for t in layout.texts):
                self.estimator.saw_packed_rows(entry.ticket)
        return found

    def _explain(self, layout: Layout) -> None:
        for name in layout.doubts or ["tokens"]:
            if (topic := f"{name.capitalize()} are not counted") not in self.notes.said:
                seen = ", ".join(map(str, layout.entries[:8])) or "no tensors"
                remedy = "count=lambda batch: BatchCounts(...)" + (", or pad_token_id=" if name == "tokens" else "")
                self.notes.say(topic, f"a batch of {seen} can be read in more than one way. To settle it, pass {remedy}")

    def _cost(self, entry: Entry, tokens: float, padding: float) -> tuple[Cost, float] | None:
        """With the FLOPs that went to padding."""
        options = self._options
        if options.flops:
            return Cost(sum(map(float, entry.values[1])), math.nan, math.nan), math.nan if padding else 0.0
        if options.flops_per_token:
            if math.isnan(tokens) and not self.notes.said.keys() & {"Counting failed", "The function given as count= failed"}:
                self.notes.say("FLOPs and MFU are absent", "flops_per_token= needs batches with tokens. Pass flops= or count=")
            per_token = options.flops_per_token / self._sharing
            return Cost(per_token * (tokens + padding), math.nan, math.nan), per_token * padding
        if entry.ticket is None or self.estimator is None:
            return None
        layout = entry.layouts[0]
        own_readings = entry.counted and not options.count and len(entry.layouts) == 1
        padded = own_readings and (padding or len(layout.texts) > 1 or math.isnan(tokens))
        priced = self.estimator.price(entry.ticket, layout, entry.values[0], row_lengths(layout, entry.values[2:]) if padded else None)
        if priced and padding and not own_readings:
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
