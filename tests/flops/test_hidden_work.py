"""Where the observer is blind, FLOPs are absent and one message names the kernel."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import register_flop_formula

from tests.flops.test_prices import mlp, needing_grad
from tests.helpers import Module, fit, flops_of, step_flops, tokens
from tests.versions import needs_compiled_flops


def define(name):
    @torch.library.custom_op(f"tests::{name}", mutates_args=())
    def op(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return x @ weight

    op.register_fake(lambda x, weight: torch.empty_like(x))
    op.register_autograd(
        lambda context, grad: (grad @ context.saved_tensors[1].T, context.saved_tensors[0].T @ grad),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return op


mystery, known, broken = map(define, ("mystery", "known", "broken"))
register_flop_formula(torch.ops.tests.known)(lambda x, weight, **_: 2 * x[0] * x[1] * weight[1])
register_flop_formula(torch.ops.tests.broken)(lambda *_, **__: 1 / 0)


class RawKernel(torch.autograd.Function):
    """NumPy bypasses the dispatcher, as a Triton kernel or a C++ extension does."""

    @staticmethod
    def forward(context, x, weight):
        context.arrays = x.detach().numpy(), weight.detach().numpy()
        return torch.from_numpy(context.arrays[0] @ context.arrays[1].T)

    @staticmethod
    def backward(context, grad):
        (x, weight), grad = context.arrays, grad.numpy()
        return torch.from_numpy(grad @ weight), torch.from_numpy(grad.T @ x)


class RawMixer(torch.autograd.Function):
    @staticmethod
    def forward(context, q, k, v):
        return torch.empty_like(q).zero_()

    @staticmethod
    def backward(context, grad):
        return tuple(torch.zeros_like(grad) for _ in "qkv")


def assert_absent(net, step, name):
    run = fit(Module(net, step), [tokens(2, 2)] * 6)
    (message,) = run.warnings
    assert name in message and "register_flop_formula" in message and "flops=" in message
    assert not [key for row in run.log.rows for key in row if "flops" in key or "mfu" in key]
    assert run.log["throughput/tokens_per_sec"]


@pytest.mark.parametrize(("op", "name"), [(mystery, "tests::mystery"), (broken, "ZeroDivisionError")])
def test_a_custom_operator_without_a_working_formula(op, name):
    assert_absent(mlp(), lambda net, _: op(net[0](needing_grad(4, 16)), net[1].weight).sum(), name)


def test_a_custom_operator_with_a_formula():
    assert (
        flops_of(mlp(), lambda net, _: known(net[0](needing_grad(4, 16)), net[1].weight).sum(), tokens(1, 1)).model
        == 12_288
    )


@pytest.mark.parametrize("trained", [True, False])
def test_a_raw_kernel(trained):
    def step(net, batch):
        return RawKernel.apply(net[0](needing_grad(4, 16)), net[1].weight).sum()

    net = mlp()
    net[1].requires_grad_(trained)
    assert_absent(net, step, "RawKernel")


@pytest.mark.parametrize("remedy", [{"flops": lambda batch: 12_288}, {"flops_per_token": 3_072}])
def test_the_remedies_that_need_no_operator(remedy):
    def step(net, batch):
        return RawKernel.apply(net[0](needing_grad(4, 16)), net[1].weight).sum()

    run = fit(Module(mlp(), step), [tokens(2, 2)] * 4, **remedy)
    assert not run.warnings and step_flops(run) == [12_288] * 4


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=needs_compiled_flops)])
def test_a_formula_of_zero_declares_an_operator_light(compiled):
    name = f"attention_sink_{compiled}".lower()

    @torch.library.custom_op(f"tests::{name}", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    op.register_fake(torch.empty_like)
    call = torch.compile(lambda x: op(x), fullgraph=True) if compiled else op

    def step(net, batch):
        return net(call(torch.ones(4, 16))).sum()

    assert_absent(mlp(), step, name)
    register_flop_formula(getattr(torch.ops.tests, name))(lambda *_, **__: 0)
    assert flops_of(mlp(), step, tokens(1, 1)).model == 10_240


def test_a_raw_kernel_on_a_tied_embedding():
    def step(net, batch):
        return RawKernel.apply(net(batch["input_ids"].flatten()), net.weight).sum()

    assert_absent(nn.Embedding(100, 16), step, "RawKernel")


def test_raw_attention():
    def step(net, batch):
        x = net(needing_grad(1, 2, 4, 16))
        return RawMixer.apply(x, x * 2, x * 3).sum()

    assert_absent(mlp(), step, "RawMixer")


def test_weights_that_are_only_added_or_rounded_hide_nothing():
    class Round(torch.autograd.Function):
        forward = staticmethod(lambda context, weight: weight.round())
        backward = staticmethod(lambda context, grad: grad.clone())

    def step(net, batch):
        return ((needing_grad(16, 16) + net[0].weight) @ Round.apply(net[1].weight)).sum()

    assert flops_of(mlp(), step, tokens(1, 1)).model == 6 * 16**3


def test_a_triton_kernel_is_hidden_work_only_if_it_multiplies_matrices(monkeypatch):
    class JITFunction:
        def __init__(self, name, src):
            self.__name__, self.src, self.fn = name, src, lambda: None

        def run(self):
            pass

    def launching(kernel):
        return lambda net, batch: kernel.run() or net(needing_grad(4, 16)).sum()

    flops_of(mlp(), launching(JITFunction("", "")), tokens(1, 1))  # so that all of torch has been imported
    monkeypatch.setitem(sys.modules, "triton.runtime.jit", SimpleNamespace(JITFunction=JITFunction))
    assert flops_of(mlp(), launching(JITFunction("rms_norm", "y = tl.sum(x)")), tokens(1, 1)).model == 12_288
    assert_absent(mlp(), launching(JITFunction("fused_mlp", "y = tl.dot(x, w)")), "fused_mlp")


def test_a_torch_that_lacks_a_private_name(monkeypatch):
    monkeypatch.delattr(torch._C, "_ForceDispatchKeyGuard")
    run = fit(Module(mlp(), lambda net, _: net(needing_grad(4, 16)).sum()), [tokens(2, 2)] * 4)
    (message,) = run.warnings
    assert "_ForceDispatchKeyGuard" in message
    assert run.summary.totals["tokens"] == 16 and not run.log["seen/flops"]
