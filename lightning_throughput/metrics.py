"""From the job's record to the figures that are logged. Pure arithmetic."""

import math
from dataclasses import dataclass

import numpy as np

from lightning_throughput.record import (
    BACKWARD,
    COLUMN,
    COUNTS,
    DATA_WAIT,
    FIELDS,
    FORWARD,
    TRAINING,
    WARMUP,
    JobRecord,
    RankState,
)

Totals = dict[str, int | float | None]  # None: unknown. A count that no batch had is not there at all.

_SHARED = slice(COLUMN[COUNTS[0]], COLUMN[COUNTS[-1]] + 1)
_SPLIT = ("padding", "recompute", "rank_wait")


@dataclass
class Interval:
    """Sums over some steps. Counts and FLOPs are the whole job's; seconds and steps are means over ranks."""

    everything: np.ndarray  # [FIELDS], of all steps
    work: np.ndarray  # [FIELDS], of the measured steps in which each field was known
    seconds: np.ndarray  # [FIELDS], the training time of those same steps
    split: np.ndarray  # [_SPLIT], the seconds of forward and backward that went to these
    rank_ideal: np.ndarray  # [ranks], the seconds that each rank's measured work would take at its peak
    rank_lag: np.ndarray  # [2, ranks], each rank's seconds waiting for the others, and for data
    rank_work: np.ndarray  # [ranks]

    def __add__(self, other: "Interval") -> "Interval":
        return Interval(*(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values())))

    @property
    def measured_steps(self) -> int:
        return round(self.work[COLUMN["steps"]])

    def total(self, name: str) -> float:
        return float(self.everything[COLUMN[name]])

    def seconds_of(self, name: str) -> float:
        """The share of wall time of a breakdown key, in seconds."""
        if name == "compute":
            return max(self.total("forward") + self.total("backward") - float(self.split.sum()), 0.0)
        return float(self.split[_SPLIT.index(name)]) if name in _SPLIT else self.total(name)


def job_counts(rows: np.ndarray, world_size: int, sharing: int) -> np.ndarray:
    """From sums over ranks. `sharing` ranks get the same batch, and it counts once."""
    rows = rows.copy()
    rows[..., _SHARED] /= sharing
    rows[..., COLUMN["steps"]] /= world_size
    rows[..., DATA_WAIT:] /= world_size
    return rows


def reduce_record(record: JobRecord, sharing: int) -> Interval:
    world_size = len(record.fetch)
    rows = job_counts(record.rows, world_size, sharing)
    steps, left_out = rows[:, COLUMN["steps"]], rows[:, COLUMN["left_out"]] != 0
    measured = ~left_out & (steps > 0)
    waited_for_warmup = left_out & (steps <= 1)
    rows[waited_for_warmup, WARMUP] += rows[waited_for_warmup, TRAINING].sum(1)
    rows[waited_for_warmup, TRAINING] = 0

    kept = rows[measured]
    known = ~np.isnan(kept)
    fetch, lead, work = (lane[:, measured] for lane in (record.fetch, record.lead, record.work))
    waits = _waits(fetch, lead, work, kept[:, BACKWARD]) if world_size > 1 else np.zeros_like(fetch)
    passes = kept[:, FORWARD] + kept[:, BACKWARD]
    waiting = np.minimum(waits.mean(0), passes)
    everything = rows.sum(0)
    everything[DATA_WAIT:] = np.nansum(rows[:, DATA_WAIT:], 0)
    priced_work = work[:, known[:, COLUMN["flops"]]].sum(1)
    return Interval(
        everything=everything,
        work=np.where(known, kept, 0).sum(0),
        seconds=kept[:, TRAINING].sum(1) @ known,
        split=np.append(_wasted_shares(kept) @ (passes - waiting), waiting.sum()),
        rank_ideal=priced_work / record.ranks.peak,
        rank_lag=np.stack([waits.sum(1), fetch.sum(1)]),
        rank_work=priced_work,
    )


