"""xformers' own builds of flash-attn. Its other back ends are torch's operators."""

from lightning_throughput.flops.trace.registry import Call, operator
from lightning_throughput.flops.trace.work import Work


@operator("xformers_flash*", "flash_fwd", "flash_bwd")
def attention(call: Call) -> list[Work]:
    return call.attention.kernel(call)
