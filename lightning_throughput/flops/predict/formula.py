"""The cost of a step as a formula of its features, from the steps that were observed."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from statistics import median_low
from typing import NamedTuple

import numpy as np

from lightning_throughput.flops.predict.features import (
    ACTIVITY,
    STEP,
    Feature,
    Input,
    Measure,
    StepShape,
    View,
    batch_features,
    dimensions,
    step_features,
    widths,
)
from lightning_throughput.flops.predict.fit import Features, LinearFit, Observations
from lightning_throughput.flops.predict.rows import Cost, RowCosts
from lightning_throughput.flops.predict.strides import Convolution, fit_convolutions

SAME_ACTIVITY = 0.02  # logging and the like add a node now and then
_MAX_CROSSED_INPUTS = 4
MOST_BRANCHES = 4  # with more activities than this, they differ by chance and not by the kind of step
_SPARE_SAMPLES = 2  # beyond those that determine a fit by branch, which has features enough to pass through any few


@dataclass(eq=False)
class Sample:
    """An observed step, or the new part of one."""

    step: StepShape
    rows: RowCosts
    convolutions: list[Convolution]
    is_first: bool = False  # of the run, so it may do one-off work
    _features: dict[View, Features] = field(default_factory=dict)

    def features(self, view: View) -> Features:
        if view not in self._features:
            self._features[view] = step_features(self.step, view)
        return self._features[view]


class _Cross(NamedTuple):
    """Attention from one sequence to another."""

    queries: Input
    keys: Input

    def value(self, features: Features) -> float:
        rows = features.get(Feature(self.queries, Measure.ROWS), 0)
        sizes = [features.get(Feature(side, Measure.SIZE), 0) for side in self]
        return math.prod(sizes) / rows if rows else 0


class _InBranch(NamedTuple):
    """A feature, in the steps that take one branch. No probe sees a loss that is switched on, but autograd grows."""

    activity: float
    name: Hashable


class Formula:
    """Fitted to `samples`. The first step of a run may be left out of those, and be only among `all_samples`."""

    def __init__(self, samples: list[Sample], all_samples: list[Sample], view: View) -> None:
        self.view = view
        self.batch_points = [batch_features(s.step.batch, view) for s in all_samples if s.step.is_whole]
        self.batch_observations = Observations(self.batch_points)
        self.longest_rows: dict[Input, float] = {}
        for sample in all_samples:
            for source, width in widths(sample.features(view)):
                self.longest_rows[source] = max(self.longest_rows.get(source, 0), width)
        self.activities = sorted({s.step.activity for s in samples if s.step.activity is not None})
        self._convolutions = None
        if any(sample.convolutions for sample in samples):
            points = [dimensions(sample.step, view) for sample in samples]
            self._convolutions = fit_convolutions(points, [sample.convolutions for sample in samples])
            self._dimension_count = len(points[0])
        self._coarsest = self._convolutions.coarsest() if self._convolutions else ()
        self.is_strided = bool(self._coarsest)
        self._crosses: list[_Cross] = []
        self._branches: list[int] = []  # the activities whose steps have a cost of their own
        self._crosses = _crosses(Observations([self.features(sample.step) for sample in samples]))
        self.points = [self.features(sample.step) for sample in samples]

        costs = [sample.rows.cost for sample in samples]
        self._costs = [cost.model for cost in costs]
        rest = [cost.model - self._convolved(sample.step) for sample, cost in zip(samples, costs)]
        chosen, self._rest = _best_fit(self.points, rest)
        if not self._rest.is_exact and 1 < len(self.activities) <= MOST_BRANCHES:
            chosen, self._rest = self._fit_by_branch(rest) or (chosen, self._rest)
        self.observations = Observations(self.points)
        self._square = _fit_if_any(chosen, [cost.palm - cost.model for cost in costs])
        self._recompute = _fit_if_any(chosen, [cost.recompute for cost in costs])
        self._spared = _fit_if_any(chosen, [cost.spared_by_precision for cost in costs])
        self.is_exact = self._rest.is_exact
        self.uses_activity = ACTIVITY in self._rest.weights
        self.error = self._rest.error * sum(rest) / max(sum(cost.model for cost in costs), 1)

    def features(self, step: StepShape) -> Features:
        features = step_features(step, self.view)
        for cross in self._crosses:
            features[cross] = cross.value(features)
        if self._coarsest and len(dims := dimensions(step, self.view)) == self._dimension_count:
            positions = math.prod(size(dims) for size in self._coarsest)
            features["strided positions"] = positions
            features["strided pairs"] = positions * math.prod(size(dims) for size in self._coarsest if size.stride > 1)
        if self.activities and step.is_whole:
            features[ACTIVITY] = self._nearest_activity(step.activity)
            features.update(_in_branch(features, self._branches))
        return features

    def extends_to(self, features: Features) -> bool:
        """Features that moved together and cost nothing in all may part, since none can cost less than nothing."""
        weights = self._rest.weights
        is_plain = self.is_exact and self._convolutions is None and min(weights.values(), default=0) >= 0
        return self.observations.keeps_ratios(features, only_with=weights if is_plain else None)

    def bounds(self, features: Features) -> tuple[float, float]:
        """From any sample, the cost grows by no more than its fastest feature, and no less than its slowest.

        Several samples of its own branch leave less room together.
        """
        least, most = 0.0, math.inf
        # Strides round, so with convolutions the costs may be linear in the features only by chance.
        if self.activities == [features.get(ACTIVITY)] and self._convolutions is None:
            least, most = self.observations.range_of(self._extreme_fits, features)
        for point, cost in zip(self.points, self._costs):
            ratios = [features.get(name, 0) / value for name, value in point.items() if value]
            least = max(least, cost * min(ratios, default=0))
            if all(point.get(name) for name, value in features.items() if value):
                most = min(most, cost * max(ratios, default=0))
        return min(least, most), most

    def __call__(self, step: StepShape, features: Features) -> Cost:
        model = max(round(self._rest(features) + self._convolved(step)), 0)
        square, recompute, spared = (
            max(round(fit(features)), 0) for fit in (self._square, self._recompute, self._spared)
        )
        return Cost(model, model + square, recompute, min(spared, model))

    @cached_property
    def _extreme_fits(self) -> np.ndarray:
        return self.observations.extreme_fits(self._costs)

    def _nearest_activity(self, activity: int | None) -> int:
        if activity is None:
            return median_low(self.activities)
        if activity in self.activities and len(self.activities) <= MOST_BRANCHES:
            return activity
        return next(
            (known for known in self.activities if math.isclose(known, activity, rel_tol=SAME_ACTIVITY)), activity
        )

    def _convolved(self, step: StepShape) -> float:
        if self._convolutions is None:
            return 0
        dims = dimensions(step, self.view)
        return self._convolutions(dims) if len(dims) == self._dimension_count else 0

    def _fit_by_branch(self, costs: list[float]) -> tuple[Observations, LinearFit] | None:
        """None unless it is exact. The steps that run least autograd are the base, to which the others add."""
        branches = self.activities[1:]
        points = [point | _in_branch(point, branches) for point in self.points]
        chosen, fit = _best_fit(points, costs)
        if not fit.is_exact or len(fit.weights) + _SPARE_SAMPLES > len(points):
            return None
        self._branches, self.points = branches, points
        return chosen, fit


def _in_branch(features: Features, branches: list[int]) -> Features:
    if features.get(ACTIVITY) not in branches:
        return {}
    return {_InBranch(features[ACTIVITY], name): value for name, value in features.items() if name != ACTIVITY}


def _best_fit(points: list[Features], costs: list[float]) -> tuple[Observations, LinearFit]:
    """The fewer features suffice, the sooner the fit foretells new steps. So more must halve its error."""
    tiers: list[Callable[[Hashable], bool]] = [_is_of_a_layer, lambda name: name != ACTIVITY, lambda name: True]
    best = None
    for is_used in tiers:
        observations = Observations([{k: v for k, v in point.items() if is_used(k)} for point in points])
        fit = observations.fit(costs)
        if best is None or fit.error < best[1].error / 2:
            best = observations, fit
        if fit.is_exact:
            break
    assert best
    return best


def _is_of_a_layer(name: Hashable) -> bool:
    if isinstance(name, Feature):
        return not name.input.is_in_batch
    if isinstance(name, _InBranch):
        return _is_of_a_layer(name.name)
    if isinstance(name, _Cross):
        return not name.queries.is_in_batch and not name.keys.is_in_batch
    return name == STEP


def _crosses(observations: Observations) -> list[_Cross]:
    """Between the inputs whose sizes vary on their own."""
    inputs = [name.input for name in observations.names if isinstance(name, Feature) and name.measure is Measure.SIZE]
    pairs = combinations(inputs[:_MAX_CROSSED_INPUTS], 2)
    return [_Cross(queries, keys) for queries, keys in pairs if queries.has_grad == keys.has_grad]


def _fit_if_any(observations: Observations, costs: list[float]) -> LinearFit:
    return observations.fit(costs) if any(costs) else LinearFit({}, 0.0)
