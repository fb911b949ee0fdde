"""Notices freezing, unfreezing and new weights, which change a step's FLOPs and none of its shapes."""

from operator import attrgetter

import torch
from torch.nn.parameter import is_lazy

from lightning_throughput._torch import modules

_CHECKED_EACH_STEP = 16
_REQUIRES_GRAD = attrgetter("requires_grad")


class TrainableWeights:
    """`fingerprint` stands for the model's weights, and for which of them are trained."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model, self._children = model, modules.live_children(model)
        self._turn = self.fingerprint = 0
        self.look_at_all()

    def has_changed(self) -> bool:
        """It checks only a few weights, spread over all layers, and other ones each time."""
        self._turn = turn = (self._turn + 1) % len(self._groups)
        flags = list(map(_REQUIRES_GRAD, self._groups[turn]))
        if flags == self._flags[turn] and len(self._children) == self._child_count:
            return False
        return self.look_at_all()

    def look_at_all(self) -> bool:
        """Returns whether anything has changed. This alone finds a weight that has been replaced, or added far down."""
        weights, before = list(self._model.parameters()), self.fingerprint
        stride = len(weights) // _CHECKED_EACH_STEP + 1
        self._groups = [weights[start::stride] for start in range(stride)]
        self._flags = [[weight.requires_grad for weight in group] for group in self._groups]
        self._child_count = len(self._children)
        size = sum([weight.numel() for weight in weights if not is_lazy(weight)])
        self.fingerprint = hash((self._child_count, size, *map(tuple, self._flags)))
        return self.fingerprint != before
