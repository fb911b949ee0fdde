"""Each library's operators, eager and compiled, as stand-ins with the schemas from its source."""

import pytest
import torch

from tests.flops.observing import priced, stand_in_operators, trained, weight
from tests.versions import needs_compiled_flops

BF16, FP8, INT8 = torch.bfloat16, torch.float8_e4m3fn, torch.int8
LINEAR = 2 * 6 * 32 * 48  # 6 rows, from 32 features to 48
PAIR = 2 * (8 + 8) * 2  # two heads of size 8, going forward
BOUNDS = torch.tensor([0, 4, 16], dtype=torch.int32)


def zeros(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


@pytest.fixture(params=["eager", pytest.param("compiled", marks=needs_compiled_flops)])
def run(request):
    torch.compiler.reset()
    return (lambda work: work) if request.param == "eager" else (lambda work: torch.compile(work, fullgraph=True))


def price_of(run, package, namespace, schema, shape, *args):
    """`shape` is that of the result. The operator returns one tensor, or two, or nothing."""
    returns = schema.rpartition("->")[2].count("Tensor")

    def kernel(*args):
        first = next(arg for arg in args if isinstance(arg, torch.Tensor))
        results = tuple(first.new_zeros(shape, dtype=BF16) for _ in range(returns))
        return results[0] if returns == 1 else results or None

    with stand_in_operators(package, namespace, {schema: kernel}) as ops:
        op = getattr(ops, schema.partition("(")[0]).default
        call = run(lambda *args: op(*args))
        with torch.no_grad():
            seen = priced(lambda: call(*args))
    return seen.model, seen.bits


PACKED = torch.nn.Parameter(zeros(48 * 32 // 2, 1, dtype=torch.uint8), requires_grad=False)
ROWS8, WEIGHT8, SCALES = zeros(6, 32, dtype=INT8), zeros(48, 32, dtype=INT8), torch.zeros(48)


@pytest.mark.parametrize(
    ("schema", "args", "expected"),
    [
        (
            "gemm_4bit(Tensor A, Tensor B, int[] shapeB, Tensor absmax, int blocksize, str quant_type) -> Tensor",
            (zeros(2, 3, 32), PACKED, [48, 32], SCALES, 64, "nf4"),
            (LINEAR, {16}),
        ),
        (
            "gemv_4bit(Tensor A, Tensor B, int[] shapeB, Tensor absmax, Tensor code, int blocksize) -> Tensor",
            (zeros(6, 32), PACKED, [48, 32], SCALES, SCALES, 64),
            (LINEAR, {16}),
        ),
        (
            "int8_scaled_mm(Tensor A, Tensor B, Tensor row_stats, Tensor col_stats, Tensor? bias=None) -> Tensor",
            (ROWS8, WEIGHT8, SCALES, SCALES),
            (LINEAR, {8}),
        ),
        (
            "int8_mixed_scaled_mm(Tensor A, Tensor CA, Tensor CB, Tensor SCA, Tensor SCB) -> (Tensor, Tensor?)",
            (zeros(6, 32), ROWS8, WEIGHT8, SCALES, SCALES),
            (LINEAR, {8}),
        ),
        (
            "dequantize_4bit(Tensor A, Tensor absmax, int blocksize, str quant_type, int[] shape) -> Tensor",
            (PACKED, SCALES, 64, "nf4", [48, 32]),
            (0, set()),
        ),
    ],
    ids=lambda value: value.partition("(")[0] if isinstance(value, str) else "",
)
def test_bitsandbytes(run, schema, args, expected):
    assert price_of(run, "bitsandbytes", "bitsandbytes", schema, (6, 48), *args) == expected


def test_torchao(run):
    gemm = "triton_fp8_gemm_1x128_128x128(Tensor a, Tensor b, Tensor a_s, Tensor b_s) -> Tensor"
    operands = zeros(6, 32, dtype=FP8), zeros(32, 48, dtype=FP8), SCALES, SCALES
    assert price_of(run, "torchao", "torchao", gemm, (6, 48), *operands) == (LINEAR, {8})
    cast = "triton_to_mxfp8_dim1(Tensor x, int inner_block_size, str scaling_mode) -> (Tensor, Tensor)"
    assert price_of(run, "torchao", "torchao", cast, (32, 48), weight(48, 32), 32, "floor") == (0, set())


def test_deformable_convolution(run):
    forward = "deform_conv2d(Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias) -> Tensor"
    backward = "_deform_conv2d_backward(Tensor grad, Tensor input, Tensor weight, Tensor offset) -> (Tensor, Tensor)"
    x, kernel, offset = zeros(2, 4, 7, 9), weight(6, 2, 3, 3), zeros(2, 18, 5, 7)  # two groups
    once = 2 * (6 * 2 * 3 * 3) * (2 * 5 * 7)
    assert price_of(run, "torchvision", "torchvision", forward, (2, 6, 5, 7), x, kernel, offset, x, x)[0] == once
    assert price_of(run, "torchvision", "torchvision", backward, (2, 2), x, x, kernel, offset)[0] == 2 * once


def test_causal_conv1d(run):
    forward = "_causal_conv1d_fwd_cpp(Tensor x, Tensor weight, Tensor? bias, Tensor(a!) out) -> ()"
    backward = "_causal_conv1d_bwd_cpp(Tensor x, Tensor weight, Tensor? bias, Tensor dout, Tensor(a!) dx) -> ()"
    x, kernel, out = zeros(2, 8, 10), weight(8, 4), zeros(2, 8, 10)
    assert price_of(run, "causal_conv1d", "DaoAILab", forward, (), x, kernel, None, out)[0] == 2 * 32 * 20
    assert price_of(run, "causal_conv1d", "DaoAILab", backward, (), x, kernel, None, x, out)[0] == 4 * 32 * 20


def test_the_grouped_matmul_that_transformers_falls_back_on(run):
    pytest.importorskip("transformers.integrations.moe")
    if not hasattr(torch.ops.transformers, "grouped_mm_fallback"):
        pytest.skip("this release has none")
    experts = run(lambda *args: torch.ops.transformers.grouped_mm_fallback(*args))
    ends = torch.tensor([2, 6], dtype=torch.int32)
    assert priced(lambda: experts(trained(6, 32), weight(2, 32, 48), ends).sum().backward()).model == 3 * LINEAR


def test_xformers(run):
    arguments = (
        "Tensor query, Tensor key, Tensor value, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, bool is_causal, "
        "int window_left, int window_right"
    )

    def price(name, *args):
        return price_of(run, "xformers", "xformers_flash", f"{name}({arguments}) -> Tensor", (2, 2), *args)[0]

    dense, row = [zeros(3, 16, 2, 8)] * 3, [zeros(16, 2, 8)] * 3
    assert price("flash_fwd", *dense, None, None, True, 3, 0) == 3 * (1 + 2 + 3 + 13 * 4) * PAIR
    assert price("flash_bwd", *row, BOUNDS, BOUNDS, True, -1, -1) == 2 * (10 + 78) * PAIR


FLASH_3 = (
    "_flash_attn_forward(Tensor q, Tensor k, Tensor v, Tensor? qv, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, "
    "Tensor? seqused_k, bool causal, int attention_chunk) -> Tensor"
)
USED = torch.tensor([2, 5], dtype=torch.int32)


@pytest.mark.parametrize(
    ("shape", "options", "pairs"),
    [
        ((1, 16), (None, None, None, None, True, 0), 136),
        ((1, 16), (None, None, None, None, True, 6), 21 + 21 + 10),
        ((2, 16), (None, None, None, None, False, 6), 2 * (36 + 36 + 16)),
        ((2, 16), (None, None, None, USED, False, 0), 16 * 2 + 16 * 5),
        ((16,), (None, BOUNDS, BOUNDS, USED, False, 0), 4 * 2 + 12 * 5),
        ((16,), (None, BOUNDS, BOUNDS, None, True, 8), 10 + 36 + 10),
        ((1, 16), (zeros(1, 16, 2, 8), None, None, None, False, 0), 256 * 3 / 2),
    ],
    ids=["causal", "causal chunks", "chunks", "used keys", "used keys in one row", "chunks in one row", "qv"],
)
def test_flash_attention_3(run, shape, options, pairs):
    qkv = [zeros(*shape, 2, 8)] * 3
    assert price_of(run, "flash_attn_3", "flash_attn_3", FLASH_3, (2, 2), *qkv, *options)[0] == pairs * PAIR


@pytest.mark.parametrize(
    "backend", [None, *(pytest.param(name, marks=needs_compiled_flops) for name in ("aot_eager", "inductor"))]
)
def test_flash_attention_2_whose_backward_writes_into_its_arguments(backend):
    options = "bool causal, int window_size_left, int window_size_right"
    kernels = {
        f"_flash_attn_forward(Tensor q, Tensor k, Tensor v, {options}) -> Tensor": lambda q, *_: q.new_zeros(q.shape),
        "_flash_attn_backward(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor(a!)? dq, Tensor(b!)? dk, "
        f"Tensor(c!)? dv, {options}) -> Tensor": lambda dout, *_: dout.new_zeros(2),
    }

    class FlashAttnQKVPackedFunc(torch.autograd.Function):
        @staticmethod
        def forward(context, qkv):
            context.save_for_backward(qkv)
            return torch.ops.flash_attn._flash_attn_forward(*qkv.unbind(2), True, -1, -1)

        @staticmethod
        def backward(context, gradient):
            (qkv,) = context.saved_tensors
            out = torch.empty_like(qkv)
            written = out[:, :, 0], out[:, :, 1], out[:, :, 2]
            torch.ops.flash_attn._flash_attn_backward(gradient, *qkv.unbind(2), *written, True, -1, -1)
            return out

    def layer(x, projection):
        return FlashAttnQKVPackedFunc.apply((x @ projection).view(1, 16, 3, 2, 8))

    torch.compiler.reset()
    with stand_in_operators("flash_attn", "flash_attn", kernels):
        step = torch.compile(layer, backend=backend, fullgraph=True) if backend else layer
        seen = priced(lambda: step(trained(16, 48), weight(48, 48)).sum().backward())
    assert (seen.model, seen.recomputed) == (6 * 16 * 48 * 48 + 3 * 136 * PAIR, 0)
