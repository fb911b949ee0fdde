"""What we need to know of `torch.compile`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch

from lightning_throughput.patching import Patches


def on_compile(callback: Callable[[Any], None], patches: Patches) -> None:
    """Call back whenever torch compiles, autotunes or records a CUDA graph."""
    from torch._dynamo.callback import callback_handler

    def started(details: Any = None) -> None:  # before torch 2.8 there are no details
        callback(details)

    def unregister() -> None:
        with suppress(ValueError):  # torch.compiler.reset() has dropped it
            callback_handler.remove_start_callback(started)

    keep_dynamo_out()
    callback_handler.register_start_callback(started)
    patches.on_undo(unregister)


@cache
def keep_dynamo_out() -> None:
    """A compiled `training_step` that optimises by hand calls our code, which must not become graphs."""
    from torch._dynamo import trace_rules

    trace_rules.add("lightning_throughput")


def is_in_use() -> bool:
    """Whether anything in this process has been passed to `torch.compile`."""
    from torch._dynamo.eval_frame import cached_backends

    return any(backend is not None for backend in cached_backends.values())  # `disable` leaves a None


def compiles_autograd() -> bool:
    """Whether a backward pass that began now would run as one compiled graph."""
    return getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False)


def is_tracing() -> bool:
    """True while the compiler, or DTensor's shape propagation, runs operators on fake tensors."""
    fake_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return fake_mode is not None or torch._guards.CompileContext.try_get() is not None


def tolerates_dispatch_modes() -> bool:
    """Under a mode, torch 2.9 compiles a model again, and older releases run it uncompiled or raise."""
    return release() >= (2, 10)


def release() -> tuple[int, ...]:
    return tuple(int(part) for part in torch.__version__.split(".")[:2])


@contextmanager
def dynamo_paused() -> Iterator[None]:
    """After a graph break Dynamo is offered every Python frame, those of the libraries that we call included."""
    set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
    before = set_eval_frame(None)
    try:
        yield
    finally:
        set_eval_frame(before)


@cache
def dtypes_by_abbreviation() -> dict[str, torch.dtype]:
    """As the source of a graph spells them, such as 'bf16'."""
    graph: Any = torch.fx.graph
    return {abbreviation: dtype for dtype, abbreviation in graph.dtype_abbrs.items()}
