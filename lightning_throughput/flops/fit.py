"""Fits a cost to the dimensions of the batches that were observed."""

import math
from collections import defaultdict
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

Dims = tuple[int, ...]

EXACT = 1e-7  # a relative error that only rounding explains
_MAX_DIMS, _MAX_SUBSETS = 5, 3000
# Products of the small strides that networks use, with those made of twos first.
_STRIDES = sorted(
    {2**a * 3**b * 5**c * d for a in range(10) for b in range(3) for c in range(3) for d in (1, 7)},
    key=lambda stride: (stride // (stride & -stride), stride),
)


class Polynomial(NamedTuple):
    terms: list[tuple[float, tuple[int, ...]]]  # a coefficient, and the dimensions that it multiplies
    error: float  # relative, as a root mean square
    exact: bool  # it has no error, and fewer terms than there were shapes

    def __call__(self, dims: Dims) -> float:
        return sum(factor * math.prod([dims[i] for i in indices]) for factor, indices in self.terms)


def varying(points: list[Dims]) -> list[int]:
    """The dimensions that vary, without those that only repeat another."""
    columns: dict[Dims, int] = {}
    for index, column in enumerate(zip(*points)):
        if len(set(column)) > 1:
            columns.setdefault(column, index)
    return list(columns.values())


def fit_polynomial(points: list[Dims], costs: list[float]) -> Polynomial:
    """In products of dimensions, each to the power 0, 1 or 2: the fewest terms that are exact, or else the
    non-negative least squares, which cannot swing between the shapes seen.
    """
    dims, shapes = varying(points)[:_MAX_DIMS], len(set(points))
    powers = [p for p in product(range(3), repeat=len(dims)) if len(dims) <= 3 or sum(p) <= 3]
    terms = [tuple(i for i, power in zip(dims, p) for _ in range(power)) for p in sorted(powers, key=sum)]
    scale = np.maximum(costs, max(*costs, 1) / 1000)
    features = np.array([[math.prod(point[i] for i in term) for term in terms] for point in points], float)
    features /= scale[:, None]
    norms = np.linalg.norm(features, axis=0).clip(1e-300)
    features, target = features / norms, np.array(costs) / scale
    factors = _sparsest_exact(features, target, shapes)
    if factors is None:
        factors = _non_negative_least_squares(features, target)
    error = float(np.sqrt(np.mean((features @ factors - target) ** 2)))
    kept = [(float(factor), term) for factor, term in zip(factors / norms, terms) if factor]
    return Polynomial(kept, error, error < EXACT and len(kept) < max(shapes, 2))


def _sparsest_exact(features: np.ndarray, target: np.ndarray, shapes: int) -> np.ndarray | None:
    count = features.shape[1]
    for size in range(1, min(shapes, count + 1)):
        if math.comb(count, size) > _MAX_SUBSETS:
            break
        subsets = np.array(list(combinations(range(count), size)))
        basis = np.linalg.qr(features.T[subsets].swapaxes(1, 2)).Q
        residuals = np.abs(np.einsum("snk,sk->sn", basis, target @ basis) - target).max(1)
        for subset in subsets[residuals < EXACT]:
            factors = _least_squares(features, target, subset)
            if np.abs(features @ factors - target).max() < EXACT:
                return factors
    return None


def _least_squares(features: np.ndarray, target: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    factors = np.zeros(features.shape[1])
    factors[chosen] = np.linalg.lstsq(features[:, chosen], target, rcond=None)[0]
    return factors


def _non_negative_least_squares(features: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The active-set method. SciPy has it, but would add a dependency and most of a second of import time."""
    factors = np.zeros(features.shape[1])
    for _ in range(3 * len(factors)):
        gain = np.where(factors > 0, 0, features.T @ (target - features @ factors))
        if gain.max() < 1e-13:
            break
        chosen = factors > 0
        chosen[gain.argmax()] = True
        while ((trial := _least_squares(features, target, chosen)) < 0).any():
            steps = np.where(trial < 0, factors / (factors - trial).clip(1e-300), np.inf)
            factors += steps.min() * (trial - factors)
            chosen[steps.argmin()] = False
        factors = trial
    return factors


class Stairs(NamedTuple):
    """A size that strides leave of a dimension: `rise * floor((dimension + offset) / stride)`."""

    dim: int
    stride: int
    offset: int
    rise: int

    def __call__(self, dims: Dims) -> int:
        return self.rise * ((dims[self.dim] + self.offset) // self.stride)


class Convolutions(NamedTuple):
    """Strides round, which no polynomial follows. So each convolution's sizes are fitted on their own."""

    terms: dict[tuple[Stairs, ...], float]

    def __call__(self, dims: Dims) -> float:
        return sum(factor * math.prod([size(dims) for size in sizes]) for sizes, factor in self.terms.items())

    def coarsest(self) -> dict[int, Stairs]:
        """For each strided dimension, what is left of it after the last stride."""
        stairs = sorted({size for sizes in self.terms for size in sizes if size.stride > 1}, key=lambda s: s.stride)
        return {size.dim: size for size in stairs}


def fit_convolutions(points: list[Dims], steps: list[list[tuple[float, Dims]]]) -> Convolutions | None:
    """Each step lists its convolutions as FLOPs and sizes. None if they differ by more than their sizes."""
    if len({len(step) for step in steps}) > 1:
        return None
    terms: dict[tuple[Stairs, ...], float] = defaultdict(float)
    laws: dict[Dims, Stairs | None] = {}
    for calls in zip(*steps):
        factors = {flops / max(math.prod(sizes), 1) for flops, sizes in calls}
        if len(factors) > 1:
            return None
        factor, found = factors.pop(), []
        for series in zip(*(sizes for _, sizes in calls)):
            if len(set(series)) == 1:
                factor *= series[0]
                continue
            law = laws[series] = laws.get(series) or _fit_stairs(points, series)
            if law is None:
                return None
            found.append(law)
        terms[tuple(found)] += factor
    return Convolutions(terms)


def _fit_stairs(points: list[Dims], sizes: Dims) -> Stairs | None:
    columns = {dim: [point[dim] for point in points] for dim in varying(points)}
    for rise, stride, dim in product(dict.fromkeys((1, math.gcd(*sizes))), _STRIDES, columns):
        slack = [size // rise * stride - value for size, value in zip(sizes, columns[dim])]
        low, high = max(slack), min(slack) + stride - 1
        if low <= high:  # most often the size is rounded up, or down
            offset = next((usual for usual in (stride - 1, 0) if low <= usual <= high), (low + high) // 2)
            return Stairs(dim, stride, offset, rise)
    return None
