"""Intercepts the calls of some layers, and notes the shapes of their inputs."""

from collections.abc import Callable, Container, Iterable
from contextlib import AbstractContextManager
from functools import partial
from threading import get_ident
from typing import Any, NamedTuple, Protocol

from torch import Tensor, is_grad_enabled

from lightning_throughput._torch import compiler, frames, modules
from lightning_throughput._torch.autograd import backward_node
from lightning_throughput._torch.shapes import shapes_among
from lightning_throughput.probes.layers import Layer


class Call(NamedTuple):
    layer: int
    has_grad: bool
    shapes: tuple[tuple[int, ...], ...]  # of the tensors among its arguments
    passes_gradient_on: bool  # its first argument needs one, so backward goes on to the layers before it


PlainCall = tuple[int, bool, tuple[tuple[int, ...], ...], bool]  # the fields of a `Call`, which takes longer to make


class CallListener(Protocol):
    layers: Container[int]  # whose calls it is told of

    def entered(self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Returns whether `left` is to follow."""

    def left(self, layer: Layer, output: Any) -> None: ...


class Probes:
    """Outside a step and its thread, a probe only passes the call on.

    A fault of ours never reaches the model: it is kept as `error`.

    `around_new_work(layer)` may return a context for a call without gradients that no observed step has made.
    """

    def __init__(
        self, layers: list[Layer], around_new_work: Callable[[Layer], AbstractContextManager[Any] | None]
    ) -> None:
        self.layers = layers
        self.calls: list[PlainCall] = []
        self.known_without_grad: set[int] = set()
        self._around_new_work = around_new_work
        self._interceptors = {
            layer.index: modules.Interceptor(layer.module, partial(self._on_call, layer)) for layer in layers
        }
        self._attached: set[int] = set()
        self.listener: CallListener | None = None
        self.thread_in_step: int | None = None  # another thread may use the model meanwhile, as an actor does
        self.run_by_another_thread: str | None = None  # the name of such a part
        self._is_in_new_work = False
        self.error: Exception | None = None
        if compiler.is_in_use():
            self._drop(filter(_would_be_traced, layers))

    def attach_to(self, layers: Iterable[int]) -> None:
        """These layers and no others."""
        wanted = self._interceptors.keys() & layers
        for index in self._attached - wanted:
            self._interceptors[index].detach()
        for index in wanted - self._attached:
            self._interceptors[index].attach()
        self._attached = wanted

    def attach_to_all(self) -> None:
        self.attach_to(self._interceptors)

    def keep_out_of_compiled_code(self) -> None:
        """As compilation begins. Any compiled function may call any layer, so we drop the probes that it would trace.

        A layer with a compiled `forward` keeps its probe for as long as nothing else is compiled.
        """
        self._drop(filter(_would_be_traced, self.layers))
        if backward_node() is None and not any(map(modules.has_compiled_forward, frames.running_modules())):
            self._drop(layer for layer in self.layers if modules.has_compiled_forward(layer.module))

    def _drop(self, layers: Iterable[Layer]) -> None:
        for layer in layers:
            if layer.index in self._interceptors:
                self._interceptors.pop(layer.index).detach()
                self._attached.discard(layer.index)

    def _on_call(self, layer: Layer, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if backward_node() is not None:  # it is recomputation
            return call(*args, **kwargs)
        if self.thread_in_step != get_ident():
            if self.thread_in_step is not None:
                self.run_by_another_thread = layer.part
            return call(*args, **kwargs)
        has_grad = is_grad_enabled()
        if not has_grad and layer.index not in self.known_without_grad and not self._is_in_new_work:
            context = self._around_new_work(layer)
            if context is not None:
                return self._call_new_work(context, partial(self._on_call, layer, call, *args, **kwargs))
        listener = self.listener
        try:
            values = (*args, *kwargs.values()) if kwargs else args
            passes_on = has_grad and bool(values) and isinstance(values[0], Tensor) and values[0].requires_grad
            self.calls.append((layer.index, has_grad, shapes_among(values), passes_on))
            if not (listener and layer.index in listener.layers and listener.entered(layer, args, kwargs)):
                listener = None
        except Exception as error:
            self.error, listener = error, None
        if listener is None:
            return call(*args, **kwargs)
        output = None
        try:
            output = call(*args, **kwargs)
            return output
        finally:
            try:
                listener.left(layer, output)
            except Exception as error:
                self.error = error

    def _call_new_work(self, context: AbstractContextManager[Any], call: Callable[[], Any]) -> Any:
        self._is_in_new_work = True
        try:
            with context:
                return call()
        finally:
            self._is_in_new_work = False


def _would_be_traced(layer: Layer) -> bool:
    return not modules.is_compiled(layer.module) and modules.dynamo_would_trace_interceptor(layer.module)
