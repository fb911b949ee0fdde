"""Adds up the work of one real step, and knows when it was blind."""

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Any

import torch

from lightning_throughput._torch import autograd, operators, triton
from lightning_throughput.flops.trace import prices, registry, unknown
from lightning_throughput.flops.trace.attention import AttentionPricer
from lightning_throughput.flops.trace.audit import Audit
from lightning_throughput.flops.trace.compiled import graph_works
from lightning_throughput.flops.trace.lineage import Access, Role, role_of
from lightning_throughput.flops.trace.recomputation import Repeats
from lightning_throughput.flops.trace.work import HiddenWorkError, Work

_VIEW, _LIGHT, _OTHER = Role.VIEW, Role.LIGHT, Role.OTHER  # an Enum's members are slow to look up


def _never_raises(method: Callable[..., None]) -> Callable[..., None]:
    @wraps(method)
    def guarded(self: "Observer", *args: Any) -> None:
        try:
            with self._lock:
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
        self.remedies: dict[str, str] = {}  # for unpriced work that no formula could help, by its name
        self._audit = Audit(self._record, self.unpriced, self.remarks)
        self._repeats = Repeats()
        self._lock = threading.RLock()  # autograd runs each device's backward in a thread of its own
        self._optimizing = False
        self._open_ranges: list[bool] = []  # the profiler's; true for an optimizer's step

    def set_optimizing(self, optimizing: bool) -> None:
        """Whoever runs the optimizer says when it leaves its closure, which is the model's, and comes back."""
        self._optimizing = optimizing
        self._open_ranges.clear()

    def hidden(self) -> list[str]:
        """Names the work that could not be priced. Call it once the step has ended, before reading `works`."""
        if not self.unpriced:
            self._audit.finish(self._model)
        return list(dict.fromkeys(self.unpriced))

    @_never_raises
    def operator(self, op: Any, args: Any, kwargs: Any, out: Any) -> None:
        role = role_of(op)
        if role is _OTHER and op.namespace == "profiler":
            self._note_range(op, args)
            return
        node = autograd.backward_node()
        if autograd.accumulates_gradient(node):
            self._audit.got_gradient(node.variable)
        if self._in_optimizer(node):
            return
        # Most operators tell nothing, and take one of these short ways.
        if role is _VIEW:
            self._audit.lineage.weights.note_viewed(args[0])
            return
        if role is _LIGHT and not prices.is_priced(op) and self._audit.follow_activations(args, kwargs, out, node):
            return
        op, args, kwargs = operators.unwrapped(op, args, kwargs)
        access = self._audit.lineage.access_of(op, args, kwargs, out, prices.is_priced(op))
        rerun = self._audit.is_rerun(node)
        independent = self._is_independent(node, access.reads)
        takes_weights = self._audit.follow(access, node, rerun, independent)
        if self._audit.is_covered(rerun):
            return
        if access.priced:
            self._add(prices.price(op, args, kwargs, out, self.attention, _contents), node, rerun, independent)
        elif unknown.may_hide_work(op, access.reads, access.results + access.writes, takes_weights):
            self._audit.unknown_kernel(op.name(), access, node, rerun)

    @_never_raises
    def unwrapping(self, args: Any) -> None:
        for tensor in operators.tensors_in(args):
            self._audit.lineage.weights.among(tensor)  # so that the plain tensors inside a weight are known as it

    @_never_raises
    def compiled_graph(self, source: str, inputs: list[Any]) -> None:
        node = autograd.backward_node()
        rerun = self._audit.is_rerun(node)
        if self._in_optimizer(node) or self._audit.is_covered(rerun):
            return
        self._audit.explained(operators.tensors_in(inputs), node, rerun)
        with torch.no_grad():
            for work, independent in graph_works(source, inputs, self.attention):
                self._add([work], node, rerun, independent)

    @_never_raises
    def triton_kernel(self, launch: triton.Launch, inside: Any) -> None:
        node = autograd.backward_node()
        if self._in_optimizer(node):
            return
        if inside is not None and (prices.is_priced(inside) or unknown.is_known_light(inside)):
            return
        lineage, tensors = self._audit.lineage, operators.tensors_in(launch.arguments)
        reads = [tensor for tensor in tensors if not lineage.is_blank(tensor)]
        writes = [tensor for tensor in tensors if lineage.is_blank(tensor)]
        rerun = self._audit.is_rerun(node)
        independent = self._is_independent(node, reads)
        if node is not None and not rerun and not independent:  # as Liger's do, it may put a gradient into any argument
            writes = [tensor for tensor in tensors if not lineage.weights.among(tensor)]
        access = Access(launch.name, reads, writes, [], prices.has_formula(launch))
        self._audit.follow(access, node, rerun, independent)
        if self._audit.is_covered(rerun):
            return
        if access.priced:
            self._add(prices.price_kernel(launch), node, rerun, independent)
        elif triton.multiplies_matrices(launch.kernel):
            self._audit.unknown_kernel(launch.name, access, node, rerun)

    @_never_raises
    def forward_began(self, function: type, args: Any, kwargs: Any) -> None:
        node = autograd.backward_node()
        call = self._audit.open(function, self._audit.is_rerun(node))
        if self._in_optimizer(node) or autograd.is_torchs_own(function):
            call.is_checked = False
        elif call.is_checked:
            self._audit.describe(call, operators.tensors_in([args, kwargs]))
            if passes := prices.price_function(function, args, kwargs, self.attention, _contents):
                self._audit.price_by_formula(call, passes)

    @_never_raises
    def forward_ended(self, out: Any, node: Any = None) -> None:
        self._audit.close_forward(None if out is None else operators.tensors_in(out), node)

    @_never_raises
    def backward_began(self, node: Any) -> None:
        self._audit.open_backward(node)

    @_never_raises
    def backward_ended(self) -> None:
        self._audit.close_backward()

    def native_functions(self) -> Iterable[tuple[str, str]]:
        return registry.NATIVE_FUNCTIONS

    @_never_raises
    def native_call(self, module: str, name: str, args: Any, kwargs: Any) -> None:
        node = autograd.backward_node()
        rerun = self._audit.is_rerun(node)
        if not self._in_optimizer(node) and not self._audit.is_covered(rerun):
            self._audit.explained(operators.tensors_in(args), node, rerun)
            self._record(prices.price_native(module, name, args, kwargs, self.attention), rerun)

    @_never_raises
    def unseen(self, name: str, remedy: str) -> None:
        if not self._in_optimizer(autograd.backward_node()):
            self.remedies[name] = remedy
            raise HiddenWorkError(name)

    def _add(self, works: Sequence[Work], node: Any, rerun: bool, independent: bool) -> None:
        function = autograd.function_of(node) if independent else None
        for work in works:
            self._record([work], rerun or (function is not None and self._repeats.claim(function, work)))

    def _record(self, works: Sequence[Work], recomputed: bool) -> None:
        (self.recomputed if recomputed else self.works).extend(works)
        for call in self._audit.running():
            for work in works:
                if not call.is_backward and call.function is not None:
                    self._repeats.note_forward(call.function, work)
                if not (call.is_backward and recomputed):
                    call.flops += work.flops

    def _is_independent(self, node: Any, reads: list[torch.Tensor]) -> bool:
        """Whether a Function's backward is at work on what depends on no gradient."""
        return autograd.function_of(node) is not None and self._audit.lineage.needs_no_gradient(reads)

    def _in_optimizer(self, node: Any) -> bool:
        """In backward, the hooks of a finished gradient may step its weight, or compress it for other ranks."""
        if node is not None:
            return autograd.accumulates_gradient(node)
        return self._optimizing or (any(self._open_ranges) and not torch.is_grad_enabled())

    def _note_range(self, op: Any, args: Any) -> None:
        if "enter" in operators.name_of(op):
            self._open_ranges.append(args[0].startswith("Optimizer.step#"))
        elif self._open_ranges:
            self._open_ranges.pop()


def _contents(tensor: Any) -> Any:
    if getattr(tensor, "is_cuda", False) and torch.cuda.is_current_stream_capturing():
        raise HiddenWorkError("a mask that cannot be read while a CUDA graph is captured")
    return tensor
