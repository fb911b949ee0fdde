"""Works out which fetched batches the model ran, and when.

Most loops fetch a batch, run it and fetch the next, so a micro-batch opens at a fetch. Others do one of these:

- They fetch from several loaders, or sum the losses of several batches. All join one micro-batch.
- They fetch the next batch between forward and backward. It waits in `_ahead` until the model is called again.
- They fetch again before the model has run, to skip a batch or to gather those of a whole step. The earlier ones wait
  in `_passed_over`, and the number of passes then tells how many of them ran. All of them did if the model received
  all their rows at once.
"""

from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning_throughput._torch import autograd
from lightning_throughput.counting.fields import take_apart
from lightning_throughput.engine.tracker import StepTracker
from lightning_throughput.messages import Messages

# A resumed loop may skip a whole epoch, and we must not keep that in memory.
_MOST_PASSED_OVER, _MOST_PASSED_OVER_BYTES = 1024, 2**28
_SKIPS_WORTH_A_MESSAGE = 8  # a resume skips once; a loop that skips all the time may be joining batches instead


class Fetched(NamedTuple):
    batch: Any
    loader: Any


@dataclass(slots=True)
class _MicroBatch:
    fetched: list[Fetched]
    first_node: int  # of the autograd graph
    was_fetched_ahead: bool
    calls: int = 0  # of the model
    calls_with_grad: int = 0
    backwards: int = 0
    awaits_backward: bool = False
    rows_received: int = 0  # by the model's first call with gradients. Read only if batches were passed over


class Batches:
    def __init__(self, tracker: StepTracker, messages: Messages) -> None:
        self._tracker, self._messages = tracker, messages
        self.current: _MicroBatch | None = None
        self._ahead: list[Fetched] = []
        self._passed_over: deque[tuple[Fetched, int]] = deque()  # with their bytes
        self._passed_over_bytes = self._forgotten = self._skips = 0

    @property
    def has_batch_ahead(self) -> bool:
        return bool(self._ahead)

    @property
    def is_idle(self) -> bool:
        """A micro-batch is open, and nothing has run on it."""
        current = self.current
        return current is not None and not current.calls and not current.backwards and not self._has_graph(current)

    @property
    def is_complete(self) -> bool:
        """The open micro-batch has run, and no backward pass is still to come."""
        current = self.current
        if current is None or current.awaits_backward:
            return False
        return current.backwards > 0 or (current.calls > 0 and not self._has_graph(current))

    def add(self, fetched: Fetched) -> None:
        current = self.current
        if current is None:
            self._open([*self._take_ahead(), fetched], was_fetched_ahead=False)
        elif current.awaits_backward:
            self._join(self._take_ahead())
            self._ahead = [fetched]
        elif self.is_idle and any(earlier.loader is fetched.loader for earlier in current.fetched):
            self._pass_over(current.fetched)
            self._open([fetched], was_fetched_ahead=False)
        else:
            self._join([fetched])

    def note_model_call(self, arguments: Any, has_grad: bool) -> None:
        if current := self.current:
            current.calls += 1
            if has_grad:
                if self._passed_over and not current.calls_with_grad:
                    current.rows_received = _rows_in(arguments)
                current.calls_with_grad += 1
                current.awaits_backward = True
                self._join(self._take_ahead())

    def note_backward(self) -> None:
        if current := self.current:
            current.backwards += 1
            current.awaits_backward = False
        else:
            cause = "a backward pass ran with no batch from monitor.track(), or after a pause that ended its batch"
            self._messages.say("Some work is not counted", cause)

    def end(self, ends_step: bool) -> None:
        if self.current and (self._passed_over or self._forgotten):
            self._join_those_that_ran(self.current)
        self.current = None
        self._tracker.end_batch(ends_step)

    def put_back(self) -> None:
        """Closes the micro-batch without counting it. `resume` opens it again."""
        if self.current:
            self._ahead = self.current.fetched + self._ahead
            self.current = None
            self._tracker.begin_batch()  # which drops the open one

    def resume(self, was_fetched_ahead: bool) -> None:
        if self._ahead and self.current is None:
            self._open(self._take_ahead(), was_fetched_ahead)

    def _has_graph(self, current: _MicroBatch) -> bool:
        """This also shows work that does not go through the model's own call."""
        return autograd.nodes_created() != current.first_node

    def _open(self, fetched: list[Fetched], was_fetched_ahead: bool) -> None:
        self._tracker.begin_batch()
        self.current = _MicroBatch([], autograd.nodes_created(), was_fetched_ahead)
        self._join(fetched)
        self._tracker.start_model()

    def _join(self, fetched: list[Fetched]) -> None:
        assert self.current
        for one in fetched:
            self.current.fetched.append(one)
            self._tracker.add_batch(one.batch)

    def _take_ahead(self) -> list[Fetched]:
        ahead, self._ahead = self._ahead, []
        return ahead

    def _pass_over(self, fetched: list[Fetched]) -> None:
        for one in fetched:
            size = sum(getattr(value, "nbytes", 0) for value in take_apart(one.batch, ()).values)
            self._passed_over.append((one, size))
            self._passed_over_bytes += size
        while len(self._passed_over) > _MOST_PASSED_OVER or self._passed_over_bytes > _MOST_PASSED_OVER_BYTES:
            self._passed_over_bytes -= self._passed_over.popleft()[1]
            self._forgotten += 1

    def _join_those_that_ran(self, current: _MicroBatch) -> None:
        waiting, forgotten = [one for one, _ in self._passed_over], self._forgotten
        self._passed_over.clear()
        self._passed_over_bytes = self._forgotten = 0
        loaders = len({id(one.loader) for one in current.fetched})
        passes = max(current.backwards, current.calls_with_grad // loaders, 1)
        wanted = max(passes * loaders - len(current.fetched), 0)
        rows_fetched = sum(_rows_in(one.batch) for one in [*waiting, *current.fetched])
        if 0 < current.rows_received == rows_fetched:  # the loop has joined them into one batch
            wanted = len(waiting)
        self._join(waiting[max(len(waiting) - wanted, 0) :])
        if wanted > len(waiting) and forgotten:
            cause = "the loop fetches more ahead than can be kept. Track the list that it then runs through instead"
            self._messages.say("Some samples are not counted", cause)
        elif wanted < len(waiting):
            self._skips += 1
            if self._skips == _SKIPS_WORTH_A_MESSAGE:
                cause = "the loop fetches more often than it runs the model. If it joins them, track the joined batches"
                self._messages.say("Skipped batches are not counted", cause)


def _rows_in(batch: Any) -> int:
    """The leading size of its first array, or 0 if it has none."""
    return next((value.shape[0] for value in take_apart(batch, ()).values if getattr(value, "ndim", 0)), 0)
