"""Tells the user, once, what went wrong or cannot be known."""

import logging
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_log = logging.getLogger("lightning_throughput")


class Messages:
    """The warnings of one run on one rank.

    Args:
        warned: The topics that earlier runs have warned of. They go into this run's notes, but are not shown again.
    """

    def __init__(self, warned: set[str] | None = None) -> None:
        self.notes: dict[str, str] = {}  # by topic
        self._warned = set() if warned is None else warned
        self._is_first_rank = True
        self._claim: Callable[[str], bool] = lambda topic: True
        self._held_back: list[str] = []
        self._errors: set[str] = set()

    def share_between_ranks(self, is_first_rank: bool, claim: Callable[[str], bool]) -> None:
        """From now on only rank 0 warns at once. Others wait for `flush`, and keep quiet if a rank has warned by then.

        `claim(topic)` returns True for the first rank that asks.
        """
        self._is_first_rank, self._claim = is_first_rank, claim

    def say(self, topic: str, cause: str) -> None:
        if topic in self.notes:
            return
        self.notes[topic] = f"{topic}: {cause}."
        if topic in self._warned:
            return
        self._warned.add(topic)
        self._held_back.append(topic)
        if self._is_first_rank:
            self.flush()

    def failed(self, what: str, error: Exception) -> None:
        if repr(error) in self._errors:  # one fault may show in several places
            return
        self._errors.add(repr(error))
        self.say(f"{what} failed", f"{error!r}. Training goes on without the figures that need it")

    def attempt(self, what: str, function: Callable[..., T], *args: Any) -> T | None:
        """The function's result, or None and a message if it raises."""
        try:
            return function(*args)
        except Exception as error:
            self.failed(what, error)
            return None

    def flush(self) -> None:
        while self._held_back:
            topic = self._held_back.pop(0)
            if self._claim(topic):
                _warn(self.notes[topic])


def _warn(message: str) -> None:
    try:
        warnings.warn(f"lightning_throughput: {message}", stacklevel=1)
    except Warning:  # the user has made warnings errors, and ours must not end the run
        _log.warning(message)
