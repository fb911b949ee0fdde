"""What is known of the model and its loaders before any batch."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, default_collate

from lightning_throughput.options import Options


class Hints(NamedTuple):
    reads_text: bool = False  # the model has a vocabulary, or an argument of ours speaks of tokens
    encoder_decoder: bool = False
    stacked: bool = False  # torch's default collator made the batch, so the first axis of every tensor is the batch
    batch_sizes: frozenset[int] = frozenset()  # the loaders' own. They check a count, and are never the count
    last_batch_sizes: frozenset[int] = frozenset()  # what is left for the end of an epoch


def model_hints(model: torch.nn.Module, loaders: Sequence[Any], options: Options) -> Hints:
    configs = [vars(module)["config"] for module in model.modules() if "config" in vars(module)]
    has_vocabulary = any(_setting(config, "vocab_size") is not None for config in configs)
    torch_loaders = [loader for loader in loaders if isinstance(loader, DataLoader)]
    stated_sizes = [loader.batch_size or _setting(loader.batch_sampler, "batch_size") for loader in torch_loaders]
    return Hints(
        reads_text=has_vocabulary or options.pad_token_id is not None or bool(options.flops_per_token),
        encoder_decoder=any(_setting(config, "is_encoder_decoder") is True for config in configs),
        stacked=bool(loaders) and all(getattr(loader, "collate_fn", None) is default_collate for loader in loaders),
        batch_sizes=frozenset(size for size in stated_sizes if type(size) is int and size > 0),
        last_batch_sizes=frozenset(filter(None, map(_last_batch_size, torch_loaders))),
    )


def _last_batch_size(loader: Any) -> int:
    """0 if it is full, or if the loader cannot say."""
    try:
        batches = loader.batch_sampler
        return 0 if batches.drop_last else len(batches.sampler) % batches.batch_size
    except Exception:
        return 0


def _setting(config: Any, name: str) -> Any:
    """A config may be anything, and its `__getattr__` may raise anything or invent an entry."""
    if isinstance(config, Mapping):
        return config.get(name)
    try:
        return object.__getattribute__(config, name)
    except Exception:
        return None
