"""The things that a run counts. A new one is an entry in `BUILT_IN_UNITS`."""

import math
from collections.abc import Iterable
from typing import NamedTuple

# Counts by the name of their unit. NaN is unknown, and stays so through every sum. A unit that does not apply, such as
# frames in a batch of text, is left out.
Counts = dict[str, float]

# Lifetime totals, as logged under `seen/`. None is unknown.
Totals = dict[str, int | float | None]


class Unit(NamedTuple):
    """What is logged of one count."""

    name: str
    has_total: bool = True  # seen/NAME
    has_rate: bool = True  # throughput/NAME_per_sec
    has_device_rate: bool = False  # throughput/device/NAME_per_sec
    has_batch_size: bool = False  # batch/NAME
    # It is counted where the model receives it, so ranks that each run a part of one batch each count their part.
    follows_model: bool = False
    is_whole: bool = True


BUILT_IN_UNITS = (
    Unit("samples", has_device_rate=True, has_batch_size=True),
    Unit("tokens", has_device_rate=True, has_batch_size=True, follows_model=True),
    Unit("padding_tokens", has_rate=False, follows_model=True),
    Unit("loss_tokens", follows_model=True),
    Unit("frames"),
    # Of audio and other float sequences. They serve only to tell the share of padding.
    Unit("time_steps", has_total=False, has_rate=False),
    Unit("padding_time_steps", has_total=False, has_rate=False),
)

RESERVED_NAMES = frozenset({"batches", "flops", *(unit.name for unit in BUILT_IN_UNITS)})


def all_units(user_units: Iterable[str]) -> tuple[Unit, ...]:
    return (*BUILT_IN_UNITS, *(Unit(name, is_whole=False) for name in user_units))


def add_counts(total: Counts, more: Counts) -> None:
    for name, count in more.items():
        total[name] = total.get(name, 0) + count


def padding_fraction(counts: Counts) -> float:
    """Of the tokens or, where there are none, of the time steps of float sequences. NaN if there are neither."""
    for real, padding in (("tokens", "padding_tokens"), ("time_steps", "padding_time_steps")):
        if padding in counts and (positions := counts.get(real, 0) + counts[padding]) > 0:
            return counts[padding] / positions
    return math.nan


def rate_key(unit_name: str) -> str:
    return f"throughput/{unit_name}_per_sec"
