"""The engine's front door. An integration tells it what the loop is doing, and delivers the metrics that it returns."""

import math
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch

from lightning_throughput._torch import compiler
from lightning_throughput.counting.custom import CustomCounts
from lightning_throughput.counting.sharing import Checksums
from lightning_throughput.engine.budget import Budget
from lightning_throughput.engine.diagnosis import Diagnosis
from lightning_throughput.engine.exchange import Exchange
from lightning_throughput.engine.gauges import Gauges
from lightning_throughput.engine.history import History
from lightning_throughput.engine.job import Job, Knowledge
from lightning_throughput.engine.learners import counter_and_predictor, note_pace
from lightning_throughput.engine.metrics import Metrics
from lightning_throughput.engine.micro_batches import MicroBatches
from lightning_throughput.engine.recorder import WARMUP_STEPS, Recorder, Section
from lightning_throughput.engine.records import (
    FIRST_BATCH,
    MONITOR,
    Part,
    Phase,
    RankState,
    StepRecord,
    as_one_second_and_the_rest,
)
from lightning_throughput.flops.predict.predictor import Observations
from lightning_throughput.hardware.clock import Clock, HostClock
from lightning_throughput.hardware.machine import Machine
from lightning_throughput.messages import Messages
from lightning_throughput.options import Options
from lightning_throughput.patching import Patches
from lightning_throughput.report.data import Setup
from lightning_throughput.report.summarize import summarize, without_breakdown
from lightning_throughput.report.summary import RunSummary
from lightning_throughput.units import Totals, all_units

__all__ = ["Job", "Knowledge", "Monitor"]

# So that a run of ten steps has rates, the tenth is not observed if all before it may have been.
_STEP_KEPT_FOR_RATES = 9

# An evaluation of at most so many batches hands what it has learnt to the next, so that not each one is observed.
_SHORT_RUN = 16


