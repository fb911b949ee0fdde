"""A run's life, and its faults."""

import copy
import csv
import gc
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    LambdaCallback,
    OnExceptionCheckpoint,
    RichProgressBar,
    TQDMProgressBar,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from lightning_throughput import BatchCounts, ThroughputMFUCallback
from tests.faults import STAGES, broken
from tests.flops.test_prices import mlp
from tests.helpers import PEAK, ROOT, Batches, Module, Rows, fit, make_trainer, our_warnings, padded, tokens
from tests.models import llama, lm_loss
from tests.processes import run_code
from tests.test_rates import taking

BATCHES = [tokens(2, 8)] * 10


def saved_totals(path):
    return torch.load(path, weights_only=True)["callbacks"]["ThroughputMFUCallback"]["seen"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"peak_flops": 989}, "FLOP/s.*989e12"),
        ({"peak_flops": "fast"}, "measure"),
        ({"peak_flops": float("nan")}, "peak_flops"),
        ({"flops": 1e9}, "flops must be a function"),
        ({"count": "tokens"}, "count must be a function"),
        ({"flops": len, "flops_per_token": 1.0}, "not both"),
        ({"flops_per_token": -1}, "flops_per_token"),
        ({"window": 0}, "window"),
        ({"log_every_n_steps": 2.5}, "log_every_n_steps"),
        ({"benchmark_steps": True}, "benchmark_steps"),
        ({"ignore_index": None}, "ignore_index"),
        ({"pad_token_id": "<pad>"}, "pad_token_id"),
    ],
)
def test_a_bad_argument_raises_at_construction(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ThroughputMFUCallback(**options)


def test_rates_start_afresh_after_a_resume(time):
    first = fit(taking(time, 1), BATCHES[:5], {"max_epochs": 2, "log_every_n_steps": 4})
    first.trainer.save_checkpoint("ten.ckpt")
    time.spend(1000)
    resumed = fit(taking(time, 1), BATCHES[:5], {"max_epochs": 3}, ckpt_path="ten.ckpt")
    assert resumed.log["throughput/tokens_per_sec"] == [16] * 3
    assert resumed.log["seen/tokens"][-1] == 240


def resume_from(state, trainer=None):
    fit(Module(), BATCHES).trainer.save_checkpoint("old.ckpt")
    checkpoint = torch.load("old.ckpt")
    checkpoint["callbacks"]["ThroughputMFUCallback"] = state
    torch.save(checkpoint, "old.ckpt")
    return fit(Module(), BATCHES, {"max_epochs": 2, **(trainer or {})}, ckpt_path="old.ckpt")


def test_the_first_format_of_the_state_is_restored_exactly():
    state = {
        "version": 1,
        "seen": {"batches": 10, "samples": 20, "tokens": 16_777_217, "flops": 10**25, "frames": None},
    }
    run = resume_from(state, {"precision": "bf16-true", "logger": CSVLogger(".", version=0)})
    last = list(csv.DictReader(Path("lightning_logs/version_0/metrics.csv").read_text().splitlines()))[-1]
    run.trainer.save_checkpoint("new.ckpt")
    assert last["seen/tokens"] == "16777377" == str(run.trainer.callback_metrics["seen/tokens"].item())
    assert saved_totals("new.ckpt") == {
        **state["seen"],
        "batches": 20,
        "samples": 40,
        "tokens": 16_777_377,
        "padding_tokens": 0,
    }


def test_a_state_from_a_newer_release_leaves_totals_out():
    run = resume_from({"version": 99})
    (message,) = run.warnings
    assert "99" in message and not run.log["seen/tokens"] and run.log["throughput/tokens_per_sec"]


def test_a_save_by_a_callback_ahead_of_ours_in_the_middle_of_a_step():
    saver = LambdaCallback(on_train_batch_end=lambda trainer, *args: trainer.save_checkpoint(f"{args[-1]}.ckpt"))
    run = fit(Module(), BATCHES, {"accumulate_grad_batches": 2, "log_every_n_steps": 50}, others=[saver])
    assert [(saved_totals(f"{i}.ckpt")["batches"], saved_totals(f"{i}.ckpt")["tokens"]) for i in (2, 3)] == [
        (1, 48),
        (2, 64),
    ]
    assert run.summary.totals["tokens"] == 160


def test_a_second_fit_carries_on_and_a_new_trainer_starts_at_zero():
    run = fit(module := Module(), BATCHES)
    run.trainer.fit_loop.max_epochs = 2
    run.trainer.fit(module, Batches(BATCHES))
    assert run.callback.summary.totals["tokens"] == 320
    make_trainer(run.callback).fit(Module(), Batches(BATCHES))
    assert run.callback.summary.totals["tokens"] == 160


def test_early_stopping():
    module = Module()
    module.on_train_epoch_end = lambda: module.log("flat", 1.0)
    run = fit(module, BATCHES, {"max_epochs": 9, "log_every_n_steps": 7}, others=[EarlyStopping("flat", patience=1)])
    assert run.log["seen/tokens"] == [112, 224, 320]


def test_max_time():
    run = fit(Module(), BATCHES, {"max_time": {"microseconds": 1}, "min_steps": 4, "min_epochs": 0})
    assert (run.log["seen/tokens"][-1], run.log["time/remaining_sec"]) == (64, [0, 0])


def test_a_module_that_skips_the_rest_of_an_epoch():
    module = Module()
    module.on_train_batch_start = lambda batch, index: -1 if index == 3 else None
    assert fit(module, BATCHES, {"max_epochs": 2}).summary.totals["tokens"] == 96


def test_an_iterable_without_a_length():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(torch.zeros(11, 3))

    run = fit(Module(), DataLoader(Stream(), 2), {"accumulate_grad_batches": 4})
    assert run.log["seen/samples"] == [8, 11]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"barebones": True, "logger": None, "log_every_n_steps": None}, 160),
        ({"fast_dev_run": 3}, 48),
        ({"logger": False}, 160),
    ],
    ids=["barebones", "fast_dev_run", "no logger"],
)
def test_trainers_that_log_nothing(options, expected):
    run = fit(Module(), BATCHES, options)
    assert run.trainer.callback_metrics["seen/tokens"] == run.summary.totals["tokens"] == expected
    assert not run.warnings and not list(Path().iterdir())


