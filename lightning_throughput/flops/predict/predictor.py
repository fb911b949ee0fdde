"""Gives every micro-batch its FLOPs: by observing a few, and predicting the others from what their layers received."""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch

from lightning_throughput._torch import autograd, compiler, dispatch
from lightning_throughput.counting.fields import Batch
from lightning_throughput.counting.grid import Grid
from lightning_throughput.counting.witness import ObservedOperators
from lightning_throughput.flops.predict.batch_use import BatchUse, ReadingObserver
from lightning_throughput.flops.predict.cost_model import CostModel
from lightning_throughput.flops.predict.features import BatchShapes, StepShape, View
from lightning_throughput.flops.predict.formula import Sample
from lightning_throughput.flops.predict.new_work import NewWork
from lightning_throughput.flops.predict.plans import Plan, SettledPlans
from lightning_throughput.flops.predict.precisions import in_float32, most_usual_bits
from lightning_throughput.flops.predict.rows import Cost, RowCosts
from lightning_throughput.flops.predict.schedule import Schedule
from lightning_throughput.flops.predict.strides import Convolution
from lightning_throughput.flops.predict.total import Estimate, FlopTotal
from lightning_throughput.flops.predict.trainable import TrainableWeights
from lightning_throughput.flops.trace.observer import Observer
from lightning_throughput.messages import Messages
from lightning_throughput.patching import Patches
from lightning_throughput.probes.layers import Layer, find_layers
from lightning_throughput.probes.probes import Call, Probes
from lightning_throughput.probes.selection import Selection

_REMEDY = "pass flops= or flops_per_token="
_FORMULA_REMEDY = "Give a custom operator its formula with torch.utils.flop_counter.register_flop_formula"
_MAX_COST_MODELS = 16
_ERROR_WORTH_A_MESSAGE = 0.01
_PAUSE = 16  # micro-batches since the last observed one, after which a different cost is taken for a lasting change


class Observations(NamedTuple):
    """For the summary."""

    steps: int = 0
    spread: float = 0.0
    float32_share: float = 0.0  # of the FLOPs
    float32_speedup: float = 1.0  # the most that those could gain in 16 bits


class Documents(Protocol):
    """What counting can tell of a batch before it runs."""

    def names_documents(self, parts: Sequence[Batch]) -> bool: ...

    def has_documents(self, parts: Sequence[Batch], may_wait: bool) -> bool: ...


