"""Transformer Engine 2.

Without gradients its layers skip their Functions, whose arguments also change with each release. So its matmuls are
priced where they all enter its extension module, which shows the precision of each as well.
"""

import math
from typing import Any

from lightning_throughput.flops.trace import matmuls
from lightning_throughput.flops.trace.registry import Call, function, light, native
from lightning_throughput.flops.trace.work import Passes, Work

light("te_*", "*")  # routing, softmax and changes of layout


@native("transformer_engine_torch", "generic_gemm")
def gemm(call: Call) -> list[Work]:
    a, transpose_a, b, transpose_b = call.args[:4]
    return [_gemm(a, transpose_a, b, transpose_b)]


@native("transformer_engine_torch", "te_general_grouped_gemm")
def grouped_gemm(call: Call) -> list[Work]:
    all_a, transpose_a, all_b, transpose_b = call.args[:4]
    return [_gemm(a, transpose_a, b, transpose_b) for a, b in zip(all_a, all_b)]


@function("transformer_engine", "FusedAttnFunc")
def fused_attention(call: Call) -> Passes:
    named = dict(call.named)
    mask_type = named["attn_mask_type"]
    named["causal"] = "causal" in mask_type
    named["top_left"] = "bottom_right" not in mask_type and not named.get("bottom_right_diagonal")
    # Such as "sbh3d" or "paged_kv_bshd_sbhd_sbhd". Tokens come as one row (t), or by batch and sequence (b, s).
    layouts = named["qkv_layout"].removeprefix("paged_kv_").split("_")
    if not layouts[0].startswith("t"):
        named["cu_seqlens_q"] = named["cu_seqlens_kv"] = None  # they mark only padding
        for name, layout in (("q", layouts[0]), ("k", layouts[-1]), ("v", layouts[-1])):
            if layout.startswith("s"):
                named[name] = named[name].transpose(0, 1)
            elif layout.startswith("bhs"):
                named[name] = named[name].transpose(1, 2)

    def works(passes: int) -> list[Work]:
        priced = call.attention.kernel(call._replace(named=named), passes=passes)
        return [work._replace(bits=8) for work in priced] if named.get("fp8") else priced

    return Passes(works(1), works(2))


def _gemm(a: Any, transpose_a: bool, b: Any, transpose_b: bool) -> Work:
    """cuBLAS is column-major, so this is `b @ a`. Quantised operands are no tensors, and have only `size()`."""
    rows, inner = _as_matrix(b.size(), transpose_b)
    _, columns = _as_matrix(a.size(), transpose_a)
    return matmuls.matmul(rows, inner, columns, max(_bits(a), _bits(b)))


def _as_matrix(size: Any, transpose: bool) -> tuple[int, int]:
    rows, columns = math.prod(size[:-1]), size[-1]
    return (columns, rows) if transpose else (rows, columns)


def _bits(operand: Any) -> int:
    """A quantised tensor's dtype is the one that it stands for, so its class must tell."""
    name = type(operand).__name__
    if "FP4" in name:
        return 4
    if "Float8" in name or "FP8" in name:
        return 8
    return matmuls.bits_of(operand)
