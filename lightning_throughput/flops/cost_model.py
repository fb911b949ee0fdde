"""What steps of one family cost: learnt from a few observations, and aware of when it needs another."""

import math
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean

from lightning_throughput.flops.fit import Dims, Stairs, fit_convolutions, fit_polynomial, varying
from lightning_throughput.flops.rows import Cost, RowCosts

_FORETOLD = 0.001  # a prediction this close was right
_SAME_ACTIVITY = 0.02
_MAX_SAMPLES = 128


@dataclass
class Sample:
    dims: Dims
    activity: int | None  # how much autograd the step built and ran; None if it compiled, which builds more
    rows: RowCosts
    convolutions: list[tuple[float, Dims]]
    first: bool = False  # the first step of a run, which may do one-off work

    def matches(self, activity: int | None) -> bool:
        return None in (activity, self.activity) or math.isclose(
            activity or 0, self.activity or 0, rel_tol=_SAME_ACTIVITY
        )


class _Fit:
    def __init__(self, samples: list[Sample], by_activity: bool = False, by_strides: bool = False) -> None:
        self._by_activity = by_activity
        points = [sample.dims for sample in samples]
        self._convolutions = fit_convolutions(points, [sample.convolutions for sample in samples])
        strides = self._convolutions.coarsest() if self._convolutions else {}
        self.strided = bool(strides)
        self._strides: dict[int, Stairs] = strides if by_strides else {}
        self._kept = varying(points)  # without repeats, which would bring the unstrided size back in
        points = [self._point(sample.dims, sample.activity or 0) for sample in samples]
        costs = [sample.rows.cost for sample in samples]
        rest = [cost.model - self._convolved(sample.dims) for sample, cost in zip(samples, costs)]
        self._rest = fit_polynomial(points, rest)
        self._extras = [
            fit_polynomial(points, list(extra)) if any(extra) else None
            for extra in zip(*((cost.palm - cost.model, cost.recompute, cost.fp8) for cost in costs))
        ]
        self.exact = self._rest.exact
        self.error = self._rest.error * sum(rest) / max(sum(cost.model for cost in costs), 1)

    def __call__(self, dims: Dims, activity: int) -> Cost:
        point = self._point(dims, activity)
        model = round(self._rest(point) + self._convolved(dims))
        square, recompute, fp8 = (max(round(extra(point)), 0) if extra else 0 for extra in self._extras)
        return Cost(model, model + square, recompute, min(fp8, model))

    def _convolved(self, dims: Dims) -> float:
        return self._convolutions(dims) if self._convolutions else 0

    def _point(self, dims: Dims, activity: int) -> Dims:
        point = tuple([self._strides[i](dims) if i in self._strides else dims[i] for i in self._kept])
        return (activity, *point) if self._by_activity else point


def _best_fit(samples: list[Sample]) -> _Fit:
    fit = _Fit(samples)
    steady = [sample for sample in samples if not sample.first]
    if fit.exact or not steady:
        return fit
    fit = _Fit(steady)
    if fit.strided and not fit.exact:
        fit = min(fit, _Fit(steady, by_strides=True), key=lambda fit: fit.error)
    counted = [sample for sample in steady if sample.activity is not None]
    if not fit.exact and len({sample.activity for sample in counted}) > 1:
        by_activity = _Fit(counted, by_activity=True)
        if by_activity.error < fit.error / 2:
            return by_activity
    return fit


