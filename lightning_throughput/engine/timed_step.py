"""Chooses the one micro-batch whose operators are timed, and keeps its profile."""

from lightning_throughput.engine.job import Job
from lightning_throughput.engine.recorder import Recorder
from lightning_throughput.engine.records import PASSES, Activity, Phase
from lightning_throughput.flops.predict.predictor import Predictor
from lightning_throughput.messages import Messages
from lightning_throughput.profiling.clocks import clock_for_operators
from lightning_throughput.profiling.records import Profile
from lightning_throughput.profiling.timer import OperatorTimer

# Late enough for ordinary steps to check it against, and early enough for a trial run. It is a prime, so that it does
# not keep time with a model's own cycles, and the same on every rank, so that they lose only one step to it.
TIMED_STEP = 13
_ATTEMPTS = 3  # a step that turns out to compile, or to need observing for its FLOPs, cannot be used

_WHAT = "Timing the operators"


class TimedStep:
    """No method raises."""

    def __init__(self, job: Job, recorder: Recorder, messages: Messages) -> None:
        self._job, self._recorder, self._messages = job, recorder, messages
        self.profile: Profile | None = None
        self.is_wanted = job.is_training
        self.has_begun = False  # in this micro-batch
        self._attempts_left = _ATTEMPTS
        # The timer moves through these three in turn.
        self._timer: OperatorTimer | None = None
        self._stopped: OperatorTimer | None = None
        self._unread: OperatorTimer | None = None
        self._micro_batches = 1

    def start_if_due(self, predictor: Predictor) -> None:
        """Of a step's micro-batches it takes the last, since only that one reduces gradients."""
        recorder = self._recorder
        if recorder.steps < TIMED_STEP or not recorder.is_at_last_micro_batch or self.has_begun:
            return
        if not predictor.schedule.can_afford_one():
            return
        predictor.schedule.observed += 1  # it comes out of the same allowance
        self._attempts_left -= 1
        self.has_begun = True
        self._messages.attempt(_WHAT, self._start)

    def stop(self) -> None:
        timer, self._timer, self._recorder.on_enter = self._timer, None, None
        if timer:
            try:
                timer.stop()
                self._stopped = timer
            except Exception as error:
                self._messages.failed(_WHAT, error)

    def end(self, is_usable: bool) -> None:
        """After `stop`, at the end of a micro-batch for which `has_begun` is true."""
        self.has_begun = False
        self.is_wanted = self._stopped is not None and not is_usable and self._attempts_left > 0
        if is_usable:
            self._unread, self._micro_batches = self._stopped, self._recorder.earlier_micro_batches + 1
        self._stopped = None

    def read(self) -> None:
        """At a log step, when the device has been waited for in any case."""
        timer, self._unread = self._unread, None
        if timer:
            before = self._recorder.enter(Phase.OBSERVATION)
            self.profile = self._messages.attempt(_WHAT, timer.read)
            if self.profile:
                self.profile.micro_batches = self._micro_batches
            self._recorder.enter(before)

    def abandon(self) -> None:
        """Forget a micro-batch that began and never ended."""
        timer, self._timer, self._recorder.on_enter = self._timer, None, None
        if timer:
            timer.cancel()
        self._stopped, self.has_begun = None, False
        self.is_wanted = self.is_wanted and self._attempts_left > 0

    def _start(self) -> None:
        job = self._job
        clock = clock_for_operators(self._recorder.clock, job.device.type, self._recorder.host_seconds)
        self._timer = OperatorTimer(job.model, clock, job.device.type, job.ranks.world_size > 1)
        self._recorder.on_enter = self._on_enter
        self._timer.start()

    def _on_enter(self, activity: Activity) -> None:
        if self._timer:
            if isinstance(activity, Phase):
                self._timer.set_optimizing(activity is Phase.OPTIMIZER)
            self._timer.set_timing(activity in PASSES)
