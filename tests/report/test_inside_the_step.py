"""Forward and backward by kind of operator and by layer, on simulated machines."""

import copy
import gc
import inspect
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_throughput import RunSummary
from lightning_throughput.profiling import clocks
from lightning_throughput.report.compare import compare
from tests.helpers import Batches, Module, fit, make_trainer, padded
from tests.models import llama, lm_loss
from tests.simulated import MATMUL_FLOPS, SIDE, TENSOR_BYTES, Call, causes, forward, linear, sandwich, train
from tests.versions import COMPILED_FLOPS

approx = pytest.approx


def sines(x):
    for _ in range(5):
        x = x.sin()
    return x


def by_name(summary):
    return {layer.name: layer for layer in summary.modules}


def line_after_this():
    return f"test_inside_the_step.py:{inspect.currentframe().f_back.f_lineno + 1}"


@pytest.mark.parametrize("machine", ["cpu", "gpu"], ids=["host", "queue"])
def test_a_slow_layer_is_charged_with_its_forward_and_backward(machine, request):
    # Five sines of 1 s, and for their backward five cosines of 2 s, beside five matmuls of 1 s.
    run = train(request.getfixturevalue(machine), sandwich(Call(sines)), {"sin": 1, "cos": 2})
    summary, layers = run.summary, by_name(run.summary)
    assert summary.compute == approx(
        {"matmul": 0.25, "attention": 0, "convolution": 0, "memory_bound": 0.75, "host": 0}
    )
    assert [(layer.name, layer.share) for layer in summary.modules[:3]] == [
        ("net.1", approx(15 / 20)),
        ("net.2", approx(3 / 20)),
        ("net.0", approx(2 / 20)),
    ]
    assert [layers[name].flops for name in ("net.0", "net.1", "net.2")] == [2 * MATMUL_FLOPS, 0, 3 * MATMUL_FLOPS]
    # A sine and a cosine each read one tensor and write one, and the product reads two.
    assert layers["net.1"].bytes == 5 * (2 + 2 + 3) * TENSOR_BYTES
    assert layers["net.0"].mfu == approx(1)
    (finding,) = summary.findings
    assert (finding.cause, finding.gain) == ("memory_bound", approx(3))
    assert "net.1" in finding.evidence and "torch.compile" in finding.change
    assert (summary.observed_steps, summary.measured_steps, run.warnings) == (3, 17, [])


def test_the_account_goes_from_the_peak_to_useful_work(cpu):
    # A step is 2 s for data, five matmuls of 2 s, 2 s of sine and cosine, 3 s of Python and 1 s of optimizer.
    def step(net, batch):
        cpu.spend(3)
        return forward(net, batch)

    def optimizer(module):
        sgd = torch.optim.SGD(module.parameters(), lr=1e-3)
        sgd.register_step_post_hook(lambda *_: cpu.spend(1))
        return sgd

    loader = Batches([torch.ones(SIDE, SIDE)] * 20, on_fetch=lambda: cpu.spend(2))
    module = Module(sandwich(Call(torch.sin)), step, optimizer)
    summary = train(cpu, module, {"mm": 2, "sin": 1, "cos": 1}, loader=loader).summary
    measured = {"data_wait": 2, "optimizer": 1, "host": 3, "memory_bound": 2, "slow_matmuls": 5, "useful": 5}
    seconds = {"warmup": 2 * 18, "observation": 18, **{key: 17 * spent for key, spent in measured.items()}}
    assert {key: share for key, share in summary.account.items() if share} == approx(
        {key: spent / 360 for key, spent in seconds.items()}
    )
    assert summary.rates["throughput/device/useful_mfu"] == approx(5 / 18)
    text = str(summary)
    assert text.isascii() and max(map(len, text.splitlines())) <= 80 and len(text.splitlines()) <= 40
    assert RunSummary.from_dict(summary.to_dict()) == summary


