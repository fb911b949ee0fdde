"""Finds what is worth changing. A new finding is a function in `SUSPECTS`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from lightning_throughput.engine.interval import Interval
from lightning_throughput.engine.records import RankState
from lightning_throughput.report.data import Finding
from lightning_throughput.report.wording import duration

_LEAST_GAIN = 0.10


@dataclass(frozen=True)
class Account:
    """What is known of a run that has measured steps."""

    run: Interval
    seconds: dict[str, float]  # by key of the breakdown
    rates: dict[str, float]  # by logged key
    ranks: Sequence[RankState]
    host_of: Callable[[int], str]
    float32_share: float  # of the FLOPs, on a device that has faster formats

    @property
    def passes(self) -> float:
        """The seconds of forward and backward."""
        return self.seconds["compute"] + self.seconds["padding"] + self.seconds["recompute"]

    def share_of_passes(self, cause: str) -> float:
        return self.seconds[cause] / self.passes if self.passes else 0.0

    @property
    def training(self) -> str:
        return duration(self.run.measured.training_seconds)


class Suspect(NamedTuple):
    seconds: float
    evidence: str
    change: str
    most_saved: float | None = None  # by default, all of its seconds


def find(account: Account) -> list[Finding]:
    """Largest gain first."""
    wall = sum(account.seconds.values())
    steady = wall - account.seconds["warmup"]
    findings = []
    for cause, examine in SUSPECTS.items():
        suspect = examine(account)
        if suspect and steady:
            saved = suspect.seconds if suspect.most_saved is None else suspect.most_saved
            gain = saved / max(steady - saved, steady / 1000)
            if gain >= _LEAST_GAIN:
                findings.append(Finding(cause, suspect.seconds / wall, gain, suspect.evidence, suspect.change))
    return sorted(findings, key=lambda finding: -finding.gain)


def slowest_rank(run: Interval) -> int | None:
    """The one that waited least for the others."""
    return int(run.ranks.waits.argmin()) if run.ranks and run.measured_steps else None


def _data_wait(account: Account) -> Suspect:
    seconds = account.seconds["data_wait"]
    wait, step = duration(seconds / account.run.measured_steps), duration(account.rates.get("time/step_sec", 0.0))
    return Suspect(
        seconds,
        f"The device waited {wait} for data in each step of {step}.",
        "Raise the DataLoader's num_workers (with persistent_workers=True, and pin_memory=True on a GPU), "
        "or prepare the samples ahead of training.",
    )


def _padding(account: Account) -> Suspect:
    change = "Give the DataLoader sampler=LengthAwareSampler(lengths, batch_size) and pad to each batch's longest"
    return Suspect(
        account.seconds["padding"],
        f"{account.rates.get('batch/padding_fraction', 0):.0%} of input positions were padding, "
        f"and padding took {account.share_of_passes('padding'):.0%} of forward and backward.",
        f"{change}, or pack the rows." if "tokens" in account.run.all_steps.counts else f"{change}.",
    )


def _recompute(account: Account) -> Suspect:
    return Suspect(
        account.seconds["recompute"],
        f"Activation checkpointing ran {account.share_of_passes('recompute'):.0%} of the FLOPs for a second time.",
        "If memory allows, checkpoint fewer layers or use selective checkpointing.",
    )


def _validation(account: Account) -> Suspect:
    seconds = account.seconds["validation"]
    return Suspect(
        seconds,
        f"Validation took {duration(seconds)} beside {account.training} of training.",
        "Raise val_check_interval or check_val_every_n_epoch, or set limit_val_batches.",
    )


def _checkpoint(account: Account) -> Suspect:
    seconds = account.seconds["checkpoint"]
    return Suspect(
        seconds,
        f"Saving checkpoints took {duration(seconds)} beside {account.training} of training.",
        "Save less often (every_n_train_steps or train_time_interval), or use AsyncCheckpointIO.",
    )


def _rank_wait(account: Account) -> Suspect | None:
    ranks, rank, steps = account.run.ranks, slowest_rank(account.run), account.run.measured_steps
    if ranks is None or rank is None:
        return None
    others = np.arange(len(ranks.waits)) != rank
    lag = float(ranks.waits[others].mean() - ranks.waits[rank])
    who = f"Rank {rank} on {account.host_of(rank)}"
    balance = "Give ranks batches of similar cost, as LengthAwareSampler does."
    if lag < ranks.mean_wait / 2:
        wait = duration(ranks.mean_wait / steps)
        return Suspect(
            ranks.mean_wait, f"Ranks waited {wait} a step for each other, by turns. {who} was last most.", balance
        )
    load = ranks.load[rank] / ranks.load[others].mean() if ranks.load[others].any() else 1.0
    if ranks.fetch_seconds[rank] - ranks.fetch_seconds[others].mean() > lag / 2:
        reason, change = ", mostly for its data.", "Check the disk, network and free CPU cores of its host."
    elif load > 1.1:
        reason, change = f": it has {load:.1f} times their FLOPs.", balance
    else:
        reason, change = ", with no more work than they have.", "Check that host and device, or replace it."
    evidence = f"{who} kept the others waiting {duration(lag / steps)} a step{reason}"
    return Suspect(ranks.mean_wait, evidence, change, most_saved=max(lag, ranks.mean_wait))


def _float32(account: Account) -> Suspect | None:
    share = account.float32_share
    if share <= 0.5:
        return None
    # On data-centre cards BF16 is rated at twice TF32, and at up to sixteen times plain float32.
    name, speedup = ("TF32", 2) if torch.backends.cuda.matmul.fp32_precision == "tf32" else ("float32", 16)
    saved = account.passes * share * (1 - 1 / speedup)
    seconds_at_peak = account.run.flop_rates["model_sec_at_peak"].amount / len(account.ranks)
    if seconds_at_peak > 0:  # no run beats the peak
        saved = min(saved, account.passes - seconds_at_peak)
    return Suspect(
        account.passes * share,
        f"{share:.0%} of the FLOPs ran in {name}, on a GPU whose tensor cores are faster in 16 bits.",
        'Use Trainer(precision="bf16-mixed"), or "16-mixed" before Ampere.',
        most_saved=saved,
    )


def _throttling(account: Account) -> Suspect | None:
    losses = np.nan_to_num([rank.throttle_loss for rank in account.ranks])
    loss, rank = float(losses.max()), int(losses.argmax())
    if loss <= 0:
        return None
    return Suspect(
        loss * (account.passes + account.seconds["optimizer"] + account.seconds["rank_wait"]),
        f"Thermal or hardware throttling took {loss:.0%} of the clock of rank {rank} on {account.host_of(rank)}.",
        "Check that card's cooling and power supply (nvidia-smi -q -d PERFORMANCE).",
    )


SUSPECTS: dict[str, Callable[[Account], Suspect | None]] = {
    "data_wait": _data_wait,
    "padding": _padding,
    "recompute": _recompute,
    "validation": _validation,
    "checkpoint": _checkpoint,
    "rank_wait": _rank_wait,
    "float32": _float32,
    "throttling": _throttling,
}
