"""How many frames of video a batch holds, from its names and shapes."""

import math
import re

from lightning_throughput.counting.fields import VIDEO_NAME, Field

_NOT_PIXELS = re.compile("label|target|mask|seg")
_STILLS = re.compile("volume|voxel|scan|tile|bag|patch|crop|view|^(image|img|ct|mri)$")
_TILED_IMAGES = {"image_sizes", "pixel_attention_mask", "aspect_ratio_ids"}  # their 5-D pixel_values are stills
_LONGEST_UNNAMED_CLIP = 32


def count_frames(fields: list[Field], unnamed_are_bags: bool) -> float | None:
    """None if the batch holds no video, and NaN if its frames cannot be counted."""
    if any(field.name == "video_grid_thw" for field in fields):
        return math.nan  # it is cut into patches, and only the model knows how many frames one spans
    if named := [field for field in _pixels(fields) if VIDEO_NAME.search(field.name) and field.ndim >= 4]:
        return _named_frames(named)
    unnamed = unnamed_clips(fields)
    if not unnamed or unnamed_are_bags or any(field.name in _TILED_IMAGES for field in fields):
        return None
    clips = unnamed[0]
    if any(field.kind != clips.kind and field.shape[-3:] == clips.shape[-3:] for field in fields):
        return None  # a volume, with a class for each voxel
    return _most_frames([field for field in unnamed if field.pattern == clips.pattern], is_named=False)


def unnamed_clips(fields: list[Field]) -> list[Field]:
    return [field for field in _pixels(fields) if field.ndim >= 5 and not _STILLS.search(field.name)]


def is_shaped_like_bags(clips: Field) -> bool:
    """Of tiles from one slide, which are many and come one bag at a time."""
    return clips.shape[0] == 1 or clips.shape[1] > _LONGEST_UNNAMED_CLIP


def _pixels(fields: list[Field]) -> list[Field]:
    return [field for field in fields if field.kind in ("float", "byte") and not _NOT_PIXELS.search(field.name)]


def _named_frames(named: list[Field]) -> float | None:
    if batched := [field for field in named if field.ndim >= 5]:
        return _most_frames([field for field in batched if field.pattern == batched[0].pattern], is_named=True)
    clips = [field for field in named if field.pattern == named[0].pattern and "*" in field.pattern]
    if not clips:
        return None
    return sum(_most_frames([clip], is_named=True) or 0 for clip in clips)


def _most_frames(pathways: list[Field], is_named: bool) -> float | None:
    """A list of batches shows the same clips at several rates, as for SlowFast."""
    counts = [count for pathway in pathways if (count := _frames(pathway.shape, is_named)) is not None]
    if counts:
        return max(counts)
    return math.nan if is_named else None


def _frames(shape: tuple[int, ...], is_named: bool) -> int | None:
    *outer, first, second, _, last = shape
    for channels in (3, 1, 4) if is_named else (3, 1):
        if channels in (second, last):  # T C H W, or T H W C
            return math.prod(outer) * first
        if first == channels and (channels == 3 or is_named):  # C T H W; unnamed and with one channel, it is a scan
            return math.prod(outer) * second
    return None
