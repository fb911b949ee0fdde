"""A step may change a mask in place once the model has had it, as to leave the prompt out of the loss."""

from typing import Any

import torch

from lightning_throughput._torch import dispatch
from lightning_throughput._torch.autograd import version_of
from lightning_throughput.probes.layers import Layer


class MaskCopies:
    """Copies the masks of one step as they reach its layers."""

    def __init__(self) -> None:
        self._masks: list[torch.Tensor] = []  # so that no id is used twice
        self._copies: dict[tuple[int, int], torch.Tensor] = {}  # by the mask's id and version

    @property
    def any_has_changed(self) -> bool:
        return any(version_of(mask) != version for mask, (_, version) in zip(self._masks, self._copies))

    def in_arguments(self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """The same `args` and `kwargs`, but for the masks among them."""
        names = layer.parameter_names
        named_args = tuple(map(self._copy_if_mask, names, args))
        return named_args + args[len(names) :], {name: self._copy_if_mask(name, one) for name, one in kwargs.items()}

    def _copy_if_mask(self, name: str, value: Any) -> Any:
        if "mask" not in name or type(value) is not torch.Tensor or value.ndim != 2 or value.requires_grad:
            return value
        key = id(value), version_of(value)
        if key not in self._copies:
            with dispatch.unwatched():
                self._copies[key] = value.clone()
            self._masks.append(value)
        return self._copies[key]
