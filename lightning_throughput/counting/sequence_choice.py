"""Chooses what marks a float sequence's padding, by the values of observed batches and by what the model ran."""

from collections import Counter
from collections.abc import Hashable, Iterable
from enum import Enum, auto
from typing import Any

import numpy as np
import torch

from lightning_throughput.counting import snapshot
from lightning_throughput.counting.sequences import Marking, PaddedSequence, SequenceReading, may_be_of_the_input
from lightning_throughput.counting.witness import Witness

_SHORTEST_UNNAMED = 32  # below this, unnamed lengths cannot be told from class labels


class _Padding(Enum):
    """What the step does with it."""

    RUNS = auto()
    IS_TRIMMED = auto()  # to the longest row
    IS_DROPPED = auto()  # or the rows are cut in some way that we cannot follow


class SequenceChoice:
    def __init__(self) -> None:
        self._time_axes: dict[Hashable, int] = {}  # of the proposals that a signal's own padding has confirmed
        self._spans_width: dict[Hashable, bool] = {}  # the longest row was as long as an axis, in every observed batch
        self._verdicts: Counter[Hashable] = Counter()  # observed batches that it could describe, less the others
        self._padding = _Padding.RUNS

    def learn(self, proposals: list[PaddedSequence], values: list[Any], witness: Witness) -> None:
        """This waits for the device."""
        for proposal in proposals:
            is_ruled_out = self._verdicts[proposal.key] < 0 and not proposal.is_named
            if not is_ruled_out and proposal.key not in self._time_axes:
                self._check(proposal, values)
        if chosen := self._choose(proposals):
            lengths = chosen.lengths(snapshot.read_now(chosen.marker_in(values))).clip(max=max(chosen.widths))
            self._padding = _what_ran(chosen, lengths, witness) or self._padding

    def read(
        self, wanted: snapshot.Wanted, proposals: list[PaddedSequence], values: list[Any]
    ) -> list[SequenceReading]:
        chosen = self._choose(proposals)
        if chosen is None or self._padding is _Padding.IS_DROPPED:
            return []
        marker = wanted.slot_for(chosen.marker_in(values))
        return [SequenceReading(chosen, marker, is_trimmed=self._padding is _Padding.IS_TRIMMED)]

    def _choose(self, proposals: list[PaddedSequence]) -> PaddedSequence | None:
        for proposal in proposals:
            if proposal.key in self._time_axes:
                return proposal._replace(time_axes=(self._time_axes[proposal.key],))
        possible = [proposal for proposal in proposals if self._verdicts[proposal.key] >= 0]
        spanning = [proposal for proposal in possible if self._spans_width.get(proposal.key)]
        named = [proposal for proposal in possible if proposal.is_named]
        return next(iter([one for one in spanning if one.is_named] or spanning or named), None)

    def _check(self, proposal: PaddedSequence, values: list[Any]) -> None:
        lengths = _possible_lengths(proposal, values)
        if lengths is None:
            self._doubt(proposal)
            return
        for axis in proposal.time_axes:
            along_axis = lengths
            if proposal.marking is Marking.RELATIVE_LENGTHS:
                along_axis = proposal._replace(time_axes=(axis,)).lengths(snapshot.read_now(proposal.marker_in(values)))
            if _is_padded_so(values[proposal.signal.position], axis, along_axis):
                self._time_axes[proposal.key] = axis
        longest = lengths.max()
        if longest > max(proposal.widths):
            self._doubt(proposal)
            return
        self._verdicts[proposal.key] += 1
        is_telling = proposal.is_named or (longest >= _SHORTEST_UNNAMED and _could_be_nothing_else(proposal))
        spans_width = bool(is_telling and lengths.min() > 0 and longest in proposal.widths)
        self._spans_width[proposal.key] = spans_width and self._spans_width.get(proposal.key, True)

    def _doubt(self, proposal: PaddedSequence) -> None:
        """One odd batch rules out a marker with no plain name, but is only one vote against one that has it."""
        self._verdicts[proposal.key] = self._verdicts[proposal.key] - 1 if proposal.is_named else -1


