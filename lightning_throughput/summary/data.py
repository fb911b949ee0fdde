"""A callback that release 0.1 pickled after a run names this module for its summary."""

from lightning_throughput.report.data import Finding, Setup
from lightning_throughput.report.summary import RunSummary

__all__ = ["Finding", "RunSummary", "Setup"]
