"""A summary at any time, and `stop_at=`."""

import json
import random
import signal
import threading
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger

from lightning_throughput import BatchCounts, RunSummary, ThroughputMFUCallback
from lightning_throughput.cli import main
from lightning_throughput.hardware.clock import HostClock
from tests.flops.test_prices import mlp, through
from tests.helpers import Module, Rows, fit, our_warnings, padded, tokens
from tests.processes import run_code
from tests.test_callback import failing_once
from tests.test_rates import taking

BATCHES = [tokens(2, 8)] * 400
FOLDER = "lightning_logs/version_0"


def in_one_folder(**options):
    return {"logger": CSVLogger(".", version=0), **options}


def wait_for_writes():
    for thread in threading.enumerate():
        if thread.name == "throughput-summary":
            thread.join()


def test_the_summary_is_current_during_a_run(time):
    seen = []
    look = LambdaCallback(on_train_batch_start=lambda trainer, *_: seen.append(trainer.callbacks[1].summary))
    run = fit(taking(time, 1), BATCHES[:8], {"log_every_n_steps": 4}, others=[look])
    assert seen[0] is None and [summary.totals["tokens"] for summary in seen[1:]] == list(range(16, 128, 16))
    assert seen[-1].rates["throughput/tokens_per_sec"] == 16 and "unfinished" in str(seen[-1])
    assert run.log["batch/tokens"] == [16, 16] and run.summary.is_finished and "unfinished" not in str(run.summary)


def test_the_file_is_written_at_growing_intervals(time):
    steps_on_file = []

    def look(*_):
        wait_for_writes()
        if Path(FOLDER, "throughput_summary.json").exists():
            steps_on_file.append(RunSummary.load(FOLDER).steps)

    fit(taking(time, 1), BATCHES, in_one_folder(), others=[LambdaCallback(on_train_batch_start=look)])
    assert sorted(set(steps_on_file)) == [3, 13, 33, 73, 153, 273, 393]
    assert RunSummary.load(FOLDER).steps == 400 and not list(Path(FOLDER).glob("*.tmp"))


def test_a_report_after_sigkill(capsys):
    code = """
import os, threading
from tests.test_long_runs import *
def step(net, batch):
    if module.global_step == 20:
        wait_for_writes()
        os.kill(os.getpid(), signal.SIGKILL)
module = Module(step=step)
fit(module, BATCHES, in_one_folder(log_every_n_steps=5))
"""
    run_code(code, exit_code=-signal.SIGKILL)
    main(["report", FOLDER])
    output = capsys.readouterr().out
    assert "unfinished" in output and "tokens/s" in output


def test_no_step_waits_for_slow_storage(time, monkeypatch):
    training_is_over, save = threading.Event(), RunSummary.save
    monkeypatch.setattr(RunSummary, "save", lambda *args: training_is_over.wait() and save(*args))
    release = LambdaCallback(on_train_epoch_end=lambda *_: training_is_over.set())
    fit(taking(time, 1), BATCHES[:60], in_one_folder(), others=[release])
    assert RunSummary.load(FOLDER).is_finished


def test_another_runs_summary_is_never_replaced(time):
    for steps in (5, 7):
        fit(taking(time, 1), BATCHES[:steps], in_one_folder())
    assert RunSummary.load(FOLDER).steps == 7
    assert sorted(RunSummary.load(path).steps for path in Path(FOLDER).glob("*.json")) == [5, 7]


def test_a_resumed_run_keeps_its_earlier_parts(time):
    for epochs in (1, 2, 3):
        checkpoint = "last.ckpt" if epochs > 1 else None
        run = fit(taking(time, epochs), BATCHES[:5], in_one_folder(max_epochs=epochs), ckpt_path=checkpoint)
        run.trainer.save_checkpoint("last.ckpt")
    assert RunSummary.load(FOLDER) == run.summary and len(list(Path(FOLDER).glob("*.json"))) == 1
    assert [RunSummary.from_dict(part).rates["time/step_sec"] for part in run.summary.earlier_parts] == [1, 2]
    assert "10 steps in 15 s, in 2 earlier parts" in str(run.summary)


def test_a_logger_without_a_folder_leaves_no_file():
    class Here(Rows):
        save_dir = "."

    fit(Module(), BATCHES[:5], {"logger": Here()})
    assert not list(Path().iterdir())


