"""Copies what counting needs of a text, with the rows first and cut to what the model received."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_throughput.counting.fields import Field
from lightning_throughput.counting.names import Text
from lightning_throughput.counting.padding import Targets
from lightning_throughput.counting.snapshot import Slot, Wanted, read_now


class Source(NamedTuple):
    """A text in a batch or in a model call's arguments, with the values that it refers to."""

    text: Text
    values: Sequence[Any]
    is_time_first: bool = False

    @property
    def rows(self) -> int:
        return self.text.width if self.is_time_first else self.text.rows

    @property
    def width(self) -> int:
        return self.text.rows if self.is_time_first else self.text.width

    def grid_of(self, field: Field) -> Any:
        """A view of the field as [rows, width], behind any axes that it has in front."""
        value = self.values[field.position]
        if self.is_time_first and field.shape == (self.width, self.rows):
            return value.T
        if field.shape == (self.rows, self.width):
            return value
        if field.ndim > 2 and field.shape[0] * self.rows * self.width == np.prod(field.shape) and field.shape[0] > 1:
            return value.reshape(-1, self.rows, self.width)
        return value.reshape(self.rows, self.width)


class TextCopy(NamedTuple):
    rows: int
    width: int
    ids: Slot | None = None
    mask: Slot | None = None  # of a square mask, its diagonal
    mask_kind: str = ""
    sees_previous: Slot | None = None  # of a square mask, the diagonal below
    documents: Slot | None = None
    documents_kind: str = ""
    unpadded_boundaries: Slot | None = None
    is_target: bool = False


def copy_text(
    wanted: Wanted, rows: int, width: int, ids: Any, sources: Sequence[Source], needs_ids: bool, keeps_end: bool = False
) -> TextCopy:
    """The mask and the documents each come from the first source that has them.

    A source may be wider than what the model received, which is then its start, or its end if `keeps_end`.
    """
    copy = TextCopy(rows, width)
    for source in sources:
        columns = None
        if source.width != width:
            columns = slice(source.width - width, None) if keeps_end else slice(width)
        if source.text.mask and copy.mask is None:
            copy = _with_mask(wanted, copy, source, source.text.mask, columns)
        if source.text.documents and copy.documents is None:
            copy = _with_documents(wanted, copy, source, source.text.documents, columns)
    if ids is not None and (needs_ids or copy.mask_kind in ("", "square", "either", "unsure")):
        copy = copy._replace(ids=wanted.slot_for(ids))
    return copy


def read_text_now(source: Source, with_ids: bool) -> TextCopy:
    """This waits for the device."""
    wanted = Wanted()
    ids = source.grid_of(source.text.ids) if with_ids and source.text.ids else None
    text = copy_text(wanted, source.rows, source.width, ids, [source], needs_ids=with_ids)
    for slot, value in zip(wanted.slots, wanted.values):
        slot.array = read_now(value)
    return text


def _with_mask(wanted: Wanted, copy: TextCopy, source: Source, field: Field, columns: slice | None) -> TextCopy:
    kind, mask = source.text.mask_kind, source.values[field.position]
    if kind in ("square", "inverted square"):
        square = mask[:, 0] if field.ndim == 4 else mask
        if columns:
            square = square[:, columns, columns]
        # One mask may serve all rows, or each row may have one for each head.
        rows = [0] * copy.rows if len(square) < copy.rows else slice(None, None, len(square) // max(copy.rows, 1))
        own, previous = (square.diagonal(offset, -2, -1)[rows] for offset in (0, -1))
        if kind == "inverted square":
            own, previous = own == 0, previous == 0
        return copy._replace(mask=wanted.slot_for(own), mask_kind="square", sees_previous=wanted.slot_for(previous))
    if kind == "lengths":
        if field.shape != (copy.rows,) and np.prod(field.shape) != copy.rows:
            return copy
        if columns and columns.start:
            mask = mask - columns.start
    else:
        mask = source.grid_of(field)
        if columns:
            mask = mask[:, columns]
    return copy._replace(mask=wanted.slot_for(mask), mask_kind=kind)


def _with_documents(wanted: Wanted, copy: TextCopy, source: Source, field: Field, columns: slice | None) -> TextCopy:
    text = source.text
    if text.documents_kind in ("boundaries", "lengths"):
        documents = source.values[field.position]
        if text.unpadded_boundaries:
            copy = copy._replace(unpadded_boundaries=wanted.slot_for(source.values[text.unpadded_boundaries.position]))
    else:
        documents = source.grid_of(field)
        if columns:
            documents = documents[..., columns]
    return copy._replace(documents=wanted.slot_for(documents), documents_kind=text.documents_kind)


class LabelsCopy(NamedTuple):
    """Labels as a batch or a model call names them."""

    labels: Slot
    loss_mask: Slot | None
    ids: Slot | None  # if the labels may copy them
    may_be_classes: bool

    def targets(self, ignore_index: int) -> Targets:
        labels = self.labels.array
        is_scored = labels != ignore_index
        if self.loss_mask is not None:
            is_scored &= self.loss_mask.array != 0
        return Targets(labels, is_scored)

    def loss_tokens(self, targets: Targets) -> int | None:
        """None if they turn out to be one row of classes for each sample."""
        labels, is_scored = targets
        scored = int(np.count_nonzero(is_scored))
        if self.may_be_classes and scored == labels.size and labels.max(initial=0) <= 1:
            return None
        first_column = int(np.count_nonzero(is_scored[:, :1]))
        if self.ids is None or not first_column:
            return scored
        # Labels that copy the ids are shifted inside the model, and nothing predicts the first column.
        copies_ids = np.count_nonzero(is_scored & (labels == self.ids.array)) == scored
        return scored - first_column if copies_ids else scored


def copy_labels(wanted: Wanted, source: Source) -> LabelsCopy | None:
    text = source.text
    if text.labels is None:
        return None
    return LabelsCopy(
        wanted.slot_for(source.grid_of(text.labels)),
        wanted.slot_for(source.grid_of(text.loss_mask)) if text.loss_mask else None,
        wanted.slot_for(source.grid_of(text.ids)) if text.ids and text.labels_may_copy_ids else None,
        text.labels_may_be_classes,
    )
