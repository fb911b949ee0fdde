"""Features of torch that run a model's work in some unusual way. Each cost is worked out by hand."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from lightning.fabric.utilities.throughput import measure_flops
from torch import nn

from tests.flops.test_probes import WEIGHT, linears
from tests.helpers import Module, fit, padded
from tests.models import Tiny
from tests.versions import needs_compiled_flops

X = torch.ones(8, 16)
FORWARD, BACKWARD = 3 * 8 * WEIGHT, 5 * 8 * WEIGHT  # of three layers, the first of which passes no gradient on
STEPS = 20  # so that one is timed

AS_A_GRAPH = {
    "scripted": torch.jit.script,
    "traced": lambda net: torch.jit.trace(net, X),
    "fx": torch.fx.symbolic_trace,
    "exported": lambda net: torch.export.export(net, (X,)).module(),
}


def total(net, step):
    run = fit(Module(net, step), [X] * STEPS)
    assert run.warnings == []
    return run.summary.totals["flops"]


@pytest.mark.parametrize("kind", AS_A_GRAPH)
def test_a_model_that_has_become_a_graph(kind):
    assert total(AS_A_GRAPH[kind](linears(3)), lambda net, batch: net(batch).sum()) == STEPS * (FORWARD + BACKWARD)


@pytest.mark.parametrize("kind", ["scripted", "traced"])
def test_a_torchscript_teacher_that_starts_late_and_is_saved_meanwhile(kind):
    def step(net, batch):
        copy.deepcopy(net[1])
        torch.jit.save(net[1], io.BytesIO())
        if next(turns) >= 8:
            with torch.no_grad():
                net[1](batch)
        return net[0](batch).sum()

    torch.compiler.reset()  # which would keep probes off a module that has a `forward` of its own
    turns = iter(range(STEPS))
    net = nn.ModuleList([linears(3), AS_A_GRAPH[kind](linears(3))])
    assert total(net, step) == STEPS * (FORWARD + BACKWARD) + (STEPS - 8) * FORWARD


@needs_compiled_flops
def test_a_late_teacher_whose_forward_is_compiled():
    def step(net, batch):
        if next(turns) >= 8:
            with torch.no_grad():
                net[1](batch)
        return net[0](batch).sum()

    turns, net = iter(range(STEPS)), nn.ModuleList([linears(3), linears(3)])
    net[1].forward = torch.compile(net[1].forward, backend="eager")
    assert total(net, step) == STEPS * (FORWARD + BACKWARD) + (STEPS - 8) * FORWARD


def test_a_teacher_that_is_copied_from_the_model_in_the_middle_of_the_run():
    class Distilling(Module):
        def on_train_batch_start(self, batch, index):
            if index == 16:
                self.frozen_copy = copy.deepcopy(self.net).requires_grad_(False)

        def training_step(self, batch, index):
            return (self.net(batch) - (self.frozen_copy(batch) if index >= 16 else 0)).sum()

    run = fit(Distilling(linears(3)), [X] * 40)
    assert (run.summary.totals["flops"], run.warnings) == (40 * (FORWARD + BACKWARD) + 24 * FORWARD, [])


def test_a_scripted_language_model_is_counted_by_its_batch():
    run = fit(Module(torch.jit.script(Tiny()), lambda net, batch: net(batch["input_ids"]).sum()), [padded([8, 5])] * 5)
    assert (run.summary.totals["tokens"], run.warnings) == (5 * 13, [])


def test_a_step_that_measures_a_copy_on_the_meta_device():
    def step(net, batch):
        with torch.device("meta"):
            model, inputs = linears(3), torch.ones(8, 16)
            assert measure_flops(model, lambda: model(inputs), torch.sum) == FORWARD + BACKWARD
        return net(batch).sum()

    assert total(linears(3), step) == STEPS * (FORWARD + BACKWARD)


def test_the_matmuls_of_an_optimizer_that_steps_inside_backward_are_not_the_models():
    def project_and_step(weight):
        with torch.no_grad():
            weight -= 1e-6 * weight.grad @ weight.grad.T @ weight.grad
        weight.grad = None

    net = linears(3)
    for weight in net.parameters():
        weight.register_post_accumulate_grad_hook(project_and_step)
    assert total(net, lambda net, batch: net(batch).sum()) == STEPS * (FORWARD + BACKWARD)


def test_a_teacher_in_another_thread_is_left_out_with_one_message():
    def step(net, batch):
        return (net["student"](batch) - pool.submit(net["teacher"], batch).result()).sum()

    net = nn.ModuleDict({"student": linears(3), "teacher": linears(3).requires_grad_(False)})
    with ThreadPoolExecutor(1) as pool:
        run = fit(Module(net, step), [X] * STEPS)
    (message,) = run.warnings
    assert "only those of the training thread" in message
    assert run.summary.totals["flops"] == STEPS * (FORWARD + BACKWARD)


def test_a_teacher_that_aotinductor_compiled_is_hidden_work():
    from torch._inductor.package.package import AOTICompiledModel

    class Loader:
        """Stands in for the native library, which takes many seconds to build."""

        def get_call_spec(self):
            inputs = torch.utils._pytree.tree_structure(((X,), {}))
            return list(map(torch.utils._pytree.treespec_dumps, (inputs, torch.utils._pytree.tree_structure(X))))

        def boxed_run(self, inputs):
            return [X]

        run = boxed_run

    teacher = AOTICompiledModel(Loader())
    run = fit(Module(linears(3), lambda net, batch: (net(batch) - teacher(batch)).sum()), [X] * 5)
    (message,) = run.warnings
    assert "AOTInductor" in message and "formula" not in message
    assert run.summary.totals["flops"] is None
