"""Decides which micro-batches to observe. Everything here counts micro-batches, whatever the accumulation."""

from collections.abc import Callable

from lightning_throughput.flops.predict.pace import Pace

_FIRST_LOOKS = 2  # they fall in the warm-up, and so cost no measured step

# FLOPs are checked again at growing intervals. Primes do not keep time with a model's own cycles.
_FIRST_CHECK, _LONGEST_GAP = 53, 4099
# In a survey all layers are probed, and nothing is observed. They are frequent at first, since the first looks may
# have agreed by chance in a model that does a random amount of work in its middle.
_EARLY_SURVEYS, SURVEY_GAP = (2, 3, 4, 5, 7, 11, 17, 29, 41), 61

# So many observations are allowed whatever they cost, since without them there would be no FLOPs at all.
_GUARANTEED_AT_FIRST, _GUARANTEED_IN_ALL, _BATCHES_TO_EARN_ONE = 12, 16, 100
# Further ones may add this share to the run's time, taking a run to be at least so many micro-batches long.
_TIME_BUDGET, _SHORTEST_BUDGETED_RUN = 0.007, 2000
# Each also takes a step out of the rates, so their number is limited too.
_MOST_AT_FIRST, _BATCHES_TO_EARN_ANOTHER = 32, 200

_FRUITLESS_SEARCHES = 3  # before looking for an unusual step is left to the time budget


class Schedule:
    def __init__(self, host_seconds: Callable[[], float]) -> None:
        self.batches = 0
        self.quiet_until = 0  # before this batch, one whose cost is settled is neither observed nor surveyed
        self.observed = 0
        self.last_observed = -_LONGEST_GAP
        self.pace = Pace()
        self._now = host_seconds
        self._next_check = _FIRST_CHECK
        self._wanted_at = self._last_unusual = -1
        self._searches_left = _FRUITLESS_SEARCHES
        self._is_searching = self._is_checking_pace = False
        self._next_pace_look = 0
        self._began = self._observation_began = host_seconds()
        self._first_timed_batch = 0
        self._observation_seconds: list[float] = []

    @property
    def is_survey(self) -> bool:
        return self.batches == self._next_survey()

    @property
    def is_late_survey(self) -> bool:
        return self.batches > _EARLY_SURVEYS[-1] and self.is_survey

    def is_due(self, is_needed: bool) -> bool:
        """`is_needed`: the cost model cannot speak for this batch."""
        self._is_searching = self._is_checking_pace = False
        if self.observed < _FIRST_LOOKS and self.batches < _FIRST_CHECK:
            return True
        if self.batches >= self._next_check:
            self._next_check = self.batches + min(7 * self.batches + 2, _LONGEST_GAP)
            self._searches_left = max(self._searches_left, 1)
            if self.last_observed < self.batches - min(self.batches * 3 // 4, _LONGEST_GAP // 2):
                return True
        if is_needed:
            return self.can_afford_one()
        if self.batches == self._wanted_at:
            self._is_searching = True
            return self.can_afford_one() if self._searches_left else self._has_time_to_spare()
        if self.pace.change and self.batches >= self._next_pace_look and self.can_afford_one():
            self._is_checking_pace = True
            return True
        return False

    def can_afford_one(self) -> bool:
        guaranteed = min(_GUARANTEED_AT_FIRST + self.batches // _BATCHES_TO_EARN_ONE, _GUARANTEED_IN_ALL)
        return self.observed < guaranteed or self._has_time_to_spare()

    def begin_observation(self) -> None:
        self._observation_began = self._now()

    def end_observation(self, showed_something_new: bool, compiled: bool) -> None:
        if self.observed < _FIRST_LOOKS or compiled:  # such a batch is slow in any case, so we time from here
            self._began, self._first_timed_batch = self._now() - sum(self._observation_seconds), self.batches
        else:
            self._observation_seconds.append(self._now() - self._observation_began)
        self.observed += 1
        self.last_observed = self.batches
        self.pace.start_afresh()
        if self._is_checking_pace and not showed_something_new:  # a busy machine would ask again and again
            self._next_pace_look = self.batches + min(self.batches, _LONGEST_GAP)
        if self._is_searching and not showed_something_new:
            self._searches_left = max(self._searches_left - 1, 0)

    def want_next(self) -> None:
        self._wanted_at = self.batches + 1

    def want_soon(self) -> None:
        """Between batches."""
        self._wanted_at = self.quiet_until = self.batches

    def note_unusual_batch(self, has_flops: bool) -> None:
        """Look at the next batch or, if there have been others like this one, at the next of their cycle."""
        if not has_flops and self.observed < _GUARANTEED_AT_FIRST:  # one that comes at random takes several tries
            self._searches_left = max(self._searches_left, 1)
        gap = self.batches - self._last_unusual if self._last_unusual >= 0 else 1
        self._wanted_at, self._last_unusual = self.batches + gap, self.batches

    def end_batch(self) -> None:
        """Quiet batches need only add to `batches`."""
        self.batches += 1
        self._is_searching = self._is_checking_pace = False
        due = [self._next_check, self._next_survey()]
        if self._wanted_at >= self.batches:
            due.append(self._wanted_at)
        if self.pace.change:
            due.append(self._next_pace_look)
        self.quiet_until = min(due) if self.observed >= _FIRST_LOOKS else 0

    def note_paces(self, seconds_per_flop: list[float]) -> None:
        """One for each step."""
        self.pace.note(seconds_per_flop, self.batches)
        if self.pace.change:
            self.quiet_until = min(self.quiet_until, self._next_pace_look)

    def _next_survey(self) -> int:
        if self.batches <= _EARLY_SURVEYS[-1]:
            return min(batch for batch in _EARLY_SURVEYS if batch >= self.batches)
        return self.batches + SURVEY_GAP - 1 - self.batches % SURVEY_GAP

    def _has_time_to_spare(self) -> bool:
        if self.observed >= _MOST_AT_FIRST + self.batches // _BATCHES_TO_EARN_ANOTHER:
            return False
        observed = self._observation_seconds
        plain_batches = self.batches - self._first_timed_batch - len(observed)
        if plain_batches <= 0 or not observed:
            return not observed
        batch_seconds = (self._now() - self._began - sum(observed)) / plain_batches
        extra_seconds = (sum(observed) / len(observed) - batch_seconds) * (len(observed) + 1)
        return extra_seconds <= _TIME_BUDGET * batch_seconds * max(self.batches, _SHORTEST_BUDGETED_RUN)
