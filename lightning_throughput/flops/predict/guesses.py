"""The nearest that we can come to the cost of a step that no observed one explains."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from lightning_throughput.flops.predict.features import StepShape
from lightning_throughput.flops.predict.formula import Formula, Sample
from lightning_throughput.probes.layers import Layer


class Guess(NamedTuple):
    flops: float
    error: float  # at most


NO_GUESS = Guess(math.nan, math.nan)


def guess_cost(step: StepShape, formula: Formula, samples: list[Sample], layers: Sequence[Layer]) -> Guess:
    features = formula.features(step)
    flops = formula(step, features).model or fmean(sample.rows.cost.model for sample in samples)
    least, most = formula.bounds(features)
    if most == math.inf:  # it made calls that no sample did
        usual_calls = min(sum(call.layer in formula.view.probes for call in one.step.calls) for one in samples)
        of_new_layers = _rough_flops_of_new_layers(step, samples, layers)
        error = flops * max(len(step.calls) / max(usual_calls, 1), 1)
        return Guess(flops + of_new_layers, error + of_new_layers)
    flops = min(max(flops, least), most)
    return Guess(flops, max(flops - least, most - flops))


def _rough_flops_of_new_layers(step: StepShape, samples: list[Sample], layers: Sequence[Layer]) -> float:
    observed = {call.layer for sample in samples for call in sample.step.calls}
    new_calls = [call for call in step.calls if call.layer not in observed and call.shapes]
    return sum(layers[call.layer].rough_flops(call.shapes[0]) for call in new_calls)
