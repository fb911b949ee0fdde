"""Real GPU libraries, as far as a CPU can run them, against FLOPs worked out by hand.

python -m tests.benchmarks.kernels [library ...]

Each library runs in a process of its own, and is skipped if it is not installed:

pip install bitsandbytes torchao liger-kernel triton deepspeed cut-cross-entropy fla-core
"""

import importlib.util
import logging
import os
import subprocess
import sys
import tempfile
import warnings
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch import nn

from tests import models as M
from tests.distributed.launch import free_port
from tests.flops.test_unseen_kernels import Fused, NativeMatmul
from tests.helpers import ROOT, Module, fit, step_flops, tokens

ROWS, WIDTH = 2, 16
POSITIONS, PAIRS = ROWS * WIDTH, ROWS * M.causal_pairs(WIDTH)
LLAMA = M.llama_flops(POSITIONS, PAIRS)
ENVIRONMENTS = {
    "liger_kernel": {"TRITON_INTERPRET": "1"},
    "triton": {"TRITON_INTERPRET": "1"},
    "deepspeed": {"DS_ACCELERATOR": "cpu", "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "2"},
}
faults = []


def check(name, net, expected, step=M.lm_loss, recomputed=0, remark=False, trainer=None):
    """`expected` is None where FLOPs must be absent, with a message."""
    torch.manual_seed(int(os.environ.get("LOCAL_RANK", 0)))  # ranks with identical data would get a message
    run = fit(Module(net, step), [tokens(ROWS, WIDTH)] * 4, trainer)
    if not run.trainer.is_global_zero:
        return
    costs, rates = step_flops(run), run.summary.rates
    if expected is None:
        result, right = "absent" if not costs else f"{costs[-1]:.0f}", not costs and len(run.warnings) == 1
    elif not costs:
        result, right = "absent", False
    else:
        hardware = costs[-1] * rates["throughput/device/hfu"] / rates["throughput/device/mfu"]
        ratios = [cost / expected for cost in costs] + [hardware / (expected + recomputed)]
        result = f"{ratios[-2]:.4f} of the model's FLOPs, {ratios[-1]:.4f} of the hardware's"
        right = all(abs(ratio - 1) < 0.001 for ratio in ratios) and len(run.warnings) == remark
    print(f"{'ok   ' if right else 'WRONG'} {name:52} {result}", flush=True)
    if not right:
        faults.append(name)
        print(*run.warnings, sep="\n")


def with_linears(net, convert):
    """Every linear layer but the head is replaced."""
    for parent in list(net.model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, convert(child))
    return net


def bitsandbytes():
    import bitsandbytes as bnb
    import peft

    def qlora(layer, flag, **options):
        def quantised(linear):
            return layer(linear.in_features, linear.out_features, bias=False, **options).to("cpu")

        net = with_linears(M.llama(), quantised)
        setattr(net, flag, True)
        return peft.get_peft_model(net, peft.LoraConfig(r=4, target_modules=["down_proj"]))

    expected = M.lora_flops(POSITIONS, PAIRS)
    nf4 = partial(qlora, bnb.nn.Linear4bit, "is_loaded_in_4bit", quant_type="nf4", compute_dtype=torch.float32)
    int8 = partial(qlora, bnb.nn.Linear8bitLt, "is_loaded_in_8bit", has_fp16_weights=False)
    check("bitsandbytes: QLoRA in 4 bits", nf4(), expected)
    check("bitsandbytes: QLoRA in 4 bits, compiled", torch.compile(nf4()), expected)
    check("bitsandbytes: LoRA in 8 bits", int8(), expected)
    check("bitsandbytes: LoRA in 8 bits, with outliers", int8(threshold=2.0), expected)


def torchao():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    from torchao.prototype.moe_training.mxfp8_linear import MXFP8Linear
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, Int8WeightOnlyConfig, quantize_
    from torchao.quantization.quantize_.common import KernelPreference

    def layers(make=nn.Linear, **options):
        return nn.Sequential(make(64, 128, bias=False, **options), make(128, 64, bias=False, **options))

    def step(net, batch):
        return net(torch.randn(32, 64, dtype=next(net.parameters()).dtype, requires_grad=True)).float().square().sum()

    def frozen_step(net, batch):
        with torch.no_grad():
            net(torch.randn(32, 64))

    forward = 2 * 32 * 2 * 64 * 128
    check("torchao: FP8 training", convert_to_float8_training(layers()), 3 * forward, step)
    emulated = convert_to_float8_training(layers(), config=Float8LinearConfig(emulate=True))
    check("torchao: FP8 training, emulated and compiled", torch.compile(emulated), 3 * forward, step)
    mx = layers(MXFP8Linear, kernel_preference=KernelPreference.EMULATED).bfloat16()
    check("torchao: MXFP8 training, emulated", mx, 3 * forward, step)
    for name, config in (("weights", Int8WeightOnlyConfig), ("matmuls", Int8DynamicActivationInt8WeightConfig)):
        quantize_(net := layers(), config())
        check(f"torchao: a frozen teacher with int8 {name}", net, forward, frozen_step)


def liger_llama(**kernels):
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama(**kernels)
    return M.llama()


def liger_kernel():
    """Triton's interpreter runs the real kernels."""
    import triton.language as tl
    from liger_kernel.ops import rms_norm
    from triton.runtime import interpreter

    def argument(value, convert=interpreter._implicit_cvt):
        if not isinstance(value, float):
            return convert(value)
        return tl.tensor(interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)

    # Unlike the compiler, the interpreter leaves a float a Python number, and has none of CUDA's libdevice.
    interpreter._implicit_cvt = argument
    rms_norm.rsqrt = lambda x: tl.rsqrt(x)
    check("Liger: RMSNorm, SwiGLU, RoPE and the fused loss", liger_llama(), LLAMA)
    net = liger_llama()
    net.gradient_checkpointing_enable({"use_reentrant": False})
    # Checkpointing stops short of each layer's last matmul, whose result backward does not need.
    again = 2 * POSITIONS * M.LAYERS * (M.PROJECTIONS + M.MLP - M.WIDTH * M.INNER) + M.PAIR * PAIRS / 3
    check("Liger: the same with checkpointing", net, LLAMA, recomputed=again)


@contextmanager
def graphs_that_give_zeros():
    """Inductor traces the real kernels and makes its final graph, but cannot run them here: each graph gives zeros."""
    from torch._inductor import compile_fx
    from torch._inductor.output_code import CompiledFxGraph

    def run_nothing(compiled, inputs):
        return [torch.zeros(x.shape, dtype=x.dtype) if isinstance(x, torch.Tensor) else x for x in compiled.results]

    def stop_before_code_generation(graph, inputs, **options):
        mode = torch._guards.detect_fake_mode(inputs)
        compile_fx.view_to_reshape(graph)
        with compile_fx.V.set_fake_mode(mode):
            compile_fx._recursive_post_grad_passes(graph)
        compiled = SimpleNamespace(
            inductor_post_grad_graph_str=graph.print_readable(False, include_stride=True, include_device=True),
            results=[node and node.meta["val"] for node in graph.graph.output_node().args[0]],
        )

        def call(inputs):
            return CompiledFxGraph.__call__(compiled, inputs)

        call._boxed_call = True
        return call

    torch._inductor.config.force_disable_caches = True
    with (
        mock.patch.object(CompiledFxGraph, "__call__", run_nothing),
        mock.patch("torch.utils._triton.has_triton", lambda: True),
    ):
        yield partial(compile_fx.compile_fx, inner_compile=stop_before_code_generation)


def liger_kernel_compiled():
    net = liger_llama(fused_linear_cross_entropy=False, rope=False)
    net.set_attn_implementation("eager")  # since the mask that forward hands to backward would be zeros too
    expected = M.llama_flops(POSITIONS, ROWS * WIDTH**2)
    with graphs_that_give_zeros() as backend:
        check("Liger: RMSNorm and SwiGLU, compiled", torch.compile(net, backend=backend, fullgraph=True), expected)


def deepspeed():
    """On two ranks, so that weights really are sharded."""
    from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

    class OnTheCpu(DeepSpeedStrategy):
        """Without its checks for CUDA."""

        setup_environment = DDPStrategy.setup_environment

        def setup_distributed(self):
            self.set_world_ranks()
            self._init_deepspeed_distributed()

    def zero(stage):
        config = {"zero_allow_untested_optimizer": True, "zero_optimization": {"stage": stage}}
        config["zero_optimization"]["stage3_param_persistence_threshold"] = 0  # or weights this small stay whole
        strategy = OnTheCpu(config={**config, "train_micro_batch_size_per_gpu": ROWS}, process_group_backend="gloo")
        return {"strategy": strategy, "devices": 2}

    def fused(linear):
        layer = Fused(linear.in_features, linear.out_features, bias=False)
        layer.forward = lambda x: Fused.forward(layer, x.flatten(0, 1)).unflatten(0, x.shape[:2])
        return layer

    def borrowing(net):
        mlp = net.model.layers[0].mlp
        mlp.mix = nn.ParameterList([torch.randn(M.WIDTH, M.WIDTH), torch.randn(M.WIDTH, M.WIDTH)])
        mlp.forward = lambda x: NativeMatmul.apply(x.flatten(0, 1), mlp.mix[0] + mlp.mix[1]).view_as(x)
        return net

    initialize = importlib.import_module("deepspeed").initialize

    def without_a_device_index(args, **options):
        return initialize(**options)

    with (
        mock.patch.object(importlib.import_module("deepspeed.comm.torch"), "build_shm_op", lambda: None),
        mock.patch("deepspeed.initialize", without_a_device_index),
    ):
        for stage in (2, 3):
            name = f"DeepSpeed ZeRO-{stage}"
            check(f"{name}: Llama", M.llama(), 2 * LLAMA, trainer=zero(stage))
            net = with_linears(M.llama(), fused)
            check(f"{name}: unseen linear layers", net, 2 * LLAMA, remark=True, trainer=zero(stage))
        check("DeepSpeed ZeRO-2: an unseen kernel of no known kind", borrowing(M.llama()), None, trainer=zero(2))


def squaring(triton):
    import triton.language as tl

    globals()["tl"] = tl  # where Triton looks for it

    @triton.jit
    def square(x, out, SIZE: tl.constexpr):
        cells = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
        tl.store(out + cells, tl.dot(tl.load(x + cells), tl.load(x + cells)))

    def launch(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        square[(1,)](x, out, SIZE=len(x))
        return out

    return square, launch


def triton():
    """The remedy that we print, on a kernel with a `dot`."""
    import triton
    from torch.utils.flop_counter import register_flop_formula

    _, launch = squaring(triton)

    def using(function):
        return lambda net, batch: function(torch.randn(16, 16)).sum()

    check("Triton: a kernel with a dot", None, None, using(launch))
    operator = torch.library.custom_op("kernels::square", launch, mutates_args=())
    register_flop_formula(torch.ops.kernels.square)(lambda x, **_: 2 * x[0] ** 3)
    check("Triton: the same in an operator with a formula", None, 2 * 16**3, using(operator))


def triton_compiled():
    """A formula on the kernel itself, which is all that a compiled graph keeps of a `triton_op`."""
    import triton
    from torch.utils.flop_counter import register_flop_formula

    square, launch = squaring(triton)
    with graphs_that_give_zeros() as backend:
        step = torch.compile(lambda net, batch: launch(torch.ones(16, 16)).sum(), backend=backend, fullgraph=True)
        check("Triton: a kernel with a dot, compiled", None, None, step)
        register_flop_formula(square)(lambda x, **_: 2 * x[0] ** 3)
        check("Triton: the same with a formula on the kernel", None, 2 * 16**3, step)


def with_silent_kernels(run):
    """The library's own Python runs, and its Triton kernels do nothing."""
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.jit import JITFunction

    def first_configuration(tuner, *args, **kwargs):
        return tuner.fn.run(*args, **kwargs, **tuner.configs[0].kwargs)

    with mock.patch.object(JITFunction, "run"), mock.patch.object(Autotuner, "run", first_configuration):
        run()


def cut_cross_entropy():
    from cut_cross_entropy.cce import cce_linear_cross_entropy

    def step(net, batch):
        hidden = torch.randn(ROWS, WIDTH, 64, dtype=torch.bfloat16, requires_grad=True)
        return cce_linear_cross_entropy(hidden, net.weight, batch["input_ids"], shift=True).float()

    head, logits = nn.Linear(64, 100, bias=False).bfloat16(), 2 * ROWS * (WIDTH - 1) * 64 * 100
    with mock.patch("torch.cuda.is_bf16_supported", lambda: True):
        with_silent_kernels(partial(check, "cut-cross-entropy", head, 3 * logits, step, recomputed=logits))


def fla():
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.gla import chunk_gla

    def step(kernel, gates, net, batch):
        q, k, v, *rest = (
            torch.zeros(ROWS, WIDTH, 2, *size, dtype=torch.bfloat16, requires_grad=True) for size in [[32]] * 3 + gates
        )
        return kernel(q, k, v, *rest)[0].float().sum()

    product = 2 * POSITIONS * 2 * 32 * 32
    gla, delta = partial(step, chunk_gla, [[32]]), partial(step, chunk_gated_delta_rule, [[], []])
    with_silent_kernels(partial(check, "flash-linear-attention: GLA", None, 3 * 2 * product, gla))
    with_silent_kernels(partial(check, "flash-linear-attention: gated delta rule", None, 3 * 3 * product, delta))


CASES = [
    bitsandbytes,
    torchao,
    liger_kernel,
    liger_kernel_compiled,
    deepspeed,
    triton,
    triton_compiled,
    cut_cross_entropy,
    fla,
]


def main(names):
    failed = False
    for name in names or [case.__name__ for case in CASES]:
        if importlib.util.find_spec(name.removesuffix("_compiled")) is None:
            print(f"skip  {name} is not installed")
            continue
        environment = {**os.environ, **ENVIRONMENTS.get(name, {}), "PYTHONPATH": str(ROOT)}
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "tests.benchmarks.kernels", "--here", name]
            ranks = [{}]
            if "WORLD_SIZE" in environment:
                port = str(free_port())
                ranks = [{"LOCAL_RANK": str(rank), "MASTER_PORT": port} for rank in range(2)]
            processes = [subprocess.Popen(command, env=environment | rank, cwd=folder) for rank in ranks]
            failed |= any([process.wait() for process in processes])  # noqa: C419 (wait for all of them)
    return failed


if __name__ == "__main__":
    if sys.argv[1:2] != ["--here"]:
        sys.exit(main(sys.argv[1:]))
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    next(case for case in CASES if case.__name__ == sys.argv[2])()
    sys.exit(bool(faults))
