"""Parses the source that Inductor keeps of each graph, which names every operator and shape."""

import ast
import math
import operator
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from lightning_throughput._torch import operators

NAMES = {  # what the source and its shapes may refer to
    **{"torch": torch, "math": math, "operator": operator},
    **{"device": torch.device, "inf": math.inf, "nan": math.nan},
    **{"Max": max, "Min": min, "FloorDiv": lambda a, b: a // b, "CeilDiv": lambda a, b: -(-a // b)},
    **{"Mod": lambda a, b: a % b, "PythonMod": lambda a, b: a % b, "IntTrueDiv": lambda a, b: a / b},
    **{"TruncToInt": int, "FloorToInt": math.floor, "CeilToInt": math.ceil, "ToFloat": float},
}
# Inductor puts some functions of its own in place of operators, and prints them with their module's name.
_LOWERINGS = {"post_grad_mm_plus_mm": lambda: torch.ops.inductor._mm_plus_mm.default}
# Arithmetic on sizes, and lookups.
_PLAIN_PYTHON = ("operator.", "_operator.", "math.", "torch.sym_", "torch._sym_", "torch._check", "builtins.")
_BUILTINS = {"abs", "getattr", "len", "max", "min", "pow", "round", "slice", "device"}


class Node(NamedTuple):
    """One statement."""

    expression: ast.expr
    annotation: str
    sources: tuple[str, ...]
    op: Any  # None where the statement calls no operator
    unknown_call: str  # the function that it calls, if that is neither an operator nor plain Python


class Graph(NamedTuple):
    """The statements of a graph, in order."""

    inputs: dict[str, str]  # name -> annotation
    nodes: dict[str, Node]
    results: ast.expr
    subgraphs: dict[str, "Graph"]
    items: dict[str, list[str]]  # a node that gives a tuple -> the nodes that take items from it


@lru_cache(maxsize=32)
def parsed(source: str) -> Graph:
    return _graph(ast.parse(source.replace("class <lambda>(", "class Graph(")).body[0])


def evaluate(expression: ast.expr, names: Any) -> Any:
    return eval(compile(ast.Expression(expression), "<compiled graph>", "eval"), dict(NAMES), names)


def sizes_in(annotation: str) -> list[str]:
    """From 'f32[s0, 16][16, 1]cpu' or 'Sym(s0)'."""
    inner = annotation[4:-1] if annotation.startswith("Sym(") else annotation.partition("[")[2].partition("]")[0]
    if "(" not in inner:
        return inner.split(", ") if inner else []
    sizes: Any = ast.parse(f"[{inner}]", mode="eval").body
    return [ast.unparse(size) for size in sizes.elts]


def _graph(definition: Any) -> Graph:
    forward = next(item for item in definition.body if isinstance(item, ast.FunctionDef))
    nodes = {}
    for statement in forward.body[:-1]:
        if isinstance(statement, (ast.Assign, ast.AnnAssign)) and not isinstance(statement.value, ast.Constant):
            target: Any = statement.target if isinstance(statement, ast.AnnAssign) else statement.targets[0]
            nodes[target.id] = _node(statement)
    subgraphs = {item.name: _graph(item) for item in definition.body if isinstance(item, ast.ClassDef)}
    results: Any = forward.body[-1]
    items: dict[str, list[str]] = {}
    for name, node in nodes.items():
        if isinstance(node.expression, ast.Subscript):
            items.setdefault(node.sources[0], []).append(name)
    return Graph({arg.arg: _annotation(arg) for arg in forward.args.args[1:]}, nodes, results.value, subgraphs, items)


def _node(statement: Any) -> Node:
    expression = statement.value
    sources = tuple(node.id for node in ast.walk(expression) if isinstance(node, ast.Name))
    op, unknown_call = None, ""
    if isinstance(expression, ast.Call):
        path = ast.unparse(expression.func)
        op = _operator_at(path, expression.func)
        if op is None and not path.startswith(_PLAIN_PYTHON) and path not in _BUILTINS:
            unknown_call = path
    return Node(expression, _annotation(statement), sources, op, unknown_call)


def _operator_at(path: str, expression: ast.expr) -> Any:
    if path.startswith("torch.ops."):
        return operators.as_operator(evaluate(expression, {}))
    for ending, equivalent in _LOWERINGS.items():
        if path.replace(".", "_").endswith(ending):
            return equivalent()
    return None


def _annotation(node: Any) -> str:
    return getattr(getattr(node, "annotation", None), "value", "")
