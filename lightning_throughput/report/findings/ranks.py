"""Waiting for other ranks, and talking to them."""

import math

import numpy as np

from lightning_throughput.engine.interval import Interval, RankSums
from lightning_throughput.report.account import Account
from lightning_throughput.report.findings.advice import words
from lightning_throughput.report.findings.suspect import RANK_WAIT, Claims, Suspect, each_step
from lightning_throughput.report.wording import duration

_MORE_WORK = 1.1  # times the others' FLOPs


def slowest_rank(run: Interval) -> int | None:
    """The one that waited least for the others."""
    return int(run.ranks.waits.argmin()) if run.ranks and run.measured_steps else None


def stragglers(account: Account, claims: Claims) -> list[Suspect]:
    ranks, rank = account.run.ranks, slowest_rank(account.run)
    seconds = account.seconds["rank_wait"] - claims.get(RANK_WAIT, 0.0)
    if ranks is None or rank is None or not seconds > 0:
        return []
    others = np.arange(len(ranks.waits)) != rank
    lag = float(ranks.waits[others].mean() - ranks.waits[rank])
    if lag < ranks.mean_wait / 2:
        return [_by_turns(account, ranks, seconds)]

    outside = np.array([state.other_seconds for state in account.ranks])
    load = ranks.load[rank] / ranks.load[others].mean() if ranks.load[others].any() else 1.0
    if ranks.fetch_seconds[rank] - ranks.fetch_seconds[others].mean() > lag / 2:
        reason, change = ", mostly for its data.", "Check the disk, network and free CPU cores of its host."
    elif outside[rank] - outside[others].mean() > lag / 2:
        reason, change = ", mostly outside the step.", "Look for logging or a hook that only this rank runs."
    elif load > _MORE_WORK:
        reason, change = f": it has {load:.1f} times their FLOPs.", words("balance", account.evidence.framework)
    else:
        reason, change = ", with no more work than they have.", "Check that host and device, or replace it."
    who = f"Rank {rank} on {account.evidence.host_of(rank)}"
    evidence = f"{who} kept the others waiting {duration(lag / account.run.measured_steps)} a step{reason}"
    most_saved = max(lag, ranks.mean_wait) * seconds / ranks.mean_wait
    return [Suspect("rank_wait", seconds, evidence, change, most_saved)]


def _by_turns(account: Account, ranks: RankSums, seconds: float) -> Suspect:
    evidence = f"Ranks waited for each other by turns, for {each_step(account, seconds)}."
    balance = words("balance", account.evidence.framework)
    collecting = float(np.nan_to_num([rank.gc_seconds for rank in account.ranks]).sum())
    # While one rank pauses, all the others wait. So the pauses themselves take a part of the time that is not a wait.
    world_size = len(account.ranks)
    with_pauses = seconds * world_size / (world_size - 1)

    if ranks.uneven_load_wait > seconds / 2:
        return Suspect("rank_wait", seconds, f"{evidence} Their batches differ in FLOPs.", balance)
    if collecting > with_pauses / 2:
        evidence += f" Python's garbage collection paused them at different times, for {duration(collecting)} in all."
        change = (
            "Call gc.freeze() before training, or gc.disable() and then gc.collect() on the same step on all ranks."
        )
    elif ranks.late_fetch_wait > seconds / 2:
        evidence += " Their batches came late at different times."
        change = f"Raise {words('workers', account.evidence.framework)}, so that a slow sample is fetched in time."
    elif math.isnan(ranks.uneven_load_wait):
        change = f"{balance} If they are already, look for pauses that come at different steps on each rank."
    else:
        evidence += " Their batches cost the same, so they pause at different times."
        change = "Look for work that each rank does at steps of its own, such as file access, and for other jobs."
    return Suspect("rank_wait", seconds, evidence, change, most_saved=with_pauses)


def communication(account: Account, claims: Claims) -> list[Suspect]:
    seconds = account.seconds["communication"]
    if not seconds:
        return []
    evidence = f"Collectives that computation did not hide took {each_step(account, seconds)}."
    framework = account.evidence.framework
    change = (
        f"Communicate less often for the same work: raise {words('batch_size', framework)}, or "
        f"{words('accumulate', framework)}. Check too that the ranks use the fastest link."
    )
    # With fewer steps for the same work, the optimizer runs less often too.
    return [Suspect("communication", seconds, evidence, change, most_saved=seconds + account.seconds["optimizer"])]
