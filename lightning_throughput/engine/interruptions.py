"""Notes two things that stop a run for a while without any call of ours: garbage collection and recompilation."""

import gc
from collections.abc import Callable
from typing import Any

from lightning_throughput._torch import recompiles
from lightning_throughput.patching import Patches

_OLDEST_GENERATION = 2  # collecting the younger ones takes microseconds


class GarbageCollections:
    """The seconds of full collections in the steps that were kept."""

    def __init__(self, host_seconds: Callable[[], float], patches: Patches) -> None:
        self.seconds = 0.0
        self._now = host_seconds
        self._began = self._in_this_step = 0.0
        gc.callbacks.append(self._on_collection)
        patches.on_undo(self._remove)

    def end_step(self, keep: bool) -> None:
        if keep:
            self.seconds += self._in_this_step
        self._in_this_step = 0.0

    def _on_collection(self, moment: str, details: dict[str, Any]) -> None:
        if details["generation"] < _OLDEST_GENERATION:
            return
        if moment == "start":
            self._began = self._now()
        else:
            self._in_this_step += self._now() - self._began

    def _remove(self) -> None:
        if self._on_collection in gc.callbacks:
            gc.callbacks.remove(self._on_collection)


class Recompilations:
    """Those of this run."""

    def __init__(self) -> None:
        self._before = {function: len(reasons) for function, reasons in recompiles.failed_guards().items()}

    def main_reason(self) -> str | None:
        """The latest reason of the function that was compiled most often."""
        new = {
            function: reasons[self._before.get(function, 0) :]
            for function, reasons in recompiles.failed_guards().items()
        }
        function = max(new, key=lambda function: len(new[function]), default=None)
        if function is None or not new[function]:
            return None
        return f"in {function}(), {new[function][-1]}"
