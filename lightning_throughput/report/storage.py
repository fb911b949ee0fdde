"""Writes a run's summary while it runs: atomically, off the training thread, and never over another run's."""

import threading
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

from lightning_throughput.report.summary import FILE_NAME, RunSummary, SummaryError, locate

# The gap between two writes doubles from the first to the longest.
_FIRST_GAP_SECONDS, _LONGEST_GAP_SECONDS = 10, 120
_LAST_WRITE_SECONDS = 120  # how long the end of a run waits for storage that hangs


class Destination(Protocol):
    name: str  # for a message

    def write(self, summary: RunSummary, is_last: bool) -> None: ...


class Folder:
    """Any folder that fsspec can reach.

    A summary that is there already becomes an earlier part of a run that was resumed. Any other is moved aside.
    """

    def __init__(self, location: str, name: str) -> None:
        self.location, self.name = location, name
        self.earlier_parts: list[dict[str, Any]] = []
        self._has_written = False

    def write(self, summary: RunSummary, is_last: bool) -> None:
        filesystem, folder = locate(self.location)
        path = f"{folder}/{FILE_NAME}"
        if filesystem.isfile(path):
            found = None
            with suppress(SummaryError):
                found = RunSummary.load(self.location)
            if found and not self._has_written and _was_resumed(summary):
                part = found.to_dict()
                self.earlier_parts = [*part.pop("earlier_parts"), part]
            elif found is None or found.run_id != summary.run_id:
                other_run = found.run_id if found and found.run_id.isalnum() else uuid.uuid4().hex[:12]
                filesystem.mv(path, f"{path.removesuffix('.json')}_{other_run}.json")
        replace(summary, earlier_parts=self.earlier_parts).save(self.location)
        self._has_written = True


def _was_resumed(summary: RunSummary) -> bool:
    return (summary.totals.get("batches") or 0) > summary.steps


class SummaryWriter:
    """`on_failure(name, error)` is called on the caller's own thread, at a later call."""

    def __init__(
        self,
        destinations: Sequence[Destination],
        host_seconds: Callable[[], float],
        on_failure: Callable[[str, Exception], None],
    ) -> None:
        self._destinations, self._now, self._on_failure = destinations, host_seconds, on_failure
        self._next_write = self._now()
        self._gap = _FIRST_GAP_SECONDS
        self._thread: threading.Thread | None = None
        self._failures: list[tuple[str, Exception]] = []
        self._have_failed: set[Destination] = set()

    @property
    def is_due(self) -> bool:
        is_busy = self._thread is not None and self._thread.is_alive()
        return bool(self._destinations) and not is_busy and self._now() >= self._next_write

    def write_soon(self, summary: RunSummary) -> None:
        self._next_write = self._now() + self._gap
        self._gap = min(2 * self._gap, _LONGEST_GAP_SECONDS)
        self._report_failures()
        self._thread = threading.Thread(
            target=self._write, args=(summary, False), name="throughput-summary", daemon=True
        )
        self._thread.start()

    def wait(self) -> bool:
        """Returns False if a write is still under way."""
        if self._thread:
            self._thread.join(_LAST_WRITE_SECONDS)
        return self._thread is None or not self._thread.is_alive()

    def write_last(self, summary: RunSummary) -> RunSummary:
        """Returns the summary with the earlier parts of its run."""
        if self.wait():
            self._write(summary, is_last=True)
        else:
            self._on_failure("the summary's folder", TimeoutError("an earlier write has not returned"))
        self._report_failures()
        folders = [folder for folder in self._destinations if isinstance(folder, Folder) and folder.earlier_parts]
        return replace(summary, earlier_parts=folders[0].earlier_parts) if folders else summary

    def _write(self, summary: RunSummary, is_last: bool) -> None:
        for destination in self._destinations:
            try:
                destination.write(summary, is_last)
            except Exception as error:
                # A first failure may pass: MLflow's file store raises if it is read while a metric is being added.
                if is_last or destination in self._have_failed:
                    self._failures.append((destination.name, error))
                self._have_failed.add(destination)

    def _report_failures(self) -> None:
        while self._failures:
            self._on_failure(*self._failures.pop(0))
