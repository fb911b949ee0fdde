"""Adds up the work of one real step, and knows when it was blind."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from lightning_throughput._torch import autograd, operators
from lightning_throughput.flops.trace import prices
from lightning_throughput.flops.trace.attention import AttentionPricer
from lightning_throughput.flops.trace.compiled import graph_works
from lightning_throughput.flops.trace.lineage import Lineage, multiplies_matrices
from lightning_throughput.flops.trace.work import HiddenWorkError, Work


def _never_raises(method: Callable[..., None]) -> Callable[..., None]:
    @wraps(method)
    def guarded(self: "Observer", *args: Any) -> None:
        try:
            method(self, *args)
        except HiddenWorkError as error:
            self.unpriced.append(str(error))
        except Exception as error:
            self.unpriced.append(f"a step that could not be followed ({error!r})")

    return guarded


class Observer:
    """The listener for `dispatch.watch`. `packed` says that the batch's rows hold several documents."""

    def __init__(self, model: torch.nn.Module | None = None, packed: bool = False) -> None:
        self._model = model
        self.remarks: dict[str, str] = {}  # for the user, by topic
        self.works: list[Work] = []
        self.recomputed: list[Work] = []
        self.attention = AttentionPricer(packed)
        self.unpriced: list[str] = []
        self._lineage = Lineage()
        self._optimizing = False
        self._open_ranges: list[bool] = []  # the profiler's; true for an optimizer's step

    def set_optimizing(self, optimizing: bool) -> None:
        """Whoever runs the optimizer says when it leaves its closure, which is the model's, and comes back."""
        self._optimizing = optimizing
        self._open_ranges.clear()

    def hidden(self) -> list[str]:
        """Names the work that could not be priced. Call it once the step has ended, before reading `works`."""
        names = {id(weight): name for name, weight in self._model.named_parameters()} if self._model else {}
        return self.unpriced or self._lineage.hidden(names)

    @_never_raises
    def operator(self, op: Any, args: Any, kwargs: Any, out: Any) -> None:
        if op.namespace == "profiler":
            self._note_range(op, args)
            return
        node = autograd.backward_node()
        if self._in_optimizer(node):
            return
        op, args = operators.unwrapped(op, args)
        inputs = operators.tensors_in([*args, *kwargs.values()])
        recomputing = node is not None and self._is_recomputing(node, inputs)
        priced = prices.is_priced(op)
        takes_weights = self._lineage.follow(op, inputs, operators.tensors_in(out), priced, node is None or recomputing)
        if node is not None:
            self._lineage.in_backward(node, priced)
        if priced:
            works = prices.price(op, args, kwargs, out, self.attention, _contents)
            (self.recomputed if recomputing else self.works).extend(works)
        elif prices.may_hide_work(op, takes_weights):
            raise HiddenWorkError(op.name())

    @_never_raises
    def compiled_graph(self, source: str, inputs: list[Any]) -> None:
        node = autograd.backward_node()
        if self._in_optimizer(node):
            return
        self._lineage.read_by_graph(operators.tensors_in(inputs))
        rerun = node is not None and autograd.is_rerunning_forward(node)
        with torch.no_grad():
            for work, recomputed in graph_works(source, inputs, self.attention):
                (self.recomputed if rerun or recomputed else self.works).append(work)

    @_never_raises
    def triton_kernel(self, kernel: Any) -> None:
        if not self._in_optimizer(autograd.backward_node()) and (name := multiplies_matrices(kernel)):
            raise HiddenWorkError(name)

    def _in_optimizer(self, node: Any) -> bool:
        return node is None and (self._optimizing or (any(self._open_ranges) and not torch.is_grad_enabled()))

    def _note_range(self, op: Any, args: Any) -> None:
        if "enter" in operators.name_of(op):
            self._open_ranges.append(args[0].startswith("Optimizer.step#"))
        elif self._open_ranges:
            self._open_ranges.pop()

    def _is_recomputing(self, node: Any, inputs: list[torch.Tensor]) -> bool:
        if autograd.is_rerunning_forward(node):
            return True
        return node.name() == "CompiledFunctionBackward" and self._lineage.needs_no_gradient(inputs)


def _contents(tensor: Any) -> Any:
    if getattr(tensor, "is_cuda", False) and torch.cuda.is_current_stream_capturing():
        raise HiddenWorkError("a mask that cannot be read while a CUDA graph is captured")
    return tensor
