"""Reads a mask in a few dozen operators and bounded memory, whatever its size.

A mask is cut into tiles. The device says which are wholly allowed or wholly masked, and only the rest, which lie along
the pattern's edges, are fetched. The host does the counting.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

_MASKED_BELOW = -9e3  # additive masks use -inf, the dtype's minimum or BERT's -10,000; position biases are far smaller
_SIDE = 128
_MOST_KNOWN = 8  # masks. Windows may alternate with full attention, and each is read for two heads
_PAIRS_AT_ONCE = 2**24  # the diagonal of 128k tokens in one fetch, and 128 MiB if a mask function works in int64


class Tiles(NamedTuple):
    """A mask of [rows, queries, keys], as tiles of `height` by `width`."""

    queries: int
    keys: int
    height: int
    width: int
    full: np.ndarray  # bool[rows, tiles down, tiles across]
    mixed: np.ndarray
    # From the row, first query and first key of some tiles to their pairs, as bool[tiles, height, width].
    fetch: Callable[[np.ndarray], torch.Tensor]


class Scan(NamedTuple):
    """What each query sees, as [rows, queries]."""

    seen: np.ndarray  # how many keys
    first: np.ndarray
    last: np.ndarray
    sees_self: np.ndarray
    viewers: np.ndarray  # [rows, keys]: how many queries see each key


def dense_tiles(mask: torch.Tensor) -> Tiles:
    """`mask` is [rows, queries, keys], boolean or additive."""
    rows, queries, keys = mask.shape
    height, width = min(_SIDE, queries), min(_SIDE, keys)
    whole = mask.unfold(1, height, height).unfold(2, width, width)
    # Reductions of a view take no memory, where a comparison would copy the mask.
    extremes = _allowed(torch.stack([whole.amin((-2, -1)), whole.amax((-2, -1))])).cpu().numpy()
    grid = (rows, -(-queries // height), -(-keys // width))
    full, mixed = np.zeros(grid, bool), np.ones(grid, bool)  # tiles that the mask's edge cuts short are fetched
    down, across = extremes.shape[2:]
    full[:, :down, :across] = extremes[0]
    mixed[:, :down, :across] = extremes[1] & ~extremes[0]
    windows = mask.unfold(1, height, 1).unfold(2, width, 1)

    def fetch(corners: np.ndarray) -> torch.Tensor:
        return _allowed(windows[torch.from_numpy(corners).to(mask.device).unbind()])

    return Tiles(queries, keys, height, width, full, mixed, fetch)


def function_tiles(
    allows: Callable[..., torch.Tensor], full: np.ndarray, mixed: np.ndarray, block: Any, sizes: Any, device: Any
) -> Tiles:
    """For flex attention. `allows(row, query, key)` decides within the mixed blocks, whose size is `block`."""
    queries, keys = sizes
    if mixed.shape[1:] == (1, 1):  # one block may stand for a mask of any size
        block = (_SIDE, _SIDE)
        grid = (len(mixed), -(-queries // _SIDE), -(-keys // _SIDE))
        full, mixed = np.broadcast_to(full, grid), np.broadcast_to(mixed, grid)
    height, width = min(block[0], queries), min(block[1], keys)
    down, across = -(-queries // height), -(-keys // width)

    def fetch(corners: np.ndarray) -> torch.Tensor:
        row, query, key = torch.from_numpy(corners).to(device).view(3, -1, 1, 1)
        query = query + torch.arange(height, device=device).view(-1, 1)
        key = key + torch.arange(width, device=device)
        return allows(row, query, key)

    if mixed.sum() * height * width > _PAIRS_AT_ONCE and fetch(np.zeros((3, 2), np.int64)).ndim == 0:
        full, mixed = full | mixed, np.zeros_like(mixed)  # the function looks at none of its arguments: no mask
    return Tiles(queries, keys, height, width, full[:, :down, :across], mixed[:, :down, :across], fetch)


def scan(tiles: Tiles, causal: bool = False, known: dict[Any, Scan] | None = None) -> Scan:
    """`causal` also masks every key after its query.

    Each layer may make its own copy of one mask. Counting takes far longer than fetching, so `known` keeps the counts.
    """
    full, mixed = tiles.full, tiles.mixed
    if causal:
        top = np.arange(full.shape[1])[:, None] * tiles.height
        left = np.arange(full.shape[2]) * tiles.width
        below_diagonal = left + tiles.width - 1 <= top
        mixed = (mixed | (full & ~below_diagonal)) & (left < top + tiles.height)
        full = full & below_diagonal
    places = np.argwhere(mixed)
    at_once = max(_PAIRS_AT_ONCE // (tiles.height * tiles.width), 1)
    groups = [places[start : start + at_once] for start in range(0, len(places), at_once)]
    contents = [_fetch_bits(tiles, group) for group in groups]
    key = tiles.queries, tiles.keys, causal, full.tobytes(), places.tobytes(), *contents
    known = {} if known is None else known
    if key not in known:
        if len(known) >= _MOST_KNOWN:
            del known[next(iter(known))]
        result = _scan_full(tiles, full)
        for group, bits in zip(groups, contents):
            _add_mixed(result, tiles, group, bits, causal)
        known[key] = result
    return known[key]


def _corners(tiles: Tiles, places: np.ndarray) -> np.ndarray:
    """A tile that would overhang the mask's edge is moved back."""
    row, top, left = places[:, 0], places[:, 1] * tiles.height, places[:, 2] * tiles.width
    return np.stack([row, np.minimum(top, tiles.queries - tiles.height), np.minimum(left, tiles.keys - tiles.width)])


