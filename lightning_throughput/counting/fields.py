"""Takes any container apart into a flat list of arrays and their descriptions. No value is read.

It runs at every step, so its cost must not grow with metadata: Python lists of numbers or strings are not entered, and
of a list that nothing uses only the first item is.
"""

import dataclasses
import re
from collections.abc import Container, Iterable, Mapping
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn, strided
from torch.nn.utils.rnn import PackedSequence

from lightning_throughput._torch import modules
from lightning_throughput._torch.shapes import shape_of_work

Path = tuple[str | int, ...]
Signature = tuple[tuple[Path, tuple[int, ...], Any], ...]  # each field's path, shape and dtype

# Kinds of field that are no arrays. Their shape is their length.
PLAIN_LIST = "list"  # of strings or numbers
ITEMS = "items"  # a list of similar items, whose arrays follow as fields of their own
STATED_SIZE = "stated size"  # a container that says how many examples it holds

IDS_NAME = re.compile(r"input_ids|^((input|src|text)_)?tokens$|^(token|src|source|text)_ids$")
VIDEO_NAME = re.compile("video|frames|clip")

_PLAIN = (str, bytes, int, float, type(None))
_MAX_DEPTH = 8
_MAX_CHILDREN = 64  # of a mapping or a mixed list; more than that are metadata
_MAX_FIELDS = 256  # after which only lists of ids or clips are gone through to their end


class Item(int):
    """An index into a list of similar items, as against the place of a field in a tuple such as (x, y)."""


class Field(NamedTuple):
    """One array of a batch, or one list."""

    position: int  # in the batch's values
    path: Path
    shape: tuple[int, ...]
    kind: str  # "float", "int", "byte", "bool", or one of the kinds above

    @property
    def name(self) -> str:
        return name_in(self.path)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_array(self) -> bool:
        return self.kind not in (PLAIN_LIST, ITEMS, STATED_SIZE)

    @property
    def pattern(self) -> Path:
        """The path, the same for all items of a list."""
        return tuple("*" if isinstance(key, Item) else key for key in self.path)

    def __str__(self) -> str:
        return f"{'.'.join(map(str, self.path)) or 'batch'}: {self.kind}{list(self.shape)}"


class Batch(NamedTuple):
    signature: Signature
    values: list[Any]


def take_apart(container: Any, unused_lists: Container[Path] = ()) -> Batch:
    """Most batches are tensors by name, or a few of different kinds such as (images, labels), and need no visitor."""
    if type(container) is dict and len(container) <= _MAX_FIELDS:
        children: Iterable[tuple[Any, Any]] = container.items()
    elif type(container) in (list, tuple) and 2 <= len(container) <= 4 and _are_unlike(container[0], container[1]):
        children = enumerate(container)
    else:
        return _Visitor(unused_lists).take_apart(container)
    described, values = [], []
    for key, value in children:
        if type(value) is not Tensor or value.layout is not strided or value.is_nested:
            return _Visitor(unused_lists).take_apart(container)
        described.append(((key,), value.shape, value.dtype))
        values.append(value)
    return Batch(tuple(described), values)


def fields_of(signature: Signature) -> list[Field]:
    return [Field(i, path, tuple(shape), _kind(dtype)) for i, (path, shape, dtype) in enumerate(signature)]


def form_of(fields: Iterable[Field]) -> tuple[tuple[Path, int, str], ...]:
    """What stays the same from batch to batch, while sizes and the lengths of lists change."""
    return tuple(dict.fromkeys((field.pattern, field.ndim, field.kind) for field in fields))


def name_in(path: Path) -> str:
    for key in reversed(path):
        if isinstance(key, str):
            return key.lower()
    return ""


def describe(fields: list[Field]) -> str:
    return ", ".join(map(str, fields[:8])) or "no tensors"


