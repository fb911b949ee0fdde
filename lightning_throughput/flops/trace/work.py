"""What one operator did."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Band(NamedTuple):
    """How many positions before and after itself a query may see."""

    left: float = math.inf
    right: float = math.inf

    def pairs(self, length: int) -> float:
        """Query-key pairs in one document."""
        return length + _reach(length, self.left) + _reach(length, self.right)

    def without_window(self) -> "Band":
        return CAUSAL if self.right == 0 else FULL


FULL, CAUSAL = Band(), Band(right=0)


def _reach(length: int, limit: float) -> float:
    """The sum of min(i, limit) over the positions i of a document."""
    ramp = min(length, limit + 1)
    return ramp * (ramp - 1) / 2 + (length - ramp) * (ramp - 1)


class Pattern(NamedTuple):
    """Which pairs an attention call covers."""

    pairs: float  # in all rows, for one head
    band: Band | None  # None if the mask follows no rule that we know
    starts: np.ndarray | None = None  # [rows, width], true where a document starts, if attention keeps within them


class Attention(NamedTuple):
    rows: int
    queries: int
    keys: int
    flops_per_pair: float  # over all heads
    pattern: Pattern
    unpadded: bool = False  # a variable-length kernel, which takes all sequences as one row

    @property
    def square_flops(self) -> float:
        return self.flops_per_pair * self.rows * self.queries * self.keys


class Work(NamedTuple):
    """One matmul, convolution, attention call or transform."""

    flops: float
    extents: tuple[int, ...] = ()  # a matmul's (batch, m, k, n), or a convolution's batch and spatial sizes
    convolution: bool = False
    attention: Attention | None = None
    bits: int = 16  # of the operands
    recurrent: bool = False  # a fused LSTM or GRU
    tensor_cores: bool = True  # false where 16 bits would not help: FFTs, complex and sparse matmuls


class Passes(NamedTuple):
    """The work of one call of an `autograd.Function`. Only the first counts unless its backward runs."""

    forward: Sequence[Work]
    backward: Sequence[Work]
    recomputed: Sequence[Work] = ()  # in backward


class HiddenWorkError(Exception):
    """Work that ran but cannot be priced. The message names it."""


def document_lengths(starts: np.ndarray) -> list[int]:
    return np.diff(np.append(np.flatnonzero(starts), starts.size)).tolist()