def _fetch_bits(tiles: Tiles, places: np.ndarray) -> bytes:
    pairs = tiles.fetch(_corners(tiles, places)).cpu().numpy().astype(bool, copy=False)
    return np.packbits(np.broadcast_to(pairs, (len(places), tiles.height, tiles.width))).tobytes()


def _scan_full(tiles: Tiles, full: np.ndarray) -> Scan:
    queries, keys = np.arange(tiles.queries), np.arange(tiles.keys)
    down, across = queries // tiles.height, keys // tiles.width  # the tile of each query and of each key
    heights, widths = np.bincount(down), np.bincount(across)
    ends = widths.cumsum()
    has_any = full.any(2)
    first = np.where(has_any, full.argmax(2) * tiles.width, tiles.keys)
    last = np.where(has_any, ends[len(ends) - 1 - full[..., ::-1].argmax(2)] - 1, -1)
    sees_self = full[:, down, across[np.minimum(queries, tiles.keys - 1)]]
    return Scan((full @ widths)[:, down], first[:, down], last[:, down], sees_self, (heights @ full)[:, across])


def _add_mixed(result: Scan, tiles: Tiles, places: np.ndarray, bits: bytes, causal: bool) -> None:
    row, top, left = places[:, 0], places[:, 1] * tiles.height, places[:, 2] * tiles.width
    corners = _corners(tiles, places)
    query = corners[1][:, None] + np.arange(tiles.height)
    key = corners[2][:, None] + np.arange(tiles.width)
    # What a tile that was moved back shares with its neighbour is dropped.
    pairs = (query >= top[:, None])[:, :, None] & (key >= left[:, None])[:, None, :]
    pairs &= np.unpackbits(np.frombuffer(bits, np.uint8), count=pairs.size).view(bool).reshape(pairs.shape)
    if causal:
        pairs &= query[:, :, None] >= key[:, None, :]

    seen = pairs.sum(2, dtype=np.int32)
    by_query, first_key = (row[:, None], query), key[:, :1]
    np.add.at(result.seen, by_query, seen)
    np.minimum.at(result.first, by_query, np.where(seen, first_key + pairs.argmax(2), tiles.keys))
    np.maximum.at(result.last, by_query, np.where(seen, key[:, -1:] - pairs[..., ::-1].argmax(2), -1))
    np.add.at(result.viewers, (row[:, None], key), pairs.sum(1, dtype=np.int32))
    own_key = query - first_key
    within = own_key.clip(0, tiles.width - 1)
    on_diagonal = np.take_along_axis(pairs, within[..., None], 2)[..., 0] & (own_key == within)
    np.logical_or.at(result.sees_self, by_query, on_diagonal)


def _allowed(mask: torch.Tensor) -> torch.Tensor:
    return mask if mask.dtype == torch.bool else mask > _MASKED_BELOW
