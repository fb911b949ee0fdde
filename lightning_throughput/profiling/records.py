"""What a timed step leaves behind: plain numbers and names."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

# The kinds of operator. A run's time in forward and backward is theirs, or the host's.
MATMUL, ATTENTION, CONVOLUTION, MEMORY_BOUND = "matmul", "attention", "convolution", "memory_bound"
KINDS = (MATMUL, ATTENTION, CONVOLUTION, MEMORY_BOUND)
HOST = "host"

# The rows for work that belongs to no layer.
LOSS, STEP = "(loss)", "(step)"


class Origin(NamedTuple):
    """Where in the user's program something ran."""

    module: str = STEP  # repeated layers share a name, such as layers.*.mlp
    place: str | None = None  # file and line
    is_generation: bool = False


class Operator(NamedTuple):
    """What the calls of one `OpRecord` have in common."""

    name: str
    kind: str
    module: str
    is_backward: bool = False
    is_generation: bool = False
    is_compiled: bool = False  # a whole graph, whose kind is that of most of its FLOPs
    shape: tuple[int, ...] = ()  # a matmul's m, k and n


@dataclass
class OpRecord:
    """The calls of one operator from one layer in one pass."""

    calls: int = 0
    flops: float = 0.0
    recomputed_flops: float = 0.0
    bytes: float = 0.0  # of its arguments and results
    seconds: float = 0.0  # on the device, without the cost of launching it


class Stall(NamedTuple):
    """A long stretch of Python between two operators."""

    module: str
    after: str | None  # file and line
    before: str | None
    is_generation: bool


@dataclass
class Profile:
    """Forward and backward of one micro-batch."""

    records: dict[Operator, OpRecord] = field(default_factory=lambda: defaultdict(OpRecord))
    stalls: dict[Stall, float] = field(default_factory=lambda: defaultdict(float))  # seconds
    calls_by_place: Counter[str] = field(default_factory=Counter)
    syncs: Counter[tuple[str, str | None]] = field(default_factory=Counter)  # by what it was, and its place
    seconds_before_last_sync: float = 0.0  # of operators
    host_seconds: float = 0.0  # at most, between the operators and in launching them
    collectives: int = 0
    collective_seconds: float = 0.0
    clock_resolves_operators: bool = False  # one that is too coarse gives each of them no time at all
    micro_batches: int = 1  # in a step, of which this was the last
    has_flops: bool = True  # False if some work could not be priced

    @property
    def calls(self) -> int:
        return sum(record.calls for record in self.records.values())

    @property
    def flops(self) -> float:
        return sum(record.flops for record in self.records.values())

    @property
    def operator_seconds(self) -> float:
        return sum(record.seconds for record in self.records.values())
