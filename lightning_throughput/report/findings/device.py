"""Work that the device could be spared, or could do faster. None of it gains anything while it waits for the host."""

from collections import defaultdict

import numpy as np

from lightning_throughput.hardware.precision import OVER_TF32
from lightning_throughput.profiling.records import MEMORY_BOUND, Operator
from lightning_throughput.report.account import Account
from lightning_throughput.report.breakdown import waste_of
from lightning_throughput.report.findings.advice import words
from lightning_throughput.report.findings.suspect import (
    DEVICE,
    GENERATION,
    LAUNCHING,
    Claims,
    Suspect,
    unclaimed_device,
    unclaimed_launching,
)
from lightning_throughput.report.wording import layer_name

# Of forward and backward. Norms, activations and dropout take up to a half in healthy, uncompiled models.
_MOSTLY_MEMORY_BOUND = 0.6
_MOSTLY_FLOAT32 = 0.5  # of the FLOPs


def waste(account: Account, claims: Claims) -> list[Suspect]:
    on_device = account.passes - account.host
    if account.is_host_bound or not on_device > 0:
        return []
    unclaimed, shares = unclaimed_device(account, claims) / on_device, waste_of(account.run)
    padding, recompute = account.seconds["padding"] * unclaimed, account.seconds["recompute"] * unclaimed
    pack = ", or pack the rows" if "tokens" in account.run.all_steps.counts else ""
    # Shorter rows make the host's work no shorter, but recomputation launches operators too.
    relaunching = unclaimed_launching(account, claims) * shares.recompute
    return [
        Suspect(
            "padding",
            padding,
            f"{account.rates.get('batch/padding_fraction', 0):.0%} of input positions were padding, "
            f"and padding took {account.seconds['padding'] / account.passes:.0%} of forward and backward.",
            f"{words('by_length', account.evidence.framework)} and pad to each batch's longest{pack}.",
            claims={DEVICE: padding},
        ),
        Suspect(
            "recompute",
            recompute,
            f"Activation checkpointing ran {shares.recompute:.0%} of the FLOPs for a second time.",
            "If memory allows, checkpoint fewer layers or use selective checkpointing.",
            most_saved=recompute + relaunching,
            claims={DEVICE: recompute},
        ),
    ]


def memory_bound(account: Account, claims: Claims) -> list[Suspect]:
    shares = account.shares
    if shares is None or account.is_host_bound or not shares.profile.has_flops:
        return []
    if account.evidence.detects_anomalies:  # its checks are such operators
        return []

    def counts(operator: Operator) -> bool:
        is_claimed = operator.is_generation and GENERATION in claims
        return operator.kind == MEMORY_BOUND and not is_claimed and not is_table_gradient(operator)

    share = shares.of_operators(counts)
    if share < _MOSTLY_MEMORY_BOUND:
        return []
    by_layer: dict[str, float] = defaultdict(float)
    for operator, record in shares.profile.records.items():
        if counts(operator):
            by_layer[operator.module] += record.seconds * shares.per_operator_second
    layer = max(by_layer, key=by_layer.__getitem__)
    by_name: dict[str, float] = defaultdict(float)
    for operator, record in shares.profile.records.items():
        if counts(operator) and operator.module == layer:
            by_name[operator.name] += record.seconds
    names = ", ".join(sorted(by_name, key=by_name.__getitem__, reverse=True)[:3])

    if account.evidence.is_compiled:
        change = "Do less elementwise work there, and check with TORCH_LOGS=graph_breaks that all of it is compiled."
    else:
        change = f"{words('compile', account.evidence.framework)}, which fuses such operators, or do fewer of them."
    seconds = min(account.passes * account.real_work * share, unclaimed_device(account, claims))
    launching = min(account.passes * shares.of_launching(counts), unclaimed_launching(account, claims))
    return [
        Suspect(
            "memory_bound",
            seconds + launching,
            f"Memory-bound operators took {share:.0%} of forward and backward, and those in {layer_name(layer)} "
            f"alone {by_layer[layer]:.0%} ({names}).",
            change,
            claims={DEVICE: seconds, LAUNCHING: launching},
        )
    ]


def is_table_gradient(operator: Operator) -> bool:
    """It fills a gradient as large as the whole table, and no compiler can help that."""
    return operator.name in ("embedding_dense_backward", "_embedding_bag_backward", "_embedding_bag_dense_backward")


def float32(account: Account, claims: Claims) -> list[Suspect]:
    share = account.float32_share
    if share <= _MOSTLY_FLOAT32 or account.is_host_bound:
        return []
    speedup = account.float32_speedup
    name = "TF32" if speedup < 2 * OVER_TF32 else "float32"
    on_device = unclaimed_device(account, claims)
    saved = on_device * share * (1 - 1 / speedup)
    saved = min(saved, on_device - (account.useful or 0.0))  # no run beats the peak
    return [
        Suspect(
            "float32",
            on_device * share,
            f"{share:.0%} of the FLOPs ran in {name}, on a GPU whose tensor cores are faster in 16 bits.",
            words("16_bits", account.evidence.framework),
            most_saved=saved,
            claims={DEVICE: saved},
        )
    ]


def throttling(account: Account, claims: Claims) -> list[Suspect]:
    losses = np.nan_to_num([rank.throttle_loss for rank in account.ranks])
    loss, rank = float(losses.max()), int(losses.argmax())
    if loss <= 0 or account.is_host_bound:
        return []
    who = f"rank {rank} on {account.evidence.host_of(rank)}"
    return [
        Suspect(
            "throttling",
            loss * (unclaimed_device(account, claims) + account.seconds["optimizer"] + account.seconds["rank_wait"]),
            f"Thermal or hardware throttling took {loss:.0%} of the clock of {who}.",
            "Check that card's cooling and power supply (nvidia-smi -q -d PERFORMANCE).",
        )
    ]
