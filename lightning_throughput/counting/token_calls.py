"""Tells the embedding calls that carry tokens from those that look up positions, categories or single items."""

import re

import numpy as np

from lightning_throughput._torch import operators
from lightning_throughput.counting import snapshot
from lightning_throughput.counting.fields import Field
from lightning_throughput.counting.hints import Hints
from lightning_throughput.counting.model_calls import WIDEST_TUPLE, IdsCall
from lightning_throughput.counting.names import HIGHEST_FIRST_POSITION
from lightning_throughput.counting.tagging import scores_candidates
from lightning_throughput.counting.text import Source
from lightning_throughput.counting.witness import NOT_TOKENS, Witness, is_one_of

_TEXT = re.compile("^(text|phon|caption|sentence)")

_NO_TOKENS_ARGUMENT = re.compile("token_type|segment_id|position_id")


def is_auxiliary(call: IdsCall) -> bool:
    """Positions and segments are embedded too."""
    if call.layer.is_compiled:
        return False
    if NOT_TOKENS.search(call.layer.name.rpartition(".")[2]) or "Position" in type(call.layer.module).__name__:
        return True
    if _is_given_as_no_tokens(call):
        return True
    ids = snapshot.read_now(call.ids)
    if _are_distances(ids):
        return True
    if ids.size < 2 or ids.min() > HIGHEST_FIRST_POSITION:
        return False
    counts_up = any(size > 1 and (np.diff(ids, axis=axis) == 1).all() for axis, size in enumerate(ids.shape))
    return counts_up and not re.search("tok|word|wte", call.layer.name)


def _are_distances(ids: np.ndarray) -> bool:
    """From each position to each other one, so they are the same along every diagonal."""
    if ids.ndim < 2 or min(ids.shape[-2:]) <= WIDEST_TUPLE or ids.min() == ids.max():
        return False
    return np.array_equal(ids[..., 1:, 1:], ids[..., :-1, :-1])


def _is_given_as_no_tokens(call: IdsCall) -> bool:
    """GPT-2 looks up its `token_type_ids` in the table of its words."""
    for caller in call.callers:
        for name, value in caller.arguments.items():
            if _NO_TOKENS_ARGUMENT.search(str(name)) and operators.storage_of(value) == operators.storage_of(call.ids):
                return value.storage_offset() == call.ids.storage_offset()
    return False


def holds_tokens(call: IdsCall, witness: Witness, fields: list[Field], batch_texts: list[Source], hints: Hints) -> bool:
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
    if not is_time_first and shape[-1] <= WIDEST_TUPLE:
        return False
    has_pad_id = witness.embeddings[call.layer.index].pad_id is not None
    is_a_sequence = is_time_first or witness.packs_sequences or witness.ran_sequences_of(shape[-1])
    if _numeric(fields):  # attention may run over a table's columns, but they have no order and no padding
        return is_a_sequence and (has_pad_id or witness.runs_a_recurrence) and _stands_alone(shape, fields)
    return is_a_sequence or has_pad_id


def may_hold_tokens(call: IdsCall, fields: list[Field]) -> bool:
    """Though nothing shows that it does."""
    return call.ids.ndim > 1 and call.ids.shape[-1] > WIDEST_TUPLE and not _numeric(fields)


def _numeric(fields: list[Field]) -> list[Field]:
    """Integers beside such fields are most likely categories, of a table or a time series."""
    return [field for field in fields if field.kind == "float" and field.ndim in (2, 3)]


def _stands_alone(shape: tuple[int, ...], fields: list[Field]) -> bool:
    """Whether the batch holds such ids, and no numbers for the same positions."""
    is_in_batch = any(field.kind == "int" and field.shape == shape for field in fields)
    return is_in_batch and not any(field.shape[:2] == shape for field in _numeric(fields))


def _is_predicted(call: IdsCall, witness: Witness, fields: list[Field]) -> bool:
    """Whether the step scores this embedding's vocabulary at several positions of each row."""
    rows, *_, width = call.ids.shape
    if width == 1:
        return False
    if scores_candidates(call, witness):
        return True
    vocabulary = {witness.embeddings[call.layer.index].vocabulary}
    if sum(loss.positions for loss in witness.operators.cross_entropies if is_one_of(loss.classes, vocabulary)) > rows:
        return True
    # A few categories may number as many as the model's outputs by chance.
    return sum(head.positions for head in witness.head_calls) > rows and not _numeric(fields)


def _is_named_as_text(field: Field, shape: tuple[int, ...]) -> bool:
    """Without an embedding such a name would say too little: it may be the target of speech recognition."""
    return field.kind == "int" and field.shape == shape and bool(_TEXT.search(field.name))
