"""Tells which ranks were given the same data, from checksums of each rank's first batch."""

import math
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from lightning_throughput.counting import snapshot
from lightning_throughput.counting.fields import Batch

_SAMPLED_ELEMENTS = 4096
_SAMPLED_FIELDS = 16


class Checksums:
    """Of this rank's first batch, and of what the model received of it. NaN until they are known."""

    def __init__(self, world_size: int) -> None:
        self.wants_batch = self.wants_model_input = world_size > 1
        self.batch = self.model_input = self.input_share = math.nan
        self._batch_elements = 0

    def add_batch(self, parts: Sequence[Batch]) -> None:
        self.wants_batch = False
        values = [value for part in parts for value in part.values if value is not None][:_SAMPLED_FIELDS]
        if values:
            self.batch = zlib.crc32(b"".join(map(_sample_bytes, values)))
            self._batch_elements = max(math.prod(getattr(value, "shape", ())) for value in values)

    def add_model_input(self, sample: Any, elements: int) -> None:
        self.wants_model_input = False
        if sample is not None and self._batch_elements:
            self.model_input = zlib.crc32(_sample_bytes(sample))
            self.input_share = elements / self._batch_elements


def sample_of(array: Any) -> Any:
    """Some thousand elements from all over it."""
    flat = array.reshape(-1)
    return flat[:: len(flat) // _SAMPLED_ELEMENTS + 1]


def _sample_bytes(value: Any) -> bytes:
    if isinstance(value, torch.Tensor) and value.layout is not torch.strided:
        return b""
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return repr(value.shape).encode() + snapshot.read_now(sample_of(value)).tobytes()
    return repr([item[:256] if isinstance(item, (str, list)) else item for item in value[:16]]).encode()


class _RankChecksums(Protocol):
    @property
    def batch_checksum(self) -> float: ...
    @property
    def input_checksum(self) -> float: ...
    @property
    def input_share(self) -> float: ...


class Sharing(NamedTuple):
    ranks_per_batch: float  # that count one batch between them
    ranks_per_input: float  # whose models get the same input, as under tensor parallelism
    ranks_repeat_each_other: bool = False  # data-parallel ranks run the same batch


def find_sharing(ranks: Sequence[_RankChecksums], ranks_per_batch: int) -> Sharing:
    """`ranks_per_batch` is what the framework knows of. It does not know of context parallelism done by hand."""
    if any(math.isnan(rank.batch_checksum) for rank in ranks):
        return Sharing(ranks_per_batch, ranks_per_batch)
    batches = Counter(rank.batch_checksum for rank in ranks)
    group_size = len(ranks) / len(batches)
    if set(batches.values()) == {group_size} and not any(math.isnan(rank.input_checksum) for rank in ranks):
        pieces = len({rank.input_checksum for rank in ranks}) / len(batches)
        # A piece may be a little off its share: a row is padded to split evenly, or loses its last token.
        if pieces > 1 and all(math.isclose(rank.input_share * pieces, 1, rel_tol=0.25) for rank in ranks):
            return Sharing(group_size, group_size / pieces)
    return Sharing(ranks_per_batch, ranks_per_batch, ranks_repeat_each_other=group_size >= 2 * ranks_per_batch)
