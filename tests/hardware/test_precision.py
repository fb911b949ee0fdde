import pytest
import torch
from torch import nn

from lightning_throughput._torch import dispatch
from lightning_throughput.flops.trace.observer import Observer
from lightning_throughput.hardware.precision import speedup_in_16_bits


def speedups(layer, x):
    observer = Observer()
    with dispatch.watching(observer):
        layer(x)
    return {speedup_in_16_bits(work) for work in observer.works}


def test_by_default_only_cudnn_uses_tf32():
    x = torch.zeros(2, 4, 4)
    assert speedups(nn.Linear(4, 4), x) == {16}
    assert speedups(nn.Conv1d(4, 4, 3), x) == {2}
    assert speedups(nn.Linear(4, 4).bfloat16(), x.bfloat16()) == speedups(torch.fft.rfft, x) == {1}


@pytest.fixture
def switches_swapped():
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.allow_tf32 = False
    yield
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = True


def test_each_follows_its_own_switch(switches_swapped):
    assert speedups(nn.Linear(4, 4), torch.zeros(2, 4)) == {2}
    assert speedups(nn.Conv1d(4, 4, 3), torch.zeros(2, 4, 4)) == {16}
