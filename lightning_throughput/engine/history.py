"""What all ranks have reported so far: lifetime totals, the rolling window, and sums for the summary."""

import math
from collections import deque
from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any

from lightning_throughput.engine import metrics
from lightning_throughput.engine.interval import Interval
from lightning_throughput.engine.metrics import Metrics
from lightning_throughput.engine.records import Phase, RankState, StepRecord
from lightning_throughput.units import Totals, Unit, rate_key

STATE_VERSION = 1
_CURVE_POINTS = 512  # enough for a picture, and keeps the summary's file small


def totals_to_state(totals: Totals) -> dict[str, Any]:
    return {"version": STATE_VERSION, "seen": dict(totals)}


def totals_from_state(state: dict[str, Any]) -> Totals:
    if state.get("version") != STATE_VERSION:
        raise ValueError(f"the checkpoint holds format {state.get('version')}, and this release reads {STATE_VERSION}")
    return dict(state["seen"])


def unknown_totals(units: Sequence[Unit]) -> Totals:
    return dict.fromkeys(["batches", *(unit.name for unit in units if unit.has_total), "flops"])


class History:
    """The same on every rank, since it holds only what they have exchanged."""

    def __init__(self, totals: Totals, units: Sequence[Unit], window: int) -> None:
        self.totals = totals
        self.units = units
        self.run: Interval | None = None
        self.unlogged: Interval | None = None
        self.ranks = [RankState()]
        self.curve: list[Metrics] = []
        self.benchmark: list[Metrics] = []
        self._flops_before_run = totals.get("flops", 0)
        self._window: deque[Interval] = deque(maxlen=window)
        self._rows_with_rates = 0
        self._rows_per_curve_point = 1

    def add(self, interval: Interval, ranks: list[RankState]) -> None:
        self.totals = self.totals_with(interval.all_steps, ranks)
        self.run = self.run + interval if self.run else interval
        self.unlogged = self.unlogged + interval if self.unlogged else interval
        self.ranks = ranks

    def totals_with(self, record: StepRecord, ranks: Sequence[RankState]) -> Totals:
        """The totals once the job's record is added to them."""
        totals = dict(self.totals)
        totals["batches"] = _add(totals.get("batches", 0), record.steps)
        for unit in self.units:
            if unit.has_total and unit.name in record.counts:
                totals[unit.name] = _add(totals.get(unit.name, 0), record.counts[unit.name], unit.is_whole)
        run_flops = sum(rank.total_flops for rank in ranks)
        if run_flops or "flops" in totals:
            totals["flops"] = _add(self._flops_before_run, run_flops)
        return totals

    def next_row(self, step: int) -> Metrics:
        """The figures of everything that was added since the last row."""
        if self.unlogged is None:
            return {}
        interval, self.unlogged = self.unlogged, None
        self._window.append(interval)
        row = self.figures(reduce(add, self._window))
        row |= metrics.batch_sizes(interval, self.units)
        row |= {f"seen/{name}": total for name, total in self.totals.items() if total is not None}
        if "time/step_sec" in row:
            self._extend_curve(step, row)
        return row

    def figures(self, interval: Interval, watts: float | None = None) -> Metrics:
        """The power is by default that of the last reading."""
        rates = metrics.rates(interval, self.units)
        if watts is None:
            watts = sum(rank.watts for rank in self.ranks)
        return rates | metrics.gpu_figures(self.ranks, watts, rates.get(rate_key("tokens"), math.nan))

    def pause_ratio(self) -> float:
        """Seconds of validation and checkpoints for each second of training, so far."""
        if self.run is None or not self.run.all_steps.training_seconds:
            return 0.0
        total = self.run.all_steps
        return (total.seconds_in(Phase.VALIDATION) + total.seconds_in(Phase.CHECKPOINT)) / total.training_seconds

    def _extend_curve(self, step: int, row: Metrics) -> None:
        if self._rows_with_rates % self._rows_per_curve_point == 0:
            keys = [*(rate_key(unit.name) for unit in self.units), "throughput/device/mfu"]
            self.curve.append({"step": step, **{key: row[key] for key in keys if key in row}})
            if len(self.curve) > _CURVE_POINTS:
                self.curve = self.curve[::2]
                self._rows_per_curve_point *= 2
        self._rows_with_rates += 1


def _add(total: int | float | None, amount: float, is_whole: bool = True) -> int | float | None:
    """Whole amounts are added as integers, which never round."""
    if total is None or math.isnan(amount):
        return None
    if is_whole or math.isclose(amount, round(amount), rel_tol=1e-12):
        return total + round(amount)
    return total + amount
