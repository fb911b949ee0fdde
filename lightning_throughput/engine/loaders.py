"""How the training loaders are set up, so that advice fits them."""

import gc
import os
from collections.abc import Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

# From a data set to its attributes, to a method or closure among them, to the object behind that.
_SEARCH_DEPTH, _MOST_OBJECTS = 5, 2000


class LoaderSetup(NamedTuple):
    workers: int | None = None  # None unless all are torch's DataLoaders
    has_persistent_workers: bool = False
    holds_model: bool = False  # it makes its batches as it goes, and can reach the model: an on-policy rollout
    is_custom: bool = False
    cores: int = 1  # that this process may use


def describe(loaders: Sequence[Any], model: torch.nn.Module) -> LoaderSetup:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    standard = [loader for loader in loaders if isinstance(loader, DataLoader)]
    streams = [loader for loader in loaders if not isinstance(loader, DataLoader)]
    is_custom = bool(streams)
    for loader in standard:
        if isinstance(loader.dataset, IterableDataset) and not loader.num_workers:
            streams.append(loader.dataset)
    return LoaderSetup(
        workers=min(loader.num_workers for loader in standard) if standard and not is_custom else None,
        has_persistent_workers=bool(standard) and all(loader.persistent_workers for loader in standard),
        holds_model=_can_reach(streams, {id(module) for module in model.modules()}),
        is_custom=is_custom,
        cores=cores,
    )


def _can_reach(objects: list[Any], wanted: set[int]) -> bool:
    for _ in range(_SEARCH_DEPTH):
        objects = [held for holder in objects for held in _held_by(holder)][:_MOST_OBJECTS]
        if any(id(held) in wanted for held in objects):
            return True
    return False


def _held_by(holder: Any) -> list[Any]:
    """Globals and classes lead everywhere, and a long container holds data."""
    kind = type(holder)
    if kind is FunctionType:
        return list(holder.__closure__ or ())
    if issubclass(kind, (type, ModuleType, torch.Tensor)) or kind.__name__ == "Trainer":
        return []
    if kind in (list, tuple, dict, set) and len(holder) > 64:
        return []
    return gc.get_referents(holder)
