"""Follows tensors through a step by their storage, holding none of them, to tell when work went unseen."""

import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from lightning_throughput._torch import autograd, operators

COPIES = {"_to_copy", "to", "clone", "contiguous", "cat", "stack", "_unsafe_view", "convert_element_type"}
_NO_READ = re.compile(r"_like$|^new_|^record_stream$|^is_|^sym_")


def is_weight_matrix(value: Any) -> bool:
    return isinstance(value, torch.nn.Parameter) and not is_lazy(value) and sum(size > 1 for size in value.shape) >= 2


def multiplies_matrices(kernel: Any, depth: int = 3) -> str | None:
    """Names a Triton kernel if it, or one that it calls, has a `dot`."""
    while not hasattr(kernel, "src") and hasattr(kernel, "fn"):  # autotuners wrap it
        kernel = kernel.fn
    name = f"the Triton kernel {kernel.__name__}"
    if re.search(r"\bdot(_scaled)?\(", kernel.src):
        return name
    called = (kernel.fn.__globals__.get(word) for word in set(re.findall(r"(\w+)\(", kernel.src)) - {kernel.__name__})
    return (
        name
        if depth and any(hasattr(other, "src") and multiplies_matrices(other, depth - 1) for other in called)
        else None
    )


@dataclass
class _Function:
    """A custom `autograd.Function`, as its backward showed it."""

    like_attention: bool
    multiplied: set[int] = field(default_factory=set)  # the weights that it takes together with an activation
    priced: bool = False


class Lineage:
    """Weights go by the address of their storage."""

    def __init__(self) -> None:
        self._weights: dict[int, int] = {}  # weight -> the id of its Parameter
        self._weights_in: dict[int, frozenset[int]] = {}  # storage -> the weights that it is, or is a copy of
        self._read: set[int] = set()
        self._multiplied: set[int] = set()
        self._trained: set[int] = set()
        self._from_forward: set[int] = set()
        self._functions: dict[type, _Function] = {}

    def follow(self, op: Any, inputs: list[Any], outputs: list[Any], priced: bool, forward: bool) -> bool:
        """Returns whether the operator took a weight matrix."""
        storages = [self._register(tensor) for tensor in inputs]
        weights = self._weights_among(storages)
        name = operators.name_of(op)
        only_moves = operators.is_view(op) or name in COPIES
        if weights and not only_moves and not _NO_READ.search(name):
            self._read |= weights
            self._multiplied |= weights if priced else set()
        if forward:
            self._from_forward.update(storages)
        for storage in map(operators.storage_of, outputs):
            if storage not in storages:  # fresh memory, perhaps at the address of something that has gone
                self._weights_in[storage] = weights if only_moves else frozenset()
            elif not name.endswith("_"):
                continue
            # `backward()` makes the first gradient with ones_like, just before backward begins.
            (self._from_forward.add if forward and name != "ones_like" else self._from_forward.discard)(storage)
        return bool(weights)

    def read_by_graph(self, inputs: list[torch.Tensor]) -> None:
        weights = self._weights_among([self._register(tensor) for tensor in inputs])
        self._read |= weights
        self._multiplied |= weights

    def needs_no_gradient(self, inputs: list[torch.Tensor]) -> bool:
        return all(operators.storage_of(tensor) in self._from_forward for tensor in inputs)

    def in_backward(self, node: Any, priced: bool) -> None:
        if _is_plain_weight(getattr(node, "variable", None)):
            self._trained.add(self._register(node.variable))
        elif function := autograd.custom_function(node):
            inputs = autograd.differentiable_inputs(node)
            takes_q_k_v = sum(axes >= 3 for axes, _ in inputs) >= 3
            named_so = bool(re.search("Attn|[aA]ttention", function.__name__))
            seen = self._functions.setdefault(function, _Function(takes_q_k_v or named_so))
            seen.priced |= priced
            if any(axes >= 2 and not isinstance(leaf, torch.nn.Parameter) for axes, leaf in inputs):
                seen.multiplied.update(self._register(leaf) for _, leaf in inputs if _is_plain_weight(leaf))

    def hidden(self, names: dict[int, str]) -> list[str]:
        """`names` are those of the model's parameters, by id."""
        unpriced = {function.__name__: seen for function, seen in self._functions.items() if not seen.priced}
        if named := [
            name for name, seen in unpriced.items() if seen.like_attention or seen.multiplied - self._multiplied
        ]:
            return named
        # Beside a custom function, a frozen weight that was taken hold of but never read is as telling as a gradient.
        unread = (self._weights.keys() if unpriced else self._trained) - self._read
        if not unread:
            return []
        weight = names.get(self._weights[min(unread)], "matrix")
        return [f"{' or '.join(unpriced) or 'a kernel'}, which uses the weight {weight}"]

    def _weights_among(self, storages: list[int]) -> frozenset[int]:
        return frozenset().union(*(self._weights_in.get(storage, ()) for storage in storages))

    def _register(self, tensor: torch.Tensor) -> int:
        storage = operators.storage_of(tensor)
        if storage not in self._weights and _is_plain_weight(tensor):
            self._weights[storage] = id(tensor)
            self._weights_in[storage] = frozenset([storage])
        return storage


def _is_plain_weight(value: Any) -> bool:
    """Subclasses such as DTensor unwrap themselves, and we never see an operator take them."""
    return is_weight_matrix(value) and not operators.dispatches_itself(type(value))
