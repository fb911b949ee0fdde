"""Times matmuls on the CPU. It is also run as a script, so it imports nothing of the package."""

import sys
import time
from collections.abc import Callable

import torch

# A small matmul is over before the system can interrupt it, and a large one fills wide units such as AMX.
_SIZES = (1024, 512, 256)
_SECONDS_FOR_EACH = 0.15
_LEAST_REPEATS = 4


def fastest_rate(with_bf16: bool, now: Callable[[], float] = time.perf_counter) -> float:
    """The best FLOP/s of many matmuls, on random data from a generator of our own."""
    dtypes = [torch.float32, torch.bfloat16] if with_bf16 else [torch.float32]
    return max(2 * size**3 / _fastest(size, dtype, now) for dtype in dtypes for size in _SIZES)


def _fastest(size: int, dtype: torch.dtype, now: Callable[[], float]) -> float:
    matrix = torch.randn(size, size, dtype=dtype, device="cpu", generator=torch.Generator())
    product = torch.empty_like(matrix)
    seconds: list[float] = []
    deadline = time.monotonic() + _SECONDS_FOR_EACH
    while len(seconds) < _LEAST_REPEATS or (time.monotonic() < deadline and sum(seconds) < _SECONDS_FOR_EACH):
        start = now()
        torch.mm(matrix, matrix, out=product)
        seconds.append(now() - start)
    return min(seconds)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(fastest_rate(with_bf16=sys.argv[-1] == "True"))
