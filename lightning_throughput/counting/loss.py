"""Finds the positions that a loss scores, by following its autograd graph back to the classifier.

However the loss is written, each position's score is picked from an axis of classes, perhaps masked, and then summed.
With soft targets, the score is itself a sum over that axis.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_throughput._torch import autograd
from lightning_throughput.counting.padding import Targets
from lightning_throughput.counting.snapshot import Slot, Wanted

_MAX_NODES = 4096  # a loss in chunks has a few nodes for each

# Behind these lies the model.
_ENDS = ("Mm", "Addmm", "Bmm", "Convolution", "Embedding", "LogSoftmax", "Softmax", "Logsumexp", "Compiled", "torch::")
_SUMS = ("SumBackward", "MeanBackward")
_SELECTIONS = ("Index", "MaskedSelect", "Slice", "Select", "Split", "Topk", "Sort", "MinBackward", "MaxBackward")
_CLIPS = ("Clamp", "Maximum", "Minimum")


@dataclass(slots=True)
class Sum:
    """Positions that the loss adds up together. The tensors are the graph's own."""

    positions: int
    picker: Any = None  # the first node that picks its scores from an axis of classes, if it was found in the graph
    targets: tuple[torch.Tensor, ...] = ()
    ignore_index: int = -100
    kept_where: tuple[torch.Tensor, ...] = ()
    dropped_where: tuple[torch.Tensor, ...] = ()
    may_lose_rows: bool = False  # the loss goes on to choose among the sums of whole rows
    is_clipped: bool = False  # as in PPO, so a position may be scored and get no gradient

    @property
    def masks(self) -> tuple[torch.Tensor, ...]:
        return self.kept_where + self.dropped_where

    @property
    def chosen_from(self) -> int | None:
        """How many positions there were, if the step indexed its logits just before the cross-entropy."""
        log_softmax = self.picker.next_functions[0][0]
        source = log_softmax.next_functions[0][0] if log_softmax.next_functions else None
        if source is None or not source.name().startswith("IndexBackward"):
            return None
        return math.prod(autograd.first_input_shape(source)[:-1])

    @property
    def classes(self) -> int:
        shape = autograd.first_input_shape(self.picker)
        if self.picker.name().startswith(_SUMS):
            return math.prod(shape) // self.positions
        return shape[1] if len(shape) > 1 and self.picker.name().startswith("NllLoss") else shape[-1]


def find_sums(node: Any) -> list[Sum]:
    """From the loss's node. Call it before backward, which frees what the graph has saved."""
    if type(node).__name__ == "NllLossBackward0":  # the usual case needs no search
        return _cross_entropy(node)
    found: list[Sum] = []
    soft: list[Sum] = []  # as in distillation. Beside scores that are picked, they are taken for a regulariser
    chooses_rows = False
    visited: dict[Any, Sum | None] = {}  # which keeps each sum alive, and so its `id` unique
    stack: list[tuple[Any, Sum | None]] = [(node, None)]
    while stack and len(visited) < _MAX_NODES:
        node, current = stack.pop()
        if node is None:
            continue
        name = node.name()
        # Several sums may each take a part of the same scores, by masks of their own.
        visit = (node, id(current)) if current and current.masks and not name.startswith(_SUMS) else node
        if visit in visited:
            continue
        visited[visit] = current
        if name.startswith("NllLoss"):
            _add_cross_entropy(node, current, found)
        elif not name.startswith(_ENDS):
            if name.startswith(_SUMS):
                positions = math.prod(autograd.first_input_shape(node))
                if current and current.masks:
                    chooses_rows = chooses_rows or any(mask.dtype is torch.bool for mask in current.masks)
                    if positions > current.positions and positions % current.positions == 0:
                        soft.append(replace(current, picker=node))
                if positions > 1:
                    current = Sum(positions, may_lose_rows=chooses_rows)
            elif current and _note_selection(node, name, current):
                _add(current, node, found)
                continue
            elif name.startswith(_SELECTIONS):
                chooses_rows = chooses_rows or autograd.takes_a_vector(node)
            elif current and name.startswith(_CLIPS):
                current.is_clipped = True
            for source, _ in reversed(node.next_functions):
                stack.append((source, current))
    return found or soft


def _add(current: Sum, picker: Any, found: list[Sum]) -> None:
    if current.picker is None:
        current.picker = picker
        found.append(current)


