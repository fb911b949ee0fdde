"""Keeps what observed steps have shown of the tokens: which calls to count, and where their masks are to be found."""

import math
import re
from dataclasses import dataclass, field

import numpy as np
import torch

from lightning_throughput.counting import snapshot
from lightning_throughput.counting.embeddings import Embedding
from lightning_throughput.counting.fields import Field
from lightning_throughput.counting.hints import Hints
from lightning_throughput.counting.model_calls import IdsCall
from lightning_throughput.counting.roles import Role, roles_of
from lightning_throughput.counting.text import Source
from lightning_throughput.counting.token_calls import holds_tokens, is_auxiliary, may_hold_tokens
from lightning_throughput.counting.witness import Witness

_MARKER = re.compile("mask|label|target|position|seq_?len|seq_idx|len(s|gths?)$")


@dataclass
class TokenPlan:
    """What the observed steps have shown. Until one has shown an embedding, batches are read by their names."""

    roles: dict[int, list[Role]] = field(default_factory=dict)  # by layer, for each of its calls in turn
    callers: set[int] = field(default_factory=set)  # the layers whose arguments hold masks and labels
    has_grad: bool = False  # False if the text only ever runs without gradients: it is frozen, or this is evaluation
    is_time_first: bool = False
    keeps_end: bool | None = False  # where ids were cut from a wider batch; None if they are not the batch's at all
    vocabularies: set[int] = field(default_factory=set)
    pad_ids: set[int] = field(default_factory=set)
    embeds_other_things: bool = False  # such as the columns of a table. Or it takes unnamed integers as numbers
    may_have_labels: bool = False  # if not, a second grid beside unnamed ids is another text, a mask or items
    has_codebooks: bool = False  # each position has several ids, on a last axis
    copies: int = 1  # of the batch's rows, which one call stacks, as for R-Drop
    ignores_labels: bool = False  # the batch has some, and no operator reads them
    drops_last_column: bool = False  # of ids that reach no embedding, as when they are made one-hot
    cuts_unseen_ids: bool = False  # by more than that

    def learn(
        self, all_calls: list[IdsCall], witness: Witness, fields: list[Field], batch_texts: list[Source], hints: Hints
    ) -> None:
        calls = [call for call in all_calls if not is_auxiliary(call)]
        tokens = [call for call in calls if holds_tokens(call, witness, fields, batch_texts, hints)]
        if not tokens:
            self.embeds_other_things |= any(not may_hold_tokens(call, fields) for call in calls)
            self.embeds_other_things |= not calls and any(_is_read_as_numbers(text, witness) for text in batch_texts)
            self.drops_last_column = bool(batch_texts) and all(_ran_one_less(text, witness) for text in batch_texts)
            self.cuts_unseen_ids |= not self.roles and any(_ran_far_less(text, witness) for text in batch_texts)
            return
        has_grad = any(call.has_grad for call in tokens)
        if has_grad and not self.has_grad:
            self.roles.clear()
        elif self.has_grad and not has_grad:
            return
        self.has_grad = has_grad
        tokens = [call for call in tokens if call.has_grad == has_grad]
        token_roles = roles_of(tokens, witness, batch_texts, hints)
        if not self._cannot_tell_sides_apart(tokens):
            self._keep_roles(all_calls, dict(zip(map(id, tokens), token_roles)), witness)
        self.may_have_labels = self.may_have_labels or _may_have_labels(tokens, witness, batch_texts)
        self.ignores_labels = has_grad and witness.leaves_unread(source.text.labels for source in batch_texts)
        ids = tokens[0].ids
        if ids.ndim == 3:
            _, length, last = ids.shape
            self.has_codebooks = length in witness.sequence_lengths and last not in witness.sequence_lengths
        if ids.ndim == 2 and ids.shape[0] != ids.shape[1]:
            runs_time_first = witness.axes.is_time_first(tuple(ids.shape))
            self.is_time_first = runs_time_first and not _is_batch_first(len(ids), fields, hints)
            self.is_time_first |= any(_is_transposed(ids, source) for source in batch_texts)
        is_one_text = len(tokens) == len(batch_texts) == 1
        self.copies = _copies_in(self.by_rows(ids), batch_texts[0]) if is_one_text else 1
        if self.keeps_end is not None:  # a random crop may fit an end by chance
            self._align([call for call, role in zip(tokens, token_roles) if role is Role.TOKENS], batch_texts)

    def calls_to_count(self, calls: list[IdsCall]) -> list[tuple[IdsCall, Role]]:
        counted: list[tuple[IdsCall, Role]] = []
        turns: dict[int, int] = {}
        for call in calls:
            roles = self.roles.get(call.layer.index)
            if roles and call.has_grad == self.has_grad:
                turn = turns[call.layer.index] = turns.get(call.layer.index, -1) + 1
                if (role := roles[turn % len(roles)]) is not Role.NONE:
                    counted.append((call, role))
        return counted

    def by_rows(self, ids: torch.Tensor) -> torch.Tensor:
        if self.has_codebooks and ids.ndim == 3:
            return ids[..., 0]
        return ids.T if self.is_time_first and ids.ndim == 2 else ids

    def _cannot_tell_sides_apart(self, calls: list[IdsCall]) -> bool:
        """A source and a target that an earlier step has shown may have one shape by chance."""
        knows_target = any(Role.TARGET in roles for roles in self.roles.values())
        is_alike = len(calls) == 2 and calls[0].ids.shape == calls[1].ids.shape
        return knows_target and is_alike and all(call.layer.index in self.roles for call in calls)

    def _keep_roles(self, calls: list[IdsCall], role_by_id: dict[int, Role], witness: Witness) -> None:
        """The same embedding may also look up what are no tokens, such as a language's tag."""
        roles: dict[int, list[Role]] = {}
        for call in calls:
            if call.has_grad == self.has_grad:
                role = role_by_id.get(id(call), Role.NONE)
                roles.setdefault(call.layer.index, []).append(role)
                if role is not Role.NONE:
                    self._note_embedding(call, witness.embeddings[call.layer.index])
        self.roles.update({index: turns for index, turns in roles.items() if set(turns) != {Role.NONE}})

    def _note_embedding(self, call: IdsCall, embedding: Embedding) -> None:
        self.vocabularies.add(embedding.vocabulary)
        if embedding.pad_id is not None:
            self.pad_ids.add(embedding.pad_id)
        callers = [caller for caller in call.callers if any(map(call.ids.is_same_size, caller.arguments.values()))]
        if callers:  # of those that know most, the outermost
            best = max(callers, key=lambda caller: sum(bool(_MARKER.search(str(name))) for name in caller.arguments))
            self.callers.add(best.layer.index)

    def _align(self, calls: list[IdsCall], batch_texts: list[Source]) -> None:
        """Ids that are narrower than the batch's may borrow its mask only if all were cut from the same end."""
        ends = set()
        for call in calls:
            ids = self.by_rows(call.ids)
            wider = [source for source in batch_texts if source.text.ids and _is_wider(source, ids)]
            if wider and not any((source.rows, source.width) == ids.shape for source in batch_texts):
                ends.add(_keeps_end(snapshot.read_now(ids), wider))
        if ends:
            self.keeps_end = ends.pop() if len(ends) == 1 else None


