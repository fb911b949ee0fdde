"""Graphs, molecules and point clouds are laid end to end. The values of an observed batch show how many there are."""

from typing import Any

import numpy as np
import torch

from lightning_throughput.counting import snapshot
from lightning_throughput.counting.fields import Field
from lightning_throughput.counting.hints import Hints
from lightning_throughput.counting.samples import SampleRule

_MOST_FIELDS = 16


def rule_by_values(fields: list[Field], values: list[Any], hints: Hints) -> SampleRule | None:
    """From a vector of each example's size, or one that numbers the examples. Their own shapes must bear it out."""
    arrays = [field for field in fields if field.is_array and field.ndim and "*" not in field.pattern][:_MOST_FIELDS]
    by_rows = {field.shape[0]: field for field in reversed(arrays)}
    if hints.stacked or hints.batch_sizes & by_rows.keys():
        return None
    for field in arrays:
        value, rows = values[field.position], field.shape[0]
        if field.kind != "int" or field.ndim > 2 or not all(field.shape) or not _is_dense(value):
            continue
        numbers = snapshot.read_now(first_column(value))
        if field.ndim == 1 and numbers.min() > 0 and numbers.sum() > rows and numbers.sum() in by_rows:
            return SampleRule(field.pattern)
        examples = int(numbers[-1]) + 1
        if numbers[0] == 0 and 1 < examples < rows and np.isin(np.diff(numbers), (0, 1)).all():
            if examples in by_rows:
                return SampleRule(by_rows[examples].pattern)
            if examples in hints.batch_sizes:
                return SampleRule(field.pattern, is_index=True)
    return None


def first_column(value: Any) -> Any:
    """Sparse convolutions keep each point's example in front of its coordinates."""
    return value if value.ndim == 1 else value[:, 0]


def _is_dense(value: Any) -> bool:
    return getattr(value, "layout", torch.strided) is torch.strided
