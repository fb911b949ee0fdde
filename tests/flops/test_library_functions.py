"""Each library's Functions and native calls, as stand-ins with the names and arguments from its source."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.flops.observing import linear_function, observe, priced, stand_in_function, trained, weight
from tests.versions import needs_compiled_flops

PAIR = 2 * (8 + 8) * 2  # two heads of size 8, going forward
BOUNDS = torch.tensor([0, 4, 16], dtype=torch.int32)
TE_ATTENTION = (
    "transformer_engine.pytorch.attention.dot_product_attention.backends.FusedAttnFunc",
    "is_training, cu_seqlens_q, cu_seqlens_kv, q, k, v, attn_bias, qkv_layout, attn_mask_type, window_size, fp8",
)
FLASH_4 = "flash_attn.cute.interface.FlashAttnFunc", "q, k, v, qv, causal, window_size, mask_mod"


def qkv(*shape):
    return {name: trained(*shape, 2, 8) for name in "qkv"}


# Each case: the Function, its arguments' names, the arguments, and the FLOPs of forward, of backward and recomputed.
CASES = {
    "flash-attn 4": (
        *FLASH_4,
        {**qkv(3, 16), "causal": True, "window_size": (None, None)},
        (3 * 136 * PAIR, 6 * 136 * PAIR, 0),
    ),
    "flash-attn 4 in one row": (
        "flash_attn.cute.interface.FlashAttnVarlenFunc",
        "q, k, v, cu_seqlens_q, cu_seqlens_k, causal, window_size",
        {**qkv(16), "cu_seqlens_q": BOUNDS, "cu_seqlens_k": BOUNDS, "window_size": (1, 0)},
        ((7 + 23) * PAIR, 2 * (7 + 23) * PAIR, 0),
    ),
    "Transformer Engine, sequence first": (
        *TE_ATTENTION,
        {**qkv(16, 3), "qkv_layout": "sbh3d", "attn_mask_type": "causal", "cu_seqlens_q": BOUNDS},
        (3 * 136 * PAIR, 6 * 136 * PAIR, 0),
    ),
    "Transformer Engine in one row": (
        *TE_ATTENTION,
        qkv(16)
        | {"qkv_layout": "thd_thd_thd", "attn_mask_type": "padding", "cu_seqlens_q": BOUNDS, "cu_seqlens_kv": BOUNDS},
        (160 * PAIR, 320 * PAIR, 0),
    ),
    "apex dense, frozen": (
        "apex.fused_dense.fused_dense.FusedDenseFunc",
        "input, weight, bias",
        {"input": trained(6, 4), "weight": weight(5, 4, frozen=True)},
        (2 * 6 * 20, 2 * 6 * 20, 0),
    ),
    "apex dense, GELU, dense": (
        "apex.fused_dense.fused_dense.FusedDenseGeluDenseFunc",
        "input, weight1, bias1, weight2, bias2",
        {"input": torch.zeros(6, 4), "weight1": weight(5, 4), "weight2": weight(3, 5)},
        (2 * 6 * (20 + 15), 2 * 6 * (20 + 2 * 15), 0),
    ),
    "Liger MLP": (
        "liger_kernel.ops.mlp.LigerMLPFunction",
        "input, gate_weight, up_weight, down_weight",
        {
            "input": trained(2, 3, 4),
            "gate_weight": weight(5, 4),
            "up_weight": weight(5, 4),
            "down_weight": weight(4, 5),
        },
        (2 * 6 * 60, 4 * 6 * 60, 0),
    ),
    "Liger experts": (
        "liger_kernel.ops.fused_moe.LigerFusedMoEFunction",
        "x, gate_up_proj, down_proj, top_k_index, top_k_weights",
        {"x": trained(6, 4), "gate_up_proj": weight(8, 10, 4), "down_proj": weight(8, 4, 5)}
        | {"top_k_index": torch.zeros(6, 2, dtype=torch.int32)},
        (2 * 12 * 60, 4 * 12 * 60, 0),
    ),
    "cut-cross-entropy": (
        "cut_cross_entropy.cce.LinearCrossEntropyFunction",
        "e, c, params",
        {"e": trained(6, 4), "c": weight(50, 4), "params": SimpleNamespace(valids=torch.arange(5))},
        (2 * 5 * 200, 4 * 5 * 200, 2 * 5 * 200),
    ),
    "causal-conv1d": (
        "causal_conv1d.causal_conv1d_interface.CausalConv1dFn",
        "x, weight, bias",
        {"x": trained(2, 8, 10), "weight": weight(8, 4)},
        (2 * 32 * 20, 4 * 32 * 20, 0),
    ),
    "Mamba's scan": (
        "mamba_ssm.ops.selective_scan_interface.SelectiveScanFn",
        "u, delta, A, B, C",
        {"u": trained(2, 8, 10), "A": trained(8, 3)},
        (4 * 20 * 8 * 3, 8 * 20 * 8 * 3, 0),
    ),
    # 20 tokens of 8 channels: a convolution of 32 weights, projections of 64, 16 and 32, and a state of 8 x 3, twice.
    "Mamba's block": (
        "mamba_ssm.ops.selective_scan_interface.MambaInnerFn",
        "xz, conv1d_weight, x_proj_weight, delta_proj_weight, out_proj_weight, A, checkpoint_lvl",
        {"xz": trained(2, 16, 10), "conv1d_weight": weight(8, 1, 4), "x_proj_weight": weight(8, 8), "A": trained(8, 3)}
        | {"delta_proj_weight": weight(8, 2), "out_proj_weight": weight(4, 8), "checkpoint_lvl": 1},
        (2 * 20 * 192, 4 * 20 * 192, 2 * 20 * (32 + 16)),
    ),
    "Mamba-2's scan": (
        "mamba_ssm.ops.triton.ssd_combined.MambaChunkScanCombinedFn",
        "x, dt, A, B, C, chunk_size",
        {"x": trained(2, 10, 2, 4), "B": trained(2, 10, 1, 3)},
        (4 * 20 * 8 * 3, 8 * 20 * 8 * 3, 0),
    ),
    # 2 heads of 4 and a state of 3 make 14 channels to convolve: 56 weights, then 2 x 24 of state and 32 weights out.
    "Mamba-2's block": (
        "mamba_ssm.ops.triton.ssd_combined.MambaSplitConv1dScanCombinedFn",
        "zxbcdt, conv1d_weight, D, outproj_weight, headdim, ngroups",
        {"zxbcdt": trained(2, 10, 24), "conv1d_weight": weight(14, 4), "D": trained(2), "outproj_weight": weight(4, 8)}
        | {"headdim": 4, "ngroups": 1},
        (2 * 20 * 136, 4 * 20 * 136, 2 * 20 * 56),
    ),
    "gated linear attention": (
        "fla.ops.gla.chunk.ChunkGLAFunction",
        "q, k, v, g",
        qkv(3, 16),
        (4 * 48 * 2 * 64, 8 * 48 * 2 * 64, 0),
    ),
    "gated delta rule": (
        "fla.ops.gated_delta_rule.chunk.ChunkGatedDeltaRuleFunction",
        "q, k, v, g, beta",
        qkv(3, 16),
        (6 * 48 * 2 * 64, 12 * 48 * 2 * 64, 0),
    ),
    "grouped_gemm": (
        "grouped_gemm.ops.GroupedGemm",
        "a, b, batch_sizes, trans_b",
        {"a": trained(6, 4), "b": weight(8, 4, 5), "trans_b": False},
        (2 * 6 * 20, 4 * 6 * 20, 0),
    ),
    "megablocks, grouped": (
        "megablocks.layers.glu.MemoryOptimizedGroupedGLU",
        "x, w1, v1, w2, batch_sizes, activation_fn",
        {"x": trained(6, 4), "w1": weight(8, 5, 4), "v1": weight(8, 5, 4), "w2": weight(8, 5, 4)},
        (2 * 6 * 60, 4 * 6 * 60, 0),
    ),
    "megablocks, sparse": (
        "megablocks.layers.mlp.MemoryOptimizedMLP",
        "x, w1, w2, topo, activation_fn",
        {"x": trained(6, 4), "w1": weight(16, 4), "w2": weight(16, 4)}
        | {"topo": SimpleNamespace(data=torch.zeros(3, 2, 2))},
        (2 * 2 * 12 * 4, 4 * 2 * 12 * 4, 0),
    ),
    "stk, into blocks": (
        "stk.backend.sputnik.SDD",
        "lhs, rhs, shape, data",
        {"lhs": trained(6, 4), "rhs": weight(4, 16), "data": torch.zeros(3, 2, 2)},
        (2 * 12 * 4, 4 * 12 * 4, 0),
    ),
    "stk, from blocks": (
        "stk.backend.sputnik.DSD",
        "shape, data, transpose_a, rhs",
        {"data": trained(3, 2, 2), "rhs": weight(16, 5)},
        (2 * 12 * 5, 4 * 12 * 5, 0),
    ),
    "stk, by blocks": (
        "stk.backend.sputnik.DDS",
        "lhs, shape, data",
        {"lhs": torch.zeros(7, 6), "data": trained(3, 2, 2)},
        (2 * 12 * 7, 2 * 12 * 7, 0),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_in_training_and_in_evaluation(name):
    path, signature, arguments, (forward, backward, recomputed) = CASES[name]
    apply = stand_in_function(path, signature)
    seen = priced(lambda: apply(**arguments).sum().backward())
    assert (seen.model, seen.recomputed, seen.remarks) == (forward + backward, recomputed, {})
    with torch.inference_mode():
        assert priced(lambda: apply(**arguments)).model == forward


def test_a_function_that_is_called_through_an_alias():
    class GroupedGemm(torch.autograd.Function):
        __module__ = "grouped_gemm.ops"
        forward = staticmethod(lambda context, a, b, batch_sizes, trans_b: torch.empty(6, 5))
        backward = staticmethod(lambda context, gradient: (torch.empty(6, 4), torch.empty(8, 4, 5), None, None))

    apply, before = GroupedGemm.apply, dict(vars(GroupedGemm))
    seen = priced(lambda: apply(trained(6, 4), weight(8, 4, 5), None, False).sum().backward())
    assert seen.model == 3 * 2 * 6 * 4 * 5
    assert dict(vars(GroupedGemm)) == before


@needs_compiled_flops
def test_between_compiled_graphs():
    """These libraries keep the compiler out of their kernels."""
    path, signature, arguments, (forward, backward, _) = CASES["gated delta rule"]
    apply = torch.compiler.disable(stand_in_function(path, signature))
    torch.compiler.reset()
    step = torch.compile(lambda q, k, v, w: apply(q=q @ w, k=k, v=v))
    seen = priced(lambda: step(*arguments.values(), weight(8, 8)).sum().backward())
    assert seen.model == forward + backward + 6 * 96 * 64


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_checkpointing(reentrant):
    apply = stand_in_function(*FLASH_4)

    def block(q):
        return apply(q=q, k=q, v=q, causal=True).sin()

    seen = priced(lambda: checkpoint(block, trained(1, 16, 2, 8), use_reentrant=reentrant).sum().backward())
    assert (seen.model, seen.recomputed) == (3 * 136 * PAIR, 136 * PAIR)


def test_apexs_mlp():
    apply = stand_in_function("apex.mlp.mlp.MlpFunction", "bias, activation, *args")
    arguments = 1, 1, trained(6, 4), weight(5, 4), weight(3, 5), weight(5), weight(3)
    assert priced(lambda: apply(*arguments).sum().backward()).model == 6 * 6 * 35


def test_a_mask_function_of_flash_attention_4_cannot_be_read():
    apply = stand_in_function(*FLASH_4)
    assert "mask_mod" in observe(lambda: apply(**qkv(1, 16), mask_mod=object())).hidden[0]


def test_a_release_whose_arguments_we_do_not_know():
    apply = stand_in_function("cut_cross_entropy.cce.LinearCrossEntropyFunction", "hidden, head")
    assert "LinearCrossEntropyFunction" in observe(lambda: apply(trained(6, 4), weight(50, 4))).hidden[0]


@pytest.mark.parametrize(("storage", "bits"), [(None, 32), ("MXFP8TensorStorage", 8), ("NVFP4TensorStorage", 4)])
def test_transformer_engines_layers(monkeypatch, storage, bits):
    tex = SimpleNamespace(generic_gemm=lambda a, transpose_a, b, transpose_b, shape: torch.empty(shape))
    monkeypatch.setitem(sys.modules, "transformer_engine_torch", tex)
    original = tex.generic_gemm

    def quantised(x):
        torch.empty(x.shape, dtype=torch.uint8)
        return type(storage, (), {"size": lambda self: x.size()})() if storage else x

    class _Linear(torch.autograd.Function):
        @staticmethod
        def forward(context, w, x):
            if context is not None:
                context.save_for_backward(w, x)
            return tex.generic_gemm(quantised(w), True, quantised(x), False, (2, 3, 5))

        @staticmethod
        def backward(context, gradient):
            w, x = context.saved_tensors
            to_input = tex.generic_gemm(quantised(w), False, quantised(gradient), False, x.shape)
            return tex.generic_gemm(quantised(x), False, quantised(gradient), True, w.shape), to_input

    class Linear(nn.Linear):
        def forward(self, x):
            return _Linear.apply(self.weight, x) if torch.is_grad_enabled() else _Linear.forward(None, self.weight, x)

    layer = Linear(4, 5, bias=False)
    seen = priced(lambda: layer(trained(2, 3, 4)).sum().backward(), layer)
    assert (seen.model, seen.bits, seen.remarks) == (6 * 6 * 20, {bits}, {})
    with torch.no_grad():
        assert priced(lambda: layer(trained(2, 3, 4)), layer).model == 2 * 6 * 20
    assert tex.generic_gemm is original


def test_transformer_engines_experts(monkeypatch):
    tex = SimpleNamespace(te_general_grouped_gemm=lambda *args: None)
    monkeypatch.setitem(sys.modules, "transformer_engine_torch", tex)
    experts, rows = [weight(5, 4), weight(5, 4)], [torch.zeros(7, 4), torch.zeros(2, 4)]
    assert priced(lambda: tex.te_general_grouped_gemm(experts, True, rows, False)).model == 2 * 9 * 20


def test_the_weight_gradient_that_megatron_takes_from_apex(monkeypatch):
    extension = SimpleNamespace(wgrad_gemm_accum_fp32=lambda x, gradient, total: None)
    monkeypatch.setitem(sys.modules, "fused_weight_gradient_mlp_cuda", extension)

    def weight_gradient(x, gradient):
        extension.wgrad_gemm_accum_fp32(x, gradient, None)
        return torch.empty(5, 4)

    linear = linear_function(weight_gradient)
    assert priced(lambda: linear(trained(6, 4), weight(5, 4)).sum().backward()).model == 6 * 6 * 20
