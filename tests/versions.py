"""What older releases of torch lack. The product's own checks are not asked, since they are under test."""

import pytest
import torch

COMPILED_FLOPS = torch.__version__ >= (2, 10)
FSDP2_ON_CPU = hasattr(torch.cpu.Stream, "record_event")

needs_compiled_flops = pytest.mark.skipif(not COMPILED_FLOPS, reason="the FLOPs of compiled code need torch 2.10")
needs_fsdp2_on_cpu = pytest.mark.skipif(not FSDP2_ON_CPU, reason="this torch's FSDP2 does not run on the CPU")


def needs(owner, name):
    return pytest.mark.skipif(not hasattr(owner, name), reason=f"this torch has no {name}")


def assert_only_compiled_flops_may_lack(messages):
    """No message, or the one that an older torch gets for compiled code."""
    expected = [] if COMPILED_FLOPS else [True]
    assert ["FLOPs and MFU are absent" in text and "torch 2.10" in text for text in messages] == expected, messages
