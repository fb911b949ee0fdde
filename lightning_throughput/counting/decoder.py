"""Of several calls that carry tokens, tells whether one feeds a decoder: it is scored, and another is its source."""

import re
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from lightning_throughput.counting import snapshot
from lightning_throughput.counting.model_calls import WIDEST_TUPLE, IdsCall
from lightning_throughput.counting.witness import Witness

_ENCODER = re.compile(r"encoder|(\b|_)enc(\b|_)", re.IGNORECASE)
_DECODER = re.compile(r"decoder|(\b|_)(dec(\b|_)|tgt|trg|target)", re.IGNORECASE)
_LAYER_NODE = re.compile("mm|Convolution|Linear|Rnn|Attention", re.IGNORECASE)


class HeadGraph:
    """The part of the autograd graph on which the head's output depends."""

    def __init__(self, head_node: Any) -> None:
        self._users: dict[Any, list[Any]] = defaultdict(list)  # of each node's result
        waiting = [] if head_node is None else [head_node]
        while waiting:
            node = waiting.pop()
            for source, _ in node.next_functions:
                if source is not None:
                    if source not in self._users:
                        waiting.append(source)
                    self._users[source].append(node)

    def __contains__(self, node: Any) -> bool:
        return node in self._users

    def before_any_layer(self, lookup: Any) -> set[Any]:
        """The nodes that get its rows by sums, views and the like. Embeddings of the same positions meet there."""
        found, waiting = set(), [lookup]
        while waiting:
            node = waiting.pop()
            if node not in found and not _LAYER_NODE.search(node.name()):
                found.add(node)
                waiting += self._users.get(node, [])
        return found


def is_in_a_decoder(call: IdsCall) -> bool:
    """By the names of its layers."""
    path = " ".join([call.layer.name, *(caller.layer.name for caller in call.callers)])
    return not call.layer.is_compiled and bool(_DECODER.search(path))


def names_two_sides(witness: Witness) -> bool:
    names = " ".join(f"{layer.name} {type(layer.module).__name__}" for layer in witness.called.values())
    return bool(_ENCODER.search(names) and _DECODER.search(names))


def scored_call(calls: list[IdsCall], witness: Witness) -> IdsCall | None:
    """The one with a position for each of the head's. Of several, one that is named so or whose ids are predicted."""
    fitting = [call for call in calls if call.ids.numel() == witness.scored_positions]
    fitting = list(filter(is_in_a_decoder, fitting)) or fitting
    if len(fitting) > 1 and witness.targets:
        targets = Counter(np.concatenate([snapshot.read_now(one).ravel() for one in witness.targets]).tolist())
        # In any order, so that neither a shift nor the layout matters.
        fitting.sort(key=lambda call: (Counter(snapshot.read_now(call.ids).ravel().tolist()) & targets).total())
    return fitting[-1] if fitting else None


def is_source_of(scored: IdsCall, other: IdsCall, graph: HeadGraph, witness: Witness) -> bool | None:
    """None if the graph cannot tell."""
    own_node, other_node = witness.node_of(scored), witness.node_of(other)
    if other_node not in graph:
        return False if other_node is not None and own_node in graph else None
    if scored.ids.ndim != 2 or other.ids.ndim != 2 or other.ids.numel() <= WIDEST_TUPLE * min(scored.ids.shape):
        return None  # such as a language's tag
    if run_as_one_row(scored, other, witness) or _is_one_model_run_twice(scored, other, witness):
        return None
    if scored.ids.shape != other.ids.shape:
        return True
    if own_node not in graph or np.array_equal(snapshot.read_now(scored.ids), snapshot.read_now(other.ids)):
        return None
    return graph.before_any_layer(own_node).isdisjoint(graph.before_any_layer(other_node))


def run_as_one_row(first: IdsCall, second: IdsCall, witness: Witness) -> bool:
    """Whether the model joined them, as a prompt and its answer: it ran rows that long, and never the first alone."""
    is_time_first = first.ids.shape[0] != second.ids.shape[0] or witness.axes.is_time_first(tuple(first.ids.shape))
    axis = 0 if is_time_first else -1
    if witness.ran_sequences_of(first.ids.shape[axis]):
        return False
    return first.ids.shape[axis] + second.ids.shape[axis] <= max(witness.sequence_lengths, default=0)


def _is_one_model_run_twice(first: IdsCall, second: IdsCall, witness: Witness) -> bool:
    """As on a prompt, and then on its answer with the prompt's cache. A module that only embeds is no model."""
    weighted = [layer for layer in witness.called.values() if layer.weights]
    others = [layer.name for layer in weighted if layer.index not in witness.embeddings]
    for caller in first.callers:
        arguments = list(map(id, caller.arguments.values()))
        again = [list(map(id, other.arguments.values())) for other in second.callers if other.layer is caller.layer]
        if again and again != [arguments] and any(name.startswith(f"{caller.layer.name}.") for name in others):
            return True
    return False
