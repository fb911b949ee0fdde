"""Spares a step the work of deciding how to count it, if one of the same shapes has come before.

Between two steps the caches are cold, and every line of ours costs several times what it would in a loop. With a
routine, a step only copies the two or three tensors that were copied last time.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lightning_throughput.counting import snapshot
from lightning_throughput.counting.fields import Batch
from lightning_throughput.counting.loss import Sum
from lightning_throughput.counting.model_calls import IdsTap
from lightning_throughput.counting.reader import Reader
from lightning_throughput.counting.reading import LossRule, Reading

_MAX_ROUTINES = 512


class Pending(NamedTuple):
    """What is kept of a micro-batch until a log step."""

    reading: Reading
    slots: list[snapshot.Slot]
    snapshots: list[snapshot.Snapshot]
    elements: int  # about how many were copied

    @classmethod
    def of(cls, reading: Reading, wanted: snapshot.Wanted) -> "Pending":
        elements = len(wanted.values) * max((text.rows * text.width for text in reading.texts), default=1)
        return cls(reading, wanted.slots, list(map(snapshot.take, wanted.values)), elements)

    def filled(self) -> Reading:
        snapshot.fill(self.slots, self.snapshots)
        return self.reading


class _Routine(NamedTuple):
    reading: Reading
    slots: list[snapshot.Slot]
    sources: list[int]  # where each slot's array is, among all values of the step
    shapes: list[tuple[int, ...]]
    elements: int


class Routines:
    def __init__(self) -> None:
        self._known: dict[Any, _Routine] = {}

    def forget(self) -> None:
        self._known.clear()

    def take(
        self, parts: Sequence[Batch], tap: IdsTap | None, sums: list[Sum], reader: Reader, loss_rule: LossRule
    ) -> Pending:
        # With several batches or passes, it matters which tensors are the same, and no key shows that.
        if len(parts) != 1 or (tap and len(tap.calls) > 1):
            return Pending.of(*reader.read(parts, tap.ids_calls() if tap else [], sums, loss_rule))
        if not tap and not sums and (routine := self._known.get(parts[0].signature)):  # there is no text, most likely
            arrays = [snapshot.take(parts[0].values[source]) for source in routine.sources]
            return Pending(routine.reading, routine.slots, arrays, routine.elements)
        values = list(parts[0].values)
        key: list[Any] = [parts[0].signature]
        if tap and tap.calls:
            for layer, args, kwargs in tap.calls[0].stack:
                arguments = [*args, *kwargs.values()]
                values += arguments
                key += layer, tuple(kwargs), tuple(map(type, arguments))
            key += tap.calls[0].has_grad, tap.calls[0].ids.shape
        for one in sums:
            values += one.targets + one.kept_where + one.dropped_where
            key += one.positions, one.classes, one.ignore_index, len(one.targets), len(one.kept_where)
        key.append(len(values))

        if routine := self._known.get(tuple(key)):
            arrays = [values[source] for source in routine.sources]
            if [array.shape for array in arrays] == routine.shapes:
                return Pending(routine.reading, routine.slots, list(map(snapshot.take, arrays)), routine.elements)
        reading, wanted = reader.read(parts, tap.ids_calls() if tap else [], sums, loss_rule)
        pending = Pending.of(reading, wanted)
        places = {id(value): place for place, value in enumerate(values)}
        if all(id(array) in places for array in wanted.values):  # none had to be cut or reduced first
            if len(self._known) >= _MAX_ROUTINES:
                del self._known[next(iter(self._known))]
            sources, shapes = [places[id(array)] for array in wanted.values], [array.shape for array in wanted.values]
            self._known[tuple(key) if tap or sums else parts[0].signature] = _Routine(
                reading, pending.slots, sources, shapes, pending.elements
            )
        return pending
