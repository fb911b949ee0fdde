"""Lays records out as one array of numbers, so that a single sum over ranks carries them. Only this file has columns.

The array has a row for each record, which all ranks add to. After the rows comes a slot for each rank, in which that
rank writes what is its own and all others write zeros.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_throughput.engine.records import Flops, Phase, RankState, StepRecord
from lightning_throughput.units import Unit

_PHASES = tuple(Phase)


class RankTimes(NamedTuple):
    """What tells who waited for whom. Each array is [ranks, records]."""

    fetch_seconds: np.ndarray
    seconds_before_backward: np.ndarray
    load: np.ndarray  # FLOPs, with those of a faster precision weighted down


class JobRecords(NamedTuple):
    """What all ranks have reported."""

    records: list[StepRecord]  # summed over ranks
    ranks: list[RankState]
    times: RankTimes | None = None  # None on one rank


class Packing:
    def __init__(self, units: Sequence[Unit], world_size: int) -> None:
        self._names = [unit.name for unit in units]
        self._world_size = world_size
        self._row_size = 2 + 2 * len(units) + len(Flops._fields) + len(_PHASES)

    def size(self, records: int) -> int:
        return records * self._row_size + self._world_size * self._slot_size(records)

    def pack(self, records: Sequence[StepRecord], state: RankState, rank: int) -> np.ndarray:
        payload = np.zeros(self.size(len(records)))
        rows, slots = self._split(payload, len(records))
        if records:
            rows[:] = [self._row(record) for record in records]
        slots[rank] = [
            *state,
            *[record.seconds_in(Phase.DATA_WAIT) for record in records],
            *[_seconds_before_backward(record) for record in records],
            *[_load(record.flops, state.peak_flops) for record in records],
        ]
        return payload

    def unpack(self, payload: np.ndarray, records: int) -> JobRecords:
        rows, slots = self._split(payload, records)
        states, times = np.split(slots, [len(RankState._fields)], axis=1)
        return JobRecords(
            [self._record(row) for row in rows.tolist()],
            [RankState._make(state) for state in states.tolist()],
            RankTimes._make(np.split(times, len(RankTimes._fields), axis=1)),
        )

    def _slot_size(self, records: int) -> int:
        return len(RankState._fields) + len(RankTimes._fields) * records

    def _split(self, payload: np.ndarray, records: int) -> tuple[np.ndarray, np.ndarray]:
        end_of_rows = records * self._row_size
        rows = payload[:end_of_rows].reshape(records, self._row_size)
        return rows, payload[end_of_rows:].reshape(self._world_size, -1)

    def _row(self, record: StepRecord) -> list[float]:
        return [
            record.steps,
            record.left_out,
            *[record.counts.get(name, 0) for name in self._names],
            *[name in record.counts for name in self._names],  # tells a count of zero from one that does not apply
            *record.flops,
            *[record.seconds.get(phase, 0.0) for phase in _PHASES],
        ]

    def _record(self, row: list[float]) -> StepRecord:
        """Reads the columns in the order in which `_row` wrote them."""
        columns = iter(row)
        steps, left_out = next(columns), next(columns)
        counts = dict(zip(self._names, columns))
        applies = dict(zip(self._names, columns))
        flops = Flops._make([next(columns) for _ in Flops._fields])
        seconds = {phase: spent for phase, spent in zip(_PHASES, columns) if spent}
        counts = {name: count for name, count in counts.items() if applies[name]}
        return StepRecord(counts, flops, seconds, steps, left_out != 0)


def _seconds_before_backward(record: StepRecord) -> float:
    return record.seconds_in(Phase.OTHER) + record.seconds_in(Phase.DATA_WAIT) + record.seconds_in(Phase.FORWARD)


def _load(flops: Flops, peak_flops: float) -> float:
    return flops.model if math.isnan(peak_flops) else flops.model_sec_at_peak * peak_flops
