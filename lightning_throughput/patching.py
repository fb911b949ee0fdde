"""Temporary changes to objects that are not ours. None of them reaches a pickle, a deep copy or a forked child."""

import operator
import os
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

_MISSING = object()


class Wrapper(partial):
    """Stands in for a function. Pickled or deep-copied, it turns back into what it replaced."""

    replaced: Any
    method: tuple[Any, str] | None = None  # the instance and name, if what it replaced came from the class

    def __reduce__(self) -> tuple[Any, ...]:
        if self.method:  # a decorated method may not know its own name, and then cannot be pickled
            return getattr, self.method
        return operator.getitem, ([self.replaced], 0)


def make_wrapper(around: Callable[..., Any], original: Any, replaced: Any) -> Wrapper:
    wrapper = Wrapper(around, original)
    wrapper.replaced = replaced
    return wrapper


class Patches:
    """A set of changes that are undone together, newest first."""

    def __init__(self) -> None:
        self._undo_steps: list[Callable[[], Any]] = []

    def on_undo(self, step: Callable[[], Any]) -> None:
        self._undo_steps.append(step)
        _in_force[self] = None

    def wrap(self, instance: Any, name: str, around: Callable[..., Any]) -> None:
        """Send calls of `instance.name` to `around(original, *args, **kwargs)`."""
        self.divert(instance, name, partial(around, getattr(instance, name)))

    def divert(self, instance: Any, name: str, function: Callable[..., Any]) -> None:
        """Send calls of `instance.name` to `function(*args, **kwargs)`."""
        wrapper = Wrapper(function)
        wrapper.replaced = getattr(instance, name)
        if name not in vars(instance):
            wrapper.method = instance, name
        self.replace(instance, name, wrapper)

    def replace(self, owner: Any, name: str, value: Any) -> None:
        before = vars(owner).get(name, _MISSING)
        setattr(owner, name, value)
        self.on_undo(partial(_restore, owner, name, value, before))

    def undo(self) -> None:
        while self._undo_steps:
            self._undo_steps.pop()()
        _in_force.pop(self, None)


def _restore(owner: Any, name: str, ours: Any, before: Any) -> None:
    if vars(owner).get(name) is not ours:
        return  # someone has put their own there since, and it is theirs to remove
    if before is _MISSING:
        delattr(owner, name)
    else:
        setattr(owner, name, before)


class SharedPatches:
    """Process-wide changes that several threads need at once. They last until the last user is done."""

    def __init__(self, apply: Callable[[Patches], None]) -> None:
        self._apply = apply
        self._patches = Patches()
        self._users: set[Patches] = set()

    def keep_for(self, user: Patches) -> None:
        """The changes stay in force at least until `user` is undone."""
        with _lock:
            is_first = not self._users
            self._users.add(user)
            user.on_undo(partial(self._release, user))
            if is_first:
                self._apply(self._patches)

    def _release(self, user: Patches) -> None:
        with _lock:
            self._users.discard(user)
            if not self._users:
                self._patches.undo()


_in_force: dict[Patches, None] = {}  # a set that keeps its order
_lock = threading.Lock()


def _undo_all_in_child() -> None:
    """A DataLoader's worker may be forked in the middle of a step, and would stay observed for life."""
    global _lock
    _lock = threading.Lock()  # another thread may have held it, and no other thread survives a fork
    for patches in reversed(list(_in_force)):
        patches.undo()


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(after_in_child=_undo_all_in_child)
