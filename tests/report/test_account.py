"""Causes planted on a fake clock."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.checkpoint import checkpoint

from tests.flops.test_prices import mlp
from tests.helpers import Batches, Module, fit, padded, tokens
from tests.test_rates import taking


def planted(time, lengths=(8, 8), loading=0, validation=0, saving=0, optimizing=0, recomputed=False):
    """Forty steps of 1 s forward and 2 s backward; validation and a save after every tenth."""

    def step(net, batch):
        x = torch.ones(16, 16, requires_grad=True)
        loss = (checkpoint(net, x, use_reentrant=True) if recomputed else net(x)).sum()
        loss.register_hook(lambda _: time.spend(2))
        time.spend(1)
        return loss

    def optimizer(module):
        sgd = torch.optim.SGD(module.parameters(), lr=1e-3)
        sgd.register_step_post_hook(lambda *_: time.spend(optimizing))
        return sgd

    module = Module(mlp(), step, optimizer)
    module.validation_step = lambda batch: time.spend(validation)
    module.on_save_checkpoint = lambda checkpoint: time.spend(saving)
    batches = Batches([padded(lengths, 8)] * 40, on_fetch=lambda: time.spend(loading))
    trainer = {"val_check_interval": 10, "enable_checkpointing": True, "log_every_n_steps": 7}
    return fit(module, batches, trainer, Batches([0]), others=[ModelCheckpoint(every_n_train_steps=10)]).summary


def test_a_healthy_run_has_no_finding(time):
    summary = planted(time, loading=0.1, optimizing=0.5, validation=1, saving=1)
    assert summary.findings == [] and summary.slowest_rank is None


def test_the_breakdown_shares_out_the_wall_time(time):
    summary = planted(time, (8, 4), loading=1.5, validation=5, saving=2, optimizing=0.5, recomputed=True)
    seconds = {
        "warmup": 10,
        "observation": 5,
        "validation": 20,
        "checkpoint": 8,
        "data_wait": 55.5,
        "optimizer": 18.5,
        "compile": 0,
        "communication": 0,
        "rank_wait": 0,
        "other": 0,
    }
    seconds |= {"recompute": 111 / 4, "padding": 111 * 3 / 16, "compute": 111 * 9 / 16}
    assert summary.wall_seconds == time.now == 228
    assert summary.breakdown == pytest.approx({key: value / 228 for key, value in seconds.items()})
    assert [finding.cause for finding in summary.findings] == ["data_wait", "recompute", "padding", "validation"]


@pytest.mark.parametrize(
    ("cause", "plant", "gain", "remedy"),
    [
        ("data_wait", {"loading": 3}, 1, "num_workers"),
        ("padding", {"lengths": (6, 2)}, 1, "LengthAwareSampler"),
        ("validation", {"validation": 55.5}, 2, "val_check_interval"),
        ("checkpoint", {"saving": 13.875}, 0.5, "every_n_train_steps"),
        ("recompute", {"recomputed": True}, 1 / 3, "selective"),
    ],
)
def test_a_planted_cause(time, cause, plant, gain, remedy):
    (finding,) = planted(time, **plant).findings
    assert (finding.cause, finding.gain) == (cause, pytest.approx(gain))
    assert remedy in finding.change


def test_a_long_warm_up_is_no_finding(time):
    assert fit(taking(time, 1000, 1), [tokens(1, 1)] * 5).summary.findings == []


def test_the_text_is_one_screen_of_ascii(time):
    text = str(planted(time, (8, 2), loading=1.5))
    assert text.isascii() and max(map(len, text.splitlines())) <= 80 and len(text.splitlines()) <= 32


def test_benchmark_mode(time, capsys):
    run = fit(
        taking(time, 9, 9, 1, 2, 4),
        [tokens(2, 8)] * 99,
        {"min_epochs": 3, "max_epochs": 5, "log_every_n_steps": 50},
        flops_per_token=1e7,
        benchmark_steps=3,
    )
    assert run.trainer.global_step == 5 and run.log["seen/tokens"] == [80]
    table = capsys.readouterr().out.split("Benchmark")[1].split("\n\n")[0]
    assert [" ".join(line.split()) for line in table.splitlines()] == [
        "tokens/s samples/s MFU step time",
        "step 2 16 2 16.00% 1 s",
        "step 3 8 1 8.00% 2 s",
        "step 4 4 0.5 4.00% 4 s",
        "mean 9.33 1.17 9.33% 2.33 s",
        "std dev 6.11 0.764 6.11% 1.53 s",
        "min 4 0.5 4.00% 1 s",
        "max 16 2 16.00% 4 s",
    ]
