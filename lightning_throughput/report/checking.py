"""Checks a stored summary against the types of its fields, so that a message can name the one at fault."""

from dataclasses import MISSING, fields, is_dataclass
from types import UnionType
from typing import Any, get_args, get_origin

_NEEDED = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
}


def checked(value: Any, kind: Any, path: str = "") -> Any:
    """Returns the JSON value in the form that the annotation `kind` asks for, or raises a ValueError."""
    if isinstance(kind, UnionType):  # all of ours are `X | None`
        return None if value is None else checked(value, get_args(kind)[0], path)
    if kind is Any:
        return int(value) if isinstance(value, float) and value.is_integer() else value
    if is_dataclass(kind):
        return _checked_fields(checked(value, dict, path), kind, path)

    outer, inner = get_origin(kind) or kind, get_args(kind)
    if outer is float and type(value) is int:
        return value
    if outer is int and type(value) is float and value.is_integer():  # some tools write 24 as 24.0
        return int(value)
    if type(value) is not outer:
        raise ValueError(f"{path or 'it'} is {value!r:.40}, where {_NEEDED[outer]} is needed")
    if outer is list:
        return [checked(item, inner[0], f"{path}[{index}]") for index, item in enumerate(value)]
    if outer is dict and inner:
        # A figure that is null is one that is absent. Only totals keep it, to say that they are unknown.
        present = {key: item for key, item in value.items() if item is not None or inner[1] is Any}
        return {key: checked(item, inner[1], f"{path}[{key!r}]") for key, item in present.items()}
    return value


def _checked_fields(stored: dict[str, Any], kind: Any, path: str) -> dict[str, Any]:
    """Keys that are not ours, such as a commit that a script has noted, are passed over."""
    known = {}
    for field in fields(kind):
        if field.name in stored:
            known[field.name] = checked(stored[field.name], field.type, f"{path}.{field.name}".lstrip("."))
        elif field.default is MISSING and field.default_factory is MISSING:
            raise ValueError(f"{path or 'it'} has no {field.name!r}")
    return known
