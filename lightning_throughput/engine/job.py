"""What an integration hands to the monitor."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from lightning_throughput.counting.counter import Counter
from lightning_throughput.engine.agreement import Agreement
from lightning_throughput.engine.ranks import Ranks
from lightning_throughput.flops.predict.predictor import Predictor
from lightning_throughput.units import Totals


class Knowledge(NamedTuple):
    """What a short evaluation has learnt of a model."""

    modules: list[torch.nn.Module]
    counter: Counter
    predictor: Predictor


@dataclass(frozen=True)
class Job:
    """What the integration knows of a run before it starts."""

    model: torch.nn.Module
    device: torch.device
    ranks: Ranks
    agreement: Agreement
    framework: str = "lightning"  # or "fabric", "transformers" or "torch". Advice is given in its terms
    is_training: bool = True
    ranks_per_batch: int = 1  # how many ranks the framework gives the same batch
    uses_bf16: bool = False
    precision: str = ""  # as the framework names it
    loaders: Sequence[Any] = ()
    totals: Totals = field(default_factory=dict)  # of the runs before this one
    knowledge: Knowledge | None = None
    optimizers: Sequence[Any] = ()  # so that advice fits their settings
