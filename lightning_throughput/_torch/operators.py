"""Questions about operators and the tensors that they take."""

from functools import cache
from typing import Any

import torch
from torch.utils._pytree import tree_map

__all__ = ["tree_map"]

_C: Any = torch._C
_VIEWS = {"view", "t", "transpose", "permute", "expand", "slice", "select", "squeeze", "unsqueeze", "detach", "split"}
_WRAPPERS = ("rng_state", "with_effects", "auto_functionalized", "out_dtype")


@cache
def name_of(op: Any) -> str:
    return op.__name__.partition(".")[0]


def packet_of(op: Any) -> Any:
    return getattr(op, "overloadpacket", op)


def is_operator(value: Any) -> bool:
    return isinstance(value, (torch._ops.OpOverload, torch._ops.HigherOrderOperator))


def is_view(op: Any) -> bool:
    return getattr(op, "is_view", False)


def is_always_a_view(op: Any) -> bool:
    """`to`, `reshape` and `contiguous` are views only when they can be."""
    return op.namespace == "aten" and name_of(op) in _VIEWS


def unwrapped(op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """The operator that a wrapper such as `run_with_rng_state` runs, and its arguments."""
    if op.namespace != "higher_order" or not any(word in name_of(op) for word in _WRAPPERS):
        return op, args, kwargs
    for position, inner in enumerate(args):
        if is_operator(inner):
            if "auto_functionalized" in name_of(op):
                return inner, *_as_it_was_called(inner, kwargs)
            return inner, [arg for arg in args[position + 1 :] if not isinstance(arg, torch.dtype)], kwargs
    return op, args, kwargs


def _as_it_was_called(op: Any, kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """`auto_functionalized` passes all by name, and an argument that is written as an index into a list of bases."""
    args, keywords = [], {}
    for argument in _schema_arguments(op):
        base = kwargs.get(f"_{argument.name}_base_index")
        value = kwargs.get(argument.name, argument.default_value) if base is None else kwargs["_all_bases"][base]
        if argument.kwarg_only:
            keywords[argument.name] = value
        else:
            args.append(value)
    return args, keywords


def named_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """With the schema's defaults, which the dispatcher leaves out. Higher-order operators have no schema."""
    names, defaults = _names_and_defaults(op)
    return {**defaults, **dict(zip(names, args)), **kwargs}


@cache
def _names_and_defaults(op: Any) -> tuple[list[str], dict[str, Any]]:
    arguments = _schema_arguments(op)
    defaults = {argument.name: argument.default_value for argument in arguments if argument.has_default_value()}
    return [argument.name for argument in arguments], defaults


@cache
def written_arguments(op: Any) -> dict[str, int]:
    """The arguments that an operator writes into, with their positions."""
    return {
        argument.name: position
        for position, argument in enumerate(_schema_arguments(op))
        if argument.alias_info is not None and argument.alias_info.is_write
    }


def _schema_arguments(op: Any) -> list[Any]:
    return op._schema.arguments if isinstance(op, torch._ops.OpOverload) else []


def as_operator(value: Any) -> Any:
    """The operator that a name under `torch.ops` stands for, which may leave out its overload."""
    if isinstance(value, torch._ops.OpOverloadPacket):
        return getattr(value, value.overloads()[0])
    return value if is_operator(value) else None


def full_name(op: Any) -> str:
    return f"{op.namespace}::{name_of(op)}"


def tensors_in(values: Any) -> list[torch.Tensor]:
    """The tensors among an operator's arguments or results, however they are nested."""
    if isinstance(values, torch.Tensor):
        return [values]
    if isinstance(values, dict):
        values = list(values.values())
    found = []
    if isinstance(values, (list, tuple)):
        for value in values:
            if isinstance(value, torch.Tensor):
                found.append(value)
            elif isinstance(value, (list, tuple, dict)):
                found += tensors_in(value)
    return found


def dispatches_itself(cls: Any) -> bool:
    """True for tensor subclasses, such as DTensor, that turn each operator into operators on plain tensors."""
    return cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def storage_of(tensor: torch.Tensor) -> int:
    """Names a tensor's memory, shared by its views, without keeping it alive."""
    return _C._storage_address(tensor) if _C._has_storage(tensor) else id(tensor)


def plain_parts(tensor: Any) -> list[torch.Tensor]:
    """The plain tensors that operators will really take: a DTensor's shard, or a quantised tensor's data and scales."""
    if not dispatches_itself(type(tensor)) or not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    inner = tensors_in([getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]])
    return [part for item in inner for part in plain_parts(item)]


def flat_parameter_behind(tensor: torch.Tensor) -> torch.Tensor | None:
    """FSDP1 keeps many weights in one flat Parameter, and hands each layer a plain view of it."""
    base = tensor._base
    if not isinstance(base, torch.nn.Parameter) or base.ndim != 1:
        return None
    is_one_of_many = tensor.numel() < base.numel() and tensor.is_contiguous()
    return base if is_one_of_many or getattr(base, "_is_flat_param", False) else None


def nested_shapes(tensor: Any) -> list[list[int]]:
    return tensor._nested_tensor_size().tolist()


def stored_elements(sparse: torch.Tensor) -> int:
    return sparse._nnz()
