"""The engine's front door. An integration tells it what the loop is doing, and delivers the metrics that it returns."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from lightning_throughput._torch import compiler, dispatch
from lightning_throughput.counting.counter import Counter
from lightning_throughput.counting.custom import CustomCounts
from lightning_throughput.counting.hints import model_hints
from lightning_throughput.counting.sharing import Checksums
from lightning_throughput.engine.agreement import Agreement
from lightning_throughput.engine.exchange import Exchange
from lightning_throughput.engine.history import History
from lightning_throughput.engine.metrics import Metrics
from lightning_throughput.engine.micro_batches import MicroBatches
from lightning_throughput.engine.ranks import Ranks
from lightning_throughput.engine.recorder import WARMUP_STEPS, Recorder
from lightning_throughput.engine.records import Phase, RankState, StepRecord, as_one_second_and_the_rest
from lightning_throughput.flops.predict.predictor import Observations, Predictor
from lightning_throughput.hardware.clock import HostClock
from lightning_throughput.hardware.device import Device
from lightning_throughput.hardware.machine import Machine
from lightning_throughput.hardware.telemetry import Readings
from lightning_throughput.messages import Messages
from lightning_throughput.options import Options
from lightning_throughput.patching import Patches
from lightning_throughput.report.data import Setup
from lightning_throughput.report.summarize import summarize
from lightning_throughput.report.summary import RunSummary
from lightning_throughput.units import Totals, all_units

# So that a run of ten steps has rates, the tenth is not observed if all before it may have been.
_STEP_KEPT_FOR_RATES = 9


# An evaluation of at most so many batches hands what it has learnt to the next, so that not each one is observed.
_SHORT_RUN = 16


class Knowledge(NamedTuple):
    """What a short evaluation has learnt of a model."""

    modules: list[torch.nn.Module]
    counter: Counter
    predictor: Predictor


@dataclass(frozen=True)
class Job:
    """What the integration knows of a run before it starts."""

    model: torch.nn.Module
    device: torch.device
    ranks: Ranks
    agreement: Agreement
    framework: str = "lightning"  # or "fabric", "transformers" or "torch". Advice is given in its terms
    is_training: bool = True
    ranks_per_batch: int = 1  # how many ranks the framework gives the same batch
    uses_bf16: bool = False
    loaders: Sequence[Any] = ()
    totals: Totals = field(default_factory=dict)  # of the runs before this one
    knowledge: Knowledge | None = None


class Monitor:
    """Measures one run on one rank. It calls no framework.

    For each batch, call `begin_batch`, `start_model`, `stop_model` and `end_batch`, and `enter` whenever the phase
    changes. After a batch that ends a step, call `after_step`. None of these raises, and a rank on which something has
    failed still takes its part in every collective.
    """

    def __init__(self, job: Job, options: Options, messages: Messages, machine: Machine) -> None:
        self._job, self._options, self._messages, self._machine = job, options, messages, machine
        self._patches = Patches()
        units = all_units(job.agreement.units)
        self.history = History(job.totals, units, options.window)
        self._exchange = Exchange(job.ranks, self.history, job.ranks_per_batch, messages)
        self._compiled = False
        self._step_is_disturbed = self._step_is_observed = False
        self._observed_steps = 0
        self._has_measured_a_step = False
        self.benchmark_is_done = False

        attempt = messages.attempt
        self._device = attempt("Finding the device", self._find_device) or Device(str(job.device))
        self._peak_flops = self._device.peak.flops if self._device.peak else math.nan
        self._telemetry = attempt("Reading NVML", machine.telemetry, self._device)
        if self._telemetry:
            self._patches.on_undo(self._telemetry.stop)
        attempt("Noticing compilation", compiler.on_compile, self._on_compile, self._patches)
        self._custom = CustomCounts(options, job.agreement.units, messages)
        counter, predictor = self._known_or_new()
        if predictor:
            self._patches.on_undo(predictor.close)
        self._batches = MicroBatches(
            options,
            self._custom,
            counter,
            predictor,
            self._peak_flops,
            job.ranks_per_batch,
            Checksums(job.ranks.world_size),
            messages,
        )
        self._recorder = attempt("Reading the device", self._make_recorder) or Recorder(
            HostClock(), self._batches.read, units, job.ranks.world_size, messages
        )

    @property
    def steps(self) -> int:
        return self._recorder.steps

    @property
    def setup(self) -> Setup:
        device = self._device
        peak_flops = device.peak.flops if device.peak else None
        return Setup(
            device.name, self._job.ranks.world_size, peak_flops, device.peak_source, self._options.flops_source
        )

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
        return self._recorder.enter(phase)

    def begin_batch(self) -> None:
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

    def begin_backward(self, loss: torch.Tensor) -> Phase:
        self._batches.before_backward(loss)
        return self.enter(Phase.BACKWARD)

    def stop_model(self) -> None:
        self._batches.stop_model()
        self._recorder.enter(Phase.OTHER)

    def count(self, counts: Mapping[str, Any]) -> None:
        """The step's own counts, which replace ours of the same names."""
        self._batches.count(counts)

    def end_batch(self, ends_step: bool) -> None:
        self._recorder.enter(Phase.OTHER)
        micro_batch = self._batches.end(self._compiled)
        self._compiled = False
        if micro_batch:
            self._recorder.add(micro_batch)
            if micro_batch.disturbed:
                # Learning from an observed step takes time, which belongs to that step and not to the next.
                self._recorder.enter(Phase.WARMUP)
                self._recorder.enter(Phase.OTHER)
                self._step_is_disturbed = True
                self._step_is_observed |= micro_batch.was_observed
        if ends_step:
            if self._recorder.steps >= WARMUP_STEPS and not self._step_is_disturbed:
                self._has_measured_a_step = True
            self._observed_steps += self._step_is_observed
            self._step_is_disturbed = self._step_is_observed = False
            self._recorder.end_step()

    def after_step(self, step: int, remaining_seconds: Callable[[float], float]) -> Metrics | None:
        """Returns the metrics at a log step. `step` is on the loggers' x-axis, and the same on every rank.

        `remaining_seconds` gets the seconds that a step takes, pauses included.
        """
        agreement = self._job.agreement
        is_log_step = agreement.log_every_n_steps > 0 and (step + 1) % agreement.log_every_n_steps == 0
        if agreement.benchmark_steps:
            self._benchmark(step, agreement.benchmark_steps)
        elif is_log_step:
            self._share(self._recorder.take())
        if not is_log_step:
            return None
        self._messages.flush()
        return self._messages.attempt("Working out the metrics", self._next_row, step, remaining_seconds)

    def row_now(self, step: int, remaining_seconds: Callable[[float], float]) -> Metrics | None:
        """Makes this a log step, for a framework that also logs off the agreed beat. Every rank must call it."""
        self._share(self._recorder.take())
        self._messages.flush()
        return self._messages.attempt("Working out the metrics", self._next_row, step, remaining_seconds)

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
            return self._messages.attempt("Working out the metrics", self.history.next_row, step)
        return None

    def summary(self) -> RunSummary | None:
        """None if no step has been counted."""
        if not self.history.run or not self.history.run.all_steps.steps:
            return None
        predictor = self._batches.predictor
        return summarize(
            self.history,
            self.setup,
            self.headline_unit,
            predictor.observations(self._observed_steps) if predictor else Observations(),
            self._device.tensor_cores,
            self._job.ranks.host_of,
            list(self._messages.notes.values()),
        )

    def knowledge_for_next_run(self) -> Knowledge | None:
        counter, predictor = self._batches.counter, self._batches.predictor
        if counter is None or predictor is None or self.steps > _SHORT_RUN:
            return None
        return Knowledge(list(self._job.model.modules()), counter, predictor)

    def _share(self, records: list[StepRecord]) -> Any:
        if self._batches.predictor:
            self._messages.attempt("Observing FLOPs", self._note_pace, self._batches.predictor, records)
        return self._exchange.share(records, self._rank_state())

    @staticmethod
    def _note_pace(predictor: Predictor, records: list[StepRecord]) -> None:
        for record in records:
            if record.is_measured and record.flops.model > 0:
                seconds = record.seconds_in(Phase.FORWARD) + record.seconds_in(Phase.BACKWARD)
                predictor.schedule.note_pace(seconds / record.flops.model)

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

    def _next_row(self, step: int, remaining_seconds: Callable[[float], float]) -> Metrics:
        row = self.history.next_row(step)
        if "time/step_sec" in row:
            remaining = remaining_seconds(row["time/step_sec"] * (1 + self.history.pause_ratio()))
            if remaining < math.inf:
                row["time/remaining_sec"] = remaining
        return row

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
        self.benchmark_is_done = self._job.ranks.any(len(table) >= wanted_steps)
        self.enter(before)

    def _rank_state(self) -> RankState:
        return self._messages.attempt("Reading the device", self._read_rank_state) or RankState()

    def _read_rank_state(self) -> RankState:
        readings = self._telemetry.read() if self._telemetry else Readings()
        checksums = self._batches.checksums
        return RankState(
            peak_flops=self._peak_flops,
            total_flops=self._batches.total_flops,
            memory_bytes=self._machine.peak_memory_bytes(self._job.device),
            watts=readings.watts,
            joules=readings.joules,
            throttle_loss=readings.throttle_loss,
            batch_checksum=checksums.batch,
            input_checksum=checksums.model_input,
            input_share=checksums.input_share,
        )

    # Set-up

    def _find_device(self) -> Device:
        device = self._machine.device(self._job.device, self._options.peak_flops, self._job.uses_bf16)
        if device.peak is None:
            remedy = 'Pass peak_flops=<FLOP/s of one device>, or "measure" to time a large matmul'
            self._messages.say("MFU is absent", f"{device.name} has no rated peak. {remedy}")
        return device

    def _known_or_new(self) -> tuple[Counter | None, Predictor | None]:
        known = self._job.knowledge
        if known and known.modules == list(self._job.model.modules()):
            known.predictor.begin_another_run(self._messages)
            return known.counter, known.predictor
        attempt = self._messages.attempt
        return attempt("Counting", self._make_counter), attempt("Observing FLOPs", self._make_predictor)

    def _make_counter(self) -> Counter:
        return Counter(model_hints(self._job.model, self._job.loaders, self._options), self._options)

    def _make_predictor(self) -> Predictor | None:
        if self._options.flops or self._options.flops_per_token:
            return None
        if cause := dispatch.why_not_observe():
            self._messages.say("FLOPs and MFU are absent", f"{cause}. Pass flops= or flops_per_token=")
            return None
        return Predictor(self._job.model, self._speedup, self._machine.host_seconds, self._messages)

    def _speedup(self, bits: int) -> float:
        return self._device.peak.speedup(bits) if self._device.peak else 1.0

    def _make_recorder(self) -> Recorder:
        clock = self._machine.clock(self._job.device)
        return Recorder(clock, self._batches.read, self.history.units, self._job.ranks.world_size, self._messages)

    def _on_compile(self, _: Any) -> None:
        self._compiled = True
        if self._batches.predictor:
            self._batches.predictor.probes.keep_out_of_compiled_code()
