"""Shares out a run's wall time."""

from typing import NamedTuple

from lightning_throughput.engine.interval import Interval
from lightning_throughput.engine.records import PASSES, Part, Phase
from lightning_throughput.engine.timeline import Timeline
from lightning_throughput.profiling.shares import Shares
from lightning_throughput.units import padding_fraction


class Waste(NamedTuple):
    """Shares of the device's work in forward and backward."""

    padding: float
    recompute: float


def seconds_by_cause(run: Interval, shares: Shares | None) -> dict[str, float]:
    """Each phase is a cause of its own, but for forward and backward, which are shared out."""
    rank_wait = run.ranks.mean_wait if run.ranks else 0.0
    busy = sum(map(run.measured.seconds_in, PASSES)) - rank_wait
    communication = busy * shares.communication if shares else 0.0
    # The host's time goes by the number of operators, which padding does not change.
    on_device = (busy - communication) * (1 - shares.host if shares else 1)
    waste = waste_of(run)
    lost = {
        "padding": on_device * waste.padding,
        "recompute": on_device * waste.recompute,
        "rank_wait": rank_wait,
        "communication": communication,
    }
    compute = max(sum(map(run.all_steps.seconds_in, PASSES)) - sum(lost.values()), 0.0)
    phases = {phase.value: run.all_steps.seconds_in(phase) for phase in Phase if phase not in PASSES}
    return {"compute": compute, **lost, **phases}


def waste_of(run: Interval) -> Waste:
    """By FLOPs. Without them, padding goes by positions."""
    model, recompute, padding = (run.flop_rates[name] for name in ("model", "recompute", "padding"))
    recomputed = recompute.per_second if recompute.amount else 0.0
    executed = model.per_second + recomputed if model.amount else 0.0
    recompute_share = recomputed / executed if executed else 0.0
    if executed and padding.seconds >= model.seconds:
        return Waste(padding.per_second / executed, recompute_share)
    by_positions = padding_fraction(run.measured.counts)
    return Waste(by_positions * (1 - recompute_share) if by_positions > 0 else 0.0, recompute_share)


def seconds_by_part(run: Interval, timeline: Timeline) -> dict[Part, float]:
    """This rank's own, for as many steps as the job measured."""
    total = timeline.total()
    if not total.steps:
        return {}
    scale = run.measured.steps / total.steps
    return {part: spent * scale for part, spent in total.seconds.items() if isinstance(part, Part) and spent > 0}


def shares_by_name(parts: dict[Part, float], seconds: dict[str, float], rest: str) -> dict[str, dict[str, float]]:
    """Shares of the wall time that add up to those of `data_wait` and `other`. `rest` names the rest of `other`."""
    wall = sum(seconds.values())
    named = {}
    for phase, unnamed in ((Phase.DATA_WAIT, "the loader"), (Phase.OTHER, rest)):
        own = {part.name: spent for part, spent in parts.items() if part.phase is phase}
        whole, claimed = seconds[phase.value], sum(own.values())
        if claimed > whole:  # the whole is a mean over ranks, and this one spent more than the others
            own = {name: spent * whole / claimed for name, spent in own.items()}
        elif claimed < whole:
            own[unnamed] = whole - claimed
        named[phase.value] = {name: own[name] / wall for name in sorted(own, key=own.__getitem__, reverse=True)}
    return named