class _Visitor:
    __slots__ = ("_unused_lists", "described", "values")

    def __init__(self, unused_lists: Container[Path]) -> None:
        self._unused_lists = unused_lists
        self.described: list[tuple[Path, tuple[int, ...], Any]] = []
        self.values: list[Any] = []

    def take_apart(self, container: Any) -> Batch:
        self.visit(container, ())
        return Batch(tuple(self.described), self.values)

    def visit(self, value: Any, path: Path) -> None:
        if type(value) is dict:
            self._visit_children(value.items(), path)
        elif isinstance(value, Tensor):
            if value.is_nested:
                self._add(path, (value.size(0),), STATED_SIZE)
                value = value.values()
            self._add(path, shape_of_work(value), value.dtype, value)
        elif isinstance(value, np.ndarray):
            self._add(path, value.shape, value.dtype, value)
        elif isinstance(value, (list, tuple)) and not hasattr(value, "_fields"):
            self._visit_list(value, path)
        elif not isinstance(value, (*_PLAIN, type)):
            size, children = _open(value)
            if size is not None:
                self._add(path, (size,), STATED_SIZE)
            self._visit_children(children, path)

    def _add(self, path: Path, shape: tuple[int, ...], dtype: Any, value: Any = None) -> None:
        self.described.append((path, shape, dtype))
        self.values.append(value)

    def _visit_children(self, children: Iterable[tuple[Any, Any]], path: Path) -> None:
        if len(path) >= _MAX_DEPTH:
            return
        for key, child in islice(children, _MAX_CHILDREN if path else _MAX_FIELDS):
            if type(child) is Tensor and child.layout is strided and not child.is_nested:
                self.described.append(((*path, key), child.shape, child.dtype))  # the usual case, so it makes no call
                self.values.append(child)
            elif key == "batch_size" and type(child) is int and not path:  # as a sampled graph states it
                self._add(path, (child,), STATED_SIZE)
            elif not isinstance(child, _PLAIN):
                self.visit(child, (*path, key))

    def _visit_list(self, items: Any, path: Path) -> None:
        if _is_plain(items, is_batch=not path):
            if len(path) <= 1:
                self._add(path, (len(items),), PLAIN_LIST, items)
            return
        if not _are_similar(items):
            self._visit_children(enumerate(items), path)
            return
        self._add(path, (len(items),), ITEMS)
        if not path and len(items) <= 4 and not _is_float(items[0]):  # as likely (ids, mask, labels) as three examples
            self._visit_children(enumerate(items), path)
            return
        first_field = len(self.described)
        self._visit_children([(Item(0), items[0])], path)
        paths = [field_path for field_path, _, _ in self.described[first_field:]]
        is_counted = any(map(_holds_ids_or_clips, paths))
        if not paths or (path in self._unused_lists and not is_counted):
            return
        for index in range(1, len(items)):
            if len(self.described) >= _MAX_FIELDS and not is_counted:
                break
            self.visit(items[index], (*path, Item(index)))


@lru_cache(1024)
def _holds_ids_or_clips(path: Path) -> bool:
    return bool(IDS_NAME.search(name_in(path)) or VIDEO_NAME.search(name_in(path)))


def _is_plain(items: Any, is_batch: bool = False) -> bool:
    """Judged by its ends. A short batch may be a tuple of fields, such as (texts, labels), and is judged by all."""
    if is_batch and len(items) <= 4:
        return all(isinstance(item, _PLAIN) for item in items)
    for item in items[:1] + items[-1:]:
        if not isinstance(item, _PLAIN) and not (type(item) in (list, tuple) and _is_plain(item)):
            return False
    return True


def _are_unlike(first: Any, second: Any) -> bool:
    return type(first) is type(second) is Tensor and (first.ndim != second.ndim or first.dtype != second.dtype)


def _are_similar(items: Any) -> bool:
    first = _sketch(items[0])
    return all(_sketch(item) == first for item in items[1:4] + items[-1:])


def _sketch(value: Any) -> Any:
    if isinstance(value, (Tensor, np.ndarray)):
        return value.ndim, value.dtype
    if isinstance(value, (list, tuple)):
        return [_sketch(item) for item in value[:1]]
    return type(value)


def _is_float(value: Any) -> bool:
    return isinstance(value, (Tensor, np.ndarray)) and _kind(value.dtype) == "float"


def _open(value: Any) -> tuple[int | None, Iterable[tuple[Any, Any]]]:
    """The number of examples, if the container states it, and its children."""
    if isinstance(value, PackedSequence):
        return int(value.batch_sizes[0]), [("data", value.data)]  # its sizes are always on the CPU
    if isinstance(value, tuple):
        return None, zip(value._fields, value)  # type: ignore[attr-defined]
    if isinstance(value, Mapping):
        return None, value.items()
    if isinstance(value, nn.Module):  # a batch may be one, so that `to` moves its buffers. One with weights is a model
        return None, () if next(value.parameters(), None) is not None else modules.contents(value)
    if hasattr(type(value), "batch_num_nodes"):  # DGL
        return value.batch_size, [("nodes", value.ndata), ("edges", value.edata)]
    if hasattr(type(value), "to_dict") and hasattr(type(value), "stores"):  # PyTorch Geometric
        return _graphs_in(value), value.to_dict().items()
    slots = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
    attributes = {**slots, **getattr(value, "__dict__", {})}
    holds_tensors = any(isinstance(item, Tensor) for item in attributes.values())
    if holds_tensors or dataclasses.is_dataclass(value) or hasattr(type(value), "to"):
        return getattr(value, "num_graphs", None), attributes.items()
    return None, ()


def _graphs_in(data: Any) -> int:
    """A sampled graph has its seed nodes for examples. A graph that is no batch is one example."""
    for store in data.stores:
        if isinstance(size := store.get("batch_size"), int):
            return size
    return getattr(data, "num_graphs", 1)


def _kind(dtype: Any) -> str:
    if isinstance(dtype, str):
        return dtype
    for word, kind in (("uint8", "byte"), ("int", "int"), ("bool", "bool"), ("float", "float"), ("complex", "float")):
        if word in str(dtype):
            return kind
    return PLAIN_LIST
