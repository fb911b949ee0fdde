"""Intercepting the calls of a module without a forward hook.

Hooks are pickled and copied with their module, switch off fast paths, and are traced into compiled graphs. The slot
that `Module.compile` fills has none of these faults: torch drops it from a pickle, and Dynamo steps over it.
"""

import inspect
from collections.abc import Callable, Sized
from typing import Any

import torch
from torch.nn import Module

from lightning_throughput.patching import Wrapper, make_wrapper

_SLOT = "_compiled_call_impl"


class Interceptor:
    """While it is attached, a call of the module goes to `around(call, *args, **kwargs)`."""

    def __init__(self, module: Module, around: Callable[..., Any]) -> None:
        self._attributes = vars(module)  # `setattr` on a compiled module would reach the one inside it
        self._compiled_call = self._attributes.get(_SLOT)
        self._wrapper = make_wrapper(around, self._compiled_call or module._call_impl, replaced=self._compiled_call)

    def attach(self) -> None:
        if self._attributes.get(_SLOT) is self._compiled_call:
            self._attributes[_SLOT] = self._wrapper

    def detach(self) -> None:
        if self._attributes.get(_SLOT) is not self._wrapper:
            return
        if self._compiled_call is None:
            del self._attributes[_SLOT]
        else:
            self._attributes[_SLOT] = self._compiled_call


def is_compiled(module: Module) -> bool:
    call = vars(module).get(_SLOT)
    while isinstance(call, Wrapper):
        call = call.replaced
    return call is not None or "_orig_mod" in module._modules or has_compiled_forward(module)


def has_compiled_forward(module: Module) -> bool:
    """As after `module.forward = torch.compile(module.forward)`."""
    if "_orig_mod" in module._modules:
        return False
    return hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")


def uncompiled(module: Module) -> Module:
    return children(module).get("_orig_mod", module)


def dynamo_would_trace_interceptor(module: Module) -> bool:
    """Dynamo goes straight to `forward` unless something stands in the way."""
    has_hooks = module._forward_hooks or module._forward_pre_hooks
    has_hooks = has_hooks or module._backward_hooks or module._backward_pre_hooks
    has_own_call = type(module).__call__ is not Module.__call__ or "forward" in vars(module)
    return bool(has_hooks or has_own_call or _has_global_hooks())


def _has_global_hooks() -> bool:
    names = (
        "_global_forward_hooks",
        "_global_forward_pre_hooks",
        "_global_backward_hooks",
        "_global_backward_pre_hooks",
    )
    return any(getattr(torch.nn.modules.module, name) for name in names)


def own_parameters(module: Module) -> list[torch.Tensor]:
    return [parameter for parameter in module._parameters.values() if parameter is not None]


def children(module: Module) -> dict[str, Module]:
    return {name: child for name, child in module._modules.items() if child is not None}


def contents(module: Module) -> list[tuple[str, Any]]:
    """Its buffers, children and public attributes."""
    attributes = [(name, value) for name, value in vars(module).items() if not name.startswith("_")]
    return [*module._buffers.items(), *module._modules.items(), *attributes]


def live_children(module: Module) -> Sized:
    """It follows the module as that gains or loses a child."""
    return module._modules


def has_forward(module: Module) -> bool:
    """False for containers such as `ModuleList`."""
    return inspect.getattr_static(module, "forward") is not Module.forward  # a scripted class raises if it is asked