def _may_have_labels(calls: list[IdsCall], witness: Witness, batch_texts: list[Source]) -> bool:
    if witness.may_score_vocabulary() or any(map(_may_hide_a_loss, calls)):
        return True
    grids = [source.grid_of(source.text.labels) for source in batch_texts if source.text.labels]
    positions = {loss.positions for loss in witness.operators.cross_entropies}
    # Only labels hold negative numbers.
    return any(math.prod(grid.shape) in positions or (snapshot.read_now(grid) < 0).any() for grid in grids)


def _may_hide_a_loss(call: IdsCall) -> bool:
    """A compiled model may be given its labels."""
    arguments = call.callers[-1].arguments if call.layer.is_compiled else {}
    return any(value is not call.ids and "mask" not in str(name) for name, value in arguments.items())


def _is_wider(source: Source, ids: torch.Tensor) -> bool:
    return ids.ndim == 2 and source.rows == len(ids) and source.width > ids.shape[1]


def _keeps_end(ids: np.ndarray, sources: list[Source]) -> bool | None:
    """False if they are the start of one of these texts, and None if they are neither that nor an end."""
    wholes = [snapshot.read_now(source.grid_of(source.text.ids)) for source in sources if source.text.ids]
    width = ids.shape[1]
    if any(np.array_equal(whole[:, :width], ids) for whole in wholes):
        return False
    return True if any(np.array_equal(whole[:, -width:], ids) for whole in wholes) else None


def _copies_in(ids: torch.Tensor, source: Source) -> int:
    """Rows that are wider than the batch's have been continued, and are alike only by chance."""
    if ids.ndim != 2 or not 0 < source.rows < len(ids) or len(ids) % source.rows or ids.shape[1] > source.width:
        return 1
    values, copies = snapshot.read_now(ids), len(ids) // source.rows
    is_repeated = np.array_equal(values, np.tile(values[: source.rows], (copies, 1)))
    return copies if is_repeated or np.array_equal(values, values[::copies].repeat(copies, 0)) else 1


def _is_read_as_numbers(source: Source, witness: Witness) -> bool:
    """As counts and 16-bit audio are. Ids that are made one-hot become many times as many floats."""
    positions = source.rows * source.width
    is_predicted = any(loss.positions == positions for loss in witness.operators.cross_entropies)
    return not source.text.is_named and witness.first_floats == positions and not is_predicted


def _ran_one_less(source: Source, witness: Witness) -> bool:
    rows, width = source.rows, source.width
    return width > 2 and witness.ran_rows_of(rows, width - 1) and not witness.ran_rows_of(rows, width)


def _ran_far_less(source: Source, witness: Witness) -> bool:
    rows, width = source.rows, source.width
    if source.text.ids is None or source.text.is_target or witness.leaves_unread([source.text.ids]):
        return False
    if witness.ran_rows_of(rows, width) or witness.ran_rows_of(rows, width - 1):
        return False
    lengths = {shape[1] for shape in witness.first_inputs.values() if len(shape) == 3 and shape[0] == rows}
    return any(length < width for length in lengths & witness.sequence_lengths)


def _is_transposed(ids: torch.Tensor, source: Source) -> bool:
    if source.text.ids is None or (source.width, source.rows) != ids.shape:
        return False
    return np.array_equal(snapshot.read_now(source.grid_of(source.text.ids)), snapshot.read_now(ids).T)


def _is_batch_first(rows: int, fields: list[Field], hints: Hints) -> bool:
    """A layer that takes time first may be given a batch-first tensor, by mistake or on purpose."""
    return hints.stacked and any(field.shape[:1] == (rows,) for field in fields[:1])
