"""Tells which work in a Function's backward repeats its forward."""

from collections import Counter
from collections.abc import Hashable

from lightning_throughput.flops.trace.work import Work


class Repeats:
    """Work in backward that depends on no gradient need not be recomputation: a fused loss may work out its gradients
    first and scale them last. So it must also be like work of the same Function's forward, and no more than that.
    """

    def __init__(self) -> None:
        self._left: dict[type, Counter[Hashable]] = {}

    def note_forward(self, function: type, work: Work) -> None:
        self._left.setdefault(function, Counter())[_kind(work)] += round(work.flops)

    def claim(self, function: type, work: Work) -> bool:
        left = self._left.get(function, Counter())
        if left[_kind(work)] < work.flops / 2:
            return False
        left[_kind(work)] -= round(work.flops)
        return True


def _kind(work: Work) -> Hashable:
    """A matmul goes by the axis that it sums over, which stays whole however the others are chunked."""
    if work.attention:
        return "attention"
    if work.convolution:
        return "convolution"
    return work.extents[2] if len(work.extents) == 4 else None
