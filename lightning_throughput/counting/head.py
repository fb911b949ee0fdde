"""The positions of the model's head that get a gradient, which are those that the loss scores."""

import math
from typing import Any

import torch

from lightning_throughput._torch import dispatch
from lightning_throughput.counting.loss import Sum
from lightning_throughput.counting.model_calls import IdsTap
from lightning_throughput.probes.layers import Layer


class HeadCall:
    """A call of a layer whose output is as wide as a vocabulary, or as a set of tags."""

    def __init__(self, layer: Layer, order: int, logits: torch.Tensor) -> None:
        self.layer, self.order = layer, order
        self.positions, self.classes = positions_and_width(logits, layer)
        self.may_underflow = logits.dtype is torch.float16  # at a position that is already learnt
        self.gets_gradient: torch.Tensor | None = None  # for each position, once backward has run
        self.error: Exception | None = None
        self.hook = logits.register_hook(self._note_gradient)

    def _note_gradient(self, gradient: torch.Tensor | None) -> None:
        """It runs inside the user's backward pass, so it keeps a fault for later."""
        try:
            if type(gradient) is torch.Tensor:
                self.gets_gradient = self._positions_with_gradient(gradient)
        except Exception as error:
            self.error = error

    def _positions_with_gradient(self, gradient: torch.Tensor) -> torch.Tensor:
        axis = _axis_of_features(self.layer)
        with dispatch.unwatched(), torch.no_grad():
            # On a CPU, the maximum norm takes far longer.
            return (gradient.amax(axis) != 0) | (gradient.amin(axis) != 0)


def _axis_of_features(layer: Layer) -> int:
    return 1 if layer.is_convolution else -1


def positions_and_width(output: torch.Tensor, layer: Layer) -> tuple[int, int]:
    shape = list(output.shape)
    width = shape.pop(_axis_of_features(layer))
    return math.prod(shape), width


def logits_in(output: Any, layer: Layer) -> Any:
    """A model that is its own head may return more than its logits."""
    if layer.weights:
        return output
    if isinstance(output, dict):
        return output.get("logits")
    return output[0] if isinstance(output, tuple) and output else output


def gradients_of(calls: list[HeadCall]) -> list[torch.Tensor]:
    """For each call that backward reached, which of its positions got a gradient."""
    for call in calls:
        if call.error:
            raise call.error
    return [call.gets_gradient for call in calls if call.gets_gradient is not None]


def as_sums(calls: list[HeadCall]) -> list[Sum]:
    return [Sum(mask.numel(), kept_where=(mask,)) for mask in gradients_of(calls)]


class HeadTap(IdsTap):
    """Also follows the head. It reads all of its gradient, and so serves only where nothing cheaper is right."""

    def __init__(self, embeddings: frozenset[int], callers: frozenset[int], head: Layer) -> None:
        super().__init__(embeddings, callers | {head.index})
        self._head = head
        self.head_calls: list[HeadCall] = []

    def entered(self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """A compiled model is its own embedding and head."""
        if super().entered(layer, args, kwargs):
            return True
        if layer is self._head:
            self._stack.append((layer, args, kwargs))
        return layer is self._head

    def left(self, layer: Layer, output: Any) -> None:
        super().left(layer, output)
        logits = logits_in(output, layer) if layer is self._head else None
        if type(logits) is torch.Tensor and logits.requires_grad:
            self.head_calls.append(HeadCall(layer, len(self.head_calls), logits))
