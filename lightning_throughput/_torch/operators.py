"""Questions about operators and the tensors that they take."""

from typing import Any

import torch
from torch.utils._pytree import tree_map

__all__ = ["tree_map"]

_C: Any = torch._C
_WRAPPERS = ("rng_state", "with_effects", "auto_functionalized", "out_dtype")


def name_of(op: Any) -> str:
    return op.__name__.partition(".")[0]


def packet_of(op: Any) -> Any:
    return getattr(op, "overloadpacket", op)


def is_operator(value: Any) -> bool:
    return isinstance(value, (torch._ops.OpOverload, torch._ops.HigherOrderOperator))


def is_view(op: Any) -> bool:
    return getattr(op, "is_view", False)


def unwrapped(op: Any, args: Any) -> tuple[Any, Any]:
    """The operator that a wrapper such as `run_with_rng_state` runs, and its arguments."""
    if op.namespace == "higher_order" and any(word in name_of(op) for word in _WRAPPERS):
        for position, arg in enumerate(args):
            if is_operator(arg):
                return arg, [arg for arg in args[position + 1 :] if not isinstance(arg, torch.dtype)]
    return op, args


def named_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    names = (argument.name for argument in op._schema.arguments)
    return {**dict(zip(names, args)), **kwargs}


def tensors_in(values: Any) -> list[torch.Tensor]:
    """The tensors among an operator's arguments or results, which nest one list deep."""
    found = []
    for value in values if isinstance(values, (list, tuple)) else (values,):
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += [item for item in value if isinstance(item, torch.Tensor)]
    return found


def dispatches_itself(cls: Any) -> bool:
    """True for tensor subclasses, such as DTensor, that turn each operator into operators on plain tensors."""
    return cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def storage_of(tensor: torch.Tensor) -> int:
    """Names a tensor's memory, shared by its views, without keeping it alive."""
    return _C._storage_address(tensor) if _C._has_storage(tensor) else id(tensor)


def nested_shapes(tensor: Any) -> list[list[int]]:
    return tensor._nested_tensor_size().tolist()


def stored_elements(sparse: torch.Tensor) -> int:
    return sparse._nnz()
