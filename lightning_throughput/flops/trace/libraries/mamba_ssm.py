"""mamba-ssm: the scans of Mamba and Mamba-2, alone or fused with the layers around them."""

from typing import Any

from lightning_throughput.flops.trace import matmuls
from lightning_throughput.flops.trace.libraries.causal_conv1d import depthwise
from lightning_throughput.flops.trace.registry import Call, function
from lightning_throughput.flops.trace.work import Passes


@function("mamba_ssm", "SelectiveScanFn")
def selective_scan(call: Call) -> Passes:
    return matmuls.recurrence(call.named["u"], call.named["A"].shape[1], products=2)


@function("mamba_ssm", "MambaChunkScanCombinedFn")
def chunked_scan(call: Call) -> Passes:
    return matmuls.recurrence(call.named["x"], call.named["B"].shape[-1], products=2)


@function("mamba_ssm", "MambaInnerFn")
def mamba_block(call: Call) -> Passes:
    """All of a Mamba layer after its first projection. `xz` is [batch, 2 x channels, tokens]."""
    named, xz = call.named, call.named["xz"]
    x = xz[:, : xz.shape[1] // 2]
    convolution = _convolution(x, named["conv1d_weight"])
    tokens = x.transpose(1, 2)
    selection = matmuls.chain(tokens, [named["x_proj_weight"], named["delta_proj_weight"]])
    scan = matmuls.recurrence(x, named["A"].shape[1], products=2)
    passes = matmuls.together(convolution, selection, scan, matmuls.chain(tokens, [named["out_proj_weight"]]))
    if named["checkpoint_lvl"]:
        return passes._replace(recomputed=[*convolution.forward, selection.forward[1]])
    return passes


@function("mamba_ssm", "MambaSplitConv1dScanCombinedFn")
def mamba2_block(call: Call) -> Passes:
    """All of a Mamba-2 layer after its first projection. The convolution covers x, and B and C of each group."""
    named, projected = call.named, call.named["zxbcdt"]
    heads, channels = named["D"].shape[0], named["conv1d_weight"].shape[0]
    width = heads * named["headdim"] if named["D"].ndim == 1 else named["D"].numel()
    state_size = (channels - width) // (2 * named["ngroups"])
    convolution = _convolution(projected.transpose(1, 2), named["conv1d_weight"])
    parts = [convolution, matmuls.recurrence(projected[..., :width], state_size, products=2)]
    if named["outproj_weight"] is not None:
        parts.append(matmuls.chain(projected, [named["outproj_weight"]]))
    return matmuls.together(*parts)._replace(recomputed=convolution.forward)


def _convolution(x: Any, weight: Any) -> Passes:
    return matmuls.with_gradients(depthwise(x, weight), x, weight)
