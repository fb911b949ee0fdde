"""The callback: Lightning's hooks, and what lasts from one run to the next."""

import json
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import wraps
from typing import Any, Literal, TypeVar, cast

import torch

from lightning_throughput.counting.custom import BatchCounts, Count
from lightning_throughput.engine.agreement import Agreement, agree
from lightning_throughput.engine.history import totals_from_state, totals_to_state, unknown_totals
from lightning_throughput.engine.monitor import Job, Knowledge, Monitor
from lightning_throughput.engine.ranks import Ranks
from lightning_throughput.hardware.machine import Machine
from lightning_throughput.integrations.lightning.base import Callback, EitherCallback
from lightning_throughput.integrations.lightning.handover import Handover
from lightning_throughput.integrations.lightning.loop import Loop, close_progress_bar, is_spawned
from lightning_throughput.integrations.lightning.outputs import Outputs
from lightning_throughput.integrations.lightning.run import Run
from lightning_throughput.messages import Messages
from lightning_throughput.options import Options
from lightning_throughput.report.summary import RunSummary
from lightning_throughput.report.text import one_line, start_line
from lightning_throughput.units import Totals, all_units

Hook = TypeVar("Hook", bound=Callable[..., Any])


def _harmless(hook: Hook) -> Hook:
    @wraps(hook)
    def guarded(self: "ThroughputMFUCallback", *args: Any, **kwargs: Any) -> Any:
        try:
            return hook(self, *args, **kwargs)
        except Exception as error:
            self._messages.failed("Measuring", error)

    return cast(Hook, guarded)


