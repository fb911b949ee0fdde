"""Which layers declare that they look ids up, and in what."""

from typing import NamedTuple

from torch import nn

from lightning_throughput.probes.layers import Layer


class Embedding(NamedTuple):
    vocabulary: int
    width: int
    pad_id: int | None = None


def declared_embedding(layer: Layer) -> Embedding | None:
    """Of a compiled layer, the largest that it holds."""
    candidates = layer.module.modules() if layer.is_compiled else [layer.module] if layer.weights else []
    embeddings = [_read(module) for module in candidates if _is_embedding(module)]
    return max(embeddings, key=lambda embedding: embedding.vocabulary, default=None)


def _is_embedding(module: nn.Module) -> bool:
    """Libraries for tensor parallelism have classes of their own."""
    return "num_embeddings" in vars(module) and not isinstance(module, nn.EmbeddingBag)


def _read(module: nn.Module) -> Embedding:
    settings = vars(module)
    return Embedding(settings["num_embeddings"], settings.get("embedding_dim", 0), settings.get("padding_idx"))
