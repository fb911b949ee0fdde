"""Brings the records of all ranks together. Whatever has failed on this rank, it still takes its part."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_throughput.counting.sharing import find_sharing
from lightning_throughput.engine.history import History
from lightning_throughput.engine.interval import Interval, for_the_job, reduce_records
from lightning_throughput.engine.packing import JobRecords, Packing
from lightning_throughput.engine.ranks import Ranks
from lightning_throughput.engine.records import NO_FLOPS, RankState, StepRecord
from lightning_throughput.messages import Messages
from lightning_throughput.units import Counts, Totals, add_counts


class Exchange:
    """`ranks_per_batch` is how many ranks the framework gives the same batch, as under tensor parallelism."""

    def __init__(self, ranks: Ranks, history: History, ranks_per_batch: int, messages: Messages) -> None:
        self._ranks, self._history, self._messages = ranks, history, messages
        self._ranks_per_batch = ranks_per_batch
        self._packing = Packing(history.units, ranks.world_size)

    def share(self, records: list[StepRecord], state: RankState) -> Interval | None:
        """One collective, whose result goes into the history."""
        if self._ranks.world_size == 1:
            return self._messages.attempt("Adding up steps", self._add, JobRecords(records, [state]))
        payload = self._messages.attempt("Adding up steps", self._packing.pack, records, state, self._ranks.rank)
        if payload is None:
            payload = np.full(self._packing.size(len(records)), math.nan)
        summed = self._ranks.sum(payload)
        return self._messages.attempt("Adding up steps", lambda: self._add(self._packing.unpack(summed, len(records))))

    def totals_now(self, unshared: StepRecord, state: RankState) -> Totals:
        """The totals with what each rank has not shared yet. It goes through the store, and leaves no trace."""
        own = {"counts": unshared.counts, "steps": unshared.steps, "states": [state]}
        job = self._ranks.meet("checkpoint", own, _add_up)
        if job is None:
            self._messages.say("A checkpoint holds the totals of the last log step", "not every rank came to save it")
            return self._history.totals
        states = [RankState(*values) for values in job["states"]]
        summed = StepRecord(job["counts"], NO_FLOPS, {}, job["steps"])
        return self._history.totals_with(for_the_job(summed, len(states), self._copies(states)), states)

    def all_ranks_are_at(self, step: int) -> bool:
        return bool(self._ranks.meet("end", step, lambda steps: len(set(steps)) == 1))

    def _add(self, job: JobRecords) -> Interval:
        interval = reduce_records(job, self._copies(job.ranks))
        self._history.add(interval, job.ranks)
        return interval

    def _copies(self, states: Sequence[RankState]) -> dict[str, float]:
        sharing = find_sharing(states, self._ranks_per_batch)
        if sharing.ranks_repeat_each_other:
            self._messages.say(
                "Ranks were given identical data",
                "each rank's copy is counted, but the model learns no more than from one. An iterable data set must "
                "shard itself by rank",
            )
        return {
            unit.name: sharing.ranks_per_input if unit.follows_model else sharing.ranks_per_batch
            for unit in self._history.units
        }


def _add_up(parts: list[dict[str, Any]]) -> dict[str, Any]:
    counts: Counts = {}
    for part in parts:
        add_counts(counts, part["counts"])
    states = [state for part in parts for state in part["states"]]
    return {"counts": counts, "steps": sum(part["steps"] for part in parts), "states": states}
