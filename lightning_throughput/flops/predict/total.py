"""Prices micro-batches and keeps their total. Those that nothing explains yet wait here until something does."""

import math
from dataclasses import dataclass

from lightning_throughput.counting.grid import Grid
from lightning_throughput.flops.predict.cost_model import CostModel
from lightning_throughput.flops.predict.features import StepShape, View
from lightning_throughput.flops.predict.rows import Cost, RowCosts

_MAX_WAITING = 512
# The total may hold guesses for micro-batches that were never explained, while they are too few to matter.
_LARGEST_GUESSED_SHARE = 0.005


@dataclass(slots=True)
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
        return self.rows is None and self.model.wants_documents and any(grid.is_packed for grid in grids)

    def price(self, grids: list[Grid]) -> Cost | None:
        cost = self.cost or self.model.predict(self.view, self.step).cost
        rows = self.rows or self.model.rows
        if cost is None or rows is None or self.has_new_documents(grids):
            return None
        return rows.with_savings(cost, grids)

    def padding_flops(self, grids: list[Grid]) -> float | None:
        rows = self.rows or self.model.rows
        return rows.padding(grids) if rows else None


class FlopTotal:
    def __init__(self) -> None:
        self._known = 0.0
        self._guessed = 0.0  # for those that wait no longer
        self._given_up = 0
        self._waiting: list[tuple[Estimate, list[Grid], float]] = []  # each with a guess

    @property
    def unexplained(self) -> int:
        return len(self._waiting) + self._given_up

    def add(self, estimate: Estimate, grids: list[Grid]) -> Cost | None:
        cost = estimate.price(grids)
        if cost is not None:
            self._known += cost.model
            return cost
        self._waiting.append((estimate, grids, estimate.model.guess(estimate.step)))
        if len(self._waiting) > _MAX_WAITING:
            self._guessed += self._waiting.pop(0)[2]
            self._given_up += 1
        return None

    def retry(self) -> None:
        waiting, self._waiting = self._waiting, []
        for estimate, grids, _ in waiting:
            self.add(estimate, grids)

    def value(self) -> float:
        """NaN while too much is unexplained."""
        guessed = self._guessed + sum(guess for _, _, guess in self._waiting)
        return self._known + guessed if guessed <= _LARGEST_GUESSED_SHARE * self._known else math.nan
