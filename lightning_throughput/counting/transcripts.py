"""A CTC loss scores transcripts that no embedding sees. Its operator shows which field has their lengths."""

import numpy as np

from lightning_throughput.counting import snapshot
from lightning_throughput.counting.fields import Batch, Field, Path
from lightning_throughput.counting.witness import Witness


class Transcripts:
    def __init__(self) -> None:
        self._patterns: list[Path] | None = None  # of the fields that every such step has agreed with

    def learn(self, fields: list[Field], part: Batch, witness: Witness) -> None:
        """This waits for the device."""
        if (lengths := witness.operators.target_lengths) is None:
            return
        scored = np.sort(snapshot.read_now(lengths))
        vectors = [field for field in fields if field.kind == "int" and field.shape == scored.shape]
        if self._patterns is not None:
            vectors = [field for field in vectors if field.pattern in self._patterns]
        self._patterns = []
        for field in vectors:
            if np.array_equal(np.sort(snapshot.read_now(part.values[field.position])), scored):
                self._patterns.append(field.pattern)

    def read(self, wanted: snapshot.Wanted, fields: list[Field], part: Batch) -> list[snapshot.Slot]:
        found = [field for field in fields if self._patterns and field.pattern == self._patterns[0]]
        return [wanted.slot_for(part.values[field.position]) for field in found]
