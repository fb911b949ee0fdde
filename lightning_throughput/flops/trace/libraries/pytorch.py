"""torch's own operators."""

import math

import torch

from lightning_throughput._torch import operators
from lightning_throughput.flops.trace import matmuls
from lightning_throughput.flops.trace.matmuls import bits_of, times
from lightning_throughput.flops.trace.registry import Call, operator
from lightning_throughput.flops.trace.work import FULL, Work


@operator("aten", "mm", "bmm", "mv", "dot", "vdot", "matmul", "_int_mm", "_scaled_mm", "_scaled_mm_v2")
def product(call: Call) -> list[Work]:
    return [matmuls.product(*call.args[:2])]


@operator("aten", "addmm", "addmm_", "baddbmm", "baddbmm_", "addbmm", "addbmm_", "addmv", "addmv_")
@operator("aten", "_addmm_activation", "_sparse_addmm")
def sum_with_product(call: Call) -> list[Work]:
    return [matmuls.product(*call.args[1:3])]


@operator("inductor", "_mm_plus_mm")
def sum_of_two_products(call: Call) -> list[Work]:
    """`max-autotune` makes it, and passes the operands under other names than the schema's."""
    a, b, c, d, *_ = call.named.values()
    return [matmuls.product(a, b), matmuls.product(c, d)]


@operator("aten", "matmul_backward")
def product_backward(call: Call) -> list[Work]:
    return [times(matmuls.product(*call.args[1:3]), sum(call.named["mask"]))]


@operator("aten", "_euclidean_dist")
def distances(call: Call) -> list[Work]:
    return [matmuls.linear(call.args[0], call.out.shape[-1])]


@operator("aten", "linear", "_weight_int8pack_mm", "_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu")
def linear(call: Call) -> list[Work]:
    """Also for packed weights, whose shape says nothing."""
    x, weight = call.args[:2]
    if x.is_nested:
        return [Work(2 * x.numel() * weight.shape[0])]
    work = matmuls.linear(x, call.out.shape[-1] if call.out.ndim == x.ndim else 1)
    return [times(work, 4)._replace(tensor_cores=False) if x.is_complex() else work]


@operator("aten", "linear_backward")
def linear_backward(call: Call) -> list[Work]:
    x, weight, wanted = call.named["self"], call.named["weight"], call.named["output_mask"]
    return [Work(2 * x.numel() * weight.shape[0] * sum(wanted[:2]), bits=bits_of(x))]


@operator("aten", "_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2")
def grouped_product(call: Call) -> list[Work]:
    return [matmuls.grouped_product(call.args[0], call.args[1], call.named.get("offs"))]


@operator("aten", "_trilinear")
def trilinear(call: Call) -> list[Work]:
    shapes = []
    for operand, inserted in zip(call.args[:3], call.args[3:6]):
        sizes = iter(operand.shape)
        shapes.append([1 if axis in inserted else next(sizes) for axis in range(operand.ndim + len(inserted))])
    return [_over_rows(2 * math.prod(torch.broadcast_shapes(*shapes)), call.args[0])]


@operator("aten", "convolution", "_convolution", "convolution_backward", "cudnn_convolution", "_slow_conv2d_forward")
def convolution(call: Call) -> list[Work]:
    """Every weight meets every output position once, or every input position if transposed."""
    named = call.named
    x, weight = call.argument("input", "self"), named["weight"]
    positions = x if named.get("transposed") else named.get("grad_output", call.out)
    extents = (positions.shape[0], *positions.shape[2:])
    passes = sum(named["output_mask"][:2]) if "output_mask" in named else 1
    return [Work(2 * weight.numel() * math.prod(extents) * passes, extents, convolution=True, bits=bits_of(weight))]


