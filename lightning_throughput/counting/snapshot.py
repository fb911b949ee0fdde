"""Copies of small tensors, taken without waiting for the device and read at a later log step.

A copy is one launch, where counting on the device would be several. It also frees the loader to refill its buffers.
"""

from typing import Any

import numpy as np
import torch

Snapshot = Any  # a tensor, perhaps still on its way to the host, or a NumPy array


class Slot:
    """Stands for one array in a `Reading`, which says how to count but holds no values."""

    __slots__ = ("array",)
    array: np.ndarray  # filled in just before the reading is added up


class Wanted:
    """Collects the arrays that a reading needs."""

    def __init__(self) -> None:
        self.slots: list[Slot] = []
        self.values: list[Any] = []

    def slot_for(self, value: torch.Tensor | np.ndarray) -> Slot:
        self.slots.append(Slot())
        self.values.append(value)
        return self.slots[-1]


def take(value: torch.Tensor | np.ndarray) -> Snapshot:
    if type(value) is not torch.Tensor:
        if isinstance(value, (np.ndarray, np.generic)):
            return np.array(value)
        value = _plain(value)
    if value.requires_grad:
        value = value.detach()
    if value.is_cuda:
        return value.to("cpu", non_blocking=True)
    return value.clone()


def as_array(snapshot: Snapshot) -> np.ndarray:
    """Only once the device has passed the point at which the snapshot was taken."""
    if isinstance(snapshot, np.ndarray):
        return snapshot
    if snapshot.dtype is torch.bfloat16:  # NumPy has none
        snapshot = snapshot.float()
    return snapshot.numpy() if snapshot.is_cpu else snapshot.cpu().numpy()


def is_plain(value: torch.Tensor | np.ndarray) -> bool:
    """Whether any value of its type and dtype can be copied as it is. A float may be part of an autograd graph."""
    return type(value) is torch.Tensor and not value.is_floating_point()


def can_be_refilled(snapshot: Snapshot) -> bool:
    """So that its array shows the new values."""
    return is_plain(snapshot) and snapshot.is_cpu and not snapshot.is_inference()


def wait_for_snapshots() -> None:
    """For observed steps, whose values are needed at once."""
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()


def read_now(value: torch.Tensor | np.ndarray) -> np.ndarray:
    snapshot = take(value)
    if getattr(value, "is_cuda", False):
        wait_for_snapshots()
    return as_array(snapshot)


def _plain(tensor: Any) -> torch.Tensor:
    """A subclass may do anything in `clone`."""
    return tensor.to_local() if hasattr(type(tensor), "to_local") else tensor.as_subclass(torch.Tensor)
