"""Prices a graph that Inductor compiled, from the source that it keeps, which names each operator and shape.

The source is at hand after a cache hit too, and is the same whether the kernels are aten's, Triton's or C++, and
whether or not a CUDA graph replays them. Nothing heavy is run: only masks are worked out, from the graph's inputs.
"""

import ast
import math
import re
from collections.abc import Iterator
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import torch

from lightning_throughput._torch import compiler, operators
from lightning_throughput.flops.trace import prices
from lightning_throughput.flops.trace.attention import AttentionPricer
from lightning_throughput.flops.trace.lineage import COPIES, is_weight_matrix, multiplies_matrices
from lightning_throughput.flops.trace.work import HiddenWorkError, Work

_DTYPES = {
    **{"f64": torch.float64, "f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16},
    **{"i64": torch.int64, "i32": torch.int32, "i8": torch.int8, "u8": torch.uint8, "b8": torch.bool},
}
_NAMES = {  # what the source and its shapes may refer to
    **{"torch": torch, "math": math, "device": torch.device, "inf": math.inf, "nan": math.nan},
    **{"Max": max, "Min": min, "FloorDiv": lambda a, b: a // b, "CeilDiv": lambda a, b: -(-a // b)},
    **{"Mod": lambda a, b: a % b, "PythonMod": lambda a, b: a % b, "IntTrueDiv": lambda a, b: a / b},
    **{"TruncToInt": int, "FloorToInt": math.floor, "CeilToInt": math.ceil, "ToFloat": float},
}
_RANDOM = re.compile("rand|seed|rng|bernoulli|dropout|multinomial|normal|uniform|exponential")


class _Node(NamedTuple):
    expression: ast.expr
    annotation: str
    sources: tuple[str, ...]
    op: Any  # None where the statement calls no operator


class _Graph(NamedTuple):
    inputs: dict[str, str]  # name -> annotation
    nodes: dict[str, _Node]
    results: ast.expr
    subgraphs: dict[str, "_Graph"]


def graph_works(source: str, inputs: list[Any], attention: AttentionPricer) -> Iterator[tuple[Work, bool]]:
    """Each piece of work, and whether it is recomputation."""
    try:
        graph = _parsed(source)
        weights = {name for name, value in zip(graph.inputs, inputs, strict=True) if is_weight_matrix(value)}
        yield from _Run(graph, dict(zip(graph.inputs, inputs)), {}).works(attention, weights)
    except HiddenWorkError:
        raise
    except Exception as error:
        raise HiddenWorkError(f"a compiled graph that could not be read ({error!r})") from error


@lru_cache(maxsize=32)
def _parsed(source: str) -> _Graph:
    return _graph(ast.parse(source.replace("class <lambda>(", "class Graph(")).body[0])


def _graph(definition: Any) -> _Graph:
    forward = next(item for item in definition.body if isinstance(item, ast.FunctionDef))
    nodes = {}
    for statement in forward.body[:-1]:
        if isinstance(statement, (ast.Assign, ast.AnnAssign)) and not isinstance(statement.value, ast.Constant):
            target: Any = statement.target if isinstance(statement, ast.AnnAssign) else statement.targets[0]
            expression: Any = statement.value
            sources = tuple(node.id for node in ast.walk(expression) if isinstance(node, ast.Name))
            path = ast.unparse(expression.func) if isinstance(expression, ast.Call) else ""
            op = _evaluate(expression.func, {}) if path.startswith("torch.ops.") else None
            nodes[target.id] = _Node(
                expression, _annotation(statement), sources, op if operators.is_operator(op) else None
            )
    subgraphs = {item.name: _graph(item) for item in definition.body if isinstance(item, ast.ClassDef)}
    results: Any = forward.body[-1]
    return _Graph({arg.arg: _annotation(arg) for arg in forward.args.args[1:]}, nodes, results.value, subgraphs)


def _annotation(node: Any) -> str:
    return getattr(getattr(node, "annotation", None), "value", "")


def _evaluate(expression: ast.expr, names: Any) -> Any:
    return eval(compile(ast.Expression(expression), "<compiled graph>", "eval"), dict(_NAMES), names)


class _Run:
    """One call of a graph. As a mapping, it gives a stand-in with the right shape for each name."""

    def __init__(self, graph: _Graph, values: dict[str, Any], symbols: dict[str, int]) -> None:
        self._graph, self._values, self._symbols = graph, values, dict(symbols)
        self._stand_ins: dict[int, tuple[str, torch.Tensor]] = {}
        values["self"] = SimpleNamespace(
            **{name: _Function(sub, self._symbols) for name, sub in graph.subgraphs.items()}
        )
        for name, annotation in graph.inputs.items():
            if name in values and isinstance(values[name], (int, torch.Tensor)):
                sizes = [values[name]] if isinstance(values[name], int) else values[name].shape
                self._symbols.update((s, size) for s, size in zip(_sizes(annotation), sizes) if s.isidentifier())

    def works(self, attention: AttentionPricer, weights: set[str]) -> Iterator[tuple[Work, bool]]:
        # In a backward graph, whatever does not depend on a gradient is recomputation.
        gradients = {name for name in self._graph.inputs if name.startswith("tangents")}
        for name, node in self._graph.nodes.items():
            if gradients.intersection(node.sources):
                gradients.add(name)
            if node.op is None:
                continue
            takes_weights = bool(weights.intersection(node.sources))
            if takes_weights and (operators.is_view(node.op) or operators.name_of(node.op) in COPIES):
                weights.add(name)
            elif node.op.namespace == "higher_order" or prices.is_priced(node.op):
                for work, recomputed in self._node_works(name, node, attention, takes_weights):
                    yield work, recomputed or (bool(gradients) and name not in gradients)
            elif prices.may_hide_work(node.op, takes_weights):
                raise HiddenWorkError(node.op.name())

    def _node_works(
        self, name: str, node: _Node, attention: AttentionPricer, takes_weights: bool
    ) -> Iterator[tuple[Work, bool]]:
        call: Any = node.expression
        op, args = operators.unwrapped(node.op, [_evaluate(arg, self) for arg in call.args])
        kwargs = {keyword.arg: _evaluate(keyword.value, self) for keyword in call.keywords}
        branches = [arg for arg in args if isinstance(arg, _Function)]
        if prices.is_priced(op):
            out = self[name] if node.annotation else None
            yield from ((work, False) for work in prices.price(op, args, kwargs, out, attention, self._contents))
        elif "kernel_idx" in kwargs:
            if kernel := multiplies_matrices(compiler.traced_triton_kernel(kwargs["kernel_idx"])):
                raise HiddenWorkError(kernel)
        elif branches:
            costs = [list(branch.works(args[2:], attention, self._contents)) for branch in branches]
            totals = {sum(work.flops for work, _ in cost) for cost in costs}
            if totals != {0} and (len(totals) > 1 or operators.name_of(op) not in ("cond", "invoke_subgraph")):
                raise HiddenWorkError(f"torch.{op.name()} in a compiled graph")
            yield from costs[0]
        elif prices.may_hide_work(op, takes_weights):
            raise HiddenWorkError(op.name())

    def __getitem__(self, name: str) -> Any:
        if name in _NAMES:
            raise KeyError(name)
        node = self._graph.nodes.get(name)
        annotation = node.annotation if node else self._graph.inputs.get(name, "")
        if not annotation or annotation.startswith("Sym"):
            return self.value(name)
        shape = [eval(size, dict(_NAMES), self._symbols) for size in _sizes(annotation)]
        dtype = annotation.partition("[")[0]
        fallback = torch.float8_e4m3fn if dtype.startswith("f8") else torch.float32
        stand_in = torch.empty(shape, dtype=_DTYPES.get(dtype, fallback), device="meta")
        self._stand_ins[id(stand_in)] = name, stand_in
        return stand_in

    def _contents(self, stand_in: Any) -> Any:
        return self.value(self._stand_ins[id(stand_in)][0]) if id(stand_in) in self._stand_ins else stand_in

    def value(self, name: str) -> Any:
        """Works a node out for real, provided that this is cheap and leaves no trace."""
        if name in self._values:
            value = self._values[name]
            return value() if isinstance(value, _Later) else value
        needed, nodes = {name}, self._graph.nodes
        for earlier in reversed(nodes):
            if earlier not in needed:
                continue
            if nodes[earlier].op and operators.name_of(nodes[earlier].op) == "sym_size":  # it needs no contents
                self._values[earlier] = _evaluate(nodes[earlier].expression, self)
            else:
                needed.update(nodes[earlier].sources)
        values = {source: self.value(source) for source in needed if source in self._values}
        for earlier, node in nodes.items():
            if earlier in needed and earlier not in values:
                op = node.op
                if op and (op.namespace not in ("aten", "prims") or prices.is_priced(op) or _RANDOM.search(op.name())):
                    raise HiddenWorkError(f"a compiled graph whose attention mask depends on {op.name()}")
                if op and operators.name_of(op).endswith("_"):  # in place, perhaps on an input
                    changed = cast(Any, node.expression).args[0].id
                    values[changed] = values[changed].clone()
                values[earlier] = _evaluate(node.expression, values)
        return values[name]


class _Later(NamedTuple):
    contents: Any
    stand_in: Any

    def __call__(self) -> Any:
        return self.contents(self.stand_in)


class _Function:
    """A subgraph: a mask of flex attention, a branch or a nested region."""

    def __init__(self, graph: _Graph, symbols: dict[str, int]) -> None:
        self._graph, self._symbols = graph, symbols

    def __call__(self, *args: Any) -> Any:
        run = _Run(self._graph, dict(zip(self._graph.inputs, args)), self._symbols)
        results: Any = self._graph.results
        return run.value(results.id if isinstance(results, ast.Name) else results.elts[0].id)

    def works(self, args: list[Any], attention: AttentionPricer, contents: Any) -> Iterator[tuple[Work, bool]]:
        operands = args[-1] if args and isinstance(args[-1], (list, tuple)) else args
        values = {name: _Later(contents, operand) for name, operand in zip(self._graph.inputs, operands)}
        return _Run(self._graph, values, self._symbols).works(attention, set())


def _sizes(annotation: str) -> list[str]:
    """From 'f32[s0, 16][16, 1]cpu' or 'Sym(s0)'."""
    inner = annotation[4:-1] if annotation.startswith("Sym(") else annotation.partition("[")[2].partition("]")[0]
    if "(" not in inner:
        return inner.split(", ") if inner else []
    sizes: Any = ast.parse(f"[{inner}]", mode="eval").body
    return [ast.unparse(size) for size in sizes.elts]
