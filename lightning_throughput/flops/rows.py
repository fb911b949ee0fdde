"""Ties an observed step's work to the batch's token grids, to price windows, documents and padding at every step."""

from collections import defaultdict
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from lightning_throughput.batches.counts import Lengths
from lightning_throughput.batches.reading import Grid, on_host
from lightning_throughput.batches.text import Text
from lightning_throughput.flops.trace.masks import from_first_column
from lightning_throughput.flops.trace.work import CAUSAL, FULL, Attention, Band, Work, document_lengths


class Cost(NamedTuple):
    model: float
    palm: float  # with fused attention as a full square
    recompute: float = 0
    fp8: float = 0  # the part of `model` that ran in FP8


class _Separator(NamedTuple):
    """The token that marks documents in a batch that names none."""

    token: int
    ends_document: bool


class _Confinement(NamedTuple):
    grid: int
    shift: int  # 1 if the model drops the last column
    band: Band
    documents: bool | _Separator


class RowCosts:
    """`cost` prices attention as if no window or document confined it, which makes it a polynomial in the batch's
    dimensions. `savings` gives what comes off that for a batch.
    """

    def __init__(self, works: list[Work], recomputed: list[Work], grids: list[Grid]) -> None:
        self._confined: dict[_Confinement, list[float]] = defaultdict(lambda: [0.0, 0.0])  # FLOPs a pair, and again
        self._per_position = [0.0] * len(grids)
        self._per_pair: dict[tuple[int, int, Band], float] = defaultdict(float)
        self.follows_batch = True  # false if attention keeps to documents that we cannot find in the batch
        texts = [grid.text for grid in grids]
        self._only_text = not any(work.convolution for work in works)
        found: dict[Any, _Confinement | None] = {}
        totals, palm = [0.0, 0.0], 0.0
        for again, work in [(0, work) for work in works] + [(1, work) for work in recomputed]:
            flops = square = work.flops
            if call := work.attention:
                starts = call.pattern.starts
                key = call.rows, call.queries, call.pattern.band, None if starts is None else starts.tobytes()
                if key not in found:
                    found[key] = self._confinement(call, grids)
                if confinement := found[key]:
                    self._confined[confinement][again] += call.flops_per_pair
                    rows, width = texts[confinement.grid].rows, texts[confinement.grid].width - confinement.shift
                    call = call._replace(rows=rows, queries=width, keys=width)
                    flops = call.flops_per_pair * rows * confinement.band.without_window().pairs(width)
                square = call.square_flops
            totals[again] += flops
            if not again:
                palm += square
                self._share_out(work, call, texts)
        self.cost = Cost(totals[0], palm, totals[1], sum(work.flops for work in works if work.bits == 8))
        self.is_confined = bool(self._confined)
        self.needs_documents = any(confinement.documents for confinement in self._confined)
        windows = any(c.band != c.band.without_window() for c in self._confined)
        self.insight = self.needs_documents, windows, len({text.width for text in texts})

    def _confinement(self, call: Attention, grids: list[Grid]) -> _Confinement | None:
        band, starts = call.pattern.band, call.pattern.starts
        if band is None or call.queries != call.keys or (starts is None and band in (FULL, CAUSAL)):
            return None
        for number, grid in enumerate(grids):
            text, shift = grid.text, grid.text.width - call.queries
            declared = on_host(grid.document_starts()) if starts is not None else None
            if call.unpadded and starts is not None:
                expected = text.rows if declared is None else declared.sum()
                if call.queries <= text.rows * text.width and starts.sum() == expected:
                    return _Confinement(number, 0, band, declared is not None)
                flattened = call.queries == text.rows * text.width
                if flattened and (rule := _separator(on_host(grid.ids()), starts.reshape(text.rows, -1))):
                    return _Confinement(number, 0, band, rule)
            elif call.rows == text.rows and shift in (0, 1):
                if starts is None:
                    return _Confinement(number, shift, band, False)
                if declared is not None and (from_first_column(declared)[:, : call.keys] == starts).all():
                    return _Confinement(number, shift, band, True)
                if rule := _separator(on_host(grid.ids()), starts):
                    return _Confinement(number, shift, band, rule)
        self.follows_batch &= starts is None
        return None

    def _share_out(self, work: Work, call: Attention | None, texts: list[Text]) -> None:
        """Find the grid whose positions, or pairs of positions, this work grows with."""

        def grids_of(size: int) -> list[int]:
            return [i for i, text in enumerate(texts) if text.width - size in (0, 1)]

        pairs: list[tuple[int, int]] = []
        band = FULL
        if call:
            pairs, band = _grid_pairs(grids_of(call.queries), grids_of(call.keys)), call.pattern.band or FULL
        elif len(work.extents) == 4 and work.extents[0] > 1 and not work.convolution:  # attention written out
            widths = [grids for size in work.extents[1:] if (grids := grids_of(size))]
            pairs = _grid_pairs(widths[0], widths[-1]) if len(widths) > 1 else []
        for q, k in pairs:
            padded = texts[q].rows * (band.pairs(texts[q].width) if q == k else texts[q].width * texts[k].width)
            self._per_pair[q, k, band] += work.flops / len(pairs) / max(padded, 1)
        if pairs:
            return
        sizes = {*work.extents[1:], work.extents[0] * work.extents[1]} if len(work.extents) > 1 else set()
        matching = [i for i, t in enumerate(texts) if sizes & {t.rows * t.width, t.rows * (t.width - 1)}]
        matching = matching or (list(range(len(texts))) if self._only_text else [])
        positions = sum(texts[i].rows * texts[i].width for i in matching)
        for i in matching:
            self._per_position[i] += work.flops / max(positions, 1)

    def document_starts(self, grids: list[Grid]) -> list[Any]:
        """What `savings` needs of a batch, still on its device."""
        return [_starts(grids[c.grid], c.documents) if c.documents else None for c in self._confined]

    def savings(self, texts: list[Text], starts: list[Any]) -> tuple[float, float]:
        """Model and recomputed FLOPs that windows and documents spare."""
        model = recompute = 0.0
        for number, (confinement, (once, again)) in enumerate(self._confined.items()):
            text, band = texts[confinement.grid], confinement.band
            width = text.width - confinement.shift
            if number < len(starts) and starts[number] is not None:
                pairs = sum(map(band.pairs, document_lengths(from_first_column(starts[number])[:, :width])))
            else:
                pairs = text.rows * band.pairs(width)
            spared = text.rows * band.without_window().pairs(width) - pairs
            model, recompute = model + once * spared, recompute + again * spared
        return model, recompute

    def padding(self, texts: list[Text], lengths: Lengths) -> float:
        """What the batch cost beyond its rows at their real lengths."""
        real, flops = [], 0.0
        for unit, text, rows_given in zip(self._per_position, texts, lengths):
            real.append(rows_given or [text.width] * text.rows)
            flops += unit * (text.rows * text.width - sum(real[-1]))
        for (q, k, band), unit in self._per_pair.items() if flops else ():
            rows, width = texts[q].rows, texts[q].width
            if q != k or band == FULL:
                flops += unit * (rows * width * texts[k].width - sum(map(mul, real[q], real[k])))
            elif band == CAUSAL:
                flops += unit * (rows * width * (width + 1) - sum(map(mul, real[q], real[q])) - sum(real[q])) / 2
            else:
                flops += unit * (rows * band.pairs(width) - sum(map(band.pairs, real[q])))
        return flops


def _grid_pairs(queries: list[int], keys: list[int]) -> list[tuple[int, int]]:
    return [(q, q) for q in queries] if queries == keys else [(q, k) for q in queries for k in keys]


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


def _starts(grid: Grid, documents: bool | _Separator) -> Any:
    if not isinstance(documents, _Separator):
        return grid.document_starts()
    marks = grid.ids() == documents.token
    starts = marks | True
    starts[:, 1:] = marks[:, :-1] if documents.ends_document else marks[:, 1:]
    return starts
