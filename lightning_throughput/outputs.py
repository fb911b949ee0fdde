"""Where figures go: the loggers, `callback_metrics`, the progress bar and the summary's file."""

import math
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from lightning_throughput.adapter import Loop, log_row
from lightning_throughput.notes import Notes
from lightning_throughput.report.summary import RunSummary
from lightning_throughput.report.text import number, render


class Outputs:
    def __init__(self, loop: Loop, notes: Notes, verbose: bool) -> None:
        self._loop, self._notes, self._verbose = loop, notes, verbose
        self._published: set[str] = set()

    def write_row(self, row: dict[str, float], step: int) -> None:
        """Straight to the loggers: `LightningModule.log` rounds totals to float32, and is slow."""
        progress = _progress(row) if self._verbose and self._loop.stage == "fit" else {}
        if self._loop.stage != "fit":
            row = {f"{self._loop.stage}/{key}": value for key, value in row.items()}
        # An interval of warm-up has no rates, and leaves the last ones for callbacks that monitor them.
        stale = [key for key in self._published - row.keys() if "time/step_sec" in row or key.startswith("seen/")]
        self._published |= row.keys()
        # FLOP totals pass the 64 bits that loggers allow an integer.
        row = {key: float(value) if key.endswith("seen/flops") else value for key, value in row.items()}
        self._loop.publish(_as_tensors(row), stale, progress)
        for logger in self._loop.loggers:
            with self._guarding(logger):
                log_row(logger, {**row, "epoch": self._loop.epoch} if self._loop.stage == "fit" else row, step)

    def write_summary(self, summary: RunSummary, step: int) -> None:
        folders = set()
        for logger in self._loop.loggers:
            with self._guarding(logger):
                # `trainer.log_dir` is a collective, and knows only the first logger.
                folder = getattr(logger, "log_dir", None) or logger.save_dir
                if folder and folder not in folders:
                    folders.add(folder)
                    summary.save(folder)
                if any(cls.__name__ == "TensorBoardLogger" for cls in type(logger).__mro__):
                    # Indented, Markdown leaves the text as it is.
                    logger.experiment.add_text("throughput/summary", textwrap.indent(render(summary), "    "), step)

    @contextmanager
    def _guarding(self, logger: Any) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._notes.failed(f"Writing to {type(logger).__name__}", error)


def _progress(row: dict[str, float]) -> dict[str, str]:
    unit = next((name for name in ("tokens", "frames", "samples") if f"throughput/{name}_per_sec" in row), None)
    shown = {f"{unit}/s": number(row[f"throughput/{unit}_per_sec"])} if unit else {}
    if not math.isnan(mfu := row.get("throughput/device/mfu", math.nan)):
        shown["MFU"] = f"{mfu:.1%}"
    return shown


def _as_tensors(row: dict[str, float]) -> dict[str, torch.Tensor]:
    """Totals stay integers. This is the fastest way to many scalar tensors."""
    tensors: dict[str, torch.Tensor] = {}
    for is_integer in (True, False):
        values = {key: value for key, value in row.items() if isinstance(value, int) == is_integer}
        tensors.update(zip(values, torch.from_numpy(np.array(list(values.values()))).unbind()))
    return tensors