def test_a_device_without_events_has_rates_and_no_breakdown(time):
    clock = HostClock(times_phases=False)
    clock.mark, time.clock = time.host_seconds, lambda device: clock
    run = fit(taking(time, 1), BATCHES[:20])
    assert (run.summary.breakdown, run.summary.findings, run.log["time/data_wait_fraction"]) == ({}, [], [])
    assert "16 tokens/s" in str(run.summary) and json.loads(run.summary.to_json())


@pytest.mark.parametrize(
    ("stop_at", "steps"),
    [
        ({"tokens": 2000}, 125),
        ({"tokens": 2001}, 126),
        ({"tokens": 1}, 1),
        ({"samples": 9, "tokens": 2000}, 5),
        ({"flops": 100 * 12_288}, 100),
        ({"seconds": 10}, 40),
        ({"batches": 77}, 77),
    ],
)
@pytest.mark.parametrize("log_every", [0, 7, 400])
def test_training_ends_at_the_first_step_that_reaches_the_budget(stop_at, steps, log_every):
    trainer = {"log_every_n_steps": log_every, "min_epochs": 2, "max_epochs": 3}
    run = fit(Module(mlp(), through(4, 16)), BATCHES, trainer, stop_at=stop_at, units={"seconds": lambda batch: 0.25})
    assert (run.trainer.global_step, run.summary.totals["tokens"], run.warnings) == (steps, 16 * steps, [])


@pytest.mark.parametrize("seed", range(6))
def test_a_budget_with_uneven_batches_accumulation_and_a_resume(seed):
    rng, trained = random.Random(seed), []
    batches = [padded([rng.randint(2, 30) for _ in range(2)]) for _ in range(60)]
    module = Module(step=lambda net, batch: trained.append(int(batch["attention_mask"].sum())))
    accumulate, budget = rng.randint(1, 3), rng.randint(3000, 6000)
    trainer = {"accumulate_grad_batches": accumulate, "log_every_n_steps": 50}
    fit(module, batches, trainer, stop_at={"tokens": budget}).trainer.save_checkpoint("first.ckpt")
    run = fit(module, batches, {**trainer, "max_epochs": 9}, ckpt_path="first.ckpt", stop_at={"tokens": budget})
    assert sum(trained[:-accumulate]) < budget <= sum(trained) == run.summary.totals["tokens"]


def test_a_resumed_run_whose_budget_is_spent_does_not_train():
    fit(Module(), BATCHES, stop_at={"tokens": 64}).trainer.save_checkpoint("spent.ckpt")
    assert (
        fit(Module(), BATCHES, {"max_epochs": 2}, ckpt_path="spent.ckpt", stop_at={"tokens": 64}).trainer.global_step
        == 4
    )


def test_the_time_to_the_end_follows_the_budget(time):
    run = fit(taking(time, 2), BATCHES, {"log_every_n_steps": 10}, stop_at={"tokens": 16 * 35})
    assert run.log["time/remaining_sec"] == [50, 30, 10]


@pytest.mark.parametrize(
    ("name", "options"), [("tokens", {"count": failing_once(BatchCounts(2, 16))}), ("frames", {})], ids=["lost", "none"]
)
def test_a_total_that_is_unknown_is_told_at_once(name, options):
    warned_by_step_six = []

    def look(trainer, *_):
        if trainer.global_step == 6:
            warned_by_step_six.extend(trainer.callbacks[1].summary.notes)

    with our_warnings():
        fit(
            Module(),
            [torch.zeros(2, 1)] * 10,
            {"log_every_n_steps": 1000},
            others=[LambdaCallback(on_train_batch_start=look)],
            stop_at={name: 1e9},
            **options,
        )
    assert sum(f"stop_at['{name}']" in note for note in warned_by_step_six) == 1


@pytest.mark.parametrize("stop_at", [{"words": 5}, {"tokens": 0}, {"tokens": "2e9"}, {"tokens": float("inf")}, 2e9])
def test_a_bad_budget_raises_at_construction(stop_at):
    with pytest.raises((TypeError, ValueError), match="stop_at"):
        ThroughputMFUCallback(stop_at=stop_at)


def test_one_failed_write_that_a_later_one_makes_good_costs_no_message(time, monkeypatch):
    save, failures = RunSummary.save, [OSError("busy")]

    def fail_once(*args):
        if failures:
            raise failures.pop()
        return save(*args)

    monkeypatch.setattr(RunSummary, "save", fail_once)
    run = fit(taking(time, 1), BATCHES, in_one_folder())
    assert not failures and not run.warnings and RunSummary.load(FOLDER).steps == 400
