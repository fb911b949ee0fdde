"""Spares a step the work of deciding how to count it, if one of the same shapes has come before.

Between two steps the caches are cold, and every line of ours costs several times what it would in a loop. With a
routine, a step only copies the two or three tensors that were copied last time, into memory that has been read.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lightning_throughput.counting import shortcut, snapshot
from lightning_throughput.counting.fields import Batch
from lightning_throughput.counting.loss import Sum
from lightning_throughput.counting.model_calls import TappedCall
from lightning_throughput.counting.reading import Reading

_MAX_ROUTINES = 512
_MAX_SPARE_ELEMENTS = 2**22  # 32 MiB


@dataclass(slots=True)
class Pending:
    """What is kept of a micro-batch until a log step."""

    reading: Reading
    slots: list[snapshot.Slot]
    snapshots: list[snapshot.Snapshot]
    elements: int  # about how many were copied
    has_shortcut: bool = False
    spares: list["Pending"] | None = None  # which it joins once it has been read
    arrays: list[np.ndarray] | None = None  # views of the snapshots

    @classmethod
    def of(cls, reading: Reading, wanted: snapshot.Wanted) -> "Pending":
        elements = len(wanted.values) * max((text.rows * text.width for text in reading.texts), default=1)
        return cls(reading, wanted.slots, list(map(snapshot.take, wanted.values)), elements)

    def filled(self) -> Reading:
        """Its arrays hold until the next step ends."""
        if self.arrays is None:
            self.arrays = list(map(snapshot.as_array, self.snapshots))
            if not all(map(snapshot.can_be_refilled, self.snapshots)):
                self.spares = None
        for slot, array in zip(self.slots, self.arrays):
            slot.array = array
        if self.spares is not None:
            self.spares.append(self)
        return self.reading


class _Source(NamedTuple):
    place: int  # among all values of the step
    kind: Any  # its class
    shape: tuple[int, ...]
    dtype: Any


class _Routine(NamedTuple):
    reading: Reading
    slots: list[snapshot.Slot]
    sources: list[_Source]  # one for each slot
    elements: int
    has_shortcut: bool
    spares: list[Pending]


class Routines:
    """`read` works out how a micro-batch is to be counted."""

    def __init__(
        self, read: Callable[[Sequence[Batch], list[TappedCall], list[Sum]], tuple[Reading, snapshot.Wanted]]
    ) -> None:
        self._read = read
        self._known: dict[Hashable, _Routine] = {}
        self._elements = 0  # in all snapshots that may become spares

    def forget(self) -> None:
        self._known.clear()

    def take(self, parts: Sequence[Batch], shapes: Hashable, calls: list[TappedCall], sums: list[Sum]) -> Pending:
        # With several batches or passes, it matters which tensors are the same, and no key shows that.
        if len(parts) != 1 or len(calls) > 1:
            return Pending.of(*self._read(parts, calls, sums))
        key: tuple[Hashable, ...] = (shapes,)
        values = [*parts[0].values]
        for call in calls:
            for _, args, kwargs in call.stack:
                values += (*args, *kwargs.values())
                key += len(args), *kwargs
        for one in sums:
            values += one.targets + one.kept_where + one.dropped_where
            key += one.positions, one.ignore_index, len(one.targets), len(one.kept_where), len(values)

        routine = self._known.get(key)
        if routine is None:
            return self._learn(key, values, *self._read(parts, calls, sums))
        wanted = []
        for place, kind, shape, dtype in routine.sources:
            value = values[place]
            if type(value) is not kind or value.shape != shape or value.dtype != dtype:
                return self._learn(key, values, *self._read(parts, calls, sums))
            wanted.append(value)
        if not routine.spares:
            return self._new_pending(routine, wanted)
        pending = routine.spares.pop()
        for old, value in zip(pending.snapshots, wanted):
            old.copy_(value, True)  # without blocking
        return pending

    def _learn(self, key: Hashable, values: list[Any], reading: Reading, wanted: snapshot.Wanted) -> Pending:
        pending = Pending.of(reading, wanted)
        places = {id(value): place for place, value in enumerate(values)}
        if all(id(value) in places for value in wanted.values):  # none had to be cut or reduced first
            if len(self._known) >= _MAX_ROUTINES:
                del self._known[next(iter(self._known))]
            sources = [_Source(places[id(value)], type(value), value.shape, value.dtype) for value in wanted.values]
            has_shortcut = shortcut.applies_to(reading)
            self._known[key] = _Routine(reading, pending.slots, sources, pending.elements, has_shortcut, [])
        return pending

    def _new_pending(self, routine: _Routine, wanted: list[Any]) -> Pending:
        self._elements += routine.elements
        if self._elements > _MAX_SPARE_ELEMENTS:
            self._elements = 0
            for known in self._known.values():
                known.spares.clear()
        spares = routine.spares if all(map(snapshot.is_plain, wanted)) else None
        snapshots = list(map(snapshot.take, wanted))
        return Pending(routine.reading, routine.slots, snapshots, routine.elements, routine.has_shortcut, spares)
