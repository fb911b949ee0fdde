"""Keeps the probes on the layers that matter, as surveys show which those are."""

from collections.abc import Collection, Sequence

import torch

from lightning_throughput._torch import compiler
from lightning_throughput.counting.fields import Path
from lightning_throughput.flops.predict.features import View
from lightning_throughput.patching import Patches
from lightning_throughput.probes.probes import Call, Probes
from lightning_throughput.probes.selection import Selection


class Probing:
    def __init__(self, model: torch.nn.Module, probes: Probes) -> None:
        self._model, self._probes = model, probes
        self._selection = Selection(probes.layers)
        self.view = View(self._selection.names, frozenset())
        self._tapped: Collection[int] = ()
        self._attachment = Patches()
        self._is_attached = False

    def attach(self) -> None:
        if not self._is_attached:
            self._attachment.on_undo(lambda: self._probes.attach_to(()))
            self._attach_selected()
            self._is_attached = True

    def detach(self) -> None:
        self._attachment.undo()
        self._is_attached = False

    def add_survey(self, calls: Sequence[Call], was_observed: bool) -> None:
        self._selection.add_survey(calls, was_observed)

    def select(self, unread: frozenset[Path], tapped: Collection[int]) -> None:
        """After all layers have been probed. `view` becomes a new object if it has changed."""
        if self._selection.names is not self.view.probes or unread != self.view.unread:
            self.view = View(self._selection.names, unread)
        self._tapped = tapped
        self._attach_selected()

    def passed_by(self, layers: frozenset[int], backwards: int) -> bool:
        """Whether the step surely called none of these layers, nor a new one in their place."""
        called = {layer for layer, *_ in self._probes.calls}
        if not layers or called & layers or called & self._selection.never_observed:
            return False
        if backwards and compiler.is_in_use():  # compiled code runs layers without their probes
            return False
        return all(self._probes.layers[index].is_still_in(self._model) for index in layers)

    def _attach_selected(self) -> None:
        self._probes.attach_to([*self.view.probes, *self._tapped])
