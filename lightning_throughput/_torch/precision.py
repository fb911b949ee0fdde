"""torch's switches for TF32, which torch 2.9 replaced, and which raise if the old and the new are mixed."""

from typing import Any

import torch


def matmul_uses_tf32() -> bool:
    return _uses_tf32(torch.backends.cuda.matmul, old=torch.backends.cuda.matmul)


def cudnn_uses_tf32(recurrent: bool) -> bool:
    cudnn = torch.backends.cudnn
    return cudnn.enabled and _uses_tf32(getattr(cudnn, "rnn" if recurrent else "conv", None), old=cudnn)


def _uses_tf32(new: Any, old: Any) -> bool:
    try:
        return new.fp32_precision == "tf32"
    except (AttributeError, AssertionError):  # before torch 2.9, an unknown name raises either
        return old.allow_tf32
