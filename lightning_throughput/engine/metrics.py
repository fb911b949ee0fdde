"""The figures that are logged. A new one is an entry in a table here, or follows from a new unit."""

import math
from collections.abc import Callable, Sequence

from lightning_throughput.engine.interval import Interval
from lightning_throughput.engine.records import Phase, RankState
from lightning_throughput.units import Unit, padding_fraction, rate_key

Metrics = dict[str, float]

# Each formula gives NaN where its figure is unknown or does not apply, and the key is then left out.


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole > 0 else math.nan


def _flops_per_second(interval: Interval) -> float:
    return interval.flop_rates["model"].per_second or math.nan


def _utilisation(field: str) -> Callable[[Interval], float]:
    """The mean over devices of each one's FLOP/s over its own peak."""

    def formula(interval: Interval) -> float:
        if not interval.flop_rates["model"].amount:
            return math.nan
        return interval.flop_rates[field].per_second / interval.world_size

    return formula


def _mfu_of_one_rank(choose: Callable[..., float]) -> Callable[[Interval], float]:
    def formula(interval: Interval) -> float:
        at_peak = interval.flop_rates["model_sec_at_peak"]
        if interval.ranks is None or not at_peak.amount:
            return math.nan
        return _ratio(choose(interval.ranks.seconds_at_peak.tolist()), at_peak.seconds)

    return formula


# Over the measured steps of the rolling window.
RATES: dict[str, Callable[[Interval], float]] = {
    "throughput/batches_per_sec": lambda i: _ratio(i.measured.steps, i.measured.training_seconds),
    "throughput/flops_per_sec": _flops_per_second,
    "throughput/device/flops_per_sec": lambda i: _flops_per_second(i) / i.world_size,
    "throughput/device/mfu": _utilisation("model_sec_at_peak"),
    "throughput/device/mfu_palm": _utilisation("palm_sec_at_peak"),
    "throughput/device/hfu": _utilisation("hardware_sec_at_peak"),
    "throughput/device/useful_mfu": _utilisation("useful_sec_at_peak"),
    "throughput/device/mfu_min": _mfu_of_one_rank(min),
    "throughput/device/mfu_max": _mfu_of_one_rank(max),
    "time/step_sec": lambda i: _ratio(i.measured.training_seconds, i.measured.steps),
    "time/data_wait_fraction": lambda i: _ratio(i.measured.seconds_in(Phase.DATA_WAIT), i.measured.training_seconds),
}


def rates(interval: Interval, units: Sequence[Unit]) -> Metrics:
    if not interval.measured.training_seconds > 0:
        return {}
    metrics = {}
    for unit in units:
        if unit.has_rate and unit.name in interval.measured.counts:
            metrics[rate_key(unit.name)] = per_second = interval.count_rates[unit.name].per_second
            if unit.has_device_rate:
                metrics[rate_key(f"device/{unit.name}")] = per_second / interval.world_size
    for key, formula in RATES.items():
        metrics[key] = formula(interval)
    return _known(metrics)


def batch_sizes(interval: Interval, units: Sequence[Unit]) -> Metrics:
    """Means over all steps of the interval, measured or not."""
    total = interval.all_steps
    if not total.steps > 0:
        return {}
    metrics = {}
    for unit in units:
        if unit.has_batch_size:
            metrics[f"batch/{unit.name}"] = total.counts.get(unit.name, math.nan) / total.steps
    metrics["batch/padding_fraction"] = padding_fraction(total.counts)
    return _known(metrics)


def gpu_figures(ranks: Sequence[RankState], watts: float, tokens_per_second: float) -> Metrics:
    memory = [rank.memory_bytes for rank in ranks]
    metrics = {
        "gpu/peak_memory_gib": math.nan if math.isnan(sum(memory)) else max(memory) / 2**30,
        "gpu/power_watts": watts,
        "gpu/tokens_per_joule": _ratio(tokens_per_second, watts),
        "gpu/energy_kwh": sum(rank.joules for rank in ranks) / 3.6e6,
    }
    return _known(metrics)


def _known(metrics: Metrics) -> Metrics:
    return {key: value for key, value in metrics.items() if not math.isnan(value)}
