"""The FLOPs of each operator: matmuls, convolutions and attention, a multiply-add being 2."""

import math
import re
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

from lightning_throughput._torch import operators
from lightning_throughput.flops.trace.attention import AttentionPricer, is_attention
from lightning_throughput.flops.trace.work import FULL, HiddenWorkError, Work

_SOUNDS_HEAVY = re.compile(
    r"attention|attn|matmul|gemm|(^|_)(b|s?g|add|addb|sp)?mm(_|$)|(^|_)linear(_|$)"
    r"|conv(olution|\dd|_transpose|_depthwise|_tbc)|(^|_)(rnn|lstm|gru)(_|$)"
)
_LIGHT = re.compile(r"fused_(lstm|gru)_cell|flatten_weight|reorder_|convert_weight|_search$|rnn_(tanh|relu)$")
_PLUMBING = {"aten", "prims", "profiler", "inductor", "c10d", "_c10d_functional", "c10d_functional", "fsdp", "_dtensor"}


class Call(NamedTuple):
    args: Any
    named: dict[str, Any]
    out: Any
    value: Callable[[Any], Any]  # the contents of a tensor argument
    attention: AttentionPricer


def is_priced(op: Any) -> bool:
    return _own_price(op) is not None or _registered_formula(op) is not None


def may_hide_work(op: Any, takes_weights: bool) -> bool:
    """For an operator with no price."""
    return _sounds_heavy(op) or (takes_weights and op.namespace not in _PLUMBING and op.namespace != "higher_order")


def price(
    op: Any, args: Any, kwargs: dict[str, Any], out: Any, attention: AttentionPricer, value: Any = lambda x: x
) -> list[Work]:
    own, formula = _own_price(op), _registered_formula(op)
    try:
        if formula and (own is None or op.namespace not in ("aten", "higher_order", "torch_attn")):
            operands = operators.tensors_in(args)[1 if "add" in operators.name_of(op) else 0 :][:2]
            if op.namespace == "aten" and any(x.layout != torch.strided or x.is_nested for x in operands):
                return [_irregular_matmul(*operands)]
            return [_matmul(formula(*args, **kwargs, out_val=out), *operands)]
        if own is is_attention:
            return attention.price(op, args, kwargs, value)
        works = own(Call(args, operators.named_arguments(op, args, kwargs), out, value, attention))
        return works if isinstance(works, list) else [works]
    except Exception as error:
        raise HiddenWorkError(f"{op.name()}, whose price failed with {error!r}") from error


def _registered_formula(op: Any) -> Any:
    """torch's matmul formulas, and those that users add with `register_flop_formula`."""
    return _flop_registry().get(operators.packet_of(op))


@cache
def _flop_registry() -> dict[Any, Any]:
    from torch.utils.flop_counter import flop_registry  # slow to import: it loads Triton

    return flop_registry


@cache
def _own_price(op: Any) -> Any:
    name = operators.name_of(op)
    if is_attention(op):
        return is_attention
    if op.namespace == "transformers" and name in ("grouped_mm_fallback", "grouped_mm_fallback_backward"):
        return lambda call: _grouped_mm(call._replace(args=call.args[-3:]), 2 if "backward" in name else 1)
    return _PRICES.get(name) if op.namespace == "aten" else None


@cache
def _sounds_heavy(op: Any) -> bool:
    name = operators.name_of(op)
    return bool(_SOUNDS_HEAVY.search(name)) and not _LIGHT.search(name)


def _matmul(flops: float, a: Any = None, b: Any = None) -> Work:
    if a is None or a.ndim < 2:
        return Work(flops)
    extents = (math.prod(a.shape[:-2]), *a.shape[-2:], b.shape[-1] if b is not None and b.ndim else 0)
    return Work(flops, extents, bits=8 * a.dtype.itemsize if a.is_floating_point() else 16)


def _irregular_matmul(a: Any, b: Any) -> Work:
    if a.is_nested:
        pairs = zip(operators.nested_shapes(a), operators.nested_shapes(b))
        return Work(sum(2 * math.prod(left) * right[-1] for left, right in pairs))
    if a.layout != torch.strided:
        return Work(2 * _stored(a) * b.shape[-1])
    return Work(2 * _stored(b) * a.shape[-2])


def _stored(sparse: torch.Tensor) -> int:
    return (sparse.detach().coalesce() if sparse.is_sparse else sparse.detach()).values().numel()


