"""NVIDIA's apex: fused dense layers, and the weight gradient that Megatron-LM takes from it."""

from lightning_throughput.flops.trace import matmuls
from lightning_throughput.flops.trace.registry import Call, function, native
from lightning_throughput.flops.trace.work import Passes, Work


@function("apex", "FusedDenseFunc")
def dense(call: Call) -> Passes:
    return matmuls.chain(call.named["input"], [call.named["weight"]])


@function("apex", "FusedDenseGeluDenseFunc")
def dense_gelu_dense(call: Call) -> Passes:
    return matmuls.chain(call.named["input"], [call.named["weight1"], call.named["weight2"]])


@function("apex", "MlpFunction")
def mlp(call: Call) -> Passes:
    x, *weights_and_biases = call.args[2:]
    return matmuls.chain(x, [tensor for tensor in weights_and_biases if tensor.ndim == 2])


@native("fused_weight_gradient_mlp_cuda", "wgrad_gemm_accum_fp32", "wgrad_gemm_accum_fp16")
def weight_gradient(call: Call) -> list[Work]:
    x, output_gradient = call.args[:2]
    tokens = x.numel() // x.shape[-1]
    return [matmuls.matmul(output_gradient.shape[-1], tokens, x.shape[-1], matmuls.bits_of(x))]
