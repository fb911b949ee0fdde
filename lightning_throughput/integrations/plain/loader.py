"""What `Monitor.track` returns."""

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")

# Gets the loader, and `iter` or `next` with its argument. Returns what that call returns.
Fetch = Callable[[Any, Callable[[Any], Any], Any], Any]


class TrackedLoader(Generic[T]):
    """Stands in for a loader, for any number of epochs. Its length and attributes are the loader's."""

    def __init__(self, loader: Iterable[T], fetch: Fetch) -> None:
        self.__loader, self.__fetch = loader, fetch
        self.__own_iterator: Iterator[T] | None = None

    def __iter__(self) -> Iterator[T]:
        return _TrackedIterator(self.__loader, self.__fetch(self.__loader, iter, self.__loader), self.__fetch)

    def __next__(self) -> T:
        if self.__own_iterator is None:
            self.__own_iterator = iter(self)
        return next(self.__own_iterator)

    def __len__(self) -> int:
        return len(self.__loader)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self.__loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__loader, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.__loader], 0)  # a copy is a copy of the loader alone


class _TrackedIterator(Generic[T]):
    def __init__(self, loader: Iterable[T], batches: Iterator[T], fetch: Fetch) -> None:
        self._loader, self._batches, self._fetch = loader, batches, fetch

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        return self._fetch(self._loader, next, self._batches)

    def __reduce__(self) -> tuple[Any, ...]:
        return iter, (self._batches,)
