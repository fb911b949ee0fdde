"""Follows tensors through a step by their storage, holding none of them.

It tells three things of a tensor: the weights that it was made from, whether it depends on a gradient, and whether
anything visible wrote it. A kernel that bypasses the dispatcher still asks torch for the memory that it writes, so
memory that is allocated and never visibly written gives such a kernel away.
"""

import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import torch

from lightning_throughput._torch import operators
from lightning_throughput.flops.trace import unknown
from lightning_throughput.flops.trace.weights import NONE, Weight, Weights, is_weight_matrix

COPIES = {"_to_copy", "to", "clone", "contiguous", "cat", "stack", "_unsafe_view", "convert_element_type", "copy_"}
_READS_ONLY_THE_SHAPE = re.compile(r"_like$|^new_|^record_stream$|^is_|^sym_|^set_$|^resize_")
_OVERWRITES = {"copy_", "fill_", "zero_"}
_READS_WHAT_IT_WRITES = re.compile(r"^(add|sub|mul|div|relu|gelu|silu|clamp|masked_fill)_$|all_?reduce")


class Fill(Enum):
    """What new memory holds."""

    NOTHING = auto()
    ZEROS = auto()  # a kernel may add into it, but it may as well be meant as zeros
    FOREIGN = auto()  # it came from outside torch, as from NumPy


_ALLOCATORS = {
    **dict.fromkeys(("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"), Fill.NOTHING),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros"), Fill.ZEROS),
    "lift_fresh": Fill.FOREIGN,
}


@dataclass(eq=False)
class Blank:
    """A newly allocated matrix."""

    shape: tuple[int, ...]
    fill: Fill
    written: bool = False


class Access(NamedTuple):
    """The tensors that one operator or kernel touched."""

    name: str
    reads: list[torch.Tensor]
    writes: list[torch.Tensor]  # arguments that it wrote into
    results: list[torch.Tensor]
    priced: bool
    is_view: bool = False


class Effect(NamedTuple):
    """What came of an access."""

    taken: frozenset[Weight]
    used: frozenset[Weight]  # those that met an activation, or a priced kernel
    fresh: list[int]  # the storages that it made
    blank: Blank | None


