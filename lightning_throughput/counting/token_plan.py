"""Decides, from an observed step, which embedding calls carry tokens and where their masks are to be found."""

import re
from dataclasses import dataclass, field
from enum import Enum

import numpy as np
import torch

from lightning_throughput.counting import snapshot
from lightning_throughput.counting.embeddings import Embedding
from lightning_throughput.counting.fields import Field
from lightning_throughput.counting.hints import Hints
from lightning_throughput.counting.model_calls import WIDEST_TUPLE, IdsCall, ids_calls
from lightning_throughput.counting.text import Source
from lightning_throughput.counting.witness import NOT_TOKENS, Witness

_ENCODER = re.compile(r"encoder|(\b|_)enc(\b|_)", re.IGNORECASE)
_DECODER = re.compile(r"decoder|(\b|_)(dec(\b|_)|tgt|trg|target)", re.IGNORECASE)
_TEXT = re.compile("^(text|phon|caption|sentence)")
_MARKER = re.compile("mask|label|target|position|seq_?len|seq_idx|len(s|gths?)$")
_SMALLEST_VOCABULARY_IN_A_TABLE = 64
_LARGEST_ALPHABET = 1000
_FURTHEST_SHIFT = 8  # tokens


class Role(Enum):
    TOKENS = "tokens"
    TARGET = "target"  # a decoder's input, which is not counted
    NONE = "none"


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
    embeds_other_things: bool = False  # such as the columns of a table
    may_have_labels: bool = False  # if not, a second grid beside unnamed ids is another text, a mask or items
    has_codebooks: bool = False  # each position has several ids, on a last axis
    copies: int = 1  # of the batch's rows, which one call stacks, as for R-Drop
    ignores_labels: bool = False  # the batch has some, and no operator reads them
    drops_last_column: bool = False  # of ids that reach no embedding, as when they are made one-hot
    cuts_unseen_ids: bool = False  # by more than that

    def learn(self, witness: Witness, fields: list[Field], batch_texts: list[Source], hints: Hints) -> None:
        all_calls = ids_calls(witness.calls)
        calls = [call for call in all_calls if not _is_auxiliary(call)]
        tokens = [call for call in calls if _holds_tokens(call, witness, fields, batch_texts, hints)]
        if not tokens:
            self.embeds_other_things |= any(not _may_hold_tokens(call, fields) for call in calls)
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
        token_roles = _roles(tokens, witness, batch_texts, hints)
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
    """Other labels, such as a tagger's, show in the loss's graph. Only labels hold negative numbers."""
    if witness.may_score_vocabulary() or any(call.layer.is_compiled for call in calls):
        return True
    grids = [source.grid_of(source.text.labels) for source in batch_texts if source.text.labels]
    return any((snapshot.read_now(grid) < 0).any() for grid in grids)


def _is_wider(source: Source, ids: torch.Tensor) -> bool:
    return ids.ndim == 2 and source.rows == len(ids) and source.width > ids.shape[1]


def _keeps_end(ids: np.ndarray, sources: list[Source]) -> bool | None:
    """False if they are the start of one of these texts, and None if they are neither that nor an end."""
    wholes = [snapshot.read_now(source.grid_of(source.text.ids)) for source in sources if source.text.ids]
    width = ids.shape[1]
    if any(np.array_equal(whole[:, :width], ids) for whole in wholes):
        return False
    return True if any(np.array_equal(whole[:, -width:], ids) for whole in wholes) else None


def _is_auxiliary(call: IdsCall) -> bool:
    """Positions and segments are embedded too."""
    if call.layer.is_compiled:
        return False
    if NOT_TOKENS.search(call.layer.name.rpartition(".")[2]) or "Position" in type(call.layer.module).__name__:
        return True
    ids = snapshot.read_now(call.ids)
    if ids.size < 2 or ids.min() > 2:  # positions count from 0, or from just past the pad id
        return False
    counts_up = any(size > 1 and (np.diff(ids, axis=axis) == 1).all() for axis, size in enumerate(ids.shape))
    return counts_up and not re.search("tok|word|wte", call.layer.name)


def _copies_in(ids: torch.Tensor, source: Source) -> int:
    """Rows that are wider than the batch's have been continued, and are alike only by chance."""
    if ids.ndim != 2 or not 0 < source.rows < len(ids) or len(ids) % source.rows or ids.shape[1] > source.width:
        return 1
    values, copies = snapshot.read_now(ids), len(ids) // source.rows
    is_repeated = np.array_equal(values, np.tile(values[: source.rows], (copies, 1)))
    return copies if is_repeated or np.array_equal(values, values[::copies].repeat(copies, 0)) else 1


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


def _is_table(fields: list[Field]) -> bool:
    """Integers beside numeric columns are most likely categories."""
    return any(field.kind == "float" and field.ndim in (2, 3) for field in fields)


def _may_hold_tokens(call: IdsCall, fields: list[Field]) -> bool:
    return call.ids.ndim > 1 and call.ids.shape[-1] > WIDEST_TUPLE and not _is_table(fields)


def _is_predicted(call: IdsCall, witness: Witness, fields: list[Field]) -> bool:
    """Whether a head scores this embedding's vocabulary at several positions of each row."""
    heads, shape = witness.head_calls, call.ids.shape
    if not heads or shape[-1] == 1 or sum(head.positions for head in heads) <= shape[0]:
        return False
    # A table's few categories may number as many as the model's outputs by chance.
    return heads[0].classes >= _SMALLEST_VOCABULARY_IN_A_TABLE or not _is_table(fields)


