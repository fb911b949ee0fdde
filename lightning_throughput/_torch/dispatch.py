"""A dispatch mode that tells a listener of every operator, and changes none of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from functools import cache
from typing import Any

import torch
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode

from lightning_throughput._torch import bypasses, compiler
from lightning_throughput._torch.listener import Listener, ListeningMode, thread_state
from lightning_throughput._torch.operators import dispatches_itself, is_always_a_view, name_of, tensors_in, tree_map
from lightning_throughput.patching import Patches

__all__ = ["DispatchMode"]

_C: Any = torch._C

# Under inference_mode these arrive whole. Their own kernel is run under the mode, to see what it calls.
_COMPOSITES = {
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "_convolution_mode"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
    *("scaled_dot_product_attention", "einsum", "bilinear", "tensordot", "inner", "cdist"),
    *("linalg_matmul", "linalg_multi_dot", "stft", "istft"),
    *(f"fft_{kind}fft{axes}" for kind in ("", "i", "r", "ir", "h", "ih") for axes in ("", "2", "n")),
}
_CONTROL_FLOW = {"cond", "while_loop", "scan", "map_impl", "invoke_subgraph"}
# Their kernels make no lazily conjugated or negated tensor to pass to others, and so need no keys restored.
_SIMPLE_ARITHMETIC = {"add", "sub", "mul", "div", "neg", "pow", "sum", "mean", "add_", "mul_"}


class _Kind(Enum):
    SIMPLE = auto()  # most operators of a step
    COMPOSITE = auto()
    OTHER_ATEN = auto()
    CUSTOM = auto()


_SIMPLE = _Kind.SIMPLE  # an Enum's members are slow to look up


def why_not_observe() -> str | None:
    """The cause, if no step can be observed.

    Compiled code on torch 2.6 to 2.9 is no such cause, since only a step can show that it runs any. The mode then
    leaves before that code begins, and the listener is told that it went unseen.
    """
    if compiler.release() < (2, 6):
        return f"observing a step needs torch 2.6 or newer, and this is {torch.__version__}"
    return None


def watch(listener: Listener, patches: Patches) -> None:
    """Tell the listener of all work in this thread, and in its backward passes, until the patches are undone."""
    check_names()
    compiler.keep_dynamo_out()
    bypasses.report(listener, patches)
    watcher = _Watcher(listener)
    watcher.__enter__()
    patches.on_undo(watcher.remove)


@contextmanager
def watching(listener: Listener) -> Iterator[None]:
    patches = Patches()
    try:
        watch(listener, patches)
        yield
    finally:
        patches.undo()


def unwatched() -> Any:
    return _python_dispatch._disable_current_modes()


def check_names() -> None:
    """Fail before the step if this torch lacks a name, since inside an operator a failure would be the step's."""
    if cause := why_not_observe():
        raise RuntimeError(cause)
    with compiler.dynamo_paused():
        compiler.is_tracing()
    _ = torch.ops.aten.mm.default._op_dk, _C._AutoDispatchBelowADInplaceOrView, _C._DisableTorchDispatch
    _ = _C._RestorePythonTLSSnapshot, _python_dispatch._disable_current_modes
    _keys_restored(torch.ops.aten.mm.default)


class _Watcher(ListeningMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if compiler.is_tracing():
            return func(*args, **kwargs)
        if types and any(map(dispatches_itself, types)):
            if not self.muted:
                self.listener.unwrapping(args)
            return NotImplemented  # the subclass unwraps itself, and we see its local work
        kind = _kind_of(func)
        if kind is _SIMPLE:
            out = func(*args, **kwargs)
        elif kind is _Kind.CUSTOM:
            out = self._run_custom_operator(func, args, kwargs)
        elif kind is _Kind.COMPOSITE and not any(tensor.is_nested for tensor in tensors_in(args)):
            with self, _keys_restored(func):
                return func._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        else:
            with _keys_restored(func):
                out = func(*args, **kwargs)
        if not self.muted:
            self.listener.operator(func, args, kwargs, out)
        return out

    def _run_custom_operator(self, func: Any, args: Any, kwargs: Any) -> Any:
        before = thread_state.mode, thread_state.operator
        thread_state.mode, thread_state.operator = self, func
        try:
            if func.namespace == "higher_order":
                return func(*(tree_map(self._watched, args) if name_of(func) in _CONTROL_FLOW else args), **kwargs)
            with _keys_restored(func):
                return func(*args, **kwargs)
        finally:
            thread_state.mode, thread_state.operator = before

    def _watched(self, branch: Any) -> Any:
        if not callable(branch) or isinstance(branch, torch.Tensor):
            return branch

        def run(*args: Any, **kwargs: Any) -> Any:
            with self:
                return branch(*args, **kwargs)

        run._boxed_call = getattr(branch, "_boxed_call", False)  # type: ignore[attr-defined]
        return run


@cache
def _kind_of(op: Any) -> _Kind:
    if op.namespace != "aten":
        return _Kind.CUSTOM
    if is_always_a_view(op) or name_of(op) in _SIMPLE_ARITHMETIC:
        return _Kind.SIMPLE
    return _Kind.COMPOSITE if name_of(op) in _COMPOSITES else _Kind.OTHER_ATEN


@cache
def _keys_of_lazy_values() -> Any:
    keys = _C.DispatchKey
    return _C.DispatchKeySet(keys.Conjugate) | _C.DispatchKeySet(keys.Negative) | _C.DispatchKeySet(keys.ZeroTensor)


def _keys_restored(op: Any) -> Any:
    """A mode runs with every dispatch key above Python off, and the kernel would inherit that."""
    included = _C._dispatch_tls_local_include_set()
    if op.namespace == "aten":
        return _C._ForceDispatchKeyGuard(included, _C._dispatch_tls_local_exclude_set() - _keys_of_lazy_values())
    with _C._RestorePythonTLSSnapshot():
        excluded = _C._dispatch_tls_local_exclude_set()
    with _C._ForceDispatchKeyGuard(included, excluded), _C._AutoDispatchBelowADInplaceOrView():
        return _C._ForceDispatchKeyGuard(included, _C._dispatch_tls_local_exclude_set())
