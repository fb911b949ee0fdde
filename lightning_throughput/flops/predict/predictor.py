"""Gives every micro-batch its FLOPs: by observing a few, and predicting the others from what their layers received."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from lightning_throughput._torch import autograd, dispatch
from lightning_throughput.counting.fields import Batch
from lightning_throughput.counting.grid import Grid
from lightning_throughput.counting.witness import ObservedAttention
from lightning_throughput.flops.predict.batch_use import BatchUse, ReadingObserver
from lightning_throughput.flops.predict.cost_model import CostModel
from lightning_throughput.flops.predict.features import BatchShapes, StepShape, View
from lightning_throughput.flops.predict.formula import Sample
from lightning_throughput.flops.predict.rows import Cost, RowCosts
from lightning_throughput.flops.predict.schedule import Schedule
from lightning_throughput.flops.predict.strides import Convolution
from lightning_throughput.flops.predict.total import Estimate, FlopTotal
from lightning_throughput.flops.predict.trainable import TrainableWeights
from lightning_throughput.flops.trace.observer import Observer
from lightning_throughput.flops.trace.work import Work
from lightning_throughput.hardware.precision import speedup_in_16_bits
from lightning_throughput.messages import Messages
from lightning_throughput.patching import Patches
from lightning_throughput.probes.layers import Layer, find_layers
from lightning_throughput.probes.probes import Call, Probes
from lightning_throughput.probes.selection import Selection

_REMEDY = "pass flops= or flops_per_token="
_FORMULA_REMEDY = "Give a custom operator its formula with torch.utils.flop_counter.register_flop_formula"
_MAX_COST_MODELS = 16
_PAUSE = 16  # micro-batches since the last observed one, after which a different cost is taken for a lasting change


class Observations(NamedTuple):
    """For the summary."""

    steps: int = 0
    spread: float = 0.0
    float32_share: float = 0.0  # of the FLOPs
    float32_speedup: float = 1.0  # the most that those could gain in 16 bits


@dataclass(slots=True)
class _Running:
    """The micro-batch that is running."""

    model: CostModel
    parts: Sequence[Batch]
    parts_at_start: int
    shapes: BatchShapes
    may_observe: bool
    first_node: int
    is_survey: bool = False
    backwards: int = 0
    new_work: Observer | None = None
    new_calls: tuple[Call, ...] = ()


class Predictor:
    """Call `start`, `stop` and `end` for each micro-batch, and `price` once its grids have been read.

    `speedup(bits)` is how much faster the device's peak is for operands of that width than for 16 bits.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        speedup: Callable[[int], float],
        host_seconds: Callable[[], float],
        messages: Messages,
    ) -> None:
        dispatch.check_names()
        self._model, self._speedup, self._messages = model, speedup, messages
        layers = find_layers(model)
        self.probes = Probes(layers, self._around_new_work)
        self.schedule = Schedule(host_seconds)
        self.batch_use = BatchUse()
        self.total = FlopTotal()
        self.observer: ReadingObserver | None = None  # from `start` to `end`, if the micro-batch is observed
        self._selection = Selection(layers)
        self._view = View(self._selection.names, self.batch_use.unread)
        self._tapped: Collection[int] = ()
        self._trainable = TrainableWeights(model.parameters())
        self._cost_models: dict[int, CostModel] = {}
        self._nodes_created = autograd.node_counter()
        self._watching, self._attachment = Patches(), Patches()
        self._running: _Running | None = None
        self._is_attached = self.is_blind = False
        self._expects_documents = False
        self._float32 = 0.0, 1.0
        self.bits: int | None = None  # of the operands of most FLOPs
        self._grown_batch: BatchShapes | None = None

    def close(self) -> None:
        self._watching.undo()
        self._attachment.undo()
        self._is_attached, self._running, self.observer = False, None, None

    def begin_another_run(self, messages: Messages) -> None:
        self._messages, self.total = messages, FlopTotal()

    def start(self, parts: Sequence[Batch], has_documents: Callable[..., bool], may_observe: bool) -> bool:
        """Returns whether this micro-batch is observed."""
        if not self._is_attached:
            self._attachment.on_undo(lambda: self.probes.attach_to(()))
            self._attach_selected()
            self._is_attached = True
        model = self._cost_model()
        shapes = self.batch_use.shapes(parts)
        running = self._running = _Running(model, parts, len(parts), shapes, may_observe, self._nodes_created())
        self.observer = None
        if may_observe and not self.is_blind:
            # A step that fetches more as it goes is judged by the one before, since only its first batch is here yet.
            is_needed = model.needs(shapes if self._grown_batch is None else self._grown_batch)
            is_needed = is_needed or (model.wants_documents and has_documents(parts, may_wait=False))
            if self.schedule.is_due(is_needed):
                self.schedule.begin_observation()
                self.observer = ReadingObserver(self._model, self._expects_documents or has_documents(parts, True))
        running.is_survey = self.observer is not None or self.schedule.is_survey
        if running.is_survey:
            self.probes.attach_to_all()
        self.probes.start()
        if self.observer:
            dispatch.watch(self.observer, self._watching)
        return self.observer is not None

    def count_backward(self) -> None:
        if self._running:
            self._running.backwards += 1

    def stop(self) -> None:
        if self.observer:
            self._watching.undo()
        self.probes.stop()

    def observed_attention(self) -> ObservedAttention:
        """After `stop`, if the micro-batch was observed."""
        assert self.observer
        calls = [work.attention for work in self.observer.works if work.attention]
        written_out = [work.extents for work in self.observer.works if len(work.extents) == 4 and not work.convolution]
        return ObservedAttention(
            sequences=frozenset((call.rows, call.queries) for call in calls),
            lengths=frozenset(rows for batch, rows, _, columns in written_out if batch > 1 and rows == columns),
            keeps_to_documents=any(call.pattern.starts is not None for call in calls),
        )

    def end(self, grids: list[Grid], compiled: bool, tapped: Collection[int]) -> Estimate:
        """`grids` are needed only of an observed micro-batch. `tapped` are the layers that counting wants probed."""
        running, observer, self._running, self.observer = self._running, self.observer, None, None
        assert running
        calls = tuple(self.probes.calls)
        activity = None if compiled else (self._nodes_created() - running.first_node) * (1 + running.backwards)
        if observer:
            self.batch_use.learn(running.parts, observer.read)
        has_grown = len(running.parts) > running.parts_at_start
        if observer or has_grown:
            running.shapes = self.batch_use.shapes(running.parts)
        if running.is_survey or running.new_work:
            self._survey(calls, running, was_observed=observer is not None, tapped=tapped)
        step = StepShape(calls, running.shapes, activity)
        self._grown_batch = step.batch if has_grown else None
        estimate = Estimate(running.model, self._view, step, was_observed=bool(observer or running.new_work))
        if observer:
            estimate.rows = self._learn(running.model, observer, step, grids, compiled)
            estimate.cost = estimate.rows.cost if estimate.rows else None
        else:
            if running.new_work:
                self._learn(running.model, running.new_work, StepShape(running.new_calls, is_whole=False), [], compiled)
            if not self.is_blind:
                prediction = running.model.predict(self._view, step)
                if prediction.is_settled:
                    estimate.cost = prediction.cost
                else:
                    self.schedule.note_unusual_batch()
        self.schedule.end_batch()
        return estimate

    def price(self, estimate: Estimate, grids: list[Grid]) -> Cost | None:
        """None if nothing explains the micro-batch yet. It then joins the total once something does."""
        if self.is_blind:
            return None
        cost = self.total.add(estimate, grids)
        if cost is None and estimate.has_new_documents(grids):
            self._expects_documents = True
            self.schedule.want_soon()
        return cost

    def total_flops(self) -> float:
        return math.nan if self.is_blind else self.total.value()

    def report_unexplained_steps(self) -> None:
        if not self.is_blind and math.isnan(self.total.value()):
            cause = f"{self.total.unexplained} batches did work that no observed one explains. To count it, {_REMEDY}"
            self._messages.say("The total of FLOPs is absent", cause)

    def observations(self, steps: int) -> Observations:
        spread = max((model.spread for model in self._cost_models.values()), default=0.0)
        return Observations(steps, spread, *self._float32)

    def _cost_model(self) -> CostModel:
        fingerprint = self._trainable.fingerprint()
        model = self._cost_models.get(fingerprint)
        if model is None:
            if len(self._cost_models) >= _MAX_COST_MODELS:
                del self._cost_models[next(iter(self._cost_models))]
            model = self._cost_models[fingerprint] = CostModel(self._view)
        return model

    def _attach_selected(self) -> None:
        self.probes.attach_to([*self._view.probes, *self._tapped])

    def _survey(self, calls: tuple[Call, ...], running: _Running, was_observed: bool, tapped: Collection[int]) -> None:
        if running.is_survey:
            self._selection.add_survey(calls, was_observed)
        if was_observed or running.new_work:
            self.probes.known_without_grad.update(call.layer for call in calls if not call.has_grad)
        if self._selection.names is not self._view.probes or self.batch_use.unread is not self._view.unread:
            self._view = View(self._selection.names, self.batch_use.unread)
            for model in self._cost_models.values():
                model.set_view(self._view)
        self._tapped = tapped
        self._attach_selected()

    def _learn(
        self, model: CostModel, observer: Observer, step: StepShape, grids: list[Grid], compiled: bool
    ) -> RowCosts | None:
        schedule, rows, is_new = self.schedule, None, False
        if hidden := observer.hidden():
            self.is_blind = True
            remedy = "Upgrade torch" if "before torch" in hidden[0] else _FORMULA_REMEDY
            self._messages.say("FLOPs and MFU are absent", f"the work of {hidden[0]} is hidden. {remedy}, or {_REMEDY}")
        else:
            for topic, cause in observer.remarks.items():
                self._messages.say(topic, cause)
            works = observer.works
            rows = RowCosts(works, observer.recomputed, grids, self._speedup)
            convolutions = [Convolution(work.flops, work.extents) for work in works if work.convolution]
            sample = Sample(step, rows, convolutions, is_first=schedule.batches == 0)
            is_new = model.learn(sample, after_a_pause=schedule.batches - schedule.last_observed > _PAUSE)
            model.has_seen_documents |= observer.attention.packed and any(grid.is_packed for grid in grids)
            self.total.retry()
            if step.is_whole:
                self._float32 = _in_float32(works)
                self.bits = _most_usual_bits(works)
            if schedule.last_observed == schedule.batches - 1 and model.varies_inside_the_step():
                schedule.want_next()
        schedule.end_observation(is_new, compiled)
        return rows

    def _around_new_work(self, layer: Layer) -> AbstractContextManager[Any] | None:
        """Sampling, or a teacher, may run in one step of many. So its first calls are observed as they come."""
        running = self._running
        if running is None or self.observer or self.is_blind or not running.may_observe or running.model.rows is None:
            return None
        if running.new_work is None:
            is_whole_call = layer.is_outermost or (not layer.weights and layer.index in self._view.probes)
            if not is_whole_call or not self.schedule.can_afford_one():
                return None
            self.schedule.begin_observation()
            running.new_work = Observer(self._model)
            self.probes.attach_to_all()
        return self._observing_new_work(running, running.new_work)

    @contextmanager
    def _observing_new_work(self, running: _Running, observer: Observer) -> Iterator[None]:
        first_call = len(self.probes.calls)
        try:
            self._messages.attempt("Observing FLOPs", dispatch.watch, observer, self._watching)
            yield
        finally:
            self._watching.undo()
            running.new_calls += tuple(self.probes.calls[first_call:])


def _in_float32(works: list[Work]) -> tuple[float, float]:
    """The share of the FLOPs that 16 bits would speed up, and by how much."""
    slow = [(work.flops, speedup) for work in works if (speedup := speedup_in_16_bits(work)) > 1 and work.flops]
    if not slow:
        return 0.0, 1.0
    flops = sum(flops for flops, _ in slow)
    return flops / sum(work.flops for work in works), sum(flops * speedup for flops, speedup in slow) / flops


def _most_usual_bits(works: list[Work]) -> int | None:
    widths = {work.bits for work in works}
    return max(widths, key=lambda bits: sum(work.flops for work in works if work.bits == bits), default=None)
