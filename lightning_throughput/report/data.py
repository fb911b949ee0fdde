"""What a summary holds."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Setup:
    """What a run ran on, and where its figures came from."""

    device: str  # rank 0's, like the peak
    devices: int
    peak_flops: float | None
    peak_source: str  # "rated", "given" or "measured"
    flops_source: str  # "observation", "flops=" or "flops_per_token="
    precision: str = ""  # as the framework names it, or else the width of most arithmetic


@dataclass(frozen=True)
class Finding:
    """Something that is worth changing."""

    cause: str  # docs/tuning.md lists them
    share: float  # of the run's wall time
    gain: float  # the most that fixing it could add to the speed: 0.25 is 25% faster
    evidence: str
    change: str


@dataclass(frozen=True)
class Cost:
    """A layer without its children, or a kind of operator, in forward and backward of the timed micro-batch."""

    name: str
    share: float | None  # of the time of forward and backward. None if the timed step did not fit the others
    flops: float | None  # None if some work could not be priced
    bytes: float  # of its operators' arguments and results
    mfu: float | None  # while it ran


@dataclass(frozen=True)
class SummaryData:
    """The fields of a `RunSummary`, as its file holds them."""

    setup: Setup
    steps: int
    measured_steps: int
    wall_seconds: float
    totals: dict[str, Any]  # as under `seen/`, over the job's lifetime; None where unknown
    rates: dict[str, float]  # by their logged keys, over all measured steps of this run
    breakdown: dict[str, float]  # shares of the wall time
    findings: list[Finding]
    slowest_rank: int | None = None  # None on one device
    slowest_host: str | None = None
    observed_steps: int = 0
    flops_spread: float = 0.0  # how far an observed step's FLOPs strayed from the fit, as a relative deviation
    notes: list[str] = field(default_factory=list)
    curve: list[dict[str, float]] = field(default_factory=list)
    benchmark: list[dict[str, float]] = field(default_factory=list)
    headline: str = "samples"  # the unit that is shown first
    account: dict[str, float] = field(default_factory=dict)  # shares of the wall time, down to "useful"
    parts: dict[str, dict[str, float]] = field(default_factory=dict)  # of "data_wait" and "other", by name
    compute: dict[str, float] = field(default_factory=dict)  # shares of forward and backward, by kind
    kinds: list[Cost] = field(default_factory=list)
    modules: list[Cost] = field(default_factory=list)  # the most costly first
    verdict: str = ""  # what the findings leave unsaid
    run_id: str = field(default="", compare=False)  # of this part of the run
    is_finished: bool = True  # False while it runs, and if it was killed or failed
    earlier_parts: list[dict[str, Any]] = field(default_factory=list)  # before each resume, as their files held them

    def __post_init__(self) -> None:
        """From a file, costs come as dicts."""
        for name in ("kinds", "modules"):
            costs = [Cost(**cost) if isinstance(cost, dict) else cost for cost in getattr(self, name)]
            object.__setattr__(self, name, costs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from an earlier release lacks the newer fields."""
        type(self).__init__(self, **state)
