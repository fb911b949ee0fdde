"""What a rank records, a row a step, and how the records of all ranks become one with a single sum.

NaN means unknown, and stays so through every sum.
"""

import math
from typing import NamedTuple

import numpy as np

COUNTS = ("samples", "tokens", "padding_tokens", "loss_tokens", "frames")
TRAINING_PHASES = ("data_wait", "forward", "backward", "optimizer", "other")
PAUSES = ("warmup", "validation", "checkpoint")
FIELDS = (
    *("steps", "left_out"),
    *COUNTS,
    *(f"has_{name}" for name in COUNTS),  # tells a count of zero from one that does not apply
    *("flops", "recompute_flops", "padding_flops"),
    *("mfu", "mfu_palm", "hfu", "useful_mfu"),  # the seconds that the work would take at this rank's peak
    *TRAINING_PHASES,
    *PAUSES,
)
COLUMN = {name: index for index, name in enumerate(FIELDS)}
DATA_WAIT, FORWARD, BACKWARD, OPTIMIZER, OTHER, WARMUP, VALIDATION, CHECKPOINT = range(len(FIELDS) - 8, len(FIELDS))
TRAINING = slice(DATA_WAIT, WARMUP)

_LANES = 3  # each rank's own fetch time, time before backward, and FLOPs


class RankState(NamedTuple):
    peak: float = math.nan
    memory_bytes: float = math.nan
    watts: float = math.nan
    joules: float = math.nan
    throttle_loss: float = math.nan


class JobRecord(NamedTuple):
    rows: np.ndarray  # [steps, FIELDS], summed over ranks
    fetch: np.ndarray  # [ranks, steps], like the next two
    lead: np.ndarray
    work: np.ndarray  # FLOPs, those in FP8 weighted by their higher peak
    ranks: RankState  # of arrays, [ranks]


class Ledger:
    """The rows since the last exchange. Past `limit` steps, neighbours share a row, so memory stays flat."""

    def __init__(self, world_size: int) -> None:
        self._limit = 512 if world_size <= 512 else 64
        self._clear()

    def _clear(self) -> None:
        self._rows = np.zeros((self._limit, len(FIELDS)))
        self._steps, self._stride = 0, 1

    def add(self, rows: np.ndarray) -> None:
        steps = self._steps + np.arange(len(rows))
        self._steps += len(rows)
        while self._steps > self._limit * self._stride:
            self._rows = np.concatenate([self._rows[0::2] + self._rows[1::2], np.zeros_like(self._rows[0::2])])
            self._stride *= 2
        if self._stride == 1:
            self._rows[steps] = rows
        else:
            np.add.at(self._rows, steps // self._stride, rows)

    def total(self) -> np.ndarray:
        return self._rows.sum(0)

    def take(self, steps: int) -> np.ndarray:
        """The shape depends on `steps` alone, which all ranks share. If steps went missing, all is unknown."""
        stride = 1
        while steps > self._limit * stride:
            stride *= 2
        rows = self._rows[: -(-steps // stride)]
        if steps != self._steps:
            rows[:] = math.nan
        self._clear()
        return rows


def one_second_and_the_rest(rows: np.ndarray) -> np.ndarray:
    """For evaluation, where ranks do not keep step: a mean second of this rank's measured work, so that the job's rate
    is the sum of the ranks' own, and a row that is left out of the rates but makes the totals whole.
    """
    measured = rows[(rows[:, COLUMN["left_out"]] == 0) & (rows[:, COLUMN["steps"]] > 0)].sum(0)
    seconds = measured[TRAINING].sum()
    second = measured / seconds if seconds else measured
    rest = rows.sum(0) - second
    second[COLUMN["left_out"]], rest[COLUMN["left_out"]] = not seconds, True
    return np.stack([second, rest])


def pack(rows: np.ndarray, state: RankState, rank: int, world_size: int) -> np.ndarray:
    """Each rank writes what is its own into its own slot and leaves zeros elsewhere, so one sum carries both."""
    slot = _LANES * len(rows) + len(state)
    payload = np.zeros(rows.size + world_size * slot)
    payload[: rows.size] = rows.ravel()
    work = rows[:, COLUMN["flops"]] if math.isnan(state.peak) else rows[:, COLUMN["mfu"]] * state.peak
    lead = rows[:, OTHER] + rows[:, DATA_WAIT] + rows[:, FORWARD]
    payload[rows.size + rank * slot :][:slot] = np.concatenate([rows[:, DATA_WAIT], lead, work, state])
    return payload


def unpack(payload: np.ndarray, steps: int, world_size: int) -> JobRecord:
    rows = payload[: steps * len(FIELDS)].reshape(steps, len(FIELDS))
    slots = payload[rows.size :].reshape(world_size, -1)
    fetch, lead, work = (slots[:, lane * steps : (lane + 1) * steps] for lane in range(_LANES))
    return JobRecord(rows, fetch, lead, work, RankState(*slots[:, _LANES * steps :].T))
