"""Follows each micro-batch through its step. It runs at every step, so it only takes notes, to be read later."""

from collections.abc import Container, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from lightning_throughput.counting import loss
from lightning_throughput.counting.custom import CustomCounts
from lightning_throughput.counting.fields import Batch, Path, take_apart
from lightning_throughput.counting.grid import Grid
from lightning_throughput.counting.sharing import Checksums
from lightning_throughput.engine.diagnosis import Diagnosis
from lightning_throughput.engine.learners import Learners
from lightning_throughput.engine.micro_batch import MicroBatch
from lightning_throughput.engine.recorder import WARMUP_STEPS, Recorder, Section
from lightning_throughput.engine.records import BACKWARD, FORWARD, OPTIMIZER, OTHER, Activity, Part, Phase
from lightning_throughput.flops.predict.predictor import Predictor
from lightning_throughput.messages import Messages

# So that a run of ten steps has rates, the tenth is not observed if all before it may have been.
_STEP_KEPT_FOR_RATES = 9


class StepTracker:
    """For each batch, call `begin_batch`, `add_batch`, `start_model`, `stop_model` and `end_batch`.

    Call `enter(phase)` whenever the phase changes. It returns what was going on before, to be entered again.
    No method raises: a part that fails costs one message and its own figures.
    """

    def __init__(
        self,
        recorder: Recorder,
        learners: Learners,
        custom: CustomCounts,
        checksums: Checksums,
        diagnosis: Diagnosis,
        world_size: int,
        messages: Messages,
    ) -> None:
        self._recorder, self._learners, self._custom, self._checksums = recorder, learners, custom, checksums
        self._diagnosis, self._timed_step = diagnosis, diagnosis.timed_step
        self._world_size, self._messages = world_size, messages
        self.enter = recorder.enter
        self.observed_steps = 0
        self._has_measured_a_step = False
        self._awaits_first_batch = False
        # Of the current step:
        self._left_out_as: Phase | None = Phase.WARMUP
        self._step_is_observed = False
        # Of the current micro-batch:
        self._batch: MicroBatch | None = None
        self._parts: list[Batch] = []
        self._sums: list[loss.Sum] = []
        self._backwards = 0
        self._compiled = self._counting_failed = False
        self._model_has_started = self._is_watching = False
        self._is_usual = False  # it is neither observed nor timed, and nothing has compiled or failed
        self._unread_lists: Container[Path] = ()
        self._prepare_next_batch()

    def section(self, kind: str, name: str, phase: Phase = OTHER) -> AbstractContextManager[None]:
        """A context, to keep and reuse, that gives a name to time outside the model.

        `kind` is "hook", "logger" or "progress_bar". A hook that prepares the batch belongs to `Phase.DATA_WAIT`.
        """
        return Section(self._recorder, Part(phase, kind, name))

    def begin_epoch(self) -> None:
        """Until the next batch begins, waiting for data is the cost of starting an epoch."""
        if not self._awaits_first_batch:
            self._awaits_first_batch = True
            self._recorder.begin_wait_for_first_batch()

    def begin_batch(self) -> None:
        if self._awaits_first_batch:
            self._awaits_first_batch = False
            self._recorder.end_wait_for_first_batch()
        if self._batch is not None:
            self.abandon_batch()
        self.enter(FORWARD)

    def add_batch(self, batch: Any, parts: Sequence[Any]) -> None:
        """`parts` are the batch's shares from each loader. A step that fetches for itself adds several batches."""
        if self._batch is None:
            self._batch = MicroBatch()
        if self._custom.reads_batches:
            self._batch.from_batch += (self._custom.from_batch(batch),)
        try:
            # We keep references to the tensors before the step, which may pop or overwrite the batch's entries.
            for part in parts:
                self._parts.append(take_apart(part, self._unread_lists))
            if self._checksums.wants_batch:
                self._checksums.add_batch(self._parts)
        except Exception as error:
            self._stop_counting_this_batch(error)

    def start_model(self, may_observe: bool = True) -> None:
        """Work from here to `stop_model` is the model's, but for the optimizer's phase."""
        predictor = self._learners.predictor
        if self._batch is None or self._model_has_started or predictor is None:
            return
        self._model_has_started = self._is_watching = True
        if self._recorder.steps == _STEP_KEPT_FOR_RATES:
            may_observe = may_observe and self._has_measured_a_step and self._world_size == 1
        try:
            if predictor.start(self._parts, self._learners.counter, may_observe):
                self._begin_observed(predictor)
        except Exception as error:
            self._is_usual = False
            self._learners.stop_predicting(error)
            return
        if self._timed_step.is_wanted and may_observe and not predictor.observer:
            self._is_usual = False
            self._timed_step.start_if_due(predictor)

    def begin_backward(self, value: torch.Tensor) -> Activity:
        if self._is_watching:
            self._backwards += 1
            counter = self._learners.counter
            if counter and counter.reads_loss:
                try:
                    self._sums += loss.find_sums(value)
                except Exception as error:
                    self._stop_counting_this_batch(error)
        return self.enter(BACKWARD)

    def stop_model(self) -> None:
        predictor = self._learners.predictor
        if self._is_watching:
            self._is_watching = False
            try:
                if not self._is_usual:
                    self._stop_observing_or_timing()
                if predictor:
                    predictor.probes.stop()
            except Exception as error:
                self._learners.stop_predicting(error)
        self.enter(OTHER)

    def count(self, counts: Mapping[str, Any]) -> None:
        """The step's own counts, which replace ours of the same names."""
        if self._batch is not None:
            self._batch.from_step += (self._custom.from_step(counts),)

    def note_compilation(self, _: Any) -> None:
        self._compiled, self._is_usual = True, False
        if self._learners.predictor:
            self._learners.predictor.probes.keep_out_of_compiled_code()

    def end_batch(self, ends_step: bool) -> None:
        recorder, batch = self._recorder, self._batch
        if self._is_watching or recorder.activity is not OTHER:
            self.stop_model()
        if batch is not None and self._is_usual and self._take_usual_notes(batch):
            recorder.add(batch)
            self._batch, self._parts, self._sums, self._backwards = None, [], [], 0
            self._model_has_started = False
        else:
            self._end_unusual_batch(batch)
        if not ends_step:
            return
        if self._left_out_as is None:
            self._has_measured_a_step = True
            recorder.end_step(None)
        else:
            self._end_step_left_out()

    def abandon_batch(self) -> None:
        """Forget a batch that began and never ended."""
        self._timed_step.abandon()
        if self._is_watching:
            self.stop_model()
        if self._learners.predictor:
            self._learners.predictor.abandon()
        self._prepare_next_batch()

    def _take_usual_notes(self, batch: MicroBatch) -> bool:
        """Returns False, having done nothing, unless a settled micro-batch has made the same calls."""
        counter, predictor = self._learners.counter, self._learners.predictor
        if not (counter and predictor and self._model_has_started and len(self._parts) == 1):
            return False
        if not counter.tap.calls and counter.trained_embeddings:
            return False
        batch.estimate = predictor.end_as_before(self._backwards)
        if batch.estimate is None:
            return False
        try:
            batch.pending = counter.end(self._parts, batch.estimate, self._sums)
        except Exception as error:
            self._messages.failed("Counting", error)
        return True

    def _end_unusual_batch(self, batch: MicroBatch | None) -> None:
        if batch is not None:
            self._take_notes(batch)
            self._recorder.add(batch)
            if batch.disturbed or self._timed_step.has_begun:
                self._leave_step_out(batch)
        self._compiled = False
        self._prepare_next_batch()

    def _take_notes(self, batch: MicroBatch) -> None:
        """Values are copied after the step, which may have masked labels in place."""
        counter, parts = self._learners.counter, self._parts
        predictor = self._learners.predictor if self._model_has_started else None
        grids: Sequence[Grid] = ()
        if counter and not self._counting_failed:
            try:
                if predictor and predictor.passed_by(counter.trained_embeddings, self._backwards):
                    batch.pending = counter.end_skipped(parts)
                elif predictor and predictor.observer:
                    operators = predictor.observed_operators(parts)
                    batch.pending, grids = counter.end_observed(parts, self._sums, operators, self._checksums)
                else:
                    shapes = (parts[0].signature if parts else (), *(predictor.probes.calls if predictor else ()))
                    batch.pending = counter.end(parts, shapes, self._sums)
            except Exception as error:
                self._messages.failed("Counting", error)
        batch.disturbed = self._compiled
        if predictor:
            try:
                tapped = counter.tapped if counter else ()
                batch.estimate = predictor.end(parts, grids, self._backwards, self._compiled, tapped)
                batch.disturbed |= batch.estimate.was_observed
            except Exception as error:
                self._learners.stop_predicting(error)

    def _prepare_next_batch(self) -> None:
        """With what this one may have taught."""
        self._batch, self._parts, self._sums, self._backwards = None, [], [], 0
        self._counting_failed = self._model_has_started = False
        self._is_usual = not self._compiled
        counter, predictor = self._learners.counter, self._learners.predictor
        if counter:
            counter.reset()
        if predictor:
            predictor.probes.listener = counter.tap if counter else None
            self._unread_lists = predictor.batch_use.unread_lists

    def _begin_observed(self, predictor: Predictor) -> None:
        self._is_usual = False
        self._recorder.on_enter = self._keep_optimizer_from_observer
        if counter := self._learners.counter:
            counter.begin_observed(self._checksums)
            predictor.probes.listener = counter.tap

    def _stop_observing_or_timing(self) -> None:
        self._timed_step.stop()
        self._recorder.on_enter = None
        if self._learners.predictor:
            self._learners.predictor.stop_observing()

    def _leave_step_out(self, batch: MicroBatch) -> None:
        if self._timed_step.has_begun:
            self._timed_step.end(is_usable=not batch.disturbed)
            self._step_is_observed = True
        self._step_is_observed |= batch.was_observed
        if self._left_out_as in (None, Phase.OBSERVATION):
            self._left_out_as = Phase.COMPILE if self._compiled else Phase.OBSERVATION
        # Learning from an observed step takes time, which belongs to that step and not to the next.
        self.enter(Phase.WARMUP)
        self.enter(OTHER)

    def _end_step_left_out(self) -> None:
        self.observed_steps += self._step_is_observed
        self._diagnosis.note_step_left_out()
        self._recorder.end_step(self._left_out_as)
        self._left_out_as = Phase.WARMUP if self._recorder.steps < WARMUP_STEPS else None
        self._step_is_observed = False

    def _keep_optimizer_from_observer(self, activity: Activity) -> None:
        predictor = self._learners.predictor
        if predictor and predictor.observer and isinstance(activity, Phase):
            predictor.observer.set_optimizing(activity is OPTIMIZER)

    def _stop_counting_this_batch(self, error: Exception) -> None:
        self._counting_failed, self._is_usual = True, False
        self._messages.failed("Counting", error)
