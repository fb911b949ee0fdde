"""Says what an operator is: its kind, the memory it touches, and whether it makes the host wait for the device."""

from collections.abc import Sequence
from typing import Any

import torch

from lightning_throughput._torch import operators
from lightning_throughput.flops.trace.work import Work
from lightning_throughput.profiling.records import ATTENTION, CONVOLUTION, MATMUL, MEMORY_BOUND

_COLLECTIVE_NAMESPACES = {"c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd"}

# They allocate or rename memory, and touch none of it.
_UNTOUCHING = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}

# They read of their first argument only as much as they return.
_GATHERS = {"embedding", "index", "index_select", "gather"}

# The host needs their result, or its size, before it can go on. Each is given as people write it.
_SYNCS = {
    "_local_scalar_dense": ".item()",
    "nonzero": "nonzero()",
    "masked_select": "masked_select()",
    "equal": "torch.equal()",
    "bincount": "bincount()",
    **dict.fromkeys(("_unique", "_unique2", "unique_dim", "unique_consecutive"), "unique()"),
}


def kind_of(works: Sequence[Work]) -> str:
    """That of most of the FLOPs. An operator with none only moves memory about."""
    flops = dict.fromkeys((MEMORY_BOUND, MATMUL, ATTENTION, CONVOLUTION), 0.0)
    for work in works:
        if work.attention:
            flops[ATTENTION] += work.flops
        elif work.convolution:
            flops[CONVOLUTION] += work.flops
        else:
            flops[MATMUL] += work.flops
    return max(flops, key=flops.__getitem__)


def matmul_shape(works: Sequence[Work]) -> tuple[int, ...]:
    if len(works) == 1 and kind_of(works) == MATMUL and len(works[0].extents) == 4:
        return tuple(works[0].extents[1:])
    return ()


def is_collective(op: Any) -> bool:
    return op.namespace in _COLLECTIVE_NAMESPACES


def bytes_touched(op: Any, args: Any, kwargs: Any, out: Any) -> int:
    """As if each argument were read once and each result written once."""
    name = operators.name_of(op)
    if operators.is_view(op) or name in _UNTOUCHING or op.namespace == "profiler":
        return 0
    written = bytes_of(out)
    if name in _GATHERS:
        return bytes_of(args[1:]) + 2 * written
    return bytes_of([*args, *kwargs.values()]) + written


def bytes_of(values: Any) -> int:
    return sum(_stored_elements(tensor) * tensor.element_size() for tensor in operators.tensors_in(values))


def _stored_elements(tensor: torch.Tensor) -> int:
    if tensor.is_nested or tensor.is_mkldnn:
        return tensor.numel()
    if tensor.layout is not torch.strided:
        return operators.stored_elements(tensor)
    elements = 1
    for size, stride in zip(tensor.shape, tensor.stride()):
        if stride or not size:  # an expanded axis repeats the same memory
            elements *= size
    return elements


def sync_in(op: Any, args: Any, kwargs: Any, out: Any, device_type: str) -> str | None:
    """Names the call if, on a device that runs behind the host, it waits for all work that was launched before."""
    name = operators.name_of(op)
    if name in ("_to_copy", "copy_"):
        source = args[1] if name == "copy_" else args[0]
        is_blocking = not (kwargs.get("non_blocking") or (len(args) > 2 and args[2]))
        if not isinstance(source, torch.Tensor) or not is_blocking or source.device.type == out.device.type:
            return None
        return ".cpu()" if out.device.type == "cpu" else "a copy to the device"
    if not args or not isinstance(args[0], torch.Tensor) or args[0].device.type != device_type:
        return None
    if name == "index" and any(index.dtype is torch.bool for index in operators.tensors_in(args[1])):
        return "boolean indexing"
    return _SYNCS.get(name)
