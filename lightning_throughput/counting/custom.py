"""The user's own counts: from `count=`, `units=` and `flops=`, and those that a step returns."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_throughput.counting import snapshot
from lightning_throughput.messages import Messages
from lightning_throughput.options import Options
from lightning_throughput.units import Counts

Count = int | float | torch.Tensor


class BatchCounts(NamedTuple):
    """The size of one batch on one rank. A count may be a tensor on the device: it is not read until a log step."""

    samples: Count
    tokens: Count | None = None
    padding_tokens: Count | None = None
    loss_tokens: Count | None = None
    frames: Count | None = None


class CustomCounts:
    """Takes values by name, without waiting for a device. A bad one costs its own count and one message."""

    def __init__(self, options: Options, user_units: Sequence[str], messages: Messages) -> None:
        self._options, self._messages = options, messages
        self._names = {*BatchCounts._fields, *user_units}
        own_units = {name: function for name, function in (options.units or {}).items() if name in user_units}
        self._functions = {name: function for name, function in own_units.items() if function}
        self._never_given = [name for name, function in own_units.items() if function is None]
        self.reads_batches = bool(options.count or options.flops or self._functions)

    def from_batch(self, batch: Any) -> dict[str, Any]:
        values = self._from_count_function(batch) if self._options.count else {}
        if self._options.flops:
            values["flops"] = self._call("flops=", self._options.flops, batch)
        for name, function in self._functions.items():
            values[name] = self._call(f"units[{name!r}]", function, batch)
        return values

    def from_step(self, counts: Any) -> dict[str, Any]:
        if not isinstance(counts, Mapping):
            self._messages.say("The step's counts are ignored", f"they must be a dict by name, not {counts!r:.60}")
            return {}
        values = {}
        for name, value in counts.items():
            if name not in self._names:
                self._messages.say(f"{name!r} is not counted", f"declare it, as in units={{{name!r}: None}}")
                continue
            if name in self._never_given:
                self._never_given.remove(name)
            try:
                values[name] = _taken(value)
            except Exception as error:
                values[name] = math.nan
                self._messages.failed(f"Counting {name}", error)
        return values

    def as_numbers(self, values: dict[str, Any]) -> Counts:
        """Once the device has run the step."""
        counts = {}
        for name, value in values.items():
            try:
                counts[name] = _checked(snapshot.as_array(value).item()) if isinstance(value, torch.Tensor) else value
            except Exception as error:
                counts[name] = math.nan
                self._messages.failed(f"Counting {name}", error)
        return counts

    def report_units_never_given(self) -> None:
        for name in self._never_given:
            self._messages.say(f"{name!r} is not counted", "it has no function in units=, and no step gave it")

    def _from_count_function(self, batch: Any) -> dict[str, Any]:
        try:
            counts = self._options.count(batch)  # type: ignore[misc]
            if not isinstance(counts, BatchCounts):
                raise TypeError(f"it must return BatchCounts, not {type(counts).__name__}")
            return {name: _taken(value) for name, value in counts._asdict().items() if value is not None}
        except Exception as error:
            self._messages.failed("The function given as count=", error)
            return dict.fromkeys(BatchCounts._fields, math.nan)

    def _call(self, argument: str, function: Callable[[Any], Any], batch: Any) -> Any:
        try:
            return _taken(function(batch))
        except Exception as error:
            self._messages.failed(f"The function given as {argument}", error)
            return math.nan


def _taken(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and not value.is_cpu:
        return snapshot.take(value.reshape(()))
    return _checked(value.item() if isinstance(value, (torch.Tensor, np.ndarray, np.generic)) else value)


def _checked(number: Any) -> float:
    if not isinstance(number, Real) or not 0 <= float(number) < math.inf:
        raise ValueError(f"it gave {number!r:.60}, where a number of zero or more is needed")
    return number if isinstance(number, int) else float(number)
