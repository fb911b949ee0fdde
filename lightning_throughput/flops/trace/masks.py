"""Reads the pattern behind an attention mask: causal, windowed, confined to documents, or none of these."""

import math

import numpy as np

from lightning_throughput.flops.trace.tiles import Scan
from lightning_throughput.flops.trace.work import FULL, Band, Pattern, document_lengths


def pattern_of(scan: Scan, rows: int, packed: bool) -> Pattern:
    """Padding does not lower the price, since it comes off in `useful_mfu`. `packed`: the batch names documents."""
    count, first, last, sees_self, viewers = scan
    queries, keys = count.shape[1], viewers.shape[1]
    copies = rows / len(count)
    as_it_is = Pattern(float(count.sum()) * copies, None)
    if all(_is_constant(values, count > 0) for values in (count, first, last)) and not (packed and count.min() == 0):
        return Pattern(rows * queries * keys, FULL)
    if queries != keys:
        return as_it_is
    # To keep softmax finite, a padded query may be let see itself alone, or everything.
    sees_all = count == keys
    seen_by_others = viewers > sees_all.sum(1, keepdims=True) + (sees_self & ~sees_all)
    real = sees_self & (seen_by_others | (~sees_all & ((count > 1) | packed)))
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
