"""Finds what is worth changing. A new finding is a function in `SUSPECTS`."""

from collections.abc import Callable

from lightning_throughput.report.account import Account
from lightning_throughput.report.data import Finding, Setup
from lightning_throughput.report.findings import data, device, host, outside, ranks, small_batch
from lightning_throughput.report.findings.slowdown import slowdown_suspect
from lightning_throughput.report.findings.suspect import Claims, Suspect

LEAST_GAIN = 0.10
LEAST_STEPS = 10  # measured ones. With fewer, one hiccup of the machine would look like a cause
_MOST_GAIN = 999.0  # where a cause took all of the time

# Without a finding, a run that does less useful work than this has lost much to we know not what.
_LOW_MFU = 0.15
_LEFT_UNEXPLAINED = 0.5  # of the time. Findings that could save more than that have said enough for now

# Each is told what those before it have claimed, so that no second is counted twice.
SUSPECTS: tuple[Callable[[Account, Claims], list[Suspect]], ...] = (
    outside.recompilation,
    outside.pauses,
    outside.hooks,
    data.waits,
    ranks.stragglers,
    ranks.communication,
    host.anomaly_detection,
    host.generation,
    host.synchronisation,
    host.stalls,
    device.waste,
    device.memory_bound,
    small_batch.fixed_costs,
    device.float32,
    device.throttling,
)


def find(account: Account) -> list[Finding]:
    """Largest gain first."""
    seconds = account.seconds
    wall = sum(seconds.values())
    # A long run would not feel these, so gains are reckoned without them.
    steady = wall - seconds["warmup"] - seconds["observation"]
    if not outside.keeps_recompiling(account):
        steady -= seconds["compile"]
    if not steady > 0:
        return []

    findings = []
    claims: Claims = {}

    def consider(suspect: Suspect) -> None:
        saved = suspect.seconds if suspect.most_saved is None else suspect.most_saved
        gain = saved / max(steady - saved, steady / (1 + _MOST_GAIN))
        if gain >= LEAST_GAIN:
            findings.append(Finding(suspect.cause, suspect.seconds / wall, gain, suspect.evidence, suspect.change))
            for pool, claimed in suspect.claims.items():
                claims[pool] = claims.get(pool, 0.0) + claimed

    suspects = SUSPECTS
    if account.run.measured_steps < LEAST_STEPS:
        suspects = (outside.recompilation,)  # which may be why so few steps were measured
    elif slowdown := account.evidence.timeline.slowdown():
        for suspect in slowdown_suspect(slowdown):
            consider(suspect)
        if findings:
            account = account.without(slowdown)
    for examine in suspects:
        for suspect in examine(account, claims):
            consider(suspect)
    return sorted(findings, key=lambda finding: -finding.gain)


def verdict(account: Account, findings: list[Finding], setup: Setup) -> str:
    """What the findings leave unsaid. Empty if they speak for themselves."""
    if account.run.measured_steps < LEAST_STEPS:
        return "" if findings else f"Too short to judge: findings need {LEAST_STEPS} measured steps."
    mfu = account.rates.get("throughput/device/useful_mfu")
    if mfu is None:
        if findings:
            return ""
        return "Nothing stands out, but without MFU we cannot tell how well the device is used."
    # The share of the training time that would be left if every finding gained all that it can.
    left = 1 - sum(finding.gain / (1 + finding.gain) for finding in findings)
    if findings and (left < _LEFT_UNEXPLAINED or mfu >= _LOW_MFU * left):
        return ""
    if mfu >= _LOW_MFU:
        return "Nothing stands out."
    subject = "Even with these changes, most of the peak would be lost" if findings else "Most of the peak is lost"
    if account.shares:
        return f"{subject}, and we cannot say why."
    if setup.flops_source != "observation":
        why = f"with {setup.flops_source}, no step's operators are timed"
    elif account.evidence.profile is None:
        why = "no step's operators were timed"
    else:
        why = "the times of one step's operators did not fit the other steps"
    return f"{subject}, and we cannot say why: {why}."
