"""Works out how one micro-batch is to be counted, from its batch, the ids that the model received and its loss."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from lightning_throughput._torch import operators
from lightning_throughput.counting import loss
from lightning_throughput.counting.end_to_end import first_column
from lightning_throughput.counting.fields import Batch, Signature, fields_of
from lightning_throughput.counting.hints import Hints
from lightning_throughput.counting.layout import Layout, Layouts
from lightning_throughput.counting.mask_checks import MaskChecks
from lightning_throughput.counting.model_calls import IdsCall
from lightning_throughput.counting.names import Text, texts_around
from lightning_throughput.counting.reading import TOKEN_UNITS, LossRule, Reading
from lightning_throughput.counting.received_frames import ReceivedFrames
from lightning_throughput.counting.roles import Role
from lightning_throughput.counting.sequence_choice import SequenceChoice
from lightning_throughput.counting.snapshot import Wanted
from lightning_throughput.counting.text import LabelsCopy, Source, TextCopy, copy_labels, copy_text
from lightning_throughput.counting.token_plan import TokenPlan
from lightning_throughput.counting.transcripts import Transcripts
from lightning_throughput.counting.witness import is_one_of
from lightning_throughput.units import add_counts

_MOST_CHECKED_MASKS = 4
_TOKENS_REMEDY = ", or pad_token_id="
_CUT_UNSEEN = (
    "the model ran shorter rows than the batch's, and no embedding shows which ids it got. Return the count from "
    'the step, as {"loss": loss, "throughput": {"tokens": n}}'
)


class Reader:
    """Its public attributes are what observed steps have taught it."""

    def __init__(self, hints: Hints) -> None:
        self.layouts = Layouts(hints)
        self.plan = TokenPlan()
        self.sequences = SequenceChoice()
        self.frames = ReceivedFrames()
        self.transcripts = Transcripts()
        self.always_keeps_ids = False  # attention keeps to documents, which a separator token may mark
        self.has_seen_media = False
        self._hints = hints
        self._batch_masks, self._call_masks = MaskChecks(), MaskChecks()
        self._wanted = Wanted()
        self._texts_in_call = lru_cache(maxsize=512)(self._find_texts_in_call)

    def read(
        self, parts: Sequence[Batch], calls: list[IdsCall], sums: list[loss.Sum], loss_rule: LossRule | None
    ) -> tuple[Reading, Wanted]:
        """With no `loss_rule`, it takes what every rule needs, so that they can be compared."""
        reading, takes_all = Reading(), loss_rule is None
        self._wanted = wanted = Wanted()
        layouts = [self.layouts.of(part.signature) for part in parts]
        batch_texts = []
        for part, layout in zip(parts, layouts):
            self._read_shapes(reading, part, layout)
            batch_texts += self.batch_texts(part, layout)
        needs_ids = takes_all or self.always_keeps_ids
        call_texts: list[Source] = []
        counted = self.plan.calls_to_count(calls)
        if len(counted) > 1:
            counted = _without_repeats(reading, counted, parts)
        if counted:
            call_texts = self._read_calls(reading, counted, batch_texts, needs_ids)
        else:
            self._read_by_names(reading, parts, layouts, needs_ids)
        if not any(not text.is_target for text in reading.texts):
            for part, layout in zip(parts, layouts):
                reading.sequences += self.sequences.read(wanted, layout.sequences, part.values)
        if not reading.texts:
            for part, layout in zip(parts, layouts):
                reading.transcript_lengths += self.transcripts.read(wanted, layout.fields, part)
        else:
            reading.use_loss_rule(loss_rule or LossRule.BATCH_LABELS)
            reading.sums = [loss.copy_sum(wanted, one) for one in sums if self._scores_tokens(one, sums, reading.texts)]
            if takes_all or reading.loss_rule is LossRule.CALL_LABELS:
                reading.call_labels = _labels_of(wanted, call_texts)
            if reading.loss_rule is LossRule.GRAPH and not reading.sums and not counted:
                reading.loss_rule = LossRule.BATCH_LABELS  # the step never ran the model
            if reading.loss_rule is LossRule.CALL_LABELS and not reading.call_labels:
                reading.loss_rule = LossRule.BATCH_LABELS  # the model has padded these rows further
            has_targets = bool(reading.sums) and all(one.targets and not one.is_in_chunks for one in reading.sums)
            shows_padding = not (has_targets or reading.call_labels) and reading.texts[0].mask_kind in ("", "square")
            if takes_all or shows_padding or reading.loss_rule is LossRule.BATCH_LABELS:
                reading.batch_labels = _labels_of(wanted, batch_texts)
        self._wanted = Wanted()  # which lets go of the tensors
        return reading, wanted

    def read_without_text(self, parts: Sequence[Batch]) -> tuple[Reading, Wanted]:
        reading = Reading()
        self._wanted = wanted = Wanted()
        for part in parts:
            self._read_shapes(reading, part, self.layouts.of(part.signature))
        self._wanted = Wanted()
        return reading, wanted

    def check_masks(self, batch_texts: list[Source], calls: list[IdsCall]) -> None:
        """Of an observed step."""
        for source in batch_texts[:_MOST_CHECKED_MASKS]:
            self._batch_masks.learn(source)
        for call, _ in self.plan.calls_to_count(calls)[:_MOST_CHECKED_MASKS]:
            for source in self._sources_in_call(call)[:1]:
                self._call_masks.learn(source)

    def _read_shapes(self, reading: Reading, part: Batch, layout: Layout) -> None:
        add_counts(reading.counts, layout.counts)
        if "frames" in layout.counts:
            reading.counts["frames"] = min(reading.counts["frames"], self.frames.at_most())
        for name, count in layout.counts.items():
            if math.isnan(count):
                reading.doubts[name] = layout.doubt()
        if layout.example_index:
            index = first_column(part.values[layout.example_index.position])
            reading.example_indices.append(self._wanted.slot_for(index.max()))
        self.has_seen_media = self.has_seen_media or layout.has_media

    def batch_texts(self, part: Batch, layout: Layout) -> list[Source]:
        plan, sources = self.plan, []
        for text in layout.texts:
            if not text.is_named and plan.roles and not plan.may_have_labels:
                text = text._replace(labels=None)
            if text.is_named or plan.roles or not plan.embeds_other_things:
                sources.append(Source(self._batch_masks.corrected(text), part.values, layout.is_time_first))
        return sources

    def _read_by_names(self, reading: Reading, parts: Sequence[Batch], layouts: list[Layout], needs_ids: bool) -> None:
        for part, layout in zip(parts, layouts):
            if layout.texts and self.plan.cuts_unseen_ids:
                reading.counts.update(dict.fromkeys(TOKEN_UNITS, math.nan))
                reading.doubts["tokens"] = _CUT_UNSEEN
                continue
            if layout.may_hold_tokens and not self.plan.embeds_other_things and not self.plan.roles:
                reading.counts.update(dict.fromkeys(TOKEN_UNITS, math.nan))
                reading.doubts["tokens"] = layout.doubt(_TOKENS_REMEDY)
            reading.samples_as_rows[len(reading.texts)] = layout.counts["samples"]
            for source in self.batch_texts(part, layout):
                text = source.text
                if text.is_target:
                    reading.texts.append(TextCopy(source.rows, source.width, is_target=True))
                    continue
                ids = source.grid_of(text.ids) if text.ids else None
                width = source.width
                if ids is not None and self.plan.drops_last_column:
                    ids, width = ids[:, :-1], width - 1
                reading.texts.append(copy_text(self._wanted, source.rows, width, ids, [source], needs_ids))
                reading.is_time_first = source.is_time_first
                if text.mask_kind == "unsure":
                    reading.unsure_mask_doubt = layout.doubt()

    def _read_calls(
        self, reading: Reading, counted: list[tuple[IdsCall, Role]], batch_texts: list[Source], needs_ids: bool
    ) -> list[Source]:
        """Returns the texts that were found among the calls' arguments."""
        plan = self.plan
        reading.is_time_first = plan.is_time_first
        reading.samples_as_rows[0] = reading.counts.get("samples", 0)
        unused = [source for source in batch_texts if not source.text.is_target]
        call_texts = []
        for call, role in counted:
            ids = plan.by_rows(call.ids)
            if ids.ndim != 2:
                ids = ids.reshape(-1, ids.shape[-1])
            rows, width = ids.shape
            if role is Role.TARGET:
                reading.texts.append(TextCopy(rows, width, is_target=True))
                continue
            if len(counted) == len(batch_texts) == 1 and rows == plan.copies * batch_texts[0].rows:
                reading.copies = plan.copies
            found = self._sources_in_call(call)
            call_texts += found
            sources = found[:1]
            if in_batch := _source_of(ids, unused, may_be_wider=plan.keeps_end is not None):
                unused = [source for source in unused if source is not in_batch]
                sources.append(in_batch)
            text = copy_text(
                self._wanted, rows, width, ids, sources, needs_ids or reading.may_repeat, bool(plan.keeps_end)
            )
            reading.texts.append(text._replace(mask_kind="optional") if text.mask_kind == "unsure" else text)
        return call_texts

    def _sources_in_call(self, call: IdsCall) -> list[Source]:
        for caller in call.callers:
            if caller.layer.index in self.plan.callers:
                values = list(caller.arguments.values())
                signature = tuple([((name,), value.shape, value.dtype) for name, value in caller.arguments.items()])
                position = _position_of(call.ids, values)
                if position is not None:
                    texts = self._texts_in_call(signature, position)
                    return [Source(self._call_masks.corrected(text), values, self.plan.is_time_first) for text in texts]
        return []

    def _find_texts_in_call(self, signature: Signature, position: int) -> list[Text]:
        fields = fields_of(signature)
        return texts_around(fields[position], fields, self._hints)

    def _scores_tokens(self, one: loss.Sum, sums: list[loss.Sum], texts: list[TextCopy]) -> bool:
        """As against classes for each sample."""
        if one.picker is None or one.classes in self.plan.vocabularies:
            return True
        if any((one.positions, one.classes) == (text.rows, text.width) for text in texts):
            return False  # it points at one position of each row, as for an answer's start
        if is_one_of(one.classes, self.plan.vocabularies):
            return True
        total = sum(other.positions for other in sums if other.classes == one.classes)
        sizes = {text.rows * (text.width - cut) for text in texts for cut in (0, 1) if text.width - cut > 1}
        if not one.targets:
            return False
        is_several_a_row = all(one.positions > text.rows for text in texts)
        return one.positions in sizes or total in sizes or (is_several_a_row and one.chosen_from in sizes)


