"""Notices a lasting change in the time that a predicted FLOP takes, which may be work that no probe sees."""

from statistics import median
from typing import NamedTuple

_BLOCK = 16  # steps, whose median is compared. A change must last for two blocks
_CHANGE = 1.25


class PaceChange(NamedTuple):
    since_batch: int
    is_slower: bool


class Pace:
    def __init__(self) -> None:
        self.change: PaceChange | None = None
        self._usual: float | None = None
        self._suspected: PaceChange | None = None
        self._last_block: list[float] = []
        self._unjudged: list[float] = []
        self._batches = 0

    def start_afresh(self) -> None:
        self._usual = self._suspected = self.change = None

    def note(self, seconds_per_flop: list[float], batches: int) -> None:
        """Takes a value for each step since the last call. `batches` have run in all."""
        batches_per_step = round((batches - self._batches) / max(len(seconds_per_flop), 1))
        self._batches = batches
        self._unjudged += seconds_per_flop
        while len(self._unjudged) >= _BLOCK:
            block, self._unjudged = self._unjudged[:_BLOCK], self._unjudged[_BLOCK:]
            pace = median(block)
            if self._usual is None:
                self._usual = pace
            elif not _differ(pace, self._usual):
                self._suspected = None
            elif self._suspected:
                self.change = self.change or self._suspected
            else:
                steps_since = len(self._unjudged) + sum(_differ(one, self._usual) for one in self._last_block + block)
                self._suspected = PaceChange(batches - steps_since * batches_per_step, pace > self._usual)
            self._last_block = block


def _differ(pace: float, usual: float) -> bool:
    return not usual / _CHANGE <= pace <= usual * _CHANGE
