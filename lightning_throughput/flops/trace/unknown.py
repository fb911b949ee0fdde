"""Judges a kernel that has no price, by its name and its shapes: may it hide model FLOPs?"""

import re
from functools import cache
from itertools import permutations
from typing import Any

import torch

from lightning_throughput._torch import operators
from lightning_throughput.flops.trace import registry

_SOUNDS_HEAVY = re.compile(
    r"attention|attn|fmha|sdpa|flash|matmul|gemm|(^|_)(b|s?g|add|addb|sp)?mm(_|$)|(^|_)q?linear(_|$)"
    r"|conv(olution|\dd|_transpose|_depthwise|_tbc)|(^|_)(rnn|lstm|gru)(_|$)"
)
_ONLY_SOUNDS_SO = re.compile(r"fused_(lstm|gru)_cell|flatten_weight|reorder_|convert_weight|_search$|rnn_(tanh|relu)$")
_SOUNDS_LIGHT = re.compile(
    r"norm|rope|rotary|softmax|dropout|quant|(^|_)(cast|silu|gelu|relu|swiglu|geglu|permute|gather|scatter|pad)(_|$)"
)
# torch's own namespaces, in which whatever is heavy is named so.
_TORCH = {"aten", "prim", "prims", "profiler", "inductor", "inductor_prims", "rngprims", "fsdp", "_dtensor", "streams"}
_COLLECTIVES = {"c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd", "symm_mem"}


def is_collective(op: Any) -> bool:
    return op.namespace in _COLLECTIVES


@cache
def is_known_light(op: Any) -> bool:
    if registry.look_up(registry.LIGHT, operators.full_name(op)):
        return True
    return (op.namespace in _TORCH or is_collective(op)) and not sounds_heavy(operators.name_of(op))


def may_hide_work(op: Any, inputs: list[Any], outputs: list[Any], takes_weights: bool, compiled: bool = False) -> bool:
    """In a compiled graph nothing else would give it away, so there it must be shown to be light."""
    if is_known_light(op):
        return False
    name = operators.name_of(op)
    if op.namespace == "higher_order" and not compiled:  # we hear of what it runs
        return sounds_heavy(name)
    if takes_weights or looks_heavy(name, inputs, outputs):
        return True
    return compiled and not sounds_light(name) and not _is_elementwise(inputs, outputs)


def sounds_heavy(name: str) -> bool:
    """`name` is an operator's or a class's."""
    return bool(_SOUNDS_HEAVY.search(_words(name))) and not _ONLY_SOUNDS_SO.search(name)


def sounds_light(name: str) -> bool:
    return bool(_SOUNDS_LIGHT.search(_words(name))) and not sounds_heavy(name)


def looks_heavy(name: str, inputs: list[Any], outputs: list[Any]) -> bool:
    if sounds_heavy(name):
        return True
    if sounds_light(name):
        return False
    operands, results = matrices(inputs), matrices(outputs)
    return _takes_q_k_v(operands) or _gives_a_product(operands, results)


def matrices(tensors: list[Any]) -> list[Any]:
    """Those that could be operands of a matmul, which indices and masks cannot."""
    not_numbers = (torch.int32, torch.int64, torch.bool)
    return [x for x in tensors if x.ndim >= 2 and x.dtype not in not_numbers and not x.is_nested]


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower().replace("mat_mul", "matmul")


def _takes_q_k_v(operands: list[Any]) -> bool:
    candidates = [x for x in operands if x.ndim >= 3][:6]
    return any(
        q.ndim == k.ndim and q.shape[-1] == k.shape[-1] and k.shape[:-1] == v.shape[:-1]
        for q, k, v in permutations(candidates, 3)
    )


def _gives_a_product(operands: list[Any], results: list[Any]) -> bool:
    """Whether a result is shaped as `a @ b` would be, with either of them transposed or not, and not as `a * b`."""
    for a, b in permutations(operands[:6], 2):
        if a.shape == b.shape and all(result.shape == a.shape for result in results):
            continue
        for rows, inner in (a.shape[-2:], a.shape[-2:][::-1]):
            for other_inner, columns in (b.shape[-2:], b.shape[-2:][::-1]):
                is_matmul = inner == other_inner and min(inner, columns) > 1
                if is_matmul and any(result.shape[-2:] == (rows, columns) for result in results):
                    return True
    return False


def _is_elementwise(inputs: list[Any], outputs: list[Any]) -> bool:
    """Every matrix has one shape. If that is square, two of them could as well be multiplied."""
    operands = matrices(inputs)
    shapes = {tuple(x.shape) for x in (*operands, *matrices(outputs))}
    return len(shapes) <= 1 and (len(operands) < 2 or operands[0].shape[-1] != operands[0].shape[-2])
