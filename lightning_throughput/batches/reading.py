"""Reduces a token grid to a few numbers where it lies: through NumPy on the CPU, and without waiting on a device."""

from collections.abc import Iterable
from itertools import repeat
from typing import Any

import numpy as np
import torch

from lightning_throughput.batches.text import Text

Array = Any  # a NumPy array or a device tensor: the code below uses only what the two share
Values = Any  # of a batch, by position

# Each is None where it does not apply, and a tensor on a device until it is downloaded:
#   the sum of each row's mask; its non-zero entries and the largest of each row, for a mask that may number documents;
#   documents; labels that are scored, those in the first column and those that equal their id; the largest label.
Reading = tuple[Any, Any, Any, Any, Any, Any, Any, Any]


class Grid:
    """A `Text` with the values of its batch, or of a stack of batches on the host."""

    __slots__ = ("_pad_token_id", "_stack", "_values", "text")

    def __init__(self, text: Text, values: Values, pad_token_id: int | None, depth: int) -> None:
        self.text, self._values, self._pad_token_id = text, values, pad_token_id
        self._stack = (depth,) if depth else ()  # the axes before the rows

    def read(self, ignore_index: int) -> Iterable[Reading]:
        """One for each batch. On the host a value can be looked at for free, which spares some of the work."""
        text = self.text
        lengths = unmasked = tops = documents = scored = first = copied = top_label = real = None
        if text.mask_kind in ("integer", "unsure") and text.width:
            mask = self._field(text.mask)
            on_host = type(mask) is np.ndarray
            lengths, unmasked = mask.sum(-1), self._count(mask) if on_host else mask.count_nonzero()
            if not on_host or lengths.sum(-1).tolist() != unmasked:
                tops = _module(mask).amax(mask, -1)
        elif text.mask_kind == "lengths":
            lengths = _array(self._values[text.mask or 0]).reshape(*self._stack, text.rows).clip(0, text.width)
        elif (text.mask_kind or self._pad_token_id is not None) and (real := self._real()) is not None:
            lengths = real.sum(-1)
        if text.rows_are_samples and text.names_documents:
            documents = self._count(self._starts(self._real() if real is None else real))
        if text.labels is not None and text.width:
            labels = self._field(text.labels)
            kept = labels != ignore_index
            if text.loss_mask is not None:
                kept &= self._field(text.loss_mask) != 0
            scored = self._count(kept)
            if text.may_copy_ids:
                first = self._count(kept[..., 0])
                if type(kept) is not np.ndarray or (any(first) if self._stack else first):
                    same = labels == self._field(text.ids)
                    copied = self._count(same if ignore_index < 0 and text.loss_mask is None else same & kept)
            elif text.is_target:
                lengths = kept.sum(-1)
                top_label = _module(labels).amax(labels, (-2, -1)) if text.maybe_classes else None
        reading = lengths, unmasked, tops, documents, scored, first, copied, top_label
        if not self._stack:
            return [reading]
        return zip(*[repeat(None, *self._stack) if values is None else values for values in reading])

    def is_on_host(self) -> bool:
        return all(getattr(value, "is_cpu", True) for value in self._values)

    def ids(self) -> Array:
        return None if self.text.ids is None else self._field(self.text.ids)

    def document_starts(self) -> Array:
        """True at the first token of each document, or None if the batch has no means to mark documents."""
        if self.text.names_documents:
            return self._starts(self._real())
        if self.text.mask_kind != "integer":
            return None
        mask = self._field(self.text.mask)
        starts = mask != 0
        starts[:, 1:] &= mask[:, 1:] != mask[:, :-1]
        return starts

    def _field(self, position: Any) -> Array:
        array, stack = _array(self._values[position]), self._stack
        return array if array.ndim == len(stack) + 2 else array.reshape(*stack, self.text.rows, self.text.width)

    def _count(self, flags: Array) -> Any:
        if self._stack:
            return list(map(np.count_nonzero, flags))
        return np.count_nonzero(flags) if type(flags) is np.ndarray else flags.sum()

    def _real(self) -> Array | None:
        text = self.text
        if text.mask_kind == "square":
            return self._square_diagonal(0)
        if text.mask_kind not in ("", "lengths"):
            mask = self._field(text.mask)
            return mask == 0 if text.mask_kind == "inverted" else _allowed(mask, mask)
        if self._pad_token_id is None or text.ids is None:
            return None
        # Only the ends of a row are padding: the same id inside it is an end-of-text token.
        other = self._field(text.ids) != self._pad_token_id
        so_far = other.cumsum(-1)
        return (so_far > 0) & (other | (so_far < so_far[..., -1:]))

    def _square_diagonal(self, offset: int) -> Array:
        square = self._values[self.text.mask or 0]
        square = square[:, 0] if square.ndim == 4 else square
        allowed = _allowed(_array(square.diagonal(offset, -2, -1)), _array(square.diagonal(0, -2, -1)))
        return _module(allowed).broadcast_to(allowed, (self.text.rows, allowed.shape[1]))

    def _starts(self, real: Array | None) -> Array:
        text = self.text
        if text.documents is None:
            breaks = ~self._square_diagonal(-1)  # a token that cannot see the one before it
        elif text.documents_kind == "positions":
            positions = self._field(text.documents)
            breaks = positions[..., 1:] <= positions[..., :-1]
        else:
            document = self._field(text.documents) if text.documents_kind == "ids" else self._between_boundaries()
            breaks = document[..., 1:] != document[..., :-1]
        xp = _module(breaks)
        starts = xp.concatenate([xp.ones_like(breaks.sum(-1)[..., None], dtype=bool), breaks], axis=-1)
        return starts if real is None else real & (starts | (real.cumsum(-1) == 1))

    def _between_boundaries(self) -> Array:
        text = self.text
        boundaries = _array(self._values[text.documents or 0]).reshape(-1)
        xp = _module(boundaries)
        where = {} if xp is np else {"device": boundaries.device}
        positions = xp.arange(text.rows * text.width, dtype=boundaries.dtype, **where)
        return xp.searchsorted(boundaries[:-1], positions, side="right").reshape(text.rows, text.width)


def on_host(array: Array | None) -> np.ndarray | None:
    """This waits for the device, so it is for observed steps only."""
    return array.cpu().numpy() if isinstance(array, torch.Tensor) else array


def _array(value: Any) -> Array:
    if getattr(value, "is_cpu", False):
        return (value.detach().float() if value.dtype.is_floating_point else value).numpy()
    return value


def _module(array: Array) -> Any:
    return np if type(array) is np.ndarray else torch


def _allowed(mask: Array, reference: Array) -> Array:
    """A float mask is 1 and 0, or additive with 0 and -inf. Either way, its largest value lets through."""
    is_float = mask.dtype.kind == "f" if type(mask) is np.ndarray else mask.is_floating_point()
    return mask > reference.max() - 0.5 if is_float else mask != 0
