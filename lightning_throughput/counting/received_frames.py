"""How many of a batch's frames reach the model, since the step may cut or thin out its clips."""

import math
from collections.abc import Mapping, Sequence

from lightning_throughput.counting.fields import Field
from lightning_throughput.probes.layers import Layer
from lightning_throughput.probes.probes import PlainCall, Probes

_RGB = 3


class ReceivedFrames:
    def __init__(self) -> None:
        self.layer: int | None = None  # which receives the video, and so needs a probe
        self._probes: Probes | None = None

    def learn(self, fields: list[Field], called: Mapping[int, Layer], probes: Probes) -> None:
        self.layer, self._probes = _layer_that_takes_frames(fields, called, probes.calls), probes

    def at_most(self) -> float:
        """In this step. Several views of one clip count as that clip at most, so this is only a limit."""
        if self._probes is None or self.layer is None:
            return math.inf
        return _pictures_by_layer(self._probes.calls).get(self.layer, math.inf)


def _layer_that_takes_frames(
    fields: list[Field], called: Mapping[int, Layer], calls: Sequence[PlainCall]
) -> int | None:
    """Of an observed step's layers, the one that got most pictures. None unless pictures went into the first ones."""
    if not any(field.ndim >= 4 and _RGB in field.shape[1:] for field in fields):
        return None
    pictures = _pictures_by_layer(calls)
    for index, layer in called.items():
        if pictures.get(index):
            return max(pictures, key=pictures.__getitem__)
        if layer.weights:
            break
    return None


def _pictures_by_layer(calls: Sequence[PlainCall]) -> dict[int, int]:
    pictures: dict[int, int] = {}
    for layer, _, shapes, _ in calls:
        if shapes and (count := _pictures(shapes[0])):
            pictures[layer] = pictures.get(layer, 0) + count
    return pictures


def _pictures(shape: tuple[int, ...]) -> int:
    """In a batch of clips or of pictures, with the channels on any axis."""
    if len(shape) < 4:
        return 0
    if _RGB in shape[1:-2]:
        return math.prod(shape[:-2]) // _RGB
    return math.prod(shape[:-3]) if shape[-1] == _RGB else 0
