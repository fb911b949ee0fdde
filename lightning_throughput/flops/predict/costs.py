"""What observed steps have taught of a model's costs, the run's total of FLOPs, and what is doubtful about it."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lightning_throughput.counting.grid import Grid
from lightning_throughput.flops.predict.cost_model import CostModel, Prediction
from lightning_throughput.flops.predict.features import StepShape, View
from lightning_throughput.flops.predict.formula import Sample
from lightning_throughput.flops.predict.precisions import in_float32, most_usual_bits
from lightning_throughput.flops.predict.rows import Cost, RowCosts
from lightning_throughput.flops.predict.schedule import SURVEY_GAP, Schedule
from lightning_throughput.flops.predict.strides import Convolution
from lightning_throughput.flops.predict.total import Estimate, FlopTotal
from lightning_throughput.flops.trace.observer import Observer
from lightning_throughput.messages import Messages
from lightning_throughput.probes.layers import Layer

_REMEDY = "pass flops= or flops_per_token="
_FORMULA_REMEDY = "Give a custom operator its formula with torch.utils.flop_counter.register_flop_formula"
_MAX_COST_MODELS = 16
_ERROR_WORTH_A_MESSAGE = 0.02
_PAUSE = 16  # micro-batches since the last observed one, after which a different cost is taken for a lasting change


class Observations(NamedTuple):
    """For the summary."""

    steps: int = 0
    spread: float = 0.0
    float32_share: float = 0.0  # of the FLOPs
    float32_speedup: float = 1.0  # the most that those could gain in 16 bits


class Costs:
    """`speedup(bits)` is how much faster the device's peak is for operands of that width than for 16 bits."""

    def __init__(
        self, layers: Sequence[Layer], schedule: Schedule, speedup: Callable[[int], float], messages: Messages
    ) -> None:
        self._layers, self._schedule, self._speedup, self._messages = layers, schedule, speedup, messages
        self._models: dict[int, CostModel] = {}  # by the fingerprint of the trainable weights
        self._outdated: CostModel | None = None  # it went on pricing batches after its weights had changed
        self._total = FlopTotal()
        self._float32 = 0.0, 1.0
        self.bits: int | None = None  # of the operands of most FLOPs
        self.is_blind = False  # some work is hidden, so there are no FLOPs from here on
        self.expects_documents = False  # several to a row

    def begin_another_run(self, messages: Messages) -> None:
        self._messages, self._total = messages, FlopTotal()

    def model_for(self, fingerprint: int, view: View) -> CostModel:
        if fingerprint not in self._models:
            if len(self._models) >= _MAX_COST_MODELS:
                del self._models[next(iter(self._models))]
            self._models[fingerprint] = CostModel(view, self._layers)
        return self._models[fingerprint]

    def note_outdated(self, fingerprint: int) -> None:
        """The weights have changed at some point since the last survey."""
        self._outdated = self._models.get(fingerprint)

    def set_view(self, view: View) -> None:
        for model in self._models.values():
            model.set_view(view)

    def learn(
        self, model: CostModel, observer: Observer, step: StepShape, grids: list[Grid], compiled: bool
    ) -> RowCosts | None:
        """Returns what the observed work cost, or None if some of it is hidden."""
        schedule = self._schedule
        if hidden := observer.hidden():
            self.is_blind = True
            remedy = observer.remedies.get(hidden[0], _FORMULA_REMEDY)
            cause = f"the work of {hidden[0]} is hidden. {remedy}, or {_REMEDY}"
            self._messages.say("FLOPs and MFU are absent", cause)
            schedule.end_observation(False, compiled)
            return None
        for topic, cause in observer.remarks.items():
            self._messages.say(topic, cause)
        works = observer.works
        rows = RowCosts(works, observer.recomputed, grids, self._speedup)
        convolutions = [Convolution(work.flops, work.extents) for work in works if work.convolution]
        sample = Sample(step, rows, convolutions, is_first=schedule.batches == 0)
        is_after_a_pause = schedule.batches - schedule.last_observed > _PAUSE
        if self._outdated and step.is_whole:
            first_unchecked = max(schedule.last_observed + 1, schedule.batches - SURVEY_GAP)
            self._look_back(self._outdated.predict(model.view, step), rows.cost, first_unchecked)
            self._outdated = None
        elif is_after_a_pause and step.is_whole and not model.spread:
            self._look_back(model.predict(model.view, step), rows.cost, schedule.last_observed + 1)
        is_new = model.learn(sample, is_after_a_pause)
        model.has_seen_documents |= observer.attention.packed and any(grid.is_packed for grid in grids)
        self._total.retry()
        if step.is_whole:
            self._float32 = in_float32(works)
            self.bits = most_usual_bits(works)
        if schedule.last_observed == schedule.batches - 1 and model.varies_inside_the_step():
            schedule.want_next()
        schedule.end_observation(is_new, compiled)
        return rows

    def price(self, estimate: Estimate, grids: list[Grid]) -> Cost | None:
        """None if nothing explains the micro-batch yet. It then joins the total once something does."""
        if self.is_blind:
            return None
        cost = self._total.add(estimate, grids)
        if cost is None and estimate.has_new_documents(grids):
            self.expects_documents = True
            self._schedule.want_soon()
        return cost

    def total_flops(self) -> float:
        return math.nan if self.is_blind else self._total.value()

    def observations(self, steps: int) -> Observations:
        spread = max((model.spread for model in self._models.values()), default=0.0)
        return Observations(steps, spread, *self._float32)

    def report_doubts(self) -> None:
        """At the end of a run."""
        if self.is_blind:
            return
        if math.isnan(self._total.value()):
            cause = f"{self._total.unexplained} batches did work that no observed one explains. To count it, {_REMEDY}"
            self._messages.say("The total of FLOPs is absent", cause)
            return
        error = 2 * max((model.standard_error for model in self._models.values()), default=0.0)
        error = max(error, self._total.perhaps_missed / max(self._total.value(), 1))
        if error > _ERROR_WORTH_A_MESSAGE and self._schedule.batches > 2 * self._schedule.observed:
            self._messages.say(
                "FLOPs and MFU are estimates",
                f"a step's work varies in a way that no layer's input shows, so they may be {error:.0%} off. "
                f"For exact ones, {_REMEDY}",
            )

    def _look_back(self, expected: Prediction, observed: Cost, first_unchecked: int) -> None:
        """If a settled cost has changed unseen, some of the batches from `first_unchecked` on were mispriced."""
        if expected.cost is None or not expected.is_settled:
            return
        schedule, jump = self._schedule, observed.model - expected.cost.model
        change = schedule.pace.change
        if change and change.is_slower == (jump > 0):
            self._total.correct(jump * (schedule.batches - max(change.since_batch, first_unchecked)))
        else:
            self._total.perhaps_missed += abs(jump) * (schedule.batches - first_unchecked)
