"""What is kept of a micro-batch, and the counts and FLOPs that follow from it once the device has run it."""

import math
from typing import Any

from lightning_throughput.counting.custom import CustomCounts
from lightning_throughput.counting.grid import Grid
from lightning_throughput.counting.reading import Counted
from lightning_throughput.counting.routines import Pending
from lightning_throughput.engine.learners import Learners
from lightning_throughput.engine.records import UNKNOWN_FLOPS, Flops
from lightning_throughput.flops.predict.rows import Cost
from lightning_throughput.flops.predict.total import Estimate
from lightning_throughput.messages import Messages
from lightning_throughput.options import Options
from lightning_throughput.units import BUILT_IN_UNITS, Counts, add_counts, padding_fraction

_NOT_COUNTED = Counted({unit.name: math.nan for unit in BUILT_IN_UNITS}, [], {})


class MicroBatch:
    """What is kept of one batch until a log step. Its values may still be on their way from the device."""

    pending: Pending | None = None  # None if counting failed
    estimate: Estimate | None = None  # None if no step is observed
    from_batch: tuple[dict[str, Any], ...] = ()  # what `count=`, `units=` and `flops=` gave
    from_step: tuple[dict[str, Any], ...] = ()  # the counts that the step returned
    disturbed: bool = False  # it compiled or was observed
    result: tuple[Counts, Flops] | None = None  # once it has been read

    @property
    def was_observed(self) -> bool:
        return self.estimate is not None and self.estimate.was_observed


class MicroBatchReader:
    """No method raises. A part that fails costs one message and its own figures."""

    def __init__(
        self,
        options: Options,
        custom: CustomCounts,
        learners: Learners,
        peak_flops: float,
        ranks_per_batch: int,
        messages: Messages,
    ) -> None:
        self._options, self._custom, self._learners, self._messages = options, custom, learners, messages
        self._peak_flops, self._ranks_per_batch = peak_flops, ranks_per_batch
        self._known_flops = 0.0

    @property
    def total_flops(self) -> float:
        """Of all batches that have been read."""
        if self._learners.predictor:
            return self._learners.predictor.total_flops()
        return math.nan if self._learners.predictor_has_failed else self._known_flops

    @property
    def has_lost_flops(self) -> bool:
        """For good, as against while a step waits to be explained."""
        predictor = self._learners.predictor
        return predictor.is_blind if predictor else math.isnan(self.total_flops)

    def read(self, micro_batch: MicroBatch) -> tuple[Counts, Flops]:
        if micro_batch.result is None:
            counts, grids = self._counts(micro_batch)
            given_flops = counts.pop("flops", math.nan) if self._options.flops else math.nan
            try:
                flops = self._flops(micro_batch, counts, grids, given_flops)
            except Exception as error:
                flops = UNKNOWN_FLOPS
                self._learners.stop_predicting(error)
            self._known_flops += flops.model
            micro_batch.result = counts, flops
        return micro_batch.result

    def _counts(self, micro_batch: MicroBatch) -> tuple[Counts, list[Grid]]:
        counts, grids, doubts = _NOT_COUNTED
        if self._learners.counter and micro_batch.pending:
            try:
                counts, grids, doubts = self._learners.counter.add_up(micro_batch.pending)
            except Exception as error:
                self._messages.failed("Counting", error)
        if not (doubts or micro_batch.from_batch or micro_batch.from_step):
            return counts, grids
        if self._options.count:
            counts, doubts = {}, {}
        counts = dict(counts)
        replaced: set[str] = set()
        for given in (micro_batch.from_batch, micro_batch.from_step):
            if given:
                summed: Counts = {}
                for values in given:
                    add_counts(summed, self._custom.as_numbers(values))
                counts.update(summed)
                replaced.update(summed)
        for name, cause in doubts.items():
            if name not in replaced:
                self._messages.say(f"{name.replace('_', ' ').capitalize()} are not counted", cause)
        return counts, grids

    def _flops(self, micro_batch: MicroBatch, counts: Counts, grids: list[Grid], given_flops: float) -> Flops:
        padded_share = padding_fraction(counts)
        if math.isnan(padded_share):
            padded_share = 0.0
        if self._options.flops:
            # Nothing tells how the user's FLOPs divide between positions.
            return self._at_peak(Cost(given_flops, math.nan, math.nan), math.nan if padded_share else 0.0)
        if self._options.flops_per_token:
            if "tokens" not in counts:
                cause = "flops_per_token= needs batches with tokens. Pass flops= or count="
                self._messages.say("FLOPs and MFU are absent", cause)
            positions = counts.get("tokens", math.nan) + counts.get("padding_tokens", 0)
            model = self._options.flops_per_token * positions / self._ranks_per_batch
            return self._at_peak(Cost(model, math.nan, math.nan), model * padded_share)
        predictor = self._learners.predictor
        if predictor is None:
            return UNKNOWN_FLOPS
        if micro_batch.estimate is None:  # the step never ran
            return self._at_peak(Cost(0, 0), 0)
        cost = predictor.price(micro_batch.estimate, grids)
        if cost is None:
            return UNKNOWN_FLOPS
        padding = None
        if padded_share and counts.get("padding_tokens") and not self._options.count:
            padding = micro_batch.estimate.padding_flops(grids)
        if padding is None:
            padding = cost.model * padded_share
        return self._at_peak(cost, min(padding, cost.model))

    def _at_peak(self, cost: Cost, padding: float) -> Flops:
        seconds = (cost.model - cost.spared_by_precision) / self._peak_flops
        seconds_per_flop = seconds / cost.model if cost.model else 1 / self._peak_flops
        return Flops(
            model=cost.model,
            recompute=cost.recompute,
            padding=padding,
            model_sec_at_peak=seconds,
            palm_sec_at_peak=seconds + (cost.palm - cost.model) / self._peak_flops,
            hardware_sec_at_peak=seconds + cost.recompute * seconds_per_flop,
            useful_sec_at_peak=seconds - padding * seconds_per_flop,
        )
