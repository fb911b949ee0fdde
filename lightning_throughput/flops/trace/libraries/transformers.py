"""The operators that transformers defines."""

from lightning_throughput.flops.trace import matmuls
from lightning_throughput.flops.trace.registry import Call, operator
from lightning_throughput.flops.trace.work import Work


@operator("transformers", "grouped_mm_fallback", "grouped_mm_fallback_backward")
def grouped_product(call: Call) -> list[Work]:
    work = matmuls.grouped_product(call.named["input"], call.named["weight"], call.named["offs"])
    return [matmuls.times(work, 2) if "backward" in call.name else work]
