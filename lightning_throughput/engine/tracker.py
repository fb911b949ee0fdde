"""Follows each micro-batch through its step. It runs at every step, so it only takes notes, to be read later."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from lightning_throughput._torch.autograd import creation_order, nodes_created, root_of
from lightning_throughput.counting.custom import CustomCounts
from lightning_throughput.counting.fields import Batch, take_apart
from lightning_throughput.counting.loss import Sum, find_sums
from lightning_throughput.counting.sharing import Checksums
from lightning_throughput.engine.diagnosis import Diagnosis
from lightning_throughput.engine.learners import Learners, Notes
from lightning_throughput.engine.micro_batch import MicroBatch
from lightning_throughput.engine.recorder import Recorder, Section
from lightning_throughput.engine.records import BACKWARD, FORWARD, OPTIMIZER, OTHER, Activity, Part, Phase
from lightning_throughput.messages import Messages

# So that a run of ten steps has rates, the tenth is not observed if all before it may have been.
_STEP_KEPT_FOR_RATES = 9


class StepTracker:
    """For each batch, call `begin_batch`, `add_batch`, `start_model`, `stop_model` and `end_batch`.

    As a context, it starts and stops the model.
    Call `enter(phase)` whenever the phase changes. It returns what was going on before, to be entered again.
    No method raises a fault of ours: a part that fails costs one message and its own figures.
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
        self.split_batch: Callable[[Any], Sequence[Any]] | None = None  # into the shares of several loaders
        self.observed_steps = 0
        self._last_observed_step = -1
        self._awaits_first_batch = False
        self._clear_notes()
        self._model_is_running = self._compiled = self._counting_failed = False
        self._is_usual = False  # it is not the first, nor observed or timed, and nothing has compiled or failed

    def _clear_notes(self) -> None:
        """Those of the current micro-batch."""
        self._batch: MicroBatch | None = None
        self._parts: list[Batch] = []
        self._sums: list[Sum] = []
        self._first_node: int | None = None  # None until the model starts
        self._backwards = 0
        self._backward_activity = 0  # about how many nodes those passes could reach

    @property
    def activity(self) -> Activity:
        return self._recorder.activity

    @property
    def model_has_run(self) -> bool:
        """In the current micro-batch."""
        return self._first_node is not None and not self._model_is_running

    def section(self, kind: str, name: str, phase: Phase = OTHER) -> AbstractContextManager[None]:
        """A context, to keep and reuse, that gives a name to time outside the model.

        `kind` is "hook", "logger" or "progress_bar". A hook that prepares the batch belongs to `Phase.DATA_WAIT`.
        """
        return Section(self._recorder, Part(phase, kind, name))

    def during(self, phase: Phase, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls the function, and gives its time to this phase."""
        before = self.enter(phase)
        try:
            return function(*args, **kwargs)
        finally:
            self.enter(before)

    def begin_epoch(self) -> None:
        """Until the next batch begins, waiting for data is the cost of starting an epoch."""
        if not self._awaits_first_batch:
            self._awaits_first_batch = True
            self._recorder.begin_wait_for_first_batch()

    def begin_batch(self) -> None:
        if self._awaits_first_batch:
            self._awaits_first_batch = False
            self._recorder.end_wait_for_first_batch()
            self._learners.begin_epoch()
        if self._batch is not None:
            self.abandon_batch()
        self.enter(FORWARD)

    def add_batch(self, batch: Any) -> None:
        """A step that fetches for itself adds several."""
        try:
            # We keep references to the tensors before the step, which may pop or overwrite the batch's entries.
            if self.split_batch is None:
                self._parts.append(take_apart(batch, self._learners.unread_lists))
            elif shares := self.split_batch(batch):
                self._parts += [take_apart(share, self._learners.unread_lists) for share in shares]
            else:
                return
            if self._checksums.wants_batch:
                self._checksums.add_batch(self._parts)
        except Exception as error:
            self._stop_counting_this_batch(error)
        if self._batch is None:
            self._batch = MicroBatch()
        if self._custom.reads_batches:
            self._batch.from_batch += (self._custom.from_batch(batch),)

    def start_model(self, may_observe: bool = True) -> None:
        """Work from here to `stop_model` is the model's, but for the optimizer's phase."""
        if self._batch is None or self._first_node is not None:
            return
        self._first_node, self._model_is_running = nodes_created(), True
        predictor = self._learners.predictor
        if predictor is None:
            return
        if self._recorder.steps == _STEP_KEPT_FOR_RATES:
            may_observe = may_observe and self._recorder.steps_left_out < _STEP_KEPT_FOR_RATES and self._world_size == 1
        try:
            predictor.start(self._parts, may_observe)
            if predictor.observer:
                self._is_usual, self._recorder.on_enter = False, self._keep_optimizer_from_observer
                self._learners.begin_observed(self._checksums)
            elif self._timed_step.is_wanted and may_observe:
                self._is_usual = False
                self._timed_step.start_if_due(predictor)
        except Exception as error:
            self._is_usual = False
            self._learners.stop_predicting(error)

    def begin_backward(self, loss: torch.Tensor) -> Activity:
        if self._first_node is not None and self._model_is_running:
            counter = self._learners.counter
            try:
                if (root := root_of(loss)) is not None:
                    self._backwards += 1
                    # A loss may leave out what was computed after it.
                    if self._first_node <= (order := creation_order(root)) < nodes_created():
                        self._backward_activity += order + 1 - self._first_node
                if counter and counter.reads_loss:
                    self._sums += find_sums(root)
            except Exception as error:
                self._stop_counting_this_batch(error)
        return self.enter(BACKWARD)

    def run_backward(self, loss: torch.Tensor, backward: Callable[[], Any]) -> Any:
        """For `follow_backward`. A pass that starts anywhere but in forward has been told of, or is not the model's."""
        if self._recorder.activity is not FORWARD:
            return backward()
        self.begin_backward(loss)
        try:
            return backward()
        finally:
            self.enter(FORWARD)

    def note_pass_with_inputs(self, inputs: int) -> None:
        """Such a pass may build no node, and runs only as far as its inputs need."""
        if self._first_node is not None and self._model_is_running:
            self._backward_activity += nodes_created() - self._first_node + inputs

    def stop_model(self, *_: Any) -> None:
        self._model_is_running = False
        if predictor := self._learners.predictor:
            predictor.probes.thread_in_step = None
        if self._recorder.on_enter:  # it is observed or timed
            self._timed_step.stop()
            self._learners.stop_observing(self._parts)
        self.enter(OTHER)

    __enter__, __exit__ = start_model, stop_model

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
        if self._model_is_running or recorder.activity is not OTHER:
            self.stop_model()
        activity = None
        if self._first_node is not None:
            activity = nodes_created() - self._first_node + self._backward_activity
        if not (self._is_usual and self._learners.end_as_before(batch, self._parts, self._sums, activity)):
            self._end_unusual_batch(batch, activity)
        self._clear_notes()
        recorder.end_batch(batch, ends_step)

    def abandon_batch(self) -> None:
        """Forget a batch that began and never ended."""
        if self._model_is_running:
            self._model_is_running = False
            self.enter(OTHER)
        self._timed_step.abandon()
        self._learners.abandon()
        self._clear_notes()
        self._counting_failed, self._is_usual = False, not self._compiled

    def _end_unusual_batch(self, batch: MicroBatch | None, activity: int | None) -> None:
        if batch is not None:
            notes = Notes(self._parts, self._sums, self._backwards, activity, self._compiled, self._counting_failed)
            self._learners.end(batch, notes, self._checksums)
            self._diagnosis.note_settings()
            if batch.was_observed or self._compiled or self._timed_step.has_begun:
                self._leave_step_out(batch)
        self._compiled = self._counting_failed = False
        self._is_usual = True

    def _leave_step_out(self, batch: MicroBatch) -> None:
        recorder = self._recorder
        if (batch.was_observed or self._timed_step.has_begun) and self._last_observed_step != recorder.steps:
            self._last_observed_step = recorder.steps
            self.observed_steps += 1
        if self._timed_step.has_begun:
            self._timed_step.end(is_usable=not (batch.was_observed or self._compiled))
        if recorder.left_out_as in (None, Phase.OBSERVATION):
            recorder.left_out_as = Phase.COMPILE if self._compiled else Phase.OBSERVATION
        self._diagnosis.note_step_left_out()
        # Learning from an observed step takes time, which belongs to that step and not to the next.
        self.enter(Phase.WARMUP)
        self.enter(OTHER)

    def _keep_optimizer_from_observer(self, activity: Activity) -> None:
        predictor = self._learners.predictor
        if predictor and predictor.observer and isinstance(activity, Phase):
            predictor.observer.set_optimizing(activity is OPTIMIZER)

    def _stop_counting_this_batch(self, error: Exception) -> None:
        self._counting_failed, self._is_usual = True, False
        self._messages.failed("Counting", error)
