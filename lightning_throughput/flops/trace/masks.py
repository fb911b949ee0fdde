"""Reads the pattern behind an attention mask: causal, windowed, confined to documents, or none of these."""

import math
from collections.abc import Callable

import numpy as np
import torch

from lightning_throughput.flops.trace.work import FULL, Band, Pattern, document_lengths

Rows = Callable[[int, int], torch.Tensor]  # the allowed pairs of some queries, as bool[batch or 1, queries, keys]

_MASKED_BELOW = -9e3  # additive masks use -inf, the dtype's minimum or BERT's -10,000; position biases are far smaller


def allowed(mask: torch.Tensor) -> torch.Tensor:
    return mask if mask.dtype == torch.bool else mask > _MASKED_BELOW


def pattern_of(mask_rows: Rows, rows: int, queries: int, keys: int, packed: bool) -> Pattern:
    """Padding does not lower the price, since it comes off in `useful_mfu`. `packed`: the batch names documents."""
    count, first, last, sees_self, seen_by_others = _scan(mask_rows, rows, queries, keys)
    copies = rows / len(count)
    as_it_is = Pattern(float(count.sum()) * copies, None)
    if all(_is_constant(values, count > 0) for values in (count, first, last)) and not (packed and count.min() == 0):
        return Pattern(rows * queries * keys, FULL)
    if queries != keys:
        return as_it_is
    # To keep softmax finite, a padded query may be let see itself alone, or everything.
    real = sees_self & (seen_by_others | ((count < keys) & ((count > 1) | packed)))
    if not real.any():
        return as_it_is

    position = np.arange(keys)
    starts = real & (first >= position)
    ends = np.concatenate([starts[:, 1:], np.ones_like(starts[:, :1])], axis=1)
    real_so_far = np.pad(real.cumsum(1), ((0, 0), (1, 0)))
    document_first = np.maximum.accumulate(np.where(starts, position, 0), axis=1)
    document_last = np.minimum.accumulate(np.where(ends, position, keys)[:, ::-1], axis=1)[:, ::-1]

    def visible(band: Band) -> np.ndarray:
        low = np.maximum(document_first, position - min(band.left, keys)).astype(int)
        high = np.minimum(document_last, position + min(band.right, keys)).astype(int)
        return (np.take_along_axis(real_so_far, high + 1, 1) - np.take_along_axis(real_so_far, low, 1))[real]

    left, right = int((position - first)[real].max()), int((last - position)[real].max())
    bands = (Band(math.inf, math.inf if right else 0), Band(left, right))
    band = next((band for band in bands if np.array_equal(visible(band), count[real])), None)
    if band is None:
        return as_it_is
    if starts.sum(1).max() <= 1:
        return Pattern(rows * band.pairs(keys), band)
    starts = from_first_column(starts)
    return Pattern(sum(map(band.pairs, document_lengths(starts))) * copies, band, starts)


def from_first_column(starts: np.ndarray) -> np.ndarray:
    """Let padding on the left belong to the first document, as padding on the right belongs to the last."""
    starts = starts & (starts.cumsum(1) > 1)
    starts[:, 0] = True
    return starts


def _is_constant(values: np.ndarray, where: np.ndarray) -> bool:
    return bool((np.where(where, values, 0).max(1, keepdims=True) == values)[where].all())


def _scan(mask_rows: Rows, rows: int, queries: int, keys: int) -> list[np.ndarray]:
    """A few numbers for each query. It takes a sliver of the mask at a time, so that peak memory hardly moves."""
    elements = min(max(rows * queries * keys // 64, 2**13), 2**24)
    step = max(1, elements // (rows * keys))
    pieces, seen_by_others = [], None
    for start in range(0, queries, step):
        piece = mask_rows(start, min(start + step, queries)).to(torch.uint8)
        count = piece.sum(-1, dtype=torch.int32)
        first, last = piece.argmax(-1), keys - 1 - piece.flip(-1).argmax(-1)
        sees_self = piece.diagonal(start, -2, -1).clone() if queries == keys else count
        pieces.append(torch.stack([count.long(), first, last, sees_self.long()]))
        others = piece * (count < keys).unsqueeze(-1)
        others.diagonal(start, -2, -1).zero_()
        seen_by_others = others.amax(1) if seen_by_others is None else seen_by_others | others.amax(1)
    assert seen_by_others is not None
    count, first, last, sees_self = torch.cat(pieces, -1).cpu()
    return [count.numpy(), first.numpy(), last.numpy(), sees_self.bool().numpy(), seen_by_others.bool().cpu().numpy()]
