"""bitsandbytes: 4-bit and 8-bit linear layers. Their backward dequantises the weight and calls torch's matmul."""

from lightning_throughput.flops.trace import matmuls
from lightning_throughput.flops.trace.registry import Call, light, operator
from lightning_throughput.flops.trace.work import Work

light("bitsandbytes", "*quant*", "optimizer_update*")


@operator("bitsandbytes", "gemm_4bit", "gemv_4bit")
def linear_4bit(call: Call) -> list[Work]:
    """The weight is unpacked to the activation's type, so this is no 4-bit arithmetic."""
    return [matmuls.linear(call.named["A"], call.named["shapeB"][0])]


@operator("bitsandbytes", "int8_linear_matmul", "int8_scaled_mm")
def linear_8bit(call: Call) -> list[Work]:
    return [matmuls.linear(call.named["A"], call.named["B"].shape[0])]


@operator("bitsandbytes", "int8_mixed_scaled_mm")
def linear_8bit_with_outliers(call: Call) -> list[Work]:
    """The few columns that it multiplies again in 16 bits are no work of the model's."""
    return [matmuls.linear(call.named["CA"], call.named["CB"].shape[0])]
