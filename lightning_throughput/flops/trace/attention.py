"""Prices fused attention, whichever kernel runs it. Kernels name their arguments alike, so they are read by name."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_throughput._torch import operators
from lightning_throughput.flops.trace import tiles
from lightning_throughput.flops.trace.masks import pattern_of
from lightning_throughput.flops.trace.matmuls import bits_of
from lightning_throughput.flops.trace.registry import Call
from lightning_throughput.flops.trace.work import FULL, Attention, Band, HiddenWorkError, Pattern, Work


class _Read(NamedTuple):
    counts: tiles.Scan
    rows: int
    pattern: Pattern


class AttentionPricer:
    """`packed` says that the batch's rows hold several documents."""

    def __init__(self, packed: bool = False) -> None:
        self.packed = packed
        self._flex_patterns: dict[Any, list[Pattern]] = {}
        self._held: list[torch.Tensor] = []
        self._scans: dict[Any, tiles.Scan] = {}
        self._last: _Read | None = None  # most layers have the mask of the one before

    def kernel(self, call: Call, heads_first: bool = False, passes: int | None = None) -> list[Work]:
        """Tensors are [batch, tokens, heads, size], or with `heads_first` [batch, heads, tokens, size]."""
        if passes is None:
            passes = 2 if "backward" in call.name or "bwd" in call.name else 1
        q, k, v = call.argument("query", "q"), call.argument("key", "k"), call.argument("value", "v")
        band = _band(call)
        if q.is_nested:
            q_lengths, k_lengths = (np.array([shape[-2] for shape in operators.nested_shapes(x)]) for x in (q, k))
            return [_variable_length(q, _flops_per_pair(q.size(1), q, v, passes), band, q_lengths, k_lengths)]
        if (not heads_first or q.ndim == 3) and (stated := _stated_lengths(call, q, k)):
            per_pair = _flops_per_pair(q.shape[-2], q, v, passes, call.argument("qv"))
            return [_variable_length(q, per_pair, band, *stated, call.argument("attention_chunk") or 0)]
        if not heads_first:
            q, k, v = (x.transpose(-2, -3) for x in (q, k, v))
        # Only torch's own operators, which all have this word in their names, take a mask as a bias.
        mask = call.argument("attn_mask", "attn_bias", "bias") if "attention" in call.name else None
        top_left = heads_first or call.argument("custom_mask_type") == 1 or bool(call.argument("top_left"))
        return self.dense(q, k, v, None if mask is None else call.value(mask), band, passes, top_left)

    def dense(self, q: Any, k: Any, v: Any, mask: Any, band: Band, passes: int, top_left: bool = True) -> list[Work]:
        """`q`, `k` and `v` are [batch, heads, tokens, size]."""
        rows, queries, keys = math.prod(q.shape[:-3]), q.shape[-2], k.shape[-2]
        if mask is None or mask.shape[-2] == 1 or mask.stride(-2) == 0 or not rows * queries * keys:  # only padding
            pairs = _pairs(queries, keys, band, top_left)
            return _works(q, k, v, passes, [Pattern(rows * pairs, band if queries == keys or band == FULL else None)])
        mask = mask.detach()[..., :keys]
        mask = mask.expand(*(1,) * (4 - mask.ndim), *mask.shape[:-2], queries, keys)
        distinct_rows, distinct_heads = (mask.shape[axis] if mask.stride(axis) else 1 for axis in (0, 1))

        def scan(head: int) -> tiles.Scan:
            return tiles.scan(tiles.dense_tiles(mask[:distinct_rows, head]), band.right == 0, self._scans)

        return _works(q, k, v, passes, self._patterns(scan, distinct_heads, rows))

    def flex(self, call: Call, block_mask: Any, buffers: Any, passes: int) -> list[Work]:
        """A block mask lists the key blocks of each query block: first those where its function decides, then the
        full ones. It ends with the size of a block and that function. `buffers` holds the tensors that this reads.
        """
        q, k, v = call.args[:3]
        rows, sizes = q.shape[0], (q.shape[2], k.shape[2])
        first_list = next(place for place, item in enumerate(block_mask) if isinstance(item, torch.Tensor))
        counts, indices, full_counts, full_indices = map(call.value, block_mask[first_list : first_list + 4])
        *_, height, width, allows = block_mask
        read = [call.value(buffer) for group in buffers for buffer in group]
        device, key_blocks = counts.device, math.ceil(sizes[1] / width)

        def scan(head: int) -> tiles.Scan:
            mixed = _listed_blocks(counts, indices, head, rows, key_blocks)
            full = np.zeros_like(mixed)
            if full_counts is not None:
                full = _listed_blocks(full_counts, full_indices, head, rows, key_blocks)
            index = torch.full((1, 1, 1), head, device=device)

            def in_head(row: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
                return allows(row, index, query, key, *read)

            return tiles.scan(tiles.function_tiles(in_head, full, mixed & ~full, (height, width), sizes, device))

        # All layers share a few block masks. Holding one keeps its address from passing to another.
        key = operators.storage_of(counts), rows, sizes
        if key not in self._flex_patterns:
            self._flex_patterns[key] = self._patterns(scan, counts.shape[1], rows)
            self._held.append(counts)
        return _works(q, k, v, passes, self._flex_patterns[key])

    def _patterns(self, scan: Callable[[int], tiles.Scan], heads: int, rows: int) -> list[Pattern]:
        """One pattern if the first and the last head agree, as under a position bias; otherwise one for each head."""

        def pattern(head: int) -> Pattern:
            counts = scan(head)
            if self._last is None or self._last.counts is not counts or self._last.rows != rows:
                self._last = _Read(counts, rows, pattern_of(counts, rows, self.packed))
            return self._last.pattern

        first = pattern(0)
        if heads == 1 or pattern(heads - 1).pairs == first.pairs:
            return [first]
        return [pattern(head) for head in range(heads)]


def _listed_blocks(counts: torch.Tensor, indices: torch.Tensor, head: int, rows: int, key_blocks: int) -> np.ndarray:
    """From each query block's list of key blocks to bool[rows, query blocks, key blocks]."""
    count, index = counts[:, head].cpu().numpy(), indices[:, head].cpu().numpy()
    row, down, place = np.nonzero(np.arange(index.shape[-1]) < count[..., None])
    across = index[row, down, place]
    listed = np.zeros((*count.shape, max(key_blocks, across.max(initial=0) + 1)), bool)
    listed[row, down, across] = True
    return np.broadcast_to(listed, (rows, *listed.shape[1:]))


def _band(call: Call) -> Band:
    window = call.argument("window_size")
    if isinstance(window, int):  # the memory-efficient kernel counts the query itself
        window = (window - 1, -1)
    if not window:
        window = call.argument("window_size_left", "window_left"), call.argument("window_size_right", "window_right")
    left, right = (math.inf if side is None or side < 0 else side for side in window)
    return Band(left, 0 if call.argument("is_causal", "causal", "custom_mask_type") else right)


def _stated_lengths(call: Call, q: Any, k: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """The lengths of each sequence's queries and keys, unless the call is a plain dense one."""

    def numbers(*names: str) -> np.ndarray | None:
        tensor = call.argument(*names)
        return None if tensor is None or not tensor.numel() else np.array(call.value(tensor).tolist())

    def lengths(used: np.ndarray | None, bounds: np.ndarray | None, x: Any) -> np.ndarray:
        if used is not None:
            return used
        return np.full(q.shape[0], x.shape[1]) if bounds is None else np.diff(bounds)

    # torch's flash kernel hands back placeholders for these after a dense call.
    in_one_row = q.ndim == 3 or call.name.startswith("_efficient_attention") or call.name.startswith("flash_")
    q_bounds = numbers("cum_seq_q", "cu_seqlens_q", "cu_seq_q") if in_one_row else None
    k_bounds = numbers("cum_seq_k", "cu_seqlens_k", "cu_seq_k", "cu_seqlens_kv") if in_one_row else None
    q_used, k_used = numbers("seqused_q", "sequed_q"), numbers("seqused_k", "sequed_k", "seqlen_k")
    if k_used is None and k_bounds is None and call.argument("page_table", "block_table", "block_tables") is not None:
        raise HiddenWorkError(f"{call.name} on a paged cache of unstated length")
    is_special = call.argument("attention_chunk") or call.argument("qv") is not None
    if q_bounds is None and q_used is None and k_used is None and not is_special:
        return None
    k_lengths = lengths(k_used, q_bounds if k_bounds is None and k.ndim == 3 else k_bounds, k)
    if (appended := call.argument("k_new")) is not None:
        k_lengths = k_lengths + lengths(None, numbers("cu_seqlens_k_new"), appended)
    if (skipped := numbers("leftpad_k")) is not None:
        k_lengths = k_lengths - skipped
    return lengths(q_used, q_bounds, q), k_lengths


def _pairs(queries: int, keys: int, band: Band, top_left: bool = False, chunk: int = 0) -> float:
    """`chunk` confines each query to the keys of its own stretch of that many positions."""
    if queries == keys and not chunk:
        return band.pairs(keys)
    own_key = np.arange(queries) + (0 if top_left else keys - queries)
    first, last = np.maximum(own_key - band.left, 0), np.minimum(own_key + band.right, keys - 1)
    if chunk:
        chunk_start = own_key - own_key % chunk
        first, last = np.maximum(first, chunk_start), np.minimum(last, chunk_start + chunk - 1)
    return float((last - first + 1).clip(0).sum())


def _flops_per_pair(heads: float, q: Any, v: Any, passes: int, qv: Any = None) -> float:
    """One multiply-add for each element of Q . K and of P . V. Backward does each twice. `qv` . V adds to the score."""
    return 2 * (q.size(-1) + v.size(-1) + (0 if qv is None else qv.size(-1))) * heads * passes


def _works(q: Any, k: Any, v: Any, passes: int, patterns: list[Pattern]) -> list[Work]:
    per_pair = _flops_per_pair(q.shape[-3] / len(patterns), q, v, passes)
    calls = [Attention(math.prod(q.shape[:-3]), q.shape[-2], k.shape[-2], per_pair, pattern) for pattern in patterns]
    return [Work(per_pair * call.pattern.pairs, attention=call, bits=bits_of(q)) for call in calls]


def _variable_length(
    q: Any, per_pair: float, band: Band, q_lengths: np.ndarray, k_lengths: np.ndarray, chunk: int = 0
) -> Work:
    pairs = sum(_pairs(int(queries), int(keys), band, chunk=chunk) for queries, keys in zip(q_lengths, k_lengths))
    pattern = Pattern(pairs, None)
    if np.array_equal(q_lengths, k_lengths) and not chunk:
        starts = np.isin(np.arange(q_lengths.sum()), q_lengths.cumsum() - q_lengths)
        pattern = Pattern(pairs, band, starts[None])
    if q.ndim == 4 and not q.is_nested and len(q) == len(q_lengths) > 1:  # a dense batch, whose squares are its rows'
        call = Attention(len(q), q.shape[1], int(k_lengths.max()), per_pair, Pattern(pairs, None))
    else:
        call = Attention(1, int(q_lengths.sum()), int(k_lengths.sum()), per_pair, pattern, unpadded=True)
    return Work(per_pair * pairs, attention=call, bits=bits_of(q))