def test_kinds_repeats_the_loss_and_the_steps_own_code(cpu):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(nn.Sequential(linear(), nn.Tanh()) for _ in range(3))
            self.conv = nn.Conv1d(SIDE, SIDE, 1)

        def forward(self, x):
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=False)
            x = self.conv(x[None])[None]
            return F.scaled_dot_product_attention(x, x, x)[0, 0]

    def step(net, batch):
        return F.cross_entropy(net(batch).exp(), torch.zeros(SIDE, dtype=torch.long))

    prices = {"convolution": 4, "_scaled_dot_product_flash_attention_for_cpu": 3, "exp": 2, "_log_softmax": 1}
    summary = train(cpu, Module(Net(), step), {**prices, "_log_softmax_backward_data": 4}).summary
    # Three matmuls forward, three again for the checkpoints and five for gradients.
    shares = {"net.blocks.*.0": 11, "(loss)": 5, "net.conv": 4, "net": 3, "(step)": 2}
    assert {layer.name: 25 * layer.share for layer in summary.modules if layer.share} == approx(shares)
    kinds = {"matmul": 11, "attention": 3, "convolution": 4, "memory_bound": 7, "host": 0}
    assert {kind: 25 * share for kind, share in summary.compute.items()} == approx(kinds)
    assert sum(kind.flops for kind in summary.kinds) == summary.totals["flops"] / 20


def test_code_outside_any_layer_is_called_so(cpu):
    def summary(seconds):
        return train(cpu, Module(sandwich(), lambda net, batch: net(batch).exp().sum()), {"exp": seconds}).summary

    slow, fast = summary(15), summary(5)
    assert "code outside any layer 75.0%" in " ".join(str(slow).split())
    assert "code outside any layer 15 s 5 s" in " ".join(compare({"slow": slow, "fast": fast}).split())
    assert slow.modules[0].name == "(step)"  # as stored files have it


def test_python_in_a_layer_that_has_no_operator(cpu):
    torch.compiler.reset()  # once anything is compiled, the edges of layers are not followed
    summary = train(cpu, sandwich(Call(lambda x: cpu.spend(15) or x))).summary
    assert (summary.modules[0].name, summary.modules[0].share) == ("net.1", approx(0.75))
    assert causes(summary) == ["host"] and "in net.1" in summary.findings[0].evidence


@pytest.mark.parametrize("machine", ["cpu", "gpu"], ids=["host", "queue"])
def test_python_in_the_step_is_named_by_its_lines(machine, request):
    machine, lines = request.getfixturevalue(machine), []

    def step(net, batch):
        lines.append(line_after_this())
        hidden = net(batch).clone()
        machine.now = max(machine.now, getattr(machine, "busy_until", 0)) + 5
        lines.append(line_after_this())
        return hidden.sum()

    (finding,) = train(machine, Module(sandwich(), step)).summary.findings
    assert (finding.cause, finding.gain) == ("host", approx(1))
    assert f"between report/{lines[0]} and report/{lines[1]}" in finding.evidence


def test_only_the_last_micro_batch_of_a_step_is_timed(cpu):
    run = train(cpu, sandwich(Call(sines)), {"sin": 3}, steps=60, trainer={"accumulate_grad_batches": 4})
    assert run.summary.compute["memory_bound"] == approx(0.75)
    assert by_name(run.summary)["net.2"].flops == 3 * MATMUL_FLOPS


def test_times_are_absent_if_the_timed_step_is_unlike_the_others(cpu):
    def step(net, batch):
        return forward(net, batch.sin() if module.global_step == 13 else batch)

    module = Module(sandwich(), step)
    summary = train(cpu, module, {"mm": 10, "sin": 500}).summary
    assert summary.compute == {} and [layer.share for layer in summary.modules[:2]] == [None, None]
    assert (summary.modules[0].name, summary.modules[0].flops) == ("net.2", 3 * MATMUL_FLOPS)
    assert summary.findings == [] and "we cannot say why" in summary.verdict


