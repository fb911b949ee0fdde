"""Where formulas are registered. They go by name, with `*` as a wildcard, so that no library need be imported."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeVar

from lightning_throughput.flops.trace.work import Passes, Work


class Call(NamedTuple):
    """What a formula is given."""

    name: str
    args: Any
    named: dict[str, Any]  # every argument, by its name in the schema or in `forward`
    out: Any  # None for a Function or a native call
    value: Callable[[Any], Any]  # the contents of a tensor argument, which in a compiled graph must be worked out
    attention: Any  # the step's `AttentionPricer`, which itself takes a `Call`

    def argument(self, *names: str) -> Any:
        """The first of these that was given, for what libraries and their releases name differently."""
        return next((self.named[name] for name in names if self.named.get(name) is not None), None)


Formula = TypeVar("Formula", bound=Callable[[Call], Any])

OPERATORS: dict[str, Callable[[Call], list[Work]]] = {}
FUNCTIONS: dict[str, Callable[[Call], Passes]] = {}
NATIVE_FUNCTIONS: dict[tuple[str, str], Callable[[Call], list[Work]]] = {}
LIGHT: dict[str, bool] = {}


def operator(namespace: str, *names: str) -> Callable[[Formula], Formula]:
    """Prices operators of the dispatcher, eager or compiled."""
    return _registering(OPERATORS, [f"{namespace}::{name}" for name in names])


def function(package: str, *names: str) -> Callable[[Formula], Formula]:
    """Prices `autograd.Function`s anywhere in a package. The price covers all that runs inside, in both passes."""
    return _registering(FUNCTIONS, [f"{package}{inner}::{name}" for name in names for inner in ("", ".*")])


def native(module: str, *names: str) -> Callable[[Formula], Formula]:
    """Prices functions of an extension module, for a library that calls them from outside any `Function`."""
    return _registering(NATIVE_FUNCTIONS, [(module, name) for name in names])


def light(namespace: str, *names: str) -> None:
    """Declares that operators do no model FLOPs, whatever they take and however they are named."""
    LIGHT.update((f"{namespace}::{name}", True) for name in names)


def look_up(table: dict[str, Any], name: str) -> Any:
    if name in table:
        return table[name]
    return next((entry for pattern, entry in table.items() if fnmatchcase(name, pattern)), None)


def _registering(table: dict[Any, Any], keys: list[Any]) -> Callable[[Formula], Formula]:
    def register(formula: Formula) -> Formula:
        table.update(dict.fromkeys(keys, formula))
        return formula

    return register
