import copy

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo import compiled_autograd
from torch._dynamo.utils import counters
from torch._inductor.output_code import CompiledFxGraph
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

from tests import models as M
from tests.flops.test_hidden_work import assert_absent, known, mystery
from tests.flops.test_models import Gan
from tests.flops.test_prices import PAIR, K, Q, mlp, needing_grad
from tests.helpers import Batches, Module, fit, flops_of, make_trainer, packed, padded, step_flops, tokens
from tests.models import causal_pairs, llama, llama_flops, lm_loss
from tests.versions import COMPILED_FLOPS, assert_only_compiled_flops_may_lack, needs_compiled_flops

X = torch.randn(4, 16, requires_grad=True)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()


@needs_compiled_flops
@pytest.mark.parametrize(
    "options",
    [
        {"backend": "eager"},
        {"backend": "aot_eager"},
        {"fullgraph": True},
        {"mode": "reduce-overhead"},
        {"mode": "max-autotune"},
        {"options": {"cpp_wrapper": True}},
    ],
    ids=str,
)
def test_every_mode(options):
    flops = flops_of(torch.compile(mlp(), **options), lambda net, _: net(X).sum(), tokens(1, 1))
    assert flops.model == flops.hardware == 12_288


@needs_compiled_flops
@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_checkpointing_inside_a_graph(backend):
    if backend == "eager" and torch.__version__ < "2.13":
        pytest.skip("this back end of older torch recomputes nothing")

    def block(net, x):
        q = net(x).view(1, 16, 2, 8).transpose(1, 2)
        return F.scaled_dot_product_attention(q, q, q, attn_mask=(Q >= K) & (Q - K < 4)).sin()

    step = torch.compile(lambda net, x: checkpoint(block, net, x, use_reentrant=False).sum(), backend=backend)
    flops = flops_of(mlp(), lambda net, _: step(net, needing_grad(16, 16)), tokens(1, 16))
    assert (flops.model, flops.hardware) == (4 * 12_288 + 11_136, (4 * 12_288 + 11_136) * 4 / 3)


@needs_compiled_flops
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_graph_inside_checkpointing(reentrant):
    def step(net, batch):
        return checkpoint(net, X, use_reentrant=reentrant).sum()

    flops = flops_of(torch.compile(mlp(), fullgraph=True), step, tokens(1, 1))
    assert (flops.model, flops.hardware) == (12_288, 16_384)


@needs_compiled_flops
def test_a_replayed_graph_whose_kernels_never_reach_the_dispatcher(monkeypatch):
    """As under CUDA graphs."""
    call = CompiledFxGraph.__call__

    def replay(graph, inputs):
        with torch._C._DisableTorchDispatch():
            return call(graph, inputs)

    monkeypatch.setattr(CompiledFxGraph, "__call__", replay)
    net = torch.compile(mlp(), fullgraph=True)
    net(X).sum().backward()
    assert flops_of(net, lambda net, _: net(X).sum(), tokens(1, 1)).model == 12_288


@needs_compiled_flops
def test_llama_with_dynamic_shapes():
    widths = [12, 20, 17, 9, 25, 14, 22, 11]
    net = torch.compile(llama(num_hidden_layers=1), dynamic=True)  # each layer takes half a minute to compile
    run = fit(Module(net, lm_loss), [padded([w, 5, 7]) for w in widths])
    expected = [llama_flops(3 * w, 3 * causal_pairs(w), layers=1) for w in widths]
    assert step_flops(run) == pytest.approx(expected, rel=M.ROTARY)


@needs_compiled_flops
def test_flex_attention_within_documents():
    compiled = torch.compile(flex_attention)

    def step(net, batch):
        document = (batch["position_ids"][0] == 0).cumsum(0)
        mask = create_block_mask(
            lambda b, h, q, k: (q >= k) & (document[q] == document[k]), None, None, 16, 16, device="cpu"
        )
        with torch.no_grad():
            compiled(*(torch.randn(1, 2, 16, 8) for _ in "qkv"), block_mask=mask)

    try:
        step(None, packed([16]))
    except Exception:
        pytest.skip("Inductor has no flex attention for this CPU")
    run = fit(Module(step=step), [packed(row) for row in ([4, 12], [4, 12], [8, 8], [16])])
    assert step_flops(run) == [pairs * PAIR / 3 for pairs in (88, 88, 72, 136)]


@needs_compiled_flops
def test_custom_operators_inside_a_graph():
    def using(op):
        return torch.compile(lambda net, _: op(net[0](X), net[1].weight).sum())

    assert flops_of(mlp(), using(known), tokens(1, 1)).model == 12_288
    assert_absent(mlp(), using(mystery), "tests::mystery")


