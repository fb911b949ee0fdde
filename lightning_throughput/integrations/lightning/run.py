"""One `fit`, `validate`, `test` or `predict` on one rank: tells the monitor what Lightning does, where no hook does."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch

from lightning_throughput.engine.metrics import Metrics
from lightning_throughput.engine.monitor import Monitor
from lightning_throughput.engine.records import DATA_WAIT, FORWARD, OPTIMIZER, Activity, Phase
from lightning_throughput.engine.tracker import StepTracker
from lightning_throughput.integrations.lightning.actions import follow_actions, is_profiling
from lightning_throughput.integrations.lightning.fetching import follow_fetches
from lightning_throughput.integrations.lightning.loop import Loop
from lightning_throughput.integrations.lightning.outputs import Outputs
from lightning_throughput.integrations.run import BaseRun
from lightning_throughput.messages import Messages
from lightning_throughput.patching import Patches
from lightning_throughput.report.storage import Destination
from lightning_throughput.units import Totals

_MOST_POSTPONED_BATCHES = 32  # for a profiler that never stops recording


class Run(BaseRun):
    """Every wrapper turns back into what it wraps when it is pickled, and all are removed by `finish`."""

    def __init__(self, loop: Loop, monitor: Monitor, outputs: Outputs, messages: Messages) -> None:
        super().__init__(monitor, messages)
        self.loop, self.is_training = loop, loop.is_training
        self._outputs = outputs
        self._module = loop.trainer.lightning_module
        self._is_profiling = is_profiling(loop.trainer)
        self._postponed_batches = 0
        self._fetches_in_step = False
        self._batch_has_ended = False  # ahead of our hook, for the sake of a checkpoint
        self.phase_before_backward: Activity = FORWARD
        self._epoch = loop.trainer.current_epoch
        self._totals_being_saved: Totals | None = None
        self._fetch_patches = Patches()

    def attach(self) -> None:
        """Each wrapper that cannot be attached costs one message."""
        trainer, strategy = self.loop.trainer, self.loop.trainer.strategy

        def wrap(owner: Callable[[], Any], name: str, around: Callable[..., Any]) -> None:
            self.messages.attempt(f"Following Lightning's {name}", lambda: self._patches.wrap(owner(), name, around))

        self._fetches_in_step = bool(self.messages.attempt("Counting", lambda: self.loop.fetcher_of_the_step))
        self.messages.attempt("Counting", self._follow_combined_loaders)
        if not self.loop.is_training:
            step = "validation_step" if self.loop.stage == "validate" else f"{self.loop.stage}_step"
            wrap(lambda: strategy, step, self._evaluation_step)
            return
        self.messages.attempt("Following the loggers", self._outputs.join_lightnings_rows, self._patches)
        self.messages.attempt("Following Lightning's profile", self._follow_actions)
        wrap(lambda: trainer.profiler, "start", self._start_action)
        wrap(lambda: strategy, "training_step", self._step_with_counts)
        wrap(lambda: strategy, "optimizer_step", self._optimizer_step)
        wrap(lambda: strategy, "remove_checkpoint", partial(self._during, Phase.CHECKPOINT))
        wrap(lambda: trainer, "save_checkpoint", self._save_checkpoint)
        wrap(lambda: self.loop.validation_loop, "run", self._validate)
        wrap(lambda: trainer.fit_loop, "setup_data", self._set_up_data)
        for logger in trainer.loggers:
            self.messages.attempt("Following the loggers", self._follow_logger, logger)

    def _follow_combined_loaders(self) -> None:
        self.tracker.split_batch = self.loop.parts if self.loop.combines_loaders else None

    def _follow_logger(self, logger: Any) -> None:
        for method in ("log_metrics", "save"):
            section = self.tracker.section("logger", type(logger).__name__)
            self._patches.wrap(logger, method, partial(_within, section))

    # From the callback's hooks

    def begin_batch(self, batch: Any) -> None:
        self.tracker.begin_batch()
        if not self._fetches_in_step:
            self.tracker.add_batch(batch)

    def end_batch(self) -> None:
        try:
            step = self.loop.step_that_ends()
            if self._batch_has_ended:
                self._batch_has_ended = False
            else:
                self.tracker.end_batch(step is not None)
            if not self.is_training:
                self.tracker.enter(DATA_WAIT)
            elif step is not None:
                self.after_step(step)
        except Exception as error:
            self.messages.failed("Measuring", error)

    def end_epoch(self) -> None:
        self._epoch = self.loop.trainer.current_epoch
        self._outputs.flush()
        self.tracker.enter(Phase.OTHER)

    def totals_to_save(self) -> Totals:
        """Outside a save that all ranks take part in, these are the totals of the last log step."""
        if self._totals_being_saved is not None:
            return self._totals_being_saved
        return self.monitor.totals_now() if self.loop.trainer.world_size == 1 else self.monitor.history.totals

    def _steps_done(self) -> int:
        return self.loop.step

    def _stop(self) -> None:
        self.loop.stop()

    def _before_finish(self, failed: bool) -> None:
        self._outputs.flush()

    def _write_row(self, row: Metrics, step: int) -> None:
        self._outputs.write_row(row, step, self.loop.trainer.current_epoch, self.monitor.headline_unit)

    def _write_last_row(self, row: Metrics, step: int, failed: bool) -> None:
        epoch = self.loop.trainer.current_epoch if failed else self._epoch
        self._outputs.write_row(row, step, epoch, self.monitor.headline_unit)
        self._outputs.flush()

    def _destinations(self) -> list[Destination]:
        return self._outputs.destinations()

    def _remaining_seconds(self, step_seconds: float) -> float:
        return self.loop.remaining_seconds(self.monitor.steps, step_seconds)

    # Lightning brackets what it does with `trainer.profiler`, by name

    def _follow_actions(self) -> None:
        own: dict[str, Any] = {
            "run_training_batch": self if self._fetches_in_step or self._is_profiling else self.tracker,
            "run_training_epoch": _EpochContext(self.tracker),
        }
        follow_actions(self.loop.trainer, own, self.tracker, self.messages, self._patches)

    def _set_up_data(self, set_up: Callable[[], None]) -> None:
        """Before each epoch. It builds the loader anew, if the Trainer is set to reload it."""
        self.tracker.begin_epoch()
        self._during(DATA_WAIT, set_up)
        self.messages.attempt("Counting", self._follow_combined_loaders)

    def _start_action(self, start: Callable[[str], None], action_name: str) -> None:
        if action_name.endswith("train_dataloader_next") and not self._fetches_in_step:
            if self._outputs.waiting:
                self._outputs.flush()
            self.tracker.enter(DATA_WAIT)
        start(action_name)

    # The step

    def __enter__(self) -> None:
        """As a context, the run brackets a step with its backward pass and optimizer."""
        if self._fetches_in_step:
            self._outputs.flush()
            self.messages.attempt("Counting", self._follow_fetches)
        else:
            self.tracker.start_model(self._may_observe())

    def __exit__(self, *_: Any) -> None:
        self.tracker.stop_model()
        self._fetch_patches.undo()

    def _follow_fetches(self) -> None:
        follow_fetches(self.loop.fetcher_of_the_step, self.tracker, self._may_observe, self._fetch_patches)

    def _may_observe(self) -> bool:
        """An observed step would spoil a profile of torch's."""
        if not self._is_profiling or self._postponed_batches >= _MOST_POSTPONED_BATCHES:
            return True
        action = getattr(getattr(self.loop.trainer.profiler, "profiler", None), "current_action", None)
        if action is None or action.name == "NONE":
            return True
        self._postponed_batches += 1
        return False

    def _evaluation_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self:
            return self._step_with_counts(step, *args, **kwargs)

    def _step_with_counts(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = step(*args, **kwargs)
        if not isinstance(output, torch.Tensor) and isinstance(output, Mapping) and "throughput" in output:
            self.tracker.count(output["throughput"])
        return output

    def _optimizer_step(self, step: Callable[..., Any], optimizer: Any, closure: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            # Given a new function at each step, torch 2.6 would compile the optimizer again each time.
            return step(optimizer, partial(self._run_closure, closure), *args, **kwargs)
        finally:
            if not self._module.automatic_optimization:
                self.tracker.enter(FORWARD)

    def _run_closure(self, closure: Callable[[], Any]) -> Any:
        """The closure is the model's, however often the optimizer calls it."""
        self.tracker.enter(FORWARD)
        loss = closure()
        self.tracker.enter(OPTIMIZER)
        return loss

    # Pauses

    def _validate(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._outputs.flush()  # or else our row would join validation's
        return self._during(Phase.VALIDATION, run, *args, **kwargs)

    def _save_checkpoint(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.tracker.model_has_run:  # a callback ahead of ours is saving
            self._batch_has_ended = True
            self.messages.attempt("Measuring", lambda: self.tracker.end_batch(self.loop.step_that_ends() is not None))
        before = self.tracker.enter(Phase.CHECKPOINT)
        if not self.loop.trainer.interrupted:
            self._totals_being_saved = self.monitor.totals_now()
        try:
            return save(*args, **kwargs)
        finally:
            self._totals_being_saved = None
            self.tracker.enter(before)


def _within(section: AbstractContextManager[Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with section:
        return function(*args, **kwargs)


class _EpochContext(nullcontext[None]):
    def __init__(self, tracker: StepTracker) -> None:
        self._tracker = tracker

    def __enter__(self) -> None:
        self._tracker.begin_epoch()
        self._tracker.enter(DATA_WAIT)  # Lightning now starts the loader's workers
