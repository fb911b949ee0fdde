"""Adds up a timed step's operators by kind and by layer."""

from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter

from lightning_throughput.profiling.records import HOST, KINDS, Operator, OpRecord
from lightning_throughput.report.account import Account
from lightning_throughput.report.data import Cost

_MOST_LAYERS = 256  # keeps the summary's file small. The rest are added up in one row


def compute_shares(account: Account) -> dict[str, float]:
    if account.shares is None:
        return {}
    shares = {cost.name: cost.share or 0.0 for cost in by_kind(account)}
    return {**{kind: shares.get(kind, 0.0) for kind in KINDS}, HOST: account.shares.host}


def by_kind(account: Account) -> list[Cost]:
    return _costs(account, attrgetter("kind"), host_shares=None)


def by_layer(account: Account) -> list[Cost]:
    """A layer's share includes the host's time in it."""
    host_shares: dict[str, float] = defaultdict(float)
    if account.shares:
        profile = account.shares.profile
        per_call = account.shares.launching / profile.calls
        for operator, record in profile.records.items():
            host_shares[operator.module] += record.calls * per_call
        for stall, share in account.shares.stalls.items():
            host_shares[stall.module] += share
    costs = _costs(account, attrgetter("module"), host_shares)
    if len(costs) > _MOST_LAYERS:
        costs[_MOST_LAYERS - 1 :] = [_the_rest(costs[_MOST_LAYERS - 1 :])]
    return costs


def _costs(account: Account, name_of: Callable[[Operator], str], host_shares: dict[str, float] | None) -> list[Cost]:
    """The most costly first."""
    profile, shares = account.evidence.profile, account.shares
    if profile is None:
        return []
    host_shares = host_shares or {}
    sums = {name: OpRecord() for name in host_shares}
    for operator, record in profile.records.items():
        total = sums.setdefault(name_of(operator), OpRecord())
        total.flops += record.flops
        total.bytes += record.bytes
        total.seconds += record.seconds

    costs = []
    for name, total in sums.items():
        share = mfu = None
        if shares:
            share = total.seconds * shares.per_operator_second + host_shares.get(name, 0.0)
            mfu = _mfu(account, total.flops / profile.flops, share) if profile.flops else None
        costs.append(Cost(name, share, total.flops if profile.has_flops else None, total.bytes, mfu))
    return sorted(costs, key=lambda cost: (cost.share or 0.0, cost.flops or 0.0, cost.bytes), reverse=True)


def _mfu(account: Account, share_of_flops: float, share_of_time: float) -> float | None:
    mfu, seconds = account.rates.get("throughput/device/mfu"), account.passes * share_of_time
    if mfu is None or not seconds > 0:
        return None
    return mfu * account.run.measured.training_seconds * share_of_flops / seconds


def _the_rest(costs: list[Cost]) -> Cost:
    return Cost(
        name=f"({len(costs)} more)",
        share=None if costs[0].share is None else sum(cost.share or 0.0 for cost in costs),
        flops=None if costs[0].flops is None else sum(cost.flops or 0.0 for cost in costs),
        bytes=sum(cost.bytes for cost in costs),
        mfu=None,
    )
