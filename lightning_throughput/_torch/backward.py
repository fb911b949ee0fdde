"""Follows backward passes, of which no hook of torch's tells. They all go through one function, which we patch."""

import threading
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch

from lightning_throughput._torch.autograd import backward_node
from lightning_throughput.patching import Patches, SharedPatches

AroundBackward = Callable[[torch.Tensor, Callable[[], Any]], Any]

_autograd: Any = torch.autograd


class _Followers(threading.local):
    """The patch serves the whole process, but each run follows only its own thread."""

    around_backward: AroundBackward | None = None
    note_inputs: Callable[[int], None] | None = None
    around_engine: Callable[..., Any] | None = None


_followers = _Followers()


def follow_backward(around: AroundBackward, patches: Patches) -> None:
    """Each `backward()` becomes `around(loss, run_it)`. One inside another, as in checkpointing, does not."""
    _shared_patch.keep_for(patches)
    patches.replace(_followers, "around_backward", around)


def follow_passes_with_inputs(note: Callable[[int], None], patches: Patches) -> None:
    """`autograd.grad` and `backward(inputs=...)` first tell `note` how many gradients they are asked for."""
    _shared_patch.keep_for(patches)
    patches.replace(_followers, "note_inputs", note)


def follow_engine(around: Callable[..., Any], patches: Patches) -> None:
    """Each pass of any kind becomes `around(run_it, *args, **kwargs)`."""
    _shared_patch.keep_for(patches)
    patches.replace(_followers, "around_engine", around)


def _patch(patches: Patches) -> None:
    original = _autograd._engine_run_backward

    @wraps(original)
    def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        run = partial(_followers.around_engine, original) if _followers.around_engine else original
        inputs, around = args[3], _followers.around_backward
        if (inputs or around) and backward_node() is None:
            if inputs and _followers.note_inputs:
                _followers.note_inputs(len(inputs))
            if around and kwargs.get("accumulate_grad") and outputs and isinstance(outputs[0], torch.Tensor):
                return around(outputs[0], partial(run, outputs, *args, **kwargs))
        return run(outputs, *args, **kwargs)

    patches.replace(_autograd, "_engine_run_backward", run_backward)


_shared_patch = SharedPatches(_patch)
