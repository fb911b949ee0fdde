"""Watches a step as `dispatch.watch` does, and also tells when each piece of work begins."""

from types import FrameType
from typing import Any, Protocol

import torch
from torch.utils import _python_dispatch

from lightning_throughput._torch import dispatch
from lightning_throughput.patching import Patches

STARTS_BACKWARD = "_engine_run_backward"  # the name of a function
_MODULE_CALL = torch.nn.Module._call_impl.__code__


class Stopwatch(Protocol):
    """What a listener needs besides. Its methods must not raise."""

    def work_begins(self) -> None: ...

    def opaque_work_ended(self) -> None:
        """A compiled graph, or another kernel that bypasses the dispatcher, has returned."""


def watch_with_stopwatch(listener: Any, patches: Patches) -> None:
    """`listener` is both a `Listener` and a `Stopwatch`."""
    dispatch.watch(listener, patches)
    for mode in _python_dispatch._get_current_dispatch_mode_stack():
        if getattr(mode, "listener", None) is listener:
            # The same mode in the same place, so that a timed step runs exactly as any observed one does.
            mode.__class__ = _TimingWatcher


class _TimingWatcher(dispatch._Watcher):
    listener: Any
    _is_muted = False
    _open_operators = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._is_muted:
            self.listener.work_begins()
        self._open_operators += 1
        try:
            return super().__torch_dispatch__(func, types, args, kwargs)
        finally:
            self._open_operators -= 1

    @property
    def muted(self) -> bool:
        return self._is_muted

    @muted.setter
    def muted(self, muted: bool) -> None:
        """The mode is muted for just as long as opaque work runs. Inside an operator, that work is the operator's."""
        was_muted, self._is_muted = self._is_muted, muted
        if self._open_operators or muted == was_muted:
            return
        if muted:
            self.listener.work_begins()
        else:
            self.listener.opaque_work_ended()


def module_called_in(frame: FrameType) -> torch.nn.Module | None:
    return frame.f_locals.get("self") if frame.f_code is _MODULE_CALL else None


def is_loss(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.modules.loss._Loss)
