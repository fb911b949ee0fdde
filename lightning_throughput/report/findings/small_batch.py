"""Costs that a step pays whatever its size: the optimizer, launching operators, reading weights, the loop itself.

A larger batch cuts all of them at once. So they make one finding, named for the one that matters most, whose gain
covers the others.
"""

from collections import defaultdict
from dataclasses import replace

from lightning_throughput.engine.records import Phase
from lightning_throughput.profiling.records import MEMORY_BOUND, Operator
from lightning_throughput.report.account import Account
from lightning_throughput.report.findings.advice import words
from lightning_throughput.report.findings.device import is_table_gradient
from lightning_throughput.report.findings.suspect import (
    DEVICE,
    GENERATION,
    Claims,
    Suspect,
    each_step,
    unclaimed_device,
    unclaimed_launching,
)
from lightning_throughput.report.wording import layer_name, number

# Every run pays each of these, so it is a finding only from this share of the time that is left without data and hooks.
_OPTIMIZER_SHARE, _HOST_SHARE, _SMALL_MATMUL_SHARE = 0.25, 0.3, 0.35

# A matmul with a side shorter than this reads its operands for longer than it multiplies them.
_SHORT_SIDE_ON_CPU, _SHORT_SIDE_ON_GPU = 32, 256

_FUSABLE = ("Adam", "AdamW", "SGD", "Adagrad")


def fixed_costs(account: Account, claims: Claims) -> list[Suspect]:
    optimizer, loop = account.seconds["optimizer"], _loop_seconds(account)
    launching = unclaimed_launching(account, claims)
    if account.shares is None and account.is_host_bound:
        launching = max(unclaimed_device(account, claims) - (account.useful or 0.0), 0.0)
    whole = account.passes + optimizer + loop
    small = _small_matmuls(account, claims)

    candidates = []
    if optimizer > _OPTIMIZER_SHARE * whole:
        candidates.append(_optimizer(account))
    launches_many = launching > _HOST_SHARE * whole or (account.is_host_bound and launching > account.host / 2)
    if launches_many:
        candidates.append(_launching(account, launching))
    if loop > _HOST_SHARE * whole:
        candidates.append(_loop(account, loop))
    if not candidates and small and small.seconds > _SMALL_MATMUL_SHARE * whole:
        candidates.append(small)
    if not candidates:
        return []

    first = max(candidates, key=lambda suspect: suspect.seconds)
    on_device = _fixed_on_device(account, claims, small is not None, launches_many)
    most_saved = optimizer + loop + launching + on_device
    evidence = first.evidence
    if most_saved > 1.25 * first.seconds:
        evidence += " The gain counts the step's other fixed costs too."
    return [replace(first, evidence=evidence, most_saved=most_saved, claims={DEVICE: on_device})]


def _loop_seconds(account: Account) -> float:
    """The part of `other` that has no name."""
    named = sum(seconds for part, seconds in account.parts.items() if part.phase is Phase.OTHER)
    return max(account.seconds["other"] - named, 0.0)


def _fixed_on_device(account: Account, claims: Claims, has_thin_matmuls: bool, has_tiny_operators: bool) -> float:
    """The device's seconds that may not grow with the batch."""
    shares, on_device = account.shares, unclaimed_device(account, claims)
    if shares is None:
        return 0.0
    if has_thin_matmuls and account.useful is not None:
        return max(on_device - account.useful, 0.0)
    if has_thin_matmuls or has_tiny_operators:
        share = shares.of_operators(lambda operator: operator.kind == MEMORY_BOUND or _is_thin(account, operator))
    else:
        share = shares.of_operators(is_table_gradient)
    return min(account.passes * share, on_device)


def _is_thin(account: Account, operator: Operator) -> bool:
    short_side = _SHORT_SIDE_ON_GPU if account.evidence.runs_behind else _SHORT_SIDE_ON_CPU
    return bool(operator.shape) and min(operator.shape) < short_side


