"""The two parts that learn from observed steps: the counter, and the predictor of FLOPs."""

from collections.abc import Callable

from lightning_throughput._torch import dispatch
from lightning_throughput.counting.counter import Counter
from lightning_throughput.counting.hints import model_hints
from lightning_throughput.engine.job import Job
from lightning_throughput.engine.records import BACKWARD, FORWARD, StepRecord
from lightning_throughput.flops.predict.predictor import Predictor
from lightning_throughput.hardware.machine import Machine
from lightning_throughput.messages import Messages
from lightning_throughput.options import Options


class Learners:
    """Each is None if it cannot be set up. There is no predictor either if the user gives the FLOPs."""

    def __init__(
        self, job: Job, options: Options, speedup: Callable[[int], float], machine: Machine, messages: Messages
    ) -> None:
        self._messages = messages
        self.counter: Counter | None = None
        self.predictor: Predictor | None = None
        self.predictor_has_failed = False

        known = job.knowledge
        if known and known.modules == list(job.model.modules()):
            known.predictor.begin_another_run(messages)
            self.counter, self.predictor = known.counter, known.predictor
            return
        attempt = messages.attempt
        self.counter = attempt("Counting", lambda: Counter(model_hints(job.model, job.loaders, options), options))
        if options.flops or options.flops_per_token:
            return
        if cause := dispatch.why_not_observe():
            messages.say("FLOPs and MFU are absent", f"{cause}. Pass flops= or flops_per_token=")
            return
        self.predictor = attempt("Observing FLOPs", Predictor, job.model, speedup, machine.host_seconds, messages)

    def close(self) -> None:
        if self.predictor:
            self.predictor.close()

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
