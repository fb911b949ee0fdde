"""From the job's record to the figures that are logged. Pure arithmetic."""

import math
from dataclasses import dataclass
from itertools import compress
from operator import add

import numpy as np

from lightning_throughput.record import (
    BACKWARD,
    COLUMN,
    COUNTS,
    DATA_WAIT,
    FIELDS,
    FORWARD,
    LEFT_OUT,
    STEPS,
    TRAINING,
    JobRecord,
    RankState,
    Row,
    book_as_warmup,
    is_measured,
    sum_rows,
)

Totals = dict[str, int | float | None]  # None: unknown. A count that no batch had is not there at all.

_SHARED = slice(COLUMN[COUNTS[0]], COLUMN[COUNTS[-1]] + 1)


@dataclass
class RankSums:
    """How several ranks differed in the measured steps. The arrays have a value for each."""

    mean_wait: float  # the seconds of forward and backward that went to waiting for another rank
    waits: np.ndarray
    fetches: np.ndarray
    work: np.ndarray
    ideal: np.ndarray  # the seconds that the work would take at the rank's peak

    def __add__(self, other: "RankSums") -> "RankSums":
        return RankSums(*map(add, vars(self).values(), vars(other).values()))


@dataclass
class Interval:
    """Sums over some steps. Counts and FLOPs are the whole job's; seconds and steps are means over ranks."""

    everything: Row  # of all steps
    work: Row  # of the measured steps in which each field was known
    seconds: Row  # the training time of those same steps
    ranks: RankSums | None

    def __add__(self, other: "Interval") -> "Interval":
        return Interval(
            list(map(add, self.everything, other.everything)),
            list(map(add, self.work, other.work)),
            list(map(add, self.seconds, other.seconds)),
            self.ranks and other.ranks and self.ranks + other.ranks,
        )

    @property
    def measured_steps(self) -> int:
        return round(self.work[STEPS])

    def total(self, name: str) -> float:
        return self.everything[COLUMN[name]]

    def per_second(self) -> dict[str, float]:
        return {name: work / seconds for name, work, seconds in zip(FIELDS, self.work, self.seconds) if seconds > 0}


def job_counts(row: Row, world_size: int, sharing: int) -> Row:
    """From a sum over ranks. `sharing` ranks get the same batch, and it counts once."""
    row = row.copy()
    row[STEPS] /= world_size
    row[_SHARED] = [count / sharing for count in row[_SHARED]]
    row[DATA_WAIT:] = [seconds / world_size for seconds in row[DATA_WAIT:]]
    return row


def reduce_record(record: JobRecord, sharing: int) -> Interval:
    world_size = len(record.ranks)
    measured = list(map(is_measured, record.rows))
    kept = list(compress(record.rows, measured))
    others = [_unmeasured(row, world_size) for row, is_kept in zip(record.rows, measured) if not is_kept]
    work = sum_rows(kept)
    everything = sum_rows([work, *others])
    seconds = [sum(work[TRAINING]) / world_size] * len(FIELDS)
    for column in compress(range(len(FIELDS)), map(math.isnan, work)):
        known = [row for row in kept if not math.isnan(row[column])]
        work[column] = sum(row[column] for row in known)
        seconds[column] = sum(sum(row[TRAINING]) for row in known) / world_size
    ranks = None if record.lanes is None else _compare(record.lanes[..., measured], kept, record.ranks)
    return Interval(job_counts(everything, world_size, sharing), job_counts(work, world_size, sharing), seconds, ranks)


def _unmeasured(row: Row, world_size: int) -> Row:
    row = row[:DATA_WAIT] + [0.0 if math.isnan(seconds) else seconds for seconds in row[DATA_WAIT:]]
    if row[LEFT_OUT] and row[STEPS] <= world_size:  # one step, in which the others waited for a rank's warm-up
        book_as_warmup(row)
    return row


def _compare(lanes: np.ndarray, rows: list[Row], ranks: list[RankState]) -> RankSums:
    fetch, lead, work = lanes
    forward, backward = (np.array([row[phase] / len(ranks) for row in rows]) for phase in (FORWARD, BACKWARD))
    waits = _waits(fetch, lead, work, backward)
    priced = work.sum(1, where=[not math.isnan(row[COLUMN["flops"]]) for row in rows] or False)
    mean_wait = float(np.minimum(waits.mean(0), forward + backward).sum())
    return RankSums(mean_wait, waits.sum(1), fetch.sum(1), priced, priced / [rank.peak for rank in ranks])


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


def add_totals(totals: Totals, sums: Row) -> Totals:
    """`sums` is one row of `job_counts`."""
    new = dict(zip(FIELDS, sums))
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
    rate, ranks = interval.per_second(), len(interval.ranks.work) if interval.ranks else 1
    if "steps" not in rate:
        return {}
    metrics = {"throughput/batches_per_sec": rate["steps"]}
    for name in ("samples", "tokens", "loss_tokens", "frames", "flops"):
        if name in rate and rate.get(f"has_{name}", rate[name]):
            metrics[f"throughput/{name}_per_sec"] = rate[name]
            if name in ("samples", "tokens", "flops"):
                metrics[f"throughput/device/{name}_per_sec"] = rate[name] / ranks
    if rate.get("mfu"):
        for name in ("mfu", "mfu_palm", "hfu", "useful_mfu"):
            if name in rate:
                metrics[f"throughput/device/{name}"] = rate[name] / ranks
        if interval.ranks:
            each = interval.ranks.ideal / interval.seconds[COLUMN["mfu"]]
            metrics["throughput/device/mfu_min"] = float(each.min())
            metrics["throughput/device/mfu_max"] = float(each.max())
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


def gpu_figures(ranks: list[RankState], tokens_per_sec: float | None) -> dict[str, float]:
    _, memory, power, joules, _ = zip(*ranks)
    watts = sum(power)
    return _known({
        "gpu/peak_memory_gib": math.nan if math.isnan(sum(memory)) else max(memory) / 2**30,
        "gpu/power_watts": watts,
        "gpu/tokens_per_joule": tokens_per_sec / watts if tokens_per_sec and watts else math.nan,
        "gpu/energy_kwh": sum(joules) / 3.6e6,
    })  # fmt: skip


def _known(metrics: dict[str, float]) -> dict[str, float]:
    return {key: value for key, value in metrics.items() if not math.isnan(value)}
