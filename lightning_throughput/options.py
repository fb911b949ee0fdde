"""The callback's arguments, checked."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any


@dataclass(frozen=True)
class Options:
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

    def __post_init__(self) -> None:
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
