"""Notices freezing, unfreezing and a new child module, which change a step's FLOPs and none of its shapes."""

from operator import attrgetter

import torch

from lightning_throughput._torch import modules

_CHECKED_EACH_STEP = 16
_REQUIRES_GRAD = attrgetter("requires_grad")


class TrainableWeights:
    """It checks a few weights a step, spread over all layers."""

    def __init__(self, model: torch.nn.Module) -> None:
        weights = list(model.parameters())
        stride = len(weights) // _CHECKED_EACH_STEP + 1
        self._groups = [weights[start::stride] for start in range(stride)]
        self._children = modules.live_children(model)
        self._turn = 0
        self._read_all()

    def has_changed(self) -> bool:
        """If so, `fingerprint` is new."""
        self._turn = turn = (self._turn + 1) % len(self._groups)
        flags = list(map(_REQUIRES_GRAD, self._groups[turn]))
        if flags == self._flags[turn] and len(self._children) == self._child_count:
            return False
        self._read_all()
        return True

    def _read_all(self) -> None:
        self._flags = [[weight.requires_grad for weight in group] for group in self._groups]
        self._child_count = len(self._children)
        self.fingerprint = hash((self._child_count, *map(tuple, self._flags)))
