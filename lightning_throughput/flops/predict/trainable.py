"""Notices freezing and unfreezing, which change a step's FLOPs and none of its shapes."""

from collections.abc import Iterable
from operator import attrgetter

import torch

_CHECKED_EACH_STEP = 16
_REQUIRES_GRAD = attrgetter("requires_grad")


class TrainableWeights:
    """It checks a few weights a step, spread over all layers."""

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        weights = list(parameters)
        stride = len(weights) // _CHECKED_EACH_STEP + 1
        self._groups = [weights[start::stride] for start in range(stride)]
        self._turn = 0
        self._read_all()

    def has_changed(self) -> bool:
        """If so, `fingerprint` is new."""
        self._turn = turn = (self._turn + 1) % len(self._groups)
        if list(map(_REQUIRES_GRAD, self._groups[turn])) == self._flags[turn]:
            return False
        self._read_all()
        return True

    def _read_all(self) -> None:
        self._flags = [[weight.requires_grad for weight in group] for group in self._groups]
        self.fingerprint = hash(tuple(map(tuple, self._flags)))
