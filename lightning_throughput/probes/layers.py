"""The modules of a model whose calls can be probed."""

import inspect
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from torch import nn
from torch.nn.parameter import is_lazy

from lightning_throughput._torch import modules
from lightning_throughput.probes.unregistered import unregistered_modules

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@dataclass(eq=False)
class Layer:
    """A module that has weight matrices, of its own or further down."""

    index: int
    name: str
    module: nn.Module
    part: str  # the top-level child that it belongs to
    is_outermost: bool  # no module that can be called stands between it and the model
    weights: int  # the elements of its own matrices
    is_compiled: bool

    @cached_property
    def group(self) -> str:
        """The same for the repeats of a block, such as `layers.*.mlp.up_proj`, whose inputs count together."""
        return f"{re.sub(r'[0-9]+', '*', self.name)}: {type(self.module).__name__} of {self.weights}"

    @cached_property
    def is_convolution(self) -> bool:
        return isinstance(self.module, _CONVOLUTIONS)

    @property
    def is_trained(self) -> bool:
        return any(parameter.requires_grad for parameter in self.module.parameters())

    def is_still_in(self, model: nn.Module) -> bool:
        found: nn.Module | None = model
        for name in self.name.split("."):
            found = None if found is None else modules.children(found).get(name)
        return found is self.module

    def rough_flops(self, input_shape: tuple[int, ...]) -> float:
        """Forward and backward, if each position of the input meets each of the layer's own weights."""
        if not input_shape or "num_embeddings" in vars(self.module):
            return 0
        features = input_shape[1] if self.is_convolution else input_shape[-1]
        return 6 * self.weights * math.prod(input_shape) / max(features, 1)

    @cached_property
    def parameter_names(self) -> list[str]:
        """Those of `forward`, to name the arguments that come by position."""
        try:
            parameters = inspect.signature(modules.uncompiled(self.module).forward).parameters.values()
        except (TypeError, ValueError):
            return []
        return [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]


def find_layers(model: nn.Module) -> list[Layer]:
    """All but the model itself. We do not go into compiled modules, where a probe would become part of the graph."""
    layers: list[Layer] = []
    seen: set[nn.Module] = set()
    for part, child in (*modules.children(model).items(), *unregistered_modules(model)):
        for name, module, is_outermost in _walk(part, child, True, seen):
            layers.append(Layer(len(layers), name, module, part, is_outermost, _weights(module), _is_opaque(module)))
    return layers


def _walk(
    name: str, module: nn.Module, is_outermost: bool, seen: set[nn.Module]
) -> Iterator[tuple[str, nn.Module, bool]]:
    if module in seen or not any(map(_weights, module.modules())):
        return
    seen.add(module)
    is_callable = modules.has_forward(module)
    if is_callable:
        yield name, module, is_outermost
    if not _is_opaque(module):
        for child_name, child in modules.children(module).items():
            yield from _walk(f"{name}.{child_name}", child, is_outermost and not is_callable, seen)


def _is_opaque(module: nn.Module) -> bool:
    """DataParallel copies its module's attributes to each replica, and a probe would call the original."""
    return modules.is_compiled(module) or isinstance(module, nn.DataParallel) or hasattr(type(module), "inlined_graph")


def _weights(module: nn.Module) -> int:
    parameters = [parameter for parameter in modules.own_parameters(module) if not is_lazy(parameter)]
    elements = sum(math.prod(parameter.shape) for parameter in parameters if parameter.ndim >= 2)
    # A lazy or sharded layer has no matrix until it runs.
    return elements or int(isinstance(module, (nn.Linear, nn.Embedding, *_CONVOLUTIONS)))
