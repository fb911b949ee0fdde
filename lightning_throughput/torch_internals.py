"""The one file that uses torch's private names. They are looked up on use, so a missing one costs only the FLOPs."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any, Protocol

import torch
from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from lightning_throughput.patches import patched

__all__ = ["DispatchMode", "tree_leaves", "tree_map"]

_C: Any = torch._C

# Under inference_mode these arrive whole. Their own kernel is run under the mode, to see what it calls.
_COMPOSITES = {
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "_convolution_mode"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
    *("scaled_dot_product_attention", "einsum", "bilinear", "tensordot", "inner", "cdist"),
    *("linalg_matmul", "linalg_multi_dot"),
}
_CONTROL_FLOW = {"cond", "while_loop", "scan", "map_impl", "invoke_subgraph"}
_WRAPPERS = ("rng_state", "with_effects", "auto_functionalized", "out_dtype")


class Listener(Protocol):
    """Its methods must not raise."""

    def operator(self, op: Any, args: Any, kwargs: Any, out: Any) -> None: ...

    def compiled_graph(self, source: str, inputs: list[Any]) -> None: ...

    def triton_kernel(self, kernel: Any) -> None: ...


class _Watcher(DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self.listener = listener
        self.muted = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_tracing():
            return func(*args, **kwargs)
        if any(map(dispatches_itself, types)):
            return NotImplemented  # the subclass unwraps itself, and we see its local work
        name = name_of(func)
        if func.namespace == "higher_order":
            out = func(*(tree_map(self._watched, args) if name in _CONTROL_FLOW else args), **kwargs)
        elif func.namespace == "aten" and name in _COMPOSITES and not any(a.is_nested for a in tensors_in(args)):
            with self, _keys_restored(func):
                return func._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        else:
            with _keys_restored(func):
                out = func(*args, **kwargs)
        if not self.muted:
            self.listener.operator(func, args, kwargs, out)
        return out

    def _watched(self, branch: Any) -> Any:
        if not callable(branch) or isinstance(branch, torch.Tensor):
            return branch

        def run(*args: Any, **kwargs: Any) -> Any:
            with self:
                return branch(*args, **kwargs)

        run._boxed_call = getattr(branch, "_boxed_call", False)  # type: ignore[attr-defined]
        return run


@contextmanager
def watching(listener: Listener) -> Iterator[None]:
    """Tell the listener of all work inside the block, and change none of it."""
    check_names()
    watcher = _Watcher(listener)
    with ExitStack() as stack:
        _watch_compiled_graphs(stack, watcher)
        _allow_tensor_subclasses(stack)
        if triton := sys.modules.get("triton.runtime.jit"):
            stack.enter_context(patched(triton.JITFunction, "run", lambda run: _telling(listener.triton_kernel, run)))
        stack.enter_context(watcher)
        yield


def unwatched() -> Any:
    return torch.utils._python_dispatch._disable_current_modes()


def check_names() -> None:
    """Fail before the step if this torch lacks a name, since inside an operator a failure would be the step's."""
    DispatchMode.ignore_compile_internals()
    _is_tracing()
    _ = torch.ops.aten.mm.default._op_dk, _C._AutoDispatchBelowADInplaceOrView, _C._DisableTorchDispatch
    _ = _C._RestorePythonTLSSnapshot, torch.utils._python_dispatch._disable_current_modes
    _keys_restored(torch.ops.aten.mm.default)


def _watch_compiled_graphs(stack: ExitStack, watcher: _Watcher) -> None:
    """Inductor's kernels (Triton, C++, CUDA graphs) bypass the dispatcher, but it keeps each graph's source."""
    from torch._inductor.output_code import CompiledFxGraph

    def around(call: Callable[..., Any]) -> Callable[..., Any]:
        def priced_call(graph: Any, inputs: list[Any]) -> Any:
            if watcher.muted or _is_tracing():
                return call(graph, inputs)
            with unwatched():
                watcher.listener.compiled_graph(getattr(graph, "inductor_post_grad_graph_str", ""), inputs)
            watcher.muted = True
            try:
                return call(graph, inputs)
            finally:
                watcher.muted = False

        return priced_call

    stack.enter_context(patched(CompiledFxGraph, "__call__", around))


def _allow_tensor_subclasses(stack: ExitStack) -> None:
    """Under any mode, `Subclass(...)` is handed a plain tensor that it cannot adopt, and raises."""

    def around(new: Callable[..., Any]) -> Any:
        def unwatched_new(cls: type, *args: Any, **kwargs: Any) -> Any:
            with ExitStack() if cls is torch.Tensor else _C._DisableTorchDispatch():
                return new(cls, *args, **kwargs)

        return staticmethod(unwatched_new)

    stack.enter_context(patched(torch.Tensor, "__new__", around))


