"""Finds token ids, and the fields that mask, divide and label them, by their names and shapes.

It reads the arguments of a model call as well as a batch. What it finds is a proposal, which an observed step checks.
"""

import math
import re
from typing import NamedTuple

from lightning_throughput.counting.fields import IDS_NAME, Field
from lightning_throughput.counting.hints import Hints

LENGTHS_NAME = re.compile(r"(^|_)(seq)?len(s|gths?)?$")
HIGHEST_FIRST_POSITION = 2  # most models count from 0, and RoBERTa from just past its pad id

_MASKS = ("attention_mask", "attn_mask", "input_mask", "source_mask", "mask")
_INVERTED_MASKS = ("padding_mask", "key_padding_mask", "src_key_padding_mask", "pad_mask")
_LABELS = ("labels", "label", "lm_labels")
_SHIFTED_LABELS = ("shift_labels", "targets", "target", "target_ids")
_LOSS_MASKS = ("loss_mask", "target_mask", "label_mask", "labels_mask", "completion_mask", "assistant_masks")
_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens", "cu_seqlens_q", "cu_seqlens")
_DOCUMENT_IDS = ("seq_idx", "document_ids", "doc_ids", "sequence_id", "sequence_ids")
_DOCUMENT_LENGTHS = ("doc_lens", "doc_lengths", "document_lengths", "seq_lens", "seq_lengths", "seqlens")
_SEGMENT_IDS = ("segment_ids", "decoder_segment_ids", "inputs_segmentation")
_MEDIA = ("input_values", "input_features", "pixel_values")


class AmbiguousError(Exception):
    """The batch may or may not hold tokens."""


class Text(NamedTuple):
    """A grid of token positions, and the fields that describe it."""

    rows: int
    width: int
    ids: Field | None = None
    mask: Field | None = None
    # "plain", which may also number documents; "inverted"; "either" of the two; "square"; "inverted square";
    # "lengths"; or "unsure", where only its place suggests a mask. That becomes "optional" once the model has shown
    # that these are tokens
    mask_kind: str = ""
    documents: Field | None = None
    documents_kind: str = ""  # "positions", "boundaries", "lengths", "ids", or "segments", which may be ids
    unpadded_boundaries: Field | None = None
    labels: Field | None = None
    labels_may_copy_ids: bool = False  # such labels are shifted inside the model
    labels_may_be_classes: bool = False  # only their values can tell them from one row of classes for each sample
    loss_mask: Field | None = None
    is_target: bool = False  # a decoder's side, which has loss tokens but no tokens
    is_named: bool = True

    @property
    def names_documents(self) -> bool:
        return self.documents is not None or self.mask_kind == "square"


def find_texts(fields: list[Field], hints: Hints) -> list[Text]:
    arrays = [field for field in fields if field.is_array]
    texts = []
    for ids in _without_shared_prompt([field for field in arrays if _holds_ids(field)], arrays):
        texts += texts_around(ids, arrays, hints)
    return texts or _text_without_ids(arrays) or _unnamed_text(arrays, hints)


def texts_around(ids: Field, arrays: list[Field], hints: Hints) -> list[Text]:
    """The text of these ids and, if their labels belong to a decoder, the target too."""
    shape = ids.shape[:2] if ids.name == "inputs_embeds" else ids.shape
    beside = _Neighbours(ids, arrays)
    text = Text(math.prod(shape[:-1]), shape[-1], None if ids.name == "inputs_embeds" else ids)
    text = _with_documents(_with_mask(text, shape, beside), shape, beside)

    labels = beside.named(_SHIFTED_LABELS[:1]) or beside.named(_LABELS) or beside.named(_SHIFTED_LABELS)
    if labels is None or labels.kind != "int":
        loss_mask = beside.named(_LOSS_MASKS, shape)
        if loss_mask and text.ids:  # the ids are their own labels
            return [text._replace(labels=text.ids, labels_may_copy_ids=True, loss_mask=loss_mask)]
        return [text]
    loss_mask = beside.named(_LOSS_MASKS, labels.shape)
    has_decoder = hints.encoder_decoder or beside.named(("decoder_input_ids",)) is not None
    if labels.shape != shape or has_decoder:
        return [text, *_target(labels, loss_mask, is_certain=has_decoder)]
    may_copy = text.ids is not None and not any(name in labels.name for name in _SHIFTED_LABELS)
    return [text._replace(labels=labels, labels_may_copy_ids=may_copy, loss_mask=loss_mask)]


class _Neighbours:
    """The fields that belong to some ids: `chosen_labels` for `chosen_input_ids`, and those in the same container."""

    def __init__(self, ids: Field, arrays: list[Field]) -> None:
        prefix, found, suffix = ids.name.partition("input_ids")
        self._prefix, self._suffix = (prefix, suffix) if found else ("", "")
        home = _container_of(ids)
        self._nearest_first = [field for field in arrays if _container_of(field) == home and field is not ids]
        self._nearest_first += [field for field in arrays if home and _container_of(field) == home[:-1]]
        self._by_name = {field.name: field for field in reversed(self._nearest_first)}

    def named(self, names: tuple[str, ...], *shapes: tuple[int, ...]) -> Field | None:
        for name in names:
            field = self._by_name.get(f"{self._prefix}{name}{self._suffix}")
            if field and (not shapes or field.shape in shapes):
                return field
        return None

    def lengths(self, *shapes: tuple[int, ...]) -> Field | None:
        for field in self._nearest_first:
            of_the_input = not re.search("label|target|tgt|prompt|prefix|context|audio|wav|feat|mel|max", field.name)
            is_beside = field.name.startswith(self._prefix) and field.kind == "int" and field.shape in shapes
            if is_beside and of_the_input and LENGTHS_NAME.search(field.name):
                return field
        return None


