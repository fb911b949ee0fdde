"""The size of a tensor of any layout."""

import torch


def shape_of_work(tensor: torch.Tensor) -> tuple[int, ...]:
    """Its shape, or for a sparse or nested tensor the number of elements that it stores. Nothing waits for a device."""
    if tensor.is_nested:
        return (tensor.numel(),)
    if tensor.layout is torch.strided or tensor.is_mkldnn:
        return tensor.shape
    return (tensor._nnz(),)
