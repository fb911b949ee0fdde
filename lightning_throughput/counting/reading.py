"""How a micro-batch is to be counted, and the counting itself, once its values are on the host."""

import math
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

import numpy as np

from lightning_throughput.counting.grid import Grid, NotAMaskError, read_grid
from lightning_throughput.counting.loss import SumCopy, as_rows
from lightning_throughput.counting.padding import PaddingFinder, Targets
from lightning_throughput.counting.sequences import SequenceReading, count_time_steps
from lightning_throughput.counting.snapshot import Slot
from lightning_throughput.counting.text import LabelsCopy, TextCopy
from lightning_throughput.units import Counts, add_counts

TOKEN_UNITS = ("tokens", "padding_tokens", "loss_tokens")
_NO_LOSS_RULE = (
    "no labels or mask agree with the positions that the loss scored. Return the count from the step, as "
    '{"loss": loss, "throughput": {"loss_tokens": n}}'
)


class LossRule(Enum):
    """The ways to count loss tokens, most trusted first. An observed step chooses among them."""

    GRAPH = "the loss's own targets and masks"
    CALL_LABELS = "the labels that the model was called with"
    BATCH_LABELS = "the labels in the batch"
    TOKENS = "every token"
    TOKENS_BUT_LAST = "every token that has another after it"
    POSITIONS = "every position, padding included"
    POSITIONS_BUT_LAST = "every position that has another after it"
    GRADIENT = "the positions of the head that get a gradient, found anew at every step"
    NOTHING = "the step has labels, but uses none"
    UNKNOWN = "no other rule agrees with the gradient, which cannot be relied on itself"


@dataclass(slots=True)
class Reading:
    """It holds no values, so it serves for every micro-batch of the same shapes."""

    counts: Counts = field(default_factory=dict)  # those that are known from shapes
    doubts: dict[str, str] = field(default_factory=dict)  # why a count is unknown, by unit
    texts: list[TextCopy] = field(default_factory=list)
    samples_as_rows: dict[int, float] = field(default_factory=dict)  # by text: the samples that its documents replace
    passes: int = 1  # over the same ids
    copies: int = 1  # of the batch, stacked in one call
    may_repeat: bool = False  # only their values can tell whether the texts are the same
    loss_rule: LossRule = LossRule.BATCH_LABELS
    sums: list[SumCopy] = field(default_factory=list)
    call_labels: list[LabelsCopy] = field(default_factory=list)
    batch_labels: list[LabelsCopy] = field(default_factory=list)
    is_time_first: bool = False
    example_indices: list[Slot] = field(default_factory=list)
    sequences: list[SequenceReading] = field(default_factory=list)
    transcript_lengths: list[Slot] = field(default_factory=list)
    unsure_mask_doubt: str = ""

    def use_loss_rule(self, rule: LossRule) -> None:
        self.loss_rule = rule
        if rule is LossRule.UNKNOWN:
            self.doubts["loss_tokens"] = _NO_LOSS_RULE


class Counted(NamedTuple):
    counts: Counts
    grids: list[Grid]
    doubts: dict[str, str]


def add_up(reading: Reading, padding: PaddingFinder, ignore_index: int) -> Counted:
    if not (reading.texts or reading.example_indices or reading.sequences or reading.transcript_lengths):
        return Counted(reading.counts, [], reading.doubts)
    counts = dict(reading.counts)
    for index in reading.example_indices:
        counts["samples"] += int(index.array) + 1
    for sequence in reading.sequences:
        add_counts(counts, count_time_steps(sequence))
    for lengths in reading.transcript_lengths:
        add_counts(counts, {"loss_tokens": int(lengths.array.sum())})
    if not reading.texts:
        return Counted(counts, [], reading.doubts)
    if reading.may_repeat:
        _drop_repeats(reading)
    try:
        grids = _read_grids(reading, padding, ignore_index)
    except NotAMaskError:
        return Counted(counts | dict.fromkeys(TOKEN_UNITS, math.nan), [], {"tokens": reading.unsure_mask_doubt})
    for number, grid in enumerate(grids):
        if not grid.is_target:
            tokens, positions = grid.tokens // reading.copies, grid.rows * grid.width // reading.copies
            counts["tokens"] = counts.get("tokens", 0) + tokens
            counts["padding_tokens"] = counts.get("padding_tokens", 0) + positions - tokens
        if grid.starts is not None and reading.samples_as_rows.get(number) == grid.rows:
            counts["samples"] += int(np.count_nonzero(grid.starts)) - grid.rows
    if (scored := count_loss_tokens(reading, reading.loss_rule, grids, ignore_index)) is not None:
        if reading.copies > 1 and _scores_each_copy(reading, grids[0]):
            scored /= reading.copies
        counts["loss_tokens"] = counts.get("loss_tokens", 0) + scored
    return Counted(counts, grids, reading.doubts)