def _container_of(field: Field) -> tuple[str | int, ...]:
    """The path without its last name. Parallel lists, one of ids and one of masks, have the same."""
    names = [i for i, key in enumerate(field.path) if isinstance(key, str)]
    return field.path[: names[-1]] + field.path[names[-1] + 1 :] if names else field.path


def _holds_ids(field: Field) -> bool:
    if field.name == "inputs_embeds":
        return field.ndim == 3
    is_named = IDS_NAME.search(field.name) and "decoder" not in field.name
    return bool(is_named) and field.ndim > 0 and field.kind in ("int", "byte")


def _without_shared_prompt(candidates: list[Field], arrays: list[Field]) -> list[Field]:
    names = {field.name for field in arrays}
    if not {"prompt_input_ids", "chosen_input_ids"} <= names:
        return candidates
    if "chosen_labels" not in names:  # nothing says whether each side repeats the prompt
        raise AmbiguousError
    return [field for field in candidates if field.name != "prompt_input_ids"]


def _with_mask(text: Text, shape: tuple[int, ...], beside: _Neighbours) -> Text:
    rows, width = text.rows, text.width
    shapes = shape, (rows, 1, 1, width), (rows, 1, width)
    if mask := beside.named(_MASKS, *shapes):
        return text._replace(mask=mask, mask_kind="either" if mask.name == "mask" else "plain")
    if mask := beside.named(_INVERTED_MASKS, *shapes, shape[::-1]):  # torch's is [batch, time] even where time is first
        return text._replace(mask=mask, mask_kind="inverted")
    if (mask := beside.named(_MASKS)) and mask.ndim > 2 and mask.shape[-2:] == (width, width):
        return text._replace(mask=mask, mask_kind="square")
    if mask := beside.lengths(shape[:-1], shape[1:]):
        return text._replace(mask=mask, mask_kind="lengths")
    return text


def _with_documents(text: Text, shape: tuple[int, ...], beside: _Neighbours) -> Text:
    boundaries = beside.named(_BOUNDARIES)
    if boundaries and boundaries.shape[:-1] not in ((), (1,)):
        boundaries = None
    if not (boundaries and text.rows == 1):
        if numbers := beside.named(_DOCUMENT_IDS, shape):
            return text._replace(documents=numbers, documents_kind="ids")
        # Multimodal rotary positions have three or four axes in front.
        if positions := beside.named(("position_ids", "input_pos"), shape, (3, *shape), (4, *shape)):
            return text._replace(documents=positions, documents_kind="positions")
    if boundaries:
        unpadded = beside.named(("cu_seqlens_unpadded",), boundaries.shape)
        return text._replace(documents=boundaries, documents_kind="boundaries", unpadded_boundaries=unpadded)
    lengths = beside.named(_DOCUMENT_LENGTHS)
    if lengths and lengths.kind == "int" and lengths != text.mask and math.prod(lengths.shape[:-1]) == text.rows:
        return text._replace(documents=lengths, documents_kind="lengths")
    if segments := beside.named(_SEGMENT_IDS, shape):
        return text._replace(documents=segments, documents_kind="segments")
    return text


def _target(labels: Field, loss_mask: Field | None, is_certain: bool) -> list[Text]:
    if labels.ndim != 2 or (labels.shape[1] == 1 and not is_certain):
        return []
    rows, width = labels.shape
    return [Text(rows, width, labels=labels, labels_may_be_classes=not is_certain, loss_mask=loss_mask, is_target=True)]


def _text_without_ids(arrays: list[Field]) -> list[Text]:
    """Speech and captioning score tokens but take none in. Inputs that come embedded may still name their rows."""
    named = {field.name: field for field in arrays}
    if any(name in named for name in _MEDIA):
        labels = named.get("labels")
        return _target(labels, None, is_certain=False) if labels and labels.kind == "int" else []
    for name in ("position_ids", *_DOCUMENT_IDS):
        if name in named and named[name].ndim == 2:
            stand_in = named[name]._replace(path=(*named[name].path[:-1], "inputs_embeds"))
            return texts_around(stand_in, arrays, Hints())
    return []


def _unnamed_text(arrays: list[Field], hints: Hints) -> list[Text]:
    grids = [field for field in arrays if field.ndim >= 2]
    if not grids or grids[0].kind != "int" or grids[0].ndim != 2 or grids[0].name in ("edge_index", *_LABELS):
        return []
    if "*" in grids[0].pattern or (any(field.kind == "float" for field in grids) and not hints.reads_text):
        return []  # a list of spans or boxes, or a table with numeric columns beside its integer ones
    ids = grids[0]
    text = Text(ids.shape[0], ids.shape[1], ids, is_named=False)
    others = [field for field in grids[1:] if field.shape == ids.shape]
    masks = [field for field in others if field.kind == "bool" or field.name in _MASKS]
    rest = [field for field in others if field not in masks and field.kind == "int"]
    if masks:
        text = text._replace(mask=masks[0], mask_kind="inverted" if "pad" in masks[0].name else "either")
    elif rest and len(arrays) > 2 and not rest[0].name:  # (ids, mask, labels), as a TensorDataset gives them
        text = text._replace(mask=rest.pop(0), mask_kind="unsure")
    elif not rest and not hints.reads_text:
        raise AmbiguousError  # token ids and a table's integer columns look alike
    if len(rest) == 1 and (len(arrays) == 2 or rest[0].name or rest[0] is arrays[-1]):
        return [text._replace(labels=rest[0], labels_may_copy_ids=text.mask is not None)]
    return [text]
