"""Notes two things that stop a run for a while without any call of ours: garbage collection and recompilation."""

import gc
from collections.abc import Callable
from typing import Any

from lightning_throughput._torch import recompiles
from lightning_throughput.engine.recorder import Recorder
from lightning_throughput.engine.records import PAUSES
from lightning_throughput.patching import Patches

_OLDEST_GENERATION = 2  # collecting the younger ones takes microseconds


class GarbageCollections:
    """The seconds of full collections in the training time of measured steps."""

    def __init__(self, host_seconds: Callable[[], float], recorder: Recorder, patches: Patches) -> None:
        self.seconds = 0.0
        self._now, self._recorder = host_seconds, recorder
        self._began = 0.0
        self._last_step, self._seconds_before_last_step = -1, 0.0  # of the last step in which there was one
        gc.callbacks.append(self._on_collection)
        patches.on_undo(self._remove)

    def forget_this_step(self) -> None:
        if self._last_step == self._recorder.steps:
            self.seconds = self._seconds_before_last_step

    def _on_collection(self, moment: str, details: dict[str, Any]) -> None:
        if details["generation"] < _OLDEST_GENERATION:
            return
        if self._recorder.left_out_as or self._recorder.activity in PAUSES:
            return
        if moment == "start":
            self._began = self._now()
            return
        if self._last_step != self._recorder.steps:
            self._last_step, self._seconds_before_last_step = self._recorder.steps, self.seconds
        self.seconds += self._now() - self._began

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
