"""Lightning brackets all that it does with `trainer.profiler.profile(name)`. We put contexts of our own there."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ContextDecorator, contextmanager, nullcontext
from typing import Any

from lightning_throughput.engine.records import Phase
from lightning_throughput.engine.tracker import StepTracker
from lightning_throughput.messages import Messages
from lightning_throughput.patching import Patches

Context = AbstractContextManager[Any]

# As in "[Callback]ModelCheckpoint{'monitor': None}.on_train_batch_end".
_HOOK = re.compile(r"\[(Callback|LightningModule|LightningDataModule)\](.*)\.(\w+)", re.DOTALL)

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
# The modules in which Lightning defines the hooks that do nothing, or only what it would do anyway.
_DEFAULTS = (".callbacks.callback", ".core.hooks", ".core.module", ".core.datamodule")

_MOST_ACTIONS = 1024  # a user may name a new one in every step


class _Nothing:
    """As `nullcontext`, but it runs no Python: `str.format` takes any arguments, and this one returns ""."""

    __enter__ = __exit__ = "".format


class _UsersAction(nullcontext[str], ContextDecorator):
    """All that the default profiler gives a user: the action's name, and a decorator."""


class _Contexts(dict[str, Context]):
    """By action. Lightning asks for some twenty at every step, and a dict is quicker than `lru_cache`."""

    def __init__(self, new_context: Callable[[str], Context]) -> None:
        self._new_context = new_context

    def __missing__(self, action_name: str) -> Context:
        context = self._new_context(action_name)
        if len(self) < _MOST_ACTIONS:
            self[action_name] = context
        return context


NOTHING: Any = _Nothing()


def is_profiling(trainer: Any) -> bool:
    return type(trainer.profiler).__name__ != "PassThroughProfiler"


def follow_actions(
    trainer: Any, own: Mapping[str, Context], tracker: StepTracker, messages: Messages, patches: Patches
) -> None:
    """The actions in `own` run in those contexts, and each hook that someone has written is timed by name."""

    def new_context(action_name: str) -> Context:
        if action_name in own:
            return own[action_name]
        if not action_name.startswith("["):
            return _UsersAction(action_name)
        return messages.attempt("Naming the hooks", _section_for, action_name, trainer, tracker) or NOTHING

    context_for = _Contexts(new_context).__getitem__

    @contextmanager
    def with_profiler(profile: Callable[[str], Context], action_name: str) -> Iterator[Any]:
        with profile(action_name) as result, context_for(action_name):
            yield result

    if is_profiling(trainer):
        patches.wrap(trainer.profiler, "profile", with_profiler)
    else:  # the default profiler does nothing, but slowly. Skipping it pays for some of our own time
        patches.divert(trainer.profiler, "profile", context_for)


def _section_for(action_name: str, trainer: Any, tracker: StepTracker) -> Context | None:
    """None unless someone has written the hook: a step has some twenty, and timing costs two marks each."""
    match = _HOOK.fullmatch(action_name)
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
    return tracker.section(kind, f"{type(owners[0]).__name__}.{hook}", phase)


def _is_ours(owner: Any) -> bool:
    return any(cls.__name__ == "ThroughputMFUCallback" for cls in type(owner).__mro__)


def _has_written(owner: Any, hook: str) -> bool:
    home = getattr(getattr(owner, hook, None), "__module__", None) or ""
    return not (home.startswith(("lightning.", "pytorch_lightning.")) and home.endswith(_DEFAULTS))