def _product(first: int, times: int = 1) -> Callable[[Call], Work]:
    """For `a @ b`, where `a` is the argument at `first`."""

    def work(call: Call) -> Work:
        a, b = call.args[first : first + 2]
        if a.is_nested or a.layout != torch.strided or b.layout != torch.strided:
            return Work(_irregular_matmul(a, b).flops * times)
        batches = math.prod(torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
        return _matmul(2 * batches * math.prod(a.shape[-2:]) * (b.shape[-1] if b.ndim > 1 else 1) * times, a, b)

    return work


def _linear(call: Call) -> Work:
    """Also for packed weights, whose shape says nothing."""
    x, out = call.args[0], call.out
    if x.is_nested:
        return Work(2 * x.numel() * call.args[1].shape[0])
    return _matmul(2 * x.shape[-1] * out.numel(), x)


def _linear_backward(call: Call) -> Work:
    x, weight, wanted = call.named["self"], call.named["weight"], call.named["output_mask"]
    return _matmul(2 * x.numel() * weight.shape[0] * sum(wanted[:2]), x)


def _grouped_mm(call: Call, times: int = 1) -> Work:
    """Each row meets one expert. Rows past the last offset meet none."""
    a, b = call.args[:2]
    flops = 2.0 * a.shape[-2] * a.shape[-1] * b.shape[-1] * (a.shape[0] if a.ndim == b.ndim == 3 else 1) * times
    offsets = call.named.get("offs")
    if flops and offsets is not None and type(offsets) is torch.Tensor and not offsets.is_meta:
        flops *= int(offsets[-1]) / (a.shape[0] if b.ndim == 3 else b.shape[1] if a.ndim == 3 else a.shape[1])
    return _matmul(flops, a, b)


def _trilinear(call: Call) -> Work:
    shapes = []
    for operand, inserted in zip(call.args[:3], call.args[3:6]):
        sizes = iter(operand.shape)
        shapes.append([1 if axis in inserted else next(sizes) for axis in range(operand.ndim + len(inserted))])
    return _matmul(2 * math.prod(torch.broadcast_shapes(*shapes)), call.args[0])


def _convolution(call: Call) -> Work:
    """Every weight meets every output position once, or every input position if transposed."""
    named = call.named
    x, weight = named["input" if "input" in named else "self"], named["weight"]
    positions = x if named.get("transposed") else named.get("grad_output", call.out)
    extents = (positions.shape[0], *positions.shape[2:])
    passes = sum(named["output_mask"][:2]) if "output_mask" in named else 1
    return Work(2 * weight.numel() * math.prod(extents) * passes, extents, True, bits=8 * weight.dtype.itemsize)


def _recurrent(call: Call) -> Work:
    """Every weight matrix meets every token once. Backward does so twice, less the gradients that nobody needs."""
    named, x = call.named, call.named["input"]
    layers = named.get("weight") or named.get("params") or call.args[1:3]
    matrices = [weight for weight in layers if weight.ndim == 2]
    per_token = sum(weight.numel() for weight in matrices)
    if "grad_hy" in named:
        to_input, *_, to_weights = named.get("output_mask") or (x.requires_grad, any(w.requires_grad for w in matrices))
        directions = 2 if named["bidirectional"] and "reverse" not in named else 1
        per_token += per_token * to_weights - (0 if to_input else matrices[0].numel() * directions)
    return _matmul(2 * math.prod(x.shape[:-1]) * per_token, x)


def _fused_encoder(call: Call) -> list[Work]:
    """The fast paths of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`."""
    named, x = call.named, call.args[0]
    size, heads, mask = named["embed_dim"], named.get("num_heads") or named["num_head"], named.get("mask")
    weights = sum(
        named[name].numel() for name in ("qkv_weight", "proj_weight", "ffn_weight_1", "ffn_weight_2") if name in named
    )
    if x.is_nested:
        lengths = [length for length, _ in operators.nested_shapes(x)]
        return [Work(sum(2 * length * weights + 4 * size * length**2 for length in lengths))]
    only_pads = mask is None or named.get("mask_type") == 1
    mask = None if only_pads else call.value(mask) == 0  # here, true means masked
    q = torch.empty(x.shape[0], heads, x.shape[1], size // heads, dtype=x.dtype, device="meta")
    return [_matmul(2 * math.prod(x.shape[:-1]) * weights, x), *call.attention.dense(q, q, q, mask, FULL, passes=1)]


_PRICES: dict[str, Callable[[Call], Any]] = {
    name: work
    for work, names in (
        (_product(0), "mv dot vdot matmul _int_mm _scaled_mm_v2"),
        (_product(1), "addmv addmv_ addbmm addbmm_ addmm_ baddbmm_ _addmm_activation _sparse_addmm"),
        (lambda call: _product(1, sum(call.named["mask"]))(call), "matmul_backward"),
        (lambda call: _matmul(2 * call.out.numel() * call.args[0].shape[-1], *call.args), "_euclidean_dist"),
        (_linear, "linear _weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu"),
        (_linear_backward, "linear_backward"),
        (_grouped_mm, "_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2"),
        (_trilinear, "_trilinear"),
        (_convolution, "convolution _convolution convolution_backward cudnn_convolution _slow_conv2d_forward"),
        (_recurrent, "mkldnn_rnn_layer mkldnn_rnn_layer_backward _cudnn_rnn _cudnn_rnn_backward"),
        (_recurrent, "miopen_rnn miopen_rnn_backward _lstm_mps"),
        (_fused_encoder, "_native_multi_head_attention _transformer_encoder_layer_fwd"),
    )
    for name in names.split()
}
