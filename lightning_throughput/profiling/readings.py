"""Turns the clock's marks around each operator into a profile."""

from statistics import median
from typing import Any, NamedTuple

from lightning_throughput.hardware.clock import Clock
from lightning_throughput.profiling.clocks import QueueClock
from lightning_throughput.profiling.records import Operator, Origin, Profile, Stall

# An operator this small is done in a few microseconds on any device. Its time is the cost of launching it.
_TINY_BYTES, _TINY_FLOPS = 2**16, 2**17
# Some are slower to launch than others, all the more under our eyes. Past this many times their median, it is work.
_LAUNCH_SPREAD = 20

_KEEPING_UP = 0.9  # of a compiled graph's time on the device, its launch took at least this share

# On a CPU, watching made launching eight to thirty times as slow, by up to so many seconds for a gap or an operator.
# Taking off only this share of it leaves an upper bound.
_WATCHING_SECONDS, _WATCHING_SHARE = 2e-4, 0.75

_LEAST_STALL = 2e-3  # seconds. The usual Python between two operators takes a hundredth of that


class Timing(NamedTuple):
    """A gap, and the operator that ended it. A layer's start or end has a gap and no operator."""

    marks: list[Any]  # at the gap's start, the operator's start and the operator's end
    origin: Origin
    previous_place: str | None
    waits_for_ranks: bool  # in the gap
    operator: Operator | None = None
    flops: float = 0.0
    recomputed_flops: float = 0.0
    bytes: int = 0
    is_collective: bool = False
    sync: str | None = None

    @property
    def is_tiny(self) -> bool:
        return self.bytes < _TINY_BYTES and self.flops + self.recomputed_flops < _TINY_FLOPS


def add_timings(profile: Profile, timings: list[Timing], clock: Clock) -> None:
    """Waits for the device."""
    if not timings:
        return
    clock.wait(timings[-1].marks[-1])
    gaps, spans = zip(*[tuple(clock.spans(timing.marks)) for timing in timings])
    profile.clock_resolves_operators |= any(spans)
    if isinstance(clock, QueueClock):
        waits = [_wait_for_launch(timing, span, clock) for timing, span in zip(timings, spans)]
        profile.host_seconds += sum(waits)
        spans = tuple(span - wait for span, wait in zip(spans, waits))
    usual_gap = median(gaps)
    tiny_spans = [span for timing, span in zip(timings, spans) if timing.operator and timing.is_tiny]
    launch = median(tiny_spans) if tiny_spans else 0.0

    operator_seconds = profile.operator_seconds
    for timing, gap, span in zip(timings, gaps, spans):
        _add_gap(profile, timing, gap, usual_gap)
        if timing.is_collective:
            profile.collectives += 1
            profile.collective_seconds += max(span - launch, 0.0)
        elif timing.operator:
            is_all_launch = timing.is_tiny and span < _LAUNCH_SPREAD * launch
            seconds = 0.0 if is_all_launch else max(span - launch, 0.0)
            profile.host_seconds += _unwatched(span - seconds)
            operator_seconds += seconds
            _add_operator(profile, timing, timing.operator, seconds)
        if timing.sync:
            profile.syncs[timing.sync, timing.origin.place] += 1
            profile.seconds_before_last_sync = operator_seconds


def _wait_for_launch(timing: Timing, span: float, clock: QueueClock) -> float:
    if timing.operator is None or timing.is_collective:
        return 0.0
    wait = min(clock.wait_for_launch(*timing.marks[1:]), span)
    # A graph's first kernels run while its later ones are launched. Only if the device kept up did it wait.
    return 0.0 if timing.operator.is_compiled and wait < _KEEPING_UP * span else wait


def _unwatched(seconds: float) -> float:
    return seconds - _WATCHING_SHARE * min(seconds, _WATCHING_SECONDS)


def _add_gap(profile: Profile, timing: Timing, gap: float, usual_gap: float) -> None:
    unusual = gap - usual_gap
    if unusual > 0 and timing.waits_for_ranks:
        profile.collective_seconds += unusual
        profile.host_seconds += _unwatched(usual_gap)
        return
    if unusual < _LEAST_STALL:
        profile.host_seconds += _unwatched(gap)
    else:
        profile.host_seconds += unusual + _unwatched(usual_gap)
        origin = timing.origin
        profile.stalls[Stall(origin.module, timing.previous_place, origin.place, origin.is_generation)] += unusual


def _add_operator(profile: Profile, timing: Timing, operator: Operator, seconds: float) -> None:
    record = profile.records[operator]
    record.calls += 1
    record.flops += timing.flops
    record.recomputed_flops += timing.recomputed_flops
    record.bytes += timing.bytes
    record.seconds += seconds
    if timing.origin.place:
        profile.calls_by_place[timing.origin.place] += 1