def _is_named_as_text(field: Field, shape: tuple[int, ...]) -> bool:
    """Without an embedding such a name would say too little: it may be the target of speech recognition."""
    return field.kind == "int" and field.shape == shape and bool(_TEXT.search(field.name))


def _holds_tokens(
    call: IdsCall, witness: Witness, fields: list[Field], batch_texts: list[Source], hints: Hints
) -> bool:
    shape, positions = tuple(call.ids.shape), call.ids.numel()
    named = [source for source in batch_texts if source.text.is_named and source.text.ids]
    if len(shape) == 1:  # rows laid end to end, or one id for each example
        if any(source.rows * source.width == positions for source in named):
            return True
        return (1, positions) in witness.axes.sequences or (positions in witness.sequence_lengths and hints.reads_text)
    if named or (hints.reads_text and shape[-1] > 1):
        return True
    if _is_predicted(call, witness, fields) or any(_is_named_as_text(field, shape) for field in fields):
        return True
    is_time_first = witness.axes.is_time_first(shape)
    if _is_table(fields) or not (is_time_first or _may_hold_tokens(call, fields)):
        return False
    has_pad_id = witness.embeddings[call.layer.index].pad_id is not None
    # A model may put a class token in front.
    is_a_sequence = witness.packs_sequences or bool({shape[-1], shape[-1] + 1} & witness.sequence_lengths)
    return is_time_first or has_pad_id or is_a_sequence


def _roles(calls: list[IdsCall], witness: Witness, batch_texts: list[Source], hints: Hints) -> list[Role]:
    names = " ".join(f"{layer.name} {type(layer.module).__name__}" for layer in witness.called.values()).lower()
    has_two_sides = hints.encoder_decoder or bool(_ENCODER.search(names) and _DECODER.search(names))
    head_positions = sum(head.positions for head in witness.head_calls)
    roles: list[Role] = []
    for number, call in enumerate(calls):
        earlier = [other for other, role in zip(calls, roles) if role is Role.TOKENS]
        path = " ".join([call.layer.name, *(caller.layer.name for caller in call.callers)])
        is_last_and_scored = number == len(calls) - 1 and call.ids.numel() == head_positions
        is_in_decoder = not call.layer.is_compiled and bool(_DECODER.search(path))
        is_named_target = is_in_decoder and (hints.encoder_decoder or _follows_another_side(earlier, call))
        if is_named_target or (earlier and has_two_sides and is_last_and_scored):
            roles.append(Role.TARGET)
        elif _spells_words(call, calls, witness) or (
            earlier and _adds_no_positions(call, earlier, witness, batch_texts)
        ):
            roles.append(Role.NONE)
        else:
            roles.append(Role.TOKENS)
    return roles


def _adds_no_positions(call: IdsCall, earlier: list[IdsCall], witness: Witness, batch_texts: list[Source]) -> bool:
    if _is_added_to(call, earlier[-1]) or witness.is_only_looked_up(call.ids):
        return True
    return len(batch_texts) == 1 and _is_another_pass(call, earlier[0], batch_texts[0])


def _is_another_pass(call: IdsCall, first: IdsCall, text: Source) -> bool:
    """Whether it has the first call's ids again: shifted, reordered as in ELMo, or corrupted as in ELECTRA.

    The very same ids are left to the reader, since a closure may run any number of times.
    """
    for shape in (call.ids.shape, first.ids.shape):
        if len(shape) != 2 or shape[0] != text.rows or not 0 <= text.width - shape[1] <= _FURTHEST_SHIFT:
            return False
    ids, first_ids = snapshot.read_now(call.ids), snapshot.read_now(first.ids)
    if np.array_equal(ids, first_ids):
        return False
    if call.layer is not first.layer and ids.shape == first_ids.shape and (ids == first_ids).mean() > 0.5:
        return True
    if np.array_equal(np.sort(ids), np.sort(first_ids)):
        return True
    shifted = [first_ids[:, shift:][:, : ids.shape[1]] for shift in range(1, _FURTHEST_SHIFT + 1)]
    return any(later.shape[1] > 1 and np.array_equal(ids[:, : later.shape[1]], later) for later in shifted)


def _follows_another_side(earlier: list[IdsCall], call: IdsCall) -> bool:
    """A model with only a decoder is called the same way each time."""
    own_path = [caller.layer for caller in call.callers], call.layer
    return any(([caller.layer for caller in other.callers], other.layer) != own_path for other in earlier)


def _spells_words(call: IdsCall, calls: list[IdsCall], witness: Witness) -> bool:
    """Whether it has a row of characters for each token of another call."""
    if witness.embeddings[call.layer.index].vocabulary > _LARGEST_ALPHABET:
        return False
    words = [other.ids for other in calls if other.layer is not call.layer and other.ids.ndim > 1]
    return any(call.ids.shape[:-1] in (ids.shape, (ids.numel(),)) for ids in words)


def _is_added_to(call: IdsCall, other: IdsCall) -> bool:
    """Side by side in one module, several embeddings describe the same positions."""
    same_parent = [caller.layer for caller in call.callers[-1:]] == [caller.layer for caller in other.callers[-1:]]
    is_sibling = same_parent and call.layer is not other.layer and not call.layer.is_compiled
    return is_sibling and call.ids.shape == other.ids.shape
