"""Where figures go: the loggers, `callback_metrics` and the progress bar."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_throughput.engine.metrics import Metrics
from lightning_throughput.integrations.lightning.destinations import destinations_of_all
from lightning_throughput.integrations.lightning.loop import Loop
from lightning_throughput.integrations.lightning.tensorboard import write_one_event
from lightning_throughput.integrations.run import for_loggers
from lightning_throughput.messages import Messages
from lightning_throughput.patching import Patches
from lightning_throughput.report.storage import Destination
from lightning_throughput.report.wording import number, spoken
from lightning_throughput.units import rate_key


class _Row(NamedTuple):
    metrics: Metrics
    step: int


class Outputs:
    """Our row waits for the one that Lightning logs for the same step, and joins it. If none comes, `flush` sends it.

    `LightningModule.log` would do the joining, but it rounds totals to float32 and is slow.
    """

    def __init__(self, loop: Loop, messages: Messages, verbose: bool) -> None:
        self._loop, self._messages, self._verbose = loop, messages, verbose
        self._loggers = list(loop.trainer.loggers) if loop.trainer.is_global_zero else []
        self.waiting: dict[int, _Row] = {}  # by the logger's position
        self._published: set[str] = set()

    def join_lightnings_rows(self, patches: Patches) -> None:
        for position, logger in enumerate(self._loggers):
            patches.wrap(logger, "log_metrics", partial(self._log_joined, position))

    def write_row(self, row: Metrics, step: int, epoch: int, headline_unit: str) -> None:
        self.flush()
        is_training = self._loop.is_training
        progress = _progress(row, headline_unit) if self._verbose and is_training else {}
        row = for_loggers(row)
        if not is_training:
            row = {f"{self._loop.stage}/{key}": value for key, value in row.items()}
        # An interval of warm-up has no rates, and leaves the last ones for callbacks that monitor them.
        stale = [key for key in self._published - row.keys() if "time/step_sec" in row or key.startswith("seen/")]
        self._published |= row.keys()
        self._loop.publish(_as_tensors(row), stale, progress)
        waiting = _Row({**row, "epoch": epoch} if is_training else row, step)
        self.waiting = dict.fromkeys(range(len(self._loggers)), waiting)

    def flush(self) -> None:
        waiting, self.waiting = self.waiting, {}
        for position, row in waiting.items():
            logger = self._loggers[position]
            try:
                if not write_one_event(logger, row.metrics, row.step):
                    logger.log_metrics(row.metrics, row.step)
                    logger.save()
            except Exception as error:
                _drop_unsaved_row(logger, row)
                self._failed(logger, error)

    def destinations(self) -> list[Destination]:
        return destinations_of_all(self._loggers, self._messages)

    def _log_joined(self, position: int, log_metrics: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Lightning names both arguments, and puts the epoch in each of its rows."""
        row, theirs = self.waiting.get(position), kwargs.get("metrics", ())
        if row is None or kwargs.get("step") != row.step or "epoch" not in theirs:
            return log_metrics(*args, **kwargs)
        del self.waiting[position]
        try:
            if not write_one_event(self._loggers[position], row.metrics, row.step, leave_out=theirs):
                return log_metrics(*args, **{**kwargs, "metrics": {**row.metrics, **theirs}})
        except Exception as error:  # perhaps one of our keys is to blame
            self._failed(self._loggers[position], error)
        return log_metrics(*args, **kwargs)

    def _failed(self, logger: Any, error: Exception) -> None:
        self._messages.failed(f"Writing to {type(logger).__name__}", error)


def _drop_unsaved_row(logger: Any, row: _Row) -> None:
    """CSVLogger keeps a row that it could not write, and would raise again when Lightning closes it."""
    unsaved = getattr(vars(logger).get("_experiment"), "metrics", None)
    if isinstance(unsaved, list) and unsaved and unsaved[-1].get("step") == row.step:
        unsaved.pop()


def _progress(row: Metrics, unit: str) -> dict[str, str]:
    shown = {}
    if rate_key(unit) in row:
        shown[f"{spoken(unit)}/s"] = number(row[rate_key(unit)])
    if "throughput/device/mfu" in row:
        shown["MFU"] = f"{row['throughput/device/mfu']:.1%}"
    return shown


def _as_tensors(row: Metrics) -> dict[str, torch.Tensor]:
    """Totals stay integers. This is the fastest way to many scalar tensors."""
    tensors: dict[str, torch.Tensor] = {}
    for is_integer in (True, False):
        values = {key: value for key, value in row.items() if isinstance(value, int) == is_integer}
        tensors.update(zip(values, torch.from_numpy(np.array(list(values.values()))).unbind()))
    return tensors
