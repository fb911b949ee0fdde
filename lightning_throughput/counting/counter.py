"""Counts each micro-batch. Start here.

During the step the counter keeps the ids that the model receives and the targets that the loss scores. At its end it
takes snapshots of them, and at a log step `add_up` turns those into counts. An observed step first teaches it where to
look. Until one has, and where one cannot, it reads the batch by its names.
"""

from collections.abc import Hashable, Sequence

from lightning_throughput.counting import shortcut, snapshot
from lightning_throughput.counting.embeddings import declared_embedding
from lightning_throughput.counting.fields import Batch
from lightning_throughput.counting.grid import Grid, read_grid
from lightning_throughput.counting.head import HeadCall, HeadTap, as_sums
from lightning_throughput.counting.hints import Hints
from lightning_throughput.counting.loss import Sum
from lightning_throughput.counting.loss_rule import LossRuleChoice
from lightning_throughput.counting.mask_checks import learn_pad_id
from lightning_throughput.counting.mask_copies import MaskCopies
from lightning_throughput.counting.model_calls import IdsCall, IdsTap, TappedCall, ids_calls
from lightning_throughput.counting.padding import PaddingFinder
from lightning_throughput.counting.reader import Reader
from lightning_throughput.counting.reading import Counted, LossRule, Reading, add_up
from lightning_throughput.counting.roles import Role
from lightning_throughput.counting.routines import Pending, Routines
from lightning_throughput.counting.sharing import Checksums
from lightning_throughput.counting.tagging import scores_candidates, tagger_calls
from lightning_throughput.counting.text import read_text_now
from lightning_throughput.counting.witness import ObservedOperators, Witness
from lightning_throughput.options import Options
from lightning_throughput.probes.probes import Probes


