"""Intercepts the calls of some layers, and notes the shapes of their inputs."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch.nn.utils.rnn import PackedSequence

from lightning_throughput._torch import autograd, compiler, modules
from lightning_throughput._torch.shapes import shape_of_work
from lightning_throughput.probes.layers import Layer

_MAX_INPUTS = 4  # of one call


class Call(NamedTuple):
    layer: int
    has_grad: bool
    shapes: tuple[tuple[int, ...], ...]  # of the tensors among its arguments


class CallListener(Protocol):
    """Is told of the calls of the layers in `layers`, or of all that are probed if that is None."""

    layers: frozenset[int] | None

    def entered(self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None: ...

    def left(self, layer: Layer, output: Any) -> None: ...


class Probes:
    """Outside a step, a probe only passes the call on. A fault of ours never reaches the model: `stop` raises it.

    `around_new_work(layer)` may return a context for a call without gradients that no observed step has made.
    """

    def __init__(
        self, layers: list[Layer], around_new_work: Callable[[Layer], AbstractContextManager[Any] | None]
    ) -> None:
        self.layers = layers
        self.calls: list[Call] = []
        self.known_without_grad: set[int] = set()
        self._around_new_work = around_new_work
        self._interceptors = {
            layer.index: modules.Interceptor(layer.module, partial(self._on_call, layer)) for layer in layers
        }
        self._attached: set[int] = set()
        self._is_in_step = False
        self._depth = 0
        self._listener: CallListener | None = None
        self._error: Exception | None = None
        if compiler.is_in_use():
            self.keep_out_of_compiled_code()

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
        """Any compiled function may call any layer, so we let go of those whose probe it would trace."""
        for layer in self.layers:
            is_at_risk = not modules.is_compiled(layer.module) and modules.dynamo_would_trace_interceptor(layer.module)
            if is_at_risk and layer.index in self._interceptors:
                self._interceptors.pop(layer.index).detach()
                self._attached.discard(layer.index)

    def start(self) -> None:
        self.calls, self._depth, self._listener, self._is_in_step = [], 0, None, True

    def listen(self, listener: CallListener | None) -> None:
        self._listener = listener

    def stop(self) -> None:
        error, self._error, self._listener, self._is_in_step = self._error, None, None, False
        if error:
            raise error

    def _on_call(self, layer: Layer, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_in_step or autograd.backward_node() is not None:  # in backward it is recomputation
            return call(*args, **kwargs)
        has_grad = torch.is_grad_enabled()
        if not has_grad and not self._depth and layer.index not in self.known_without_grad:
            context = self._around_new_work(layer)
            if context is not None:
                with context:
                    return self._noted_call(layer, has_grad, call, args, kwargs)
        return self._noted_call(layer, has_grad, call, args, kwargs)

    def _noted_call(self, layer: Layer, has_grad: bool, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        listener = self._listener
        if listener and listener.layers is not None and layer.index not in listener.layers:
            listener = None
        try:
            self.calls.append(Call(layer.index, has_grad, _input_shapes(args, kwargs)))
            if listener:
                listener.entered(layer, args, kwargs)
        except Exception as error:
            self._error, listener = error, None
        self._depth += 1
        output = None
        try:
            output = call(*args, **kwargs)
            return output
        finally:
            self._depth -= 1
            if listener:
                try:
                    listener.left(layer, output)
                except Exception as error:
                    self._error = error


def _input_shapes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[int, ...], ...]:
    shapes = []
    for value in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(value, torch.Tensor):
            shapes.append(shape_of_work(value))
        elif type(value) is PackedSequence:
            shapes.append(value.data.shape)
    return tuple(shapes[:_MAX_INPUTS])
