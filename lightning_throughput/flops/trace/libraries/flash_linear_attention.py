"""flash-linear-attention. Keys are [batch, tokens, heads, size], and so are values."""

from lightning_throughput.flops.trace import matmuls
from lightning_throughput.flops.trace.registry import Call, function
from lightning_throughput.flops.trace.work import Passes

_FORMS = ("Chunk*Function", "FusedChunk*Function", "FusedRecurrent*Function")


@function("fla.ops.gla", *_FORMS)
@function("fla.ops.simple_gla", *_FORMS)
@function("fla.ops.rwkv6", *_FORMS)
@function("fla.ops.common", "FusedChunkFunction", "FusedRecurrentFunction")
def linear_attention(call: Call) -> Passes:
    return matmuls.recurrence(call.named["v"], call.named["k"].shape[-1], products=2)


@function("fla.ops.delta_rule", *_FORMS)
@function("fla.ops.gated_delta_rule", *_FORMS)
@function("fla.ops.kda", *_FORMS)
@function("fla.ops.comba", *_FORMS)
def delta_rule(call: Call) -> Passes:
    return matmuls.recurrence(call.named["v"], call.named["k"].shape[-1], products=3)
