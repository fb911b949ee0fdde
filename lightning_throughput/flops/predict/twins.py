"""Finds a step's twins: the observed steps that had the same inputs and took the same branch."""

import math
from statistics import fmean

from lightning_throughput.flops.predict.features import StepShape, View, step_features
from lightning_throughput.flops.predict.formula import MOST_BRANCHES, SAME_ACTIVITY, Sample
from lightning_throughput.flops.predict.rows import Cost

_COSTS_TO_SHOW_A_DRIFT = 6  # random ones come in order once in 360 times


def twins_of(step: StepShape, samples: list[Sample], view: View) -> list[Sample]:
    features = step_features(step, view)
    twins = [
        sample
        for sample in samples
        if _same_activity(sample.step.activity, step.activity) and sample.features(view) == features
    ]
    exact = [twin for twin in twins if twin.step.activity in (step.activity, None)]
    return exact if is_a_known_branch(step, samples) else exact or twins


def expected_cost(twins: list[Sample]) -> Cost:
    """Their mean, or the last if the cost drifts one way, as that of a queue that fills does."""
    flops = [twin.rows.cost.model for twin in twins]
    if len(set(flops)) >= _COSTS_TO_SHOW_A_DRIFT and flops in (sorted(flops), sorted(flops, reverse=True)):
        return twins[-1].rows.cost
    return Cost._make(map(fmean, zip(*(twin.rows.cost for twin in twins))))


def has_new_activity(step: StepShape, samples: list[Sample]) -> bool:
    """One more node is most often logging, but it may be a large matmul. Where that is usual, we look no more."""
    known = _activities(samples)
    return step.activity is not None and step.activity not in known and len(known) < MOST_BRANCHES


def is_a_known_branch(step: StepShape, samples: list[Sample]) -> bool:
    """Then steps of a similar activity need not speak for it."""
    known = _activities(samples)
    return step.activity in known and len(known) <= MOST_BRANCHES


def _activities(samples: list[Sample]) -> set[int | None]:
    return {sample.step.activity for sample in samples} - {None}


def _same_activity(first: int | None, second: int | None) -> bool:
    return first is None or second is None or math.isclose(first, second, rel_tol=SAME_ACTIVITY)
