"""Wrapping an attribute for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def patched(owner: Any, name: str, around: Callable[[Any], Any]) -> Iterator[None]:
    """Replace `owner.name` by `around(owner.name)`, and put back exactly what was there."""
    own = vars(owner).get(name)
    setattr(owner, name, around(getattr(owner, name)))
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)
