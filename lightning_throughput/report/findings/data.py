"""Waiting for the loader."""

from lightning_throughput.engine.records import FIRST_BATCH, Phase
from lightning_throughput.report.account import Account
from lightning_throughput.report.findings.advice import words
from lightning_throughput.report.findings.suspect import Claims, Suspect, each_step
from lightning_throughput.report.wording import duration

# Handing over a ready batch takes about so long, with or without workers. No change to the loader would gain it.
_HANDOVER_SECONDS = 5e-4


def waits(account: Account, claims: Claims) -> list[Suspect]:
    """An epoch's first batch is a cause of its own for as much as it takes longer than the others."""
    steps, epochs = account.run.measured_steps, account.evidence.timeline.steps_with[FIRST_BATCH]
    named = sum(seconds for part, seconds in account.parts.items() if part.phase is Phase.DATA_WAIT)
    first_batches = account.parts.get(FIRST_BATCH, 0.0)
    loading = max(account.seconds["data_wait"] - named, 0.0)
    if account.evidence.framework == "transformers" and not account.evidence.loaders.workers:
        starting = 0.0  # its loader fetches one batch ahead, so the first always takes as long as two
    elif steps > epochs:
        starting = max(first_batches - epochs * loading / (steps - epochs), 0.0)
    else:  # every batch is a first one, and only starting workers tells it from any other
        starting = first_batches if account.evidence.loaders.workers else 0.0
    loading += first_batches - starting

    suspects = []
    if loading > steps * _HANDOVER_SECONDS:
        evidence = f"The device waited for data for {each_step(account, loading)}."
        suspects.append(Suspect("data_wait", loading, evidence, _faster_loading(account)))
    if epochs and starting > steps * _HANDOVER_SECONDS:
        evidence = f"The first batch of each epoch took {duration(starting / epochs)} longer than the others."
        suspects.append(Suspect("data_wait", starting, evidence, _faster_start(account)))
    return suspects


_ROLLOUT = (
    "The loader can reach the model, so its batches look like rollouts, which a worker could not keep on-policy. "
    "Make the rollouts cheaper, such as by running them in batches, or train on each for longer."
)


def _faster_loading(account: Account) -> str:
    loaders, framework = account.evidence.loaders, account.evidence.framework
    if loaders.holds_model:
        return _ROLLOUT
    if loaders.is_custom:
        return "Fetch batches in the background, as a DataLoader with num_workers does, or prepare them beforehand."
    if loaders.workers and loaders.workers >= loaders.cores:
        return (
            f"The loader has {loaders.workers} workers for {loaders.cores} cores, so more help only if they wait for "
            "a disk or a network. Make each sample cheaper, or prepare the samples beforehand."
        )
    now = "" if loaders.workers is None else f" from {loaders.workers}"
    pinned = f" (with {words('pin_memory', framework)})" if account.evidence.runs_behind else ""
    return f"Raise {words('workers', framework)}{now}{pinned}, or prepare the samples beforehand."


def _faster_start(account: Account) -> str:
    loaders, framework = account.evidence.loaders, account.evidence.framework
    if loaders.holds_model:
        return _ROLLOUT
    if loaders.workers and not loaders.has_persistent_workers:
        return f"Set {words('persistent_workers', framework)}, so that workers are not started again for each epoch."
    return f"{words('keep_loader', framework)}, or make epochs longer."
