"""Chooses which steps to observe, and gives every step its FLOPs."""

from collections.abc import Hashable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lightning_throughput.batches.counts import Batch
from lightning_throughput.batches.layout import Layout
from lightning_throughput.batches.reading import on_host
from lightning_throughput import torch_internals as internals
from lightning_throughput.flops.cost_model import CostModel, Sample
from lightning_throughput.flops.observer import Observer
from lightning_throughput.flops.rows import Cost, RowCosts
from lightning_throughput.notes import Notes

_FIRST_LOOKS = 2  # they fall in the warm-up, and so cost no measured step
_SECOND_LOOK, _LONGEST_GAP = 53, 4099  # primes, so as not to keep time with a model's own cycles
_MAX_FAMILIES = 64
_REMEDY = "pass flops= or flops_per_token="


@dataclass(slots=True)
class Ticket:
    """What is kept of a batch until a log step prices it."""

    model: CostModel
    activity: int
    rows: RowCosts | None = None
    observed: bool = False


class _TrainableWeights:
    """Notices freezing and unfreezing. It checks a few weights a step, spread over all layers."""

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        weights = list(parameters)
        stride = len(weights) // 16 + 1
        self._groups = [weights[start::stride] for start in range(stride)]
        self._turn = 0
        self._read_all()

    def fingerprint(self) -> int:
        self._turn = turn = (self._turn + 1) % len(self._groups)
        if [weight.requires_grad for weight in self._groups[turn]] != self._flags[turn]:
            self._read_all()
        return self._fingerprint

    def _read_all(self) -> None:
        self._flags = [[weight.requires_grad for weight in group] for group in self._groups]
        self._fingerprint = hash(tuple(map(tuple, self._flags)))


