"""Tells whether the last layer scores each token, though it is not as wide as a vocabulary.

A tagger's gives the tags' logits. A recommender's gives vectors, which meet those of a few candidate items.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch

from lightning_throughput._torch import operators
from lightning_throughput.counting import snapshot
from lightning_throughput.counting.fields import Field
from lightning_throughput.counting.head import HeadCall, gradients_of
from lightning_throughput.counting.model_calls import IdsCall
from lightning_throughput.counting.text import Source
from lightning_throughput.counting.witness import Witness


def tagger_calls(witness: Witness, fields: list[Field], text: Source) -> list[HeadCall]:
    """Empty unless the batch has a target for each token. `fields` are those of the text's batch."""
    calls = witness.last_calls_by_token
    losses = witness.operators.cross_entropies
    is_by_row = bool(losses) and all(loss.positions == text.rows for loss in losses)  # as for the span of an answer
    if not calls or is_by_row or witness.is_hidden_width(calls[0].classes):
        return []
    for field in _possible_targets(witness, fields, text):
        per_token = math.prod(field.shape[2:])
        fits = per_token == calls[0].classes or (per_token == 1 and field.kind != "float")
        if fits and not (per_token == 1 and _picks_tokens(text.values[field.position], calls)):
            return calls
    return []


def scores_candidates(call: IdsCall, witness: Witness) -> bool:
    """Whether items were looked up after the last layer, to be scored at several positions of the call's rows."""
    calls = witness.last_calls_by_token
    if not witness.ends_with_a_lookup or len(calls) != 1 or calls[0].positions != call.ids.numel():
        return False
    rows = call.ids.shape[1 if witness.axes.is_time_first(tuple(call.ids.shape)) else 0]
    return not witness.is_pooled(calls[0]) and _positions_reached(calls) > rows


def _positions_reached(calls: list[HeadCall]) -> int:
    return sum(int(np.count_nonzero(snapshot.read_now(positions))) for positions in gradients_of(calls))


def _possible_targets(witness: Witness, fields: list[Field], text: Source) -> Iterator[Field]:
    """The fields that the step reads and that have the text's shape, but are neither embedded nor a mask."""
    embedded = {operators.storage_of(call.ids) for call in witness.calls}
    for field in fields:
        value = text.values[field.position]
        if not isinstance(value, torch.Tensor) or sorted(field.shape[:2]) != sorted((text.rows, text.width)):
            continue
        if field in (text.text.ids, text.text.documents) or operators.storage_of(value) in embedded:
            continue
        if _is_mask(field, text):
            continue
        if not witness.leaves_unread([field]):
            yield field


def _picks_tokens(values: torch.Tensor, calls: list[HeadCall]) -> bool:
    """Its ones are just the tokens that get a gradient, as where a row is pooled over an entity's tokens."""
    numbers = snapshot.read_now(values)
    return bool(_positions_reached(calls) == np.count_nonzero(numbers) == np.count_nonzero(numbers == 1) < numbers.size)


def _is_mask(field: Field, text: Source) -> bool:
    if field == text.text.mask and text.text.mask_kind == "unsure":
        return snapshot.read_now(text.values[field.position]).max() <= 1
    return field == text.text.mask or field.kind == "bool" or "mask" in field.name