def test_the_tuner_leaves_no_trace():
    class Tunable(Module):
        lr, batch_size = 0.1, 2

        def train_dataloader(self):
            return DataLoader(torch.zeros(40, 1), self.batch_size)

        val_dataloader = train_dataloader

    callback, module = ThroughputMFUCallback(peak_flops=PEAK), Tunable()
    trainer = make_trainer(callback, limit_val_batches=0)
    with our_warnings() as messages:
        Tuner(trainer).lr_find(module, num_training=3, early_stop_threshold=None, update_attr=False)
        Tuner(trainer).scale_batch_size(module, max_trials=1)
        trainer.fit(module)
    assert (callback.summary.totals["samples"], messages) == (40, [])


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_evaluation_has_its_own_prefix_and_totals(time, stage):
    def step(net, batch):
        time.spend(2)
        return net(torch.ones(4, 16)).sum()

    module = Module(mlp(), step)
    run = fit(module, BATCHES[:3])
    run.trainer.save_checkpoint("three.ckpt")
    run.trainer.fit_loop.max_epochs = 2
    run.trainer.fit(module, Batches(BATCHES[:3]))
    results = getattr(run.trainer, stage)(module, Batches([tokens(4, 8)] * 5), ckpt_path="three.ckpt")
    assert run.log[f"{stage}/throughput/tokens_per_sec"] == [16]
    assert run.log[f"{stage}/throughput/flops_per_sec"] == [2_048]
    assert run.trainer.callback_metrics[f"{stage}/seen/tokens"] == 160
    assert run.callback.state_dict()["seen"]["tokens"] == run.callback.summary.totals["tokens"] == 96
    assert stage == "predict" or results == [{}]


@pytest.mark.parametrize("bar", [TQDMProgressBar, RichProgressBar])
def test_what_the_terminal_shows(time, capsys, monkeypatch, bar):
    monkeypatch.setenv("COLUMNS", "160")
    try:
        make_trainer(bar(), enable_progress_bar=True).fit(Module(), Batches(BATCHES[:1]))
    except IndexError:
        pytest.skip("even without us, this Lightning's bar fails with this Rich")
    capsys.readouterr()
    fit(taking(time, 1), BATCHES, {"enable_progress_bar": True}, others=[bar()], flops_per_token=2.5e7, verbose=True)
    progress, summary = capsys.readouterr().out.split("-- Throughput summary")
    assert "Throughput: CPU, given peak 1 GFLOP/s, FLOPs from flops_per_token=" in progress
    assert "tokens/s" in progress and "40.0%" in progress
    assert "16 tokens/s" in summary and "MFU     40.0%" in summary and summary.endswith("-\n")


def test_verbose_false_is_silent(capsys):
    run = fit(Module(), BATCHES)
    assert capsys.readouterr().out == "" and not run.trainer.progress_bar_metrics


def failing_once(result):
    calls = []
    return lambda batch: calls.append(1) or (1 / 0 if len(calls) == 5 else result)


def test_a_count_that_fails_once_costs_the_totals_but_not_later_rates(time):
    run = fit(taking(time, 1), BATCHES, count=failing_once(BatchCounts(2, 16)))
    (message,) = run.warnings
    assert "count=" in message and "ZeroDivisionError" in message
    assert run.log["seen/tokens"] == [16, 32, 48, 64] and "seen/tokens" not in run.trainer.callback_metrics
    assert run.log["throughput/tokens_per_sec"] == [16] * 7


@pytest.mark.parametrize("flops", [failing_once(1e8), lambda batch: "many", lambda batch: -1, lambda batch: None])
def test_bad_flops_cost_only_the_flops(flops):
    run = fit(Module(), BATCHES, flops=flops)
    assert len(run.warnings) == 1
    assert (run.summary.totals["flops"], run.summary.totals["tokens"]) == (None, 160)