class Estimator:
    def __init__(self, module: torch.nn.Module, notes: Notes) -> None:
        internals.check_names()
        self._module, self._notes = module, notes
        self._trainable = _TrainableWeights(module.parameters())
        self._models: dict[Hashable, CostModel] = {}
        self._watch = ExitStack()
        self.observer: Observer | None = None
        self.observed_steps = 0
        self.float32_share = 0.0
        self._batches = self._nodes_before = 0
        self._last_observed = -1
        self._next_look = _SECOND_LOOK
        self._hunt_at, self._last_unusual, self._hunts_left = -1, -1, 3

    @property
    def spread(self) -> float:
        return max((model.spread for model in self._models.values()), default=0.0)

    def begin(self, batch: Batch, step: int) -> Ticket:
        """Starts watching, if this batch is one to observe. `stop` must follow."""
        key = batch.layout.family, self._trainable.fingerprint()
        model = self._models.get(key)
        if model is None:
            if len(self._models) >= _MAX_FAMILIES:
                del self._models[next(iter(self._models))]
            model = self._models[key] = CostModel()
        ticket = Ticket(model, 0, observed=self._is_due(model, batch, step))
        self._nodes_before = internals.autograd_nodes_created()
        if ticket.observed:
            observer = Observer(packed=_is_packed(batch))
            model.saw_documents |= observer.attention.packed
            self._watch.enter_context(internals.watching(observer))
            self.observer = observer
        return ticket

    def stop(self) -> Observer | None:
        observer, self.observer = self.observer, None
        if observer:
            self._watch.close()
        return observer

    def end(
        self, ticket: Ticket, batch: Batch, observer: Observer | None, step: int, backwards: int, compiled: bool
    ) -> list[Any]:
        """Returns what `price` will need of the batch, still on its device."""
        model = ticket.model
        ticket.activity = (internals.autograd_nodes_created() - self._nodes_before) * (1 + backwards)
        if observer:
            self._learn(ticket, batch, observer, step, None if compiled else ticket.activity)
        elif model.samples and not compiled and self._hunts_left and model.is_unusual(ticket.activity):
            # The step did something that no observed one did. Look at the next, or at the next of its cycle.
            self._hunt_at = 2 * self._batches - self._last_unusual if self._last_unusual >= 0 else self._batches + 1
            self._last_unusual = self._batches
        self._batches += 1
        if ticket.rows is None and model.samples and model.rows.needs_documents:
            ticket.rows = model.rows
        return ticket.rows.document_starts(batch.grids) if ticket.rows else []

    def price(
        self, ticket: Ticket, layout: Layout, starts: Any, lengths: list[list[int] | None] | None
    ) -> tuple[Cost, float] | None:
        """The cost and its padding, once `starts` is on the host. `lengths` may be None if nothing is padded."""
        model, rows = ticket.model, ticket.rows
        cost = rows.cost if ticket.observed and rows else model.predict(layout.dims, ticket.activity)
        if cost is None or model.blind:
            if not model.blind:
                self._notes.say("FLOPs are absent", f"batches take too many forms to observe them all: {_REMEDY}")
            return None
        rows = rows or model.rows
        spared, spared_again = rows.savings(layout.texts, starts) if cost.model else (0, 0)
        if spared:
            cost = cost._replace(model=cost.model - spared, recompute=max(cost.recompute - spared_again, 0))
        return cost, min(rows.padding(layout.texts, lengths), cost.model) if lengths else 0.0

    def saw_packed_rows(self, ticket: Ticket) -> None:
        """On a device, only a log step can tell that rows have begun to hold several documents."""
        if not ticket.model.saw_documents and self._hunts_left:
            self._hunt_at = self._batches

    def _is_due(self, model: CostModel, batch: Batch, step: int) -> bool:
        if self._batches < _FIRST_LOOKS or self._batches == self._hunt_at:
            return True
        if step >= self._next_look:
            self._next_look = step + min(7 * step + 2, _LONGEST_GAP)
            self._hunts_left = max(self._hunts_left, 1)
            if self._last_observed < step - min(step * 3 // 4, _LONGEST_GAP // 2):
                return True
        if model.needs(batch.layout.dims) or (not model.saw_documents and not model.blind and _is_packed_on_host(batch)):
            return self.observed_steps < 200 + step / 150
        return self.observed_steps < 32 + step / 200 and model.mean_is_unknown()

    def _learn(self, ticket: Ticket, batch: Batch, observer: Observer, step: int, activity: int | None) -> None:
        after_a_pause = step - self._last_observed > 16
        self.observed_steps += step != self._last_observed
        self._last_observed = step
        if hidden := observer.hidden({id(weight): name for name, weight in self._module.named_parameters()}):
            ticket.model.blind = True
            ticket.model.needs.cache_clear()
            self._notes.say(
                "FLOPs and MFU are absent",
                f"the work of {hidden[0]} is hidden. Give a custom operator its formula with "
                f"torch.utils.flop_counter.register_flop_formula, or {_REMEDY}",
            )
            return
        works = observer.works
        ticket.rows = RowCosts(works, observer.recomputed, batch.grids)
        convolutions = [(work.flops, work.extents) for work in works if work.convolution]
        sample = Sample(batch.layout.dims, activity, ticket.rows, convolutions, first=self._batches == 0)
        surprise = ticket.model.learn(sample, after_a_pause)
        if self._batches == self._hunt_at and not surprise:
            self._hunts_left = max(self._hunts_left - 1, 0)
        self.float32_share = sum(work.flops for work in works if work.bits == 32) / max(ticket.rows.cost.model, 1)


def _is_packed(batch: Batch) -> bool:
    starts = (on_host(grid.document_starts()) for grid in batch.grids)
    return any(rows is not None and rows.size and rows.sum(1).max() > 1 for rows in starts)


def _is_packed_on_host(batch: Batch) -> bool:
    named = (grid for grid in batch.grids if grid.text.documents_kind or grid.text.mask_kind == "square")
    return any(grid.is_on_host() and np.count_nonzero(grid.document_starts()) > grid.text.rows for grid in named)
