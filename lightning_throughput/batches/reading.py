"""Reduces a token grid to a few numbers where it lies: through NumPy on the CPU, and without waiting on a device."""

from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_throughput.batches.text import Text

Array = Any  # a NumPy array or a device tensor: the code below uses only what the two share


class Reading(NamedTuple):
    """Each field is None where it does not apply. On a device, the others are tensors until they are downloaded."""

    lengths: Any  # real tokens in each row
    mask_tops: Any  # the largest mask value in each row: above 1, the mask numbers its documents
    documents: Any
    scored: Any  # labels that are not ignored
    scored_first: Any  # those of the first column
    copied: Any  # those that equal their input id
    top_label: Any


class Grid:
    """A `Text` with its values."""

    __slots__ = ("_pad_token_id", "_values", "text")

    def __init__(self, text: Text, values: list[Any], pad_token_id: int | None) -> None:
        self.text, self._values, self._pad_token_id = text, values, pad_token_id

    def read(self, ignore_index: int) -> Reading:
        text = self.text
        lengths = tops = documents = scored = first = copied = top_label = real = None
        if text.mask_kind == "lengths":
            lengths = _array(self._values[text.mask or 0]).reshape(-1).clip(0, text.width)
        elif text.mask is not None or self._pad_token_id is not None:
            mask = None if text.mask is None or text.mask_kind == "square" else self._field(text.mask)
            real = self._real(mask)
            lengths = None if real is None else real.sum(1)
            if mask is not None and _is_integer(mask) and text.width:
                tops = mask.max(1) if isinstance(mask, np.ndarray) else mask.amax(1)
        if text.rows_are_samples and (text.documents_kind or text.mask_kind == "square"):
            documents = _count(self._starts(real))
        if text.labels is not None and text.width:
            labels = self._field(text.labels)
            kept = labels != ignore_index
            if text.loss_mask is not None:
                kept &= self._field(text.loss_mask) != 0
            scored = _count(kept)
            if text.may_copy_ids and text.ids is not None:
                same = labels == self._field(text.ids)
                first = _count(kept[:, 0])
                copied = _count(same if ignore_index < 0 and text.loss_mask is None else same & kept)
            if text.is_target:
                lengths, top_label = kept.sum(1), labels.max() if text.maybe_classes else None
        return Reading(lengths, tops, documents, scored, first, copied, top_label)

    def is_on_host(self) -> bool:
        return all(getattr(value, "is_cpu", True) for value in self._values)

    def ids(self) -> Array | None:
        return None if self.text.ids is None else self._field(self.text.ids)

    def document_starts(self) -> Array | None:
        """True at the first token of each document, or None if the batch has no means to mark documents."""
        text = self.text
        mask = None if text.mask is None or text.mask_kind in ("square", "lengths") else self._field(text.mask)
        if text.documents_kind or text.mask_kind == "square":
            return self._starts(self._real(mask))
        if mask is None or not _is_integer(mask):
            return None
        starts = mask != 0
        starts[:, 1:] &= mask[:, 1:] != mask[:, :-1]
        return starts

    def _field(self, position: int) -> Array:
        array = _array(self._values[position])
        return array if array.ndim == 2 else array.reshape(self.text.rows, self.text.width)

    def _real(self, mask: Array | None) -> Array | None:
        if self.text.mask_kind == "square":
            return self._square_diagonal(0)
        if mask is not None:
            if self.text.mask_kind == "inverted":
                return mask == 0
            return _allowed(mask, mask) if _is_float(mask) else mask != 0
        if self._pad_token_id is None or self.text.ids is None:
            return None
        # Only the ends of a row are padding: the same id inside it is an end-of-text token.
        other = self._field(self.text.ids) != self._pad_token_id
        so_far = other.cumsum(1)
        return (so_far > 0) & (other | (so_far < so_far[:, -1:]))

    def _square_diagonal(self, offset: int) -> Array:
        square = self._values[self.text.mask or 0]
        square = square[:, 0] if square.ndim == 4 else square
        diagonal = _array(square.diagonal(offset, -2, -1))
        allowed = _allowed(diagonal, _array(square.diagonal(0, -2, -1))) if _is_float(diagonal) else diagonal != 0
        return _module(allowed).broadcast_to(allowed, (self.text.rows, allowed.shape[1]))

    def _starts(self, real: Array | None) -> Array:
        text = self.text
        if text.documents is None:
            breaks = ~self._square_diagonal(-1)  # a token that cannot see the one before it
        elif text.documents_kind == "boundaries":
            boundaries = _array(self._values[text.documents]).reshape(-1)
            xp = _module(boundaries)
            where = {} if xp is np else {"device": boundaries.device}
            positions = xp.arange(text.rows * text.width, dtype=boundaries.dtype, **where)
            document = xp.searchsorted(boundaries[:-1], positions, side="right").reshape(text.rows, text.width)
            breaks = document[:, 1:] != document[:, :-1]
        else:
            marks = self._field(text.documents)
            breaks = marks[:, 1:] <= marks[:, :-1] if text.documents_kind == "positions" else marks[:, 1:] != marks[:, :-1]
        xp = _module(breaks)
        first = xp.ones_like(breaks.sum(1)[:, None], dtype=bool)
        starts = xp.concatenate([first, breaks], axis=1)
        if real is None:
            return starts
        return real & (starts | (real.cumsum(1) == 1))


def _array(value: Any) -> Array:
    if isinstance(value, torch.Tensor) and value.is_cpu:
        return (value.detach().float() if value.is_floating_point() else value).numpy()
    return value


def _module(array: Array) -> Any:
    return np if isinstance(array, np.ndarray) else torch


def _count(flags: Array) -> Any:
    return np.count_nonzero(flags) if isinstance(flags, np.ndarray) else flags.sum()


def _is_float(array: Array) -> bool:
    return array.dtype.kind == "f" if isinstance(array, np.ndarray) else array.is_floating_point()


def _is_integer(array: Array) -> bool:
    return array.dtype.kind in "iu" if isinstance(array, np.ndarray) else array.dtype in (torch.int64, torch.int32)


def _allowed(mask: Array, reference: Array) -> Array:
    """A float mask is 1 and 0, or additive with 0 and -inf. Either way, its largest value lets through."""
    return mask > reference.max() - 0.5


def on_host(array: Array | None) -> np.ndarray | None:
    """This waits for the device, so it is for observed steps only."""
    return array.cpu().numpy() if isinstance(array, torch.Tensor) else array
