"""The engine's front door. It sets up one run, and at log steps turns what was tracked into rows and a summary."""

import math
import uuid
from collections.abc import Callable
from dataclasses import replace

from lightning_throughput._torch import backward, compiler
from lightning_throughput.counting.custom import CustomCounts
from lightning_throughput.counting.sharing import Checksums
from lightning_throughput.engine.batch_reader import BatchReader
from lightning_throughput.engine.budget import Budget
from lightning_throughput.engine.diagnosis import Diagnosis
from lightning_throughput.engine.exchange import Exchange
from lightning_throughput.engine.gauges import Gauges
from lightning_throughput.engine.history import History
from lightning_throughput.engine.interval import Interval
from lightning_throughput.engine.job import Job, Knowledge
from lightning_throughput.engine.learners import Learners
from lightning_throughput.engine.metrics import Metrics
from lightning_throughput.engine.recorder import Recorder
from lightning_throughput.engine.records import MONITOR, Phase, RankState, StepRecord, as_one_second_and_the_rest
from lightning_throughput.engine.step_reader import StepReader
from lightning_throughput.engine.tracker import StepTracker
from lightning_throughput.flops.predict.costs import Observations
from lightning_throughput.hardware.clock import Clock, HostClock
from lightning_throughput.hardware.machine import Machine
from lightning_throughput.messages import Messages
from lightning_throughput.options import Options
from lightning_throughput.patching import Patches
from lightning_throughput.report.data import Setup
from lightning_throughput.report.summarize import summarize, without_breakdown
from lightning_throughput.report.summary import RunSummary
from lightning_throughput.units import Totals, all_units

# An evaluation of at most so many batches hands what it has learnt to the next, so that not each one is observed.
_SHORT_RUN = 16


