"""The check on real hardware: python -m pytest -m gpu -s"""

import copy
import importlib.util
import time

import pytest
import torch
import torch.nn.functional as F
import transformers as T
from lightning.pytorch.callbacks import LambdaCallback
from torch._inductor.utils import run_and_get_code
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from lightning_throughput import peak_flops
from lightning_throughput.engine.timed_step import TIMED_STEP
from lightning_throughput.hardware.device import find_device
from tests import models as M
from tests.helpers import Batches, Module, fit, flops_of, make_trainer, packed, padded, step_flops, tokens

pytestmark = pytest.mark.gpu
CUDA = {"accelerator": "cuda"}
MIXED = {**CUDA, "precision": "bf16-mixed"}


def qkv(length=256):
    return [torch.randn(1, 2, length, 64, device="cuda", dtype=torch.float16, requires_grad=True) for _ in "qkv"]


def test_nvml_names_the_device_and_answers():
    import pynvml

    device = find_device(torch.device("cuda", 0), None, False)
    assert device.name == torch.cuda.get_device_name(0)
    print(f"\n{device.name}: rated peak {peak_flops(device.name)}")
    if device.nvml_handle is None:
        pytest.skip("this device has no NVML readings of its own")
    for query in ("TotalEnergyConsumption", "PowerUsage", "CurrentClocksEventReasons"):
        start = time.perf_counter()
        values = [getattr(pynvml, f"nvmlDeviceGet{query}")(device.nvml_handle) for _ in range(20)]
        print(f"{query}: {values[-1]}, {(time.perf_counter() - start) / 20 * 1e6:.0f} us a call")
        assert query != "TotalEnergyConsumption" or values[-1] >= values[0] > 0


def test_a_large_matmul_against_the_same_timed_by_hand():
    matrix, marks = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16), []

    def step(net, batch):
        marks.append(torch.cuda.Event(enable_timing=True))
        marks[-1].record()
        for _ in range(20):
            matrix @ matrix

    run = fit(Module(step=step), [tokens(1, 1)] * 50, {**CUDA, "log_every_n_steps": 50}, peak_flops=None)
    by_hand = 47 * 20 * 2 * 8192**3 / (marks[2].elapsed_time(marks[49]) / 1000)
    print(f"\nBy hand {by_hand / 1e12:.0f} TFLOP/s\n{run.summary}")
    assert run.summary.rates["throughput/flops_per_sec"] == pytest.approx(by_hand, rel=0.02)
    assert run.summary.rates["gpu/peak_memory_gib"] == torch.cuda.max_memory_allocated() / 2**30


def test_gpt2_against_the_formula_of_palm():
    net = T.GPT2LMHeadModel(T.GPT2Config(use_cache=False))
    weights = 12 * 12 * 768**2 + 768 * 50257
    assert flops_of(net, M.lm_loss, tokens(2, 1024), **MIXED).palm == pytest.approx(
        2048 * (6 * weights + 12 * 12 * 768 * 1024), rel=1e-3
    )


def test_nothing_of_ours_synchronises_between_log_steps(monkeypatch):
    """The debug mode is on from the step's start to the end of our hook, which leaves out Lightning's own transfer.

    It does not see a wait for an event, so those are noted apart. Each step keeps the device busy, so that a wait
    cannot be skipped because its event has already passed.
    """
    steps, waits, synchronize = [], [], torch.cuda.Event.synchronize
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda event: waits.extend(steps[-1:]) or synchronize(event))

    def step(net, batch):
        torch.cuda._sleep(50_000_000)
        return (net.weight @ net.weight.T).sum()

    def arm(trainer, module, batch, index):
        steps.append(index)
        torch.cuda.set_sync_debug_mode("error" if 4 <= index < 19 else "default")

    module = Module(torch.nn.Embedding(100, 8), step)
    module.on_train_batch_end = lambda *_: torch.cuda.set_sync_debug_mode("default")
    batches = [padded([8, 5], prompt=3), packed([3, 5])] * 10
    run = fit(module, batches, {**CUDA, "log_every_n_steps": 20}, others=[LambdaCallback(on_train_batch_start=arm)])
    assert not run.warnings and (run.log["seen/samples"], run.log["seen/loss_tokens"]) == ([40], [130])
    assert {index for index in waits if 4 <= index < 19} <= {TIMED_STEP}  # which is an observed one


@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_sdpa_kernels(kernel):
    def step(net, batch):
        with sdpa_kernel(getattr(SDPBackend, kernel)):
            return F.scaled_dot_product_attention(*qkv(), is_causal=True).float().sum()

    try:
        step(None, None).backward()
    except RuntimeError:
        pytest.skip("this GPU lacks the kernel")
    assert flops_of(None, step, tokens(1, 256), **CUDA).model == 1536 * M.causal_pairs(256)


