"""Gives every micro-batch its FLOPs: by observing a few, and predicting the others from what their layers received."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from threading import get_ident
from typing import Any, Protocol

import torch

from lightning_throughput._torch import dispatch
from lightning_throughput.counting.fields import Batch
from lightning_throughput.counting.grid import Grid
from lightning_throughput.flops.predict.batch_use import BatchUse
from lightning_throughput.flops.predict.costs import Costs
from lightning_throughput.flops.predict.features import BatchShapes, StepShape
from lightning_throughput.flops.predict.new_work import NewWork
from lightning_throughput.flops.predict.plans import Outcome, Plan, SettledPlans
from lightning_throughput.flops.predict.probing import Probing
from lightning_throughput.flops.predict.reading_observer import ReadingObserver
from lightning_throughput.flops.predict.schedule import Schedule
from lightning_throughput.flops.predict.total import Estimate
from lightning_throughput.flops.predict.trainable import TrainableWeights
from lightning_throughput.messages import Messages
from lightning_throughput.patching import Patches
from lightning_throughput.probes.layers import Layer, find_layers
from lightning_throughput.probes.probes import Call, Probes


class Documents(Protocol):
    """What counting can tell of a batch before it runs."""

    def names_documents(self, parts: Sequence[Batch]) -> bool: ...

    def has_documents(self, parts: Sequence[Batch], may_wait: bool) -> bool: ...


class Predictor:
    """For each micro-batch call `start` and `end`, and `costs.price` once its grids have been read."""

    def __init__(
        self,
        model: torch.nn.Module,
        documents: Documents | None,
        speedup: Callable[[int], float],
        host_seconds: Callable[[], float],
        messages: Messages,
    ) -> None:
        dispatch.check_names()
        self._model, self._documents, self._messages = model, documents, messages
        self.probes = Probes(find_layers(model), self._around_new_work)
        self.probing = Probing(model, self.probes)
        self.schedule = Schedule(host_seconds)
        self.costs = Costs(self.probes.layers, self.schedule, speedup, messages)
        self.batch_use = BatchUse()
        self._trainable = TrainableWeights(model)
        self._settled = SettledPlans()
        self._watching = Patches()
        self._grown_batch: BatchShapes | None = None  # of the last step, if it fetched more as it went
        # Of the current micro-batch:
        self.observer: ReadingObserver | None = None  # if it is observed
        self._plan: Plan | None = None
        self._new_work: NewWork | None = None
        self._may_observe = False

    def close(self) -> None:
        self.abandon()
        self.probing.detach()

    def begin_another_run(self, messages: Messages) -> None:
        self._messages = messages
        self.costs.begin_another_run(messages)
        self.probing.attach()

    def check_weights(self) -> bool:
        """Returns whether they have changed. It is too slow for every step, but most models grow between epochs."""
        has_changed = self._trainable.look_at_all()
        if has_changed:
            self._settled.clear()
        return has_changed

    def start(self, parts: Sequence[Batch], may_observe: bool) -> None:
        if self._trainable.has_changed():
            self._settled.clear()
        self._may_observe = may_observe
        self._plan = self._settled.get(parts[0].signature) if len(parts) == 1 else None
        if self._plan is None or self.schedule.batches >= self.schedule.quiet_until:
            self._plan = self._new_plan(parts)
            if self.observer:
                dispatch.watch(self.observer, self._watching)
        self.probes.calls, self.probes.thread_in_step = [], get_ident()

    def stop_observing(self, parts: Sequence[Batch]) -> None:
        self._watching.undo()
        if self.observer:
            self.batch_use.learn(parts, self.observer.read)

    def abandon(self) -> None:
        """Forget a micro-batch that began and never ended."""
        self._watching.undo()
        self.probes.thread_in_step = None
        self._plan = self.observer = self._new_work = None

    def end_as_before(self, activity: int) -> Estimate | None:
        """Ends a micro-batch of one part that did what a settled one has done. If it did not, call `end`."""
        if self._plan and not (self._new_work or self.probes.error):
            for outcome in self._plan.outcomes:
                if outcome.activity == activity and outcome.calls == self.probes.calls:
                    self.schedule.batches += 1
                    return outcome.estimate
        return None

    def end(self, parts: Sequence[Batch], grids: list[Grid], activity: int | None, tapped: Collection[int]) -> Estimate:
        """`activity` is that of a `StepShape`. `grids` are needed only of an observed micro-batch.

        `tapped` are the layers that counting wants probed.
        """
        if self.probes.error:
            raise self.probes.error
        if len(parts) == 1 and activity is not None and (estimate := self.end_as_before(activity)):
            return estimate
        plan = self._plan
        assert plan
        calls = tuple(map(Call._make, self.probes.calls))
        if plan.is_survey or self._new_work:
            self._select_probes(calls, plan.is_survey, tapped)
        has_grown = len(parts) > plan.parts
        if self.observer or self._new_work or has_grown:
            self._settled.clear()
        step = StepShape(calls, self.batch_use.shapes(parts) if self.observer or has_grown else plan.shapes, activity)
        self._grown_batch = step.batch if has_grown else None
        estimate = Estimate(plan.model, self.probing.view, step, was_observed=bool(self.observer or self._new_work))
        if self.observer:
            estimate.rows = self.costs.learn(plan.model, self.observer, step, grids, compiled=activity is None)
            estimate.cost = estimate.rows.cost if estimate.rows else None
        else:
            is_settled = self._predict(estimate)
            if is_settled and plan.is_reusable and not (self._new_work or has_grown) and activity is not None:
                self._settled.remember(parts[0].signature, plan, Outcome(activity, self.probes.calls, estimate))
        self._plan = self.observer = self._new_work = None
        self.schedule.end_batch()
        return estimate

    def report_doubts(self) -> None:
        """At the end of a run."""
        self.costs.report_doubts()
        if (part := self.probes.run_by_another_thread) and not self.costs.is_blind:
            cause = f"another thread ran {part} during a step. To count that work too, pass flops="
            self._messages.say("FLOPs and MFU are only those of the training thread", cause)

    def _new_plan(self, parts: Sequence[Batch]) -> Plan:
        self.probing.attach()
        if self.schedule.is_late_survey:
            before = self._trainable.fingerprint
            if self.check_weights():
                self.costs.note_outdated(before)
        model = self.costs.model_for(self._trainable.fingerprint, self.probing.view)
        shapes, documents = self.batch_use.shapes(parts), self._documents
        # A step that fetches more as it goes is judged by the one before, since only its first batch is here yet.
        is_needed = model.needs(shapes if self._grown_batch is None else self._grown_batch)
        may_be_packed = documents is not None and model.wants_documents and documents.names_documents(parts)
        if self._may_observe and not self.costs.is_blind:
            is_packed = may_be_packed and self._has_documents(parts, may_wait=False)
            if self.schedule.is_due(is_needed or is_packed):
                self.schedule.begin_observation()
                is_packed = self.costs.expects_documents or self._has_documents(parts, may_wait=True)
                self.observer = ReadingObserver(self._model, is_packed)
        is_survey = self.observer is not None or self.schedule.is_survey
        if is_survey:
            self.probes.attach_to_all()
        is_reusable = len(parts) == 1 and not (is_survey or is_needed or may_be_packed or self._grown_batch)
        return Plan(model, len(parts), shapes, is_survey, is_reusable)

    def _has_documents(self, parts: Sequence[Batch], may_wait: bool) -> bool:
        return self._documents is not None and self._documents.has_documents(parts, may_wait)

    def _predict(self, estimate: Estimate) -> bool:
        """Returns whether its cost is settled, and has then filled it in."""
        model, step = estimate.model, estimate.step
        if self._new_work:
            self.costs.learn(model, self._new_work.observer, self._new_work.shape, [], compiled=step.activity is None)
        if self.costs.is_blind:
            return True
        prediction = model.predict(estimate.view, step)
        if prediction.cost is None:
            model.note_unexplained(step.batch)
            self._settled.clear()
        if prediction.is_settled:
            estimate.cost = prediction.cost
        else:
            self.schedule.note_unusual_batch(has_flops=prediction.cost is not None)
        return prediction.is_settled

    def _select_probes(self, calls: tuple[Call, ...], is_survey: bool, tapped: Collection[int]) -> None:
        view = self.probing.view
        if is_survey:
            self.probing.add_survey(calls, was_observed=self.observer is not None)
        if self.observer or self._new_work:
            self.probes.known_without_grad.update(call.layer for call in calls if not call.has_grad)
        self.probing.select(self.batch_use.unread, tapped)
        if self.probing.view is not view:
            self._settled.clear()
            self.costs.set_view(self.probing.view)

    def _around_new_work(self, layer: Layer) -> AbstractContextManager[Any] | None:
        plan = self._plan
        if plan is None or self.observer or self.costs.is_blind or not self._may_observe or plan.model.rows is None:
            return None
        if self._new_work is None:
            is_whole_call = layer.is_outermost or (not layer.weights and layer.index in self.probing.view.probes)
            if not is_whole_call or not self.schedule.can_afford_one():
                return None
            self.schedule.begin_observation()
            self._new_work = NewWork(self._model, self.probes, self._watching, self._messages)
            self.probes.attach_to_all()
        return self._new_work.observing()
