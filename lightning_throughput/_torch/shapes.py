"""The size of a tensor of any layout."""

from typing import Any

from torch import Tensor, strided
from torch.nn.utils.rnn import PackedSequence


def shape_of_work(tensor: Tensor) -> tuple[int, ...]:
    """Its shape, or for a sparse or nested tensor the number of elements that it stores. Nothing waits for a device."""
    if tensor.is_nested:
        return (tensor.numel(),)
    if tensor.layout is strided or tensor.is_mkldnn:
        return tensor.shape
    return (tensor._nnz(),)


def shapes_among(values: tuple[Any, ...]) -> tuple[tuple[int, ...], ...]:
    """`shape_of_work` for each tensor. It runs at every probed call, so it tries the usual case first."""
    shapes: tuple[tuple[int, ...], ...] = ()
    for value in values:
        if type(value) is Tensor and value.layout is strided and not value.is_nested:
            shapes += (value.shape,)
        elif isinstance(value, Tensor):
            shapes += (shape_of_work(value),)
        elif type(value) is PackedSequence:
            shapes += (value.data.shape,)
    return shapes
