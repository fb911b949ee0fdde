"""Finds the token grids of a batch, and which entries mask, score and divide each, from names and shapes alone."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from lightning_throughput.batches.entries import Entry

_IDS = ("tokens", "token_ids", "input_tokens", "src_tokens", "src_ids", "source_ids", "text_tokens", "text_ids")
_MASKS = ("attention_mask", "attn_mask", "input_mask", "source_mask", "mask")
_INVERTED_MASKS = ("padding_mask", "key_padding_mask", "src_key_padding_mask")
_LENGTHS = ("lengths", "length", "seq_lens", "input_lengths", "src_lengths")
_LABELS = ("labels", "label", "lm_labels")
_SHIFTED_LABELS = ("shift_labels", "targets", "target", "target_ids")
_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens", "cu_seqlens_q", "cu_seqlens")
_DOCUMENT_IDS = ("seq_idx", "document_ids", "doc_ids", "sequence_id", "sequence_ids")
_MEDIA = ("input_values", "input_features", "pixel_values")


class AmbiguousError(Exception):
    """The batch can be read in more than one way. The message names what cannot be counted."""


@dataclass(frozen=True)
class Hints:
    """What is known beside the batch itself."""

    reads_text: bool = False  # the model has a vocabulary, or an argument of the callback speaks of tokens
    encoder_decoder: bool = False
    stacked: bool = False  # torch's default collator made the batch, so the first axis of every tensor is the batch


@dataclass(frozen=True)
class Text:
    """A grid of token positions. Fields that are None or an int index the batch's values."""

    rows: int
    width: int
    ids: int | None = None
    mask: int | None = None
    # "plain"; "integer", which may number documents; "inverted"; "square"; "lengths"; or "unsure" of being a mask
    mask_kind: str = ""
    labels: int | None = None
    may_copy_ids: bool = False  # labels that copy the ids are shifted inside the model
    loss_mask: int | None = None
    documents: int | None = None
    documents_kind: str = ""  # "positions", "boundaries" or "ids"
    is_target: bool = False  # a decoder's side: it has loss tokens, but no tokens
    maybe_classes: bool = False  # only the values can tell these labels from one row of classes per sample
    rows_are_samples: bool = False

    @cached_property
    def names_documents(self) -> bool:
        return bool(self.documents_kind) or self.mask_kind == "square"


def find_texts(entries: list[Entry], hints: Hints) -> list[Text]:
    texts = []
    for ids in _sides([entry for entry in entries if _holds_ids(entry)], entries):
        texts += _named_text(ids, entries, hints)
    return texts or _text_without_ids(entries) or _unnamed_text(entries, hints)


def _holds_ids(entry: Entry) -> bool:
    if entry.name == "inputs_embeds":
        return entry.ndim == 3
    named = entry.name in _IDS or ("input_ids" in entry.name and "decoder" not in entry.name)
    return named and entry.ndim > 0 and entry.kind in ("int", "byte")


def _sides(candidates: list[Entry], entries: list[Entry]) -> list[Entry]:
    names = {entry.name for entry in entries}
    if not {"prompt_input_ids", "chosen_input_ids"} <= names:
        return candidates
    if "chosen_labels" not in names:  # nothing says whether each side repeats the prompt
        raise AmbiguousError("tokens")
    return [entry for entry in candidates if entry.name != "prompt_input_ids"]


