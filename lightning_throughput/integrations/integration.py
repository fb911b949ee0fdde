"""What the public classes share: their arguments, the life of a run, and what lasts from one run to the next."""

import json
import threading
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import wraps
from typing import Any, Generic, Literal, NamedTuple, TypeVar, cast

import torch

from lightning_throughput.counting.custom import BatchCounts, Count
from lightning_throughput.engine.agreement import Agreement, agree
from lightning_throughput.engine.history import totals_from_state, unknown_totals
from lightning_throughput.engine.job import Job
from lightning_throughput.engine.monitor import Monitor
from lightning_throughput.engine.ranks import Ranks
from lightning_throughput.hardware.machine import Machine
from lightning_throughput.integrations.run import BaseRun
from lightning_throughput.messages import Messages
from lightning_throughput.options import Options
from lightning_throughput.report.summary import RunSummary
from lightning_throughput.report.text import start_line
from lightning_throughput.units import Totals, all_units

Method = TypeVar("Method", bound=Callable[..., Any])
RunType = TypeVar("RunType", bound=BaseRun)


def harmless(method: Method) -> Method:
    """For the methods that a training loop calls: a failure costs one message."""

    @wraps(method)
    def guarded(self: "Integration[Any]", *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs)
        except Exception as error:
            self._messages.failed("Measuring", error)

    return cast(Method, guarded)


class Meeting(NamedTuple):
    """The fields of a `Job` that are settled when the ranks meet."""

    ranks: Ranks
    agreement: Agreement
    device: torch.device


class Integration(Generic[RunType]):
    """A run's life is `_meet_other_ranks`, `_new_monitor`, `_begin`, `_finish` and `_say_closing_words`.

    See `ThroughputMFUCallback` for the arguments.
    """

    machine = Machine()  # the clock and the device, which a test may replace

    def __init__(
        self,
        *,
        units: Mapping[str, Callable[[Any], Count] | None] | None = None,
        stop_at: Mapping[str, float] | None = None,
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
            stop_at=stop_at,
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
        self._reset(options)

    def _reset(self, options: Options) -> None:
        """Every attribute that is set here is left out of a copy."""
        self._options = options
        self._totals: Totals = {}
        self._summary: RunSummary | None = None
        self._warned: set[str] = set()
        # Of the current run:
        self._messages = Messages(self._warned)
        self._meeting: Meeting | None = None  # None unless all ranks came
        self._is_first_rank = True
        self._run: RunType | None = None
        self._training_thread = 0
        self._closing_words = ""

    @property
    def summary(self) -> RunSummary | None:
        """The account of the training run that is under way, or else of the last one."""
        run = self._run
        if run is None or not run.is_training:
            return self._last_summary()
        if threading.get_ident() == self._training_thread:
            self._messages.attempt("Adding up steps", run.monitor.catch_up)
        return self._messages.attempt("Summing up the run", run.monitor.summary, False)

    def _last_summary(self) -> RunSummary | None:
        return self._summary

    # A run's life

    def _meet_other_ranks(self, rank: int, world_size: int, device: torch.device, log_every_n_steps: int) -> None:
        """`log_every_n_steps` is the framework's, for when the user gave none."""
        self._is_first_rank = rank == 0
        ranks = Ranks(rank, world_size, device, self.machine.patience)
        agreement = agree(ranks, self._options, log_every_n_steps, self._messages)
        self._meeting = Meeting(ranks, agreement, device) if agreement else None

    def _new_monitor(self, **job: Any) -> Monitor | None:
        """Takes the other fields of a `Job`. Returns None unless all ranks have met."""
        if self._meeting is None:
            return None
        return Monitor(Job(**self._meeting._asdict(), **job), self._options, self._messages, self.machine)

    def _begin(self, run: RunType) -> None:
        self._run, self._training_thread = run, threading.get_ident()
        run.begin()
        if run.is_training and self._options.verbose and self._is_first_rank:
            print(start_line(run.monitor.setup), flush=True)

    def _finish(self, failed: bool = False) -> RunSummary | None:
        run, self._run = self._run, None
        if run is None:
            return None
        try:
            summary = run.finish(failed)
        finally:
            if run.is_training:
                self._totals = run.monitor.history.totals
        if run.is_training:
            self._summary = summary
            if summary and self._is_first_rank and (self._options.verbose or summary.benchmark):
                self._closing_words = f"\n{summary}"
        return summary

    def _say_closing_words(self, close_progress_bar: Callable[[], None] | None = None) -> None:
        words, self._closing_words = self._closing_words, ""
        self._messages.flush()
        if words:
            if close_progress_bar:
                close_progress_bar()
            print(words, flush=True)

    # Checkpoints and copies

    def _load_totals(self, state: dict[str, Any]) -> None:
        totals = self._messages.attempt("Restoring the totals", totals_from_state, state)
        self._totals = unknown_totals(all_units(self._options.units or ())) if totals is None else totals

    def _say_totals_start_here(self, steps: int) -> None:
        self._messages.say("Totals start here", f"the first {steps} steps ran without this callback")

    def __getstate__(self) -> dict[str, Any]:
        """Plain values only, since some libraries keep their callbacks among the hyperparameters."""
        summary = self._last_summary()
        options = {field.name: getattr(self._options, field.name) for field in fields(Options)}
        state = {"options": options, "totals": self._totals, "summary": summary and summary.to_json()}
        blank = object.__new__(type(self))
        blank._reset(self._options)
        return state | {name: value for name, value in vars(self).items() if name not in vars(blank)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        self._reset(Options(**state.pop("options")))
        self._totals, summary = state.pop("totals"), state.pop("summary")
        self._summary = summary and RunSummary.from_dict(json.loads(summary))
        vars(self).update(state)  # a subclass's
