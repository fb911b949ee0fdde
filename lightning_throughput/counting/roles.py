"""Of several calls that carry tokens, tells which add positions, which repeat others, and which feed a decoder."""

from enum import Enum

import numpy as np

from lightning_throughput.counting import decoder, snapshot
from lightning_throughput.counting.hints import Hints
from lightning_throughput.counting.model_calls import IdsCall
from lightning_throughput.counting.text import Source
from lightning_throughput.counting.witness import Witness

_LARGEST_ALPHABET = 1000
_FURTHEST_SHIFT = 8  # tokens


class Role(Enum):
    TOKENS = "tokens"
    TARGET = "target"  # a decoder's input, which is not counted
    NONE = "none"


def roles_of(calls: list[IdsCall], witness: Witness, batch_texts: list[Source], hints: Hints) -> list[Role]:
    target = _scored_target(calls, witness, batch_texts, hints)
    roles: list[Role] = []
    for call in calls:
        earlier = [other for other, role in zip(calls, roles) if role is Role.TOKENS]
        has_a_source = hints.encoder_decoder or _follows_another_side(earlier, call)
        if call is target or (has_a_source and decoder.is_in_a_decoder(call)):
            roles.append(Role.TARGET)
        elif _spells_words(call, calls, witness) or (
            earlier and _adds_no_positions(call, earlier, witness, batch_texts)
        ):
            roles.append(Role.NONE)
        else:
            roles.append(Role.TOKENS)
    return roles


def _scored_target(calls: list[IdsCall], witness: Witness, batch_texts: list[Source], hints: Hints) -> IdsCall | None:
    """The graph shows whether the scored call has a source. Where it cannot, the layers' names decide."""
    scored = decoder.scored_call(calls, witness)
    if scored is None or len(calls) == 1:
        return None
    graph = decoder.HeadGraph(witness.head_node)
    for other in calls:
        if other is scored or _spells_words(other, calls, witness) or witness.is_only_looked_up(other.ids):
            continue
        is_source = decoder.is_source_of(scored, other, graph, witness)
        if is_source and len(batch_texts) == 1 and _is_another_pass(scored, other, batch_texts[0]):
            is_source = None
        may_be_features = scored.ids.shape == other.ids.shape and not decoder.is_in_a_decoder(scored)
        may_come_first = scored.layer is not other.layer and not may_be_features
        if is_source is None and (scored is calls[-1] or may_come_first):
            is_source = hints.encoder_decoder or decoder.names_two_sides(witness)
        if is_source:
            return scored
    return None


def _adds_no_positions(call: IdsCall, earlier: list[IdsCall], witness: Witness, batch_texts: list[Source]) -> bool:
    if _is_added_to(call, earlier[-1], witness) or witness.is_only_looked_up(call.ids):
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


def _is_added_to(call: IdsCall, other: IdsCall, witness: Witness) -> bool:
    """Side by side in one module, several embeddings describe the same positions."""
    if call.layer is other.layer or call.layer.is_compiled or call.ids.shape != other.ids.shape:
        return False
    own, others = [caller.layer for caller in call.callers], [caller.layer for caller in other.callers]
    is_in_one_embedding = any("Embed" in type(layer.module).__name__ for layer in own if layer in others)
    return (own[-1:] == others[-1:] or is_in_one_embedding) and not decoder.run_as_one_row(call, other, witness)