def _named_text(ids: Entry, entries: list[Entry], hints: Hints) -> list[Text]:
    before, found, after = ids.name.partition("input_ids")
    pattern = f"{before}{{}}{after}" if found else "{}"
    shape = ids.shape[:2] if ids.name == "inputs_embeds" else ids.shape

    def beside(names: tuple[str, ...], like: tuple[int, ...] | None = shape) -> Entry | None:
        wanted = [pattern.format(name) for name in names]
        matches = [e for e in entries if e.name in wanted and e.kind != "list" and like in (None, e.shape)]
        return min(_nearest(matches, ids), key=lambda e: wanted.index(e.name), default=None)

    text = Text(math.prod(shape[:-1]), shape[-1], None if ids.name == "inputs_embeds" else ids.position)
    over_keys = beside(_MASKS, (text.rows, 1, 1, text.width)) or beside(_MASKS, (text.rows, 1, text.width))
    if mask := beside(_MASKS) or beside(_INVERTED_MASKS) or over_keys:
        text = _masked(text, mask)
    elif (mask := beside(_MASKS, None)) and mask.ndim > 2 and mask.shape[-2:] == (text.width, text.width):
        text = replace(text, mask=mask.position, mask_kind="square")
    elif (mask := beside(_LENGTHS, shape[:-1])) and mask.kind == "int":
        text = replace(text, mask=mask.position, mask_kind="lengths")

    for kind, source in (
        ("boundaries", beside(_BOUNDARIES, None) if text.rows == 1 else None),
        ("ids", beside(_DOCUMENT_IDS)),
        ("positions", beside(("position_ids", "input_pos"))),
        ("boundaries", beside(_BOUNDARIES, None)),
    ):
        if source and (kind != "boundaries" or source.shape[:-1] in ((), (1,))):
            text = replace(text, documents=source.position, documents_kind=kind)
            break

    labels = beside(_SHIFTED_LABELS[:1], None) or beside(_LABELS, None) or beside(_SHIFTED_LABELS, None)
    if labels is None or labels.kind != "int":
        return [text]
    has_decoder = hints.encoder_decoder or beside(("decoder_input_ids",), None) is not None
    if labels.shape == shape and not has_decoder:
        loss_mask = beside(("loss_mask",))
        may_copy = text.ids is not None and not any(name in labels.name for name in _SHIFTED_LABELS)
        return [
            replace(text, labels=labels.position, may_copy_ids=may_copy, loss_mask=loss_mask and loss_mask.position)
        ]
    return [text, *_target(labels, sure=has_decoder)]


def _masked(text: Text, mask: Entry) -> Text:
    kind = "inverted" if "pad" in mask.name else "integer" if mask.kind == "int" else "plain"
    return replace(text, mask=mask.position, mask_kind=kind)


def _nearest(candidates: list[Entry], ids: Entry) -> list[Entry]:
    """Those in the same container as the ids, or the same place of a parallel list; failing that, one level up."""

    def home(entry: Entry) -> tuple[str | int, ...]:
        last_name = max(i for i, key in enumerate(entry.path) if isinstance(key, str))
        return entry.path[:last_name] + entry.path[last_name + 1 :]

    return [e for e in candidates if home(e) == home(ids)] or [e for e in candidates if home(e) == home(ids)[:-1]]


def _target(labels: Entry, sure: bool) -> list[Text]:
    if labels.ndim != 2 or (labels.shape[1] == 1 and not sure):
        return []
    rows, width = labels.shape
    return [Text(rows, width, labels=labels.position, is_target=True, maybe_classes=not sure)]


def _text_without_ids(entries: list[Entry]) -> list[Text]:
    """Speech and captioning score tokens but take none in. Inputs that come embedded may still name their rows."""
    named = {entry.name: entry for entry in entries if entry.kind != "list"}
    if any(name in named for name in _MEDIA):
        labels = named.get("labels")
        return _target(labels, sure=False) if labels and labels.kind == "int" else []
    for name in ("position_ids", *_DOCUMENT_IDS):
        if name in named and named[name].ndim == 2:
            stand_in = named[name]._replace(path=(*named[name].path[:-1], "inputs_embeds"))
            return _named_text(stand_in, entries, Hints())
    return []


def _unnamed_text(entries: list[Entry], hints: Hints) -> list[Text]:
    grids = [entry for entry in entries if entry.ndim >= 2 and entry.kind != "list"]
    if not grids or grids[0].kind != "int" or grids[0].ndim != 2 or grids[0].name in ("edge_index", *_LABELS):
        return []
    if any(entry.kind == "float" for entry in grids) and not hints.reads_text:
        return []  # a table, with numeric columns beside its integer ones
    ids, others = grids[0], [entry for entry in grids[1:] if entry.shape == grids[0].shape]
    text = Text(ids.shape[0], ids.shape[1], ids.position)
    masks = [entry for entry in others if entry.kind == "bool" or entry.name in _MASKS]
    rest = [entry for entry in others if entry not in masks and entry.kind == "int"]
    arrays = sum(entry.kind != "list" for entry in entries)
    if masks:
        text = _masked(text, masks[0])
    elif rest and arrays > 2 and not rest[0].name:  # (ids, mask, labels), as a TensorDataset gives them
        text = replace(text, mask=rest.pop(0).position, mask_kind="unsure")
    elif not rest and not hints.reads_text:
        raise AmbiguousError("tokens")  # token ids and a table's integer columns look alike
    if len(rest) == 1 and (arrays == 2 or rest[0].name or rest[0].position == entries[-1].position):
        return [replace(text, labels=rest[0].position, may_copy_ids=text.mask is not None)]
    return [text]
