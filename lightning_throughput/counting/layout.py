"""What a batch's names and shapes say of it. No value is read, so the result is cached by shape."""

import math
from functools import lru_cache
from typing import NamedTuple

from lightning_throughput.counting.fields import Batch, Field, Signature, describe, fields_of
from lightning_throughput.counting.frames import count_frames, is_shaped_like_bags, unnamed_clips
from lightning_throughput.counting.hints import Hints
from lightning_throughput.counting.names import AmbiguousError, Text, find_texts
from lightning_throughput.counting.sample_choice import SampleChoice
from lightning_throughput.counting.sequences import PaddedSequence, propose_sequences
from lightning_throughput.counting.witness import Witness
from lightning_throughput.units import Counts

_CACHED_SHAPES = 512


class Layout(NamedTuple):
    fields: list[Field]
    counts: Counts  # those that need no values. NaN where the batch is ambiguous
    texts: list[Text]
    may_hold_tokens: bool  # though no text can be told by its names
    names_documents: bool
    has_media: bool
    is_time_first: bool
    example_index: Field | None  # its largest value tells the number of samples
    sequences: list[PaddedSequence]  # proposals

    def doubt(self, remedy: str = "") -> str:
        return (
            f"a batch of {describe(self.fields)} can be read in more than one way. "
            f"To settle it, pass count=lambda batch: BatchCounts(...){remedy}"
        )


class Layouts:
    def __init__(self, hints: Hints) -> None:
        self._hints = hints
        self._samples = SampleChoice(hints)
        self._has_bags: bool | None = None  # settled once, so that a short last batch is read like the others
        self.of = lru_cache(maxsize=_CACHED_SHAPES)(self._find)

    def learn(self, batch: Batch, witness: Witness) -> None:
        fields = fields_of(batch.signature)
        if self._samples.learn(fields, batch.values, witness.axes):
            self.of.cache_clear()
        if self._has_bags is None and (clips := unnamed_clips(fields)):
            self._has_bags = witness.ignores_order and is_shaped_like_bags(clips[0])
            self.of.cache_clear()

    def _find(self, signature: Signature) -> Layout:
        fields = fields_of(signature)
        rule = self._samples.rule_for(fields)
        counts: Counts = {"samples": math.nan}
        if rule:
            counts["samples"] = 0 if rule.is_index else rule.samples_in(fields)
        if (frames := count_frames(fields, bool(self._has_bags))) is not None:
            counts["frames"] = frames
        try:
            texts, may_hold_tokens = find_texts(fields, self._hints), False
        except AmbiguousError:
            texts, may_hold_tokens = [], True
        is_time_first = rule is not None and rule.axis == 1
        return Layout(
            fields,
            counts,
            texts,
            may_hold_tokens,
            names_documents=any(text.names_documents for text in texts),
            has_media=any(
                field.kind == "float" and field.ndim > 2 and field.name != "inputs_embeds" for field in fields
            ),
            is_time_first=is_time_first,
            example_index=rule.field_in(fields) if rule and rule.is_index else None,
            sequences=propose_sequences(fields, counts["samples"]),
        )
