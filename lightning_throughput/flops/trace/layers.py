"""What the module that is running tells of a kernel that we cannot see into."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from lightning_throughput._torch import frames
from lightning_throughput.flops.trace import matmuls, unknown
from lightning_throughput.flops.trace.lineage import Blank, Fill
from lightning_throughput.flops.trace.weights import Weight, Weights
from lightning_throughput.flops.trace.work import Work

Shape = tuple[int, ...]


class Operand(NamedTuple):
    """What we keep of an activation."""

    shape: Shape
    bits: int
    needs_gradient: bool


def operands_of(tensors: list[torch.Tensor]) -> list[Operand]:
    return [
        Operand(tuple(x.shape), matmuls.computed_bits(x), x.requires_grad and torch.is_grad_enabled())
        for x in unknown.matrices(tensors)
    ]


class Linear(NamedTuple):
    """A call that is shaped like a linear layer's."""

    work: Work
    gradients: int  # how many times backward does that work


def as_linear(features: Shape, trained: bool, inputs: list[Operand], outputs: list[Shape]) -> Linear | None:
    """The matmul with a weight of shape `features`, either way round, that turns the one input into an output."""
    inputs = [x for x in inputs if x.shape[-1] in features]
    if len(features) != 2 or len(inputs) != 1:
        return None
    (x,) = inputs
    rows, inner = math.prod(x.shape[:-1]), x.shape[-1]
    columns = math.prod(features) // inner
    if not any(shape[-1:] == (columns,) and math.prod(shape) == rows * columns for shape in outputs):
        return None
    return Linear(matmuls.matmul(rows, inner, columns, x.bits), x.needs_gradient + trained)


@dataclass(eq=False)
class ModuleCall:
    """One call of a module, without its children's. It holds no tensor."""

    name: str
    inputs: list[Operand]
    stated_features: Shape  # (out_features, in_features), if it has them
    rerun: bool
    own: dict[Weight, bool] = field(default_factory=dict)  # with whether each gets a gradient from this call
    childrens: set[Weight] = field(default_factory=set)
    used: set[Weight] = field(default_factory=set)
    blanks: list[Blank] = field(default_factory=list)

    def features_of(self, weight: Weight) -> Shape:
        return self.stated_features if weight.packed else weight.shape


class Layers:
    """Finds kernels that a module calls directly, outside any `autograd.Function`, as many do in evaluation."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._allocating: dict[ModuleCall, None] = {}  # a set that keeps its order

    def running(self, rerun: bool, with_weights: bool = False) -> ModuleCall | None:
        """The weights are looked up anew each time, since under ZeRO-3 they are empty when the call begins."""

        def begin(module: torch.nn.Module, inputs: list[torch.Tensor]) -> tuple[torch.nn.Module, ModuleCall]:
            stated = tuple(getattr(module, name, None) for name in ("out_features", "in_features"))
            features = tuple(size for size in stated if isinstance(size, int))
            return module, ModuleCall(type(module).__name__, operands_of(inputs), features, rerun)

        found = frames.note_on_module_call(begin)
        if found is None:
            return None
        module, call = found
        if with_weights:
            for weight, trained in self._weights.of_module(module).items():
                call.own.setdefault(weight, trained and torch.is_grad_enabled())
            for child in module.children():
                call.childrens.update(self._weights.of_module(child))
        return call

    def allocated(self, blank: Blank, rerun: bool) -> None:
        if call := self.running(rerun, with_weights=True):
            call.blanks.append(blank)
            self._allocating[call] = None

    def unseen_layers(self) -> list[tuple[ModuleCall, Weight, Linear | None]]:
        """Calls in which something unseen wrote memory, and a weight went unused. With its price, if it has one."""
        found: list[tuple[ModuleCall, Weight, Linear | None]] = []
        for call in self._allocating:
            blanks = [blank for blank in call.blanks if not blank.written]
            unused = [weight for weight in call.own if weight not in call.used]
            if len(call.own) == 1 and unused and (linear := _as_linear(call, unused[0], blanks)):
                # Its backward would be as unseen, and we could not tell whether it ran.
                found.append((call, unused[0], None if linear.gradients else linear))
                continue
            for weight in (*call.own, *call.childrens):
                if not weight.used and any(_points_to(blank, weight, call) for blank in blanks):
                    found.append((call, weight, None))
        return found


def _as_linear(call: ModuleCall, weight: Weight, blanks: list[Blank]) -> Linear | None:
    outputs = [
        blank.shape for blank in blanks if blank.fill is Fill.NOTHING or (blank.fill is Fill.FOREIGN and weight.held)
    ]
    return as_linear(call.features_of(weight), call.own[weight], call.inputs, outputs)


def _points_to(blank: Blank, weight: Weight, call: ModuleCall) -> bool:
    """A module may hold a weight that it has no use for, and zeros and constants are common, so those need more."""
    if blank.fill is Fill.NOTHING:
        return weight in call.own or blank.shape[-1] in weight.shape or weight.packed
    if blank.fill is Fill.FOREIGN:
        return weight.held and not weight.read
    is_its_output = as_linear(call.features_of(weight), False, call.inputs, [blank.shape]) is not None
    is_its_weight = list(call.own) == [weight] and (weight.held or bool(call.stated_features))
    return is_its_weight and is_its_output and not weight.read
