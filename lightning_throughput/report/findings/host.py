"""Causes inside the step that have a place in the user's code."""

from lightning_throughput.profiling.records import Stall
from lightning_throughput.report.account import Account
from lightning_throughput.report.findings.advice import words
from lightning_throughput.report.findings.suspect import (
    DEVICE,
    GENERATION,
    LAUNCHING,
    STALLS,
    Claims,
    Suspect,
    each_step,
    unclaimed_launching,
)
from lightning_throughput.report.wording import layer_name

# The device stands idle from the end of a sync until the next launch reaches it: a copy, a wake-up and a launch.
_SYNC_SECONDS = 3e-5
_PLACES_SHOWN = 2

_ANOMALY_CHECKS = {"isnan", "_is_any_true", "any", "ne", "_local_scalar_dense"}


def anomaly_detection(account: Account, claims: Claims) -> list[Suspect]:
    """It records a traceback for each operator going forward, and checks each gradient for NaN."""
    if not account.evidence.detects_anomalies:
        return []
    if account.shares:
        checks = account.passes * account.shares.of_operators(lambda operator: operator.name in _ANOMALY_CHECKS)
        seconds = account.host + checks
        # Tracebacks push all else out of the caches, so the small operators between them are slower too.
        most_saved = account.host + max(account.memory_bound, checks)
        cost = f"With it, the host and its checks took {each_step(account, seconds)}."
    else:
        checks = seconds = most_saved = max(account.passes - (account.useful or 0.0), 0.0)
        cost = "It can make a step many times as slow."
    return [
        Suspect(
            "host",
            seconds,
            f"Autograd's anomaly detection (detect_anomaly) is on. {cost}",
            words("anomaly", account.evidence.framework),
            most_saved,
            claims={LAUNCHING: account.host, STALLS: account.host, DEVICE: checks},
        )
    ]


def generation(account: Account, claims: Claims) -> list[Suspect]:
    shares = account.shares
    if shares is None or STALLS in claims:
        return []
    on_device = account.passes * shares.of_operators(lambda operator: operator.is_generation)
    launching = account.passes * shares.of_launching(lambda operator: operator.is_generation)
    stalled = account.passes * sum(share for stall, share in shares.stalls.items() if stall.is_generation)
    seconds = on_device + launching + stalled
    return [
        Suspect(
            "generation",
            seconds,
            f"Generating without gradients took {each_step(account, seconds)}.",
            "Generate for several steps in one large batch, use the key-value cache, shorten the completions, "
            "or hand generation to an inference engine.",
            claims={LAUNCHING: launching, DEVICE: on_device, GENERATION: on_device},
        )
    ]


def synchronisation(account: Account, claims: Claims) -> list[Suspect]:
    """A sync costs the time in which the host could have run ahead, while the device still had work."""
    shares = account.shares
    if shares is None or not shares.profile.syncs or not account.evidence.runs_behind or account.is_host_bound:
        return []
    profile, syncs = shares.profile, shares.profile.syncs.total()
    before_last = profile.seconds_before_last_sync * shares.per_operator_second
    from_last_step = (1 - account.kept_up) * (1 - shares.host)
    latency = syncs * profile.micro_batches * account.run.measured_steps * _SYNC_SECONDS
    could_overlap = account.passes * max(before_last, from_last_step) + latency
    seconds = min(unclaimed_launching(account, claims), could_overlap)

    places = [
        f"{what} at {place or 'an unknown line'}" + (f" ({count:,} times)" if count > 1 else "")
        for (what, place), count in profile.syncs.most_common(_PLACES_SHOWN)
    ]
    if len(profile.syncs) > _PLACES_SHOWN:
        places.append(f"{len(profile.syncs) - _PLACES_SHOWN} more places")
    return [
        Suspect(
            "sync",
            seconds,
            f"The host stops for the device at {' and '.join(places)}. "
            f"The device then stood idle for {each_step(account, seconds)}.",
            "Keep values on the device: add them up as tensors and read them once, and use torch.where or a "
            "multiplication in place of a boolean index.",
            claims={LAUNCHING: seconds},
        )
    ]


def stalls(account: Account, claims: Claims) -> list[Suspect]:
    if account.shares is None or STALLS in claims:
        return []
    shares = account.shares.stalls
    if GENERATION in claims:
        shares = {stall: share for stall, share in shares.items() if not stall.is_generation}
    if not shares:
        return []
    seconds, longest = account.passes * sum(shares.values()), max(shares, key=shares.__getitem__)
    how_much = "mostly" if shares[longest] > sum(shares.values()) / 2 else "for longest"
    return [
        Suspect(
            "host",
            seconds,
            f"Python ran with no operator for {each_step(account, seconds)}, {how_much} {_where(longest)}.",
            "Make that code cheaper, do it with tensors, or move it out of the step, into the data set.",
            claims={STALLS: seconds},
        )
    ]


def _where(stall: Stall) -> str:
    layer = layer_name(stall.module)
    if stall.after and stall.before and stall.after != stall.before:
        return f"in {layer}, between {stall.after} and {stall.before}"
    if stall.before:
        return f"in {layer}, {'at' if stall.after else 'before'} {stall.before}"
    return f"in {layer}, after {stall.after}" if stall.after else f"in {layer}"
