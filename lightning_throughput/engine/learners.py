"""Sets up the two parts that learn from observed steps: the counter, and the predictor of FLOPs."""

from collections.abc import Callable

from lightning_throughput._torch import dispatch
from lightning_throughput.counting.counter import Counter
from lightning_throughput.counting.hints import model_hints
from lightning_throughput.engine.job import Job
from lightning_throughput.engine.records import Phase, StepRecord
from lightning_throughput.flops.predict.predictor import Predictor
from lightning_throughput.hardware.machine import Machine
from lightning_throughput.messages import Messages
from lightning_throughput.options import Options


def counter_and_predictor(
    job: Job, options: Options, speedup: Callable[[int], float], machine: Machine, messages: Messages
) -> tuple[Counter | None, Predictor | None]:
    """Each is None if it cannot be set up. There is no predictor either if the user gives the FLOPs."""
    known = job.knowledge
    if known and known.modules == list(job.model.modules()):
        known.predictor.begin_another_run(messages)
        return known.counter, known.predictor
    counter = messages.attempt("Counting", lambda: Counter(model_hints(job.model, job.loaders, options), options))
    if options.flops or options.flops_per_token:
        return counter, None
    if cause := dispatch.why_not_observe():
        messages.say("FLOPs and MFU are absent", f"{cause}. Pass flops= or flops_per_token=")
        return counter, None
    return counter, messages.attempt("Observing FLOPs", Predictor, job.model, speedup, machine.host_seconds, messages)


def note_pace(predictor: Predictor, records: list[StepRecord]) -> None:
    """Tells the predictor how long a FLOP took, since a lasting change may be work that it does not see."""
    for record in records:
        if record.is_measured and record.flops.model > 0:
            seconds = record.seconds_in(Phase.FORWARD) + record.seconds_in(Phase.BACKWARD)
            predictor.schedule.note_pace(seconds / record.flops.model)
