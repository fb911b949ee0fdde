"""What we need to know of Triton's kernels. Triton itself is never imported."""

import inspect
import re
import sys
from functools import lru_cache
from typing import Any, NamedTuple

# `tl.dot` and `tl.dot_scaled`, and Gluon's `warpgroup_mma`, `tcgen05_mma` and `mfma`.
_MATMUL = re.compile(r"(\bdot|mma|mfma)(_scaled)?\(")
_LAUNCHERS = {"triton.runtime.jit": "JITFunction", "triton.runtime.interpreter": "InterpretedFunction"}


class Launch(NamedTuple):
    """One run of a Triton kernel."""

    kernel: Any
    arguments: dict[str, Any]  # by the kernel's own names, in its order
    grid: Any

    @property
    def name(self) -> str:
        return f"the Triton kernel {getattr(self.kernel, '__name__', None) or self.kernel.fn.__name__}"


def launchers() -> list[Any]:
    """The classes whose `run` launches a kernel, if the user has imported them."""
    return [getattr(sys.modules[module], name) for module, name in _LAUNCHERS.items() if module in sys.modules]


def launch_of(kernel: Any, args: Any, kwargs: dict[str, Any]) -> Launch:
    names = getattr(kernel, "arg_names", ())
    arguments = dict(zip(names, args))
    arguments.update((name, kwargs[name]) for name in names if name in kwargs)
    return Launch(kernel, arguments, kwargs.get("grid"))


def is_trial(kwargs: dict[str, Any]) -> bool:
    """Whether a launch only compiles the kernel, or is one of the many by which the autotuner times it."""
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "_bench" and "autotuner" in frame.f_globals.get("__name__", ""):
            return True
        frame = frame.f_back
    return bool(kwargs.get("warmup"))


def traced_launch(node_kwargs: dict[str, Any]) -> Launch:
    """The launch that a `triton_kernel_wrapper` node of a compiled graph stands for."""
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table as table

    given = node_kwargs["kwargs"]
    # A graph from the cache holds the numbers that the kernels had in the process that compiled it.
    kernels = {index: _unwrapped(kernel) for index, kernel in table.id_to_kernel.items()}
    fitting = {index: kernel for index, kernel in kernels.items() if set(given) <= set(kernel.arg_names)}
    kernel = fitting.get(node_kwargs["kernel_idx"])
    if kernel is None:
        (kernel,) = set(fitting.values())
    constants = table.constant_args.get(node_kwargs["constant_args_idx"], {})
    return launch_of(kernel, (), {**constants, **given, "grid": node_kwargs["grid"]})


@lru_cache(maxsize=256)
def multiplies_matrices(kernel: Any) -> bool:
    """Whether a kernel, or any that it calls, has a `dot`."""
    pending, seen = [kernel], {id(kernel)}
    while pending:
        current = pending.pop()
        source = getattr(current, "src", None) or inspect.getsource(current.fn)
        if _MATMUL.search(source):
            return True
        for path in set(re.findall(r"([\w.]+)\(", source)):
            first, *rest = path.split(".")
            called = current.fn.__globals__.get(first)
            for name in rest:
                called = getattr(called, name, None)
            if isinstance(called, type(kernel)) and id(called) not in seen:
                seen.add(id(called))
                pending.append(called)
    return False


def _unwrapped(kernel: Any) -> Any:
    """Autotuners and heuristics wrap a kernel, which in turn holds a Python function."""
    while not inspect.isfunction(kernel.fn):
        kernel = kernel.fn
    return kernel