def test_with_given_flops_no_step_is_timed(cpu):
    summary = train(cpu, sandwich(), {"mm": 10}, flops=lambda batch: 5 * MATMUL_FLOPS).summary
    assert (summary.measured_steps, summary.modules) == (18, [])
    assert "cannot say why: with flops=" in summary.verdict


def test_a_healthy_run_and_one_that_is_too_short(cpu):
    summary = train(cpu, sandwich(Call(torch.sin)), {"sin": 1}).summary
    assert (summary.findings, summary.verdict) == ([], "Nothing stands out.")
    summary = train(cpu, sandwich(Call(lambda x: cpu.spend(50) or x)), steps=10).summary
    assert summary.findings == [] and "Too short" in summary.verdict


def test_generation(cpu):
    @torch.no_grad()
    def generate(net, x):
        for _ in range(10):
            x = net(x)

    (finding,) = train(cpu, Module(sandwich(), lambda net, x: generate(net, x) or forward(net, x))).summary.findings
    assert (finding.cause, finding.gain) == ("generation", approx(20 / 5))


def test_thin_matmuls(cpu):
    # Four rows are 1/64 of the FLOPs, and here take as long as all 256 do.
    (finding,) = train(cpu, sandwich(), loader=Batches([torch.ones(4, SIDE)] * 20)).summary.findings
    assert (finding.cause, 1 + finding.gain) == ("small_matmuls", approx(64))
    assert "4 x 256 by 256 x 256" in finding.evidence


def test_anomaly_detection(cpu):
    summary = train(cpu, sandwich(), {"isnan": 1}, trainer={"detect_anomaly": True}).summary
    assert causes(summary) == ["host"] and "detect_anomaly=True" in summary.findings[0].change


# A device with a launch queue


def with_padding(net, batch):
    return net(batch["input_ids"]).sum()


def padded_run(gpu):
    """Half of each batch is padding."""
    net = nn.Sequential(nn.Embedding(100, SIDE), sandwich())
    return train(gpu, Module(net, with_padding), loader=Batches([padded([96, 32], 128)] * 20)).summary


def test_a_device_bound_step_gains_from_less_padding(gpu):
    gpu.launch = 0.25
    summary = padded_run(gpu)
    assert summary.compute["host"] == approx(0, abs=0.01)
    assert [(finding.cause, finding.gain) for finding in summary.findings] == [("padding", approx(1, abs=0.02))]


def test_a_host_bound_step_does_not(gpu):
    gpu.launch = 30
    (finding,) = padded_run(gpu).findings
    assert finding.cause == "host" and "reduce-overhead" in finding.change


def test_a_host_bound_step_is_told_without_a_timed_one(gpu):
    gpu.launch = 30
    (finding,) = train(gpu, sandwich(), flops=lambda batch: 5 * MATMUL_FLOPS).summary.findings
    assert (finding.cause, 1 + finding.gain) == ("host", approx(30, rel=0.02))


def test_the_host_waits_for_the_device_once_for_the_timed_step(gpu):
    train(gpu, sandwich(), steps=40)
    assert gpu.waits == [13 * 5, 39 * 5, 40 * 5]  # the last two are the log step's


@pytest.mark.parametrize(
    ("name", "sync"), [(".item()", lambda x: x[0, 0].item()), ("boolean indexing", lambda x: x[x > 0])]
)
def test_syncs_are_named_by_file_and_line(gpu, name, sync):
    gpu.launch = 0.9

    def step(net, batch):
        for _ in range(20):
            sync(torch.mm(batch, batch)[:1, :1])
        return forward(net, batch)

    def without_syncs(net, batch):
        for _ in range(20):
            torch.mm(batch, batch)
        return forward(net, batch)

    slow, fast = (train(gpu, Module(sandwich(), step)).summary for step in (step, without_syncs))
    (finding,) = slow.findings
    assert finding.cause == "sync"
    assert f"{name} at report/test_inside_the_step.py:{sync.__code__.co_firstlineno} (20 times)" in finding.evidence
    assert fast.findings == []
    assert slow.rates["time/step_sec"] / fast.rates["time/step_sec"] == approx(1 + finding.gain, rel=0.05)