class CostModel:
    rows: RowCosts  # of the sample that showed most; like the fit, it is there once a sample is

    def __init__(self) -> None:
        self.samples: list[Sample] = []
        self.blind = False
        self.saw_documents = False  # an observed batch had several to a row
        self.noisy = False  # one shape has had several costs
        self.mean_is_unknown = False  # costs scatter about the fit so much that more observations would still help
        self.usual = (0.0, math.inf)  # the range of activity that has been observed
        self._foretold = 0  # new shapes in a row
        self._looks_owed = 0
        self.predict = lru_cache(maxsize=1024)(self._predict)
        self.needs = lru_cache(maxsize=1024)(self._needs)

    def learn(self, sample: Sample, after_a_pause: bool) -> bool:
        """Returns whether the sample held a surprise."""
        if sample.rows.needs_documents and not all(earlier.rows.follows_batch for earlier in self.samples):
            self.samples, self.noisy = [], False  # now we know where the batch marks its documents
        elif self.samples and self.rows.needs_documents and not sample.rows.follows_batch:
            return False
        cost = sample.rows.cost.model
        expected = self.predict(sample.dims, sample.activity) if self.samples else None
        surprise = expected is None or not math.isclose(expected.model, cost, rel_tol=_FORETOLD)
        twins = self._twins(sample.dims, sample.activity)
        self._looks_owed = max(self._looks_owed - 1, 0)
        if twins and surprise and not self.noisy:
            if after_a_pause or all(twin.first for twin in twins):  # the cost has changed for good, it seems
                self.samples, self._foretold, self._looks_owed = [], 0, 4
            else:
                self.noisy = True
        elif self.samples and not twins:
            self._foretold = 0 if surprise else self._foretold + 1
        self.noisy |= not sample.rows.follows_batch
        self.samples = [*self.samples[1 - _MAX_SAMPLES :], sample]
        self.rows = max(reversed(self.samples), key=lambda sample: sample.rows.insight).rows
        activities = [sample.activity for sample in self.samples if sample.activity is not None]
        if activities:
            self.usual = min(activities) * (1 - _SAME_ACTIVITY), max(activities) * (1 + _SAME_ACTIVITY)
        self._columns = list(zip(*(sample.dims for sample in self.samples)))
        if surprise or not twins or self.noisy:
            self._fit = _best_fit(self.samples)
        self.mean_is_unknown = self._scatters()
        self.predict.cache_clear()
        self.needs.cache_clear()
        return surprise

    def _needs(self, dims: Dims) -> bool:
        """Whether a batch of this shape must be observed."""
        if self.blind or not self.samples or self._looks_owed:
            return not self.blind
        if any(sample.dims == dims for sample in self.samples):
            return False
        if not self._spans(dims):
            return True
        count = len(self.samples)
        # A longer batch may reach a sliding window that the shorter ones did not.
        margin = 1.05 if count < 8 else 1.5
        if any(size > margin * max(column) for size, column in zip(dims, self._columns)):
            return True
        trusted = self._foretold >= 2 and (count >= 8 or (self._fit.exact and not self._fit.strided))
        return not trusted and count < self._enough()

    def _scatters(self) -> bool:
        count = len(self.samples)
        standard_error = self._fit.error / math.sqrt(count)
        if self.noisy:
            return count < 12 or standard_error > 0.005
        return count >= self._enough() and standard_error > 0.01

    @property
    def spread(self) -> float:
        """How far a step's cost strays from its prediction, as a relative standard deviation."""
        return self._fit.error if self.samples and not self._fit.exact else 0.0

    def _predict(self, dims: Dims, activity: int | None) -> Cost | None:
        if self.blind or not self.samples:
            return None
        if twins := self._twins(dims, activity):
            return Cost(*map(fmean, zip(*(twin.rows.cost for twin in twins))))
        if activity == 0 and self.usual[0] > 0:  # the step was skipped
            return Cost(0, 0)
        return self._fit(dims, activity or 0) if self._spans(dims) else None

    def _twins(self, dims: Dims, activity: int | None) -> list[Sample]:
        return [sample for sample in self.samples if sample.dims == dims and sample.matches(activity)]

    def _spans(self, dims: Dims) -> bool:
        """False if a dimension that never varied does now, or two that always agreed no longer do."""
        values: dict[Dims, int] = {}
        return all(
            size == values.setdefault(column, size) and (size == column[0] or min(column) < max(column))
            for size, column in zip(dims, self._columns)
        )

    def _enough(self) -> int:
        return 10 + 6 * max(len(varying([sample.dims for sample in self.samples])) - 2, 0)
