"""causal-conv1d: the short depthwise convolution of Mamba. Older releases have only the Function."""

from typing import Any

from lightning_throughput.flops.trace import matmuls
from lightning_throughput.flops.trace.registry import Call, function, operator
from lightning_throughput.flops.trace.work import Passes, Work


def depthwise(x: Any, weight: Any) -> Work:
    """`x` is [batch, channels, tokens], or [batch, channels] for one token."""
    extents = (x.shape[0], x.shape[2] if x.ndim == 3 else 1)
    return Work(2 * weight.numel() * extents[0] * extents[1], extents, convolution=True, bits=matmuls.bits_of(x))


@operator("DaoAILab", "_causal_conv1d_fwd_cpp", "_causal_conv1d_update_cpp", "_causal_conv1d_bwd_cpp")
def convolution(call: Call) -> list[Work]:
    return [matmuls.times(depthwise(call.named["x"], call.named["weight"]), 2 if "bwd" in call.name else 1)]


@function("causal_conv1d", "CausalConv1dFn")
def convolution_function(call: Call) -> Passes:
    x, weight = call.named["x"], call.named["weight"]
    return matmuls.with_gradients(depthwise(x, weight), x, weight)