class Counter:
    def __init__(self, hints: Hints, options: Options) -> None:
        self._hints = hints
        self._reader = Reader(hints)
        self._loss = LossRuleChoice(options.ignore_index)
        self._routines = Routines(self._read)
        self._padding = PaddingFinder(options.pad_token_id)
        self.tapped: frozenset[int] = frozenset()  # the layers that need a probe for our sake
        self.trained_embeddings: frozenset[int] = frozenset()  # those that take tokens with gradients, or would
        self._has_seen_loss_tokens = self._masks_change = False
        self.tap = IdsTap()  # which the probes are to tell of the step's calls
        self.reads_loss = False  # the step is to end with the sums of its losses

    @property
    def text_is_only_a_condition(self) -> bool:
        """As captions are for an image model."""
        return self._reader.has_seen_media and not self._has_seen_loss_tokens

    def names_documents(self, parts: Sequence[Batch]) -> bool:
        return any(self._reader.layouts.of(part.signature).names_documents for part in parts)

    def has_documents(self, parts: Sequence[Batch], may_wait: bool) -> bool:
        """Whether a row holds several documents, by the batch's names. Only on the CPU is that free to ask."""
        for part in parts:
            layout = self._reader.layouts.of(part.signature)
            if may_wait or (layout.names_documents and all(getattr(value, "is_cpu", True) for value in part.values)):
                for source in self._reader.batch_texts(part, layout):
                    text = read_text_now(source, with_ids=False)
                    if text.mask_kind != "unsure" and read_grid(text, None, self._padding).is_packed:
                        return True
        return False

    def begin_observed(self, checksums: Checksums) -> Witness:
        self.tap = Witness(keeps_input_sample=checksums.wants_model_input)
        self.reads_loss = True
        return self.tap

    def end(self, parts: Sequence[Batch], shapes: Hashable, sums: list[Sum]) -> Pending:
        """Ends a step that was not observed. `shapes` stands for those of its batch and of its probed calls."""
        tap = self.tap
        calls, tap.calls = tap.calls, []
        if tap.mask_copies:
            tap.mask_copies = MaskCopies()
        if type(tap) is HeadTap:
            head_calls, tap.head_calls = tap.head_calls, []
            sums = as_sums(head_calls)
        return self._routines.take(parts, shapes, calls, sums)

    def end_skipped(self, parts: Sequence[Batch]) -> Pending:
        """Ends a step that took no text. Its samples were delivered all the same."""
        return Pending.of(*self._reader.read_without_text(parts))

    def end_observed(
        self,
        parts: Sequence[Batch],
        sums: list[Sum],
        operators: ObservedOperators,
        probes: Probes,
        checksums: Checksums,
    ) -> tuple[Pending, list[Grid]]:
        """This waits for the device."""
        witness = self.tap
        assert isinstance(witness, Witness)
        witness.end(operators, sums)
        calls = ids_calls(witness.calls)
        self._learn(witness, calls, parts, probes)
        head_calls = self._find_head(witness, calls, parts)
        if checksums.wants_model_input:
            checksums.add_model_input(witness.input_sample, witness.input_elements)
        if self.trained_embeddings and not self._reader.plan.roles:
            return self.end_skipped(parts), []
        pending = Pending.of(*self._reader.read(parts, calls, sums, loss_rule=None))
        snapshot.wait_for_snapshots()
        grids = add_up(pending.filled(), self._padding, self._loss.ignore_index).grids
        if grids:
            self._loss.learn(pending.reading, grids, witness, self._reader.plan, head_calls)
            pending.reading.use_loss_rule(self._loss.rule)
        if self._loss.head:
            self.tapped |= {self._loss.head.index}
            pending = Pending.of(*self._read(parts, witness.calls, as_sums(head_calls)))
        return pending, grids

    def reset(self) -> None:
        """After a step that ended in any way but by `end`."""
        embeddings, head = frozenset(self._reader.plan.roles), self._loss.head
        self.tap = HeadTap(embeddings, self.tapped, head) if head else IdsTap(embeddings, self.tapped)
        self.tap.mask_copies = MaskCopies() if self._masks_change else None
        self.reads_loss = self._loss.rule is LossRule.GRAPH

    def add_up(self, pending: Pending) -> Counted:
        """Once the device has run the step."""
        reading = pending.filled()
        counted = shortcut.add_up(reading) if pending.has_shortcut else None
        counted = counted or add_up(reading, self._padding, self._loss.ignore_index)
        self._has_seen_loss_tokens = self._has_seen_loss_tokens or "loss_tokens" in counted.counts
        return counted

    def _read(
        self, parts: Sequence[Batch], calls: list[TappedCall], sums: list[Sum]
    ) -> tuple[Reading, snapshot.Wanted]:
        return self._reader.read(parts, ids_calls(calls), sums, self._loss.rule)

    def _find_head(self, witness: Witness, calls: list[IdsCall], parts: Sequence[Batch]) -> list[HeadCall]:
        """The calls of the layer that scores tokens. It also notes how many classes they are scored over."""
        plan = self._reader.plan
        if head_calls := witness.head_calls or self._tagger_calls(witness, parts):
            plan.vocabularies.update(call.classes for call in head_calls)
            return head_calls
        if any(scores_candidates(call, witness) for call, _ in plan.calls_to_count(calls)):
            plan.vocabularies.update(loss.classes for loss in witness.operators.cross_entropies)
            return witness.last_calls_by_token
        return []

    def _tagger_calls(self, witness: Witness, parts: Sequence[Batch]) -> list[HeadCall]:
        if not (self._reader.plan.roles and witness.last_calls_by_token):
            return []
        for part in parts:
            layout = self._reader.layouts.of(part.signature)
            for text in self._reader.batch_texts(part, layout):
                if calls := tagger_calls(witness, layout.fields, text):
                    return calls
        return []

    def _learn(self, witness: Witness, calls: list[IdsCall], parts: Sequence[Batch], probes: Probes) -> None:
        reader, fields, batch_texts = self._reader, [], []
        self._routines.forget()
        self._loss.learn_ignore_index(witness)
        for part in parts:
            reader.layouts.learn(part, witness)
            layout = reader.layouts.of(part.signature)
            if len(parts) == 1:
                reader.transcripts.learn(layout.fields, part, witness)
            fields += layout.fields
            batch_texts += reader.batch_texts(part, layout)
        reader.plan.learn(calls, witness, fields, batch_texts, self._hints)
        counted = reader.plan.calls_to_count(calls)
        if all(role is Role.TARGET for _, role in counted):  # or else tokens show the padding
            for part in parts:
                reader.sequences.learn(reader.layouts.of(part.signature).sequences, part.values, witness)
        reader.check_masks(batch_texts, calls)
        reader.always_keeps_ids |= witness.operators.keeps_to_documents
        self._padding.known_ids |= reader.plan.pad_ids
        if len(batch_texts) == len(reader.plan.roles) == 1:
            learn_pad_id(batch_texts[0], [call for call, _ in counted], self._padding)
        self.tapped = frozenset(reader.plan.roles) | reader.plan.callers
        self.trained_embeddings = frozenset(reader.plan.roles if reader.plan.has_grad else ())
        self._masks_change |= witness.mask_copies.any_has_changed
        if not reader.plan.roles and witness.called and witness.leaves_unread(one.text.ids for one in batch_texts):
            idle = [layer for layer in probes.layers if layer.index not in witness.called]
            self.trained_embeddings = frozenset(layer.index for layer in idle if declared_embedding(layer))
        if any("frames" in reader.layouts.of(part.signature).counts for part in parts):
            reader.frames.learn(fields, witness.called, probes)
        if reader.frames.layer is not None:
            self.tapped |= {reader.frames.layer}
