"""`stop_at=`: tells when the job's total has reached its budget, while exchanging totals as seldom as it can."""

import math
from collections.abc import Mapping

from lightning_throughput.engine.ranks import Ranks
from lightning_throughput.messages import Messages
from lightning_throughput.units import Totals

# Totals are exchanged again before steps this many times larger than any so far could use up the rest.
_SAFETY = 4
_FIRST_CHECKS = 2  # the warm-up steps, which show how large a step is
_GAP_WHILE_UNKNOWN = 50
_LONGEST_GAP = 10_000
# The total of FLOPs is unknown for a while whenever a step of a new kind waits to be observed.
_PATIENCE_WITH_FLOPS = 200


class Budget:
    """`steps` count from the start of this run. `totals` are the job's, and include the runs before it."""

    def __init__(self, limits: Mapping[str, float], totals: Totals, ranks: Ranks, messages: Messages) -> None:
        self.limits, self._ranks, self._messages = limits, ranks, messages
        self.is_reached = self._reached(totals)
        self.next_check = 1  # the step after which totals must be exchanged
        self._at_start = {name: totals.get(name, 0) for name in limits}
        self._last_known = {name: (0, total) for name, total in self._at_start.items() if total is not None}
        self._largest_step = dict.fromkeys(limits, 0.0)
        for name, total in self._at_start.items():
            if total is None:
                self.report_unknown(name)

    def check(self, totals: Totals, steps: int) -> None:
        """Every rank must call it after each exchange. All follow rank 0, whatever has failed on one of them."""
        gap = self._messages.attempt("Keeping to stop_at", self._steps_until_next_check, totals, steps)
        gap = self._ranks.from_rank_zero(_GAP_WHILE_UNKNOWN if gap is None else gap)
        self.is_reached, self.next_check = gap == 0, steps + gap

    def _steps_until_next_check(self, totals: Totals, steps: int) -> int:
        """0 if a budget has been reached."""
        if self._reached(totals):
            return 0
        gap = min(self._safe_steps(name, totals.get(name), steps) for name in self.limits)
        return 1 if steps < _FIRST_CHECKS else max(int(min(gap, _LONGEST_GAP)), 1)

    def steps_left(self, totals: Totals, steps: int) -> float:
        """At the mean pace of this run."""
        left = math.inf
        for name, limit in self.limits.items():
            total, at_start = totals.get(name), self._at_start[name]
            if total is not None and at_start is not None and total > at_start:
                left = min(left, math.ceil(max(limit - total, 0) * steps / (total - at_start)))
        return left

    def report_unknown(self, name: str) -> None:
        cause = f"the total of {name} is unknown, so nothing but the loop's own limits will end this run"
        self._messages.say(f"stop_at[{name!r}] cannot be kept", cause)

    def _reached(self, totals: Totals) -> bool:
        return any((totals.get(name) or 0) >= limit for name, limit in self.limits.items())

    def _safe_steps(self, name: str, total: float | None, steps: int) -> float:
        last_steps, last_total = self._last_known.get(name, (0, 0))
        if total is None:
            may_come_back = name == "flops" and last_steps > 0 and steps - last_steps < _PATIENCE_WITH_FLOPS
            if not may_come_back:
                if steps >= _FIRST_CHECKS:
                    self.report_unknown(name)
                return _GAP_WHILE_UNKNOWN
            total = last_total + self._largest_step[name] * (steps - last_steps)
        elif steps > last_steps:
            self._largest_step[name] = max(self._largest_step[name], (total - last_total) / (steps - last_steps))
            self._last_known[name] = steps, total
        if not self._largest_step[name]:
            return min(steps, _GAP_WHILE_UNKNOWN)
        return (self.limits[name] - total) / (_SAFETY * self._largest_step[name])
