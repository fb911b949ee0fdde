"""Tells when a loop's optimizers step."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch

from lightning_throughput._torch import autograd
from lightning_throughput.integrations.plain.scaler import follow_scaler_step
from lightning_throughput.patching import Patches


class StepListener(Protocol):
    def optimizer_began(self) -> None: ...

    def optimizer_ended(self) -> None: ...

    def closure_began(self) -> None: ...


class Optimizers:
    """A step that a `GradScaler` skips is a step too: it took its time and its batches."""

    def __init__(self, optimizers: Sequence[Any], listener: StepListener) -> None:
        self._optimizers = [_innermost(optimizer) for optimizer in optimizers]
        self._listener = listener
        self._stepped: set[int] = set()
        self._depth = 0  # a scaler calls the optimizer, and an optimizer may call its base class

    @property
    def any_has_stepped(self) -> bool:
        return bool(self._stepped)

    @property
    def all_have_stepped(self) -> bool:
        return len(self._stepped) == len(self._optimizers)

    def reset(self) -> None:
        self._stepped.clear()
        self._depth = 0  # a step that raised never called its second hook

    def attach(self, patches: Patches) -> None:
        """We use torch's hooks where we can, since schedulers and scalers look into `optimizer.step` itself."""
        follow_scaler_step(self._around_scaler_step, patches)
        for optimizer in self._optimizers:
            try:
                patches.on_undo(optimizer.register_step_pre_hook(self._before_step).remove)
                patches.on_undo(optimizer.register_step_post_hook(self._after_step).remove)
            except AttributeError:  # it is no optimizer of torch's, or never ran their `__init__`
                patches.wrap(optimizer, "step", self._around_step_of(optimizer))

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        self._begin()
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._followed(kwargs["closure"])}
        if len(args) == 2 and callable(args[1]) and not isinstance(args[1], torch.nn.Module):
            return (args[0], self._followed(args[1])), kwargs  # the first is the optimizer
        return None

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        self._stepped.add(id(optimizer))
        self._depth = max(self._depth - 1, 0)
        if self._depth == 0 and autograd.backward_node() is None:
            self._listener.optimizer_ended()

    def _begin(self) -> None:
        self._depth += 1
        if self._depth == 1 and autograd.backward_node() is None:  # some optimizers step inside backward
            self._listener.optimizer_began()

    def _around_scaler_step(self, optimizer: Any, step: Callable[[], Any]) -> Any:
        optimizer = _innermost(optimizer)
        if not any(optimizer is own for own in self._optimizers):
            return step()
        self._begin()
        result = step()
        self._after_step(optimizer)
        return result

    def _around_step_of(self, optimizer: Any) -> Callable[..., Any]:
        def around(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return self._around_scaler_step(optimizer, lambda: step(*args, **kwargs))

        return around

    def _followed(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """Given a new function at each step, torch 2.6 would compile the optimizer again each time."""
        return partial(self._run_closure, closure)

    def _run_closure(self, closure: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The closure is the model's, however often the optimizer calls it."""
        self._listener.closure_began()
        loss = closure(*args, **kwargs)
        self._listener.optimizer_began()
        return loss


def _innermost(optimizer: Any) -> Any:
    """Fabric, accelerate and DeepSpeed all keep the real one as `optimizer`."""
    inner = getattr(optimizer, "optimizer", None)
    if inner is optimizer or not callable(getattr(inner, "step", None)):
        return optimizer
    return _innermost(inner)
