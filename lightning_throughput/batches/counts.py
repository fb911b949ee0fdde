"""From a batch to its counts, in three stages: take hold of it, read it on its device, and add up on the host."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from lightning_throughput.batches.entries import Signature, take_apart
from lightning_throughput.batches.layout import Layout, find_layout
from lightning_throughput.batches.reading import Grid, Reading
from lightning_throughput.batches.text import Hints

Count = int | float | torch.Tensor


class BatchCounts(NamedTuple):
    """The size of one batch on one rank. A count may be a tensor on the device: it is not read until a log step."""

    samples: Count
    tokens: Count | None = None
    padding_tokens: Count | None = None
    loss_tokens: Count | None = None
    frames: Count | None = None


UNKNOWN = BatchCounts(math.nan, math.nan, math.nan, math.nan, math.nan)


class Batch(NamedTuple):
    """Holds the tensors themselves, so that a step may pop or overwrite the entries of its container."""

    layout: Layout
    grids: list[Grid]
    graph_indices: list[Any]


class Counter:
    def __init__(self, hints: Hints, ignore_index: int, pad_token_id: int | None) -> None:
        self._hints, self._ignore_index, self._pad_token_id = hints, ignore_index, pad_token_id
        self._layout_of = lru_cache(maxsize=512)(self._find_layout)

    def hold(self, parts: list[Any]) -> Batch:
        signature, values = take_apart(parts)
        layout = self._layout_of(signature)
        grids = [Grid(text, values, self._pad_token_id) for text in layout.texts]
        return Batch(layout, grids, [values[position] for position in layout.graph_indices])

    def read(self, batch: Batch) -> list[Sequence[Any]]:
        """One `Reading` for each grid, then one value for each graph index."""
        readings: list[Sequence[Any]] = [grid.read(self._ignore_index) for grid in batch.grids]
        return readings + [(index.max(),) for index in batch.graph_indices] if batch.graph_indices else readings

    def _find_layout(self, signature: Signature) -> Layout:
        # (x, y) of [3, T, F] each looks like two pictures. A batch of the same form but another size settles it.
        if len(signature) == 2 and len({shape[:1] for _, shape, _ in signature}) == 1:
            path, shape, _ = signature[0]
            if len(path) == 2 and len(shape) == 3 and shape[0] not in (1, 3, 4) and shape[2] != 3:
                self._hints = replace(self._hints, stacked=True)
        return find_layout(signature, self._hints)


def add_up(layout: Layout, readings: list[Any]) -> BatchCounts:
    """`readings` are those of `Counter.read`, once they are on the host."""
    samples, frames = layout.samples, layout.frames
    tokens = padding = loss_tokens = None
    for text, reading in zip(layout.texts, readings):
        lengths, mask_tops, documents, scored, scored_first, copied, top_label = reading
        numbered = mask_tops is not None and len(mask_tops) and max(mask_tops.tolist()) > 1
        if numbered and text.mask_kind == "unsure":
            return BatchCounts(samples + text.rows, math.nan, math.nan, math.nan, frames)
        if text.rows_are_samples:
            samples += int(mask_tops.sum()) if numbered else text.rows if documents is None else int(documents)
        if not text.is_target:
            positions = text.rows * text.width
            real = positions if lengths is None else sum(lengths.tolist())
            tokens, padding = (tokens or 0) + real, (padding or 0) + positions - real
        if scored is not None and not _are_classes(top_label, scored, text.rows * text.width):
            loss_tokens = (loss_tokens or 0) + int(scored - scored_first if copied == scored else scored)
    for (last_graph,) in readings[len(layout.texts) :]:
        samples += int(last_graph) + 1
    counts = BatchCounts(samples, tokens, padding, loss_tokens, frames)
    if layout.doubts:
        unknown = [*layout.doubts, *(("padding_tokens", "loss_tokens") if "tokens" in layout.doubts else ())]
        return counts._replace(**dict.fromkeys(unknown, math.nan))
    return counts


def _are_classes(top_label: Any, scored: int, positions: int) -> bool:
    return top_label is not None and top_label <= 1 and scored == positions


def row_lengths(layout: Layout, readings: list[Reading]) -> list[list[int] | None]:
    """The real length of each row of each grid, or None for a grid that marks no padding."""
    return [None if reading[0] is None else reading[0].tolist() for reading in readings[: len(layout.texts)]]
