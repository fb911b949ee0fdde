"""Chooses the few layers to probe at every step, from surveys: steps in which all layers were probed."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from lightning_throughput.probes.layers import Layer
from lightning_throughput.probes.probes import Call

# For each layer that is probed, the names under which its inputs are added up: its own, its group's, or both.
ProbeNames = dict[int, tuple[str, ...]]

_MAX_SURVEYS = 16
_MAX_ADDED_GROUPS = 12  # each probe costs a microsecond or two at every call
_MAX_PARTS_WITHOUT_A_GRAPH = 4
# How far a layer's input may stray from a fixed multiple of a probed one. Strides round, so convolutions get more.
_TOLERANCE, _CONVOLUTION_TOLERANCE = 0.005, 0.25

_Sizes = dict[tuple[int, bool], int]  # the elements of each layer's first input, with and without gradients


class Selection:
    """We probe the ends of each part, frozen blocks, layers never called, and those whose inputs follow no other's."""

    def __init__(self, layers: list[Layer]) -> None:
        self._layers = layers
        self._groups: dict[str, list[int]] = defaultdict(list)
        for layer in layers:
            if layer.weights:
                self._groups[layer.group].append(layer.index)
        self._surveys: list[_Sizes] = []
        self._ends: set[int] = set()
        self.never_observed = {layer.index for layer in layers}
        self._added_groups: list[str] = []
        self.names: ProbeNames = self._names()

    def add_survey(self, calls: Sequence[Call], was_observed: bool) -> None:
        """`names` becomes a new object if the selection has changed."""
        sizes: _Sizes = defaultdict(int)
        for call in calls:
            sizes[call.layer, call.has_grad] += math.prod(call.shapes[0]) if call.shapes else 1
        if was_observed:
            self._note_ends(calls)
            self._note_parts_without_a_graph(calls)
        if sizes not in self._surveys:
            self._surveys = [*self._surveys[: _MAX_SURVEYS - 1], dict(sizes)]
            self._add_groups_that_moved()
        if (names := self._names()) != self.names:
            self.names = names

    def _note_ends(self, calls: Sequence[Call]) -> None:
        called = [self._layers[index] for index in dict.fromkeys(call.layer for call in calls)]
        for part in {layer.part for layer in called}:
            new = [layer for layer in called if layer.part == part and layer.index in self.never_observed]
            for kind in ([layer for layer in new if layer.is_outermost], [layer for layer in new if layer.weights]):
                self._ends.update(layer.index for layer in kind[:1] + kind[-1:])
        self.never_observed -= {layer.index for layer in called}

    def _note_parts_without_a_graph(self, calls: Sequence[Call]) -> None:
        """The number of autograd nodes would not tell when such a part begins to be skipped."""
        parts: list[Layer] = []
        for call in calls:
            layer = self._layers[call.layer]
            is_inside = any(f"{layer.name}.".startswith(f"{part.name}.") for part in parts)
            if is_inside or call.passes_gradient_on or (call.has_grad and layer.is_trained):
                continue
            if not layer.weights:
                parts.append(layer)
            if len(parts) == _MAX_PARTS_WITHOUT_A_GRAPH:
                break
        self._ends.update(part.index for part in parts)

    def _add_groups_that_moved(self) -> None:
        if len(self._surveys) < 2:
            return
        probed = [self._series([index]) for index in self._ends]
        probed += [self._series(self._groups[group]) for group in self._added_groups]
        constant = np.ones(len(self._surveys))
        probed += [np.concatenate([constant, 0 * constant]), np.concatenate([0 * constant, constant])]
        for group, members in sorted(self._groups.items(), key=lambda item: -self._weights(item[1])):
            if len(self._added_groups) >= _MAX_ADDED_GROUPS:
                break
            series = self._series(members)
            tolerance = _CONVOLUTION_TOLERANCE if self._layers[members[0]].is_convolution else _TOLERANCE
            if series.any() and not any(_is_multiple(series, other, tolerance) for other in probed):
                self._added_groups.append(group)
                probed.append(series)

    def _weights(self, members: list[int]) -> int:
        return self._layers[members[0]].weights * len(members)

    def _series(self, members: Iterable[int]) -> np.ndarray:
        """The layers' inputs in each survey, first with gradients and then without."""
        return np.array(
            [
                sum([survey.get((index, has_grad), 0) for index in members])
                for has_grad in (True, False)
                for survey in self._surveys
            ]
        )

    def _names(self) -> ProbeNames:
        names: ProbeNames = {index: (self._layers[index].group,) for index in self.never_observed}
        for group in self._added_groups:
            names.update(dict.fromkeys(self._groups[group], (group,)))
        for index in self._ends:
            names[index] = (self._layers[index].name, *names.get(index, ()))
        return names


def _is_multiple(series: np.ndarray, other: np.ndarray, tolerance: float) -> bool:
    if not np.array_equal(series > 0, other > 0):
        return False
    ratios = series[other > 0] / other[other > 0]
    return bool(ratios.max() <= ratios.min() * (1 + tolerance))
