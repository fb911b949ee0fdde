"""The user's own units, and counts that a step returns."""

import pytest
import torch

from lightning_throughput import RunSummary, ThroughputMFUCallback
from lightning_throughput.cli import main
from tests.helpers import Module, fit, padded
from tests.test_callback import failing_once
from tests.test_rates import taking

BATCHES = [(torch.zeros(2, 4), torch.tensor([16000, 4000]))] * 10
SECONDS = {"audio_seconds": lambda batch: batch[1].sum() / 16000}


def returning(time, counts):
    class Returning(Module):
        def training_step(self, batch, batch_idx):
            time.spend(1)
            return {"loss": self.lone * 1, "throughput": counts(batch)}

    return Returning()


def test_a_fractional_unit_is_logged_is_the_headline_and_survives_a_resume(time, capsys):
    run = fit(taking(time, 2), BATCHES[:5], units=SECONDS, verbose=True)
    assert run.log["seen/audio_seconds"] == [1.25, 2.5, 3.75, 5, 6.25]
    assert run.log["throughput/audio_seconds_per_sec"] == [0.625] * 3
    assert run.trainer.progress_bar_metrics["audio seconds/s"] == "0.625"
    assert "Speed   0.625 audio seconds/s, 1 samples/s" in capsys.readouterr().out
    run.trainer.save_checkpoint("five.ckpt")
    resumed = fit(taking(time, 2), BATCHES[:5], {"max_epochs": 2}, ckpt_path="five.ckpt", units=SECONDS)
    assert resumed.summary.totals["audio_seconds"] == 12.5


def test_the_headline_leads_the_comparison_and_the_picture(time, capsys):
    for name, seconds in (("slow", 2), ("fast", 1)):
        fit(taking(time, seconds), BATCHES, units=SECONDS).summary.save(name)
    assert RunSummary.load("fast").headline == "audio_seconds"
    main(["report", "slow", "fast", "--plot", "runs.svg"])
    rates = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines() if "/s  " in line[:18]]
    assert rates[0] == "audio seconds/s 0.625 1.25 (2.00x)"
    with open("runs.svg") as picture:
        assert "Audio seconds a second" in picture.read()


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_step_replaces_only_the_counts_that_it_returns(time, accumulate):
    module = returning(time, lambda batch: {"windows": 7, "tokens": batch["attention_mask"][0].sum()})
    run = fit(module, [padded([8, 5])] * 10, {"accumulate_grad_batches": accumulate}, units={"windows": None})
    expected = {"windows": 70, "tokens": 80, "samples": 20, "padding_tokens": 30}
    assert {name: run.summary.totals[name] for name in expected} == expected and not run.warnings
    assert run.summary.rates["throughput/windows_per_sec"] == 7


def test_a_count_from_the_step_settles_an_ambiguous_batch(time):
    run = fit(returning(time, lambda batch: {"samples": 4}), [(torch.zeros(9, 4, 2), torch.zeros(4))] * 5)
    assert (run.summary.totals["samples"], run.warnings) == (20, [])


@pytest.mark.parametrize(
    ("units", "message"),
    [
        ({"audio seconds": None}, "name"),
        ({"a/b": None}, "name"),
        ({"": None}, "name"),
        ({3: None}, "name"),
        ({"tokens": None}, "counted already"),
        ({"flops": None}, "counted already"),
        ({"windows": 3}, "function"),
        (["windows"], "dict"),
    ],
)
def test_a_bad_unit_raises_at_construction(units, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ThroughputMFUCallback(units=units)


@pytest.mark.parametrize("count", [failing_once(2), lambda _: "many", lambda _: -1, lambda _: torch.ones(2)])
def test_a_bad_value_costs_its_own_unit_and_one_message(count):
    run = fit(Module(), BATCHES, units={"bad": count, **SECONDS})
    (message,) = run.warnings
    assert "'bad'" in message
    assert [run.summary.totals[name] for name in ("bad", "audio_seconds", "samples")] == [None, 12.5, 20]


@pytest.mark.parametrize(
    ("counts", "units", "words"),
    [({"windows": 3}, None, "declare"), ({}, {"windows": None}, "no step gave"), (3, None, "dict")],
)
def test_a_count_that_goes_astray_gets_one_message(time, counts, units, words):
    run = fit(returning(time, lambda batch: counts), BATCHES, units=units)
    (message,) = run.warnings
    assert words in message and run.summary.totals["samples"] == 20
