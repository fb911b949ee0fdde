"""How many of a batch's frames reach the model, since the step may cut or thin out its clips."""

import math
from collections.abc import Mapping, Sequence

from lightning_throughput.counting.fields import Field
from lightning_throughput.probes.layers import Layer
from lightning_throughput.probes.probes import PlainCall, Probes

_RGB, _GREY = 3, 1


class ReceivedFrames:
    def __init__(self) -> None:
        self.layer: int | None = None  # which receives the video, and so needs a probe
        self._channels = _RGB
        self._probes: Probes | None = None

    def learn(self, fields: list[Field], called: Mapping[int, Layer], probes: Probes) -> None:
        self._probes = probes
        has_colour = any(field.ndim >= 4 and _RGB in field.shape[1:] for field in fields)
        for channels in (_RGB, _GREY) if has_colour else (_GREY,):
            self._channels = channels
            self.layer = _layer_that_takes_frames(called, _pictures_by_layer(probes.calls, channels))
            if self.layer is not None:
                return

    def at_most(self) -> float:
        """In this step. Several views of one clip count as that clip at most, so this is only a limit."""
        if self._probes is None or self.layer is None:
            return math.inf
        return _pictures_by_layer(self._probes.calls, self._channels).get(self.layer, math.inf)


def _layer_that_takes_frames(called: Mapping[int, Layer], pictures: dict[int, int]) -> int | None:
    """Of an observed step's layers, the one that got most pictures. None unless pictures went into the first ones."""
    for index, layer in called.items():
        if pictures.get(index):
            return max(pictures, key=pictures.__getitem__)
        if layer.weights:
            break
    return None


def _pictures_by_layer(calls: Sequence[PlainCall], channels: int) -> dict[int, int]:
    pictures: dict[int, int] = {}
    for layer, _, shapes, _ in calls:
        if shapes and (count := _pictures(shapes[0], channels)):
            pictures[layer] = pictures.get(layer, 0) + count
    return pictures


def _pictures(shape: tuple[int, ...], channels: int) -> int:
    """In a batch of clips or of pictures, with the channels on any axis."""
    if len(shape) < 4:
        return 0
    if channels in shape[1:-2]:
        return math.prod(shape[:-2]) // channels
    return math.prod(shape[:-3]) if shape[-1] == channels else 0
