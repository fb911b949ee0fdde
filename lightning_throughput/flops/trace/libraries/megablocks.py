"""megablocks, and the two libraries that multiply for it: grouped_gemm, and stk for block-sparse matrices."""

from typing import Any

from lightning_throughput.flops.trace import matmuls
from lightning_throughput.flops.trace.registry import Call, function
from lightning_throughput.flops.trace.work import Passes, Work


@function("grouped_gemm", "GroupedGemm")
def grouped_product(call: Call) -> Passes:
    """Each row meets one of the matrices in `b`."""
    a, b = call.named["a"], call.named["b"]
    return matmuls.chain(a, [b if call.named["trans_b"] else b.mT])


@function("megablocks", "MemoryOptimizedGroupedMLP", "MemoryOptimizedGroupedGLU")
def grouped_experts(call: Call) -> Passes:
    """All weights are [experts, inner, width]."""
    named = call.named
    passes = matmuls.chain(named["x"], [named["w1"], named["w2"].mT])
    return matmuls.together(passes, matmuls.chain(named["x"], [named["v1"]])) if "v1" in named else passes


@function("megablocks", "MemoryOptimizedMLP")
def sparse_experts(call: Call) -> Passes:
    x, stored = call.named["x"], call.named["topo"].data
    work = _block_sparse(stored, x.shape[-1], x)
    return Passes([work] * 2, [work] * 4)  # it insists that all of its inputs need gradients


@function("stk", "SDD")
def sparse_from_dense(call: Call) -> Passes:
    left, right = call.named["lhs"], call.named["rhs"]
    return matmuls.with_gradients(_block_sparse(call.named["data"], left.shape[1], left), left, right)


@function("stk", "DSD")
def sparse_times_dense(call: Call) -> Passes:
    stored, right = call.named["data"], call.named["rhs"]
    return matmuls.with_gradients(_block_sparse(stored, right.shape[1], right), stored, right)


@function("stk", "DDS")
def dense_times_sparse(call: Call) -> Passes:
    left, stored = call.named["lhs"], call.named["data"]
    return matmuls.with_gradients(_block_sparse(stored, left.shape[0], left), left, stored)


def _block_sparse(stored: Any, length: int, dense: Any) -> Work:
    """Each stored element meets a row or column of `length`."""
    return Work(2 * stored.numel() * length, bits=matmuls.computed_bits(dense))
