"""Keeps copies of small batches on the host, so that many are read in one go.

A step on the CPU leaves the caches cold, and each kind of call then costs far more than the work that it does. A copy
is one kind of call, where reading is several. It goes through torch, whose code the step has just run.
"""

from typing import Generic, TypeVar

import numpy as np
import torch

from lightning_throughput.batches.counts import Batch
from lightning_throughput.batches.layout import Layout

Owner = TypeVar("Owner")

_LOOSE_SIZE = 2**18  # elements; with many megabytes, the allocator would fetch fresh pages each time
_STACK_SIZE, _STACK_DEPTH = 2**20, 64  # elements, and batches


class _Stack:
    """Memory for many batches of one layout, which is used again and again."""

    def __init__(self, layout: Layout) -> None:
        depth = min(_STACK_SIZE // layout.input_size, _STACK_DEPTH)
        self._layout = layout
        self._arrays = {at: np.empty((depth, *layout.entries[at].shape), np.int64) for at in layout.inputs}
        self.slots = [
            [(at, torch.from_numpy(array[level, ...])) for at, array in self._arrays.items()] for level in range(depth)
        ]

    def bottom(self, count: int) -> Batch:
        return Batch(self._layout, {at: array[:count] for at, array in self._arrays.items()}, count)


class Shelf(Generic[Owner]):
    """Batches of the usual layout go on a stack, and others lie loose. Each has an owner, who gets its readings."""

    def __init__(self) -> None:
        self.is_full = False
        self._usual: Layout | None = None
        self._stack: _Stack | None = None
        self._stacked: list[Owner] = []
        self._loose: list[tuple[Batch, list[Owner]]] = []
        self._loose_size = 0

    def put(self, batch: Batch, owner: Owner) -> bool:
        """False if the batch is better read now."""
        layout, values = batch.layout, batch.values
        if not layout.worth_copying:
            return False
        for position in layout.inputs:
            if not values[position].is_cpu:
                return False
        try:
            if layout is self._usual:
                self._stack = stack = self._stack or _Stack(layout)
                for position, slot in stack.slots[len(self._stacked)]:
                    slot.copy_(values[position])
                self._stacked.append(owner)
                self.is_full = len(self._stacked) == len(stack.slots)
            else:
                copies = {position: values[position].clone() for position in layout.inputs}
                self._loose.append((Batch(layout, copies), [owner]))
                self._loose_size += layout.input_size
                self.is_full = self._loose_size > _LOOSE_SIZE
        except Exception:  # reading it may still work, or else will name the cause
            return False
        return True

    def take(self) -> list[tuple[Batch, list[Owner]]]:
        """All that waits, to be read before the next `put`."""
        loose, stacked = self._loose, self._stacked
        self._loose, self._stacked, self._loose_size, self.is_full = [], [], 0, False
        waiting = [*loose, (self._stack.bottom(len(stacked)), stacked)] if self._stack and stacked else loose
        layouts = [batch.layout for batch, _ in loose]
        if len(layouts) > 1 and layouts[-1].stacks and 2 * layouts.count(layouts[-1]) > len(loose) + len(stacked):
            self._usual, self._stack = layouts[-1], None
        return waiting