def _waits(fetch: np.ndarray, lead: np.ndarray, work: np.ndarray, mean_backward: np.ndarray) -> np.ndarray:
    """Seconds that each rank waited for the slowest, step by step.

    All ranks leave backward together, so its time hides the wait. The slowest rank waits for nobody: it has the least
    time left for each FLOP, and at that pace we know when each of the others would have finished alone.
    """
    work = np.where((work > 0).all(0), work, 1.0)  # without FLOPs, take them as equal
    pace = ((lead.mean(0) + mean_backward - lead) / work).min(0).clip(0)
    finish = lead + pace * work
    # A collective at the start of forward (buffers, FSDP) hides a late batch from `lead`, but not from `fetch`.
    return np.maximum(finish.max(0) - finish, fetch.max(0) - fetch)


def _wasted_shares(rows: np.ndarray) -> np.ndarray:
    """The shares of each step's forward and backward that went to padding, and to recomputation."""
    flops, recompute, padding = (rows[:, COLUMN[name]] for name in ("flops", "recompute_flops", "padding_flops"))
    tokens, padded = rows[:, COLUMN["tokens"]], rows[:, COLUMN["padding_tokens"]]
    with np.errstate(invalid="ignore", divide="ignore"):
        executed = flops + np.where(recompute > 0, recompute, 0)
        padding = np.where(np.isnan(padding / executed), padded / (tokens + padded), padding / executed)
        shares = np.stack([padding, recompute / executed])
    return np.where(shares > 0, shares, 0)


def add_totals(totals: Totals, sums: np.ndarray) -> Totals:
    """`sums` is one row of `job_counts`."""
    new = dict(zip(FIELDS, sums.tolist()))
    added = {"batches": new["steps"], **{name: new[name] for name in COUNTS if new[f"has_{name}"]}}
    if new["flops"] or "flops" in totals:
        added["flops"] = new["flops"]
    totals = dict(totals)
    for name, value in added.items():
        before = totals.get(name, 0)
        totals[name] = None if before is None or math.isnan(value) else before + round(value)
    return totals


def rates(interval: Interval) -> dict[str, float]:
    """Work over the time of the same steps. A figure that is unknown, or does not apply, is left out."""
    ranks = len(interval.rank_ideal)
    work, seconds = (dict(zip(FIELDS, array.tolist())) for array in (interval.work, interval.seconds))
    rate = {name: work[name] / seconds[name] for name in FIELDS if seconds[name] > 0}
    if "steps" not in rate:
        return {}
    metrics = {"throughput/batches_per_sec": rate["steps"]}
    for name in ("samples", "tokens", "loss_tokens", "frames", "flops"):
        if name in rate and work.get(f"has_{name}", work[name]):
            metrics[f"throughput/{name}_per_sec"] = rate[name]
            if name in ("samples", "tokens", "flops"):
                metrics[f"throughput/device/{name}_per_sec"] = rate[name] / ranks
    if rate.get("mfu"):
        for name in ("mfu", "mfu_palm", "hfu", "useful_mfu"):
            if name in rate:
                metrics[f"throughput/device/{name}"] = rate[name] / ranks
        if ranks > 1:
            metrics["throughput/device/mfu_min"] = float(interval.rank_ideal.min()) / seconds["mfu"]
            metrics["throughput/device/mfu_max"] = float(interval.rank_ideal.max()) / seconds["mfu"]
    metrics["time/step_sec"] = 1 / rate["steps"]
    metrics["time/data_wait_fraction"] = rate["data_wait"]
    return metrics


def batch_sizes(interval: Interval) -> dict[str, float]:
    steps, tokens, padding = (interval.total(name) for name in ("steps", "tokens", "padding_tokens"))
    if not steps > 0:
        return {}
    metrics = {f"batch/{name}": interval.total(name) / steps for name in COUNTS[:2] if interval.total(f"has_{name}")}
    if interval.total("has_padding_tokens") and tokens + padding:
        metrics["batch/padding_fraction"] = padding / (tokens + padding)
    return _known(metrics)


def gpu_figures(ranks: RankState, tokens_per_sec: float | None) -> dict[str, float]:
    watts = float(np.sum(ranks.watts))
    return _known({
        "gpu/peak_memory_gib": float(np.max(ranks.memory_bytes)) / 2**30,
        "gpu/power_watts": watts,
        "gpu/tokens_per_joule": tokens_per_sec / watts if tokens_per_sec and watts else math.nan,
        "gpu/energy_kwh": float(np.sum(ranks.joules)) / 3.6e6,
    })  # fmt: skip


def _known(metrics: dict[str, float]) -> dict[str, float]:
    return {key: value for key, value in metrics.items() if not math.isnan(value)}
