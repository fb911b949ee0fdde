"""What a rank records, a row a step, and how the records of all ranks become one with a single sum.

NaN means unknown, and stays so through every sum. Rows are plain lists: between two training steps the caches are
cold, and each NumPy call then costs as much as adding a thousand numbers.
"""

import math
from collections.abc import Sequence
from itertools import chain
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
STEPS, LEFT_OUT = COLUMN["steps"], COLUMN["left_out"]
DATA_WAIT, FORWARD, BACKWARD, OPTIMIZER, OTHER, WARMUP, VALIDATION, CHECKPOINT = range(len(FIELDS) - 8, len(FIELDS))
WORK = slice(COLUMN[COUNTS[0]], DATA_WAIT)
TRAINING = slice(DATA_WAIT, WARMUP)

Row = list[float]


class RankState(NamedTuple):
    peak: float = math.nan
    memory_bytes: float = math.nan
    watts: float = math.nan
    joules: float = math.nan
    throttle_loss: float = math.nan


class JobRecord(NamedTuple):
    rows: list[Row]  # summed over ranks
    ranks: list[RankState]
    # [3, ranks, steps], if there are several ranks: each one's fetch time, its time before backward, and its FLOPs,
    # those in FP8 weighted by their higher peak.
    lanes: np.ndarray | None = None


def sum_rows(rows: Sequence[Row]) -> Row:
    return list(map(sum, zip(*rows))) or [0.0] * len(FIELDS)


def book_as_warmup(row: Row) -> None:
    row[WARMUP] += sum(row[TRAINING])
    row[TRAINING] = [0.0] * len(TRAINING_PHASES)


class Ledger:
    """The rows since the last exchange. Past `limit` steps, neighbours share a row, so memory stays flat."""

    def __init__(self, world_size: int) -> None:
        self._limit = 512 if world_size <= 512 else 64
        self._clear()

    def _clear(self) -> None:
        self.rows: list[Row] = []
        self._steps, self._stride = 0, 1

    def add(self, rows: list[Row]) -> None:
        for step, row in enumerate(rows, self._steps):
            self.rows.append(sum_rows([self.rows.pop(), row]) if step % self._stride else row)
            if len(self.rows) > self._limit:
                self.rows = [sum_rows(self.rows[start : start + 2]) for start in range(0, len(self.rows), 2)]
                self._stride *= 2
        self._steps += len(rows)

    def take(self, steps: int) -> list[Row]:
        """How many rows depends on `steps` alone, which all ranks share. If steps went missing, all is unknown."""
        rows, stride = self.rows, 1
        if steps != self._steps:
            while steps > self._limit * stride:
                stride *= 2
            rows = [[math.nan] * len(FIELDS) for _ in range(0, steps, stride)]
        self._clear()
        return rows


def one_second_and_the_rest(rows: list[Row]) -> list[Row]:
    """For evaluation, where ranks do not keep step: a mean second of this rank's measured work, so that the job's rate
    is the sum of the ranks' own, and a row that is left out of the rates but makes the totals whole.
    """
    measured = sum_rows([row for row in rows if is_measured(row)])
    seconds = sum(measured[TRAINING])
    second = [value / (seconds or 1) for value in measured]
    rest = [total - value for total, value in zip(sum_rows(rows), second)]
    second[LEFT_OUT], rest[LEFT_OUT] = not seconds, True
    return [second, rest]


def is_measured(row: Row) -> bool:
    return row[LEFT_OUT] == 0 and row[STEPS] > 0


def pack(rows: list[Row], state: RankState, rank: int, world_size: int) -> np.ndarray:
    """Each rank writes what is its own into its own slot and leaves zeros elsewhere, so one sum carries both."""
    column, scale = (COLUMN["flops"], 1.0) if math.isnan(state.peak) else (COLUMN["mfu"], state.peak)
    own = [
        *state,
        *[row[DATA_WAIT] for row in rows],
        *[row[OTHER] + row[DATA_WAIT] + row[FORWARD] for row in rows],
        *[row[column] * scale for row in rows],
    ]
    shared = len(rows) * len(FIELDS)
    payload = np.zeros(shared + world_size * len(own))
    payload[:shared] = list(chain.from_iterable(rows))
    payload[shared + rank * len(own) :][: len(own)] = own
    return payload


def unpack(payload: np.ndarray, steps: int, world_size: int) -> JobRecord:
    shared, state = steps * len(FIELDS), len(RankState._fields)
    slots = payload[shared:].reshape(world_size, -1)
    return JobRecord(
        payload[:shared].reshape(steps, len(FIELDS)).tolist(),
        list(map(RankState._make, slots[:, :state].tolist())),
        slots[:, state:].reshape(world_size, 3, steps).swapaxes(0, 1),
    )
