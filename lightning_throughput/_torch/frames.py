"""Finds the module that is running from the Python stack, since hooks would be copied, pickled and compiled with it."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.nn import Module

from lightning_throughput._torch.operators import tensors_in

Note = TypeVar("Note")

_CALL = Module._call_impl.__code__
_KEY = "lightning_throughput_note"


def note_on_module_call(make: Callable[[Module, list[torch.Tensor]], Note]) -> Note | None:
    """One object for the innermost module call, made by `make(module, inputs)` when it is first asked for."""
    frame = next(_module_calls(), None)
    if frame is None:
        return None
    names = frame.f_locals  # keeps keys of ours for as long as the call lasts, and shows them to nobody
    if _KEY not in names:
        names[_KEY] = make(names["self"], tensors_in([names["args"], names["kwargs"]]))
    return names[_KEY]


def running_modules() -> list[Module]:
    return [frame.f_locals["self"] for frame in _module_calls()]


def _module_calls() -> Iterator[Any]:
    """The innermost comes first."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_code is _CALL:
            yield frame
        frame = frame.f_back


def own_tensors(module: Module) -> dict[str, torch.Tensor]:
    """Parameters, buffers and plain attributes, which is where FSDP1 puts its views."""
    held = dict([*module._parameters.items(), *module._buffers.items(), *vars(module).items()])
    return {name: value for name, value in held.items() if isinstance(value, torch.Tensor)}
