"""Prices micro-batches and keeps their total. Those that nothing explains yet wait here until something does."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from lightning_throughput.counting.grid import Grid
from lightning_throughput.flops.predict.cost_model import CostModel
from lightning_throughput.flops.predict.features import StepShape, View
from lightning_throughput.flops.predict.guesses import Guess
from lightning_throughput.flops.predict.rows import Cost, RowCosts
from lightning_throughput.flops.predict.twins import has_new_activity

_MAX_WAITING = 512
# The total may hold guesses for unexplained micro-batches, while they cannot put it further off than this.
_LARGEST_ERROR = 0.01


@dataclass(slots=True, eq=False)
class Estimate:
    """What is known of a micro-batch's cost when it ends."""

    model: CostModel
    view: View
    step: StepShape
    was_observed: bool
    cost: Cost | None = None  # before what windows and documents spare. None if it is to be predicted later
    rows: RowCosts | None = None  # its own, if it was observed

    def has_new_documents(self, grids: list[Grid]) -> bool:
        """Rows with several documents, before any observed step has shown whether attention keeps to them."""
        for grid in grids:
            if grid.starts is not None and self.rows is None and self.model.wants_documents and grid.is_packed:
                return True
        return False

    def price(self, grids: list[Grid]) -> Cost | None:
        cost = self.cost or self.model.predict(self.view, self.step).cost
        rows = self.rows or self.model.rows
        if cost is None or rows is None or self.has_new_documents(grids):
            return None
        return rows.with_savings(cost, grids)

    def padding_flops(self, grids: list[Grid]) -> float | None:
        rows = self.rows or self.model.rows
        return rows.padding(grids) if rows else None


class _Waiting(NamedTuple):
    estimate: Estimate
    grids: list[Grid]
    guess: Guess


class FlopTotal:
    def __init__(self) -> None:
        self._flops = 0.0  # with the guesses for those that wait no longer
        self._error = 0.0
        self._given_up = 0
        self.perhaps_missed = 0.0  # at most, where a cost changed at an unknown step
        self._waiting: list[_Waiting] = []

    @property
    def unexplained(self) -> int:
        return len(self._waiting) + self._given_up

    def add(self, estimate: Estimate, grids: list[Grid]) -> Cost | None:
        cost = estimate.price(grids)
        if cost is not None and (estimate.cost or not has_new_activity(estimate.step, estimate.model.samples)):
            self._flops += cost.model
            return cost
        # One that is priced as a similar step waits too, in case its own kind turns out to cost more or less.
        guess = Guess(cost.model, 0.0) if cost else estimate.model.guess(estimate.step)
        if estimate.model.rows and estimate.has_new_documents(grids):  # they could spare most of its attention
            guess = guess._replace(error=guess.error + guess.flops * estimate.model.rows.attention_share)
        # A later step's ids may be copied over these.
        grids = [grid if grid.ids is None else grid._replace(ids=grid.ids.copy()) for grid in grids]
        self._waiting.append(_Waiting(estimate, grids, guess))
        if len(self._waiting) > _MAX_WAITING:
            guess = self._waiting.pop(0).guess
            self._flops += guess.flops
            self._error += guess.error
            self._given_up += 1
        return cost

    def correct(self, missed_flops: float) -> None:
        self._flops += missed_flops

    def retry(self) -> None:
        waiting, self._waiting = self._waiting, []
        for one in waiting:
            self.add(one.estimate, one.grids)

    def value(self) -> float:
        """NaN while too much is unexplained."""
        flops = self._flops + sum([one.guess.flops for one in self._waiting])
        error = self._error + sum([one.guess.error for one in self._waiting])
        return flops if error <= _LARGEST_ERROR * flops else math.nan
