"""One `with Monitor(...)` on one rank: turns fetches, passes and optimizer steps into steps and phases."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_throughput._torch import modules
from lightning_throughput._torch.backward import follow_backward
from lightning_throughput._torch.distributed import allows_uneven_inputs
from lightning_throughput.engine.metrics import Metrics
from lightning_throughput.engine.monitor import Monitor
from lightning_throughput.engine.records import Phase
from lightning_throughput.integrations.lightning.destinations import destinations_of_all
from lightning_throughput.integrations.models import unwrapped
from lightning_throughput.integrations.plain.batches import Batches, Fetched
from lightning_throughput.integrations.plain.model_calls import ModelCalls
from lightning_throughput.integrations.plain.optimizers import Optimizers
from lightning_throughput.integrations.run import BaseRun, for_loggers
from lightning_throughput.messages import Messages
from lightning_throughput.report.storage import Destination, Folder
from lightning_throughput.units import Totals

_MOST_BATCHES_IN_A_STEP = 8192  # beyond any accumulation. Each is kept in memory until its step ends


class Loop(NamedTuple):
    """What the user has told us of their loop."""

    models: dict[str, nn.Module]
    optimizers: Sequence[Any]
    log: Callable[[dict[str, float], int], Any] | None
    log_dir: str | None  # for the summary's file
    total_steps: int | None


class Run(BaseRun):
    """A step is over at the first fetch after an optimizer has stepped, so that several optimizers make one step.

    That fetch is also where the ranks meet at a log step. A pause would not do: one rank may take it alone.
    """

    def __init__(self, loop: Loop, first_step: int, monitor: Monitor, messages: Messages) -> None:
        super().__init__(monitor, messages)
        self._loop, self._first_step = loop, first_step
        self._batches = Batches(self.tracker, messages)
        self._optimizers = Optimizers(loop.optimizers, self)
        self.should_stop = False
        self._step_has_ended = False  # and `after_step` is still to come
        self._sees_model_calls = False
        self._pauses = 0  # that are open
        self._is_validating = False  # since `model.eval()`
        self._resumes_ahead = False
        self._backwards_in_step = 0
        self._others_come_to_save = True

    def attach(self, model_calls: ModelCalls, fabric_strategy: Any) -> None:
        model_calls.listener = partial(self._attempt, self._on_model_call)
        follow_backward(self._around_backward, self._patches)
        self._optimizers.attach(self._patches)
        for model in self._loop.models.values():
            self._patches.wrap(unwrapped(modules.uncompiled(unwrapped(model))), "train", self._around_train)
        if fabric_strategy:
            self._patches.wrap(fabric_strategy, "save_checkpoint", self._around_save)

    @property
    def is_paused(self) -> bool:
        return self._pauses > 0

    def _attempt(self, function: Callable[..., Any], *args: Any) -> None:
        self.messages.attempt("Measuring", function, *args)

    # Fetches

    def before_fetch(self) -> None:
        self._stop_validating()
        if self._optimizers.any_has_stepped or self._batches.is_complete:
            self._end_batch()
        self._log_ended_step()
        if self._backwards_in_step > _MOST_BATCHES_IN_A_STEP:
            self._say_no_step_came()
            self._pauses += 1  # for good

    def fetch(self, loader: Any, function: Callable[[Any], Any], argument: Any) -> Any:
        """`function` is `iter` or `next`."""
        if self.is_paused:
            return function(argument)
        if function is iter:
            self.tracker.begin_epoch()
        before = self.tracker.enter(Phase.DATA_WAIT)
        try:
            result = function(argument)
        except BaseException:
            self.tracker.enter(before)
            raise
        if self._batches.current or function is iter:
            self.tracker.enter(before)
        if function is next:
            self._attempt(self._batches.add, Fetched(result, loader))
        return result

    def _end_batch(self) -> None:
        # At most one step between fetches, so that a pause on one rank cannot put it ahead of the others.
        ends_step = self._optimizers.any_has_stepped and not self._step_has_ended
        self._step_has_ended |= ends_step
        self._optimizers.reset()
        self._batches.end(ends_step)
        if ends_step:
            self._backwards_in_step = 0

    def _log_ended_step(self) -> None:
        if not self._step_has_ended:
            return
        self._step_has_ended = False
        if any(map(allows_uneven_inputs, self._loop.models.values())):
            cause = "under DDP's join(), a rank that has run out of batches could not take part"
            self.messages.say("Nothing is logged before the end", cause)
        else:
            self.after_step(self._steps_done() - 1)

    # Passes

    def _on_model_call(self, arguments: Any) -> None:
        if self._batches.current:
            self._sees_model_calls = True
            self.tracker.enter(Phase.FORWARD)
            self._batches.note_model_call(arguments, torch.is_grad_enabled())

    def _around_backward(self, loss: torch.Tensor, backward: Callable[[], Any]) -> Any:
        if self.is_paused or self._is_validating:
            return backward()
        self._backwards_in_step += 1
        self._batches.note_backward()
        self.tracker.begin_backward(loss)
        try:
            return backward()
        finally:
            self._enter_phase_between_passes()

    def _enter_phase_between_passes(self) -> None:
        """If the loop calls only parts of the model, nothing would tell us when its next forward pass begins."""
        if self._sees_model_calls or self._optimizers.all_have_stepped:
            self.tracker.enter(Phase.OTHER)
        else:
            self.tracker.enter(Phase.FORWARD)

    def optimizer_began(self) -> None:
        if not self.is_paused:
            self.tracker.enter(Phase.OPTIMIZER)

    def closure_began(self) -> None:
        if not self.is_paused:
            self.tracker.enter(Phase.FORWARD)

    def optimizer_ended(self) -> None:
        if self.is_paused:
            self._optimizers.reset()
            return
        self._enter_phase_between_passes()
        if self._batches.has_batch_ahead and self._optimizers.all_have_stepped:
            self._attempt(self._go_on_to_batch_ahead)

    def _go_on_to_batch_ahead(self) -> None:
        """No fetch will come between this step and the next."""
        self._end_batch()
        self._log_ended_step()
        self._batches.resume(was_fetched_ahead=True)
        self.tracker.enter(Phase.OTHER)

    # Pauses

    @contextmanager
    def pause(self, phase: Phase) -> Iterator[None]:
        is_outermost = not self.is_paused and not self._is_validating
        if is_outermost:
            self._attempt(self._suspend)
        before = self.tracker.enter(phase)
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            self.tracker.enter(before)
            if is_outermost:
                self._attempt(self._batches.resume, self._resumes_ahead)

    def _suspend(self) -> None:
        """Nothing in a pause may be taken for a batch's work, so the batch ends here, or begins again afterwards."""
        current = self._batches.current
        self._resumes_ahead = current is not None and current.was_fetched_ahead
        if self._batches.is_idle and not self._optimizers.any_has_stepped:
            self._batches.put_back()
            self.tracker.enter(Phase.OTHER)
        else:
            self._end_batch()

    def _around_save(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.pause(Phase.CHECKPOINT):
            return save(*args, **kwargs)

    def _around_train(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        mode = args[0] if args else kwargs.get("mode", True)
        if not self.is_paused:
            self._attempt(self._stop_validating if mode else self._start_validating)
        return train(*args, **kwargs)

    def _start_validating(self) -> None:
        """Only between steps. Inside one, `eval()` may be for a rollout or a teacher, which are the step's work."""
        current = self._batches.current
        is_between_steps = current is None or self._optimizers.all_have_stepped
        if current and current.was_fetched_ahead and self._batches.is_idle:
            is_between_steps = True
        if is_between_steps and not self._is_validating:
            self._suspend()
            self._is_validating = True
            self.tracker.enter(Phase.VALIDATION)

    def _stop_validating(self) -> None:
        if self._is_validating:
            self._is_validating = False
            self.tracker.enter(Phase.OTHER)
            self._batches.resume(self._resumes_ahead)

    def steps_and_totals(self) -> tuple[int, Totals]:
        with self.pause(Phase.CHECKPOINT):
            totals = self.monitor.history.totals
            if self._others_come_to_save:
                totals = self.monitor.totals_now()
                # Many loops save on rank 0 alone, which should wait in vain only once.
                self._others_come_to_save = totals is not self.monitor.history.totals
            return self._steps_done(), totals

    # For the base class

    def _steps_done(self) -> int:
        return self._first_step + self.monitor.steps

    def _remaining_seconds(self, step_seconds: float) -> float:
        if self._loop.total_steps is None:
            return math.inf
        return max(self._loop.total_steps - self._steps_done(), 0) * step_seconds

    def _stop(self) -> None:
        self.should_stop = True

    def _before_finish(self, failed: bool) -> None:
        """A batch that was fetched and never trained on, as before a `break`, does not count."""
        current = self._batches.current
        if self._optimizers.any_has_stepped or (current and current.backwards and not failed):
            self._end_batch()
        if self._backwards_in_step and not self.monitor.steps and not failed:
            self._say_no_step_came()

    def _say_no_step_came(self) -> None:
        self.messages.say(
            "Steps are not counted", "the optimizer that Monitor was given does not step. Pass one that does"
        )

    def _write_row(self, row: Metrics, step: int) -> None:
        """Under the number of steps done. The loop has logged this step already, and wandb drops a lower number."""
        if self._loop.log:
            self.messages.attempt("The function given as log=", self._loop.log, for_loggers(row), step + 1)

    def _destinations(self) -> list[Destination]:
        if (folder := self._loop.log_dir) is not None:
            return [Folder(folder, folder)]
        fabric = getattr(self._loop.log, "__self__", None)  # if `log` is `fabric.log_dict`
        return destinations_of_all(getattr(fabric, "loggers", ()), self.messages)
