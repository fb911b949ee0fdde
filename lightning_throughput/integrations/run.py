"""What a run does after each step and at its end, in any framework."""

from abc import ABC, abstractmethod

from lightning_throughput.engine.metrics import Metrics
from lightning_throughput.engine.monitor import Monitor
from lightning_throughput.messages import Messages
from lightning_throughput.patching import Patches
from lightning_throughput.report.storage import Destination, SummaryWriter
from lightning_throughput.report.summary import RunSummary


class BaseRun(ABC):
    """One run on one rank. A subclass tells the monitor what its framework does, and delivers the figures."""

    is_training = True

    def __init__(self, monitor: Monitor, messages: Messages) -> None:
        self.monitor, self.tracker, self.messages = monitor, monitor.tracker, messages
        self._patches = Patches()
        self._writer: SummaryWriter | None = None

    def begin(self) -> None:
        if self.monitor.should_stop:  # the runs before this one have used up its budget
            self._stop()

    def after_step(self, step: int) -> None:
        """`step` counts from zero. At a log step this is a collective, so all ranks must call it at the same point."""
        if (step + 1) % self.monitor.steps_between_duties:
            return
        row = self.monitor.after_step(step, self._remaining_seconds)
        if self.monitor.should_stop:
            self._stop()
        if row:
            self._write_row(row, step)
            if "time/step_sec" in row:
                self.messages.attempt("Writing the summary", self._write_summary_if_due)

    def finish(self, failed: bool) -> RunSummary | None:
        """Takes off all that was attached, and writes the last row and the summary."""
        self.messages.attempt("Measuring", self._before_finish, failed)
        self._patches.undo()
        step = max(self._steps_done() - 1, 0)
        row = self.monitor.finish(step, failed)
        if row:
            self._write_last_row(row, step, failed)
        summary = self.monitor.summary(is_finished=not failed)
        if summary and self.is_training:
            return (
                self.messages.attempt("Writing the summary", lambda: self._summary_writer().write_last(summary))
                or summary
            )
        return summary

    def _write_summary_if_due(self) -> None:
        writer = self._summary_writer()
        if writer.is_due and (summary := self.monitor.summary(is_finished=False)):
            writer.write_soon(summary)

    def _summary_writer(self) -> SummaryWriter:
        """Not made sooner, since a logger may start its run when it is asked for its folder."""
        if self._writer is None:
            self._writer = SummaryWriter(self._destinations(), self.monitor.host_seconds, self._writing_failed)
        return self._writer

    def _writing_failed(self, name: str, error: Exception) -> None:
        self.messages.failed(f"Writing to {name}", error)

    @abstractmethod
    def _steps_done(self) -> int:
        """Those before a resume too."""

    @abstractmethod
    def _remaining_seconds(self, step_seconds: float) -> float: ...

    @abstractmethod
    def _stop(self) -> None:
        """Ends the training loop before its next step."""

    def _before_finish(self, failed: bool) -> None:  # noqa: B027
        """While all is still attached."""

    @abstractmethod
    def _write_row(self, row: Metrics, step: int) -> None: ...

    def _write_last_row(self, row: Metrics, step: int, failed: bool) -> None:
        self._write_row(row, step)

    @abstractmethod
    def _destinations(self) -> list[Destination]:
        """Where the summary goes. Empty on all ranks but the first."""


def for_loggers(row: Metrics) -> Metrics:
    """The total of FLOPs passes the 64 bits that loggers allow an integer."""
    if "seen/flops" in row:
        return {**row, "seen/flops": float(row["seen/flops"])}
    return row
