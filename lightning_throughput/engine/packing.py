"""Lays records out as one array of numbers, so that a single sum over ranks carries them. Only this file has columns.

The array has a row for each record, which all ranks add to. After the rows comes a slot for each rank, in which that
rank writes what is its own and all others write zeros.
"""

import math
from collections.abc import Sequence
from itertools import compress, repeat
from typing import NamedTuple

import numpy as np

from lightning_throughput.engine.records import Flops, Phase, RankState, StepRecord
from lightning_throughput.units import Unit

_PHASES = tuple(Phase)
_BEFORE_BACKWARD = (Phase.OTHER, Phase.DATA_WAIT, Phase.FORWARD)
_TIMES_OF_A_RANK = 3  # for each record


class RankTimes(NamedTuple):
    """What tells who waited for whom. The last axis of each array is that of the measured records."""

    # For each rank:
    fetch_seconds: np.ndarray
    seconds_before_backward: np.ndarray
    load: np.ndarray  # FLOPs, with those of a faster precision weighted down
    # The mean over ranks:
    forward_seconds: np.ndarray
    backward_seconds: np.ndarray


class JobRecords(NamedTuple):
    """What all ranks have reported."""

    records: list[StepRecord]  # summed over ranks. Measured steps that know the same figures may be one record
    ranks: list[RankState]
    times: RankTimes | None = None  # None on one rank


class Packing:
    """The device is idle while this runs, so it works by column and not by step."""

    def __init__(self, units: Sequence[Unit], world_size: int) -> None:
        self._names = [unit.name for unit in units]
        self._world_size = world_size
        # A column `applies` tells a count of zero from one that does not apply.
        self._row_type = np.dtype(
            [
                ("steps", float),
                ("left_out", float),
                ("counts", float, (len(units),)),
                ("applies", float, (len(units),)),
                ("flops", [(name, float) for name in Flops._fields]),
                ("seconds", [(phase.value, float) for phase in _PHASES]),
            ]
        )
        self._row_size = self._row_type.itemsize // np.dtype(float).itemsize

    def size(self, records: int) -> int:
        return records * self._row_size + self._world_size * (len(RankState._fields) + _TIMES_OF_A_RANK * records)

    def pack(self, records: Sequence[StepRecord], state: RankState, rank: int) -> np.ndarray:
        payload = np.zeros(self.size(len(records)))
        rows, slots = self._split(payload, len(records))
        if records:
            rows[:] = list(map(self._row, records))
        columns = self._by_name(rows)
        seconds, flops = columns["seconds"], columns["flops"]
        before_backward = sum(seconds[phase.value] for phase in _BEFORE_BACKWARD)
        load = flops["model"] if math.isnan(state.peak_flops) else flops["model_sec_at_peak"] * state.peak_flops
        slots[rank] = np.concatenate([state, seconds[Phase.DATA_WAIT.value], before_backward, load])
        return payload

    def unpack(self, payload: np.ndarray, records: int) -> JobRecords:
        rows, slots = self._split(payload, records)
        columns = self._by_name(rows)
        is_measured = (columns["steps"] > 0) & (columns["left_out"] == 0)
        states, own_times = slots[:, : len(RankState._fields)], slots[:, len(RankState._fields) :]
        fetch, before_backward, load = own_times.reshape(len(slots), _TIMES_OF_A_RANK, records).swapaxes(0, 1)
        seconds = columns["seconds"][is_measured]
        times = RankTimes(
            fetch[:, is_measured],
            before_backward[:, is_measured],
            load[:, is_measured],
            seconds[Phase.FORWARD.value] / self._world_size,
            seconds[Phase.BACKWARD.value] / self._world_size,
        )
        merged = self._by_name(_with_alike_rows_merged(rows, is_measured))
        return JobRecords(list(map(self._record, merged)), list(map(RankState._make, states.tolist())), times)

    def _split(self, payload: np.ndarray, records: int) -> tuple[np.ndarray, np.ndarray]:
        end_of_rows = records * self._row_size
        rows = payload[:end_of_rows].reshape(records, self._row_size)
        return rows, payload[end_of_rows:].reshape(self._world_size, -1)

    def _by_name(self, rows: np.ndarray) -> np.ndarray:
        return rows.reshape(-1).view(self._row_type)

    def _row(self, record: StepRecord) -> list[float]:
        """In the order of `_row_type`."""
        return [
            record.steps,
            record.left_out,
            *map(record.counts.get, self._names, repeat(0)),
            *map(record.counts.__contains__, self._names),
            *record.flops,
            *map(record.seconds.get, _PHASES, repeat(0.0)),
        ]

    def _record(self, row: np.void) -> StepRecord:
        counts = dict(compress(zip(self._names, row["counts"].tolist()), row["applies"]))
        seconds = {phase: spent for phase, spent in zip(_PHASES, row["seconds"].tolist()) if spent}
        return StepRecord(
            counts, Flops._make(row["flops"].tolist()), seconds, float(row["steps"]), bool(row["left_out"])
        )


def _with_alike_rows_merged(rows: np.ndarray, is_measured: np.ndarray) -> np.ndarray:
    """Adds up the measured rows that know the same figures as the last of them."""
    if not is_measured.any():
        return rows
    is_unknown = np.isnan(rows)
    is_alike = is_measured & (is_unknown == is_unknown[is_measured][-1]).all(1)
    return np.concatenate([rows[is_alike].sum(0, keepdims=True), rows[~is_alike]])
