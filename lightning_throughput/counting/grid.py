"""Reads one grid of tokens on the host: which positions are real, and where documents start."""

from typing import NamedTuple

import numpy as np

from lightning_throughput.counting.names import HIGHEST_FIRST_POSITION
from lightning_throughput.counting.padding import PaddingFinder, Targets
from lightning_throughput.counting.text import TextCopy


class Grid(NamedTuple):
    """One call's token positions, with the rows first."""

    rows: int
    width: int
    lengths: list[int] | None = None  # the real tokens of each row; None if there is no padding
    starts: np.ndarray | None = None  # true at each document's first token, if the batch marks documents
    ids: np.ndarray | None = None
    is_target: bool = False

    @property
    def tokens(self) -> int:
        return self.rows * self.width if self.lengths is None else sum(self.lengths)

    @property
    def is_packed(self) -> bool:
        return self.starts is not None and bool(self.starts.size) and self.starts.sum(1).max() > 1


class NotAMaskError(Exception):
    """What stood in a mask's place holds other values."""


def read_grid(text: TextCopy, targets: Targets | None, padding: PaddingFinder) -> Grid:
    ids = None if text.ids is None else text.ids.array
    if not text.rows * text.width:
        return Grid(text.rows, text.width, is_target=text.is_target)
    real, starts = read_mask(text, ids)
    if text.documents is not None:
        starts, real_by_documents = _read_documents(text, ids, real, padding)
        real = real_by_documents if real is None else real
    if ids is not None and text.mask_kind == "square":
        if real is not None and real.all():  # a row's padding may be a block of its own, or in the causal triangle
            real = _both(real, padding.real_tokens(ids, targets, has_documents=starts is not None))
        else:
            real = _both(real, padding.by_pad_token_id(ids))
    elif ids is not None and real is None:
        real = padding.real_tokens(ids, targets, has_documents=starts is not None)
    if real is None:
        return Grid(text.rows, text.width, None, starts, ids, text.is_target)
    if starts is not None:
        real = real != 0
        starts = real & (starts | (real.cumsum(-1) == 1))
    return Grid(text.rows, text.width, real.sum(-1).tolist(), starts, ids, text.is_target)


def _both(first: np.ndarray | None, second: np.ndarray | None) -> np.ndarray | None:
    if first is None or second is None:
        return second if first is None else first
    return first & second


