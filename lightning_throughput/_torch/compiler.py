"""What we need to know of `torch.compile`."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from lightning_throughput.patching import Patches


def on_compile(callback: Callable[[Any], None], patches: Patches) -> None:
    """Call back whenever torch compiles, autotunes or records a CUDA graph."""
    from torch._dynamo.callback import callback_handler

    def unregister() -> None:
        with suppress(ValueError):  # torch.compiler.reset() has dropped it
            callback_handler.remove_start_callback(callback)

    _keep_dynamo_out()
    callback_handler.register_start_callback(callback)
    patches.on_undo(unregister)


@cache
def _keep_dynamo_out() -> None:
    """A compiled `training_step` that optimises by hand calls our code, which must not become graphs."""
    from torch._dynamo import trace_rules

    trace_rules.add("lightning_throughput")


def is_in_use() -> bool:
    """Whether anything in this process has been passed to `torch.compile`."""
    from torch._dynamo.eval_frame import cached_backends

    return any(backend is not None for backend in cached_backends.values())  # `disable` leaves a None


def is_tracing() -> bool:
    """True while the compiler, or DTensor's shape propagation, runs operators on fake tensors."""
    fake_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return fake_mode is not None or torch._guards.CompileContext.try_get() is not None


def traced_triton_kernel(index: int) -> Any:
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    return kernel_side_table.get_kernel(index)
