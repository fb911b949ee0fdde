"""The check on real hardware: python -m pytest -m gpu -s"""

import copy
import time

import pytest
import torch
import torch.nn.functional as F
import transformers as T
from lightning.pytorch.callbacks import LambdaCallback
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from lightning_throughput import peak_flops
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
    for query in ("TotalEnergyConsumption", "PowerUsage", "CurrentClocksThrottleReasons"):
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


def test_nothing_of_ours_synchronises_between_log_steps():
    """The debug mode is on from the step's start to the end of our hook, which leaves out Lightning's own transfer."""

    def arm(trainer, module, batch, index):
        torch.cuda.set_sync_debug_mode("error" if 4 <= index < 19 else "default")

    module = Module(torch.nn.Embedding(100, 8), lambda net, batch: (net.weight @ net.weight.T).sum())
    module.on_train_batch_end = lambda *_: torch.cuda.set_sync_debug_mode("default")
    batches = [padded([8, 5], prompt=3), packed([3, 5])] * 10
    run = fit(module, batches, {**CUDA, "log_every_n_steps": 20}, others=[LambdaCallback(on_train_batch_start=arm)])
    assert not run.warnings and (run.log["seen/samples"], run.log["seen/loss_tokens"]) == ([40], [130])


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
    [(None, False), ("default", False), ("default", True), ("reduce-overhead", False), ("max-autotune", False)],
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
