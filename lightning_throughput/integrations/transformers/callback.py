"""The callback for `transformers.Trainer`."""

import inspect
from functools import partial
from typing import Any

from transformers import TrainerCallback

from lightning_throughput.counting.custom import Count
from lightning_throughput.engine.records import Phase
from lightning_throughput.integrations import models
from lightning_throughput.integrations.integration import Integration, harmless
from lightning_throughput.integrations.transformers.run import STATE_KEY, Run
from lightning_throughput.messages import Messages


class TransformersCallback(Integration[Run], TrainerCallback):
    """Logs throughput and MFU of a `transformers.Trainer` or a subclass, and accounts for its time at the end.

        Trainer(model, args, train_dataset=dataset, callbacks=[TransformersCallback()])

    It takes the arguments of `ThroughputMFUCallback`. Figures join the Trainer's own rows at its logging steps, and
    the summary's file goes into `output_dir`.
    """

    @harmless
    def count(self, **counts: Count) -> None:
        """Gives counts of the current batch, as from `compute_loss`: your own units, or ours to replace."""
        if self._run:
            self._run.tracker.count(counts)

    @harmless
    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._finish(failed=True)  # if the last run failed where we could not see it
        self._messages, self._summary, self._closing_words = Messages(self._warned), None, ""
        trainer = _calling_trainer(self)
        if trainer is None:
            self._messages.say("Nothing is measured", "TransformersCallback was not called by a transformers.Trainer")
            return
        first = next(one for one in trainer.callback_handler.callbacks if isinstance(one, TransformersCallback))
        if first is self:
            self._start(trainer, kwargs.get("train_dataloader"))
        elif state.is_world_process_zero:
            self._messages.say("A second TransformersCallback does nothing", "the Trainer's first one measures")

    @harmless
    def on_substep_end(self, *_: Any, **__: Any) -> None:
        if self._run:
            self._run.tracker.end_batch(ends_step=False)

    @harmless
    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        if self._run:
            self._run.tracker.enter(Phase.OPTIMIZER)

    @harmless
    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        if self._run:
            self._run.tracker.enter(Phase.OTHER)

    @harmless
    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self._run:
            self._run.end_step()

    @harmless
    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._finish()
        self._say_closing_words(partial(_close_progress_bar, _calling_trainer(self)))

    def _start(self, trainer: Any, loader: Any) -> None:
        args, attempt = trainer.args, self._messages.attempt
        log_every_n_steps = trainer.state.logging_steps if args.logging_strategy == "steps" else 0
        self._meet_other_ranks(*models.rank_and_world_size(), args.device, log_every_n_steps)
        attempt("Restoring the totals", self._restore_totals, trainer.state)
        holder = models.hold({"model": trainer.model_wrapped})
        monitor = self._new_monitor(
            model=holder,
            framework="transformers",
            ranks_per_batch=attempt("Following the Trainer's ranks", _ranks_per_batch, trainer, holder) or 1,
            uses_bf16=args.bf16 or models.has_bf16_weights(holder),
            loaders=[] if loader is None else [loader],
            totals=self._totals,
            optimizers=[getattr(trainer.optimizer, "optimizer", trainer.optimizer)],  # without accelerate's wrapper
        )
        if monitor:
            run = Run(trainer, monitor, self._messages, self._end, self._options.verbose)
            self._begin(run)
            run.attach()

    def _restore_totals(self, state: Any) -> None:
        self._totals = {}
        saved = state.stateful_callbacks.pop(STATE_KEY, None)
        if saved and saved.get("steps") == state.global_step:  # a run without us hands an older entry on
            self._load_totals(saved)
        elif state.global_step:
            self._say_totals_start_here(state.global_step)

    @harmless
    def _end(self, error: BaseException | None) -> None:
        self._finish(failed=error is not None)
        if isinstance(error, KeyboardInterrupt):
            self._say_closing_words()


def _calling_trainer(callback: TransformersCallback) -> Any:
    """No event names the Trainer, but each is called from one of its methods."""
    frame = inspect.currentframe()
    while frame:
        caller = frame.f_locals.get("self")
        handler = getattr(caller, "__dict__", {}).get("callback_handler")
        if any(one is callback for one in getattr(handler, "callbacks", ())):
            return caller
        frame = frame.f_back
    return None


def _ranks_per_batch(trainer: Any, holder: Any) -> int:
    """DeepSpeed's tensor parallelism has no device mesh, and only the Trainer knows of it."""
    known_to_trainer = trainer.get_tp_size() if hasattr(trainer, "get_tp_size") else 1
    return max(known_to_trainer, models.ranks_per_batch(holder))


def _close_progress_bar(trainer: Any) -> None:
    """It would close only after our hook, and so stand below the summary."""
    for callback in trainer.callback_handler.callbacks if trainer else ():
        bar = getattr(callback, "training_bar", None)
        if hasattr(bar, "close"):
            bar.close()  # type: ignore[union-attr]
