"""What one rank knows of a run, beyond the figures that all ranks share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from lightning_throughput._torch import modules
from lightning_throughput.engine.loaders import LoaderSetup
from lightning_throughput.engine.timeline import Timeline
from lightning_throughput.profiling.records import Profile


class ModelFacts(NamedTuple):
    """What advice has to fit."""

    is_compiled: bool = False  # in whole or in part
    weights: int = 0  # that are trained
    embedding_weights: int = 0  # those of them that could have sparse gradients, and do not

    @classmethod
    def of(cls, model: torch.nn.Module) -> "ModelFacts":
        tables = {}
        others: set[int] = set()
        for module in model.modules():
            if isinstance(module, (torch.nn.Embedding, torch.nn.EmbeddingBag)) and not module.sparse:
                tables[id(module.weight)] = module.weight
            else:
                others.update(map(id, modules.own_parameters(module)))  # a table that is tied to a head stays dense
        return cls(
            is_compiled=any(map(modules.is_compiled, model.modules())),
            weights=sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
            embedding_weights=sum(w.numel() for key, w in tables.items() if w.requires_grad and key not in others),
        )


@dataclass(frozen=True)
class Evidence:
    """It comes from the rank that writes the summary."""

    framework: str
    rank: int
    host_of: Callable[[int], str]
    timeline: Timeline
    runs_behind: bool  # the device has a queue, and the host runs ahead of it
    profile: Profile | None
    loaders: LoaderSetup
    model: ModelFacts
    optimizers: Sequence[Any]
    detects_anomalies: bool
    recompile_reason: str | None

    @property
    def is_compiled(self) -> bool:
        has_graphs = self.profile is not None and any(operator.is_compiled for operator in self.profile.records)
        return self.model.is_compiled or has_graphs
