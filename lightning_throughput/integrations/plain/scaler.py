"""Follows the step of a `GradScaler`, of which no hook of torch's tells."""

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from lightning_throughput.patching import Patches, SharedPatches


class _Follower(threading.local):
    """The patch serves the whole process, but each run follows only its own thread."""

    around_step: Callable[..., Any] | None = None


_follower = _Follower()


def follow_scaler_step(around: Callable[[Any, Callable[[], Any]], Any], patches: Patches) -> None:
    """Each `scaler.step(optimizer)` becomes `around(optimizer, run_it)`."""
    _shared_patch.keep_for(patches)
    patches.replace(_follower, "around_step", around)


def _patch(patches: Patches) -> None:
    original = torch.amp.GradScaler.step

    @wraps(original)
    def step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        around = _follower.around_step
        if around is None:
            return original(scaler, optimizer, *args, **kwargs)
        return around(optimizer, lambda: original(scaler, optimizer, *args, **kwargs))

    patches.replace(torch.amp.GradScaler, "step", step)


_shared_patch = SharedPatches(_patch)
