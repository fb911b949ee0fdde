"""Recognises weight matrices however they are stored, and follows them through views, casts and copies.

A weight is known by who it is, and found by where it lies now. ZeRO-2 and FSDP1 keep many weights in one storage, and
ZeRO-3 gives a weight new storage at each gather.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from lightning_throughput._torch import frames, operators


@dataclass(eq=False)
class Weight:
    """What the step was seen to do with one weight matrix."""

    shape: tuple[int, ...]
    packed: bool  # quantised, so that its shape may say nothing of the layer's
    name: str = ""
    held: bool = False  # some operator took it, if only to make a view
    read: bool = False  # some operator took its values
    used: bool = False  # ... together with an activation, or in a priced kernel
    expected_by: str = ""  # what shows that something must have read it


NONE: frozenset[Weight] = frozenset()


def is_weight_matrix(value: Any) -> bool:
    if type(value) is torch.Tensor and value._base is None:
        return False  # most tensors of a step, and quick to tell
    if not isinstance(value, torch.Tensor) or is_lazy(value) or value.is_nested or value.ndim < 2:
        return False
    if isinstance(value, torch.nn.Parameter):
        return _is_matrix(value) or (_is_packed(value) and value.numel() > 1)
    return operators.flat_parameter_behind(value) is not None and _is_matrix(value)


class Weights:
    """The weights of one step. It holds no tensor."""

    def __init__(self) -> None:
        self.by_identity: dict[Hashable, Weight] = {}
        self._places: dict[int, dict[Weight, range]] = {}  # storage -> the bytes of it that each weight takes
        self._copies: dict[int, frozenset[Weight]] = {}  # storage -> the weights that it was made from

    def among(self, tensor: torch.Tensor, spanning: bool = False) -> frozenset[Weight]:
        """The weights that a tensor is, lies within or was made from. `spanning`: also those that it covers."""
        if is_weight_matrix(tensor):
            weight = self._register(tensor)
            weight.held = True
            return frozenset([weight])
        storage = operators.storage_of(tensor)
        places = self._places.get(storage)
        if not places:
            return self._copies.get(storage, NONE)
        span = _span(tensor)
        if spanning:
            return frozenset(w for w, place in places.items() if place.start < span.stop and span.start < place.stop)
        return frozenset(w for w, place in places.items() if place.start <= span.start and span.stop <= place.stop)

    def note_viewed(self, tensor: torch.Tensor) -> None:
        if is_weight_matrix(tensor):
            self._register(tensor).held = True

    def may_lie_in(self, storages: list[int]) -> bool:
        return not (self._places.keys().isdisjoint(storages) and self._copies.keys().isdisjoint(storages))

    def of_module(self, module: torch.nn.Module) -> dict[Weight, bool]:
        """The module's own, each with whether it needs a gradient. GPTQ and its like keep theirs in buffers."""
        found = {}
        for name, tensor in frames.own_tensors(module).items():
            is_packed_buffer = "weight" in name and not is_lazy(tensor) and _is_packed(tensor) and _is_matrix(tensor)
            if is_weight_matrix(tensor) or is_packed_buffer:
                weight = self._register(tensor)
                weight.name = f"{type(module).__name__}.{name}"
                found[weight] = tensor.requires_grad
        return found

    def note_fresh(self, storage: int, made_from: frozenset[Weight]) -> None:
        """New memory, perhaps at the address of something that has gone."""
        self._places.pop(storage, None)
        self.note_written(storage, made_from)

    def note_written(self, storage: int, made_from: frozenset[Weight]) -> None:
        if made_from:
            self._copies[storage] = made_from
        else:
            self._copies.pop(storage, None)

    def _register(self, tensor: torch.Tensor) -> Weight:
        flat = None if isinstance(tensor, torch.nn.Parameter) else operators.flat_parameter_behind(tensor)
        identity = id(tensor) if flat is None else (id(flat), tensor.storage_offset())
        if identity not in self.by_identity:
            self.by_identity[identity] = Weight(tuple(tensor.shape), _is_packed(tensor))
        weight = self.by_identity[identity]
        for part in operators.plain_parts(tensor):
            self._places.setdefault(operators.storage_of(part), {})[weight] = _span(part)
        return weight


def _is_matrix(tensor: torch.Tensor) -> bool:
    return sum(size > 1 for size in tensor.shape) >= 2


def _is_packed(tensor: torch.Tensor) -> bool:
    """Under FSDP, bitsandbytes passes its bytes off as floats."""
    return not (tensor.is_floating_point() or tensor.is_complex()) or hasattr(tensor, "quant_state")


def _span(tensor: torch.Tensor) -> range:
    """From the first byte of its storage that a tensor takes to the last."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return range(1)
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    start = int(tensor.storage_offset())
    return range(start * tensor.itemsize, (start + last + 1) * tensor.itemsize)
