"""Learns which tensors of a batch the step reads, so that metadata has no say in which steps are observed."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from lightning_throughput._torch import operators
from lightning_throughput.counting.fields import ITEMS, Batch, Path, Signature, fields_of
from lightning_throughput.flops.predict.features import BatchShapes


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
