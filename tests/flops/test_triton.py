"""Triton kernels and the remedy that we print for them, with a stand-in for Triton's launcher."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch.utils import flop_counter
from torch.utils.flop_counter import register_flop_formula

from lightning_throughput.flops.trace.observer import Observer
from tests.flops.observing import observe, priced, trained, weight

PRODUCT = 2 * 6 * 8 * 8

needs_formulas_on_kernels = pytest.mark.skipif(
    not hasattr(flop_counter, "_JITFunction"), reason="this torch's register_flop_formula takes no Triton kernel"
)


class JITFunction:
    def __init__(self, name, src):
        self.__name__, self.src, self.arg_names = name, src, ["a", "b", "out", "BLOCK"]
        self.fn = lambda: None

    def run(self, *args, grid=None, warmup=False, **constants):
        pass


@pytest.fixture(autouse=True)
def triton(monkeypatch):
    priced(lambda: torch.ones(2, 2) @ torch.ones(2, 2))  # so that all of torch has been imported
    monkeypatch.setitem(sys.modules, "triton.runtime.jit", SimpleNamespace(JITFunction=JITFunction))
    monkeypatch.setattr(flop_counter, "_JITFunction", JITFunction, raising=False)


def matmul_kernel():
    return JITFunction("tiled", "total += tl.dot(x, y)")


def launch(kernel, a, b):
    out = torch.empty(len(a), b.shape[1])
    kernel.run(a, b, out, BLOCK=16, grid=(1,))
    return out


def test_a_dot_in_a_kernel_that_it_calls(monkeypatch):
    monkeypatch.setitem(globals(), "helpers", SimpleNamespace(inner=matmul_kernel()))
    kernel = JITFunction("outer", "helpers.inner(x, y)")
    assert observe(lambda: launch(kernel, torch.ones(6, 8), torch.ones(8, 8))).hidden == ["the Triton kernel outer"]


def test_a_formula_on_the_operator_around_it():
    @torch.library.custom_op("tests::tiled", mutates_args=())
    def op(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return launch(matmul_kernel(), a, b)

    assert observe(lambda: op(torch.ones(6, 8), weight(8, 8, frozen=True))).hidden
    register_flop_formula(torch.ops.tests.tiled)(lambda a, b, **_: 2 * a[0] * a[1] * b[1])
    assert priced(lambda: op(torch.ones(6, 8), weight(8, 8, frozen=True))).model == PRODUCT


@needs_formulas_on_kernels
@pytest.mark.parametrize(
    "formula",
    [
        lambda a, b, **_: 2 * a[0] * a[1] * b[1],
        lambda left, right, *_, **__: 2 * left[0] * left[1] * right[1],
        lambda *_, kwargs, **__: 2 * kwargs["a"][0] * kwargs["a"][1] * kwargs["b"][1],
    ],
    ids=["by name", "in order", "as torch passes them"],
)
def test_a_formula_on_the_kernel(formula):
    kernel = matmul_kernel()
    register_flop_formula(kernel)(formula)

    def work():
        kernel.run(torch.ones(6, 8), torch.ones(8, 8), None, warmup=True)  # which only compiles
        launch(kernel, torch.ones(6, 8), weight(8, 8))

    assert priced(work).model == PRODUCT


@needs_formulas_on_kernels
def test_the_trials_of_the_autotuner_do_not_count():
    kernel = matmul_kernel()
    register_flop_formula(kernel)(lambda **_: PRODUCT)
    autotuner = {"__name__": "triton.runtime.autotuner"}
    exec("def _bench(call): call()", autotuner)

    def work():
        autotuner["_bench"](lambda: launch(kernel, torch.ones(6, 8), torch.ones(8, 8)))
        launch(kernel, torch.ones(6, 8), torch.ones(8, 8))

    assert priced(work).model == PRODUCT


def test_a_layer_around_a_kernel_with_a_dot_is_priced_from_its_weight():
    layer = torch.nn.Linear(8, 8)
    layer.forward = lambda x: launch(matmul_kernel(), x, layer.weight.T)
    with torch.no_grad():
        seen = priced(lambda: layer(torch.ones(6, 8)))
    assert seen.model == PRODUCT and "tiled" in str(seen.remarks)


def test_a_gradient_written_into_a_saved_tensor_is_no_recomputation():
    gate = JITFunction("gate", "tl.store(out, x * y)")

    class Gated(torch.autograd.Function):
        @staticmethod
        def forward(context, x, w):
            context.save_for_backward(hidden := x @ w, w)
            return launch(gate, hidden, hidden)

        @staticmethod
        def backward(context, gradient):
            hidden, w = context.saved_tensors
            gate.run(gradient, hidden, hidden)
            return hidden @ w.T, None

    seen = priced(lambda: Gated.apply(trained(6, 8), weight(8, 8, frozen=True)).sum().backward())
    assert (seen.model, seen.recomputed) == (2 * PRODUCT, 0)


# As Inductor prints a graph, whose only kernel here writes into a view.
GRAPH = """
class GraphModule(torch.nn.Module):
    def forward(self, w: "f32[8, 8][8, 1]cpu", saved: "f32[48][1]cpu", tangents_1: "f32[6, 8][8, 1]cpu"):
        view: "f32[6, 8][8, 1]cpu" = torch.ops.aten.reshape.default(saved, [6, 8])
        launch = {call}(kernel_idx = 0, constant_args_idx = 0, grid = [(6, 1, 1)], tma_descriptor_metadata = {{}},
            kwargs = {{'a': tangents_1, 'b': w, 'out': view}})
        again: "f32[6, 8][8, 1]cpu" = torch.ops.aten.reshape.default(saved, [6, 8])
        mm: "f32[6, 8][8, 1]cpu" = torch.ops.aten.mm.default(again, w)
        return (mm,)
"""


def in_a_graph(monkeypatch, kernel, call="torch.ops.higher_order.triton_kernel_wrapper_mutation"):
    monkeypatch.setattr(kernel_side_table, "id_to_kernel", {5: kernel})  # numbered anew, as after a hit in the cache
    observer = Observer()
    observer.compiled_graph(GRAPH.format(call=call), [weight(8, 8), torch.ones(48), torch.ones(6, 8)])
    return observer.hidden(), sum(work.flops for work in observer.works)


def test_kernels_in_a_compiled_graph(monkeypatch):
    assert in_a_graph(monkeypatch, JITFunction("gate", "tl.store(out, x * y)")) == ([], PRODUCT)
    assert in_a_graph(monkeypatch, matmul_kernel())[0] == ["the Triton kernel tiled"]


@needs_formulas_on_kernels
def test_a_formula_on_a_kernel_in_a_compiled_graph(monkeypatch):
    kernel = matmul_kernel()
    assert in_a_graph(monkeypatch, kernel)[0] == ["the Triton kernel tiled"]
    register_flop_formula(kernel)(lambda a, b, **_: 2 * a[0] * a[1] * b[1])
    assert in_a_graph(monkeypatch, kernel) == ([], 2 * PRODUCT)


def test_a_call_in_a_graph_that_is_no_operator(monkeypatch):
    assert in_a_graph(monkeypatch, None, call="torch__inductor_new_fusion")[0] == [
        "torch__inductor_new_fusion in a compiled graph"
    ]
