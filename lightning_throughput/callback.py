"""A checkpoint from release 0.1 may hold a pickled callback among its hyperparameters, which names this module."""

from lightning_throughput.integrations.lightning.callback import ThroughputMFUCallback

__all__ = ["ThroughputMFUCallback"]
