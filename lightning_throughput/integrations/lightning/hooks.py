"""Names the hooks that Lightning brackets with its profiler, so that their time can be told from Lightning's own."""

import re
from contextlib import AbstractContextManager
from typing import Any

from lightning_throughput.engine.monitor import Monitor
from lightning_throughput.engine.records import Phase

# As in "[Callback]ModelCheckpoint{'monitor': None}.on_train_batch_end".
_ACTION = re.compile(r"\[(Callback|LightningModule|LightningDataModule)\](.*)\.(\w+)", re.DOTALL)

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
# The modules in which Lightning defines the hooks that do nothing, or only what it would do anyway.
_DEFAULTS = (".callbacks.callback", ".core.hooks", ".core.module", ".core.datamodule")


def section_for(action_name: str, trainer: Any, monitor: Monitor) -> AbstractContextManager[None] | None:
    """None unless someone has written the hook: a step has some twenty, and timing costs two marks each."""
    match = _ACTION.fullmatch(action_name)
    if match is None:
        return None
    role, key, hook = match.groups()
    if not (hook.startswith("on_") or hook in _TRANSFER_HOOKS or hook == "lr_scheduler_step"):
        return None  # such as `backward` and `optimizer_step`, which are the step itself
    if role == "Callback":
        owners = [callback for callback in trainer.callbacks if callback.state_key == key]
    else:
        owners = [trainer.lightning_module if role == "LightningModule" else trainer.datamodule]
    if any(map(_is_ours, owners)):
        return None  # our own hooks change the phase
    owners = [owner for owner in owners if _has_written(owner, hook)]
    if not owners:
        return None
    kind = "progress_bar" if owners[0] is trainer.progress_bar_callback else "hook"
    phase = Phase.DATA_WAIT if hook in _TRANSFER_HOOKS else Phase.OTHER
    return monitor.section(kind, f"{type(owners[0]).__name__}.{hook}", phase)


def _is_ours(owner: Any) -> bool:
    return any(cls.__name__ == "ThroughputMFUCallback" for cls in type(owner).__mro__)


def _has_written(owner: Any, hook: str) -> bool:
    home = getattr(getattr(owner, hook, None), "__module__", None) or ""
    return not (home.startswith(("lightning.", "pytorch_lightning.")) and home.endswith(_DEFAULTS))
