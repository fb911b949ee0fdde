"""Keeps the token ids that the model receives in a step, with the arguments of the calls that brought them there."""

from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_throughput.counting.fields import IDS_NAME
from lightning_throughput.probes.layers import Layer

# Generation calls the model once a token. Only the first of such calls is ever counted.
_MAX_CALLS_WITHOUT_GRAD = 8
_INTEGERS = (torch.int64, torch.int32)


class Caller(NamedTuple):
    layer: Layer
    arguments: dict[str | int, torch.Tensor]  # only ids, masks and the like: activations must not be kept alive


class IdsCall(NamedTuple):
    """A call of an embedding, or of a compiled module that holds one."""

    layer: Layer
    has_grad: bool
    ids: torch.Tensor
    callers: list[Caller]  # outermost first


class IdsTap:
    """A listener for the probes. `embeddings` are the layers whose ids it keeps."""

    def __init__(self, layers: frozenset[int] | None, embeddings: frozenset[int] | None) -> None:
        self.layers, self._embeddings = layers, embeddings
        self.ids_calls: list[IdsCall] = []
        self._calls_without_grad = 0
        self._stack: list[tuple[Layer, tuple[Any, ...], dict[str, Any]]] = []

    def entered(self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._stack.append((layer, args, kwargs))
        if not (embeds_ids(layer) if self._embeddings is None else layer.index in self._embeddings):
            return
        has_grad = torch.is_grad_enabled()
        if not has_grad:
            self._calls_without_grad += 1
            if self._calls_without_grad > _MAX_CALLS_WITHOUT_GRAD:
                return
        callers = [_caller(*call) for call in self._stack]
        if (ids := _ids_among(callers[-1].arguments)) is not None:
            self.ids_calls.append(IdsCall(layer, has_grad, ids, callers if layer.is_compiled else callers[:-1]))

    def left(self, layer: Layer, output: Any) -> None:
        self._stack.pop()


def embeds_ids(layer: Layer) -> bool:
    return bool(embeddings_in(layer))


def embeddings_in(layer: Layer) -> list[nn.Module]:
    candidates = layer.module.modules() if layer.is_compiled else [layer.module] if layer.weights else []
    return [module for module in candidates if _is_embedding(module)]


def _is_embedding(module: nn.Module) -> bool:
    """Libraries for tensor parallelism have classes of their own."""
    return "num_embeddings" in vars(module) and not isinstance(module, nn.EmbeddingBag)


def _caller(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Caller:
    names = layer.parameter_names
    named = [(names[i] if i < len(names) else i, value) for i, value in enumerate(args)]
    named += kwargs.items()
    arguments = {}
    for name, value in named:
        if isinstance(value, torch.Tensor):
            if not value.dtype.is_floating_point or "mask" in str(name):
                arguments[name] = value
        elif type(value) is dict:  # the whole batch, as one argument
            named += value.items()
    return Caller(layer, arguments)


def _ids_among(arguments: dict[str | int, torch.Tensor]) -> torch.Tensor | None:
    integers = {name: value for name, value in arguments.items() if value.dtype in _INTEGERS and value.ndim}
    if len(integers) > 1:
        integers = {name: value for name, value in integers.items() if IDS_NAME.search(str(name))} or integers
    ids = next(iter(integers.values()), None)
    return ids.values() if ids is not None and ids.is_nested else ids
