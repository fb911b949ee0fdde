"""The callback's arguments, checked."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from lightning_throughput.units import BUILT_IN_UNITS, RESERVED_NAMES

_UNITS_WITH_TOTALS = [unit.name for unit in BUILT_IN_UNITS if unit.has_total]


@dataclass(frozen=True)
class Options:
    """See `ThroughputMFUCallback` for what each one means."""

    count: Callable[[Any], Any] | None = None
    flops: Callable[[Any], Any] | None = None
    flops_per_token: float | None = None
    peak_flops: float | str | None = None
    ignore_index: int = -100
    pad_token_id: int | None = None
    log_every_n_steps: int | None = None
    window: int = 1
    benchmark_steps: int | None = None
    verbose: bool = True
    units: Mapping[str, Callable[[Any], Any] | None] | None = None
    stop_at: Mapping[str, float] | None = None

    def __post_init__(self) -> None:
        if self.units is not None:
            _check_units(self.units)
        if self.stop_at is not None:
            _check_budgets(self.stop_at, ["batches", *_UNITS_WITH_TOTALS, "flops", *(self.units or ())])
        for name, result in (("count", "BatchCounts"), ("flops", "its FLOPs")):
            if (value := getattr(self, name)) is not None and not callable(value):
                raise TypeError(f"{name} must be a function from a batch to {result}, not {value!r}")
        if self.flops is not None and self.flops_per_token is not None:
            raise ValueError("pass flops or flops_per_token, not both")
        if self.flops_per_token is not None:
            _check_positive("flops_per_token", self.flops_per_token)
        if isinstance(self.peak_flops, str):
            if self.peak_flops != "measure":
                raise ValueError(f'peak_flops must be a number of FLOP/s or "measure", not {self.peak_flops!r}')
        elif self.peak_flops is not None:
            _check_positive("peak_flops", self.peak_flops, unit=" of FLOP/s")
            if self.peak_flops < 1e6:
                raise ValueError(
                    f"peak_flops is in FLOP/s, and {self.peak_flops} is too small for any device. "
                    f"For {self.peak_flops} TFLOP/s, pass {self.peak_flops}e12"
                )
        check_integer("ignore_index", self.ignore_index)
        check_integer("window", self.window, least=1)
        for name, least in (("pad_token_id", None), ("log_every_n_steps", 1), ("benchmark_steps", 1)):
            if (value := getattr(self, name)) is not None:
                check_integer(name, value, least)
        if not isinstance(self.verbose, int):
            raise TypeError(f"verbose must be True or False, not {self.verbose!r}")

    @property
    def flops_source(self) -> str:
        if self.flops:
            return "flops="
        return "flops_per_token=" if self.flops_per_token else "observation"


def _check_units(units: Any) -> None:
    if not isinstance(units, Mapping):
        raise TypeError(f"units must be a dict from a name to a function of the batch, or to None, not {units!r}")
    for name, function in units.items():
        # The name becomes part of a key in every logger, and some allow no more than this.
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
            raise ValueError(f"a unit's name must be a letter followed by letters, digits or underscores, not {name!r}")
        if name in RESERVED_NAMES:
            raise ValueError(
                f"{name!r} is counted already, so a unit needs another name. To replace a count, pass count= or "
                'return it from training_step under "throughput"'
            )
        if function is not None and not callable(function):
            raise TypeError(f"units[{name!r}] must be a function of the batch, or None, not {function!r}")


def _check_budgets(stop_at: Any, names: list[str]) -> None:
    if not isinstance(stop_at, Mapping):
        raise TypeError(f'stop_at must be a dict such as {{"tokens": 2e9}}, not {stop_at!r}')
    for name, limit in stop_at.items():
        if name not in names:
            raise ValueError(f"stop_at cannot count {name!r}. Its keys may be {', '.join(names)}")
        _check_positive(f"stop_at[{name!r}]", limit)


def check_integer(name: str, value: Any, least: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if least is not None and int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")


def _check_positive(name: str, value: Any, unit: str = "") -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number{unit}, not {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive, finite number{unit}, not {value}")
