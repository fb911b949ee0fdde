"""Sampling, or a teacher, may run in one step of many. So its first calls are observed as they come."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lightning_throughput._torch import dispatch
from lightning_throughput.flops.predict.features import StepShape
from lightning_throughput.flops.trace.observer import Observer
from lightning_throughput.messages import Messages
from lightning_throughput.patching import Patches
from lightning_throughput.probes.probes import Call, PlainCall, Probes


class NewWork:
    """The calls without gradients that are observed in the middle of one ordinary step."""

    def __init__(self, model: torch.nn.Module, probes: Probes, watching: Patches, messages: Messages) -> None:
        self.observer = Observer(model)
        self._probes, self._watching, self._messages = probes, watching, messages
        self._calls: list[PlainCall] = []

    @property
    def shape(self) -> StepShape:
        return StepShape(tuple(map(Call._make, self._calls)), is_whole=False)

    @contextmanager
    def observing(self) -> Iterator[None]:
        first_call = len(self._probes.calls)
        try:
            self._messages.attempt("Observing FLOPs", dispatch.watch, self.observer, self._watching)
            yield
        finally:
            self._watching.undo()
            self._calls += self._probes.calls[first_call:]
