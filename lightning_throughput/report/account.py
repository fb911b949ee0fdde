"""One account of a run, from all of its time at the device's peak down to its useful work."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lightning_throughput.engine.interval import Interval
from lightning_throughput.engine.records import PASSES, Part, Phase, RankState, phase_of
from lightning_throughput.engine.timeline import Slowdown
from lightning_throughput.profiling.records import MEMORY_BOUND
from lightning_throughput.profiling.shares import Shares
from lightning_throughput.report.evidence import Evidence

_IN_PASSES = ("compute", "padding", "recompute")
_AROUND_PASSES = (
    *("warmup", "observation", "compile", "validation", "checkpoint"),
    *("data_wait", "rank_wait", "communication", "other", "optimizer"),
)

# The device counts as waiting for the host if it kept up for this share of forward and backward,
_HOST_BOUND = 0.8
# unless the host stopped for it so often that it could not but keep up. Libraries check a mask or two in each step.
FEW_SYNCS = 4


@dataclass(frozen=True)
class Account:
    """All that is known of a run's time. The summary and the findings are worked out from it."""

    run: Interval
    seconds: dict[str, float]  # by key of the breakdown
    parts: dict[Part, float]  # this rank's seconds
    shares: Shares | None  # None if no step was timed, or if it was unlike the others
    rates: dict[str, float]  # by logged key
    ranks: Sequence[RankState]
    evidence: Evidence
    float32_share: float  # of the FLOPs, on a device that has faster formats
    float32_speedup: float  # the most that those could gain

    @property
    def passes(self) -> float:
        """The seconds of forward and backward, without waiting for other ranks."""
        return sum(self.seconds[cause] for cause in _IN_PASSES)

    @property
    def host(self) -> float:
        """The seconds of them in which the device waited for the host."""
        if self.shares is None:
            return 0.0
        # Tiny operators count as the host's, but for the time that their arithmetic takes at the peak.
        return max(min(self.passes * self.shares.host, self.seconds["compute"] - (self.useful or 0.0)), 0.0)

    @property
    def real_work(self) -> float:
        """The share of the device's time in them that is neither padding nor recomputation."""
        on_device = self.passes - self.host
        return (self.seconds["compute"] - self.host) / on_device if on_device > 0 else 0.0

    @property
    def useful(self) -> float | None:
        """The seconds that the useful FLOPs would take at the peak."""
        mfu = self.rates.get("throughput/device/useful_mfu")
        return None if mfu is None else mfu * self.run.measured.training_seconds

    @property
    def memory_bound(self) -> float:
        if self.shares is None:
            return 0.0
        return self.passes * self.real_work * self.shares.of_operators(lambda operator: operator.kind == MEMORY_BOUND)

    @property
    def kept_up(self) -> float:
        """The share of forward and backward in which a device with a queue was done as soon as the host was."""
        timeline = self.evidence.timeline
        seconds = timeline.total().seconds
        passes = sum(seconds.get(phase, 0.0) for phase in PASSES)
        return timeline.kept_up_seconds / passes if passes else 0.0

    @property
    def is_host_bound(self) -> bool:
        """If so, less work on the device would gain nothing."""
        profile = self.evidence.profile
        if profile and profile.syncs.total() > FEW_SYNCS:
            return False
        if self.shares and self.shares.host < 1 - _HOST_BOUND:
            return False  # the device was busy, so it kept up only because the host waited for it
        return self.kept_up >= _HOST_BOUND

    def rows(self) -> dict[str, float]:
        """Seconds by key of `summary.account`, which add up to the wall time."""
        rows = {cause: self.seconds[cause] for cause in _AROUND_PASSES}
        if self.shares:
            rows["host"] = self.host
        rows |= {cause: self.seconds[cause] for cause in ("recompute", "padding")}
        left = self.seconds["compute"] - self.host
        useful = min(self.useful or 0.0, left)
        if self.shares:
            rows["memory_bound"] = min(self.memory_bound, left - useful)
            rest = "matmuls" if self.useful is None else "slow_matmuls"
            rows[rest] = left - useful - rows["memory_bound"]
        else:
            rows["compute" if self.useful is None else "below_peak"] = left - useful
        if self.useful is not None:
            rows["useful"] = useful
        return rows

    def without(self, slowdown: Slowdown) -> "Account":
        """The run as it would have been at the pace of its first steps."""
        seconds, parts = dict(self.seconds), dict(self.parts)
        in_passes = 0.0
        for activity, lost in slowdown.lost.items():
            phase = phase_of(activity)
            if phase in PASSES:
                in_passes += lost
            else:
                seconds[phase.value] = max(seconds[phase.value] - lost, 0.0)
            if isinstance(activity, Part) and activity in parts:
                parts[activity] = max(parts[activity] - lost, 0.0)
        # Growth in backward may be another rank's, which this one waits for.
        waited = min(slowdown.lost.get(Phase.BACKWARD, 0.0), seconds["rank_wait"])
        seconds["rank_wait"] -= waited
        causes = (*_IN_PASSES, "communication")
        whole = sum(seconds[cause] for cause in causes)
        for cause in causes:
            seconds[cause] *= max(1 - (in_passes - waited) / whole, 0.0) if whole else 0.0
        return replace(self, seconds=seconds, parts=parts)