@pytest.mark.parametrize("stage", STAGES)
def test_a_fault_in_our_code_is_one_warning(stage):
    with broken(stage):
        run = fit(Module(llama(), lm_loss), [padded([8, 5])] * 10)
    (message,) = run.warnings
    assert "ZeroDivisionError" in message and run.trainer.global_step == 10


def test_a_lightning_that_lacks_a_private_name(monkeypatch):
    monkeypatch.delattr("lightning.pytorch.strategies.Strategy.remove_checkpoint")
    run = fit(Module(), BATCHES)
    assert len(run.warnings) == 1 and run.summary.totals["tokens"] == 160


def test_warnings_made_errors_do_not_end_the_run(caplog):
    trainer = make_trainer(ThroughputMFUCallback())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "lightning_throughput")
        trainer.fit(Module(), Batches(BATCHES))
    assert trainer.global_step == 10 and "peak_flops" in caplog.text


def test_a_log_folder_that_cannot_be_written_spares_the_other_loggers():
    class Full(Rows):
        log_dir = "taken/logs"

        def log_metrics(self, metrics, step=None):
            raise OSError("No space left on device")

    Path("taken").touch()
    run = fit(Module(), BATCHES, {"logger": [Full(), rows := Rows()]})
    (message,) = run.warnings
    assert "No space left" in message and rows["seen/tokens"][-1] == 160


@pytest.mark.parametrize("failing_step", [1, 6], ids=["observed", "plain"])
@pytest.mark.parametrize(("error", "raised"), [(ValueError("mine"), ValueError), (KeyboardInterrupt(), SystemExit)])
def test_the_users_error_comes_through_and_the_emergency_checkpoint_is_saved(failing_step, error, raised, monkeypatch):
    def step(net, batch):
        if module.global_step == failing_step:
            raise error

    monkeypatch.setattr("signal.signal", lambda *args: None)  # Lightning would leave Ctrl-C ignored
    module = Module(step=step)
    with pytest.raises(raised) as caught:
        fit(
            module, BATCHES, {"log_every_n_steps": 4, "enable_checkpointing": True}, others=[OnExceptionCheckpoint(".")]
        )
    assert raised is SystemExit or caught.value is error
    assert saved_totals("on_exception.ckpt")["tokens"] == 16 * failing_step


def test_the_trainer_is_left_as_it_was_and_the_callback_pickles_at_any_time():
    copies = []
    copier = LambdaCallback(on_train_epoch_end=lambda trainer, _: copies.append(pickle.dumps(trainer.callbacks[-1])))
    run = fit(Module(), BATCHES, others=[copier])
    assert isinstance(pickle.loads(copies[0]), ThroughputMFUCallback)
    assert copy.deepcopy(run.callback).summary == run.summary
    assert not {"save_checkpoint", "backward", "optimizer_step"} & {*vars(run.trainer), *vars(run.trainer.strategy)}


def test_objects_do_not_pile_up_with_new_shapes_and_no_log_step():
    class Shapes(Batches):
        def __iter__(self):
            return ({"input_ids": torch.ones(1 + i % 50, 1 + i // 50, dtype=torch.long)} for i in self.batches)

    def census(trainer, module, outputs, batch, index):
        if index in (1535, 3071):
            gc.collect()
            objects.append(len(gc.get_objects()))

    objects = []
    fit(Module(), Shapes(range(3072)), {"log_every_n_steps": 10**6}, others=[LambdaCallback(on_train_batch_end=census)])
    assert objects[1] - objects[0] < 300


def run_python(code, *args):
    done = subprocess.run(
        [sys.executable, "-c", code, *args], capture_output=True, text=True, env={"PYTHONPATH": str(ROOT)}
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_importing_loads_no_transformers_and_starts_no_cuda():
    code = """
import sys, lightning, torch
before = set(sys.modules)
from lightning_throughput import *
new = {name.split(".")[0] for name in set(sys.modules) - before}
print(sorted(new - sys.stdlib_module_names), torch.cuda.is_initialized())
"""
    assert run_python(code) == "['lightning_throughput'] False\n"


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_either_lightning_through_its_cli_and_yaml(package):
    Path("run.yaml").write_text("""
trainer:
  accelerator: cpu
  max_steps: 5
  logger: false
  callbacks:
    - class_path: lightning_throughput.ThroughputMFUCallback
      init_args: {peak_flops: 1e12, window: 2}
""")
    code = f"""
from lightning_throughput import ThroughputMFUCallback
from {package}.cli import LightningCLI
from {package}.demos.boring_classes import BoringModel
print(LightningCLI(BoringModel, args=["fit", "-c", "run.yaml"]).trainer.callback_metrics["seen/flops"].item())
"""
    assert run_code(code).endswith(f"{5 * 2 * 2 * 32 * 2}.0\n")