def _could_be_nothing_else(proposal: PaddedSequence) -> bool:
    """Floats of 0 and 1 are more often labels than a mask or relative lengths."""
    return may_be_of_the_input(proposal.marker) and (proposal.marker.kind != "float" or "mask" in proposal.marker.name)


def _possible_lengths(proposal: PaddedSequence, values: list[Any]) -> np.ndarray | None:
    if not _holds_real_numbers(values[proposal.marker.position]):
        return None
    lengths = proposal.lengths(snapshot.read_now(proposal.marker_in(values)))
    if (lengths % 1).any() or lengths.min() < 0 or lengths.max() == 0:
        return None
    if proposal.is_mask:
        mask = proposal.mask_in(values)
        changes = snapshot.read_now((mask[:, 1:] != mask[:, :-1]).sum(1))
        is_the_wrong_way_round = lengths.min() == 0 and lengths.max() < proposal.widths[0]
        if changes.max() > 1 or is_the_wrong_way_round:
            return None
    return lengths


def _holds_real_numbers(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        is_float8 = value.is_floating_point() and value.itemsize == 1  # for which torch has few operators
        return value.layout is torch.strided and not (value.is_complex() or is_float8) and value.numel() > 0
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf" and value.size > 0
    return bool(value) and all(type(item) is int for item in value)


def _is_padded_so(signal: Any, axis: int, lengths: np.ndarray) -> bool:
    """Whether each row ends, or begins, in as many frames of one value as it is said to have padding."""
    if type(signal) is not torch.Tensor or not _holds_real_numbers(signal):
        return False
    padding = (signal.shape[axis] - lengths).clip(min=0)  # a row that is said to be longer has been cropped
    if padding.max() < 2:
        return False
    frames = signal.detach().movedim(axis, 1)
    if frames.ndim > 2:
        frames = frames.amax(list(range(2, frames.ndim)))
    frames = frames.nan_to_num()
    for from_the_edge in (frames.flip(1), frames):
        differs = from_the_edge != from_the_edge[:, :1]
        runs = snapshot.read_now(torch.where(differs.any(1), differs.byte().argmax(1), frames.shape[1]))
        if (runs >= padding).all() and ((runs == padding) & (padding > 1) & (lengths > 0)).any():
            return True
    return False


def _what_ran(sequence: PaddedSequence, lengths: np.ndarray, witness: Witness) -> _Padding | None:
    """By what the model's first layers received. None if this batch cannot tell."""
    if witness.packs_sequences:
        return _Padding.IS_DROPPED
    shapes, longest = list(witness.first_inputs.values()), int(lengths.max())
    if any(_is_unpadded(shape, lengths) for shape in shapes):
        return _Padding.IS_DROPPED
    if sequence.signal.shape in shapes:
        return None if longest in sequence.widths else _Padding.RUNS
    if longest not in sequence.widths and any(longest in shape[1:] for shape in shapes):
        return _Padding.IS_TRIMMED
    return _Padding.IS_DROPPED if _is_cropped(sequence, shapes) else None


def _is_unpadded(shape: tuple[int, ...], lengths: np.ndarray) -> bool:
    """Its rows were laid end to end, or run one by one."""
    if lengths.min() == lengths.max() or len(lengths) in shape[:2]:
        return False
    return lengths.sum() in shape[:2] or lengths[0] in shape[:3]


def _is_cropped(sequence: PaddedSequence, shapes: Iterable[tuple[int, ...]]) -> bool:
    """Whether a layer got the signal with fewer frames, and otherwise as it is."""
    whole = sequence.signal.shape
    for shape in shapes:
        if len(shape) == len(whole) > 2:
            changed = [axis for axis, size in enumerate(shape) if size != whole[axis]]
            if len(changed) == 1 and changed[0] in sequence.time_axes and shape[changed[0]] < max(sequence.widths):
                return whole[changed[0]] == max(sequence.widths)
    return False
