"""Finds the modules that a model can reach and has not registered.

A teacher or a moving average is often kept in a list, a helper or a global variable, to stay out of the checkpoint.
The search avoids `isinstance` and `getattr`, which run a proxy's own code.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from types import FunctionType
from typing import Any

from torch import nn

_NO_PARTS = ("_modules", "_hparams", "_hparams_initial")
_FRAMEWORKS = ("torch", "lightning", "pytorch_lightning", "transformers", "lightning_throughput")
_MOST_MEMBERS = 64  # a longer list holds data
_MOST_FUNCTIONS = 256


def unregistered_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each with a name. A module may come more than once."""
    attributes = {name: value for name, value in vars(model).items() if name not in _NO_PARTS}
    methods = [value for cls in type(model).__mro__ for value in vars(cls).values()]
    registered = set(map(id, model.modules()))
    for name, value in (*attributes.items(), *_variables_used_by([*attributes.values(), *methods])):
        for position, member in enumerate(list(islice(_members(value), _MOST_MEMBERS))):
            if issubclass(type(member), nn.Module) and id(member) not in registered and model not in member.modules():
                yield name if member is value else f"{name}.{position}", member


def _members(value: Any) -> Iterable[Any]:
    kind = type(value)
    if issubclass(kind, nn.Module):
        return [value]
    if kind in (list, tuple):
        return value
    if issubclass(kind, dict):
        return dict.values(value)
    with suppress(Exception):  # most values have no `__dict__`, and a proxy's may raise anything
        return object.__getattribute__(value, "__dict__").values()
    return ()


def _variables_used_by(values: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """The global and enclosed variables of the user's functions among these, and of the functions that they use."""
    functions = list(filter(_is_users_function, values))
    for function in islice(functions, _MOST_FUNCTIONS):  # the list grows meanwhile
        for name, value in _variables_of(function):
            if not _is_users_function(value):
                yield name, value
            elif value not in functions:
                functions.append(value)


def _is_users_function(value: Any) -> bool:
    return type(value) is FunctionType and str(value.__module__).partition(".")[0] not in _FRAMEWORKS


def _variables_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # it has no value yet
            yield name, cell.cell_contents
    for name in function.__code__.co_names:
        if name in function.__globals__:
            yield name, function.__globals__[name]
