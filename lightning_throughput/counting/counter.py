"""Counts each micro-batch. Start here.

During the step the counter keeps the ids that the model receives and the targets that the loss scores. At its end it
takes snapshots of them, and at a log step `add_up` turns those into counts. An observed step first teaches it where to
look. Until one has, and where one cannot, it reads the batch by its names.
"""

from collections.abc import Sequence

import torch

from lightning_throughput.counting import loss, snapshot
from lightning_throughput.counting.fields import Batch
from lightning_throughput.counting.grid import Grid, read_grid
from lightning_throughput.counting.hints import Hints
from lightning_throughput.counting.loss_rule import LossRuleChoice
from lightning_throughput.counting.model_calls import IdsTap
from lightning_throughput.counting.padding import PaddingFinder
from lightning_throughput.counting.reader import Reader
from lightning_throughput.counting.reading import Counted, LossRule, add_up
from lightning_throughput.counting.routines import Pending, Routines
from lightning_throughput.counting.sharing import Checksums
from lightning_throughput.counting.text import copy_text
from lightning_throughput.counting.witness import ObservedAttention, Witness
from lightning_throughput.options import Options


class Counter:
    def __init__(self, hints: Hints, options: Options) -> None:
        self._hints, self._ignore_index = hints, options.ignore_index
        self._reader = Reader(hints)
        self._routines = Routines()
        self._loss = LossRuleChoice()
        self._padding = PaddingFinder(options.pad_token_id)
        self.tapped: frozenset[int] = frozenset()  # the layers that need a probe for our sake
        self._embeddings: frozenset[int] = frozenset()
        self._has_seen_loss_tokens = False
        # Of the current step:
        self._tap: IdsTap | None = None
        self._sums: list[loss.Sum] = []
        self.reads_loss = False

    @property
    def text_is_only_a_condition(self) -> bool:
        """As captions are for an image model."""
        return self._reader.has_seen_media and not self._has_seen_loss_tokens

    @property
    def follows_trained_text(self) -> bool:
        return self._reader.plan.has_grad

    def names_documents(self, parts: Sequence[Batch]) -> bool:
        return any(self._reader.layouts.of(part.signature).names_documents for part in parts)

    def has_documents(self, parts: Sequence[Batch], may_wait: bool) -> bool:
        """Whether a row holds several documents, by the batch's names. Only on the CPU is that free to ask."""
        for part in parts:
            layout = self._reader.layouts.of(part.signature)
            if may_wait or (layout.names_documents and all(getattr(value, "is_cpu", True) for value in part.values)):
                for source in self._reader.batch_texts(part, layout):
                    wanted = snapshot.Wanted()
                    text = copy_text(wanted, source.rows, source.width, None, [source], needs_ids=False)
                    for slot, value in zip(wanted.slots, wanted.values):
                        slot.array = snapshot.read_now(value)
                    if text.mask_kind != "unsure" and read_grid(text, None, self._padding).is_packed:
                        return True
        return False

    def start(self, is_observed: bool, checksums: Checksums) -> IdsTap | None:
        """Returns the listener that the probes are to tell of this step's calls."""
        self._sums = []
        self.reads_loss = is_observed or self._loss.rule is LossRule.GRAPH
        if is_observed:
            self._tap = Witness(keeps_input_sample=checksums.wants_model_input)
        else:
            self._tap = IdsTap(self._embeddings, self.tapped) if self._embeddings else None
        return self._tap

    def read_loss(self, value: torch.Tensor) -> None:
        self._sums += loss.find_sums(value)

    def end(self, parts: Sequence[Batch]) -> Pending:
        """Ends a step that was not observed."""
        tap, sums, self._tap, self._sums = self._tap, self._sums, None, []
        return self._routines.take(parts, tap, sums, self._reader, self._loss.rule)

    def end_skipped(self, parts: Sequence[Batch]) -> Pending:
        """Ends a step that never ran the model. Its samples were delivered, but no token was received."""
        self._tap = None
        return Pending.of(*self._reader.read_without_text(parts))

    def end_observed(
        self, parts: Sequence[Batch], attention: ObservedAttention, checksums: Checksums
    ) -> tuple[Pending, list[Grid]]:
        """This waits for the device."""
        witness, sums, self._tap, self._sums = self._tap, self._sums, None, []
        assert isinstance(witness, Witness)
        witness.attention = attention
        self._learn(witness, parts)
        if checksums.wants_model_input:
            checksums.add_model_input(witness.input_sample, witness.input_elements)
        pending = Pending.of(*self._reader.read(parts, witness.ids_calls(), sums, loss_rule=None))
        snapshot.wait_for_snapshots()
        grids = add_up(pending.filled(), self._padding, self._ignore_index).grids
        if grids:
            self._loss.learn(pending.reading, grids, witness.scored_positions(), self._ignore_index)
            pending.reading.use_loss_rule(self._loss.rule)
        return pending, grids

    def add_up(self, pending: Pending) -> Counted:
        """Once the device has run the step."""
        counted = add_up(pending.filled(), self._padding, self._ignore_index)
        self._has_seen_loss_tokens = self._has_seen_loss_tokens or "loss_tokens" in counted.counts
        return counted

    def _learn(self, witness: Witness, parts: Sequence[Batch]) -> None:
        reader, fields, batch_texts = self._reader, [], []
        self._routines.forget()
        for part in parts:
            reader.layouts.learn(part.signature, witness)
            layout = reader.layouts.of(part.signature)
            fields += layout.fields
            batch_texts += reader.batch_texts(part, layout)
            if layout.padded_sequence:
                first_inputs = list(witness.first_inputs.values())
                reader.sequences.learn(layout.padded_sequence, part.values, first_inputs, witness.packs_sequences)
        reader.plan.learn(witness, fields, batch_texts, self._hints)
        reader.always_keeps_ids |= witness.attention.keeps_to_documents
        self._padding.known_ids |= reader.plan.pad_ids
        self._embeddings = frozenset(reader.plan.roles)
        self.tapped = self._embeddings | reader.plan.callers
