"""Adds up the job's records over some steps. Pure arithmetic."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lightning_throughput.engine.packing import JobRecords, RankTimes
from lightning_throughput.engine.records import LEFT_OUT, Flops, RankState, StepRecord, add_records, as_left_out


class Rate(NamedTuple):
    """An amount of work, and the training time of the measured steps in which that amount was known."""

    amount: float = 0.0
    seconds: float = 0.0

    @property
    def per_second(self) -> float:
        return self.amount / self.seconds if self.seconds > 0 else math.nan


@dataclass(frozen=True)
class RankSums:
    """How the ranks differed in the measured steps. Each array has a value for each rank."""

    mean_wait: float  # the seconds of forward and backward that went to waiting for another rank
    uneven_load_wait: float  # how many such seconds their different FLOPs would cause. NaN without FLOPs
    late_fetch_wait: float  # and how many their different waits for data
    waits: np.ndarray
    fetch_seconds: np.ndarray
    load: np.ndarray  # FLOPs
    seconds_at_peak: np.ndarray

    def __add__(self, other: "RankSums") -> "RankSums":
        return RankSums(**{name: value + getattr(other, name) for name, value in vars(self).items()})


@dataclass(frozen=True)
class Interval:
    """Counts and FLOPs are the whole job's. Seconds and steps are means over ranks."""

    all_steps: StepRecord
    measured: StepRecord
    count_rates: dict[str, Rate]  # by unit
    flop_rates: dict[str, Rate]  # by field of `Flops`
    ranks: RankSums | None  # None on one rank

    def __add__(self, other: "Interval") -> "Interval":
        return Interval(
            add_records([self.all_steps, other.all_steps]),
            add_records([self.measured, other.measured]),
            _add_rates(self.count_rates, other.count_rates),
            _add_rates(self.flop_rates, other.flop_rates),
            self.ranks + other.ranks if self.ranks and other.ranks else None,
        )

    @property
    def measured_steps(self) -> int:
        return round(self.measured.steps)

    @property
    def world_size(self) -> int:
        return len(self.ranks.waits) if self.ranks else 1


def reduce_records(job: JobRecords, copies: Mapping[str, float]) -> Interval:
    """`copies` tells for each unit how many ranks counted the same thing."""
    world_size = len(job.ranks)
    records = job.records
    if world_size > 1:
        records = [for_the_job(record, world_size, copies) for record in records]
    measured = [record for record in records if record.is_measured]
    others = [_unmeasured(record) for record in records if not record.is_measured]
    total = add_records(measured)
    seconds = total.training_seconds

    count_rates = {}
    for name in copies:
        count_rates[name] = Rate(total.counts.get(name, 0), seconds)
        if math.isnan(count_rates[name].amount):
            count_rates[name] = _rate_where_known([record.counts.get(name, 0) for record in measured], measured)
    flop_rates = {}
    for name, amount in zip(Flops._fields, total.flops):
        flop_rates[name] = Rate(amount, seconds)
        if math.isnan(amount):
            flop_rates[name] = _rate_where_known([getattr(record.flops, name) for record in measured], measured)

    ranks = _compare_ranks(job.times, job.ranks) if job.times else None
    return Interval(add_records([total, *others]), total, count_rates, flop_rates, ranks)


def for_the_job(summed: StepRecord, world_size: int, copies: Mapping[str, float]) -> StepRecord:
    """From a record that was summed over ranks."""
    return StepRecord(
        {name: count / copies[name] for name, count in summed.counts.items()},
        summed.flops,
        {phase: seconds / world_size for phase, seconds in summed.seconds.items()},
        summed.steps / world_size,
        summed.left_out,
    )


def _unmeasured(record: StepRecord) -> StepRecord:
    known_seconds = {phase: seconds for phase, seconds in record.seconds.items() if not math.isnan(seconds)}
    record = record._replace(seconds=known_seconds)
    # When one rank leaves a step out, the others have spent it waiting for that rank.
    if record.left_out and record.steps <= 1:
        return as_left_out(record, max(LEFT_OUT, key=record.seconds_in))
    return record


def _rate_where_known(amounts: list[float], records: list[StepRecord]) -> Rate:
    amount = seconds = 0.0
    for value, record in zip(amounts, records):
        if not math.isnan(value):
            amount += value
            seconds += record.training_seconds
    return Rate(amount, seconds)


def _add_rates(first: dict[str, Rate], second: dict[str, Rate]) -> dict[str, Rate]:
    return {
        name: Rate(rate.amount + second[name].amount, rate.seconds + second[name].seconds)
        for name, rate in first.items()
    }


def _compare_ranks(times: RankTimes, ranks: list[RankState]) -> RankSums:
    passes = times.forward_seconds + times.backward_seconds
    waits = _waits(times)
    load = times.load[:, ~np.isnan(times.load).any(0)].sum(1)
    return RankSums(
        mean_wait=float(np.minimum(waits.mean(0), passes).sum()),
        uneven_load_wait=_uneven_load_wait(times.load, passes),
        late_fetch_wait=float((times.fetch_seconds.max(0) - times.fetch_seconds.mean(0)).sum()),
        waits=waits.sum(1),
        fetch_seconds=times.fetch_seconds.sum(1),
        load=load,
        seconds_at_peak=load / [rank.peak_flops for rank in ranks],
    )


def _uneven_load_wait(load: np.ndarray, passes: np.ndarray) -> float:
    """A step lasts as long as its largest load takes, and the mean rank is busy for only a part of that."""
    is_known = (load > 0).all(0)
    if passes.size and not is_known.any():
        return math.nan
    load = load[:, is_known]
    return float((passes[is_known] * (1 - load.mean(0) / load.max(0))).sum())


def _waits(times: RankTimes) -> np.ndarray:
    """Seconds that each rank waited for the slowest, step by step.

    All ranks leave backward together, so its time hides the wait. The slowest rank waits for nobody: it has the least
    time left for each FLOP, and at that pace we know when each of the others would have finished alone.
    """
    fetch, lead = times.fetch_seconds, times.seconds_before_backward
    load = np.where((times.load > 0).all(0), times.load, 1.0)  # without FLOPs, take them as equal
    seconds_per_flop = ((lead.mean(0) + times.backward_seconds - lead) / load).min(0).clip(0)
    finish = lead + seconds_per_flop * load
    # A collective at the start of forward (buffers, FSDP) hides a late batch from `lead`, but not from `fetch`.
    return np.maximum(finish.max(0) - finish, fetch.max(0) - fetch)
