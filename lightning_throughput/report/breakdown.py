"""Shares out a run's wall time."""

from lightning_throughput.engine.interval import Interval
from lightning_throughput.engine.records import Phase
from lightning_throughput.units import padding_fraction

_PASSES = (Phase.FORWARD, Phase.BACKWARD)


def seconds_by_cause(run: Interval) -> dict[str, float]:
    """Each phase is a cause of its own, but for forward and backward, which are shared out by their FLOPs."""
    rank_wait = run.ranks.mean_wait if run.ranks else 0.0
    busy = sum(map(run.measured.seconds_in, _PASSES)) - rank_wait
    padding_share, recompute_share = _wasted_shares(run)
    lost = {"padding": busy * padding_share, "recompute": busy * recompute_share, "rank_wait": rank_wait}
    compute = max(sum(map(run.all_steps.seconds_in, _PASSES)) - sum(lost.values()), 0.0)
    phases = {phase.value: run.all_steps.seconds_in(phase) for phase in Phase if phase not in _PASSES}
    return {"compute": compute, **lost, **phases}


def _wasted_shares(run: Interval) -> tuple[float, float]:
    """Of padding and of recomputation. Without FLOPs, padding goes by positions."""
    model, recompute, padding = (run.flop_rates[name] for name in ("model", "recompute", "padding"))
    recomputed = recompute.per_second if recompute.amount else 0.0
    executed = model.per_second + recomputed if model.amount else 0.0
    recompute_share = recomputed / executed if executed else 0.0
    if executed and padding.seconds >= model.seconds:
        return padding.per_second / executed, recompute_share
    by_positions = padding_fraction(run.measured.counts)
    return (by_positions if by_positions > 0 else 0.0), recompute_share
