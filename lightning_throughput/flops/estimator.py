"""Chooses which steps to observe, and gives every step its FLOPs."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from lightning_throughput._torch import autograd, dispatch
from lightning_throughput.batches.counts import Batch, Lengths
from lightning_throughput.batches.layout import Layout
from lightning_throughput.batches.reading import on_host
from lightning_throughput.flops.cost_model import CostModel, Sample
from lightning_throughput.flops.rows import Cost, RowCosts
from lightning_throughput.flops.trace.observer import Observer
from lightning_throughput.notes import Notes
from lightning_throughput.patching import Patches

_FIRST_LOOKS = 2  # they fall in the warm-up, and so cost no measured step
_SECOND_LOOK, _LONGEST_GAP = 53, 4099  # primes, so as not to keep time with a model's own cycles
_MAX_FAMILIES = 64
_REQUIRES_GRAD = attrgetter("requires_grad")
_REMEDY = "pass flops= or flops_per_token="


@dataclass(slots=True)
class Ticket:
    """What is kept of a batch until a log step prices it."""

    model: CostModel
    activity: int = 0
    rows: RowCosts | None = None
    observed: bool = False
    observer: Observer | None = None  # until the step has ended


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
        if list(map(_REQUIRES_GRAD, self._groups[turn])) != self._flags[turn]:
            self._read_all()
        return self._fingerprint

    def _read_all(self) -> None:
        self._flags = [[weight.requires_grad for weight in group] for group in self._groups]
        self._fingerprint = hash(tuple(map(tuple, self._flags)))


class Estimator:
    def __init__(self, module: torch.nn.Module, notes: Notes) -> None:
        dispatch.check_names()
        self._module, self._notes = module, notes
        self._trainable = _TrainableWeights(module.parameters())
        self._models: dict[Hashable, CostModel] = {}
        self._watch = Patches()
        self._nodes_created = autograd.node_counter()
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
        self._nodes_before = self._nodes_created()
        if not self._is_due(model, batch, step):
            return Ticket(model)
        observer = Observer(self._module, packed=_is_packed(batch))
        model.saw_documents |= observer.attention.packed
        dispatch.watch(observer, self._watch)
        return Ticket(model, observed=True, observer=observer)

    def stop(self) -> None:
        self._watch.undo()

    def end(self, ticket: Ticket, batch: Batch, step: int, backwards: int, compiled: bool) -> Sequence[Any]:
        """Returns what `price` will need of the batch, still on its device."""
        model = ticket.model
        ticket.activity = (self._nodes_created() - self._nodes_before) * (1 + backwards)
        if observer := ticket.observer:
            ticket.observer = None
            self._learn(ticket, batch, observer, step, None if compiled else ticket.activity)
        elif not model.usual[0] <= ticket.activity <= model.usual[1] and self._hunts_left and not compiled:
            # The step did something that no observed one did. Look at the next, or at the next of its cycle.
            self._hunt_at = 2 * self._batches - self._last_unusual if self._last_unusual >= 0 else self._batches + 1
            self._last_unusual = self._batches
        self._batches += 1
        if ticket.rows is None and model.samples and model.rows.needs_documents:
            ticket.rows = model.rows
        return ticket.rows.document_starts(batch.grids) if ticket.rows else ()

    def price(self, ticket: Ticket, layout: Layout, starts: Any, lengths: Lengths | None) -> tuple[Cost, float] | None:
        """The cost and its padding, once `starts` is on the host."""
        model, rows = ticket.model, ticket.rows
        cost = rows.cost if ticket.observed and rows else model.predict(layout.dims, ticket.activity)
        if cost is None or model.blind:
            if not model.blind:
                self._notes.say("FLOPs are absent", f"batches take too many forms to observe them all: {_REMEDY}")
            return None
        rows = rows or model.rows
        if rows.is_confined and cost.model:
            spared, spared_again = rows.savings(layout.texts, starts)
            cost = cost._replace(model=cost.model - spared, recompute=max(cost.recompute - spared_again, 0))
        return cost, min(rows.padding(layout.texts, lengths), cost.model) if lengths else 0.0

    def saw_more_samples_than_rows(self, ticket: Ticket, layout: Layout) -> None:
        """On a device, only a log step can tell that rows have begun to hold several documents."""
        if len(layout.texts) == 1 and not ticket.model.saw_documents and self._hunts_left:
            self._hunt_at = self._batches

    def _is_due(self, model: CostModel, batch: Batch, step: int) -> bool:
        if self._batches < _FIRST_LOOKS or self._batches == self._hunt_at:
            return True
        if step >= self._next_look:
            self._next_look = step + min(7 * step + 2, _LONGEST_GAP)
            self._hunts_left = max(self._hunts_left, 1)
            if self._last_observed < step - min(step * 3 // 4, _LONGEST_GAP // 2):
                return True
        may_be_packed = batch.layout.names_documents and not model.saw_documents and not model.blind
        if model.needs(batch.layout.dims) or (may_be_packed and _is_packed_on_host(batch)):
            return self.observed_steps < 200 + step / 150
        return model.mean_is_unknown and not model.blind and self.observed_steps < 32 + step / 200

    def _learn(self, ticket: Ticket, batch: Batch, observer: Observer, step: int, activity: int | None) -> None:
        after_a_pause = step - self._last_observed > 16
        self.observed_steps += step != self._last_observed
        self._last_observed = step
        if hidden := observer.hidden():
            ticket.model.blind = True
            ticket.model.needs.cache_clear()
            self._notes.say(
                "FLOPs and MFU are absent",
                f"the work of {hidden[0]} is hidden. Give a custom operator its formula with "
                f"torch.utils.flop_counter.register_flop_formula, or {_REMEDY}",
            )
            return
        for topic, cause in observer.remarks.items():
            self._notes.say(topic, cause)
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
    named = (grid for grid in batch.grids if grid.text.names_documents)
    return any(grid.is_on_host() and np.count_nonzero(grid.document_starts()) > grid.text.rows for grid in named)