class Monitor:
    """Measures one run on one rank. It calls no framework.

    For each batch, call `begin_batch`, `start_model`, `stop_model` and `end_batch`, and `enter` whenever the phase
    changes. After a batch that ends a step, call `after_step`. None of these raises, and a rank on which something has
    failed still takes its part in every collective.
    """

    def __init__(self, job: Job, options: Options, messages: Messages, machine: Machine) -> None:
        self._job, self._options, self._messages, self._machine = job, options, messages, machine
        self._patches = Patches()
        self.host_seconds = machine.host_seconds
        units = all_units(job.agreement.units)
        self.history = History(job.totals, units, options.window)
        self._exchange = Exchange(job.ranks, self.history, job.ranks_per_batch, messages)
        self._compiled = False
        self._step_has_compiled = self._step_is_observed = False
        self._awaits_first_batch = False
        self._observed_steps = 0
        self._has_measured_a_step = False
        self._run_id = uuid.uuid4().hex[:12]
        self._budget = None
        if job.agreement.stop_at and job.is_training:
            self._budget = Budget(job.agreement.stop_at, job.totals, job.ranks, messages)
        self._notes_seen = 0
        self.should_stop = bool(self._budget and self._budget.is_reached)  # the same on every rank

        attempt = messages.attempt
        self._gauges = Gauges(job, options, messages, machine, self._patches)
        attempt("Noticing compilation", compiler.on_compile, self._on_compile, self._patches)
        self._custom = CustomCounts(options, job.agreement.units, messages)
        counter, predictor = counter_and_predictor(job, options, self._gauges.speedup, machine, messages)
        if predictor:
            self._patches.on_undo(predictor.close)
        self._batches = MicroBatches(
            options,
            self._custom,
            counter,
            predictor,
            self._gauges.peak_flops,
            job.ranks_per_batch,
            Checksums(job.ranks.world_size),
            messages,
        )
        recorder = attempt("Reading the device", lambda: self._make_recorder(machine.clock(job.device)))
        self._recorder = recorder or self._make_recorder(HostClock())
        self._diagnosis = Diagnosis(job, self._recorder, messages, machine, self._patches)
        self._timed_step = self._diagnosis.timed_step

    @property
    def steps(self) -> int:
        return self._recorder.steps

    @property
    def setup(self) -> Setup:
        device = self._gauges.device
        peak_flops = device.peak.flops if device.peak else None
        predictor, devices = self._batches.predictor, self._job.ranks.world_size
        precision = self._job.precision or (f"{predictor.bits}-bit" if predictor and predictor.bits else "")
        return Setup(device.name, devices, peak_flops, device.peak_source, self._options.flops_source, precision)

    @property
    def headline_unit(self) -> str:
        if self._job.agreement.units:
            return self._job.agreement.units[0]
        totals, counter = self.history.totals, self._batches.counter
        if totals.get("tokens") and not (counter and counter.text_is_only_a_condition):
            return "tokens"
        return "frames" if totals.get("frames") else "samples"

    # What the loop is doing

    def enter(self, phase: Phase) -> Phase:
        """From now on, time goes to this phase. Returns the one before."""
        predictor = self._batches.predictor
        if predictor and predictor.observer:
            predictor.observer.set_optimizing(phase is Phase.OPTIMIZER)
        if self._timed_step.has_begun:
            self._timed_step.set_optimizing(phase is Phase.OPTIMIZER)
        before = self._recorder.enter(FIRST_BATCH if self._awaits_first_batch and phase is Phase.DATA_WAIT else phase)
        return before if isinstance(before, Phase) else before.phase

    def section(self, kind: str, name: str, phase: Phase = Phase.OTHER) -> AbstractContextManager[None]:
        """A context, to keep and reuse, that gives a name to time outside the model.

        `kind` is "hook", "logger" or "progress_bar". A hook that prepares the batch belongs to `Phase.DATA_WAIT`.
        """
        return Section(self._recorder, Part(phase, kind, name))

    def begin_epoch(self) -> None:
        """Until the next batch begins, waiting for data is the cost of starting an epoch."""
        self._awaits_first_batch = True

    def begin_batch(self) -> None:
        self._awaits_first_batch = False
        if self._timed_step.has_begun:
            self._timed_step.abandon()
        self._batches.abandon()
        self._recorder.enter(Phase.FORWARD)

    def add_batch(self, batch: Any, parts: Sequence[Any]) -> None:
        """The step gets this batch. `parts` are its shares from each loader."""
        self._batches.add(batch, parts)

    def start_model(self, may_observe: bool = True) -> None:
        """Work from here to `stop_model` is the model's, but for the optimizer's phase."""
        if self._recorder.steps == _STEP_KEPT_FOR_RATES:
            may_observe = may_observe and self._has_measured_a_step and self._job.ranks.world_size == 1
        self._batches.start_model(may_observe)
        if self._timed_step.is_wanted and may_observe and self._batches.predictor:
            self._timed_step.start_if_due(self._batches.predictor)

    def begin_backward(self, loss: torch.Tensor) -> Phase:
        self._batches.before_backward(loss)
        return self.enter(Phase.BACKWARD)

    def stop_model(self) -> None:
        if self._timed_step.has_begun:
            self._timed_step.stop()
        self._batches.stop_model()
        self._recorder.enter(Phase.OTHER)

    def count(self, counts: Mapping[str, Any]) -> None:
        """The step's own counts, which replace ours of the same names."""
        self._batches.count(counts)

    def end_batch(self, ends_step: bool) -> None:
        self._recorder.enter(Phase.OTHER)
        was_timed = self._timed_step.has_begun
        if was_timed:
            self._timed_step.stop()
        compiled, self._compiled = self._compiled, False
        micro_batch = self._batches.end(compiled)
        if was_timed:
            self._timed_step.end(is_usable=micro_batch is not None and not micro_batch.disturbed)
        if micro_batch:
            self._recorder.add(micro_batch)
            if micro_batch.disturbed or was_timed:
                # Learning from an observed step takes time, which belongs to that step and not to the next.
                self._recorder.enter(Phase.WARMUP)
                self._recorder.enter(Phase.OTHER)
                self._step_has_compiled |= compiled
                self._step_is_observed |= micro_batch.was_observed or was_timed
        if ends_step:
            if self._step_has_compiled or self._step_is_observed or self._recorder.steps < WARMUP_STEPS:
                self._leave_step_out()
            else:
                self._has_measured_a_step = True
                self._recorder.end_step(None)

    def _leave_step_out(self) -> None:
        if self._recorder.steps < WARMUP_STEPS:
            reason = Phase.WARMUP
        else:
            reason = Phase.COMPILE if self._step_has_compiled else Phase.OBSERVATION
        self._observed_steps += self._step_is_observed
        self._step_has_compiled = self._step_is_observed = False
        self._diagnosis.note_step_left_out()
        self._recorder.end_step(reason)

    def after_step(self, step: int, remaining_seconds: Callable[[float], float]) -> Metrics | None:
        """Returns the metrics at a log step. `step` is on the loggers' x-axis, and the same on every rank.

        `remaining_seconds` gets the seconds that a step takes, pauses included.
        """
        agreement, budget = self._job.agreement, self._budget
        is_log_step = agreement.log_every_n_steps > 0 and (step + 1) % agreement.log_every_n_steps == 0
        if budget and len(self._messages.notes) != self._notes_seen:
            self._messages.attempt("Keeping to stop_at", self._look_for_lost_totals, budget)
        if agreement.benchmark_steps:
            self._benchmark(step, agreement.benchmark_steps)
        is_budget_step = budget is not None and self.steps >= budget.next_check
        if not (is_log_step or is_budget_step):
            return None
        before = self._recorder.enter(MONITOR)
        if not agreement.benchmark_steps:
            self._share(self._recorder.take())
        if budget:
            budget.check(self.history.totals, self.steps)
            self.should_stop |= budget.is_reached
        row = self._row(step, remaining_seconds) if is_log_step else None
        self._recorder.enter(before)
        return row

    def row_now(self, step: int, remaining_seconds: Callable[[float], float]) -> Metrics | None:
        """Makes this a log step, for a framework that also logs off the agreed beat. Every rank must call it."""
        self._share(self._recorder.take())
        return self._row(step, remaining_seconds)

    # Checkpoints and the end

    def totals_now(self) -> Totals:
        """Exact totals between log steps. Every rank must call it, or those that do wait for a while in vain."""
        totals = self._messages.attempt("Summing totals for a checkpoint", self._totals_now)
        return self.history.totals if totals is None else totals

    def finish(self, step: int, failed: bool) -> Metrics | None:
        """Returns the last row, if steps have run since the one before.

        After a failure the other ranks may be anywhere, so nothing is exchanged with them.
        """
        self._batches.abandon()
        self._patches.undo()
        if self._job.ranks.world_size == 1 or not failed:
            self._messages.attempt("Counting the last steps", self._share_last_steps)
        unlogged = self.history.unlogged
        if unlogged and (unlogged.all_steps.steps or unlogged.all_steps.counts):
            return self._messages.attempt("Working out the metrics", self._next_row, step)
        return None

    def summary(self, is_finished: bool = True) -> RunSummary | None:
        """As of the last exchange. None if no step has been counted."""
        if not self.history.run or not self.history.run.all_steps.steps:
            return None
        predictor = self._batches.predictor
        summary = summarize(
            self.history,
            self.setup,
            self.headline_unit,
            predictor.observations(self._observed_steps) if predictor else Observations(),
            self._gauges.device.tensor_cores,
            self._diagnosis.evidence(),
            list(self._messages.notes.values()),
        )
        if not self._recorder.clock.times_phases:
            summary = without_breakdown(summary)
        return replace(summary, run_id=self._run_id, is_finished=is_finished)

    def catch_up(self) -> None:
        """Brings the summary up to the last step that has ended, unless that would take the other ranks."""
        if self._job.ranks.world_size == 1 and self._recorder.has_untaken_steps:
            self._share(self._recorder.take())

    def knowledge_for_next_run(self) -> Knowledge | None:
        counter, predictor = self._batches.counter, self._batches.predictor
        if counter is None or predictor is None or self.steps > _SHORT_RUN:
            return None
        return Knowledge(list(self._job.model.modules()), counter, predictor)

    def _share(self, records: list[StepRecord]) -> Any:
        if self._batches.predictor:
            self._messages.attempt("Observing FLOPs", note_pace, self._batches.predictor, records)
        return self._exchange.share(records, self._rank_state())

    def _share_last_steps(self) -> None:
        records = [*self._recorder.take(), self._recorder.tail()]
        self._custom.report_units_never_given()
        if self._batches.predictor:
            self._batches.predictor.report_unexplained_steps()
        if not self._job.is_training:
            records = as_one_second_and_the_rest(records)
        together = self._exchange.all_ranks_are_at(self.steps if self._job.is_training else 0)
        if not together:
            self._messages.say("The last steps are not counted", "the ranks did not all finish at the same step")
        self._messages.flush()
        if together:
            self._exchange.share(records, self._rank_state())

    def _row(self, step: int, remaining_seconds: Callable[[float], float]) -> Metrics | None:
        self._diagnosis.warn_of_slowdown()
        self._messages.flush()
        return self._messages.attempt("Working out the metrics", self._next_row, step, remaining_seconds)

    def _next_row(self, step: int, remaining_seconds: Callable[[float], float] | None = None) -> Metrics:
        row = self.history.next_row(step)
        if not self._recorder.clock.times_phases:
            row.pop("time/data_wait_fraction", None)
        if remaining_seconds and "time/step_sec" in row:
            step_seconds = row["time/step_sec"] * (1 + self.history.pause_ratio())
            remaining = remaining_seconds(step_seconds)
            if self._budget:
                remaining = min(remaining, self._budget.steps_left(self.history.totals, self.steps) * step_seconds)
            if remaining < math.inf:
                row["time/remaining_sec"] = remaining
        return row

    def _look_for_lost_totals(self, budget: Budget) -> None:
        """Something has just gone wrong on this rank, and the next exchange may be far off."""
        counts = self._recorder.untaken().counts
        for name in budget.limits:
            if self._batches.has_lost_flops if name == "flops" else math.isnan(counts.get(name, 0)):
                budget.report_unknown(name)
        self._messages.flush()
        self._notes_seen = len(self._messages.notes)

    def _totals_now(self) -> Totals:
        unshared = self._recorder.untaken()  # first, since reading the steps adds to the FLOP total
        return self._exchange.totals_now(unshared, self._rank_state())

    def _benchmark(self, step: int, wanted_steps: int) -> None:
        """All ranks must agree on which steps were measured, so each is exchanged, outside the measured time."""
        before = self.enter(Phase.WARMUP)
        interval, table = self._share(self._recorder.take()), self.history.benchmark
        if interval and interval.measured_steps and len(table) < wanted_steps:
            figures = self._messages.attempt("Working out the metrics", self.history.figures, interval)
            table.append({"step": step, **(figures or {})})
        self.should_stop |= self._job.ranks.any(len(table) >= wanted_steps)
        self.enter(before)

    def _rank_state(self) -> RankState:
        return self._messages.attempt("Reading the device", self._read_rank_state) or RankState()

    def _read_rank_state(self) -> RankState:
        batches = self._batches
        return self._diagnosis.complete(self._gauges.rank_state(batches.total_flops, batches.checksums))

    # Set-up

    def _make_recorder(self, clock: Clock) -> Recorder:
        units, world_size = self.history.units, self._job.ranks.world_size
        return Recorder(clock, self._machine.host_seconds, self._batches.read, units, world_size, self._messages)

    def _on_compile(self, _: Any) -> None:
        self._compiled = True
        if self._batches.predictor:
            self._batches.predictor.probes.keep_out_of_compiled_code()
