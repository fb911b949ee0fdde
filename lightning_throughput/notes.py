"""Says each thing that went wrong, or cannot be known, once."""

import logging
import warnings
from collections.abc import Callable

_log = logging.getLogger("lightning_throughput")


class Notes:
    """`claim(topic)` tells whether no other rank has spoken on a topic. Only rank 0 speaks at once: the others wait
    for `flush`, after a collective, so that what every rank has to say is said by rank 0 alone.
    """

    def __init__(
        self, said: dict[str, str], speaks_first: bool = True, claim: Callable[[str], bool] = lambda topic: True
    ) -> None:
        self.said = said
        self._speaks_first, self._claim = speaks_first, claim
        self._waiting: list[str] = []

    def say(self, topic: str, cause: str) -> None:
        if topic in self.said:
            return
        self.said[topic] = f"{topic}: {cause}."
        if self._speaks_first:
            self._claim(topic)
            _warn(self.said[topic])
        else:
            self._waiting.append(topic)

    def failed(self, what: str, error: Exception) -> None:
        self.say(f"{what} failed", f"{error!r}. Training goes on without the figures that need it")

    def flush(self) -> None:
        while self._waiting:
            if self._claim(topic := self._waiting.pop(0)):
                _warn(self.said[topic])


def _warn(message: str) -> None:
    try:
        warnings.warn(f"lightning_throughput: {message}", stacklevel=1)
    except Warning:  # the user has made warnings errors, and ours must not end the run
        _log.warning(message)
