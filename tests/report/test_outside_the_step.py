"""Hooks, loggers, loaders, the optimizer, recompilation and slowdowns, planted on a fake clock."""

from dataclasses import replace

import lightning.pytorch as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_throughput.engine.monitor import Monitor
from tests.helpers import Batches, Module, Rows, fit
from tests.simulated import causes

approx = pytest.approx
BATCH = torch.zeros(2, 1)


def one_second(time, cls=Module, **options):
    return cls(step=lambda net, batch: time.spend(1), **options)


def run(module, batches=None, trainer=None, **options):
    """With `flops=` no step is observed, so all but two are measured."""
    return fit(module, [BATCH] * 22 if batches is None else batches, trainer, flops=lambda batch: 5e8, **options)


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_before_optimizer_step", "on_train_batch_end"])
@pytest.mark.parametrize("profiler", [None, "simple"])
def test_a_callback_is_named_with_its_hook(time, hook, profiler):
    slow = type("Plots", (L.Callback,), {hook: lambda *_: time.spend(3)})()
    summary = run(one_second(time), trainer={"profiler": profiler}, others=[slow]).summary
    (finding,) = summary.findings
    assert (finding.cause, finding.gain) == ("hook", approx(3)) and f"Plots.{hook}" in finding.evidence
    assert summary.parts["other"] == approx({f"Plots.{hook}": 60 / 88}) and f"Plots.{hook}" in str(summary)


def test_an_epoch_end_hook_counts_after_the_last_step_too(time):
    module = one_second(time)
    module.on_train_epoch_end = lambda: time.spend(20)
    (finding,) = run(module).summary.findings
    assert (finding.cause, finding.gain) == ("hook", approx(1)) and "Module.on_train_epoch_end" in finding.evidence


def test_a_logger(time):
    class Remote(Rows):
        def save(self):
            time.spend(2)

    (finding,) = run(one_second(time), trainer={"logger": Remote()}).summary.findings
    assert finding.cause == "logger" and "Remote" in finding.evidence and "log_every_n_steps" in finding.change


def test_the_progress_bar(time):
    class Bar(TQDMProgressBar):
        def get_metrics(self, *args):
            time.spend(1)
            return {}

    (finding,) = run(one_second(time), trainer={"enable_progress_bar": True}, others=[Bar()]).summary.findings
    assert "Bar.on_train_batch_end" in finding.evidence and "refresh_rate" in finding.change


def test_many_small_hooks_are_one_finding(time):
    hooks = [type(f"Small{i}", (L.Callback,), {"on_train_batch_end": lambda *_: time.spend(0.1)})() for i in range(5)]
    (finding,) = run(one_second(time), others=hooks).summary.findings
    assert finding.gain == approx(0.5) and "and 4 more" in finding.evidence


def test_a_transfer_hook_is_not_blamed_on_the_loader(time):
    class Augmenting(Module):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            time.spend(2)
            return batch

    summary = run(one_second(time, Augmenting)).summary
    (finding,) = summary.findings
    assert (finding.cause, finding.gain) == ("hook", approx(2)) and "num_workers" not in finding.change
    assert summary.parts["data_wait"] == approx({"Augmenting.on_after_batch_transfer": 40 / 66})


