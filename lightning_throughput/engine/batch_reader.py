"""Works out a micro-batch's counts and FLOPs, once the device has run it."""

import math
from functools import lru_cache

from lightning_throughput.counting.custom import CustomCounts
from lightning_throughput.counting.grid import Grid
from lightning_throughput.counting.reading import Counted
from lightning_throughput.engine.learners import Learners
from lightning_throughput.engine.micro_batch import MicroBatch
from lightning_throughput.engine.records import UNKNOWN_FLOPS, Flops
from lightning_throughput.flops.predict.rows import Cost
from lightning_throughput.messages import Messages
from lightning_throughput.options import Options
from lightning_throughput.units import BUILT_IN_UNITS, Counts, add_counts, padding_fraction

_NOT_COUNTED = Counted({unit.name: math.nan for unit in BUILT_IN_UNITS}, [], {})


class BatchReader:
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
        self._flops_are_given = bool(options.flops or options.flops_per_token)
        self._known_flops = 0.0

    @property
    def total_flops(self) -> float:
        """Of all batches that have been read."""
        if self._learners.predictor:
            return self._learners.predictor.costs.total_flops()
        return math.nan if self._learners.predictor_has_failed else self._known_flops

    @property
    def has_lost_flops(self) -> bool:
        """For good, as against while a step waits to be explained."""
        predictor = self._learners.predictor
        return predictor.costs.is_blind if predictor else math.isnan(self.total_flops)

    def read(self, micro_batch: MicroBatch) -> tuple[Counts, Flops]:
        if micro_batch.result:
            return micro_batch.result
        counts, grids, doubts = _NOT_COUNTED
        if self._learners.counter and micro_batch.pending:
            try:
                counts, grids, doubts = self._learners.counter.add_up(micro_batch.pending)
            except Exception as error:
                self._messages.failed("Counting", error)
        if doubts or micro_batch.from_batch or micro_batch.from_step:
            counts = self._with_users_counts(micro_batch, counts, doubts)
        try:
            flops = self._given(counts) if self._flops_are_given else self._predicted(micro_batch, counts, grids)
        except Exception as error:
            flops = UNKNOWN_FLOPS
            self._learners.stop_predicting(error)
        self._known_flops += flops.model
        micro_batch.result = counts, flops
        return micro_batch.result

    def _with_users_counts(self, micro_batch: MicroBatch, counts: Counts, doubts: dict[str, str]) -> Counts:
        """Also tells of the doubts that those leave."""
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
        return counts

    def _given(self, counts: Counts) -> Flops:
        """It takes what `flops=` gave out of the counts."""
        padded_share = _padded_share(counts)
        if not self._options.flops_per_token:
            # Nothing tells how the user's FLOPs divide between positions.
            cost = Cost(counts.pop("flops", math.nan), math.nan, math.nan)
            return _at_peak(cost, math.nan if padded_share else 0.0, self._peak_flops)
        if "tokens" not in counts:
            cause = "flops_per_token= needs batches with tokens. Pass flops= or count="
            self._messages.say("FLOPs and MFU are absent", cause)
        positions = counts.get("tokens", math.nan) + counts.get("padding_tokens", 0)
        model = self._options.flops_per_token * positions / self._ranks_per_batch
        return _at_peak(Cost(model, math.nan, math.nan), model * padded_share, self._peak_flops)

    def _predicted(self, micro_batch: MicroBatch, counts: Counts, grids: list[Grid]) -> Flops:
        predictor, estimate = self._learners.predictor, micro_batch.estimate
        if predictor is None:
            return UNKNOWN_FLOPS
        if estimate is None:  # the step never ran
            return _at_peak(Cost(0, 0), 0, self._peak_flops)
        cost = predictor.costs.price(estimate, grids)
        if cost is None:
            return UNKNOWN_FLOPS
        padding = None
        if counts.get("padding_tokens") and not self._options.count:
            padding = estimate.padding_flops(grids)
        if padding is None:
            padding = cost.model * _padded_share(counts)
        return _at_peak(cost, min(padding, cost.model), self._peak_flops)


def _padded_share(counts: Counts) -> float:
    share = padding_fraction(counts)
    return 0.0 if math.isnan(share) else share


@lru_cache(maxsize=1)  # most batches cost what the one before did
def _at_peak(cost: Cost, padding: float, peak_flops: float) -> Flops:
    seconds = (cost.model - cost.spared_by_precision) / peak_flops
    seconds_per_flop = seconds / cost.model if cost.model else 1 / peak_flops
    return Flops(
        model=cost.model,
        recompute=cost.recompute,
        padding=padding,
        model_sec_at_peak=seconds,
        palm_sec_at_peak=seconds + (cost.palm - cost.model) / peak_flops,
        hardware_sec_at_peak=seconds + cost.recompute * seconds_per_flop,
        useful_sec_at_peak=seconds - padding * seconds_per_flop,
    )
