"""Follows two calls that no hook of torch's reports: `backward`, and the step of a `GradScaler`."""

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from lightning_throughput._torch import autograd
from lightning_throughput.patching import Patches, SharedPatches


class _Followers(threading.local):
    """The patches serve the whole process, but each run follows only its own thread."""

    backward: Callable[..., Any] | None = None
    scaler_step: Callable[..., Any] | None = None


_followers = _Followers()


def follow_backward(around: Callable[[torch.Tensor, Callable[[], Any]], Any], patches: Patches) -> None:
    """Each backward pass becomes `around(loss, run_it)`. One inside another, as in checkpointing, does not."""
    _backward_patch.keep_for(patches)
    patches.replace(_followers, "backward", around)


def follow_scaler_step(around: Callable[[Any, Callable[[], Any]], Any], patches: Patches) -> None:
    """Each `scaler.step(optimizer)` becomes `around(optimizer, run_it)`."""
    _scaler_patch.keep_for(patches)
    patches.replace(_followers, "scaler_step", around)


def _patch_backward(patches: Patches) -> None:
    original = torch.autograd.backward  # which `Tensor.backward` looks up at each call

    @wraps(original)
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        around = _followers.backward
        loss = tensors[0] if isinstance(tensors, (list, tuple)) and tensors else tensors
        if around is None or not isinstance(loss, torch.Tensor) or autograd.backward_node() is not None:
            return original(tensors, *args, **kwargs)
        _followers.backward = None  # a torch function mode calls this function again
        try:
            return around(loss, lambda: original(tensors, *args, **kwargs))
        finally:
            _followers.backward = around

    patches.replace(torch.autograd, "backward", backward)


def _patch_scaler(patches: Patches) -> None:
    original = torch.amp.GradScaler.step

    @wraps(original)
    def step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        around = _followers.scaler_step
        if around is None:
            return original(scaler, optimizer, *args, **kwargs)
        return around(optimizer, lambda: original(scaler, optimizer, *args, **kwargs))

    patches.replace(torch.amp.GradScaler, "step", step)


_backward_patch = SharedPatches(_patch_backward)
_scaler_patch = SharedPatches(_patch_scaler)