@pytest.mark.parametrize("compiled", [False, True])
def test_flex_attention(compiled):
    mask = create_block_mask(lambda b, h, q, k: (q >= k) & (q - k < 100), None, None, 256, 256)
    attend = torch.compile(flex_attention) if compiled else flex_attention
    flops = flops_of(None, lambda net, _: attend(*qkv(), block_mask=mask).float().sum(), tokens(1, 256), **CUDA)
    assert flops.model == flops.hardware == 1536 * M.causal_pairs(256, 100)


@pytest.mark.parametrize(("layer", "gates"), [(torch.nn.LSTM, 4), (torch.nn.GRU, 3)])
def test_cudnn_recurrence(layer, gates):
    def step(net, batch):
        return net(torch.randn(5, 3, 4, device="cuda", requires_grad=True))[0].sum()

    assert flops_of(layer(4, 8), step, tokens(1, 1), **CUDA).model == 6 * gates * 8 * 12 * 15


@pytest.mark.parametrize(
    ("mode", "checkpointed"),
    [(None, False), ("default", False), ("default", True), ("reduce-overhead", False)],
)
def test_llama_is_priced_right_and_trains_the_same(mode, checkpointed, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    original, batches, trainer = M.llama(), [tokens(2, 64)] * 8, {**MIXED, "deterministic": True}
    if checkpointed:
        original.gradient_checkpointing_enable({"use_reentrant": False})
    plain, watched = (Module(copy.deepcopy(original), M.lm_loss) for _ in range(2))
    for module in (plain, watched) if mode else ():
        module.net.compile(mode=mode)
    torch.compiler.reset()
    make_trainer(**trainer).fit(plain, Batches(batches))
    torch.compiler.reset()
    costs = step_flops(fit(watched, batches, trainer))
    assert costs == pytest.approx([M.llama_flops(128, 2 * M.causal_pairs(64))] * 8, rel=0.005)
    torch.testing.assert_close(watched.state_dict(), plain.state_dict(), rtol=0, atol=0)


LLAMA = M.llama_flops(128, 2 * M.causal_pairs(64))


def assert_llama(net, expected=LLAMA):
    flops = flops_of(net, M.lm_loss, tokens(2, 64), **MIXED)
    assert (flops.model, flops.hardware) == pytest.approx((expected, expected), rel=0.005)


def test_max_autotune_with_tritons_own_matmuls():
    """Deterministic mode would make Inductor choose cuBLAS, so weights are not compared here."""
    if not torch._inductor.utils.is_big_gpu():
        pytest.skip("Inductor has no Triton matmuls for this GPU")
    torch.compiler.reset()
    net = M.llama()
    net.compile(mode="max-autotune")
    with torch._inductor.config.patch(max_autotune_gemm_backends="TRITON", force_disable_caches=True):
        _, sources = run_and_get_code(assert_llama, net)
    assert any("tl.dot(" in source for source in sources)


def test_a_cuda_graph_of_the_users_own():
    layer = torch.nn.Linear(64, 64).cuda()
    x = torch.randn(8, 64, device="cuda", requires_grad=True)
    graphed = torch.cuda.make_graphed_callables(layer, (x,))
    run = fit(Module(step=lambda net, batch: graphed(x).sum()), [tokens(1, 1)] * 4, CUDA)
    (message,) = run.warnings
    assert "CUDA graph" in message and not run.log["seen/flops"]


# The libraries, each where it is installed.

COMPILED = pytest.mark.parametrize("compiled", [False, True])
PAIRS = 1536 * M.causal_pairs(256)  # two heads of 64, forward and backward


def half(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)


def kernel_flops(work, net=None, compiled=False):
    torch.compiler.reset()
    work = torch.compile(work) if compiled else work
    return flops_of(net, lambda net, _: work().float().sum(), tokens(1, 256), **CUDA)


@COMPILED
@pytest.mark.parametrize("module", ["flash_attn", "flash_attn_interface", "flash_attn.cute"])
def test_flash_attention(module, compiled):
    attend = getattr(pytest.importorskip(module), "flash_attn_func", None) or pytest.skip("another release")
    x, projection = half(1, 256, 2, 64), half(64, 64)

    def work():
        out = attend(x @ projection, x, x, causal=True)
        return out[0] if isinstance(out, tuple) else out

    flops = kernel_flops(work, compiled=compiled)
    assert flops.model == flops.hardware == PAIRS + 6 * 512 * 64 * 64


@COMPILED
def test_xformers(compiled):
    ops, x = pytest.importorskip("xformers.ops"), half(1, 256, 2, 64)
    mask = ops.LowerTriangularMask()
    assert kernel_flops(lambda: ops.memory_efficient_attention(x, x, x, mask), compiled=compiled).model == PAIRS


@COMPILED
def test_liger(compiled):
    liger, net = pytest.importorskip("liger_kernel.transformers"), M.llama()
    for layer in net.model.layers:
        layer.input_layernorm, layer.mlp = liger.LigerRMSNorm(M.WIDTH), liger.LigerSwiGLUMLP(net.config)
    torch.compiler.reset()
    assert_llama(torch.compile(net) if compiled else net)


def test_ligers_fused_loss():
    loss = pytest.importorskip("liger_kernel.transformers").LigerFusedLinearCrossEntropyLoss()
    head, x, targets = torch.nn.Linear(64, 512, bias=False), half(256, 64), torch.arange(256, device="cuda")
    flops = flops_of(head, lambda net, _: loss(net.weight, x, targets), tokens(1, 256), **MIXED)
    assert flops.model == flops.hardware == 6 * 256 * 64 * 512


def test_cut_cross_entropy():
    loss = pytest.importorskip("cut_cross_entropy").linear_cross_entropy
    x, head, targets = half(256, 64), half(512, 64), torch.arange(256, device="cuda")
    flops = kernel_flops(lambda: loss(x, head, targets))
    assert (flops.model, flops.hardware) == (6 * 256 * 64 * 512, 8 * 256 * 64 * 512)


@pytest.mark.parametrize(("layer", "options"), [("Linear4bit", {}), ("Linear8bitLt", {"has_fp16_weights": False})])
def test_bitsandbytes(layer, options):
    net = getattr(pytest.importorskip("bitsandbytes").nn, layer)(128, 64, bias=False, **options)
    assert kernel_flops(lambda: net(half(256, 128)), net).model == 4 * 256 * 128 * 64


@COMPILED
def test_torchao_in_fp8(compiled):
    convert = pytest.importorskip("torchao.float8").convert_to_float8_training
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    net, x = convert(torch.nn.Sequential(torch.nn.Linear(128, 64, bias=False).bfloat16())), half(256, 128)
    assert kernel_flops(lambda: net(x), net, compiled).model == 6 * 256 * 128 * 64


@pytest.mark.parametrize("training", [True, False])
def test_transformer_engine(training):
    te = pytest.importorskip("transformer_engine.pytorch")
    net = te.TransformerLayer(128, 512, 2, params_dtype=torch.bfloat16)

    def work():
        with torch.set_grad_enabled(training):
            return net(half(256, 1, 128))

    expected = 6 * 256 * 12 * 128**2 + PAIRS
    assert kernel_flops(work, net).model == (expected if training else expected / 3)


def test_apex():
    net = pytest.importorskip("apex.fused_dense").FusedDense(128, 64).bfloat16()
    assert kernel_flops(lambda: net(half(256, 128)), net).model == 6 * 256 * 128 * 64


def test_causal_conv1d():
    convolve = pytest.importorskip("causal_conv1d").causal_conv1d_fn
    assert kernel_flops(lambda: convolve(half(1, 64, 256), half(64, 4))).model == 6 * 256 * 64 * 4


def test_mamba():
    net = pytest.importorskip("mamba_ssm").Mamba(64, d_state=16, d_conv=4, expand=2, dt_rank=4).bfloat16()
    per_token = 64 * 256 + 128 * 4 + 128 * (4 + 2 * 16) + 4 * 128 + 2 * 128 * 16 + 128 * 64
    assert kernel_flops(lambda: net(half(1, 256, 64)), net).model == 6 * 256 * per_token


def test_flash_linear_attention():
    attend, x = pytest.importorskip("fla.ops.gla").chunk_gla, half(1, 256, 2, 64)
    assert kernel_flops(lambda: attend(x, x, x, -x.abs())[0]).model == 6 * 256 * 2 * 2 * 64 * 64


def test_grouped_gemm():
    gmm, sizes = pytest.importorskip("grouped_gemm.ops").gmm, torch.tensor([200, 56])
    assert kernel_flops(lambda: gmm(half(256, 128), half(2, 128, 64), sizes)).model == 6 * 256 * 128 * 64


def test_deformable_convolution():
    net = pytest.importorskip("torchvision.ops").DeformConv2d(4, 6, 3, padding=1)

    def work():
        return net(half(2, 4, 8, 8).float(), half(2, 18, 8, 8).float())

    assert kernel_flops(work, net).model == 6 * (6 * 4 * 9) * (2 * 64)


@pytest.mark.parametrize("strategy", ["deepspeed_stage_2", "deepspeed_stage_3", "fsdp"])
def test_sharded_strategies(strategy):
    if "deepspeed" in strategy and not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs deepspeed")
    module = Module(M.llama(), M.lm_loss, lambda module: torch.optim.AdamW(module.trainer.model.parameters()))
    module.lone = torch.nn.Parameter(torch.zeros(1))  # FSDP takes no scalars
    try:
        run = fit(module, [tokens(2, 64)] * 4, {**MIXED, "strategy": strategy})
    finally:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
    assert step_flops(run) == pytest.approx([LLAMA] * 4, rel=0.005)
