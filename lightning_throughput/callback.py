"""The callback: Lightning's hooks, and nothing else."""

import atexit
import os
import tempfile
import uuid
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

from lightning_throughput.adapter import EitherCallback, Loop, close_progress_bar
from lightning_throughput.batches.counts import BatchCounts
from lightning_throughput.history import UNKNOWN_TOTALS, totals_from_state, totals_to_state
from lightning_throughput.metrics import Totals
from lightning_throughput.notes import Notes
from lightning_throughput.options import Options
from lightning_throughput.record import OTHER
from lightning_throughput.report.summary import RunSummary
from lightning_throughput.report.text import headline, render, start_line
from lightning_throughput.run import Run

Hook = TypeVar("Hook", bound=Callable[..., Any])


def _harmless(hook: Hook) -> Hook:
    @wraps(hook)
    def guarded(self: "ThroughputMFUCallback", *args: Any, **kwargs: Any) -> Any:
        try:
            return hook(self, *args, **kwargs)
        except Exception as error:
            self._failed(error)

    return cast(Hook, guarded)


class ThroughputMFUCallback(EitherCallback):
    """Logs throughput and MFU, and ends a run with an account of where its time went.

    Args:
        count: Gives the counts of a batch, in place of automatic counting.
        flops: Gives this device's model FLOPs for a batch, forward and backward. No step is then observed.
        flops_per_token: The model's FLOPs for each position of a batch, padding included. No step is then observed.
        peak_flops: FLOP/s of one device, or "measure" to time a large matmul, in place of the look-up by name.
        ignore_index: The label that the loss ignores.
        pad_token_id: Marks padding in batches that carry no mask.
        log_every_n_steps: By default, the Trainer's.
        window: How many logging intervals each rate rolls over.
        benchmark_steps: Stop after this many measured steps, and print them as a table.
        verbose: Show the start-up line, the figures in the progress bar, and the summary.
    """

    def __init__(
        self,
        *,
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
        self._options = Options(
            *(count, flops, flops_per_token, peak_flops, ignore_index, pad_token_id),
            *(log_every_n_steps, window, benchmark_steps, verbose),
        )
        self._run: Run | None = None
        self._stage = "fit"
        self._totals: Totals = {}
        self._restored = False
        self._summary: RunSummary | None = None
        self._closing_words = ""
        self._said: dict[str, str] = {}
        # Under ddp_spawn and ddp_notebook, the copy of this object that trains leaves its summary here.
        self._handover = Path(tempfile.gettempdir(), f"lightning_throughput-{uuid.uuid4().hex}.json")
        atexit.register(self._handover.unlink, missing_ok=True)  # in case nobody asks for the summary

    @property
    def summary(self) -> RunSummary | None:
        """The account of the last `fit`, once it has ended."""
        if self._handover.exists():
            self._summary = RunSummary.load(os.fspath(self._handover))
            self._totals = dict(self._summary.totals)
            self._handover.unlink()
        return self._summary

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._stage = getattr(stage, "value", stage)

    @_harmless
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        loop = Loop(trainer, "fit")
        self._start(loop, self._totals if self._restored or loop.continues else {})
        self._restored = False
        if self._run and self._options.verbose and loop.rank == 0:
            print(start_line(self._run.setup), flush=True)

    # These two run at every step, and spare themselves the call that `_harmless` adds.

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        try:
            if self._run:
                self._run.start_batch(batch)
        except Exception as error:
            self._failed(error)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        try:
            if self._run:
                self._run.end_batch()
        except Exception as error:
            self._failed(error)

    @_harmless
    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._run:
            self._run.enter(OTHER)

    @_harmless
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish()

    @_harmless
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._finish(failed=True)
        if isinstance(exception, KeyboardInterrupt):
            self.teardown(trainer, pl_module, self._stage)
        self._closing_words = ""

    @_harmless
    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        words, self._closing_words = self._closing_words, ""
        if words:  # not sooner, since the progress bar may have more to draw
            close_progress_bar(trainer)
            print(words, flush=True)

    # `validate`, `test` and `predict` are runs of their own. Validation inside `fit` is only a pause.

    @_harmless
    def _on_evaluation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._stage != "fit":
            self._start(Loop(trainer, self._stage), {})

    @_harmless
    def _on_evaluation_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *_: Any, **__: Any) -> None:
        if self._run and self._stage != "fit":
            self._run.start_batch(batch)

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

    @_harmless
    def state_dict(self) -> dict[str, Any]:
        training = self._run and self._stage == "fit"
        return totals_to_state(self._run.totals_to_save() if self._run and training else self._totals)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._stage != "fit":
            return
        self._restored = True
        try:
            self._totals = totals_from_state(state_dict)
        except Exception as error:
            self._totals = dict(UNKNOWN_TOTALS)
            Notes(self._said).failed("Restoring the totals", error)

    def __getstate__(self) -> dict[str, Any]:
        _ = self.summary  # takes over what a spawned run left
        return {**vars(self), "_run": None}

    def _failed(self, error: Exception) -> None:
        (self._run.notes if self._run else Notes(self._said)).failed("Measuring", error)

    def _start(self, loop: Loop, totals: Totals) -> None:
        self._finish(failed=True)  # the Tuner leaves a run open
        self._run = Run(loop, self._options, totals, self._said)

    def _finish(self, failed: bool = False) -> None:
        run, self._run = self._run, None
        if run is None:
            return
        try:
            summary = run.finish(failed)
        finally:
            if run.loop.stage == "fit":
                self._totals = run.history.totals
        if run.loop.stage == "fit":
            self._summary = summary
        if summary is None or run.loop.rank != 0:
            return
        if run.loop.stage != "fit":
            self._closing_words = f"{run.loop.stage}: {headline(summary)}" if self._options.verbose else ""
            return
        if self._options.verbose or summary.benchmark:
            self._closing_words = "\n" + render(summary)
        if run.loop.spawned:
            self._handover.write_text(summary.to_json(), encoding="utf-8")
