"""Where each of Lightning's loggers keeps a run's summary, under the Trainer or Fabric. It imports neither."""

import io
import os
import tempfile
import textwrap
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning_throughput.messages import Messages
from lightning_throughput.report.storage import Destination, Folder
from lightning_throughput.report.summary import FILE_NAME, RunSummary

_KEY = "throughput/summary"
_PICTURE_KEY = "throughput/picture"


def destinations_of_all(loggers: Iterable[Any], messages: Messages) -> list[Destination]:
    """A folder that several loggers share is listed once. A logger that fails costs one message."""
    found: dict[Any, Destination] = {}
    for logger in loggers:
        for one in messages.attempt(f"Writing to {type(logger).__name__}", destinations_of, logger) or ():
            found.setdefault(one.location if isinstance(one, Folder) else one, one)
    return list(found.values())


def destinations_of(logger: Any) -> list[Destination]:
    """We go by the names of its classes, so as to import no tracker."""
    kinds, name = {cls.__name__ for cls in type(logger).__mro__}, type(logger).__name__
    if "WandbLogger" in kinds:
        return [Folder(logger.experiment.dir, name), _Wandb(logger)]  # W&B uploads what is in the run's folder
    if "MLFlowLogger" in kinds:
        return [_MLflow(logger)]
    # `trainer.log_dir` is a collective, and knows only the first logger.
    folder, save_dir = getattr(logger, "log_dir", None), getattr(logger, "save_dir", None)
    if not folder and save_dir and os.path.abspath(save_dir) != os.getcwd():  # where runs would overwrite each other
        folder = save_dir
    found: list[Destination] = [Folder(os.fspath(folder), name)] if folder else []
    return [*found, _TensorBoard(logger)] if "TensorBoardLogger" in kinds else found


def _picture(summary: RunSummary) -> Any:
    """As a PIL image, or None without matplotlib."""
    if find_spec("matplotlib") is None or not summary.measured_steps:
        return None
    from PIL import Image

    from lightning_throughput.report.plot import plot

    png = io.BytesIO()
    plot({"this run": summary}, png)
    return Image.open(png).convert("RGB")


class _TensorBoard:
    def __init__(self, logger: Any) -> None:
        self.name, self._logger = type(logger).__name__, logger

    def write(self, summary: RunSummary, is_last: bool) -> None:
        if not is_last:
            return
        writer, step = self._logger.experiment, max((summary.totals.get("batches") or summary.steps) - 1, 0)
        writer.add_text(_KEY, textwrap.indent(str(summary), "    "), step)  # indented, Markdown leaves it as it is
        if picture := _picture(summary):
            import numpy as np

            writer.add_image(_PICTURE_KEY, np.asarray(picture), step, dataformats="HWC")


class _Wandb:
    """It sets the run's summary and logs no row, which would move W&B's own step."""

    def __init__(self, logger: Any) -> None:
        self.name, self._run = type(logger).__name__, logger.experiment

    def write(self, summary: RunSummary, is_last: bool) -> None:
        self._run.summary[_KEY] = str(summary)
        self._run.save(os.path.join(self._run.dir, FILE_NAME), base_path=self._run.dir, policy="now")
        if is_last and (picture := _picture(summary)):
            import wandb

            self._run.summary[_PICTURE_KEY] = wandb.Image(picture)


class _MLflow:
    """The run's artifacts pass through a temporary folder, where a resumed run finds its earlier parts."""

    def __init__(self, logger: Any) -> None:
        self.name, self._client, self._run_id = type(logger).__name__, logger.experiment, logger.run_id
        self._staging: tempfile.TemporaryDirectory[str] | None = None

    def write(self, summary: RunSummary, is_last: bool) -> None:
        if self._staging is None:
            self._staging = self._with_earlier_summary()
            self._folder = Folder(self._staging.name, self.name)
        self._folder.write(summary, is_last)
        staging = Path(self._staging.name)
        (staging / "throughput_summary.txt").write_text(f"{summary}\n", encoding="utf-8")
        if is_last and (picture := _picture(summary)):
            picture.save(staging / "throughput_summary.png")
        self._client.log_artifacts(self._run_id, self._staging.name)
        if is_last:
            self._staging.cleanup()

    def _with_earlier_summary(self) -> "tempfile.TemporaryDirectory[str]":
        staging = tempfile.TemporaryDirectory()
        if any(artifact.path == FILE_NAME for artifact in self._client.list_artifacts(self._run_id)):
            self._client.download_artifacts(self._run_id, FILE_NAME, staging.name)
        return staging
