"""Ties an observed step's work to its grids of tokens, to price windows, documents and padding at every step."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from lightning_throughput.counting.grid import Grid
from lightning_throughput.flops.trace.masks import from_first_column
from lightning_throughput.flops.trace.work import CAUSAL, FULL, Attention, Band, Work, document_lengths


class Cost(NamedTuple):
    """The FLOPs of one micro-batch."""

    model: float
    palm: float  # with fused attention as a full square
    recompute: float = 0
    spared_by_precision: float = 0  # an FP8 FLOP takes as long as half of one in 16 bits, and so spares half


class _Separator(NamedTuple):
    """The token that marks documents in a batch that names none."""

    token: int
    ends_document: bool


class _Confinement(NamedTuple):
    """What keeps some attention calls from seeing all earlier tokens."""

    grid: int
    dropped_columns: int  # 1 if the model drops the grid's last
    band: Band
    documents: bool | _Separator


@dataclass
class _FlopsPerPair:
    model: float = 0.0
    recompute: float = 0.0


class _GridPair(NamedTuple):
    queries: int
    keys: int
    band: Band


class RowCosts:
    """`cost` prices attention as if no window or document confined it, which makes it a polynomial in the shapes.

    `with_savings` then takes off what they spare in one batch.
    """

    def __init__(
        self, works: list[Work], recomputed: list[Work], grids: list[Grid], speedup: Callable[[int], float]
    ) -> None:
        self.follows_batch = True  # False if attention keeps to documents that we cannot find in the batch
        self.has_attention = any(work.attention for work in works)
        self._confined: dict[_Confinement, _FlopsPerPair] = defaultdict(_FlopsPerPair)
        self._per_position = [0.0] * len(grids)
        self._per_pair: dict[_GridPair, float] = defaultdict(float)
        self._is_only_text = not any(work.convolution for work in works)
        self._found: dict[Any, _Confinement | None] = {}
        model = palm = spared = 0.0
        for work in works:
            flops, call = self._unconfined(work, grids, is_recomputed=False)
            model += flops
            palm += call.square_flops if call else flops
            spared += work.flops * (1 - 1 / speedup(work.bits))
            self._share_out(work, call, grids)
        recompute = sum(self._unconfined(work, grids, is_recomputed=True)[0] for work in recomputed)
        self.cost = Cost(model, palm, recompute, spared)
        self.attention_share = sum(work.flops for work in works if work.attention) / max(model, 1)
        self.needs_documents = any(confinement.documents for confinement in self._confined)
        has_windows = any(confinement.band != confinement.band.without_window() for confinement in self._confined)
        # A short or unpacked batch hides what a longer one shows.
        self.insight = self.needs_documents, has_windows, len({grid.width for grid in grids})
        self._found.clear()

    def with_savings(self, cost: Cost, grids: list[Grid]) -> Cost:
        if not self._confined or not cost.model or len(grids) != len(self._per_position):
            return cost
        model, recompute = cost.model, cost.recompute
        for confinement, per_pair in self._confined.items():
            grid, band = grids[confinement.grid], confinement.band
            width = grid.width - confinement.dropped_columns
            starts = _starts(grid, confinement.documents)
            if starts is None:
                pairs = grid.rows * band.pairs(width)
            else:
                pairs = sum(map(band.pairs, document_lengths(from_first_column(starts)[:, :width])))
            spared_pairs = grid.rows * band.without_window().pairs(width) - pairs
            model -= per_pair.model * spared_pairs
            recompute -= per_pair.recompute * spared_pairs
        return cost._replace(model=model, recompute=max(recompute, 0))

    def padding(self, grids: list[Grid]) -> float | None:
        """What the batch cost beyond its rows at their real lengths. None if its grids are not like those observed."""
        if len(grids) != len(self._per_position):
            return None
        flops = 0.0
        for per_position, grid in zip(self._per_position, grids):
            flops += per_position * (grid.rows * grid.width - grid.tokens)
        for pair, per_pair in self._per_pair.items():
            flops += per_pair * _padded_pairs(grids[pair.queries], grids[pair.keys], pair)
        return flops

    def _unconfined(self, work: Work, grids: list[Grid], is_recomputed: bool) -> tuple[float, Attention | None]:
        call = work.attention
        if call is None:
            return work.flops, None
        starts = call.pattern.starts
        key = call.rows, call.queries, call.pattern.band, None if starts is None else starts.tobytes()
        if key not in self._found:
            self._found[key] = self._confinement(call, grids)
        confinement = self._found[key]
        if confinement is None:
            return work.flops, call
        if is_recomputed:
            self._confined[confinement].recompute += call.flops_per_pair
        else:
            self._confined[confinement].model += call.flops_per_pair
        grid = grids[confinement.grid]
        width = grid.width - confinement.dropped_columns
        flops = call.flops_per_pair * grid.rows * confinement.band.without_window().pairs(width)
        return flops, call._replace(rows=grid.rows, queries=width, keys=width)

    def _confinement(self, call: Attention, grids: list[Grid]) -> _Confinement | None:
        band, starts = call.pattern.band, call.pattern.starts
        if band is None or call.queries != call.keys or (starts is None and band in (FULL, CAUSAL)):
            return None
        for number, grid in enumerate(grids):
            dropped = grid.width - call.queries
            if call.unpadded and starts is not None:
                documents = grid.rows if grid.starts is None else grid.starts.sum()
                if call.queries <= grid.rows * grid.width and starts.sum() == documents:
                    return _Confinement(number, 0, band, grid.starts is not None)
                is_flattened = call.queries == grid.rows * grid.width
                if is_flattened and (separator := _separator(grid.ids, starts.reshape(grid.rows, -1))):
                    return _Confinement(number, 0, band, separator)
            elif call.rows == grid.rows and dropped in (0, 1):
                if starts is None:
                    return _Confinement(number, dropped, band, False)
                if grid.starts is not None and (from_first_column(grid.starts)[:, : call.keys] == starts).all():
                    return _Confinement(number, dropped, band, True)
                if separator := _separator(grid.ids, starts):
                    return _Confinement(number, dropped, band, separator)
        self.follows_batch &= starts is None
        return None

    def _share_out(self, work: Work, call: Attention | None, grids: list[Grid]) -> None:
        """Find the grid whose positions, or pairs of positions, this work grows with."""
        if pairs := _grid_pairs(work, call, grids):
            for pair in pairs:
                queries, keys = grids[pair.queries], grids[pair.keys]
                in_a_row = pair.band.pairs(queries.width) if pair.queries == pair.keys else queries.width * keys.width
                self._per_pair[pair] += work.flops / len(pairs) / max(queries.rows * in_a_row, 1)
            return
        sizes = {*work.extents[1:], work.extents[0] * work.extents[1]} if len(work.extents) > 1 else set()
        matching = [i for i, grid in enumerate(grids) if sizes & {grid.rows * grid.width, grid.rows * (grid.width - 1)}]
        if not matching and self._is_only_text:
            matching = list(range(len(grids)))
        positions = sum(grids[i].rows * grids[i].width for i in matching)
        for i in matching:
            self._per_position[i] += work.flops / max(positions, 1)


def _grid_pairs(work: Work, call: Attention | None, grids: list[Grid]) -> list[_GridPair]:
    def grids_of(size: int) -> list[int]:
        return [i for i, grid in enumerate(grids) if grid.width - size in (0, 1)]

    if call:
        queries, keys, band = grids_of(call.queries), grids_of(call.keys), call.pattern.band or FULL
    elif len(work.extents) == 4 and work.extents[0] > 1 and not work.convolution:  # attention written out
        sides = [found for size in work.extents[1:] if (found := grids_of(size))]
        if len(sides) < 2:
            return []
        queries, keys, band = sides[0], sides[-1], FULL
    else:
        return []
    if queries == keys:
        return [_GridPair(grid, grid, band) for grid in queries]
    return [_GridPair(query_grid, key_grid, band) for query_grid in queries for key_grid in keys]


def _padded_pairs(queries: Grid, keys: Grid, pair: _GridPair) -> float:
    """The pairs of positions of which at least one is padding."""
    query_lengths = queries.lengths or [queries.width] * queries.rows
    if pair.queries != pair.keys or pair.band == FULL:
        key_lengths = keys.lengths or [keys.width] * keys.rows
        return queries.rows * queries.width * keys.width - sum(map(mul, query_lengths, key_lengths))
    if pair.band == CAUSAL:  # by far the most usual, and quicker this way
        real = (sum(map(mul, query_lengths, query_lengths)) + sum(query_lengths)) / 2
        return queries.rows * queries.width * (queries.width + 1) / 2 - real
    return queries.rows * pair.band.pairs(queries.width) - sum(map(pair.band.pairs, query_lengths))


def _separator(ids: np.ndarray | None, starts: np.ndarray) -> _Separator | None:
    if ids is None or len(ids) != len(starts):
        return None
    found = []
    for ends_document, marks in ((True, ids[:, : starts.shape[1] - 1]), (False, ids[:, 1 : starts.shape[1]])):
        tokens = marks[starts[:, 1:]]
        if tokens.size and np.array_equal(marks == tokens[0], starts[:, 1:]):
            found.append(_Separator(int(tokens[0]), ends_document))
    if len(found) > 1:  # any token beside a lone boundary would fit, so ask the ends of the rows
        found = [rule for rule in found if (ids[:, -1 if rule.ends_document else 0] == rule.token).any()]
    return found[0] if found else None


def _starts(grid: Grid, documents: bool | _Separator) -> np.ndarray | None:
    if not isinstance(documents, _Separator):
        return grid.starts if documents else None
    if grid.ids is None:
        return None
    marks = grid.ids == documents.token
    starts = np.ones_like(marks)
    starts[:, 1:] = marks[:, :-1] if documents.ends_document else marks[:, 1:]
    return starts
