"""The arithmetic that formulas share, a multiply-add being 2."""

import math
from typing import Any

import numpy as np
import torch

from lightning_throughput._torch import operators
from lightning_throughput.flops.trace.work import Passes, Work


def bits_of(tensor: Any) -> int:
    """The width of one real number."""
    return 8 * tensor.dtype.itemsize // (2 if tensor.is_complex() else values_per_element(tensor))


def values_per_element(tensor: Any) -> int:
    return 2 if str(tensor.dtype) == "torch.float4_e2m1fn_x2" else 1


def computed_bits(x: torch.Tensor) -> int:
    """For a kernel that is handed `x` before autocast has cast it."""
    if torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type):
        return min(bits_of(x), 16)
    return bits_of(x)


def matmul(rows: int, inner: int, columns: int, bits: int, batch: int = 1) -> Work:
    """[batch, rows, inner] @ [inner, columns]"""
    return Work(2 * batch * rows * inner * columns, (batch, rows, inner, columns), bits=bits)


def linear(x: Any, features: int) -> Work:
    """Every row of `x` becomes `features` numbers. A weight that is only stored in fewer bits computes in x's."""
    return matmul(math.prod(x.shape[:-1]), x.shape[-1] * values_per_element(x), features, bits_of(x))


def product(a: Any, b: Any) -> Work:
    """`a @ b`, for operands of any kind."""
    if a.is_nested:
        pairs = zip(operators.nested_shapes(a), operators.nested_shapes(b))
        return Work(sum(2 * math.prod(left) * right[-1] for left, right in pairs))
    columns = b.shape[-1] if b.ndim > 1 else 1
    rows = a.shape[-2] if a.ndim > 1 else 1
    if a.layout != torch.strided:
        return Work(2 * _stored(a) * columns, tensor_cores=False)
    if b.layout != torch.strided:
        return Work(2 * _stored(b) * rows, tensor_cores=False)
    batch = math.prod(np.broadcast_shapes(a.shape[:-2], b.shape[:-2])) if max(a.ndim, b.ndim) > 2 else 1
    work = matmul(rows, a.shape[-1] * values_per_element(a), columns, max(bits_of(a), bits_of(b)), batch)
    if a.is_complex():  # (a + bi)(c + di) takes four real multiply-adds
        return times(work, 4)._replace(tensor_cores=False)
    return work


def grouped_product(a: Any, b: Any, offsets: Any) -> Work:
    """Each row meets one expert. Rows past the last offset meet none."""
    inner = a.shape[-1] * values_per_element(a)
    batch = a.shape[0] if a.ndim == b.ndim == 3 else 1
    work = matmul(a.shape[-2], inner, b.shape[-1], bits_of(a), batch)
    if not work.flops or type(offsets) is not torch.Tensor or offsets.is_meta:
        return work
    if b.ndim == 3:
        divided = a.shape[0]
    elif a.ndim == 3:
        divided = b.shape[1]
    else:
        divided = inner
    return work._replace(flops=work.flops * int(offsets[-1]) / divided)


def times(work: Work, factor: float) -> Work:
    return work._replace(flops=work.flops * factor)


def with_gradients(work: Work, *operands: Any) -> Passes:
    """The gradient of each operand that needs one costs what forward did."""
    return Passes([work], [work for operand in operands if operand.requires_grad])


def chain(x: Any, weights: list[Any], rows: int | None = None) -> Passes:
    """Layers in a row, as in an MLP. Weights are [..., out, in], where the leading axis would be the experts."""
    rows = math.prod(x.shape[:-1]) if rows is None else rows
    forward, backward = [], []
    input_needs_gradient = x.requires_grad
    for weight in weights:
        work = matmul(rows, weight.shape[-1], weight.shape[-2], computed_bits(x))
        forward.append(work)
        backward += [work] * (input_needs_gradient + weight.requires_grad)
        input_needs_gradient |= weight.requires_grad
    return Passes(forward, backward)


def together(*parts: Passes) -> Passes:
    return Passes(
        [work for part in parts for work in part.forward],
        [work for part in parts for work in part.backward],
        [work for part in parts for work in part.recomputed],
    )


def recurrence(values: Any, state_size: int, products: int) -> Passes:
    """Linear attention and state spaces, in their recurrent form, so that the size of a chunk changes nothing.

    Each element of `values` has `state_size` numbers of state, which it meets in `products` multiply-adds: one to write
    the state, one to read it, and under a delta rule one more to look up the old value.
    """
    work = Work(2 * products * values.numel() * state_size, bits=computed_bits(values))
    return Passes([work], [work, work])


def _stored(sparse: torch.Tensor) -> int:
    return (sparse.detach().coalesce() if sparse.is_sparse else sparse.detach()).values().numel()
