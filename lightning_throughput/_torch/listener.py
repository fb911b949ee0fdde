"""What a listener is told of a step, and how the code that tells it finds it."""

import threading
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch.utils import _python_dispatch

from lightning_throughput._torch.triton import Launch

_C: Any = torch._C


class Listener(Protocol):
    """Hears of each piece of work in a step. Its methods must not raise."""

    def operator(self, op: Any, args: Any, kwargs: Any, out: Any) -> None: ...

    def unwrapping(self, args: Any) -> None:
        """An operator takes a tensor subclass, which is about to turn it into operators on plain tensors."""

    def compiled_graph(self, source: str, inputs: list[Any]) -> None: ...

    def triton_kernel(self, launch: Launch, inside: Any) -> None:
        """`inside` is the custom operator that launches it, if any."""

    def forward_began(self, function: type, args: Any, kwargs: Any) -> None: ...

    def forward_ended(self, out: Any, node: Any = None) -> None:
        """`out` is None if the `autograd.Function` raised, as it does when checkpointing has recomputed enough.

        Its `node` is given if the outputs do not yet lead to it.
        """

    def backward_began(self, node: Any) -> None: ...

    def backward_ended(self) -> None: ...

    def native_functions(self) -> Iterable[tuple[str, str]]:
        """The functions of extension modules whose calls it wants to hear of, as (module, name)."""

    def native_call(self, module: str, name: str, args: Any, kwargs: Any) -> None: ...

    def unseen(self, name: str, remedy: str) -> None:
        """Work ran that nothing can look into. The `remedy` is for the user."""


class ListeningMode(_python_dispatch.TorchDispatchMode):
    """A mode that carries a listener. autograd hands modes on to its own threads, and so the listener too."""

    supports_higher_order_operators = True

    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self.listener = listener
        self.muted = False  # inside a compiled graph or a Triton launch, which is reported as a whole

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    # The base class also saves and restores process-wide flags, which two threads would leave set for good.

    def __enter__(self) -> Any:
        _C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *_: Any) -> None:
        self.remove()

    def remove(self) -> None:
        """In a forked child it may lie below other modes, or have belonged to another thread."""
        above = []
        while self in _python_dispatch._get_current_dispatch_mode_stack():
            mode = _C._pop_torch_dispatch_stack(None)
            if mode is self:
                break
            above.append(mode)
        for mode in reversed(above):
            _C._push_on_torch_dispatch_stack(mode)

    def run_muted(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before, self.muted = self.muted, True
        try:
            return call(*args, **kwargs)
        finally:
            self.muted = before


class _ThreadState(threading.local):
    # torch takes a mode off the stack while it handles an operator, and a custom one may launch Triton kernels.
    mode: ListeningMode | None = None
    operator: Any = None


thread_state = _ThreadState()


def mode_on_stack() -> ListeningMode | None:
    """The mode that would see an operator called from here."""
    for mode in reversed(_python_dispatch._get_current_dispatch_mode_stack()):
        if isinstance(mode, ListeningMode):
            return mode
    return None