def read_mask(text: TextCopy, ids: np.ndarray | None) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Which tokens are real, as 0 and 1, and the starts of documents if the mask marks them."""
    if text.mask is None:
        return None, None
    mask = text.mask.array
    if text.mask_kind == "lengths":
        return np.arange(text.width) < mask.reshape(-1, 1), None
    if text.mask_kind == "square":
        assert text.sees_previous is not None
        sees_previous = _allowed(text.sees_previous.array, mask)
        return _allowed(mask, mask), _with_first_column(~sees_previous) if sees_previous.any() else None
    if text.mask_kind == "inverted":
        return mask == 0, None
    if mask.dtype.kind == "f":
        mask = _allowed(mask, mask)
    elif mask.dtype.kind != "b" and mask.sum() != np.count_nonzero(mask):  # it numbers each row's documents
        if text.mask_kind == "unsure":
            raise NotAMaskError
        if text.mask_kind == "optional":
            return None, None
        return mask != 0, _with_first_column(mask[:, 1:] > mask[:, :-1])
    return (mask if text.mask_kind == "plain" else _either_way(mask != 0, ids)), None


def _allowed(mask: np.ndarray, diagonal: np.ndarray) -> np.ndarray:
    """A float mask is 1 and 0, or additive with 0 and -inf. Either way, its largest value lets through."""
    return mask > diagonal.max() - 0.5 if mask.dtype.kind == "f" else mask != 0


def _either_way(mask: np.ndarray, ids: np.ndarray | None) -> np.ndarray | None:
    """A field named just `mask` may be true on tokens or on padding, or choose positions for some other purpose."""
    if not mask.any() or (mask[:, 1:] != mask[:, :-1]).sum(1).max() > 1:
        return None
    if ids is None or mask.all() or np.ptp(ids[~mask]) == 0:
        return mask
    if np.ptp(ids[mask]) == 0:
        return ~mask
    # It hides ids that differ. Padding may hold anything, but not where it could as well be a prompt, or the future.
    return mask if mask[:, 0].all() and not is_triangle(mask) else None


def is_triangle(mask: np.ndarray) -> bool:
    """As a causal mask is."""
    return np.array_equal(mask, np.tri(len(mask), dtype=bool))


def _with_first_column(breaks: np.ndarray) -> np.ndarray:
    return np.concatenate([np.ones((len(breaks), 1), bool), breaks], axis=1)


def _read_documents(
    text: TextCopy, ids: np.ndarray | None, real: np.ndarray | None, padding: PaddingFinder
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """The starts of documents, and which tokens are real if the same field shows padding."""
    assert text.documents
    documents = text.documents.array
    if text.documents_kind == "boundaries":
        return _read_boundaries(text, documents.reshape(-1))
    if text.documents_kind == "lengths":
        return _read_lengths(text, documents.reshape(text.rows, -1))
    if text.documents_kind == "segments" and not _numbers_documents(documents):
        return None, None
    if text.documents_kind in ("ids", "segments"):
        return _with_first_column(documents[:, 1:] != documents[:, :-1]), None
    if documents.ndim == 3:
        # Rotary positions of several axes stand still within an image. Only at a document's start are all of them 0.
        documents = documents.max(0)
        starts = _with_first_column(documents[:, 1:] == 0)
    else:
        starts = _with_first_column(_restarts(documents, real))
    return starts, padding.by_positions(documents, ids)


def _restarts(positions: np.ndarray, real: np.ndarray | None) -> np.ndarray:
    """For all columns but the first. Positions that mostly go back to elsewhere are shuffled or shared."""
    later = positions[:, 1:]
    goes_back = later <= positions[:, :-1]
    if real is not None:
        goes_back &= real[:, 1:] != 0
    restarts = goes_back & (later <= HIGHEST_FIRST_POSITION)
    return restarts if 2 * np.count_nonzero(restarts) >= np.count_nonzero(goes_back) else np.zeros_like(restarts)


def _numbers_documents(segments: np.ndarray) -> bool:
    """Upwards from 1, with 0 on padding. The two sentences of a pair are numbered from 0, and speakers take turns."""
    later = segments[:, 1:]
    return bool((segments[:, 0] == 1).all() and ((later >= segments[:, :-1]) | (later == 0)).all())


def _read_lengths(text: TextCopy, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Those of each row's documents, filled up with 0."""
    ends = lengths.clip(min=0).cumsum(-1)
    real = np.arange(text.width) < ends[:, -1:]
    starts = np.zeros((text.rows, text.width + 1), bool)
    np.put_along_axis(starts, ends.clip(max=text.width), True, axis=1)
    starts[:, 0] = True
    return starts[:, :-1], None if real.all() else real


def _read_boundaries(text: TextCopy, boundaries: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Cumulative lengths. Megatron fills their end with -1, and gives the lengths without padding apart."""
    is_given = boundaries >= 0
    boundaries = boundaries[is_given]
    positions = np.arange(text.rows * text.width)
    starts = np.isin(positions, boundaries[:-1]).reshape(text.rows, text.width)
    starts[:, 0] = True
    if text.unpadded_boundaries is None:
        ends_early = 0 < boundaries[-1] < positions.size
        return starts, (positions < boundaries[-1]).reshape(starts.shape) if ends_early else None
    lengths = np.diff(text.unpadded_boundaries.array.reshape(-1)[is_given])
    document = np.searchsorted(boundaries[1:-1], positions, side="right")
    return starts, (positions - boundaries[document] < lengths[document]).reshape(starts.shape)
