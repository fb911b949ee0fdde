"""Which precisions an observed step computed in, for the summary and its advice."""

from lightning_throughput.flops.trace.work import Work
from lightning_throughput.hardware.precision import speedup_in_16_bits


def in_float32(works: list[Work]) -> tuple[float, float]:
    """The share of the FLOPs that 16 bits would speed up, and by how much."""
    slow = [(work.flops, speedup) for work in works if (speedup := speedup_in_16_bits(work)) > 1 and work.flops]
    if not slow:
        return 0.0, 1.0
    flops = sum(flops for flops, _ in slow)
    return flops / sum(work.flops for work in works), sum(flops * speedup for flops, speedup in slow) / flops


def most_usual_bits(works: list[Work]) -> int | None:
    widths = {work.bits for work in works}
    return max(widths, key=lambda bits: sum(work.flops for work in works if work.bits == bits), default=None)