def _add_cross_entropy(node: Any, current: Sum | None, found: list[Sum]) -> None:
    for own in _cross_entropy(node):
        if current is None or autograd.reduces(node):
            found.append(own)
            continue
        current.targets += own.targets
        current.ignore_index = own.ignore_index
        for weights in own.kept_where:
            _note_mask(weights, current, keeps=True)
        _add(current, node, found)


def _cross_entropy(node: Any) -> list[Sum]:
    """Empty if its target cannot be had."""
    saved = autograd.saved_by_nll_loss(node)
    if saved is None:
        return []
    target, class_weights, ignore_index = saved
    if class_weights is None:
        return [Sum(target.numel(), node, (target,), ignore_index)]
    weights = class_weights[target.long().clamp(0, len(class_weights) - 1)]  # padding may have a weight of 0
    return [Sum(target.numel(), node, (target,), ignore_index, kept_where=(weights,))]


def _note_selection(node: Any, name: str, current: Sum) -> bool:
    """Notes a mask, if the node applies one. Returns True if it picks scores from an axis of classes."""
    if name.startswith("Gather"):
        return True
    sources = [source for source, _ in node.next_functions]
    if name.startswith(("IndexBackward", "IndexPut")):
        indices = autograd.saved_tensors(node, "indices")
        if name.startswith("IndexBackward"):  # as in log_probs[rows, targets]
            return len(indices) == len(autograd.first_input_shape(node)) > 1 and indices[-1].dtype == torch.int64
        if sources[1] is None:
            _note_mask(indices[0] if len(indices) == 1 else None, current, keeps=False)
    elif name == "MulBackward0" and None in sources:
        _note_mask(autograd.saved_tensor(node, "other" if sources[0] else "self"), current, keeps=True)
    elif name.startswith("Where") and None in sources:
        _note_mask(autograd.saved_tensor(node, "condition"), current, keeps=sources[0] is not None)
    elif name.startswith("MaskedFill"):
        _note_mask(autograd.saved_tensor(node, "mask"), current, keeps=False)
    return False


def _note_mask(mask: torch.Tensor | None, current: Sum, keeps: bool) -> None:
    """A factor for each whole row, such as an advantage, is a weight and no mask."""
    if mask is None or mask.numel() != current.positions:
        return
    if keeps:
        current.kept_where += (mask,)
    else:
        current.dropped_where += (mask,)


class SumCopy(NamedTuple):
    positions: int
    classes: int  # 0 if it was not found in the graph
    targets: Slot | None
    ignore_index: int
    kept_where: list[Slot]
    dropped_where: list[Slot]
    is_in_chunks: bool  # its positions may then be in any order
    may_lose_rows: bool
    is_clipped: bool

    def is_scored(self) -> np.ndarray:
        """Flat, with an entry for each position."""
        if self.targets is None:
            is_scored = np.ones(self.positions, bool)
        else:
            is_scored = self.targets.array.reshape(-1) != self.ignore_index
        for mask in self.kept_where:
            is_scored &= mask.array.reshape(-1) != 0
        for mask in self.dropped_where:
            is_scored &= mask.array.reshape(-1) == 0
        return is_scored

    def covers(self, rows: int, width: int) -> bool:
        """Whether it has each position of such a grid, or all but the last column."""
        return width > 1 and self.positions in (rows * width, rows * (width - 1))

    def targets_for(self, rows: int, width: int, is_time_first: bool) -> Targets | None:
        if self.targets is None or not self.covers(rows, width):
            return None
        return Targets(as_rows(self.targets.array, rows, is_time_first), as_rows(self.is_scored(), rows, is_time_first))


def as_rows(array: np.ndarray, rows: int, is_time_first: bool) -> np.ndarray:
    return array.reshape(-1, rows).T if is_time_first else array.reshape(rows, -1)


def copy_sum(wanted: Wanted, found: Sum) -> SumCopy:
    targets = None
    if len(found.targets) == 1 and found.targets[0].numel() == found.positions:
        targets = wanted.slot_for(found.targets[0])
    elif sum(target.numel() for target in found.targets) == found.positions:
        targets = wanted.slot_for(torch.cat([target.reshape(-1) for target in found.targets]))
    return SumCopy(
        found.positions,
        0 if found.picker is None else found.classes,
        targets,
        found.ignore_index,
        [wanted.slot_for(mask) for mask in found.kept_where],
        [wanted.slot_for(mask) for mask in found.dropped_where],
        is_in_chunks=len(found.targets) > 1,
        may_lose_rows=found.may_lose_rows,
        is_clipped=found.is_clipped,
    )
