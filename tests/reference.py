"""A count of FLOPs that shares no code with the package: torch's own counter, with attention written out."""

import math

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode, conv_flop_count


def _convolution_backward(out, x, weight, _bias, _stride, _padding, _dilation, transposed, _pad, _groups, wanted, **_):
    """Each gradient costs what forward did. torch's formula ignores groups."""
    return conv_flop_count(x, weight, out, transposed) * sum(wanted[:2])


def _fft(flops_per_stage):
    return lambda x, axes, *_, **__: flops_per_stage * math.prod(x) * math.log2(math.prod(x[axis] for axis in axes))


_FORMULAS = {
    torch.ops.aten.addmm_: lambda _sum, left, right, *_, **__: 2 * math.prod(left) * right[-1],
    torch.ops.aten.convolution_backward: _convolution_backward,
    torch.ops.aten._fft_c2c: _fft(5),
    torch.ops.aten._fft_r2c: _fft(2.5),
}


def flop_counter():
    counter = FlopCounterMode(display=False, custom_mapping=_FORMULAS)
    counter.mod_tracker = _NoModules()
    return counter


def reference_flops(work):
    """It takes the full square of attention, so compare it with `mfu_palm`."""
    with sdpa_kernel(SDPBackend.MATH), flop_counter() as counter:
        work()
    return counter.get_total_flops()


class _NoModules:
    """The counter's own tracker hooks every module's inputs, and fails on some."""

    parents = ("Global",)

    def __enter__(self):
        pass

    def __exit__(self, *_):
        pass
