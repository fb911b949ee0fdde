"""Keeps account of each running `autograd.Function`, and checks at its end that we saw all that it did."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from lightning_throughput._torch import operators
from lightning_throughput.flops.trace import unknown
from lightning_throughput.flops.trace.layers import Linear, ModuleCall, Operand, as_linear
from lightning_throughput.flops.trace.lineage import Blank, Fill
from lightning_throughput.flops.trace.weights import Weight
from lightning_throughput.flops.trace.work import Passes


class Owed(NamedTuple):
    """What a Function's forward leaves for its backward to be held against."""

    passes: Passes | None = None  # from a formula
    linear: Linear | None = None
    layer: str = ""  # the module whose weight it multiplied, if backward may be priced from that
    forward_was_unseen: bool = False
    forward_flops: float = 0


@dataclass(eq=False)
class FunctionCall:
    """One pass, forward or backward, of a Function. An unknown kernel outside any is treated as a call of its own."""

    name: str
    function: type | None = None
    is_backward: bool = False
    is_checked: bool = True  # torch's own Functions hide nothing
    rerun: bool = False
    owed: Owed = field(default_factory=Owed)
    # What it was given.
    inputs: list[torch.Tensor] = field(default_factory=list)
    activations: list[Operand] = field(default_factory=list)
    weights: dict[Weight, bool] = field(default_factory=dict)  # with whether each needs a gradient
    module: ModuleCall | None = None
    # What we saw inside.
    flops: float = 0
    used: set[Weight] = field(default_factory=set)
    largest_operand: int = 0
    storages: set[int] = field(default_factory=set)  # of its inputs, and all that visible operators made
    blanks: list[Blank] = field(default_factory=list)
    unpriced: list[str] = field(default_factory=list)
    explained: bool = False  # it ran a compiled graph, or a library's matmul, which take weights that we cannot follow

    @property
    def has_formula(self) -> bool:
        return self.owed.passes is not None

    def linear(self, outputs: list[torch.Tensor] | None) -> Linear | None:
        """The call as a linear layer. Without outputs, its own allocations must stand for them."""
        if len(self.weights) != 1:
            return None
        ((weight, trained),) = self.weights.items()
        features = self.module.features_of(weight) if self.module else weight.shape
        shapes = [blank.shape for blank in self.blanks] if outputs is None else [tuple(x.shape) for x in outputs]
        return as_linear(features, trained, self.activations, shapes)

    def owning_layer(self) -> str:
        """The module that is running, if the weights are its own. Only then is a matmul a safe guess."""
        if self.module is None or unknown.sounds_light(self.name):
            return ""
        return self.module.name if self.weights.keys() <= self.module.own.keys() else ""

    def forward_hides_work(self, outputs: list[Any]) -> bool:
        if self.unpriced:
            return True
        if self.explained:
            return False
        parts = [part for output in unknown.matrices(outputs) for part in operators.plain_parts(output)]
        returns_unseen = any(operators.storage_of(part) not in self.storages for part in parts)
        if not returns_unseen and all(blank.written for blank in self.blanks):
            return False
        if self.activations and any(map(self._went_unused, self.weights)):
            return True
        return not self.flops and unknown.looks_heavy(self.name, self.inputs, outputs)

    def backward_hides_work(self) -> bool:
        if self.unpriced:
            return True
        wrote_unseen = any(not blank.written and blank.fill is not Fill.ZEROS for blank in self.blanks)
        if self.owed.linear is not None:
            return (wrote_unseen or self.owed.forward_was_unseen) and self.missing_gradients() > 0
        return wrote_unseen and not self.explained and not self.flops and self.owed.forward_flops > 0

    def missing_gradients(self) -> int:
        linear = self.owed.linear
        if linear is None or not linear.work.flops:
            return 0
        return max(linear.gradients - round(self.flops / linear.work.flops), 0)

    def _went_unused(self, weight: Weight) -> bool:
        """An unseen kernel may have unpacked a quantised weight for a matmul that we did see."""
        if weight.packed and self.largest_operand >= torch.Size(weight.shape).numel():
            return False
        return weight not in self.used
