"""What all ranks have reported so far: lifetime totals, the rolling window, and sums for the summary."""

from collections import deque
from functools import reduce
from operator import add
from typing import Any

from lightning_throughput import metrics
from lightning_throughput.metrics import Interval, Totals
from lightning_throughput.record import COUNTS, TRAINING, RankState

STATE_VERSION = 1
_CURVE_POINTS = 512


def totals_to_state(totals: Totals) -> dict[str, Any]:
    return {"version": STATE_VERSION, "seen": dict(totals)}


def totals_from_state(state: dict[str, Any]) -> Totals:
    if state.get("version") != STATE_VERSION:
        raise ValueError(f"the checkpoint holds format {state.get('version')}, and this release reads {STATE_VERSION}")
    return dict(state["seen"])


UNKNOWN_TOTALS: Totals = dict.fromkeys(("batches", *COUNTS, "flops"))


class History:
    def __init__(self, totals: Totals, window: int) -> None:
        self.totals = totals
        self.run: Interval | None = None
        self.ranks = [RankState()]
        self.curve: list[dict[str, float]] = []
        self.benchmark: list[dict[str, float]] = []
        self.unlogged: Interval | None = None
        self._window: deque[Interval] = deque(maxlen=window)
        self._rows_logged, self._curve_stride = 0, 1

    def add(self, interval: Interval, ranks: list[RankState]) -> None:
        self.totals = metrics.add_totals(self.totals, interval.everything)
        self.run = self.run + interval if self.run else interval
        self.unlogged = self.unlogged + interval if self.unlogged else interval
        self.ranks = ranks

    def next_row(self, step: int) -> dict[str, float]:
        """The figures of everything added since the last row."""
        assert self.unlogged
        interval, self.unlogged = self.unlogged, None
        self._window.append(interval)
        row = self.figures(reduce(add, self._window))
        row |= metrics.batch_sizes(interval)
        row |= {f"seen/{name}": total for name, total in self.totals.items() if total is not None}
        if "time/step_sec" in row:
            self._extend_curve(step, row)
        return row

    def figures(self, interval: Interval) -> dict[str, float]:
        rates = metrics.rates(interval)
        return rates | metrics.gpu_figures(self.ranks, rates.get("throughput/tokens_per_sec"))

    def pause_ratio(self) -> float:
        """Seconds of validation and checkpoints for each second of training, so far."""
        assert self.run
        training = sum(self.run.everything[TRAINING])
        return (self.run.total("validation") + self.run.total("checkpoint")) / training if training else 0.0

    def _extend_curve(self, step: int, row: dict[str, float]) -> None:
        if self._rows_logged % self._curve_stride == 0:
            keys = ("throughput/samples_per_sec", "throughput/tokens_per_sec", "throughput/device/mfu")
            self.curve.append({"step": step, **{key: row[key] for key in keys if key in row}})
            if len(self.curve) > _CURVE_POINTS:
                self.curve, self._curve_stride = self.curve[::2], 2 * self._curve_stride
        self._rows_logged += 1
