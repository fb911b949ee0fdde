"""The counts and FLOPs of a micro-batch, as its part of a row, once its values are on the host."""

import math
from collections.abc import Sequence
from typing import Any

from lightning_throughput.batches.counts import UNKNOWN, Lengths, add_up
from lightning_throughput.batches.layout import Layout
from lightning_throughput.flops.rows import Cost
from lightning_throughput.hardware.peaks import Peak
from lightning_throughput.notes import Notes
from lightning_throughput.options import Options
from lightning_throughput.tally import Entry, Tally

_NO_COST = Cost(math.nan, math.nan, math.nan), math.nan
_COUNTING_FAILURES = {"Counting failed", "The function given as count= failed"}


class Books:
    def __init__(self, tally: Tally, options: Options, peak: Peak | None, sharing: int, notes: Notes) -> None:
        self._tally, self._options, self._sharing, self._notes = tally, options, sharing, notes
        self._peak = peak or Peak(math.nan)

    def work(self, entry: Entry) -> Sequence[float]:
        """The `WORK` columns."""
        (samples, tokens, padding, scored, frames), lengths = self._counts(entry)
        try:
            priced = self._cost(entry, math.nan if tokens is None else tokens, padding or 0, lengths)
        except Exception as error:
            priced = None
            self._notes.failed("Pricing FLOPs", error)
        (model, palm, recompute, fp8), wasted = priced or _NO_COST
        peak, fp8_speedup = self._peak
        pace = (1 - fp8 / model * (1 - 1 / fp8_speedup) if fp8 else 1) / peak  # seconds a FLOP
        ideal = model * pace
        return (
            samples or 0, tokens or 0, padding or 0, scored or 0, frames or 0,
            samples is not None, tokens is not None, padding is not None, scored is not None, frames is not None,
            model, recompute, wasted,
            ideal, ideal + (palm - model) / peak, ideal + recompute * pace, ideal - wasted * pace,
        )  # fmt: skip

    def _counts(self, entry: Entry) -> tuple[Sequence[Any], Lengths | None]:
        """With the row lengths, if there is just one batch and we read it ourselves."""
        if self._options.count:
            return _total(entry.values[2:]), None
        if not entry.counted:
            return UNKNOWN, None
        found, readings, estimator = [], iter(entry.values[2:]), self._tally.estimator
        for batch in entry.batches:
            layout = batch.layout
            counts, lengths = add_up(layout, readings)
            found.append(counts)
            if layout.doubts or counts[1] is math.nan:
                self._explain(layout)
            elif layout.texts and counts[0] > layout.texts[0].rows and entry.ticket and estimator:
                estimator.saw_more_samples_than_rows(entry.ticket, layout)
        return (counts, lengths) if len(found) == 1 else (_total(found), None)

    def _explain(self, layout: Layout) -> None:
        for name in layout.doubts or ["tokens"]:
            if (topic := f"{name.capitalize()} are not counted") not in self._notes.said:
                seen = ", ".join(map(str, layout.entries[:8])) or "no tensors"
                remedy = "count=lambda batch: BatchCounts(...)" + (", or pad_token_id=" if name == "tokens" else "")
                self._notes.say(
                    topic, f"a batch of {seen} can be read in more than one way. To settle it, pass {remedy}"
                )

    def _cost(self, entry: Entry, tokens: float, padding: float, lengths: Lengths | None) -> tuple[Cost, float] | None:
        """With the FLOPs that went to padding."""
        options, estimator = self._options, self._tally.estimator
        if entry.ticket and estimator:
            priced = estimator.price(entry.ticket, entry.batches[0].layout, entry.values[0], lengths)
            if priced and padding and lengths is None:
                return priced[0], priced[0].model * padding / (tokens + padding)
            return priced
        if options.flops:
            return Cost(sum(map(float, entry.values[1])), math.nan, math.nan), math.nan if padding else 0.0
        if not options.flops_per_token:
            return None
        if math.isnan(tokens) and not self._notes.said.keys() & _COUNTING_FAILURES:
            self._notes.say(
                "FLOPs and MFU are absent", "flops_per_token= needs batches with tokens. Pass flops= or count="
            )
        per_token = options.flops_per_token / self._sharing
        return Cost(per_token * (tokens + padding), math.nan, math.nan), per_token * padding


def _total(counts: Sequence[Sequence[Any]]) -> list[float | None]:
    given = ([float(value) for value in column if value is not None] for column in zip(*counts))
    return [sum(values) if values else None for values in given]
