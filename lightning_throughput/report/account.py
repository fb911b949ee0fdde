"""Shares out a run's wall time, and finds what is worth changing."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
import torch

from lightning_throughput import metrics
from lightning_throughput.history import History
from lightning_throughput.metrics import Interval, RankSums
from lightning_throughput.record import BACKWARD, COLUMN, FORWARD
from lightning_throughput.report.summary import BREAKDOWN, Finding, RunSummary, Setup
from lightning_throughput.report.text import duration

_LEAST_GAIN = 0.10

# A cause, the seconds that it took, the most that could be saved, the evidence and the change.
_Suspect = tuple[str, float, float, str, str]


def summarize(history: History, setup: Setup, float32_share: float, host_of: Callable[[int], str]) -> RunSummary:
    """`float32_share` is the part of the FLOPs that ran in float32 on a device that has faster formats."""
    run = history.run
    assert run
    seconds = _seconds(run)
    wall = sum(seconds.values())
    rates = history.figures(run) | metrics.batch_sizes(run)
    for key in ("gpu/power_watts", "gpu/tokens_per_joule"):  # these are the last interval's
        rates.pop(key, None)
    if wall and (watts := rates.get("gpu/energy_kwh", 0) * 3.6e6 / wall):
        rates["gpu/power_watts"] = watts
        if "throughput/tokens_per_sec" in rates:
            rates["gpu/tokens_per_joule"] = rates["throughput/tokens_per_sec"] / watts
    slowest = int(run.ranks.waits.argmin()) if run.ranks and run.measured_steps else None

    findings = []
    if run.measured_steps:
        suspects = [*_by_time(run, seconds, rates), *_by_hardware(history, seconds, float32_share, host_of)]
        if run.ranks and slowest is not None:
            suspects.append(_straggler(run.ranks, run.measured_steps, slowest, host_of(slowest)))
        steady = wall - seconds["warmup"]
        for cause, spent, saved, evidence, change in suspects:
            gain = saved / max(steady - saved, steady / 1000) if steady else 0.0
            if gain >= _LEAST_GAIN:
                findings.append(Finding(cause, spent / wall, gain, evidence, change))
    return RunSummary(
        setup=setup,
        steps=round(float(np.nan_to_num(run.total("steps"), nan=run.measured_steps))),
        measured_steps=run.measured_steps,
        wall_seconds=wall,
        totals=history.totals,
        rates=rates,
        breakdown={key: value / wall if wall else float(key == "other") for key, value in seconds.items()},
        findings=sorted(findings, key=lambda finding: -finding.gain),
        slowest_rank=slowest,
        slowest_host=None if slowest is None else host_of(slowest),
        curve=history.curve,
        benchmark=history.benchmark,
    )


def _seconds(run: Interval) -> dict[str, float]:
    """Of each breakdown key. Forward and backward are shared out by their FLOPs or, without those, by positions."""
    rate, waited = defaultdict(float, run.per_second()), run.ranks.mean_wait if run.ranks else 0.0
    executed = rate["flops"] + rate["recompute_flops"]
    if executed and run.seconds[COLUMN["padding_flops"]] >= run.seconds[COLUMN["flops"]]:
        padding = rate["padding_flops"] / executed
    else:
        padding = rate["padding_tokens"] / (rate["tokens"] + rate["padding_tokens"] or 1)
    busy = run.work[FORWARD] + run.work[BACKWARD] - waited
    split = {
        "rank_wait": waited,
        "padding": busy * padding,
        "recompute": busy * rate["recompute_flops"] / (executed or 1),
    }
    split["compute"] = max(run.total("forward") + run.total("backward") - sum(split.values()), 0.0)
    return {key: split[key] if key in split else run.total(key) for key in BREAKDOWN}


def _by_time(run: Interval, seconds: dict[str, float], rates: dict[str, float]) -> Iterator[_Suspect]:
    step, wait = rates.get("time/step_sec", 0.0), seconds["data_wait"] / run.measured_steps
    passes = seconds["compute"] + seconds["padding"] + seconds["recompute"] or 1.0
    training = duration(step * run.measured_steps)
    for cause, evidence, change in (
        (
            "data_wait",
            f"The device waited {duration(wait)} for data in each step of {duration(step)}.",
            "Raise the DataLoader's num_workers (with persistent_workers=True, and pin_memory=True on a GPU), "
            "or prepare the samples ahead of training.",
        ),
        (
            "padding",
            f"{rates.get('batch/padding_fraction', 0):.0%} of input positions were padding, "
            f"and padding took {seconds['padding'] / passes:.0%} of forward and backward.",
            "Give the DataLoader sampler=LengthAwareSampler(lengths, batch_size) and pad to each batch's longest, "
            "or pack the rows.",
        ),
        (
            "recompute",
            f"Activation checkpointing ran {seconds['recompute'] / passes:.0%} of the FLOPs for a second time.",
            "If memory allows, checkpoint fewer layers or use selective checkpointing.",
        ),
        (
            "validation",
            f"Validation took {duration(seconds['validation'])} beside {training} of training.",
            "Raise val_check_interval or check_val_every_n_epoch, or set limit_val_batches.",
        ),
        (
            "checkpoint",
            f"Saving checkpoints took {duration(seconds['checkpoint'])} beside {training} of training.",
            "Save less often (every_n_train_steps or train_time_interval), or use AsyncCheckpointIO.",
        ),
    ):
        yield cause, seconds[cause], seconds[cause], evidence, change


def _straggler(ranks: RankSums, steps: int, rank: int, host: str) -> _Suspect:
    waited, waits, fetches = ranks.mean_wait, ranks.waits, ranks.fetches
    others = np.arange(len(waits)) != rank
    lag = float(waits[others].mean() - waits[rank])
    who = f"Rank {rank} on {host}"
    balance = "Give ranks batches of similar cost, as LengthAwareSampler does."
    if lag < waited / 2:
        evidence = f"Ranks waited {duration(waited / steps)} a step for each other, by turns. {who} was last most."
        return "rank_wait", waited, waited, evidence, balance
    evidence = f"{who} kept the others waiting {duration(lag / steps)} a step"
    load = ranks.work[rank] / ranks.work[others].mean() if ranks.work[others].any() else 1.0
    if fetches[rank] - fetches[others].mean() > lag / 2:
        evidence, change = (
            f"{evidence}, mostly for its data.",
            "Check the disk, network and free CPU cores of its host.",
        )
    elif load > 1.1:
        evidence, change = f"{evidence}: it has {load:.1f} times their FLOPs.", balance
    else:
        evidence, change = (
            f"{evidence}, with no more work than they have.",
            "Check that host and device, or replace it.",
        )
    return "rank_wait", waited, max(lag, waited), evidence, change


def _by_hardware(
    history: History, seconds: dict[str, float], float32_share: float, host_of: Callable[[int], str]
) -> Iterator[_Suspect]:
    passes = seconds["compute"] + seconds["padding"] + seconds["recompute"]
    if float32_share > 0.5:
        # On data-centre cards BF16 is rated at twice TF32, and at up to sixteen times plain float32.
        name, speedup = ("float32", 16) if _tf32_is_off() else ("TF32", 2)
        saved = passes * float32_share * (1 - 1 / speedup)
        if (
            history.run and (at_peak := history.run.work[COLUMN["mfu"]] / len(history.ranks)) > 0
        ):  # no run beats the peak
            saved = min(saved, passes - at_peak)
        evidence = f"{float32_share:.0%} of the FLOPs ran in {name}, on a GPU whose tensor cores are faster in 16 bits."
        yield (
            "float32",
            passes * float32_share,
            saved,
            evidence,
            'Use Trainer(precision="bf16-mixed"), or "16-mixed" before Ampere.',
        )
    losses = np.nan_to_num([rank.throttle_loss for rank in history.ranks])
    if (loss := float(losses.max())) > 0:
        rank = int(losses.argmax())
        evidence = f"Thermal or hardware throttling took {loss:.0%} of the clock of rank {rank} on {host_of(rank)}."
        saved = loss * (passes + seconds["optimizer"] + seconds["rank_wait"])
        yield (
            "throttling",
            saved,
            saved,
            evidence,
            "Check that card's cooling and power supply (nvidia-smi -q -d PERFORMANCE).",
        )


def _tf32_is_off() -> bool:
    return torch.backends.cuda.matmul.fp32_precision != "tf32"