def test_a_sync_that_costs_nothing_is_no_finding(gpu):
    gpu.launch = 0.01
    module = Module(sandwich(), lambda net, batch: forward(net, batch * batch[0, 0].item()))
    assert train(gpu, module).summary.findings == []


def test_a_hook_that_the_queue_hides_is_no_finding(gpu):
    hook = LambdaCallback(on_train_batch_end=lambda *_: gpu.spend(4))
    assert train(gpu, sandwich(), others=[hook]).summary.findings == []


# Training is untouched


def global_hooks():
    kinds = ("forward_pre", "forward", "backward_pre", "backward")
    return [hook for kind in kinds for hook in getattr(nn.modules.module, f"_global_{kind}_hooks")]


def test_the_timed_step_changes_no_weight_and_leaves_nothing_behind():
    batches = [padded([8, 5])] * 16
    plain = Module(llama(), lm_loss)
    watched, callbacks = copy.deepcopy(plain), list(gc.callbacks)
    make_trainer().fit(plain, Batches(batches))
    summary = fit(watched, batches).summary
    assert "net.model.layers.*.mlp.up_proj" in by_name(summary)
    assert all(map(torch.equal, plain.parameters(), watched.parameters()))
    assert not global_hooks() and gc.callbacks == callbacks
    assert not torch.utils._python_dispatch._get_current_dispatch_mode_stack()


def test_an_exception_in_the_timed_step_leaves_nothing_behind():
    module = Module(sandwich(), lambda net, batch: forward(net, batch) * (1 / (13 - module.global_step)))
    with pytest.raises(ZeroDivisionError):
        fit(module, [torch.ones(2, SIDE)] * 16)
    assert not global_hooks()
    assert not torch.utils._python_dispatch._get_current_dispatch_mode_stack()


@pytest.mark.parametrize(
    "target",
    [
        "profiling.origins.layer_names",
        "profiling.origins.Origins.here",
        "profiling.operators.bytes_touched",
        "profiling.timer.add_timings",
        "engine.loaders.describe",
        "integrations.lightning.actions._section_for",
        "report.findings.small_batch._loop_seconds",
    ],
)
def test_a_fault_costs_one_message(target):
    with mock.patch(f"lightning_throughput.{target}", side_effect=ZeroDivisionError):
        run = fit(Module(sandwich(), forward), [torch.ones(2, SIDE)] * 16)
    (message,) = run.warnings
    assert "ZeroDivisionError" in message and run.log["seen/samples"][-1] == 32


def test_a_compiled_graph_is_one_record_and_is_not_compiled_again():
    torch.compiler.reset()
    module = Module(torch.compile(nn.Sequential(linear(), linear())), forward)
    graphs = []
    counter = LambdaCallback(
        on_train_batch_end=lambda *_: graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    )
    summary = fit(module, [torch.ones(SIDE, SIDE)] * 16, others=[counter]).summary
    assert len(set(graphs)) == 1 and summary.breakdown["compile"] == 0
    expected = {"net": 5 * MATMUL_FLOPS} if COMPILED_FLOPS else {}
    assert {layer.name: layer.flops for layer in summary.modules if layer.flops} == expected


@pytest.mark.skipif(not hasattr(clocks, "resource"), reason="needs Linux")
def test_time_lost_to_other_processes_is_spread_evenly():
    # Two operators of 1 s, of which the first loses its core for 2 s, and then a sleep of 5 s.
    readings = [(0, 0, 0), (0, 0, 0), (3, 1, 0), (4, 2, 0), (9, 2, 1)]
    with mock.patch.object(clocks.SharedCpuClock, "_now", side_effect=map(clocks._Mark._make, readings)):
        clock = clocks.SharedCpuClock()
        assert list(clock.spans([clock.mark() for _ in range(4)])) == [2, 2, 5]
