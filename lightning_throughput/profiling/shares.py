"""Scales a timed micro-batch to the ordinary steps, which were not slowed by being watched."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import NamedTuple

from lightning_throughput.profiling.records import Operator, Profile, Stall

# Beyond this factor, either way, the timed step says nothing of the others. On a CPU they agree within a tenth, and
# within four tenths if the operators are tiny.
_GROSS_FACTOR = 2.0
_SIMILAR_STEPS = 7  # enough for a median that one slow step does not move


class OrdinaryStep(NamedTuple):
    seconds: float  # of forward and backward
    flops: float
    could_idle: float  # the most seconds of them that the device can have waited for the host


@dataclass(frozen=True)
class Shares:
    """Shares of forward and backward without communication, but for `communication`, which is a share with it."""

    profile: Profile
    communication: float
    host: float
    per_operator_second: float
    stalls: dict[Stall, float]  # part of `host`

    @property
    def launching(self) -> float:
        """The part of `host` that is spread evenly over the operators."""
        return max(self.host - sum(self.stalls.values()), 0.0)

    def of_operators(self, where: Callable[[Operator], bool]) -> float:
        records = self.profile.records
        return self.per_operator_second * sum(records[operator].seconds for operator in records if where(operator))

    def of_launching(self, where: Callable[[Operator], bool]) -> float:
        records = self.profile.records
        calls = sum(records[operator].calls for operator in records if where(operator))
        return self.launching * calls / self.profile.calls


class OtherRanks(NamedTuple):
    wait: float = 0.0  # the share of the ordinary steps' forward and backward that went to waiting for a slower one
    collective_seconds: float = math.inf  # the least of any rank in the timed step: the last to come waits for nobody


def scale(profile: Profile, steps: Sequence[OrdinaryStep], others: OtherRanks, runs_behind: bool) -> Shares | None:
    """None if the timed step and the ordinary ones disagree grossly."""
    operators = profile.operator_seconds * profile.micro_batches
    if not steps or not profile.clock_resolves_operators:
        return None
    seconds, could_idle = _expected(profile, steps)
    seconds *= 1 - others.wait
    between = profile.host_seconds * profile.micro_batches
    collectives = min(profile.collective_seconds, others.collective_seconds)
    if not profile.collectives:
        between, collectives = between + profile.collective_seconds, 0.0
    unexplained = max(seconds - operators, 0.0)

    # Watching lengthens the gaps and chance moves the total, so each is believed only as far as the other allows.
    communication = min(collectives, unexplained)
    if runs_behind and profile.collectives:
        # The timed step was slow, and so hid more of its communication than the others do.
        communication = max(communication, unexplained - could_idle)
    host = min(between, unexplained - communication, could_idle)
    explained = operators + host + communication
    computing = operators + host
    if not seconds / _GROSS_FACTOR <= explained <= seconds * _GROSS_FACTOR or not computing > 0 or _are_erratic(steps):
        return None

    stalled = sum(profile.stalls.values()) * profile.micro_batches
    # Watching slows all Python alike, so stalls keep their length only as far as the host's time has room for them.
    per_stalled_second = min(host / stalled, 1.0) * profile.micro_batches / computing if stalled else 0.0
    return Shares(
        profile=profile,
        communication=communication / explained,
        host=host / computing,
        per_operator_second=profile.micro_batches / computing,
        stalls={stall: spent * per_stalled_second for stall, spent in profile.stalls.items()},
    )


def _expected(profile: Profile, steps: Sequence[OrdinaryStep]) -> tuple[float, float]:
    """How long the timed step would have taken unwatched, and how much of that the device could have stood idle."""
    flops = profile.flops * profile.micro_batches
    priced = [step for step in steps if step.flops > 0]
    if not profile.has_flops or not flops or not priced:
        return median(step.seconds for step in steps), median(step.could_idle for step in steps)
    distances = sorted(abs(math.log(step.flops / flops)) for step in priced)
    reach = distances[:_SIMILAR_STEPS][-1]
    similar = [step for step in priced if abs(math.log(step.flops / flops)) <= reach]
    return (
        median(step.seconds * flops / step.flops for step in similar),
        median(step.could_idle * flops / step.flops for step in similar),
    )


def _are_erratic(steps: Sequence[OrdinaryStep]) -> bool:
    """If a few long steps take most of the time, a usual one does not show where it goes."""
    seconds = [step.seconds for step in steps]
    return fmean(seconds) > _GROSS_FACTOR * median(seconds)
