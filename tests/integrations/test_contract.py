"""What holds in every loop."""

import copy
import io
import pickle
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.data import DataLoader

from lightning_throughput.engine.ranks import Ranks
from tests.faults import STAGES, broken
from tests.helpers import PEAK, ROOT
from tests.integrations.loops import BATCH_SIZE, LENGTHS, LOOPS, hand_count, rows, train
from tests.models import checkpointed, llama

every_loop = pytest.mark.parametrize("loop", LOOPS)


def torch_as_it_is():
    return torch.autograd._engine_run_backward, torch.amp.GradScaler.step, list(_get_current_dispatch_mode_stack())


def attached_to(net):
    return [(name, key) for name, module in net.named_modules() for key in vars(module) if key in ("train", SLOT)]


SLOT = "_compiled_call_impl"


@every_loop
@pytest.mark.parametrize("accumulate", [1, 3])
def test_totals_match_a_hand_count(loop, accumulate):
    run = train(loop, epochs=2, accumulate=accumulate, validates=True)
    assert run.summary.totals == {"batches": 24 // accumulate, **hand_count(LENGTHS * 2)}
    assert run.log["seen/samples"][:4] == [4 * accumulate * row for row in (1, 2, 3, 4)]
    assert not run.warnings


@every_loop
def test_recomputation_is_not_model_work(loop):
    run = train(loop, net=checkpointed(reentrant=True))
    assert run.summary.totals == {"batches": 12, **hand_count()}
    assert run.summary.rates["throughput/device/hfu"] > 1.2 * run.summary.rates["throughput/device/mfu"]


@every_loop
def test_time_goes_to_the_right_phase(loop, time):
    """A step of two batches takes 2 x (1 + 3) + 2 seconds, and each of the two validations 2 x 50."""
    net = llama()
    net.lm_head.weight.register_hook(lambda _: time.spend(2))
    run = train(
        loop,
        net=net,
        rows=rows([6] * 24),
        epochs=2,
        accumulate=2,
        validates=True,
        on_fetch=partial(time.spend, 1),
        on_forward=lambda _: time.spend(1),
        on_optimizer=partial(time.spend, 2),
        on_validation_batch=partial(time.spend, 50),
    )
    # The second row is from the middle of an epoch. The Trainer's loader fetches one batch ahead at an epoch's start.
    second = next(row for row in run.log.rows if row.get("seen/batches") == 4)
    assert second["time/step_sec"] == 10
    assert second["time/data_wait_fraction"] == pytest.approx(0.2)
    assert second["throughput/tokens_per_sec"] == pytest.approx(24 / 10)
    assert second["throughput/device/mfu"] * 10 * PEAK == hand_count([6] * 4)["flops"]
    seconds = {cause: share * run.summary.wall_seconds for cause, share in run.summary.breakdown.items()}
    assert seconds["validation"] == pytest.approx(204 if loop == "transformers" else 200)  # it collates those too
    assert seconds["optimizer"] == pytest.approx(2 * run.summary.measured_steps)
    assert seconds["other"] == 0


@every_loop
def test_workers_that_start_again_in_each_epoch(loop, time, monkeypatch):
    """Of five epochs of five steps, the last four start outside warm-up. 22 steps are measured, and take 1 s each."""

    def start_workers(loader):
        time.spend(10)
        return map(loader.collate_fn, [loader.dataset[:BATCH_SIZE]] * 5)

    monkeypatch.setattr(DataLoader, "_get_iterator", start_workers)
    run = train(loop, rows=rows([8] * 10), epochs=5, workers=1, on_forward=lambda _: time.spend(1))
    finding = run.summary.findings[0]
    assert (finding.cause, finding.gain) == ("data_wait", pytest.approx(40 / 22))
    assert "first batch of each epoch took 10 s" in finding.evidence and "persistent_workers" in finding.change


@every_loop
def test_a_slow_loader_without_workers_is_no_slow_start(loop, time):
    """The Trainer's loader fetches two batches before it gives an epoch's first."""
    spend = partial(time.spend, 1)
    run = train(loop, rows=rows([8] * 6), epochs=5, on_fetch=spend, on_forward=lambda _: spend())
    assert ["num_workers from 0" in one.change for one in run.summary.findings if one.cause == "data_wait"] == [True]


def test_all_loops_log_the_same_keys():
    keys = [{key for row in train(loop).log.rows for key in row if "/" in key} for loop in LOOPS]
    assert all(one | {"time/remaining_sec"} == keys[0] for one in keys)


@every_loop
def test_weights_and_random_state_are_as_without_us(loop):
    results = []
    for is_measured in (False, True):
        torch.manual_seed(0)
        run = train(loop, net=llama(attention_dropout=0.1), accumulate=2, validates=True, is_measured=is_measured)
        results.append([torch.get_rng_state(), *run.job.net.parameters()])
    assert all(map(torch.equal, *results))


@every_loop
def test_units_and_benchmark_mode(loop, capsys):
    options = {"units": {"halves": lambda batch: len(batch["labels"]) / 4}, "benchmark_steps": 3}
    run = train(loop, epochs=3, options=options)
    assert len(run.summary.benchmark) == 3
    assert run.summary.steps == 5  # after two of warm-up
    assert (run.summary.headline, run.summary.totals["halves"]) == ("halves", 2.5)
    assert str(run.summary) in capsys.readouterr().out


@every_loop
@pytest.mark.parametrize("failing_batch", [1, 6], ids=["observed", "predicted"])
def test_a_failure_leaves_nothing_behind(loop, failing_batch):
    before, net, batches = torch_as_it_is(), llama(), []

    def fail(_):
        batches.append(None)
        if len(batches) > failing_batch:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        train(loop, net=net, on_forward=fail)
    assert torch_as_it_is() == before
    assert not attached_to(net)


@every_loop
def test_a_model_saved_during_the_run_holds_nothing_of_ours(loop):
    net, saved = llama(), io.BytesIO()
    run = train(loop, net=net, rows=rows()[:8], on_optimizer=lambda: pickle.dump(copy.deepcopy(net), saved))
    assert b"lightning_throughput" not in saved.getvalue()
    assert not attached_to(net)
    assert pickle.loads(pickle.dumps(run.measurer)).summary.totals == run.summary.totals


@every_loop
def test_records_are_read_only_at_log_steps(loop, time, monkeypatch):
    """Waiting for the clock is what synchronises a device."""
    steps, waits, clock = [], set(), time.clock(None)
    clock.wait = lambda mark: waits.add(len(steps))
    monkeypatch.setattr(time, "clock", lambda device: clock)
    monkeypatch.setattr(Ranks, "any", None)
    train(loop, log_every=5, on_optimizer=lambda: steps.append(None))
    assert waits == {5, 10, 12}


@pytest.mark.parametrize("loop", ["torch", "transformers"])
@pytest.mark.parametrize("stage", [name for name, target in STAGES.items() if "lightning" not in target])
def test_no_fault_of_ours_ends_a_run(loop, stage):
    steps, before = [], torch_as_it_is()
    with broken(stage):
        run = train(loop, rows=rows()[:8], on_optimizer=lambda: steps.append(None))
    assert len(steps) == 4
    assert any("ZeroDivisionError" in message for message in run.warnings)
    assert torch_as_it_is() == before


@pytest.mark.parametrize(
    ("name", "others"),
    [
        ("Monitor", {"lightning", "pytorch_lightning", "transformers"}),
        ("TransformersCallback", {"lightning", "pytorch_lightning"}),
    ],
)
def test_one_integration_imports_no_other_framework(name, others):
    code = f"import sys; from lightning_throughput import {name}; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True, capture_output=True, text=True).stdout
    assert not others & set(modules.split())