class Monitor:
    """Measures one run on one rank. It calls no framework.

    An integration tells `tracker` what the loop is doing, and calls `after_step` after each batch that ends a step.
    No method raises, and a rank on which something has failed still takes its part in every collective.
    """

    def __init__(self, job: Job, options: Options, messages: Messages, machine: Machine) -> None:
        self._job, self._options, self._messages, self._machine = job, options, messages, machine
        self._patches = Patches()
        self._run_id = uuid.uuid4().hex[:12]
        self.host_seconds = machine.host_seconds
        self.history = History(job.totals, all_units(job.agreement.units), options.window)
        self._exchange = Exchange(job.ranks, self.history, job.ranks_per_batch, messages)

        self._budget = None
        if job.agreement.stop_at and job.is_training:
            self._budget = Budget(job.agreement.stop_at, job.totals, job.ranks, messages)
        self._notes_seen = 0
        self.should_stop = bool(self._budget and self._budget.is_reached)  # the same on every rank
        # After other steps, `after_step` has nothing to do.
        has_duty_at_every_step = self._budget or job.agreement.benchmark_steps
        self.steps_between_duties = 1 if has_duty_at_every_step else max(job.agreement.log_every_n_steps, 1)

        self._gauges = Gauges(job, options, messages, machine, self._patches)
        self._checksums = Checksums(job.ranks.world_size)
        self._custom = CustomCounts(options, job.agreement.units, messages)
        self._learners = Learners(job, options, self._gauges.speedup, machine, messages)
        self._patches.on_undo(self._learners.close)
        self._reader = BatchReader(
            options, self._custom, self._learners, self._gauges.peak_flops, job.ranks_per_batch, messages
        )
        recorder = messages.attempt("Reading the device", lambda: self._make_recorder(machine.clock(job.device)))
        self._recorder = recorder or self._make_recorder(HostClock())
        self._diagnosis = Diagnosis(job, self._recorder, messages, machine, self._patches)
        self.tracker = StepTracker(
            self._recorder,
            self._learners,
            self._custom,
            self._checksums,
            self._diagnosis,
            job.ranks.world_size,
            messages,
        )
        messages.attempt("Noticing compilation", compiler.on_compile, self.tracker.note_compilation, self._patches)
        note_inputs = self.tracker.note_pass_with_inputs
        messages.attempt("Following backward passes", backward.follow_passes_with_inputs, note_inputs, self._patches)

    @property
    def steps(self) -> int:
        return self._recorder.steps

    @property
    def setup(self) -> Setup:
        device = self._gauges.device
        peak_flops = device.peak.flops if device.peak else None
        predictor, devices = self._learners.predictor, self._job.ranks.world_size
        bits = predictor.costs.bits if predictor else None
        precision = self._job.precision or (f"{bits}-bit" if bits else "")
        return Setup(device.name, devices, peak_flops, device.peak_source, self._options.flops_source, precision)

    @property
    def headline_unit(self) -> str:
        if self._job.agreement.units:
            return self._job.agreement.units[0]
        totals, counter = self.history.totals, self._learners.counter
        if totals.get("tokens") and not (counter and counter.text_is_only_a_condition):
            return "tokens"
        return "frames" if totals.get("frames") else "samples"

    # Log steps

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
        self.tracker.abandon_batch()
        self._patches.undo()
        if self._job.ranks.world_size == 1 or not failed:
            self._messages.attempt("Counting the last steps", self._share_last_steps)
        unlogged = self.history.unlogged
        if unlogged and (unlogged.all_steps.steps or unlogged.all_steps.counts):
            return self._messages.attempt("Working out the metrics", self._next_row, step)
        return None

    def summary(self, is_finished: bool = True) -> RunSummary | None:
        """As of the last exchange. None if no step has been counted, or of an evaluation if none has been measured."""
        run = self.history.run
        if not run or not (run.all_steps.steps if self._job.is_training else run.measured.steps):
            return None
        predictor = self._learners.predictor
        summary = summarize(
            self.history,
            self.setup,
            self.headline_unit,
            predictor.costs.observations(self.tracker.observed_steps) if predictor else Observations(),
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
        counter, predictor = self._learners.counter, self._learners.predictor
        if counter is None or predictor is None or self.steps > _SHORT_RUN:
            return None
        return Knowledge(list(self._job.model.modules()), counter, predictor)

    def _share(self, records: list[StepRecord]) -> Interval | None:
        self._messages.attempt("Observing FLOPs", self._learners.note_pace, records)
        return self._exchange.share(records, self._rank_state())

    def _share_last_steps(self) -> None:
        records = [*self._recorder.take(), self._recorder.tail()]
        self._custom.report_units_never_given()
        if self._learners.predictor:
            self._learners.predictor.report_doubts()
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
            if self._reader.has_lost_flops if name == "flops" else math.isnan(counts.get(name, 0)):
                budget.report_unknown(name)
        self._messages.flush()
        self._notes_seen = len(self._messages.notes)

    def _totals_now(self) -> Totals:
        unshared = self._recorder.untaken()  # first, since reading the steps adds to the FLOP total
        return self._exchange.totals_now(unshared, self._rank_state())

    def _benchmark(self, step: int, wanted_steps: int) -> None:
        """All ranks must agree on which steps were measured, so each is exchanged, outside the measured time."""
        before = self._recorder.enter(Phase.WARMUP)
        interval, table = self._share(self._recorder.take()), self.history.benchmark
        if interval and interval.measured_steps and len(table) < wanted_steps:
            figures = self._messages.attempt("Working out the metrics", self.history.figures, interval)
            table.append({"step": step, **(figures or {})})
        self.should_stop |= self._job.ranks.any(len(table) >= wanted_steps)
        self._recorder.enter(before)

    def _rank_state(self) -> RankState:
        return self._messages.attempt("Reading the device", self._read_rank_state) or RankState()

    def _read_rank_state(self) -> RankState:
        return self._diagnosis.complete(self._gauges.rank_state(self._reader.total_flops, self._checksums))

    # Set-up

    def _make_recorder(self, clock: Clock) -> Recorder:
        units, world_size = self.history.units, self._job.ranks.world_size
        reader = StepReader(clock, self._reader.read)
        return Recorder(clock, self._machine.host_seconds, reader, units, world_size, self._messages)