def _telling(tell: Callable[[Any], None], method: Callable[..., Any]) -> Callable[..., Any]:
    def told(self: Any, *args: Any, **kwargs: Any) -> Any:
        tell(self)
        return method(self, *args, **kwargs)

    return told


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


def _is_tracing() -> bool:
    fake_mode = _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE)
    return fake_mode is not None or torch._guards.CompileContext.try_get() is not None


def dispatches_itself(cls: Any) -> bool:
    return cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def name_of(op: Any) -> str:
    return op.__name__.partition(".")[0]


def packet_of(op: Any) -> Any:
    return getattr(op, "overloadpacket", op)


def is_operator(value: Any) -> bool:
    return isinstance(value, (torch._ops.OpOverload, torch._ops.HigherOrderOperator))


def unwrapped(op: Any, args: Any) -> tuple[Any, Any]:
    """The operator that a wrapper such as `run_with_rng_state` runs, and its arguments."""
    if op.namespace == "higher_order" and any(word in name_of(op) for word in _WRAPPERS):
        for position, arg in enumerate(args):
            if is_operator(arg):
                return arg, [arg for arg in args[position + 1 :] if not isinstance(arg, torch.dtype)]
    return op, args


def named_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**dict(zip((argument.name for argument in op._schema.arguments), args)), **kwargs}


def is_view(op: Any) -> bool:
    return getattr(op, "is_view", False)


def tensors_in(values: Any) -> list[torch.Tensor]:
    """The tensors among an operator's arguments or results, which nest one list deep."""
    found = []
    for value in values if isinstance(values, (list, tuple)) else (values,):
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += [item for item in value if isinstance(item, torch.Tensor)]
    return found


def storage_of(tensor: torch.Tensor) -> int:
    """Names a tensor's memory, shared by its views, without keeping it alive."""
    return _C._storage_address(tensor) if _C._has_storage(tensor) else id(tensor)


def nested_shapes(tensor: Any) -> list[list[int]]:
    return tensor._nested_tensor_size().tolist()


def traced_triton_kernel(index: int) -> Any:
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    return kernel_side_table.get_kernel(index)


def backward_node() -> Any:
    return _C._current_autograd_node()


def custom_function(node: Any) -> type | None:
    """The `autograd.Function` that a node belongs to, unless it is one of torch's own."""
    function = getattr(node, "_forward_cls", None)
    return None if function is None or function.__module__.startswith("torch.") else function


def differentiable_inputs(node: Any) -> list[tuple[int, Any]]:
    """For each input of a node's forward: its number of axes, and the leaf that it is a cast or view of, if any."""
    inputs = []
    for source, index in node.next_functions:
        if source is not None:
            axes = len(source._input_metadata[index].shape)
            while source.name().startswith(("ToCopy", "TBackward", "Transpose", "Permute", "View", "Clone")):
                source = source.next_functions[0][0]
            inputs.append((axes, getattr(source, "variable", None)))
    return inputs


def is_rerunning_forward(node: Any) -> bool:
    """Whether this point of a backward pass belongs to activation checkpointing's second forward."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(False)
    if "Checkpoint" in node.name() or (hooks and "_recomputation_hook" in getattr(hooks[0], "__qualname__", "")):
        return True
    # create_graph=True also turns gradients on in backward, but it keeps the graph.
    return torch.is_grad_enabled() and not _C._autograd._get_current_graph_task_keep_graph()


def autograd_node_counter() -> Callable[[], int]:
    return _C._autograd._get_sequence_nr


@contextmanager
def on_compile(callback: Callable[[Any], None]) -> Iterator[None]:
    """Call back whenever torch compiles, autotunes or records a CUDA graph."""
    from torch._dynamo.callback import callback_handler

    _keep_dynamo_out()
    callback_handler.register_start_callback(callback)
    try:
        yield
    finally:
        with suppress(ValueError):  # torch.compiler.reset() has dropped it
            callback_handler.remove_start_callback(callback)


@cache
def _keep_dynamo_out() -> None:
    """A compiled `training_step` that optimises by hand calls our wrappers, which must not become graphs."""
    from torch._dynamo import trace_rules

    trace_rules.add("lightning_throughput")


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def tensor_parallel_size() -> int:
    """Of the newest mesh that ModelParallelStrategy built. A dimension that spans the job has no group of its own."""
    with suppress(AttributeError):
        for group in reversed(torch.distributed.distributed_c10d._world.pg_map):
            if group.group_desc == "mesh_tensor_parallel":
                return group.size()
            if group.group_desc == "mesh_data_parallel":
                return torch.distributed.get_world_size() // group.size()
    return 1
