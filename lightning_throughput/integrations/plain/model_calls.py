"""Tells when a loop calls its model."""

from collections.abc import Callable
from typing import Any

from torch import nn

from lightning_throughput._torch import autograd, compiler, modules
from lightning_throughput.patching import Patches


class ModelCalls:
    """Reports each call of the models. It must be attached before the engine's probes, which then go around it."""

    def __init__(self, holder: nn.Module) -> None:
        self.listener: Callable[[Any], None] | None = None  # gets the call's arguments
        self._modules = _callable_parts(holder)
        self._interceptors = [modules.Interceptor(module, self._on_call) for module in self._modules]

    def attach(self, patches: Patches) -> None:
        for module, interceptor in zip(self._modules, self._interceptors):
            would_be_traced = not modules.is_compiled(module) and modules.dynamo_would_trace_interceptor(module)
            if not (would_be_traced and compiler.is_in_use()):
                interceptor.attach()
                patches.on_undo(interceptor.detach)

    def _on_call(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.listener and autograd.backward_node() is None:  # in backward it is recomputation
            self.listener((args, kwargs))
        return call(*args, **kwargs)


def _callable_parts(container: nn.Module) -> list[nn.Module]:
    parts = []
    for child in container.children():
        parts += [child] if modules.has_forward(child) else _callable_parts(child)
    return parts
