"""Before torch 2.10, observing and compiling exclude each other. On a newer torch, only its version is changed."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch.nn.attention.flex_attention import flex_attention

from lightning_throughput._torch import compiler, dispatch
from tests.flops.observing import observe
from tests.flops.test_prices import mlp, through
from tests.helpers import Module, fit, flops_of, tokens


@pytest.fixture(autouse=True)
def old_torch(monkeypatch):
    if compiler.tolerates_dispatch_modes():
        monkeypatch.setattr(compiler, "release", lambda: (2, 9))
    torch.compiler.reset()
    counters.clear()


def test_an_uncompiled_model_has_its_flops():
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(2))  # as some library may have done
    assert flops_of(mlp(), through(4, 16), tokens(1, 1)).model == 12_288
    assert dispatch.why_not_observe() is None


def test_a_compiled_model_is_left_alone_and_keeps_its_counts():
    modes = []

    def backend(graph, inputs):
        return lambda *args: modes.append(torch._C._len_torch_dispatch_stack()) or graph(*args)

    run = fit(Module(torch.compile(mlp(), backend=backend), through(4, 16)), [tokens(2, 3)] * 5)
    (message,) = run.warnings
    assert "torch 2.10" in message and "flops=" in message
    assert (modes, counters["stats"]["unique_graphs"]) == ([0] * 5, 1)
    assert run.log["seen/samples"][-1] == 10 and not run.log["seen/flops"]


@pytest.mark.skipif(compiler.tolerates_dispatch_modes(), reason="a newer torch does not let a mode leave there")
def test_an_operator_that_compiles_for_itself():
    def work():
        assert torch.cond(torch.tensor(True), lambda x: x + 1, lambda x: x - 1, (torch.ones(2),)).tolist() == [2, 2]

    (name,) = observe(work).hidden
    assert "torch.compile" in name


@pytest.mark.skipif(compiler.tolerates_dispatch_modes(), reason="a newer torch does not let a mode leave there")
def test_flex_attention_makes_the_flops_absent_rather_than_too_few():
    def step(net, batch):
        with torch.no_grad():
            flex_attention(*(torch.randn(1, 2, 16, 8) for _ in "qkv"))
        return through(4, 16)(net, batch)

    run = fit(Module(mlp(), step), [tokens(2, 3)] * 5)
    (message,) = run.warnings
    assert "torch 2.10" in message
    assert not [key for row in run.log.rows for key in row if "flops" in key or "mfu" in key]


def test_before_torch_2_6_nothing_is_observed(monkeypatch):
    monkeypatch.setattr(compiler, "release", lambda: (2, 5))
    run = fit(Module(mlp(), through(4, 16)), [tokens(2, 3)] * 4)
    (message,) = run.warnings
    assert "torch 2.6" in message and run.log["seen/samples"][-1] == 8 and not run.log["seen/flops"]
