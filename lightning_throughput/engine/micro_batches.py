"""Follows each micro-batch through the step, and gives its counts and FLOPs once the device has run it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lightning_throughput.counting.counter import Counter
from lightning_throughput.counting.custom import CustomCounts
from lightning_throughput.counting.fields import Batch, take_apart
from lightning_throughput.counting.grid import Grid
from lightning_throughput.counting.reading import Counted
from lightning_throughput.counting.routines import Pending
from lightning_throughput.counting.sharing import Checksums
from lightning_throughput.engine.records import UNKNOWN_FLOPS, Flops
from lightning_throughput.flops.predict.predictor import Predictor
from lightning_throughput.flops.predict.rows import Cost
from lightning_throughput.flops.predict.total import Estimate
from lightning_throughput.messages import Messages
from lightning_throughput.options import Options
from lightning_throughput.units import BUILT_IN_UNITS, Counts, add_counts, padding_fraction

_NOT_COUNTED = Counted({unit.name: math.nan for unit in BUILT_IN_UNITS}, [], {})


@dataclass(slots=True)
class MicroBatch:
    """What is kept of one batch until a log step. Its values may still be on their way from the device."""

    pending: Pending | None = None  # None if counting failed
    estimate: Estimate | None = None  # None if no step is observed
    from_batch: tuple[dict[str, Any], ...] = ()  # what `count=`, `units=` and `flops=` gave
    from_step: tuple[dict[str, Any], ...] = ()  # the counts that the step returned
    disturbed: bool = False  # it compiled or was observed
    elements: int = 0
    result: tuple[Counts, Flops] | None = None  # once it has been read

    @property
    def was_observed(self) -> bool:
        return self.estimate is not None and self.estimate.was_observed


class MicroBatches:
    """No method raises. A part that fails costs one message and its own figures."""

    def __init__(
        self,
        options: Options,
        custom: CustomCounts,
        counter: Counter | None,
        predictor: Predictor | None,
        peak_flops: float,
        ranks_per_batch: int,
        checksums: Checksums,
        messages: Messages,
    ) -> None:
        self._options, self._custom, self._messages = options, custom, messages
        self.counter, self.predictor = counter, predictor
        self._peak_flops, self._ranks_per_batch = peak_flops, ranks_per_batch
        self.checksums = checksums
        self._current: MicroBatch | None = None
        self._parts: list[Batch] = []
        self._counting_failed = False
        self._model_has_started = self._is_watching = False
        self._known_flops = 0.0

    @property
    def total_flops(self) -> float:
        """Of all batches that have been read."""
        return self.predictor.total_flops() if self.predictor else self._known_flops

    @property
    def has_lost_flops(self) -> bool:
        """For good, as against while a step waits to be explained."""
        return self.predictor.is_blind if self.predictor else math.isnan(self._known_flops)

    def abandon(self) -> None:
        """Forget a batch that began and never ended."""
        if self._current:
            self.stop_model()
            self._current, self._parts, self._model_has_started = None, [], False

    def add(self, batch: Any, parts: Sequence[Any]) -> None:
        """`parts` are the batch's shares from each loader. A step that fetches for itself adds several batches."""
        if self._current is None:
            self._current, self._counting_failed = MicroBatch(), False
        if self._custom.reads_batches:
            self._current.from_batch += (self._custom.from_batch(batch),)
        try:
            # We keep references to the tensors before the step, which may pop or overwrite the batch's entries.
            unread_lists = self.predictor.batch_use.unread_lists if self.predictor else ()
            for part in parts:
                self._parts.append(take_apart(part, unread_lists))
            if self.checksums.wants_batch:
                self.checksums.add_batch(self._parts)
        except Exception as error:
            self._counting_failed = True
            self._messages.failed("Counting", error)

    def start_model(self, may_observe: bool) -> None:
        if self._current is None or self._model_has_started or self.predictor is None:
            return
        self._model_has_started = self._is_watching = True
        try:
            has_documents = self.counter.has_documents if self.counter else _never
            is_observed = self.predictor.start(self._parts, has_documents, may_observe)
            if self.counter:
                self.predictor.probes.listener = self.counter.start(is_observed, self.checksums)
        except Exception as error:
            self._stop_predicting(error)

    def before_backward(self, loss: torch.Tensor) -> None:
        if self._is_watching and self.predictor:
            self.predictor.count_backward()
            if self.counter and self.counter.reads_loss:
                try:
                    self.counter.read_loss(loss)
                except Exception as error:
                    self._counting_failed = True
                    self._messages.failed("Counting", error)

    def stop_model(self) -> None:
        if self._is_watching and self.predictor:
            self._is_watching = False
            try:
                self.predictor.stop()
            except Exception as error:
                self._stop_predicting(error)

    def count(self, counts: Mapping[str, Any]) -> None:
        if self._current:
            self._current.from_step += (self._custom.from_step(counts),)

    def end(self, compiled: bool) -> MicroBatch | None:
        """Values are copied after the step, which may have masked labels in place."""
        if self._is_watching:
            self.stop_model()
        micro_batch, parts, model_ran = self._current, self._parts, self._model_has_started
        self._current, self._parts, self._model_has_started = None, [], False
        if micro_batch is None:
            return None
        predictor = self.predictor if model_ran else None
        grids: list[Grid] = []
        if self.counter and not self._counting_failed:
            try:
                if predictor and predictor.observer:
                    attention = predictor.observed_attention()
                    micro_batch.pending, grids = self.counter.end_observed(parts, attention, self.checksums)
                else:
                    micro_batch.pending = self.counter.end(parts)
                micro_batch.elements = micro_batch.pending.elements
            except Exception as error:
                self._messages.failed("Counting", error)
        if predictor:
            try:
                micro_batch.estimate = predictor.end(grids, compiled, self.counter.tapped if self.counter else ())
            except Exception as error:
                self._stop_predicting(error)
        micro_batch.disturbed = compiled or micro_batch.was_observed
        return micro_batch

    def read(self, micro_batch: MicroBatch) -> tuple[Counts, Flops]:
        if micro_batch.result is None:
            counts, grids = self._counts(micro_batch)
            given_flops = counts.pop("flops", math.nan) if self._options.flops else math.nan
            try:
                flops = self._flops(micro_batch, counts, grids, given_flops)
            except Exception as error:
                flops = UNKNOWN_FLOPS
                self._stop_predicting(error)
            self._known_flops += flops.model
            micro_batch.result = counts, flops
        return micro_batch.result

    def _counts(self, micro_batch: MicroBatch) -> tuple[Counts, list[Grid]]:
        counts, grids, doubts = _NOT_COUNTED
        if self.counter and micro_batch.pending:
            try:
                counts, grids, doubts = self.counter.add_up(micro_batch.pending)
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
        if self.predictor is None:
            return UNKNOWN_FLOPS
        if micro_batch.estimate is None:  # the step never ran
            return self._at_peak(Cost(0, 0), 0)
        cost = self.predictor.price(micro_batch.estimate, grids)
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

    def _stop_predicting(self, error: Exception) -> None:
        """The predictor may be in no state to go on."""
        self._messages.failed("Observing FLOPs", error)
        predictor, self.predictor, self._known_flops = self.predictor, None, math.nan
        if predictor:
            self._messages.attempt("Observing FLOPs", predictor.close)


def _never(parts: Sequence[Batch], may_wait: bool) -> bool:
    return False
