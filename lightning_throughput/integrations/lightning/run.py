"""One `fit`, `validate`, `test` or `predict` on one rank: tells the monitor what Lightning does, where no hook does."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from lightning_throughput._torch.backward import follow_backward
from lightning_throughput.engine.metrics import Metrics
from lightning_throughput.engine.monitor import Monitor
from lightning_throughput.engine.records import DATA_WAIT, FORWARD, Activity, Phase
from lightning_throughput.engine.tracker import StepTracker
from lightning_throughput.integrations.lightning.actions import follow_actions
from lightning_throughput.integrations.lightning.loop import Loop
from lightning_throughput.integrations.lightning.outputs import Outputs
from lightning_throughput.integrations.lightning.step import Step
from lightning_throughput.integrations.run import BaseRun
from lightning_throughput.messages import Messages
from lightning_throughput.report.storage import Destination
from lightning_throughput.units import Totals


class Run(BaseRun):
    """Every wrapper turns back into what it wraps when it is pickled, and all are removed by `finish`."""

    def __init__(self, loop: Loop, monitor: Monitor, outputs: Outputs, messages: Messages) -> None:
        super().__init__(monitor, messages)
        self.loop, self.is_training = loop, loop.is_training
        self._outputs = outputs
        self._step = Step(loop, self.tracker, outputs, messages)
        self._batch_has_ended = False  # ahead of our hook, for the sake of a checkpoint
        self.phase_before_backward: Activity = FORWARD
        self._epoch = loop.trainer.current_epoch
        self._totals_being_saved: Totals | None = None

    def attach(self) -> None:
        """Each wrapper that cannot be attached costs one message."""
        trainer, strategy = self.loop.trainer, self.loop.trainer.strategy

        def wrap(owner: Callable[[], Any], name: str, around: Callable[..., Any]) -> None:
            self.messages.attempt(f"Following Lightning's {name}", lambda: self._patches.wrap(owner(), name, around))

        self.messages.attempt("Counting", self._follow_combined_loaders)
        if not self.loop.is_training:
            step = "validation_step" if self.loop.stage == "validate" else f"{self.loop.stage}_step"
            wrap(lambda: strategy, step, self._step.evaluation_step)
            return
        self.messages.attempt("Following the loggers", self._outputs.join_lightnings_rows, self._patches)
        self.messages.attempt("Following Lightning's profile", self._follow_actions)
        if not trainer.lightning_module.automatic_optimization:  # no hook tells of a plain `loss.backward()`
            around = self.tracker.run_backward
            self.messages.attempt("Following backward passes", follow_backward, around, self._patches)
        wrap(lambda: trainer.profiler, "start", self._start_action)
        wrap(lambda: strategy, "training_step", self._step.training_step)
        wrap(lambda: strategy, "optimizer_step", self._step.optimizer_step)
        wrap(lambda: strategy, "remove_checkpoint", partial(self.tracker.during, Phase.CHECKPOINT))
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
        self._batch_has_ended = False
        self.tracker.begin_batch()
        if not self._step.fetches_for_itself:
            self.tracker.add_batch(batch)

    def end_batch(self) -> None:
        try:
            step = self.loop.step_that_ends()
            if not self._batch_has_ended:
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
            "run_training_batch": self._step.context,
            "run_training_epoch": _EpochContext(self.tracker),
        }
        follow_actions(self.loop.trainer, own, self.tracker, self.messages, self._patches)

    def _set_up_data(self, set_up: Callable[[], None]) -> None:
        """Before each epoch. It builds the loader anew, if the Trainer is set to reload it."""
        self.tracker.begin_epoch()
        self.tracker.during(DATA_WAIT, set_up)
        self.messages.attempt("Counting", self._follow_combined_loaders)

    def _start_action(self, start: Callable[[str], None], action_name: str) -> None:
        if action_name.endswith("train_dataloader_next") and not self._step.fetches_for_itself:
            if self._outputs.waiting:
                self._outputs.flush()
            self.tracker.enter(DATA_WAIT)
        start(action_name)

    # Pauses

    def _validate(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._outputs.flush()  # or else our row would join validation's
        return self.tracker.during(Phase.VALIDATION, run, *args, **kwargs)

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