def _optimizer(account: Account) -> Suspect:
    seconds, model, framework = account.seconds["optimizer"], account.evidence.model, account.evidence.framework
    evidence = f"The optimizer, with any gradient clipping, took {each_step(account, seconds)}."
    changes = [f"raise {words('batch_size', framework)}"]
    optimizers = account.evidence.optimizers
    if not optimizers or any(map(_could_be_fused, optimizers)):
        changes.append(words("fused", framework) + ("" if optimizers else " if it is not fused yet"))
    if model.embedding_weights > model.weights / 2:
        evidence += f" It updates all {number(model.embedding_weights)} weights of the embeddings, used or not."
        changes.insert(0, "give the embeddings sparse=True and an optimizer such as SparseAdam")
    change = ", or ".join(changes)
    return Suspect("optimizer", seconds, evidence, f"{change[0].upper()}{change[1:]}.")


def _could_be_fused(optimizer: object) -> bool:
    is_fused = getattr(optimizer, "defaults", {}).get("fused")
    return type(optimizer).__name__ in _FUSABLE and not is_fused


def _launching(account: Account, seconds: float) -> Suspect:
    framework, profile = account.evidence.framework, account.evidence.profile
    change = f"Raise {words('batch_size', framework)}"
    if account.evidence.runs_behind:
        change += f", or use CUDA graphs ({words('cuda_graphs', framework)})."
    elif account.evidence.is_compiled:
        change += "."
    else:
        compiling = words("compile", framework)
        change += f", or {compiling[0].lower()}{compiling[1:]}."

    if account.shares is None or profile is None:
        evidence = "The device finished each pass as soon as the host had launched it, so the host sets the pace."
        return Suspect("host", seconds, evidence, change)
    calls = profile.calls * profile.micro_batches
    evidence = f"The host took {each_step(account, seconds)} to launch {calls:,} operators."
    if account.is_host_bound:
        evidence += " The device waits for it, so less work on the device would gain nothing."
    for place, count in profile.calls_by_place.most_common(1):
        if count > profile.calls / 3:
            evidence += f" {count / profile.calls:.0%} of them come from {place}."
            change = (
                "If that line is in a loop, do its work on whole tensors. Or else " + change[0].lower() + change[1:]
            )
    return Suspect("host", seconds, evidence, change)


def _loop(account: Account, seconds: float) -> Suspect:
    framework = account.evidence.framework
    evidence = f"Outside the step, {words('loop', framework)} took {each_step(account, seconds)}."
    change = f"Raise {words('batch_size', framework)}, so that there are fewer steps."
    if framework in ("torch", "fabric"):
        change = "Make the code between the optimizer's step and the next batch cheaper, or raise the batch size."
    return Suspect("host", seconds, evidence, change)


def _small_matmuls(account: Account, claims: Claims) -> Suspect | None:
    """If most of the time in matmuls goes to thin ones. Its seconds are those that they take beyond the peak's."""
    shares, mfu = account.shares, account.rates.get("throughput/device/mfu")
    if shares is None or not shares.profile.flops:
        return None

    def multiplies(operator: Operator) -> bool:
        return operator.kind != MEMORY_BOUND and not (operator.is_generation and GENERATION in claims)

    def is_small(operator: Operator) -> bool:
        return multiplies(operator) and _is_thin(account, operator)

    share = shares.of_operators(is_small)
    if not share > shares.of_operators(multiplies) / 2:
        return None
    records = {operator: record for operator, record in shares.profile.records.items() if is_small(operator)}
    by_shape: dict[tuple[str, tuple[int, ...]], float] = defaultdict(float)
    for operator, record in records.items():
        by_shape[operator.module, operator.shape] += record.seconds
    layer, (rows, inner, columns) = max(by_shape, key=by_shape.__getitem__)
    evidence = f"Thin matmuls, such as {rows} x {inner} by {inner} x {columns} in {layer_name(layer)}, "
    evidence += f"took {share:.0%} of forward and backward"

    lost = 0.0  # without a peak, we cannot tell that they are slow
    if mfu is not None and not account.is_host_bound and not account.float32_share:
        flops = sum(record.flops + record.recomputed_flops for record in records.values())
        at_peak = mfu * account.run.measured.training_seconds * flops / shares.profile.flops
        lost = max(account.passes * share - at_peak, 0.0) * account.real_work
        evidence += f" and ran at {at_peak / (account.passes * share):.0%} of the peak"
    change = f"Raise {words('batch_size', account.evidence.framework)}, or join small matmuls into larger ones."
    return Suspect("small_matmuls", lost, f"{evidence}.", change)