class Predictor:
    """For each micro-batch call `start`, `probes.stop` and `end`, and `price` once its grids have been read.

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
        self._settled = SettledPlans()
        self._is_attached = self.is_blind = False
        self._expects_documents = False
        self._float32 = 0.0, 1.0
        self.bits: int | None = None  # of the operands of most FLOPs
        self._grown_batch: BatchShapes | None = None
        # Of the current micro-batch:
        self._plan: Plan | None = None
        self._new_work: NewWork | None = None
        self._may_observe = False
        self._first_node = 0

    def close(self) -> None:
        self.abandon()
        self._attachment.undo()
        self._is_attached = False

    def begin_another_run(self, messages: Messages) -> None:
        self._messages, self.total = messages, FlopTotal()
        self._attach()

    def start(self, parts: Sequence[Batch], documents: Documents | None, may_observe: bool) -> bool:
        """Returns whether this micro-batch is observed."""
        if self._trainable.has_changed():
            self._settled.clear()
        self._may_observe = may_observe
        self._plan = self._settled.get(parts[0].signature) if len(parts) == 1 else None
        if self._plan is None or self.schedule.batches >= self.schedule.quiet_until:
            self._plan = self._new_plan(parts, documents, may_observe)
            if self.observer:
                dispatch.watch(self.observer, self._watching)
        self._first_node = self._nodes_created()
        self.probes.start()
        return self.observer is not None

    def stop_observing(self) -> None:
        self._watching.undo()

    def abandon(self) -> None:
        """Forget a micro-batch that began and never ended."""
        self._watching.undo()
        self._plan = self.observer = self._new_work = None

    def passed_by(self, layers: frozenset[int], backwards: int) -> bool:
        """Whether the step surely called none of these layers, nor a new one in their place."""
        called = {layer for layer, *_ in self.probes.calls}
        if not layers or called & layers or called & self._selection.never_observed:
            return False
        if backwards and compiler.is_in_use():  # compiled code runs layers without their probes
            return False
        return all(self.probes.layers[index].is_still_in(self._model) for index in layers)

    def observed_operators(self, parts: Sequence[Batch]) -> ObservedOperators:
        """After the step, if the micro-batch was observed."""
        assert self.observer
        self.batch_use.learn(parts, self.observer.read)
        return self.observer.evidence(self.batch_use.unread)

    def end_as_before(self, backwards: int) -> Estimate | None:
        """Ends a micro-batch of one part that did what a settled one has done. If it did not, call `end`."""
        if self._plan is None or self._new_work:
            return None
        activity = (self._nodes_created() - self._first_node) * (1 + backwards)
        estimate = self._plan.estimates.get((activity, *self.probes.calls))
        if estimate:
            self.schedule.batches += 1
        return estimate

    def end(
        self, parts: Sequence[Batch], grids: Sequence[Grid], backwards: int, compiled: bool, tapped: Collection[int]
    ) -> Estimate:
        """`grids` are needed only of an observed micro-batch. `tapped` are the layers that counting wants probed."""
        if len(parts) == 1 and not compiled and (estimate := self.end_as_before(backwards)):
            return estimate
        assert self._plan
        activity = None if compiled else (self._nodes_created() - self._first_node) * (1 + backwards)
        estimate = self._estimate(self._plan, parts, activity, list(grids), tapped)
        self._plan = self.observer = self._new_work = None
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

    def report_doubts(self) -> None:
        """At the end of a run."""
        if self.is_blind:
            return
        if math.isnan(self.total.value()):
            cause = f"{self.total.unexplained} batches did work that no observed one explains. To count it, {_REMEDY}"
            self._messages.say("The total of FLOPs is absent", cause)
            return
        error = max((model.standard_error for model in self._cost_models.values()), default=0.0)
        if error > _ERROR_WORTH_A_MESSAGE and self.schedule.batches > 2 * self.schedule.observed:
            self._messages.say(
                "FLOPs and MFU are estimates",
                f"a step's work varies in a way that no layer's input shows, so they may be {2 * error:.0%} off. "
                f"For exact ones, {_REMEDY}",
            )

    def observations(self, steps: int) -> Observations:
        spread = max((model.spread for model in self._cost_models.values()), default=0.0)
        return Observations(steps, spread, *self._float32)

    def _new_plan(self, parts: Sequence[Batch], documents: Documents | None, may_observe: bool) -> Plan:
        self._attach()
        model, shapes = self._cost_model(), self.batch_use.shapes(parts)
        # A step that fetches more as it goes is judged by the one before, since only its first batch is here yet.
        is_needed = model.needs(shapes if self._grown_batch is None else self._grown_batch)
        may_be_packed = documents is not None and model.wants_documents and documents.names_documents(parts)
        if may_observe and not self.is_blind:
            is_packed = may_be_packed and documents is not None and documents.has_documents(parts, may_wait=False)
            if self.schedule.is_due(is_needed or is_packed):
                self.schedule.begin_observation()
                is_packed = self._expects_documents or (documents is not None and documents.has_documents(parts, True))
                self.observer = ReadingObserver(self._model, is_packed)
        is_survey = self.observer is not None or self.schedule.is_survey
        if is_survey:
            self.probes.attach_to_all()
        is_reusable = len(parts) == 1 and not (is_survey or is_needed or may_be_packed or self._grown_batch)
        return Plan(model, len(parts), shapes, is_survey, is_reusable)

    def _estimate(
        self, plan: Plan, parts: Sequence[Batch], activity: int | None, grids: list[Grid], tapped: Collection[int]
    ) -> Estimate:
        observer, new_work, compiled = self.observer, self._new_work, activity is None
        calls = tuple(map(Call._make, self.probes.calls))
        if observer:
            self.batch_use.learn(parts, observer.read)
        has_grown = len(parts) > plan.parts
        if observer or new_work or has_grown:
            self._settled.clear()
        if plan.is_survey or new_work:
            self._survey(calls, plan.is_survey, tapped)
        step = StepShape(calls, self.batch_use.shapes(parts) if observer or has_grown else plan.shapes, activity)
        self._grown_batch = step.batch if has_grown else None
        estimate = Estimate(plan.model, self._view, step, was_observed=bool(observer or new_work))
        if observer:
            estimate.rows = self._learn(plan.model, observer, step, grids, compiled)
            estimate.cost = estimate.rows.cost if estimate.rows else None
            return estimate
        if new_work:
            self._learn(plan.model, new_work.observer, new_work.shape, [], compiled)
        if not self.is_blind:
            prediction = plan.model.predict(self._view, step)
            if prediction.cost is None:
                plan.model.note_unexplained(step.batch)
                self._settled.clear()
            if not prediction.is_settled:
                self.schedule.note_unusual_batch(has_flops=prediction.cost is not None)
                return estimate
            estimate.cost = prediction.cost
        if plan.is_reusable and not (new_work or has_grown or compiled):
            self._settled.remember(parts[0].signature, plan, (activity, *self.probes.calls), estimate)
        return estimate

    def _cost_model(self) -> CostModel:
        fingerprint = self._trainable.fingerprint
        model = self._cost_models.get(fingerprint)
        if model is None:
            if len(self._cost_models) >= _MAX_COST_MODELS:
                del self._cost_models[next(iter(self._cost_models))]
            model = self._cost_models[fingerprint] = CostModel(self._view, self.probes.layers)
        return model

    def _attach(self) -> None:
        if not self._is_attached:
            self._attachment.on_undo(lambda: self.probes.attach_to(()))
            self._attach_selected()
            self._is_attached = True

    def _attach_selected(self) -> None:
        self.probes.attach_to([*self._view.probes, *self._tapped])

    def _survey(self, calls: tuple[Call, ...], probed_all: bool, tapped: Collection[int]) -> None:
        if probed_all:
            self._selection.add_survey(calls, was_observed=self.observer is not None)
        if self.observer or self._new_work:
            self.probes.known_without_grad.update(call.layer for call in calls if not call.has_grad)
        if self._selection.names is not self._view.probes or self.batch_use.unread is not self._view.unread:
            self._view = View(self._selection.names, self.batch_use.unread)
            self._settled.clear()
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
                self._float32 = in_float32(works)
                self.bits = most_usual_bits(works)
            if schedule.last_observed == schedule.batches - 1 and model.varies_inside_the_step():
                schedule.want_next()
        schedule.end_observation(is_new, compiled)
        return rows

    def _around_new_work(self, layer: Layer) -> AbstractContextManager[Any] | None:
        plan = self._plan
        if plan is None or self.observer or self.is_blind or not self._may_observe or plan.model.rows is None:
            return None
        if self._new_work is None:
            is_whole_call = layer.is_outermost or (not layer.weights and layer.index in self._view.probes)
            if not is_whole_call or not self.schedule.can_afford_one():
                return None
            self.schedule.begin_observation()
            self._new_work = NewWork(self._model, self.probes, self._watching, self._messages)
            self.probes.attach_to_all()
        return self._new_work.observing()
