"""A cause that may be worth a finding."""

from dataclasses import dataclass, field

from lightning_throughput.report.account import Account
from lightning_throughput.report.wording import duration

# The seconds that findings have claimed so far, of those that several causes may lay claim to.
Claims = dict[str, float]
RANK_WAIT = "rank_wait"
LAUNCHING = "launching"  # the host's time in forward and backward that is spread over the operators
STALLS = "stalls"  # and the rest of it
DEVICE = "device"  # the device's time in forward and backward
GENERATION = "generation"  # the part of the claims on `DEVICE` that is generation


@dataclass(frozen=True)
class Suspect:
    """It becomes a finding, and its claims hold, if it could gain enough."""

    cause: str
    seconds: float
    evidence: str
    change: str
    most_saved: float | None = None  # by default, all of its seconds
    claims: Claims = field(default_factory=dict)


def each_step(account: Account, seconds: float) -> str:
    """As in "12 ms of each 80 ms step"."""
    step = account.rates.get("time/step_sec", 0.0)
    return f"{duration(seconds / account.run.measured_steps)} of each {duration(step)} step"


def unclaimed_launching(account: Account, claims: Claims) -> float:
    seconds = min(account.passes * account.shares.launching, account.host) if account.shares else 0.0
    return max(seconds - claims.get(LAUNCHING, 0.0), 0.0)


def unclaimed_device(account: Account, claims: Claims) -> float:
    return max(account.passes - account.host - claims.get(DEVICE, 0.0), 0.0)
