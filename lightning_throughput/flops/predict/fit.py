"""Fits a cost to named features of the steps that were observed, and tells which other steps the fit can speak for."""

import math
from collections.abc import Hashable, Iterable, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

Features = dict[Hashable, float]  # one that is left out is zero

EXACT = 1e-7  # a relative error that only rounding explains
_MOST_CORNERS = 256  # which take a few milliseconds


class LinearFit(NamedTuple):
    weights: Features
    error: float  # relative, as a root mean square

    @property
    def is_exact(self) -> bool:
        return self.error < EXACT

    def __call__(self, features: Features) -> float:
        return sum([weight * features.get(name, 0) for name, weight in self.weights.items()])


class Observations:
    """The features of some steps. Those that have always kept the same ratio cannot be told apart, and count as one."""

    def __init__(self, points: Sequence[Features]) -> None:
        names = list(dict.fromkeys(name for point in points for name, value in point.items() if value))
        self._columns = {name: column for column, name in enumerate(names)}
        matrix = np.array([[point.get(name, 0) for name in names] for point in points], float)
        self._largest = matrix.max(0, initial=0)
        matrix /= self._largest
        first_with_values: dict[bytes, int] = {}
        rounded = matrix.T.round(10)
        self._leaders = np.array([first_with_values.setdefault(v.tobytes(), i) for i, v in enumerate(rounded)], int)
        self._distinct = list(first_with_values.values())
        self._matrix = matrix[:, self._distinct]
        self.names = [names[column] for column in self._distinct]
        _, strengths, directions = np.linalg.svd(self._matrix, full_matrices=False)
        self._span = directions[strengths > 1e-10 * strengths.max(initial=0)]

    def fit(self, costs: Sequence[float]) -> LinearFit:
        """With weights of zero or more, which cannot swing between the points. Negative ones must earn their place:
        they are used only if they are exact on more points than it takes to find them.
        """
        scale = np.maximum(costs, max(*costs, 1) / 1000)
        matrix, target = self._matrix / scale[:, None], np.array(costs) / scale
        norms = np.linalg.norm(matrix, axis=0)
        matrix = matrix / norms
        weights = _non_negative_least_squares(matrix, target)
        error = _root_mean_square(matrix @ weights - target)
        if error >= EXACT and len(np.unique(self._matrix, axis=0)) > len(self._span):
            signed = np.linalg.lstsq(matrix, target, rcond=1e-11)[0]
            if (signed_error := _root_mean_square(matrix @ signed - target)) < EXACT:
                weights, error = signed, signed_error
        weights = weights / norms / self._largest[self._distinct]
        return LinearFit({name: weight for name, weight in zip(self.names, weights.tolist()) if weight}, error)

    def keeps_ratios(self, features: Features, only_with: Iterable[Hashable] | None = None) -> bool:
        """False if there is a new feature, or two that always moved together no longer do.

        `only_with` limits the second test to the features that moved together with one of those.
        """
        vector = self._scaled(features)
        if vector is None:
            return False
        has_parted = np.abs(vector - vector[self._leaders]) > 1e-9
        if only_with is not None and has_parted.any():
            has_parted &= np.isin(self._leaders, [self._leaders[self._columns[name]] for name in only_with])
        return not has_parted.any()

    def is_a_mix(self, features: Features) -> bool:
        """Whether it is a weighted sum of the observed points, for which every exact fit gives the same cost."""
        vector = self._scaled(features)
        if vector is None or not self.keeps_ratios(features):
            return False
        vector = vector[self._distinct]
        return bool(np.abs(vector @ self._span.T @ self._span - vector).max(initial=0) < EXACT)

    def extreme_fits(self, costs: Sequence[float]) -> np.ndarray:
        """The corners of all exact fits with weights of zero or more, one to a row. Empty if too many to try."""
        count, rank = len(self._distinct), len(self._span)
        if not rank or math.comb(count, rank) > _MOST_CORNERS:
            return np.zeros((0, count))
        chosen = np.array(list(combinations(range(count), rank)))
        matrices, target = self._matrix[:, chosen].swapaxes(0, 1), np.array(costs, float)
        weights = np.linalg.pinv(matrices) @ target
        misses = np.abs((matrices @ weights[..., None])[..., 0] - target).max(1)
        corners = np.zeros((len(chosen), count))
        np.put_along_axis(corners, chosen, weights, axis=1)
        tolerance = EXACT * target.max()
        return corners[(misses <= tolerance) & (weights.min(1) >= -tolerance)]

    def range_of(self, fits: np.ndarray, features: Features) -> tuple[float, float]:
        """The least and the most that such fits give. Of features that moved together, any may have the weight."""
        vector = self._scaled(features)
        if vector is None or not len(fits):
            return 0.0, math.inf
        groups = [vector[self._leaders == leader] for leader in self._distinct]
        return (fits @ list(map(min, groups))).min(), (fits @ list(map(max, groups))).max()

    def _scaled(self, features: Features) -> np.ndarray | None:
        values = [0.0] * len(self._columns)
        for name, value in features.items():
            if value:
                if name not in self._columns:
                    return None
                values[self._columns[name]] = value
        return values / self._largest


def _root_mean_square(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))


def _least_squares(matrix: np.ndarray, target: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    weights = np.zeros(matrix.shape[1])
    weights[chosen] = np.linalg.lstsq(matrix[:, chosen], target, rcond=None)[0]
    return weights


def _non_negative_least_squares(matrix: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The active-set method. SciPy has it, but would add a dependency and most of a second of import time."""
    weights = np.zeros(matrix.shape[1])
    for _ in range(3 * len(weights)):
        gain = np.where(weights > 0, 0, matrix.T @ (target - matrix @ weights))
        if gain.max() < 1e-14:
            break
        chosen = weights > 0
        chosen[gain.argmax()] = True
        while ((trial := _least_squares(matrix, target, chosen)) < 0).any():
            steps = np.where(trial < 0, weights / (weights - trial).clip(1e-300), np.inf)
            weights += steps.min() * (trial - weights)
            chosen[steps.argmin()] = False
        weights = trial
    return weights
