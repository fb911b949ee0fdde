"""Questions about the autograd graph, and about the backward pass that is running."""

import sys
from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C


# Returns the node whose backward is running, or None outside a backward pass.
backward_node: Callable[[], Any] = _C._current_autograd_node

# Returns how many autograd nodes this thread has created.
nodes_created: Callable[[], int] = _C._autograd._get_sequence_nr


def creation_order(node: Any) -> int:
    return node._sequence_nr()


def version_of(tensor: torch.Tensor) -> int:
    """It grows with each change in place. A tensor made in inference mode keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def root_of(loss: torch.Tensor) -> Any:
    """Its node from before a framework scaled it, for accumulation or for float16. None if it has no graph."""
    node: Any = loss.grad_fn
    while type(node).__name__ in ("DivBackward0", "MulBackward0"):
        (scaled, _), (factor, _) = node.next_functions
        if factor is not None or scaled is None:
            break
        node = scaled
    return node


def first_input_shape(node: Any) -> tuple[int, ...]:
    source, index = node.next_functions[0]
    return tuple(source._input_metadata[index].shape)


def takes_a_vector(node: Any) -> bool:
    return node.next_functions[0][0] is not None and len(first_input_shape(node)) == 1


def saved_tensor(node: Any, name: str) -> torch.Tensor | None:
    """None if the tensor was not saved, or if fetching it would run a hook, such as checkpointing's recomputation."""
    if _has_hook(getattr(node, f"_raw_saved_{name}")):
        return None
    return getattr(node, f"_saved_{name}")


def saved_tensors(node: Any, name: str) -> list[torch.Tensor]:
    """As `saved_tensor`, for a list. Empty if any of them cannot be had."""
    if any(map(_has_hook, getattr(node, f"_raw_saved_{name}"))):
        return []
    tensors = getattr(node, f"_saved_{name}")
    return [] if any(tensor is None for tensor in tensors) else list(tensors)


def _has_hook(saved: Any) -> bool:
    return getattr(saved, "unpack_hook", None) is not None  # before torch 2.10 there is no way to ask


def saved_by_nll_loss(node: Any) -> tuple[torch.Tensor, torch.Tensor | None, int] | None:
    """Its target, the weights of its classes and the index that it ignores. None as for `saved_tensor`."""
    if _has_hook(node._raw_saved_target):
        return None
    ignored = node._saved_ignore_index
    if ignored >= 2**63:  # negative numbers come back unsigned
        ignored -= 2**64
    return node._saved_target, node._saved_weight, ignored


def accumulates_gradient(node: Any) -> bool:
    """Such a node only adds a gradient to its weight's, and runs the hooks that wait for that."""
    return type(node) is _C._functions.AccumulateGrad


def reduces(node: Any) -> bool:
    """Whether a loss's node takes a mean or a sum."""
    return bool(node._saved_reduction)


def is_rerunning_forward(node: Any) -> bool:
    """Whether this point of a backward pass belongs to activation checkpointing's second forward."""
    if "Checkpoint" in node.name() or _is_under_recomputation_hook():
        return True
    # create_graph=True also turns gradients on in backward. It mostly keeps the graph, but not under `torch.func.grad`.
    if not torch.is_grad_enabled() or _C._autograd._get_current_graph_task_keep_graph():
        return False
    return not _is_called_by_the_engine()


def _is_called_by_the_engine() -> bool:
    """As against by Python code. A device's own autograd thread has no frames above ours."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("lightning_throughput.", "torch._")):
        frame = frame.f_back
    return frame is None or frame.f_globals.get("__name__") in ("torch.autograd", "torch.autograd.graph")


def _is_under_recomputation_hook() -> bool:
    if hasattr(_C._autograd, "_top_saved_tensors_default_hooks"):
        hooks = _C._autograd._top_saved_tensors_default_hooks(False)
        return bool(hooks) and "_recomputation_hook" in getattr(hooks[0], "__qualname__", "")
    frame: Any = sys._getframe()  # before torch 2.8, only the stack tells
    while frame is not None:
        if frame.f_code.co_name == "recompute_fn" and frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            return True
        frame = frame.f_back
    return False


def function_of(node: Any) -> type | None:
    """The `autograd.Function` that a node belongs to, torch's own included."""
    return getattr(node, "_forward_cls", None)


def is_torchs_own(function: type) -> bool:
    """Such as checkpointing and compiled graphs. One that torch generates for a custom operator is the operator's."""
    return function.__module__.startswith("torch.") and not function.__name__.startswith("GeneratedBackwardFor_")
