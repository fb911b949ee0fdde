"""Prices a graph that Inductor compiled, from the source that it keeps, which names each operator and shape.

The source is at hand after a cache hit too, and is the same whether the kernels are aten's, Triton's or C++, and
whether or not a CUDA graph replays them. Nothing heavy is run: only masks are worked out, from the graph's inputs.
"""

import ast
import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import torch

from lightning_throughput._torch import compiler, operators, triton
from lightning_throughput.flops.trace import prices, unknown
from lightning_throughput.flops.trace.attention import AttentionPricer
from lightning_throughput.flops.trace.graph_source import NAMES, Graph, Node, evaluate, parsed, sizes_in
from lightning_throughput.flops.trace.lineage import COPIES
from lightning_throughput.flops.trace.weights import is_weight_matrix
from lightning_throughput.flops.trace.work import HiddenWorkError, Work

_RANDOM = re.compile("rand|seed|rng|bernoulli|dropout|multinomial|normal|uniform|exponential")


def graph_works(source: str, inputs: list[Any], attention: AttentionPricer) -> Iterator[tuple[Work, bool]]:
    """Each piece of work, and whether it is in a backward graph but depends on no gradient."""
    try:
        graph = parsed(source)
        weights = {name for name, value in zip(graph.inputs, inputs, strict=True) if is_weight_matrix(value)}
        yield from _Run(graph, dict(zip(graph.inputs, inputs)), {}).works(attention, weights)
    except HiddenWorkError:
        raise
    except Exception as error:
        raise HiddenWorkError(f"a compiled graph that could not be read ({error!r})") from error


class _Gradients:
    """Which nodes of a backward graph depend on a gradient. Views go by the node whose memory they share."""

    def __init__(self, graph: Graph) -> None:
        self._gradients = {name for name in graph.inputs if name.startswith("tangents")}
        self._bases: dict[str, str] = {}

    def follow(self, name: str, node: Node) -> bool:
        """Returns whether this is a backward graph, and the node depends on no gradient."""
        if not self._gradients:
            return False
        depends = any(self._base(source) in self._gradients for source in node.sources)
        expression: Any = node.expression
        written = _written_names(node)
        if isinstance(expression, ast.Subscript) and isinstance(expression.value, ast.Name):
            self._bases[name] = self._base(expression.value.id)
        elif node.op is not None and operators.is_view(node.op):
            self._bases[name] = self._base(expression.args[0].id)
        elif depends:
            # flash-attn and Liger return nothing: they write their gradients into arguments.
            self._gradients.update([name, *map(self._base, written)])
        return not depends

    def _base(self, name: str) -> str:
        return self._bases.get(name, name)


def _written_names(node: Node) -> list[str]:
    if node.op is None:
        return []
    if operators.name_of(node.op) == "triton_kernel_wrapper_mutation":  # it does not say which
        return [name for name in node.sources if name not in NAMES]
    call: Any = node.expression
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    written = [
        call.args[position] if position < len(call.args) else keywords.get(name)
        for name, position in operators.written_arguments(node.op).items()
    ]
    return [item.id for argument in written if argument for item in ast.walk(argument) if isinstance(item, ast.Name)]


