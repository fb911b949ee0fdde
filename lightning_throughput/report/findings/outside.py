"""Time outside the step: pauses, recompilation, hooks and loggers."""

import numpy as np

from lightning_throughput.engine.records import Part, Phase
from lightning_throughput.report.account import Account
from lightning_throughput.report.findings.advice import words
from lightning_throughput.report.findings.suspect import RANK_WAIT, Claims, Suspect, each_step
from lightning_throughput.report.wording import duration

# A healthy model compiles again once or twice: when a size first changes, and for an epoch's last, smaller batch.
_LEAST_RECOMPILATIONS = 3
_LEAST_SAVES = 2  # the one at the end of a run is no habit

_CAUSES = {"hook": "hook", "progress_bar": "hook", "logger": "logger", "monitor": "logger"}  # by kind of part
_SUBJECTS = {"hook": "The hook ", "progress_bar": "The progress bar's ", "logger": "The logger ", "monitor": "Work at "}


def keeps_recompiling(account: Account) -> bool:
    return account.evidence.timeline.steps_with[Phase.COMPILE] >= _LEAST_RECOMPILATIONS


def recompilation(account: Account, claims: Claims) -> list[Suspect]:
    if not keeps_recompiling(account):
        return []
    steps, seconds = account.evidence.timeline.steps_with[Phase.COMPILE], account.seconds["compile"]
    evidence = f"torch.compile compiled again in {steps:,} steps after warm-up, which took {duration(seconds)}."
    reason = account.evidence.recompile_reason
    if reason:
        evidence += f" The last reason: {reason}."
    if reason is None or "size" in reason or "stride" in reason:
        change = "Pad batches to a few fixed shapes, or compile with dynamic=True."
    else:
        change = "Keep what changes out of the compiled code, or pass it as a tensor. TORCH_LOGS=recompiles shows more."
    usual = steps * account.rates.get("time/step_sec", 0.0)
    return [Suspect("compile", seconds, evidence, change, most_saved=max(seconds - usual, 0.0))]


def pauses(account: Account, claims: Claims) -> list[Suspect]:
    framework, training = account.evidence.framework, duration(account.run.measured.training_seconds)
    seconds = account.seconds["validation"]
    evidence = f"Validation took {duration(seconds)} beside {training} of training."
    suspects = [Suspect("validation", seconds, evidence, words("validate_less", framework))]
    if account.evidence.timeline.steps_with[Phase.CHECKPOINT] >= _LEAST_SAVES:
        seconds = account.seconds["checkpoint"]
        evidence = f"Saving checkpoints took {duration(seconds)} beside {training} of training."
        suspects.append(Suspect("checkpoint", seconds, evidence, words("save_less", framework)))
    return suspects


def hooks(account: Account, claims: Claims) -> list[Suspect]:
    """One for each that costs enough alone, and one for all the rest together."""
    parts = {part: seconds for part, seconds in account.parts.items() if part.kind in _CAUSES}
    least = account.run.measured.training_seconds / 10
    large = [part for part in parts if parts[part] >= least]
    small = sorted((part for part in parts if part not in large), key=parts.__getitem__, reverse=True)
    suspects = []
    for group in [*([part] for part in large), *([small] if small else [])]:
        seconds = sum(parts[part] for part in group)
        who = group[0].name if len(group) == 1 else f"{group[0].name} and {len(group) - 1} more"
        evidence = f"{_SUBJECTS[group[0].kind]}{who} took {each_step(account, seconds)}."
        waited_for = {RANK_WAIT: seconds * _share_that_others_wait_for(account, group[0].phase)}
        suspects.append(
            Suspect(_CAUSES[group[0].kind], seconds, evidence, _change(account, group[0]), claims=waited_for)
        )
    return suspects


def _share_that_others_wait_for(account: Account, phase: Phase) -> float:
    """A logger runs on rank 0 alone. In the mean over ranks, most of its time is then the others' wait."""
    ranks = account.run.ranks
    if ranks is None:
        return 0.0
    seconds = np.array([rank.other_seconds for rank in account.ranks]) if phase is Phase.OTHER else ranks.fetch_seconds
    own = float(seconds[account.evidence.rank])
    return max(1 - float(seconds.mean()) / own, 0.0) if own > 0 else 0.0


def _change(account: Account, part: Part) -> str:
    framework = account.evidence.framework
    if part.kind == "logger":
        return f"{words('log_less', framework)}, or use a logger that writes in the background."
    if part.kind == "monitor":
        return f"{words('log_less', framework)}."
    if part.kind == "progress_bar":
        return words("progress_bar", framework)
    if part.phase is Phase.DATA_WAIT:
        return "This hook runs in the training process. Make it cheaper, or move its work into the data set."
    return "Make that hook cheaper, or do its work less often."
