"""Runs work under the observer alone, and builds stand-ins for the kernels of GPU libraries."""

import importlib.util
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from lightning_throughput._torch import dispatch
from lightning_throughput.flops.trace.observer import Observer


def observe(work, model=None):
    observer = Observer(model)
    with dispatch.watching(observer):
        work()
    return SimpleNamespace(
        hidden=observer.hidden(),
        model=sum(work.flops for work in observer.works),
        recomputed=sum(work.flops for work in observer.recomputed),
        bits={work.bits for work in observer.works},
        remarks=observer.remarks,
    )


def priced(work, model=None):
    seen = observe(work, model)
    assert not seen.hidden, seen.hidden
    return seen


@contextmanager
def unseen():
    """Operators in here bypass the observer, as the kernels of a C++ extension do."""
    with torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def native_matmul(a, b):
    """As an extension does it: it asks torch for the memory, and fills it unseen."""
    out = torch.empty(*a.shape[:-1], b.shape[-1], dtype=a.dtype)
    with unseen():
        out.copy_(a @ b)
    return out


def linear_function(weight_gradient):
    """A linear layer's Function, in plain sight but for `weight_gradient(x, gradient)`."""

    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(context, x, w):
            context.save_for_backward(x, w)
            return x @ w.T

        @staticmethod
        def backward(context, gradient):
            x, w = context.saved_tensors
            return gradient @ w, weight_gradient(x, gradient)

    return Linear.apply


def trained(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, requires_grad=True)


def weight(*shape, frozen=False):
    return torch.nn.Parameter(torch.zeros(shape), requires_grad=not frozen)


@contextmanager
def stand_in_operators(package, namespace, kernels):
    """`kernels` maps each schema to a function that makes its results. They would clash with the real package's."""
    if importlib.util.find_spec(package):
        pytest.skip(f"{package} itself is installed")
    library = torch.library.Library(namespace, "FRAGMENT")
    try:
        for schema, kernel in kernels.items():
            name = library.define(schema)
            library.impl(name, kernel, "CPU")
            torch.library.register_fake(f"{namespace}::{name}", kernel, lib=library)
        yield getattr(torch.ops, namespace)
    finally:
        library._destroy()


def stand_in_function(path, signature):
    """A Function with that module, name and arguments, whose results are as blank as those of a native kernel."""
    module, _, name = path.rpartition(".")

    def run(context, arguments):
        flat = [item for value in arguments for item in (value if isinstance(value, tuple) else (value,))]
        flat = flat if "*" in signature else arguments
        context.shapes = [x.shape if isinstance(x, torch.Tensor) and x.requires_grad else None for x in flat]
        return torch.empty(2, 2)

    def backward(context, gradient):
        return tuple(None if shape is None else torch.empty(shape) for shape in context.shapes)

    names = [part.split("=")[0].strip(" *") for part in signature.split(",")]
    forward = eval(f"lambda ctx, {signature}: run(ctx, [{', '.join(names)}])", {"run": run})
    members = {"forward": staticmethod(forward), "backward": staticmethod(backward), "__module__": module}
    function = type(name, (torch.autograd.Function,), members)

    def apply(*args, **named):
        """Arguments may go by name, and those left out are None."""
        return function.apply(*(args or [named.pop(name, None) for name in names]), **named)

    return apply