def _position_of(ids: torch.Tensor, values: list[torch.Tensor]) -> int | None:
    same_size = None
    for position, value in enumerate(values):
        if value is ids:
            return position
        if same_size is None and value.dtype is ids.dtype and value.shape == ids.shape:
            same_size = position
    return same_size


def _memory(array: Any) -> int:
    return operators.storage_of(array) if isinstance(array, torch.Tensor) else id(array)


def _ids_of(source: Source) -> torch.Tensor | np.ndarray | None:
    return source.values[source.text.ids.position] if source.text.ids else None


def _source_of(ids: torch.Tensor, sources: list[Source], may_be_wider: bool) -> Source | None:
    """The text of the batch that these ids were taken from."""
    rows, width = ids.shape
    fitting = [s for s in sources if s.rows == rows and (s.width == width or (may_be_wider and s.width > width))]
    if len(fitting) > 1:
        fitting = [source for source in fitting if _memory(_ids_of(source)) == _memory(ids)] or fitting
    return fitting[0] if fitting else None


def _without_repeats(
    reading: Reading, counted: list[tuple[IdsCall, Role]], parts: Sequence[Batch]
) -> list[tuple[IdsCall, Role]]:
    """Several passes over the same ids count once."""
    distinct = {(call.ids.data_ptr(), call.ids.shape, call.ids.stride(), role): (call, role) for call, role in counted}
    unique = list(distinct.values())
    if len(counted) % len(unique) == 0:
        reading.passes = len(counted) // len(unique)
    batch_memory = {_memory(value) for part in parts for value in part.values}
    made_in_step = [call for call, role in unique if role is Role.TOKENS and _memory(call.ids) not in batch_memory]
    if made_in_step and not made_in_step[0].has_grad:
        # Without gradients, all but the first of these are most likely the steps of generation.
        from_batch = [(call, role) for call, role in unique if _memory(call.ids) in batch_memory]
        return (from_batch or unique[:1]) + [(call, role) for call, role in unique[1:] if role is Role.TARGET][:1]
    reading.may_repeat = bool(made_in_step) and len(unique) > 1
    return unique


def _labels_of(wanted: Wanted, sources: list[Source]) -> list[LabelsCopy]:
    return [labels for source in sources if (labels := copy_labels(wanted, source))]