class Stream(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return (self.make() for _ in range(22))


def test_advice_on_workers_fits_the_loader(time):
    class Agent(Module):
        def roll_out(self):
            return time.spend(2) or BATCH

    agent = one_second(time, Agent)
    (finding,) = run(agent, DataLoader(Stream(agent.roll_out), None)).summary.findings
    assert finding.cause == "data_wait" and "rollouts" in finding.change and "num_workers" not in finding.change
    (finding,) = run(one_second(time), DataLoader(Stream(lambda: time.spend(2) or BATCH), None)).summary.findings
    assert "num_workers from 0" in finding.change


def test_workers_that_start_again_in_each_epoch(time):
    class Starting(DataLoader):
        def __iter__(self):
            time.spend(10)
            return iter([BATCH] * 5)

    loader = Starting([BATCH] * 5, None, num_workers=1)
    (finding,) = run(one_second(time), loader, {"max_epochs": 5}).summary.findings
    assert (finding.cause, finding.gain) == ("data_wait", approx(40 / 23))
    assert "first batch of each epoch took 10 s" in finding.evidence and "persistent_workers" in finding.change


def test_a_loader_that_is_built_again_for_each_epoch(time):
    class Rebuilding(Module):
        def train_dataloader(self):
            time.spend(10)
            return DataLoader([BATCH] * 5, None)

    options = {"max_epochs": 5, "reload_dataloaders_every_n_epochs": 1}
    (finding,) = fit(one_second(time, Rebuilding), None, options).summary.findings
    assert "first batch" in finding.evidence and "reload_dataloaders_every_n_epochs" in finding.change


@pytest.mark.parametrize(("fused", "has_table"), [(False, False), (True, False), (False, True)])
def test_advice_on_the_optimizer_fits_it(time, fused, has_table):
    def optimizer(module):
        adam = torch.optim.AdamW(module.parameters(), fused=fused)
        adam.register_step_post_hook(lambda *_: time.spend(0.75))
        return adam

    net = nn.Embedding(100, 8) if has_table else nn.Linear(8, 8)
    (finding,) = run(one_second(time, net=net, optimizer=optimizer)).summary.findings
    assert (finding.cause, finding.gain) == ("optimizer", approx(0.75)) and "batch size" in finding.change
    assert ("fused=True" in finding.change, "sparse=True" in finding.change) == (not fused, has_table)


def test_one_save_at_the_end_is_no_finding(time):
    module = one_second(time)
    module.on_save_checkpoint = lambda checkpoint: time.spend(100)
    assert run(module, trainer={"enable_checkpointing": True}, others=[ModelCheckpoint()]).summary.findings == []


@pytest.mark.parametrize(("shapes", "expected"), [(7, ["compile"]), (3, [])])
def test_recompilation(time, shapes, expected):
    def slow_compiler(graph, inputs):
        time.spend(10)
        return graph

    torch.compiler.reset()
    double = torch.compile(lambda x: x * 2, dynamic=False, backend=slow_compiler)
    module = Module(step=lambda net, batch: time.spend(1) or double(batch).sum())
    summary = run(module, [torch.zeros(2 + step % shapes, 1) for step in range(22)]).summary
    assert causes(summary) == expected
    assert summary.breakdown["compile"] == approx(11 * (shapes - 2) / (22 + 10 * shapes))
    for finding in summary.findings:
        assert finding.gain == approx(50 / 20) and "actual 8" in finding.evidence and "dynamic=True" in finding.change


def slowing(time, where):
    """From step 42 on, a step of 1 s takes 5 s more."""

    def lose_time(*_):
        time.spend(5 * (module.global_step >= 42))

    module = Module(step=lambda net, batch: time.spend(1) or (lose_time() if where == "forward" else None))
    if where == "Module.on_train_batch_start":
        module.on_train_batch_start = lose_time
    return module, Batches([BATCH] * 82, on_fetch=lose_time if where == "the wait for data" else None)


@pytest.mark.parametrize("where", ["forward", "the wait for data", "Module.on_train_batch_start"])
def test_a_slowdown_is_one_finding_and_one_warning_on_the_way(time, where):
    result = run(*slowing(time, where))
    (finding,) = result.summary.findings
    assert (finding.cause, finding.gain) == ("slowdown", approx(200 / 80))
    assert f"step 42, a step has gone from 1 s to 6 s, and what grew most is {where}" in finding.evidence
    (warning,) = result.warnings
    assert "step 42" in warning and sum(result.summary.account.values()) == approx(1)


def test_longer_steps_with_more_work_or_a_passing_dip_are_no_slowdown(time):
    module = Module(step=lambda net, batch: time.spend(len(batch)))
    growing = fit(module, [torch.zeros(1 + step // 10, 1) for step in range(80)], flops=lambda batch: len(batch) * 5e8)
    dip = run(module, [torch.zeros(6 if 60 <= step < 68 else 1, 1) for step in range(82)])
    assert growing.summary.findings == growing.warnings == dip.summary.findings == dip.warnings == []


def test_a_slowdown_late_in_a_long_run(time):
    module = Module(step=lambda net, batch: time.spend(1 if module.global_step < 602 else 2))
    (finding,) = run(module, [BATCH] * 802, {"log_every_n_steps": 50}).summary.findings
    assert "step 602" in finding.evidence and finding.gain == approx(200 / 800)


@pytest.mark.parametrize(
    ("framework", "advice"),
    [("lightning", "val_check_interval"), ("transformers", "eval_steps"), ("fabric", "Validate less")],
)
def test_advice_is_in_the_frameworks_terms(time, monkeypatch, framework, advice):
    init = Monitor.__init__
    monkeypatch.setattr(
        Monitor, "__init__", lambda self, job, *rest: init(self, replace(job, framework=framework), *rest)
    )
    module = one_second(time)
    module.validation_step = lambda batch: time.spend(20)
    (finding,) = run(module, val=Batches([0])).summary.findings
    assert advice in finding.change


def test_a_summary_can_be_built_during_the_run_without_changing_it(time):
    def summaries(trainer, *_):
        monitor = trainer.callbacks[-1]._run.monitor
        assert monitor.summary() == monitor.summary()

    watcher = type("Watcher", (L.Callback,), {"on_train_batch_end": staticmethod(summaries)})()
    assert run(*slowing(time, "forward"), others=[watcher]).summary == run(*slowing(time, "forward")).summary
