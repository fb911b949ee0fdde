"""Keeps the token ids that the model receives in a step, with the arguments of the calls that brought them there."""

from collections.abc import Container, Iterable
from itertools import groupby
from typing import Any, NamedTuple

import torch

from lightning_throughput.counting.fields import IDS_NAME
from lightning_throughput.counting.mask_copies import MaskCopies
from lightning_throughput.probes.layers import Layer

# Generation calls the model once a token. Only the first of such calls is ever counted.
_MAX_CALLS_WITHOUT_GRAD = 8
_INTEGERS = (torch.int64, torch.int32)
WIDEST_TUPLE = 3  # (head, relation, tail) or (user, item), which are no sequences


class Caller(NamedTuple):
    layer: Layer
    arguments: dict[str | int, torch.Tensor]  # only ids, masks and the like


class IdsCall(NamedTuple):
    """A call of a layer that looks ids up, or of a compiled module that holds one."""

    layer: Layer
    has_grad: bool
    ids: torch.Tensor
    callers: list[Caller]  # outermost first


_Frame = tuple[Layer, tuple[Any, ...], dict[Any, Any]]  # a layer that is running, with its args and kwargs


class TappedCall(NamedTuple):
    has_grad: bool
    ids: torch.Tensor
    stack: tuple[_Frame, ...]  # the embedding comes last


class IdsTap:
    """A listener for the probes. It keeps the ids of `embeddings`, and the arguments of the `callers` around them."""

    def __init__(self, embeddings: frozenset[int] = frozenset(), callers: frozenset[int] = frozenset()) -> None:
        self._embeddings = embeddings
        self.layers: Container[int] = embeddings | callers
        self.calls: list[TappedCall] = []
        self._stack: list[_Frame] = []
        self.mask_copies: MaskCopies | None = None

    def entered(self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if self.mask_copies:
            args, kwargs = self.mask_copies.in_arguments(layer, args, kwargs)
        if layer.index not in self._embeddings:
            self._stack.append((layer, args, kwargs))
            return True
        ids = args[0] if len(args) == 1 and not layer.is_compiled else None
        if type(ids) is torch.Tensor and ids.dtype in _INTEGERS and ids.ndim and torch.is_grad_enabled():
            self.calls.append(TappedCall(True, ids, (*self._stack, (layer, args, kwargs))))  # the usual case
        else:
            self._keep_ids(layer, args, kwargs)
        return False

    def _keep_ids(self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        has_grad, stack = torch.is_grad_enabled(), (*self._stack, (layer, args, kwargs))
        if not has_grad:
            if [call.has_grad for call in self.calls].count(False) >= _MAX_CALLS_WITHOUT_GRAD:
                return
            stack = tuple((frame[0], (), _caller(*frame).arguments) for frame in stack)  # lets go of any cache
        ids = ids_given_to(layer, args, kwargs)
        if ids is not None and ids.ndim:
            self.calls.append(TappedCall(has_grad, ids, stack))

    def left(self, layer: Layer, output: Any) -> None:
        self._stack.pop()


def ids_calls(calls: Iterable[TappedCall]) -> list[IdsCall]:
    found = []
    for call in calls:
        *callers, own = [_caller(*frame) for frame in call.stack]
        if own.layer.is_compiled or len(own.arguments) > 1:  # it may have been given the mask itself
            callers.append(own)
        found.append(IdsCall(own.layer, call.has_grad, call.ids, callers))
    return _with_time_steps_joined(found) if len(found) > WIDEST_TUPLE else found


def _with_time_steps_joined(calls: list[IdsCall]) -> list[IdsCall]:
    """A recurrent model may embed its rows one column at a time."""
    joined = []
    for _, group in groupby(calls, lambda call: (call.layer, call.has_grad, call.ids.shape)):
        run = list(group)
        first = run[0]
        columns = {call.ids.data_ptr(): call.ids for call in run}  # a closure may run them all again
        if first.has_grad and first.ids.shape[1:] in ((), (1,)) and len(columns) > WIDEST_TUPLE:
            joined.append(first._replace(ids=torch.column_stack(list(columns.values()))))
        else:
            joined += run
    return joined


def _caller(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Caller:
    names = layer.parameter_names
    named = [(names[i] if i < len(names) else i, value) for i, value in enumerate(args)]
    return Caller(layer, _ids_and_masks([*named, *kwargs.items()]))


def _ids_and_masks(named: Iterable[tuple[Any, Any]]) -> dict[str | int, torch.Tensor]:
    arguments = {}
    for name, value in named:
        if isinstance(value, torch.Tensor):
            if not value.dtype.is_floating_point or "mask" in str(name):
                arguments[name] = value
        elif type(value) is dict:  # the whole batch, as one argument
            arguments.update(_ids_and_masks(value.items()))
    return arguments


def ids_given_to(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor | None:
    arguments = _caller(layer, args, kwargs).arguments
    integers = {name: value for name, value in arguments.items() if value.dtype in _INTEGERS and value.ndim}
    if len(integers) > 1:
        integers = {name: value for name, value in integers.items() if IDS_NAME.search(str(name))} or integers
    ids = next(iter(integers.values()), None)
    return ids.values() if ids is not None and ids.is_nested else ids
