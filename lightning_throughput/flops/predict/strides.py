"""Fits the cost of convolutions. Strides round, which no polynomial follows, so each one's sizes are fitted apart."""

import math
from collections import defaultdict
from itertools import product
from typing import NamedTuple

Dims = tuple[int, ...]

# Products of the small strides that networks use, with those made of twos first.
_STRIDES = sorted(
    {2**a * 3**b * 5**c * d for a in range(10) for b in range(3) for c in range(3) for d in (1, 7)},
    key=lambda stride: (stride // (stride & -stride), stride),
)


class Convolution(NamedTuple):
    flops: float
    sizes: Dims  # the batch's, and each spatial one


class StridedSize(NamedTuple):
    """What strides leave of one dimension of the input: `rise * floor((dimension + offset) / stride)`."""

    dimension: int
    stride: int
    offset: int
    rise: int

    def __call__(self, dims: Dims) -> int:
        return self.rise * ((dims[self.dimension] + self.offset) // self.stride)


class ConvolutionFit(NamedTuple):
    terms: dict[tuple[StridedSize, ...], float]  # a factor for each product of sizes

    def __call__(self, dims: Dims) -> float:
        return sum(factor * math.prod([size(dims) for size in sizes]) for sizes, factor in self.terms.items())

    def coarsest(self) -> tuple[StridedSize, ...]:
        """The sizes after the last stride, which a transformer on top would see. Empty if nothing is strided."""
        strided = [sizes for sizes in self.terms if any(size.stride > 1 for size in sizes)]
        return max(strided, key=lambda sizes: math.prod(size.stride for size in sizes), default=())


def fit_convolutions(points: list[Dims], steps: list[list[Convolution]]) -> ConvolutionFit | None:
    """None if the steps' convolutions differ by more than sizes that follow from their points."""
    if len({len(step) for step in steps}) > 1 or len({len(point) for point in points}) > 1:
        return None
    columns: dict[Dims, int] = {}
    for dimension, column in enumerate(zip(*points)):
        if len(set(column)) > 1:
            columns.setdefault(column, dimension)
    terms: dict[tuple[StridedSize, ...], float] = defaultdict(float)
    laws: dict[Dims, StridedSize | None] = {}
    for calls in zip(*steps):
        factors = {call.flops / max(math.prod(call.sizes), 1) for call in calls}
        if len(factors) > 1:
            return None
        factor, varying = factors.pop(), []
        for series in zip(*(call.sizes for call in calls)):
            if len(set(series)) == 1:
                factor *= series[0]
                continue
            law = laws[series] = laws.get(series) or _fit_size(columns, series)
            if law is None:
                return None
            varying.append(law)
        terms[tuple(varying)] += factor
    return ConvolutionFit(terms)


def _fit_size(columns: dict[Dims, int], sizes: Dims) -> StridedSize | None:
    for rise, stride, column in product(dict.fromkeys((1, math.gcd(*sizes))), _STRIDES, columns):
        slack = [size // rise * stride - value for size, value in zip(sizes, column)]
        low, high = max(slack), min(slack) + stride - 1
        if low <= high:  # most often the size is rounded up, or down
            offset = next((usual for usual in (stride - 1, 0) if low <= usual <= high), (low + high) // 2)
            return StridedSize(columns[column], stride, offset, rise)
    return None
