"""The padding of audio and other float sequences, from the lengths or the mask beside them."""

import re
from typing import Any, NamedTuple

import numpy as np

from lightning_throughput.counting import snapshot
from lightning_throughput.counting.fields import Field
from lightning_throughput.counting.names import LENGTHS_NAME
from lightning_throughput.units import Counts

_MASK_NAME = re.compile(r"^((attention|attn|input|audio|wav|src|source|feature_attention)_)?mask$|pad\w*_mask$")
_OF_THE_TARGET = re.compile("label|target|tgt|text|token|decoder")
_SHORTEST_UNNAMED = 32  # below this, unnamed lengths cannot be told from class labels


class PaddedSequence(NamedTuple):
    marker: Field
    kind: str  # "mask", "inverted mask", "lengths" or "relative lengths"
    axes: tuple[int, ...]  # of the signal, one of which is time


def find_padded_sequence(fields: list[Field]) -> PaddedSequence | None:
    signal = next((field for field in fields if field.kind == "float" and 2 <= field.ndim <= 4), None)
    if signal is None:
        return None
    rows, axes = signal.shape[0], signal.shape[1:]
    others = [f for f in fields if f.is_array and f is not signal and not _OF_THE_TARGET.search(f.name)]
    for field in others:
        if _MASK_NAME.search(field.name) and field.ndim == 2 and field.shape[0] == rows and field.shape[1] in axes:
            return PaddedSequence(field, "inverted mask" if "pad" in field.name else "mask", field.shape[1:])
    for field in others:
        if field.shape == (rows,) and LENGTHS_NAME.search(field.name):
            return PaddedSequence(field, "lengths" if field.kind == "int" else "relative lengths", axes)
    for field in others:
        if field.shape == (rows,) and field.kind == "int" and not field.name and max(axes) >= _SHORTEST_UNNAMED:
            return PaddedSequence(field, "lengths", axes)
    return None


class SequenceReading(NamedTuple):
    sequence: PaddedSequence
    lengths: snapshot.Slot
    is_trimmed: bool  # the step cuts the batch to its longest row


class SequenceEvidence:
    """What observed steps have shown of whether the padding runs."""

    def __init__(self) -> None:
        self._is_trimmed = self._is_packed = False
        self._unnamed_are_lengths: bool | None = None

    def learn(
        self, sequence: PaddedSequence, values: list[Any], first_inputs: list[tuple[int, ...]], is_packed: bool
    ) -> None:
        self._is_packed = is_packed
        longest = int(_lengths(sequence, snapshot.read_now(_marker(sequence, values))).max())
        if not sequence.marker.name:
            # Class labels are int[rows] too, but their largest is not the length of an axis, batch after batch.
            is_padded_to_longest = longest >= _SHORTEST_UNNAMED and longest in sequence.axes
            self._unnamed_are_lengths = is_padded_to_longest and self._unnamed_are_lengths is not False
        if longest not in sequence.axes:
            self._is_trimmed = any(longest in shape[1:] for shape in first_inputs)

    def read(
        self, wanted: snapshot.Wanted, sequence: PaddedSequence | None, values: list[Any]
    ) -> list[SequenceReading]:
        if sequence is None or self._is_packed or not (sequence.marker.name or self._unnamed_are_lengths):
            return []
        return [SequenceReading(sequence, wanted.slot_for(_marker(sequence, values)), self._is_trimmed)]


def count_time_steps(reading: SequenceReading) -> Counts:
    lengths = _lengths(reading.sequence, reading.lengths.array)
    longest = int(lengths.max(initial=0))
    widths = [size for size in reading.sequence.axes if size >= longest]
    if not widths:
        return {}
    real = int(lengths.sum())
    positions = len(lengths) * (longest if reading.is_trimmed else min(widths))
    return {"time_steps": real, "padding_time_steps": positions - real}


def _marker(sequence: PaddedSequence, values: list[Any]) -> Any:
    """A mask over audio samples is large, so it is reduced where it lies."""
    marker = values[sequence.marker.position]
    if "mask" not in sequence.kind:
        return marker
    return (marker > 0.5 if sequence.marker.kind == "float" else marker).sum(-1)


def _lengths(sequence: PaddedSequence, lengths: np.ndarray) -> np.ndarray:
    if sequence.kind == "inverted mask":
        return sequence.axes[0] - lengths
    if sequence.kind == "relative lengths" and lengths.max(initial=0) <= 1:
        return np.rint(lengths * max(sequence.axes))
    return lengths
