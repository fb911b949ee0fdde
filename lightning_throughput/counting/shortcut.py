"""Counts the commonest kind of batch more quickly: one text with a mask, and one plain cross-entropy."""

import numpy as np

from lightning_throughput.counting.grid import Grid
from lightning_throughput.counting.reading import Counted, LossRule, Reading


def applies_to(reading: Reading) -> bool:
    if len(reading.texts) != 1 or len(reading.sums) != 1 or reading.loss_rule is not LossRule.GRAPH:
        return False
    text, loss = reading.texts[0], reading.sums[0]
    has_only_a_mask = text.mask_kind == "plain" and not (text.ids or text.documents or text.is_target)
    has_only_targets = bool(loss.targets) and not (loss.kept_where or loss.dropped_where)
    has_more = reading.example_indices or reading.sequences or reading.counts.keys() - {"samples", "frames"}
    return has_only_a_mask and has_only_targets and not has_more and reading.passes == reading.copies == 1


def add_up(reading: Reading) -> Counted | None:
    """What `reading.add_up` would give. None if the mask turns out to hold more than 0 and 1."""
    text, loss = reading.texts[0], reading.sums[0]
    assert text.mask and loss.targets
    mask = text.mask.array
    lengths = np.add.reduce(mask, -1).tolist()
    tokens = sum(lengths)
    if mask.dtype.kind == "f" or tokens != np.count_nonzero(mask):
        return None
    counts = {
        **reading.counts,
        "tokens": tokens,
        "padding_tokens": text.rows * text.width - tokens,
        "loss_tokens": int(np.count_nonzero(loss.targets.array != loss.ignore_index)),
    }
    return Counted(counts, [Grid(text.rows, text.width, lengths)], reading.doubts)