class ThroughputMFUCallback(EitherCallback):
    """Logs throughput and MFU, and ends a run with an account of where its time went.

    Args:
        units: Your own units by name, each with a function that counts it in a batch, or with None if
            `training_step` returns it under "throughput". The first is the headline.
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

    machine = Machine()  # the clock and the device, which a test may replace

    def __init__(
        self,
        *,
        units: Mapping[str, Callable[[Any], Count] | None] | None = None,
        count: Callable[[Any], BatchCounts] | None = None,
        flops: Callable[[Any], float] | None = None,
        flops_per_token: float | None = None,
        peak_flops: float | Literal["measure"] | None = None,
        ignore_index: int = -100,
        pad_token_id: int | None = None,
        log_every_n_steps: int | None = None,
        window: int = 1,
        benchmark_steps: int | None = None,
        verbose: bool = True,
    ) -> None:
        options = Options(
            units=units,
            count=count,
            flops=flops,
            flops_per_token=flops_per_token,
            peak_flops=peak_flops,
            ignore_index=ignore_index,
            pad_token_id=pad_token_id,
            log_every_n_steps=log_every_n_steps,
            window=window,
            benchmark_steps=benchmark_steps,
            verbose=verbose,
        )
        self._reset(options, Handover())

    def _reset(self, options: Options, handover: Handover) -> None:
        self._options, self._handover = options, handover
        self._totals: Totals = {}
        self._summary: RunSummary | None = None
        self._warned: set[str] = set()
        self._knowledge: dict[str, Knowledge] = {}  # by stage
        # From `setup` to `teardown`:
        self._stage = "fit"
        self._is_duplicate = False
        self._messages = Messages(self._warned)
        self._ranks: Ranks | None = None
        self._agreement: Agreement | None = None
        self._run: Run | None = None
        self._totals_were_loaded = False
        self._closing_words = ""

    @property
    def summary(self) -> RunSummary | None:
        """The account of the last `fit`, once it has ended."""
        if handed_over := self._handover.take():
            self._summary, self._totals = handed_over, dict(handed_over.totals)
        return self._summary

    # Training

    @_harmless
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._stage = getattr(stage, "value", stage)
        self._messages, self._agreement = Messages(self._warned), None
        first = next(callback for callback in trainer.callbacks if isinstance(callback, ThroughputMFUCallback))
        self._is_duplicate = first is not self
        if self._is_duplicate and trainer.is_global_zero:
            self._messages.say("A second ThroughputMFUCallback does nothing", "the Trainer's first one measures")

    @_harmless
    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._summary = None
        self._meet_other_ranks(trainer)

    @_harmless
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._agreement is None:
            return
        loop = Loop(trainer, "fit")
        self._start(loop, self._messages.attempt("Restoring the totals", self._totals_so_far, loop) or {})
        if self._run and self._options.verbose and trainer.is_global_zero:
            print(start_line(self._run.monitor.setup), flush=True)

    @_harmless
    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._run:
            self._run.begin_batch(batch)

    @_harmless
    def on_before_backward(self, trainer: Any, pl_module: Any, loss: torch.Tensor) -> None:
        if self._run:
            self._run.begin_backward(loss)

    @_harmless
    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        if self._run:
            self._run.end_backward()

    @_harmless
    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._run:
            self._run.end_batch()

    @_harmless
    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._run:
            self._run.end_epoch()

    @_harmless
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish()

    @_harmless
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._totals_were_loaded = False
        self._finish(failed=True)
        if isinstance(exception, KeyboardInterrupt):
            self.teardown(trainer, pl_module, self._stage)
        self._closing_words = ""

    @_harmless
    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        words, self._closing_words, self._totals_were_loaded = self._closing_words, "", False
        self._messages.flush()
        if words:  # not sooner, since the progress bar may have more to draw
            close_progress_bar(trainer)
            print(words, flush=True)

    # `validate`, `test` and `predict` are runs of their own. Validation inside `fit` is only a pause.

    @_harmless
    def _on_evaluation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._stage != "fit":
            self._meet_other_ranks(trainer)
            self._start(Loop(trainer, self._stage), {})

    @_harmless
    def _on_evaluation_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *_: Any, **__: Any) -> None:
        if self._run and self._stage != "fit":
            self._run.begin_batch(batch)

    @_harmless
    def _on_evaluation_batch_end(self, *_: Any, **__: Any) -> None:
        if self._run and self._stage != "fit":
            self._run.end_batch()

    @_harmless
    def _on_evaluation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._stage != "fit":
            self._finish()

    on_validation_start = on_test_start = on_predict_start = _on_evaluation_start
    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _on_evaluation_batch_start
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _on_evaluation_batch_end
    on_validation_end = on_test_end = on_predict_end = _on_evaluation_end

    # Checkpoints and copies

    @_harmless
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
        totals = self._messages.attempt("Restoring the totals", totals_from_state, state_dict)
        self._totals = unknown_totals(all_units(self._options.units or ())) if totals is None else totals

    def __getstate__(self) -> dict[str, Any]:
        """Plain values only, since some libraries keep their callbacks among the hyperparameters."""
        summary = self.summary
        options = {field.name: getattr(self._options, field.name) for field in fields(Options)}
        state: dict[str, Any] = {"options": options, "totals": self._totals, "summary": summary and summary.to_json()}
        if name := self._handover.name_for_a_copy():
            state["handover"] = name
        return state | {name: value for name, value in vars(self).items() if name not in _OWN_ATTRIBUTES}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = _from_first_release(state) if "_options" in state and "options" not in state else dict(state)
        self._reset(Options(**state.pop("options")), Handover(state.pop("handover", None)))
        self._totals, summary = state.pop("totals"), state.pop("summary")
        self._summary = summary and RunSummary.from_dict(json.loads(summary))
        vars(self).update(state)  # a subclass's

    # A run's life

    def _meet_other_ranks(self, trainer: Any) -> None:
        if not self._is_duplicate:
            device = trainer.strategy.root_device
            self._ranks = Ranks(trainer.global_rank, trainer.world_size, device, self.machine.patience)
            log_every_n_steps = 1 if trainer.fast_dev_run else trainer.log_every_n_steps
            self._agreement = agree(self._ranks, self._options, log_every_n_steps, self._messages)

    def _totals_so_far(self, loop: Loop) -> Totals:
        was_loaded, self._totals_were_loaded = self._totals_were_loaded, False
        if was_loaded:
            return self._totals
        if not loop.has_trained_before:
            return {}
        if loop.trainer.ckpt_path is None and self._totals:
            return self._totals
        self._messages.say("Totals start here", f"the first {loop.step} steps ran without this callback")
        return {}

    def _start(self, loop: Loop, totals: Totals) -> None:
        self._finish(failed=True)  # the Tuner leaves a run open
        if self._ranks is None or self._agreement is None:
            return
        trainer, attempt = loop.trainer, self._messages.attempt
        job = Job(
            model=trainer.lightning_module,
            device=trainer.strategy.root_device,
            ranks=self._ranks,
            agreement=self._agreement,
            is_training=loop.is_training,
            ranks_per_batch=attempt("Following Lightning's ranks", lambda: loop.ranks_per_batch) or 1,
            uses_bf16="bf16" in str(trainer.precision),
            loaders=attempt("Following Lightning's loaders", lambda: loop.loaders) or (),
            totals=totals,
            optimizers=trainer.optimizers,
            knowledge=self._knowledge.pop(loop.stage, None),
        )
        monitor = Monitor(job, self._options, self._messages, self.machine)
        self._run = Run(loop, monitor, Outputs(loop, self._messages, self._options.verbose), self._messages)
        self._run.attach()

    def _finish(self, failed: bool = False) -> None:
        run, self._run = self._run, None
        if run is None:
            return
        loop, verbose = run.loop, self._options.verbose
        try:
            summary = run.finish(failed)
        finally:
            if loop.is_training:
                self._totals = run.monitor.history.totals
        if loop.is_training:
            self._summary = summary
        elif knowledge := run.monitor.knowledge_for_next_run():
            self._knowledge[loop.stage] = knowledge
        if summary is None or not loop.trainer.is_global_zero:
            return
        if not loop.is_training:
            self._closing_words = f"{loop.stage}: {one_line(summary)}" if verbose and one_line(summary) else ""
            return
        if verbose or summary.benchmark:
            self._closing_words = f"\n{summary}"
        if is_spawned(loop.trainer):
            self._handover.leave(summary)


# Lightning adds the last two, which are methods of the model.
_OWN_ATTRIBUTES = frozenset([*vars(ThroughputMFUCallback()), "log", "log_dict"])


def _from_first_release(state: dict[str, Any]) -> dict[str, Any]:
    summary = state["_summary"] and json.dumps({**state["_summary"].to_dict(), "version": 1})
    return {"options": vars(state["_options"]), "totals": state["_totals"], "summary": summary}
