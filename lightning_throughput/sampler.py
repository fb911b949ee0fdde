"""A sampler that removes padding by batching similar lengths."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from lightning_throughput._torch.distributed import tensor_parallel_size
from lightning_throughput.options import check_integer

_log = logging.getLogger(__name__)
_JITTER = 0.004  # lengths this close may change places, so that batches differ from epoch to epoch


@dataclass(frozen=True)
class SamplerStats:
    """For this rank's batches of the current epoch, in their order. Lengths are first cut to `max_length`."""

    padding_per_batch: np.ndarray  # tokens that padding to the batch's longest adds
    truncation_per_batch: np.ndarray  # tokens that truncating to its shortest would remove
    cut_per_batch: np.ndarray  # tokens past `max_length`

    @property
    def padding_tokens(self) -> int:
        return int(self.padding_per_batch.sum())

    @property
    def truncation_tokens(self) -> int:
        return int(self.truncation_per_batch.sum())

    @property
    def cut_tokens(self) -> int:
        return int(self.cut_per_batch.sum())


class LengthAwareSampler(DistributedSampler[int]):
    """For `DataLoader(dataset, batch_size=n, sampler=LengthAwareSampler(lengths, n))`.

    It is a `DistributedSampler` so that Lightning leaves it alone, and does not wrap and reshuffle it.

    Args:
        lengths: The length of each sample.
        batch_size: The DataLoader's.
        shuffle: If false, indices come sorted by length, shortest first.
        seed: With the epoch, it decides the order. It must be the same on all ranks.
        max_length: Where the collator cuts samples, if it does.
        num_replicas: With `rank`, the data-parallel size and place. By default, those of the running job.
    """

    def __init__(
        self,
        lengths: Sequence[int] | np.ndarray | torch.Tensor,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        max_length: int | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        check_integer("batch_size", batch_size, least=1)
        check_integer("seed", seed, least=0)
        if max_length is not None:
            check_integer("max_length", max_length, least=1)
        if (num_replicas, rank) != (None, None):
            check_integer("rank", rank, least=0)
            check_integer("num_replicas", num_replicas, least=(rank or 0) + 1)
        self._full_lengths = _checked(lengths)
        self.lengths = self._full_lengths.clip(max=max_length) if max_length else self._full_lengths
        self.batch_size, self.shuffle, self.seed, self.drop_last = int(batch_size), shuffle, seed, False
        self._place = None if num_replicas is None or rank is None else (num_replicas, rank)
        self.epoch = 0
        self._epoch_is_set = self._iterated = False

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self._place[0] if self._place else _place_in_job()[0]

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self._place[1] if self._place else _place_in_job()[1]

    def set_epoch(self, epoch: int) -> None:
        """Lightning calls this. Where nothing does, each pass is a new epoch."""
        self.epoch, self._epoch_is_set = epoch, True

    def __len__(self) -> int:
        rounds, shares = self._split()
        return rounds * self.batch_size + shares[self.rank]

    def __iter__(self) -> Iterator[int]:
        self.epoch += self._iterated and not self._epoch_is_set
        self._iterated = True
        order = self._order()
        if self.batch_size > 1 and _log.isEnabledFor(logging.DEBUG):
            self._log_stats(self._stats(order))
        for start in range(0, len(order), 2**16):
            yield from order[start : start + 2**16].tolist()

    @property
    def stats(self) -> SamplerStats:
        return self._stats(self._order())

    def _split(self) -> tuple[int, list[int]]:
        """How many full batches each rank has, and the size of each rank's last one."""
        ranks = self.num_replicas
        rounds, rest = divmod(len(self.lengths), self.batch_size * ranks)
        share, larger = divmod(rest, ranks)
        # Ranks must agree on whether there is a last batch and, for drop_last=True, on whether it is full.
        if larger and share in (0, self.batch_size - 1):
            share, larger = share + 1, 0
        return rounds, [share + (rank < larger) for rank in range(ranks)]

    def _order(self) -> np.ndarray:
        """Neighbours in the sorted order form a batch, and neighbouring batches run together, one on each rank."""
        ranks, rank, (rounds, shares) = self.num_replicas, self.rank, self._split()
        count, in_rounds = len(self.lengths), rounds * ranks * self.batch_size
        turns = np.arange(rounds)
        if self.shuffle:
            random = np.random.default_rng([self.seed, self.epoch])
            by_length = np.argsort((self.lengths + 1) * random.uniform(1, 1 + _JITTER, count))
            rest_at = int(random.integers(rounds + 1)) * ranks * self.batch_size
            random.shuffle(turns)
        else:
            by_length, rest_at = np.argsort(self.lengths, kind="stable"), in_rounds
        rest = slice(rest_at, rest_at + count - in_rounds)
        batches = np.delete(by_length, rest).reshape(rounds, ranks, self.batch_size)
        last = np.resize(by_length[rest], sum(shares))[sum(shares[:rank]) :][: shares[rank]]
        # Ranks take turns at the longest batch of a round.
        return np.concatenate([batches[turns, (rank + turns) % ranks].ravel(), last])

    def _stats(self, order: np.ndarray) -> SamplerStats:
        lengths, starts = self.lengths[order], np.arange(0, len(order), self.batch_size)
        sizes, tokens = np.diff(starts, append=len(order)), np.add.reduceat(lengths, starts)
        return SamplerStats(
            np.maximum.reduceat(lengths, starts) * sizes - tokens,
            tokens - np.minimum.reduceat(lengths, starts) * sizes,
            np.add.reduceat(self._full_lengths[order], starts) - tokens,
        )

    def _log_stats(self, stats: SamplerStats) -> None:
        message = "%s %d: padding adds %d tokens, truncation would remove %d, max_length cuts %d"
        for number, figures in enumerate(zip(*vars(stats).values())):
            _log.debug(message, "Batch", number, *figures)
        _log.debug(message, "Epoch", self.epoch, stats.padding_tokens, stats.truncation_tokens, stats.cut_tokens)


def _place_in_job() -> tuple[int, int]:
    """Tensor-parallel ranks are neighbours that must get the same batches, so they count as one."""
    if not (dist.is_available() and dist.is_initialized()):
        return 1, 0
    sharing = tensor_parallel_size()
    return dist.get_world_size() // sharing, dist.get_rank() // sharing


def _checked(lengths: Sequence[int] | np.ndarray | torch.Tensor) -> np.ndarray:
    try:
        array = np.asarray(list(lengths) if isinstance(lengths, Iterator) else lengths)
    except ValueError as error:
        raise ValueError("lengths must hold one number for each sample, not the samples themselves") from error
    if array.ndim != 1:
        raise ValueError(f"lengths must be a flat sequence with one number for each sample, not of shape {array.shape}")
    if not array.size:
        raise ValueError("lengths is empty: it needs one number for each sample")
    if array.dtype.kind not in "iu":
        raise TypeError(f"lengths must be integers, not {array.dtype.name} values")
    if array.min() < 0:
        raise ValueError(f"lengths must not be negative, but lengths[{array.argmin()}] is {array.min()}")
    return array.astype(np.int64)
