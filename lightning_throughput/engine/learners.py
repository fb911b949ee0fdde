"""The two parts that learn from observed steps: the counter, and the predictor of FLOPs."""

from collections.abc import Callable, Container
from typing import NamedTuple

from lightning_throughput._torch import dispatch
from lightning_throughput.counting.counter import Counter
from lightning_throughput.counting.fields import Batch, Path
from lightning_throughput.counting.grid import Grid
from lightning_throughput.counting.hints import model_hints
from lightning_throughput.counting.loss import Sum
from lightning_throughput.counting.sharing import Checksums
from lightning_throughput.engine.job import Job
from lightning_throughput.engine.micro_batch import MicroBatch
from lightning_throughput.engine.records import BACKWARD, FORWARD, StepRecord
from lightning_throughput.flops.predict.predictor import Predictor
from lightning_throughput.hardware.machine import Machine
from lightning_throughput.messages import Messages
from lightning_throughput.options import Options


class Notes(NamedTuple):
    """What the tracker has seen of a micro-batch."""

    parts: list[Batch]
    sums: list[Sum]  # of its losses
    backwards: int
    activity: int | None  # how much autograd it built and ran. None if the model never started
    compiled: bool
    counting_failed: bool


class Learners:
    """Each is None if it cannot be set up. There is no predictor either if the user gives the FLOPs."""

    def __init__(
        self, job: Job, options: Options, speedup: Callable[[int], float], machine: Machine, messages: Messages
    ) -> None:
        self._messages = messages
        self.counter: Counter | None = None
        self.predictor: Predictor | None = None
        self.predictor_has_failed = False
        self.unread_lists: Container[Path] = ()  # of a batch, which need not be taken apart

        known, attempt = job.knowledge, messages.attempt
        if known and known.modules == list(job.model.modules()):
            known.predictor.begin_another_run(messages)
            self.counter, self.predictor = known.counter, known.predictor
        else:
            self.counter = attempt("Counting", lambda: Counter(model_hints(job.model, job.loaders, options), options))
            if self._should_observe(options):
                arguments = job.model, self.counter, speedup, machine.host_seconds, messages
                self.predictor = attempt("Observing FLOPs", Predictor, *arguments)
        self._prepare_next_batch()

    def close(self) -> None:
        if self.predictor:
            self.predictor.close()

    def begin_epoch(self) -> None:
        if self.predictor:
            self._messages.attempt("Observing FLOPs", self.predictor.check_weights)

    def begin_observed(self, checksums: Checksums) -> None:
        if self.counter and self.predictor and self.predictor.observer:
            witness = self.predictor.probes.listener = self.counter.begin_observed(checksums)
            self.predictor.observer.on_lookup = witness.looked_up

    def stop_observing(self, parts: list[Batch]) -> None:
        try:
            if self.predictor:
                self.predictor.stop_observing(parts)
        except Exception as error:
            self.stop_predicting(error)

    def end_as_before(
        self, batch: MicroBatch | None, parts: list[Batch], sums: list[Sum], activity: int | None
    ) -> bool:
        """The usual end. Returns False, having done nothing, unless a settled micro-batch has made the same calls."""
        counter, predictor = self.counter, self.predictor
        if batch is None or counter is None or activity is None or len(parts) != 1:
            return False
        if counter.trained_embeddings and not counter.tap.calls:
            return False
        if predictor:
            batch.estimate = predictor.end_as_before(activity)
            if batch.estimate is None:
                return False
        try:
            batch.pending = counter.end(parts, batch.estimate or parts[0].signature, sums)
        except Exception as error:
            self._messages.failed("Counting", error)
        return True

    def end(self, batch: MicroBatch, notes: Notes, checksums: Checksums) -> None:
        """Values are copied after the step, which may have masked labels in place."""
        predictor = self.predictor if notes.activity is not None else None
        grids: list[Grid] = []
        if self.counter and not notes.counting_failed:
            try:
                grids = _end_counting(self.counter, predictor, batch, notes, checksums)
            except Exception as error:
                self._messages.failed("Counting", error)
        if predictor:
            try:
                activity = None if notes.compiled else notes.activity  # compiling builds more
                batch.estimate = predictor.end(
                    notes.parts, grids, activity, self.counter.tapped if self.counter else ()
                )
            except Exception as error:
                self.stop_predicting(error)
        self._prepare_next_batch()

    def abandon(self) -> None:
        """Forget a micro-batch that began and never ended."""
        if self.predictor:
            self.predictor.abandon()
        self._prepare_next_batch()

    def stop_predicting(self, error: Exception) -> None:
        """The predictor may be in no state to go on."""
        self._messages.failed("Observing FLOPs", error)
        self._messages.attempt("Observing FLOPs", self.close)
        self.predictor, self.predictor_has_failed = None, True

    def note_pace(self, records: list[StepRecord]) -> None:
        """Tells the predictor how long a FLOP took, since a lasting change may be work that it does not see."""
        if self.predictor:
            paces = [
                (record.seconds_in(FORWARD) + record.seconds_in(BACKWARD)) / record.flops.model
                for record in records
                if record.is_measured and record.flops.model > 0
            ]
            self.predictor.schedule.note_paces(paces)

    def _should_observe(self, options: Options) -> bool:
        if options.flops or options.flops_per_token:
            return False
        if cause := dispatch.why_not_observe():
            self._messages.say("FLOPs and MFU are absent", f"{cause}. Pass flops= or flops_per_token=")
        return not cause

    def _prepare_next_batch(self) -> None:
        """With what this one may have taught."""
        if self.counter:
            self.counter.reset()
        if self.predictor:
            self.predictor.probes.listener = self.counter.tap if self.counter else None
            self.unread_lists = self.predictor.batch_use.unread_lists


def _end_counting(
    counter: Counter, predictor: Predictor | None, batch: MicroBatch, notes: Notes, checksums: Checksums
) -> list[Grid]:
    """Returns the grids of an observed micro-batch."""
    parts = notes.parts
    grids: list[Grid] = []
    if predictor and predictor.probing.passed_by(counter.trained_embeddings, notes.backwards):
        batch.pending = counter.end_skipped(parts)
    elif predictor and predictor.observer:
        operators = predictor.observer.evidence(predictor.batch_use.unread)
        batch.pending, grids = counter.end_observed(parts, notes.sums, operators, predictor.probes, checksums)
    else:
        shapes = (parts[0].signature if parts else (), *(predictor.probes.calls if predictor else ()))
        batch.pending = counter.end(parts, shapes, notes.sums)
    return grids
