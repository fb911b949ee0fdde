"""The callback: Lightning's hooks, and its runs of `fit`, `validate`, `test` and `predict`."""

import json
from functools import partial
from typing import Any

import torch

from lightning_throughput.engine.history import totals_to_state
from lightning_throughput.engine.job import Knowledge
from lightning_throughput.integrations.integration import Integration, harmless
from lightning_throughput.integrations.lightning.base import Callback, EitherCallback
from lightning_throughput.integrations.lightning.handover import Handover
from lightning_throughput.integrations.lightning.loop import Loop, close_progress_bar, is_spawned
from lightning_throughput.integrations.lightning.outputs import Outputs
from lightning_throughput.integrations.lightning.run import Run
from lightning_throughput.messages import Messages
from lightning_throughput.options import Options
from lightning_throughput.report.summary import RunSummary
from lightning_throughput.report.text import one_line
from lightning_throughput.units import Totals


class ThroughputMFUCallback(Integration[Run], EitherCallback):
    """Logs throughput and MFU, and ends a run with an account of where its time went.

    Args:
        units: Your own units by name, each with a function that counts it in a batch, or with None if
            `training_step` returns it under "throughput". The first is the headline.
        stop_at: Budgets by any name under `seen/`, such as {"tokens": 2e9}. The first to be reached ends training.
        count: Gives the counts of a batch, in place of automatic counting.
        flops: Gives this device's model FLOPs for a batch, forward and backward. No step is then observed.
        flops_per_token: The model's FLOPs for each position of a batch, padding included. No step is then observed.
        peak_flops: FLOP/s of one device, or "measure" to time a large matmul, in place of the look-up by name.
        ignore_index: The label that the loss ignores, where the loss itself does not show it.
        pad_token_id: Marks padding in batches that carry no mask.
        log_every_n_steps: By default, the Trainer's.
        window: How many logging intervals each rate rolls over.
        benchmark_steps: Stop after this many measured steps, and print them as a table.
        verbose: Show the start-up line, the figures in the progress bar, and the summary.
    """

    def _reset(self, options: Options) -> None:
        super()._reset(options)
        self._handover = Handover()
        self._knowledge: dict[str, Knowledge] = {}  # by stage
        # From `setup` to `teardown`:
        self._stage = "fit"
        self._is_duplicate = False
        self._totals_were_loaded = False

    def _last_summary(self) -> RunSummary | None:
        if handed_over := self._handover.take():
            self._summary, self._totals = handed_over, dict(handed_over.totals)
        return self._summary

    # Training

    @harmless
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._stage = getattr(stage, "value", stage)
        self._messages, self._meeting = Messages(self._warned), None
        first = next(callback for callback in trainer.callbacks if isinstance(callback, ThroughputMFUCallback))
        self._is_duplicate = first is not self
        if self._is_duplicate and trainer.is_global_zero:
            self._messages.say("A second ThroughputMFUCallback does nothing", "the Trainer's first one measures")

    @harmless
    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._summary = None
        self._meet(trainer)

    @harmless
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._meeting is None:
            return
        loop = Loop(trainer, "fit")
        self._start(loop, self._messages.attempt("Restoring the totals", self._totals_so_far, loop) or {})

    # These four run at every step, and go without `harmless`: the methods that they call never raise.

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._run:
            self._run.begin_batch(batch)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: torch.Tensor) -> None:
        if self._run:
            self._run.phase_before_backward = self._run.tracker.begin_backward(loss)

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        # With automatic optimization the optimizer or the batch's end comes next, so no mark is spent here.
        if self._run and not pl_module.automatic_optimization:
            self._run.tracker.enter(self._run.phase_before_backward)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._run:
            self._run.end_batch()

    @harmless
    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._run:
            self._run.end_epoch()

    @harmless
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish()

    @harmless
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._totals_were_loaded = False
        self._finish(failed=True)
        if isinstance(exception, KeyboardInterrupt):
            self.teardown(trainer, pl_module, self._stage)
        self._closing_words = ""

    @harmless
    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._totals_were_loaded = False
        self._say_closing_words(partial(close_progress_bar, trainer))  # not sooner: the bar may have more to draw

    # `validate`, `test` and `predict` are runs of their own. Validation inside `fit` is only a pause.

    @harmless
    def _on_evaluation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._stage != "fit":
            self._meet(trainer)
            self._start(Loop(trainer, self._stage), {})

    @harmless
    def _on_evaluation_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *_: Any, **__: Any) -> None:
        if self._run and self._stage != "fit":
            self._run.begin_batch(batch)

    @harmless
    def _on_evaluation_batch_end(self, *_: Any, **__: Any) -> None:
        if self._run and self._stage != "fit":
            self._run.end_batch()

    @harmless
    def _on_evaluation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._stage != "fit":
            self._finish()

    on_validation_start = on_test_start = on_predict_start = _on_evaluation_start
    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _on_evaluation_batch_start
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _on_evaluation_batch_end
    on_validation_end = on_test_end = on_predict_end = _on_evaluation_end

    # Checkpoints and copies

    @harmless
    def state_dict(self) -> dict[str, Any]:
        if self._is_duplicate:
            return {}
        return totals_to_state(self._run.totals_to_save() if self._run and self._stage == "fit" else self._totals)

    # Lightning refuses two callbacks of one class if they override `state_dict`, which it tells through `__wrapped__`.
    state_dict.__wrapped__ = Callback.state_dict  # type: ignore[attr-defined]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._stage != "fit":
            return
        self._totals_were_loaded = True
        self._load_totals(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        for name in ("log", "log_dict"):  # Lightning adds them, and they are methods of the model
            state.pop(name, None)
        if handover := self._handover.name_for_a_copy():
            state["handover"] = handover
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = _from_first_release(state) if "_options" in state and "options" not in state else dict(state)
        handover = state.pop("handover", None)
        super().__setstate__(state)
        if handover:
            self._handover = Handover(handover)

    # In the wrong framework

    def on_after_setup(self, *_: Any, **__: Any) -> None:
        """Only Fabric calls this."""
        remedy = "Put the loop inside `with lightning_throughput.Monitor(model, optimizer)` instead"
        self._messages.say("ThroughputMFUCallback measures nothing under Fabric", f"it calls no batch hooks. {remedy}")

    def on_init_end(self, *_: Any, **__: Any) -> None:
        """Only transformers calls this, and it could not train with a callback that lacks its other hooks."""
        raise TypeError(
            "ThroughputMFUCallback is for Lightning's Trainer. "
            "Give transformers.Trainer a lightning_throughput.TransformersCallback instead"
        )

    on_train_begin = on_init_end  # the first hook after `add_callback`

    # A run's life

    def _meet(self, trainer: Any) -> None:
        if not self._is_duplicate:
            device = trainer.strategy.root_device
            log_every_n_steps = 1 if trainer.fast_dev_run else trainer.log_every_n_steps
            self._meet_other_ranks(trainer.global_rank, trainer.world_size, device, log_every_n_steps)

    def _totals_so_far(self, loop: Loop) -> Totals:
        was_loaded, self._totals_were_loaded = self._totals_were_loaded, False
        if was_loaded:
            return self._totals
        if not loop.has_trained_before:
            return {}
        if loop.trainer.ckpt_path is None and self._totals:
            return self._totals
        self._say_totals_start_here(loop.step)
        return {}

    def _start(self, loop: Loop, totals: Totals) -> None:
        self._finish(failed=True)  # the Tuner leaves a run open
        trainer, attempt = loop.trainer, self._messages.attempt
        monitor = self._new_monitor(
            model=trainer.lightning_module,
            is_training=loop.is_training,
            ranks_per_batch=attempt("Following Lightning's ranks", lambda: loop.ranks_per_batch) or 1,
            uses_bf16="bf16" in str(trainer.precision),
            precision=str(trainer.precision),
            loaders=attempt("Following Lightning's loaders", lambda: loop.loaders) or (),
            totals=totals,
            optimizers=trainer.optimizers,
            knowledge=self._knowledge.pop(loop.stage, None),
        )
        if monitor:
            run = Run(loop, monitor, Outputs(loop, self._messages, self._options.verbose), self._messages)
            self._begin(run)
            run.attach()

    def _finish(self, failed: bool = False) -> RunSummary | None:
        run = self._run
        summary = super()._finish(failed)
        if run is None:
            return None
        loop = run.loop
        if not loop.is_training and (knowledge := run.monitor.knowledge_for_next_run()):
            self._knowledge[loop.stage] = knowledge
        if summary and self._is_first_rank:
            if loop.is_training and is_spawned(loop.trainer):
                self._handover.leave(summary)
            if not loop.is_training and self._options.verbose and one_line(summary):
                self._closing_words = f"{loop.stage}: {one_line(summary)}"
        return summary


def _from_first_release(state: dict[str, Any]) -> dict[str, Any]:
    summary = state["_summary"] and json.dumps({**state["_summary"].to_dict(), "version": 1})
    return {"options": vars(state["_options"]), "totals": state["_totals"], "summary": summary}
