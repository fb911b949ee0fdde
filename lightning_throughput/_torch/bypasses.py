"""Reports the work that bypasses the dispatcher, by wrapping its few ways out of Python for an observed step.

The wrappers serve the whole process, so each call asks whether its own thread is being watched.
"""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction, _SingleLevelFunction
from torch.utils import _python_dispatch

from lightning_throughput._torch import autograd, backward, compiler, triton
from lightning_throughput._torch.listener import Listener, ListeningMode, mode_on_stack, thread_state
from lightning_throughput.patching import Patches, SharedPatches

_C: Any = torch._C


class _Unseen(NamedTuple):
    name: str
    remedy: str


_COMPILED_AUTOGRAD = _Unseen("compiled autograd", "Switch it off")
_COMPILED_ON_OLD_TORCH = _Unseen("torch.compile (which cannot be observed before torch 2.10)", "Upgrade torch")
_REPLAY = _Unseen("a CUDA graph that the step replays itself", "Leave CUDA graphs to torch.compile")
_PACKAGED_MODEL = _Unseen("a model that AOTInductor compiled", "Run the model that it was made from")


def report(listener: Listener, patches: Patches) -> None:
    _torch_patches.keep_for(patches)
    backward.follow_engine(_unwatched_if_compiled, patches)
    for module, name in listener.native_functions():
        if hasattr(sys.modules.get(module), name):
            _native_patches(module, name).keep_for(patches)


def _patch_torch(patches: Patches) -> None:
    from torch._dynamo import eval_frame
    from torch._inductor.output_code import CompiledFxGraph

    patches.replace(CompiledFxGraph, "__call__", _reporting_graph(CompiledFxGraph.__call__))
    patches.replace(torch.Tensor, "__new__", staticmethod(_unwatched_new(torch.Tensor.__new__)))
    patches.replace(torch.cuda.CUDAGraph, "replay", _reporting_unseen(_REPLAY, torch.cuda.CUDAGraph.replay))
    if package := sys.modules.get("torch._inductor.package.package"):
        model_class = package.AOTICompiledModel
        patches.replace(model_class, "__call__", _reporting_unseen(_PACKAGED_MODEL, model_class.__call__))
    # Aliases such as `swiglu = SwiGLU.apply` must be seen too. Before torch 2.14, `Function.apply` is Python that calls
    # its base's. Since then it is native, and the first Python that it calls makes the node.
    if isinstance(vars(torch.autograd.Function)["apply"], classmethod):
        patches.replace(_SingleLevelFunction, "apply", classmethod(_reported_apply))
    else:
        patches.replace(BackwardCFunction, "__init__", _report_coming_forward)
    patches.replace(BackwardCFunction, "apply", _reporting_backward(BackwardCFunction.apply))
    if hasattr(BackwardCFunction, "apply_boxed"):
        patches.replace(BackwardCFunction, "apply_boxed", _reporting_backward(BackwardCFunction.apply_boxed))
    for launcher in triton.launchers():
        patches.replace(launcher, "run", _reporting_kernel(launcher.run))
    if not compiler.tolerates_dispatch_modes():
        patches.replace(eval_frame, "_maybe_set_eval_frame", _leaving_first(eval_frame._maybe_set_eval_frame))


_torch_patches = SharedPatches(_patch_torch)


@cache
def _native_patches(module: str, name: str) -> SharedPatches:
    def patch(patches: Patches) -> None:
        patches.wrap(sys.modules[module], name, partial(_reported_native_call, module, name))

    return SharedPatches(patch)


def _listening(mode: ListeningMode | None) -> ListeningMode | None:
    return None if mode is None or mode.muted or compiler.is_tracing() else mode


def _tell(method: Callable[..., None], *args: Any) -> None:
    """The listener may run operators of its own, which neither a mode nor the compiler should see."""
    with compiler.dynamo_paused(), _python_dispatch._disable_current_modes():
        method(*args)


def _reporting_graph(call: Callable[..., Any]) -> Callable[..., Any]:
    """Inductor's kernels (Triton, C++, CUDA graphs) bypass the dispatcher, but it keeps each graph's source."""

    def reported_call(graph: Any, inputs: list[Any]) -> Any:
        mode = _listening(mode_on_stack())
        if mode is None:
            return call(graph, inputs)
        _tell(mode.listener.compiled_graph, getattr(graph, "inductor_post_grad_graph_str", ""), inputs)
        return mode.run_muted(call, graph, inputs)

    return reported_call