class _Run:
    """One call of a graph. As a mapping, it gives a stand-in with the right shape for each name."""

    def __init__(self, graph: Graph, values: dict[str, Any], symbols: dict[str, int]) -> None:
        self._graph, self._values, self._symbols = graph, values, dict(symbols)
        self._stand_ins: dict[int, tuple[str, torch.Tensor]] = {}
        values["self"] = SimpleNamespace(
            **{name: _Function(sub, self._symbols) for name, sub in graph.subgraphs.items()}
        )
        for name, annotation in graph.inputs.items():
            if name in values and isinstance(values[name], (int, torch.Tensor)):
                sizes = [values[name]] if isinstance(values[name], int) else values[name].shape
                self._symbols.update((s, size) for s, size in zip(sizes_in(annotation), sizes) if s.isidentifier())

    def works(self, attention: AttentionPricer, weights: set[str]) -> Iterator[tuple[Work, bool]]:
        gradients = _Gradients(self._graph)
        for name, node in self._graph.nodes.items():
            independent = gradients.follow(name, node)
            if node.unknown_call:
                raise HiddenWorkError(f"{node.unknown_call} in a compiled graph")
            if node.op is None:
                continue
            takes_weights = bool(weights.intersection(node.sources))
            if takes_weights and (operators.is_view(node.op) or operators.name_of(node.op) in COPIES):
                weights.add(name)
            elif prices.is_priced(node.op) or not unknown.is_known_light(node.op):
                for work, in_subgraph in self._node_works(name, node, attention, takes_weights):
                    yield work, independent or in_subgraph

    def _node_works(
        self, name: str, node: Node, attention: AttentionPricer, takes_weights: bool
    ) -> Iterator[tuple[Work, bool]]:
        call: Any = node.expression
        args = [evaluate(arg, self) for arg in call.args]
        kwargs = {keyword.arg: evaluate(keyword.value, self) for keyword in call.keywords}
        op, args, kwargs = operators.unwrapped(node.op, args, kwargs)
        branches = [arg for arg in args if isinstance(arg, _Function)]
        if prices.is_priced(op):
            works = prices.price(op, args, kwargs, self._result(name), attention, self._contents)
            yield from ((work, False) for work in works)
        elif "kernel_idx" in kwargs:
            launch = triton.traced_launch(kwargs)
            if prices.has_formula(launch):
                yield from ((work, False) for work in prices.price_kernel(launch))
            elif triton.multiplies_matrices(launch.kernel):
                raise HiddenWorkError(launch.name)
        elif branches:
            costs = [list(branch.works(args[2:], attention, self._contents)) for branch in branches]
            totals = {sum(work.flops for work, _ in cost) for cost in costs}
            if totals != {0} and (len(totals) > 1 or operators.name_of(op) not in ("cond", "invoke_subgraph")):
                raise HiddenWorkError(f"torch.{op.name()} in a compiled graph")
            yield from costs[0]
        else:
            inputs, outputs = operators.tensors_in([args, kwargs]), operators.tensors_in(self._result(name))
            if unknown.may_hide_work(op, inputs, outputs, takes_weights, compiled=True):
                raise HiddenWorkError(op.name())

    def _result(self, name: str) -> Any:
        """A tuple has no shape in the source, but each item that is taken from it has."""
        nodes = self._graph.nodes
        if nodes[name].annotation:
            return None if nodes[name].annotation.startswith("Sym") else self[name]
        items = {}
        for item in self._graph.items.get(name, ()):
            if not nodes[item].annotation.startswith("Sym") and nodes[item].annotation:
                items[evaluate(cast(Any, nodes[item].expression).slice, {})] = self[item]
        if not items or not all(isinstance(index, int) for index in items):
            return None
        return tuple(items.get(index) for index in range(max(items) + 1))

    def __getitem__(self, name: str) -> Any:
        if name in NAMES:
            raise KeyError(name)
        node = self._graph.nodes.get(name)
        annotation = node.annotation if node else self._graph.inputs.get(name, "")
        if not annotation or annotation.startswith("Sym"):
            return self.value(name)
        shape = [eval(size, dict(NAMES), self._symbols) for size in sizes_in(annotation)]
        dtype = compiler.dtypes_by_abbreviation()[annotation.partition("[")[0]]
        stand_in = torch.empty(shape, dtype=dtype, device="meta")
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
                self._values[earlier] = evaluate(nodes[earlier].expression, self)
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
                values[earlier] = evaluate(node.expression, values)
        return values[name]


class _Later(NamedTuple):
    contents: Any
    stand_in: Any

    def __call__(self) -> Any:
        return self.contents(self.stand_in)


class _Function:
    """A subgraph: a mask of flex attention, a branch or a nested region."""

    def __init__(self, graph: Graph, symbols: dict[str, int]) -> None:
        self._graph, self._symbols = graph, symbols

    def __call__(self, *args: Any) -> Any:
        run = _Run(self._graph, dict(zip(self._graph.inputs, args)), self._symbols)
        results: Any = self._graph.results
        return run.value(results.id if isinstance(results, ast.Name) else results.elts[0].id)

    def works(self, args: list[Any], attention: AttentionPricer, contents: Any) -> Iterator[tuple[Work, bool]]:
        operands = args[-1] if args and isinstance(args[-1], (list, tuple)) else args
        values = {name: _Later(contents, operand) for name, operand in zip(self._graph.inputs, operands)}
        return _Run(self._graph, values, self._symbols).works(attention, set())
