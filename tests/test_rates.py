"""Rates and totals through real Trainer runs, on a fake clock."""

import csv
import random
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.flops.test_prices import mlp, through
from tests.helpers import Batches, Module, fit, padded, tokens


def taking(time, *seconds):
    """A module whose steps take these times, and then the last one for ever."""
    left = list(seconds)
    return Module(step=lambda net, batch: time.spend(left.pop(0) if len(left) > 1 else left[0]))


def test_the_event_file_and_the_csv_hold_the_values_worked_out_by_hand(time):
    class Logging(Module):
        def training_step(self, batch, batch_idx):
            time.spend(1.5)
            self.log("loss", loss := super().training_step(batch, batch_idx))
            return loss

    loggers = [TensorBoardLogger(".", version=0), CSVLogger(".", version=0)]
    batches = Batches([padded([8, 5], prompt=3)] * 8, on_fetch=lambda: time.spend(0.5))
    run = fit(Logging(mlp(), through(16, 16)), batches, {"logger": loggers, "log_every_n_steps": 4}, peak_flops=1e6)
    flops = 16 * 3_072
    expected = {
        "throughput/batches_per_sec": 0.5,
        "throughput/samples_per_sec": 1,
        "throughput/tokens_per_sec": 6.5,
        "throughput/loss_tokens_per_sec": 3.5,
        "throughput/flops_per_sec": flops / 2,
        "throughput/device/samples_per_sec": 1,
        "throughput/device/tokens_per_sec": 6.5,
        "throughput/device/flops_per_sec": flops / 2,
        "throughput/device/mfu": 0.024576,
        "throughput/device/mfu_palm": 0.024576,
        "throughput/device/hfu": 0.024576,
        "throughput/device/useful_mfu": 0.024576 * 13 / 16,
        "seen/batches": 8,
        "seen/samples": 16,
        "seen/tokens": 104,
        "seen/padding_tokens": 24,
        "seen/loss_tokens": 56,
        "seen/flops": 8 * flops,
        "batch/samples": 2,
        "batch/tokens": 13,
        "batch/padding_fraction": 3 / 16,
        "time/step_sec": 2,
        "time/data_wait_fraction": 0.25,
        "time/remaining_sec": 0,
    }
    events = EventAccumulator("lightning_logs/version_0").Reload()
    assert {tag: events.Scalars(tag)[-1].value for tag in events.Tags()["scalars"] if "/" in tag} == pytest.approx(
        expected
    )
    assert [e.step for e in events.Scalars("seen/tokens")] == [e.step for e in events.Scalars("loss")] == [3, 7]
    assert (
        "Where the time went"
        in events.Tensors("throughput/summary/text_summary")[0].tensor_proto.string_val[0].decode()
    )
    rows = [
        row
        for row in csv.DictReader(Path("lightning_logs/version_0/metrics.csv").read_text().splitlines())
        if row["seen/tokens"]
    ]
    assert {key: float(value) for key, value in rows[-1].items() if "/" in key} == pytest.approx(expected)
    assert (rows[0]["step"], rows[0]["seen/tokens"], rows[0]["time/remaining_sec"]) == ("3", "52", "8.0")
    assert {key: value.item() for key, value in run.trainer.callback_metrics.items() if "/" in key} == pytest.approx(
        expected
    )


def test_a_rate_is_work_over_time_not_a_mean_of_rates(time):
    run = fit(taking(time, 9, 9, 1, 3), [tokens(2, 8)] * 4, {"log_every_n_steps": 4})
    assert run.log["throughput/tokens_per_sec"] == [8]


def test_the_window_rolls(time):
    run = fit(taking(time, 9, 9, 1, 3, 5, 11), [tokens(2, 8)] * 6, window=2)
    assert run.log["throughput/tokens_per_sec"] == [16, 8, 4, 2]


def test_the_real_size_of_each_batch(time):
    run = fit(taking(time, 1), [torch.zeros(n, 2) for n in (125, 112, 121) * 2], flops=lambda batch: 1)
    assert run.log["seen/samples"][:3] == [125, 237, 358]
    assert run.log["throughput/samples_per_sec"][1:] == [125, 112, 121]


def test_accumulation_and_the_tail():
    run = fit(Module(), [torch.zeros(2, 1)] * 13, {"accumulate_grad_batches": 3, "log_every_n_steps": 2})
    assert run.log["seen/samples"] == [12, 24, 26]
    assert run.log["batch/samples"] == [6, 6, 2]
    assert run.log.steps("seen/samples") == [1, 3, 4]


def test_a_run_shorter_than_the_log_interval_logs_at_its_end(time):
    run = fit(taking(time, 1), [tokens(2, 8)] * 20, {"log_every_n_steps": 50})
    assert (run.log["throughput/tokens_per_sec"], run.log.steps("seen/tokens")) == ([16], [19])


