"""Follows a step that takes `dataloader_iter`, and so fetches its own batches."""

from collections.abc import Callable, Iterator
from typing import Any

from lightning_throughput.engine.records import DATA_WAIT
from lightning_throughput.engine.tracker import StepTracker
from lightning_throughput.patching import Patches


def follow_fetches(fetcher: Any, tracker: StepTracker, may_observe: Callable[[], bool], patches: Patches) -> None:
    """For one step. Its model starts once it has its first batch."""
    patches.replace(fetcher, "iterator", _Fetches(fetcher.iterator, tracker, may_observe))


class _Fetches:
    """Stands in for the fetcher's iterator."""

    def __init__(self, batches: Iterator[Any], tracker: StepTracker, may_observe: Callable[[], bool]) -> None:
        self._batches, self._tracker, self._may_observe = batches, tracker, may_observe

    def __next__(self) -> Any:
        before = self._tracker.enter(DATA_WAIT)
        try:
            fetched = next(self._batches)
        finally:
            self._tracker.enter(before)
        if fetched[0] is not None:
            self._tracker.add_batch(fetched[0])
            self._tracker.start_model(self._may_observe())
        return fetched

    def __reduce__(self) -> tuple[Any, ...]:
        return iter, (self._batches,)
