"""The public `Monitor`."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from torch import nn

from lightning_throughput.counting.custom import Count
from lightning_throughput.engine.history import totals_to_state
from lightning_throughput.engine.ranks import Ranks
from lightning_throughput.engine.records import Phase
from lightning_throughput.integrations import models
from lightning_throughput.integrations.integration import Integration, harmless
from lightning_throughput.integrations.plain.loader import TrackedLoader
from lightning_throughput.integrations.plain.model_calls import ModelCalls
from lightning_throughput.integrations.plain.run import Loop, Run
from lightning_throughput.messages import Messages
from lightning_throughput.options import Options, check_integer
from lightning_throughput.patching import Patches

T = TypeVar("T")

_LOG_EVERY_N_STEPS = 50  # as in Lightning
_PAUSES = {"validation": Phase.VALIDATION, "checkpoint": Phase.CHECKPOINT}


class _LeaveBlock(BaseException):
    """Ends a loop that fetches on after it was told to stop. `Monitor.__exit__` catches it."""


class Monitor(Integration[Run]):
    """Logs throughput and MFU of a loop that you write, with Fabric or with torch alone.

        with Monitor(model, optimizer, log=fabric.log_dict) as monitor:
            for batch in monitor.track(loader):
                ...

    Args:
        model: The module that the loop calls, or a list or dict of several.
        optimizer: One or a list. A step is all batches up to one in which an optimizer steps.
        log: Called on rank 0 as `log(metrics, step)`, where `step` is the number of steps done.
        log_dir: The folder for the summary's file. Without it, `log=fabric.log_dict` sends it to Fabric's loggers.
        total_steps: The length of the run, for `time/remaining_sec`.
        mesh: A `DeviceMesh`, whose ranks along "tp" share a batch. By default, that of the model's weights.
        **options: The arguments of `ThroughputMFUCallback`. `log_every_n_steps` is 50 by default.
    """

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module] | Mapping[str, nn.Module],
        optimizer: Any,
        *,
        log: Callable[[dict[str, float], int], Any] | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        total_steps: int | None = None,
        mesh: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        optimizers = list(optimizer) if isinstance(optimizer, (list, tuple)) else [optimizer]
        if not optimizers or not all(callable(getattr(one, "step", None)) for one in optimizers):
            raise TypeError(f"optimizer must be an optimizer or a list of them, not {optimizer!r:.80}")
        if log is not None and not callable(log):
            raise TypeError(f"log must be a function of the metrics and the step, not {log!r:.80}")
        if total_steps is not None:
            check_integer("total_steps", total_steps, least=1)
        if mesh is not None and not getattr(mesh, "mesh_dim_names", None):
            raise TypeError(f"mesh must be a DeviceMesh with mesh_dim_names, not {mesh!r:.80}")
        folder = None if log_dir is None else os.fspath(log_dir)
        self._loop, self._mesh = Loop(_by_name(model), optimizers, log, folder, total_steps), mesh

    def _reset(self, options: Options) -> None:
        super()._reset(options)
        self._loop, self._mesh = Loop({}, [], None, None, None), None
        self._steps = 0  # of the runs before this one
        self._loaders: list[Any] = []
        self._patches = Patches()
        self._thread: int | None = None  # inside the `with` block
        self._has_started = self._has_ended_a_loop = False

    def __enter__(self) -> "Monitor":
        if self._thread is not None:
            raise RuntimeError("this Monitor's `with` block is open already")
        self._messages, self._summary = Messages(self._warned), None
        self._has_started = self._has_ended_a_loop = False
        self._thread = threading.get_ident()
        self._patches.on_undo(self._leave)  # in a forked worker too
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        """A loop that calls `next` itself ends with an exception when we stop it. That one goes no further."""
        cause = error.__cause__ if isinstance(error, RuntimeError) else error  # a generator converts StopIteration
        we_stopped_it = self._has_ended_a_loop and isinstance(cause, (StopIteration, _LeaveBlock))
        self._end(failed=error is not None and not we_stopped_it)
        self._patches.undo()
        if error is None or we_stopped_it or isinstance(error, KeyboardInterrupt):
            self._messages.attempt("Printing the summary", self._say_closing_words)
        self._closing_words = ""
        return we_stopped_it

    def track(self, loader: Iterable[T]) -> TrackedLoader[T]:
        """Returns a stand-in for the training loader, or for an iterator. Loop over it, or call `next` on it."""
        if not self._has_started:
            self._loaders.append(loader)
        return TrackedLoader(loader, self._fetch)

    @harmless
    def count(self, **counts: Count) -> None:
        """Gives counts of the current batch: your own units, or built-in ones in place of ours."""
        if self._run:
            self._run.tracker.count(counts)

    def pause(self, name: str = "validation") -> AbstractContextManager[None]:
        """Keeps a block out of the rates and counts, and books its time as "validation" or "checkpoint"."""
        if name not in _PAUSES:
            self._messages.say(f"The pause {name!r} is booked as validation", 'use "validation" or "checkpoint"')
        if self._run is None or self._thread != threading.get_ident():
            return nullcontext()
        return self._run.pause(_PAUSES.get(name, Phase.VALIDATION))

    @property
    def should_stop(self) -> bool:
        """True once `stop_at` or `benchmark_steps` is reached. Tracked loaders then give no more batches."""
        return self._has_ended_a_loop or (self._run is not None and self._run.should_stop)

    def state_dict(self) -> dict[str, Any]:
        """The totals and the step, as plain values. For exact totals, call it on every rank."""
        now = self._run and self._messages.attempt("Summing totals for a checkpoint", self._run.steps_and_totals)
        steps, totals = now or (self._steps, self._totals)
        return {**totals_to_state(totals), "steps": steps}

    @harmless
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Call it before the first batch. All ranks follow rank 0."""
        if self._run:
            self._messages.say("The totals are not restored", "call load_state_dict before the first batch")
            return
        self._load_totals(state_dict)
        self._steps = int(state_dict.get("steps", 0))

    def _fetch(self, loader: Any, function: Callable[[Any], Any], argument: Any) -> Any:
        if self._thread != threading.get_ident():
            if self._thread is not None:
                cause = "they are fetched in another thread. Track the iterator that the training loop reads"
                self._messages.say("Batches are not counted", cause)
            elif not self._has_started:
                self._messages.say("Nothing is measured", "the loop must be inside `with Monitor(...) as monitor:`")
            return function(argument)
        if not self._has_started:
            self._has_started = True
            self._start([loader, *self._loaders])
        run = self._run
        if run is None or run.is_paused:
            return function(argument)
        self._messages.attempt("Measuring", run.before_fetch)
        if run.should_stop and function is next:
            # First we end the loader, so that the code after its loop runs. A loop that cycles would never end so.
            if self._has_ended_a_loop:
                raise _LeaveBlock
            self._has_ended_a_loop = True
            raise StopIteration
        return run.fetch(loader, function, argument)

    @harmless
    def _start(self, loaders: list[Any]) -> None:
        """At the first fetch, when the loader is known and a checkpoint has been loaded."""
        loop, attempt = self._loop, self._messages.attempt
        holder = models.hold(loop.models)
        strategy = next(filter(None, map(models.fabric_strategy, loop.models.values())), None)
        device = strategy.root_device if strategy else models.device_of(holder)
        self._meet_other_ranks(*models.rank_and_world_size(), device, _LOG_EVERY_N_STEPS)
        if self._meeting is None:
            return
        attempt("Restoring the totals", self._follow_rank_zero, self._meeting.ranks)
        if not self._is_first_rank:
            loop = loop._replace(log=None, log_dir=None)
        precision = strategy.precision.precision if strategy else ""
        model_calls = ModelCalls(holder)
        attempt("Following the model", model_calls.attach, self._patches)
        monitor = self._new_monitor(
            model=holder,
            framework="fabric" if strategy else "torch",
            ranks_per_batch=attempt("Reading the device mesh", models.ranks_per_batch, holder, self._mesh) or 1,
            uses_bf16="bf16" in precision or models.has_bf16_weights(holder),
            loaders=[getattr(loader, "_dataloader", loader) for loader in loaders],  # without Fabric's wrapper
            totals=self._totals,
            optimizers=[getattr(optimizer, "optimizer", optimizer) for optimizer in loop.optimizers],  # unwrapped
        )
        self._loaders = []
        if monitor:
            run = Run(loop, self._steps, monitor, self._messages)
            attempt("Following the loop", run.attach, model_calls, strategy)
            self._begin(run)

    def _follow_rank_zero(self, ranks: Ranks) -> None:
        """A checkpoint may have been loaded there alone. With another step count, we would log at other steps."""
        own = {"steps": self._steps, "totals": self._totals} if self._is_first_rank else None
        self._steps, self._totals = 0, {}
        if state := ranks.meet("resume", own, lambda states: next(filter(None, states))):
            self._steps, self._totals = state["steps"], state["totals"]

    @harmless
    def _end(self, failed: bool) -> None:
        if run := self._run:
            try:
                self._finish(failed)
            finally:
                self._steps += run.monitor.steps
        elif not self._has_started and not failed and not self._messages.notes:
            self._messages.say("Nothing is measured", "the loop took no batch from monitor.track(loader)")

    def _leave(self) -> None:
        self._thread = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy keeps the totals and the summary, but not the model, and so measures nothing."""
        return {**super().__getstate__(), "_steps": self._steps}


def _by_name(model: Any) -> dict[str, nn.Module]:
    if isinstance(model, nn.Module):
        return {"model": model}
    named = {}
    if isinstance(model, Mapping):
        named = {str(name).replace(".", "_"): one for name, one in model.items()}
    elif isinstance(model, (list, tuple)):
        named = {f"model{position}": one for position, one in enumerate(model)}
    if not named or not all(isinstance(one, nn.Module) for one in named.values()):
        raise TypeError(f"model must be a torch.nn.Module, or a list or dict of them, not {model!r:.80}")
    return named