@operator("aten", "mkldnn_rnn_layer", "mkldnn_rnn_layer_backward", "_cudnn_rnn", "_cudnn_rnn_backward")
@operator("aten", "miopen_rnn", "miopen_rnn_backward", "_lstm_mps")
def recurrent(call: Call) -> list[Work]:
    """Every weight matrix meets every token once. Backward does so twice, less the gradients that nobody needs."""
    named, x = call.named, call.named["input"]
    layers = named.get("weight") or named.get("params") or call.args[1:3]
    matrices = [weight for weight in layers if weight.ndim == 2]
    per_token = sum(weight.numel() for weight in matrices)
    if "grad_hy" in named:
        to_input, *_, to_weights = named.get("output_mask") or (x.requires_grad, any(w.requires_grad for w in matrices))
        directions = 2 if named["bidirectional"] and "reverse" not in named else 1
        per_token += per_token * to_weights - (0 if to_input else matrices[0].numel() * directions)
    return [_over_rows(2 * math.prod(x.shape[:-1]) * per_token, x)._replace(recurrent=True)]


@operator("aten", "_fft_c2c", "_fft_r2c", "_fft_c2r")
def fourier_transform(call: Call) -> list[Work]:
    """5 N log2 N for N complex points, as radix-2 Cooley-Tukey takes, and half that for real data."""
    signal = call.out if call.name == "_fft_c2r" else call.args[0]
    points = math.prod(signal.shape[axis] for axis in call.named["dim"])
    per_stage = 5 if signal.is_complex() else 2.5
    return [Work(per_stage * signal.numel() * math.log2(max(points, 1)), bits=bits_of(signal), tensor_cores=False)]


@operator("aten", "_scaled_dot_product_*", "_cudnn_attention*")
def attention_with_heads_first(call: Call) -> list[Work]:
    return call.attention.kernel(call, heads_first=True)


@operator("aten", "_flash_attention*", "_efficient_attention*")
@operator("torch_attn", "*varlen_attn*")
def attention_with_tokens_first(call: Call) -> list[Work]:
    return call.attention.kernel(call)


@operator("higher_order", "flex_attention")
def flex_attention(call: Call) -> list[Work]:
    return call.attention.flex(call, block_mask=call.args[4], buffers=call.args[8:9], passes=1)


@operator("higher_order", "flex_attention_backward")
def flex_attention_backward(call: Call) -> list[Work]:
    return call.attention.flex(call, block_mask=call.args[9], buffers=call.args[13:14], passes=2)


@operator("aten", "_native_multi_head_attention", "_transformer_encoder_layer_fwd")
def fused_encoder(call: Call) -> list[Work]:
    """The fast paths of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`."""
    named, x = call.named, call.args[0]
    size, heads, mask = named["embed_dim"], call.argument("num_heads", "num_head"), named.get("mask")
    matrices = ("qkv_weight", "proj_weight", "ffn_weight_1", "ffn_weight_2")
    weights = sum(named[name].numel() for name in matrices if name in named)
    if x.is_nested:
        lengths = [length for length, _ in operators.nested_shapes(x)]
        return [Work(sum(2 * length * weights + 4 * size * length**2 for length in lengths))]
    only_pads = mask is None or named.get("mask_type") == 1
    mask = None if only_pads else call.value(mask) == 0  # here, true means masked
    q = torch.empty(x.shape[0], heads, x.shape[1], size // heads, dtype=x.dtype, device="meta")
    projections = _over_rows(2 * math.prod(x.shape[:-1]) * weights, x)
    return [projections, *call.attention.dense(q, q, q, mask, FULL, passes=1)]


@operator("torch_nn", "_linear_cross_entropy_batch_chunked", "_linear_cross_entropy_batch_chunked_no_reduction")
def chunked_linear_cross_entropy(call: Call) -> list[Work]:
    """With a reduction, it works out the gradients as it goes forward. Without, its backward is plain matmuls."""
    logits = matmuls.linear(call.named["input"], call.named["linear_weight"].shape[0])
    gradients = [name for name in ("compute_input_grad", "compute_linear_weight_grad") if call.named.get(name)]
    return [logits] * (1 + len(gradients))


def _over_rows(flops: float, x: torch.Tensor) -> Work:
    """Several matmuls on the rows of `x`, which have no one width of output."""
    extents = (math.prod(x.shape[:-2]), *x.shape[-2:], 0) if x.ndim > 1 else ()
    return Work(flops, extents, bits=bits_of(x))
