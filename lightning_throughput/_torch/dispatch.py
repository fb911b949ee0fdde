"""A dispatch mode that tells a listener of every operator, and changes none of them."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode

from lightning_throughput._torch.compiler import is_tracing
from lightning_throughput._torch.operators import dispatches_itself, name_of, tensors_in, tree_map
from lightning_throughput.patching import Patches, SharedPatches

__all__ = ["DispatchMode"]

_C: Any = torch._C

# Under inference_mode these arrive whole. Their own kernel is run under the mode, to see what it calls.
_COMPOSITES = {
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "_convolution_mode"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
    *("scaled_dot_product_attention", "einsum", "bilinear", "tensordot", "inner", "cdist"),
    *("linalg_matmul", "linalg_multi_dot"),
}
_CONTROL_FLOW = {"cond", "while_loop", "scan", "map_impl", "invoke_subgraph"}


class Listener(Protocol):
    """Its methods must not raise."""

    def operator(self, op: Any, args: Any, kwargs: Any, out: Any) -> None: ...

    def compiled_graph(self, source: str, inputs: list[Any]) -> None: ...

    def triton_kernel(self, kernel: Any) -> None: ...


def watch(listener: Listener, patches: Patches) -> None:
    """Tell the listener of all work in this thread, and in its backward passes, until the patches are undone."""
    check_names()
    _global_patches.keep_for(patches)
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
    DispatchMode.ignore_compile_internals()
    is_tracing()
    _ = torch.ops.aten.mm.default._op_dk, _C._AutoDispatchBelowADInplaceOrView, _C._DisableTorchDispatch
    _ = _C._RestorePythonTLSSnapshot, _python_dispatch._disable_current_modes
    _keys_restored(torch.ops.aten.mm.default)


class _ThreadState(threading.local):
    # torch takes a mode off the stack while it handles an operator, and a custom one may launch Triton kernels.
    running_custom_operator: "_Watcher | None" = None


_thread = _ThreadState()


class _Watcher(DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self.listener = listener
        self.muted = False  # inside a compiled graph, which is priced as a whole

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    # The base class also saves and restores process-wide flags, which two threads would leave set for good.

    def __enter__(self) -> "_Watcher":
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

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_tracing():
            return func(*args, **kwargs)
        if any(map(dispatches_itself, types)):
            return NotImplemented  # the subclass unwraps itself, and we see its local work
        if func.namespace != "aten":
            out = self._run_custom_operator(func, args, kwargs)
        elif name_of(func) in _COMPOSITES and not any(tensor.is_nested for tensor in tensors_in(args)):
            with self, _keys_restored(func):
                return func._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        else:
            with _keys_restored(func):
                out = func(*args, **kwargs)
        if not self.muted:
            self.listener.operator(func, args, kwargs, out)
        return out

    def _run_custom_operator(self, func: Any, args: Any, kwargs: Any) -> Any:
        before, _thread.running_custom_operator = _thread.running_custom_operator, self
        try:
            if func.namespace == "higher_order":
                return func(*(tree_map(self._watched, args) if name_of(func) in _CONTROL_FLOW else args), **kwargs)
            with _keys_restored(func):
                return func(*args, **kwargs)
        finally:
            _thread.running_custom_operator = before

    def _watched(self, branch: Any) -> Any:
        if not callable(branch) or isinstance(branch, torch.Tensor):
            return branch

        def run(*args: Any, **kwargs: Any) -> Any:
            with self:
                return branch(*args, **kwargs)

        run._boxed_call = getattr(branch, "_boxed_call", False)  # type: ignore[attr-defined]
        return run


def _keys_restored(op: Any) -> Any:
    """A mode runs with every dispatch key above Python off, and the kernel would inherit that."""
    included, keys = _C._dispatch_tls_local_include_set(), _C.DispatchKey
    if op.namespace == "aten":
        excluded = _C._dispatch_tls_local_exclude_set()
        return _C._ForceDispatchKeyGuard(
            included, excluded.remove(keys.Conjugate).remove(keys.Negative).remove(keys.ZeroTensor)
        )
    with _C._RestorePythonTLSSnapshot():
        excluded = _C._dispatch_tls_local_exclude_set()
    with _C._ForceDispatchKeyGuard(included, excluded), _C._AutoDispatchBelowADInplaceOrView():
        return _C._ForceDispatchKeyGuard(included, _C._dispatch_tls_local_exclude_set())


def _current_watcher() -> _Watcher | None:
    """The patches below serve the whole process, so each call asks whether its own thread is being watched."""
    for mode in reversed(_python_dispatch._get_current_dispatch_mode_stack()):
        if isinstance(mode, _Watcher):
            return mode
    return _thread.running_custom_operator


def _patch_torch(patches: Patches) -> None:
    from torch._inductor.output_code import CompiledFxGraph

    patches.replace(CompiledFxGraph, "__call__", _reporting_graph(CompiledFxGraph.__call__))
    patches.replace(torch.Tensor, "__new__", staticmethod(_unwatched_new(torch.Tensor.__new__)))
    if triton := sys.modules.get("triton.runtime.jit"):
        patches.replace(triton.JITFunction, "run", _reporting_kernel(triton.JITFunction.run))


_global_patches = SharedPatches(_patch_torch)


def _reporting_graph(call: Callable[..., Any]) -> Callable[..., Any]:
    """Inductor's kernels (Triton, C++, CUDA graphs) bypass the dispatcher, but it keeps each graph's source."""

    def reported_call(graph: Any, inputs: list[Any]) -> Any:
        watcher = _current_watcher()
        if watcher is None or watcher.muted or is_tracing():
            return call(graph, inputs)
        with unwatched():
            watcher.listener.compiled_graph(getattr(graph, "inductor_post_grad_graph_str", ""), inputs)
        watcher.muted = True
        try:
            return call(graph, inputs)
        finally:
            watcher.muted = False

    return reported_call


def _reporting_kernel(run: Callable[..., Any]) -> Callable[..., Any]:
    def reported_run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if watcher := _current_watcher():
            watcher.listener.triton_kernel(kernel)
        return run(kernel, *args, **kwargs)

    return reported_run


def _unwatched_new(new: Callable[..., Any]) -> Callable[..., Any]:
    """Under any mode, `Subclass(...)` is handed a plain tensor that it cannot adopt, and raises."""

    def unwatched_new(cls: type, *args: Any, **kwargs: Any) -> Any:
        with nullcontext() if cls is torch.Tensor else _C._DisableTorchDispatch():
            return new(cls, *args, **kwargs)

    return unwatched_new
