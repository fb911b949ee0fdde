"""Decides how a batch is to be counted, from its names and shapes alone."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from lightning_throughput.batches.entries import EXAMPLES, Entry, Path, Signature, entries_of
from lightning_throughput.batches.text import AmbiguousError, Hints, Text, find_texts

_VIDEO = re.compile("video|frames|clip")
_NOT_VIDEO = re.compile("label|target|mask|seg|volume|voxel")
_TILED_IMAGES = {"image_sizes", "pixel_attention_mask", "aspect_ratio_ids"}  # their 5-D pixel_values are stills
_CHANNELS = (1, 3, 4)


@dataclass(eq=False)  # cached by shape, so identity is enough and is fast
class Layout:
    """A count is None where it does not apply, and NaN where it cannot be known."""

    family: str  # batches of one family differ only in `dims`
    dims: tuple[int, ...]
    samples: float = 0  # without those that only values can tell: documents, and graphs by their node index
    frames: float | None = None
    texts: list[Text] = field(default_factory=list)
    graph_indices: list[int] = field(default_factory=list)
    doubts: set[str] = field(default_factory=set)  # the counts that cannot be known
    entries: list[Entry] = field(default_factory=list)
    names_documents: bool = False
    pad_token_id: int | None = None
    inputs: list[int] = field(default_factory=list)  # the positions of the values that counting reads
    input_size: int = 0
    worth_copying: bool = False
    stacks: bool = False  # several such batches can be read as one


def find_layout(signature: Signature, hints: Hints) -> Layout:
    entries = entries_of(signature)
    layout = Layout(*_family_and_dims(entries, hints.stacked), entries=entries)
    for number in sorted({entry.path[0] for entry in entries}):
        part = [entry for entry in entries if entry.path[0] == number]
        for add in (_add_texts_and_samples, _add_frames):
            try:
                add(layout, part, hints)
            except AmbiguousError as error:
                layout.doubts.add(str(error))
    if not entries:
        layout.doubts.add("samples")
    layout.names_documents = any(text.names_documents for text in layout.texts)
    return layout


def _add_texts_and_samples(layout: Layout, entries: list[Entry], hints: Hints) -> None:
    try:
        texts = find_texts(entries, hints)
    except AmbiguousError:
        layout.samples += _samples(entries, hints.stacked)
        raise
    layout.texts += texts
    named = {entry.name: entry for entry in entries}
    sources = [text for text in texts if not text.is_target]
    ids = next((entry for entry in entries if sources and entry.position == sources[0].ids), None)
    stated = any(entry.kind == EXAMPLES for entry in entries)
    if sources and not stated and (ids is None or ids.ndim == 2 or (len(sources) == 1 and sources[0].documents_kind)):
        layout.texts[-len(texts)] = replace(sources[0], rows_are_samples=True)
    elif "edge_index" in named and "ptr" in named and not stated:
        layout.samples += named["ptr"].shape[0] - 1
    elif "edge_index" in named and "batch" in named and not stated:
        layout.graph_indices.append(named["batch"].position)
    elif ids and ids.ndim == 1 and len(sources) == 1 and not stated and not hints.stacked:
        layout.samples += 1
    else:
        layout.samples += _samples(entries, hints.stacked)


def _samples(entries: list[Entry], stacked: bool) -> int:
    if stated := [entry for entry in entries if entry.kind == EXAMPLES]:
        return stated[0].shape[0]
    arrays = [entry for entry in entries if entry.ndim and entry.kind != "list"] or [e for e in entries if e.ndim]
    if stacked and arrays:
        return arrays[0].shape[0]
    for members in _lists(arrays).values():
        if _are_examples(members, arrays):
            return len(members)
    if not arrays or any(entry.name == "edge_index" and entry.ndim == 2 for entry in arrays):
        raise AmbiguousError("samples")
    if pictures := [entry for entry in arrays if entry.ndim >= 4]:
        return pictures[0].shape[0]
    votes = Counter(entry.shape[0] for entry in arrays)
    size = arrays[0].shape[0]
    if 2 * votes[size] <= len(arrays):
        raise AmbiguousError("samples")
    return size


def _lists(entries: list[Entry]) -> dict[Path, list[Entry]]:
    """Entries that stand at the same place in each item of a list."""
    lists = defaultdict(list)
    for entry in entries:
        if indices := [i for i, key in enumerate(entry.path) if i and isinstance(key, int)]:
            lists[(*entry.path[: indices[-1]], "*", *entry.path[indices[-1] + 1 :])].append(entry)
    return {path: members for path, members in lists.items() if len({(e.ndim, e.kind) for e in members}) == 1}


def _are_examples(members: list[Entry], entries: list[Entry]) -> bool:
    """Whether a list holds one example an item, as against the fields of a batch, like (x, y)."""
    first = members[0]
    if first.ndim == 3 and all(_is_picture(entry.shape) for entry in members):
        return True
    if first.ndim == 1 and (first.kind == "list" or re.search("input_ids|tokens|audio|wav|input_values", first.name)):
        return bool(first.name)
    if first.ndim == 4 and _VIDEO.search(first.name):
        return True
    ragged = len({entry.shape[0] for entry in members}) > 1
    return ragged and any(entry.shape[0] == len(members) for entry in entries if entry not in members)


def _is_picture(shape: tuple[int, ...]) -> bool:
    channels_first = shape[0] in _CHANNELS and min(shape[1:]) >= 4
    return channels_first or (shape[2] == 3 and min(shape[:2]) >= 16)


def _add_frames(layout: Layout, entries: list[Entry], hints: Hints) -> None:
    names = {entry.name for entry in entries}
    if "video_grid_thw" in names:  # cut into patches that each span a number of frames that only the model knows
        raise AmbiguousError("frames")
    pixels = [e for e in entries if e.kind in ("float", "byte") and not _NOT_VIDEO.search(e.name)]
    named = [entry for entry in pixels if _VIDEO.search(entry.name) and entry.ndim >= 4]
    listed = (
        [] if hints.stacked else [m for m in _lists(pixels).values() if m[0].ndim == 4 and _are_examples(m, entries)]
    )
    if listed:
        clips = listed[0]
    elif batched := [entry for entry in named or pixels if entry.ndim >= 5 and (named or not names & _TILED_IMAGES)]:
        clips = batched[:1]
    else:
        return
    layout.frames = (layout.frames or 0) + sum(_frames(entry.shape, bool(named)) for entry in clips)


def _frames(shape: tuple[int, ...], named_video: bool) -> int:
    *outer, a, b, _, d = shape
    for channels in (3, 1, 4) if named_video else (3, 1):
        if channels in (b, d):  # T C H W, or T H W C
            return math.prod(outer) * a
        if a == channels and (channels == 3 or named_video):  # C T H W; with one channel, as likely a CT volume
            return math.prod(outer) * b
    raise AmbiguousError("frames")


def _family_and_dims(entries: list[Entry], stacked: bool) -> tuple[str, tuple[int, ...]]:
    """A list of examples counts as one entry, so that its length is a dimension like any other."""
    lists = {} if stacked else _lists([entry for entry in entries if entry.ndim])
    lists = {p: m for p, m in lists.items() if len(p) > 2 or len(m) > 2 or _are_examples(m, entries)}
    listed = {entry.position for members in lists.values() for entry in members}
    family = [(entry.path, entry.ndim) for entry in entries if entry.position not in listed]
    dims = [size for entry in entries if entry.position not in listed for size in entry.shape]
    for path, members in lists.items():
        family.append((path, members[0].ndim))
        dims += [len(members), sum(math.prod(e.shape) for e in members), *map(max, zip(*(e.shape for e in members)))]
    return repr(family), tuple(dims)  # a string keeps its hash