@pytest.mark.parametrize(
    "options", [{}, {"val_check_interval": 2, "accumulate_grad_batches": 3, "num_sanity_val_steps": 1}]
)
def test_validation_stays_out_of_the_rates(time, options):
    val = Batches([None], on_fetch=lambda: time.spend(100))
    run = fit(taking(time, 1), [torch.zeros(4, 1)] * 5, {"max_epochs": 40, "log_every_n_steps": 3, **options}, val)
    assert set(run.log["throughput/samples_per_sec"]) == {4}
    assert run.summary.totals["samples"] == 800


@pytest.mark.parametrize("weights_only", [False, True])
def test_warm_up_and_checkpoint_saves_stay_out_of_the_rates(time, weights_only):
    module = taking(time, 60, 1)
    module.on_save_checkpoint = lambda checkpoint: time.spend(30)
    saver = ModelCheckpoint(every_n_train_steps=6, save_weights_only=weights_only)
    run = fit(module, [torch.zeros(4, 1)] * 10, {"enable_checkpointing": True, "log_every_n_steps": 50}, others=[saver])
    assert (run.log["throughput/samples_per_sec"], run.log["seen/samples"]) == ([4], [40])
    assert run.summary.breakdown["checkpoint"] == pytest.approx(30 / 99)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"max_epochs": 2}, [18, 16, 14]),
        ({"max_epochs": 9, "max_steps": 8}, [10, 8, 6]),
        ({"max_epochs": 4, "accumulate_grad_batches": 2}, [36, 32, 28]),
    ],
)
def test_the_time_to_the_end(time, options, expected):
    assert fit(taking(time, 2), [tokens(1, 1)] * 6, options).log["time/remaining_sec"][:3] == expected


def test_flops_overrides(time):
    batches = [padded([8, 5])] * 4
    by_token = fit(taking(time, 2), batches, flops_per_token=1e7).summary
    assert (by_token.rates["throughput/device/mfu"], by_token.observed_steps) == (pytest.approx(0.08), 0)
    assert by_token.rates["throughput/device/useful_mfu"] == pytest.approx(0.065)
    by_batch = fit(taking(time, 2), batches, flops=lambda batch: batch["attention_mask"].sum() * 1e8).summary
    assert by_batch.rates["throughput/device/mfu"] == pytest.approx(0.65)
    assert not {"throughput/device/hfu", "throughput/device/mfu_palm"} & by_batch.rates.keys()


def test_without_a_peak_there_is_no_mfu_and_one_message():
    run = fit(Module(mlp(), through(4, 16)), [tokens(2, 8)] * 4, peak_flops=None)
    (message,) = run.warnings
    assert "peak_flops" in message
    assert run.log["throughput/flops_per_sec"] and not [key for key in run.summary.rates if "fu" in key]


@pytest.mark.parametrize("seed", range(12))
def test_totals_equal_a_plain_recount_through_any_resume(seed):
    rng = random.Random(seed)
    lengths = [[rng.randint(1, 9) for _ in range(rng.randint(1, 4))] for _ in range(rng.randint(8, 30))]
    trained = []
    module = Module(step=lambda net, batch: trained.append(int(batch["attention_mask"].sum())))
    options = {"accumulate_grad_batches": rng.randint(1, 4), "log_every_n_steps": rng.randint(1, 7), "max_epochs": 2}
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    saved_after = {}
    module.on_save_checkpoint = lambda checkpoint: saved_after.update({checkpoint["global_step"]: sum(trained)})
    batches = [padded(row) for row in lengths]
    first = fit(module, batches, {**options, "enable_checkpointing": True}, others=[saver])
    assert first.log["seen/tokens"][-1] == 2 * sum(map(sum, lengths))
    assert first.log["seen/samples"][-1] == 2 * sum(map(len, lengths))

    step = rng.randint(1, len(saved_after) - 2)
    trained.clear()
    resumed = fit(module, batches, {**options, "max_epochs": 3}, ckpt_path=f"step={step}.ckpt")
    assert resumed.log["seen/tokens"][-1] == saved_after[step] + sum(trained)


@pytest.mark.parametrize("log_every", [700, 10_000])
def test_long_intervals_share_rows_and_stay_exact(time, log_every):
    sizes = random.Random(0).choices(range(1, 9), k=1500)
    module = Module(step=lambda net, batch: time.spend(len(batch) / 4))
    run = fit(module, [torch.zeros(n, 1) for n in sizes], {"log_every_n_steps": log_every}, flops=len)
    assert set(run.log["throughput/samples_per_sec"]) == {4}
    assert (run.log["seen/batches"][-1], run.log["seen/samples"][-1]) == (1500, sum(sizes))
