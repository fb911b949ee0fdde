"""True throughput and MFU for PyTorch Lightning: `Trainer(callbacks=[ThroughputMFUCallback()])`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_throughput.counting.custom import BatchCounts
    from lightning_throughput.flops.config import flops_per_token
    from lightning_throughput.hardware.peaks import peak_flops
    from lightning_throughput.integrations.lightning.callback import ThroughputMFUCallback
    from lightning_throughput.integrations.plain.monitor import Monitor
    from lightning_throughput.integrations.transformers.callback import TransformersCallback as TransformersCallback
    from lightning_throughput.report.data import Finding
    from lightning_throughput.report.summary import RunSummary
    from lightning_throughput.sampler import LengthAwareSampler

# `TransformersCallback` is left out, so that `import *` does not load transformers.
__all__ = [
    "BatchCounts",
    "Finding",
    "LengthAwareSampler",
    "Monitor",
    "RunSummary",
    "ThroughputMFUCallback",
    "flops_per_token",
    "peak_flops",
]

# Loaded on first use, so that `lightning-throughput report` does not wait seconds for torch, and no framework
# brings in another.
_HOMES = {
    "BatchCounts": "counting.custom",
    "Finding": "report.data",
    "LengthAwareSampler": "sampler",
    "Monitor": "integrations.plain.monitor",
    "RunSummary": "report.summary",
    "ThroughputMFUCallback": "integrations.lightning.callback",
    "TransformersCallback": "integrations.transformers.callback",
    "flops_per_token": "flops.config",
    "peak_flops": "hardware.peaks",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name == "ThroughputMFUCallback":
        value.join_loaded_lightnings()  # LightningCLI checks the class as soon as it has looked it up
    return value


def __dir__() -> list[str]:
    return list(_HOMES)
