"""Takes any container apart into a flat list of arrays and a description of them. No value is read."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

Path = tuple[str | int, ...]
Signature = tuple[tuple[Path, tuple[int, ...], Any], ...]

EXAMPLES = "examples"  # the kind of an entry that states how many examples a container holds
_MAX_DEPTH = 8


class Entry(NamedTuple):
    position: int
    path: Path
    shape: tuple[int, ...]
    kind: str  # "float", "int", "byte", "bool", "list" (of strings or numbers) or EXAMPLES

    @property
    def name(self) -> str:
        return next((key.lower() for key in reversed(self.path) if isinstance(key, str)), "")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __str__(self) -> str:
        return f"{'.'.join(map(str, self.path[1:])) or 'batch'}: {self.kind}{list(self.shape)}"


def take_apart(parts: list[Any]) -> tuple[Signature, list[Any]]:
    """`parts` are the batches of one step, one from each loader. Each path starts with its part's number."""
    described: list[Any] = []
    values: list[Any] = []
    for number, part in enumerate(parts):
        _visit(part, (number,), described, values)
    return tuple(described), values


def entries_of(signature: Signature) -> list[Entry]:
    return [Entry(i, path, tuple(shape), _kind(dtype)) for i, (path, shape, dtype) in enumerate(signature)]


def _visit(value: Any, path: Path, described: list[Any], values: list[Any]) -> None:
    if type(value) is dict:
        children: Any = value.items()
    elif isinstance(value, torch.Tensor):
        if value.is_nested:
            described.append((path, (value.size(0),), EXAMPLES))
            values.append(None)
            value = value.values()
        described.append((path, value.shape, value.dtype))
        values.append(value)
        return
    elif isinstance(value, np.ndarray) or _is_plain_list(value):
        described.append((path, value.shape, value.dtype) if hasattr(value, "shape") else (path, (len(value),), "list"))
        values.append(value)
        return
    else:
        examples, children = _open(value)
        if examples is not None:
            described.append((path, (examples,), EXAMPLES))
            values.append(None)
    if len(path) < _MAX_DEPTH:
        for key, child in children:
            if type(child) is torch.Tensor and not child.is_nested:  # by far the usual case, worth sparing a call
                described.append(((*path, key), child.shape, child.dtype))
                values.append(child)
            else:
                _visit(child, (*path, key), described, values)


def _is_plain_list(value: Any) -> bool:
    plain = (str, bytes, int, float)
    return type(value) in (list, tuple) and bool(value) and all(isinstance(item, plain) for item in value)


def _open(value: Any) -> tuple[int | None, Any]:
    """The number of examples, if the container states it, and its children."""
    if isinstance(value, (list, tuple)):
        examples = int(value.batch_sizes[0]) if isinstance(value, PackedSequence) else None  # always on the CPU
        return examples, zip(getattr(value, "_fields", range(len(value))), value)
    if value is None or isinstance(value, (str, bytes, int, float, type, torch.nn.Module)):
        return None, ()
    if isinstance(value, Mapping):
        return None, value.items()
    if hasattr(value, "num_graphs"):  # PyTorch Geometric
        return value.num_graphs, (value.to_dict() if hasattr(value, "to_dict") else _attributes(value)).items()
    if hasattr(value, "batch_num_nodes"):  # DGL
        return value.batch_size, (("nodes", value.ndata), ("edges", value.edata))
    attributes = _attributes(value)
    holds_data = dataclasses.is_dataclass(value) or any(isinstance(item, torch.Tensor) for item in attributes.values())
    return None, attributes.items() if holds_data or hasattr(value, "to") else ()


def _attributes(value: Any) -> dict[str, Any]:
    slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    return {**slots, **getattr(value, "__dict__", {})}


def _kind(dtype: Any) -> str:
    if isinstance(dtype, str):
        return dtype
    for word, kind in (("uint8", "byte"), ("int", "int"), ("bool", "bool"), ("float", "float"), ("complex", "float")):
        if word in str(dtype):
            return kind
    return "list"
