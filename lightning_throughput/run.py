"""One `fit`, `validate`, `test` or `predict` on one rank: from the meter, through the collective, to the outputs."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, TypeVar

import torch

from lightning_throughput import metrics, record
from lightning_throughput._torch import compiler
from lightning_throughput.adapter import Loop
from lightning_throughput.batches.counts import Counter
from lightning_throughput.books import Books
from lightning_throughput.flops.estimator import Estimator
from lightning_throughput.hardware.clock import clock_for
from lightning_throughput.hardware.device import Device, find_device
from lightning_throughput.hardware.telemetry import Readings, Telemetry
from lightning_throughput.history import History
from lightning_throughput.meter import Meter
from lightning_throughput.metrics import Interval, Totals
from lightning_throughput.notes import Notes
from lightning_throughput.options import Options
from lightning_throughput.outputs import Outputs
from lightning_throughput.patching import Patches
from lightning_throughput.ranks import Ranks
from lightning_throughput.record import CHECKPOINT, DATA_WAIT, FORWARD, OTHER, WARMUP, RankState, Row
from lightning_throughput.report.account import summarize
from lightning_throughput.report.summary import RunSummary, Setup
from lightning_throughput.tally import Tally

T = TypeVar("T")


class Run:
    """Whatever fails on this rank, it still takes its part in every collective."""

    def __init__(self, loop: Loop, options: Options, totals: Totals, said: dict[str, str]) -> None:
        self.loop, self._options = loop, options
        self._ranks = Ranks(loop.rank, loop.world_size, loop.device)
        self.notes = notes = Notes(said, loop.rank == 0, self._ranks.claim)
        self.history = History(totals, options.window)
        self._outputs = Outputs(loop, notes, options.verbose)
        self._log_every = options.log_every_n_steps or loop.log_every_n_steps
        self._stack = ExitStack()
        self._step_ran = False
        self._ended_a_step: bool | None = None  # None until the batch has ended
        self._saving: Totals | None = None

        found = self._try("Finding the device", find_device, loop.device, options.peak_flops, loop.uses_bf16)
        self._device = found or Device(str(loop.device))
        if found and found.peak is None:
            remedy = 'Pass peak_flops=<FLOP/s of one device>, or "measure" to time a large matmul'
            notes.say("MFU is absent", f"{found.name} has no rated peak. {remedy}")
        self._telemetry = self._try("Reading NVML", self._start_telemetry)
        observes = not options.flops and not options.flops_per_token
        estimator = self._try("Observing FLOPs", Estimator, loop.module, notes) if observes else None
        patches = Patches()
        self._stack.callback(patches.undo)
        self._try("Noticing compilation", compiler.on_compile, self._compiling, patches)
        hints = loop.hints()
        if options.pad_token_id is not None or options.flops_per_token:
            hints = replace(hints, reads_text=True)
        counter = Counter(hints, options.pad_token_id)
        self._tally = Tally(options, counter, estimator, notes)
        books = Books(self._tally, options, self._device.peak, loop.sharing, notes)
        self._meter = Meter(clock_for(loop.device), self._tally, books, loop.world_size, loop.device.type != "cpu")
        self.enter = self._meter.enter
        loop.instrument(self, self._stack, notes)

    @property
    def setup(self) -> Setup:
        device, options = self._device, self._options
        source = "flops=" if options.flops else "flops_per_token=" if options.flops_per_token else "observation"
        return Setup(device.name, self.loop.world_size, device.peak and device.peak.flops, device.peak_source, source)

    def start_batch(self, batch: Any) -> None:
        self._tally.abandon()
        self._step_ran = False
        self.enter(FORWARD)
        if not self.loop.fetches_in_step and (parts := self.loop.parts(batch)):
            self._tally.hold(batch, parts)

    def fetched(self, batch: Any) -> None:
        if batch is not None:
            self._try("Counting", lambda: self._tally.hold(batch, self.loop.parts(batch)))
            self._tally.watch(self._meter.steps)

    def run_step(self, step: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        self._tally.watch(self._meter.steps)
        try:
            result = step(*args, **kwargs)
        finally:
            self._tally.unwatch()
            self.enter(OTHER)
        self._step_ran = True
        return result

    def end_batch(self) -> None:
        ended_a_step = self._end_step()
        self._step_ran, self._ended_a_step = False, None
        if self.loop.stage != "fit":
            self.enter(DATA_WAIT)
        elif ended_a_step:
            logs = self._log_every and (self.loop.step + 1) % self._log_every == 0
            if self._options.benchmark_steps:
                self._benchmark_step(self._options.benchmark_steps)
            elif logs:
                self._exchange(self._meter.take())
            if logs:
                self.notes.flush()
                self._log(self.loop.step, self._remaining_seconds)

    def _end_step(self) -> bool:
        if self._ended_a_step is None:
            self._ended_a_step = not self.loop.is_accumulating()
            self._meter.end_batch(self._ended_a_step)
        return self._ended_a_step

    def save_checkpoint(self, save: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        if self._step_ran:  # a callback ahead of ours is saving
            self._try("Measuring", self._end_step)
        before = self.enter(CHECKPOINT)
        if not self.loop.interrupted:
            self._saving = self._try("Summing totals for a checkpoint", self._totals_now)
        try:
            return save(*args, **kwargs)
        finally:
            self._saving = None
            self.enter(before)

    def totals_to_save(self) -> Totals:
        """Outside a save that all ranks take part in, these are the totals of the last log step."""
        return self._saving or (self._totals_now() if self.loop.world_size == 1 else self.history.totals)

    def finish(self, failed: bool) -> RunSummary | None:
        """After a failure other ranks may be anywhere, so nothing is exchanged with them."""
        self._stack.close()
        self._tally.abandon()
        if self.loop.world_size == 1 or not failed:
            rows = [*self._meter.take(), self._meter.tail()]
            if self._all_ranks_finished():
                self._exchange(rows if self.loop.stage == "fit" else record.one_second_and_the_rest(rows))
        history, unlogged = self.history, self.history.unlogged
        step = max(self.loop.step - 1, 0)
        if unlogged and (unlogged.total("steps") or unlogged.total("samples")):
            self._log(step, lambda step_seconds: math.inf)
        if not history.run or not history.run.total("steps"):
            return None
        estimator = self._tally.estimator
        float32_share = estimator.float32_share if estimator and self._device.tensor_cores else 0.0
        summary = replace(
            summarize(history, self.setup, float32_share, self._ranks.host_of),
            observed_steps=estimator.observed_steps if estimator else 0,
            flops_spread=estimator.spread if estimator else 0.0,
            notes=list(self.notes.said.values()),
        )
        if self.loop.stage == "fit":
            self._outputs.write_summary(summary, step)
        return summary

    def _all_ranks_finished(self) -> bool:
        steps = self._meter.steps if self.loop.stage == "fit" else 0
        sums = self._ranks.meet("end", [steps, steps**2])
        together = sums is not None and int(sums[0]) ** 2 == self.loop.world_size * int(sums[1])  # only if all agree
        if not together:
            self.notes.say("The last steps are not counted", "the ranks did not all finish at the same step")
        self.notes.flush()
        return together

    def _totals_now(self) -> Totals:
        sums = self._ranks.meet("checkpoint", self._meter.untaken())
        if sums is None:
            self.notes.say("A checkpoint holds the totals of the last log step", "not every rank came to save it")
            return self.history.totals
        return metrics.add_totals(
            self.history.totals, metrics.job_counts(sums, self.loop.world_size, self.loop.sharing)
        )

    def _exchange(self, rows: list[Row]) -> Interval:
        job = self._ranks.combine(rows, self._try("Reading the device", self._rank_state) or RankState())
        interval = metrics.reduce_record(job, self.loop.sharing)
        self.history.add(interval, job.ranks)
        return interval

    def _log(self, step: int, remaining_seconds: Callable[[float], float]) -> None:
        row = self.history.next_row(step)
        if "time/step_sec" in row and (remaining := remaining_seconds(row["time/step_sec"])) < math.inf:
            row["time/remaining_sec"] = remaining
        self._outputs.write_row(row, step)

    def _remaining_seconds(self, step_seconds: float) -> float:
        by_steps = self.loop.steps_left(self._meter.steps) * step_seconds * (1 + self.history.pause_ratio())
        return min(by_steps, self.loop.seconds_left())

    def _benchmark_step(self, wanted: int) -> None:
        """All ranks must agree on which steps were measured, so each is exchanged, outside the measured time."""
        before = self.enter(WARMUP)
        interval, table = self._exchange(self._meter.take()), self.history.benchmark
        if interval.measured_steps and len(table) < wanted:
            table.append({"step": self.loop.step, **self.history.figures(interval)})
        if len(table) >= wanted:
            self.loop.stop()
        self.enter(before)

    def _rank_state(self) -> RankState:
        device, peak = self.loop.device, self._device.peak
        memory = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else math.nan
        readings = self._telemetry.read() if self._telemetry else Readings()
        return RankState(peak.flops if peak else math.nan, memory, *readings)

    def _start_telemetry(self) -> Telemetry | None:
        if self._device.nvml_handle is None:
            return None
        telemetry = Telemetry(self._device.nvml_handle)
        telemetry.start()
        self._stack.callback(telemetry.stop)
        return telemetry

    def _compiling(self, _: Any) -> None:
        self._tally.compiled = True

    def _try(self, what: str, function: Callable[..., T], *args: Any) -> T | None:
        try:
            return function(*args)
        except Exception as error:
            self.notes.failed(what, error)
            return None