@needs_compiled_flops
def test_two_matmuls_that_max_autotune_fuses():
    """The input of a gated MLP gets the sum of two products as its gradient."""
    step = torch.compile(lambda net, _: (net[0](X) * net[1](X)).sum(), mode="max-autotune")
    flops = flops_of(mlp(), step, tokens(1, 1))
    assert flops.model == flops.hardware == 12_288


@needs_compiled_flops
def test_an_unknown_operator_in_a_graph_must_be_seen_to_be_light():
    def using(name, result_shape):
        @torch.library.custom_op(f"tests::{name}", mutates_args=())
        def op(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
            return a.new_zeros(result_shape)

        op.register_fake(lambda a, b: a.new_zeros(result_shape))
        return torch.compile(lambda net, _: op(X.detach(), X.detach() * 2).sum() + net(X).sum())

    assert flops_of(mlp(), using("blend", (4, 16)), tokens(1, 1)).model == 12_288
    assert flops_of(mlp(), using("group_norm_statistics", (4,)), tokens(1, 1)).model == 12_288
    assert_absent(mlp(), using("summarise", (7, 3)), "tests::summarise")


def per_layer():
    net = llama()
    for layer in net.model.layers:
        layer.compile(backend="aot_eager")
    return Module(net, lm_loss)


@pytest.mark.parametrize(
    ("build", "prepare", "flops"),
    [
        (per_layer, lambda module: module, llama_flops(16, 2 * causal_pairs(8))),
        (lambda: Module(mlp(), lambda net, _: net(X).sum()), torch.compile, 12_288),
        (lambda: Gan(1), lambda module: torch.compile(module, backend="eager"), 9 * 2_048),
    ],
    ids=["per layer", "whole module", "manual optimisation"],
)
def test_the_same_graphs_are_compiled_as_without_the_callback(build, prepare, flops):
    original, batches, results = build(), [tokens(2, 8)] * 5, []
    for watched in (False, True):
        torch.compiler.reset()
        counters.clear()
        torch.manual_seed(0)
        module = build()
        module.load_state_dict(copy.deepcopy(original.state_dict()))
        if watched:
            run = fit(prepare(module), batches)
            assert step_flops(run) == pytest.approx([flops] * 5 if COMPILED_FLOPS else [], rel=M.ROTARY)
            assert_only_compiled_flops_may_lack(run.warnings)
        else:
            make_trainer().fit(prepare(module), Batches(batches))
        results.append((dict(counters["stats"]), module.state_dict()))
    assert results[0][0]["unique_graphs"] > 0
    torch.testing.assert_close(*results, rtol=0, atol=0)


@needs_compiled_flops
@pytest.mark.parametrize("step_is_compiled", [False, True])
def test_a_forward_that_is_compiled_in_place_stays_one_graph(step_is_compiled):
    def step(net, batch):
        return net(**{key: value[:, :6] for key, value in batch.items()}).loss

    net = llama()
    net.forward = torch.compile(net.forward, backend="eager")
    step = torch.compile(step, backend="eager", fullgraph=True) if step_is_compiled else step
    run = fit(Module(net, step), [padded([8, 5])] * 20)
    assert (counters["stats"]["unique_graphs"], run.warnings) == (1, [])
    assert run.summary.totals["tokens"] == 20 * (13 if step_is_compiled else 11)  # a compiled step is read by names


def test_compiled_autograd_trains_as_without_us_and_has_no_flops():
    class CompilesBackward(Module):
        def backward(self, loss):
            with compiled_autograd._enable(torch.compile(backend="eager")):
                loss.backward()

    plain = CompilesBackward(mlp(), lambda net, _: net(X).sum())
    watched = copy.deepcopy(plain)
    make_trainer().fit(plain, Batches([tokens(2, 8)] * 12))
    run = fit(watched, [tokens(2, 8)] * 12)
    torch.testing.assert_close(watched.state_dict(), plain.state_dict(), rtol=0, atol=0)
    (message,) = run.warnings
    assert "FLOPs and MFU are absent" in message and "compiled autograd" in message
    assert (run.summary.totals["samples"], run.summary.totals["flops"]) == (24, None)


def test_a_step_that_compiles_is_left_out(time):
    def backend(graph, inputs):
        time.spend(60)
        return graph

    compiled = torch.compile(lambda x: x + 1, backend=backend, dynamic=False)

    def step(net, batch):
        compiled(batch)
        time.spend(1)

    run = fit(Module(step=step), [torch.zeros(4, 2)] * 4 + [torch.zeros(4, 3)] * 3, flops=lambda batch: 1)
    assert run.log["throughput/samples_per_sec"] == [4] * 4
