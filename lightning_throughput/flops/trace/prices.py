"""Finds the price of an operator, a Function or a kernel: our own formula, or one registered with torch."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from lightning_throughput._torch import operators
from lightning_throughput._torch.triton import Launch
from lightning_throughput.flops.trace import libraries, matmuls, registry  # noqa: F401 (libraries fill the registry)
from lightning_throughput.flops.trace.attention import AttentionPricer
from lightning_throughput.flops.trace.registry import Call
from lightning_throughput.flops.trace.work import HiddenWorkError, Passes, Work


def is_priced(op: Any) -> bool:
    return _own_formula(op) is not None or _registered_formula(op) is not None


def price(
    op: Any, args: Any, kwargs: dict[str, Any], out: Any, attention: AttentionPricer, value: Callable[[Any], Any]
) -> list[Work]:
    """Our formula comes first, since a library's own may count its recomputation, or all of a causal square."""
    own, registered = _own_formula(op), _registered_formula(op)
    with _hidden_on_failure(op.name()):
        if own is not None:
            try:
                named = operators.named_arguments(op, args, kwargs)
                return own(Call(operators.name_of(op), args, named, out, value, attention))
            except Exception:
                if registered is None or op.namespace in ("aten", "higher_order"):
                    raise
        return _registered_work(registered(*args, **kwargs, out_val=out), args)


def has_formula(launch: Launch) -> bool:
    return launch.kernel in _flop_registry()


def price_kernel(launch: Launch) -> list[Work]:
    """The formula may take the kernel's arguments by name or in order, or under `kwargs` as torch passes them."""
    formula = _flop_registry()[launch.kernel]
    as_torch_calls_it = {"kwargs": launch.arguments, "grid": launch.grid}
    with _hidden_on_failure(launch.name):
        try:
            inspect.signature(formula).bind(**launch.arguments, **as_torch_calls_it)
        except TypeError:
            flops = formula(*launch.arguments.values(), **as_torch_calls_it, out_val=None)
        else:
            flops = formula(**launch.arguments, **as_torch_calls_it, out_val=None)
        return _registered_work(flops, launch.arguments)


def price_function(
    function: Any, args: Any, kwargs: dict[str, Any], attention: AttentionPricer, value: Callable[[Any], Any]
) -> Passes | None:
    """None for an `autograd.Function` that has no formula."""
    formula = _function_formula(f"{function.__module__}::{function.__name__}")
    if formula is None:
        return None
    with _hidden_on_failure(function.__name__):
        arguments = inspect.signature(function.forward).bind(None, *args, **kwargs)  # None stands for the context
        arguments.apply_defaults()
        return formula(Call(function.__name__, args, dict(arguments.arguments), None, value, attention))


def price_native(module: str, name: str, args: Any, kwargs: dict[str, Any], attention: AttentionPricer) -> list[Work]:
    with _hidden_on_failure(f"{module}.{name}"):
        return registry.NATIVE_FUNCTIONS[module, name](Call(name, args, kwargs, None, lambda x: x, attention))


@contextmanager
def _hidden_on_failure(name: str) -> Iterator[None]:
    try:
        yield
    except HiddenWorkError:
        raise
    except Exception as error:
        raise HiddenWorkError(f"{name} (whose formula failed with {error!r})") from error


def _registered_work(flops: float, args: Any) -> list[Work]:
    """A formula gives only a number. The first matrix that the kernel takes tells its rows and its precision."""
    if not flops:
        return []
    x = next((tensor for tensor in operators.tensors_in(args) if tensor.ndim >= 2), None)
    if x is None or x.is_nested or not x.is_floating_point():
        return [Work(flops)]
    return [matmuls.linear(x, 0)._replace(flops=flops)]


def _registered_formula(op: Any) -> Any:
    return _flop_registry().get(operators.packet_of(op))


@cache
def _own_formula(op: Any) -> Any:
    return registry.look_up(registry.OPERATORS, operators.full_name(op))


@cache
def _function_formula(name: str) -> Any:
    return registry.look_up(registry.FUNCTIONS, name)


@cache
def _flop_registry() -> dict[Any, Any]:
    """What users and libraries add with `register_flop_formula`."""
    from torch.utils.flop_counter import flop_registry  # slow to import: it loads Triton

    return flop_registry
