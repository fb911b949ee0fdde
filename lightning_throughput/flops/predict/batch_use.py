"""Learns which tensors of a batch the step reads, so that metadata has no say in which steps are observed."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from lightning_throughput._torch import operators
from lightning_throughput.counting.embeddings import Embedding
from lightning_throughput.counting.fields import ITEMS, Batch, Path, Signature, fields_of
from lightning_throughput.counting.witness import ObservedOperators
from lightning_throughput.flops.predict.features import BatchShapes
from lightning_throughput.flops.trace.observer import Observer

_LOOKUPS = {torch.ops.aten.embedding.default, torch.ops.aten.index.Tensor}


class ReadingObserver(Observer):
    """Also notes the memory of every tensor that an operator takes, and tells `on_lookup` of ids that pick rows."""

    def __init__(self, model: torch.nn.Module, packed: bool) -> None:
        super().__init__(model, packed=packed)
        self.read: set[int] = set()
        self.on_lookup: Callable[[torch.Tensor, Embedding], None] | None = None

    def operator(self, op: Any, args: Any, kwargs: Any, out: Any) -> None:
        if getattr(out[0] if type(out) is tuple and out else out, "is_meta", False):
            return  # nothing runs on that device, as when the step calls `measure_flops`
        self._note(args)
        super().operator(op, args, kwargs, out)
        if op in _LOOKUPS:
            with suppress(Exception):
                self._note_lookup(*args)

    def compiled_graph(self, source: str, inputs: list[Any]) -> None:
        self._note(inputs)
        super().compiled_graph(source, inputs)

    def triton_kernel(self, launch: Any, inside: Any) -> None:
        self._note(launch.arguments)
        super().triton_kernel(launch, inside)

    def forward_began(self, function: type, args: Any, kwargs: Any) -> None:
        self._note(args)
        super().forward_began(function, args, kwargs)

    def evidence(self, unread: frozenset[Path]) -> ObservedOperators:
        """For counting. Work that we could not see may have read anything."""
        calls = [work.attention for work in self.works if work.attention]
        written_out = [work.extents for work in self.works if len(work.extents) == 4 and not work.convolution]
        return ObservedOperators(
            sequences=frozenset((call.rows, call.queries) for call in calls),
            lengths=frozenset(rows for batch, rows, _, columns in written_out if batch > 1 and rows == columns),
            keeps_to_documents=any(call.pattern.starts is not None for call in calls),
            matmul_widths=None if self.unpriced else frozenset(columns for *_, columns in written_out),
            unread=frozenset() if self.unpriced else unread,
        )

    def _note_lookup(self, table: torch.Tensor, indices: Any, pad_id: int = -1, *_: Any) -> None:
        ids = indices[0] if isinstance(indices, (list, tuple)) else indices
        if self.on_lookup and ids is not None and table.ndim == 2 and self._audit.lineage.weights.among(table):
            vocabulary, width = table.shape
            self.on_lookup(ids, Embedding(vocabulary, width, pad_id if pad_id >= 0 else None))

    def _note(self, values: Any) -> None:
        with suppress(Exception):  # we are inside the user's step
            self.read.update(map(operators.storage_of, operators.tensors_in(values)))


class BatchUse:
    def __init__(self) -> None:
        self.unread: frozenset[Path] = frozenset()
        self.unread_lists: frozenset[Path] = frozenset()
        self._seen: set[Path] = set()
        self._read: set[Path] = set()
        self._lists: set[Path] = set()
        self._shapes_of = lru_cache(maxsize=1024)(self._find_shapes)

    def shapes(self, parts: Sequence[Batch]) -> BatchShapes:
        """Of the arrays that may matter. The items of a list count as one array."""
        if len(parts) == 1:
            return self._shapes_of(parts[0].signature)
        return tuple(
            ((number, *path), shape)
            for number, part in enumerate(parts)
            for path, shape in self._shapes_of(part.signature)
        )

    def learn(self, parts: Sequence[Batch], read_memory: set[int]) -> None:
        for part in parts:
            for field in fields_of(part.signature):
                if field.kind == ITEMS:
                    self._lists.add(field.path)
                elif field.is_array:
                    self._seen.add(field.pattern)
                    if _may_have_been_read(part.values[field.position], read_memory):
                        self._read.add(field.pattern)
        if (unread := frozenset(self._seen - self._read)) != self.unread:
            self.unread = unread
            self._shapes_of.cache_clear()
        self.unread_lists = frozenset(
            path for path in self._lists if path and not any(read[: len(path)] == path for read in self._read)
        )

    def _find_shapes(self, signature: Signature) -> BatchShapes:
        shapes: dict[Path, tuple[int, ...]] = {}
        for field in fields_of(signature):
            pattern = field.pattern
            if not field.is_array or pattern in self.unread:
                continue
            if "*" in pattern and len(pattern) > 1:
                shapes[pattern] = (shapes.get(pattern, (0,))[0] + math.prod(field.shape),)
            elif len(shapes) < 16:
                shapes[field.path] = field.shape
        return tuple(shapes.items())


def _may_have_been_read(value: Any, read_memory: set[int]) -> bool:
    if isinstance(value, np.ndarray) or value.layout is not torch.strided or operators.dispatches_itself(type(value)):
        return True  # we cannot tell
    return operators.storage_of(value) in read_memory
