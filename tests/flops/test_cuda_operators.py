"""CUDA's operators, priced through their real schemas on tensors that hold no data."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from lightning_throughput.flops.trace.observer import Observer
from tests.flops.test_prices import PAIR, K, Q
from tests.versions import needs

aten = torch.ops.aten


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def priced(op, out=None, **named):
    return sum(work.flops for work in works_of(op, out, **named))


def works_of(op, out=None, **named):
    """Arguments go by the schema's names, and are passed as the dispatcher would."""
    arguments = op._schema.arguments
    assert named.keys() <= {argument.name for argument in arguments}
    args = [named.get(a.name, a.default_value) for a in arguments if not a.kwarg_only]
    observer = Observer()
    observer.operator(op, args, {a.name: named[a.name] for a in arguments if a.kwarg_only and a.name in named}, out)
    assert not observer.unpriced
    return observer.works


def qkv(*shape):
    return dict.fromkeys(("query", "key", "value"), empty(*shape))


def both_passes(forward, backward, **named):
    ahead = priced(getattr(aten, forward).default, **named)
    assert priced(getattr(aten, backward).default, **named) == 2 * ahead
    return 3 * ahead


@pytest.mark.parametrize(
    "kernel", ["flash_attention", "efficient_attention", "cudnn_attention", "fused_attention_overrideable"]
)
def test_sdpa_kernels(kernel):
    names = f"_scaled_dot_product_{kernel}", f"_scaled_dot_product_{kernel}_backward"
    assert both_passes(*names, **qkv(1, 2, 16, 8), is_causal=True) == 26_112
    assert both_passes(*names, **{**qkv(1, 2, 16, 8), "query": empty(1, 4, 16, 8)}) == 98_304
    if kernel != "flash_attention":
        bias = ((Q >= K) & (Q - K < 4)).float().log().expand(1, 2, 16, 16)
        assert both_passes(*names, **qkv(1, 2, 16, 8), attn_bias=bias) == 11_136


BOUNDS = torch.tensor([0, 4, 16], dtype=torch.int32)


def test_flash_attention_with_tokens_first():
    names = "_flash_attention_forward", "_flash_attention_backward"
    assert both_passes(*names, **qkv(1, 16, 2, 8), is_causal=True, window_size_left=3, window_size_right=0) == 11_136
    assert both_passes(*names, **qkv(16, 2, 8), is_causal=True, cum_seq_q=BOUNDS, cum_seq_k=BOUNDS) == 16_896


def test_memory_efficient_attention_with_tokens_first():
    names = "_efficient_attention_forward", "_efficient_attention_backward"
    assert both_passes(*names, **qkv(1, 16, 2, 8), custom_mask_type=1, window_size=4) == 11_136
    assert (
        both_passes(*names, **qkv(1, 16, 2, 8), cu_seqlens_q=BOUNDS, cu_seqlens_k=BOUNDS, custom_mask_type=0)
        == 160 * PAIR
    )


def test_torchs_variable_length_attention():
    pytest.importorskip("torch.nn.attention.varlen")
    named = {**qkv(16, 2, 8), "cu_seq_q": BOUNDS, "cu_seq_k": BOUNDS, "is_causal": True}
    ops = torch.ops.torch_attn
    assert priced(ops._varlen_attn.default, **named) + priced(ops._varlen_attn_backward.default, **named) == 16_896


def test_flex_attention_backward():
    q, blocks = empty(1, 2, 16, 8), create_block_mask(lambda b, h, q, k: q >= k, None, None, 16, 16, device="cpu")
    block_mask = (*blocks.as_tuple()[:-1], lambda b, h, q, k, window: (q >= k) & (q - k < window))
    observer = Observer()
    args = (q, q, q, q, None, q, None, None, None, block_mask, 1.0, {}, (), (torch.tensor(4),))
    observer.operator(torch.ops.higher_order.flex_attention_backward, args, {}, None)
    assert [work.flops for work in observer.works] == [11_136 * 2 / 3]


def test_cudnn_lstm():
    weights = [empty(32, 4), empty(32, 8), empty(32), empty(32)]
    named = {"input": empty(5, 3, 4), "weight": weights, "bidirectional": False}
    assert priced(aten._cudnn_rnn.default, **named) == 2 * 32 * 12 * 15
    assert priced(aten._cudnn_rnn_backward.default, **named, output_mask=[True] * 4) == 4 * 32 * 12 * 15
    assert priced(aten._cudnn_rnn_backward.default, **named, output_mask=[False] * 3 + [True]) == 2 * 32 * 20 * 15


def test_low_precision_matmuls():
    a, b = empty(32, 16, dtype=torch.float8_e4m3fn), empty(8, 16, 64, dtype=torch.float8_e4m3fn)
    assert priced(aten._scaled_mm.default, self=a, mat2=b[0]) == 2 * 32 * 16 * 64
    assert priced(aten._int_mm.default, self=empty(32, 16, dtype=torch.int8), mat2=b[0]) == 2 * 32 * 16 * 64
    assert (
        priced(aten._weight_int4pack_mm.default, empty(32, 64), self=empty(32, 16), mat2=empty(8)) == 2 * 32 * 16 * 64
    )


@needs(aten, "_scaled_grouped_mm")
def test_a_low_precision_matmul_in_groups():
    a, b = empty(32, 16, dtype=torch.float8_e4m3fn), empty(8, 16, 64, dtype=torch.float8_e4m3fn)
    assert priced(aten._scaled_grouped_mm.default, self=a, mat2=b, offs=torch.arange(1, 9) * 3) == 2 * 24 * 16 * 64


@needs(aten, "_scaled_mm_v2")
@needs(torch, "float4_e2m1fn_x2")
def test_two_fp4_values_share_a_byte():
    a, b = empty(32, 8, dtype=torch.float4_e2m1fn_x2), empty(4, 8, 64, dtype=torch.float4_e2m1fn_x2)
    for work in (
        *works_of(aten._scaled_mm.default, self=a, mat2=b[0]),
        *works_of(aten._scaled_mm_v2.default, self=a, mat2=b[0]),
        *works_of(aten._scaled_grouped_mm.default, self=a, mat2=b, offs=torch.arange(1, 5) * 8),
    ):
        assert (work.flops, work.bits) == (2 * 32 * 16 * 64, 4)


@pytest.mark.skipif("dtype" not in aten.addmm.overloads(), reason="this torch's addmm takes no out_dtype")
def test_matmuls_that_accumulate_into_another_type():
    a, b, total = empty(3, 32, 16), empty(3, 16, 64), empty(32, 64, dtype=torch.float32)
    (work,) = works_of(aten.addmm.dtype, self=total, mat1=a[0], mat2=b[0], out_dtype=torch.float32)
    assert (work.flops, work.bits) == (2 * 32 * 16 * 64, 16)
    assert priced(aten.bmm.dtype, self=a, mat2=b, out_dtype=torch.float32) == 3 * 2 * 32 * 16 * 64


@needs(torch.ops.higher_order, "graphsafe_run_with_rng_state")
def test_attention_inside_a_wrapper_of_the_random_state():
    observer, q = Observer(), empty(1, 2, 16, 8)
    args = (aten._scaled_dot_product_flash_attention.default, q, q, q, 0.0, True)
    observer.operator(torch.ops.higher_order.graphsafe_run_with_rng_state, args, {"rng_state": None}, None)
    assert [work.flops for work in observer.works] == [26_112 / 3]
