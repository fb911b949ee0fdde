"""From a batch to its counts, in three stages: take hold of it, read it on its device, and add up on the host."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from lightning_throughput.batches.entries import Signature, take_apart
from lightning_throughput.batches.layout import Layout, find_layout
from lightning_throughput.batches.reading import Grid, Values
from lightning_throughput.batches.text import Hints

Count = int | float | torch.Tensor
Lengths = list[list[int] | None]  # the real length of each row of each grid; None for a grid that marks no padding

_SMALL_BATCH = 2**15  # elements; a larger one is read at once, not copied


class BatchCounts(NamedTuple):
    """The size of one batch on one rank. A count may be a tensor on the device: it is not read until a log step."""

    samples: Count
    tokens: Count | None = None
    padding_tokens: Count | None = None
    loss_tokens: Count | None = None
    frames: Count | None = None


UNKNOWN = BatchCounts(math.nan, math.nan, math.nan, math.nan, math.nan)


@dataclass(slots=True)
class Batch:
    """Holds the tensors themselves, so that a step may pop or overwrite the entries of its container."""

    layout: Layout
    values: Values
    depth: int = 0  # if set, each value stacks this many batches along a new first axis

    @property
    def grids(self) -> list[Grid]:
        return [Grid(text, self.values, self.layout.pad_token_id, self.depth) for text in self.layout.texts]

    def read(self, ignore_index: int) -> list[Iterable[Sequence[Any]]]:
        """A `Reading` for each grid, then the last graph of each node index: each of them for every batch in turn."""
        readings: list[Iterable[Sequence[Any]]] = [grid.read(ignore_index) for grid in self.grids]
        for position in self.layout.graph_indices:
            readings.append([(self.values[position].max(),)])
        return readings


class Counter:
    def __init__(self, hints: Hints, pad_token_id: int | None) -> None:
        self._hints, self._pad_token_id = hints, pad_token_id
        self._layout_of = lru_cache(maxsize=512)(self._find_layout)

    def hold(self, parts: list[Any]) -> Batch:
        signature, values = take_apart(parts)
        return Batch(self._layout_of(signature), values)

    def _find_layout(self, signature: Signature) -> Layout:
        # (x, y) of [3, T, F] each looks like two pictures. A batch of the same form but another size settles it.
        if len(signature) == 2 and len({shape[:1] for _, shape, _ in signature}) == 1:
            path, shape, _ = signature[0]
            if len(path) == 2 and len(shape) == 3 and shape[0] not in (1, 3, 4) and shape[2] != 3:
                self._hints = replace(self._hints, stacked=True)
        layout = find_layout(signature, self._hints)
        layout.pad_token_id, layout.inputs = self._pad_token_id, [*layout.graph_indices]
        for text in layout.texts:
            ids = text.ids if text.may_copy_ids or self._pad_token_id is not None else None
            needed = ids, text.mask, text.labels, text.loss_mask, text.documents
            layout.inputs += [position for position in needed if position is not None]
        layout.input_size = 1 + sum(math.prod(signature[position][1]) for position in layout.inputs)
        dtypes = [signature[position][2] for position in layout.inputs]  # floats may hold on to an autograd graph
        integer_tensors = all(isinstance(dtype, torch.dtype) and not dtype.is_floating_point for dtype in dtypes)
        layout.worth_copying = integer_tensors and layout.input_size <= _SMALL_BATCH
        by_rows = all(text.mask_kind != "square" and text.documents_kind != "boundaries" for text in layout.texts)
        layout.stacks = by_rows and not layout.graph_indices
        return layout


def add_up(layout: Layout, readings: Iterator[Any]) -> tuple[Sequence[Any], Lengths]:
    """Takes one batch's readings, once they are on the host. The counts are in the order of `BatchCounts`."""
    samples = layout.samples
    tokens = padding = loss_tokens = None
    unsure, all_lengths = False, []
    for text in layout.texts:
        lengths, unmasked, tops, documents, scored, scored_first, copied, top_label = next(readings)
        lengths, positions = None if lengths is None else lengths.tolist(), text.rows * text.width
        real = positions if lengths is None else sum(lengths)
        if unmasked is not None and unmasked != real:  # the mask is not all 0 and 1: it numbers its documents
            real, documents, unsure = int(unmasked), tops.sum(), unsure or text.mask_kind == "unsure"
            lengths = [real / text.rows] * text.rows
        all_lengths.append(lengths)
        if text.rows_are_samples:
            samples += text.rows if documents is None or unsure else int(documents)
        if not text.is_target:
            tokens, padding = (tokens or 0) + real, (padding or 0) + positions - real
        if scored is not None and not (top_label is not None and top_label <= 1 and scored == positions):  # classes
            loss_tokens = (loss_tokens or 0) + int(scored) - (int(scored_first) if copied == scored else 0)
    for _ in layout.graph_indices:
        samples += int(next(readings)[0]) + 1
    counts = samples, tokens, padding, loss_tokens, layout.frames
    if layout.doubts or unsure:
        unknown = [*layout.doubts, *(BatchCounts._fields[1:4] if unsure or "tokens" in layout.doubts else ())]
        return BatchCounts(*counts)._replace(**dict.fromkeys(unknown, math.nan)), all_lengths
    return counts, all_lengths
