"""Proposes which lengths or mask mark the padding of audio and other float sequences, and counts by one of them."""

import math
import re
from collections.abc import Hashable, Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from lightning_throughput.counting import snapshot
from lightning_throughput.counting.fields import PLAIN_LIST, Field
from lightning_throughput.counting.names import LENGTHS_NAME
from lightning_throughput.units import Counts

_MASK_NAME = re.compile(r"^((attention|attn|input|audio|wav|src|source|feature_attention)_)?mask$|pad\w*_mask$")
_OF_THE_TARGET = re.compile("label|target|tgt|text|token|decoder|^y($|_)")
_MAX_PROPOSALS = 12


class Marking(Enum):
    MASK = auto()
    INVERTED_MASK = auto()  # true on padding
    LENGTHS = auto()
    RELATIVE_LENGTHS = auto()  # as shares of the width


class PaddedSequence(NamedTuple):
    signal: Field
    marker: Field
    marking: Marking
    time_axes: tuple[int, ...]  # of the signal. One of them is time
    is_named: bool  # the marker's name alone would make us believe it

    @property
    def key(self) -> Hashable:
        """The same from batch to batch."""
        return self.signal.pattern, self.marker.position, self.marker.name, self.marking

    @property
    def is_mask(self) -> bool:
        return self.marking in (Marking.MASK, Marking.INVERTED_MASK)

    @property
    def widths(self) -> list[int]:
        return [self.signal.shape[axis] for axis in self.time_axes]

    def mask_in(self, values: list[Any]) -> Any:
        """As [rows, width] of booleans."""
        mask = values[self.marker.position].reshape(self.marker.shape[0], -1)
        if self.time_axes == (0,) and self.marker.shape[:2] == self.signal.shape[:2]:
            mask = mask.T
        if self.marker.kind == "bool":
            return mask
        return mask > 0.5 if self.marker.kind == "float" else mask != 0

    def marker_in(self, values: list[Any]) -> Any:
        """A number for each row. A mask over audio samples is large, so it is reduced where it lies."""
        if self.is_mask:
            return self.mask_in(values).sum(-1)
        marker = values[self.marker.position]
        return np.array(marker) if self.marker.kind == PLAIN_LIST else marker

    def lengths(self, marker: np.ndarray) -> np.ndarray:
        marker = marker.reshape(-1)
        if self.marking is Marking.INVERTED_MASK:
            return self.widths[0] - marker
        if self.marking is Marking.RELATIVE_LENGTHS and marker.max(initial=0) <= 1:
            return np.rint(marker * max(self.widths))
        return marker


def propose_sequences(fields: list[Field], samples: float) -> list[PaddedSequence]:
    """The likeliest come first. The signal is the batch's first float tensor, or its largest."""
    floats = [field for field in fields if field.kind == "float" and 2 <= field.ndim <= 5]
    if not floats:
        return []
    proposals = []
    for signal in dict.fromkeys([floats[0], max(floats, key=lambda field: math.prod(field.shape))]):
        is_picture = signal.ndim == 4 and signal.shape[1] == 3
        is_time_first = signal.shape[1] == samples != signal.shape[0]
        for marker in fields:
            if marker is not signal:
                found = _proposals(signal, marker, is_time_first, may_be_named=signal is floats[0] and signal.ndim < 5)
                proposals += [proposal for proposal in found if proposal.is_named or not is_picture]
    proposals.sort(key=lambda proposal: (not proposal.is_named, not proposal.is_mask))
    return proposals[:_MAX_PROPOSALS]


def may_be_of_the_input(marker: Field) -> bool:
    return not _OF_THE_TARGET.search(marker.name)


def _proposals(signal: Field, marker: Field, is_time_first: bool, may_be_named: bool) -> Iterator[PaddedSequence]:
    rows = signal.shape[1 if is_time_first else 0]
    time_axes = (0,) if is_time_first else tuple(range(1, 3 if signal.ndim == 5 else signal.ndim))
    may_be_named = may_be_named and marker.is_array and may_be_of_the_input(marker)
    if marker.shape in ((rows,), (rows, 1)) and marker.kind in ("int", "float", PLAIN_LIST):
        marking = Marking.RELATIVE_LENGTHS if marker.kind == "float" else Marking.LENGTHS
        is_named = may_be_named and bool(LENGTHS_NAME.search(marker.name))
        yield PaddedSequence(signal, marker, marking, time_axes, is_named)
    elif marker.is_array and marker.ndim > 1:
        time_axes = tuple(axis for axis in time_axes if _is_mask_along(axis, signal, marker, rows))
        is_named = may_be_named and bool(_MASK_NAME.search(marker.name))
        usual = Marking.INVERTED_MASK if "pad" in marker.name else Marking.MASK
        for marking in (Marking.MASK, Marking.INVERTED_MASK) if time_axes else ():
            yield PaddedSequence(signal, marker, marking, time_axes, is_named and marking is usual)


def _is_mask_along(axis: int, signal: Field, marker: Field, rows: int) -> bool:
    """The rows come first, or stand where the signal's do. It may have further axes of size 1."""
    width = signal.shape[axis]
    has_rows = marker.shape[0] == rows or marker.shape[:2] == signal.shape[:2]
    return has_rows and width in marker.shape and math.prod(marker.shape) == rows * width


class SequenceReading(NamedTuple):
    sequence: PaddedSequence
    marker: snapshot.Slot
    is_trimmed: bool  # the step cuts the batch to its longest row


def count_time_steps(reading: SequenceReading) -> Counts:
    lengths = reading.sequence.lengths(reading.marker.array)
    if len(reading.sequence.time_axes) == 1:  # a collator may crop a row, and leave its length as it was
        lengths = lengths.clip(max=reading.sequence.widths[0])
    longest = int(lengths.max(initial=0))
    widths = [size for size in reading.sequence.widths if size >= longest]
    if not widths:
        return {}
    real = int(lengths.sum())
    positions = len(lengths) * (longest if reading.is_trimmed else min(widths))
    return {"time_steps": real, "padding_time_steps": positions - real}
