"""What steps cost: learnt from a few observations, and aware of when it needs another."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from lightning_throughput.flops.predict.features import (
    ACTIVITY,
    BatchShapes,
    Feature,
    StepShape,
    View,
    batch_features,
    step_features,
    widths,
)
from lightning_throughput.flops.predict.fit import Features
from lightning_throughput.flops.predict.formula import Formula, Sample
from lightning_throughput.flops.predict.guesses import NO_GUESS, Guess, guess_cost
from lightning_throughput.flops.predict.rows import Cost, RowCosts
from lightning_throughput.flops.predict.twins import expected_cost, has_new_activity, is_a_known_branch, twins_of
from lightning_throughput.probes.layers import Layer

_FORETOLD = 0.001  # a prediction this close was right
_NEARLY_RIGHT = 0.01  # a formula this close is used, while more steps are observed
_FORETOLD_TO_TRUST = 2  # new shapes in a row
_SAMPLES_TO_TRUST_STRIDES = 8  # with fewer, several strides fit
_SAMPLES_TO_SETTLE = 10  # after this many we stop hoping for an exact fit, and take the best one
_WANTED_STANDARD_ERROR = 0.005  # of the mean of a random cost, so that the total is within 1%
_LOOKS_AFTER_A_CHANGE = 3  # to tell a new level from noise
_SIMILAR_ACTIVITY = 0.25
_MAX_SAMPLES = 128
# A row this much longer than any observed may reach a sliding window, or leave an inexact fit behind.
_EARLY_MARGIN, _LATE_MARGIN = 1.05, 1.5


class Prediction(NamedTuple):
    cost: Cost | None  # None if no observed step explains this one
    is_settled: bool  # if not, a step like this one should be observed


class CostModel:
    """For one set of trainable weights."""

    def __init__(self, view: View, layers: Sequence[Layer]) -> None:
        self.view, self._layers = view, layers
        self.samples: list[Sample] = []
        self.rows: RowCosts | None = None  # of the sample that showed most
        self.has_seen_documents = False  # several to a row
        self._is_noisy = False  # one shape has had several costs
        self._has_repeated_a_cost = False  # for one shape and branch
        self._has_used_inexact_formula = False
        self._misses: list[float] = []  # by how much each new shape was mispredicted
        self._looks_owed = 0
        self._unexplained_size: int | None = None  # of the batch of the last step that nothing explained
        self._formulas: dict[View, Formula] = {}
        self._proven: Formula | None = None  # the last that was exact and trusted. A new kind of step leaves it so
        self.predict = lru_cache(maxsize=1024)(self._predict)
        self.needs = lru_cache(maxsize=1024)(self._needs)

    @property
    def spread(self) -> float:
        """How far a step's cost strays from its prediction, as a relative standard deviation."""
        if not self.samples or self._formula(self.view).is_exact:
            return 0.0
        if not (self._is_noisy or self._has_used_inexact_formula) and self._is_exact_for_each_kind_of_step():
            return 0.0
        return self._formula(self.view).error

    @property
    def standard_error(self) -> float:
        """Of the mean cost, as a share of it."""
        return self.spread / math.sqrt(len(self.samples) or 1)

    @property
    def wants_documents(self) -> bool:
        """Only a step with packed rows can show whether attention keeps to their documents."""
        return not self.has_seen_documents and self.rows is not None and self.rows.has_attention

    def set_view(self, view: View) -> None:
        if view is not self.view:
            self.view, self._proven = view, None
            self._forget_answers()

    def learn(self, sample: Sample, after_a_pause: bool) -> bool:
        """Returns True if the sample was needed, or was mispredicted."""
        if not sample.step.is_whole:
            self.samples.append(sample)
            self._forget_answers()
            return True
        if sample.rows.needs_documents and not all(earlier.rows.follows_batch for earlier in self.samples):
            self.samples, self._is_noisy = [], False  # now we know where the batch marks its documents
        elif self.rows and self.rows.needs_documents and not sample.rows.follows_batch:
            return False
        twins = twins_of(sample.step, self.samples, self.view)
        if self._proven and has_new_activity(sample.step, self.samples):
            twins = []
        miss = self._miss(sample, twins)
        was_settled = self.predict(self.view, sample.step).is_settled
        self._looks_owed = max(self._looks_owed - 1, 0)
        self._has_repeated_a_cost |= bool(twins) and miss <= _FORETOLD
        if twins and miss > _FORETOLD and not self._is_noisy:
            if after_a_pause or all(twin.is_first for twin in twins):  # the cost has changed for good, it seems
                self.samples, self._misses, self._looks_owed = [], [], _LOOKS_AFTER_A_CHANGE
            else:
                self._is_noisy = True
        elif self.samples and not twins and (miss > _FORETOLD or not self._is_of_a_proven_kind(sample.step)):
            self._misses.append(miss)  # to foretell a proven kind of step again says nothing of the others
        self._is_noisy |= not sample.rows.follows_batch
        if not self.samples or self._is_noisy or (miss > _FORETOLD and self._is_of_a_proven_kind(sample.step)):
            self._proven = None
        self._add(sample)
        if self._is_trusted() and self._formula(self.view).is_exact and not self._is_noisy:
            self._proven = self._formula(self.view)
        return miss > _FORETOLD or not was_settled

    def note_unexplained(self, batch: BatchShapes) -> None:
        if self._unexplained_size != _size(batch):
            self._unexplained_size = _size(batch)
            self.needs.cache_clear()

    def guess(self, step: StepShape) -> Guess:
        return guess_cost(step, self._formula(self.view), self.samples, self._layers) if self.samples else NO_GUESS

    def varies_inside_the_step(self) -> bool:
        """Whether the last two samples got different inputs, though nothing in their batches said so."""
        if len(self.samples) < 2 or self._is_trusted():
            return False
        before, last = (sample.step for sample in self.samples[-2:])
        same_batch = batch_features(before.batch, self.view) == batch_features(last.batch, self.view)
        return same_batch and step_features(before, self.view) != step_features(last, self.view)

    def _is_exact_for_each_kind_of_step(self) -> bool:
        """Steps that call other layers, or run more autograd, need not follow the same formula."""
        kinds = defaultdict(list)
        for sample in self.samples:
            kinds[sample.step.activity, frozenset(call.layer for call in sample.step.calls)].append(sample)
        return all(Formula(samples, samples, self.view).is_exact for samples in kinds.values())

    def _add(self, sample: Sample) -> None:
        # The new part of a step may have missed work between its calls. A whole step with those calls replaces it.
        called = {(call.layer, call.has_grad) for call in sample.step.calls}
        kept = [
            earlier
            for earlier in self.samples[1 - _MAX_SAMPLES :]
            if earlier.step.is_whole or not all((call.layer, False) in called for call in earlier.step.calls)
        ]
        self.samples, self._unexplained_size = [*kept, sample], None
        self.rows = max((s.rows for s in reversed(self.samples) if s.step.is_whole), key=lambda rows: rows.insight)
        self._forget_answers()

    def _forget_answers(self) -> None:
        self._formulas.clear()
        self.predict.cache_clear()
        self.needs.cache_clear()

    def _formula(self, view: View) -> Formula:
        if view not in self._formulas:
            formula = Formula(self.samples, self.samples, view)
            steady = [sample for sample in self.samples if not sample.is_first]
            if not formula.is_exact and any(sample.step.is_whole for sample in steady) and steady != self.samples:
                formula = min(formula, Formula(steady, self.samples, view), key=lambda formula: formula.error)
            self._formulas[view] = formula
        return self._formulas[view]

    def _miss(self, sample: Sample, twins: list[Sample]) -> float:
        if not self.samples:
            return math.inf
        known = expected_cost(twins) if twins else self._proven_cost(sample.step)
        expected = known.model if known else self.guess(sample.step).flops
        return abs(expected - sample.rows.cost.model) / max(sample.rows.cost.model, 1)

    def _is_of_a_proven_kind(self, step: StepShape) -> bool:
        return self._proven is not None and step.activity in self._proven.activities

    def _proven_cost(self, step: StepShape) -> Cost | None:
        if self._proven is None or not self._is_of_a_proven_kind(step):
            return None
        features = self._proven.features(step)
        return self._proven(step, features) if self._proven.extends_to(features) else None

    def _is_trusted(self) -> bool:
        """Whether the formula can be used for new shapes without observing them."""
        formula, count, last_misses = self._formula(self.view), len(self.samples), self._misses[-_FORETOLD_TO_TRUST:]
        if self._is_noisy or (count >= _SAMPLES_TO_SETTLE and not formula.is_exact):
            return count >= _SAMPLES_TO_SETTLE and formula.error / math.sqrt(count) <= _WANTED_STANDARD_ERROR
        if len(last_misses) < _FORETOLD_TO_TRUST:
            return False
        if count >= _SAMPLES_TO_SETTLE:
            return max(last_misses) <= _NEARLY_RIGHT
        is_sure = count >= _SAMPLES_TO_TRUST_STRIDES or (formula.is_exact and not formula.is_strided)
        return is_sure and max(last_misses) <= _FORETOLD

    def _predict(self, view: View, step: StepShape) -> Prediction:
        if self.rows is None:
            return Prediction(None, False)
        prediction = self._explain(view, step)
        if prediction.cost is None and step.calls and step.activity and not is_a_known_branch(step, self.samples):
            # The same calls may take a shorter path, as attention does for a batch with no padding.
            for activity in self._formula(view).activities:
                is_similar = (1 - _SIMILAR_ACTIVITY) * activity <= step.activity <= activity
                if is_similar and (cost := self._explain(view, step._replace(activity=activity)).cost):
                    return Prediction(cost, False)
        return prediction

    def _explain(self, view: View, step: StepShape) -> Prediction:
        if twins := twins_of(step, self.samples, view):
            may_be_noisy = self._is_noisy or self._only_autograd_tells_costs_apart(twins[0], view)
            is_settled = not self._looks_owed and (not may_be_noisy or self._is_trusted())
            return Prediction(expected_cost(twins), is_settled and not has_new_activity(step, self.samples))
        formula = self._formula(view)
        if not step.calls and step.activity == 0 and formula.activities and formula.activities[0] > 0:
            return Prediction(Cost(0, 0), True)  # the step was skipped
        features = formula.features(step)
        is_usual = not formula.activities or formula.activities[0] <= features[ACTIVITY] <= formula.activities[-1]
        if not is_usual and not formula.uses_activity and len(formula.activities) < 3:
            return Prediction(None, False)
        is_trusted = self._is_trusted()
        if not is_trusted and view is self.view and (cost := self._proven_cost(step)):
            return Prediction(cost, not self._is_too_long(features))
        was_nearly_right = len(self._misses) > 1 and self._misses[-1] <= _NEARLY_RIGHT
        if is_trusted or was_nearly_right or len(self.samples) >= _SAMPLES_TO_SETTLE:
            is_explained = formula.extends_to(features)
        else:
            # A branch's extra work is no constant, as a mix with the other branches' steps would take it to be.
            is_new_branch = self._proven is not None and not self._is_of_a_proven_kind(step)
            is_explained = formula.is_exact and not is_new_branch and formula.observations.is_a_mix(features)
        if not is_explained:
            return Prediction(None, False)
        self._has_used_inexact_formula |= not formula.is_exact
        is_settled = is_trusted and (is_usual or formula.uses_activity) and not self._relies_on_a_part(view, features)
        is_new = self._is_too_long(features) or has_new_activity(step, self.samples)
        return Prediction(formula(step, features), is_settled and not is_new)

    def _only_autograd_tells_costs_apart(self, twin: Sample, view: View) -> bool:
        """It may do so by chance, as for rows that a layer packs itself, until one cost has been seen twice."""
        alike = [sample for sample in self.samples if sample.features(view) == twin.features(view)]
        return not self._has_repeated_a_cost and any(sample.rows.cost != twin.rows.cost for sample in alike)

    def _needs(self, batch: BatchShapes) -> bool:
        """Whether a step should be observed, going by its batch alone."""
        if self.rows is None or self._looks_owed:
            return True
        features = batch_features(batch, self.view)
        formula = self._formula(self.view)
        if features in formula.batch_points:
            return False
        if not formula.batch_observations.keeps_ratios(features) or self._is_too_long(features):
            return True
        return not (self._is_trusted() or self._proven) or self._is_like_an_unexplained_one(batch)

    def _is_like_an_unexplained_one(self, batch: BatchShapes) -> bool:
        """Whether its size is nearer to that of the last unexplained batch than to any observed one's.

        A step that pads its rows to a multiple may show its rare shape only for batches of about that size.
        """
        if self._unexplained_size is None:
            return False
        nearest = min(abs(_size(sample.step.batch) - _size(batch)) for sample in self.samples)
        return abs(self._unexplained_size - _size(batch)) < nearest

    def _relies_on_a_part(self, view: View, features: Features) -> bool:
        whole = [sample.features(view) for sample in self.samples if sample.step.is_whole]
        if len(whole) == len(self.samples):
            return False
        return any(isinstance(name, Feature) and all(name not in seen for seen in whole) for name in features)

    def _is_too_long(self, features: Features) -> bool:
        has_attention = self.rows is not None and self.rows.has_attention
        if not has_attention and self._formula(self.view).is_exact:
            return False
        margin = _EARLY_MARGIN if has_attention and len(self.samples) < _SAMPLES_TO_TRUST_STRIDES else _LATE_MARGIN
        longest = self._formula(self.view).longest_rows
        return any(width > margin * longest.get(source, 0) for source, width in widths(features))


def _size(batch: BatchShapes) -> int:
    return sum(math.prod(shape) for _, shape in batch)
