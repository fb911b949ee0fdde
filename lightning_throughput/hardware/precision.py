"""What 16 bits would gain over float32, on a GPU with tensor cores."""

from lightning_throughput._torch import precision
from lightning_throughput.flops.trace.work import Work

# An A100 is rated at 312 TFLOP/s in BF16, 156 in TF32 and 19.5 in plain float32. No card's ratios are much larger.
OVER_TF32, OVER_FLOAT32 = 2.0, 16.0


def speedup_in_16_bits(work: Work) -> float:
    """At most, under the present TF32 settings. By default cuDNN uses TF32, and matmuls do not."""
    if work.bits != 32 or not work.tensor_cores:
        return 1.0
    if work.convolution or work.recurrent:
        uses_tf32 = precision.cudnn_uses_tf32(work.recurrent)
    else:
        uses_tf32 = precision.matmul_uses_tf32()
    return OVER_TF32 if uses_tf32 else OVER_FLOAT32