class Lineage:
    """The memory of one step."""

    def __init__(self) -> None:
        self.weights = Weights()
        self._blanks: dict[int, Blank] = {}  # by storage, until something reads or writes them
        self._from_forward: set[int] = set()

    def access_of(self, op: Any, args: Any, kwargs: dict[str, Any], out: Any, priced: bool) -> Access:
        name, results = operators.name_of(op), operators.tensors_in(out)
        if _reads_only_the_shape(name):
            return Access(name, [], [], results, priced)
        reads, writes = self._reads_and_writes(op, name, args, kwargs)
        is_view = operators.is_view(op)
        if is_view and reads and results and operators.storage_of(results[0]) != operators.storage_of(reads[0]):
            name, is_view = "clone", False
        return Access(name, reads, writes, results, priced, is_view)

    def _reads_and_writes(
        self, op: Any, name: str, args: Any, kwargs: dict[str, Any]
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        written = operators.written_arguments(op)
        may_write_any = op.namespace == "c10d"  # whose schemas do not say
        if not written and not may_write_any:
            return operators.tensors_in((*args, *kwargs.values())), []
        reads, writes = [], []
        for key, value in (*enumerate(args), *kwargs.items()):
            tensors = operators.tensors_in(value)
            if may_write_any or key in written or key in written.values():
                writes += tensors
                if key == "out" or name in _OVERWRITES:
                    continue
                if not _READS_WHAT_IT_WRITES.search(name):
                    tensors = [tensor for tensor in tensors if not self.is_blank(tensor)]
            reads += tensors
        return reads, writes

    def is_blank(self, tensor: torch.Tensor) -> bool:
        return operators.storage_of(tensor) in self._blanks

    def needs_no_gradient(self, tensors: list[torch.Tensor]) -> bool:
        return all(operators.storage_of(x) in self._from_forward or self.weights.among(x) for x in tensors)

    def follow(self, access: Access, forward: bool, trusts_blanks: bool = False) -> Effect:
        """`forward`: the results depend on no gradient. `trusts_blanks`: no hidden kernel will put one in a blank."""
        sources = [self.weights.among(tensor, spanning=access.priced) for tensor in access.reads]
        taken = NONE.union(*sources)
        fill = _ALLOCATORS.get(access.name)
        if access.is_view and fill is None:
            return Effect(taken, NONE, [], None)

        carried = taken if taken and _only_transforms_weights(access, sources) else NONE
        meets_activation = not all(sources) and not carried
        used = taken if access.priced or meets_activation else NONE
        for weight in taken:
            weight.read |= not (carried and access.name in COPIES)
            weight.used |= weight in used

        read = [operators.storage_of(tensor) for tensor in access.reads if fill is None]
        written = [operators.storage_of(tensor) for tensor in access.writes]
        fresh = [storage for storage in map(operators.storage_of, access.results) if storage not in read + written]
        if access.name == "set_":  # it gives back its argument, which now lies in memory that we may know
            fresh = []
        self._note_blanks(access, read, written, fresh)
        for storage in written:
            self.weights.note_written(storage, carried)
        for storage in fresh:
            self.weights.note_fresh(storage, carried)

        blank = None
        if fill is not None and unknown.matrices(access.results) and access.results[0].numel():
            blank = self._blanks[fresh[0]] = Blank(tuple(access.results[0].shape), fill)
        if forward:
            self._from_forward.update(read)
        # `backward()` makes the first gradient with ones_like, just before backward begins.
        may_get_gradient = blank is not None and fill is not Fill.ZEROS and not trusts_blanks
        if forward and access.name != "ones_like" and not may_get_gradient:
            self._from_forward.update(written + fresh)
        else:
            self._from_forward.difference_update(written + fresh)
        return Effect(taken, used, fresh, blank)

    def follow_activations(self, reads: list[torch.Tensor], results: list[torch.Tensor], forward: bool) -> bool:
        """A quick `follow` for `Role.LIGHT`. Returns False, having done nothing, if it reads a weight or a blank."""
        read = list(map(operators.storage_of, reads))
        if any(map(is_weight_matrix, reads)) or self.weights.may_lie_in(read) or self._blanks.keys() & read:
            return False
        if forward:
            self._from_forward.update(read)
        for storage in map(operators.storage_of, results):
            if storage not in read:
                self._blanks.pop(storage, None)
                self.weights.note_fresh(storage, NONE)
                if forward:
                    self._from_forward.add(storage)
                else:
                    self._from_forward.discard(storage)
        return True

    def _note_blanks(self, access: Access, read: list[int], written: list[int], fresh: list[int]) -> None:
        for storage in written:
            blank = self._blanks.get(storage)
            if blank is None:
                continue
            if access.name == "zero_":
                blank.fill = Fill.ZEROS
                continue
            blank.written = storage not in read or blank.fill is Fill.ZEROS
            del self._blanks[storage]
        for storage in read + fresh:
            if storage in self._blanks and self._blanks[storage].fill is not Fill.ZEROS:
                del self._blanks[storage]  # whatever is written into it later, it has been read unwritten
        for storage in fresh:
            self._blanks.pop(storage, None)


class Role(Enum):
    """All that an operator does to memory, for the two kinds that make up most of a step."""

    VIEW = auto()
    LIGHT = auto()  # it reads its arguments, writes into none, and fills what it returns
    OTHER = auto()


@cache
def role_of(op: Any) -> Role:
    if operators.is_always_a_view(op):
        return Role.VIEW
    name = operators.name_of(op)
    if op.namespace != "aten" or name in _ALLOCATORS or _reads_only_the_shape(name) or operators.is_view(op):
        return Role.OTHER
    return Role.LIGHT if unknown.is_known_light(op) and not operators.written_arguments(op) else Role.OTHER


@cache
def _reads_only_the_shape(name: str) -> bool:
    return bool(_READS_ONLY_THE_SHAPE.search(name))


def _only_transforms_weights(access: Access, sources: list[frozenset[Weight]]) -> bool:
    """Whether the result is still a weight: cast, gathered, scaled, masked or quantised."""
    if access.priced or "embedding" in access.name or "index" in access.name:
        return False
    weights = [tensor for tensor, source in zip(access.reads, sources) if source]
    others = unknown.matrices([tensor for tensor, source in zip(access.reads, sources) if not source])
    if access.name in COPIES or "quant" in access.name or "all_gather" in access.name:
        return not others
    results = [tensor for tensor in access.results + access.writes if not tensor.is_nested]
    keeps_shape = any(result.shape == weights[0].shape for result in results)
    return keeps_shape and all(other.numel() < weights[0].numel() for other in others)