def count_loss_tokens(reading: Reading, rule: LossRule, grids: list[Grid], ignore_index: int) -> float | None:
    """None if the rule has nothing to go by."""
    if rule in (LossRule.GRAPH, LossRule.GRADIENT):
        if not reading.sums:
            return None
        if len(reading.sums) > 1 and len(grids) == 1 and _overlap(reading.sums, grids[0]):
            return _scored_by_any(reading.sums, grids[0], reading.is_time_first)
        scored = sum([int(np.count_nonzero(one.is_scored())) for one in reading.sums])
        return scored if len(reading.sums) % reading.passes else scored / reading.passes
    if rule in (LossRule.CALL_LABELS, LossRule.BATCH_LABELS):
        copies = reading.call_labels if rule is LossRule.CALL_LABELS else reading.batch_labels
        counts = [labels.loss_tokens(labels.targets(ignore_index)) for labels in copies]
        return sum(filter(None, counts)) if any(count is not None for count in counts) else None
    if rule is LossRule.NOTHING:
        return None
    if rule is LossRule.UNKNOWN:
        return math.nan
    scored_grids = [grid for grid in grids if grid.is_target] or grids
    rows = sum(grid.rows for grid in scored_grids)
    if rule in (LossRule.TOKENS, LossRule.TOKENS_BUT_LAST):
        return sum(grid.tokens for grid in scored_grids) - (rows if rule is LossRule.TOKENS_BUT_LAST else 0)
    return sum(grid.rows * grid.width for grid in scored_grids) - (rows if rule is LossRule.POSITIONS_BUT_LAST else 0)


def _scores_each_copy(reading: Reading, grid: Grid) -> bool:
    if reading.loss_rule in (LossRule.GRAPH, LossRule.GRADIENT):
        return sum(one.positions for one in reading.sums) > grid.rows * grid.width // reading.copies
    return reading.loss_rule is not LossRule.BATCH_LABELS


def _overlap(sums: list[SumCopy], grid: Grid) -> bool:
    """Whether the losses score the same rows, as against each a chunk. One that looks further ahead stops sooner."""
    positions = [one.positions for one in sums]
    are_rows = all(count % grid.rows == 0 and count <= grid.rows * grid.width for count in positions)
    is_one_whole = any(one.covers(grid.rows, grid.width) for one in sums)
    return is_one_whole and are_rows and sum(positions) > grid.rows * grid.width


def _scored_by_any(sums: list[SumCopy], grid: Grid, is_time_first: bool) -> int:
    """A position that several losses score, as in deep supervision or multi-token prediction, counts once."""
    scored = np.zeros((grid.rows, grid.width), bool)
    for one in sums:
        by_row = as_rows(one.is_scored(), grid.rows, is_time_first)
        scored[:, : by_row.shape[1]] |= by_row
    return int(np.count_nonzero(scored))


def _drop_repeats(reading: Reading) -> None:
    """A closure or a second pass may make the same ids anew."""
    distinct: list[TextCopy] = []
    for text in reading.texts:
        if not any(text.ids and other.ids and np.array_equal(text.ids.array, other.ids.array) for other in distinct):
            distinct.append(text)
    if len(reading.texts) % len(distinct) == 0:
        copies = len(reading.texts) // len(distinct)
        reading.passes *= copies
        reading.call_labels = reading.call_labels[: len(reading.call_labels) // copies]
        reading.texts = distinct
    reading.may_repeat = False


def _read_grids(reading: Reading, padding: PaddingFinder, ignore_index: int) -> list[Grid]:
    grids = []
    for number, text in enumerate(reading.texts):
        may_need_targets = text.mask_kind in ("", "either", "optional", "square")
        targets = _targets_of(reading, number, ignore_index) if may_need_targets else None
        if text.is_target:
            lengths = targets.is_scored.sum(-1).tolist() if targets else None
            grids.append(Grid(text.rows, text.width, lengths, is_target=True))
        else:
            grids.append(read_grid(text, targets, padding))
    return grids


def _targets_of(reading: Reading, number: int, ignore_index: int) -> Targets | None:
    """What the loss scores of one text. Texts of one size and their targets come in the same order."""
    text = reading.texts[number]
    if not text.is_target and any(other.is_target for other in reading.texts):
        return None
    turn = sum(other.rows == text.rows and other.width == text.width for other in reading.texts[:number])
    found = []
    for labels in reading.call_labels or reading.batch_labels:
        if tuple(labels.labels.array.shape) == (text.rows, text.width):
            found.append(labels.targets(ignore_index))
    if not found or not any(one.is_in_chunks for one in reading.sums):
        from_loss = [one.targets_for(text.rows, text.width, reading.is_time_first) for one in reading.sums]
        found = list(filter(None, from_loss)) or found
    return found[turn] if turn < len(found) else None
