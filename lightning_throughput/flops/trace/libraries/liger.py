"""Liger's kernels that multiply matrices. Its norms, activations and rotary embedding are light, and its fused
losses call torch's matmuls.
"""

from lightning_throughput.flops.trace import matmuls
from lightning_throughput.flops.trace.registry import Call, function
from lightning_throughput.flops.trace.work import Passes


@function("liger_kernel", "LigerMLPFunction")
def gated_mlp(call: Call) -> Passes:
    x, gate, up, down = call.args[:4]
    return matmuls.together(matmuls.chain(x, [gate]), matmuls.chain(x, [up, down]))


@function("liger_kernel", "LigerFusedMoEFunction")
def experts(call: Call) -> Passes:
    named = call.named
    routed_rows = named["top_k_index"].numel()
    return matmuls.chain(named["x"], [named["gate_up_proj"], named["down_proj"]], routed_rows)