def _reporting_kernel(run: Callable[..., Any]) -> Callable[..., Any]:
    def reported_run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        on_stack = mode_on_stack()
        mode = on_stack or thread_state.mode
        if mode is None or compiler.is_tracing():
            return run(kernel, *args, **kwargs)
        inside = None if on_stack else thread_state.operator
        # A compiled graph's source names its own kernels, but not those that its custom operators launch.
        if (inside is not None or not mode.muted) and not triton.is_trial(kwargs):
            _tell(mode.listener.triton_kernel, triton.launch_of(kernel, args, kwargs), inside)
        return mode.run_muted(run, kernel, *args, **kwargs)

    return reported_run


def _reported_apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    apply = super(_SingleLevelFunction, function).apply
    mode = _listening(mode_on_stack())
    if mode is None or not issubclass(function, torch.autograd.Function):  # or else it is one level of a `vmap`
        return apply(*args, **kwargs)
    _tell(mode.listener.forward_began, function, args, kwargs)
    return _run_forward(mode, partial(apply, *args, **kwargs))


def _run_forward(mode: ListeningMode, forward: Callable[[], Any], node: Any = None) -> Any:
    """The listener is told of its end even if it raises."""
    out = None
    try:
        out = forward()
        return out
    finally:
        _tell(mode.listener.forward_ended, out, node)


def _report_coming_forward(node: Any) -> None:
    """The node's `forward` is looked up next. It is replaced only until then, or the compiler's guards would see it."""
    mode = _listening(mode_on_stack())
    function: Any = autograd.function_of(node)
    if mode is None or function is None or not issubclass(function, torch.autograd.Function):
        return
    forward, had_grad, until_called = function.forward, torch.is_grad_enabled(), Patches()

    def reported_forward(*args: Any, **kwargs: Any) -> Any:
        until_called.undo()
        if mode_on_stack() is not mode:  # another thread came first
            return forward(*args, **kwargs)
        inputs = args[1:] if args and args[0] is node else args  # with `setup_context`, it takes no context
        with torch.set_grad_enabled(had_grad):
            _tell(mode.listener.forward_began, function, inputs, kwargs)
        return _run_forward(mode, partial(forward, *args, **kwargs), node)

    until_called.replace(function, "forward", staticmethod(reported_forward))


def _reporting_backward(apply: Callable[..., Any]) -> Callable[..., Any]:
    def reported_apply(node: Any, *gradients: Any) -> Any:
        mode = _listening(mode_on_stack())
        function = autograd.function_of(node)
        if mode is None or function is None or autograd.is_torchs_own(function):
            return apply(node, *gradients)
        _tell(mode.listener.backward_began, node)
        try:
            return apply(node, *gradients)
        finally:
            _tell(mode.listener.backward_ended)

    return reported_apply


def _reported_native_call(module: str, name: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    mode = _listening(mode_on_stack())
    if mode is None:
        return call(*args, **kwargs)
    _tell(mode.listener.native_call, module, name, args, kwargs)
    return mode.run_muted(call, *args, **kwargs)


def _reporting_unseen(work: _Unseen, call: Callable[..., Any]) -> Callable[..., Any]:
    def reported_call(*args: Any, **kwargs: Any) -> Any:
        if mode := _listening(mode_on_stack()):  # Inductor's own replays are muted
            _tell(mode.listener.unseen, *work)
        return call(*args, **kwargs)

    return reported_call


def _leaving_first(set_eval_frame: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Each call of a compiled function begins by handing Python's frames to Dynamo. The mode leaves just before.

    That anything was passed to `torch.compile` would say too little: many libraries do so when they are imported.
    """

    def set_unwatched(callback: Any) -> Any:
        if callable(callback) and (mode := mode_on_stack()):
            mode.listener.unseen(*_COMPILED_ON_OLD_TORCH)
            mode.remove()
        return set_eval_frame(callback)

    return set_unwatched


def _unwatched_if_compiled(run_backward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Compiled autograd's graph does not tell recomputation from the rest, and torch 2.6 raises under any mode."""
    mode = mode_on_stack() if compiler.compiles_autograd() else None
    if mode is None:
        return run_backward(*args, **kwargs)
    mode.listener.unseen(*_COMPILED_AUTOGRAD)
    with _python_dispatch._disable_current_modes():
        return run_backward(*args, **kwargs)


def _unwatched_new(new: Callable[..., Any]) -> Callable[..., Any]:
    """Under any mode, `Subclass(...)` is handed a plain tensor that it cannot adopt, and raises."""

    def unwatched_new(cls: type, *args: Any, **kwargs: Any) -> Any:
        with nullcontext() if cls is torch.Tensor else _C._DisableTorchDispatch():
            return new(cls, *args, **kwargs)

    return unwatched_new
