"""An observer that also notes how the step's operators use its batch."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from lightning_throughput._torch import autograd, operators
from lightning_throughput.counting.cross_entropies import CrossEntropies
from lightning_throughput.counting.embeddings import Embedding
from lightning_throughput.counting.fields import Path
from lightning_throughput.counting.witness import ObservedOperators
from lightning_throughput.flops.trace.observer import Observer

_LOOKUPS = ("embedding", "index")
_POOLINGS = ("max", "amax", "mean", "sum", "logsumexp")


class ReadingObserver(Observer):
    """`read` is the memory of all that operators took. `on_lookup` is told of ids that pick a matrix's rows."""

    def __init__(self, model: torch.nn.Module, packed: bool) -> None:
        super().__init__(model, packed=packed)
        self.read: set[int] = set()
        self.on_lookup: Callable[[torch.Tensor, Embedding, bool], None] | None = None
        self._cross_entropies = CrossEntropies()
        self._pooled: set[tuple[int, int]] = set()

    def operator(self, op: Any, args: Any, kwargs: Any, out: Any) -> None:
        if getattr(out[0] if type(out) is tuple and out else out, "is_meta", False):
            return  # nothing runs on that device, as when the step calls `measure_flops`
        super().operator(op, args, kwargs, out)
        if autograd.backward_node() is not None:  # it reads nothing of the batch that forward has not
            return
        self._note(args)
        name = operators.name_of(op)
        with suppress(Exception):
            self._cross_entropies.note(op, args, kwargs, out)
            if name in _LOOKUPS:
                self._note_lookup(*args)
            elif name in _POOLINGS:
                self._note_pooling(*args)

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
            cross_entropies=tuple(self._cross_entropies.found),
            target_lengths=self._cross_entropies.target_lengths,
            pooled=frozenset(self._pooled),
            matmul_widths=None if self.unpriced else frozenset(columns for *_, columns in written_out),
            unread=frozenset() if self.unpriced else unread,
        )

    def _note_lookup(self, table: torch.Tensor, indices: Any, pad_id: int = -1, *_: Any) -> None:
        ids = indices[0] if isinstance(indices, (list, tuple)) else indices
        if self.on_lookup and ids is not None and table.ndim == 2 and table.is_floating_point():
            vocabulary, width = table.shape
            is_a_weight = bool(self._audit.lineage.weights.among(table))
            self.on_lookup(ids, Embedding(vocabulary, width, pad_id if pad_id >= 0 else None), is_a_weight)

    def _note_pooling(self, values: torch.Tensor, axes: Any = None, *_: Any) -> None:
        axes = [axes] if isinstance(axes, int) else axes
        if values.requires_grad and values.ndim == 3 and type(axes) is list and axes in ([0], [1], [-2]):
            first, second, width = values.shape
            self._pooled.add((first * second, width))

    def _note(self, values: Any) -> None:
        with suppress(Exception):  # we are inside the user's step
            self.read.update(map(operators.storage_of, operators.tensors_in(values)))
