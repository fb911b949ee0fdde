"""Describes a step by sums over what its probed layers received. FLOPs are linear in these."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from lightning_throughput.counting.fields import Path
from lightning_throughput.flops.predict.fit import Features
from lightning_throughput.probes.probes import Call
from lightning_throughput.probes.selection import ProbeNames

_MAX_INPUTS = 4  # of one call

BatchShapes = tuple[tuple[Path, tuple[int, ...]], ...]


class StepShape(NamedTuple):
    """All that is known of a step without observing it."""

    calls: tuple[Call, ...]
    batch: BatchShapes = ()  # they stand in for work that no probe sees, such as a compiled step's
    activity: int | None = None  # how much autograd it built and ran. None if it compiled, which builds more
    is_whole: bool = True  # False for only the calls of a step that were new


@dataclass(frozen=True, eq=False)
class View:
    """What is looked at in every step. It changes as observed steps show what matters."""

    probes: ProbeNames
    unread: frozenset[Path]  # tensors of the batch that no operator read


class Input(NamedTuple):
    """One argument of a probe's calls, or one tensor of the batch."""

    name: str | Path
    position: int = 0
    has_grad: bool = True
    is_in_batch: bool = False


class Measure(str, Enum):
    """For an input of [rows, width, ...], each summed over its calls."""

    CALLS = "calls"
    ROWS = "rows"  # a head on pooled features
    SIZE = "size"  # linear layers and convolutions
    PAIRS_IN_ROWS = "size x width"  # attention
    PAIRS_OF_ROWS = "size x rows"  # a contrastive loss, or attention where time comes first
    CACHED_PAIRS = "size x width so far"  # attention to a cache, in generation
    SIZE_WITH_GRADIENT = "size, unless it was detached"  # backward through the layers before


class Feature(NamedTuple):
    input: Input
    measure: Measure


STEP, ACTIVITY = "step", "activity"


def batch_features(batch: BatchShapes, view: View) -> Features:
    features: Features = {STEP: 1}
    for path, shape in batch:
        if path not in view.unread:
            _add(features, Input(path, is_in_batch=True), [shape])
    return features


def step_features(step: StepShape, view: View) -> Features:
    features: Features = {STEP: 1} if step.is_whole else {}
    for source, shapes in _shapes_by_input(step.calls, view).items():
        _add(features, source, shapes)
    for call in step.calls:
        for name in view.probes.get(call.layer, ()) if call.passes_gradient_on else ():
            feature = Feature(Input(name), Measure.SIZE_WITH_GRADIENT)
            features[feature] = features.get(feature, 0) + math.prod(call.shapes[0])
    if step.is_whole:
        features.update(batch_features(step.batch, view))
    return features


def dimensions(step: StepShape, view: View) -> tuple[int, ...]:
    """The sizes that a convolution's may follow from. Those that a layer received come first."""
    shapes = [shapes[0] for shapes in _shapes_by_input(step.calls, view).values()]
    shapes += [shape for path, shape in step.batch if path not in view.unread]
    return tuple(size for shape in shapes for size in shape)


def widths(features: Features) -> Iterable[tuple[Input, float]]:
    """The mean size of a row, for each input."""
    for name, size in features.items():
        if isinstance(name, Feature) and name.measure is Measure.SIZE and size:
            yield name.input, features[Feature(name.input, Measure.PAIRS_IN_ROWS)] / size


def _shapes_by_input(calls: Iterable[Call], view: View) -> dict[Input, list[tuple[int, ...]]]:
    found: dict[Input, list[tuple[int, ...]]] = {}
    for call in calls:
        for name in view.probes.get(call.layer, ()):
            for position, shape in enumerate(call.shapes[:_MAX_INPUTS] or ((),)):
                found.setdefault(Input(name, position, call.has_grad), []).append(shape)
    return found


def _add(features: Features, source: Input, shapes: list[tuple[int, ...]]) -> None:
    all_rows = all_sizes = pairs_in_rows = pairs_of_rows = cached_pairs = width_so_far = 0
    for shape in shapes:
        rows, width = shape[0] if shape else 1, math.prod(shape[1:])
        size = rows * width
        all_rows += rows
        all_sizes += size
        pairs_in_rows += size * width
        pairs_of_rows += size * rows
        if width <= width_so_far and shape != shapes[0]:  # it goes on from a longer call before it
            cached_pairs += size * width_so_far
            width_so_far += width
        else:
            width_so_far = width
    features[Feature(source, Measure.SIZE)] = all_sizes
    features[Feature(source, Measure.PAIRS_IN_ROWS)] = pairs_in_rows
    features[Feature(source, Measure.ROWS)] = all_rows
    features[Feature(source, Measure.PAIRS_OF_ROWS)] = pairs_of_rows
    features[Feature(source, Measure.CALLS)] = len(shapes)
    if cached_pairs and not source.has_grad:
        features[Feature(source, Measure.CACHED_PAIRS)] = cached_pairs
