"""Prices fused attention, whichever kernel runs it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from lightning_throughput._torch import operators
from lightning_throughput.flops.trace.masks import Rows, allowed, pattern_of
from lightning_throughput.flops.trace.work import FULL, Attention, Band, Pattern, Work

_FLEX_BLOCK_MASK = {"flex_attention": (4, 8), "flex_attention_backward": (9, 13)}  # the mask's and its buffers' places
_TOKENS_FIRST = ("_flash_attention", "_efficient_attention")  # [batch, tokens, heads, size]; others put heads first
_HEADS_FIRST = ("_scaled_dot_product_", "_cudnn_attention")


def is_attention(op: Any) -> bool:
    name = operators.name_of(op)
    if op.namespace == "aten":
        return name.startswith(_TOKENS_FIRST + _HEADS_FIRST)
    if op.namespace == "higher_order":
        return name in _FLEX_BLOCK_MASK
    return ("flash_attn" in op.namespace or op.namespace == "torch_attn") and any(
        word in name for word in ("forward", "backward", "fwd", "bwd", "varlen_attn")
    )


class AttentionPricer:
    """`value` gives the contents of a tensor argument, which inside a compiled graph must first be worked out."""

    def __init__(self, packed: bool = False) -> None:
        self.packed = packed
        self._flex_patterns: dict[Any, list[Pattern]] = {}

    def price(self, op: Any, args: Any, kwargs: dict[str, Any], value: Callable[[Any], Any]) -> list[Work]:
        name = operators.name_of(op)
        passes = 2 if "backward" in name or "bwd" in name else 1
        if name in _FLEX_BLOCK_MASK:
            return self._flex(args, *_FLEX_BLOCK_MASK[name], passes, value)
        named = operators.named_arguments(op, args, kwargs)

        def argument(*names: str) -> Any:
            return next((named[name] for name in names if named.get(name) is not None), None)

        q, k, v = argument("query", "q"), argument("key", "k"), argument("value", "v")
        band = _band(argument)
        q_bounds = argument("cum_seq_q", "cu_seqlens_q", "cu_seq_q")
        if q_bounds is not None and q_bounds.numel() > 1 and (q.ndim == 3 or "_efficient_attention" in name[:20]):
            k_bounds = argument("cum_seq_k", "cu_seqlens_k", "cu_seq_k")
            bounds = value(q_bounds), value(q_bounds if k_bounds is None else k_bounds)
            return [_variable_length(q, v, passes, band, *bounds)]
        if q.is_nested:
            return [_variable_length(q, v, passes, band, *(_nested_bounds(x) for x in (q, k)))]
        if not name.startswith(_HEADS_FIRST):
            q, k, v = (x.transpose(-2, -3) for x in (q, k, v))
        mask = argument("attn_mask", "attn_bias", "bias")
        top_left = name.startswith(_HEADS_FIRST) or argument("custom_mask_type") == 1
        return self.dense(q, k, v, None if mask is None else value(mask), band, passes, top_left)

    def dense(self, q: Any, k: Any, v: Any, mask: Any, band: Band, passes: int, top_left: bool = True) -> list[Work]:
        """`q`, `k` and `v` are [batch, heads, tokens, size]."""
        rows, queries, keys = math.prod(q.shape[:-3]), q.shape[-2], k.shape[-2]
        if mask is None or mask.shape[-2] == 1 or mask.stride(-2) == 0 or not rows * queries * keys:  # only padding
            pairs = _pairs(queries, keys, band, top_left)
            return _works(q, k, v, passes, [Pattern(rows * pairs, band if queries == keys or band == FULL else None)])
        mask = mask.detach()[(None,) * (4 - mask.ndim)].expand(-1, -1, queries, -1)[..., :keys]

        def head(index: int) -> Rows:
            def rows_of(start: int, stop: int) -> torch.Tensor:
                piece = allowed(mask[:, index, start:stop]).expand(-1, -1, keys)
                return piece.tril(start) if band.right == 0 else piece

            return rows_of

        return _works(q, k, v, passes, self._patterns(head, mask.shape[1], rows, queries, keys))

    def _flex(self, args: Any, mask_at: int, buffers_at: int, passes: int, value: Callable[[Any], Any]) -> list[Work]:
        (q, k, v), block_mask = args[:3], args[mask_at]
        blocks = value(next(item for item in block_mask if isinstance(item, torch.Tensor)))
        buffers = [value(buffer) for buffer in args[buffers_at]] if len(args) > buffers_at else []
        rows, queries, keys = q.shape[0], q.shape[2], k.shape[2]

        def index(stop: int, axis: int, start: int = 0) -> torch.Tensor:
            shape = [-1 if i == axis else 1 for i in range(3)]
            return torch.arange(start, stop, device=blocks.device).view(shape)

        def head(number: int) -> Rows:
            def rows_of(start: int, stop: int) -> torch.Tensor:
                where = index(rows, 0), index(number + 1, 0, number), index(stop, 1, start), index(keys, 2)
                return block_mask[-1](*where, *buffers).expand(rows, stop - start, keys)

            return rows_of

        key = operators.storage_of(blocks), rows, queries, keys  # all layers share a few block masks
        if key not in self._flex_patterns:
            self._flex_patterns[key] = self._patterns(head, blocks.shape[1], rows, queries, keys)
        return _works(q, k, v, passes, self._flex_patterns[key])

    def _patterns(self, head: Callable[[int], Rows], heads: int, rows: int, queries: int, keys: int) -> list[Pattern]:
        """One pattern if the first and the last head agree, as under a position bias; otherwise one for each head."""

        def pattern(number: int) -> Pattern:
            return pattern_of(head(number), rows, queries, keys, self.packed)

        first = pattern(0)
        if heads == 1 or pattern(heads - 1).pairs == first.pairs:
            return [first]
        return [pattern(number) for number in range(heads)]


def _band(argument: Callable[..., Any]) -> Band:
    window = argument("window_size")
    if isinstance(window, int):  # the memory-efficient kernel counts the query itself
        window = (window - 1, -1)
    left, right = window or (argument("window_size_left"), argument("window_size_right"))
    left, right = (math.inf if side is None or side < 0 else side for side in (left, right))
    return Band(left, 0 if argument("is_causal", "causal", "custom_mask_type") else right)


def _pairs(queries: int, keys: int, band: Band, top_left: bool = False) -> float:
    if queries == keys:
        return band.pairs(keys)
    own_key = np.arange(queries) + (0 if top_left else keys - queries)
    return float((np.minimum(own_key + band.right, keys - 1) - np.maximum(own_key - band.left, 0) + 1).clip(0).sum())


def _flops_per_pair(heads: float, q: Any, v: Any, passes: int) -> float:
    """One multiply-add for each element of Q . K and of P . V. Backward does each twice."""
    return 2 * (q.size(-1) + v.size(-1)) * heads * passes


def _works(q: Any, k: Any, v: Any, passes: int, patterns: list[Pattern]) -> list[Work]:
    per_pair = _flops_per_pair(q.shape[-3] / len(patterns), q, v, passes)
    calls = [Attention(math.prod(q.shape[:-3]), q.shape[-2], k.shape[-2], per_pair, pattern) for pattern in patterns]
    return [Work(per_pair * call.pattern.pairs, attention=call, bits=8 * q.dtype.itemsize) for call in calls]


def _nested_bounds(tensor: Any) -> np.ndarray:
    return np.cumsum([0] + [shape[-2] for shape in operators.nested_shapes(tensor)])


def _variable_length(q: Any, v: Any, passes: int, band: Band, q_bounds: Any, k_bounds: Any) -> Work:
    q_lengths, k_lengths = (np.diff(bounds.tolist()) for bounds in (q_bounds, k_bounds))
    pairs = sum(_pairs(int(queries), int(keys), band) for queries, keys in zip(q_lengths, k_lengths))
    pattern = Pattern(pairs, None)
    if np.array_equal(q_lengths, k_lengths):
        starts = np.isin(np.arange(q_lengths.sum()), q_lengths.cumsum() - q_lengths)
        pattern = Pattern(pairs, band, starts[None])
    per_pair = _flops_per_pair(q.size(1 if q.is_nested else -2), q, v, passes)
    call = Attention(1, int(q_lengths.sum()), int(k_lengths.sum()), per_pair, pattern, unpadded=True)
    return Work(per_pair * pairs, attention=call, bits=8 * q.dtype.itemsize)
