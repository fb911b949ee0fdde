"""Tells the tracker what happens inside one of Lightning's steps, where no hook does."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from lightning_throughput.engine.records import DATA_WAIT, FORWARD, OPTIMIZER
from lightning_throughput.engine.tracker import StepTracker
from lightning_throughput.integrations.lightning.actions import is_profiling
from lightning_throughput.integrations.lightning.loop import Loop
from lightning_throughput.integrations.lightning.outputs import Outputs
from lightning_throughput.messages import Messages
from lightning_throughput.patching import Patches

_MOST_POSTPONED_BATCHES = 32  # for a profiler that never stops recording


class Step:
    """As a context, it brackets a step with its backward pass and optimizer. Its methods wrap the strategy's."""

    def __init__(self, loop: Loop, tracker: StepTracker, outputs: Outputs, messages: Messages) -> None:
        self._loop, self._tracker, self._outputs, self._messages = loop, tracker, outputs, messages
        self._module = loop.trainer.lightning_module
        self._is_profiling = is_profiling(loop.trainer)
        self._postponed_batches = 0
        self.fetches_for_itself = bool(messages.attempt("Counting", lambda: loop.fetcher_of_the_step))
        self._fetch_patches = Patches()

    @property
    def context(self) -> AbstractContextManager[Any]:
        """Most steps need nothing that the tracker does not do itself."""
        return self if self.fetches_for_itself or self._is_profiling else self._tracker

    def __enter__(self) -> None:
        if self.fetches_for_itself:  # the model starts once it has its first batch
            self._outputs.flush()
            self._messages.attempt("Counting", self._follow_fetches)
        else:
            self._tracker.start_model(self._may_observe())

    def __exit__(self, *_: Any) -> None:
        self._tracker.stop_model()
        self._fetch_patches.undo()

    def training_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = step(*args, **kwargs)
        if not isinstance(output, torch.Tensor) and isinstance(output, Mapping) and "throughput" in output:
            self._tracker.count(output["throughput"])
        return output

    def evaluation_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self:
            return self.training_step(step, *args, **kwargs)

    def optimizer_step(self, step: Callable[..., Any], optimizer: Any, closure: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            # Given a new function at each step, torch 2.6 would compile the optimizer again each time.
            return step(optimizer, partial(self._run_closure, closure), *args, **kwargs)
        finally:
            if not self._module.automatic_optimization:
                self._tracker.enter(FORWARD)

    def _run_closure(self, closure: Callable[[], Any]) -> Any:
        """The closure is the model's, however often the optimizer calls it."""
        self._tracker.enter(FORWARD)
        loss = closure()
        self._tracker.enter(OPTIMIZER)
        return loss

    def _may_observe(self) -> bool:
        """An observed step would spoil a profile of torch's."""
        if not self._is_profiling or self._postponed_batches >= _MOST_POSTPONED_BATCHES:
            return True
        action = getattr(getattr(self._loop.trainer.profiler, "profiler", None), "current_action", None)
        if action is None or action.name == "NONE":
            return True
        self._postponed_batches += 1
        return False

    def _follow_fetches(self) -> None:
        fetcher = self._loop.fetcher_of_the_step
        self._fetch_patches.replace(fetcher, "iterator", _Fetches(fetcher.iterator, self._fetch))

    def _fetch(self, batches: Iterator[Any]) -> Any:
        fetched = self._tracker.during(DATA_WAIT, next, batches)
        if fetched[0] is not None:
            self._tracker.add_batch(fetched[0])
            self._tracker.start_model(self._may_observe())
        return fetched


class _Fetches:
    """Stands in for the iterator of a step that fetches for itself."""

    def __init__(self, batches: Iterator[Any], fetch: Callable[[Iterator[Any]], Any]) -> None:
        self._batches, self._fetch = batches, fetch

    def __next__(self) -> Any:
        return self._fetch(self._batches)

    def __reduce__(self) -> tuple[Any, ...]:
        return iter, (self._batches,)
