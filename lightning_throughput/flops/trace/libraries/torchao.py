"""torchao: FP8, MX formats and integers. Most of its recipes end in torch's `_scaled_mm`, after casts of their own."""

from lightning_throughput.flops.trace import matmuls
from lightning_throughput.flops.trace.registry import Call, light, operator
from lightning_throughput.flops.trace.work import Work

_CASTS = ("*quant*", "*qparams*", "*_to_mx*", "*rearrange*", "*_scale", "*_scales*", "*scale_and_cast", "*_amax")
_LAYOUTS = ("*transpose_rhs*", "*prepack*", "*permute*", "*indices*", "*pad_token_groups", "to_sparse*")
light("torchao", *_CASTS, *_LAYOUTS)
light("ao", *_CASTS, "*group_max")


@operator("torchao", "mx_fp8_bf16", "blockwise_scaled_mm", "triton_fp8_gemm_*", "swizzle_mm", "swizzle_scaled_mm")
@operator("torchao", "da8w4_linear_cpu", "float8_linear_cpu", "rowwise_scaled_linear_sparse_cutlass_f8f8")
@operator("ao", "blockwise_fp8_gemm")
def linear(call: Call) -> list[Work]:
    """Each lays out its weight in its own way, but all take the activation first."""
    return [matmuls.linear(call.args[0], call.out.shape[-1])]
